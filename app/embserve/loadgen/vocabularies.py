"""Gets samples of a model's vocabularies and catalog keys, from its server or from its folder."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlencode

from pydantic import BaseModel, Field

from embserve.errors import EmbserveError
from embserve.loadgen.readings import read_host
from embserve.loadgen.target import Target

Listing = Literal["inputs", "context"]

_MOST_VALUES = 1_000_000  # The server gives no larger sample.
_LEAST_SECONDS_FOR_A_SAMPLE = 120
# Only the message tells a server that has no admin token from one that wants its token.
_HAS_NO_ADMIN_TOKEN = b"started without --admin-token"
_USE_THE_SERVED_FOLDER = (
    "set --model-folder to the folder that the server loaded, or use --admin-token instead"
)


class Domain(BaseModel):
    kind: str
    count: int = Field(ge=0)
    boundaries: list[float] = []
    names_items: bool = False


class Domains(BaseModel):
    inputs: dict[str, Domain] = {}
    context: dict[str, Domain] = {}
    items: int | None = None
    key: str | None = None


class Sample(NamedTuple):
    total: int
    values: list[str]  # They are distinct, and in random order.


@dataclass(frozen=True)
class Vocabularies:
    target: Target
    admin_token: str | None = field(default=None, repr=False)
    folder: Path | None = None

    def domains(self) -> Domains:
        """Returns no domains if the server lacks the route, as other servers do."""
        with suppress(ValueError):
            return Domains.model_validate_json(
                self.target.ask(f"{self.target.model_path}/values")[1]
            )
        return Domains()

    def entries(
        self, listing: Listing, name: str, domain: Domain, count: int, seed: int
    ) -> Sample | None:
        """Returns None if the server hides the entries, or if there are none."""
        if self.folder:
            version = read_host(self.target)[0]
            return _stored_entries(self.folder, version, listing, name, domain, count, seed)
        return self._sample("vocabulary", count, seed=seed, input=name, of=listing)

    def keys(self, count: int, seed: int) -> Sample | None:
        return self._sample("keys", count, seed=seed)

    def _sample(self, kind: str, count: int, **query: Any) -> Sample | None:
        target = replace(self.target, timeout=max(self.target.timeout, _LEAST_SECONDS_FOR_A_SAMPLE))
        path = f"{target.model_path}/values/{kind}"
        asked = f"{path}?{urlencode(query | {'count': min(count, _MOST_VALUES)})}"
        status, content = target.ask(asked)
        if status in (401, 403):
            if not self.admin_token or _HAS_NO_ADMIN_TOKEN in content:
                return None
            # The token goes only to a route that has asked for it.
            status, content = target.with_token(self.admin_token).ask(asked)
        if status != 200:
            raise target.refusal(path, status, content, "check --admin-token")
        found = json.loads(content)
        return Sample(found["total"], found["values"]) if found["values"] else None


def _stored_entries(
    folder: Path,
    version: str | None,
    listing: Listing,
    name: str,
    domain: Domain,
    count: int,
    seed: int,
) -> Sample | None:
    # These modules import torch, which only a test with --model-folder should wait for.
    from embserve.model.preprocessing import Vocabulary
    from embserve.protocol import values
    from embserve.storage import version_folder, vocabulary_file

    has_version = version and (folder / version).is_dir()
    stored = version_folder.served_version(folder / str(version) if has_version else folder)
    if version not in (None, stored.name):
        raise EmbserveError(
            f"the server runs version {version}, which {folder} doesn't hold: "
            f"{_USE_THE_SERVED_FOLDER}"
        )
    found = values.raw_inputs(version_folder.read_manifest(stored), listing).get(name)
    if not (found and isinstance(about := found[1].raw, Vocabulary)):
        raise EmbserveError(f"{stored} has no vocabulary for {name!r}: check --model-folder")
    # Both counts are those at import, so the keys that updates have added change neither.
    if about.entries != domain.count:
        raise EmbserveError(
            f"{stored} has {about.entries:,} entries for {name!r}, but the server loaded "
            f"{domain.count:,}: {_USE_THE_SERVED_FOLDER}"
        )
    vocabulary = vocabulary_file.read_vocabulary(stored / found[0] / about.file, about)
    sample = values.sample_entries(vocabulary, count, seed)
    return Sample(sample.total, sample.values) if sample.values else None
