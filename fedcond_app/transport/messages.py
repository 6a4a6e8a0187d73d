"""A message to one client, with what the round loop tells every client beside it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from pydantic import BaseModel, Field

from fedcond.partitions.schema import Schema
from fedcond_app.config.settings import REVISION
from fedcond_app.storage.card import Scaling

DESCRIBE = "query.describe"
STATISTIC = "query.statistic"
SURVEY = "query.survey"
CHECK = "query.check"
KEYS = "query.keys"  # the stages of secure aggregation that carry no data
REWIND = "query.rewind"
DEVICE = "query.device"

# What a simulated host tells the server beside a reply. Neither mods nor strategies see it.
ASIDE, KEPT = "fedcond/aside", "fedcond/kept"


class RoundContext(BaseModel, frozen=True):
    token: str = Field(pattern=r"^[0-9a-f][0-9a-f-]*$")  # it names a folder at each site
    folder: str = ""  # the run folder, in simulation
    revision: int = REVISION  # a resumed run's own, which a bare `flwr run` cannot know
    round: int = 0
    last: bool = False  # whether training is over
    data_schema: Schema | None = None
    scaling: Scaling | None = None
    agreed: dict[str, list[float]] = {}
    statistic: str | None = None
    kept_rounds: tuple[int, ...] = ()
    trains: bool = True  # false for an unseen client
    took_part: bool = False  # whether this client must already have state


@dataclass(frozen=True)
class ClientMessage:
    message: Message
    context: RoundContext
    cohort: int | None = None  # neighbours with one number are answered together

    @property
    def client(self) -> int:
        return self.message.metadata.dst_node_id


def in_cohorts(messages: Iterable[ClientMessage]) -> Iterator[list[ClientMessage]]:
    for cohort, members in groupby(messages, lambda sent: sent.cohort):
        while group := list(islice(members, 1 if cohort is None else None)):
            yield group


def failure(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def text_record(**texts: str) -> RecordDict:
    return RecordDict({"text": ConfigRecord(dict(texts))})


def text_of(content: RecordDict, name: str) -> str:
    return str(content.config_records["text"][name])


def allow_messages() -> None:
    """Let `Message(...)` work outside Flower's runtimes. It uses a private API."""
    from flwr.common.constant import SUPERLINK_NODE_ID
    from flwr.supercore.task_identity import TaskIdentity

    for name, value in (("task_id", 0), ("run_id", 0), ("node_id", SUPERLINK_NODE_ID)):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, value)
