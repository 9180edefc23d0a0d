"""The disruption budgets that evictions must keep. None stands for those that the caller may not list."""

from collections.abc import Sequence

from gpuslice.core.planning.pdb import Budgets
from gpuslice.kube.api import Api, ignoring
from gpuslice.kube.records.cluster import DisruptionBudget

MAY_CHOOSE_OTHERS = " A disruption budget may make it choose others, or none."


async def read_budgets(api: Api) -> list[DisruptionBudget] | None:
    with ignoring(403):
        return await api.items("/apis/policy/v1/poddisruptionbudgets", DisruptionBudget)
    return None


def in_force(budgets: Sequence[DisruptionBudget] | None) -> Budgets:
    return Budgets(filter(None, (each.budget() for each in budgets or ())))
