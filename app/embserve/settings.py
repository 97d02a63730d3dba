"""The server's settings. Each is a flag of `embserve serve`, and an `EMBSERVE_*` variable."""

from dataclasses import fields
from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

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

    device: str = Field("cpu", pattern=r"^(cpu|auto|cuda(:\d+)?)$")
    """cpu, cuda, cuda:N, or auto for a GPU if there is a usable one."""
    threads: int | None = Field(None, ge=1)
    """Compute threads. By default, as many as the CPU quota and the affinity mask allow."""
    table_memory: Literal["copy", "mmap"] = "copy"
    """Copy tables into huge pages, or map them: for more than fits in RAM, or to share."""
    gpu_table_bytes: ByteSize | None = None
    """GPU memory for each model's tables; the rest stay on the host. By default, what fits."""

    max_body_bytes: ByteSize = Field(ByteSize(64 << 20), ge=1)
    """The largest body, after decompression."""
    max_inflight_bytes: ByteSize = Field(ByteSize(512 << 20), ge=1)
    """The most body bytes that all open requests may hold."""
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

    log_level: Literal["debug", "info", "warning", "error", "critical"] = "info"
    """The least severe records to log."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """JSON lines or readable text; auto gives text on a terminal."""
    access_log: bool = False
    """Log every request."""
    trace_count: int = Field(1024, ge=0)
    """How many finished traces to keep."""
    trace_seconds: float = Field(600, gt=0)
    """How long to keep a finished trace."""
    slow_seconds: float = Field(0.1, ge=0)
    """A request this slow has its trace kept for longer, as a failed one has."""
    feedback_bytes: ByteSize = ByteSize(32 << 20)
    """Memory for predictions that wait for feedback; 0 keeps none."""
    feedback_seconds: float = Field(3600, gt=0)
    """How long a prediction waits for feedback."""
    quality_window_seconds: float = Field(3600, gt=0)
    """The length of the sliding window of live quality."""

    def limits(self) -> Limits:
        return Limits(**{field.name: int(getattr(self, field.name)) for field in fields(Limits)})
