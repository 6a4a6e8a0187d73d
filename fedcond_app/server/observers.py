"""Who hears about a run while it lasts."""

import logging

from fedcond_app.storage.checkpoints import Progress


class Observer:
    """Hears nothing but warnings, which it logs."""

    def advanced(self, progress: Progress) -> None:
        """A round is over. Its evaluation, if it has one, arrives with the next call."""

    def warn(self, text: str) -> None:
        logging.getLogger("fedcond").warning(text)
