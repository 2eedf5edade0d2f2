"""Whatever state the compile cache is in, it costs time at most."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import netkiln as nk
from netkiln.engines.native.runtime import cache

X = np.arange(6, dtype="float32")
posix = pytest.mark.skipif(os.name != "posix", reason="needs owners, modes and named pipes")


@pytest.fixture
def folder(compilations, tmp_path):
    with nk.settings(engine="native"):
        yield tmp_path / "cache"


def check(factor=2):
    np.testing.assert_array_equal(nk.compile(x="N")(lambda x: x * factor)(X), X * factor)


def store(name, size=1000):
    return cache.cached(name, lambda: cache.CachedCode(name.encode().ljust(size), {"name": name}))


def test_a_second_step_of_the_same_program_loads_from_the_cache(folder, compilations):
    check(), check()
    assert len(compilations) == 1


@posix
def test_the_cache_is_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        check()
    finally:
        os.umask(umask)
    assert [x.stat().st_mode & 0o777 for x in (folder, *folder.iterdir())] == [0o700, 0o600]


DAMAGES = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "zeroed": lambda path: path.write_bytes(path.read_bytes()[:-900] + bytes(900)),
    "empty": lambda path: path.write_bytes(b""),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "huge": pytest.param(lambda path: os.truncate(path, 2**40), marks=posix),
    "writable by all": pytest.param(lambda path: path.chmod(0o666), marks=posix),
    "a pipe": pytest.param(lambda path: (path.unlink(), os.mkfifo(path)), marks=posix),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_an_entry_that_cannot_be_trusted_is_compiled_again(damage, folder, compilations):
    check()
    damage(*folder.iterdir())
    check()
    assert len(compilations) == 2 and len(list(folder.iterdir())) == 1


def test_the_entry_of_another_program_is_not_taken(folder):
    check(2), check(3)
    first, second = folder.iterdir()
    second.write_bytes(first.read_bytes())
    check(2), check(3)


@posix
def test_the_entries_of_another_user_are_neither_run_nor_evicted(folder, compilations, monkeypatch):
    check()
    monkeypatch.setattr(cache, "_USER", os.getuid() + 1)
    check()
    cache._evict(folder, 0)
    assert len(compilations) == 2 and any(folder.iterdir())


def test_a_cache_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("a file where the folder should be")
    check()


def test_a_read_only_cache_is_still_read(folder, compilations, monkeypatch):
    def refuse(*arguments, **options):  # modes would not stop root
        raise PermissionError

    check(2)
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(os, "replace", refuse)
    check(2), check(3)
    assert len(compilations) == 2 and len(list(folder.iterdir())) == 1


def test_a_user_without_a_home_gets_no_folder_named_tilde(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("NETKILN_CACHE")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: Path("~/.cache", name))
    monkeypatch.chdir(tmp_path)
    check()
    assert not any(tmp_path.iterdir())


def test_the_cache_drops_its_oldest_entries_and_no_other_file(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 5000)
    folder.mkdir()
    (folder / "notes.code").write_text("mine")
    for number in range(10):
        store(f"entry {number}")
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        store("used all along")
    kept = b"".join(path.read_bytes() for path in folder.iterdir())
    assert 3000 < len(kept) <= 5000
    assert all(text in kept for text in (b"mine", b"entry 9", b"used all along"))


def test_writers_that_evict_each_other_all_get_their_own_entry(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 5000)
    names = [f"entry {number % 7}" for number in range(400)]
    with ThreadPoolExecutor(8) as pool:
        assert [entry.code.decode().strip() for entry in pool.map(store, names)] == names


def test_the_key_covers_every_package_that_the_compiler_imports():
    root = Path(nk.__file__).parent
    sources = [x for package in cache.HASHED for x in (root / package).rglob("*.py")]
    pattern = re.compile(r"^ *from netkiln(?:\.| import )(\w+)", re.MULTILINE)
    imported = {name for x in sources for name in pattern.findall(x.read_text(encoding="utf-8"))}
    assert imported == {*cache.HASHED, "config", "errors", "support"}  # those shape no code


@pytest.mark.parametrize("changed", ["engines/base.py", "engines/native/tuning.py", "ir/dtypes.py"])
def test_a_change_to_the_compiler_changes_the_key(changed, monkeypatch):
    before, read = cache._compiler_digest(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda x: read(x) + (b"#" if x.match(changed) else b""))
    assert cache._compiler_digest() != before
