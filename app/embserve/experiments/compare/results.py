"""What a comparison found. These fields are the keys of its JSON."""

import json
from dataclasses import asdict, dataclass
from datetime import datetime
from enum import StrEnum, auto

METRICS = {"click_rate": "Click rate", "ndcg": "NDCG", "auc": "AUC", "calibration": "Calibration"}


@dataclass(frozen=True)
class Version:
    requests: int
    users: int
    users_who_clicked: int
    click_rate: float | None
    ndcg: float | None
    auc: float | None
    calibration: float | None


@dataclass(frozen=True)
class Interval:
    estimate: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def numbers(self) -> tuple[float, float, float] | None:
        if self.estimate is None or self.low is None or self.high is None:
            return None
        return self.estimate, self.low, self.high

    @property
    def excludes_zero(self) -> bool:
        return (self.low or 0) > 0 or (self.high or 0) < 0


class Outcome(StrEnum):
    """What the click rate says of a version."""

    BETTER = auto()
    WORSE = auto()
    CONFOUNDED = auto()  # The rates differ, but no sound split shows that the version is why.
    UNDECIDED = auto()
    TOO_LITTLE_DATA = auto()


@dataclass(frozen=True)
class Difference:
    baseline: str
    outcome: Outcome
    baseline_click_rate: float | None  # Splits are weighted in it as they are in the difference.
    click_rate: Interval
    ndcg: Interval
    auc: Interval
    calibration: Interval

    @property
    def intervals(self) -> dict[str, Interval]:
        return {metric: getattr(self, metric) for metric in METRICS}


@dataclass(frozen=True)
class Arm:
    share_asked: float | None
    users: int = 0  # These are requests, if the split has no --by.
    users_also_in_another_arm: int = 0
    requests: int = 0
    click_rate: float | None = None


@dataclass(frozen=True)
class Split:
    arms: dict[str, Arm]
    p_value: float | None
    is_off: bool

    @property
    def is_sound(self) -> bool:
        """A moment's stand-in, while an arm loads, touches too few users to matter."""
        are_mixed = (a.users_also_in_another_arm > 0.01 * a.users for a in self.arms.values())
        return not self.is_off and not any(are_mixed)


@dataclass(frozen=True)
class Feedback:
    events: int
    without_row: int  # The request is the model's, but its reply had no such position or item.
    without_request: int  # No model's request in the log has the id.


@dataclass(frozen=True)
class Results:
    model: str
    first_request: datetime
    last_request: datetime
    versions: dict[str, Version]
    differences: dict[str, Difference]
    splits: dict[str, Split]
    requests_left_out: int
    requests_without_user: int
    feedback: Feedback
    user_input: str | None
    score_columns: list[str]
    click_rate_by_time: dict[str, list[tuple[datetime, float]]]
    click_rate_by_position: dict[str, list[tuple[int, float]]]

    @property
    def requests(self) -> int:
        return sum(version.requests for version in self.versions.values())

    def as_json(self, verdict: str, warnings: list[str], notes: list[str]) -> str:
        words = {"verdict": verdict, "warnings": warnings, "notes": notes}
        content = {"model": self.model} | words | asdict(self)
        return json.dumps(content, indent=2, allow_nan=False, default=datetime.isoformat) + "\n"
