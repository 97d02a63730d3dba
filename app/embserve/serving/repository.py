"""The models that one server holds."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from embserve.errors import ModelError, RequestError, first_line, suggest
from embserve.model import folder
from embserve.model.engine import Engine, Options
from embserve.model.loader import load_engine
from embserve.serving.batcher import Batcher

_log = logging.getLogger("embserve.serving")


@dataclass(frozen=True)
class Served:
    engine: Engine
    batcher: Batcher


@dataclass(frozen=True)
class Refused:
    version: str
    reason: str


def find_models(repository: Path | None, demo: bool) -> dict[str, Path]:
    """Each model's folder, by name. A folder with no numbered version is not a model."""
    found = {}
    if demo:
        found["demo"] = Path(str(files("embserve") / "demo_repository" / "demo"))
    if repository is None:
        if not demo:
            raise ModelError("name a folder of models to serve, or pass --demo")
        return found
    if not repository.is_dir():
        raise ModelError(f"{repository} is not a folder")
    own_versions = [repository / str(number) for number in folder.versions(repository)]
    if any((version / folder.MANIFEST).exists() for version in own_versions):
        return found | {repository.resolve().name: repository}
    for path in sorted(repository.iterdir()):
        try:
            if not path.name.startswith(".") and folder.versions(path):
                found[path.name] = path
        except PermissionError:
            if path.name != "lost+found":  # Any other may be a model, and is refused by name.
                found[path.name] = path
    if not found:
        raise ModelError(
            f"{repository} holds no model: `embserve import` writes NAME/VERSION/ folders"
        )
    return found


class Repository:
    """Doesn't change once it is made, so any thread may read it."""

    def __init__(self, folders: dict[str, Path], options: Options) -> None:
        """A model that can't be loaded is noted, and doesn't stop the others."""
        self.served: dict[str, Served] = {}
        self.refused: dict[str, Refused] = {}
        for name, path in folders.items():
            self._load(name, path, options)

    def find(self, name: str, version: str | None = None) -> Served:
        if refused := self.refused.get(name):
            raise RequestError(refused.reason, 503, "unavailable")
        if name not in self.served:
            hint = suggest(name[:100], self.names())
            raise RequestError(f"there is no model {name[:100]!r}; {hint}", 404, "not_found")
        served = self.served[name]
        if version not in (None, served.engine.version):
            message = f"model {name!r} is served only at version {served.engine.version}"
            raise RequestError(message, 404, "not_found")
        return served

    def names(self) -> Iterable[str]:
        return sorted([*self.served, *self.refused])

    def _load(self, name: str, path: Path, options: Options) -> None:
        version = ""
        try:
            home = folder.served_version(path)
            version = home.name
            engine = load_engine(home, name, version, options)
        except (ModelError, OSError) as error:
            name = name.encode(errors="replace").decode()  # A folder's name needn't be UTF-8.
            self.refused[name] = Refused(version, first_line(error))
            _log.error(first_line(error), extra={"model": name, "version": version})
        else:
            self.served[name] = Served(engine, Batcher(engine))
            _log.info("loaded", extra={"model": name, "version": version, "device": options.device})
