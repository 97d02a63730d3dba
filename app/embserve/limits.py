"""The default size limits, for code that may not import `Settings`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """How large a request, a batch and a queue may be. `Settings` documents each field."""

    max_rows: int = 65_536
    max_ids: int = 4_194_304
    max_lookup_bytes: int = 1 << 30
    max_json_depth: int = 32
    max_batch_rows: int = 512
    max_batch_ids: int = 262_144
    max_queue_rows: int = 131_072
    max_queue_ids: int = 16_777_216
