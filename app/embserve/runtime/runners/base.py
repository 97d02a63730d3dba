"""The interface that the CPU's and the GPU's runners share."""

from typing import Protocol, Self

from embserve import _native
from embserve.model.parts import Parts


class Runner(Protocol):
    # If it is set, a server's workers try it first, and so run most batches without Python.
    native: _native.Pipeline | None
    repeats_shared_rows: bool  # Whether it copies a shared row for each row of a batch.

    def run(self, batch: _native.Batch) -> list[int]:
        """Runs and finishes a batch, and returns the tickets of the requests that ended.

        Several workers call this at once. If it raises, the batch has not been finished.
        """

    def renewed(self, parts: Parts) -> Self:
        """Returns an equally warm runner for other weights. This one may keep running meanwhile."""
