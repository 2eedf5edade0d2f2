"""Which CPU names reach LLVM, and code for a CPU and a system other than this one."""

import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from processes import in_a_process

import netkiln as nk
from netkiln.engines.native import cpus, target
from netkiln.engines.native.runtime import jit, pool

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def names_that_llvm_knows(triple):
    """It prints them, once in a process."""
    source = "import llvmlite.binding as llvm; llvm.initialize_all_targets()\n"
    source += f"llvm.Target.from_triple({triple!r}).create_target_machine('help')"
    listing = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stderr
    return re.findall(r"Select the (\S+) processor", listing)


@pytest.mark.parametrize(("triple", "plain"), [(X86, "x86-64"), (ARM, "generic")])
def test_whatever_the_host_is_called_llvm_gets_a_name_that_compiles(triple, plain, monkeypatch):
    names = names_that_llvm_knows(triple)
    assert len(names) > 80
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_features", llvm.FeatureMap)
    given = {}
    for name in [*names, "a-cpu-of-next-year"]:
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda name=name: name)
        given[name] = target.resolve.__wrapped__("host").cpu
    assert set(given.values()) <= {plain, *cpus.TUNED}
    assert all(given.get(x, plain) == plain for x in ("oryon-1", "ampere1b", "prescott", "i686"))


def test_each_name_that_reaches_llvm_compiles_a_dense_layer():
    """`python tests/support/cpu_sweep.py` takes far more."""
    source = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parents[1] / "support")!r})
        import cpu_sweep
        cpu_sweep.sweep(cpu_sweep.NAMES, cpu_sweep.dense_layer)
    """
    assert in_a_process(source).split() == [*cpus.TUNED, "neon"]


def test_the_vectors_of_each_x86_are_those_that_llvm_gives_it():
    text = """define void @double(ptr %at) {
      %x = load <64 x i8>, ptr %at
      %y = add <64 x i8> %x, %x
      store <64 x i8> %y, ptr %at
      ret void
    }"""
    registers = {"avx512": "zmm", "avx2": "ymm", "sse2": "xmm"}
    for name in set(names_that_llvm_knows(X86)) & set(cpus.KNOWN):
        assembly = jit.assembly(text, target.Target(name, 0, 0, 0, X86, name))
        assert re.findall(r"paddb\s+%(.mm)", assembly)[0] == registers[cpus.KNOWN[name]], name


@pytest.mark.parametrize(
    ("cpu", "triple", "start"),
    [
        ("oryon-1", "aarch64-pc-windows-msvc", b"\x64\xaa"),
        ("apple-m1", "arm64-apple-macos11", b"\xcf\xfa\xed\xfe"),
        ("neoverse-v2", "aarch64-linux-gnu", b"\x7fELF"),
        ("znver4", "x86_64-pc-windows-msvc", b"\x64\x86"),
        ("sse2", "x86_64-none-elf", b"\x7fELF"),
    ],
)
def test_an_object_has_the_format_of_its_system(cpu, triple, start):
    chosen = target.named(cpu, triple)
    assert jit.compile_for_linker(pool.generate_pool(chosen), chosen).startswith(start)


@pytest.mark.parametrize(
    ("cpu", "triple", "message"),
    [
        ("neoverse_v2", None, "Unknown CPU 'neoverse_v2'. Did you mean 'neoverse-v2'"),
        ("i686", None, "Unknown CPU"),
        ("apple-m1", "x86_64-linux-gnu", "such as aarch64-linux-gnu"),
        ("znver3", "x86_64-ibm-aix", "not 'x86_64-ibm-aix'"),
    ],
)
def test_a_cpu_or_system_that_llvm_would_die_of_is_refused(cpu, triple, message):
    with pytest.raises(nk.Error, match=message):
        target.named(cpu, triple)


def test_arm_code_needs_no_sve_which_a_system_may_have_switched_off():
    text = """define <2 x i64> @times(<2 x i64> %x, <2 x i64> %y) {
      %product = mul <2 x i64> %x, %y
      ret <2 x i64> %product
    }"""
    assert "z0" not in jit.assembly(text, target.named("neoverse-v2", ARM))


def test_the_pool_orders_memory_on_arm():
    """No x86 and no emulator on one would show that it does not."""
    arm = target.TARGETS["neon"]
    code = dict(
        re.findall(r"^(\w+):(.*?)\.size", jit.assembly(pool.generate_pool(arm), arm), re.M | re.S)
    )
    assert "stlr" in code["launch"] and "ldar" in code["launch"]
    assert re.search("ldaxr.*isb", code["drain"], re.S) and "stlxr" in code["drain"]
