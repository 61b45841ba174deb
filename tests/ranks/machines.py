"""A trainer that is made of some of a job's ranks, and the script that each of those runs."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from averager_client import Averager, SwarmOptimizer
from averager_client._ranks.shards import is_sharded
from tests.client.optim.learners import BATCH, WIDTH, adamw, batch, loss_of, seeded
from tests.ranks.job import results
from tests.support import DEADLINE_SECONDS


def uneven(seed=0):
    """No dimension divides by two or three, and one has fewer rows than there are ranks."""
    layers = lambda: nn.Sequential(nn.Linear(WIDTH, 47), nn.Tanh(), nn.Linear(47, 1), nn.Linear(1, 4))  # noqa: E731
    return seeded(layers, seed)


class Machine:
    def __init__(self, job, ranks, wrapping, **options):
        """`options` are those of `_start`."""
        self._job, self.ranks = job, ranks
        results(job.begin(_make_group, ranks)())
        self.call(_start, wrapping, **options)

    def begin(self, function, *arguments, **options):
        return self._job.begin(function, *arguments, on=self.ranks, **options)

    def call(self, function, *arguments, **options):
        return results(self.begin(function, *arguments, **options)())

    def ask(self, expression):
        """Each rank's value of a Python expression over `model`, `optimizer`, `averager` and so on."""
        return self.call(evaluate, expression)

    def batches(self, step, sizes=None):
        return [batch(step, 10 + rank, size) for rank, size in enumerate(sizes or [BATCH] * len(self.ranks))]

    def weights(self):
        """They must be equal on all ranks."""
        first, *others = self.call(whole_state)
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)
        return first


def evaluate(here, expression):
    return eval(expression, {"torch": torch, "dist": dist}, vars(here))


def step(here, batches, *, synchronised=True):
    here.optimizer.zero_grad()
    with contextlib.nullcontext() if synchronised else here.model.no_sync():
        loss_of(here.model, inputs := batches[here.group.rank()]).backward()
        here.optimizer.step(batch_size=len(inputs))


def close(here):
    if averager := vars(here).pop("averager", None):
        averager.close()
    here.warnings.clear()


def _make_group(here, ranks):
    here.group = dist.new_group(ranks)


def _start(
    here, wrapping, *, model=uneven, dtype=torch.float32, inner=adamw, schedule=None, kind=SwarmOptimizer, **options
):
    own = {"name": "machine", "min_trainers": 1, "timeout": DEADLINE_SECONDS, **options.pop("trainer", {})}
    here.averager = Averager(process_group=here.group, **own)
    here.bare = model().to(dtype)
    here.model = WRAPPINGS[wrapping](here.bare, here.group)
    here.inner = inner(here.model.parameters())
    here.scheduler = schedule and schedule(here.inner)
    here.optimizer = kind(here.model, here.inner, here.averager, batch_size=BATCH, scheduler=here.scheduler, **options)


def _shard(model, group):
    mesh = DeviceMesh.from_group(group, "cpu")
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole_state(here):
    return {name: t.full_tensor() if is_sharded(t) else t for name, t in here.bare.state_dict().items()}


WRAPPINGS = {
    "ddp": lambda model, group: DistributedDataParallel(model, process_group=group),
    "fsdp": _shard,
    "none": lambda model, _: model,
}
