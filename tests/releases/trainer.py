"""A user's program, which workers run against one release or another. It knows only the public API."""

import io
import itertools
import logging
import pickle

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import averager_client

BATCH_SIZE = 8
LOCAL_STEPS = 3


class Trainer:
    def __init__(self, run, **options):
        self._averager = averager_client.Averager(run, **options)
        self._name = options["name"]

    def name(self):
        return self._name

    def address(self):
        return self._averager.address

    def status(self):
        return self._averager.status()

    def close(self):
        self._averager.close()

    def average(self, tensors, **options):
        result = self._averager.average(tensors, **options)
        return {"mean": tensors, "round": result.round, "trainers": result.trainers, "weight": result.total_weight}

    def pickled_result(self, **options):
        return pickle.dumps(self._averager.average([torch.ones(1)], **options))

    def save_compressor(self):
        return _saved(self._averager.state_dict())

    def load_compressor(self, data):
        self._averager.load_state_dict(_loaded(data))

    def build(self, kind, *, weights_seed=0, data_seed=0, dtype=torch.float32, checkpointed=False, **options):
        self._model, self._dtype, self._data_seed = make_model(weights_seed).to(dtype), dtype, data_seed
        if checkpointed:
            self._model[0] = checkpoint_wrapper(self._model[0])
        self._inner = torch.optim.AdamW(self._model.parameters(), lr=0.01)
        self._scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self._inner, 30)
        self._applied_rates = []
        self._inner.register_step_pre_hook(lambda inner, *_: self._applied_rates.append(inner.param_groups[0]["lr"]))
        usual = {"local_steps": LOCAL_STEPS} if kind == "DiLoCo" else {"max_grad_norm": 0.5}
        self._optimizer = getattr(averager_client, kind)(
            self._model,
            self._inner,
            self._averager,
            **{"batch_size": BATCH_SIZE, "scheduler": self._scheduler, **usual, **options},
        )

    def set_table(self, value):
        self._model.register_buffer("table", torch.full((3, 3), value))

    def set_learning_rate(self, rate):
        self._optimizer.param_groups[0]["lr"] = rate

    def log(self, **values):
        self._optimizer.log(**values)

    def draw(self, length):
        return list(itertools.islice(averager_client.SwarmSampler(length, self._averager), length))

    def train_on(self, batches):
        """Each batch is made from its number, so that a resumed trainer can go on with the same data."""
        for batch in batches:
            generator = torch.Generator().manual_seed(1000 * self._data_seed + batch)
            inputs = torch.randn(BATCH_SIZE, 32, generator=generator).to(self._dtype)
            self._optimizer.zero_grad()
            (self._model(inputs) - inputs[:, :16].sin()).square().mean().backward()
            self._optimizer.step()

    def train_until(self, step):
        while (current := self._optimizer.swarm_step) < step:
            self._train_through(current)
        return self.state()

    def sync(self):
        self._optimizer.sync()
        return self.state()

    def save(self):
        return _saved(self._optimizer.state_dict())

    def load(self, data):
        self._optimizer.load_state_dict(_loaded(data))

    def state(self):
        result = self._optimizer.last_result
        return {
            "model": self._model.state_dict(),
            "step": self._optimizer.swarm_step,
            "samples": self._optimizer.samples_seen,
            "scheduled": self._scheduler.last_epoch,
            "lr": self._inner.param_groups[0]["lr"],
            "inner": self._inner.state_dict()["state"],
            "applied_rates": self._applied_rates,
            "last_trainers": result and sorted(result.trainers),
        }

    def _train_through(self, step):
        batch = 100 * step
        while self._optimizer.swarm_step == step:
            self.train_on([batch := batch + 1])


def make_model(seed):
    # No bias before BatchNorm: its gradient would be all rounding error, which Adam scales up.
    layers = torch.nn.Linear(32, 64, bias=False), torch.nn.BatchNorm1d(64), torch.nn.Tanh(), torch.nn.Linear(64, 16)
    model, generator = torch.nn.Sequential(*layers), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
    return model


def _saved(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def _loaded(data):
    return torch.load(io.BytesIO(data), weights_only=True)


class Warnings(logging.Handler):
    """What Averager warns of in this process, from now on."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self._messages = []
        logging.getLogger("averager").addHandler(self)

    def emit(self, record):
        self._messages.append(record.getMessage())

    def finish(self):
        logging.getLogger("averager").removeHandler(self)
        return self._messages
