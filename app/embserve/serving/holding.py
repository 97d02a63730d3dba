"""Decides which versions of one model to serve, given the model's folder, and loads them."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from embserve.errors import ModelError, first_line
from embserve.protocol.compatibility import why_not_alike
from embserve.runtime.loader import (
    MachineError,
    UpdatesMissingError,
    WaitingError,
    identity_of,
    refusal,
)
from embserve.runtime.memory import TooLargeError, release_memory
from embserve.serving.served import Served
from embserve.storage import atomic_files, version_folder
from embserve.storage.split import Split
from embserve.storage.survey import Numbered, Survey, as_utf8

_log = logging.getLogger("embserve.serving")
_SECONDS_BETWEEN_TRIES = 10
_HOW_TO_ACCEPT = "to serve it all the same, pin it or use the load route"


@dataclass(frozen=True)
class Refused:
    reason: str
    stamp: version_folder.Stamp | None = None  # Identifies the files that failed to load.
    too_large: bool = False
    has_lost_updates: bool = False
    # Set if the version waits for a lost update or another catalog. Returns whether that has come.
    is_mended: Callable[[], bool] | None = field(default=None, compare=False)
    retry_at: float = field(default=math.inf, compare=False)  # Set if the machine was at fault.

    @property
    def may_pass(self) -> bool:
        """Whether the failure may be temporary, so that the same files could load later."""
        return self.too_large or self.is_mended is not None or self.retry_at < math.inf

    def is_worth_retrying(self) -> bool:
        if self.is_mended:
            return self.is_mended()
        return self.too_large or time.monotonic() >= self.retry_at


@dataclass(frozen=True)
class Holding:
    """One model's served and refused versions. A fault of the whole folder is under version ""."""

    survey: Survey | None = None
    default: Served | None = None  # Serves the routes that name no version, unless a split does.
    served: Mapping[str, Served] = field(default_factory=dict)
    refused: Mapping[str, Refused] = field(default_factory=dict)  # The best version comes first.
    load_failures: int = 0
    split: Split | None = None
    arms: Mapping[int, Served] = field(
        default_factory=dict
    )  # Who answers for each of its versions.

    @property
    def stand_ins(self) -> dict[int, str]:
        """Maps each arm that couldn't be loaded to the version that takes its traffic."""
        return {arm: own.version for arm, own in self.arms.items() if own.version != str(arm)}

    @property
    def mainstay(self) -> Served | None:
        """The version to fall back on. In a sound split, that is the arm with the largest share."""
        if not self.split or self.stand_ins:
            return self.default
        return self.arms[max(self.arms, key=self.split.shares.__getitem__)]

    @property
    def unloaded(self) -> bool:
        return self.survey is not None and self.survey.unloaded

    @property
    def problem(self) -> str:
        """Why the model isn't ready. It is empty if the model is ready or was unloaded."""
        if self.default:
            # One failing arm would fail on every replica, and must not take the others with it.
            failures = [own.engine.health.failure for own in self.arms.values() or [self.default]]
            return failures[0] if all(failures) else ""
        return "; ".join(refused.reason for refused in list(self.refused.values())[:3])

    @property
    def is_outdated(self) -> bool:
        """Whether a served version must be reloaded, because its update log was rewritten."""
        return any(served.updater.progress.rewritten for served in self.served.values())

    @property
    def serving(self) -> Numbered | None:
        return (int(self.default.version), self.default.updater.manifest) if self.default else None


@dataclass(frozen=True)
class Policy:
    """Chooses and loads versions. Its methods block, so call them off the event loop."""

    load: Callable[[str, Path], Served]  # Takes a model's name and a version's folder.
    all_versions: bool
    watches: bool

    def accept_best(self, survey: Survey, old: Holding) -> None:
        """Marks the pinned or highest version as accepted, even if it breaks existing callers."""
        breaking = partial(survey.breaking, lambda _: True, serving=old.serving)
        for best in [] if survey.split else survey.wanted():
            if best in breaking(guard_format_1=True) or survey.names_a_break(best):
                try:
                    survey.accept(best)
                except atomic_files.ReadOnlyError:
                    if survey.pinned is None and best in breaking(guard_format_1=self.watches):
                        raise

    def follow(self, name: str, survey: Survey, old: Holding, asked: bool) -> Holding:
        """Returns the holding that `survey` calls for, which is `old` if there is nothing to do.

        `asked` means that an operator called the load route. Refused versions are then retried, and
        changed or unhealthy versions are reloaded.
        """
        retried = {v for v, refused in old.refused.items() if asked or refused.is_worth_retrying()}
        if survey == old.survey and not (asked or retried or old.is_outdated):
            return old
        if survey.unloaded:
            return Holding(survey, load_failures=old.load_failures)

        @cache
        def obtain(number: int) -> Served | Refused:
            version, stamp = str(number), survey.stamps[number]
            held, refused = old.served.get(version), old.refused.get(version)
            if held and not _needs_reload(held, survey.path / version, stamp, asked):
                return held
            if refused and refused.stamp == stamp and version not in retried:
                return refused
            outcome = self._load(name, survey.path / version, stamp, held)
            if isinstance(outcome, Refused) and not outcome.too_large:
                release_memory()
            return outcome

        if survey.split:
            new = self._choose_arms(name, survey, old, obtain)
        else:
            new = Holding(survey, *self._choose(name, survey, old, obtain))
        if not new.default and old.default:
            served = {**old.served, **new.served, old.default.version: old.default}
            new = replace(old, survey=survey, served=served, refused=new.refused)
        news = {v: r for v, r in new.refused.items() if asked or _is_news(r, old.refused.get(v))}
        for version, each in news.items():
            _log.error(each.reason, extra={"model": name, "version": version})
        if new.split != old.split:
            _log.info("split", extra={"model": name, "split": str(new.split or "none")})
        for arm, version in new.stand_ins.items() - old.stand_ins.items():
            about = {"model": name, "version": str(arm), "stand_in": version}
            _log.error("another version takes the traffic of this arm of the split", extra=about)
        return replace(new, load_failures=old.load_failures + len(news))

    def _choose_arms(
        self, name: str, survey: Survey, old: Holding, obtain: Callable[[int], Served | Refused]
    ) -> Holding:
        """Loads the split's versions. The default version stands in for any that fails."""
        assert survey.split
        arms: dict[int, Served] = {}
        refused: dict[str, Refused] = {}
        # An arm that has callers already is the standard that the others must be like.
        for number in sorted(survey.split.shares, key=lambda n: str(n) not in old.served):
            version = str(number)
            if number not in survey.stamps:
                refused[version] = Refused(
                    refusal(name, version, "the split names it, but it is gone")
                )
                continue
            outcome: Served | Refused | None = obtain(number)
            if isinstance(outcome, Refused):
                refused[version], outcome = outcome, old.served.get(version)
            if outcome:
                manifests = {
                    n: own.updater.manifest for n, own in (arms | {number: outcome}).items()
                }
                if why := why_not_alike(number, manifests):
                    refused[version] = Refused(refusal(name, version, why))
                else:
                    arms[number] = outcome

        # A version whose share is 0 must not get traffic by standing in.
        leading = max((n for n in arms if survey.split.shares[n]), default=0)
        default = arms.get(survey.pinned or 0) or arms.get(leading)
        served: dict[str, Served] = {}
        has_failed_arm = len(arms) < len(survey.split.shares)
        if has_failed_arm and (before := old.mainstay) and int(before.version) in survey.stamps:
            current = obtain(int(before.version))
            default = current if isinstance(current, Served) else before
        elif has_failed_arm and (survey.pinned or not default):
            default = self._choose(name, survey, old, obtain)[0] or default
        if self.all_versions or not default:
            _, served, others = self._choose(name, survey, old, obtain)
            refused = others | refused
        if not default:
            return Holding(survey, None, served, refused)
        arms = {number: arms.get(number, default) for number in survey.split.shares}
        served |= {own.version: own for own in (default, *arms.values())}
        return Holding(survey, default, served, refused, split=survey.split, arms=arms)

    def _choose(
        self, name: str, survey: Survey, old: Holding, obtain: Callable[[int], Served | Refused]
    ) -> tuple[Served | None, dict[str, Served], dict[str, Refused]]:
        """Returns the default version, the served versions and the refused versions."""

        def is_sound(number: int) -> bool:
            outcome = obtain(number)
            return isinstance(outcome, Served) or outcome.may_pass

        breaking: dict[int, str] = {}
        if survey.pinned is None:
            breaking = survey.breaking(is_sound, serving=old.serving, guard_format_1=self.watches)
        served: dict[str, Served] = {}
        refused = {"": Refused(as_utf8(survey.problem))} if survey.problem else {}
        candidates, default, is_settled = survey.candidates(), None, False
        others = [n for n in survey.stamps if n not in candidates] if self.all_versions else []
        for number in candidates + others:
            version, may_lead = str(number), number in candidates and not is_settled
            outcome: Served | Refused | None = old.served.get(version)
            if number in breaking:
                why = f"{breaking[number]}; {_HOW_TO_ACCEPT}"
                refused[version] = Refused(refusal(name, version, why))
            if number not in breaking or (self.all_versions and outcome is not old.default):
                outcome = obtain(number)
            if isinstance(outcome, Refused):
                refused[version] = outcome
                # Falling back to an older version would hide that acknowledged updates are lost.
                is_settled |= may_lead and outcome.has_lost_updates
                outcome = old.served.get(version)
            if outcome:
                served[version] = outcome
                if may_lead and (number not in breaking or outcome is old.default):
                    default, is_settled = outcome, True
            if is_settled and not self.all_versions:
                break
        return default, served, refused

    def _load(
        self, name: str, path: Path, stamp: version_folder.Stamp, held: Served | None
    ) -> Served | Refused:
        try:
            loaded = self.load(name, path)
        except ModelError as error:
            refused = Refused(as_utf8(first_line(error)), stamp, isinstance(error, TooLargeError))
            if isinstance(error, WaitingError):
                is_lost = isinstance(error, UpdatesMissingError)
                return replace(refused, has_lost_updates=is_lost, is_mended=error.is_mended)
            if isinstance(error, MachineError):
                return replace(refused, retry_at=time.monotonic() + _SECONDS_BETWEEN_TRIES)
            return refused
        if held and held.identity == loaded.identity:
            applied, found = held.updater.progress, loaded.updater.progress
            if found.last < applied.last and not applied.rewritten:
                lost = f"it would lose the updates after {found.last}: put their files back"
                return Refused(refusal(name, path.name, lost))
        return loaded


def _needs_reload(held: Served, path: Path, stamp: version_folder.Stamp, asked: bool) -> bool:
    if held.updater.progress.rewritten or (asked and (held.stamp != stamp or held.trouble)):
        return True
    try:
        return held.stamp != stamp and held.identity != identity_of(
            path, version_folder.read_manifest(path)
        )
    except ModelError:
        return False


def _is_news(refused: Refused, before: Refused | None) -> bool:
    """Whether to log a refusal. Repeats of "too large" differ in the free memory they quote."""
    return refused != before and not (before and before.too_large and refused.too_large)
