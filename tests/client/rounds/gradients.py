"""A small model's gradients, and looks at the PowerSGD state that they leave behind."""

import torch

from tests.support import noise

SHAPE = (48, 64)


def gradients(seed):
    """PowerSGD factors the matrix, and sends the bias dense."""
    return {"bias": noise(SHAPE[0], seed=seed), "matrix": noise(*SHAPE, seed=seed)}


def pending_error(trainer):
    """What a trainer still owes of the matrix, in weighted units."""
    memory = trainer.state_dict()["keys"][""]
    return memory["weight"] * memory["errors"]["matrix"]


def assert_same_state(found, expected):
    torch.testing.assert_close(found["keys"], expected["keys"], rtol=0, atol=0)
