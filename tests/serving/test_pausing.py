"""Applies row updates while lookups run."""

import asyncio

import numpy as np
import pytest
import torch

from embserve.limits import Limits
from embserve.updates.rows import checked_rows
from tests.helpers.dispatch import dispatching
from tests.helpers.models import bare_tables, engine_of


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_a_request_in_pieces_sees_all_of_an_update_or_none(device, dtype):
    weights = {"a": torch.zeros(64, 256), "b": torch.zeros(64, 256)}
    model = bare_tables(weights, {n: (n, "sum") for n in weights}, dict.fromkeys(weights, dtype))
    engine = engine_of(model, device, on_host=["b"], workers=3, limits=Limits(max_batch_rows=4))
    ids = torch.arange(64)

    def write(server):
        for value in range(1, 41):
            rows = torch.full((64, 256), float(value))
            update = {n: checked_rows(engine.manifest, n, ids, rows).patch for n in weights}
            with server.served.updater.pause(False):
                for name, part in update.items():
                    part.write_into(engine.parts.tables[name])

    async def read(server):
        values = [0]
        while values != [40]:
            outputs = await server.ask({"a": ids, "b": ids})
            values = np.unique([*outputs.values()]).tolist()
            assert len(values) == 1

    async def main():
        async with dispatching(engine, workers=3) as server:
            await asyncio.gather(*map(read, [server] * 3), asyncio.to_thread(write, server))

    asyncio.run(asyncio.wait_for(main(), 120))
