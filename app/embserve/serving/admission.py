"""Admits an inference request, and takes it from its body to its reply, for any transport.

    with admission.lease(served, caller) as lease:
        body = ...  # The transport calls `lease.grow` as the body arrives.
        reply, json_bytes = await lease.answer(guard, body, json_bytes)

Use this module only on the event loop's thread.
"""

import asyncio
from functools import partial

from embserve import _native
from embserve.errors import ErrorKind, RequestError, overloaded
from embserve.serving.budget import ByteBudget, Reservation
from embserve.serving.caller import Caller
from embserve.serving.served import Served
from embserve.telemetry.quality import count_labels

# Larger bodies and outputs go to the model's codec threads, so that they don't stall the loop.
_LARGEST_BODY_ON_LOOP = 256 << 10
_LARGEST_OUTPUT_ON_LOOP = 64 << 10
_LARGEST_QUESTION_ON_LOOP = 16 << 10  # Each of its keys is a few cache misses.


class Lease(Reservation):
    """One admitted request. Until its `with` block ends, its version stays loaded."""

    __slots__ = ("_caller", "_served")

    def __init__(self, budget: ByteBudget, served: Served, caller: Caller) -> None:
        caller.model = name = served.name
        self._budget, self._owner, self._bytes = budget, name, 0
        self._served, self._caller = served, caller
        served.open += 1

    def __exit__(self, *raised: object) -> None:
        self._served.open -= 1
        self._budget.release(self._owner, self._bytes)

    async def answer(
        self, guard: _native.ContextGuard, body: bytes, json_bytes: int | None
    ) -> tuple[bytes, int]:
        """Decodes, runs and encodes the request. `json_bytes` is None for a `:predict` body.

        Returns the reply, and the length of its leading JSON if binary tensors follow, or else 0.
        """
        served = self._served
        gate = served.gate
        gate.inside += 1
        try:
            if gate.is_shut:
                await self._wait_at_gate(guard, body, json_bytes)
            decoder = served.engine.decoder
            if len(body) * decoder.growth <= _LARGEST_BODY_ON_LOOP:
                call = decoder.decode(guard, body, json_bytes)
            else:
                run_in = asyncio.get_running_loop().run_in_executor
                call = await run_in(served.codec, decoder.decode, guard, body, json_bytes)
            # A tiny request can ask for a large reply, so the reply's bytes are reserved up front.
            self.grow(call.expected_bytes)
            if call.rows:
                await served.batcher.run(call, self._caller)
        finally:
            gate.inside -= 1
        try:
            if call.answer_bytes <= _LARGEST_OUTPUT_ON_LOOP:
                reply = call.reply()
            else:
                reply = await asyncio.get_running_loop().run_in_executor(served.codec, call.reply)
        except RequestError as error:
            if error.kind is ErrorKind.NON_FINITE_OUTPUT:  # The model's weights may be the cause.
                served.engine.health.suspect = True
            raise
        count_labels(served.quality, call)
        return reply

    async def recommend(self, guard: _native.ContextGuard, body: bytes) -> bytes:
        """Decodes a `:recommend` body, and waits for a worker to search, rank and encode."""
        served = self._served
        with served.gate.counted():
            if served.gate.is_shut:
                await self._wait_at_gate(guard, body, None)
            if len(body) <= _LARGEST_QUESTION_ON_LOOP:
                job = served.recommender.decode(guard, body)
            else:
                run_in = asyncio.get_running_loop().run_in_executor
                job = await run_in(served.codec, served.recommender.decode, guard, body)
            self.grow(job.asked.expected_bytes)
            await served.job_batcher.run(job, self._caller)
        return job.result()

    async def _wait_at_gate(
        self, guard: _native.ContextGuard, body: bytes, json_bytes: int | None
    ) -> None:
        """The request can't be decoded until the gate opens, so its timeout is read ahead."""
        served = self._served
        read = partial(_native.seconds_left, served.engine.decoder.schema, guard, body, json_bytes)
        if len(body) <= _LARGEST_BODY_ON_LOOP:
            seconds = read()
        else:
            seconds = await asyncio.get_running_loop().run_in_executor(served.codec, read)
        await served.gate.wait(seconds)


class Admission:
    def __init__(self, budget: ByteBudget, most_open: int, longest_wait_seconds: float) -> None:
        self.budget = budget
        self._most_open, self._longest_wait_ns = most_open, longest_wait_seconds * 1e9

    def lease(self, served: Served, caller: Caller) -> Lease:
        """Admits a request, or refuses it as overloaded.

        Call it before reading the body, so that a refusal costs little. Await nothing between
        finding `served` and this call, or the version could be retired meanwhile.
        """
        if served.open and (
            served.open >= self._most_open
            or served.batcher.longest_wait_ns() > self._longest_wait_ns
            or served.job_batcher.longest_wait_ns() > self._longest_wait_ns
        ):
            raise overloaded(f"model {served.name!r} has too much work waiting")
        return Lease(self.budget, served, caller)
