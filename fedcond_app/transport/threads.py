"""The in-process engine: messages go straight to a host, whose clients run on threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice
from typing import Protocol

from flwr.app import Message

from fedcond.partitions.population import Population
from fedcond_app.config.settings import RunSettings
from fedcond_app.storage.run_folder import RunFolder
from fedcond_app.transport.engine import Simulation
from fedcond_app.transport.messages import ClientMessage, failure

_QUEUED_PER_WORKER = 8


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Handler(Protocol):
    def handle(self, sent: ClientMessage) -> Message: ...

    def cancel(self) -> None: ...


class Workers:
    def __init__(self, host: Handler, count: int, timeout: float | None = None) -> None:
        self._host, self._timeout = host, timeout
        self._window = _QUEUED_PER_WORKER * count
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="fedcond-client")

    def deliver(self, messages: Iterable[ClientMessage]) -> Iterator[tuple[ClientMessage, Message]]:
        waiting = iter(messages)
        running: deque[tuple[ClientMessage, Future[Message]]] = deque()
        while True:
            for sent in islice(waiting, self._window - len(running)):
                earlier = [future for other, future in running if other.client == sent.client]
                running.append((sent, self._pool.submit(self._after, earlier, sent)))
            if not running:
                return
            sent, future = running.popleft()
            try:
                reply = future.result(self._timeout)
            except TimeoutError:
                future.cancel()
                reply = failure(sent.message, f"no reply within {self._timeout:g} s")
            yield sent, reply

    def close(self) -> None:
        self._host.cancel()
        self._pool.shutdown(cancel_futures=True)

    def _after(self, earlier: list[Future[Message]], sent: ClientMessage) -> Message:
        wait(earlier)
        return self._host.handle(sent)


class Threads(Simulation):
    server_device = None

    def __init__(
        self, new_host: Callable[[RunSettings, Population, RunFolder], Handler], workers: int | None
    ) -> None:
        self._new_host, self._size = new_host, workers or usable_cpus()

    @contextmanager
    def connected(self, folder: RunFolder) -> Iterator[None]:
        host = self._new_host(self._settings, self._population, folder)
        self._workers = Workers(host, self._size, self._settings.timeout)
        try:
            yield
        finally:
            self._workers.close()

    def deliver(self, messages: Iterable[ClientMessage]) -> Iterator[tuple[ClientMessage, Message]]:
        return self._workers.deliver(messages)
