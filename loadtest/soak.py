"""Mixes good and bad requests, disconnects, swaps and updates: `python -m loadtest.soak`.

It fails if an answer is wrong, if a request context stays open, or if the server's memory grows.
"""

import argparse
import gzip
import json
import random
import shutil
import socket
import struct
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median

import numpy as np
import torch

from embserve.updates.compaction import compact
from loadtest.harness import live

ROWS, WIDTH = 100_000, 16
# Each update sets all of these rows to one value, which rises with every update. There are enough
# of them to span several pieces of a request, so that a partly applied update would show.
HOT = list(range(48))
INFER = "/v2/models/m/infer"
SECONDS_BETWEEN_SWAPS = 3
MOST_GROWTH = 8 << 20


def table_of(version: int) -> torch.Tensor:
    column = torch.arange(ROWS) % 1000 + 1000.0 * version
    column[HOT] = 0
    return column[:, None].expand(ROWS, WIDTH).contiguous()


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(problem)


class Soak:
    """A thread calls each public method in a loop. The returned label counts the outcome."""

    def __init__(self, scratch: Path, server: live.Server) -> None:
        self._model, self._staging, self._port = scratch / "m", scratch / ".staging", server.port
        self._version, self._value = 1, 0
        self._acknowledged: dict[str, int] = {}  # The last acknowledged value of each version.

    def ask(self, client: live.Client) -> str:
        ids = np.random.randint(len(HOT), ROWS, random.choice([1, 1, 1, 30, 600]))
        body, headers = live.lookup_body([*HOT, *ids]), {}
        if random.random() < 0.1:
            body, headers = gzip.compress(body, 1), {"Content-Encoding": "gzip"}
        promised, least_version = dict(self._acknowledged), self._version
        reply = client.expect(INFER, body, headers)
        version = json.loads(reply)["model_version"]
        hot, rest = np.split(live.rows_in(reply), [len(HOT)])
        require(int(version) >= least_version, "a version answered after it was replaced")
        require((ids % 1000 + 1000 * int(version) == rest.T).all(), "a row was wrong")
        require((hot == hot[0, 0]).all(), "a request saw part of an update")
        require(hot[0, 0] >= promised.get(version, 0), "a request missed an acknowledged update")
        return "right answers"

    def ask_badly(self, client: live.Client) -> str:
        good = live.lookup_body([1])
        path, body, headers, expected = random.choice(
            [
                (INFER, live.lookup_body([ROWS]), {}, 400),
                (INFER, good[: random.randrange(len(good))], {}, 400),
                (INFER, random.randbytes(2000), {"Content-Encoding": "gzip"}, 400),
                (INFER, live.lookup_body([1], timeout=1), {}, 504),
                (f"/v2/models/{random.random()}/infer", good, {}, 404),
                ("/v2/models/m/tables/t/rows", b'{"ids": [0], "rows": [[NaN]]}', live.ADMIN, 400),
                ("/v2/repository/models/m/unload", b"", {}, 401),
            ]
        )
        status, _ = client.send(path, body, headers)
        require(status == expected, f"{path} gave {status}, not {expected}")
        time.sleep(0.002)
        return "refusals"

    def disconnect(self, _: live.Client) -> str:
        body = live.lookup_body(range(500))
        whole = b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (
            INFER.encode(),
            len(body),
            body,
        )
        with socket.create_connection(("127.0.0.1", self._port)) as connection:
            connection.sendall(whole[: random.choice([20, -5, None])])
            time.sleep(random.uniform(0, 0.01))
            if random.random() < 0.5:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return "disconnects"

    def update(self, client: live.Client) -> str:
        self._value += 1
        version = client.replace_rows("m", HOT, self._value, WIDTH)["version"]
        self._acknowledged[version] = self._value
        time.sleep(0.02)
        return "updates"

    def swap(self, client: live.Client) -> str:
        time.sleep(SECONDS_BETWEEN_SWAPS)
        compact(self._model / str(self._version))
        older = sorted(int(path.name) for path in self._model.iterdir())
        number = older[-1] + 1
        staged = live.import_table(table_of(number), self._staging)
        if corrupt := number % 4 == 0:
            with (staged / "tables.safetensors").open("r+b") as file:
                file.seek(random.randrange(1000, ROWS))
                file.write(b"corrupt")
        staged.rename(self._model / str(number))
        state = _wait_for(lambda: _state_of(client, number), f"version {number} went unnoticed")
        require((state == "READY") != corrupt, f"version {number} is {state}")
        if corrupt:
            return "corrupt versions refused"
        self._version = number
        for old in older[:-2]:
            shutil.rmtree(self._model / str(old))
        return "swaps"


def _state_of(client: live.Client, version: int) -> str | None:
    index = json.loads(client.expect("/v2/repository/index", b""))
    return next((entry["state"] for entry in index if entry["version"] == str(version)), None)


def _wait_for(find: Callable[[], object], problem: str) -> object:
    end = time.monotonic() + 30
    while not (found := find()):
        require(time.monotonic() < end, problem)
        time.sleep(0.05)
    return found


def main(scratch: Path, seconds: float) -> None:
    live.import_table(table_of(1), scratch / "m")
    stop, memory = threading.Event(), []
    with live.Server(scratch, watch=True, threads=2, max_batch_rows=16) as server:

        def repeat(step: Callable[[live.Client], str]) -> Counter[str]:
            client, counts = live.Client(server.port), Counter[str]()
            while not stop.is_set():
                counts[step(client)] += 1
            return counts

        def scrape(client: live.Client) -> str:
            client.expect("/metrics")
            memory.append(live.resident_bytes(server.process.pid))
            time.sleep(0.25)
            return "scrapes"

        soak = Soak(scratch, server)
        steps = [*[soak.ask] * 3, soak.ask_badly, soak.disconnect, soak.update, soak.swap, scrape]
        with ThreadPoolExecutor(len(steps)) as threads:
            running = [threads.submit(repeat, step) for step in steps]
            try:
                wait(running, seconds, FIRST_EXCEPTION)
            finally:
                stop.set()
        counts = sum((each.result() for each in running), Counter[str]())
        client = live.Client(server.port)
        _wait_for(lambda: client.metric("request_contexts_open") == 0, "a context is still open")

    print(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    fifths = [median(part) for part in np.array_split(memory, 5)]
    print("Median memory in each fifth, MiB:", ", ".join(f"{size / 2**20:.1f}" for size in fifths))
    require(fifths[-1] - fifths[1] < MOST_GROWTH, "memory grew")  # The first fifth is warm-up.
    print("No wrong answer, no open context, and flat memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), parser.parse_args().minutes * 60)
