"""Products of int8 and of bfloat16, with each instruction or with its model."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from instruction_models import use_models
from numpy.testing import assert_allclose, assert_array_equal

import netkiln as nk
from netkiln import ops
from netkiln.engines import rounding
from netkiln.engines.native import compiler, instructions, runner, target
from netkiln.engines.native.runtime import jit

VECTORS, TILES = ("avx512", "avx512bf16"), ("avx512", "avx512bf16", "amx-bf16")
REAL = [
    ("avx512", ["avx512vnni"], "int32", "vpdpbusd"),
    ("avx512", ["avx512vnni", "amx-int8"], "int32", "tdpbssd"),
    ("avx512", [], "int32", "vpmaddubsw"),
    ("avx2", ["avxvnni"], "int32", "vpdpbusd"),
    ("avx2", [], "int32", "vpmaddubsw"),
    ("neon", ["dotprod"], "int32", "sdot"),
    ("neon", [], "int32", "mla"),
    ("avx512", ["avx512bf16"], "float32", "vdpbf16ps"),
    ("avx512", ["avx512bf16", "amx-bf16"], "float32", "tdpbf16ps"),
    ("neon", ["bf16"], "float32", "bfdot"),
]


def real_target(name, names):
    plain = target.TARGETS[name]
    features = ",".join(filter(None, [plain.features, *(f"+{x}" for x in names)]))
    return replace(plain, instructions=tuple(names), features=features)


def to_bfloat16(x):
    """By the neighbours on both sides, and not by the engine's arithmetic on bits."""
    mantissa, exponent = np.frexp(x.astype("float64"))
    return np.ldexp(np.rint(mantissa * 256) / 256, exponent)


@pytest.fixture
def bfloat16(monkeypatch, tmp_path):
    """Small products are rounded too, so their code is kept apart."""
    monkeypatch.setattr(rounding, "LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(rounding, "LEAST_SIDE", 8)
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path))
    with nk.settings(precision="bfloat16", threads=1):
        yield


def product():
    return nk.compile(x="N C", w="C K")(lambda x, w: ops.dot(x, w, "C"))


@pytest.mark.parametrize(
    "chosen",
    [
        *target.supported(),
        ("avx2", "avxvnni"),
        ("neon", "dotprod"),
        ("avx512", "avx512vnni", "amx-int8"),
    ],
    ids=str,
)
def test_bytes_give_the_reference_result_with_each_instruction(chosen, monkeypatch):
    if modelled := isinstance(chosen, tuple):
        use_models(monkeypatch, *chosen)
    rng = np.random.default_rng(0)
    for sizes, layer, batch in [
        ({"C": 203}, nk.Dense(45), 37),
        ({"C": 70}, nk.Dense(5), 1),
        ({"H": 7, "W": 6, "C": 14}, nk.Conv(36, 3, groups=2, padding="same"), 3),
    ]:
        model = nk.Sequential(nk.Input(**sizes), layer, seed=0).quantized()
        x = rng.standard_normal((batch, *sizes.values()), "float32")
        with nk.settings(engine="numpy"):
            expected = model.predict(x)
        with nk.settings(target="host" if modelled else chosen, threads=1):
            assert_array_equal(model.predict(x), expected)


@pytest.mark.parametrize("chosen", [VECTORS, TILES], ids=str)
def test_factors_are_rounded_to_the_nearest_even_and_sums_are_not(chosen, bfloat16, monkeypatch):
    use_models(monkeypatch, *chosen)
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, "float32") for shape in [(41, 75), (75, 50)])
    x[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # halfway between two
    x[1, 74], x[2, 3] = np.array(0x7F800001, "uint32").view("float32"), np.inf
    with np.errstate(invalid="ignore"):
        expected = to_bfloat16(x) @ to_bfloat16(w)
    step = product()
    assert_allclose(step(x, w), expected, atol=1e-5)
    assert "bfloat16 in 1 of its kernels" in step.explain(x, w).engine


@pytest.mark.parametrize(
    ("chosen", "sizes", "window", "stride", "batch"),
    [
        (VECTORS, (7, 6, 9), 3, 2, 5),
        (TILES, (9, 8, 18), 3, 2, 5),
        (TILES, (1, 1, 53), 1, 1, 9),
        (TILES, (1, 1, 40), 1, 1, 1301),
    ],
    ids=str,
)
def test_gradients_of_whole_numbers_are_exact(
    chosen, sizes, window, stride, batch, bfloat16, monkeypatch
):
    use_models(monkeypatch, *chosen)

    @nk.compile(x="N H W C", w="KH KW C K")
    def step(x, w):
        patches = ops.windows(x, {"H": window, "W": window}, stride=stride, padding="same")
        y = ops.dot(patches, w, "KH KW C")
        return y, *nk.grad((y * ops.stop_gradient(ops.sign(y))).sum(), [x, w])

    rng, shapes = np.random.default_rng(0), [(batch, *sizes), (window, window, sizes[2], 35)]
    x, w = (rng.integers(-9, 10, shape).astype("float32") for shape in shapes)
    with nk.settings(engine="numpy"):
        expected = step(x, w)
    for found, wanted in zip(step(x, w), expected):
        assert_array_equal(found, wanted)
    assert "bfloat16 in 3 of its kernels" in step.explain(x, w).engine


def test_distances_and_small_products_stay_in_float32(monkeypatch):
    use_models(monkeypatch, *TILES)
    x = np.random.default_rng(0).standard_normal((256, 128), "float32")
    model = nk.Sequential(nk.Input(C=128), nk.Euclidean(512), nk.Dense(8), seed=0)
    with nk.settings(precision="bfloat16", threads=1):
        assert "no product is large enough" in model.explain(x).engine


def test_without_the_instructions_all_runs_in_float32(monkeypatch):
    monkeypatch.setattr(instructions, "FOR_BFLOAT16", {})
    x = np.random.default_rng(0).standard_normal((128, 128), "float32")
    step = product()
    with nk.settings(precision="bfloat16"):
        found = step(x, x)
        assert "no instructions for bfloat16" in step.explain(x, x).engine
    assert_array_equal(found, step(x, x))


def test_this_cpu_passes_the_proof_of_all_that_it_has():
    host = target.resolve("host")
    for table, dtype in [(instructions.FOR_BYTES, "int32"), (instructions.FOR_BFLOAT16, "float32")]:
        names = table.get(host.name, ())[:1]
        has = tuple(x for x in names if f"+{x}" in host.features.split(","))
        proven = instructions._with_proven(host, names, dtype, runner.run_once)
        assert proven.instructions == has or host.is_arm


@pytest.mark.parametrize("is_granted", [False, True])
def test_tiles_are_used_only_if_granted_and_right(is_granted, monkeypatch):
    monkeypatch.setattr(instructions, "_has_tiles", lambda: is_granted)
    cpu = replace(real_target("avx512", ["avx512vnni", "amx-int8"]), instructions=())
    tried = []

    def run(program, chosen, arrays):
        tried.append(chosen.instructions[-1])
        return [arrays[0] @ arrays[1] + chosen.has("amx-int8")]

    def prove():
        return instructions._with_proven(cpu, instructions.FOR_BYTES["avx512"], "int32", run)

    if is_granted:
        with pytest.warns(RuntimeWarning, match="amx-int8 gave a wrong product"):
            prove()
    assert prove().instructions == ("avx512vnni",)
    assert tried == ["avx512vnni", "amx-int8"][: 1 + is_granted]


@pytest.mark.parametrize(("name", "names", "dtype", "mnemonic"), REAL, ids=str)
def test_the_proof_compiles_to_the_instruction(name, names, dtype, mnemonic):
    def run(program, chosen, arrays):
        assembly = dict(compiler.stage_texts(program, chosen, {}, ["asm"]))["asm"]
        assert mnemonic in assembly
        assert assembly.count("ldtilecfg") == assembly.count("tilerelease") == ("tdp" in mnemonic)
        return [None]

    instructions.is_exact(real_target(name, names), dtype, run)


START = """
.global _start
_start:
    ldr x0, =bindings
    bl place
    ldr x0, =arrays
    ldr x1, =bindings
    ldr x2, =workspace
    mov x3, 0
    mov x4, 0
    bl run
    mov x0, 1
    ldr x1, =result
    ldr x2, ={size}
    mov x8, 64 // write
    svc 0
    mov x0, 0
    mov x8, 93 // exit
    svc 0
.data
.balign 64
arrays: .quad left, right, result
left: .incbin "left"
right: .incbin "right"
.bss
.balign 64
bindings: .zero 4096
workspace: .zero 4194304
result: .zero {size}
"""


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-ld")),
    reason="needs qemu-user and binutils-aarch64-linux-gnu",
)
@pytest.mark.parametrize(("names", "dtype"), [x[1:3] for x in REAL if x[0] == "neon"], ids=str)
def test_arm_passes_the_proof_in_an_emulator(names, dtype, tmp_path):
    def run(program, chosen, arrays):
        (result,) = program.results
        text = dict(compiler.stage_texts(program, chosen, {}, ["llvm"]))["llvm"]
        (tmp_path / "code.o").write_bytes(jit.compile_object(text, chosen))
        (tmp_path / "start.s").write_text(START.format(size=4 * np.prod(result.shape)))
        for name, array in zip(["left", "right"], arrays):
            array.tofile(tmp_path / name)
        for command in [
            "aarch64-linux-gnu-as start.s -o start.o",
            "aarch64-linux-gnu-ld start.o code.o -o program",
            "qemu-aarch64 -cpu max program",
        ]:
            output = subprocess.check_output(command.split(), cwd=tmp_path)
        return [np.frombuffer(output, dtype).reshape(result.shape)]

    assert instructions.is_exact(real_target("neon", names), dtype, run)
