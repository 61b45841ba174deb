"""What the demo tells a process, and what it hears back."""

from dataclasses import dataclass
from pathlib import Path

import torch

from averager_client.demo._text import Text

RUN = "demo"
KEEPER = "keeper"  # the name of its process and its peer


@dataclass(frozen=True)
class Role:
    name: str
    dtype: torch.dtype
    codec: str
    batch_size: int
    weights_seed: int = 0


@dataclass(frozen=True)
class TrainerJob:
    role: Role
    text: Text
    steps: int  # of the whole run
    last_step: int  # of this trainer
    join: tuple[str, ...]


@dataclass(frozen=True)
class KeeperJob:
    folder: Path
    step_to_report: int  # once it is on the disk
    join: tuple[str, ...]


Job = TrainerJob | KeeperJob


@dataclass(frozen=True)
class Listening:
    address: str


@dataclass(frozen=True)
class CaughtUp:
    step: int
    weights_digest: str


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float
    bytes_sent: int
    fp32_bytes: int  # this trainer's part of what the same rounds would have sent without compression
    leader: str | None


@dataclass(frozen=True)
class Finished:
    loss_before: float
    loss_after: float
    weights_digest: str
    leader: str | None


@dataclass(frozen=True)
class Saved:
    step: int


Report = Listening | CaughtUp | Stepped | Finished | Saved


@dataclass(frozen=True)
class Outcome:
    """A trainer's last reports, and how it ended."""

    role: Role
    stepped: Stepped
    finished: Finished
    survived: bool
