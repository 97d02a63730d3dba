"""Writes the files that a command's flags ask for, such as --json and --report."""

import os
import secrets
import sys
from pathlib import Path

from embserve.errors import EmbserveError

STANDARD_OUTPUT = Path("-")


def require_writable(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Checks the output paths before the work begins, so that a typo doesn't lose its results."""
    taken = {file.resolve() for file in inputs if file}
    for file in filter(None, outputs):
        if file.resolve() in taken:
            raise EmbserveError(f"{file} is given twice: each output needs a file of its own")
        taken.add(file.resolve())
        if file != STANDARD_OUTPUT and (file.is_file() or file.is_dir() or not file.exists()):
            existed = file.exists()
            file.open("a").close()
            if not existed:
                file.resolve().unlink()


def write(file: Path, text: str) -> None:
    """Makes a file appear whole or not at all, except where only its contents can be changed."""
    if file == STANDARD_OUTPUT:
        sys.stdout.write(text)
    elif file.is_symlink() or (file.exists() and not _is_replaceable(file)):
        file.write_text(text, "utf-8")
    else:
        draft = file.with_name(f".embserve-{secrets.token_hex(8)}")
        try:
            draft.write_text(text, "utf-8")
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def _is_replaceable(file: Path) -> bool:
    return file.is_file() and os.access(file.parent, os.W_OK)
