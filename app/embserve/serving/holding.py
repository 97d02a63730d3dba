"""What a server holds of one model, and how that is brought in line with the model's folder."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from embserve.errors import ModelError, first_line
from embserve.model import files, folder
from embserve.model.engine import Options
from embserve.model.footprint import TooLargeError
from embserve.model.loader import refusal
from embserve.serving.served import Served
from embserve.serving.survey import Breaks, Survey, as_utf8

_log = logging.getLogger("embserve.serving")


@dataclass(frozen=True)
class Refused:
    reason: str
    stamp: folder.Stamp | None = None  # Of the files that failed, which needn't be tried again.
    too_large: bool = False


@dataclass(frozen=True)
class Holding:
    """By version. A fault of the whole folder is refused under the version ""."""

    survey: Survey | None = None
    default: Served | None = None  # For requests that name no version.
    served: Mapping[str, Served] = field(default_factory=dict)
    refused: Mapping[str, Refused] = field(default_factory=dict)  # The best version first.
    load_failures: int = 0

    @property
    def unloaded(self) -> bool:
        return self.survey is not None and self.survey.unloaded

    @property
    def problem(self) -> str:
        """Why the model isn't ready, though it should be."""
        if self.default:
            return self.default.engine.failure
        return next((refused.reason for refused in self.refused.values()), "")


@dataclass(frozen=True)
class Policy:
    """Its methods read and load, so they belong off the event loop. They change no holding."""

    options: Options
    all_versions: bool
    guard_callers: bool
    breaks: Breaks

    def accept_best(self, survey: Survey) -> None:
        """Records that an operator wants the best version, so that --watch doesn't refuse it."""
        for best in survey.candidates()[:1]:
            if best in survey.breaking(self.breaks, {}):
                try:
                    files.put(survey.path / str(best) / folder.ACCEPTED, "")
                except files.ReadOnlyError:
                    if self.guard_callers:
                        raise

    def follow(self, name: str, survey: Survey, old: Holding, asked: bool) -> Holding:
        """If `asked`, it also retries refused versions, and reloads changed or troubled ones."""
        waits_for_room = any(refused.too_large for refused in old.refused.values())
        if survey == old.survey and not (asked or waits_for_room):
            return old
        obtain = cache(lambda number: self._obtain(name, survey, number, old, asked))
        served: dict[str, Served] = {}
        refused = {"": Refused(as_utf8(survey.problem))} if survey.problem else {}
        breaking = self._breaking(survey, old, asked, obtain)
        candidates, default = survey.candidates(), None
        others = [n for n in survey.stamps if n not in candidates] if self.all_versions else []
        for number in candidates + others:
            version = str(number)
            if number in breaking:
                refused[version] = Refused(refusal(name, version, breaking[number]))
                if not self.all_versions:
                    continue
            outcome = obtain(number)
            if isinstance(outcome, Refused):
                refused[version] = outcome
            if found := outcome if isinstance(outcome, Served) else old.served.get(version):
                served[version] = found
                if not default and number in candidates and number not in breaking:
                    default = found
            if default and not self.all_versions:
                break
        if not default and old.default and not survey.unloaded:
            default = old.default
            served = {**old.served, **served, default.engine.version: default}

        news = {v: r for v, r in refused.items() if asked or _is_news(r, old.refused.get(v))}
        for version, each in news.items():
            _log.error(each.reason, extra={"model": name, "version": version})
        return Holding(survey, default, served, refused, old.load_failures + len(news))

    def _breaking(
        self, survey: Survey, old: Holding, asked: bool, obtain: Callable[[int], Served | Refused]
    ) -> dict[int, str]:
        if not self.guard_callers:
            return {}
        engines = [old.default.engine] if old.default and not asked else []
        served = {int(engine.version): engine.manifest for engine in engines}
        stamps = dict(survey.stamps)
        while True:
            breaking = replace(survey, stamps=stamps).breaking(self.breaks, served)
            # A version that can't be loaded never had callers, so it holds back no later one.
            best = max(stamps.keys() - breaking.keys(), default=0)
            if (
                best >= max(breaking, default=0)
                or best not in stamps
                or isinstance(obtain(best), Served)
            ):
                return breaking
            del stamps[best]

    def _obtain(
        self, name: str, survey: Survey, number: int, old: Holding, asked: bool
    ) -> Served | Refused:
        stamp = survey.stamps[number]
        held, refused = old.served.get(str(number)), old.refused.get(str(number))
        if held and not (asked and (held.stamp != stamp or held.trouble)):
            return held
        if refused and refused.stamp == stamp and not (asked or refused.too_large):
            return refused
        try:
            loaded = Served(name, survey.path / str(number), self.options)
        except ModelError as error:
            return Refused(as_utf8(first_line(error)), stamp, isinstance(error, TooLargeError))
        progress = loaded.updater.progress
        same = held and held.engine.manifest == loaded.engine.manifest
        if held and same and progress.last < held.updater.progress.last:
            lost = f"it would lose the updates after {progress.last}: put their files back"
            return Refused(refusal(name, str(number), lost), stamp)
        return loaded


def _is_news(refused: Refused, before: Refused | None) -> bool:
    """The free memory that a reason quotes is never the same twice."""
    return refused != before and not (before and before.too_large and refused.too_large)
