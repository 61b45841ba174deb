"""Seeded damage, to bytes and to a message's fields."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field

_ODD_VALUES = {
    Field.CPPTYPE_BOOL: [False, True],
    Field.CPPTYPE_ENUM: [0, 1, 2, 3, 5, 99, -1],
    Field.CPPTYPE_UINT32: [0, 1, 255, 2**32 - 1],
    Field.CPPTYPE_UINT64: [0, 1, 255, 256, 2**40, 2**63, 2**64 - 1],
    Field.CPPTYPE_FLOAT: [0, -1, math.nan, math.inf],
    Field.CPPTYPE_DOUBLE: [0, -1, 5e-324, 1e-9, 1e308, math.nan, math.inf],
    Field.CPPTYPE_STRING: ["", "x", "x@y", "\0\n", "x" * 5000],
}


def damaged_bytes(random, data):
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        start = random.randrange(min(len(data), random.choice([16, 200, len(data)])) + 1)
        stop = start + random.choice([0, 1, 1, 4, len(data)])
        data[start:stop] = random.choice([b"", random.randbytes(1), b"\xff" * 4, b"9", data[start:stop] * 2])
    return bytes(data)


def damaged_message(random, message):
    """A copy in which one field, at any depth, is lost, doubled or odd."""
    copy = type(message).FromString(message.SerializeToString())
    owner = random.choice(
        [inner for inner in _messages_in(copy) if inner.DESCRIPTOR.fields and inner is not copy] or [copy]
    )
    field = random.choice(owner.DESCRIPTOR.fields)
    value = getattr(owner, field.name)
    if hasattr(value, "extend") and len(value) and random.random() < 0.7:
        value.extend(list(value)[:1]) if random.random() < 0.5 else value.pop()
    elif field.message_type or hasattr(value, "extend"):
        owner.ClearField(field.name)
    else:
        odd = random.choice(_ODD_VALUES[field.cpp_type])
        setattr(owner, field.name, odd.encode() if field.type == Field.TYPE_BYTES else odd)
    return copy


def _messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if hasattr(value, "extend") else [value]:
                yield from _messages_in(inner)
