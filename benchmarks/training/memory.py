"""What SwarmOptimizer and DiLoCo hold at their peak, beyond the model, its gradients and the inner optimizer."""

from dataclasses import dataclass
from functools import partial

import torch

from averager.replica.journal import CAPACITY_BYTES
from averager_client import DiLoCo, SwarmOptimizer
from benchmarks.rounds.gradients import transformer_shapes
from benchmarks.rounds.memory import PeakMemory
from benchmarks.training.fleet import TRAINERS, Seat, launch
from benchmarks.training.systems.averager import join

# Each with its model's values. Two sizes tell the fixed costs from the rest.
OPTIMIZERS = {
    "SwarmOptimizer": (SwarmOptimizer, 25_000_000),
    "SwarmOptimizer-large": (SwarmOptimizer, 125_000_000),
    "DiLoCo": (partial(DiLoCo, local_steps=1), 25_000_000),
}
LAYERS = 8
STEPS = 4  # the journal is full after two


@dataclass(frozen=True)
class Footprint:
    parameter_bytes: int
    extra_bytes: int

    @property
    def replay_bytes(self) -> int:
        """The store keeps as many whole steps as fit, and at least one."""
        step_bytes = self.parameter_bytes // 2
        return max(CAPACITY_BYTES // step_bytes, 1) * step_bytes


def footprint(optimizer: str) -> Footprint:
    """The largest of any trainer."""
    with launch("benchmarks.training.memory", optimizer, mbit=None) as fleet:
        footprints = [Footprint(*fleet.wait_for(f"footprint-{index}")) for index in range(TRAINERS)]
    return max(footprints, key=lambda each: each.extra_bytes)


def _model_with_gradients(values: int) -> torch.nn.Module:
    """It never runs, so that no activations blur the figure."""
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(shape) for shape in transformer_shapes(values, LAYERS))
    for parameter in model:
        parameter.grad = torch.randn_like(parameter)
    return model


def _measure(seat: Seat) -> None:
    wrapper, values = OPTIMIZERS[seat.system]
    model = _model_with_gradients(values)
    inner = torch.optim.AdamW(model.parameters(), fused=True)  # fused, it needs nothing beyond its state
    memory = PeakMemory()
    with join(seat, "fp16") as averager:
        optimizer = wrapper(model, inner, averager, batch_size=1)
        while optimizer.swarm_step < STEPS:
            optimizer.step()
        inner_bytes = sum(tensor.nbytes for state in inner.state.values() for tensor in state.values())
        parameter_bytes = sum(parameter.nbytes for parameter in model.parameters())
        seat.meet("footprint", (parameter_bytes, memory.extra_bytes() - inner_bytes))


if __name__ == "__main__":
    _measure(Seat.of_this_process())
