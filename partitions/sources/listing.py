"""What counts in a user's folder."""

from pathlib import Path

from fedcond.partitions.names import natural_order

WORKBOOKS = (".xlsx", ".xlsm")
_STRAY_STARTS = (".", "~$", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE")
_SPLITS = {
    **dict.fromkeys(("train", "training", "val", "valid", "validation"), False),
    **dict.fromkeys(("test", "testing"), True),
}


def visible(folder: Path) -> list[Path]:
    """List a folder in natural order, without what operating systems and editors leave in it."""
    names = (entry.name for entry in folder.iterdir())
    return [folder / name for name in natural_order(names) if not name.startswith(_STRAY_STARTS)]


def is_test_split(name: str) -> bool | None:
    """Tell whether a name stands for test data, for training data, or (None) for neither."""
    return _SPLITS.get(name.casefold())
