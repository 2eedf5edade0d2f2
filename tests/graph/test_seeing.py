"""The summary and the drawing."""

import pickle
import shutil
import sys
from itertools import pairwise
from xml.etree import ElementTree

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import netkiln as nk

ODD_NAMES = ["[bold]:smile:", '<b a="1">x</b> &amp;', r"\N \l {a|b} \\", "<x>", "a:n", "$é$", "]]>"]


def rows(model, **sizes):
    return [" ".join(line.split()) for line in model.summary(**sizes).splitlines()[2:]]


def total_flops(model, **sizes):
    return int(rows(model, **sizes)[-2].split()[0].replace(",", ""))


def oddly_named(names):
    inner = nk.Sequential(nk.Input(C=2), *(nk.ReLU(name=name) for name in names))
    x = nk.Input(C=2, name=f"in {names[1]}")
    return nk.Model(x, {f"out {names[2]}": inner(x)})


def test_the_summary_shows_types_counts_sharing_and_the_inserted_flatten():
    shared = nk.Dense(5, name="twice")
    model = nk.Sequential(nk.Input(H=4, W=4, C=1), nk.Conv(2, 3), nk.Dense(5), shared, shared)
    model.freeze("conv")
    assert rows(model) == [
        "input Input float32(N, H=4, W=4, C=1)",
        "conv Conv(2, 3) float32(N, H=2, W=2, C=2) 20 152",
        "dense.flatten Flatten(), inserted float32(N, C=8)",
        "dense Dense(5) float32(N, C=5) 45 85",
        "twice Dense(5) float32(N, C=5) 30 55",
        "twice Dense(5) float32(N, C=5) shared 55",
        "347 FLOPs to predict one example",
        "95 weights: 75 trainable, 20 frozen",
    ]
    summary = model.summary()
    assert repr(summary) == summary == pickle.loads(pickle.dumps(summary)) and summary.isascii()


def test_the_flops_of_products_are_those_that_pytorch_counts():
    conv, dense = nk.Conv(6, 3, stride=2, bias=False), nk.Dense(7, bias=False)
    theirs = torch.nn.Conv2d(3, 6, 3, 2), torch.nn.Flatten(), torch.nn.Linear(6 * 4 * 5, 7)
    with FlopCounterMode(display=False) as counter:
        torch.nn.Sequential(*theirs)(torch.zeros(1, 3, 9, 12))
    model = nk.Sequential(nk.Input(C=3, H=9, W=12), conv, dense)
    assert total_flops(model) == counter.get_total_flops()


@pytest.mark.parametrize("wrap", [nk.Compose, nk.Recompute])
def test_flops_count_every_step_of_a_loop_at_the_given_length(wrap):
    model = nk.Sequential(nk.Input(T=None, C=3), wrap(nk.RNN(5, bias=False)))
    a_step = 2 * 3 * 5 + 2 * 5 * 5 + 5 + 5  # two products, their sum, and tanh
    assert rows(model)[-2] == f"{100 * a_step:,} FLOPs to predict one example with T=100"
    assert total_flops(model, T=7) == 7 * a_step
    with pytest.raises(nk.UsageError, match="variable axis"):
        model.summary(C=7)


def test_odd_names_stay_text_in_a_terminal_and_in_a_notebook():
    summary = oddly_named([*ODD_NAMES, "two\nlines \x1b[2J"]).summary()
    shown = [*ODD_NAMES, r"two\nlines \x1b[2J"]
    assert [line.split("  ")[0] for line in summary.splitlines()[3:-2]] == shown
    page = ElementTree.fromstring(f"<div>{summary._repr_html_()}</div>")
    assert [row.find("td/code").text for row in page.findall("table/tbody/tr")[1:]] == shown


def drawn(model):
    """The lines of text in each box and frame, and the arrows between the boxes' first lines."""
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    groups = ElementTree.fromstring(model.draw().pipe(format="svg")).findall(".//{*}g[@class]")
    texts = {
        (x.get("class"), x.find("{*}title").text): [t.text.strip() for t in x.findall("{*}text")]
        for x in groups
    }
    ends = (title.split("->") for kind, title in texts if kind == "edge")
    return list(texts.values()), sorted(tuple(texts["node", x][0] for x in pair) for pair in ends)


def test_the_drawing_follows_the_graph_into_nested_models():
    tower = nk.Sequential(nk.Input(C=4), nk.Dense(8), name="tower")
    a, b = nk.Input(C=4, name="a"), nk.Input(C=4, name="b")
    texts, arrows = drawn(nk.Model([a, b], {"sum": nk.Add()(tower(a), tower(b))}))
    into_add = [("tower.dense", "add")] * 2
    assert arrows == [("a", "tower.dense"), ("add", "sum"), ("b", "tower.dense"), *into_add]
    for lines in (["tower"], ["tower.dense", "Dense(8)"], ["float32(N, C=8)"]):
        assert lines in texts


def test_odd_names_stay_text_in_the_drawing():
    _, arrows = drawn(oddly_named([*ODD_NAMES, "nul\0"]))
    chain = [f"in {ODD_NAMES[1]}", *ODD_NAMES, r"nul\x00", f"out {ODD_NAMES[2]}"]
    assert arrows == sorted(pairwise(chain))


def test_drawing_without_the_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(nk.UsageError, match="pip install graphviz"):
        nk.Sequential(nk.Input(C=1)).draw()
