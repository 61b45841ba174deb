"""A round has one phase or two, as its compressor says. Each is averaged by itself, and only the last one counts."""

from averager.wire import pb


def phase_number(index: int, count: int) -> pb.Phase.ValueType:
    """The protocol gives 0 to a round's only phase, and numbers several from 1."""
    return pb.Phase.ValueType(0 if count == 1 else index + 1)


def next_phase(phase: pb.Phase.ValueType) -> pb.Phase.ValueType:
    return pb.Phase.ValueType(phase + 1)


def is_first(phase: pb.Phase.ValueType) -> bool:
    return phase <= 1


def is_last(phase: pb.Phase.ValueType) -> bool:
    return phase != 1
