"""The tables that the benchmark prints."""

from rich import box
from rich.table import Column, Table

from benchmarks.training.memory import Footprint
from benchmarks.training.race import Finish
from benchmarks.training.systems import SYSTEMS

RACE_LEGEND = (
    "Until the held-out loss is {target:g} nats a byte. Sent: by an average host, headers included. "
    "Batches: of one trainer, and their median time. Ours: our fastest setting. "
    "With > or <, the system ran out of time."
)
MEMORY_LEGEND = (
    "The worst trainer's peak resident memory, with the fp16 codec, beyond the model, its gradients and AdamW's state."
)


def race_table(finishes: dict[str, Finish], target_loss: float) -> Table:
    headings = ["seconds", "sent MB", "batches", "ms a batch", "loss", "time, ours ÷ this", "bytes, ours ÷ this"]
    table = _table("system", headings, RACE_LEGEND.format(target=target_loss))
    ours = [finish for system, finish in finishes.items() if SYSTEMS[system].is_ours and finish.reached]
    best = min(ours, key=lambda finish: finish.cost.seconds, default=None)
    for system, finish in finishes.items():
        table.add_row(system, *_figures(finish), *(_ratios(best, finish) if best else ()))
    return table


def memory_table(footprints: dict[str, Footprint]) -> Table:
    headings = ["float32 parameters MB", "extra MB", "multiple", "multiple without the journal"]
    table = _table("optimizer", headings, MEMORY_LEGEND)
    for optimizer, footprint in footprints.items():
        unit, extra = footprint.parameter_bytes, footprint.extra_bytes
        multiples = f"{extra / unit:.2f}", f"{(extra - footprint.replay_bytes) / unit:.2f}"
        table.add_row(optimizer, f"{unit / 1e6:.0f}", f"{extra / 1e6:.0f}", *multiples)
    return table


def _table(subject: str, headings: list[str], legend: str) -> Table:
    figures = [Column(heading, justify="right") for heading in headings]
    return Table(subject, *figures, box=box.SIMPLE_HEAD, caption=legend, caption_justify="left")


def _figures(finish: Finish) -> list[str]:
    cost, bound = finish.cost, "" if finish.reached else "> "
    spent = f"{cost.seconds:.1f}", f"{cost.bytes_sent / 1e6:.2f}", str(cost.batches)
    return [*(bound + figure for figure in spent), f"{1000 * finish.batch_seconds:.0f}", f"{finish.loss:.3f}"]


def _ratios(ours: Finish, this: Finish) -> list[str]:
    bound = "" if this.reached else "< "
    pairs = (ours.cost.seconds, this.cost.seconds), (ours.cost.bytes_sent, this.cost.bytes_sent)
    return [f"{bound}{own / other:.2f}" if other else "" for own, other in pairs]
