"""What the users of `nk.save(model, "x.c")` and `"x.o"` rely on."""

import re
import shutil
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from c_exports import WARNINGS, call_all, exported, needs_gcc, run
from comparisons import randomize

import netkiln as nk
from netkiln.cli import main

ops = nk.ops
pytestmark = needs_gcc
both_forms = pytest.mark.parametrize("suffix", [".c", ".o"])


@pytest.fixture(autouse=True)
def in_a_folder_and_on_numpy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with nk.settings(engine="numpy"):
        yield


def mlp(seed=0):
    return nk.Sequential(nk.Input(C=3), nk.Dense(8, activation="tanh"), nk.Dense(2), seed=seed)


def stated(header, name):
    return int(re.search(rf"_{name} (\d+)", header.read_text())[1])


def outputs_of(calls, place=0):
    assert [call.status for call in calls] == [0] * len(calls)
    return np.stack([call.outputs[place] for call in calls])


def assert_near(found, expected):
    np.testing.assert_allclose(found, np.reshape(expected, found.shape), rtol=0, atol=1e-5)


def printed(folder, header, statements, *files):
    """The lines that a C program prints."""
    text = f'#include <stdio.h>\n#include "{header}"\nint main(void) {{ {statements}\n}}\n'
    (folder / "main.c").write_text(text)
    run("gcc", *WARNINGS, "main.c", *files, "-lm", "-o", "main")
    return run(folder / "main").decode().split("\0")[:-1]


@both_forms
def test_a_recurrent_policy_acts_as_its_agent_and_starts_anew(suffix, rng, tmp_path):
    middleware = nk.rl.LSTMMiddleware([], units=8)
    agent = nk.rl.PPO(nk.rl.envs.Pendulum(), middleware=middleware, seed=0)
    for name, value in agent.policy.weights.items():  # its normalization too
        agent.policy.weights[name] = value + rng.uniform(0, 0.5, value.shape).astype(value.dtype)
    seen = rng.normal(size=(6, 3)).astype("float32")
    steps = [[x] for x in seen]
    calls = exported(agent.policy, tmp_path / f"policy{suffix}", [*steps, "reset", *steps])
    expected = [agent.act(x) for x in seen]
    assert np.ptp(expected) > 0.01
    assert_near(outputs_of(calls), expected * 2)


@both_forms
def test_a_stream_carries_its_caches_and_outlives_a_bad_id(suffix, rng, tmp_path):
    layers = [nk.Embedding(11, 8), nk.SinusoidalPositions(), nk.Conv(8, 3, padding="causal")]
    layers += [nk.TransformerBlock(2, 8, causal=True), nk.GRU(3)]
    model = randomize(nk.Sequential(nk.Input(T=None, dtype="int32"), *layers, seed=0), rng)
    ids = [3, 10, 0, 7, 5]
    script = [[x] for x in [*ids[:2], 11, -1, 2**31 - 1, *ids[2:], 1]]
    calls = exported(model, tmp_path / f"text{suffix}", script, max_length=5)
    assert_near(outputs_of(calls[:2] + calls[5:-1]), model.predict(np.array(ids)))
    messages = dict(re.findall(r'^   (\d+): "(.*)"', (tmp_path / "text.h").read_text(), re.M))
    for call in calls[2:5]:
        assert re.match(r"embedding: .* in 0\.\.10, but is <value>", messages[str(call.status)])
    assert "max_length" in messages[str(calls[-1].status)]


@pytest.mark.parametrize("suffix", [".c", ".o"])
def test_a_gap_that_nothing_fills_is_an_error_code(suffix, tmp_path):
    model = nk.Sequential(nk.Input(columns=["a", "b"], name="row{0}"), nk.Dense(1), seed=0)
    gap, whole = exported(model, tmp_path / f"gaps{suffix}", [[[1, np.nan]], [[1, 2]]])
    assert re.search(rf'{gap.status}: ".*row.0.* has a NaN', (tmp_path / "gaps.h").read_text())
    assert_near(outputs_of([whole]), model.predict([[1, 2]]))


@dataclass(frozen=True)
class Tally(nk.Layer):
    """It writes its state where that lies, and only then checks it."""

    def forward(self, scope, x):
        counts = scope.state("counts", 5, K=4)
        new = ops.put(counts.value, x.sum("N"), ops.take(counts.value, x.sum("N"), "K") + 1, "K")
        ops.check(new < 8, "A count is full.")
        counts.set(new)
        return new.rename(K="C").expand(N=1)


@both_forms
def test_state_that_a_layer_writes_is_carried_unless_a_check_fails(suffix, tmp_path):
    model = nk.Sequential(nk.Input(dtype="int32"), Tally())
    calls = exported(model, tmp_path / f"tally{suffix}", [[1], [1], [1], [2], "reset", [0]])
    assert calls.pop(2).status
    assert outputs_of(calls).tolist() == [[5, 6, 5, 5], [5, 7, 5, 5], [5, 7, 6, 5], [6, 5, 5, 5]]
    assert model.weights["tally.counts"].tolist() == [5] * 4


def test_masks_let_a_fixed_length_hold_shorter_sequences(rng, tmp_path):
    query, memory = nk.Input(T=None, C=4, name="query"), nk.Input(T=None, C=4, name="memory")
    seen = nk.Bidirectional(nk.GRU(2))(memory)
    model = nk.Model([query, memory], nk.Attention(2)(query, seen), seed=0)
    a, b = rng.normal(size=(3, 4)), rng.normal(size=(6, 4))
    options = {"sizes": {"T": 3, "memory.T": 6}, "masks": "memory"}
    calls = exported(model, tmp_path / "cross.c", [[a, b, 2 * (np.arange(6) < 4)]], **options)
    assert_near(outputs_of(calls), model.predict([a, b[:4]]))


def test_a_stream_may_take_chunks(rng, tmp_path):
    model, x = nk.Sequential(nk.Input(T=None, C=2), nk.LSTM(3), seed=0), rng.normal(size=(8, 2))
    calls = exported(model, tmp_path / "chunks.c", [[x[:4]], [x[4:]]], sizes={"T": 4}, states=True)
    assert_near(outputs_of(calls), model.predict(x))


def test_the_key_decides_the_draws(tmp_path):
    model = nk.Sequential(nk.Input(C=500), nk.Lambda(lambda x: x + ops.normal(x)))
    keys = [[np.zeros(500), key] for key in ([1, 2], [1, 2], [1, 3])]
    first, same, other = outputs_of(exported(model, tmp_path / "noisy.c", keys))
    assert (first == same).all() and (first != other).all() and abs(first.std() - 1) < 0.1


def test_models_link_together_and_ensembles_come_along(rng, tmp_path):
    models = {"a.o": mlp(1), "b.o": nk.Ensemble([mlp(2), mlp(3)]), "c.c": mlp(4), "d.c": mlp(5)}
    x = rng.normal(size=3)
    for name, model in models.items():
        nk.save(model, name)
    found = call_all({tmp_path / name: [[x]] for name in models})
    for calls, model in zip(found.values(), models.values()):
        assert_near(outputs_of(calls), model.predict(x))


@dataclass(frozen=True)
class Tied(nk.Layer):
    def forward(self, scope, x):
        halves = [scope.weight(name, nk.init.uniform(-1, 1), C=x.size("C"), K=64) for name in "ab"]
        kernel = ops.softmax(ops.concat(halves, "K"), "C")
        return ops.dot(x, kernel, "C").sum("K").expand(C=1)


@both_forms
def test_the_header_states_the_memory_and_work_on_weights_takes_none(suffix, rng, tmp_path):
    model, x = nk.Sequential(nk.Input(C=64), Tied(), seed=0), rng.normal(size=64) / 16
    assert_near(outputs_of(exported(model, tmp_path / f"tied{suffix}", [[x]])), model.predict(x))
    assert stated(tmp_path / "tied.h", "STATE_BYTES") < 2048
    assert stated(tmp_path / "tied.h", "CONSTANT_BYTES") == 4 * 64 * 128
    if suffix == ".c":
        run("gcc", *WARNINGS, "-O2", "-c", "tied.c")
    rows = (line.split() for line in run("size", "-A", "tied.o").decode().splitlines())
    sections = {row[0]: int(row[1]) for row in rows if len(row) == 3 and row[0][0] == "."}
    assert sections[".rodata"] == 4 * 64 * 128
    assert not sections.get(".data") and not sections.get(".bss")
    assert set(run("nm", "-u", "tied.o").split()) <= {b"U", b"memset", b"memcpy"}
    if suffix == ".o":
        run("gcc", "-shared", "-Wl,-z,text", "-Wl,--fatal-warnings", "tied.o", "-o", "tied.so")


def test_source_and_object_share_a_header_in_either_order(rng, tmp_path):
    model, x = mlp(), rng.normal(size=3)
    for name in ("net.c", "net.o", "net.c"):
        nk.save(model, name)
    for path in (tmp_path / "net.c", tmp_path / "net.o"):
        assert_near(outputs_of(call_all({path: [[x]]})[path]), model.predict(x))
    (tmp_path / "net.o").unlink()
    nk.save(model, "net.c")
    assert stated(tmp_path / "net.h", "STATE_BYTES") == 4 * 8


def test_the_self_test_notices_a_wrong_weight(tmp_path):
    nk.save(mlp(), "net.c")
    text = (tmp_path / "net.c").read_text()
    (tmp_path / "bad.c").write_text(re.sub(r"(constant_0\[\d+\] = \{\s*)", r"\g<1>0.1f + ", text))
    test = 'static net_state s; float x[3], y[2]; printf("%d%c", net_self_test(&s, x, y) > 0, 0);'
    assert [printed(tmp_path, "net.h", test, name) for name in ("net.c", "bad.c")] == [["0"], ["1"]]


HOSTILE = ["*/ int x; /*", 'a"; abort(); "', "back\\", "??/", "line\nbreak", "é☃", "%s{0}", "int"]


def test_names_stay_text(tmp_path):
    table = nk.Input(columns=HOSTILE, name="*/ #error")
    word = nk.Input(categories=HOSTILE, unknown="int", name="#error /*")
    hidden = nk.Concat()(table, nk.Embedding(len(HOSTILE), 2, name="*/ x ??/")(word))
    model = nk.Model([table, word], nk.Dense(len(HOSTILE), name='"\\')(hidden), name="*/ \\")
    model.classes = HOSTILE[::-1]
    nk.save(model, "2 odd-names.c")
    own = "MODEL_2_ODD_NAMES"
    lines = printed(
        tmp_path,
        "2 odd-names.h",
        f"""const char *columns[] = {own}_INPUT_ERROR_COLUMNS, *classes[] = {own}_CLASSES;
        for (int i = 0; i < {own}_CLASS_COUNT; i++) {{
            long id = model_2_odd_names_input_error_1_id(classes[i]);
            printf("%s%c%s%c%ld%c", columns[i], 0, classes[i], 0, id, 0);
        }}
        printf("%ld%c", model_2_odd_names_input_error_1_id("new"), 0);
        printf("%ld%c", model_2_odd_names_input_error_1_id(NULL), 0);""",
        "2 odd-names.c",
    )
    assert lines[:-2:3] == HOSTILE and lines[1:-2:3] == HOSTILE[::-1]
    assert lines[2:-2:3] + lines[-2:] == [*"76543210", "7", "-1"]
    if shutil.which("g++"):
        run("g++", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-x", "c++", "2 odd-names.h")


def test_a_raw_table_goes_in_by_the_ids_of_the_header(rng, tmp_path):
    towns = rng.choice(["Oslo", "Århus", "Bern", None], 60)
    frame = pd.DataFrame({"age": rng.normal(40, 9, 60), "town": towns})
    model = randomize(nk.Sequential(nk.TableEncoder(frame), nk.Dense(1), seed=0), rng)
    nk.save(model, "table.c")
    lines = printed(
        tmp_path,
        "table.h",
        """static table_state state; const char *towns[] = {"Århus", "Oslo", "Rome", NULL};
        double x[TABLE_INPUT_SIZE] = {33}; float y[1];
        if (table_self_test(&state, x, y)) return 1;
        for (int i = 0; i < 4; i++) {
            x[0] = i ? 33 : NAN, x[1] = table_input_id(1, towns[i]);
            if (table_predict(&state, x, y)) return 2;
            printf("%.8f%c", y[0], 0);
        }
        x[1] = 99;
        if (!table_predict(&state, x, y)) return 3;""",
        "table.c",
    )
    new = pd.DataFrame({"age": [np.nan, 33, 33, 33], "town": ["Århus", "Oslo", "Rome", None]})
    assert_near(np.array(lines, float), model.predict(new))
    header = (tmp_path / "table.h").read_text()
    assert "statuses[3] = {0, 0, 0}" in header
    assert len(re.findall(r'^   \d+: "', header, re.M)) == 1  # no check that cannot fail


@pytest.mark.parametrize(
    ("cpu", "triple", "start"),
    [
        ("cortex-a72", "aarch64-linux-gnu", b"\x7fELF"),
        ("apple-m1", "arm64-apple-macos11", b"\xcf\xfa\xed\xfe"),
        ("avx512", "x86_64-pc-windows-msvc", b"\x64\x86"),
    ],
)
def test_an_object_is_made_for_another_cpu_and_system(cpu, triple, start, tmp_path):
    model = nk.Sequential(nk.Input(T=None, C=8), nk.Dense(40), nk.LSTM(20), seed=0)
    nk.save(model.quantized(), "net.o", cpu=cpu, triple=triple)
    assert (tmp_path / "net.o").read_bytes().startswith(start)
    assert f"for {cpu} on " in (tmp_path / "net.h").read_text()


SERIES = {"T": None, "C": 3}


@pytest.mark.parametrize(
    ("sizes", "layer", "name", "options", "message"),
    [
        (SERIES, nk.Bidirectional(nk.GRU(2)), "a.c", {}, r"bidirectional.*sizes=\{'T': 32\}"),
        ({"H": None, "W": 4}, nk.Tanh(), "a.c", {}, "The axis H of an input may vary"),
        (SERIES, nk.Conv(2, 5), "a.o", {"sizes": {"T": 3}}, "conv"),
        (SERIES, nk.Tanh(), "a.c", {"sizes": {"W": 3}}, "Unknown axis of variable size 'W'"),
        (SERIES, nk.Tanh(), "a.c", {"sizes": {"T": 0}}, "The size of T must be a whole number"),
        (SERIES, nk.Tanh(), "a.c", {"sizes": 5}, "sizes is a dict"),
        (SERIES, nk.Tanh(), "a.c", {"sizes": {"T": 2**40}}, "at most 2,130,706,432"),
        (SERIES, nk.Attention(1, causal=True), "a.c", {"max_length": 2**36}, "at most 2,130"),
        (SERIES, nk.Tanh(), "a.c", {"cpu": "avx2"}, "cpu is for object files, not for C source"),
        (SERIES, nk.Tanh(), "a.o", {"cpu": "cortex-m4"}, "Unknown CPU 'cortex-m4'"),
        (SERIES, nk.Tanh(), 'a"b.c', {}, "also names its header"),
        (SERIES, nk.Tanh(), "math.c", {}, "unlike any header of the C library"),
        (SERIES, nk.Tanh(), "mine.c", {}, "would replace 'mine.h', which netkiln did not write"),
        (SERIES, nk.Tanh(), "folder.c", {}, "Cannot write 'folder.h'"),
    ],
)
def test_a_refusal_says_why_and_writes_nothing(sizes, layer, name, options, message, tmp_path):
    (tmp_path / "mine.h").write_text("int mine;")
    (tmp_path / "folder.h").mkdir()
    with pytest.raises(nk.Error, match=message):
        nk.save(nk.Sequential(nk.Input(**sizes), layer), name, **options)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["folder.h", "mine.h"]
    assert (tmp_path / "mine.h").read_text() == "int mine;"


def test_the_command_converts_other_formats_and_agents(rng, tmp_path):
    model, x = nk.Sequential(nk.Input(**SERIES), nk.GRU(2), seed=0), rng.normal(size=(4, 3))
    agent, seen = nk.rl.DQN(nk.rl.envs.CartPole(), seed=0), rng.normal(size=(8, 4))
    nk.save(model, "model.onnx")
    agent.save("agent.nk")
    assert main(["convert", "model.onnx", "model.o", "--size", "T=4", "--cpu", "host"]) == 0
    assert main(["convert", "agent.nk", "policy.c"]) == 0
    jobs = {tmp_path / "model.o": [[x]], tmp_path / "policy.c": [[row] for row in seen]}
    sequence, actions = map(outputs_of, call_all(jobs).values())
    assert_near(sequence, model.predict(x))
    assert actions.ravel().tolist() == agent.act(seen).tolist()
