"""The server's settings. Each is a flag of `embserve serve`, and an `EMBSERVE_*` variable."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ByteSize, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from embserve.limits import Limits


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="EMBSERVE_", env_ignore_empty=True, use_attribute_docstrings=True, frozen=True
    )

    repository: Path | None = None
    """A folder of models, or one model's folder."""
    demo: bool = False
    """Also serve `demo`, a tiny model trained on synthetic data."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    grpc_port: int | None = Field(None, ge=0, le=65535)
    """Also serve gRPC, on this port; 0 takes a free one. Needs the extra `grpc`."""
    http_workers: int | None = Field(None, ge=1, le=256)
    """Processes that speak HTTP and gRPC. By default 1 on up to four cores, and more on more."""

    versions: Literal["one", "all"] = "one"
    """Load only each model's pinned or highest version, or all of them."""
    watch: bool = False
    """Follow new models, new versions, pins and splits as they appear in the repository."""
    watch_seconds: float = Field(1, gt=0)
    """How often --watch checks the repository."""
    require: Annotated[tuple[str, ...], NoDecode] = ()
    """Let only this model decide readiness. Repeat the flag, or separate names with commas."""
    drain_seconds: float = Field(0, ge=0)
    """How long to keep answering after SIGTERM, while readiness fails."""

    admin_token: SecretStr | None = Field(None, min_length=1)
    """The bearer token for changing models, listing traces and seeing vocabulary entries."""
    api_key: SecretStr | None = Field(None, min_length=1)
    """A bearer token to require on every route except the server's health checks."""
    allow_anonymous: bool = False
    """Listen beyond loopback with no API key. Anyone who reaches the port can then read rows."""
    tls_cert: Path | None = None
    """A PEM certificate chain, to serve HTTPS."""
    tls_key: Path | None = None
    """The certificate's private key, in PEM and not encrypted."""

    device: str = Field("cpu", pattern=r"^(cpu|auto|cuda(:\d+)?)$")
    """cpu, cuda, cuda:N, or auto for a GPU if there is a usable one."""
    threads: int | None = Field(None, ge=1)
    """Compute threads. By default, as many as the CPU quota and the affinity mask allow."""
    dense_dtype: Literal["fp32", "bf16", "int8"] = "fp32"
    """bf16 and int8 are faster and less exact in linear layers. bf16 needs AVX512-BF16."""
    table_memory: Literal["copy", "mmap"] = "copy"
    """Copy tables into huge pages, or memory-map them to exceed RAM or to share memory."""
    gpu_table_bytes: ByteSize | None = None
    """GPU memory for each model's tables; the rest stay on the host. By default, what fits."""

    ray: str | None = Field(None, pattern=r"^(auto|[^/]+:\d{1,5})$")
    """Keep large tables on a Ray cluster: its head's HOST:PORT, or auto. Needs --shards."""
    shards: int | None = Field(None, ge=1, le=1024)
    """How many shards to split the large tables across."""
    replicas: int = Field(1, ge=1, le=64)
    """How many copies of each shard run. With two or more, requests survive the loss of one."""
    shard_min_bytes: ByteSize = ByteSize(64 << 20)
    """Tables smaller than this stay on the front end."""
    shard_cpus: float = Field(0.25, ge=0.001, allow_inf_nan=False)
    """The CPUs that Ray reserves for each copy of a shard. A shard may use more."""
    shard_timeout_seconds: float = Field(2, gt=0, le=3600)
    """How long a shard may take to answer."""
    shard_start_seconds: float = Field(120, gt=0, le=86_400)
    """How long Ray may take to place the shards, and again to start them."""

    max_body_bytes: ByteSize = Field(ByteSize(64 << 20), ge=1)
    """The largest body, after decompression."""
    max_inflight_bytes: ByteSize = Field(ByteSize(512 << 20), ge=1)
    """The most bytes of bodies, outputs and unsent replies to hold; each model may use half."""
    max_rows: int = Field(Limits.max_rows, ge=1, le=1 << 30)
    """The most rows in a request."""
    max_ids: int = Field(Limits.max_ids, ge=1, le=1 << 40)
    """The most ids in a request."""
    max_lookup_bytes: ByteSize = Field(ByteSize(Limits.max_lookup_bytes), ge=1)
    """The most bytes of embeddings that a request may ask for."""
    max_json_depth: int = Field(Limits.max_json_depth, ge=4, le=1000)
    """The deepest nesting in a body."""
    max_batch_rows: int = Field(Limits.max_batch_rows, ge=1, le=1 << 30)
    """The most rows that run at once; a larger request runs in pieces."""
    max_batch_ids: int = Field(Limits.max_batch_ids, ge=1, le=1 << 40)
    """The most ids that run at once, unless one row has more."""
    max_queue_rows: int = Field(Limits.max_queue_rows, ge=1, le=1 << 40)
    """The most rows that wait for each model."""
    max_queue_ids: int = Field(Limits.max_queue_ids, ge=1, le=1 << 40)
    """The most ids that wait for each model."""
    max_queue_seconds: float = Field(1, gt=0)
    """The longest that a request should wait for a worker. Requests beyond that are refused."""
    max_open_requests: int = Field(4096, ge=1)
    """The most requests under way for each model."""
    transfer_seconds: float = Field(30, gt=0)
    """How long a request may take to arrive, and a reply to be read."""
    idle_seconds: float = Field(75, gt=0)
    """How long a connection may stay open between requests."""
    max_connection_seconds: float = Field(600, ge=0, allow_inf_nan=False)
    """Ask callers to reconnect after this long, so that they reach new replicas; 0 never does."""

    log_level: Literal["debug", "info", "warning", "error", "critical"] = "info"
    """The lowest severity to log."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """JSON lines or readable text; auto gives text on a terminal."""
    access_log: bool = False
    """Log every request."""
    trace_count: int = Field(1024, ge=0)
    """How many finished traces to keep."""
    trace_seconds: float = Field(600, gt=0)
    """How long to keep a finished trace."""
    slow_seconds: float = Field(0.1, ge=0)
    """Traces of requests this slow are kept for longer, like those of failed requests."""
    feedback_bytes: ByteSize = ByteSize(32 << 20)
    """Memory for predictions that wait for feedback; 0 keeps none."""
    feedback_seconds: float = Field(3600, gt=0)
    """How long a prediction waits for feedback."""
    quality_window_seconds: float = Field(3600, gt=0)
    """The length of the sliding window of live quality."""

    log_predictions: Path | None = None
    """Write each reply's inputs and outputs, and feedback, as Parquet files in this folder."""
    log_sample: float = Field(1, ge=0, le=1)
    """The share of requests whose predictions are logged."""
    log_omit: Annotated[tuple[str, ...], NoDecode] = ()
    """Leave this input out of the log. Repeat the flag, or separate names with commas."""
    log_flush_seconds: float = Field(30, ge=0.01, le=86_400)
    """How soon a prediction or feedback is in a whole file."""
    log_max_bytes: ByteSize | None = Field(None, ge=1)
    """Remove the prediction log's oldest files beyond this size. By default, remove none."""
    log_queue_bytes: ByteSize = Field(ByteSize(128 << 20), ge=1, le=1 << 30)
    """Memory for predictions that wait for the disk. Those beyond it are dropped and counted."""

    @field_validator("require", "log_omit", mode="before")
    @classmethod
    def _split_names(cls, given: str | Iterable[str]) -> list[str]:
        joined = given if isinstance(given, str) else ",".join(given)
        return [name for part in joined.split(",") if (name := part.strip())]

    @property
    def serves_only_demo(self) -> bool:
        return self.demo and self.repository is None

    def limits(self) -> Limits:
        return Limits(**{field.name: int(getattr(self, field.name)) for field in fields(Limits)})
