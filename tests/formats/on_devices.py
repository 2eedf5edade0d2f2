"""Exports on other machines and compilers, and many more random programs: `make test-exports`."""

import re
from pathlib import Path

import numpy as np
import pytest
from c_exports import WARNINGS, run
from formats.test_c_code import GROUPS, LAYERS, LENGTH, check_programs, group_model
from generated_networks import attention
from generated_programs import Generator, generated, generated_with_control
from small_limits import shrink_limits

import netkiln as nk
from examples import call_from_java

DEVICES = Path(__file__).parent / "devices"
STACK_BYTES, CODE_BYTES = 1024, 10_000
"""Beside what the header states, for the policy, the episode and libm together."""


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    """A trained policy, its folder, and the bytes of RAM and of constants in its header."""
    agent, folder = nk.rl.PPO(nk.rl.envs.Pendulum(), seed=0), tmp_path_factory.mktemp("pendulum")
    agent.learn(200_000, progress=False)
    nk.save(agent.policy, folder / "policy.c")
    sizes = re.findall(r"#define POLICY_\w+_BYTES (\d+)", (folder / "policy.h").read_text())
    return agent.policy, folder, *map(int, sizes)


def check_episode(policy, numbers):
    """The device's actions are the policy's, and they hold the pendulum upright."""
    faults, *steps = numbers
    steps = np.reshape(steps, (200, 5))
    assert faults == 0 and not steps[:, 0].any()
    np.testing.assert_allclose(steps[:, 4:], policy.predict(steps[:, 1:4]), rtol=0, atol=1e-5)
    assert steps[0, 1] < -0.9 and steps[100:, 1].min() > 0.95


@pytest.mark.parametrize("level", ["-O2", "-Os"])
def test_a_policy_swings_a_pendulum_up_on_a_cortex_m4(pendulum, level):
    policy, folder, ram, constants = pendulum
    flags = ["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", level, "-I."]
    run("arm-none-eabi-gcc", *flags, *WARNINGS, "-c", "policy.c", "-o", "m4.o", cwd=folder)
    sizes = {"STATE": ram, "STACK": STACK_BYTES, "FLASH": constants + CODE_BYTES}
    flags += [f"-Wl,--defsym={name}_BYTES={size}" for name, size in sizes.items()]
    flags += ["-nostartfiles", "-Wl,--gc-sections", "-T", DEVICES / "cortex_m4.ld", "-o", "m4.elf"]
    sources = DEVICES / "cortex_m4.c", DEVICES / "episode.c", "m4.o", "-lm"
    run("arm-none-eabi-gcc", *flags, *sources, cwd=folder)
    board = "-M mps2-an386 -display none -nic none -serial none -monitor none -kernel m4.elf"
    output = "-chardev file,id=out,path=m4.txt -semihosting-config enable=on,chardev=out"
    run("qemu-system-arm", *board.split(), *output.split(), cwd=folder, timeout=300)
    *numbers, stack = np.frombuffer(bytes.fromhex((folder / "m4.txt").read_text()), ">f4").tolist()
    check_episode(policy, numbers)
    assert stack < STACK_BYTES
    flash = int(run("arm-none-eabi-size", "m4.o", cwd=folder).split()[6])
    print(
        f"{level}: state {ram}, constants {constants}, code {flash - constants}, stack {stack:.0f}"
    )


@pytest.mark.parametrize("vectors", [[], ["-msimd128"]])
def test_a_policy_swings_a_pendulum_up_in_webassembly(pendulum, vectors):
    """The stack lies first, so that it cannot outgrow its room, and the memory cannot grow."""
    policy, folder, ram, constants = pendulum
    linker = f"--no-entry --stack-first -z stack-size={STACK_BYTES} --max-memory=65536"
    linker += " --export=episode --export=__data_end --allow-undefined"
    flags = ["--target=wasm32-wasi", "-O2", *vectors, *WARNINGS, "-nostartfiles", "-I."]
    flags += ["-Dsinf=sine", "-Dcosf=cosine"]  # so that the pendulum's physics brings no tables
    flags += [",".join(["-Wl", *linker.split()]), "-o", "policy.wasm"]
    run("clang", *flags, DEVICES / "episode.c", "policy.c", cwd=folder)
    *numbers, end = map(float, run("node", DEVICES / "wasm.js", folder / "policy.wasm").split())
    check_episode(policy, numbers)
    assert end <= STACK_BYTES + constants + ram + 64  # the self-test's numbers, and alignment


@pytest.mark.parametrize("is_quantized", [False, True])
def test_an_object_for_arm_passes_its_self_test_there(is_quantized, tmp_path):
    layers = nk.Conv(16, 3, padding="causal"), nk.TransformerBlock(2, causal=True), nk.LSTM(24)
    model = nk.Sequential(nk.Input(T=None, C=40), *layers, seed=0)
    model = model.quantized() if is_quantized else model
    nk.save(model, tmp_path / "net.o", cpu="cortex-a72", triple="aarch64-linux-gnu", max_length=8)
    (tmp_path / "main.c").write_text(
        '#include "net.h"\nstatic net_state state;\nstatic float x[40], y[24];\n'
        "int main(void) { return net_self_test(&state, x, y); }"
    )
    flags = "--target=aarch64-linux-gnu", "-fuse-ld=lld", "-static"
    run("clang", *flags, "main.c", "net.o", "-lm", "-o", "main", cwd=tmp_path)
    run("qemu-aarch64-static", "-cpu", "cortex-a72", tmp_path / "main")


@pytest.mark.parametrize("group", range(GROUPS))
def test_no_layer_draws_a_warning_from_an_optimizing_compiler(group, rng, tmp_path):
    model, _ = group_model(LAYERS[group::GROUPS], rng)
    nk.save(model, tmp_path / "layers.c", sizes={"T": LENGTH})
    for compiler in ("gcc", "clang", "arm-none-eabi-gcc"):
        run(compiler, *WARNINGS, "-O2", "-c", "layers.c", cwd=tmp_path)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("suffix", [".c", ".o"])
def test_more_generated_programs(suffix, seed, tmp_path, monkeypatch):
    if seed % 2:
        shrink_limits(monkeypatch)
    images = generated(seed, [Generator.image_block, Generator.keep])
    cases = [generated(seed), generated_with_control(seed, holds=seed % 4 > 0), images]
    cases += [attention(seed), attention(seed + 8)] if seed % 2 else []
    check_programs(cases, tmp_path, suffix, ["-O2"])


def test_java_agrees_with_python(capsys):
    call_from_java.main([])
    found = re.search(r"on 360 of 360 images, and is right on ([\d.]+)%", capsys.readouterr().out)
    assert float(found[1]) > 95
