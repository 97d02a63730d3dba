"""Applies row updates while lookups run. The GPU check runs this with only torch and NumPy."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from embserve.limits import Limits
from embserve.serving.batcher import Batcher
from embserve.serving.caller import Caller
from embserve.updates.rows import checked_rows
from tests.helpers.models import T, bare_tables, engine_of
from tests.helpers.server import wait_until


def test_a_writer_waits_for_a_begun_request_and_goes_before_the_next():
    engine = engine_of(bare_tables({"t": T}, {"f": ("t", "sum")}), limits=Limits(max_batch_rows=2))
    queue = engine.executor.new_queue()

    events, accept = [], engine.decoder.accept

    def ran(batch):
        if batch:
            events.extend(engine.executor.run(batch))
            queue.done()
        return bool(batch)

    def write():
        queue.pause()
        events.append("write")

    queue.push(accept({"f": torch.zeros(10_000, dtype=torch.int64)}), 1)
    assert ran(queue.take(False))
    with ThreadPoolExecutor(1) as thread:
        writer = thread.submit(write)
        # Only a paused queue denies the event loop a batch that is within its limits.
        wait_until(lambda: not ran(queue.take_if_within(1 << 30, 1 << 30)))
        queue.push(accept({"f": torch.tensor([3])}), 2)
        events.append("paused")
        while ran(queue.take(False)):
            pass
        writer.result(30)
    assert not ran(queue.take(False))
    queue.resume()
    assert ran(queue.take(False))
    assert events == ["paused", 1, "write", 2]


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_a_request_in_pieces_sees_all_of_an_update_or_none(device, dtype):
    weights = {"a": torch.zeros(64, 256), "b": torch.zeros(64, 256)}
    model = bare_tables(weights, {n: (n, "sum") for n in weights}, dict.fromkeys(weights, dtype))
    engine = engine_of(model, device, on_host=["b"], workers=3, limits=Limits(max_batch_rows=4))
    batcher, ids = Batcher(engine, workers=3), torch.arange(64)

    def write():
        for value in range(1, 41):
            rows = torch.full((64, 256), float(value))
            update = {n: checked_rows(engine.manifest, n, ids, rows).patch for n in weights}
            with batcher.paused():
                for name, part in update.items():
                    part.write_into(engine.parts.tables[name])

    async def read():
        values = [0]
        while values != [40]:
            call = engine.decoder.accept({"a": ids, "b": ids})
            await batcher.run(call, Caller())
            outputs = torch.cat([torch.from_numpy(output) for output in call.take_outputs()])
            values = outputs.unique().tolist()
            assert len(values) == 1

    async def main():
        batcher.start()
        try:
            await asyncio.gather(read(), read(), read(), asyncio.to_thread(write))
        finally:
            batcher.stop()

    asyncio.run(asyncio.wait_for(main(), 120))
