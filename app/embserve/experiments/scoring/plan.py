"""Matches a source's columns to a model, and decides the result's columns, before any row runs."""

from dataclasses import dataclass

import pyarrow as pa

from embserve.catalog.source.table import find_column
from embserve.errors import EmbserveError
from embserve.experiments.scoring.questions import Question
from embserve.experiments.scoring.sources.blocks import Source, Wanted, reading
from embserve.experiments.scoring.task import Task
from embserve.runtime.decode.table.fields import find_columns
from embserve.runtime.decode.table.values import Kind

ERROR, KEPT = "error", "kept."


@dataclass(frozen=True)
class Plan:
    columns: dict[str, str]  # Maps a field to its column in a block.
    labels: dict[str, str]  # Maps a field to the name by which the user knows that column.
    separators: dict[str, str]  # Maps a field to the separator that splits its text.
    wanted: Wanted
    schema: pa.Schema  # The kept columns, then the results, and then perhaps `error`.
    notes: list[str]  # What the user should know about the choices above.


def plan_for(task: Task, question: Question, source: Source) -> Plan:
    results = question.results
    if task.skip_errors:
        if ERROR in results.names:
            raise EmbserveError(f"--on-error skip needs the name {ERROR!r}, which an output has")
        results = results.append(pa.field(ERROR, pa.string()))
    with reading(task.file):
        kept = _kept(task, source)
        columns, separators = _columns(task, question, source, kept)
    notes = _notes(task, question, columns) if source.names is not None else []
    lists = [own for name, own in columns.items() if question.fields[name].takes_lists]
    keys = [name for name in columns if question.fields[name].kind is Kind.KEY]
    hashed = [columns[name] for name in keys if name not in question.knows]
    renamed = []
    for own in kept:
        name = own.name
        while name in results.names or (name != own.name and name in kept.names):
            name = KEPT + name
        if name != own.name:
            notes.append(
                f"The kept column {own.name!r} is named {name!r}, as a result has its name"
            )
        renamed.append(pa.field(name, own.type))
    return Plan(
        columns,
        {field: source.prefix + columns.get(field, field) for field in question.fields},
        separators,
        Wanted(list(columns.values()), lists, hashed, kept, question.most_rows),
        pa.schema([*renamed, *results]),
        notes,
    )


def _kept(task: Task, source: Source) -> pa.Schema:
    known = source.keepable
    if source.names is None:  # An empty source may have no header to check the names against.
        absent = [name for name in dict.fromkeys(task.keep) if name not in known.names]
        known = pa.schema([*known, *(pa.field(name, pa.string()) for name in absent)])
    names = dict.fromkeys(find_column(name, known.names, "--keep") for name in task.keep)
    return pa.schema(known.field(name) for name in names)


def _columns(
    task: Task, question: Question, source: Source, kept: pa.Schema
) -> tuple[dict[str, str], dict[str, str]]:
    if source.names is None:
        return {}, {}
    columns = find_columns(
        question.fields,
        list(dict.fromkeys(source.names)),
        has_items=task.recommend is not None,
        key=question.key,
        deliberate=[name.removeprefix(source.prefix) for name in kept.names],
        remedy="name it with --keep",
    )
    split = {find_column(name, list(columns), "--list"): own for name, own in task.lists.items()}
    return columns, split


def _notes(task: Task, question: Question, columns: dict[str, str]) -> list[str]:
    inputs = [own for own in question.fields.values() if own.is_input]
    absent = [
        own for own in inputs if own.name not in columns and own.spec and not own.spec.optional
    ]
    is_joined = task.recommend is not None or question.key in columns
    joined = [own.name for own in absent if is_joined and own.in_catalog]
    shared = [own.name for own in inputs if own.in_catalog and own.name in columns]
    found = {
        "These inputs have no column, and take their defaults": [
            own.name for own in absent if own.name not in joined
        ],
        "These inputs have no column, and come from the catalog": joined,
        "Where a row's context has these inputs, they replace every item's own": (
            shared if task.recommend else []
        ),
    }
    return [f"{note}: {', '.join(names)}" for note, names in found.items() if names]
