"""Score folders of maps against a folder of masks."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchsal.errors import FileError
from torchsal.evaluation.tables import Row
from torchsal.io.masks import read_map, read_mask
from torchsal.io.pairing import by_stem, is_sideways, pair
from torchsal.io.stamps import read_stamp
from torchsal.io.truth import MaskKind
from torchsal.metrics import Accumulator, score, summarise
from torchsal.ops.resample import resize
from torchsal.runtime.devices import ignoring_default_device
from torchsal.runtime.progress import Reporter
from torchsal.runtime.threads import Workers

Folder = str | os.PathLike[str]


@dataclass
class Evaluation:
    """The scores of one folder of maps."""

    scores: Accumulator = field(default_factory=Accumulator)
    resized: int = 0
    """How many maps were not of their mask's size."""

    def figures(self) -> dict[str, float]:
        """Give every metric, and the counts of images and of resized maps."""
        return self.scores.compute() | {"images": self.scores.count, "resized": self.resized}


@ignoring_default_device
def evaluate(
    masks: Folder,
    *maps: Folder,
    rescale: bool = False,
    on_image: Callable[[Row], None] | None = None,
    progress: bool = False,
    mask_kind: MaskKind = "auto",
    workers: int | None = None,
) -> dict[str, Evaluation]:
    """Score any number of folders of maps. They pair with the masks by relative path and stem.

    Args:
        masks: The ground truth, which may lie beside its JPEG photos. Every mask needs a map in every folder.
        maps: Folders of maps, by any tool.
        rescale: Stretch each map to the full range first, as PySODMetrics does.
        on_image: Given each image's own figures.
        progress: Whether to show progress on stderr.
        mask_kind: As for `read_mask`.
        workers: The threads that read and score. By default, one for each usable core, up to 16.

    Returns:
        The result for each folder of maps, under its name as given.
    """
    truths = by_stem(masks, prefer_masks=True)
    if not truths:
        raise FileError(f"no masks in {masks}")
    results = {os.fspath(folder): Evaluation() for folder in maps}
    files = zip(truths.values(), *(pair(truths, folder, "map") for folder in results), strict=True)

    def score_one(paths: tuple[str, ...]) -> list[tuple[dict[str, Tensor], bool]]:
        mask = torch.from_numpy(read_mask(paths[0], mask_kind))
        return [_score(path, mask, rescale) for path in paths[1:]]

    with Workers(workers) as pool:
        scored = Reporter(quiet=not progress).track(pool.map(score_one, files), "scoring", len(truths))
        for outcome, stem in zip(scored, truths, strict=True):
            for (folder, result), (scores, resized) in zip(results.items(), outcome, strict=True):
                result.scores.add(scores)
                result.resized += resized
                if on_image is not None:
                    on_image({"maps": folder, "image": stem} | {k: float(v) for k, v in summarise(scores).items()})
    return results


def _score(path: str, mask: Tensor, rescale: bool) -> tuple[dict[str, Tensor], bool]:
    saliency = torch.from_numpy(read_map(path))
    if is_sideways(saliency.shape, mask.shape):
        raise FileError(f"{path} is turned sideways against its mask: make both as the photo is displayed")
    # Another tool's 0 and 1 are a binary map. In torchsal's own they are next to nothing.
    if saliency.max() == 1:
        saliency = saliency / 255 if read_stamp(path) else saliency * 255
    with torch.inference_mode():
        scores = score(resize(saliency[None, None], (mask.shape[0], mask.shape[1])), mask[None], rescale)
    return scores, saliency.shape != mask.shape
