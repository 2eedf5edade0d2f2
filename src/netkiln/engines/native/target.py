"""The CPUs that code is generated for."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from netkiln.engines.native import cpus
from netkiln.engines.native.tuning import KIB
from netkiln.errors import UsageError
from netkiln.support.arguments import look_up


@dataclass(frozen=True)
class Target:
    """What the planner needs to know about a CPU, and what LLVM needs."""

    name: str
    vector_bytes: int
    registers: int
    panel_bytes: int
    """The share of the second-level cache that one operand of a reduction may fill."""
    triple: str
    cpu: str
    features: str = ""
    instructions: tuple[str, ...] = ()
    """Those for narrow products that code may use, as `instructions.py` names them."""

    def has(self, *instructions: str) -> bool:
        return any(name in self.instructions for name in instructions)

    @property
    def rounds(self) -> bool:
        """Whether large products take bfloat16 factors."""
        return self.has("avx512bf16", "bf16")

    @property
    def has_avx2(self) -> bool:
        return "+avx2" in self.features or cpus.TUNED.get(self.cpu) in ("avx2", "avx512")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# A CPU's name implies SVE even where its system has that switched off.
_NEON = "+neon,-sve,-sme"
TARGETS = {
    "avx512": Target("avx512", 64, 32, 512 * KIB, _X86, "x86-64-v4"),
    "avx2": Target("avx2", 32, 16, 256 * KIB, _X86, "x86-64-v3"),
    "sse2": Target("sse2", 16, 16, 128 * KIB, _X86, "x86-64"),
    "neon": Target("neon", 16, 32, 256 * KIB, _ARM, "generic", _NEON),
}
_NEEDS = {
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"),
    "avx2": ("avx2", "fma", "bmi2"),
    "sse2": (),
}
_TRIPLE = re.compile(
    r"(x86_64|aarch64|arm64)-("
    r"(\w+-)?linux(-gnu|-musl|-android\d*)?|apple-(darwin|macosx?|ios)(\d\d?(\.\d\d?){0,2})?"
    r"|(pc|w64)-windows(-msvc|-gnu)?|(unknown-)?freebsd[\d.]*|(unknown-)?none(-elf)?)",
    re.ASCII,
)


def supported() -> list[str]:
    """The targets that this CPU runs, widest first."""
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return ["neon"]
    if not triple.startswith("x86_64"):
        raise UsageError(
            f"The native engine runs on x86-64 and 64-bit Arm, not on {triple}. "
            "Set NETKILN_ENGINE=numpy."
        )
    features = llvm.get_host_cpu_features()
    return [name for name, needs in _NEEDS.items() if all(map(features.get, needs))]


@functools.cache
def resolve(name: str) -> Target:
    names = supported()
    name = names[0] if name == "host" else name
    if name not in names:
        raise UsageError(f"This CPU cannot run the target {name}. It runs {', '.join(names)}.")
    target = replace(TARGETS[name], triple=llvm.get_process_triple())
    if name != names[0]:
        return target
    features = ",".join(filter(None, [llvm.get_host_cpu_features().flatten(), target.features]))
    return _tuned(replace(target, features=features), llvm.get_host_cpu_name())


def named(cpu: str = "host", triple: str | None = None) -> Target:
    """The target for code that runs elsewhere.

    `cpu` is "host", a target's name or LLVM's name for a CPU. `triple` names the system, which is
    otherwise this one, on that CPU's architecture.
    """
    if cpu == "host":
        target = resolve(cpu)
    else:
        name = look_up("CPU", cpu, {name: name for name in TARGETS} | cpus.KNOWN)
        target = _tuned(TARGETS[name], cpu)
    architecture = "aarch64" if target.is_arm else "x86_64"
    if triple is None:
        return replace(target, triple=re.sub("^[^-]*", architecture, llvm.get_process_triple()))
    if not _TRIPLE.fullmatch(str(triple)) or triple.startswith("x86_64") == target.is_arm:
        raise UsageError(
            f"The CPU {cpu} needs a triple such as {architecture}-linux-gnu, "
            f"{architecture}-apple-darwin, {architecture}-pc-windows-msvc or "
            f"{architecture}-none-elf, not {triple!r}."
        )
    # LLVM reads a triple by position, and would take "linux" for the vendor.
    return replace(target, triple=re.sub(r"^(\w+)-(?=linux|freebsd|none)", r"\1-unknown-", triple))


def _tuned(target: Target, cpu: str) -> Target:
    return replace(target, cpu=cpu) if cpu in cpus.TUNED else target
