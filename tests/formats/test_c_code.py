"""C source and objects against the engines: every layer, every function, and random programs."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from c_exports import SANITIZERS, call_all, exported, needs_gcc
from comparisons import randomize
from elementwise_cases import edge_values, every_function
from generated_networks import attention
from generated_programs import Generator, generated, generated_with_control
from layers.test_properties import CASES
from small_limits import shrink_limits

import netkiln as nk
from benchmarks.properties import Manhattan
from netkiln.engines.base import Cell, CheckFailed
from netkiln.engines.native.target import named
from netkiln.engines.reference import ReferenceRunner
from netkiln.interop.c.header import Header
from netkiln.interop.c.interface import Argument, Interface
from netkiln.interop.c.objects import build_object
from netkiln.interop.c.source import build_source
from netkiln.ir import build
from netkiln.ir.along import Argsort, Cumsum
from netkiln.ir.dtypes import DTYPES, FLOATS
from netkiln.ir.graph import Program
from netkiln.ir.sizes import evaluate

pytestmark = needs_gcc

LENGTH = 9


@dataclass(frozen=True)
class OnIds(nk.Layer):
    """A layer behind ids from 0 to 2."""

    layer: nk.Layer

    def forward(self, scope, x):
        return scope.layer("inner", self.layer)((x > 0).astype("int32") + (x > 1).astype("int32"))


LAYERS = [
    *((case.layer, case.inputs) for case in CASES),
    (Manhattan(7), [{"C": 5}]),
    (nk.StopGradient(), [{"C": 5}]),
    (OnIds(nk.Embedding(3, 5)), [{"T": None}]),
    (OnIds(nk.OneHot(3)), [{"T": None}]),
    (OnIds(nk.EmbedCategories((3, 40))), [{"C": 4}]),
]
GROUPS = 6


def group_model(layers, rng):
    """Many layers side by side, since most of the time goes into starting the compiler."""
    inputs = [[nk.Input(**x) for x in sizes] for _, sizes in layers]
    outputs = [layer(*own) for (layer, _), own in zip(layers, inputs)]
    model = randomize(nk.Model([x for own in inputs for x in own], outputs, seed=0), rng)
    shapes = ([1, *(size or LENGTH for size in x.type.shape[1:])] for x in model.inputs)
    return model, [rng.normal(size=shape).astype("float32") for shape in shapes]


@pytest.mark.parametrize("group", range(GROUPS))
def test_every_layer_matches_predict_under_the_sanitizers(group, rng, tmp_path):
    layers = LAYERS[group::GROUPS]
    model, xs = group_model(layers, rng)
    ((status, found),) = exported(model, tmp_path / "layers.c", [xs], sizes={"T": LENGTH})
    with nk.settings(engine="numpy"):
        expected = model.predict(xs)
    assert status == 0
    for (layer, _), got, want in zip(layers, found, expected, strict=True):
        np.testing.assert_allclose(got, want.ravel(), rtol=0, atol=1e-5, err_msg=repr(layer))


@pytest.mark.parametrize("suffix", [".c", ".o"])
def test_a_quantized_model_matches_and_keeps_its_bytes(suffix, rng, tmp_path):
    layers = nk.Conv(8, 3, activation="relu"), nk.MaxPool(2), nk.Conv(16, 3), nk.Dense(30)
    model = nk.Sequential(nk.Input(H=12, W=12, C=4), *layers, nk.RepeatTime(3), nk.GRU(20), seed=0)
    small, xs = model.quantized(), rng.normal(size=(3, 12, 12, 4)).astype("float32")
    calls = exported(small, tmp_path / f"small{suffix}", [[x] for x in xs])
    for call, want in zip(calls, small.predict(xs)):
        np.testing.assert_allclose(call.outputs[0], want.ravel(), rtol=0, atol=1e-5)
    size = int((tmp_path / "small.h").read_text().partition("CONSTANT_BYTES ")[2].split()[0])
    assert size < 0.35 * sum(x.nbytes for x in model.weights.values())


def written(path, program, state, sizes):
    """A program that no model has, as C or as an object."""

    def arguments(kind, nodes):
        shapes = ({f"A{n}": evaluate(s, sizes) for n, s in enumerate(x.shape)} for x in nodes)
        pairs = enumerate(zip(nodes, shapes))
        return [Argument(kind, f"{kind}_{n}", x.dtype, shape) for n, (x, shape) in pairs]

    sides = arguments("input", program.arguments), arguments("output", program.results)
    model = SimpleNamespace(name=None, classes=None)
    interface = Interface(model, program, state, sizes, *sides, [])
    header = Header(interface, path.with_suffix(".h"), path.stem)
    built = build_source(header) if path.suffix == ".c" else build_object(header, named(), "host")
    path.write_bytes(built.data)
    header.path.write_text(header.text({path.name: built}))
    return path


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_function_and_cast_on_its_edge_values(dtype, tmp_path):
    results, parameters, arrays = every_function(dtype)
    program = Program(tuple(parameters), (), tuple(results.values()))
    path = written(tmp_path / "edges.c", program, [], {})
    ((_, found),) = call_all({path: [arrays]})[path]
    expected = ReferenceRunner(program, [], {})(arrays)
    for name, got, want in zip(results, found, expected, strict=True):
        if want.dtype.name in FLOATS:
            info = np.finfo(want.dtype)
            np.testing.assert_allclose(got, want, 4 * info.eps, 2 * info.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)


def test_the_polynomials_are_good_to_a_few_last_bits(tmp_path):
    sizes = np.geomspace(1e-30, 87, 20_000)
    x = np.concatenate([sizes, -sizes, np.linspace(-12, 12, 40_000)]).astype("float32")
    a = build.parameter(x.shape, "float32")
    program = Program((a,), (), (build.apply("tanh", a), build.apply("sigmoid", a)))
    path = written(tmp_path / "curves.c", program, [], {})
    ((_, found),) = call_all({path: [[x]]}, ["-O2"])[path]
    for got, want in zip(found, [np.tanh(x.astype(float)), 1 / (1 + np.exp(-x.astype(float)))]):
        np.testing.assert_allclose(got, want, rtol=4 * np.finfo("float32").eps)


def test_sorting_is_stable_and_totals_run_either_way(rng, tmp_path):
    arrays = [rng.choice(edge_values(x), (3, 50, 2)) for x in ("float32", "int32")]
    arrays.append(rng.normal(size=(3, 50, 2)).astype("float32"))
    floats, whole, plain = parameters = [build.parameter(x.shape, x.dtype.name) for x in arrays]
    pairs = [(Argsort, floats), (Argsort, whole), (Cumsum, plain)]
    results = [op(1, reverse)(x) for op, x in pairs for reverse in (False, True)]
    program = Program(tuple(parameters), (), tuple(results))
    path = written(tmp_path / "rows.c", program, [], {})
    ((_, found),) = call_all({path: [arrays]})[path]
    for got, want in zip(found, ReferenceRunner(program, [], {})(arrays), strict=True):
        np.testing.assert_array_equal(got, want.ravel())


def check_programs(cases, folder, suffix, flags=SANITIZERS):
    """Two calls of each, as the second shows what the first did to the state."""
    cases = [(replace(x, results=x.results or x.roots), *rest) for x, *rest in cases]
    paths = [folder / f"case{number}{suffix}" for number in range(len(cases))]
    for path, (program, _, state, sizes) in zip(paths, cases):
        written(path, program, state, sizes)
    found = call_all({path: [case[1]] * 2 for path, case in zip(paths, cases)}, flags)
    for path, (program, arguments, state, sizes) in zip(paths, cases):
        run = ReferenceRunner(program, list(map(Cell, state)), sizes)
        for status, outputs in found[path]:
            try:
                expected = run(arguments)
            except CheckFailed as failed:
                assert status == failed.index + 1
                continue
            assert status == 0
            for got, want in zip(outputs, expected, strict=True):
                limit = (1e-4 if want.dtype == "float32" else 1e-9) * max(1, abs(want).max())
                np.testing.assert_allclose(got, want.ravel(), 0, limit, err_msg=path.name)


@pytest.mark.parametrize("suffix", [".c", ".o"])
def test_generated_programs_with_loops_branches_and_writes(suffix, tmp_path):
    cases = [generated(1), generated_with_control(1), generated_with_control(2, holds=False)]
    check_programs(cases, tmp_path, suffix)


@pytest.mark.parametrize("suffix", [".c", ".o"])
def test_generated_programs_on_the_paths_of_large_ones(suffix, tmp_path, monkeypatch):
    shrink_limits(monkeypatch)
    images, distances = [Generator.image_block, Generator.keep], [Generator.distance]
    cases = [generated(0, images), generated(1, distances), attention(2)]
    check_programs(cases, tmp_path, suffix)
