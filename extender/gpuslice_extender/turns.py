"""Runs a planner on the event loop without holding up kube-scheduler's calls."""

import asyncio
import time
from typing import TypeVar

from gpuslice.core.planning.plan import Steps

T = TypeVar("T")

_TURN_SECONDS = 0.00025  # a call takes several turns of the loop, and waits this long in each
_SECONDS_AT_FULL_SPEED = 0.25
_REST_PER_WORK = 3  # so a long plan takes a quarter of a core


async def in_turns(steps: Steps[T], *, rests: bool = True) -> T:
    spent = 0.0
    try:
        while True:
            began = time.perf_counter()
            while (turn := time.perf_counter() - began) < _TURN_SECONDS:
                next(steps)
            spent += turn
            await asyncio.sleep(turn * _REST_PER_WORK if rests and spent > _SECONDS_AT_FULL_SPEED else 0)
    except StopIteration as end:
        result: T = end.value
        return result
