"""The routes that change a model. Each stores its change in the repository's folder."""

from functools import partial

from fastapi import Request, Response

from embserve import _native
from embserve.errors import RequestError
from embserve.http.routes import schemas
from embserve.http.routes.router import Router, TheService, body_of, limits_of, read_json
from embserve.http.transport.body import JSON_LENGTH, json_length
from embserve.runtime.keyed_rows import keyed_update
from embserve.serving.served import Served
from embserve.updates.file_format import Update
from embserve.updates.rows import checked_rows, table_named

router = Router()


@router.post("/v2/repository/models/{name}/load")
async def load(name: str, request: Request, service: TheService) -> dict[str, str]:
    """Serves the model's pinned or highest version, and answers once it does."""
    for key in (await read_json(request, schemas.RepositoryRequest)).parameters:
        if key == "config" or key.startswith("file:"):
            raise RequestError(
                f"the parameter {key[:100]!r} is not supported: a model comes only from the "
                "repository, where `embserve import` writes it"
            )
    await service.repository.load(name)
    return {"name": name, "version": service.repository.find(name).version}


@router.post("/v2/repository/models/{name}/unload")
async def unload(name: str, request: Request, service: TheService) -> dict[str, str]:
    """Stops serving the model until it is loaded again, even after a restart."""
    await read_json(request, schemas.RepositoryRequest)
    await service.repository.unload(name)
    return {"name": name}


@router.of_model(
    "POST",
    "/tables/{table:path}/rows",
    openapi_extra=schemas.request_body(schemas.RowUpdate),
    responses={
        202: {"model": schemas.UpdateReceipt, "description": "Stored, but not applied yet."}
    },
)
async def replace_rows(
    name: str, table: str, request: Request, response: Response, service: TheService
) -> schemas.UpdateReceipt:
    """Replaces rows of a table, and answers once the update is on disk and applied here."""
    headers, limits = dict(request.scope["headers"]), limits_of(request)

    def change(served: Served) -> schemas.UpdateReceipt:
        json_bytes = json_length(headers[JSON_LENGTH]) if JSON_LENGTH in headers else len(body)
        try:
            ids, keys, rows = _native.read_row_update(body, json_bytes, limits.max_json_depth)
        except UnicodeDecodeError as error:
            raise RequestError("a key is not valid UTF-8") from error
        manifest = served.updater.manifest
        own = table_named(manifest, table)
        if keys is None:
            update = Update([checked_rows(manifest, own, ids, rows)])
            number = served.updater.write(lambda *_: update)
        else:
            make = partial(keyed_update, manifest, own, keys, rows)
            number = served.updater.write(make, directly=True)
        if served.updater.progress.last < number:
            response.status_code = 202
        return schemas.UpdateReceipt(name=name, version=served.version, update=number)

    async with body_of(request, limits.max_bytes) as body:
        if not (version := request.path_params.get("version")):
            service.repository.require_obvious_version(name)
        return await service.repository.write(name, version, change)
