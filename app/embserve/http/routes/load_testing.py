"""What a load test needs to know: the values that a model takes, and the machine that runs it.

The handlers that draw samples run on FastAPI's threads, because a vocabulary may be large.
"""

from typing import Annotated

import torch
from fastapi import Query, Request

import embserve
from embserve import _native, machine
from embserve.errors import ErrorKind, RequestError, suggest
from embserve.http.routes import schemas
from embserve.http.routes.router import Router, TheService, TheVersion, quoting_refusal
from embserve.model.preprocessing import Vocabulary
from embserve.protocol import values
from embserve.runtime.recommend.recommender import no_catalog
from embserve.serving.service import Service

_Count = Annotated[int, Query(ge=1, le=1_000_000)]
_Seed = Annotated[int, Query(ge=0)]

router = Router()


@router.of_model("GET", "/host")
def model_host(served: TheVersion, service: TheService) -> schemas.Host:
    """Describes the hardware and the threads that serve this version."""
    device = served.engine.device
    return schemas.Host(
        model_version=served.version,
        embserve=embserve.__version__,
        cpu=machine.cpu_name(),
        isa=_native.isa(),
        cores=machine.usable_cpus(),
        memory_bytes=machine.total_memory(),
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        threads=served.recommender.stages.compute.threads,
        http_workers=len(service.front.processes),
    )


@router.of_model("GET", "/values", response_model_exclude_none=True)
async def value_domains(served: TheVersion) -> values.Domains:
    """Says how each input turns raw values into ids. It shows no entry of a vocabulary."""
    if not (corpus := served.recommender.corpus):
        return values.domains(served.engine.manifest)
    layout, table = corpus.catalog.layout, served.recommender.stages.side.table
    columns, naming = [column.name for column in layout.columns], table.inputs if table else ()
    return values.domains(served.engine.manifest, corpus.count, layout.key, columns, naming)


@router.of_model("GET", "/values/vocabulary")
def vocabulary_sample(
    request: Request,
    served: TheVersion,
    service: TheService,
    wanted: Annotated[str, Query(alias="input")],
    of: values.Listing = "inputs",
    count: _Count = 100,
    seed: _Seed = 0,
) -> values.Sample:
    """Returns random entries of an input's vocabulary. It needs the admin token."""
    _require_insider(request, service, served.name)
    found = {
        own: served.updater.parts()[stage].vocabularies[spec.raw.file]
        for own, (stage, spec) in values.raw_inputs(served.engine.manifest, of).items()
        if isinstance(spec.raw, Vocabulary)
    }
    if wanted not in found:
        message = f"no input {wanted[:100]!r} has a vocabulary; {suggest(wanted[:100], found)}"
        raise RequestError(message, ErrorKind.NOT_FOUND)
    return values.sample_entries(found[wanted], count, seed)


@router.of_model("GET", "/values/keys")
def key_sample(
    request: Request, served: TheVersion, service: TheService, count: _Count = 100, seed: _Seed = 0
) -> values.Sample:
    """Returns the keys of random items. Without a stored catalog, it needs the admin token."""
    if not (corpus := served.recommender.corpus):
        raise no_catalog(served.name)
    catalog = corpus.catalog
    if not catalog.is_stored:  # The keys are then the entries of a vocabulary.
        _require_insider(request, service, served.name)
    column = [own.name for own in catalog.layout.columns].index(catalog.layout.key)
    with served.recommender.editing:
        live, (_, codes, _, text, lengths) = catalog.native.live(), catalog.native.cells(column)
    chosen = codes[live[values.choose(len(live), count, seed)]]
    is_text = catalog.layout.columns[column].kind == "text"
    keys = values.texts_at(text, lengths, chosen) if is_text else list(map(str, chosen.tolist()))
    return values.Sample(total=len(live), values=keys)


def _require_insider(request: Request, service: Service, model: str) -> None:
    if refusal := quoting_refusal(request, service, model):
        raise refusal
