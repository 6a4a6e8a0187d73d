"""State on disk, tagged by round, so that it can return to any checkpoint still kept."""

from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote

from fedcond.strategies.core.weights import Weights
from fedcond_app.storage.files import read_arrays, write_arrays


class DiskStore:
    """A `Store` with a folder for each name, and in it a file for each round that wrote one."""

    def __init__(self, folder: Path, prefix: str = "", *, durable: bool = False) -> None:
        self._folder, self._prefix, self._durable = folder, prefix, durable
        self._completed = self._writing = 0
        self._kept: Collection[int] = ()
        self.has_written = False

    def at(self, completed: int, writing: int, kept: Collection[int] = ()) -> "DiskStore":
        """Read as of round `completed`, tag writes `writing`, and spare what `kept` rounds need."""
        self._completed, self._writing, self._kept = completed, writing, kept
        return self

    def get(self, name: str) -> Weights | None:
        file = _as_of(_versions(self._place(name)), self._completed)
        return None if file is None else read_arrays(file)

    def put(self, name: str, weights: Weights) -> None:
        place, self.has_written = self._place(name), True
        write_arrays(place / f"{self._writing}.safetensors", weights, durable=self._durable)
        versions = _versions(place)
        needed = {_as_of(versions, r) for r in (*self._kept, self._completed, self._writing)}
        for tag, file in versions.items():
            if file not in needed and tag < self._writing:
                file.unlink(missing_ok=True)

    def undo(self) -> None:
        """Drop what this round has put, so that the next starts from the last sound state."""
        for file in self._folder.glob(f"*/{self._writing}.safetensors"):
            file.unlink()

    def rewind(self, completed: int) -> None:
        """Check the state as of a round, then drop all that came later."""
        everything = [_versions(place) for place in self._folder.glob("*/")]
        for versions in everything:
            if file := _as_of(versions, completed):
                read_arrays(file)
        for versions in everything:
            for tag, file in versions.items():
                if tag > completed:
                    file.unlink()

    def _place(self, name: str) -> Path:
        return self._folder / quote(self._prefix + name, safe="").replace(".", "%2E")


def _versions(place: Path) -> dict[int, Path]:
    return {int(file.stem): file for file in place.glob("*.safetensors") if file.stem.isdigit()}


def _as_of(versions: dict[int, Path], completed: int) -> Path | None:
    tags = [tag for tag in versions if tag <= completed]
    return versions[max(tags)] if tags else None
