"""The policy as it applies to one request, on the nodes of one pool. Placement sees only this."""

from msgspec import Struct

from gpuslice.core.request.assignment import Tenancy
from gpuslice.core.request.gpu_selector import GpuChoice
from gpuslice.core.request.quantity import format_mib
from gpuslice.core.request.refusal import Refusal
from gpuslice.core.request.types import Portion, Request, SharingMode, Size, peak, resolve

_HUGE_MIB = 2**40


class Allowance(Struct, frozen=True, gc=False):
    """A namespace's quota, or a team's maximum."""

    total_mib: int
    left_mib: int
    team: str = ""


class SizeCeiling(Struct, frozen=True, gc=False):
    """A class's `maxSize`. It bounds limits, or a pod could ask for little and burst past it."""

    size: Size

    def __str__(self) -> str:
        return f"{self.size.text} of a GPU" if isinstance(self.size, Portion) else format_mib(self.size)

    def allows(self, request: Request, usable_mib: int) -> bool:
        """On GPUs of one size."""
        limits = (
            (ask.role, max(resolve(ask.size, usable_mib), resolve(ask.limit, usable_mib)))
            for ask in request.asks
        )
        return request.gpu_count * peak(limits) <= resolve(self.size, usable_mib)

    def depends_on_the_gpu(self, request: Request) -> bool:
        """As it does when a portion is compared with a size."""
        return any(
            type(size) is not type(self.size) for ask in request.asks for size in (ask.size, ask.limit)
        )

    def allows_anywhere(self, request: Request) -> bool:
        """Portions count for nothing on a tiny GPU, and sizes for next to nothing on a huge one."""
        return self.allows(request, _HUGE_MIB if isinstance(self.size, Portion) else 0)


class Terms(Struct, frozen=True, gc=False):
    sharing: SharingMode = SharingMode.ENFORCED
    barred: Refusal | None = None  # why the policy keeps the pod off these nodes
    tenancy: Tenancy = Tenancy()
    across_namespaces: bool = False  # whether sm-sharing may mix them
    choice: GpuChoice = GpuChoice()
    spread: bool = False
    quota: Allowance | None = None
    ceiling: SizeCeiling | None = None  # only where the GPU's size decides whether the pod is within it
    team_max: Allowance | None = None


class Bounds(Struct, frozen=True, gc=False):
    """What one pod may still take, whichever GPUs are free."""

    quota: Allowance | None = None
    teams: tuple[Allowance, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.quota or self.teams)

    def of_team(self, name: str) -> Allowance | None:
        return next((each for each in self.teams if each.team == name), None)

    def is_looser_than(self, other: "Bounds") -> bool:
        pairs = (self.quota, other.quota), *((self.of_team(each.team), each) for each in other.teams)
        return any(before and (not now or now.left_mib > before.left_mib) for now, before in pairs)

    def without_idle(self, most_mib: int) -> "Bounds":
        """Without those that leave at least this much."""
        quota = self.quota if self.quota and self.quota.left_mib < most_mib else None
        return Bounds(quota, tuple(each for each in self.teams if each.left_mib < most_mib))


UNBOUNDED = Bounds()
