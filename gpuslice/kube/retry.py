"""Retrying, apart from service.py so that a command that only watches imports no web server."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from gpuslice.kube.api import ApiError

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30.0


async def until_done(work: Callable[[], Awaitable[None]]) -> None:
    """Do something once, however long the API server is away."""
    pause = 0.0
    while True:
        try:
            return await work()
        except ApiError as error:
            raise_if_cancelled(error)
            log.warning("%s will be retried: %s", name_of(work), error)
            await asyncio.sleep(pause := pause_after(error, pause))


def raise_if_cancelled(error: Exception) -> None:
    """An error during clean-up replaces a cancellation. Whoever cancelled would wait for ever on a retry.

    Such clean-up is a bug, so the error goes on to end the service, which is then restarted.
    """
    if (task := asyncio.current_task()) and task.cancelling():
        raise error


def pause_after(error: ApiError, last_pause: float) -> float:
    """An outage can end at any moment, but a refusal lasts until someone changes something."""
    return min(max(last_pause * 2, 1), _LONGEST_PAUSE) if error.is_refusal else 1


def name_of(work: Callable[..., object]) -> str:
    return name_of(work.func) if isinstance(work, partial) else work.__qualname__
