"""`embserve loadtest`. Most flags come from `Scenario`, so a scenario file can also set them."""

import signal
import sys
from inspect import Parameter, signature
from pathlib import Path
from threading import Event
from typing import Annotated, Any, get_origin

import typer

from embserve.cli.outputs import STANDARD_OUTPUT, require_writable, write
from embserve.loadgen import scenario as scenarios
from embserve.loadgen.scenario import USUAL_BAG, Scenario, flag

_THRESHOLD_MISSED, _INTERRUPTED = 3, 130
# `--help` groups the flags into panels. Each key is the `Scenario` field that starts a panel.
_PANELS = {"model": "Server", "requests": "Requests", "rate": "Load", "max_p50": "Thresholds"}
_METAVARS = {
    "NAME": ("model", "output"),
    "INPUT": ("shared",),
    "PATH": ("requests",),
    "JSON": ("recommend_with",),
    "uniform|zipf": ("ids",),
    "[INPUT=]N": ("bag_length", "id_count"),
    "MS": ("sla_p99", "max_p50", "max_p99"),
    "SECONDS": ("duration", "warmup", "timeout"),
}
_SHOWN_DEFAULTS = {"batch": 1, "bag_length": USUAL_BAG.low}


def _option(name: str, metavar: str | None, panel: str, text: str | None, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, rich_help_panel=panel, help=text, **more)


def loadtest(
    url: Annotated[str, typer.Argument(help="The server, such as http://127.0.0.1:8000.")],
    *,
    scenario_file: Annotated[
        Path | None,
        _option("--scenario", "FILE", "Files", "A TOML file of flags. Other flags override it."),
    ] = None,
    json_file: Annotated[
        Path | None, _option("--json", "FILE", "Files", "Write the results as JSON; - prints them.")
    ] = None,
    report_file: Annotated[
        Path | None, _option("--report", "FILE", "Files", "Write the results as an HTML page.")
    ] = None,
    input_data_file: Annotated[
        Path | None,
        _option("--input-data", "FILE", "Files", "Only write the requests, for perf_analyzer."),
    ] = None,
    api_key: Annotated[
        str | None,
        _option("--api-key", "KEY", "Server", "Sent as a bearer token.", envvar="EMBSERVE_API_KEY"),
    ] = None,
    admin_token: Annotated[
        str | None,
        _option(
            "--admin-token",
            "TOKEN",
            "Server",
            "Lets the tester draw from the model's vocabularies.",
            envvar="EMBSERVE_ADMIN_TOKEN",
        ),
    ] = None,
    model_folder: Annotated[
        Path | None,
        _option("--model-folder", "FOLDER", "Files", "Read vocabulary entries from this model."),
    ] = None,
    headers: Annotated[
        list[str] | None, _option("--header", "'NAME: VALUE'", "Server", "Sent with each request.")
    ] = None,
    ca_file: Annotated[
        Path | None, _option("--ca-file", "FILE", "Server", "The certificates to trust, for https.")
    ] = None,
    insecure: Annotated[
        bool, _option("--insecure", None, "Server", "Don't check the server's certificate.")
    ] = False,
    **flags: Any,
) -> None:
    """Measure a server's latency and throughput. Exits with 3 if a threshold is missed."""
    from embserve.loadgen import console, run, wording
    from embserve.loadgen.target import locate
    from embserve.loadgen.vocabularies import Vocabularies

    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    scenario = scenarios.build(scenario_file, given)
    lines = [f"Authorization: Bearer {api_key}"] * bool(api_key) + (headers or [])
    target = locate(
        url, scenario.model, scenario.model_version, scenario.timeout, lines, ca_file, insecure
    )
    vocabularies = Vocabularies(target, admin_token, model_folder)
    require_writable([json_file, report_file, input_data_file], [scenario_file, scenario.requests])
    if input_data_file:
        text, warnings = run.input_data(target, scenario, vocabularies)
        sys.stderr.writelines(f"warning: {warning}\n" for warning in warnings)
        write(input_data_file, text)
        return

    test = run.LoadTest(target, scenario, vocabularies)
    stop, progress = Event(), console.Progress(sys.stderr)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    results = test.run(stop, progress)
    progress.clear()
    is_output_taken = STANDARD_OUTPUT in (json_file, report_file)
    print(console.summary(results), file=sys.stderr if is_output_taken else sys.stdout)
    if json_file:
        write(json_file, results.as_json(wording.headline(results)))
    if report_file:
        from embserve.loadgen.report import page

        write(report_file, page(results))
    if results.interrupted or results.failures:
        raise typer.Exit(_INTERRUPTED if results.interrupted else _THRESHOLD_MISSED)


def _scenario_parameters() -> list[Parameter]:
    """Returns a flag for each `Scenario` field. Values stay strings, for pydantic to parse."""
    metavars = {name: metavar for metavar, names in _METAVARS.items() for name in names}
    parameters, panel = [], ""
    for name, field in Scenario.model_fields.items():
        panel = _PANELS.get(name, panel)
        kind: Any = list[str] if get_origin(field.annotation) in (list, dict) else str
        names, metavar = flag(name), metavars.get(name, "N")
        if field.annotation in (bool, bool | None):
            kind, names = bool, f"{flag(name)}/{flag('no_' + name)}"
        default = None if field.is_required() else _SHOWN_DEFAULTS.get(name, field.default)
        shown = bool(default) and str(default)
        option = _option(
            names, None if kind is bool else metavar, panel, field.description, show_default=shown
        )
        annotation = Annotated[kind | None, option]
        parameters.append(
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    return parameters


_URL, *_OWN, _ = signature(loadtest).parameters.values()
_PARAMETERS = [_URL, *_scenario_parameters(), *_OWN]
loadtest.__signature__ = signature(loadtest).replace(parameters=_PARAMETERS)  # type: ignore[attr-defined]
loadtest.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
