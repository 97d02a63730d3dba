"""What all FastAPI routes share: the role check, the documented errors and the dependencies."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, cast

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ValidationError

from embserve import _native
from embserve.errors import RequestError, describe_invalid
from embserve.http.access import Access
from embserve.http.routes import schemas
from embserve.http.transport.body import read_body
from embserve.protocol.roles import ROLES, Role
from embserve.runtime.engine import Engine
from embserve.serving.served import Served
from embserve.serving.service import Service

Body = TypeVar("Body", bound=BaseModel)
Handler = TypeVar("Handler", bound=Callable[..., Any])

# Each status is listed, because client generators ignore a range such as 5XX.
_ERRORS = {
    400: "The body or an input is wrong.",
    401: "A token is missing or wrong.",
    403: "The route needs the admin token.",
    404: "There is no such model, version, table or request.",
    408: "The request was too slow to arrive.",
    409: "The repository is read-only, or its updates are stalled.",
    413: "The request is over a limit.",
    415: "The Content-Encoding is unknown.",
    422: "An output isn't finite for these inputs.",
    431: "The headers are too long.",
    500: "The model or the server failed.",
    503: "The server is full or not ready, or memory ran out.",
    504: "The request's timeout passed.",
}
SECURITY_SCHEMES = {
    "api_key": {"type": "http", "scheme": "bearer", "description": "The server's --api-key."},
    "admin_token": {"type": "http", "scheme": "bearer", "description": "Its --admin-token."},
}
_VERSION = {"name": "version", "in": "path", "required": True, "schema": {"type": "string"}}


@dataclass(frozen=True)
class BodyLimits:
    max_bytes: int
    max_rows: int
    max_json_depth: int


class Router(APIRouter):
    """Makes each route require the role that `ROLES` lists for its handler, and documents that."""

    def add_api_route(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        operation = endpoint.__name__

        async def require_role(request: Request) -> None:
            if refusal := access_of(request).refusal(operation, request.scope):
                raise refusal

        errors = {code: {"model": schemas.Error, "description": _ERRORS[code]} for code in _ERRORS}
        extra = {"security": _security(ROLES.get(operation))} | (options.get("openapi_extra") or {})
        if "{version}" in path:
            extra["parameters"] = [_VERSION]
        options |= {
            "dependencies": [Depends(require_role)],
            "responses": errors | (options.get("responses") or {}),
            "openapi_extra": extra,
        }
        super().add_api_route(path, endpoint, **options)

    def of_model(
        self, method: str, suffix: str, api: str = "v2", **options: Any
    ) -> Callable[[Handler], Handler]:
        """Adds a route under a model's path, both with and without a version."""

        def register(handler: Handler) -> Handler:
            for model in "{name}", "{name}/versions/{version}":
                path = f"/{api}/models/{model}{suffix}"
                self.add_api_route(path, handler, methods=[method], **options)
            return handler

        return register


def _security(role: Role | None) -> list[dict[str, list[str]]]:
    """Returns a role's OpenAPI security. `{}` means no token, for a server without an API key."""
    if role is Role.ANYONE:
        return []
    if role is Role.CALLER:
        return [{"api_key": []}, {"admin_token": []}, {}]
    return [{"admin_token": []}]


def access_of(request: Request) -> Access:
    return cast(Access, request.app.state.access)


def limits_of(request: Request) -> BodyLimits:
    return cast(BodyLimits, request.app.state.limits)


async def _service(request: Request) -> Service:
    return cast(Service, request.app.state.service)


TheService = Annotated[Service, Depends(_service)]


async def _served(name: str, request: Request, service: TheService) -> Served:
    return service.repository.find(name, request.path_params.get("version"))


TheVersion = Annotated[Served, Depends(_served)]


async def _engine(served: TheVersion) -> Engine:
    return served.engine


TheEngine = Annotated[Engine, Depends(_engine)]


def quoting_refusal(request: Request, service: Service, model: str) -> RequestError | None:
    """Returns why the caller may not see vocabulary entries, which can be users' ids, or None."""
    of_demo = service.repository.is_built_in(model)
    return access_of(request).refusal("see_vocabulary_entries", request.scope, of_demo)


def may_quote(request: Request, service: Service, engine: Engine) -> bool:
    return not quoting_refusal(request, service, engine.name)


@asynccontextmanager
async def body_of(request: Request, limit: int) -> AsyncIterator[bytes]:
    """Yields the request's body, which counts against the server's budget until the block ends."""
    with _native.Reservation(request.app.state.service.workers.commons) as held:
        yield await read_body(dict(request.scope["headers"]), request.receive, limit, held.grow)


async def read_json(request: Request, model: type[Body]) -> Body:
    """Parses JSON under any Content-Type, since stock clients send none and curl sends a form's."""
    limits = limits_of(request)
    # Parsing blocks the event loop, so the limit is only as large as feedback needs.
    async with body_of(request, min(limits.max_bytes, 1024 + 64 * limits.max_rows)) as body:
        try:
            return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
        except ValidationError as error:
            raise RequestError(describe_invalid(error.errors())) from error
