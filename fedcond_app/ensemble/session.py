"""An ensemble run at the server: train, measure, fit, score, and save the chosen one."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Message

from fedcond.errors import InputError, RunError, one_line
from fedcond.strategies.core.weights import Weights, digest, to_record, under, unpack
from fedcond.strategies.ensemble.interface import Combination, Combiner, Committee
from fedcond_app.ensemble import saved, scoring
from fedcond_app.ensemble.settings import EnsembleSettings
from fedcond_app.hosting.parcels import Briefing, Parcel, Transport, allow_messages, text_record
from fedcond_app.learning.schema import Description, Schema, agree
from fedcond_app.server.results import versions
from fedcond_app.storage.files import read_json, write_csv, write_json
from fedcond_app.storage.run_folder import RunFolder


@dataclass
class Cost:
    """What one combiner would cost if it ran alone."""

    exchanges: int = 0
    bytes: int = 0

    def add(self, *moved: Weights) -> None:
        self.exchanges += 1
        self.bytes += sum(array.nbytes for arrays in moved for array in arrays.values())


class EnsembleSession:
    def __init__(
        self, settings: EnsembleSettings, folder: RunFolder, token: str, transport: Transport
    ) -> None:
        self._settings, self._folder, self._transport = settings, folder, transport
        self._briefing = Briefing(token=token, folder="" if settings.deployed else str(folder.path))
        self._sites: list[str] = []

    def run(
        self,
        meet: Callable[[Briefing], list[Description]],
        seat: Callable[[Sequence[Description]], None] = lambda _: None,
        on_fitted: Callable[[int], None] = lambda _: None,
    ) -> dict[str, Any]:
        allow_messages()
        started, head = (
            time.perf_counter(),
            {"kind": saved.KIND, "config": self._settings.as_config()},
        )
        write_json(self._folder.result, head | {"status": "running"})
        try:
            roster = meet(self._briefing)
            seat(roster)
            found = self._conduct(roster, agree(roster, standardize=True), on_fitted)
        except BaseException as error:
            status = "failed" if isinstance(error, Exception) else "interrupted"
            with suppress(RunError):
                write_json(self._folder.result, head | {"status": status, "error": one_line(error)})
            raise
        tail = {"versions": versions("xgboost"), "seconds": round(time.perf_counter() - started, 3)}
        write_json(self._folder.result, head | {"status": "completed"} | found | tail, durable=True)
        return read_json(self._folder.result)

    def _conduct(
        self, roster: list[Description], schema: Schema, on_fitted: Callable[[int], None]
    ) -> dict[str, Any]:
        self._sites = [site.name for site in roster]
        self._briefing = self._briefing.model_copy(update={"data_schema": schema})
        combiners = self._settings.combiners()
        for name, combiner in combiners.items():
            try:
                combiner.check(self._sites)
            except ValueError as error:
                raise InputError(f"method-args of {name}: {error}") from None
        grown = self._ask("grow", {})
        costs = {name: Cost() for name in combiners}
        fitted, warnings = {}, []
        for name, committee in self._committees(combiners, grown, costs).items():
            try:
                fitted[name] = combiners[name].fit(committee)
            except ValueError as error:
                warnings.append(f"{name} could not be fitted: {error}")
            on_fitted(len(fitted) + len(warnings))
        groups = [int(own["test_groups"]) for own in grown]
        by_group = all(groups) and sum(groups) >= scoring.ENOUGH_GROUPS
        if few_groups := any(groups) and not by_group:
            warnings.append(
                f"{sum(groups)} test groups are too few to resample, so the intervals resample "
                "rows: they hold for these groups only, and are far too narrow for new ones"
            )
        rows = self._score(combiners, fitted, costs, by_group)
        # On a handful of groups, a combiner that was fitted to them wins without being better.
        flattered = {name for name, own in combiners.items() if few_groups and own.uses_validation}
        chosen = self._choose(rows, flattered)
        packed, card = saved.pack([fitted[chosen]]), {"method": chosen, "sites": self._sites}
        saved.save(self._folder, packed, self._settings, schema, **card)
        if self._settings.deployed:
            self._ask("keep", packed, **card)
        per_site = ((r["method"], s, *e.values()) for r in rows for s, e in r["sites"].items())
        write_csv(self._folder.metrics, ("method", "site", "mae", "rmse"), per_site)
        if silent := [row["method"] for row in rows if row.get("alarms") == 0]:
            warnings.append(f"never reached the threshold on test rows: {', '.join(silent)}")
        return {
            "chosen": chosen,
            "model_sha256": digest(packed),
            "bootstrap_unit": "group" if by_group else "row",
            "warnings": warnings,
            "sites": [
                s.model_dump(include={"name", "train_examples", "test_examples"}) for s in roster
            ],
            "methods": rows,
        }

    def _committees(
        self, combiners: Mapping[str, Combiner], grown: list[Weights], costs: Mapping[str, Cost]
    ) -> dict[str, Committee]:
        """Run the one pass over validation rows that all combiners share."""
        models = tuple(own["model"].tobytes() for own in grown)
        counts, means, variances = np.array([own["labels"] for own in grown]).T
        centre = float(np.average(means, weights=counts))
        spread = (
            float(np.sqrt(np.average(variances + (means - centre) ** 2, weights=counts))) or 1.0
        )
        packed = saved.pack([Combination({}, models)])
        names = [name for name, own in combiners.items() if own.uses_validation]
        replies = (
            self._ask("measure", packed, names=names, centre=centre, spread=spread) if names else []
        )
        committees = {}
        for name, combiner in combiners.items():
            measured = [under(f"{names.index(name)}/", r) for r in replies] if name in names else []
            if combiner.uses_site_models:
                costs[name].add(*grown)
            if measured:
                costs[name].add(*[packed] * len(grown), *measured)

            def ask(
                request: Weights, sites: Sequence[int] | None, name: str = name
            ) -> list[Weights]:
                answers = self._ask("ask", request, sites, name=name)
                costs[name].add(*[request] * len(answers), *answers)
                return answers

            centroids = np.stack([own["centroid"] for own in grown])
            growth, seed = self._settings.growth, self._settings.seed
            committees[name] = Committee(
                self._sites, counts, models, centroids, measured, ask, growth, seed
            )
        return committees

    def _score(
        self,
        combiners: Mapping[str, Combiner],
        fitted: Mapping[str, Combination],
        costs: Mapping[str, Cost],
        by_group: bool,
    ) -> list[dict[str, Any]]:
        packed = saved.pack(list(fitted.values()))
        replies = self._ask("score", packed, names=list(fitted), by_group=by_group)
        rows = []
        for place, (name, combination) in enumerate(fitted.items()):
            combiner, cost = combiners[name], costs[name]
            sums = [under(f"{place}/", reply) for reply in replies]
            count, error = np.sum([own["validation"] for own in sums], axis=0)
            tested = sum(own["units"][:, 0].sum() for own in sums)
            delivery = combination.size * len(sums) if cost.exchanges else 0
            copies = 1 if cost.exchanges else len(sums)  # `own`: a site holds one of the models
            state = combination.state
            rows.append(
                {
                    "method": name,
                    "family": combiner.family,
                    "federated": combiner.federated,
                    "validation_mae": float(error / count),
                    **scoring.measures(sums, self._sites, self._settings.seed),
                    "half_width": combiner.half_width(state),
                    "exchanges": cost.exchanges,
                    "bytes": cost.bytes + delivery,
                    "model_bytes": combination.size // copies,
                    "trees": combiner.trees(combination) // copies,
                    "microseconds_per_row": float(
                        1e6 * sum(own["seconds"] for own in sums) / tested / copies
                    ),
                    "left_each_site": combiner.sends,
                    "weights": {
                        self._sites[site]: float(weight)
                        for site, weight in zip(
                            state.get("sites", ()), state.get("weights", ()), strict=False
                        )
                    },
                }
            )
        return rows

    def _choose(self, rows: list[dict[str, Any]], flattered: set[str]) -> str:
        wanted = self._settings.choose
        errors = {row["method"]: row["validation_mae"] for row in rows if row["federated"]}
        if not errors or wanted not in ("auto", *errors):
            raise RunError(f"there is no fitted combiner to save for choose={wanted}")
        best: str = min(errors, key=lambda name: (name in flattered, errors[name]))
        return best if wanted == "auto" else wanted

    def _ask(
        self, step: str, arrays: Weights, only: Sequence[int] | None = None, /, **details: Any
    ) -> list[Weights]:
        """One exchange. Every combiner needs every site, so any failure ends the run."""
        content = text_record(details=json.dumps(details))
        content["arrays"] = to_record(arrays)
        sites = range(len(self._sites)) if only is None else only
        parcels = (
            Parcel(Message(content, site, f"query.{step}"), self._briefing) for site in sites
        )
        answers = []
        for parcel, reply in self._transport.deliver(parcels):
            site = self._sites[parcel.client]
            if reply.has_error():
                raise RunError(f"site {site} failed: {reply.error.reason}")
            answers.append(unpack(reply.content))
            if step != "ask" and not all(np.isfinite(a).all() for a in answers[-1].values()):
                raise RunError(f"site {site} sent NaN or infinity")
        return answers
