"""Messages and progress bars, on stderr."""

import contextlib
import datetime
import sys
import time
from collections.abc import Iterable, Iterator, Sized

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from torchsal.errors import printable

_LOG_EVERY_S = 30


class Reporter:
    """Tells the user how work goes. A quiet one says nothing."""

    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, message: object) -> None:
        """Print one line, in which any file name stays text."""
        self.console.print(printable(message))

    def error(self, error: object) -> None:
        """Print one line for a failure."""
        self.say(f"error: {error}")

    def track[T](self, items: Iterable[T], action: str, total: int | None = None, unit: str = "images") -> Iterator[T]:
        """Show rate and time left: as a bar on a terminal, and as a line now and then in a log."""
        total = len(items) if isinstance(items, Sized) else total
        live = self.console.is_terminal and sys.stderr.isatty()
        columns = (
            action,
            BarColumn(),
            MofNCompleteColumn(),
            f"{{task.fields[rate]:.1f}} {unit}/s",
            TimeRemainingColumn(),
        )
        bar = Progress(*columns, console=self.console, transient=True, auto_refresh=False, disable=not live)
        task = bar.add_task(action, total=total, rate=0)
        start = shown = time.monotonic()
        with bar if live else contextlib.nullcontext():
            for count, item in enumerate(items, start=1):
                yield item
                if (now := time.monotonic()) - shown > (0.2 if live else _LOG_EVERY_S):
                    shown, rate = now, count / (now - start)
                    bar.update(task, completed=count, rate=rate, refresh=True)
                    if not live:
                        left = total and f"/{total}, {datetime.timedelta(seconds=round((total - count) / rate))} left"
                        self.say(f"{action} {count}{left or ''}, {rate:.1f} {unit}/s")
