"""Telling drift from rounding, by the gaps between this trainer's sketches and the run's.

Element-wise optimizers differ between machines in the last bits. Those that multiply matrices, such as Muon in bf16,
differ far more and in every step, so a reload would cure nothing. Their gap grows gradually, where an edit or a fault
makes it jump. So a gap is drift if it is far above the recent ones, or above a fixed bound.
"""

from averager.wire.step_metadata import DRIFT, LARGEST_DRIFT

_JUMP = 10  # a sketch only estimates the gap, and is rarely off by more than a factor of 3
_DECAY = 0.5  # for each comparison, so that the limit is soon tight again after a single edit


class DriftDetector:
    def __init__(self) -> None:
        self._recent_gap = 0.0

    def observe(self, gap: float) -> bool:
        """Takes one comparison's gap, relative to the weights' norm. Returns whether it is drift."""
        if not gap <= LARGEST_DRIFT:  # or NaN
            self._recent_gap = LARGEST_DRIFT
            return True
        limit = max(_JUMP * self._recent_gap, DRIFT)
        self._recent_gap = max(gap, _DECAY * self._recent_gap)
        return gap > limit
