"""Recognizes the paths of the inference routes, which bypass FastAPI and uvicorn's usual cycle."""

import re
from functools import lru_cache

_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/(infer)/?")
_PREDICT_PATH = re.compile(r"/v1/models/([^/]+)(?:/versions/([^/]+))?:(predict|recommend)")


@lru_cache(maxsize=256)
def infer_route(path: str) -> tuple[str, str | None, str] | None:
    """Returns (model, version, operation) for an inference path, and None for other paths."""
    named = _INFER_PATH.fullmatch(path) or _PREDICT_PATH.fullmatch(path)
    return (named[1], named[2], named[3]) if named else None


@lru_cache(maxsize=256)
def plain_inference_path(url: bytes) -> str | None:
    """Returns the URL as text if it is an inference route with no query and no escapes."""
    path = url.decode("latin-1")
    return path if path.isascii() and set(path).isdisjoint("%?#") and infer_route(path) else None
