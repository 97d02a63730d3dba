"""`embserve.Model`, which runs a loaded version in the caller's process, without a server."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, Protocol

import torch

from embserve import _native
from embserve.errors import EmbserveError, RequestError, missing_extra
from embserve.model.staging import staged
from embserve.runtime.decode.plain_values import as_json, typed
from embserve.runtime.engine import Engine
from embserve.runtime.recommend.recommender import Recommender, no_catalog
from embserve.telemetry.quality import QualityMetrics, count_labels


class Table(Protocol):
    """A pandas DataFrame, an Arrow table or record batch, or another table that Arrow can read."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class Model:
    """A model version that `embserve.load` has loaded. Many threads may call it at once."""

    def __init__(
        self, engine: Engine, *, raw: bool = True, recommender: Recommender | None = None
    ) -> None:
        """If `raw` is false, `infer` takes ids and scaled numbers, as the original model did."""
        self._engine, self._raw, self._recommender = engine, raw, recommender
        self.name, self.device = engine.name, engine.device
        self.version = int(engine.version)
        self.quality = QualityMetrics()  # Counts the labels that have been passed to `infer`.

    def infer(
        self, inputs: Mapping[str, Any] | Table, extras: Mapping[str, Any] | None = None
    ) -> dict[str, torch.Tensor]:
        """Runs a request as the server would, without HTTP. Returns new tensors, on the host.

        `inputs` holds tensors, arrays or nested lists, on any device, in any form that a request
        may take, raw values included. It may also be a table, whose rows are read as `:predict`
        reads instances. `extras` holds `label` and optionally `label.weights`, for `quality`.
        Either may be a `TensorList`. Bad input raises `RequestError`.
        """
        if extras and (unknown := set(extras) - {"label", "label.weights"}):
            raise RequestError(f"extras may hold 'label' and 'label.weights', not {min(unknown)!r}")
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            return self._infer_table(inputs, extras or {})
        call = None if extras else self._engine.decoder.accept_as_is({**inputs}, raw=self._raw)
        call = call or self._stage(inputs, extras)
        outputs = self._engine.run_here(call)
        count_labels(self.quality, call)
        return outputs

    def recommend(
        self, context: Mapping[str, Any] | None = None, top_k: int = 10, **options: Any
    ) -> list[dict[str, Any]]:
        """Returns the best items for a context, as `:recommend` does, and takes that route's keys.

        Each item is a dict with `item` and `score`, and with `fields` and `outputs` if they were
        asked for. Bad input raises `RequestError`.
        """
        if not self._recommender:
            raise no_catalog(self.name)
        job = self._recommender.decode(
            None, as_json({"context": context, "top_k": top_k, **options})
        )
        self._recommender.run([job])
        return job.items()

    def _infer_table(self, table: Table, extras: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        if not (hasattr(table, "__arrow_c_stream__") or hasattr(table, "columns")):
            raise RequestError(f"inputs must be a dict or a table, not a {type(table).__name__}")
        if not find_spec("pyarrow"):
            raise EmbserveError(missing_extra("A table as input", "experiments"))
        from embserve.runtime.tabular import TableRunner

        catalog = self._recommender.catalog if self._recommender else None
        runner = TableRunner(self._engine, catalog.layout if catalog else None)
        outputs, labelled = runner.infer(table, extras)
        for call in labelled:
            count_labels(self.quality, call)
        return outputs

    def _stage(self, inputs: Mapping[str, Any], extras: Mapping[str, Any] | None) -> _native.Call:
        with staged(typed(self._engine.manifest, inputs), extras) as tensors:
            return self._engine.decoder.accept(tensors, raw=self._raw)

    def __repr__(self) -> str:
        return f"Model(name={self.name!r}, version={self.version}, device={str(self.device)!r})"
