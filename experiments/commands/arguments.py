"""Settings from the command line and from a file."""

from pathlib import Path
from typing import Any

from fedcond.errors import InputError
from fedcond_app.config.base import kebab, read_toml


def gather(pairs: list[str] | None, config: Path | None, **flags: Any) -> dict[str, Any]:
    """Merge a file, then KEY=VALUE pairs, then the flags that were given."""
    values = {kebab(key): value for key, value in (read_toml(config) if config else {}).items()}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{pair!r} is not of the form KEY=VALUE")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        values[kebab(key.strip())] = value[1:-1] if quoted else value
    return values | {key: value for key, value in flags.items() if value}
