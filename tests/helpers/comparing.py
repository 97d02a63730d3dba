"""Writes small prediction logs by hand, and runs `embserve compare` on them in this process."""

import json
from datetime import timedelta

import pyarrow as pa

from loadtest.workloads.experiments import MODEL, START, write
from tests.helpers.operating import command


def reply(request_id, version=1, rows=2, day=0, **columns):
    """Returns a reply's rows, for the items m0, m1 and so on."""
    shared = {"request_id": request_id, "time": START + timedelta(days=day), "model": MODEL}
    return [
        shared | {"version": str(version), "position": place, "item": f"m{place}"} | columns
        for place in range(rows)
    ]


def event(request_id, row, label=1.0, weight=1.0):
    """A number names a row by its position, and a string by its item."""
    position, item = (None, row) if isinstance(row, str) else (row, None)
    named = {"request_id": request_id, "position": position, "item": item}
    return named | {"time": START, "label": label, "weight": weight}


def write_rows(folder, rows, events=()):
    return write(folder, *(_table(records) if records else None for records in (rows, events)))


def compared(folder, *flags, model=MODEL):
    """Returns the command's JSON, which must hold no NaN or infinity."""
    text = command("compare", folder, "--model", model, "--json", "-", *flags)
    return json.loads(text, parse_constant=lambda constant: 1 / 0)


def _table(records):
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: [record.get(name) for record in records] for name in names})
