"""The command: arguments in, messages out. Each command imports its work late, so that `--help` is quick."""

from torchsal.cli.program import main

__all__ = ["main"]
