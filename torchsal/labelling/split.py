"""Set a share of each class aside for validation. A photo keeps its side when others are added."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from torchsal.io.decoding import reading
from torchsal.io.finding import exists
from torchsal.io.writing import NOTES, locked, write_file

_KEY_LENGTH = 16


class Split:
    """Photos are known by their content, so a renamed one stays where it was, and copies go to one side.

    Args:
        folder: The labels folder, which remembers the sides for each share.
        share: Of each class.
        photos: The class and the content's digest of each photo that is exported.
    """

    def __init__(self, folder: Path, share: float, photos: Iterable[tuple[str, str]]) -> None:
        self.is_val: dict[str, bool] = {}
        if not share:
            return
        by_class = defaultdict(set)
        for class_name, content in photos:
            by_class[class_name].add(content[:_KEY_LENGTH])
        with locked(folder / NOTES / "split.lock"):
            if exists(path := folder / NOTES / f"split-{share:g}.json"):
                with reading(path):
                    self.is_val = dict(json.loads(path.read_bytes()))
            for keys in by_class.values():
                # Each side gets a photo of every class that has two.
                wanted = min(max(round(share * len(keys)), 1), len(keys) - 1)
                missing = wanted - sum(self.is_val.get(key, False) for key in keys)
                self.is_val |= {key: place < missing for place, key in enumerate(sorted(keys - self.is_val.keys()))}
            write_file(path, json.dumps(self.is_val).encode(), lambda _: None)

    def side_of(self, content: str) -> str:
        """Give "train" or "val"."""
        return "val" if self.is_val.get(content[:_KEY_LENGTH]) else "train"
