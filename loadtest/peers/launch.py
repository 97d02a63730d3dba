"""Starts each peer in every setting that might be its best. Peers listen only on loopback."""

import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from embserve.loadgen.target import Target
from loadtest.harness import wrk
from loadtest.peers import environments
from loadtest.peers.engines import ENGINES, Spec
from loadtest.workloads.deployments import Sample

_HERE = Path(__file__).parent
VARIABLES = {
    "PYTHONPATH": str(_HERE.parents[1]),
    "OMP_NUM_THREADS": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for torch's large tensors.
}
_MOST_ROWS = 512
# The encoders, keyed by `binary`. Triton's settings share them, so each request is encoded once.
_FOR_TRITON = {binary: partial(Sample.for_triton, binary=binary) for binary in (False, True)}


@dataclass(frozen=True, eq=False)
class Contender:
    column: str
    setting: str
    server: wrk.Server
    encode: Callable[[Sample], wrk.Request]
    is_exact: bool = True  # Whether it computes in fp32.

    @property
    def target(self) -> Target:
        return Target("127.0.0.1", self.server.port, model=self.server.path.split("/")[3])


def route(model: str) -> str:
    return f"/v2/models/{model}/infer"


def triton(
    stack: ExitStack, python: Path, spec: Spec, grpc_port: int | None = None
) -> Iterator[Contender]:
    """Starts one Triton server, which has a model for each setting."""
    packages = environments.site_packages(python)
    wheel = packages / "pytriton" / "tritonserver"
    backend, repository = spec.folder / "backends" / "python", spec.folder / "repository"
    shutil.copytree(wheel / "backends" / "python", backend)
    stubs = wheel / "python_backend_stubs" / packages.parent.name.removeprefix("python")
    shutil.copy(stubs / "triton_python_backend_stub", backend)
    # A ranking request is a full batch by itself.
    settings = list(product(ENGINES, [False] if spec.top_k else [False, True]))
    for number, (engine, batching) in enumerate(settings):
        (repository / f"m{number}" / "1").mkdir(parents=True)
        shutil.copy(_HERE / "triton_model.py", repository / f"m{number}" / "1" / "model.py")
        (repository / f"m{number}" / "config.pbtxt").write_text(_config(spec, engine, batching))
    libraries = packages / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")
    variables = VARIABLES | {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        # Triton's Python backend uses the packages of the first Python on the PATH.
        "PATH": os.pathsep.join([str(python.parent), os.environ["PATH"]]),
    }
    command = [
        wheel / "bin" / "tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={backend.parent}",
        "--backend-config=python,shm-default-byte-size=8388608",
        *(f"--allow-{part}=false" for part in ("metrics", "sagemaker", "vertex-ai")),
        *(f"--allow-grpc={bool(grpc_port)}", "--grpc-address=127.0.0.1"),
        f"--grpc-port={grpc_port or 0}",
        "--disable-auto-complete-config",
        "--http-address=127.0.0.1",
        "--http-port",
    ]
    server = stack.enter_context(wrk.launched(command, "", variables))
    for (number, (engine, batching)), binary in product(enumerate(settings), (False, True)):
        setting = f"{engine}, {'' if batching else 'no '}batching, {'binary' if binary else 'JSON'}"
        model = replace(server, path=route(f"m{number}"))
        yield Contender("Triton", setting, model, _FOR_TRITON[binary])


def mosec(stack: ExitStack, python: Path, spec: Spec) -> Iterator[Contender]:
    servers = []
    for engine, batch in product(ENGINES, [1] if spec.top_k else [1, 16, 32]):
        command = [python, "-m", "loadtest.peers.mosec_server", spec.folder, engine, batch]
        command += [route("m"), "--address=127.0.0.1", "--log-level=error", "--port"]
        servers.append(stack.enter_context(wrk.launched(command, route("m"), VARIABLES)))
        batching = f"batches of up to {batch}" if batch > 1 else "no batching"
        yield Contender("mosec", f"{engine}, {batching}", servers[-1], Sample.for_mosec)
    # Stop the servers together, because each waits seconds for requests that wrk abandoned.
    for server in servers:
        stack.callback(server.process.terminate)


def fastapi(stack: ExitStack, python: Path, spec: Spec) -> Iterator[Contender]:
    command = [python, "-m", "loadtest.peers.fastapi_server", spec.folder, route("m")]
    server = stack.enter_context(wrk.launched(command, route("m"), VARIABLES))
    yield Contender("FastAPI", "FBGEMM and torch", server, Sample.for_fastapi)


LAUNCHERS = {"triton": triton, "mosec": mosec, "fastapi": fastapi}


def _config(spec: Spec, engine: str, batching: bool) -> str:
    index = 'output { name: "index" data_type: TYPE_INT64 dims: 1 }'
    return f"""
        backend: "python"
        max_batch_size: {_MOST_ROWS}
        input {{ name: "dense" data_type: TYPE_FP32 dims: {spec.dense} }}
        input {{ name: "ids" data_type: TYPE_INT32 dims: {sum(spec.lengths)} }}
        output {{ name: "probability" data_type: TYPE_FP32 dims: 1 }}
        {index if spec.top_k else ""}
        {"dynamic_batching {}" if batching else ""}
        instance_group {{ count: 1 kind: KIND_CPU }}
        parameters {{ key: "folder" value {{ string_value: "{spec.folder}" }} }}
        parameters {{ key: "engine" value {{ string_value: "{engine}" }} }}
    """
