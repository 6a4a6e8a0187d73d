"""The `cnn` model and its data, as a tutorial would write them."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self, start: dict[str, Tensor]) -> None:
        super().__init__()
        first, second = (start[f"conv{n}.weight"].shape for n in (1, 2))
        self.conv1 = nn.Conv2d(first[1], first[0], 3, padding=1)
        self.conv2 = nn.Conv2d(second[1], second[0], 3, padding=1)
        self.hidden = nn.Linear(start["hidden.weight"].shape[1], 128)
        self.head = nn.Linear(128, len(start["head.bias"]))
        self.load_state_dict(start)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(functional.relu(self.conv1(x)), 2, ceil_mode=True)
        x = functional.max_pool2d(functional.relu(self.conv2(x)), 2, ceil_mode=True)
        logits: Tensor = self.head(functional.relu(self.hidden(x.flatten(1))))
        return logits


class Workload:
    """Arrays are indexed by client first."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.settings: dict[str, Any] = json.loads((self._folder / "workload.json").read_text())
        self.device = torch.device(self.settings["device"])

    def array(self, name: str) -> Any:
        return np.load(self._folder / f"{name}.npy", mmap_mode="r")

    def start(self) -> dict[str, Tensor]:
        return {n: torch.tensor(a) for n, a in np.load(self._folder / "start.npz").items()}

    def tensors(self, part: str, client: Any) -> tuple[Tensor, Tensor]:
        x, y = (torch.tensor(self.array(f"{n}_{part}")[client], device=self.device) for n in "xy")
        mean, scale = (
            torch.tensor(self.settings[n], device=self.device) for n in ("mean", "scale")
        )
        return ((x / 255 - mean) / scale).flatten(0, -4).permute(0, 3, 1, 2), y.flatten()

    def report_accuracy(self, net: nn.Module) -> None:
        tests = (self.tensors("test", client) for client in range(self.settings["clients"]))
        with torch.no_grad():
            scores = [float((net(x).argmax(1) == y).float().mean()) for x, y in tests]
        print(f"final accuracy: {np.mean(scores):.4f}")
