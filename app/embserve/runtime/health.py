"""Distinguishes a broken model from a bad request, for the server's readiness check."""

from collections.abc import Callable, Mapping

import torch

from embserve.errors import ErrorKind, RequestError, first_line
from embserve.model.remote import RemoteTables

Probe = Mapping[str, torch.Tensor]


class Health:
    """Whether one loaded version can still answer. Any thread may use it.

    A failed request only marks the model as `suspect`. `check` then decides by running `probes`,
    which are requests that passed at load. So no caller's input can make the server unready.
    """

    def __init__(self, name: str, remote: RemoteTables | None) -> None:
        self.probes: list[Probe] = []
        self.suspect = False
        self.probe_failure = ""
        self.stages: list[Health] = []  # The other models that the version's requests need.
        self._name, self._remote = name, remote

    @property
    def failure(self) -> str:
        """Why the model can't answer, or an empty string if it can."""
        own = (self._remote.problem if self._remote else "") or self.probe_failure
        return own or next(filter(None, (stage.failure for stage in self.stages)), "")

    def check(self, infer: Callable[[Probe], object]) -> None:
        """Runs the probes until one passes, because a few bad rows don't make a broken model."""
        failure = ""
        for probe in self.probes:
            if not (failure := _failure_of(infer, probe)):
                break
        if failure and not failure.startswith(f"model {self._name!r}"):
            failure = f"model {self._name!r} fails on a request that it answered at load: {failure}"
        self.probe_failure, self.suspect = failure, bool(failure)


def _failure_of(infer: Callable[[Probe], object], probe: Probe) -> str:
    try:
        infer(probe)
    except Exception as error:
        # The server's limits may be too tight even for one row, which is no fault of the model.
        if not (isinstance(error, RequestError) and error.kind is ErrorKind.TOO_LARGE):
            return first_line(error)
    return ""
