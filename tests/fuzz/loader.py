"""Fuzzes the model loader with atheris. `make fuzz-loader` passes it EXTENSION VERSIONS [FLAGS].

Each input must load or raise ModelError. Any other error, a hang or a huge allocation is a finding.
The last model that was tried stays in the folder `mutant`, beside VERSIONS.
"""

import gc
import importlib.util
import logging
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from types import FunctionType

import atheris


def use_extension(path):
    """The sanitized build, in place of the installed one."""
    spec = importlib.util.spec_from_file_location("embserve._native", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def main(program, extension, versions, *flags):
    use_extension(extension)
    from embserve.errors import ModelError
    from embserve.runtime.loader import load
    from tests.fuzz.mutations import Choices, write_mutant

    instrument("embserve.")
    logging.disable()
    warnings.simplefilter("ignore")
    versions = Path(versions)
    mutant = versions.with_name("mutant")
    for model in versions.iterdir():
        load(model)  # Were these refused, every mutant would be, and nothing would be tested.

    def load_mutant(data):
        choose = Choices(data)
        table_memory = choose(["copy", "mmap"])
        write_mutant(versions, choose, mutant)
        with suppress(ModelError):
            load(mutant, threads=1, table_memory=table_memory)

    atheris.Setup([program, *flags], load_mutant)
    atheris.Fuzz()


def instrument(prefix):
    """Atheris's own import hook passes over an editable install."""
    for function in gc.get_objects():
        if type(function) is FunctionType and (function.__module__ or "").startswith(prefix):
            # The bytes are choices, so the values that the loader compares would guide nothing.
            function.__code__ = atheris.patch_code(function.__code__, trace_dataflow=False)


if __name__ == "__main__":
    main(*sys.argv)
