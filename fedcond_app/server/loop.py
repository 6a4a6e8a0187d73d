"""The one round loop. It drives a Strategy's public methods, and adds what `start` lacks."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedcond.errors import InputError, RunError
from fedcond.strategies.core.federation import Federation
from fedcond.strategies.core.method import Method
from fedcond.strategies.core.protocols import Store
from fedcond.strategies.core.weights import Weights, from_record, number, to_record, unpack
from fedcond_app.hosting.parcels import REWIND, STATISTIC, Briefing, Parcel, Transport, text_of
from fedcond_app.learning.learner import buffer_names, head_names
from fedcond_app.learning.recipe import Recipe
from fedcond_app.learning.schema import Description
from fedcond_app.learning.statistics import Scaling
from fedcond_app.server.fleet import Fleet
from fedcond_app.server.observers import Observer
from fedcond_app.storage.checkpoints import Checkpoint, Checkpoints, Progress, Score
from fedcond_app.storage.files import DamagedError
from fedcond_app.storage.run_folder import RunFolder
from fedcond_app.storage.store import DiskStore


def build_method(recipe: Recipe, store: Store, nodes: int, clusters: Sequence[int] = ()) -> Method:
    settings, model = recipe.settings, recipe.new_model()
    federation = Federation(
        seed=settings.seed,
        fraction_train=settings.fraction_train,
        server_optimizer=recipe.choice.server_optimizer or "none",
        server_lr=None if settings.server_lr == "auto" else settings.server_lr,
        clusters=2 if settings.clusters == "auto" else settings.clusters,
        head=head_names(model),
        buffers=buffer_names(model),
        new_start=recipe.new_start,
        store=store,
    )
    if recipe.choice.kind.reference:
        federation = replace(
            federation,
            clusters=max(clusters, default=federation.clusters - 1) + 1,
            true_clusters=dict(enumerate(clusters)),
            train_centrally=recipe.train_centrally,
            task_of=settings.task_of,
        )
    return recipe.choice.build(federation, nodes)


class RoundLoop:
    def __init__(
        self,
        recipe: Recipe,
        roster: Sequence[Description],
        transport: Transport,
        folder: RunFolder,
        briefing: Briefing,
        observer: Observer,
    ) -> None:
        self._recipe, self._settings, self._roster = recipe, recipe.settings, roster
        self._transport, self._observer = transport, observer
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._store = DiskStore(folder.server_store, durable=self._settings.deployed)
        nodes = sum(client.seen for client in roster)
        self.method = build_method(recipe, self._store, nodes, [c.cluster for c in roster])
        self._fleet = Fleet(
            transport, roster, briefing, self._settings.quorum, self.method.fault, observer.warn
        )
        self._arrays = to_record(recipe.start)
        self._clock = time.perf_counter()
        self._moved_when_scored = 0

    @property
    def progress(self) -> Progress:
        return self._fleet.progress

    @property
    def weights(self) -> Weights:
        return from_record(self._arrays)

    def run(self) -> None:
        if self._checkpoints.rounds():
            self._resume()
        else:
            self._agree_on_scaling()
            self._save()
        settings, every = self._settings, self._settings.checkpoint_every
        for server_round in range(self.progress.round + 1, settings.rounds + 1):
            self._train(server_round)
            self.progress.round = server_round
            self._tick()
            if server_round == settings.rounds or (every and server_round % every == 0):
                self._save()
            self._observer.advanced(self.progress)
        self._enter(settings.rounds + 1)
        for _ in self._fleet.exchange((), self._evaluations(settings.rounds), self._record):
            pass
        self._tick()
        self._observer.advanced(self.progress)

    def _train(self, server_round: int) -> None:
        self._enter(server_round)
        evaluations = self._evaluations(server_round - 1)
        messages = self.method.configure_train(
            server_round, self._arrays, ConfigRecord(), self._fleet
        )
        replies = self._fleet.exchange(messages, evaluations, self._record)
        arrays, _ = self.method.aggregate_train(server_round, replies)
        for _ in replies:  # whatever the method has left unread still counts for the quorum
            pass
        if arrays is not None:
            self._arrays = arrays
            if not all(np.isfinite(array).all() for array in self.weights.values()):
                raise RunError(f"round {server_round}: the server's model diverged; try a lower lr")

    def _enter(self, server_round: int) -> None:
        kept = tuple(self._checkpoints.rounds())
        self._store.at(server_round - 1, server_round, kept)
        update = {"round": server_round, "kept_rounds": kept, "scaling": self.progress.scaling}
        self._fleet.briefing = self._fleet.briefing.model_copy(update=update)

    def _evaluations(self, server_round: int) -> Iterable[Message]:
        if server_round not in self._settings.evaluation_rounds():
            return ()
        method, arrays = self.method, self._arrays
        self._moved_when_scored = self.progress.bytes_up + self.progress.bytes_down
        return (
            method.message(
                node, method.serve(node, arrays), server_round, kind=MessageType.EVALUATE
            )
            for node in range(len(self._roster))
        )

    def _record(self, reply: Message) -> None:
        content = reply.content
        loss = number(content, "loss", -1.0)
        self.progress.scores.append(
            Score(
                round=self.progress.round,
                client=reply.metadata.src_node_id,
                accuracy=number(content, "accuracy"),
                loss=loss if 0 <= loss < np.inf else None,
                steps=int(number(content, "steps")),
                facts={name: number(content, name) for name in content["facts"]},
                model_sha256=text_of(content, "model_sha256") if "text" in content else None,
                bytes_moved=self._moved_when_scored,
                seconds=self.progress.seconds,
            )
        )

    def _agree_on_scaling(self) -> None:
        statistic = self._recipe.statistic
        if statistic is None or self._settings.statistic_scaling != "federated":
            return
        self._enter(1)
        asks = [Message(RecordDict(), node, STATISTIC) for node in self._fleet.get_node_ids()]
        vectors = []
        for reply in self._fleet.exchange(asks):
            vectors.append(unpack(reply.content, "statistic")["statistic"])
            if (
                vectors[-1].shape != (self._recipe.vector_size,)
                or not np.isfinite(vectors[-1]).all()
            ):
                name = self._roster[reply.metadata.src_node_id].name
                raise RunError(f"client {name} sent a malformed statistic")
        self.progress.scaling = Scaling.fit(vectors, of_logs=statistic.positive)
        self.progress.bytes_down += 2 * sum(vector.nbytes for vector in vectors)

    def _tick(self) -> None:
        now = time.perf_counter()
        self.progress.seconds += now - self._clock
        self._clock = now

    def _save(self) -> None:
        self._checkpoints.save(Checkpoint(self.progress, self.weights, self.method.state()))

    def _resume(self) -> None:
        """Take the server and every client back to the latest checkpoint that all have whole."""
        if obstacle := self.method.resume_obstacle():
            raise InputError(f"cannot resume: {obstacle}")
        problems = []
        for server_round in self._checkpoints.rounds():
            try:
                checkpoint = self._checkpoints.load(server_round)
                self._store.rewind(server_round)
                self._rewind_clients(checkpoint.progress)
            except DamagedError as error:
                problems.append(f"round {server_round}: {error}")
                continue
            for problem in problems:
                self._observer.warn(f"skipped the checkpoint of {problem}")
            self._checkpoints.drop_after(server_round)
            self._fleet.progress = checkpoint.progress
            # Flower's mods compare the order of names, which the file has not kept.
            names = dict.fromkeys([*self._recipe.start, *checkpoint.weights])
            self._arrays = to_record({name: checkpoint.weights[name] for name in names})
            self.method.restore(checkpoint.method_state)
            self._observer.advanced(self.progress)
            return
        raise InputError(f"cannot resume from any checkpoint: {'; '.join(problems)}")

    def _rewind_clients(self, progress: Progress) -> None:
        def parcel(node: int) -> Parcel:
            update = {"round": progress.round, "took_part": node in progress.took_part}
            briefing = self._fleet.briefing.model_copy(update=update)
            return Parcel(Message(RecordDict(), node, REWIND), briefing)

        for sent, reply in list(self._transport.deliver(map(parcel, range(len(self._roster))))):
            name = self._roster[sent.client].name
            # Only damage is a reason to go further back; a silent client may return.
            if reply.has_error():
                raise RunError(f"cannot resume: client {name}: {reply.error.reason}")
            if damage := text_of(reply.content, "damage"):
                raise DamagedError(f"client {name}: {damage}")
