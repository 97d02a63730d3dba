"""Copies the demo as several versions, and reads a prediction log as its users would."""

import shutil

import pyarrow.parquet as pq

from embserve.storage.split import Split, write_split
from tests.helpers.server import wait_until
from tests.helpers.tools import ROOT

DEMO = ROOT / "models" / "demo"


def demo_versions(model, count=2):
    for number in range(1, count + 1):
        shutil.copytree(DEMO / "1", model / str(number))
    shutil.copytree(DEMO / "catalog", model / "catalog")
    return model


def put_split(model, shares, by="user"):
    """Writes a split without the command's checks, which load every version."""
    write_split(model, Split.new(model.name, shares, by))


def ask(user="u1", items=("m1", "m2"), **more):
    return {"context": {"user": user}, "instances": [{"item": item} for item in items], **more}


def version_of(reply):
    assert reply.status == 200, reply.body
    return reply.headers["x-model-version"]


def send_feedback(server, request_id, **what):
    return server.request("POST", "/v1/feedback", {"request_id": request_id, **what})


def rows_in(folder):
    """Returns the rows of every file. Each file is read alone, so each must be whole."""
    return [row for path in sorted(folder.iterdir()) for row in pq.read_table(path).to_pylist()]


def await_rows(folder, count):
    wait_until(lambda: len(rows_in(folder)) >= count)
    return rows_in(folder)
