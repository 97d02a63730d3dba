"""`embserve.update_items`, which stores a change of a catalog where servers will apply it."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

from embserve.catalog.files import Catalog, CatalogEntry, as_changes, log_of, reader_of
from embserve.errors import ModelError
from embserve.model.manifest import Composition
from embserve.runtime.decode.plain_values import as_json
from embserve.runtime.recommend.item_updater import require_vectors
from embserve.runtime.recommend.recommender import no_catalog
from embserve.storage import version_folder
from embserve.synchronized import Synchronized
from embserve.updates.log import OvertakenError

_CATALOGS_REMEMBERED = 256


def update_items(
    model: str | PathLike[str], items: Iterable[Mapping[str, Any]] = (), remove: Iterable[Any] = ()
) -> int:
    """Adds or changes `items`, removes the keys in `remove`, and returns the update's number.

    `model` is a model's folder. Each item holds its key, and the columns to set. Once this returns,
    the update is on disk, and every server of the model will apply it.

    A bad key, column or value raises `RequestError`. A model without a catalog, or a folder that
    can't be written, raises `ModelError`. Nothing is stored then.
    """
    folder = version_folder.model_folder(Path(model))
    body = as_json({"items": items, "remove": remove})
    return _writer_for(folder).with_lock(_Writer.write, body)


class _Writer:
    """Keeps its place in the log, so that only the first call reads the whole catalog."""

    def __init__(self, model: Path) -> None:
        self._model, self._log = model, log_of(model)
        self._reader = reader_of(self._log)
        self._columns: Catalog | None = None

    def write(self, body: bytes) -> int:
        while True:
            self._reader.require_whole(self._note)
            if not (self._columns and self._reader.last):
                raise ModelError(str(no_catalog(self._model)))
            changes = self._columns.native.read_changes(body)
            require_vectors(changes, self._columns.layout, self._composition())
            with suppress(OvertakenError):  # The catalog may have got other columns meanwhile.
                number, written_at = self._log.append(as_changes(body), self._reader.last, True)
                self._reader.move_to(number, written_at)
                return number

    def _note(self, entry: CatalogEntry) -> None:
        if entry.layout:
            self._columns = Catalog.empty(entry.layout)

    def _composition(self) -> Composition | None:
        with suppress(ModelError):  # A catalog may come before the first version.
            return version_folder.read_manifest(
                version_folder.served_version(self._model)
            ).composition
        return None


@lru_cache(_CATALOGS_REMEMBERED)
def _writer_for(model: Path) -> Synchronized[_Writer]:
    return Synchronized(_Writer(model))
