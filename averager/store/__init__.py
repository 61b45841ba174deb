"""A replica on disk: snapshots, and the encoded steps since. docs/keeping.md describes the format."""

from averager.store.contents import Contents
from averager.store.records import Damaged, Record
from averager.store.store import Store

__all__ = ["Contents", "Damaged", "Record", "Store"]
