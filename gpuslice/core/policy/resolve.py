"""Flattens the policy's defaults, a pool and a class into what one pod gets on one kind of node."""

from fractions import Fraction

from msgspec import Struct, structs

from gpuslice.core.policy.classes import OF_THE_NAMESPACE, ServiceClass
from gpuslice.core.policy.spec import Policy, Pool
from gpuslice.core.policy.terms import UNBOUNDED, Bounds, SizeCeiling, Terms
from gpuslice.core.request import keys
from gpuslice.core.request.assignment import Slices, Tenancy, write_assignment
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.request.types import OF_CLASS, OF_POOL, WHOLE, Ask, ComputeMode, Portion, Request, Strategy

Case = tuple[Request, Terms]


class Need(Struct, frozen=True, gc=False):
    """No node can take a pod unless it has so many GPUs, each with this much free."""

    gpus: int
    mib: int
    share: float


class Applicant(Struct, frozen=True, gc=False):
    """A pod, as far as the policy cares. It does not depend on the policy, so it outlives a change."""

    request: Request
    namespace: str = ""
    controller: str | None = None  # the UID that its replicas share
    deployment: str = ""  # the name that they share with those of its other revisions

    @property
    def wants_shares(self) -> bool:
        return self.request.asks[0].size is OF_POOL

    @property
    def least_mib(self) -> int:
        """No GPU with less free memory can take its largest container. That spares most vain searches."""
        return max(ask.size if isinstance(ask.size, int) else 1 for ask in self.request.asks)

    @property
    def need(self) -> Need:
        """A size that the policy gives counts for nothing."""
        sizes = (ask.size for ask in self.request.asks if ask.size not in (OF_POOL, OF_CLASS))
        share = max((float(size.share) for size in sizes if isinstance(size, Portion)), default=0)
        return Need(self.request.gpu_count, self.least_mib, share)

    def service_class(self, policy: Policy) -> ServiceClass | None:
        return policy.class_of(self.namespace, self.request.service_class)

    def case(self, policy: Policy, pool_name: str = "", model: str = "", bounds: Bounds = UNBOUNDED) -> Case:
        settings, pool = policy.for_pool(pool_name), policy.pool(pool_name)
        chosen = self.service_class(policy)
        asks = tuple(_settled(ask, settings, chosen, _share(pool, model)) for ask in self.request.asks)
        request = structs.replace(self.request, asks=asks)
        terms = settings.terms(request)
        ceiling = chosen.ceiling if chosen else None
        barred = (
            self.class_problem(policy)
            or self._size_problem(request, ceiling)
            or _pool_problem(request, chosen, pool_name)
            or terms.barred
        )
        depends_on_the_gpu = ceiling and (self.wants_shares or ceiling.depends_on_the_gpu(request))
        return request, structs.replace(
            terms,
            barred=barred,
            ceiling=ceiling if depends_on_the_gpu else None,
            tenancy=Tenancy(
                self.namespace,
                chosen.max_neighbours if chosen else None,
                self.controller if terms.spread else None,
            ),
            quota=bounds.quota,
            team_max=bounds.of_team(policy.team_of(self.namespace, pool_name).name),
        )

    def asked(self, policy: Policy) -> Request:
        """The request for messages: with its class's size, and otherwise the same on every node."""
        return self.case(policy)[0]

    def class_problem(self, policy: Policy) -> Refusal | None:
        chosen, named = self.service_class(policy), self.request.service_class
        if named and not chosen:
            missing = f"for the namespace {self.namespace}" if named == OF_THE_NAMESPACE else named
            return Refusal(Cause.UNKNOWN_CLASS, missing)
        if chosen and not chosen.admits(self.namespace):
            return Refusal(Cause.CLASS_NOT_ALLOWED, chosen.name)
        if chosen and not chosen.sizes and self.request.asks[0].size == OF_CLASS:
            return Refusal(Cause.CLASS_HAS_NO_SIZE, chosen.name)
        return None

    def _size_problem(self, request: Request, ceiling: SizeCeiling | None) -> Refusal | None:
        """A pool's share is judged on each GPU, because it can differ by model."""
        if ceiling is None or self.wants_shares or ceiling.allows_anywhere(request):
            return None
        return Refusal(Cause.ABOVE_MAX_SIZE, str(ceiling))

    def annotations(self, policy: Policy, case: Case, assignment: tuple[Slices, ...]) -> dict[str, str]:
        """The assignment, and what the policy promised beside it, which must outlast any later policy."""
        terms, chosen = case[1], self.service_class(policy)
        promises = {
            keys.CLASS: chosen and chosen.name,
            keys.PLACEMENT: Strategy.SPREAD if terms.spread else None,
            keys.MAX_NEIGHBOURS: terms.tenancy.max_neighbours,
            keys.MAX_RUN_SECONDS: chosen and chosen.max_run_seconds,
            keys.IDLE_SECONDS: chosen and chosen.idle_seconds,
            keys.CLASS_FOLLOWS_USE: "true" if chosen and chosen.follow_use else None,
        }
        written = {key: str(value) for key, value in promises.items() if value is not None}
        return write_assignment(assignment, self.request, terms.sharing) | written


def _share(pool: Pool | None, model: str) -> Portion:
    if not (clients := pool.clients(model) if pool else None):
        return OF_POOL
    return WHOLE if clients == 1 else Portion(Fraction(1, clients), f"1/{clients}")


def _settled(ask: Ask, settings: Policy, chosen: ServiceClass | None, share: Portion) -> Ask:
    size, limit, mode = ask.size, ask.limit, ask.mode
    if size is OF_POOL:
        size = limit = share
    elif size is OF_CLASS and chosen and chosen.sizes:
        size, limit = chosen.sizes
    if ask.any_mode:
        mode = (chosen.compute_mode if chosen else None) or settings.usual_mode
    ceiling = ask.max_compute or (chosen.compute_ceiling if chosen and mode is ComputeMode.SM_SHARING else 0)
    return Ask(ask.container, size, limit, mode, ask.role, max_compute=ceiling)


def _pool_problem(request: Request, chosen: ServiceClass | None, pool_name: str) -> Refusal | None:
    if chosen and chosen.pool and chosen.pool != pool_name:
        return Refusal(Cause.OTHER_POOL, chosen.pool)
    return Refusal(Cause.NO_SHARES) if request.asks[0].size is OF_POOL else None
