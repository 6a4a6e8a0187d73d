"""Size limits. Data is held in memory, so what cannot fit is refused before it is read."""

from fedcond.errors import InputError

MOST_BYTES = 8 * 2**30
MOST_TEXT_BYTES = 256 * 2**20
MOST_COLUMNS = 10_000
MOST_CATEGORIES = 1_000
MOST_CLASSES = 1_000


def require_within_memory_limit(size: int, source: object, limit: int = MOST_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{source} takes {size / 2**20:,.0f} MiB, over the limit of {limit / 2**20:,.0f} MiB"
        )
