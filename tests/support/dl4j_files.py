"""A writer of DL4J zips, in the layout of its latest release."""

import json
import struct
import zipfile

import numpy as np

import netkiln as nk


def string(text):
    return struct.pack(">H", len(text)) + text.encode()


def array(values, kind="DOUBLE"):
    values = np.asarray(values, {"DOUBLE": ">f8", "FLOAT": ">f4"}[kind]).reshape(-1)
    shape = np.array([1, len(values), 1, 0, 1, 99], ">i8")
    return b"".join(
        string("MIXED_DATA_TYPES") + struct.pack(">q", len(x)) + string(name) + x.tobytes()
        for name, x in (("LONG", shape), (kind, values))
    )


def normalizer(kind, code, *values, arrays=()):
    start = string("NORMALIZER") + struct.pack(">i", 1) + string(kind)
    return start + struct.pack(f">{code}", *values) + b"".join(map(array, arrays))


def of(kind, **fields):
    return {"@class": f"org.deeplearning4j.nn.conf.{kind}", **fields}


def layer(kind, nin=None, nout=None, activation="Identity", **fields):
    function = of(f"Activation{activation}") if isinstance(activation, str) else activation
    defaults = {"nin": nin, "nout": nout, "activationFn": function, "regularization": []}
    return of(kind, **defaults | fields)


def chain(*layers, preprocessors=None, **fields):
    confs = [{"layer": x} for x in layers]
    return {"confs": confs, "inputPreProcessors": preprocessors or {}, **fields}


def graph(inputs, outputs, **vertices):
    """Each vertex is (object, *inputs). A layer is put in a LayerVertex."""
    return {
        "networkInputs": inputs.split(),
        "networkOutputs": outputs.split(),
        "vertexInputs": {name: sources for name, (_, *sources) in vertices.items()},
        "vertices": {
            name: x if x["@class"].endswith("Vertex") else of("LayerVertex", layerConf={"layer": x})
            for name, (x, *_) in vertices.items()
        },
    }


class Writer:
    """It draws parameters in the order of the file, and writes them with a configuration."""

    def __init__(self, folder):
        self.path, self.rng, self.runs = folder / "model.bin", np.random.default_rng(0), []

    def draw(self, *shape, order="C", low=-1):
        values = self.rng.uniform(low, 1, shape)
        self.runs.append(values.reshape(-1, order=order))
        return values

    def affine(self, inputs, outputs):
        return self.draw(inputs, outputs, order="F"), self.draw(outputs)

    def write(self, configuration, **entries):
        contents = {
            "configuration.json": json.dumps(configuration),
            "coefficients.bin": array(np.concatenate(self.runs)) if self.runs else b"",
        } | {f"{name}.bin": data for name, data in entries.items()}
        with zipfile.ZipFile(self.path, "w", zipfile.ZIP_DEFLATED) as file:
            for name, data in contents.items():
                file.writestr(name, data)
        return self.path

    def load(self, configuration, **entries):
        """Every model must also come back from a .nk file."""
        nk.save(nk.load(self.write(configuration, **entries)), self.path.with_suffix(".nk"))
        return nk.load(self.path.with_suffix(".nk"))
