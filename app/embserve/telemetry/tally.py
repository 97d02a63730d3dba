"""The sums behind the quality metrics. Tallies can be added, to combine windows or replicas."""

from dataclasses import dataclass, field
from math import isfinite, log
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The bins are evenly spaced in the logit, so that small probabilities are resolved as finely as
# large ones. Scores in the same bin, which is about 0.001 wide, count as tied in the AUC.
BINS = 1 << 15
LOGIT_LIMIT = 16.0
_EPSILON = float(np.finfo(np.float64).eps)


@dataclass
class Tally:
    rows: int = 0
    predicted: float = 0.0
    log_loss: float = 0.0
    # Row 0 holds the total weight of the positives in each bin, and row 1 that of the negatives.
    bins: Floats = field(default_factory=lambda: np.zeros((2, BINS)))

    def add(self, predictions: Floats, labels: Floats, weights: Floats) -> None:
        """A negative weight takes back a row that was added before."""
        clipped = predictions.clip(_EPSILON, 1 - _EPSILON)
        log_hit, log_miss = np.log(clipped), np.log1p(-clipped)
        positive, negative = weights * labels, weights * (1 - labels)
        place = ((log_hit - log_miss) / LOGIT_LIMIT + 1) * (BINS / 2)
        index = place.clip(0, BINS - 1).astype(np.intp)
        np.add.at(self.bins[0], index, positive)
        np.add.at(self.bins[1], index, negative)
        self.rows += len(labels) - 2 * int(np.signbit(weights).sum())
        self.predicted += float((weights * predictions).sum())
        self.log_loss -= float((positive * log_hit + negative * log_miss).sum())

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.rows + other.rows,
            self.predicted + other.predicted,
            self.log_loss + other.log_loss,
            self.bins + other.bins,
        )

    def metrics(self) -> dict[str, Any]:
        """Returns the metrics. An undefined one, such as the AUC without any positives, is None."""
        # Rounding can leave a bin just below zero once its rows have been taken back.
        positives, negatives = (max(float(weights.sum()), 0) for weights in self.bins)
        weight = positives + negatives
        auc = normalized_entropy = None
        if positives and negatives:
            beaten = self.bins[1].cumsum() - self.bins[1] / 2
            auc = float((self.bins[0] / positives * (beaten / negatives)).sum())
            entropy = sum(part * (log(weight) - log(part)) for part in (positives, negatives))
            normalized_entropy = _ratio(self.log_loss, entropy)
        return {
            "auc": auc,
            "normalized_entropy": normalized_entropy,
            "calibration": _ratio(self.predicted, positives),
            "click_rate": _ratio(positives, weight),
            "log_loss": _ratio(self.log_loss, weight),
            "count": self.rows,
            "weight": weight,
        }

    def counts(self) -> dict[str, Any]:
        used = np.flatnonzero(self.bins.any(axis=0))
        return {
            "count": self.rows,
            "prediction_sum": self.predicted,
            "log_loss_sum": self.log_loss,
            "bins": used.tolist(),
            "positives": self.bins[0, used].tolist(),
            "negatives": self.bins[1, used].tolist(),
        }


def _ratio(above: float, below: float) -> float | None:
    return above / below if below and isfinite(above / below) else None
