"""A server on loopback that behaves as a test tells it to, and speaks only the protocol's core."""

import asyncio
import json
import re
import threading
from contextlib import suppress

from embserve.loadgen.traffic import TIMED_TRIALS

TRIALS = 1 + TIMED_TRIALS
METADATA = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]}


def reply(status=200, content=b"{}"):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(content), content)


async def at_once(number):
    return reply()


class FakeServer:
    """`await infer(number)` gives the raw reply. The tester's trial requests are all number 0."""

    def __init__(self, infer=at_once, tls=None, closes=False):
        self.heads, self.bodies = [], []
        self._infer, self._tls, self._closes = infer, tls, closes
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        self._ready.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def stop_listening(self):
        self._listener.close()

    async def _serve(self):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self._listener = await asyncio.start_server(
            self._talk, "127.0.0.1", 0, ssl=self._tls, backlog=1024
        )
        port = self._listener.sockets[0].getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{port}"
        self._ready.set()
        await self._stop.wait()
        self._listener.close()

    async def _talk(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while answer := await self._answer(reader):
                writer.write(answer)
                if self._closes:
                    break
        writer.close()

    async def _answer(self, reader):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        if head.startswith("GET"):
            is_model = "/v2/models/m " in head
            return reply(200, json.dumps(METADATA).encode()) if is_model else reply(404)
        self.heads.append(head)
        self.bodies.append(
            await reader.readexactly(int(re.search(r"\nContent-Length: (\d+)", head)[1]))
        )
        return await self._infer(max(0, len(self.bodies) - TRIALS))
