"""The change to a compute ceiling that would let a pod run."""

import bisect
from collections.abc import Callable, Iterator, Sequence

from msgspec import structs

from gpuslice.core.request import keys
from gpuslice.core.request.ceiling import PER_PERCENT, format_ceiling
from gpuslice.core.request.types import Ask
from gpuslice.terminal.words import some_of


def lower_ceiling(
    written: Sequence[Ask], settled: Sequence[Ask], fits: Callable[[tuple[Ask, ...]], bool]
) -> Iterator[str]:
    """The `settled` asks also have the ceiling of the pod's class, which the pod's own would replace."""

    def with_ceiling(container: str, ceiling: int) -> tuple[Ask, ...]:
        return tuple(
            structs.replace(a, max_compute=ceiling) if a.container == container else a for a in written
        )

    highest = max(settled, key=lambda ask: ask.max_compute)
    lower = range(PER_PERCENT, highest.max_compute, PER_PERCENT)
    own = [keys.CONTAINER_CEILING.format(ask.container) for ask in written if ask.max_compute]
    fitting = bisect.bisect(lower, False, key=lambda each: not fits(with_ceiling(highest.container, each)))
    if fitting:
        key = keys.CONTAINER_CEILING.format(highest.container)
        yield f"Set {key} to {format_ceiling(lower[fitting - 1])} or less."
    elif own and fits(tuple(structs.replace(ask, max_compute=0) for ask in written)):
        yield f"Remove {some_of(own)}, to run with no compute ceiling."
