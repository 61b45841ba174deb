"""A trainer that steps until it is killed, and writes down each state that it has held."""

import json
import logging
import secrets
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from averager_client import Averager, DiLoCo, SwarmOptimizer
from benchmarks.chaos.contributions import digest
from benchmarks.chaos.kept.recipe import COMPRESSION, Recipe

_COMPUTE_S = 0.1


class Sighting(NamedTuple):
    """One trainer's state after `sync()` or `step()`."""

    name: str
    seed: int  # of its first weights. It tells a trainer from its former self.
    at: float  # on the monotonic clock
    step: int
    digest: str
    history: str = ""  # in a streaming run, whose states are not known beforehand
    samples: int = 0  # likewise


def train(name: str, seed: int, sightings: Path, options: dict[str, Any]) -> None:
    """`options` are the `Averager`'s."""
    _set_up(name)
    recipe, averager = Recipe(seed), Averager(name=name, compression=COMPRESSION, **options)
    optimizer = SwarmOptimizer(
        recipe.model, recipe.inner, averager, batch_size=1, scheduler=recipe.scheduler, when_alone="wait"
    )
    optimizer.sync()
    with sightings.open("a", buffering=1) as file:
        while True:
            sighting = Sighting(name, seed, time.monotonic(), optimizer.swarm_step, recipe.digest())
            file.write(json.dumps(sighting) + "\n")
            time.sleep(_COMPUTE_S)
            recipe.set_gradients(optimizer.swarm_step)
            optimizer.step()


def stream(name: str, seed: int, sightings: Path, options: dict[str, Any]) -> None:
    """The same under DiLoCo with all that a home link wants, and with gradients of its own."""
    _set_up(name)
    recipe, averager = Recipe(seed), Averager(name=name, compression="topk:3%", **options)
    streaming = {"local_steps": 6, "fragments": 2, "overlap": True, "when_alone": "wait"}
    optimizer = DiLoCo(recipe.model, recipe.inner, averager, batch_size=1, scheduler=recipe.scheduler, **streaming)
    optimizer.sync()
    with sightings.open("a", buffering=1) as file:
        while True:
            history = optimizer.state_dict()["shared"]["history"]
            with optimizer.shared_weights():
                weights = digest(recipe.model.state_dict())
            sighting = Sighting(
                name, seed, time.monotonic(), history["step"], weights, history["id"], history["samples"]
            )
            file.write(json.dumps(sighting) + "\n")
            time.sleep(_COMPUTE_S)
            recipe.set_gradients(secrets.randbits(31))
            optimizer.step()


def _set_up(name: str) -> None:
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {name} %(levelname)s %(message)s")
    torch.set_num_threads(1)


def read_sightings(path: Path) -> list[Sighting]:
    *whole_lines, _ = path.read_text().split("\n")
    return sorted((Sighting(*json.loads(line)) for line in whole_lines), key=lambda sighting: sighting.at)
