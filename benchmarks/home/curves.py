"""The loss against wall time, over the home links. Each batch is drawn out to a fixed time, as if on a GPU."""

import functools
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from rich import box
from rich.table import Table
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.home import task
from benchmarks.home.fleet import join, launch
from benchmarks.home.methods import METHODS
from benchmarks.training.fleet import Seat

BATCH_S = 0.1
SECONDS = 60
POINTS = 12
PLOTTED = (
    "alone",
    "exact",
    "int4",
    "stale",
    "powersgd-overlap",
    "diloco-defaults",
    "diloco-int8",
    "topk",
    "topk-faster",
)

Curve = list[float]  # the loss after each of the equal parts of the time


def measure(method: str, seeds: int) -> Curve:
    """The mean of the seeds. Their swarms run at once, since they mostly sleep."""
    with ExitStack() as stack:
        jobs = [functools.partial(train, seed=seed) for seed in range(seeds)]
        fleets = [stack.enter_context(launch(method, job)) for job in jobs]
        for fleet in fleets:
            fleet.wait_for("ready-0")
        for fleet in fleets:
            fleet.board.post("go", None)
        runs = [fleet.wait_for("weights") for fleet in fleets]
    return [statistics.mean(map(_score, point)) for point in zip(*runs, strict=True)]


def train(seat: Seat, seed: int) -> None:
    """Until it is killed. The learning rate is constant, since nobody knows how many steps a method will get."""
    (model, inner), batches, saved = task.fresh(seed), task.batches(seed, seat.index), []
    model(next(batches)).backward()  # so that torch's lazy start is held against nobody
    stepping = METHODS[seat.system].wrap(model, inner, None, functools.partial(join, seat))
    seat.meet("ready")
    seat.board.read("go")
    started_at = time.monotonic()
    for batch in batches:
        batch_ends_at = time.monotonic() + BATCH_S
        model.zero_grad()
        model(batch).backward()
        if (
            seat.index == 0
            and len(saved) < POINTS
            and time.monotonic() - started_at > SECONDS * (len(saved) + 1) / POINTS
        ):
            with stepping.shared_weights():
                saved.append(parameters_to_vector(model.parameters()).detach().numpy())
            if len(saved) == POINTS:
                seat.board.post("weights", saved)
        time.sleep(max(batch_ends_at - time.monotonic(), 0))
        stepping.step()


def tabulate(curves: dict[str, Curve]) -> Table:
    table = Table("method", f"loss after {SECONDS // 2} s", f"after {SECONDS} s", box=box.MARKDOWN)
    for method, curve in curves.items():
        table.add_row(METHODS[method].title, f"{curve[POINTS // 2 - 1]:.3f}", f"{curve[-1]:.3f}")
    return table


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure  # the trainers import this file too

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    panel, seconds = figure.subplots(), np.arange(1, POINTS + 1) * SECONDS / POINTS
    for method, curve in sorted(curves.items(), key=lambda item: -item[1][-1]):
        style = {"color": "black", "linestyle": "--"} if method == "alone" else {"marker": "o", "markersize": 3}
        panel.plot(seconds, curve, label=METHODS[method].title, **style)
    panel.set(xlabel="seconds", ylabel="held-out loss, nats a byte", xlim=(0, SECONDS + 1))
    panel.set_ylim(top=max(curve[POINTS // 4] for curve in curves.values()))
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=120)


def _score(weights: np.ndarray) -> float:
    model, _ = task.fresh(0)
    vector_to_parameters(torch.tensor(weights), model.parameters())
    return task.score(model)
