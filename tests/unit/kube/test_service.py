import asyncio
import time
from functools import partial
from itertools import pairwise

import pytest

from gpuslice.kube.api import ApiError
from gpuslice.kube.retry import until_done
from gpuslice.kube.service import every
from tests.virtual_time import in_virtual_time


async def refused(error, tried):
    tried.set()
    raise error


FAILURES = pytest.mark.parametrize(
    ("repeat", "error"),
    [
        (partial(every, 1), ApiError(429, "slow down")),
        (partial(every, 1), KeyError("a bug")),
        (until_done, ApiError(500, "away")),
    ],
)


@FAILURES
async def test_work_with_arguments_outlives_a_failure_and_is_named_in_the_log(repeat, error, caplog):
    tried = asyncio.Event()
    task = asyncio.create_task(repeat(partial(refused, error, tried)))
    await tried.wait()
    assert not task.done()
    assert caplog.messages[0].startswith("refused ")
    task.cancel()


@FAILURES
@in_virtual_time
async def test_work_that_fails_while_it_is_cancelled_is_not_retried(repeat, error):
    started = asyncio.Event()

    async def work():
        if not started.is_set():
            started.set()
            try:
                await asyncio.Future()
            finally:
                raise error

    task = asyncio.create_task(repeat(work))
    await started.wait()
    task.cancel()
    await asyncio.wait([task], timeout=60)
    assert task.done()
    assert task.exception() is error


async def pauses(repeat, statuses):
    """The seconds between rounds that fail with these statuses. 200 succeeds."""
    times, done = [], asyncio.Event()

    async def work():
        times.append(time.monotonic())
        if len(times) > len(statuses):
            done.set()
        elif (status := statuses[len(times) - 1]) != 200:
            raise ApiError(status, "no")

    task = asyncio.create_task(repeat(work))
    await done.wait()
    task.cancel()
    return [round(later - earlier) for earlier, later in pairwise(times)]


@pytest.mark.parametrize("repeat", [partial(every, 0.1), until_done])
@in_virtual_time
async def test_refused_work_backs_off_but_an_outage_does_not(repeat):
    assert await pauses(repeat, [403, 404, 422, 400, 403, 403, 403, 503]) == [1, 2, 4, 8, 16, 30, 30, 1]
    assert await pauses(repeat, [None, 500, 429, 409, 401, 408, None]) == [1] * 7


@in_virtual_time
async def test_success_or_news_ends_the_back_off():
    assert await pauses(partial(every, 0.1), [403, 403, 403, 200, 403]) == [1, 2, 4, 0, 1]
    news = asyncio.Event()
    asyncio.get_running_loop().call_later(20, news.set)
    assert await pauses(partial(every, 0.1, sooner=news), [403] * 5) == [1, 2, 4, 8, 5]
