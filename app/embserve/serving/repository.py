"""Holds a server's models, watches their folders, and swaps in new versions."""

import asyncio
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from embserve import _native
from embserve.errors import ErrorKind, RequestError, first_line, suggest
from embserve.runtime.memory import release_memory
from embserve.serving.follower import Follower
from embserve.serving.holding import Holding, Policy
from embserve.serving.scoreboard import Scoreboard
from embserve.serving.served import Served
from embserve.storage import atomic_files, version_folder
from embserve.storage.survey import Survey, find_models

Result = TypeVar("Result")

_log = logging.getLogger("embserve.serving")
_RETIRE_POLL_SECONDS = 0.02
_LOADING = "the models are still loading"


class Repository:
    """Use it on the event loop. Any thread may read `models`, which is replaced, never mutated."""

    def __init__(
        self,
        root: Path | None,
        built_in: dict[str, Path],
        policy: Policy,
        scoreboard: Scoreboard,
        watch_seconds: float,
        required: Collection[str] = (),
    ) -> None:
        """If any models are `required`, only those decide whether the server is ready."""
        self.models: Mapping[str, Holding] = {}
        # Native code holds this function, where the garbage collector couldn't see a cycle.
        self.routes = _native.Routes(partial(_why_unrouted, weakref.proxy(self)))
        self._required, self._follower = required, Follower()
        self._root, self._built_in, self._policy = root, built_in, policy
        self._scoreboard, self._watch_seconds = scoreboard, watch_seconds
        # Loads one version at a time, so that swaps need spare memory for only one model.
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="embserve-loader")
        self._changing = asyncio.Lock()
        # A lock for each model keeps a swap from coming between storing an update and applying it.
        self._writing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._retiring: set[asyncio.Task[None]] = set()
        self._watching: asyncio.Task[None] | None = None
        self._expected: frozenset[str] | None = None  # The startup models, set after they load.

    async def start(self) -> None:
        """Loads every model. A model that fails is recorded, and doesn't stop the others."""
        self._follower.start()
        await self._scan()
        self._expected = frozenset(self.models)
        self._watching = asyncio.create_task(self._watch())

    async def stop(self) -> None:
        if self._watching:
            self._watching.cancel()
        await asyncio.gather(*self._retiring)
        self._loader.shutdown(cancel_futures=True)
        self._follower.stop()
        for name in self.models:
            self._route(name, Holding())
        for served in self.all_served():
            served.stop()

    def find(self, name: str, version: str | None = None) -> Served:
        holding = self.models.get(name)
        if holding is None:
            if self._expected is None:
                raise RequestError(_LOADING, ErrorKind.UNAVAILABLE)
            raise self._no_such_model(name)
        if served := holding.default if version is None else holding.served.get(version):
            return served
        if holding.unloaded:
            raise RequestError(f"model {name!r} is unloaded: load it first", ErrorKind.NOT_FOUND)
        if not holding.default:
            raise RequestError(holding.problem, ErrorKind.UNAVAILABLE)
        if (refused := holding.refused.get(version or "")) and refused.may_pass:
            raise RequestError(refused.reason, ErrorKind.UNAVAILABLE)
        message = f"model {name!r} is served only at version {', '.join(self.versions(name))}"
        raise RequestError(message, ErrorKind.NOT_FOUND)

    def require_obvious_version(self, name: str) -> None:
        """Rows belong to one training run, so a split must not send them to another version."""
        holding = self.models.get(name, Holding())
        if not (holding.split and holding.default and holding.survey):
            return
        if [int(holding.default.version)] != holding.survey.candidates()[:1]:
            route = f"/v2/models/{name}/versions/VERSION/tables/..."
            message = f"model {name!r} is split {holding.split}: name a version, as in {route}"
            raise RequestError(message, ErrorKind.CONFLICT)

    def versions(self, name: str) -> list[str]:
        return sorted(self.models[name].served, key=int)

    def is_built_in(self, name: str) -> bool:
        survey = self.models.get(name, Holding()).survey
        return survey is not None and survey.path == self._built_in.get(name)

    def all_served(self) -> Iterator[Served]:
        return (served for holding in self.models.values() for served in holding.served.values())

    def problems(self) -> list[str]:
        """Returns the reasons why the server isn't ready.

        A broken model that is added after startup doesn't count, or every replica would go unready.
        """
        if self._expected is None:
            return [_LOADING]
        if self._required:
            return [problem for name in self._required if (problem := self._problem_of(name))]
        found = [
            holding.problem
            for name, holding in self.models.items()
            if holding.problem and (holding.default or name in self._expected)
        ]
        if not found and not any(h.default or h.unloaded for h in self.models.values()):
            return ["no model has been loaded yet"]
        return found

    async def load(self, name: str) -> None:
        """Returns once the model's split, or its pinned or highest version, is served."""
        async with self._changing:
            path = await self._folder_of(name)
            await self._aside(atomic_files.put, path / version_folder.UNLOADED, None)
            old = self.models.get(name, Holding())
            await self._aside(lambda: self._policy.accept_best(Survey.of(path), old))
            holding = await self._follow(name, path, asked=True)
        assert holding.survey
        for version in "", *map(str, holding.survey.wanted()):
            if version in holding.refused:
                raise RequestError(holding.refused[version].reason)

    async def unload(self, name: str) -> None:
        async with self._changing:
            if name in self.models and name not in await self._aside(self._find_folders):
                await self._swap(name, None)  # Its folder is gone already.
                return
            path = await self._folder_of(name)
            await self._aside(atomic_files.put, path / version_folder.UNLOADED, "")
            await self._follow(name, path)

    async def write(
        self, name: str, version: str | None, change: Callable[[Served], Result]
    ) -> Result:
        """Runs `change` on another thread, and holds back the model's swaps until it returns."""
        self.find(name, version)  # Raises for an unknown name, before a lock is created for it.
        async with self._writing[name]:
            return await asyncio.to_thread(change, self.find(name, version))

    def _problem_of(self, name: str) -> str:
        holding = self.models.get(name)
        if not holding:
            return f"--require names a model that is missing: {self._no_such_model(name)}"
        if holding.default or holding.problem:
            return holding.problem
        return f"--require names model {name!r}, which is not loaded"

    async def _watch(self) -> None:
        reported = ""
        while True:
            await asyncio.sleep(self._watch_seconds)
            try:
                await (self._scan() if self._policy.watches else self._recover())
                reported = ""
            except Exception as error:
                if reported != (reported := first_line(error)):
                    _log.error("the repository can't be followed", extra={"reason": reported})

    async def _scan(self) -> None:
        async with self._changing:
            folders = await self._aside(self._find_folders)
            for name, path in folders.items():
                await self._follow(name, path)
            # If all models vanish at once, the volume has probably failed, so they stay loaded.
            if folders != self._built_in:
                for name in self.models.keys() - folders.keys():
                    await self._swap(name, None)

    async def _recover(self) -> None:
        """Retries the versions of the last scan, without looking for new ones, if --watch is off.

        This reloads a version whose update log was rewritten, or whose missing update has arrived.
        """
        async with self._changing:
            for name, held in self.models.items():
                if held.survey and (held.is_outdated or not held.default):
                    await self._follow(name, held.survey.path, survey=held.survey)

    async def _follow(
        self, name: str, path: Path, asked: bool = False, survey: Survey | None = None
    ) -> Holding:
        old = self.models.get(name, Holding())
        new = await self._aside(
            lambda: self._policy.follow(name, survey or Survey.of(path), old, asked)
        )
        if new is not old:
            await self._swap(name, new)
        return new

    async def _swap(self, name: str, new: Holding | None) -> None:
        before = set(self.models.get(name, Holding()).served.values())
        after = set(new.served.values() if new else ())
        async with self._writing[name]:
            for served in after - before:
                await self._aside(served.catch_up)
                served.quality = self._scoreboard.enter(served.engine, served.quality)
                served.start()
                self._follower.add(served)
            self._route(name, new or Holding())
            self.models = {key: held for key, held in {**self.models, name: new}.items() if held}
        for served in after - before:
            _log.info("loaded", extra=_about(served) | {"device": served.engine.device})
        for served in before - after:
            task = asyncio.create_task(self._retire([served]))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)

    def _route(self, name: str, holding: Holding) -> None:
        by_default = {"": holding.default} if holding.default else {}
        versions = {key: own.native for key, own in {**holding.served, **by_default}.items()}
        arms, split = [], holding.split
        if split:
            shares = [(number, share) for number, share in split.shares.items() if share]
            arms = [(split.salt_of(n), share, holding.arms[n].native) for n, share in shares]
        self.routes.set(name, versions, arms, (split and split.by) or "", str(split))

    async def _retire(self, last: list[Served]) -> None:
        """Drains and frees a version. It comes in a list, so that another thread can drop it."""
        while last[0].native.open:
            await asyncio.sleep(_RETIRE_POLL_SECONDS)
        self._scoreboard.retire(last[0].engine)
        await asyncio.to_thread(lambda: self._follower.remove(last[0]))
        await asyncio.to_thread(lambda: last[0].stop())
        _log.info("unloaded", extra=_about(last[0]))
        await self._aside(_release, last)

    def _find_folders(self) -> dict[str, Path]:
        return self._built_in | (find_models(self._root) if self._root else {})

    async def _folder_of(self, name: str) -> Path:
        if path := (await self._aside(self._find_folders)).get(name):
            return path
        raise self._no_such_model(name)

    def _no_such_model(self, name: str) -> RequestError:
        hint = suggest(name[:100], [known for known in self.models if known != name])
        return RequestError(f"there is no model {name[:100]!r}; {hint}", ErrorKind.NOT_FOUND)

    async def _aside(self, work: Callable[..., Result], *arguments: object) -> Result:
        """Runs `work` on the loader's thread."""
        return await asyncio.get_running_loop().run_in_executor(self._loader, work, *arguments)


def _why_unrouted(repository: Repository, model: bytes, version: bytes) -> NoReturn:
    """Any thread may call it, for a request that native code has found no version for."""
    name = model.decode(errors="replace")
    repository.find(name, version.decode(errors="replace") or None)
    raise RequestError(f"model {name!r} is being swapped: try again", ErrorKind.UNAVAILABLE)


def _about(served: Served) -> dict[str, object]:
    return {"model": served.name, "version": served.version}


def _release(last: list[Served]) -> None:
    last.clear()
    release_memory()
