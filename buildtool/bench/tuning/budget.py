"""The time that the trials of `tune` share."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class TuningBudget:
    """The moment by which tuning has to end."""

    end: float  # on the monotonic clock

    @classmethod
    def starting_now(cls, seconds: float) -> "TuningBudget":
        """Return a budget that starts now."""
        return cls(time.monotonic() + seconds)

    def seconds_left(self) -> float:
        """Return the seconds that are left, which is 0 once the budget is spent."""
        return max(0.0, self.end - time.monotonic())
