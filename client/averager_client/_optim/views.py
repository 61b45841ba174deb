"""What the model shows while it does not train: an optimizer's weights for evaluation, and the run's shared ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from averager.replica.inner import WrappedOptimizers
from averager_client._optim.work import Work


class Views:
    def __init__(self, wrapped: WrappedOptimizers, work: Callable[[], Work | None]) -> None:
        """There is no `work` before training has begun."""
        self.is_evaluating = False
        self.shared_blocks = 0  # of `shared_weights()` that the script is in
        self._wrapped, self._work = wrapped, work
        self._show_own: Callable[[], None] | None = None  # while the model has the shared weights
        self._is_suspended = False  # inside `as_in_training`

    def train(self) -> None:
        if (work := self._work()) is None:
            self._wrapped.switch_mode("train")
        elif self.is_evaluating:
            with work.changing():
                work.replica.weights.attach()
        self.is_evaluating = False

    def eval(self) -> None:
        self.is_evaluating = bool(self._wrapped.with_modes)
        if (work := self._work()) is None:
            self._wrapped.switch_mode("eval")
        elif self.is_evaluating:
            with work.changing():
                work.replica.inner.show_eval_weights()

    def count_shared_block(self, change: int) -> None:
        with self.as_in_training():
            self.shared_blocks += change

    @contextmanager
    def as_in_training(self) -> Iterator[None]:
        with torch.inference_mode(False), ExitStack() as afterwards:
            if self.is_evaluating:
                self.train()
                afterwards.callback(self.eval)
            if not self._is_suspended:
                self._suspend()
                afterwards.callback(self._resume)
            yield

    def _suspend(self) -> None:
        if (work := self._work()) and self._show_own:
            with work.changing():
                self._show_own()
        self._is_suspended, self._show_own = True, None

    def _resume(self) -> None:
        self._is_suspended = False
        if self.shared_blocks and (work := self._work()):
            with work.changing():
                self._show_own = work.show_shared()
