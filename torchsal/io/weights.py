"""Fetch, read and check network weights."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from torchsal.errors import FileError, reason
from torchsal.io.finding import check_input

_HUB_FILE = "model.safetensors"
_HUB_TIMEOUT_S = 8


class HubModel(NamedTuple):
    """A model on the Hugging Face hub, and the commit to take."""

    repository: str
    revision: str


def fetch(model: HubModel) -> Path:
    """Give the path of a hub model's weights, downloading them only if they are not in the cache."""
    import huggingface_hub as hub
    from huggingface_hub.constants import HF_HUB_CACHE

    repository, revision = model
    # The hub's own lookup in this documented layout would import its whole HTTP client.
    cached = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots", revision, _HUB_FILE)
    if cached.is_file():
        return cached
    # A branch's name stands for a commit, which the cache remembers.
    if isinstance(known := hub.try_to_load_from_cache(repository, _HUB_FILE, revision=revision), str):
        return Path(known)
    try:
        # The download retries for minutes when the hub is out of reach; this request does not.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, _HUB_FILE, revision=revision), timeout=_HUB_TIMEOUT_S)
        return Path(hub.hf_hub_download(repository, _HUB_FILE, revision=revision))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise FileError(
            f"cannot download {repository} ({reason(error)[:80]}): run once with access to huggingface.co, "
            "or give a local file with --weights (weights= in Python)"
        ) from None


def read_weights(
    path: str | os.PathLike[str], shapes: Mapping[str, Sequence[int]], name: str
) -> tuple[dict[str, Tensor], str]:
    """Take some tensors, as float32, from a checkpoint that may hold more. Also give a digest of them, in order."""
    found, digest = _read(Path(path), shapes), hashlib.sha256()
    for key, shape in shapes.items():
        if key not in found:
            raise FileError(f"{path} does not hold {name} weights: {key} is missing")
        if found[key].shape != tuple(shape) or not found[key].is_floating_point():
            raise FileError(
                f"{path} does not hold {name} weights: {key} is {found[key].dtype} {tuple(found[key].shape)}, "
                f"not floats {tuple(shape)}"
            )
        found[key] = found[key].detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if not found[key].sum().isfinite():
            raise FileError(f"{path} is damaged: {key} holds NaN or infinity")
        digest.update(found[key].numpy().data)
    return found, digest.hexdigest()[:16]


def _read(path: Path, keys: Iterable[str]) -> dict[str, Tensor]:
    check_input(path, "weights file")
    try:
        if _is_from_before_torch_1_6(path):
            raise OSError(
                "it is in the format of torch before 1.6, which cannot be opened without running its code. Leave "
                f"--weights out to download the weights, or give their {_HUB_FILE} from huggingface.co/timm"
            )
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt") as file:
                return {key: file.get_tensor(key) for key in set(keys) & set(file.keys())}
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {key: state[key] for key in keys if isinstance(state.get(key), Tensor)}
    except Exception as error:  # a damaged pickle can raise almost anything
        cause = reason(error) if isinstance(error, OSError) else "it is not a state dict in .pth or .safetensors form"
        raise FileError(f"cannot read weights from {path}: {cause}") from None


def _is_from_before_torch_1_6(path: Path) -> bool:
    """Recognise a bare pickle that starts with torch's magic number, or the still older tar."""
    with path.open("rb") as file:
        start = file.read(512)
    return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in start[:32] or start[257:262] == b"ustar"
