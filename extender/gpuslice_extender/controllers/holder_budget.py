"""The disruption budget that makes a drain wait for a holder's slices.

Pods with no replica count allow only a whole `minAvailable`. It follows the number of holders in use, because
monitoring and AKS both object to a budget that cannot be met.
"""

from collections.abc import Callable
from urllib.parse import quote

from gpuslice.core.request import keys
from gpuslice.core.request.keys import COMPONENT
from gpuslice.kube.api import Api, ignoring
from gpuslice.kube.records import Json, Object

NAME = "gpuslice-holders"

_RBAC = "rbac.authorization.k8s.io/v1"
_SECONDS_BETWEEN_REPAIRS = 60


class HolderBudget:
    def __init__(self, api: Api, namespace: str, name: str, clock: Callable[[], float]) -> None:
        """With an empty name it keeps none."""
        self._api = api
        self._name = name
        self._clock = clock
        place, leaf = f"namespaces/{quote(namespace, safe='')}", quote(name, safe="")
        self._path = f"/apis/policy/v1/{place}/poddisruptionbudgets/{leaf}"
        self._role = f"/apis/{_RBAC}/{place}/roles/{leaf}"
        self._count: int | None = None
        self._written_at = 0.0

    async def cover(self, count: int) -> None:
        is_due = count and self._clock() > self._written_at + _SECONDS_BETWEEN_REPAIRS
        if not self._name or (count == self._count and not is_due):
            return
        self._count = None  # a write that fails may have landed
        await (self._apply(count) if count else self._delete())
        self._count, self._written_at = count, self._clock()

    async def _apply(self, count: int) -> None:
        budget = {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": {
                "name": self._name,
                "labels": {"app.kubernetes.io/name": "gpuslice"},
                "ownerReferences": await self._owners(),
            },
            "spec": {
                "minAvailable": count,
                "selector": {"matchLabels": {COMPONENT: keys.HOLDER, keys.IN_USE: "true"}},
            },
        }
        params = {"fieldManager": "gpuslice-extender", "force": "true"}
        await self._api.call(
            "PATCH", self._path, budget, params=params, content_type="application/apply-patch+yaml"
        )

    async def _delete(self) -> None:
        with ignoring(404):
            if await self._api.get(self._path, Object):  # so that a new leader with no holders writes nothing
                await self._api.call("DELETE", self._path)

    async def _owners(self) -> list[Json]:
        """The chart's Role of the same name, so that the budget goes with an uninstall or a rollback.

        An older chart brings a budget of its own, and a pod that has two cannot be evicted at all.
        """
        if role := await self._api.get(self._role, Object):
            return [{"apiVersion": _RBAC, "kind": "Role", "name": self._name, "uid": role.metadata.uid}]
        return []
