"""The codecs, one file each. The line of "int8" in `wire/formats.py` stands for the class `Int8` in `int8.py`."""

import importlib

from averager.compression.codecs.base import Codec
from averager.wire import pb
from averager.wire.formats import FORMATS

CODECS: dict[pb.WireDtype, Codec] = {
    dtype: getattr(importlib.import_module(f"{__name__}.{format.name}"), format.name.capitalize())()
    for dtype, format in FORMATS.items()
}
