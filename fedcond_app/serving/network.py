"""A finished run's networks, read back from its folder."""

import io
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from flwr.app import RecordDict
from torch import Tensor, nn

from fedcond.errors import InputError, suggestion
from fedcond.partitions.dataset import Array
from fedcond.strategies.core.protocols import MemoryStore
from fedcond.strategies.core.weights import Weights, to_record, without
from fedcond_app.config.settings import Settings
from fedcond_app.learning.conditioning import set_vector
from fedcond_app.learning.machine import one_thread_each
from fedcond_app.learning.setup import ModelSetup
from fedcond_app.learning.statistics import scaled
from fedcond_app.learning.tensors import predict_logits
from fedcond_app.serving.inputs import read_inputs, read_reference
from fedcond_app.storage.card import Card
from fedcond_app.storage.checkpoints import Checkpoints
from fedcond_app.storage.files import read_arrays, write_bytes
from fedcond_app.storage.run_folder import RunFolder
from fedcond_app.storage.store import DiskStore
from fedcond_app.transport.messages import allow_messages

if TYPE_CHECKING:
    import pandas as pd

_NEW_SITE = 2**40  # a node id that no client of a run has
_CHUNK = 4096


@dataclass(frozen=True)
class ClientModel:
    """One client's final model."""

    _setup: ModelSetup
    _module: nn.Module
    training_steps: int = 0  # what it cost a new site
    labelled: bool = True  # false for a new site that was served from its inputs alone

    @property
    def classes(self) -> tuple[str, ...]:
        return self._setup.schema.classes

    def probabilities(self, x: Array) -> Array:
        """Take images as bytes (samples, height, width, channels), or rows in the agreed form."""
        with one_thread_each():
            chunks = (self._setup.encode(x[at : at + _CHUNK]) for at in range(0, len(x), _CHUNK))
            logits = torch.cat([predict_logits(self._module, chunk) for chunk in chunks])
        return self._setup.task.predictions(logits).numpy()

    def predict(self, source: str | Path) -> "pd.DataFrame":
        """Label a table, an `.npz` file, an image or a folder of images."""
        import pandas as pd

        names, x = read_inputs(Path(source), self._setup.settings, self._setup.schema)
        chances = self.probabilities(x)
        labels = [self.classes[best] for best in chances.argmax(axis=1)]
        columns = {"input": names, "label": labels, "probability": chances.max(axis=1)}
        each = {f"p({name})": chances[:, at] for at, name in enumerate(self.classes)}
        return pd.DataFrame(columns | each)

    def export(self, path: str | Path) -> None:
        """Write a `torch.export` program from raw inputs to probabilities, with its schema."""
        example = torch.tensor(self._setup.made_up_inputs(2))
        program = torch.export.export(
            _Whole(self._setup, self._module).eval(),
            (example,),
            dynamic_shapes=({0: torch.export.Dim("samples")},),
        )
        archive = io.BytesIO()
        schema = json.dumps({"format": 1, **self._setup.schema.model_dump()})
        torch.export.save(program, archive, extra_files={"schema.json": schema})
        write_bytes(Path(path), archive.getvalue())


class _Whole(nn.Module):
    def __init__(self, setup: ModelSetup, model: nn.Module) -> None:
        super().__init__()
        self.encoder, self.model, self._task = setup.encoder, model, setup.task

    def forward(self, raw: Tensor) -> Tensor:
        return self._task.predictions(self.model(self.encoder(raw)))


class SavedNetwork:
    def __init__(self, folder: RunFolder, card: Card, settings: Settings) -> None:
        self._folder, self._card = folder, card
        self._rounds = card.stopped_after or settings.rounds
        self._setup = ModelSetup(settings, card.data_schema, "cpu")

    def client(self, name: str | None = None) -> ClientModel:
        """Return a client's model. A site's own folder has one, which needs no name."""
        clients, settings = self._card.clients, self._setup.settings
        if name is None and len(clients) > 1:
            raise InputError("say whose model to use: --client NAME, or --reference DATA")
        entry = clients.get(next(iter(clients)) if name is None else name)
        if entry is None:
            raise InputError(f"the run has no client {name!r}; {suggestion(str(name), clients)}")
        file = self._folder.weights
        if entry.model_sha256 and (self._setup.choice.kind.Client.personal or not file.exists()):
            file = self._folder.personal_model(entry.model_sha256)
        statistic = self._folder.statistic(entry.index, settings.task_of(self._rounds))
        needed = [file, statistic] if self._setup.statistic else [file]
        at_the_server = settings.deployed and self._folder.manifest.exists()
        if at_the_server and not all(map(Path.exists, needed)):
            raise InputError(f"the model of {name} stays at that site: use its state folder there")
        vector = None
        if self._setup.statistic:
            vector = scaled(read_arrays(statistic)["statistic"], self._card.scaling)
        return self._model(read_arrays(file), vector)

    def new_site(self, reference: str | Path) -> ClientModel:
        """Serve a site that never took part as the method serves an unseen client."""
        if not self._folder.weights.exists():
            raise InputError("a new site is served from the server's run folder, not from a site's")
        setup = self._setup
        x, y = read_reference(Path(reference), setup.settings, setup.schema)
        if (model := self.serve(x, y)) is None:
            raise InputError(f"found no labels in {reference}, which {setup.settings.method} needs")
        return model

    def serve(self, x: Array, y: Array | None) -> ClientModel | None:
        setup, agreed = self._setup, self._card.agreed
        with one_thread_each():
            if y is None:
                blind = setup.unlabelled(x, self._served, agreed)
                return replace(self._model(blind, None), labelled=False) if blind else None
            vector = scaled(setup.summarise(x, y), self._card.scaling) if setup.statistic else None
            learner = setup.learner(x, y, vector, server_round=self._rounds, in_round=False)
            weights = setup.client(learner, MemoryStore(), agreed).personalise(self._served)
        return self._model(weights, vector, learner.steps)

    @cached_property
    def _served(self) -> RecordDict:
        """What the method sends a client that never trained."""
        folder, rounds = self._folder, self._rounds
        fixed = self._setup.blueprint.anatomy.fixed
        allow_messages()
        store = DiskStore(folder.server_store).at(rounds, rounds + 1)
        method = self._setup.method(store, len(self._card.clients), {})
        checkpoints = Checkpoints(folder.checkpoints)
        if method.Client.personal and rounds in checkpoints.rounds():
            method.restore(checkpoints.load(rounds).method_state)
        content = method.serve(_NEW_SITE, to_record(without(fixed, read_arrays(folder.weights))))
        return method.message(_NEW_SITE, content, rounds).content

    def _model(self, weights: Weights, vector: Array | None, steps: int = 0) -> ClientModel:
        module = self._setup.blueprint.for_work(self._setup.device)
        if vector is not None:
            set_vector(module, np.asarray(vector))
        return ClientModel(self._setup, self._setup.predictor(module, weights).eval(), steps)
