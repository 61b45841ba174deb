"""Two ranks that are one trainer, with one link. Without two GPUs they run on the CPU. In two terminals:

torchrun --standalone --nproc-per-node 2 examples/two_gpus.py --listen 127.0.0.1:7700
python examples/plain_loop.py --output runs/b --join 127.0.0.1:7700
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from averager_client import Averager, SwarmOptimizer

BATCH_SIZE = 32  # on each rank


def train(averager: Averager, device: str, options: argparse.Namespace) -> None:
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
    if options.shard:
        model = fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    else:
        model = DistributedDataParallel(model)
    optimizer = SwarmOptimizer(model, torch.optim.AdamW(model.parameters(), lr=1e-2), averager, batch_size=BATCH_SIZE)
    data_order = torch.Generator().manual_seed(averager.seed)  # it differs between the ranks too

    while optimizer.swarm_step < options.steps:
        points = torch.randn(BATCH_SIZE, 2, generator=data_order).to(device)
        optimizer.zero_grad()
        loss = cross_entropy(model(points), (points.norm(dim=1) < 1.2).long())
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"step {optimizer.swarm_step}, {optimizer.samples_seen} samples: loss {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--listen", help="HOST:PORT for others to join")
    parser.add_argument("--join", default=(), help="HOST:PORT of any peer of the swarm")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--shard", action="store_true", help="FSDP2 in place of DDP")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    where = {"listen": options.listen, "join": options.join}
    with Averager("plain-loop", **where, compression="fp16", process_group=dist.group.WORLD) as averager:
        train(averager, device, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
