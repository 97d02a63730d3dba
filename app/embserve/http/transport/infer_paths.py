"""Recognizes the paths of the inference routes, which bypass FastAPI and uvicorn's usual cycle."""

import re
from functools import lru_cache

_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/(infer)/?")
_PREDICT_PATH = re.compile(r"/v1/models/([^/]+)(?:/versions/([^/]+))?:(predict|recommend)")

# A model's name, its version or nothing, and the operation.
Route = tuple[bytes, bytes, str]


@lru_cache(maxsize=256)
def infer_route(path: str) -> Route | None:
    """Returns None for a path that isn't one of inference."""
    named = _INFER_PATH.fullmatch(path) or _PREDICT_PATH.fullmatch(path)
    return (named[1].encode(), (named[2] or "").encode(), named[3]) if named else None


@lru_cache(maxsize=256)
def plain_inference(url: bytes) -> tuple[str, Route] | None:
    """Returns the path and route, if the URL is an inference route with no query and no escapes."""
    path = url.decode("latin-1")
    route = infer_route(path) if path.isascii() and set(path).isdisjoint("%?#") else None
    return (path, route) if route else None
