"""Makes the report that `status` and the page show."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from gpuslice.fleet.groups import describe_groups
from gpuslice.fleet.load import VIEWER_ROLE, Fleet, explaining_selector
from gpuslice.fleet.nodes import describe_nodes
from gpuslice.fleet.own_pods import Source, nodes_of
from gpuslice.fleet.teams import describe_teams
from gpuslice.fleet.totals import groups_by, total, totals_by
from gpuslice.fleet.view import GpuState, NodeView, Status, WaitingPod
from gpuslice.fleet.waiting import waiting_pods
from gpuslice.kube.api import Api
from gpuslice.kube.clock import stamp
from gpuslice.kube.records import Object
from gpuslice.terminal.errors import Failure


@dataclass(frozen=True)
class Choice:
    """The part of the fleet to show. None stands for all of it."""

    namespace: str | None = None
    nodes: Collection[str] | None = None


async def choose_nodes(
    api: Api, source: Source, names: list[str], selector: str, pool: str | None
) -> set[str] | None:
    if not (names or selector or pool is not None):
        return None
    if not isinstance(source, Fleet):
        if selector or pool is not None:
            raise Failure(f"-l and --pool choose nodes, but {source.denial}")
        return set(names)
    if unknown := set(names) - source.nodes.keys():
        raise Failure(f"there is no node {min(unknown)!r}. `kubectl get nodes` lists them")
    chosen = set(names or source.nodes)
    if pool is not None:
        if (wanted := source.policy.pool(pool)) is None:
            pools = ", ".join(each.name for each in source.policy.pools) or "none"
            raise Failure(f"the SharingPolicy has no pool {pool!r}. It has {pools}")
        chosen = {
            name for name in chosen if source.policy.pool_of(source.nodes[name].metadata.labels) is wanted
        }
    if selector:
        with explaining_selector(selector, "pool=a100"):
            chosen &= {each.key for each in await api.items("/api/v1/nodes", Object, labelSelector=selector)}
    return chosen


def survey(source: Source, choice: Choice) -> Status:
    fleet = source if isinstance(source, Fleet) else None
    namespace = choice.namespace if isinstance(source, Fleet) else source.namespace
    policy = fleet.policy if fleet else None
    if fleet:
        nodes = describe_nodes(fleet, sorted(fleet.nodes if choice.nodes is None else choice.nodes))
    else:
        nodes = [
            node for node in nodes_of(source.pods.values()) if not choice.nodes or node.name in choice.nodes
        ]
    everyone = waiting_pods(source.pods.values(), policy)
    if fleet and len(fleet.cache.queue):
        from gpuslice.fleet.queue import line_up  # it loads the placer, which takes a while

        line_up(fleet, everyone)
    _mark_holds(nodes, everyone)
    if namespace:
        nodes = list(_used_by(namespace, nodes))
    pods = (pod for pod in source.pods.values() if namespace in (None, pod.metadata.namespace))
    waiting = [each for each in everyone if namespace in (None, each.namespace)]
    if choice.nodes is not None:
        waiting = [each for each in waiting if each.node in choice.nodes]

    placed = [(node, gpu) for node in nodes for gpu in node.gpus if gpu.state is not GpuState.MIG]
    tenants = [each for _, gpu in placed for each in gpu.tenants if namespace in (None, each.namespace)]
    is_whole = choice.nodes is None
    with_quotas = [each.namespace for each in policy.quotas] if policy and is_whole else []
    offered = [each.name for each in policy.classes] if policy and is_whole and not namespace else []
    whole_gpus = Counter[str]()
    for owner in (each for node in nodes for each in node.whole_gpu_pods):
        whole_gpus[owner.namespace] += owner.gpus
    listed = [name for name in (*with_quotas, *whole_gpus) if namespace in (None, name)]
    status = Status(
        time=stamp(source.now()),
        complete=fleet is not None,
        namespace=namespace,
        summary=total(placed),
        pools=totals_by(placed, lambda node, _: node.pool) if policy and policy.pools else [],
        models=totals_by(placed, lambda _, gpu: gpu.model) if fleet else [],
        namespaces=groups_by(tenants, waiting, lambda pod: pod.namespace, listed),
        classes=groups_by(tenants, waiting, lambda pod: pod.service_class, offered),
        nodes=nodes,
        waiting=waiting,
        policy=policy.model_dump(mode="json", by_alias=True) if policy else None,
        notes=list(_notes(source)),
        teams=describe_teams(fleet, everyone, namespace) if fleet and is_whole else [],
        groups=describe_groups(pods) if is_whole else [],
    )
    for group in status.namespaces:
        group.whole_gpus = whole_gpus[group.name]
    if fleet:
        for group in status.namespaces:
            group.quota_mib = fleet.policy.quota_mib(group.name)
            group.quota_used_mib = (
                None if group.quota_mib is None else fleet.cache.ledger.used.get(group.name, 0)
            )
    else:
        status.summary.usable_mib = status.summary.free_mib = status.summary.most_free_mib = None
    return status


def _mark_holds(nodes: Sequence[NodeView], waiting: Sequence[WaitingPod]) -> None:
    by_name = {node.name: node for node in nodes}
    for hold in (pod.hold for pod in waiting if pod.hold and pod.hold.node in by_name):
        for gpu in by_name[hold.node].gpus:
            if gpu.uuid in hold.gpus:
                gpu.held_for.append(hold)


def _used_by(namespace: str, nodes: Sequence[NodeView]) -> Iterator[NodeView]:
    """The GPUs on which the namespace has slices, with their other tenants, and its whole-GPU pods."""
    for node in nodes:
        node.gpus = [gpu for gpu in node.gpus if any(each.namespace == namespace for each in gpu.tenants)]
        node.whole_gpu_pods = [each for each in node.whole_gpu_pods if each.namespace == namespace]
        if node.gpus or node.whole_gpu_pods:
            yield node


def _notes(source: Source) -> Iterator[str]:
    if not isinstance(source, Fleet):
        scope = f"the pods of the namespace {source.namespace}" if source.namespace else "what pods tell"
        yield (
            f"This shows only {scope}, because {source.denial.lack}. The ClusterRole {VIEWER_ROLE} "
            "would add every GPU with its free memory and other tenants, and the pools, quotas and policy."
        )
    elif doubt := source.doubt():
        yield doubt
