"""A training script with no main guard, which forks while calls are open and exits without closing anything."""

import multiprocessing
import sys

if sys.argv[1] == "asyncio":
    sys.modules["uvloop"] = None  # as on Windows: importing it fails

import torch
from torch.utils.data import DataLoader

from averager_client import Averager, AveragerError


def average_in_a_fork():
    try:
        first.average([torch.ones(1)])
    except AveragerError as error:
        print("in a fork:", type(error).__name__)


torch.set_num_threads(1)
first = Averager()
second = Averager(join=first.address)
batches, means = 0, set()

for _ in range(10):
    tensors = [torch.full((100_000,), 1.0), torch.full((100_000,), 3.0)]
    futures = [first.average_async(tensors[0]), second.average_async(tensors[1])]
    batches += len(list(DataLoader(range(4), batch_size=2, num_workers=1, multiprocessing_context="fork")))
    for future, tensor in zip(futures, tensors, strict=True):
        future.result()
        means.update(tensor.unique().tolist())

print("batches:", batches)
print("means:", means, flush=True)

child = multiprocessing.get_context("fork").Process(target=average_in_a_fork)
child.start()
child.join()

first.average_async([torch.ones(1)])  # nobody will ever join this round
