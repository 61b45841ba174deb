"""The `compression` and `reduction` settings, as people type them."""

import re
from dataclasses import dataclass

from averager.compression.compressors.base import Compressor, CompressorState, Payload, shapes_of
from averager.compression.compressors.dense import Dense
from averager.compression.compressors.feedback import ErrorFeedback
from averager.compression.compressors.powersgd import PowerSgd, as_matrix
from averager.errors import ConfigError
from averager.text import suggest
from averager.wire import pb
from averager.wire.formats import FORMATS, Format

_FOR_MEANS = {format.mean_dtype for format in FORMATS.values()}
_CODECS = {format.name: dtype for dtype, format in reversed(FORMATS.items()) if dtype not in _FOR_MEANS}
_REDUCTIONS = {"mean": pb.REDUCTION_MEAN, "clipped": pb.REDUCTION_CLIPPED, "median": pb.REDUCTION_MEDIAN}
_EXPECTED = f"Expected {', '.join(_CODECS)}, powersgd:RANK, or powersgd:RANK+fp16 or +bf16."
_FACTOR_CODECS = ("fp32", "fp16", "bf16")
_ALIASES = {"none": "fp32", "float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}
_POWERSGD = re.compile(r"powersgd:([0-9]{1,9})(?:\+(.*))?")


@dataclass(frozen=True)
class Compression:
    wire_dtype: pb.WireDtype
    rank: int = 0  # PowerSGD's; 0 sends every value

    @property
    def format(self) -> Format:
        return FORMATS[self.wire_dtype]

    @property
    def is_sparse(self) -> bool:
        return bool(self.format.kept)

    @property
    def has_state(self) -> bool:
        return bool(self.rank or self.format.error_memory)

    def __str__(self) -> str:
        codec = self.format.name
        return f"powersgd:{self.rank}+{codec}".removesuffix("+fp32") if self.rank else codec

    def compressor(self, payload: Payload, weight: float = 0.0, state: CompressorState | None = None) -> Compressor:
        """For one round. At weight 0 it only receives."""
        if self.rank and any(as_matrix(tensor.shape, self.rank) for tensor in payload.tensors.values()):
            return PowerSgd(payload, weight, self.rank, state or CompressorState(shapes_of(payload.tensors)))
        if weight and self.format.error_memory:
            return ErrorFeedback(payload, weight, self.format, state or CompressorState(shapes_of(payload.tensors)))
        return Dense(payload, weight, self.format.tile)


def parse_compression(setting: object) -> Compression:
    text = "".join(str(setting).lower().split()).removeprefix("torch.")
    if (codec := _ALIASES.get(text, text)) in _CODECS:
        return Compression(_CODECS[codec])
    if text.startswith(("topk", "top-k")):
        raise ConfigError(f"Top-k has one rate, written 'topk:3%'. Found {setting!r}.")
    if not (match := _POWERSGD.fullmatch(text)):
        hint = suggest(text, [*_CODECS, *_ALIASES, "powersgd:4", "powersgd:4+bf16", "powersgd:4+fp16"])
        raise ConfigError(f"Unknown compression {setting!r}.{hint} {_EXPECTED}")

    rank, factors = int(match[1]), "fp32" if match[2] is None else _ALIASES.get(match[2], match[2])
    if rank == 0:
        raise ConfigError(f"PowerSGD's rank must be at least 1, found {setting!r}. Try 'powersgd:4'.")
    if factors not in _FACTOR_CODECS:
        hint = suggest(factors, _FACTOR_CODECS)
        raise ConfigError(f"Unknown codec {factors!r} for PowerSGD's factors.{hint} {_EXPECTED}")
    return Compression(_CODECS[factors], rank)


def parse_reduction(setting: object, compression: Compression) -> pb.Reduction.ValueType:
    if (word := str(setting).strip().lower()) not in _REDUCTIONS:
        hint = suggest(word, _REDUCTIONS)
        raise ConfigError(f"Unknown reduction {setting!r}.{hint} Expected mean, clipped or median.")
    if word == "median" and compression.rank:
        raise ConfigError("A median of PowerSGD's factors means nothing. Use reduction='clipped', or a dense codec.")
    if word == "median" and compression.is_sparse:
        raise ConfigError(f"A median of {compression} is almost all zeros. Use reduction='clipped', or a dense codec.")
    return _REDUCTIONS[word]
