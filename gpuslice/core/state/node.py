"""One node at one moment: what it reports, and what claims leave of it."""

from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec import Struct, structs

from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.core.request.assignment import Charge
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.request.types import MAX_CLIENTS, ComputeMode, SharingMode
from gpuslice.core.state.claim import Claim, Resources, State
from gpuslice.core.state.inventory import BadInventory, GpuReport, Inventory, KubeletState, read_inventory
from gpuslice.core.state.wiring import Wiring, read_wiring

_UPGRADE_LABELS = {
    "nvidia.com/gpu-driver-upgrade-state": ("pod-deletion-required", "drain-required"),
    "nvidia.com/gpu.deploy.device-plugin": ("paused-for-driver-upgrade",),
}
_LONGEST_PROBLEM = 300
_IF_NOT_DEDICATED = {KubeletState.ABSENT: Cause.NOT_OFFERED, KubeletState.FREE: Cause.NOT_BORROWED}


# What a holder takes from its node. A little memory keeps it from being evicted first under pressure.
HOLDER_WANTS = Resources(0, 16)


class Gpu(Struct, frozen=True, gc=False):
    uuid: str
    usable_mib: int
    free_mib: int
    clients: int = 0
    mode: ComputeMode | None = None
    closed: Cause | None = None  # why it takes no new slices at all
    model: str = ""
    holder: str | None = None  # the UID of the pod that keeps it from the device plugin
    parent: str = ""  # of a MIG instance: the UUID of its GPU
    max_clients: int = MAX_CLIENTS  # lower beside a pod whose class limits its neighbours
    namespace: str | None = None  # of its tenants, if they have one in common
    replicas: tuple[str, ...] = ()  # the controller of each tenant that is spread
    ceilings: int = 0  # the sum of its tenants' compute ceilings
    fault: Refusal | None = None  # that it is unhealthy or cordoned, whatever else closes it
    wiring: Wiring | None = None  # its node's
    slot: int = 0  # its place in that

    @property
    def instance(self) -> bool:
        return bool(self.parent)

    @property
    def links(self) -> tuple[int, ...]:
        """How many NVLinks lead to each GPU of its node. Empty if the node has none."""
        return self.wiring.counts[self.slot] if self.wiring else ()

    @property
    def lendable(self) -> bool:
        return self.closed is Cause.NOT_BORROWED


class Traits(Struct, frozen=True, gc=False):
    """What decides whether a node can take a request, apart from its GPUs."""

    closed: Refusal | None = None
    missing: str | None = None  # the prerequisite that enforcement lacks
    compute_modes: tuple[str, ...] = tuple(ComputeMode)
    pool: str = ""
    caps_compute: bool = True
    checked_gpus: int = 0  # its enforcer refuses a container that reaches one of them with no slice of it
    wiring: Wiring | None = None
    can_resize: bool = True
    burst_reclaim: bool = True

    @property
    def objection_to_following(self) -> Refusal | None:
        if not self.can_resize:
            return Refusal(Cause.CANNOT_FOLLOW_USE, "the node's enforcer cannot resize slices")
        if not self.burst_reclaim:
            return Refusal(Cause.CANNOT_FOLLOW_USE, "the node has no MPS daemon to take burst memory back")
        return None

    @property
    def most_linked(self) -> int:
        """How many GPUs a container could have, of which every two are joined by NVLink."""
        return self.wiring.largest if self.wiring else 1


class Node(Struct, frozen=True, gc=False):
    name: str
    traits: Traits = Traits(Refusal(Cause.NO_INVENTORY))
    gpus: tuple[Gpu, ...] = ()
    free: Resources = Resources()
    discouraged: bool = False  # it has a PreferNoSchedule taint
    cordoned: bool = False
    upgrading: bool = False  # GPU Operator wants its GPUs free, to replace the driver
    tainted: bool = False  # so that a pod with only the usual GPU toleration stays off
    labels: Mapping[str, str] = {}
    created_at: float | None = None
    over_limit: tuple[str, ...] = ()  # the UIDs of advisory pods that its enforcer wants evicted
    claims: tuple[Claim, ...] = ()  # those with slices
    empty_gpus: tuple[Gpu, ...] = ()  # as they would be without those claims

    @property
    def model(self) -> str:
        """Node selectors pick whole nodes, so a node counts as having one model: its first GPU's."""
        return self.gpus[0].model if self.gpus else ""

    @property
    def time_sliced(self) -> bool:
        """By its enforcer's word or, where none runs yet, by the label of NVIDIA's feature discovery."""
        if self.gpus:
            return self.traits.closed == Refusal(Cause.REPLICATED)
        return self.labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1")

    def held_mib(self) -> dict[str | None, int]:
        """By GPU, for those that have holds."""
        held: dict[str | None, int] = {}
        for charge in [each for claim in self.claims if claim.hold for each in claim.charges]:
            held[charge.gpu] = held.get(charge.gpu, 0) + charge.mib
        return held

    def without(self, uids: Collection[str]) -> "Node":
        """As it would be once these pods with slices have gone."""
        staying = tuple(claim for claim in self.claims if claim.uid not in uids)
        free = sum((claim.resources for claim in self.claims if claim.uid in uids), self.free)
        return structs.replace(self, gpus=claimed(self.empty_gpus, staying), free=free, claims=staying)


def read_node(
    name: str,
    labels: Mapping[str, str],
    inventory_text: str | None,
    allocatable: Resources,
    *,
    discouraged: bool = False,
    cordoned: bool = False,
    tainted: bool = False,
    cordoned_gpus: Collection[str] = (),
    created_at: float | None = None,
) -> Node:
    """The node as it would be with no pods."""
    upgrading = any(labels.get(key) in values for key, values in _UPGRADE_LABELS.items())
    node = Node(
        name,
        Traits(Refusal(Cause.NO_INVENTORY)),
        (),
        allocatable,
        discouraged,
        cordoned or upgrading,
        upgrading,
        tainted,
        labels,
        created_at,
    )
    try:
        inventory = None if inventory_text is None else read_inventory(inventory_text)
    except BadInventory as error:
        return structs.replace(node, traits=Traits(Refusal(Cause.BAD_INVENTORY, str(error))))
    if inventory is None or not inventory.gpus:
        return node
    traits, gpus = _read_report(inventory, labels.get(keys.DEDICATED) == "true", cordoned_gpus)
    return structs.replace(node, traits=traits, gpus=gpus, over_limit=inventory.over_limit or ())


def in_pool(node: Node, policy: Policy) -> Node:
    """The node with its pool's name, and without the GPUs that the policy shares with nobody."""
    pool, settings = policy.pool_of(node.labels), policy.for_node(node.labels)
    gpus = node.gpus
    if choice := settings.choice:
        gpus = _closing(gpus, Cause.DENIED, lambda gpu: not choice.admits(gpu.uuid, gpu.model, gpu.parent))
    if settings.sharing_mode is not SharingMode.ADVISORY:
        gpus = _closing(gpus, Cause.MIG, lambda gpu: gpu.instance)
    if reserve := policy.borrowing.reserved_gpus_per_node:
        # Only the number matters, because the kubelet chooses which GPU a holder gets.
        lacking = max(reserve - sum(gpu.closed is Cause.TAKEN for gpu in gpus), 0)
        reserved = [gpu.uuid for gpu in reversed(gpus) if gpu.lendable][:lacking]
        gpus = _closing(gpus, Cause.RESERVED, lambda gpu: gpu.uuid in reserved)
    traits = structs.replace(node.traits, pool=pool.name) if pool else node.traits
    return structs.replace(node, traits=traits, gpus=gpus)


def _closing(gpus: tuple[Gpu, ...], cause: Cause, applies: Callable[[Gpu], bool]) -> tuple[Gpu, ...]:
    """Bad health is the greater news, so it keeps its place."""
    if not any(map(applies, gpus)):
        return gpus
    return tuple(
        structs.replace(gpu, closed=cause) if applies(gpu) and gpu.closed is not Cause.UNHEALTHY else gpu
        for gpu in gpus
    )


def opened(gpus: Iterable[Gpu], uuids: Collection[str] | None = None) -> tuple[Gpu, ...]:
    """The GPUs as they would be once those with these UUIDs, or all that can be, are borrowed."""
    return tuple(
        structs.replace(gpu, closed=None) if gpu.lendable and (uuids is None or gpu.uuid in uuids) else gpu
        for gpu in gpus
    )


def as_held(node: Node, holds: Callable[[str], bool]) -> Node:
    """The inventory lags, so a borrowed GPU is open only while its holder is known to live."""
    if all(not gpu.holder or holds(gpu.holder) for gpu in node.gpus):
        return node
    gpus = (
        structs.replace(gpu, closed=Cause.TAKEN) if gpu.holder and not holds(gpu.holder) else gpu
        for gpu in node.gpus
    )
    return structs.replace(node, gpus=tuple(gpus))


def as_recalled(node: Node, is_recalled: Callable[[str], bool]) -> Node:
    gpus = _closing(node.gpus, Cause.RECALLED, lambda gpu: bool(gpu.holder and is_recalled(gpu.holder)))
    return node if gpus is node.gpus else structs.replace(node, gpus=gpus)


def _read_report(
    inventory: Inventory, dedicated: bool, cordoned: Collection[str]
) -> tuple[Traits, tuple[Gpu, ...]]:
    missing = inventory.missing or "it needs NVIDIA driver r615 or later, and cgroup v2"
    closed = None
    if inventory.injection_problem:
        closed = Refusal(Cause.NO_ROUTE, inventory.injection_problem)
    elif inventory.unmatched_id:
        closed = Refusal(Cause.UNMATCHED_ID, inventory.unmatched_id)
    elif not dedicated and all(report.instances is not None for report in inventory.gpus):
        closed = Refusal(Cause.MIG)
    elif not dedicated and any(report.lacks_mig_strategy for report in inventory.gpus):
        closed = Refusal(Cause.NO_MIG_STRATEGY)
    elif not dedicated and any(report.replicated for report in inventory.gpus):
        closed = Refusal(Cause.REPLICATED)
    elif not dedicated and inventory.inventory_only:
        closed = Refusal(Cause.ONLY_REPORTED)
    elif not dedicated and all(report.kubelet is KubeletState.ABSENT for report in inventory.gpus):
        closed = Refusal(Cause.NOT_OFFERED)
    traits = Traits(
        closed=closed,
        missing=None if inventory.can_enforce else missing,
        compute_modes=inventory.compute_modes,
        caps_compute=bool(inventory.can_cap_compute),
        can_resize=bool(inventory.can_resize),
        burst_reclaim=bool(inventory.burst_reclaim),
        checked_gpus=0 if inventory.inventory_only else len(inventory.gpus),
    )
    gpus = tuple(
        _with_fault(gpu, each, cordoned)
        for each in inventory.gpus
        for gpu in _instances(each, dedicated) or [_empty_gpu(each, dedicated)]
    )
    nvlinks = {each.uuid: each.nvlinks for each in inventory.gpus if each.nvlinks}
    if wiring := read_wiring([gpu.uuid for gpu in gpus], nvlinks):
        traits = structs.replace(traits, wiring=wiring)
        gpus = tuple(structs.replace(gpu, wiring=wiring, slot=slot) for slot, gpu in enumerate(gpus))
    return traits, gpus


def _with_fault(gpu: Gpu, card: GpuReport, cordoned: Collection[str]) -> Gpu:
    if not card.healthy:
        fault = Refusal(Cause.UNHEALTHY, (card.problem or "")[:_LONGEST_PROBLEM])
    elif gpu.uuid in cordoned or card.uuid in cordoned:
        fault = Refusal(Cause.CORDONED)
    else:
        return gpu
    return structs.replace(gpu, closed=fault.cause, fault=fault)


def _instances(parent: GpuReport, dedicated: bool) -> list[Gpu]:
    gpus = []
    for each in parent.instances or ():
        closed = None
        if not dedicated:
            closed = Cause.MIG
        elif not each.total_mib:
            closed = Cause.SIZE_UNKNOWN
        elif each.kubelet is not KubeletState.ABSENT:
            closed = Cause.ADVERTISED
        model = f"{parent.model} MIG {each.profile}".strip()
        free = each.total_mib - (each.unmanaged_mib or 0)
        gpus.append(Gpu(each.uuid, each.total_mib, free, closed=closed, model=model, parent=parent.uuid))
    return gpus


def _empty_gpu(report: GpuReport, dedicated: bool) -> Gpu:
    usable = (report.usable_mib or 0) if report.total_mib else 0
    holder = report.holder if report.kubelet is KubeletState.HELD else None
    closed = None
    if report.instances is not None:
        closed = Cause.MIG
    elif not usable:
        closed = Cause.SIZE_UNKNOWN
    elif dedicated and not holder:
        closed = None if report.kubelet is KubeletState.ABSENT else Cause.ADVERTISED
    elif not holder:
        closed = _IF_NOT_DEDICATED.get(report.kubelet, Cause.TAKEN)
    free = usable - (report.unmanaged_mib or 0)
    return Gpu(report.uuid, usable, free, closed=closed, model=report.model, holder=holder)


def claimed(gpus: tuple[Gpu, ...], claims: Collection[Claim]) -> tuple[Gpu, ...]:
    """A nominated pod may differ in mode from those that are leaving, which is no fault."""
    gpus = charged(gpus, (each for c in claims if c.state is not State.NOMINATED for each in c.charges))
    coming = [each for c in claims if c.state is State.NOMINATED for each in c.charges]
    return charged(gpus, coming, on_clash=Cause.CHANGING_MODE) if coming else gpus


def charged(
    gpus: tuple[Gpu, ...], charges: Iterable[Charge], on_clash: Cause = Cause.UNREADABLE_CLAIM
) -> tuple[Gpu, ...]:
    """The GPUs after the charges. A charge for a GPU that the node no longer has takes nothing."""
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    for charge in charges:
        for uuid in by_uuid if charge.gpu is None else (charge.gpu,):
            if gpu := by_uuid.get(uuid):
                by_uuid[uuid] = _with_tenant(gpu, charge, on_clash)
    return tuple(by_uuid.values())


def _with_tenant(gpu: Gpu, charge: Charge, on_clash: Cause) -> Gpu:
    tenancy, in_mode = charge.tenancy, charge.mode is not None and gpu.mode in (None, charge.mode)
    most = MAX_CLIENTS if tenancy.max_neighbours is None else charge.clients + tenancy.max_neighbours
    return structs.replace(
        gpu,
        free_mib=gpu.free_mib - charge.mib,
        clients=gpu.clients + charge.clients,
        ceilings=gpu.ceilings + charge.max_compute,
        mode=gpu.mode or charge.mode,
        # A GPU that only waits to be borrowed would be of no use once it was.
        closed=gpu.closed if in_mode or (gpu.closed and not gpu.lendable) else on_clash,
        max_clients=min(gpu.max_clients, most),
        namespace=tenancy.namespace if not gpu.clients or gpu.namespace == tenancy.namespace else None,
        replicas=(*gpu.replicas, tenancy.replica_of) if tenancy.replica_of else gpu.replicas,
    )
