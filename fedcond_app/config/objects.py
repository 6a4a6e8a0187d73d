"""Names for objects that a notebook passes in place of a setting's name."""

import copy
import sys
from functools import reduce
from typing import Any

from fedcond.errors import InputError

PREFIX = "<object>:"
_held: dict[str, Any] = {}


def name_of(thing: Any) -> str:
    """Return its `module:attribute`, or else a name that holds in this process."""
    module, own = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    if (
        reduce(lambda at, part: getattr(at, part, None), own.split("."), sys.modules.get(module))
        is thing
    ):
        return f"{module}:{own}"
    if known := next((name for name, held in _held.items() if held is thing), None):
        return known
    stem = PREFIX + getattr(thing, "__name__", type(thing).__name__)
    name = stem if stem not in _held else f"{stem}-{len(_held)}"
    _held[name] = thing
    return name


def held(name: str) -> Any:
    if name not in _held:
        raise InputError(
            f"{name.removeprefix(PREFIX)} was passed as an object in another process; "
            "to use a run elsewhere, put it in a module and name it as module:attribute"
        )
    thing = _held[name]
    if hasattr(thing, "state_dict") and not isinstance(thing, type):  # a model that is built
        return lambda shape, classes: copy.deepcopy(thing)
    return thing


def require_importable(config: dict[str, Any]) -> None:
    for key, value in config.items():
        if str(value).startswith((PREFIX, "__main__:")):
            raise InputError(
                f"Flower's engines run clients in other processes, which cannot reach the {key} "
                f"{value.partition(':')[2]}: put it in a module, or run in process"
            )
