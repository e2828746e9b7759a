"""Compile a model's pass for a few fixed batch sizes."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchsal.runtime.devices import working_on

# Kept outside the models, which therefore still pickle.
_COMPILED: weakref.WeakKeyDictionary[nn.Module, dict[object, Callable[..., Any]]] = weakref.WeakKeyDictionary()
# Neither the compiler nor a CUDA graph, whose buffers every replay shares, takes two threads at once.
_ONE_AT_A_TIME = threading.Lock()


def run_compiled(function: Any, model: nn.Module, batches: Sequence[Tensor | None], flag: bool) -> Sequence[Tensor]:
    """Call `function(model, batches, flag)` compiled. Each size records a CUDA graph, so sizes are powers of two."""
    first: Any = batches[0]
    count, size = len(first), 1 << (len(first) - 1).bit_length()
    padded = [None if b is None else torch.cat([b, b[-1:].expand(size - count, *b.shape[1:])]) for b in batches]
    padded = [None if batch is None else batch.contiguous() for batch in padded]
    with _ONE_AT_A_TIME, torch.no_grad(), working_on(first.device):
        variants, variant = _COMPILED.setdefault(model, {}), (size, flag, first.device, *(b is None for b in batches))
        if variant not in variants:
            # Otherwise all models and variants would share the compiler's limit of eight.
            variants[variant] = torch.compile(  # type: ignore[call-overload]
                function, mode="reduce-overhead", fullgraph=True, dynamic=False, isolate_recompiles=True
            )
        # The copies move the results out of the graph's memory, which its next replay overwrites.
        return [result[:count].clone() for result in variants[variant](model, padded, flag)]
