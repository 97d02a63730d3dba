"""An inference server for embedding-table models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from embserve.convert.importer import save as save
    from embserve.errors import EmbserveError as EmbserveError
    from embserve.errors import ModelError as ModelError
    from embserve.errors import RequestError as RequestError
    from embserve.model.hashing import hash_ids as hash_ids
    from embserve.model.staging import TensorList as TensorList
    from embserve.runtime.in_process import Model as Model
    from embserve.runtime.loader import load as load
    from embserve.runtime.recommend.update_items import update_items as update_items
    from embserve.runtime.update_rows import update_rows as update_rows
    from embserve.tables.module import EmbeddingTables as EmbeddingTables
    from embserve.telemetry.quality import QualityMetrics as QualityMetrics
    from embserve.training.publisher import Publisher as Publisher

__version__ = "0.1.0"

# Imports are lazy, so that `--help` doesn't load torch and the tables need only torch and NumPy.
_HOMES = {
    "EmbeddingTables": "tables.module",
    "EmbserveError": "errors",
    "Model": "runtime.in_process",
    "ModelError": "errors",
    "Publisher": "training.publisher",
    "QualityMetrics": "telemetry.quality",
    "RequestError": "errors",
    "TensorList": "model.staging",
    "hash_ids": "model.hashing",
    "load": "runtime.loader",
    "save": "convert.importer",
    "update_items": "runtime.recommend.update_items",
    "update_rows": "runtime.update_rows",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'embserve' has no attribute {name!r}")
    return getattr(import_module(f"embserve.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
