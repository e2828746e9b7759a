"""Choose a device, and move batches to and from it without waiting."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchsal.errors import TorchsalError, UsageError, require

Device = str | torch.device | None

_OUT_OF_MEMORY = "can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED", "cusolverDnCreate"
"""With no memory for its handle, cuSOLVER reports only an internal error in that call."""


def choose_device(device: Device = None) -> torch.device:
    """Check the device asked for, or pick any CUDA GPU. Under torchrun, each process takes its own."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda", "mps"):
        raise UsageError(f"unknown device {str(device)!r}: use cpu, cuda, cuda:N or mps")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type == "mps":
        require(torch.backends.mps.is_available(), "MPS is not available to this PyTorch: use the device cpu")
        return torch.device("mps", 0)
    if not torch.cuda.is_available():
        raise UsageError("CUDA is not available to this PyTorch: check the GPU's driver, or use the device cpu")
    count = torch.cuda.device_count()
    if chosen.index is None:
        local_rank = os.environ.get("LOCAL_RANK")
        chosen = torch.device("cuda", torch.cuda.current_device() if local_rank is None else int(local_rank) % count)
    if chosen.index >= count:
        raise UsageError(f"there is no {chosen}: the GPUs here are cuda:0 to cuda:{count - 1}")
    _require_kernels(chosen)
    return chosen


def claim_device(device: Device = None) -> torch.device:
    """Do as `choose_device` for a process of our own, which then holds no memory on any other GPU."""
    if (chosen := choose_device(device)).type == "cuda":
        torch.cuda.set_device(chosen)
    return chosen


def working_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make a GPU current for a while. Pinned memory and CUDA graphs go by that one, not by their tensors'."""
    return (
        torch.cuda.device(device) if device.type == "cuda" and torch.cuda.is_available() else contextlib.nullcontext()
    )


def ignoring_default_device[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Keep a caller's `torch.set_default_device` from what a function makes on the host."""

    @functools.wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> R:
        # The context costs a little at every op, so it is entered only where it matters.
        with contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
            return function(*arguments, **keywords)

    return guarded


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Build modules that hold no memory, for weights that are loaded next."""
    with torch.device("meta"), _WithoutInit():
        yield


class _WithoutInit(TorchFunctionMode):
    """Even on the meta device, drawing random weights imports torch's symbolic shapes, which takes half a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if getattr(func, "__module__", None) == "torch.nn.init" else func(*args, **kwargs or {})


def _require_kernels(device: torch.device) -> None:
    """Binaries run on their own major version, from their minor one up. PTX runs on any later GPU."""
    major, minor = torch.cuda.get_device_capability(device)
    built = [match.groups() for name in torch.cuda.get_arch_list() if (match := re.match(r"(sm|compute)_(\d+)", name))]
    if built and not any(
        int(n) <= 10 * major + minor and (kind == "compute" or int(n) // 10 == major) for kind, n in built
    ):
        raise TorchsalError(
            f"this PyTorch has no kernels for {device}, of compute capability {major}.{minor}: "
            "install a build for it from pytorch.org, or use the device cpu"
        )


def send(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """Join images into one batch on a device. A copy overlaps with the device's work only from pinned memory."""
    if not all(part.is_cpu for part in parts):
        return torch.cat([part.to(device) for part in parts])
    is_cuda = device.type == "cuda"
    # Decoders give the channels last, so in that order a plain copy joins them.
    joined = _joined_on_host([part.permute(0, 2, 3, 1) for part in parts], pinned=is_cuda)
    return joined.to(device, non_blocking=is_cuda).permute(0, 3, 1, 2)


def fetch_later(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Queue copies to the host, and give a function that waits for those alone, not for what is queued after them."""
    # Only CUDA's copies are waited for by an event. From MPS, the copy itself has to wait.
    copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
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
