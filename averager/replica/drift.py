"""Telling drift from rounding, by the gaps between this trainer's sketches and the run's.

Element-wise optimizers differ between machines in the last bits, so for them any gap above a tight limit is drift.
Those that multiply matrices, such as Muon in bf16, differ far more and in every step, so a reload would cure nothing.
Their gap grows gradually, where an edit or a fault makes it jump. So for them a gap is drift if it is far above the
recent ones, or above a fixed bound.
"""

from averager.wire.step_metadata import DRIFT, LARGEST_DRIFT

MATMUL_GAP = 4e-4  # a few times what Muon's bf16 products leave after 16 steps

_JUMP = 10  # a sketch only estimates the gap, and is rarely off by more than a factor of 3
_DECAY = 0.5  # for each comparison, so that the limit is soon tight again after a single edit


class DriftDetector:
    def __init__(self, *, is_elementwise: bool, expected_gap: float = 0.0) -> None:
        self._is_elementwise, self._recent_gap = is_elementwise, expected_gap

    def observe(self, gap: float) -> bool:
        """Takes one comparison's gap, relative to the weights' norm. Returns whether it is drift."""
        limit = DRIFT if self._is_elementwise else min(max(_JUMP * self._recent_gap, DRIFT), LARGEST_DRIFT)
        self._recent_gap = max(gap, _DECAY * self._recent_gap) if gap <= LARGEST_DRIFT else LARGEST_DRIFT
        return not gap <= limit  # NaN is drift too
