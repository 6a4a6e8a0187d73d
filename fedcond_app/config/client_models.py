"""`client-models`: a list that clients take in turn, or a table by their names."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fedcond.errors import InputError
from fedcond_app.config.base import inline_toml, kebab, read_list, read_table

Model = dict[str, str]  # the settings `model` and `model_args`; none where the run's apply


@dataclass(frozen=True)
class ClientModels:
    in_turn: tuple[Model, ...]
    by_name: dict[str, Model]

    @staticmethod
    @lru_cache(maxsize=16)
    def read(text: str) -> "ClientModels":
        key = "client-models"
        if text.lstrip().startswith("["):
            listed = read_table(f"models = {text}", key)["models"]
        elif "=" in text:
            return ClientModels(({},), {n: _model(m) for n, m in read_table(text, key).items()})
        else:
            listed = read_list(text, key)
        return ClientModels(tuple(map(_model, listed)) or ({},), {})

    def of(self, number: int, name: str) -> Model:
        return self.by_name.get(name, self.in_turn[number % len(self.in_turn)])

    def distinct(self) -> list[Model]:
        return [*self.in_turn, *self.by_name.values()]


def _model(entry: Any) -> Model:
    given = {kebab(k): v for k, v in entry.items()} if isinstance(entry, dict) else {"model": entry}
    arguments = given.pop("model-args", "")
    if set(given) != {"model"} or not isinstance(given["model"], str):
        raise InputError(
            f"client-models: {inline_toml(entry)} is neither a model's name nor "
            '{model = "NAME", model-args = {...}}'
        )
    text = arguments if isinstance(arguments, str) else inline_toml(arguments)
    return {"model": given["model"], "model_args": text}
