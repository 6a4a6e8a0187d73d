"""Every setting of a run: the same keys in `--run-config`, on the command line and in sweeps."""

import os
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field

from fedcond.errors import InputError
from fedcond.partitions.scenarios.dealing import Request
from fedcond.partitions.sources.limits import MOST_CLIENTS
from fedcond.partitions.sources.named import NAMES
from fedcond_app.config import plugins
from fedcond_app.config.base import Checked, inline_toml, read_list, read_table, read_toml
from fedcond_app.config.client_models import ClientModels

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Rate = Annotated[float, Field(gt=0)]
Part = Annotated[float, Field(gt=0, lt=1)]
Clients = Annotated[int, Field(ge=0, le=MOST_CLIENTS)]
Fraction = Annotated[float, Field(gt=0, le=1)]

REVISION = 2
SITES = "sites"
# How a file is written, which may differ from one to the next.
FILE_KEYS = ("label-column", "missing-values", "header", "decimal", "encoding", "sheet", "censored")
# Sites may join a deployed run when it is resumed.
SITE_COUNT_KEYS = frozenset({"clients", "unseen-clients"})
# These change how a run is carried out, not what it computes, so a resumed run may change them.
EXECUTION_KEYS = frozenset(
    {"out", "resume", "data-dir", "timeout", "quorum", "checkpoint-every", "device"}
    | {"tensorboard", "mlflow"}
)


def as_stored(config: Mapping[str, Any]) -> dict[str, Any]:
    """Add the key that format 1 lacked, with the value that it stood for."""
    return {"revision": 1, **config}


def new_token() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def out_path(out: str | Path | None) -> Path:
    return (Path(out).expanduser() if out else Path("runs") / new_token()).absolute()


def whole_path(model: str) -> str:
    """A pretrained model goes by a folder or by a name on the hub."""
    return str(folder.absolute()) if (folder := Path(model).expanduser()).is_dir() else model


class DataSettings(Checked):
    """Which data is read, and how."""

    prefers_quantities: ClassVar[bool] = False

    dataset: str = Field("digits", description="A data set's name, a path, `hf:NAME`, or `sites`")
    second_dataset: str = Field("", description="The other data set of `shift=domain`")
    data_dir: str = Field("", description="Holds data sets; empty for `~/.cache/fedcond`")
    task: Literal["auto", "classification", "regression"] = Field(
        "auto", description="Whether the label is a class or a quantity"
    )
    label_column: str = Field("", description="By name or number from 1; empty for the usual names")
    client_column: str = Field("", description="The column that names each row's client")
    group_column: str = Field("", description="Rows that share this value stay in one split")
    order_column: str = Field("", description="The latest rows by this column are held out")
    text_column: str = Field("", description="The column that holds text, for the `backbone`")
    image_column: str = Field("", description="The column that holds paths of images, likewise")
    backbone: str = Field("", description="A frozen pretrained encoder, by name or folder")
    backbone_size: Annotated[int, Field(ge=32)] | Auto = Field(
        "auto", description="The side at which it sees images; `auto`: its own"
    )
    max_tokens: Annotated[int, Field(ge=8, le=8192)] = Field(
        256, description="Longer texts are cut"
    )
    ignore_columns: str = Field("", description="Columns to leave out, separated by commas")
    columns: Literal["same", "shared", "all"] = Field(
        "same", description="Where clients' columns differ: refuse, keep the shared, or add gaps"
    )
    schema_: str = Field("", description="A file with the classes and columns, agreed beforehand")
    categorical_columns: str = Field("", description="Columns whose numbers are only codes")
    label_map: str = Field("", description='New classes, as in `{healthy = [0], ill = "*"}`')
    missing_values: str = Field("", description="Further marks for no value, separated by commas")
    header: Literal["auto", "yes", "no"] = Field("auto", description="Whether tables have one")
    decimal: Literal["auto", ".", ","] = Field("auto", description="A table's decimal mark")
    encoding: str = Field("auto", description="A table's text encoding")
    sheet: str = Field("", description="Of a workbook; empty for the first")
    censored: Literal["refuse", "bound"] = Field("refuse", description="`bound` reads <5 as 5")
    signals: Literal["auto", "yes", "no"] = Field("auto", description="Whether arrays hold signals")
    image_size: Positive | Auto = Field("auto", description="The side that images are resized to")
    image_channels: Annotated[int, Field(ge=1, le=3)] | Auto = Field(
        "auto", description="1 for grey, 3 for colour"
    )
    samples_per_client: Count = Field(0, description="Training samples each; 0 shares out all")
    test_samples_per_client: Count = Field(0, description="0: an equal share, but at least 100")
    test_fraction: Part = Field(0.2, description="Held out where the data has no test split")
    seed: Annotated[int, Field(ge=0, lt=2**63)] = Field(0, description="Fixes every random draw")
    revision: Annotated[int, Field(ge=1, le=REVISION)] = Field(
        REVISION, description="Of defaults and splits; a stored run keeps its own"
    )

    @property
    def deployed(self) -> bool:
        return self.dataset == SITES

    @property
    def cache(self) -> Path:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fedcond"
        return Path(self.data_dir or usual).expanduser()

    def backbones(self) -> dict[str, str]:
        """Return the encoders by role, or one under "" whose kind is its role."""
        if "=" not in self.backbone:
            return {"": self.backbone} if self.backbone else {}
        table = read_table(self.backbone, "backbone")
        if set(table) - {"text", "image"} or not all(isinstance(n, str) for n in table.values()):
            raise InputError('backbone is one name, or {text = "NAME", image = "NAME"}')
        return dict(sorted(table.items()))

    def given_form(self) -> dict[str, Any]:
        """Return what `schema` holds: an inline TOML table, or a file's."""
        if self.schema_.lstrip().startswith("{") or not self.schema_:
            return read_table(self.schema_, "schema")
        return read_toml(Path(self.schema_).expanduser())

    def own_split(self) -> Request:
        """Return what a client needs to split its own data into training and tests."""
        return Request(
            samples_per_client=self.samples_per_client,
            test_samples_per_client=self.test_samples_per_client,
            test_fraction=self.test_fraction,
            seed=self.seed,
            revision=self.revision,
        )

    def for_new_files(self, reading: Mapping[str, Any]) -> Self:
        """How the training files were written says nothing about new ones."""
        unknown = {"header": "auto", "decimal": "auto", "encoding": "auto", "sheet": ""}
        return self.parse(self.as_config() | unknown | dict(reading))

    def anchored(self) -> Self:
        """Make paths absolute, for processes that work in another directory."""
        changes: dict[str, Any] = {"data_dir": str(self.cache.absolute())}
        changes |= {"schema_": inline_toml(self.given_form())} if self.schema_ else {}
        if encoders := {role: whole_path(name) for role, name in self.backbones().items()}:
            changes["backbone"] = encoders.get("") or inline_toml(encoders)
        for name in ("dataset", "second_dataset", "embedding", "public_data"):
            value = getattr(self, name, "")
            scheme = "hf:" if value.startswith("hf:") else ""
            path = Path(value.removeprefix(scheme)).expanduser()
            places = [path] if scheme or name == "embedding" else [path, self.cache / path]
            found = next(filter(Path.exists, places), None)
            if value and value not in (*NAMES, SITES) and found:
                changes[name] = f"{scheme}{found.absolute()}"
        return self.model_copy(update=changes)


class RunSettings(DataSettings):
    """What runs of networks and of tree ensembles have in common."""

    kind: ClassVar[str]

    clients: Clients = Field(10, ge=1, description="Training clients, or sites to wait for")
    unseen_clients: Clients | Auto = Field(
        "auto", description="Clients that never train: see the scenarios"
    )
    shift_args: str = Field("", description="The scenario's arguments, as an inline TOML table")
    positive_class: str = Field("", description="Of two; empty for the rare one, or else the last")
    decision_threshold: Part | Literal["none", "f1", "balanced"] = Field(
        "none", description="A probability, or what each site's own should be best at"
    )
    min_count: Positive = Field(10, description="What fewer rows hold does not leave a real site")
    mods: str = Field("", description="Flower mods around each client, as `module:name`s")
    timeout: Rate = Field(3600.0, description="Seconds to wait for a reply, or for sites to join")
    out: str = Field("", description="The run folder; empty for a new one under `runs/`")
    resume: bool = Field(False, description="Go on with the run in `out`")

    @property
    def named_unseen(self) -> int:
        return 0 if self.unseen_clients == "auto" else self.unseen_clients

    @property
    def least_count(self) -> int:
        return self.min_count if self.revision > 1 else 1

    @property
    def chooses_threshold(self) -> bool:
        return self.decision_threshold in ("f1", "balanced")

    def deciding(self) -> dict[str, Any]:
        """Return the settings that a result depends on."""
        return {key: value for key, value in self.as_config().items() if key not in EXECUTION_KEYS}

    def loaded_mods(self) -> list[Any]:
        return [plugins.import_target(m, f"mods={m}") for m in read_list(self.mods, "mods")]

    def placed(self) -> Self:
        """Return them with absolute paths, and with the run's folder chosen."""
        return self.anchored().replacing(out=str(out_path(self.out)))


Kind = TypeVar("Kind", bound=RunSettings)


class Settings(RunSettings):
    """A run of one method."""

    kind = "network"

    shift: str = Field(
        "auto", description="`auto`: `natural` if the data names clients, else `label` or `iid`"
    )
    clusters: Annotated[int, Field(ge=1, le=10_000)] | Auto = Field(
        "auto", description="True clusters: 2, or 4 for `combined`"
    )
    validation_fraction: Part = Field(
        0.2, description="Of training data, for methods that validate"
    )
    score_on: Literal["test", "validation"] = Field(
        "test", description="`validation` scores a part of the training data, for tuning"
    )
    tasks: Positive = Field(1, description="Above 1, each client's data arrives in that many parts")
    replay: Count = Field(50, description="Samples of earlier tasks that a client remembers")

    method: str = Field("conditional", description="A method's name, a plug-in, or `module:Class`")
    method_args: str = Field("", description="The method's arguments, as an inline TOML table")
    statistic: str = Field("auto", description="`none`, `eigenvalues`, `sketch` or a plug-in")
    statistic_args: str = Field("", description="The statistic's arguments")
    statistic_scaling: Literal["local", "federated"] = Field(
        "local", description="`federated` sends each statistic once, to standardise it"
    )
    embedding: str = Field("", description="A timm model, by name or folder, to take features from")
    embedding_size: Annotated[int, Field(ge=32)] = Field(
        64, description="The side at which it sees images, unless it needs its own"
    )
    model: str = Field("auto", description="`auto`: `cnn` for images and signals, else `mlp`")
    model_args: str = Field("", description="The model's arguments")
    client_models: str = Field("", description="Models that clients take in turn, or by name")
    public_data: str = Field(
        "", description="Unlabelled samples on which `fedmosaic` aligns models"
    )
    head: str = Field(
        "", description="The output layer's name; empty to find it by running the model"
    )
    standardize: bool = Field(True, description="Scale inputs by the clients' pooled moments")

    rounds: Positive = Field(30, le=1_000_000, description="Rounds of training")
    local_epochs: Positive = Field(1, description="Passes over a client's data in each round")
    batch_size: Positive = Field(32, description="Of local training")
    lr: Rate = Field(0.01, description="Of local training")
    lr_schedule: str = Field("constant", description="How the rate changes over the rounds")
    lr_schedule_args: str = Field("", description="The schedule's arguments")
    optimizer: str = Field("sgd", description="`sgd`, `adam`, `adamw` or `module:Class`")
    optimizer_args: str = Field("", description="The optimiser's arguments")
    loss: str = Field("auto", description="Of local training; `auto`: cross-entropy, or `mse`")
    loss_args: str = Field("", description="The loss's arguments")
    class_weight: str = Field("none", description="`balanced`, or by class, as in `{ill = 10}`")
    augment: str = Field("", description="`crop`, `flip` or other transforms, separated by commas")
    augment_args: str = Field("", description="By transform, as in `{crop = {padding = 2}}`")
    momentum: Annotated[float, Field(ge=0, lt=1)] = Field(
        0.9, description="Of `sgd`; restarts each round"
    )
    weight_decay: Annotated[float, Field(ge=0)] = Field(0.0, description="Of local training")
    fraction_train: Fraction = Field(1.0, description="The share of clients in each round")
    server_optimizer: Literal["auto", "none", "momentum", "adam"] = Field(
        "auto", description="`auto`: `adam` for the conditional methods, else `none`"
    )
    server_lr: Rate | Auto = Field("auto", description="`auto`: 0.01 for `adam`, else 1")
    eval_every: Count = Field(
        0, description="Rounds between evaluations; 0 for five, evenly spaced"
    )
    eval_clients: Clients = Field(
        0, description="A seeded sample of clients to evaluate; 0 for all"
    )
    others_samples: Count = Field(500, description="Test samples behind Others; 0 turns it off")

    secure_aggregation: bool = Field(False, description="The server sees only sums over clients")
    dp_epsilon: Rate | Literal["none"] = Field("none", description="Each record's privacy budget")
    dp_delta: Part = Field(1e-5, description="The delta that goes with any epsilon")
    dp_clip: Rate = Field(1.0, description="The largest norm of one record's gradient")

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto`: a GPU if visible")
    cohort: Literal["auto", "true", "false"] = Field(
        "auto", description="Whether many clients train as one computation"
    )
    precision: Literal["float32", "bfloat16"] = Field("float32", description="Of training steps")
    quorum: Fraction = Field(0.5, description="The share of asked clients that must answer soundly")
    checkpoint_every: Count = Field(
        1, description="Rounds between checkpoints; 0 for the last only"
    )
    mlflow: str = Field("", description="A tracking URI to log to, such as `sqlite:///mlflow.db`")
    tensorboard: bool = Field(False, description="Log evaluations to the run folder")

    def anchored(self) -> Self:
        anchored = super().anchored()
        if store := re.fullmatch(r"sqlite:///([^/].*)", self.mlflow):
            return anchored.model_copy(update={"mlflow": f"sqlite:///{Path(store[1]).absolute()}"})
        return anchored

    @property
    def private(self) -> bool:
        return self.dp_epsilon != "none"

    def for_client(self, number: int, name: str) -> Self:
        """Return them with one client's own model."""
        if not self.client_models:
            return self
        own = ClientModels.read(self.client_models).of(number, name)
        return self.model_copy(update={"client_models": "", **own})

    def each_model(self) -> list[Self]:
        """Return them once for each model that a client may have."""
        listed = ClientModels.read(self.client_models).distinct() if self.client_models else [{}]
        each = (self.model_copy(update={"client_models": "", **own}) for own in listed)
        return list(dict.fromkeys(each))

    @property
    def text_bytes(self) -> int:
        """How much of each text an adapted model reads."""
        return 8 * self.max_tokens

    @property
    def adapts(self) -> bool:
        return any(own.model == "lora" for own in self.each_model())

    def extends(self, rounds: int) -> bool:
        """Tell whether a run of fewer rounds is the start of this one."""
        open_ended = self.lr_schedule in ("constant", "step", "exponential")
        return self.rounds > rounds and open_ended and self.tasks == 1 and not self.private

    def task_of(self, server_round: int) -> int:
        return max(server_round - 1, 0) * self.tasks // self.rounds

    def evenly_spaced_rounds(self) -> set[int]:
        return {-(-self.rounds * step // 5) for step in range(1, 6)}

    def evaluation_rounds(self) -> set[int]:
        if self.private and self.deployed:  # the budget pays for one
            return {self.rounds}
        if not self.eval_every:
            return self.evenly_spaced_rounds()
        return {*range(self.eval_every, self.rounds, self.eval_every), self.rounds}
