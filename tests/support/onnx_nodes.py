"""Random ONNX nodes, for every operator that the import claims.

A case gives all that a node could take, by the names in the operator's schemas. `write` keeps what
the drawn opset has, as an input or an attribute, and leaves out some of what is optional.
"""

import collections
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from netkiln.interop.onnx.operators import OPERATORS
from netkiln.interop.onnx.operators.recurrent import ACTIVATIONS

DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"} | {
    f"tensor({name})": name for name in ("bool", "uint8", "int32", "uint32", "int64")
}
SCHEMAS = collections.defaultdict(dict)
for _schema in onnx.defs.get_all_schemas_with_history():
    if not _schema.domain and not (_schema.deprecated and _schema.name == "Upsample"):
        SCHEMAS[_schema.name][_schema.since_version] = _schema
OLDEST, NEWEST = 7, 26
"""The opsets that ONNX Runtime runs."""
END = 2**63 - 1
CASES = {}


def opsets(kind):
    """The first opset of each version of an operator."""
    found = {max(since, OLDEST) for since in SCHEMAS[kind] if since <= NEWEST}
    return sorted(found - ({8} if kind == "Scan" else set()))


class Draw:
    """The dice for one node. Its `dtype` is one that the operator takes in its `opset`."""

    def __init__(self, kind, seed):
        self.kind, self.rng = kind, np.random.default_rng([seed, *kind.encode()])
        self.opset = opsets(kind)[seed % len(opsets(kind))]
        self.schema = SCHEMAS[kind][max(v for v in SCHEMAS[kind] if v <= self.opset)]
        data = {"Where": 1, "OneHot": 2}.get(kind, 0)
        types = (self.schema.inputs or self.schema.outputs)[data].types
        dtypes = sorted(DTYPES[name] for name in types if name in DTYPES)
        self.dtype = self.pick(*dtypes, *[x for x in dtypes if x == "float32"] * 3)
        self.outputs = min(self.schema.max_output, 3)
        self.variable = self.pick(0, 1, 9)
        """How many of an input's first axes have a variable size."""

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, value):
        return self.pick(value, None)

    def flag(self):
        return self.pick(None, 0, 1, 1)

    def real(self, low=-2, high=2):
        return self.maybe(self.rng.uniform(low, high))

    def whole(self, low, high, count=None):
        return self.rng.integers(low, high, count, endpoint=True).tolist()

    def shape(self, least=0, most=4):
        return self.whole(1, 5, self.whole(least, most))

    def axis(self, rank):
        return self.whole(-rank * (self.opset >= 11), rank - 1)

    def axes(self, rank, least=1):
        chosen = self.rng.permutation(rank)[: self.whole(min(least, rank), rank)].tolist()
        return [at - rank * self.pick(0, self.opset >= 11) for at in chosen]

    def array(self, shape=None, dtype=None, odd=()):
        """Some floats are whole or halves, so that there are ties. `odd` ones are mixed in."""
        shape, dtype = self.shape() if shape is None else shape, np.dtype(dtype or self.dtype)
        x = self.rng.normal(0, 2, shape)
        if dtype.kind == "b":
            return np.array(x > 0)
        if dtype.kind != "f":
            large = self.whole(0, min(np.iinfo(dtype).max, 2**60), shape) if odd is ODD else 0
            x = np.int64(3 * x) + np.int64(np.sign(x)) * np.int64(large) * self.pick(0, 0, 1)
            return np.array(abs(x) if dtype.kind == "u" else x).astype(dtype)
        x = np.where(self.rng.random(shape) < 0.3, np.round(2 * x) / 2, x)
        return np.array(np.where(self.rng.random(shape) < 0.2, self.pick(x, *odd), x), dtype)

    def part(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick(1, n, n) for n in shape[self.pick(0, self.whole(0, len(shape))) :]]

    def operands(self, count, **options):
        shape = self.shape()
        return [self.array(self.part(shape), **options) for _ in range(count)]


def case(kinds):
    return lambda function: CASES.update(dict.fromkeys(kinds.split(), function))


ODD = (math.nan, math.inf, -math.inf, 1e-6, 30, -30, 89, -89, -200, 1e6, -1e20)


@case(
    "Abs Ceil Cos Cosh Erf Exp Floor Identity IsNaN Log Neg Not BitwiseNot Reciprocal Round Sign "
    "Sin Sinh Sqrt Tan Sigmoid Tanh Softplus Relu LeakyRelu ThresholdedRelu Elu Selu Celu Gelu "
    "HardSigmoid HardSwish Swish Mish Softsign Shrink IsInf Size"
)
def _(d):
    reals = {name: d.real(0.1) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    flags = {name: d.flag() for name in ("detect_negative", "detect_positive")}
    odd = ODD if d.kind != "Shrink" or "float" in d.dtype else ()  # runtimes round large ints
    return [d.array(odd=odd)], dict(approximate=d.pick(None, "none", "tanh"), **reals, **flags)


@case(
    "Add Sub Mul Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor BitwiseAnd BitwiseOr "
    "BitwiseXor Sum Mean Max Min"
)
def _(d):
    count = 2 if d.schema.max_input == 2 else d.whole(1, 3)
    return d.operands(count, odd=ODD), {}


@case("Div Mod")
def _(d):
    a, b = d.operands(2, odd=ODD)
    is_float = a.dtype.kind == "f"
    return [a, b if is_float else np.asarray(b + (b == 0))], {"fmod": 1 if is_float else d.flag()}


@case("Pow")
def _(d):
    x, y = d.operands(2, odd=ODD)
    dtype = d.pick(d.dtype, *["float32", "int32", "int64"] * (d.opset >= 12))
    if x.dtype.kind == "f":
        return [x, y if dtype == d.dtype else d.array(y.shape, dtype)], {}
    most = 11 if x.dtype == "int32" else 19  # ONNX Runtime is exact up to 2**53
    return [np.asarray(np.fmod(x, 8)), np.array(abs(y) % most, dtype)], {}


@case("Where")
def _(d):
    shape = d.shape()
    return [d.array(d.part(shape), t, ODD) for t in ("bool", None, None)], {}


@case("PRelu")
def _(d):
    x = d.array(odd=ODD)
    return [x, d.array(d.part(x.shape))], {}


@case("Clip")
def _(d):
    return [d.array(odd=ODD)], {name: d.maybe(d.array([])) for name in ("min", "max")}


@case("Cast CastLike")
def _(d):
    x, like = d.array(), d.array(dtype=d.pick(*DTYPES.values()))
    if x.dtype.kind == "f" and like.dtype.kind == "u":
        x = np.asarray(abs(x))  # a negative one is undefined
    to = helper.np_dtype_to_tensor_dtype(like.dtype)
    return [x], {"target_type": like, "to": to, "saturate": d.flag(), "round_mode": d.maybe("down")}


@case("Dropout")
def _(d):
    d.outputs = 1 + (d.opset >= 12)  # until then, runtimes leave the mask unset
    return [d.array()], {
        "ratio": d.maybe(np.float32(0.3)),
        "training_mode": d.maybe(np.False_),
        "seed": d.maybe(1),
    }


@case("Softmax LogSoftmax Hardmax Flatten ArgMax ArgMin LpNormalization CumSum")
def _(d):
    x = d.array(d.shape(2), odd=(100, -100))
    axis = d.axis(x.ndim + (d.kind == "Flatten"))
    flags = {k: d.flag() for k in ("keepdims", "select_last_index", "exclusive", "reverse")}
    return [x], dict(
        axis=axis if d.kind == "CumSum" else d.pick(None, axis, axis), p=d.pick(None, 1, 2), **flags
    )


@case(" ".join(kind for kind in SCHEMAS if kind.startswith("Reduce")))
def _(d):
    x = d.array(odd=(100, -math.inf))
    x = d.array(x.shape, "float32") if "Log" in d.kind and x.dtype.kind != "f" else x
    x = np.asarray(np.clip(x, 0, 2)) if d.kind == "ReduceProd" and x.dtype.kind != "f" else x
    return [x], {
        "axes": d.maybe(d.axes(x.ndim, d.opset < 18)),
        "keepdims": d.flag(),
        "noop_with_empty_axes": d.flag(),
    }


@case("TopK")
def _(d):
    x = d.array(d.shape(1), odd=(math.inf, -math.inf))
    axis = d.maybe(d.axis(x.ndim))
    k = d.whole(1, x.shape[-1 if axis is None else axis])
    return [x], {"k": k, "K": [k], "axis": axis, "largest": d.flag(), "sorted": d.maybe(1)}


@case("MatMul")
def _(d):
    stack, (rows, inner, columns) = d.shape(0, 2), d.whole(1, 4, 3)
    a, b = [*d.part(stack), rows, inner], [*d.part(stack), inner, columns]
    return [d.array(d.pick(x, x, [inner])) for x in (a, b)], {}


@case("Gemm")
def _(d):
    (rows, inner, columns), a, b = d.whole(1, 4, 3), d.flag(), d.flag()
    shapes = [rows, inner][:: -1 if a else 1], [inner, columns][:: -1 if b else 1]
    c = d.array(d.part([rows, columns]))
    c = d.maybe(c) if d.opset >= 11 else c
    return [*map(d.array, shapes), c], {
        "transA": a,
        "transB": b,
        "alpha": d.real(),
        "beta": d.real(),
    }


@case("Einsum")
def _(d):
    sizes, stack = dict(zip("ijkB", d.whole(1, 4, 4))), d.maybe(d.shape(1, 2)) or []
    terms = ["".join(d.pick(*sizes) for _ in range(d.whole(1, 3))) for _ in range(d.whole(1, 3))]
    used, dots = sorted(set("".join(terms))), "..." * bool(stack)
    result = "->" + dots + "".join(used[at] for at in d.axes(len(used), 0))
    arrays = [d.array([*(d.pick(1, n) for n in stack), *map(sizes.get, term)]) for term in terms]
    return arrays, {"equation": ", ".join(dots + term for term in terms) + d.pick("", result)}


def window(d):
    rank = d.pick(1, 2, 2, 3)
    taps, auto_pad = (
        d.whole(1, 4, rank),
        d.pick(None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    )
    pads, is_same = [d.whole(0, n - 1) for n in taps * 2], "SAME" in str(auto_pad)
    return [2 * n + d.whole(-1, 4) for n in taps], {
        "kernel_shape": taps,
        "auto_pad": auto_pad,
        "pads": d.pick(None, pads, pads) if auto_pad in (None, "NOTSET") else None,
        # For "SAME", ONNX Runtime forgets the dilation, and pads by less than nothing.
        "strides": d.maybe([d.whole(1, n if is_same else 3) for n in taps]),
        "dilations": d.maybe(d.whole(1, 1 if is_same else 2, rank)),
    }


@case("MaxPool AveragePool LpPool GlobalAveragePool GlobalMaxPool")
def _(d):
    (space, settings), d.outputs = window(d), 1
    flags = {name: d.flag() for name in ("ceil_mode", "count_include_pad", "storage_order")}
    return [d.array([*d.whole(1, 3, 2), *space])], dict(
        p=d.maybe(d.whole(1, 3)), **settings, **flags
    )


@case("Conv ConvTranspose")
def _(d):
    (space, settings), (batch, group, inputs, outputs) = window(d), d.whole(1, 3, 4)
    taps, strides = settings.pop("kernel_shape"), settings["strides"] or [1] * len(space)
    kernel = [group * outputs, inputs] if d.kind == "Conv" else [group * inputs, outputs]
    arrays = [batch, group * inputs, *space], [*kernel, *taps]
    wanted = [(n - 1) * s + k - d.whole(-1, 2) for n, s, k in zip(space, strides, taps)]
    return [*map(d.array, arrays), d.maybe(d.array([group * outputs]))], dict(
        group=group,
        kernel_shape=d.maybe(taps),
        output_padding=d.maybe([d.whole(0, s - 1) for s in strides]),
        output_shape=d.pick(None, None, wanted),
        **settings,
    )


@case("Resize Upsample")
def _(d):
    d.dtype, is_new = d.pick("uint8", "int32", *["float32"] * 4), d.opset >= 18
    x = d.array([*d.whole(1, 2, 2), *(d.pick(d.whole(5, 12), 10, 100) for _ in "HW")])
    mode = d.pick(None, "nearest", "linear", *["cubic"] * (d.opset >= 11))
    low = 1 if d.kind == "Upsample" else 0.2
    scales = [d.pick(1, 2, round(d.rng.uniform(low, 3), d.whole(1, 3))) for _ in "HW"]
    axes = d.maybe(d.pick([2, 3], [3, 2])) if is_new else None
    front = 0 if axes else 2
    scales, sizes = np.float32([1] * front + scales), [*x.shape[:front], *d.whole(1, 15, 2)]
    by_size, antialias = (
        d.opset >= 11 and d.flag(),
        d.flag() if is_new and mode in ("linear", "cubic") and x.dtype.kind == "f" else None,
    )
    policy = d.pick("stretch", "not_larger", "not_smaller") if by_size and axes else None
    d.variable = d.variable if policy in (None, "stretch") else 1
    placings = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    placings += ["half_pixel_symmetric"] * (d.opset >= 19) + ["tf_half_pixel_for_nn"] * (
        d.opset < 13
    )
    nothing = np.float32([]) if d.opset < 13 else None
    return [x], {
        "roi": nothing,
        "scales": nothing if by_size else scales,
        "sizes": sizes if by_size else None,
        "axes": axes,
        "mode": mode,
        "antialias": antialias,
        "coordinate_transformation_mode": d.pick(None, *placings),
        "nearest_mode": d.pick(None, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "cubic_coeff_a": d.maybe(-0.5),
        "exclude_outside": d.flag() if antialias or mode == "cubic" else None,
        "extrapolation_value": d.real(),
        "keep_aspect_ratio_policy": policy,
    }


@case("BatchNormalization InstanceNormalization GroupNormalization LRN")
def _(d):
    groups, d.outputs = d.whole(1, 3), 1
    space = d.shape(2, 2) if d.kind == "LRN" else d.shape(d.kind != "BatchNormalization", 3)
    x = d.array([d.whole(1, 3), groups * d.whole(1, 3), *space])
    scale, bias, mean, root = (
        d.array([groups] if (d.kind, d.opset) == ("GroupNormalization", 18) else x.shape[1:2])
        for _ in range(4)
    )
    reals = {name: d.real(0.1, 1) for name in ("epsilon", "momentum", "alpha", "beta", "bias")}
    fixed = {"spatial": d.maybe(1), "training_mode": d.maybe(0), "stash_type": d.maybe(1)}
    arrays = [x, scale, bias, mean, root**2 + 0.1][: d.schema.max_input]
    return arrays, dict(num_groups=groups, size=d.pick(1, 3, 5), **fixed) | (
        reals if d.kind != "GroupNormalization" else {"epsilon": reals["epsilon"]}
    )


@case("LayerNormalization RMSNormalization")
def _(d):
    x = d.array(d.shape(1))
    axis = d.maybe(d.axis(x.ndim))
    scale, bias = (
        d.array(d.pick(x.shape[-1 if axis is None else axis :], d.part(x.shape))) for _ in "sb"
    )
    return [x, scale], {
        "B": d.maybe(bias),
        "axis": axis,
        "epsilon": d.real(0.1),
        "stash_type": d.maybe(1),
    }


@case("RNN GRU LSTM")
def _(d):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.kind]
    direction = d.pick(None, "forward", "reverse", "bidirectional", "bidirectional")
    (steps, rows, inputs, units), ways = d.whole(1, 4, 4), 1 + (direction == "bidirectional")
    names = ACTIVATIONS.split()
    # A first gate without a bound would let the state explode.
    first = ["Sigmoid", "HardSigmoid", "Softsign"] if functions > 1 else names
    names = d.maybe(
        [d.pick(*(names if at % functions else first)) for at in range(ways * functions)]
    )

    def weight(*shape):
        return (d.rng.normal(size=(ways, *shape)) / 2).astype(d.dtype)

    def settings(*takers):
        return [d.rng.uniform(0.1, 1) for name in names or () if name in takers] or None

    lengths = np.int32(d.whole(0, steps, rows))
    return [
        d.array([steps, rows, inputs]),
        weight(gates * units, inputs),
        weight(gates * units, units),
    ], {
        "B": d.maybe(weight(2 * gates * units)),
        "sequence_lens": d.pick(None, lengths, lengths),
        "initial_h": d.maybe(weight(rows, units)),
        "initial_c": d.maybe(weight(rows, units)),
        "P": d.maybe(weight(3 * units)),
        "hidden_size": units,
        "direction": direction,
        "activations": names,
        "activation_alpha": settings("LeakyRelu", "HardSigmoid", "Elu", "ThresholdedRelu"),
        "activation_beta": settings("HardSigmoid"),
        "linear_before_reset": d.flag(),
        "input_forget": d.maybe(0),
        "layout": d.maybe(0),
    }


@case("Reshape")
def _(d):
    x, allowzero = d.array(), d.flag() if d.opset >= 14 else None
    cut = d.whole(0, x.ndim)
    shape = [*x.shape[:cut], *d.pick([math.prod(x.shape[cut:])], [1, *x.shape[cut:][::-1]])]
    shape[:cut] = [d.pick(n, n if allowzero else 0) for n in shape[:cut]]
    at = d.whole(0, len(shape) - 1)
    shape[at] = d.pick(-1, shape[at])
    return [x], {"shape": shape, "allowzero": allowzero}


@case("Squeeze")
def _(d):
    shape = d.shape(1)
    axes = d.axes(len(shape))
    return [d.array([1 if {at, at - len(shape)} & {*axes} else n for at, n in enumerate(shape)])], {
        "axes": d.maybe(axes)
    }


@case("Unsqueeze")
def _(d):
    axes = d.axes(rank := d.whole(1, 5))
    return [d.array(d.whole(1, 4, rank - len(axes)))], {"axes": axes}


@case("Transpose Tile Shape")
def _(d):
    x = d.array(d.shape(1))
    perm, start = d.maybe(d.rng.permutation(x.ndim).tolist()), d.maybe(d.whole(-6, 1))
    return [x], {
        "perm": perm,
        "repeats": d.whole(1, 3, x.ndim),
        "start": start,
        "end": d.pick(None, -1, 2, 9),
    }


@case("Concat")
def _(d):
    shape = d.shape(1)
    at = d.axis(len(shape)) % len(shape)
    parts = [d.array([*shape[:at], n, *shape[at + 1 :]]) for n in d.shape(1, 3)]
    return parts, {"axis": at - d.pick(0, len(shape) * (d.opset >= 11))}


@case("Split")
def _(d):
    shape, parts, is_even = d.shape(1), d.shape(1, 3), d.flag()
    axis, d.outputs = d.maybe(d.axis(len(shape))), len(parts)
    shape[axis or 0] = sum(parts) if d.opset >= 18 or not is_even else len(parts) * parts[0]
    return [d.array(shape)], dict(
        axis=axis, **{"num_outputs": len(parts)} if is_even else {"split": parts}
    )


@case("Expand")
def _(d):
    shape = d.shape()
    return [d.array(d.part(shape))], {"shape": d.part(shape)}


@case("DepthToSpace SpaceToDepth")
def _(d):
    size = d.whole(1, 3)
    factors = [1, size**2, 1, 1] if d.kind == "DepthToSpace" else [1, 1, size, size]
    return [d.array([n * d.whole(1, 3) for n in factors])], {
        "blocksize": size,
        "mode": d.pick(None, "DCR", "CRD"),
    }


@case("ConstantOfShape")
def _(d):
    value = numpy_helper.from_array(d.array([1], d.pick(*DTYPES.values())))
    return [np.int64(d.shape())], {"value": d.maybe(value)}


@case("Constant")
def _(d):
    values = {
        "value_float": 0.1,
        "value_floats": [0.1, 2.0],
        "value_int": 2**40,
        "value_ints": [-1, 2],
    }
    values = [
        ("value", numpy_helper.from_array(d.array())),
        *(values.items() if d.opset >= 12 else ()),
    ]
    return [], dict([d.pick(*values)])


@case("Range")
def _(d):
    start, count, delta = d.whole(-9, 9), d.whole(1, 20), d.pick(1, 2, 3, -1, -3)
    numbers = np.array([start, start + count * delta + d.whole(0, 1), delta])
    return list((numbers / d.pick(1, 10) if "float" in d.dtype else numbers).astype(d.dtype)), {}


@case("Slice")
def _(d):
    x = d.array(d.shape(1))
    axes = d.axes(x.ndim)
    steps = [d.pick(1, 1, 2, 3, -1, -2) if d.opset >= 10 else 1 for _ in axes]
    starts = [d.pick(d.whole(-6, 6), *([0, -END] if step > 0 else [-1, END])) for step in steps]
    ends = [
        d.pick(d.whole(-6, 6), *[n if step > 0 else -n for n in (END, 2**31 - 1)]) for step in steps
    ]
    return [x], {
        "starts": starts,
        "ends": ends,
        "axes": d.pick(None, axes, axes),
        "steps": steps if set(steps) != {1} else None,
    }


def indices(d, shape, size):
    return np.array(d.whole(-size * (d.opset >= 11), size - 1, shape), d.pick("int32", "int64"))


@case("Gather GatherElements")
def _(d):
    x = d.array(d.shape(1))
    axis, shape = d.maybe(d.axis(x.ndim)), [d.whole(1, n) for n in x.shape]
    shape[axis or 0] = d.whole(1, 5)
    return [
        x,
        indices(d, d.shape(0, 2) if d.kind == "Gather" else shape, x.shape[axis or 0]),
    ], {"axis": axis}


@case("GatherND")
def _(d):
    x, d.variable = d.array(d.shape(1)), 0
    shared = d.whole(0, x.ndim - 1) * (d.opset >= 12)
    shape, sizes = (
        [*x.shape[:shared], *d.shape(0, 2)],
        x.shape[shared : d.whole(shared + 1, x.ndim)],
    )
    return [x, np.int64(np.stack([indices(d, shape, n) for n in sizes], -1))], {
        "batch_dims": shared
    }


@case("ReverseSequence")
def _(d):
    x, batch = d.array(d.shape(2)), d.whole(0, 1)
    lengths = np.int64(d.whole(0, x.shape[1 - batch], x.shape[batch]))
    return [x, lengths], {"batch_axis": batch, "time_axis": 1 - batch}


@case("OneHot")
def _(d):
    types = d.pick(
        "int64 int64 int64", "int64 int64 float32", "int32 float32 int32", "float32 " * 3
    )
    ids, depth, values = map(d.array, [d.shape(1, 3), d.pick([], [1]), [2]], types.split())
    return [ids.round(), np.full_like(depth, d.whole(1, 6)), values], {
        "axis": d.maybe(d.axis(ids.ndim + 1))
    }


@case("Trilu")
def _(d):
    return [d.array(d.shape(2), odd=ODD)], {"k": d.maybe(d.whole(-5, 5)), "upper": d.flag()}


@case("Pad")
def _(d):
    x = d.array(d.shape(1))
    axes = d.maybe(d.axes(x.ndim)) if d.opset >= 18 else None
    sizes, value = [x.shape[at] for at in axes] if axes else x.shape, d.maybe(d.array([], odd=ODD))
    mode = d.pick(None, "constant", "edge", "reflect", *["wrap"] * (d.opset >= 19))
    pads = [d.whole(d.pick(0, 0, -1), n - 1 if mode == "reflect" else 6) for n in sizes * 2]
    return [x], {"pads": pads, "axes": axes, "mode": mode, "value": value, "constant_value": value}


def body(text):
    return parser.parse_graph(text)


@case("If")
def _(d):
    d.outputs, branch = 1, "{0} () => (float[] {0}) {{ {0} = {1}(outer) }}"
    then, other = (body(branch.format(*x)) for x in (("a", "Neg"), ("b", "Exp")))
    return [d.array(d.pick([], [1]))], {"then_branch": then, "else_branch": other}


@case("Loop")
def _(d):
    d.outputs = 2
    text = """step (int64 i, bool on, float[] h) => (bool next, float[] new, float[] y) {
        next = Identity(on)  n = Cast<to = 1>(i)  t = Tanh(h)
        new = Add(t, n)  y = Mul(h, outer) }"""
    return [
        np.int64(d.whole(1, 4)),
        d.maybe(np.True_),
        d.array([*d.shape(0, 2), 1], "float32"),
    ], {"body": body(text)}


@case("Scan")
def _(d):
    shape, steps, axes = [*d.shape(0, 2), 2], d.whole(1, 4), None
    axes = d.maybe([d.axis(len(shape) + 1) for _ in "ab"])
    sequences = [np.moveaxis(d.array([steps, *shape], "float32"), 0, at) for at in axes or (0, 0)]
    text = """step (float[] h, float[] a, float[] b) => (float[] new, float[] y, float[] z) {
        t = Tanh(h)  new = Add(t, a)  y = Mul(new, b)  z = Sub(h, outer) }"""
    return [d.array(shape, "float32"), *sequences], {
        "body": body(text),
        "num_scan_inputs": 2,
        "scan_input_axes": axes,
        "scan_output_axes": d.maybe([d.axis(len(shape) + 1) for _ in "yz"]),
        "scan_input_directions": d.maybe(d.whole(0, 1, 2)),
        "scan_output_directions": d.maybe(d.whole(0, 1, 2)),
    }


def write(d, operands, named):
    """The model of one node, and its inputs. Each operand is an input or an initializer, and the
    inputs' sizes are fixed, or variable along the first axis, or along all."""
    named = {name: x for name, x in named.items() if x is not None}
    operands = [*operands, *(named.get(x.name) for x in d.schema.inputs[len(operands) :])]
    while operands and operands[-1] is None:
        operands.pop()
    attributes = {
        name: x.tolist() if isinstance(x, np.ndarray | np.generic) else x
        for name, x in named.items()
        if name in d.schema.attributes and np.size(x)
    }
    arrays = {
        f"x{at}": np.asarray(x, getattr(x, "dtype", "int64"), order="C")
        for at, x in enumerate(operands)
        if x is not None
    }
    static = OPERATORS[d.kind].static if d.kind in OPERATORS else [0] * (d.kind == "If")
    feed = {
        k: x
        for k, x in arrays.items()
        if int(k[1:]) not in static and d.pick(0, 1, 1, k == "x0", k == "x0")
    }
    if not feed or d.kind in ("If", "Loop", "Scan"):  # a model needs an input
        feed["outer"] = d.array([2], "float32")
    first = next(iter(feed.values())).shape[:1]
    weights = [f"x{at}" for at in getattr(OPERATORS.get(d.kind), "weights", ()) if at]

    def declared(name, x):
        count = d.variable * (x.shape[:1] == first and name not in weights)
        sizes = [f"n{n}" if n > 1 and at < count else n for at, n in enumerate(x.shape)]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), sizes)

    inputs = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    outputs = [f"y{at}" for at in range(d.outputs)]
    graph = helper.make_graph(
        [helper.make_node(d.kind, inputs, outputs, **attributes)],
        d.kind,
        [declared(name, x) for name, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feed],
    )
    opset = [helper.make_opsetid("", d.opset)]
    return helper.make_model(graph, opset_imports=opset, ir_version=10), feed
