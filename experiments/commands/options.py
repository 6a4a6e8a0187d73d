"""Arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Engine(StrEnum):
    INPROCESS = "inprocess"
    FLWR = "flwr"


Pairs = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="See `fedcond settings`.")
]
Config = Annotated[Path | None, Option(help="A TOML file of settings; KEY=VALUE overrides it.")]
Out = Annotated[Path | None, Option(help="By default a new folder under runs/.")]
EngineOption = Annotated[Engine, Option(help="What carries the messages.")]
Workers = Annotated[int | None, Option(min=1, help="Clients at work at once; by default all CPUs.")]
Resume = Annotated[bool, Option("--resume", help="Go on with what --out holds.")]
