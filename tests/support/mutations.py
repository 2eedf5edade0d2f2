"""Random damage to bytes, to JSON values and to protobuf messages."""

import copy

INTEGERS = [0, 1, -1, 2, 3, -2, 7, 255, 10**4, 10**9, 2**31 - 1, -(2**31)]
LONGS = [*INTEGERS, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan")]
TEXTS = ["", " ", "N", "C", "T", "0:0", "NaN", "a.b", "{x}", "%s\n", "é" * 300]
VALUES = [*LONGS, 10**400, *FLOATS, *TEXTS, None, True, False, [], [[]], [0], [1, 2], {}, {"a": 1}]


def in_bytes(rng, data):
    start = rng.randrange(len(data))
    end = start + rng.choice([1, 1, 1, 2, 4, 8, 64])
    middle = rng.choice(
        [b"", rng.randbytes(end - start), bytes(end - start), b"\x7f" + b"\xff" * (end - start - 1)]
    )
    return data[:start] if rng.random() < 0.1 else data[:start] + middle + data[end:]


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def in_json(rng, data):
    """One value is deleted, repeated, replaced by one of its kind, or replaced by any."""
    found = list(places(data))
    if not found:
        return
    holder, key = rng.choice(found)
    alike = [other[at] for other, at in found if type(other[at]) is type(holder[key])]
    match rng.randrange(6):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        case 1 | 2:
            holder[key] = copy.deepcopy(rng.choice(alike))
        case 3 if type(holder[key]) in (int, float):
            holder[key] = rng.choice(LONGS if type(holder[key]) is int else FLOATS)
        case _:
            holder[key] = copy.deepcopy(rng.choice(VALUES))


def fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from fields(part)


def in_message(rng, message):
    """One field is cleared or gets another value, or an item of it is deleted or moved."""
    found = list(fields(message))
    if not found:
        return
    holder, field = rng.choice(found)
    if rng.random() < 0.15:
        field = rng.choice(holder.DESCRIPTOR.fields)  # perhaps one that is not set
    value = getattr(holder, field.name)
    repeats = hasattr(value, "extend")
    if rng.random() < 0.15 or (field.message_type and not (repeats and value)):
        holder.ClearField(field.name)
    elif repeats and value and (field.message_type or rng.random() < 0.3):
        item = copy.deepcopy(value[at := rng.randrange(len(value))])
        del value[at]
        value.extend([item] * rng.randrange(3))
    elif repeats:
        at = rng.randrange(len(value) or 1)
        value[at : at + 1] = [scalar(rng, field, found)]
    else:
        setattr(holder, field.name, scalar(rng, field, found))


def scalar(rng, field, found):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if field.type == field.TYPE_STRING:
        others = [getattr(x, other.name) for x, other in found if other is field]
        texts = [text for x in others for text in ([x] if isinstance(x, str) else x)]
        return rng.choice(texts if texts and rng.random() < 0.7 else TEXTS)
    choices = {
        field.TYPE_BOOL: [False, True],
        field.TYPE_BYTES: [b"", b"\xff", bytes(4), bytes(8), b"\xff" * 7 + b"\x7f"],
        field.TYPE_FLOAT: FLOATS,
        field.TYPE_DOUBLE: FLOATS,
        field.TYPE_INT32: INTEGERS,
        field.TYPE_INT64: LONGS,
    }
    return rng.choice(choices.get(field.type, [0, 1]))
