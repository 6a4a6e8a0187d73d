"""All that can be checked without data."""

from collections.abc import Mapping
from typing import Any

from fedcond.errors import InputError
from fedcond_app.config import plugins
from fedcond_app.config.base import read_table
from fedcond_app.config.settings import Settings


def check_settings(values: Mapping[str, Any]) -> Settings:
    settings = Settings.parse(values)
    kinds: tuple[plugins.Kind, ...] = ("method", "statistic", "model", "shift")
    for kind in kinds:
        name = getattr(settings, kind)
        if kind == "method" or (name != "auto" and (kind, name) != ("statistic", "none")):
            plugins.locate(kind, name, plugins.BUILT_IN[kind])
        read_table(getattr(settings, f"{kind}_args"), f"{kind}-args")
    if settings.tasks > settings.rounds:
        raise InputError(f"tasks={settings.tasks} do not fit into rounds={settings.rounds}")
    if settings.resume and not settings.out:
        raise InputError("resuming needs the run's folder in --out")
    if settings.second_dataset and settings.shift != "domain":
        raise InputError("second-dataset serves shift=domain only")
    if settings.deployed and settings.shift not in ("auto", "natural"):
        raise InputError(f"sites bring their own data, so shift={settings.shift} cannot apply")

    from fedcond_app.config.methods import choose  # imports Flower, which takes a second

    if choose(settings).kind.reference and settings.deployed:
        raise InputError(f"method={settings.method} is a reference that runs in simulation only")
    return settings
