"""A model's parts, found by running it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedcond.errors import InputError

ReadOut = Callable[[Mapping[str, Any], Any, Any], Any]


@dataclass(frozen=True)
class Anatomy:
    output_layer: str | None
    head: tuple[str, ...]  # the names of that layer's arrays
    outputs: int

    @classmethod
    def of(cls, model: nn.Module, batch: Tensor) -> "Anatomy":
        layer, outputs = _output_layer(model, batch)
        return cls(layer, arrays_of(model, layer), outputs)


def arrays_of(model: nn.Module, layer: str | None) -> tuple[str, ...]:
    if layer is None:
        return ()
    return tuple(model.get_submodule(layer).state_dict(prefix=f"{layer}." if layer else ""))


def _output_layer(model: nn.Module, batch: Tensor) -> tuple[str | None, int]:
    """Return the last dense layer to run among those that the logits use, and their number."""
    calls: list[tuple[str, Tensor]] = []

    def note(name: str, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        # A zero that is added to the output has a gradient just if the logits use that output.
        calls.append((name, output.new_zeros((), requires_grad=True)))
        return output + calls[-1][1]

    dense = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear)]
    hooks = [layer.register_forward_hook(partial(note, name)) for name, layer in dense]
    was_training = model.training
    try:
        with torch.enable_grad():
            logits = model.eval()(batch)
            total = logits.sum()
    finally:
        model.train(was_training)
        for hook in hooks:
            hook.remove()
    if not calls or not total.requires_grad:
        return None, logits.shape[1]
    slopes = torch.autograd.grad(total, [zero for _, zero in calls], allow_unused=True)
    used = [name for (name, _), slope in zip(calls, slopes, strict=True) if slope is not None]
    return used[-1] if used else None, logits.shape[1]


def features_and_logits(model: nn.Module, layer: str | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """Run the model once. Features are what its output layer takes in, a row for each sample."""
    if layer is None:
        raise InputError("this method needs a model whose logits come from a torch.nn.Linear layer")
    taken: list[Tensor] = []
    hook = model.get_submodule(layer).register_forward_pre_hook(lambda _, i: taken.append(i[0]))
    try:
        logits = model(x)
    finally:
        hook.remove()
    return taken[-1].flatten(1), logits


class WithReadOut(nn.Module):
    """A model, and a method's own last step from its features and logits to the final logits."""

    def __init__(
        self, model: nn.Module, layer: str | None, own: Mapping[str, Tensor], read_out: ReadOut
    ) -> None:
        super().__init__()
        self.model, self._layer, self._read_out, self._names = model, layer, read_out, list(own)
        for place, tensor in enumerate(own.values()):
            self.register_buffer(f"own_{place}", tensor)

    def forward(self, x: Tensor) -> Tensor:
        own = {name: getattr(self, f"own_{place}") for place, name in enumerate(self._names)}
        logits: Tensor = self._read_out(own, *features_and_logits(self.model, self._layer, x))
        return logits
