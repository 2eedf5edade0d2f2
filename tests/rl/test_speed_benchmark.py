"""The harness that times the agents. The peers are too large to install for it."""

import pytest

from benchmarks.reinforcement import runs, speed


def timing(*seconds):
    return speed.Timing(
        1, runs.Result(30.0, 99.0, 0.0), [runs.Result(9.0, x, 0.0) for x in seconds]
    )


@pytest.mark.parametrize(
    ("peer", "verdict"), [(4.0, "| 2.00 | 2 |"), (3.9, "| 1.95 | 2, missed |")]
)
def test_the_ratio_is_of_medians_without_compilation(peer, verdict, capsys):
    case = speed.CASES["ppo-compiled"]
    reached = speed.report([case], {case.ours: timing(1.0, 2.0, 50.0), case.peer: timing(peer)})
    assert capsys.readouterr().out.splitlines()[-1].endswith(verdict)
    assert reached == ("missed" not in verdict)


def test_a_short_run_in_a_process_of_its_own_gives_times_and_a_return():
    job = speed.CASES["ppo-gymnasium"].ours
    measured = speed.measure([job], [1], rounds=1, fraction=0.02)[job]
    (run,) = measured.later
    assert run.learning > 0
    assert 30 < run.score <= 500  # random actions get 22
