"""Rebuilds the extender's picture of the cluster from the API server, with the caller's credentials."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, TypeVar
from urllib.parse import quote

from gpuslice.cache.cluster import ClusterCache
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.state.node import Node as LedgerNode
from gpuslice.core.state.team_use import TeamUse
from gpuslice.kube.api import Api, ApiError, ignoring
from gpuslice.kube.records import UNFINISHED, Node, Object, Pod
from gpuslice.kube.server_clock import server_clock
from gpuslice.kube.watch import Watch
from gpuslice.terminal.errors import Failure

T = TypeVar("T", bound=Object)

VIEWER_ROLE = "gpuslice-viewer"
ASK_FOR_THE_ROLE = f"Ask an admin for the ClusterRole {VIEWER_ROLE}"


class NoAccess(ApiError):
    """The caller may not list all that the ledger is made from."""

    def __init__(self, resources: Sequence[str]) -> None:
        *others, last = resources
        named = f"{', '.join(others)} or {last}" if others else last
        self.lack = f"you may not list the cluster's {named}"
        super().__init__(None, f"{self.lack}. {ASK_FOR_THE_ROLE}")
        self.status = 403


class Fleet:
    """The ledger, and the records that it was made from."""

    def __init__(self, install_namespace: str, clock: Callable[[], float] = time.time) -> None:
        self.install_namespace = install_namespace
        self.now = clock  # the API server's
        self.cache = ClusterCache(clock, install_namespace)
        self.pods: dict[str, Pod] = {}  # by UID: every unfinished pod, bound or not
        self.nodes: dict[str, Node] = {}  # by name
        self.records: dict[type[Object], dict[str, Any]] = {Pod: self.pods, Node: self.nodes}
        self.watches = [
            also_into(self.records.setdefault(each.kind, {}), each) for each in self.cache.watches()
        ]
        self._team_use = TeamUse(self.policy)

    @property
    def policy(self) -> Policy:
        return self.cache.policy.current

    def ledger_nodes(self) -> list[LedgerNode]:
        return list(filter(None, map(self.cache.ledger.node, self.nodes)))

    def team_use(self) -> TeamUse:
        """It is kept between calls, so that a live page pays only for the nodes that have changed."""
        if self._team_use.policy is not self.policy:
            self._team_use = TeamUse(self.policy)
        for name in {*self._team_use.node_names(), *self.nodes} if self.policy.teams else ():
            self._team_use.set(name, self.cache.ledger.node(name))
        return self._team_use

    def doubt(self) -> str | None:
        """What to check if no node at all can take slices."""
        refusals = {node.traits.closed for node in self.ledger_nodes() if node.gpus}
        if refusals == {Refusal(Cause.STALE)}:
            return (
                f"No enforcer has a live Lease in the namespace {self.install_namespace}. "
                "If gpuslice is elsewhere, pass --install-namespace. Otherwise `gpuslice doctor` says why."
            )
        return None if refusals else "No node reports a GPU. `gpuslice doctor` says why."

    async def fill(self, api: Api) -> None:
        """Raise NoAccess if the caller's rights fall short. Afterwards, `watches` can be run from here on."""

        async def denied(watch: Watch[Any]) -> str | None:
            with ignoring(403):
                await watch.list_once(api)
                return None
            return watch.path.rpartition("/")[2]

        if resources := [name for name in await asyncio.gather(*map(denied, self.watches)) if name]:
            raise NoAccess(resources)


async def load(api: Api, install_namespace: str) -> Fleet:
    """The cluster at one moment. Its clock stands still, so that no Lease runs out on a slow command."""
    now = (await server_clock(api))()
    fleet = Fleet(install_namespace, lambda: now)
    await fleet.fill(api)
    return fleet


async def pods_in(api: Api, namespace: str | None, selector: str = "") -> list[Pod]:
    """The unfinished pods of one namespace, or with None of all. This needs no viewer role."""
    with explaining_denial(namespace):
        return await api.items(pods_path(namespace), Pod, fieldSelector=UNFINISHED, labelSelector=selector)


@contextlib.contextmanager
def explaining_denial(namespace: str | None) -> Iterator[None]:
    """For a listing of pods."""
    try:
        yield
    except ApiError as error:
        if error.status == 403:
            pods = f"pods in the namespace {namespace}" if namespace else "pods in all namespaces"
            error.args = (f"you may not list {pods}. {ASK_FOR_THE_ROLE}, or name your own with -n",)
        raise


@contextlib.contextmanager
def explaining_selector(selector: str, example: str) -> Iterator[None]:
    """For a listing by labels that a user typed."""
    try:
        yield
    except ApiError as error:
        if error.status == 400:
            raise Failure(f"{selector!r} is not a label selector, such as {example}: {error}") from None
        raise


def pods_path(namespace: str | None) -> str:
    return "/api/v1/pods" if namespace is None else f"/api/v1/namespaces/{quote(namespace, safe='')}/pods"


def also_into(store: dict[str, T], watch: Watch[T]) -> Watch[T]:
    def put(record: T) -> None:
        if isinstance(record, Pod) and record.finished:  # a watch brings these, though a listing does not
            store.pop(record.key, None)
        else:
            store[record.key] = record
        watch.put(record)

    def drop(key: str) -> None:
        store.pop(key, None)
        watch.drop(key)

    def keep_only(keys: Set[str]) -> None:
        for key in store.keys() - keys:
            del store[key]
        watch.keep_only(keys)

    return dataclasses.replace(watch, put=put, drop=drop, keep_only=keep_only)
