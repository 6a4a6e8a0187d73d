"""The in-process engine: parcels go straight to a host, whose clients run on threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from flwr.app import Message

from fedcond_app.hosting.parcels import Parcel, failure

_QUEUED_PER_WORKER = 8


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ThreadTransport:
    def __init__(
        self, handle: Callable[[Parcel], Message], workers: int, timeout: float | None = None
    ) -> None:
        self._handle, self._timeout = handle, timeout
        self._window = _QUEUED_PER_WORKER * workers
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="fedcond-client")

    def deliver(self, parcels: Iterable[Parcel]) -> Iterator[tuple[Parcel, Message]]:
        waiting = iter(parcels)
        running: deque[tuple[Parcel, Future[Message]]] = deque()
        while True:
            for parcel in islice(waiting, self._window - len(running)):
                running.append((parcel, self._pool.submit(self._handle, parcel)))
            if not running:
                return
            parcel, future = running.popleft()
            try:
                reply = future.result(self._timeout)
            except TimeoutError:
                future.cancel()
                reply = failure(parcel.message, f"no reply within {self._timeout:g} s")
            yield parcel, reply

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
