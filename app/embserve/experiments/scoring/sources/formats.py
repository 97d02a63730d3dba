"""Recognizes a source's format by its contents, and opens it with that format's reader."""

import re
from collections.abc import Collection

import pyarrow as pa

from embserve.catalog.source.read import PARQUET
from embserve.experiments.scoring.sources.blocks import Source, reading
from embserve.experiments.scoring.sources.delimited import delimited_source
from embserve.experiments.scoring.sources.json_lines import json_source
from embserve.experiments.scoring.sources.parquet import parquet_source
from embserve.experiments.scoring.sources.prediction_log import Selection, log_files, log_source
from embserve.experiments.scoring.sources.text import TextFile
from embserve.experiments.scoring.task import Task

_FILLED = r'[^\s,;|"]'
# JSON may also follow a few other lines, such as a comment, which are then reported as bad rows.
_JSON = re.compile(r"""\s*(\[\s*)?\{\s*["'}]|(.*\n){1,5}\{\s*"[^"\t]*"\s*:[^\t\n]*\}\n""")


def open_source(task: Task, expected: Collection[str], selection: Selection) -> Source:
    """`expected` names the columns that the model reads, by which a CSV file's header is found."""
    with reading(task.file):
        is_parquet = task.file.is_dir() or _begins_as_parquet(task)
        if is_parquet and (files := log_files(task.file)) is not None:
            return log_source(files, selection, task.keep)
        if task.logged_as:
            raise ValueError("it is no prediction log, so --model has no rows to choose: remove it")
        if is_parquet:
            return parquet_source(task.file, task.keep)
        file = TextFile.detect(task.file, task.encoding)
        start = next((piece.text for piece in file.pieces() if re.search(_FILLED, piece.text)), "")
        if not start:
            return Source(None, pa.schema([]), [])
        if _JSON.match(start):
            return json_source(file, start, task.keep)
        return delimited_source(file, start, [*expected, *task.keep], task.delimiter)


def _begins_as_parquet(task: Task) -> bool:
    if task.file.exists() and not task.file.is_file():
        raise ValueError("it is a pipe or a device, which can't be read twice: save it as a file")
    with task.file.open("rb") as file:
        return file.read(len(PARQUET)) == PARQUET
