"""Keeps a part of a team's maximum for a large pod, which the team's own small pods would starve.

No GPU is held meanwhile, since the team has no right to more of them.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

from gpuslice.core.placement.packing import least_charge
from gpuslice.core.planning.groups import Unit, units
from gpuslice.core.planning.order import teams_of
from gpuslice.core.planning.outlook import Outlook
from gpuslice.core.planning.plan import Steps
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.state.queue import PendingPod, Queue
from gpuslice.core.state.team_use import Counting, Earmark, charges


def earmarks(outlook: Outlook, queue: Queue, old: Sequence[PendingPod]) -> Steps[dict[str, Earmark]]:
    """For each team, for the first of the `old` pods that will be within its maximum when others end."""
    fleet, found, staying = outlook.present, dict[str, Earmark](), None
    if not any(team.max for team in fleet.policy.teams):
        return found
    usable_mib = max(fleet.table.sizes.values)
    # An earmark that a hold caused could end that hold, and then itself, over and over.
    holds = [claim for claim in fleet.promised.values() if claim.hold]
    used_mib = {t.name: fleet.teams.mib(t, Counting.ALL, holds) for t in fleet.policy.teams if t.max}
    for unit in units(fleet, queue, (pod for pod in old if not fleet.own(pod.uid))):
        for team in teams_of(fleet.policy, unit[0]):
            if team.max_mib is None or team.name in found or unit[0].applicant.least_mib > usable_mib:
                continue
            mib = sum(least_charge(pod.applicant.asked(fleet.policy), usable_mib) for pod in unit)
            if used_mib[team.name] + mib > team.max_mib:
                staying = (yield from _staying_mib(outlook)) if staying is None else staying
                if staying[team.name] + mib <= team.max_mib:
                    found[team.name] = Earmark(mib, _with_those_ahead(queue, unit))
        yield
    return found


def _with_those_ahead(queue: Queue, unit: Unit) -> frozenset[Applicant]:
    """By their places, since pods that were created in one second have the same rank."""
    ahead = itertools.takewhile(lambda pod: pod.uid != unit[0].uid, (pod for pod, _ in queue.waiting()))
    return frozenset(pod.applicant for pod in (*ahead, *unit))


def _staying_mib(outlook: Outlook) -> Steps[Counter[str]]:
    totals = Counter[str]()
    for node in outlook.table.nodes:
        if node.claims:
            totals += charges(outlook.policy, node, node.claims)
            yield
    return totals
