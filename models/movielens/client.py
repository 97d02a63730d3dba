"""Starts a server on loopback, and sends it the requests that an application would send."""

import json
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from models.movielens.features import HISTORY_LENGTH


class Client:
    def __init__(self, address: str, model: str, admin_token: str) -> None:
        self._address, self._model, self._admin_token = address, model, admin_token

    def recommend(self, user: int, seen: Sequence[int], **more: Any) -> list[dict[str, Any]]:
        """Returns the user's top ten. `seen` holds the films that the user rated, oldest first."""
        body = {"context": context(user, seen), "exclude": seen, "top_k": 10, **more}
        return self._post(f"/v1/models/{self._model}:recommend", body)["items"]

    def predict(self, user: int, seen: Sequence[int], films: Sequence[int]) -> list[float]:
        """Returns the chance that the user likes each film. The catalog fills the other inputs."""
        return self._predict(user, seen, films)["predictions"]

    def int8_layers(self, user: int, seen: Sequence[int], film: int) -> int:
        """Returns how many of the ranker's layers run in int8, from a request's trace."""
        kernels = self._predict(user, seen, [film], trace=True)["trace"]["kernels"]
        layers = [kernel for kernel in kernels if kernel["op"].startswith("linear")]
        return sum(layer["calls"] for layer in layers if layer.get("rows") == "int8")

    def update_items(self, **changes: Any) -> None:
        self._post(f"/v2/models/{self._model}/items", changes)

    def _predict(self, user: int, seen: Sequence[int], films: Sequence[int], **more: Any) -> Any:
        instances = [{"film": film} for film in films]
        body = {"context": context(user, seen), "instances": instances, "outputs": ["like"]}
        return self._post(f"/v1/models/{self._model}:predict", body | more)

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Authorization": f"Bearer {self._admin_token}"}
        with closing(HTTPConnection(self._address, timeout=60)) as connection:
            connection.request("POST", path, json.dumps(body), headers)
            reply = json.load(connection.getresponse())
        return sys.exit(f"{path}: {reply['error']}") if "error" in reply else reply


def context(user: int, seen: Sequence[int]) -> dict[str, Any]:
    return {"user": user, "history": seen[-HISTORY_LENGTH:]}


@contextmanager
def serving(model: Path, *flags: str) -> Iterator[Client]:
    token = secrets.token_hex()
    command = [sys.executable, "-m", "embserve", "serve", str(model), *flags]
    command += ["--host", "127.0.0.1", "--port", "0", "--log-level", "error"]
    environment = os.environ | {"EMBSERVE_ADMIN_TOKEN": token}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            announced = server.stdout.readline() or sys.exit("the server didn't start")
            yield Client(announced.rpartition("//")[2].strip(), model.resolve().name, token)
        finally:
            server.terminate()
