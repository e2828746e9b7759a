"""How a run went: its counts, and its report of failures."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from torchsal.io.writing import check_output_file, only_over, write_file
from torchsal.runtime.torchrun import gather

_REPORT_SUFFIXES = ".jsonl", ".json", ".ndjson", ".log", ".txt", ""


@dataclass
class Summary:
    """Each count is of photos, but a shard that is up to date counts once."""

    done: int = 0
    skipped: int = 0
    replaced: int = 0
    """Of those done, the ones whose earlier outputs were replaced."""
    empty: int = 0
    """Of those done, the ones in which nothing was found."""
    failures: list[dict[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        notes = [f"{n} {words}" for n, words in ((self.replaced, "replaced"), (self.empty, "with nothing found")) if n]
        return ", ".join([f"{self.done} done, {self.skipped} up to date, {len(self.failures)} failed", *notes])

    def of_all_processes(self) -> Summary | None:
        """Under torchrun, give the first process the sum of all, and the others None."""
        if not (parts := gather(dataclasses.asdict(self))):
            return None
        return Summary(**{key: sum((part[key] for part in parts[1:]), start) for key, start in parts[0].items()})


class Report:
    """A file that lists the failures. Building it checks that it can be written, and replaces no input."""

    def __init__(self, path: Path, overwrite: bool, inputs: Iterable[str | Path]) -> None:
        self.path, self.guard = path, only_over("report", overwrite)
        check_output_file(path, _REPORT_SUFFIXES, self.guard, inputs)

    def write(self, summary: Summary) -> None:
        """Write one JSON line for each failure."""
        write_file(self.path, "".join(json.dumps(failure) + "\n" for failure in summary.failures).encode(), self.guard)
