"""`detect` for any number of images."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from PIL import Image
from torch import Tensor

from torchsal.batch.inputs import Finder
from torchsal.batch.members import photos_in
from torchsal.errors import OnError, TorchsalError, raise_error
from torchsal.inference.models import cached_predictor
from torchsal.inference.stream import Task, stream
from torchsal.io.images import ImageLike, snapshot
from torchsal.io.shards import is_shard
from torchsal.methods import Options
from torchsal.runtime.devices import Device, choose_device
from torchsal.runtime.threads import Workers


@dataclass
class _Keyed(Task):
    as_floats: bool = True
    index: int | None = None


def detect_all(
    inputs: str | os.PathLike[str] | Iterable[ImageLike],
    method: str | None = None,
    device: Device = None,
    batch_size: int | None = None,
    on_error: OnError = raise_error,
    workers: int | None = None,
    **options: Unpack[Options],
) -> Iterator[tuple[Path | int, Tensor]]:
    """Do as `detect` for many images, lazily, in order and in batches.

    Args:
        inputs: Any iterable of what `detect` takes. A path may also name a folder, a list of paths or a tar shard.
        method: As for `detect`.
        device: As for `detect`.
        batch_size: By default, what suits the device.
        on_error: Told of each image that fails, after which the rest go on. By default that raises.
        workers: The threads that decode and enlarge. By default, one for each usable core, up to 16.
        options: As for `load`.

    Yields:
        A file's path or another image's index among the inputs, and its (H, W) float32 map on the CPU.

    Example:
        >>> [path.name for path, saliency in detect_all("samples", method="mr")]
        ['astronaut.jpg', 'cat.jpg', 'coffee.jpg', 'rocket.jpg']
    """
    device = choose_device(device)
    predictor, stopped = cached_predictor(method, device, options), []

    def tasks() -> Iterator[Task]:
        try:
            for index, item in enumerate([inputs] if _is_one(inputs) else inputs):  # type: ignore[arg-type]
                yield from _in_path(os.fspath(item)) if isinstance(item, str | os.PathLike) else [_taken(item, index)]
        except Exception as error:  # what the iterable gave before it failed still gets its maps
            stopped.append(error)

    with Workers(workers) as pool:
        for task in stream(predictor, device, tasks(), pool, batch_size):
            if task.error is not None:
                on_error(task.name if task.index is None else task.index, task.error)
            else:
                yield Path(task.name) if task.index is None else task.index, task.outcome
    if stopped:
        raise stopped[0]


def _is_one(inputs: object) -> bool:
    return isinstance(inputs, str | os.PathLike | bytes | bytearray | Image.Image)


def _taken(image: Any, index: int) -> Task:
    try:
        return _Keyed(f"image {index}", snapshot(image), index=index)
    except TorchsalError as error:
        return _Keyed(f"image {index}", None, error=error, index=index)


def _in_path(path: str) -> Iterator[Task]:
    failed: list[Task] = []

    def fail(name: str, error: TorchsalError) -> None:
        failed.append(_Keyed(name, None, error=error))

    try:
        sources = Finder(on_error=fail).find(path)
    except TorchsalError as error:
        sources = []
        fail(path, error)
    yield from failed
    for source in sources:
        if not is_shard(source.name):
            yield _Keyed(source.path, source.path)
            continue
        try:
            yield from (_Keyed(f"{source.path}/{m.name}", m.image, error=m.error) for m in photos_in(source.path))
        except TorchsalError as error:
            yield _Keyed(source.path, None, error=error)
