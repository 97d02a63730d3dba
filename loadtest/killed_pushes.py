"""Kills a trainer, a compaction and a server during pushes, and checks every reply meanwhile."""

import http.client
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import nn

import embserve
from loadtest.harness import live
from loadtest.updates import keep_compacting

# A push of every row is too large for one file, and a request is too large for one batch.
ROWS, WIDTH, ASKED = 70_000, 64, range(0, 70_000, 500)
STEPS_IN_A_ROUND = 1000


class Counter(nn.Module):
    """Each of its outputs is the number of its last step: two from tables, and one from a layer."""

    def __init__(self) -> None:
        super().__init__()
        self.large, self.small = nn.Embedding(ROWS, WIDTH), nn.EmbeddingBag(ROWS, 1)
        self.layer = nn.Linear(WIDTH, 1)
        self.step(0)

    def forward(self, f: torch.Tensor) -> torch.Tensor:
        rows = self.large(f)
        return torch.cat([rows[:, :1], self.small(f[:, None]), self.layer(rows.sign())], 1)

    @torch.no_grad()
    def step(self, number: int) -> None:
        changed = slice(None) if number % 4 == 0 else list(ASKED)
        self.large.weight[changed] = self.small.weight[changed] = number
        self.layer.weight.fill_(number / WIDTH / 2)
        self.layer.bias.fill_(number / 2)


def train(pipe: Connection, folder: Path, first: int) -> None:
    torch.set_num_threads(1)
    model = Counter()
    publisher = embserve.Publisher(model, folder)
    for number in count(first):
        model.step(number)
        pipe.send((publisher.push(), number))


def served_step(client: live.Client) -> float:
    reply = json.loads(client.expect("/v2/models/m/infer", live.lookup_body(ASKED)))
    if len(steps := set(reply["outputs"][0]["data"])) > 1:
        raise SystemExit(f"a reply mixes the steps {sorted(steps)}")
    return steps.pop()


def watch(port: int, stop: threading.Event) -> int:
    """Returns the number of replies that it has checked."""
    client, steps = live.Client(port), [0.0]
    with suppress(OSError, http.client.HTTPException):  # The server was killed.
        while not stop.is_set():
            steps.append(served_step(client))
    if steps != sorted(steps):
        raise SystemExit("a server went back to an earlier step")
    return len(steps) - 1


def kill_rounds(scratch: Path, rounds: int) -> tuple[int, int]:
    """Counts the acknowledged pushes and the replies. Exits if a push is lost or torn."""
    version = embserve.save(Counter(), scratch / "m", (torch.arange(3),))
    chance, acknowledged, replies = random.Random(0), {}, 0
    with ExitStack() as running, ThreadPoolExecutor(1) as thread:
        server = running.enter_context(live.Server(version.parent, max_batch_rows=32))
        for round_ in range(rounds):
            stop = threading.Event()
            watcher = thread.submit(watch, server.port, stop)
            with (
                live.Forked(train, version, 1 + round_ * STEPS_IN_A_ROUND) as trainer,
                live.Forked(keep_compacting, version) as compactor,
            ):
                pushes = [trainer.pipe.recv()]
                time.sleep(chance.uniform(0.1, 0.8))
                if trainer.process.exitcode or compactor.process.exitcode:
                    raise SystemExit("a push or a compaction failed")
                for victim in trainer, compactor, *[server][: round_ % 2]:
                    victim.kill()
                with suppress(EOFError):
                    while True:
                        pushes.append(trainer.pipe.recv())
            stop.set()
            replies += watcher.result()
            if any(acknowledged.setdefault(number, step) != step for number, step in pushes):
                raise SystemExit("an update's number was used twice")
            if round_ % 2:
                server = running.enter_context(live.Server(version.parent, max_batch_rows=32))
            client, deadline = live.Client(server.port), time.monotonic() + 20
            while served_step(client) < pushes[-1][1]:
                if time.monotonic() > deadline:
                    raise SystemExit(f"the acknowledged step {pushes[-1][1]} is lost")
    return len(acknowledged), replies
