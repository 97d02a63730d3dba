"""The names and types in a prediction log, which its writers and its readers share."""

import re
from pathlib import Path

import pyarrow as pa

PREDICTIONS, FEEDBACK = "predictions", "feedback"
INPUT, OUTPUT = "input.", "output."
TIME = pa.timestamp("us", tz="UTC")
ARROW_TYPES = {
    "BYTES": pa.string(),
    "BOOL": pa.bool_(),
    "INT32": pa.int32(),
    "INT64": pa.int64(),
    "FP32": pa.float32(),
    "FP64": pa.float64(),
}

# Every file of predictions begins with these columns. The inputs and outputs follow.
PREDICTION_FIELDS = pa.schema(
    {
        "request_id": pa.string(),
        "time": TIME,
        "model": pa.string(),
        "version": pa.string(),
        "route": pa.string(),  # "infer", "predict", "recommend" or "grpc".
        "split": pa.string(),  # Such as "1=90 2=10 by user". Null unless a split chose the version.
        "unit": pa.string(),
        "position": pa.int32(),
        "item": pa.string(),
        "probability": pa.float32(),  # Null if the model names no score.
    }
)
FEEDBACK_FIELDS = pa.schema(
    {
        "request_id": pa.string(),
        "time": TIME,
        "position": pa.int32(),
        "item": pa.string(),
        "label": pa.float64(),
        "weight": pa.float64(),
    }
)

_TYPE_SUFFIX = re.compile(r":(string|bool|int32|int64|float|double)(_list)*\Z")


def files_in(folder: Path) -> list[Path]:
    """Returns the whole files of one of a log's two folders, oldest first."""
    return sorted(path for path in folder.glob("*.parquet") if not path.name.startswith("."))


def with_type_suffix(column: str, values: pa.DataType, depth: int) -> str:
    """Names the column for an input or output whose usual column has another type in this log."""
    return f"{column}:{values}{'_list' * depth}"


def without_type_suffix(column: str) -> str:
    return _TYPE_SUFFIX.sub("", column)
