"""The ASGI application that callers reach. It needs no torch, so HTTP workers run it too."""

from starlette.types import ASGIApp, Receive, Scope, Send

from embserve.http.routes.infer import InferHandler
from embserve.http.transport.infer_paths import infer_route


class App:
    """Inference goes straight to its handler, and every other route to `api`."""

    def __init__(self, infer: InferHandler, api: ASGIApp) -> None:
        self._infer, self._api = infer, api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and (route := infer_route(scope["path"])):
            return await self._infer(route, scope, receive, send)
        return await self._api(scope, receive, send)
