"""The revocations that a standalone peer keeps across restarts: a file each, so that servers can share a folder."""

import json
from pathlib import Path

from averager.errors import ConfigError
from averager.files import writing_whole
from averager.security.credentials import Credentials, invite_subject
from averager.wire import pb

_VERSION = 1


class RevocationFiles:
    def __init__(self, state_dir: Path, credentials: Credentials) -> None:
        self._credentials = credentials
        self._folder = state_dir / "revoked" / credentials.swarm_id

    def load(self) -> list[pb.Revocation]:
        """An unreadable file is an error, since skipping it would let its volunteer back in."""
        try:
            return [self._read(path) for path in sorted(self._folder.iterdir()) if path.suffix == ".json"]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise ConfigError(
                f"Cannot read {error.filename}: {error.strerror}. Fix that, or set --state-dir."
            ) from None

    def save(self, revocation: pb.Revocation) -> str:
        """Returns why it could not be saved, or nothing."""
        path = self._folder / f"{invite_subject(self._credentials.names_key, revocation.name)}.json"
        content = {"version": _VERSION, "name": revocation.name, "signature": revocation.signature.hex()}
        try:
            if not path.exists():
                self._folder.mkdir(parents=True, exist_ok=True)
                with writing_whole(path) as draft:
                    draft.write_text(json.dumps(content))
        except OSError as error:
            return f"cannot write to {self._folder} ({error.strerror})"
        return ""

    def _read(self, path: Path) -> pb.Revocation:
        try:
            content = json.loads(path.read_bytes())
            if content["version"] != _VERSION:
                raise ConfigError(f"{path} has version {content['version']!r}, and this release reads {_VERSION}.")
            revocation = pb.Revocation(name=content["name"], signature=bytes.fromhex(content["signature"]))
            if self._credentials.is_genuine(revocation):
                return revocation
        except ConfigError:
            raise
        except (ValueError, TypeError, KeyError):
            pass
        raise ConfigError(f"{path} is damaged. Delete it, start this peer, and revoke that invite again.")
