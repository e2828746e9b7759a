"""Change many files of an exported folder as one step, and remember which are torchsal's own."""

import hashlib
import json
import os
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from torchsal.io.decoding import reading
from torchsal.io.finding import exists, walk
from torchsal.io.stamps import content_of
from torchsal.io.writing import NOTES, write_file, writing

MANIFEST = f"{NOTES}/export.json"
_STAGED, _PLAN = f"{NOTES}/staged", f"{NOTES}/plan.json"
_MANIFEST_OF_0_2 = f"{NOTES}/exported"


class Staging:
    """Builds files beside a folder's own, and then switches to them. A switch that was cut short is finished first."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._finish_switch()
        self.earlier: dict[str, str | None] = {}
        """The SHA-256 of each file that the last export wrote, or None if it was changed before that was known."""
        self.classes: list[str] | None = None
        self.written: dict[str, str | None] = {}
        with reading(folder / MANIFEST):
            if exists(folder / MANIFEST):
                manifest = json.loads((folder / MANIFEST).read_bytes())
                self.earlier, self.classes = manifest["files"], manifest["classes"]
            elif exists(listing := folder / _MANIFEST_OF_0_2):
                self.earlier = self._read_manifest_of_0_2(listing)
        self.earlier = {name: digest for name, digest in self.earlier.items() if _is_within(name)}

    def is_unchanged(self, name: str) -> bool:
        """Say whether a file is still as the last export wrote it."""
        return self.earlier.get(name) is not None and self.digest_of(name) == self.earlier[name]

    def digest_of(self, name: str) -> str | None:
        """Give a file's SHA-256, or None if it is not there."""
        with reading(self.folder / name):
            return content_of(self.folder / name) if (self.folder / name).is_file() else None

    def add(self, name: str, content: bytes) -> None:
        """Have a file hold this after the switch."""
        self.written[name] = hashlib.sha256(content).hexdigest()
        if self.digest_of(name) != self.written[name]:
            write_file(self.folder / _STAGED / name, content, lambda _: None)

    def switch(self, removed: list[str], classes: list[str]) -> None:
        """Remove some files, and move the added ones in."""
        plan = {"remove": removed, "manifest": {"files": self.written, "classes": classes}}
        write_file(self.folder / _PLAN, json.dumps(plan).encode(), lambda _: None)
        self._finish_switch()

    def discard(self) -> None:
        """Remove what was built, unless a switch still needs it."""
        if not exists(self.folder / _PLAN):
            shutil.rmtree(self.folder / _STAGED, ignore_errors=True)

    def _finish_switch(self) -> None:
        staged = self.folder / _STAGED
        if exists(self.folder / _PLAN):
            with reading(self.folder / _PLAN):
                plan: dict[str, Any] = json.loads((self.folder / _PLAN).read_bytes())
            with writing(self.folder):
                for name in filter(_is_within, plan["remove"]):
                    (self.folder / name).unlink(missing_ok=True)
                for name in list(walk(staged)) if staged.is_dir() else ():
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(staged / name, self.folder / name)
                write_file(self.folder / MANIFEST, json.dumps(plan["manifest"]).encode(), lambda _: None)
                (self.folder / _MANIFEST_OF_0_2).unlink(missing_ok=True)
                (self.folder / _PLAN).unlink()
        self.discard()

    def _read_manifest_of_0_2(self, listing: Path) -> dict[str, str | None]:
        """It lists names alone, and was written after them, so a file that is newer has been changed."""
        names, written_at = [json.loads(line) for line in listing.read_text().splitlines()], listing.stat().st_mtime
        is_older = {
            name: os.path.isfile(path := self.folder / name) and path.stat().st_mtime <= written_at for name in names
        }
        return {name: self.digest_of(name) if is_older[name] else None for name in names}


def _is_within(name: str) -> bool:
    return not PurePosixPath(name).is_absolute() and ".." not in name.replace("\\", "/").split("/")
