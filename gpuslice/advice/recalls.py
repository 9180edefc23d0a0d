"""What gpuslice does for a pod that waits for whole GPUs from the device plugin."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuslice.advice.budgets import MAY_CHOOSE_OTHERS, in_force
from gpuslice.advice.trial import Trial
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.pdb import Budgets
from gpuslice.core.planning.plan import finish
from gpuslice.core.planning.recall import in_turn
from gpuslice.core.planning.recall_search import Recall, RecallSearch
from gpuslice.core.state.claim import Claim
from gpuslice.core.state.whole_gpus import WaitingPod
from gpuslice.kube.records.cluster import DisruptionBudget
from gpuslice.terminal.words import counted, some_of

_HIGHEST_PRIORITY = 2**31


class Outlook(NamedTuple):
    text: str
    is_provided_for: bool = False


def outlook(trial: Trial, uid: str, budgets: Sequence[DisruptionBudget] | None) -> Outlook | None:
    """None unless kube-scheduler lacks GPUs for the pod, and some that it may use are borrowed."""
    whole, index = trial.fleet.cache.whole_gpus.state, trial.fleet.cache.holder_index
    if (pod := whole.waiting.get(uid)) is None:
        return None
    if not (borrowed := sum(pod.may_run_on(holder.node) for holder in index.holders.values())):
        return None
    waits = (
        f"is waiting for {counted(pod.gpus, 'whole GPU')}, and gpuslice has borrowed "
        f"{counted(borrowed, 'GPU')} on the nodes that it may use."
    )
    if not pod.may_preempt:
        return Outlook(f"{waits} No slice is evicted for it, because it has preemptionPolicy: Never.")
    kept = in_force(budgets)

    def after(earlier: Iterable[WaitingPod], pod: WaitingPod, within: Budgets = kept) -> Recall | None:
        rules = EvictionRules(trial.fleet.now(), within)
        search = RecallSearch(trial.placer, whole, index.holders.values(), index.relied_on, {}, rules)
        for other in earlier:
            if recall := finish(search.cheapest(other)):
                search.take(recall)
        return finish(search.cheapest(pod))

    queue = in_turn(whole)
    if recall := after(queue[: queue.index(pod)] if pod in queue else queue, pod):
        doubt = MAY_CHOOSE_OTHERS if recall.victims and budgets is None else ""
        return Outlook(f"{waits} {_describe(recall)}{doubt}", True)
    if after([], pod):
        reason = "The GPUs that could go back are for other whole-GPU pods, which are ahead of it."
    elif recall := after([], pod, Budgets()):
        reason = f"Disruption budgets prevent the eviction of {_named(recall.victims)}, of lower priority."
    elif after([], pod._replace(priority=_HIGHEST_PRIORITY), Budgets()):
        reason = (
            f"Its priority of {pod.priority} is too low to get them back: it must be above that of every "
            "slice on a GPU, and above 0 for an idle GPU."
        )
    else:
        reason = (
            "None goes back for it, because no node would then have enough healthy GPUs, CPU and memory, "
            "or because the SharingPolicy has preemption: false."
        )
    return Outlook(f"{waits} {reason}")


def _describe(recall: Recall) -> str:
    if not recall.holders:
        return f"{recall.node} has enough GPUs without those, so no slice is evicted for it."
    going = f"{counted(len(recall.holders), 'GPU')} of {recall.node} will go back"
    if recall.victims:
        return f"{going} once gpuslice has evicted {_named(recall.victims)}, of lower priority."
    if recall.tenants:
        return f"{going} after the end of {_named(recall.tenants)}."
    return f"{going} in a moment."


def _named(claims: Iterable[Claim]) -> str:
    return some_of([str(claim.ref) for claim in claims])
