"""Runs embserve with gates that pause its threads, so that tests don't depend on timing.

A gate is a file name in the folder `$GATES`. A test creates `NAME.armed`. The first thread to reach
the gate renames that file to `NAME.held`, and waits until the test deletes it.
"""

import ctypes
import os
import runpy
import signal
import threading
import time
from pathlib import Path

from embserve.runtime.executor import Executor
from embserve.serving.served import Served

GATES = Path(os.environ["GATES"])


def pass_gate(name):
    held = GATES / f"{name}.held"
    try:
        (GATES / f"{name}.armed").rename(held)
    except FileNotFoundError:
        return
    while held.exists():
        time.sleep(0.005)


def run_batch(executor, batch, run=Executor.run):
    if threading.current_thread().name == "embserve-worker" and executor.name == "slow":
        pass_gate("batch")
    return run(executor, batch)


def read_file(file, buffers, offset, read=os.preadv):
    if offset <= 1 << 30 < offset + len(buffers[0]):
        pass_gate("second_gibibyte")
    return read(file, buffers, offset)


def start(served, start=Served.start):
    if served.name == "slow":  # Its batches then go through Python, where a gate can hold them.
        served.engine.executor.runner.native = None
    start(served)


def hold_gil(*_):
    seconds = int((GATES / "gil").read_text())
    (GATES / "gil").unlink()
    ctypes.PyDLL(None).sleep(seconds)
    (GATES / "gil.released").touch()


signal.signal(signal.SIGUSR1, hold_gil)
Executor.run, Served.start, os.preadv = run_batch, start, read_file
runpy.run_module("embserve", run_name="__main__")
