"""Choose a device, and move batches to and from it without waiting."""

import os
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from torchsal.errors import UsageError

Device = str | torch.device | None

_OUT_OF_MEMORY = "can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED"


def choose_device(device: Device = None) -> torch.device:
    """Check the device asked for, or pick the best. Under torchrun, each process takes its own GPU."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise UsageError(f"unknown device {str(device)!r}: use cpu, cuda or cuda:N")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError("CUDA is not available to this PyTorch: check the GPU's driver, or use the device cpu")
    count = torch.cuda.device_count()
    if chosen.index is None:
        local_rank = os.environ.get("LOCAL_RANK")
        return torch.device("cuda", torch.cuda.current_device() if local_rank is None else int(local_rank) % count)
    if chosen.index >= count:
        raise UsageError(f"there is no {chosen}: the GPUs here are cuda:0 to cuda:{count - 1}")
    return chosen


def send(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """Join tensors into one batch on a device. A copy overlaps with the device's work only from pinned memory."""
    if not all(part.is_cpu for part in parts):
        return torch.cat([part.to(device) for part in parts])
    return _joined_on_host(parts, pinned=device.type == "cuda").to(device, non_blocking=True)


def fetch_later(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Queue copies to the host, and give a function that waits for those alone, not for what is queued after them."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    done = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait() -> list[Tensor]:
        if done is not None:
            done.synchronize()
        return copies

    return wait


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a lack of memory, which the CPU's allocator and CUDA's libraries raise as a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)


def _joined_on_host(parts: Sequence[Tensor], pinned: bool) -> Tensor:
    # torch would share this copy among its threads, and spin while the workers keep those from running.
    arrays = [part.numpy() for part in parts]
    if not pinned:
        return torch.from_numpy(np.concatenate(arrays))
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    joined = torch.empty(shape, dtype=parts[0].dtype, device="cpu", pin_memory=True)
    np.concatenate(arrays, out=joined.numpy())
    return joined
