"""What a client does with a model: train it, or make it its own and score it."""

import math
import threading
from functools import cached_property

import numpy as np
import torch
from flwr.app import Message, MessageType, MetricRecord, RecordDict
from torch import Tensor, nn
from torch.nn import functional

from fedcond.partitions.dataset import Array
from fedcond.partitions.population import Population
from fedcond.partitions.randomness import generator
from fedcond.strategies.core.method import EXAMPLES
from fedcond.strategies.core.weights import Weights, digest, to_record
from fedcond_app.config.settings import Settings
from fedcond_app.hosting.parcels import STATISTIC, Briefing, text_record
from fedcond_app.hosting.resident import Resident, TaskData
from fedcond_app.learning.learner import TorchLearner, load_weights, predict_logits
from fedcond_app.learning.machine import keep_freed_memory
from fedcond_app.learning.recipe import Recipe
from fedcond_app.learning.schema import Schema
from fedcond_app.learning.statistics import scaled
from fedcond_app.storage.card import Card, Entry
from fedcond_app.storage.files import write_arrays
from fedcond_app.storage.run_folder import RunFolder

_MOST_OTHERS = 25


class Work:
    def __init__(
        self,
        settings: Settings,
        schema: Schema,
        population: Population,
        folder: RunFolder,
        cancelled: threading.Event,
    ) -> None:
        self._settings, self._population, self._folder = settings, population, folder
        keep_freed_memory()
        self._recipe = Recipe(settings, schema)
        self._cancelled = cancelled

    def answer(self, resident: Resident, briefing: Briefing, message: Message) -> Message:
        torch.set_num_threads(1)  # for this thread
        kind, now = message.metadata.message_type, briefing.round
        data = resident.task_data(self._recipe, self._settings.task_of(now))
        if kind == STATISTIC:
            if data.statistic is None or self._settings.statistic_scaling != "federated":
                raise PermissionError("the statistic is sent for federated scaling only")
            statistic = to_record({"statistic": data.statistic})
            return Message(RecordDict({"statistic": statistic}), reply_to=message)
        learner = self._learner(data, briefing, message.metadata.dst_node_id)
        training = kind != MessageType.EVALUATE
        store = resident.store().at(now - training, now, briefing.kept_rounds)
        choice = self._recipe.choice
        client = choice.kind.Client(learner, store, choice.params)
        if training:
            return Message(client.train(message.content), reply_to=message)
        weights = client.personalise(message.content)
        load_weights(learner.model, weights)
        x, y = resident.test(self._recipe, data.classes_met)
        scores = self._score(learner.model, x, y) | {"steps": client.earlier_steps + learner.steps}
        content = RecordDict()
        if now == self._settings.rounds:
            client.facts |= self._score_on_others(learner.model, resident)
            if client.personal or self._settings.deployed:
                content = text_record(model_sha256=self._keep(weights, resident, briefing))
        content["metrics"], content["facts"] = (
            MetricRecord({**scores}),
            MetricRecord({**client.facts}),
        )
        return Message(content, reply_to=message)

    def _learner(self, data: TaskData, briefing: Briefing, client: int) -> TorchLearner:
        vector = None if data.statistic is None else scaled(data.statistic, briefing.scaling)

        def export() -> Weights:
            samples = {"x": data.x.cpu().numpy(), "y": data.y}
            return samples if vector is None else samples | {"vector": vector}

        return self._recipe.learner(
            data.x,
            data.y,
            vector,
            groups=data.groups,
            server_round=briefing.round,
            client=client,
            export=None if self._settings.deployed else export,
            cancelled=self._cancelled,
        )

    def _score(self, model: nn.Module, x: Array, y: Array) -> dict[str, float]:
        logits = predict_logits(model, self._recipe.encode(x)).cpu()
        if not logits.isfinite().all():
            raise FloatingPointError("its model predicts NaN or infinity")
        labels = torch.tensor(y)
        loss = float(functional.cross_entropy(logits, labels))
        right = int((logits.argmax(dim=1) == labels).sum())
        scores = {EXAMPLES: len(y), "accuracy": right / len(y)}
        return scores | ({"loss": loss} if math.isfinite(loss) else {})

    def _score_on_others(self, model: nn.Module, resident: Resident) -> dict[str, float]:
        """Score a training client's model on other clients' tests, which only a simulation can."""
        if self._settings.deployed or not self._settings.others_samples or not resident.share.seen:
            return {}
        x, y, owners = self._probe
        others = [owner for owner in np.unique(owners) if owner != resident.index]
        if not others:
            return {}
        right = predict_logits(model, x).argmax(dim=1).cpu().numpy() == y
        return {"others_accuracy": float(np.mean([right[owners == o].mean() for o in others]))}

    @cached_property
    def _probe(self) -> tuple[Tensor, Array, Array]:
        """A few test samples from each of a few training clients, with their labels and owners."""
        population, schema = self._population, self._recipe.schema
        rng = generator(self._settings.seed, "others")
        seen = [index for index, share in enumerate(population.shares) if share.seen]
        owners = sorted(rng.permutation(seen)[:_MOST_OTHERS].tolist())
        each = max(1, self._settings.others_samples // len(owners))
        parts = [
            population.view(o, rng.permutation(population.shares[o].test)[:each]) for o in owners
        ]
        return (
            self._recipe.encode(np.concatenate([schema.inputs(part) for part in parts])),
            np.concatenate([schema.labels(part) for part in parts]),
            np.repeat(owners, [len(part) for part in parts]),
        )

    def _keep(self, weights: Weights, resident: Resident, briefing: Briefing) -> str:
        """Save the final model. A site also gets the card that `fedcond predict` needs."""
        sha256, deployed = digest(weights), self._settings.deployed
        if not (file := self._folder.personal_model(sha256)).exists():
            write_arrays(file, weights, durable=deployed)
        if deployed:
            Card(
                settings=self._settings.as_config(),
                data_schema=self._recipe.schema,
                scaling=briefing.scaling,
                clients={resident.share.name: Entry(index=resident.index, model_sha256=sha256)},
            ).write(self._folder)
        return sha256
