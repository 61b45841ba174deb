"""A keeper's folder as version 1 of the store has it, and the weights that its trainers had at each step.

`python -m tests.store.version_1` made these files. They must open in every release, so never make them anew.
"""

import shutil
from pathlib import Path

import safetensors.torch
import torch

from averager.cli.run_commands import go_back
from averager.keeper import agenda
from averager.replica.folding import Folding
from averager.replica.steps import CommittedStep
from averager.store import Store
from tests.client.optim.learners import normed, train
from tests.keeper.scenes import RUN, address_of, contents_of, decay, keeping, leave, pair, sync, wait_until_kept
from tests.support import SECRET, Swarm, wait_until

FOLDER = Path(__file__).with_name("version-1")
LAST_STEP = 6  # with snapshots at steps 1, 4 and 5, and a rollback to step 5 before the last
OPTIONS = {"model": normed, "schedule": decay, "trainer": {"secret": SECRET, "compression": "int8"}}


def copy_to(state_dir):
    """Returns the folder that holds the runs."""
    return shutil.copytree(FOLDER / "state", state_dir, dirs_exist_ok=True) / "runs"


def state_at(step):
    return safetensors.torch.load_file(FOLDER / f"step-{step}.safetensors")


def assert_head_really_happened(store: Store):
    base, *journal = store.contents.chain
    folding = Folding(base.read()[0]["snapshot"])
    for record in journal:
        folding.apply(CommittedStep.from_tree(record.read()[0]["step"]))
    snapshot, expected = folding.snapshot(), state_at(store.contents.head.step)
    torch.testing.assert_close(snapshot["weights"] | snapshot["buffers"], expected, rtol=1e-6, atol=1e-7)


def make():
    agenda._LONGEST_UNFOLDED, swarm = 3, Swarm()
    server = keeping(swarm, FOLDER / "state", secret=SECRET)
    learners = pair(swarm, server, **OPTIONS)
    for step in *range(1, LAST_STEP + 1), LAST_STEP:
        if step == learners[0].optimizer.swarm_step:
            go_back(address_of(server), RUN, step - 1, SECRET)
            sync(*learners)
        train(learners, 1, first=step)
        wait_until_kept(server, step)
        wait_until(lambda: len(contents_of(server).journal) < 3)
        safetensors.torch.save_file(learners[0].model.state_dict(), FOLDER / f"step-{step}.safetensors")
    leave(*learners)
    swarm.close()
    for path in FOLDER.glob("state/runs/*/abandoned"):
        shutil.rmtree(path)


if __name__ == "__main__":
    make()
