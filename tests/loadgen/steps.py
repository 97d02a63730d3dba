"""Steps whose figures a test chooses, so that no test depends on the machine's speed."""

import numpy as np

from embserve.loadgen.recorder import Recorder
from embserve.loadgen.results import GeneratorHealth

HEALTHY = GeneratorHealth(limited=False, busy=0, late_p99_ms=0, connections=1)


def step_of(latencies, load, seconds=1, errors=None):
    """Returns a step with these latencies, as if the requests had been due at even intervals."""
    recorder = Recorder(seconds)
    recorder.start, recorder.end = 0, seconds
    for due, latency in zip(np.linspace(0, seconds, len(latencies), False), latencies, strict=True):
        recorder.answer(due, due + latency)
    for kind, count in (errors or {}).items():
        recorder.error(0, kind, "", count=count)
    return recorder.step(load, HEALTHY)
