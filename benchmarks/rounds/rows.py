"""The situations that the benchmark times, one for each row of its table."""

from dataclasses import dataclass

PEERS = 4


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    values: int = 25_000_000
    layers: int = 6  # Twelve tensors each, and eight more around them.
    mbit: float | None = None  # Every host's link, each way. None leaves it unshaped.
    tls: bool = True  # Ours only: gloo has none, and hivemind always encrypts.
    powersgd_rank: int | None = None  # None sends every value, as fp16.
    servers: bool = False  # Each trainer uses an `averager serve` on its host, not an embedded peer.
    rivals: tuple[str, ...] = ("gloo", "hivemind")
    baseline: str | None = None  # Another row, which our time in this one is compared with.


ROWS = {
    row.name: row
    for row in [
        Row("large", "25M values"),
        Row("plaintext", "25M values, no TLS", tls=False, rivals=("gloo",), baseline="large"),
        Row("tiny", "1,000 values", values=1000, layers=1),
        Row("powersgd", "25M values, PowerSGD rank 4", powersgd_rank=4, rivals=("hivemind",)),
        Row("servers", "25M values through servers", servers=True, rivals=(), baseline="large"),
        Row("fragmented", "25M values as 5,000 tensors", layers=416, baseline="large"),
        Row("shaped", "9.5M values at 100 Mbit/s", values=9_500_000, mbit=100),
    ]
}
