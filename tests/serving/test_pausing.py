"""Updates beside running lookups. Needs only torch and NumPy, like the rest of the GPU check."""

import asyncio
import threading

import pytest
import torch

from embserve.limits import Limits
from embserve.serving.batcher import Batcher, Caller
from embserve.updates.rows import checked_update
from tests.helpers.models import T, bare_tables, engine_of
from tests.helpers.server import wait_until


def test_a_writer_waits_for_a_begun_request_and_goes_before_the_next():
    engine = engine_of(bare_tables({"t": T}, {"f": ("t", "sum")}), limits=Limits(max_batch_rows=2))
    queue = engine.new_queue()

    def run_next():
        batch = queue.take(False)
        if batch:
            ended = engine.run(batch)
            queue.done()
        return batch and ended

    queue.push(engine.accept({"f": torch.tensor([0, 1, 2])}), 1)
    assert run_next() == []
    writer = threading.Thread(target=queue.pause, daemon=True)
    writer.start()
    writer.join(0.1)
    assert writer.is_alive()
    assert run_next() == [1]
    wait_until(lambda: not writer.is_alive())
    queue.push(engine.accept({"f": torch.tensor([3])}), 2)
    assert run_next() is None
    queue.resume()
    assert run_next() == [2]


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_a_request_in_pieces_sees_all_of_an_update_or_none(device, dtype):
    weights = {"a": torch.zeros(64, 256), "b": torch.zeros(64, 256)}
    model = bare_tables(weights, {n: (n, "sum") for n in weights}, dict.fromkeys(weights, dtype))
    engine = engine_of(model, device, on_host=["b"], workers=3, limits=Limits(max_batch_rows=4))
    batcher, ids = Batcher(engine), torch.arange(64)

    def write():
        for value in range(1, 41):
            rows = torch.full((64, 256), float(value))
            update = {n: checked_update(engine.manifest, n, ids, rows)[n] for n in weights}
            with batcher.paused():
                for name, part in update.items():
                    part.write_into(engine.tables[name])

    async def read():
        values = [0]
        while values != [40]:
            call = engine.accept({"a": ids, "b": ids})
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
