"""A mosec server with orjson. Its arguments are FOLDER ENGINE BATCH ROUTE, then mosec's flags."""

import sys
from pathlib import Path

import numpy as np
import orjson
from mosec import Runtime, Server, Worker

from loadtest.peers import engines

FOLDER, ENGINE, BATCH, ROUTE = sys.argv[1:5]
Inputs = tuple[np.ndarray, np.ndarray]
Outputs = dict[str, np.ndarray]


class Model(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._spec = engines.Spec.read(Path(FOLDER))
        self._engine = engines.ENGINES[ENGINE](self._spec)

    def deserialize(self, data: bytes) -> Inputs:
        request = orjson.loads(data)
        dense = np.array(request["dense"], np.float32).reshape(-1, self._spec.dense)
        return dense, np.fromiter(request["ids"], np.int32).reshape(len(dense), -1)

    def forward(self, data):  # mosec passes a list only if it batches.
        if isinstance(data, list):
            return engines.answer(self._engine, self._spec, data)
        return engines.answer(self._engine, self._spec, [data])[0]

    def serialize(self, data: Outputs) -> bytes:
        return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)


if __name__ == "__main__":
    server = Server()
    server.register_runtime({ROUTE: [Runtime(Model, max_batch_size=int(BATCH), max_wait_time=1)]})
    server.run()
