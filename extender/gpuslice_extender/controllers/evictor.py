"""The only code in the extender that evicts."""

import logging
from collections.abc import Callable, Iterable, Set

from cachetools import TTLCache

from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.pdb import Budget, Budgets
from gpuslice.core.planning.plan import Notice
from gpuslice.core.state.claim import PodRef
from gpuslice.kube import events
from gpuslice.kube.api import Api
from gpuslice.kube.records import Pod
from gpuslice.kube.records.cluster import DisruptionBudget
from gpuslice.kube.watch import Watch
from gpuslice_extender.controllers.notifier import Notifier

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 5, 300  # for a pod whose eviction was refused
_SECONDS_FOR_THE_WATCH = 30  # to show an eviction
_MANY = 100_000


async def still_waits(api: Api, ref: PodRef) -> bool:
    """The watch may lag, and nobody is evicted for a pod that has gone or has found a node."""
    pod = await api.get(ref.path, Pod)
    return (
        pod is not None and pod.key == ref.uid and not (pod.spec.node_name or pod.metadata.deletion_timestamp)
    )


class Evictor:
    def __init__(self, api: Api, notifier: Notifier, clock: Callable[[], float]) -> None:
        self._api = api
        self._notifier = notifier
        self._clock = clock
        self.on_evicted: Callable[[Notice], None] = lambda _: None
        self._evicted: TTLCache[str, None] = TTLCache(_MANY, _SECONDS_FOR_THE_WATCH, clock)
        # Until when each is spared, and how long that pause was.
        self._refused: TTLCache[PodRef, tuple[float, float]] = TTLCache(_MANY, 2 * _LONGEST_PAUSE, clock)
        self._spared: set[str] = set()
        self._budgets: dict[str, Budget] = {}
        self._revision = 0  # it rises whenever more pods may be evicted than before
        self._index: Budgets | None = None
        # Readiness does not wait for it, so an extender without this right still places pods.
        self.watch = Watch(
            path="/apis/policy/v1/poddisruptionbudgets",
            kind=DisruptionBudget,
            put=self._put_budget,
            drop=self._drop_budget,
            keep_only=self._keep_budgets,
        )

    def rules(self) -> EvictionRules:
        now = self._clock()
        spared = {pod.uid for pod, (until, _) in self._refused.items() if now < until}
        if self._spared - spared:
            self._revision += 1
        self._spared = spared
        if self._index is None and self.watch.listed.is_set():
            self._index = Budgets(self._budgets.values())
        return EvictionRules(now, self._index, set(self._evicted), spared, self._revision)

    def is_due(self, pod: PodRef) -> bool:
        return pod.uid not in self._evicted and self._refused.get(pod, (0, 0))[0] <= self._clock()

    async def could_evict(self, notices: Iterable[Notice]) -> bool:
        """A dry run of each."""
        for notice in notices:
            if not await self._try(notice.pod, dry_run=True):
                return False
        return True

    async def evict(self, notices: Iterable[Notice], *, must_go: bool = False) -> int:
        """Return how many went. A pod that `must_go` gets its Event even if a budget keeps it for now."""
        tried = [(each, await self._try(each.pod)) for each in notices if self.is_due(each.pod)]
        for notice, is_evicted in tried:
            if is_evicted:
                log.info("evicted %s: %s", notice.pod, notice.message)
                self.on_evicted(notice)
            if is_evicted or must_go:
                await self._notifier.tell_once(notice)
        return sum(is_evicted for _, is_evicted in tried)

    async def _try(self, pod: PodRef, *, dry_run: bool = False) -> bool:
        if not await events.evict(self._api, pod, dry_run=dry_run):
            pause = min(2 * self._refused[pod][1], _LONGEST_PAUSE) if pod in self._refused else _FIRST_PAUSE
            self._refused[pod] = self._clock() + pause, pause
            return False
        if not dry_run:
            self._evicted[pod.uid] = None
        return True

    def _put_budget(self, record: DisruptionBudget) -> None:
        old, new = self._budgets.get(record.key), record.budget()
        if new is None:
            self._drop_budget(record.key)
            return
        self._budgets[record.key], self._index = new, None
        if old and (old.selector != new.selector or old.allowed < new.allowed):
            self._loosen(new.namespace)

    def _drop_budget(self, key: str) -> None:
        if old := self._budgets.pop(key, None):
            self._index = None
            self._loosen(old.namespace)

    def _keep_budgets(self, keys: Set[str]) -> None:
        if not self.watch.listed.is_set():
            self._revision += 1
        for key in self._budgets.keys() - keys:
            self._drop_budget(key)

    def _loosen(self, namespace: str) -> None:
        self._revision += 1
        for pod in [pod for pod in self._refused if pod.namespace == namespace]:
            self._refused.pop(pod, None)
