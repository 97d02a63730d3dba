"""Checks the names in `--log-omit`, where a typing mistake would put users' data in the log."""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from embserve.errors import EmbserveError, ModelError
from embserve.storage import version_folder

_log = logging.getLogger("embserve.experiments")


def check_omitted(omitted: Collection[str], models: Iterable[Path]) -> None:
    """Refuses a name that is nearly an input's. Any other may be that of a model yet to come."""
    inputs: set[str] = set()
    for model in models if omitted else ():
        for number in version_folder.versions(model):
            with suppress(ModelError):  # Loading the version will report the error.
                stages = version_folder.read_manifest(model / str(number)).stages.values()
                inputs |= {spec.name for stage in stages for spec in stage.inputs}
    logged = {name.casefold(): name for name in inputs.difference(omitted)}
    for name in sorted(set(omitted) - inputs):
        if near := get_close_matches(name.casefold().removeprefix("input."), logged, 1, 0.7):
            raise EmbserveError(
                f"--log-omit names no input {name!r}; did you mean {logged[near[0]]!r}?"
            )
        _log.warning("--log-omit names an input that no model has yet", extra={"input": name})
