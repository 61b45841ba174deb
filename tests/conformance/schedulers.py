"""Every class of `torch.optim.lr_scheduler`, set so that the rate still moves after the last situation has begun."""

from functools import partial

from torch.optim import lr_scheduler as lr


def rates(optimizer, factor=1.0):
    return [factor * float(group["lr"]) for group in optimizer.param_groups]


def has_momentum(optimizer):
    return not optimizer.defaults.keys().isdisjoint({"momentum", "betas"})


def cyclic(optimizer):
    return lr.CyclicLR(optimizer, rates(optimizer, 0.2), rates(optimizer), 3, cycle_momentum=has_momentum(optimizer))


def one_cycle(optimizer):
    return lr.OneCycleLR(optimizer, rates(optimizer), 20, div_factor=4, cycle_momentum=has_momentum(optimizer))


def sequential(optimizer):
    stages = [lr.LinearLR(optimizer, 0.3), lr.ExponentialLR(optimizer, 0.9), lr.LambdaLR(optimizer, lambda n: 0.8**n)]
    return lr.SequentialLR(optimizer, stages, milestones=[4, 9])


def chained(optimizer):
    return lr.ChainedScheduler([lr.LinearLR(optimizer, 0.3, total_iters=10), lr.ExponentialLR(optimizer, 0.9)])


class Decay:
    """`LambdaLR` saves the attributes of such an object."""

    factor = 1.0

    def __call__(self, _):
        self.factor *= 0.9
        return self.factor


SCHEDULERS = {
    "constant": None,
    "ChainedScheduler": chained,
    "ConstantLR": partial(lr.ConstantLR, factor=0.5, total_iters=9),
    "CosineAnnealingLR": partial(lr.CosineAnnealingLR, T_max=20),
    "CosineAnnealingWarmRestarts": partial(lr.CosineAnnealingWarmRestarts, T_0=3, T_mult=2),
    "CyclicLR": cyclic,
    "ExponentialLR": partial(lr.ExponentialLR, gamma=0.9),
    "LambdaLR": partial(lr.LambdaLR, lr_lambda=lambda step: 4 / (4 + step)),
    "LinearLR": partial(lr.LinearLR, start_factor=0.3, total_iters=12),
    "MultiplicativeLR": partial(lr.MultiplicativeLR, lr_lambda=lambda step: 1 - step / 50),
    "MultiStepLR": partial(lr.MultiStepLR, milestones=[2, 6, 9], gamma=0.6),
    "OneCycleLR": one_cycle,
    "PolynomialLR": partial(lr.PolynomialLR, total_iters=20, power=2),
    "ReduceLROnPlateau": lr.ReduceLROnPlateau,
    "SequentialLR": sequential,
    "StepLR": partial(lr.StepLR, step_size=3, gamma=0.7),
    "stateful_lambda": lambda optimizer: lr.LambdaLR(optimizer, Decay()),
}
