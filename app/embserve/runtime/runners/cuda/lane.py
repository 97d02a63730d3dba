"""A lane is what one batch at a time needs on a GPU: a stream, buffers, and CUDA graphs."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch

if TYPE_CHECKING:
    from embserve import _cuda

T = TypeVar("T")
_ALIGNMENT = 64
# A pool never shrinks, and a longer sequence seldom fits in what shorter ones have left there.
MOST_POOL_BYTES = 512 << 20

# Torch keeps a cuBLAS workspace of up to 32 MiB for every stream that it has seen, so streams are
# reused. They aren't from torch's own pool, whose streams a caller may be using too.
_idle_streams: "defaultdict[int, deque[_cuda.Stream]]" = defaultdict(deque)


@dataclass(frozen=True)
class Buffers:
    """Room for a merged batch on the host and on the device, and for the lookup's result."""

    host: torch.Tensor
    device: torch.Tensor
    pooled: torch.Tensor

    def holds(self, merged_bytes: int, pooled_floats: int) -> bool:
        return merged_bytes <= self.host.numel() and pooled_floats <= self.pooled.numel()


class Lane:
    """One thread uses a lane at a time. Lanes share nothing, so their batches overlap."""

    def __init__(self, device: torch.device) -> None:
        from embserve import _cuda

        self._device = device
        try:
            self.stream = _idle_streams[device.index].pop()
        except IndexError:
            self.stream = _cuda.Stream(device.index)
        self._torch_stream = torch.cuda.ExternalStream(self.stream.handle, device)
        self._outputs = _pinned(0)
        # A lane's graphs never run at once, so their intermediate values share one pool of memory.
        self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0
        self._pool_holds: list[tuple[int, int]] = []
        weakref.finalize(self, _release, device.index, self.stream, self._pool_holds).atexit = False

    @property
    def has_room_for_graphs(self) -> bool:
        return self._pool_bytes < MOST_POOL_BYTES

    def renew_pool(self) -> None:
        """Gives the graphs' memory back to torch. None of the lane's graphs may run again."""
        while self._pool_holds:
            torch._C._cuda_releasePool(self._device.index, self._pool_holds.pop())
        self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes torch queue its operations on this lane's stream."""
        with torch.inference_mode(), torch.cuda.stream(self._torch_stream):
            yield

    def allocate(self, merged_bytes: int, pooled_floats: int) -> Buffers:
        with self.current():
            return Buffers(
                _pinned(merged_bytes),
                torch.zeros(merged_bytes, dtype=torch.uint8, device=self._device),
                torch.zeros(pooled_floats, dtype=torch.float32, device=self._device),
            )

    def download(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Queues copies of contiguous tensors to the host. The next batch overwrites them."""
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        if sum(sizes) > self._outputs.numel():
            # Earlier graphs keep the old memory. Doubling it bounds what they keep.
            self._outputs = _pinned(1 << (sum(sizes) - 1).bit_length())
        copies, start = [], 0
        for tensor, size in zip(tensors, sizes, strict=True):
            room = self._outputs[start : start + tensor.nbytes]
            self.stream.copy(room.data_ptr(), tensor.data_ptr(), tensor.nbytes)
            copies.append(room.view(tensor.dtype).view(tensor.shape))
            start += size
        return copies

    def capture(self, enqueue: Callable[[], T]) -> tuple["_cuda.Graph", T]:
        """Records what `enqueue` queues, and runs none of it. Raises if it waits for the GPU.

        This thread must have just run the same work, so that cuBLAS and cuDNN are set up.
        `torch.cuda.CUDAGraph` would not do here: it can't recover from a capture that fails, and no
        other thread may capture or free a graph beside it.
        """
        index = self._device.index
        reserved = torch.cuda.memory_reserved(index)
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, self._pool)
        self._pool_holds.append(self._pool)
        try:
            self.stream.begin_capture()
            try:
                result = enqueue()
            finally:
                graph = self.stream.end_capture()
        finally:
            torch._C._cuda_endAllocateToPool(index, self._pool)
            # This may count what other lanes reserved meanwhile, which errs on the safe side.
            self._pool_bytes += max(0, torch.cuda.memory_reserved(index) - reserved)
            # Beginning took a hold on the pool. The first hold keeps it for as long as the lane.
            while self._pool_holds[1:]:
                torch._C._cuda_releasePool(index, self._pool_holds.pop())
        return graph, result


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(max(size, _ALIGNMENT), dtype=torch.uint8, device="cpu", pin_memory=True)


def _release(index: int, stream: "_cuda.Stream", pool_holds: list[tuple[int, int]]) -> None:
    for pool in pool_holds:
        torch._C._cuda_releasePool(index, pool)
    _idle_streams[index].append(stream)
