"""Optimizers from PyPI, which `make conformance` installs. Any of them may magnify rounding."""

from functools import partial

import galore_torch
import lion_pytorch
import prodigyopt
import pytorch_optimizer
import schedulefree

from tests.client.optim.learners import adamw, sgd
from tests.conformance.optimizers import Optimizer, matrices, vectors

published = partial(Optimizer, magnifies_rounding=True)


def galore(parameters):
    low_rank = {"params": matrices(parameters), "rank": 2, "update_proj_gap": 4, "scale": 1.0, "proj_type": "std"}
    return galore_torch.GaLoreAdamW([low_rank, {"params": vectors(parameters)}], lr=0.01, no_deprecation_warning=True)


def around(base, wrapper, **options):
    return lambda parameters: wrapper(base(parameters), **options)


THIRD_PARTY = {
    "galore_torch.GaLoreAdamW": published(galore, needs_shapes=True),
    "lion_pytorch.Lion": published(partial(lion_pytorch.Lion, lr=0.01)),
    "prodigyopt.Prodigy": published(partial(prodigyopt.Prodigy, d0=1e-3)),
    "pytorch_optimizer.Lookahead": published(around(adamw, pytorch_optimizer.Lookahead, k=4), needs_shapes=True),
    "pytorch_optimizer.MADGRAD": published(partial(pytorch_optimizer.MADGRAD, lr=0.01)),
    "pytorch_optimizer.Ranger21": published(partial(pytorch_optimizer.Ranger21, num_iterations=20, lr=0.01)),
    "pytorch_optimizer.SAM": published(partial(pytorch_optimizer.SAM, base_optimizer=sgd, lr=0.1)),
    "pytorch_optimizer.Shampoo": published(partial(pytorch_optimizer.Shampoo, lr=0.01, momentum=0.5)),
    "pytorch_optimizer.SOAP": published(partial(pytorch_optimizer.SOAP, precondition_frequency=4)),
    "schedulefree.AdamWScheduleFree": published(partial(schedulefree.AdamWScheduleFree, lr=0.01, warmup_steps=6)),
    "schedulefree.SGDScheduleFree": published(partial(schedulefree.SGDScheduleFree, lr=0.1)),
}
