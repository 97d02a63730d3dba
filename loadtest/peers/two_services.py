"""The usual stack for recommending: one FastAPI service retrieves, and calls another that ranks.

Its arguments are FOLDER ROUTE PORT. It starts the second service itself, on the same core. The two
pass raw bytes over a connection that stays open, which is the fastest way for them.
"""

import http.client
import json
import socket
import sys
from multiprocessing import get_context
from pathlib import Path

import faiss
import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from loadtest.harness.wrk import stop_with_parent


class Asked(BaseModel):
    user: str
    history: list[str]
    in_stock: bool
    least_year: int
    top_k: int


def session_of(file: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def serve(app: FastAPI, **address: object) -> None:
    uvicorn.run(
        app,
        loop="uvloop",
        http="httptools",
        log_level="warning",
        timeout_keep_alive=3600,
        **address,
    )


def ranking_service(folder: Path, port: int, history_length: int) -> None:
    stop_with_parent()
    ranker, app = session_of(folder / "ranker.onnx"), FastAPI()

    @app.post("/rank")
    async def rank(request: Request) -> Response:
        words = np.frombuffer(await request.body(), np.int64)
        item, brand, category, numbers = words[1 + history_length :].reshape(4, -1)
        inputs = {"user": words[:1], "history": words[None, 1 : 1 + history_length]}
        inputs |= {"item": item, "brand": brand, "category": category}
        inputs["numbers"] = numbers.view(np.float32).reshape(-1, 2)
        return Response(ranker.run(None, inputs)[0].tobytes())

    serve(app, host="127.0.0.1", port=port)


def main(folder: Path, route: str, port: int) -> None:
    settings = json.loads((folder / "settings.json").read_text())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        second_port = probe.getsockname()[1]
    arguments = folder, second_port, settings["history"]
    get_context("fork").Process(target=ranking_service, args=arguments, daemon=True).start()

    faiss.omp_set_num_threads(1)
    tower, index = session_of(folder / "user.onnx"), faiss.read_index(str(folder / "ivf"))
    catalog = dict(np.load(folder / "catalog.npz"))
    keys, titles = catalog["item"].tolist(), catalog["title"].tolist()
    items = {key: row for row, key in enumerate(keys)}
    users = {key: row for row, key in enumerate(catalog["users"].tolist())}
    years, numbers = catalog["year"].astype(np.int16), catalog["numbers"].view(np.int64).ravel()
    ranker, app = http.client.HTTPConnection("127.0.0.1", second_port), FastAPI()

    # On one core, a coroutine that blocks is faster than a thread pool or an asynchronous client.
    @app.post(route)
    async def recommend(asked: Asked) -> Response:
        user, history = (
            np.array([users[asked.user]]),
            np.array([items[key] for key in asked.history]),
        )
        (query,) = tower.run(None, {"user": user, "history": history[None]})
        allowed = (catalog["in_stock"] == asked.in_stock) & (years >= asked.least_year)
        allowed[history] = False
        bitmap = np.packbits(allowed, bitorder="little")
        selector = faiss.IDSelectorBitmap(bitmap)
        options = faiss.SearchParametersIVF(nprobe=settings["probes"], sel=selector)
        found = index.search(query, settings["retrieve"], params=options)[1][0]
        found = found[found >= 0]
        columns = found, catalog["brand"][found], catalog["category"][found], numbers[found]
        ranker.request("POST", "/rank", np.concatenate([user, history, *columns]).tobytes())
        scores = np.frombuffer(ranker.getresponse().read(), np.float32)
        best = np.argsort(-scores)[: asked.top_k]
        chosen = zip(found[best].tolist(), scores[best].tolist(), strict=True)
        listed = [
            {"item": keys[i], "score": score, "fields": {"title": titles[i]}} for i, score in chosen
        ]
        return Response(json.dumps({"items": listed}), media_type="application/json")

    serve(app, host="127.0.0.1", port=port)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
