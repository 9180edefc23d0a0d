"""Changes to its request, quota or team that would let a pod run. Each is tried with the extender's code."""

import bisect
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec import structs

from gpuslice.advice.ceilings import lower_ceiling
from gpuslice.advice.leavers import after_rivals
from gpuslice.advice.scheduler_checks import Rules
from gpuslice.advice.trial import Trial, as_pending
from gpuslice.core.placement.packing import largest_first
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.policy.teams import Team
from gpuslice.core.request import keys
from gpuslice.core.request.gpu_selector import GpuChoice
from gpuslice.core.request.quantity import format_mib, in_one_unit
from gpuslice.core.request.types import CUDA_CONTEXT_MIB, Ask, ComputeMode, resolve
from gpuslice.kube.records import Pod
from gpuslice.terminal.words import counted, some_of


def other_requests(trial: Trial, pod: Pod, rules: Rules, applicant: Applicant) -> Iterator[str]:
    request, offered = applicant.request, trial.plan.table.mask(trial.offered(rules))
    lead = largest_first(applicant.asked(trial.fleet.policy))[0]

    def fits(within: Trial = trial, /, **changes: object) -> bool:
        changed = structs.replace(applicant, request=structs.replace(request, **changes))
        return within.fits(as_pending(pod, changed, rules), offered)

    def sized(mib: int) -> tuple[Ask, ...]:
        limit = lead.limit if lead.limit != lead.size and isinstance(lead.limit, int) else mib
        resized = {"size": mib, "limit": limit}
        return tuple(
            structs.replace(a, **resized) if a.container == lead.container else a for a in request.asks
        )

    largest = max((gpu.usable_mib for name in trial.names for gpu in trial.node(name).gpus), default=0)
    is_share = applicant.wants_shares and len(request.asks) == 1  # whose size depends on the node
    too_much = largest + 1 if is_share else min(resolve(lead.size, largest), largest + 1)
    sizes = range(CUDA_CONTEXT_MIB + 1, too_much + 1)
    fitting = bisect.bisect(sizes, False, key=lambda mib: not fits(asks=sized(mib)))
    if 0 < fitting < len(sizes):
        whose = f" for the container {lead.container}" * (len(request.asks) > 1)
        instead = ", in place of its pool's share" * is_share
        less = " or less" * fits(asks=sized(sizes[0]))  # a limit may be too many times a smaller request
        bounds = _bounds(trial, applicant.namespace)
        binding = (each for each in bounds if fits(each.changed(None), asks=sized(sizes[fitting])))
        bound = next((f" That is as much as {each.name} has room for." for each in binding), "")
        yield f"Ask for {format_mib(sizes[fitting - 1])}{less}{whose}{instead}.{bound}"
    if request.choice and fits(choice=GpuChoice()):
        given = {keys.ALLOW_GPUS: request.choice.allow, keys.DENY_GPUS: request.choice.deny}
        yield f"Remove {' and '.join(key for key, names in given.items() if names)}."
    for count in range(request.gpu_count - 1, 0, -1):
        if fits(gpu_count=count, needs_nvlink=request.needs_nvlink and count > 1):
            yield f"Ask for {counted(count, 'GPU')}."
            break
    if request.needs_nvlink and fits(needs_nvlink=False):
        yield f"Remove {keys.NVLINK}, to accept GPUs that are not all joined by NVLink."
    settled = applicant.asked(trial.fleet.policy).asks
    yield from lower_ceiling(request.asks, settled, lambda asks: fits(asks=asks))
    for mode in ComputeMode:
        if fits(asks=tuple(structs.replace(ask, mode=mode, any_mode=False) for ask in request.asks)):
            named = (keys.CONTAINER_MODE.format(ask.container) for ask in request.asks)
            yield f"Set {some_of(list(named))} to {mode}."


def smaller_group(size: int) -> str:
    return f"Run it with {counted(size, 'pod')}, and set {keys.GROUP_SIZE} to match."


class _Bound(NamedTuple):
    name: str
    mib: int
    used: Callable[[Trial], int]
    changed: Callable[[int | None], Trial]
    team: str = ""


def _bounds(trial: Trial, namespace: str) -> Iterator[_Bound]:
    def used_by(team: Team, within: Trial) -> int:
        return within.plan.teams.mib(team)

    if (mib := trial.plan.policy.quota_mib(namespace)) is not None:
        changed = partial(trial.with_quota, namespace)
        yield _Bound(
            f"the quota of {namespace}", mib, lambda within: within.plan.used_mib(namespace), changed
        )
    for team in trial.plan.policy.teams_of(namespace).values():
        if team.max_mib is not None:
            changed = partial(trial.with_max, team.name)
            yield _Bound(
                f"the max of the team {team.name}", team.max_mib, partial(used_by, team), changed, team.name
            )


def higher_bounds(
    trial: Trial, applicant: Applicant, start: Callable[[Trial], Trial | None]
) -> Iterator[str]:
    """`start` returns a fork in which the waiting pods run, if they can."""
    for bound in _bounds(trial, applicant.namespace):
        kept_mib = trial.earmarked_mib(bound.team, applicant)
        needed_mib = bound.used(after) + kept_mib if (after := start(bound.changed(None))) else 0
        if needed_mib > bound.mib and start(raised := bound.changed(needed_mib)):
            needed, used, whole = in_one_unit(needed_mib, bound.used(trial), bound.mib)
            yield f"Have {bound.name} raised to {needed}: {used} of {whole} is taken.{after_rivals(raised)}"
