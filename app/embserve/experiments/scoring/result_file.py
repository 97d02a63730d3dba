"""Writes the result as a Parquet file, which appears whole or not at all."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from embserve.errors import EmbserveError, first_line
from embserve.experiments.log.format import FEEDBACK, PREDICTIONS
from embserve.storage.atomic_files import sync

_GROUP_ROWS, _GROUP_BYTES, _GROUP_TABLES = 1 << 18, 32 << 20, 1024


def check_out(out: Path, source: Path) -> None:
    if out.exists() and source.exists() and out.samefile(source):
        raise EmbserveError(f"--out {out} is the input itself: name another file")
    if source.parent.name == PREDICTIONS and (source.parent.parent / FEEDBACK).is_dir():
        source = source.parent
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        # A log's readers look only into its two folders, so a file may lie beside those.
        is_beside = out.resolve().parent == source.resolve() and (source / PREDICTIONS).is_dir()
        if not is_beside:
            raise EmbserveError(f"--out {out} is among the input's files: name another folder")
    if out.exists() and not out.is_file():
        raise EmbserveError(f"--out {out} is not a file: name one such as scores.parquet")
    if out.suffix.lower() not in (".parquet", ".pq"):
        raise EmbserveError(f"the result is Parquet, so --out must end in .parquet, unlike {out}")
    if not out.resolve().parent.is_dir():
        raise EmbserveError(f"--out {out} is in no existing folder: create {out.parent}")


@contextmanager
def result_file(out: Path, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Yields a function that appends rows. The file replaces `out` if the block raises nothing."""
    target, waiting = out.resolve(), list[pa.Table]()
    draft = target.with_name(f".embserve-{secrets.token_hex(8)}")
    rows = size = 0

    def flush() -> None:
        nonlocal rows, size
        if waiting:
            writer.write_table(pa.concat_tables(waiting))
        waiting.clear()
        rows = size = 0

    def append(table: pa.Table) -> None:
        nonlocal rows, size
        waiting.append(table)
        rows, size = rows + len(table), size + table.nbytes
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES or len(waiting) >= _GROUP_TABLES:
            flush()

    # Scores seldom repeat, so a dictionary of them would only cost time.
    repeating = [own.name for own in schema if not pa.types.is_floating(own.type)]
    try:
        with pq.ParquetWriter(draft, schema, use_dictionary=repeating) as writer:
            yield append
            flush()
        sync(draft)
        draft.replace(target)
    except (OSError, pa.ArrowNotImplementedError) as error:
        problem = (
            os.strerror(number) if (number := getattr(error, "errno", 0)) else first_line(error)
        )
        raise EmbserveError(f"{out} can't be written: {problem}") from error
    finally:
        draft.unlink(missing_ok=True)
