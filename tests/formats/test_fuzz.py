"""Mutated files of every format end in a model or an nk.Error, within caps on memory and time.

FUZZ is the range of the seeds for each of the five readers, so this runs 10,000 cases:

    FUZZ=0:2000 pytest tests/formats/test_fuzz.py
"""

import contextlib
import copy
import hashlib
import json
import os
import random
import resource
import signal
import struct
import traceback
from pathlib import Path

import bigdl_files
import dl4j_networks
import mutations
import numpy as np
import onnx
import pytest
from dl4j_files import Writer, array
from formats.test_bigdl_modules import CASES as MODULES
from saved_models import small, tangled

import netkiln as nk
from netkiln.checkpoint import container
from netkiln.interop.bigdl.modules import CLASSES
from netkiln.interop.dl4j.network import topology_of

SEEDS = range(*map(int, os.environ.get("FUZZ", "0:80").split(":")))
MEMORY, SECONDS = 2**29, 5


class TooSlow(BaseException):
    """No handler for Exception turns it into a message."""


@contextlib.contextmanager
def capped():
    def interrupt(*_):
        raise TooSlow

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def repeat(mutate, rng, data):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        mutate(rng, data)
    return data


def models():
    images = nk.Conv(2, 3, padding="same"), nk.BatchNorm(), nk.MaxPool(2), nk.Dense(2), nk.Softmax()
    words = nk.Embedding(5, 4), nk.LayerNorm(), nk.Dropout(0.1), nk.GlobalMeanPool()
    return [
        small(),
        nk.Sequential(nk.Input(H=4, W=4, C=1), *images, seed=0),
        nk.Sequential(nk.Input(T=None, dtype="int64"), *words, seed=0),
        nk.Sequential(nk.Input(T=None, C=2), nk.GRU(2), nk.LastStep(), seed=0),
    ]


def written_by_hand():
    texts = Path(__file__).with_name("fuzzed.onnxtxt").read_text().split("\n\n")
    return list(map(onnx.parser.parse_model, texts))


def with_checksum(path, saved, load):
    """From what is saved to a function that writes a mutation of it, and gives its reader."""
    originals = []
    for x in saved:
        x.save(path) if isinstance(x, nk.Trainer) else nk.save(x, path)
        originals.append(container.unpacked(path))

    def mutated(rng):
        text, arrays = rng.choice(originals)
        parts, arrays, name = json.loads(text), dict(arrays), rng.choice(sorted(arrays))
        if rng.random() < 0.1:
            x = arrays.pop(name)
            arrays[rng.choice([name, name, name[1:], name + "x"])] = rng.choice(
                [x.astype("int32"), x.reshape(-1)[:0], x[None], np.full_like(x, -1)]
            )
        else:
            repeat(mutations.in_json, rng, parts.get("trainer", parts))
        path.write_bytes(container.packed(json.dumps(parts), arrays))
        return load

    return mutated


def nk_models(path):
    onnx.save(written_by_hand()[-1], path.with_suffix(".onnx"))
    imported = nk.load(path.with_suffix(".onnx"))
    table = nk.Sequential(nk.Input(columns=["age", "height"]), nk.Dense(1))
    return with_checksum(path, [*models(), tangled(own=True), imported, table], nk.load)


def nk_trainers(path):
    optimizers = nk.optim.adam(1e-2), nk.optim.sgd(0.1, momentum=0.9)
    trainers = [nk.Trainer(small(), "cross_entropy", x, metrics=["accuracy"]) for x in optimizers]
    trainers[0].fit(np.ones((4, 3)), [0, 1, 1, 0], batch_size=2, progress=False)
    taken_over = nk.Trainer.load(written(path.parent, *dl4j_networks.NETWORKS[0]))
    return with_checksum(path, [*trainers, taken_over], nk.Trainer.load)


def written(folder, configuration, entries):
    """With as many parameters as the configuration asks for, if those are few."""
    size = 1
    with contextlib.suppress(Exception):  # the reader then meets the same fault
        size = min(topology_of(configuration).size, 10**4)
    values = array(np.linspace(0.1, 1, size), "FLOAT") if size else b""
    return Writer(folder).write(configuration, **{"coefficients": values} | entries)


def dl4j_zips(path):
    def mutated(rng):
        configuration, entries = copy.deepcopy(rng.choice(dl4j_networks.NETWORKS))
        if rng.random() < 0.2:
            entries["coefficients"] = array(np.ones(topology_of(configuration).size))
            name = rng.choice(sorted(entries))
            entries[name] = mutations.in_bytes(rng, entries[name][:150]) + entries[name][150:]
        else:
            repeat(mutations.in_json, rng, configuration)
        written(path.parent, configuration, entries).replace(path)
        return rng.choice([nk.load, nk.Trainer.load])

    return mutated


def bigdl_models(path):
    def mutated(rng):
        case, weights = rng.choice(MODULES), path.with_suffix(".bin")
        is_apart = rng.random() < 0.1
        weights.unlink(missing_ok=True)
        data = bigdl_files.write(
            case.module, path, weights=weights if is_apart else None
        ).read_bytes()
        if is_apart:
            body = weights.read_bytes()[:-20]
            body = mutations.in_bytes(rng, body[:20]) + body[20:]
            weights.write_bytes(body + struct.pack(">i", 16) + hashlib.md5(body).digest())
        else:
            message = repeat(mutations.in_message, rng, CLASSES["Module"].FromString(data))
            path.write_bytes(message.SerializeToString())
        inputs = [nk.Input(**dict(zip("PQRS", shape))) for shape in case.shapes]
        chosen = rng.choice([inputs, inputs, None])
        return lambda path: nk.load(path, inputs=chosen)

    return mutated


def onnx_models(path):
    originals = [onnx.load(nk.save(model, path) or path) for model in models()[:2]]
    originals += written_by_hand()

    def mutated(rng):
        message = repeat(mutations.in_message, rng, copy.deepcopy(rng.choice(originals)))
        path.write_bytes(message.SerializeToString())
        return nk.load

    return mutated


READERS = {
    "model.nk": nk_models,
    "trainer.nk": nk_trainers,
    "dl4j.zip": dl4j_zips,
    "bigdl.model": bigdl_models,
    "model.onnx": onnx_models,
}


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="The caps are those of Linux.")
@pytest.mark.filterwarnings("ignore:Training will differ")
@pytest.mark.parametrize("name", READERS)
def test_a_mutated_file_gives_a_model_or_an_error(name, tmp_path):
    path, faults, loaded = tmp_path / name, [], 0
    with nk.settings(engine="numpy"):
        mutated = READERS[name](path)
    for seed in SEEDS:
        rng = random.Random(seed)
        load = mutated(rng)
        if rng.random() < 0.1:
            path.write_bytes(mutations.in_bytes(rng, path.read_bytes() or b"\0"))
        try:
            with capped():
                found = load(path)
                assert getattr(found, "model", found).summary()
            loaded += 1
        except (Exception, TooSlow) as error:
            # The last resort of the readers quotes a Python error, which tells users nothing.
            if not isinstance(error, nk.Error) or "do not fit together" in str(error):
                last = traceback.extract_tb((error.__cause__ or error).__traceback__)
                frame = [x for x in last if "netkiln" in x.filename or x is last[0]][-1]
                faults.append(f"{seed} {Path(frame.filename).name}:{frame.lineno} {error!r}")
    assert not faults, "\n".join(faults)
    assert len(SEEDS) / 25 < loaded < len(SEEDS)
