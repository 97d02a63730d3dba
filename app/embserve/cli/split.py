"""`embserve split`, which divides a model's traffic among its versions."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from embserve.errors import ModelError, as_model_error, suggest

if TYPE_CHECKING:
    from embserve.model.manifest import Manifest
    from embserve.storage.split import Split

HOW_SERVERS_FOLLOW = (
    "Servers with --watch follow by themselves; others at their next load or start."
)
_SHARE = re.compile(r"([0-9]{1,18})=([0-9]+\.?[0-9]*|\.[0-9]+)%?")


def split(
    model: Annotated[Path, typer.Argument(help="A model's folder.")],
    shares: Annotated[
        list[str] | None,
        typer.Argument(metavar="VERSION=PERCENT...", help="Such as 1=90 2=10.", show_default=False),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="INPUT", help="Keep each value of this input on one version."),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="End the split.")] = False,
) -> None:
    """Divide a model's traffic among its versions, to find out which is better."""
    from embserve.storage import version_folder
    from embserve.storage.split import Split, write_split
    from embserve.storage.survey import as_utf8

    if clear == bool(shares) or (clear and by):
        raise ModelError("give each version's share, as in 1=90 2=10, or else pass only --clear")
    version_folder.require_versions(model)
    if shares:
        with as_model_error():
            new = Split.new(as_utf8(model.resolve().name), _parsed(shares), by)
        _check(model, new)
        write_split(model, new)
        print(f"{model} is split {new}")
        if not by:
            print("Each request is drawn by itself. To keep a user on one version, add --by INPUT.")
    else:
        write_split(model, None)
        print(
            f"{model} is not split; version {version_folder.served_version(model).name} takes all"
        )
    print(HOW_SERVERS_FOLLOW)


def _parsed(shares: list[str]) -> dict[int, float]:
    parsed = {}
    for share in shares:
        if not (found := _SHARE.fullmatch(share)):
            raise ModelError(f"{share[:40]!r} is not VERSION=PERCENT, as in 2=10")
        if (version := int(found[1])) in parsed:
            raise ModelError(f"version {version} is named twice: give it one share")
        parsed[version] = float(found[2])
    return parsed


def _check(model: Path, new: "Split") -> None:
    from embserve.protocol.compatibility import why_not_alike
    from embserve.runtime.loader import load
    from embserve.storage import version_folder
    from embserve.storage.survey import Survey

    known = version_folder.versions(model)
    for version in new.shares.keys() - known:
        raise ModelError(f"{model} has no version {version}, only {', '.join(map(str, known))}")
    arms = {version: version_folder.read_manifest(model / str(version)) for version in new.shares}
    for version, manifest in arms.items():
        if new.by is not None:
            _check_unit(version, manifest, new.by)
        if why := why_not_alike(version, arms):
            raise ModelError(why)
    survey = Survey.of(model)
    breaking = survey.breaking(lambda _: True)
    if arms.keys() <= breaking.keys():
        first = min(arms)
        raise ModelError(f"version {first} waits, because {breaking[first]}: pin it first")
    for version in arms:
        load(model / str(version), table_memory="mmap")


def _check_unit(version: int, manifest: "Manifest", by: str) -> None:
    from embserve.protocol.compatibility import context_of

    sent = {spec.name: spec for spec in context_of(manifest)}
    if by not in sent:
        raise ModelError(f"requests to version {version} have no input {by!r}; {suggest(by, sent)}")
    if not sent[by].sent_as.startswith(("INT", "BYTES")):
        raise ModelError(f"--by needs an input of ids or text, but {by!r} is {sent[by].sent_as}")
