"""The situations that the benchmark times, one for each row of its table."""

from dataclasses import dataclass

MIXED = (1000, 100, 100, 20)


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    values: int = 25_000_000
    layers: int = 6  # Twelve tensors each, and eight more around them. 0 makes it all one tensor.
    links: tuple[float | None, ...] = (None,) * 4  # Each trainer's, in Mbit/s each way. None is unshaped.
    round_trip_ms: float = 0
    helper_mbit: float | None = None  # The link of a further host, which has a standalone peer and no trainer.
    tls: bool = True  # Ours only: gloo has none, and hivemind always encrypts.
    powersgd_rank: int | None = None  # None sends every value, as fp16.
    reduction: str = "mean"
    servers: bool = False  # Each trainer uses an `averager serve` on its host, not an embedded peer.
    # Neither timed nor checked: PowerSGD's first round starts from a random Q, and its second repays the error.
    warmup_rounds: int = 2
    rivals: tuple[str, ...] = ("gloo", "hivemind")
    baseline: str | None = None  # Another row, which our time in this one is compared with.


_EVEN = {"values": 9_500_000, "links": (100,) * 4}
_SLOW = {"values": 1_600_000, "links": (20,) * 4, "warmup_rounds": 8, "rivals": ()}
_FAR = {"values": 20_000, "layers": 1, "round_trip_ms": 200, "warmup_rounds": 4}

ROWS = {
    row.name: row
    for row in [
        Row("mixed", "3.2M values at 1000, 100, 100, 20 Mbit/s", values=3_200_000, links=MIXED, warmup_rounds=5),
        Row("shaped", "9.5M values at 100 Mbit/s", **_EVEN),
        Row("distant", "the same at a round trip of 100 ms", **_EVEN, round_trip_ms=100, baseline="shaped"),
        Row("slow", "1.6M values at 20 Mbit/s", **_SLOW),
        Row("helped", "the same with a helper at 1000 Mbit/s", **_SLOW, helper_mbit=1000, baseline="slow"),
        Row("narrow", "135,000 values at 20 Mbit/s", 135_000, 2, (20,) * 4, warmup_rounds=8, rivals=("gloo",)),
        Row("far", "20,000 values at a round trip of 200 ms", **_FAR, rivals=("gloo",)),
        Row("far-powersgd", "the same with PowerSGD", **_FAR, powersgd_rank=4, rivals=(), baseline="far"),
        Row("tiny", "1,000 values", values=1000, layers=1, warmup_rounds=5),
        Row("large", "25M values"),
        Row("plaintext", "25M values, no TLS", tls=False, rivals=("gloo",)),
        Row("servers", "25M values through servers", servers=True, rivals=(), baseline="large"),
        Row("fragmented", "25M values as 5,000 tensors", layers=416, rivals=("gloo",), baseline="large"),
        Row("powersgd", "25M values, PowerSGD rank 4", powersgd_rank=4, rivals=("hivemind",)),
        Row("clipped", "25M values, clipped", reduction="clipped", rivals=(), baseline="large"),
        Row("median", "25M values, median", reduction="median", rivals=(), baseline="large"),
        Row("huge", "250M values", values=250_000_000, warmup_rounds=1, rivals=(), baseline="large"),
        Row("giant", "one tensor of 2.2 GB, 2 peers", 550_000_000, 0, links=(None,) * 2, warmup_rounds=0, rivals=()),
    ]
}
