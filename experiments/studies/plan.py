"""From a sweep file, or a comparison's arguments, to a list of trials."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from fedcond.errors import InputError, suggestion
from fedcond_app.config.base import inline_toml, kebab, read_toml, validated
from fedcond_app.config.check import check_settings
from fedcond_app.config.settings import EXECUTION_KEYS, Settings

SHIPPED = Path(__file__).parent.parent / "sweeps"

Seeds = Annotated[int, Field(ge=1)] | Annotated[list[int], Field(min_length=1)]
Methods = Annotated[list[str | dict[str, Any]], Field(min_length=1)]
Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class Resources(BaseModel, extra="forbid"):
    """What each trial takes from Ray."""

    cpus: Annotated[int, Field(ge=1)] = 1
    gpus: Annotated[float, Field(ge=0)] = 0


class Case(BaseModel, extra="allow"):
    """Settings that go together. It may have its own methods, seeds and grid."""

    name: str = ""
    methods: Methods | None = None
    seeds: Seeds | None = None
    grid: Grid = {}


class Sweep(BaseModel):
    model_config = ConfigDict(extra="forbid")

    description: str = ""
    methods: Methods | None = None
    seeds: Seeds = 1
    settings: dict[str, Any] = {}
    grid: Grid = {}
    case: list[Case] = []
    resources: Resources = Resources()


class Trial(BaseModel, frozen=True):
    """One run of a study. Its id follows from its settings, so a finished one is recognised."""

    id: str
    case: str
    method: str
    seed: int
    settings: dict[str, Any]

    @classmethod
    def of(cls, case: str, method: str, settings: Settings) -> "Trial":
        changed = settings.anchored().changed()
        deciding = {key: value for key, value in changed.items() if key not in EXECUTION_KEYS}
        sha = hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()
        name = re.sub(r"[^\w-]", "", settings.method.rpartition(":")[2], flags=re.ASCII)
        trial = f"{name}-seed{settings.seed}-{sha[:10]}"
        return cls(id=trial, case=case, method=method, seed=settings.seed, settings=changed)


def read_sweep(file_or_name: str) -> Sweep:
    path = Path(file_or_name)
    if not path.is_file():
        shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}
        if file_or_name not in shipped:
            hint = suggestion(file_or_name, shipped)
            raise InputError(f"{file_or_name!r} is neither a file nor a shipped sweep; {hint}")
        path = shipped[file_or_name]
    return validated(Sweep, read_toml(path), path.name)


def plan(sweep: Sweep, overrides: Mapping[str, Any] | None = None) -> list[Trial]:
    """List and check every trial, a whole seed at a time, so that a part is already a study."""
    trials: dict[tuple[str, str, int], Trial] = {}
    for case in sweep.case or [Case()]:
        for point in _points(sweep.grid | case.grid):
            for trial in _trials(sweep, case, point, overrides or {}):
                if trials.setdefault((trial.case, trial.method, trial.seed), trial).id != trial.id:
                    raise InputError(
                        f"two different trials are called {trial.method!r} in {trial.case!r}: "
                        "give each case its own name, and each method its own label"
                    )
    return sorted(trials.values(), key=lambda trial: trial.seed)


def _trials(
    sweep: Sweep, case: Case, point: dict[str, Any], overrides: Mapping[str, Any]
) -> Iterator[Trial]:
    own = _kebab_keys(case.model_extra or {})
    shown = point if case.name else own | point
    words = [f"{k}={_text(v)}" for k, v in shown.items() if k not in ("method", "seed")]
    name = ", ".join(filter(None, [case.name, *words]))
    seeds = case.seeds or sweep.seeds
    for entry in case.methods or sweep.methods or [{}]:
        method = _kebab_keys({"method": entry} if isinstance(entry, str) else entry)
        label = method.pop("label", None)
        values = _kebab_keys(sweep.settings) | own | point | method | _kebab_keys(overrides)
        if {"out", "resume"} & set(values):
            raise InputError("a study chooses each trial's folder: give --out instead")
        try:
            settings = check_settings(values)
        except InputError as error:
            raise InputError(f"{name}: {error}" if name else str(error)) from None
        extras = [f"{key}={_text(value)}" for key, value in method.items() if key != "method"]
        label = str(label or " ".join([settings.method, *extras]))
        # A count of seeds starts at the `seed` setting.
        for seed in (
            range(settings.seed, settings.seed + seeds) if isinstance(seeds, int) else seeds
        ):
            yield Trial.of(name, label, settings.replacing(seed=seed))


def _points(grid: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*grid.values()):
        yield dict(zip(map(kebab, grid), values, strict=True))


def _kebab_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {kebab(key): value for key, value in values.items()}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else inline_toml(value)
