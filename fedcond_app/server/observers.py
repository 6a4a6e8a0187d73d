"""Who hears about a run while it lasts."""

import logging
from collections.abc import Callable
from typing import Any

from fedcond_app.storage.checkpoints import Progress


class Observer:
    """Hears nothing but warnings, which it logs."""

    def advanced(self, progress: Progress) -> None:
        """A round is over. Its evaluation, if it has one, arrives with the next call."""

    def stops(self, server_round: int, curve: Callable[[], list[dict[str, Any]]]) -> bool:
        """Tell whether a network's run should end after this round. Only in process is it asked."""
        return False

    def warn(self, text: str) -> None:
        logging.getLogger("fedcond").warning(text)
