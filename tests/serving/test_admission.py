"""A lease, used as a transport other than HTTP would use it."""

import asyncio
import json

import pytest

from embserve import _native
from embserve.errors import ErrorKind, RequestError
from embserve.launch import build_service
from embserve.serving.caller import Caller
from embserve.settings import Settings
from tests.helpers.operating import publish
from tests.helpers.server import body


@pytest.fixture
def with_service(tmp_path):
    """Runs a coroutine function on a service that serves version 1 of `m`."""
    publish(tmp_path / "m", 1)

    async def main(use, settings):
        with build_service(Settings(repository=tmp_path, **settings)) as service:
            service.start()
            await service.loading
            try:
                await use(service, service.repository.find("m"))
            finally:
                await service.stop()

    return lambda use, **settings: asyncio.run(asyncio.wait_for(main(use, settings), 60))


async def answer(service, served, lease, id_):
    content = json.dumps(body({"f": [id_]})).encode()
    with _native.ContextGuard(service.stores, served.engine.stats, b"") as guard:
        reply, _ = await lease.answer(guard, content, len(content))
    return json.loads(reply)["outputs"][0]["data"]


def test_a_lease_keeps_its_version_through_a_swap(with_service, tmp_path):
    async def use(service, served):
        with service.admission.lease(served, Caller()) as lease:
            publish(tmp_path / "m", 2)
            await service.repository.load("m")
            assert service.repository.find("m").version == "2"
            assert served.open == 1
            assert await answer(service, served, lease, 0) == [1, 1]
        assert served.open == 0

    with_service(use)


def test_a_lease_that_fails_gives_back_its_place_and_its_bytes(with_service):
    async def use(service, served):
        admit = service.admission.lease
        with pytest.raises(RequestError) as failure, admit(served, Caller()) as lease:
            lease.grow(400)
            with (
                pytest.raises(RequestError, match="too many bytes"),
                admit(served, Caller()) as other,
            ):
                other.grow(400)
            with admit(served, Caller()), pytest.raises(RequestError, match="too much work"):
                admit(served, Caller())
            await answer(service, served, lease, 99)
        assert failure.value.kind is ErrorKind.UNKNOWN_ID
        with admit(served, Caller()) as first, admit(served, Caller()) as second:
            first.grow(250)
            second.grow(250)

    with_service(use, max_open_requests=2, max_inflight_bytes=1000)
