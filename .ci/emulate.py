"""Runs tests on other platforms, from Debian or Ubuntu on x86-64.

    python .ci/emulate.py                        # the tests of emulated.toml, on each platform
    python .ci/emulate.py windows                # of one
    python .ci/emulate.py arm tests/ir -k sizes  # any arguments of pytest
    python .ci/emulate.py actionlint             # checks the workflow that tests on real machines

    arm      Linux on a Snapdragon X, under qemu
    apple    the same Linux, but with the Mach-O code that an Apple M1 gets
    windows  Windows on this CPU, under Wine

Each is set up once, in the folder that NETKILN_EMULATORS names, or else in `.emulators`.
"""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import rattler

PROJECT = Path(__file__).resolve().parents[1]
HOME = Path(os.environ.get("NETKILN_EMULATORS") or PROJECT / ".emulators").resolve()
PYTHON = "3.12"
REQUIREMENTS = [
    *tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"],
    *("gymnasium", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist"),
]
IDLE_PLUGINS = ["cacheprovider", "hypothesispytest", "platformdirs"]

# qemu would show this machine's file, from which LLVM takes the CPU's name.
SNAPDRAGON = """\
processor\t: 0
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics asimddp bf16
CPU implementer\t: 0x51
CPU part\t: 0x001
"""
AS_AN_APPLE = """\
import ctypes

import llvmlite.binding as llvm

llvm.get_process_triple = lambda: "arm64-apple-darwin23.0.0"
llvm.get_host_cpu_name = lambda: "apple-m1"
for name in "memcpy memmove memset bzero erf sin sinf cos cosf pow powf fmod fmodf".split():
    llvm.add_symbol(f"_{name}", ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value)
"""
# safetensors needs this library, which Wine has only from version 9.
BCRYPT = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def install_system_packages(*names):
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ", *names]
    if subprocess.run(query, capture_output=True).stdout.split() != [b"installed"] * len(names):
        apt = ["sudo"] * bool(os.geteuid()) + ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
        run(*apt, "update")
        run(*apt, "install", "--yes", "--no-install-recommends", *names)


def install_from_conda(folder, platform, spec):
    async def install():
        subdir = rattler.Subdir(platform)
        glibc = rattler.PackageName("__glibc"), rattler.Version("2.28"), rattler.BuildString("0")
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            platforms=[subdir, "noarch"],
            virtual_packages=[rattler.GenericVirtualPackage(*glibc)],
        )
        await rattler.install(records, folder, platform=subdir, show_progress=False)

    if not (folder / "conda.installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        asyncio.run(install())
        (folder / "conda.installed").touch()


def install_wheels(folder, tags, *groups):
    stamp, wanted = folder / "wheels.installed", " ".join(map(" ".join, groups))
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        wheels = ["--only-binary=:all:", "--no-warn-conflicts", f"--python-version={PYTHON}"]
        for group in groups:
            run(*pip, *wheels, *(f"--platform={x}" for x in tags), f"--target={folder}", *group)
        stamp.write_text(wanted)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def variables(paths, as_text=str, separator=":"):
    return {
        "PYTHONPATH": separator.join(map(as_text, [PROJECT / "src", *paths])),
        "PYTHONPYCACHEPREFIX": as_text(HOME / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
        "NETKILN_ENGINE": "native",
        "NETKILN_THREADS": "2",
    }


def arm(*paths):
    """Each platform's function sets it up, and gives the command and variables of its Python."""
    folder, tags = HOME / "arm", ["manylinux_2_28_aarch64", "manylinux2014_aarch64"]
    install_system_packages("qemu-user-static", "libc6-arm64-cross")
    install_from_conda(folder, "linux-aarch64", f"python={PYTHON}")
    install_wheels(folder / f"lib/python{PYTHON}/site-packages", tags, REQUIREMENTS)
    root = write(folder / "root/proc/cpuinfo", SNAPDRAGON).parents[1]
    if not (root / "lib").exists():
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    qemu = f"qemu-aarch64-static -cpu max,sve=off,sme=off,pauth=off -L {shlex.quote(str(root))}"
    # Python takes the script for itself, so that its child processes are emulated too.
    text = f'#!/bin/sh\nexec {qemu} -0 "$0" "${{0%/*}}/python{PYTHON}" "$@"\n'
    (script := write(folder / "bin/emulated", text)).chmod(0o755)
    return [script], variables(paths)


def apple():
    return arm(write(HOME / "apple/sitecustomize.py", AS_AN_APPLE).parent)


def windows():
    def drive_z(path):
        return f"Z:{path}"

    folder = HOME / "windows"
    install_system_packages("wine", "wine64", "binutils")
    install_from_conda(folder, "win-64", f"python={PYTHON}")
    # pip takes what a package needs on Linux: no colorama for pytest, and CUDA for PyTorch.
    wheels = [*REQUIREMENTS, "colorama", "sympy"], ["--no-deps", "torch==2.13.0"]
    install_wheels(folder / "Lib/site-packages", ["win_amd64"], *wheels)
    wine = {
        "WINEPREFIX": str(folder / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=",
        "WINEPATH": drive_z(folder / "Library/bin"),
        "KMP_AFFINITY": "disabled",  # PyTorch's OpenMP asks for what Wine lacks
    }
    if not (library := folder / "bcryptprimitives.dll").exists():
        (folder / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # it crashes Wine 8
        run("wine", "winecfg", "-v", "win10", env=os.environ | wine)
        exports = write(folder / "bcrypt.def", BCRYPT)
        run("ld", "-m", "i386pep", "--shared", "-e", "0", exports, "-o", library)
    return ["wine", folder / "python.exe"], wine | variables([], drive_z, ";")


def passes(python, environment, arguments):
    """Through pipes, since Wine cannot give Python every kind of file as a standard stream."""
    with tempfile.TemporaryDirectory() as cache:
        command = [*python, "-m", "pytest", "-q", *(f"-pno:{x}" for x in IDLE_PLUGINS), *arguments]
        environment = os.environ | environment | {"NETKILN_CACHE": cache}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, bufsize=0, cwd=PROJECT, env=environment, **pipes) as tests:
            while printed := tests.stdout.read(4096):
                os.write(sys.stdout.fileno(), printed)
    return tests.returncode == 0


def chosen(name):
    files = tomllib.loads(Path(__file__).with_name("emulated.toml").read_text())[name]
    return [
        f"tests/{x}{test and '::'}{test}" for x, tests in files.items() for test in tests or [""]
    ]


def main(name=None, *arguments):
    platforms = {x.__name__: x for x in (arm, apple, windows)}
    if name == "actionlint":
        install_from_conda(HOME / name, "linux-64", name)
        return subprocess.call([HOME / name / "bin" / name], cwd=PROJECT)
    if name not in (None, *platforms):
        return __doc__
    failed = []
    for each in [name] if name else platforms:
        print(f"== {each}", flush=True)
        python, environment = platforms[each]()
        if not passes(python, environment, arguments or chosen(each)):
            failed.append(each)
    return f"Tests failed on: {', '.join(failed)}." if failed else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
