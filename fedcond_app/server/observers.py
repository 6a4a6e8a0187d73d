"""Who hears about a run while it lasts."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from fedcond.errors import InputError
from fedcond_app.storage.checkpoints import Progress


class Observer:
    """Hears nothing but warnings, which it logs."""

    def advanced(self, progress: Progress) -> None:
        """A round is over. Its evaluation, if it has one, arrives with the next call."""

    def warn(self, text: str) -> None:
        logging.getLogger("fedcond").warning(text)


class Several(Observer):
    """Passes rounds on to all, and warnings to the first."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers

    def advanced(self, progress: Progress) -> None:
        for observer in self._observers:
            observer.advanced(progress)

    def warn(self, text: str) -> None:
        self._observers[0].warn(text)


class TensorBoard(Observer):
    def __init__(self, folder: Path, seen: Sequence[bool]) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError("tensorboard=true needs fedcond's `tensorboard` extra") from None
        self._open = partial(SummaryWriter, str(folder))
        self._seen, self._logged = seen, 0

    def advanced(self, progress: Progress) -> None:
        fresh, self._logged = progress.scores[self._logged :], len(progress.scores)
        groups: dict[tuple[str, int], list[float]] = {}
        for score in fresh:
            tag = "accuracy/training" if self._seen[score.client] else "accuracy/unseen"
            groups.setdefault((tag, score.round), []).append(score.accuracy)
        if groups:
            with self._open() as writer:
                for (tag, server_round), accuracies in groups.items():
                    writer.add_scalar(tag, fmean(accuracies), server_round)
