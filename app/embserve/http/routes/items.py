"""The routes that change and show a model's catalog."""

import asyncio

from fastapi import Request, Response

from embserve.errors import ErrorKind, RequestError
from embserve.http.routes import schemas
from embserve.http.routes.router import Router, TheService, body_of, limits_of
from embserve.runtime.recommend.recommender import no_catalog
from embserve.serving.served import Served

router = Router()


@router.post(
    "/v2/models/{name}/items",
    openapi_extra=schemas.request_body(schemas.ItemUpdate),
    responses={202: {"model": schemas.ItemReceipt, "description": "Stored, but not applied yet."}},
)
async def update_items(
    name: str, request: Request, response: Response, service: TheService
) -> schemas.ItemReceipt:
    """Adds, changes and removes items, and answers once the update is on disk and applied here."""

    def change(default: Served) -> schemas.ItemReceipt:
        number = default.items.write(body)
        for served in service.repository.models[name].served.values():
            served.items.catch_up()
        if default.items.progress.last < number:
            response.status_code = 202
        return schemas.ItemReceipt(name=name, update=number)

    async with body_of(request, limits_of(request).max_bytes) as body:
        return await service.repository.write(name, None, change)


@router.get("/v2/models/{name}/items/{key:path}", responses={200: {"model": dict[str, object]}})
async def stored_item(name: str, key: str, service: TheService) -> Response:
    """Returns every column of one item."""
    recommender = service.repository.find(name).recommender

    def read() -> bytes:
        with recommender.editing:
            if not (catalog := recommender.catalog):
                raise no_catalog(name)
            if (item := catalog.native.find(key.encode(errors="replace").decode())) < 0:
                raise RequestError(f"the catalog has no item {key[:100]!r}", ErrorKind.NOT_FOUND)
            return catalog.native.json_of(item)

    return Response(await asyncio.to_thread(read), media_type="application/json")
