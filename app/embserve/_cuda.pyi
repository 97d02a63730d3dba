def why_no_device() -> str: ...
def why_unusable(device: int, /) -> str: ...
def create_stream(device: int, /) -> int: ...

class DevicePlan:
    def __init__(self, packed: bytes, on_device: int, device: int, /) -> None: ...
    def lookup(
        self,
        batch: int,
        slots: int,
        ids: int,
        wide_ids: bool,
        id_count: int,
        offsets: int,
        wide_offsets: bool,
        weights: int,
        out: int,
        out_stride: int,
        stream: int,
        wait: bool,
        status: int,
        /,
    ) -> int: ...
