"""`nk.settings(dump=...)` prints the compiler's stages."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from generated_programs import generated
from processes import in_a_process

import netkiln as nk
from netkiln import config
from netkiln.engines.native import compiler, runner, target

PASSES = [name for name, _ in compiler.PASSES]
X = np.ones((6, 3), "float32")


def model():
    return nk.Sequential(nk.Input(C=3), nk.Dense(2, activation="relu"))


def dumped(capsys, call, dump, engine="native"):
    """(stage, text) for each thing printed."""
    with nk.settings(dump=dump, engine=engine):
        call()
    parts = re.split(r"^==== (\w+) \(.*\) ====\n", capsys.readouterr().out, flags=re.MULTILINE)
    return list(zip(parts[1::2], parts[2::2]))


def test_every_pass_is_a_stage():
    assert config.PASSES.split() == PASSES


def test_the_stages_come_in_the_order_asked_for(capsys):
    texts = dict(dumped(capsys, lambda: model().predict(X), "ir, lower,fuse,asm,llvm"))
    assert list(texts) == ["ir", "lower", "fuse", "asm", "llvm"]
    assert "Contract(" in texts["ir"] and "define i64 @run(" in texts["llvm"]
    assert texts["lower"].count("for ") > texts["fuse"].count("for ") == 1
    assert "= relu((total + state1[i1]))" in texts["fuse"]
    assert re.search(r"^_?run:", texts["asm"], re.MULTILINE)


def test_code_that_is_loaded_or_cached_is_printed_in_each_block(capsys, compilations):
    first = model()
    expected = first.predict(X)
    assert capsys.readouterr().out == ""
    texts = [dumped(capsys, lambda x=x: x.predict(X), "llvm") for x in (first, first, model())]
    assert texts == [[("llvm", f"{compilations[-1]}\n")]] * 3
    np.testing.assert_array_equal(first.predict(X), expected)
    assert capsys.readouterr().out == ""


def test_a_block_prints_each_bucket_once(capsys):
    one = model()
    found = dumped(capsys, lambda: [one.predict(X[:n]) for n in (6, 6, 5, 2)], "fuse")
    assert len(found) == 2


def test_a_fit_prints_its_step(capsys):
    trainer = nk.Trainer(model(), "mse", nk.optim.sgd(0.1))
    trainer.fit(X, X[:, :2], epochs=1)
    found = dumped(capsys, lambda: trainer.fit(X, X[:, :2], epochs=2), "fuse")
    assert any(re.search(r"state0\[i0, i1\] = ", text) for _, text in found)


@pytest.mark.parametrize("engine", ["numpy", "jax", "native"])
def test_an_engine_says_which_stages_it_lacks(capsys, engine):
    if engine == "jax":
        pytest.importorskip("jax")
    texts = dict(dumped(capsys, lambda: model().predict(X), "ir,fuse,hlo", engine))
    lacking = [stage for stage, text in texts.items() if f'"{engine}" has no such stage' in text]
    assert lacking == {"numpy": ["fuse", "hlo"], "jax": ["fuse"], "native": ["hlo"]}[engine]
    assert "Contract(" in texts["ir"] and ("HloModule" in texts["hlo"]) == (engine == "jax")


@pytest.mark.parametrize("dump", ["ir,fusion", True, ["ir"]], ids=str)
def test_an_unknown_stage_is_refused_at_once(dump):
    with pytest.raises(nk.UsageError, match=r"Unknown stage .* Choose from ir, lower, fuse"):
        nk.settings(dump=dump)


def test_an_empty_choice_turns_it_off(capsys):
    with nk.settings(dump="ir"):
        assert dumped(capsys, lambda: model().predict(X), "") == []


def test_the_environment_sets_it(monkeypatch):
    monkeypatch.setenv("NETKILN_DUMP", "ir")
    code = "import netkiln as nk; nk.compile(x='N')(lambda x: x + 0.5)([1.0])"
    assert "Constant(0.5)" in in_a_process(code)


@pytest.mark.parametrize("seed", range(20))
def test_any_program_prints_after_any_pass(seed):
    program, _, _, sizes = generated(seed)
    texts = compiler.stage_texts(program, target.TARGETS["avx2"], runner.bucket_of(sizes), PASSES)
    assert [name for name, text in texts if re.search(r"array\d+\[.*\] = ", text)] == PASSES


def test_the_architecture_page_shows_real_output(capsys, monkeypatch):
    """With the tiles of AVX2, in this CPU's instructions."""
    host = target.resolve("host")
    avx2 = replace(target.TARGETS["avx2"], triple=host.triple, cpu=host.cpu, features=host.features)
    monkeypatch.setattr(runner, "resolve", lambda _: avx2)
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    with nk.settings(engine="native"):
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    printed, shown = capsys.readouterr().out, re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert shown and [block for block in shown if block not in printed] == []
