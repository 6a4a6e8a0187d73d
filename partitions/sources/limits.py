"""Size limits. Data is held in memory, so what cannot fit is refused before it is read."""

from partitions.errors import InputError

MOST_BYTES = 8 * 2**30
MOST_TABLE_BYTES = 2**30
MOST_COLUMNS = 10_000
MOST_CATEGORIES = 1_000
MOST_CLASSES = 1_000


def require_within_memory_limit(size: int, source: object, limit: int = MOST_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{source} needs {size / 2**30:.1f} GiB, over the limit of {limit / 2**30:.0f} GiB"
        )
