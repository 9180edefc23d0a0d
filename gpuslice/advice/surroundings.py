"""What bears on one waiting pod beside the fleet. The caller may lack the right to read any of it."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuslice.advice.budgets import read_budgets
from gpuslice.advice.rollouts import Rollout, read_rollout
from gpuslice.advice.stale_nodes import WrittenLease, read_leases
from gpuslice.fleet.load import Fleet
from gpuslice.kube.api import Api
from gpuslice.kube.records import Pod
from gpuslice.kube.records.cluster import DisruptionBudget


class Surroundings(Struct, frozen=True):
    budgets: Sequence[DisruptionBudget] | None = None  # None if they are not known
    rollout: Rollout | None = None
    leases: Mapping[str, WrittenLease] = {}


async def read_surroundings(api: Api, fleet: Fleet, pod: Pod) -> Surroundings:
    return Surroundings(await read_budgets(api), await read_rollout(api, pod), await read_leases(api, fleet))
