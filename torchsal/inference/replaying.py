"""Record a pass on a GPU as a CUDA graph, and replay it.

A pass launches hundreds of kernels, and each launch gives up the GIL to the threads that decode. A replay is one call.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Pass = Callable[[Any, Sequence[Tensor | None], bool], Sequence[Tensor]]

_MOST_RECORDINGS = 4
"""Each keeps the memory of its pass."""
# A process can record only one graph at a time, and all replays of a graph share its buffers.
_ONE_AT_A_TIME = threading.Lock()


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]


class Replays:
    """The recordings of one model, which must stay on its device. Their memory is freed with this object."""

    def __init__(self) -> None:
        self.seen: set[object] = set()
        self.recordings: dict[object, _Recording] = {}

    def __call__(
        self, function: Pass, model: nn.Module, batches: Sequence[Tensor | None], flag: bool
    ) -> Sequence[Tensor]:
        """Call `function(model, batches, flag)` on the current GPU. It is recorded once its shapes come again."""
        variant = flag, torch.cuda.current_stream(), *(None if batch is None else batch.shape for batch in batches)
        with _ONE_AT_A_TIME:
            if variant in self.seen and variant not in self.recordings and len(self.recordings) < _MOST_RECORDINGS:
                self.recordings[variant] = _record(lambda inputs: function(model, inputs, flag), batches)
            self.seen.add(variant)
            if recording := self.recordings.get(variant):
                for buffer, batch in zip(recording.inputs, batches, strict=True):
                    if buffer is not None and batch is not None:
                        buffer.copy_(batch)
                recording.graph.replay()
                return [output.clone() for output in recording.outputs]
        return function(model, batches, flag)


def _record(
    function: Callable[[Sequence[Tensor | None]], Sequence[Tensor]], batches: Sequence[Tensor | None]
) -> _Recording:
    graph, caller, stream = (
        torch.cuda.CUDAGraph(),
        torch.cuda.current_stream(),
        _side_stream(torch.cuda.current_device()),
    )
    # Buffers made under inference mode could not be filled outside it.
    with torch.inference_mode(False):
        inputs = [None if batch is None else batch.clone() for batch in batches]
        stream.wait_stream(caller)
        # cuBLAS and cuDNN set themselves up for each thread and stream, which cannot be recorded.
        with torch.cuda.stream(stream):
            function(inputs)
        # Other threads go on using the GPU meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = function(inputs)
    return _Recording(graph, inputs, outputs)


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One serves all recordings, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
