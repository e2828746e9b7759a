"""Take many images through a model: threads decode and finish them, while the caller's thread drives the device."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsal.errors import FileError, TorchsalError, UsageError, require
from torchsal.inference.hints import Hints
from torchsal.inference.masks import refine_mask
from torchsal.inference.photos import Pending, Predicted, as_photo, finish, finish_map, predict, prepare
from torchsal.inference.predictor import Predictor
from torchsal.inference.prompting import Prompter
from torchsal.inference.results import Result
from torchsal.io.images import bytes_in_memory, count_pixels
from torchsal.runtime.devices import is_out_of_memory
from torchsal.runtime.threads import Workers, release_freed_memory

_BATCH_SIZES = {"cuda": 64, "mps": 16, "cpu": 8}
# What a photo takes at most while it is decoded, and while its map is made and saved.
_BYTES_PER_PIXEL = 8
_LARGE_PIXELS = 2**23
"""After a photo of this size, a worker gives its freed memory back."""


@dataclass
class Task:
    """An image on its way through `stream`. A subclass says how it is read, and what becomes of its result."""

    name: str
    image: Any
    """What `detect` takes. With an error, or with nothing to do, the task only keeps its place in the order."""
    hints: Hints | None = None
    keep_photo: bool = False
    error: TorchsalError | None = None
    has_work: bool = True
    as_floats: bool = False
    """Whether the outcome is just the map, as (H, W) floats."""
    outcome: Any = None
    pixels: int = 0
    pending: Pending | None = None
    predicted: Predicted | None = None

    def read(self) -> Any:
        """Give the image to decode. It runs in a worker."""
        return self.image

    def read_mask(self) -> Tensor | None:
        """Give a mask to refine in place of detecting anything, if there is one. It runs in a worker."""
        return None

    def use(self, result: Result) -> Any:
        """Give the outcome. It runs in a worker."""
        return result


def stream(
    predictor: Predictor, device: torch.device, tasks: Iterable[Task], workers: Workers, batch_size: int | None = None
) -> Iterator[Any]:
    """Yield each task, in order, once it has its outcome or its error."""
    require(batch_size is None or batch_size > 0, f"the batch size must be positive, not {batch_size}")
    driver = Driver(predictor, device, batch_size or _BATCH_SIZES[device.type])

    def measure(task: Task) -> None:
        task.pixels = count_pixels(task.image)

    def decode(task: Task) -> None:
        mask, image = task.read_mask(), task.read()
        if mask is None and (task.hints is None or task.hints.objects is None):
            task.pending = prepare(predictor, image, task.hints, task.keep_photo, task.as_floats)
        else:
            # These share no pass with other photos.
            photo, task.has_work = as_photo(predictor, image, task.keep_photo), False
            result = (
                Prompter(predictor, device, photo).result(task.hints)
                if mask is None
                else refine_mask(predictor, photo, mask)
            )
            task.outcome = task.use(result)
        task.image = None
        _release_after(task)

    def conclude(task: Task) -> None:
        assert task.pending is not None and task.predicted is not None
        if task.as_floats:
            task.outcome = finish_map(predictor, task.pending, task.predicted.details)
        else:
            task.outcome = task.use(finish(predictor, task.pending, task.predicted))
        task.pending = task.predicted = None
        _release_after(task)

    def step(action: Callable[[Task], None], given: Iterable[Task], weigh: Callable[[Task], int]) -> Iterator[Task]:
        return workers.map(functools.partial(_attempt, action), given, driver.batch_size, weigh)

    # Headers come first, so that what is being decoded can be bounded in bytes.
    measured = step(measure, tasks, lambda task: bytes_in_memory(task.image))
    return step(conclude, driver.run(step(decode, measured, _working_bytes), workers), _working_bytes)


class Driver:
    """Keeps a device busy. It waits once for each batch, and only when the next is already queued."""

    def __init__(self, predictor: Predictor, device: torch.device, batch_size: int) -> None:
        self.predictor, self.device, self.batch_size = predictor, device, batch_size

    def run(self, tasks: Iterable[Task], workers: Workers) -> Iterator[Task]:
        """Yield prepared tasks with their scores, on the host."""
        queued: deque[tuple[list[Task], Callable[[], None]]] = deque()

        def start(group: list[Task]) -> tuple[list[Task], Callable[[], None]]:
            return group, self.launch([task for task in group if task.pending is not None])

        # With no network, a pass is too small to share among cores that the workers keep busy, so they run it too.
        is_light = (
            self.device.type == "cpu"
            and self.predictor.network.backbone is None
            and not self.predictor.settings.compile
        )
        groups = self.groups(tasks, workers.most_bytes)
        for started in workers.map(start, groups, weigh=_whole_bytes) if is_light else map(start, groups):
            queued.append(started)
            # A CPU has done the work by now.
            if len(queued) > (self.device.type != "cpu"):
                yield from _collected(*queued.popleft())
        while queued:
            yield from _collected(*queued.popleft())

    def groups(self, tasks: Iterable[Task], most_bytes: int) -> Iterator[list[Task]]:
        """Fill batches. Only photos that must be kept whole, as for cutouts, can close one early."""
        group: list[Task] = []
        count = held = 0
        for task in tasks:
            group.append(task)
            if task.pending is not None:
                count, held = count + 1, held + task.pending.whole_bytes
            if not 0 < count < self.batch_size or held > most_bytes:
                yield group
                group, count, held = [], 0, 0
        if group:
            yield group

    def launch(self, batch: list[Task]) -> Callable[[], None]:
        """Queue a batch, and give a function that waits for it. Running out of memory halves the batch size."""
        parts: list[tuple[list[Task], Callable[[], list[Predicted]]]] = []
        while part := batch[: self.batch_size]:
            pending: Any = [task.pending for task in part]
            # Filling a short batch costs less than compiling for its size.
            pending += pending[-1:] * (self.batch_size - len(part)) * self.predictor.settings.compile
            try:
                parts.append((part, predict(self.predictor, self.device, pending)))
                batch = batch[len(part) :]
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(pending) == 1:
                    raise TorchsalError(f"{self.device} is out of memory, even for one image at a time") from None
                self.batch_size = len(pending) // 2

        def collect() -> None:
            for tasks, wait in parts:
                for task, predicted in zip(tasks, wait(), strict=False):
                    task.predicted = predicted

        return collect


def _collected(group: list[Task], collect: Callable[[], None]) -> list[Task]:
    collect()
    return group


def _attempt(action: Callable[[Task], None], task: Task) -> Task:
    """Do a step, unless an earlier one failed. A failure stays with its task, so that the others go on."""
    try:
        if task.error is None and task.has_work:
            action(task)
        return task
    except UsageError as error:
        task.error = UsageError(f"{task.name}: {error}")
    except TorchsalError as error:
        task.error = error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        task.error = FileError(f"{task.name} is too large for the memory that is free")
    task.image, task.pixels, task.pending, task.predicted = None, 0, None, None
    return task


def _release_after(task: Task) -> None:
    if task.pixels > _LARGE_PIXELS:
        release_freed_memory()


def _whole_bytes(group: list[Task]) -> int:
    return sum(task.pending.whole_bytes for task in group if task.pending is not None)


def _working_bytes(task: Task) -> int:
    return task.pixels * _BYTES_PER_PIXEL * (2 if task.keep_photo else 1)
