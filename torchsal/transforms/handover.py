"""Hand a loaded model to worker processes, which map its weights from one file in place of loading their own."""

import io
import pickle
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor, nn

# A file lasts as long as its model. Shared memory would be too small in many containers.
_PACKED: weakref.WeakKeyDictionary[nn.Module, tuple[bytes, IO[bytes]]] = weakref.WeakKeyDictionary()


class Handover:
    """Stands for a model in a pickle that a child process reads while this one runs. It unpickles as the model."""

    def __init__(self, model: nn.Module) -> None:
        if model not in _PACKED:
            _PACKED[model] = _pack(model)
        self.structure, self.weights = _PACKED[model]

    def __reduce__(self) -> tuple[Callable[[bytes, str], nn.Module], tuple[bytes, str]]:
        return _unpack, (self.structure, self.weights.name)


def _pack(model: nn.Module) -> tuple[bytes, IO[bytes]]:
    """Pickle a model without its tensors, and save those to a temporary file."""
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Tensor):
                return None
            tensors.append(value)
            return len(tensors) - 1

    Pickler(structure := io.BytesIO()).dump(model)
    weights = tempfile.NamedTemporaryFile(prefix="torchsal-", delete_on_close=False)  # noqa: SIM115
    torch.save(tensors, weights)
    weights.close()
    return structure.getvalue(), weights


def _unpack(structure: bytes, path: str) -> nn.Module:
    tensors = torch.load(path, mmap=True, weights_only=True)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Tensor:
            return tensors[index]

    return Unpickler(io.BytesIO(structure)).load()
