"""Whether a GPU can take one more container.

Each rule has two forms, side by side: for one GPU, and for every GPU of a table at once. Both say where
the rule is met. The enforcer uses the first, so this module does not load numpy.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias

from gpuslice.core.policy.terms import Terms
from gpuslice.core.request.ceiling import ALL_COMPUTE
from gpuslice.core.request.refusal import Cause
from gpuslice.core.request.types import Ask, ComputeMode, Request, SharingMode, resolve
from gpuslice.core.state.node import Gpu
from gpuslice.core.state.team_use import share_of_gpu

if TYPE_CHECKING:
    from gpuslice.core.placement.table import Table

Met: TypeAlias = Any  # a mask over a table's GPUs, or True for all of them


class Rule(Protocol):
    cause: ClassVar[Cause]  # of a refusal, where it is not met

    def one(self, gpu: Gpu, ask: Ask, terms: Terms) -> bool: ...

    def every(self, table: "Table", ask: Ask, terms: Terms) -> Met: ...


class _Room(Rule):
    cause = Cause.NO_ROOM

    def one(self, gpu: Gpu, ask: Ask, terms: Terms) -> bool:
        return not gpu.closed and 0 < resolve(ask.size, gpu.usable_mib) <= gpu.free_mib

    def every(self, table: "Table", ask: Ask, terms: Terms) -> Met:
        return table.free_mib >= table.resolve(ask.size)


class _OneMode(Rule):
    cause = Cause.MODE_CLASH

    def one(self, gpu: Gpu, ask: Ask, terms: Terms) -> bool:
        return gpu.mode in (None, ask.mode)

    def every(self, table: "Table", ask: Ask, terms: Terms) -> Met:
        return table.takes_mode(ask.mode)


class _OneNamespace(Rule):
    """Under MPS, one client's fault can end all the others."""

    cause = Cause.OTHER_NAMESPACE

    def one(self, gpu: Gpu, ask: Ask, terms: Terms) -> bool:
        return self._is_waived(ask, terms) or not gpu.clients or gpu.namespace == terms.tenancy.namespace

    def every(self, table: "Table", ask: Ask, terms: Terms) -> Met:
        if self._is_waived(ask, terms):
            return True
        return (table.clients == 0) | table.of_namespace(terms.tenancy.namespace)

    def _is_waived(self, ask: Ask, terms: Terms) -> bool:
        return ask.mode is not ComputeMode.SM_SHARING or terms.across_namespaces


class _ClientCap(Rule):
    cause = Cause.CLIENT_CAP

    def one(self, gpu: Gpu, ask: Ask, terms: Terms) -> bool:
        return gpu.clients < gpu.max_clients

    def every(self, table: "Table", ask: Ask, terms: Terms) -> Met:
        return table.clients < table.max_clients


class _Neighbours(Rule):
    cause = Cause.NEIGHBOURS

    def one(self, gpu: Gpu, ask: Ask, terms: Terms) -> bool:
        return (most := terms.tenancy.max_neighbours) is None or gpu.clients <= most

    def every(self, table: "Table", ask: Ask, terms: Terms) -> Met:
        return (most := terms.tenancy.max_neighbours) is None or table.clients <= most


class _Compute(Rule):
    cause = Cause.NO_COMPUTE

    def one(self, gpu: Gpu, ask: Ask, terms: Terms) -> bool:
        return gpu.ceilings + ask.max_compute <= ALL_COMPUTE

    def every(self, table: "Table", ask: Ask, terms: Terms) -> Met:
        return table.ceilings <= ALL_COMPUTE - ask.max_compute


class _TeamMax(Rule):
    """For one slice. Packing adds up those of a pod that has several."""

    cause = Cause.OVER_TEAM_MAX

    def one(self, gpu: Gpu, ask: Ask, terms: Terms) -> bool:
        mib = team_charge(gpu, resolve(ask.size, gpu.usable_mib), ask.mode, terms)
        return terms.team_max is None or mib <= terms.team_max.left_mib

    def every(self, table: "Table", ask: Ask, terms: Terms) -> Met:
        def on_gpus_with(clients: int) -> Met:
            return table.of_sizes(lambda mib: self.one(Gpu("", mib, mib, clients), ask, terms))

        return on_gpus_with(0) | ((table.clients > 0) & on_gpus_with(1))


def team_charge(gpu: Gpu, mib: int, mode: ComputeMode, terms: Terms) -> int:
    """What a slice adds to its team's use. Under sm-sharing, the first closes the GPU to other namespaces."""
    if mode is ComputeMode.SM_SHARING and not terms.across_namespaces:
        return 0 if gpu.clients else gpu.usable_mib
    return share_of_gpu(mib, gpu.usable_mib, terms.tenancy.max_neighbours)


# A refusal names the first that leaves too few GPUs.
RULES: tuple[Rule, ...] = (_Room(), _OneMode(), _OneNamespace(), _ClientCap(), _Neighbours())
_WITH_COMPUTE = (*RULES, _Compute())


def rules_for(ask: Ask, terms: Terms) -> tuple[Rule, ...]:
    rules = _WITH_COMPUTE if ask.max_compute else RULES
    return (*rules, _TeamMax()) if terms.team_max else rules


def broken_rule(gpu: Gpu, ask: Ask, terms: Terms) -> Cause | None:
    for rule in rules_for(ask, terms):
        if not rule.one(gpu, ask, terms):
            return rule.cause
    return None


def may_use(gpu: Gpu, request: Request, terms: Terms) -> bool:
    """Whether the pod may have this GPU at all, whatever runs there."""
    if gpu.instance and not _takes_instances(request, terms):
        return False
    if not is_within_ceiling(gpu.usable_mib, request, terms):
        return False
    return not terms.choice or terms.choice.admits(gpu.uuid, gpu.model, gpu.parent)


def may_use_each(table: "Table", request: Request, terms: Terms) -> Met:
    chosen: Met = not terms.choice or table.admits(terms.choice)
    if terms.ceiling:
        chosen &= table.of_sizes(lambda usable_mib: is_within_ceiling(usable_mib, request, terms))
    return (
        chosen if _takes_instances(request, terms) or not table.parent.any() else chosen & (table.parent == 0)
    )


def is_within_ceiling(usable_mib: int, request: Request, terms: Terms) -> bool:
    """A GPU of unknown size is refused for that reason instead."""
    return not (terms.ceiling and usable_mib) or terms.ceiling.allows(request, usable_mib)


def _takes_instances(request: Request, terms: Terms) -> bool:
    """The driver cannot limit memory in a MIG instance, and a process can use only one."""
    in_turns = all(ask.mode is ComputeMode.TIME_SLICING for ask in request.asks)
    return terms.sharing is SharingMode.ADVISORY and request.gpu_count == 1 and in_turns
