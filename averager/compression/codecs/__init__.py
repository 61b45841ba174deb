"""The codecs, one file each. The line of "int8" in `wire/formats.py` stands for the class `Int8` in `int8.py`."""

import importlib

from averager.compression.codecs.base import Codec
from averager.wire.formats import FORMATS, Format


def _codec_for(format: Format) -> Codec:
    kind = format.name.partition(":")[0]
    codec: Codec = getattr(importlib.import_module(f"{__name__}.{kind}"), kind.capitalize())(format)
    return codec


CODECS = {dtype: _codec_for(format) for dtype, format in FORMATS.items()}
