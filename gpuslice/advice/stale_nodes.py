"""Why nodes' inventories are stale."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import field

from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.state.inventory import Inventory
from gpuslice.fleet.load import Fleet
from gpuslice.kube.api import Api, leases_path
from gpuslice.kube.clock import seconds_of
from gpuslice.kube.records import Lease, Metadata, Node
from gpuslice.kube.records.meta import Record
from gpuslice.terminal.words import age, some_of

_MOST_REASONS = 3


class _Write(Record):
    time: str | None = None  # by the API server's clock, whereas the node's own clock stamps a renewal


class _WrittenMetadata(Metadata):
    managed_fields: Sequence[_Write] = ()


class WrittenLease(Lease):
    metadata: _WrittenMetadata = field(default_factory=_WrittenMetadata)

    @property
    def written_at(self) -> float:
        return max((seconds_of(each.time) or 0 for each in self.metadata.managed_fields), default=0)


async def read_leases(api: Api, fleet: Fleet) -> dict[str, WrittenLease]:
    """Only if a node is stale."""
    if all(node.traits.closed != Refusal(Cause.STALE) for node in fleet.ledger_nodes()):
        return {}
    return {each.name: each for each in await api.items(leases_path(fleet.install_namespace), WrittenLease)}


def stale_notes(fleet: Fleet, names: list[str], leases: Mapping[str, WrittenLease]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name in names:
        if reason := _reason(fleet.nodes[name], leases.get(name), fleet.now()):
            by_reason[reason].append(name)
    for reason, nodes in list(by_reason.items())[:_MOST_REASONS]:
        yield f"The inventory of {some_of(nodes)} is stale, because {reason}."


def _reason(node: Node, lease: WrittenLease | None, now: float) -> str | None:
    if isinstance(inventory := node.inventory(), Inventory) and inventory.problem:
        return f"the enforcer is not ready: {inventory.problem}"
    if node.is_down:
        return "the node is down"
    if lease is None:
        return None
    if not (renewed_at := seconds_of(lease.spec.renew_time)):
        return "the enforcer has stopped"
    if now - lease.written_at < lease.spec.lease_duration_seconds:
        behind = age(lease.written_at - renewed_at)
        return f"the node's clock is {behind} behind the API server's. An admin must set it right"
    return f"the enforcer last reported {age(now - (lease.written_at or renewed_at))} ago"
