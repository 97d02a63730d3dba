"""Serves one engine through a real link and real workers, with no transport and no repository."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np

from embserve import _native
from embserve.runtime.updater import Progress
from embserve.serving.link import Link, Operation
from embserve.serving.served import Served, Terms
from embserve.serving.workers import Workers
from embserve.telemetry.quality import QualityMetrics
from tests.helpers.server import body


class Dispatch:
    def __init__(self, link, served):
        self.link, self.served = link, served

    async def ask(self, inputs, **parameters):
        """Returns the outputs by name, or the status of a refusal."""
        content = json.dumps(body(inputs, **parameters)).encode()
        exchange = self.link.ask(Operation.INFER, b"m", b"", b"", len(content), 0, content)
        await exchange.heard
        if exchange.error:
            return exchange.error.status
        outputs = json.loads(exchange.body)["outputs"]
        return {out["name"]: np.reshape(out["data"], out["shape"]) for out in outputs}


@asynccontextmanager
async def dispatching(engine, workers=1, runs_on_port=False):
    pool = Workers(_native.Stores(0, 0, 0, 0, 0, False), None, 1 << 30, workers)
    opened = SimpleNamespace(
        engine=engine,
        updater=SimpleNamespace(progress=Progress()),
        recommender=SimpleNamespace(most_jobs=1),
        **dict.fromkeys(["items", "stamp", "identity"]),
    )
    served = Served(
        opened, QualityMetrics(), Terms(pool.commons, workers, 999, 600, runs_on_port, None)
    )
    routes, files = _native.Routes(print), _native.LinkFiles.create()
    link, port = Link(files), _native.Port(pool.commons, routes, files)
    pool.start()
    served.start()
    routes.set("m", {"": served.native}, [], "", "")
    link.start()
    link.drive(port)
    try:
        yield Dispatch(link, served)
    finally:
        link.close()
        port.abandon(499, "disconnected")
        served.stop()
        pool.stop()
