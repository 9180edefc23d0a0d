"""What a pod asks for, as immutable values. `parse` reads them from annotations."""

from collections.abc import Iterable
from enum import Enum, StrEnum
from fractions import Fraction
from typing import TypeAlias, TypeVar

from msgspec import Struct

from gpuslice.core.request.ceiling import format_ceiling
from gpuslice.core.request.gpu_selector import GpuChoice
from gpuslice.core.request.quantity import format_mib

N = TypeVar("N", int, float)

# MPS servers take 48 clients per GPU on every driver since Volta; newer ones take more.
MAX_CLIENTS = 48
CUDA_CONTEXT_MIB = 512  # a slice no larger than this leaves a workload next to nothing
DRAIN_SECONDS = 5  # that an sm-sharing container's GPU work gets to end, before the container is signalled


class ComputeMode(StrEnum):
    TIME_SLICING = "time-slicing"
    SM_SHARING = "sm-sharing"


class SharingMode(StrEnum):
    ENFORCED = "enforced"
    ADVISORY = "advisory"
    DISABLED = "disabled"


class Strategy(StrEnum):
    PACK = "pack"
    SPREAD = "spread"


class Role(Enum):
    INIT = "init"  # ends before the next container starts
    LASTING = "lasting"  # a sidecar or a regular container


class Container(Struct, frozen=True, gc=False):
    """The part of a container's spec that bears on its request."""

    name: str
    role: Role = Role.LASTING
    regular: bool = True  # listed under `containers`, not `initContainers`
    gpu_resource: str | None = None  # its `nvidia.com/gpu` limit
    privileged: bool = False
    memory_resource: str | None = None  # its `gpuslice.dev/gpu-memory` limit


class Portion(Struct, frozen=True, gc=False):
    """A share of whichever GPU the container gets. A whole GPU is the portion 1."""

    share: Fraction
    text: str

    def __hash__(self) -> int:
        return hash(self.text)  # a Fraction's is slow


Size: TypeAlias = int | Portion
"""Whole MiB, or a portion."""

WHOLE = Portion(Fraction(1), "1")
# These stand for sizes that the policy gives. `Applicant` puts the real ones in their place.
OF_POOL = Portion(Fraction(1, MAX_CLIENTS), "its pool's share")
OF_CLASS = Portion(Fraction(1, MAX_CLIENTS), "its class's share")


def resolve(size: Size, usable_mib: int) -> int:
    """Give a size in MiB on one GPU. A portion rounds down, so portions that sum to 1 always fit."""
    if isinstance(size, int):
        return size
    return usable_mib * size.share.numerator // size.share.denominator


class Ask(Struct, frozen=True, gc=False):
    """One container's request, on each of its GPUs."""

    container: str
    size: Size
    limit: Size
    mode: ComputeMode = ComputeMode.TIME_SLICING
    role: Role = Role.LASTING
    any_mode: bool = False  # the pod names none, so the policy's default applies
    max_compute: int = 0  # its compute ceiling; 0 for none

    @property
    def needs_one_size(self) -> bool:
        """An assignment has one figure for all of a container's GPUs, so a portion needs equal ones."""
        return isinstance(self.size, Portion) or isinstance(self.limit, Portion)


class Request(Struct, frozen=True, gc=False):
    asks: tuple[Ask, ...]  # in the order in which the containers start
    gpu_count: int = 1  # for each container
    insists_on_enforced: bool = False
    service_class: str | None = None
    strategy: Strategy | None = None
    choice: GpuChoice = GpuChoice()
    needs_nvlink: bool = False  # between every two GPUs of a container; never with one GPU
    follows_use: bool = False  # the pod itself asks for that, so it waits for a node that can
    privileged: bool = False  # a container with a slice is, and so gets every GPU of its node

    def __str__(self) -> str:
        first = self.asks[0]
        if len(self.asks) == 1:
            return _describe(first, self.gpu_count)
        return " and ".join(f"{_describe(ask, self.gpu_count)} for {ask.container}" for ask in self.asks)


def _describe(ask: Ask, gpu_count: int) -> str:
    memory = _describe_size(ask.size, gpu_count)
    return (
        f"{memory} with a compute ceiling of {format_ceiling(ask.max_compute)}" if ask.max_compute else memory
    )


def _describe_size(size: Size, gpu_count: int) -> str:
    if isinstance(size, Portion) and size.share == 1:
        return "a whole GPU" if gpu_count == 1 else f"{gpu_count} whole GPUs"
    gpus = "a GPU" if gpu_count == 1 else f"each of {gpu_count} GPUs"
    return f"{size.text} of {gpus}" if isinstance(size, Portion) else f"{format_mib(size)} on {gpus}"


def peak(amounts: Iterable[tuple[Role, N]]) -> N:
    """The most that containers use at one moment, given in the order in which they start."""
    lasting: N = 0
    highest: N = 0
    for role, amount in amounts:
        highest = max(highest, lasting + amount)
        if role is Role.LASTING:
            lasting += amount
    return highest
