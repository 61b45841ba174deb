"""The directives that a standalone peer keeps across restarts: a file for each run and kind."""

import json
from pathlib import Path

from averager.errors import ConfigError, ProtocolError
from averager.files import file_name_for, writing_whole
from averager.security.credentials import Credentials
from averager.wire import pb
from averager.wire.checks import read_directive

_VERSION = 1


class DirectiveFiles:
    def __init__(self, state_dir: Path, credentials: Credentials | None) -> None:
        self._credentials = credentials
        self._folder = state_dir / "directives" / (credentials.swarm_id if credentials else "no-secret")
        self._saved: dict[str, pb.SignedDirective] = {}  # by the name of the file

    def load(self) -> list[pb.SignedDirective]:
        """An unreadable file is an error, since skipping it would undo what the organiser has decided."""
        try:
            paths = sorted(path for path in self._folder.iterdir() if path.suffix == ".json")
            self._saved = {path.name: self._read(path) for path in paths}
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            advice = "Fix that, or set --state-dir."
            raise ConfigError(f"Cannot read {error.filename}: {error.strerror}. {advice}") from None
        return list(self._saved.values())

    def save(self, signed: pb.SignedDirective) -> str:
        """Returns why it could not be saved, or nothing."""
        content = {"version": _VERSION, "directive": signed.directive.hex(), "signature": signed.signature.hex()}
        name = _file_name_of(signed)
        try:
            if self._saved.get(name) != signed:
                self._folder.mkdir(parents=True, exist_ok=True)
                with writing_whole(self._folder / name) as draft:
                    draft.write_text(json.dumps(content))
        except OSError as error:
            return f"cannot write to {self._folder} ({error.strerror})"
        self._saved[name] = signed
        return ""

    def _read(self, path: Path) -> pb.SignedDirective:
        try:
            content = json.loads(path.read_bytes())
            if content["version"] != _VERSION:
                raise ConfigError(f"{path} has version {content['version']!r}, and this release reads {_VERSION}.")
            signed = pb.SignedDirective(**{part: bytes.fromhex(content[part]) for part in ("directive", "signature")})
            if path.name == _file_name_of(signed) and (not self._credentials or self._credentials.is_genuine(signed)):
                return signed
        except ConfigError:
            raise
        except (ValueError, TypeError, KeyError, ProtocolError):
            pass
        raise ConfigError(f"{path} is damaged. Delete it and start this peer. Then repeat the last `averager run`.")


def _file_name_of(signed: pb.SignedDirective) -> str:
    directive = read_directive(signed)
    return f"{file_name_for(directive.run)}{'.controls' if directive.HasField('controls') else ''}.json"
