"""An engine, as its clients see it: what they may reach, and where their things last."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from flwr.app import RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as StoredRecords

from fedcond_app.storage.files import write_bytes


class ClientEngine:
    """As it is in process. The other engines differ from it below."""

    shares_data = True  # whether samples may leave a client, as references and Others need
    shares_disk = True  # if not, a client's files must outlast a power cut, and serve on their own
    overall_budget: tuple[float, float] | None = None  # epsilon and delta, over all runs
    own_model = False  # whether a site's config has put another model in the place of the run's

    def __init__(self) -> None:
        self._states: dict[int, RecordDict] = defaultdict(RecordDict)

    def place(self, node: int) -> int:
        """Return which of the host's clients has this number in the run."""
        return node

    def mod_state(self, node: int) -> AbstractContextManager[RecordDict]:
        """Lend a client's `context.state` for one message."""
        return nullcontext(self._states[node])


class OnRay(ClientEngine):
    """Any worker may get a client's next message, so its state waits on the shared disk."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    @contextmanager
    def mod_state(self, node: int) -> Iterator[RecordDict]:
        file = self._scratch / "mod-state" / str(node)
        before = file.read_bytes() if file.exists() else b""
        state = recorddict_from_proto(StoredRecords.FromString(before))
        try:
            yield state
        finally:
            if (after := recorddict_to_proto(state).SerializeToString()) != before:
                write_bytes(file, after)


class AtSite(ClientEngine):
    """Each message starts a new process. The SuperNode holds `state` between them."""

    shares_data = shares_disk = False

    def __init__(self, state: RecordDict, budget: tuple[float, float] | None = None) -> None:
        self._state, self.overall_budget = state, budget

    def place(self, node: int) -> int:
        return 0

    def mod_state(self, node: int) -> AbstractContextManager[RecordDict]:
        return nullcontext(self._state)
