"""Replay a call's launches as one CUDA graph, safely for any number of threads and streams."""

import gc
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

Launch = Callable[[Sequence[Tensor]], list[Tensor]]
_MOST_GRAPHS = 32
_MOST_CANDIDATES = 4096
_CAPTURING = threading.Lock()  # PyTorch allows a process one capture at a time


class _Recording(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    addresses: list[int]  # of the weights and tables, which the graph reads in place
    stream: Any  # whose memory `inputs` are


@contextmanager
def _capturing(graph: Any, pool: Any) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this neither waits for the device nor disturbs other threads' streams."""
    with _CAPTURING:
        # Collecting a discarded module would destroy its graphs, which spoils a capture under way.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()


class CudaGraphs:
    """One module's graphs. They share a memory pool, so replays take turns."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._recordable: dict[Hashable, bool] = {}
        self._last_stream: Any = None
        self._side_stream: Any = None

    def run(
        self, key: Hashable, launch: Launch, inputs: Sequence[Tensor], resident: Sequence[Tensor]
    ) -> list[Tensor]:
        """The results of `launch(inputs)`, which also reads `resident`. They are the caller's to keep.

        A key is recorded on its second call: a shape that comes only once would never repay it.
        """
        addresses = list(map(Tensor.data_ptr, resident))
        with self._lock, torch.cuda.device(inputs[0].device):
            stream = torch.cuda.current_stream()
            if self._last_stream not in (None, stream):
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            recording = self._recordings.get(key)
            if recording is None or recording.addresses != addresses:
                recording = (
                    self._record(key, launch, inputs, addresses) if self._recordable.get(key) else None
                )
            if recording is None:
                if len(self._recordable) >= _MOST_CANDIDATES:
                    self._recordable.clear()
                self._recordable.setdefault(key, True)
                return launch(inputs)
            self._recordings.move_to_end(key)
            for slot, x in zip(recording.inputs, inputs, strict=True):
                slot.copy_(x)
                if stream != recording.stream:
                    slot.record_stream(stream)
            recording.graph.replay()
            return [x.clone() for x in recording.outputs]

    def _record(
        self, key: Hashable, launch: Launch, inputs: Sequence[Tensor], addresses: list[int]
    ) -> _Recording | None:
        # A pool lives only as long as a graph that uses it, so the replaced one stays until the end.
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        # PyTorch hands out the same 32 streams of each priority in turn, and another thread's work on
        # ours would be recorded too. Few programs ask for this priority.
        self._side_stream = side = self._side_stream or torch.cuda.Stream(priority=-1)
        try:
            slots = [x.clone() for x in inputs]
            # Libraries set themselves up per thread, which they cannot do while recording. Not on the side
            # stream: its cuBLAS workspace would then lie outside the pool, where PyTorch may free it.
            launch(slots)
            side.wait_stream(stream)
            with torch.cuda.stream(side), _capturing(graph, pool):
                outputs = launch(slots)
        except RuntimeError as error:
            warnings.warn(f"This model runs protected but without CUDA graphs: {error}", stacklevel=2)
            self._recordings.pop(key, None)
            self._recordable[key] = False
            return None
        stream.wait_stream(side)
        self._recordings[key] = _Recording(graph, slots, outputs, addresses, stream)
        if len(self._recordings) > _MOST_GRAPHS:
            evicted, _ = self._recordings.popitem(last=False)
            # Recording it again would evict another: with too many shapes in turn, every call would record.
            self._recordable[evicted] = False
        return self._recordings[key]
