"""The threads of a run. The first one to fail ends them all."""

import http.client
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

from gpuslice.lab.errors import ApiError, InvariantError

T = TypeVar("T")

# Far longer than any recovery, and shorter than the five minutes after which kube-scheduler retries a pod
# by itself, which would hide a lost wake-up.
PATIENCE_SECONDS = 200
_POLL_SECONDS = 0.1
_MOST_THREADS = 32


class _Over(Exception):
    """Unwinds a thread that waits when the run ends."""


class Crew(AbstractContextManager["Crew"]):
    """Leaving the block waits for every thread, and raises the first failure."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "chaos")
        self._over = threading.Event()
        self._failures: list[BaseException] = []

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._over.set()
        self._pool.shutdown()
        if self._failures and (error is None or isinstance(error, _Over)):
            raise self._failures[0] from None

    def start(self, work: Callable[[], None]) -> Future[None]:
        def guarded() -> None:
            try:
                work()
            except _Over:
                pass
            except Exception as error:
                self._failures.append(error)
                self._over.set()

        return self._pool.submit(guarded)

    def repeat(self, seconds: float, work: Callable[[], None]) -> None:
        """Go on until the run ends. A round that the API server fails is made up for by the next."""

        def rounds() -> None:
            while True:
                _unless_unavailable(work)
                self.sleep(seconds)

        self.start(rounds)

    def sleep(self, seconds: float) -> None:
        if self._over.wait(seconds):
            raise _Over

    def until(self, probe: Callable[[], T | None], what: str) -> T:
        """Call `probe` until it returns something true. To wait in vain is a violation too."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := _unless_unavailable(probe)):
            if time.monotonic() > deadline:
                raise InvariantError([f"gave up after {PATIENCE_SECONDS} s waiting for {what}"])
            self.sleep(_POLL_SECONDS)
        return value

    def insist(self, call: Callable[[], T], what: str) -> T:
        """Repeat a call until a server answers it, whatever the answer is."""
        return self.until(lambda: (call(),), what)[0]

    def until_none(self, find: Callable[[], list[str]]) -> None:
        """Wait for what `find` complains of to pass, and raise whatever does not."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (complaints := _unless_unavailable(find)) != []:
            if time.monotonic() > deadline:
                raise InvariantError(complaints or ["the API server does not answer"])
            self.sleep(3 * _POLL_SECONDS)


def _unless_unavailable(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except (OSError, http.client.HTTPException):
        return None
    except ApiError as error:
        # An API server that is starting refuses some calls with 403, until its admission plugins are ready.
        if error.status >= 500 or error.status in (403, 429):
            return None
        raise
