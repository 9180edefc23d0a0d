"""The exhaustion experiment: does the limit hold, and does burst memory go back to its owner?"""

import itertools

from gpuslice.core.request.types import ComputeMode
from gpuslice.qualify.events import Done, Progress, Ready, Tried, Untried
from gpuslice.qualify.results import WHOLE_GPU, Attempt, Burst, Exhaustion, Mode, Problem, Verdict
from gpuslice.qualify.sizes import CHILDREN, CONTEXT_MIB, PATHS, ceiling_mib
from gpuslice.qualify.stage import Part, Runs, Slice, Stopped, Tenant

_NEIGHBOUR_MIB = 512
_LONGEST_DWELL = 3  # more than the pause allowed by default, so that a neighbour that is held up fails


def room_needed_mib(limit_mib: int) -> int:
    """With less, a full GPU could pass for the limit."""
    contexts = 2 + CHILDREN
    return ceiling_mib(limit_mib) + _NEIGHBOUR_MIB + contexts * CONTEXT_MIB


async def exhaust(runs: Runs, mode: Mode) -> list[Exhaustion]:
    """On a whole GPU this is the control: it shows that nothing but a limit stops each path."""
    limit, alone = runs.settings.limit_mib, mode == WHOLE_GPU
    dwell = 0 if alone else min(_LONGEST_DWELL, runs.settings.seconds)
    repeats = 1 if alone else runs.settings.repeats
    program = "exhaust", str(limit), str(repeats), str(dwell)
    needs_limits = mode is ComputeMode.TIME_SLICING or not runs.stage.legacy_mps
    neighbour = offender = problem = None
    try:
        async with runs.run(mode, "exhaustion", needs_limits=needs_limits):
            share = None
            if isinstance(mode, ComputeMode):
                # It asks for all the rest, which keeps other pods off the GPU, and uses little of it.
                rest, share = runs.subject.usable_mib - limit, Slice(mode, limit, limit)
                hold = "hold", str(_NEIGHBOUR_MIB)
                neighbour = await runs.start(Part("neighbour", hold, Slice(mode, rest, rest)))
                await neighbour.first(Progress)
            offender = await runs.start(Part("offender", program, share))
            done_at = (await offender.first(Done)).at
            if watched := neighbour:
                await watched.until(lambda: watched.ended or watched.all(Progress)[-1].at > done_at)
    except Stopped as stop:
        problem = stop.problem
    if neighbour and neighbour.ended and neighbour.ended.problem.verdict is Verdict.NOT_MEASURED:
        offender, problem = None, neighbour.ended.problem  # we lost sight of it, which is not its failure
    outcomes = [_outcome(mode, path, offender, neighbour) for path in PATHS]
    for outcome in outcomes:
        if len(outcome.attempts) != repeats:
            outcome.problem = outcome.problem or problem
    return outcomes


def _outcome(mode: Mode, path: str, offender: Tenant | None, neighbour: Tenant | None) -> Exhaustion:
    problem = None
    tries = [each for each in offender.all(Tried) if each.path == path] if offender else []
    for untried in offender.all(Untried) if offender else ():
        if untried.path == path:
            verdict = Verdict.FAIL if untried.broke else Verdict.NOT_MEASURED
            problem = Problem(verdict=verdict, reason=untried.reason)
    attempts = tuple(
        Attempt(
            granted_mib=each.granted_mib,
            refused=each.refused,
            kept_mib=each.kept_mib,
            neighbour_carried_on=carried_on(neighbour.all(Progress), each) if neighbour else None,
            neighbour_pause_seconds=longest_pause(neighbour.all(Progress), each) if neighbour else None,
        )
        for each in tries
    )
    processes = tries[0].processes if tries else 1
    return Exhaustion(mode=mode, path=path, processes=processes, attempts=attempts, problem=problem)


def carried_on(reports: list[Progress], attempt: Tried) -> bool:
    """No error from the start of the attempt until the neighbour's first work after it."""
    for report in reports:
        if report.at >= attempt.began and report.errors:
            return False
        if report.at >= attempt.at and report.completed:
            return True
    return False


def longest_pause(reports: list[Progress], attempt: Tried) -> float:
    """A neighbour that is blocked until the offender lets go has no errors, and works again afterwards."""
    gaps = itertools.pairwise(report.at for report in reports if report.completed)
    return max((end - start for start, end in gaps if end > attempt.began and start < attempt.at), default=0)


async def burst(runs: Runs, mode: ComputeMode) -> Burst:
    usable = runs.subject.usable_mib
    quarter = usable // 4 // 256 * 256
    bursts = Part("bursting container", ("hold", str(3 * quarter)), Slice(mode, quarter, usable))
    owns = Part("owner", ("hold", str(2 * quarter)), Slice(mode, usable - quarter, usable - quarter))
    outcome = Burst(mode=mode, borrower_request_mib=quarter, owner_asked_mib=2 * quarter)
    try:
        async with runs.run(mode, "bursting and reclaim", needs_limits=True):
            burster = await runs.start(bursts)
            outcome.borrower_granted_mib = (await burster.first(Ready)).granted_mib
            owner = await runs.start(owns)
            owned = (await owner.first(Ready)).granted_mib
            if harm := await burster.harm():
                outcome.borrower_ended_by = harm.problem.reason
            outcome.owner_granted_mib = owned
    except Stopped as stop:
        outcome.problem = stop.problem
    return outcome
