"""The one console for progress bars, so that they stack and do not overwrite each other."""

from rich.console import Console

STDERR = Console(markup=False, highlight=False, emoji=False, stderr=True)
