"""What it costs to have many keys in flight at once: two trainers in this process. `make bench-scale`."""

import argparse
import time

import torch

from averager_client import Averager

VALUES = 100


def cpu_seconds(keys: int, at_once: int) -> float:
    """Of the whole process, while each trainer makes one call on each key."""
    with Averager(timeout=300) as first, Averager(join=first.address, timeout=300) as second:
        _average([first, second], ["hello"])
        start = time.process_time()
        for done in range(0, keys, at_once):
            _average([first, second], [str(key) for key in range(done, done + at_once)])
        return time.process_time() - start


def _average(trainers: list[Averager], keys: list[str]) -> None:
    calls = [(trainer, key, torch.full((VALUES,), 2.0 * n)) for n, trainer in enumerate(trainers) for key in keys]
    for future in [trainer.average_async(tensor, key=key) for trainer, key, tensor in calls]:
        future.result()
    if not all(tensor.eq(1).all() for _, _, tensor in calls):
        raise RuntimeError("A mean is wrong.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.keys", description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[200, 1000], help="of keys")
    torch.set_num_threads(1)
    print(" keys  CPU s, in turn  at once  ratio")
    for count in parser.parse_args().counts:
        in_turn, together = cpu_seconds(count, at_once=1), cpu_seconds(count, at_once=count)
        print(f"{count:5}  {in_turn:14.2f}  {together:7.2f}  {together / in_turn:5.2f}", flush=True)
