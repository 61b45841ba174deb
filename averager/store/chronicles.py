"""A kept run's chronicle, as a JSON file in its store. The model does not depend on it."""

import json
import logging
import time
from contextlib import suppress
from pathlib import Path

from google.protobuf import json_format

from averager.errors import ConfigError, ProtocolError
from averager.files import writing_whole
from averager.store.excerpts import unread_step
from averager.store.records import Damaged
from averager.store.store import Store
from averager.wire import pb
from averager.wire.checks import check_chronicle
from averager.wire.chronicle import add_step
from averager.wire.history import rank_of

logger = logging.getLogger("averager")

FORMAT = "averager.chronicle"
VERSION = 1


def save_chronicle(store: Store, chronicle: pb.Chronicle) -> None:
    content = {"format": FORMAT, "version": VERSION, "stepped_at": time.time() - chronicle.idle_seconds}
    content["chronicle"] = json_format.MessageToDict(chronicle, preserving_proto_field_name=True)
    with writing_whole(_path_for(store, chronicle.history)) as draft:
        draft.write_text(json.dumps(content))


def load_chronicle(store: Store, run: str) -> pb.Chronicle:
    """The head's, with the steps that reached the disk after it."""
    head = store.contents.head
    chronicle, stepped_at = _read(_path_for(store, head))
    for record in (each for each in store.contents.records if each.parent and each.history.origin == head.origin):
        if rank_of(record.history) > rank_of(chronicle.history):
            with suppress(Damaged, OSError, ProtocolError):
                add_step(chronicle, unread_step(record).plan)
                stepped_at = record.saved_at
    chronicle.run, chronicle.idle_seconds = run, max(0.0, time.time() - stepped_at)
    return chronicle


def _read(path: Path) -> tuple[pb.Chronicle, float]:
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != VERSION:
            versions = f"version {content['version']!r} of the format, and this release reads {VERSION}"
            raise ConfigError(f"{path} has {versions}. Upgrade Averager.")
        check_chronicle(chronicle := json_format.ParseDict(content["chronicle"], pb.Chronicle()))
        return chronicle, float(content["stepped_at"])
    except FileNotFoundError:
        pass
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except ConfigError:
        raise
    except (ValueError, TypeError, KeyError, ProtocolError, json_format.ParseError):
        logger.warning("%s is damaged. It is set aside, so metrics and credits may lack their early steps.", path)
        with suppress(OSError):
            path.replace(f"{path}.damaged")
    return pb.Chronicle(), time.time()


def _path_for(store: Store, history: pb.History) -> Path:
    return store.folder / f"chronicle-{history.origin.hex()}.json"
