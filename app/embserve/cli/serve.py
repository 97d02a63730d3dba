"""`embserve serve`. Its flags come from `Settings`, so each is also an environment variable."""

import os
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import ByteSize, SecretStr, ValidationError
from pydantic.fields import FieldInfo

from embserve.errors import EmbserveError
from embserve.settings import Settings

if TYPE_CHECKING:
    from embserve.serving.service import Service

_METAVARS = {ByteSize: "SIZE", str: "TEXT", SecretStr: "SECRET", Path: "FILE"}
# An empty variable counts as unset. For these settings, that would silently turn security off.
_PROTECTIONS = ("api_key", "tls_cert", "tls_key")


def serve(**flags: Any) -> None:
    """Serve models over HTTP and gRPC. Each flag is also a variable, such as EMBSERVE_PORT."""
    for variable, value in os.environ.items():
        name = variable.lower().removeprefix("embserve_")
        if name in _PROTECTIONS and name != variable.lower() and not value and not flags[name]:
            raise EmbserveError(
                f"{variable} is set but empty, as when a secret is missing: give it a value, or "
                f"unset it to serve without {_flag(name)}"
            )
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problems = (
            f"{_flag(str(problem['loc'][0]))}: {problem['msg']}" for problem in error.errors()
        )
        raise EmbserveError("; ".join(problems)) from error

    from embserve import launch
    from embserve.telemetry import log

    log.start(settings.log_level, settings.log_format)
    try:
        launch.serve(settings, _announce)
    finally:
        log.flush()


def _announce(url: str, grpc_address: str | None, service: "Service") -> None:
    from embserve.protocol.metadata import curl_line

    served = {name: m.default for name, m in service.repository.models.items() if m.default}
    lines = [f"Serving {', '.join(served) or 'no model'} at {url}"]
    if grpc_address:
        lines[0] += f", and over gRPC at {grpc_address}"
    if "demo" in served and service.repository.is_built_in("demo"):
        lines += ["Try:", curl_line(url, "demo", served["demo"].engine.manifest)]
    print("\n".join(lines), flush=True)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parameter(name: str, field: FieldInfo) -> Parameter:
    """Returns a setting's flag. Its value stays a string, which pydantic parses like a variable."""
    kinds = get_args(field.annotation) or (field.annotation,)
    default = field.default
    shown = default.human_readable() if isinstance(default, ByteSize) else str(default)
    annotation: Any
    if name == "repository":
        annotation = Annotated[Path | None, typer.Argument(help=field.description)]
    elif get_origin(field.annotation) is tuple:
        option = typer.Option(_flag(name), help=field.description, metavar="NAME")
        annotation = Annotated[list[str] | None, option]
    elif field.annotation is bool:
        switch = f"{_flag(name)}/{_flag('no_' + name)}"
        annotation = Annotated[bool | None, typer.Option(switch, help=field.description)]
    else:
        is_choice = get_origin(field.annotation) is Literal
        metavar = "|".join(kinds) if is_choice else _METAVARS.get(kinds[0], "N")
        metavar = "DIR" if name == "log_predictions" else metavar
        option = typer.Option(
            _flag(name),
            help=field.description,
            metavar=metavar,
            show_default=default is not None and shown,
        )
        annotation = Annotated[str | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_PARAMETERS = [_parameter(name, field) for name, field in Settings.model_fields.items()]
serve.__signature__ = Signature(_PARAMETERS)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
