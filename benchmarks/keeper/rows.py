"""The runs that are kept, one for each row of the tables."""

from dataclasses import dataclass, replace

STUDIES = "steps", "memory", "disk"


@dataclass(frozen=True)
class Row:
    name: str
    values: int
    compression: str
    steps_a_fold: int  # A keeper folds after 64 steps, or once its journal has outgrown the snapshot.
    is_diloco: bool = False
    compute_s: float = 1.0  # Before each step of the swarm. The trainers sleep, as they would beside a GPU.
    trainers_mbit: float = 100
    server_mbit: float = 1000
    is_behind_nat: bool = False  # Then the trainers only contribute, as most volunteers do.
    warmup_steps: int = 3
    timed_steps: int = 10  # Enough for a fold to begin and end.
    studies: tuple[str, ...] = STUDIES

    @property
    def title(self) -> str:
        return f"{self.values / 1e6:g}M, {'DiLoCo' if self.is_diloco else 'SwarmOptimizer'}, {self.compression}"

    @property
    def replica_bytes(self) -> int:
        """The weights, and either AdamW's two moments or DiLoCo's outer momentum."""
        return 4 * self.values * (2 if self.is_diloco else 3)


_SMALL, _LARGE = 25_000_000, 250_000_000

_POWERSGD = Row("powersgd", _SMALL, "powersgd:4", 64, compute_s=0.25, timed_steps=85, studies=("steps", "memory"))
_LARGE_DENSE = Row("large", _LARGE, "fp16", 6, compute_s=5, trainers_mbit=1000, server_mbit=10_000)

ROWS = {
    row.name: row
    for row in [
        Row("dense", _SMALL, "fp16", 6, warmup_steps=8, timed_steps=16),
        Row("slow-server", _SMALL, "fp16", 6, server_mbit=100, studies=("steps",)),
        _POWERSGD,
        replace(_POWERSGD, name="powersgd-slow-server", server_mbit=100, studies=("steps",)),
        Row("diloco", _SMALL, "int8", 8, is_diloco=True, studies=("memory",)),
        _LARGE_DENSE,
        replace(_LARGE_DENSE, name="large-nat", is_behind_nat=True, studies=("steps",)),
    ]
}
