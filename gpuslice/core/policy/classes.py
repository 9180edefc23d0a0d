"""The parts of the SharingPolicy that are about users: service classes and quotas."""

from functools import cached_property
from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from gpuslice.core.policy import class_rules
from gpuslice.core.policy.chargeback import HourlyRates as HourlyRates
from gpuslice.core.policy.fields import Model, Name, refusing, unless_set
from gpuslice.core.policy.terms import SizeCeiling
from gpuslice.core.request import values
from gpuslice.core.request.quantity import BYTES_PER_MIB, parse_quantity, to_mib
from gpuslice.core.request.types import MAX_CLIENTS, WHOLE, ComputeMode, Portion, Size

OF_THE_NAMESPACE = "default"  # in place of a class's name

WITH_UNIT = r"[0-9]{1,9}(\.[0-9]{1,9})?[MGTP]i?"
Amount = Annotated[str, Field(pattern=f"^({WITH_UNIT}|0)$", max_length=24)]
SizeText = Annotated[str, Field(pattern=rf"^({WITH_UNIT}|0?\.[0-9]{{1,5}}|1)$", max_length=24)]


class ServiceClass(Model):
    """A named contract. Its sizes, compute mode and ceiling are for pods that give none; the rest binds."""

    model_config = ConfigDict(json_schema_extra=refusing(class_rules.CLASS_RULES))

    name: Name = Field(description="What a pod puts in its gpuslice.dev/class annotation.")
    size: SizeText | None = unless_set(None, 'A size such as 4Gi, a portion such as "0.25", or "1" for all.')
    limit: SizeText | None = unless_set(None, "A limit above the class's size, in the same form.")
    compute_mode: ComputeMode | None = unless_set(None, "The compute mode. Default: that of the pool.")
    max_compute: str | None = unless_set(
        None,
        'A ceiling on the SMs of each container, such as "0.25". It needs computeMode: sm-sharing.',
        pattern=r"^0?\.[0-9]{1,5}$",
        max_length=24,
    )
    pool: Name | None = unless_set(None, "The only pool where its pods run.")
    max_neighbours: int | None = unless_set(
        None, "The most containers of other pods that ever share one of its GPUs.", ge=0, le=MAX_CLIENTS - 1
    )
    max_run_seconds: int | None = unless_set(
        None, "The longest run, after which the kubelet ends the pod.", ge=1, le=2**31 - 1
    )
    idle_seconds: int | None = unless_set(
        None,
        "A pod with no GPU work for this long is marked, and may be evicted for another.",
        ge=1,
        le=2**31 - 1,
    )
    follow_use: bool = unless_set(
        False, "Let its pods' requests follow their use, on nodes that can take burst memory back."
    )
    namespaces: tuple[Name, ...] = unless_set(
        (), "Their sliced pods get this class, unless they name another.", max_length=1024
    )
    allowed_namespaces: tuple[Name, ...] | None = unless_set(
        None, "Only these, and those in namespaces, may use the class. Default: all.", max_length=1024
    )
    max_size: SizeText | None = unless_set(
        None,
        "The most that one pod may have, adding up the limits of all its containers on all its GPUs: "
        'a size such as 20Gi, or a portion of a GPU such as "0.5".',
    )

    def admits(self, namespace: str) -> bool:
        allowed = self.allowed_namespaces
        return allowed is None or namespace in allowed or namespace in self.namespaces

    @cached_property
    def ceiling(self) -> SizeCeiling | None:
        return SizeCeiling(_read_size("maxSize", self.max_size)) if self.max_size else None

    @cached_property
    def sizes(self) -> tuple[Size, Size] | None:
        """Its request and limit."""
        if self.size is None:
            return None
        return _read_size("size", self.size), _read_size("limit", self.limit or self.size)

    @cached_property
    def compute_ceiling(self) -> int:
        return values.read_ceiling("maxCompute", self.max_compute) if self.max_compute else 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name == OF_THE_NAMESPACE:
            raise ValueError(class_rules.RESERVED_NAME)
        if self.compute_ceiling and self.compute_mode is not ComputeMode.SM_SHARING:
            raise ValueError(class_rules.CEILING_NEEDS_SM_SHARING)
        match self.sizes:
            case None if self.limit:
                raise ValueError(class_rules.LIMIT_NEEDS_SIZE)
            case (int(), Portion()) | (Portion(), int()):
                raise ValueError(class_rules.MIXED_FORMS)
            case (size, limit) if _amount(limit) < _amount(size):
                raise ValueError(class_rules.LIMIT_BELOW_SIZE)
        most = self.ceiling.size if self.ceiling else None
        for field, size in zip(("size", "limit"), self.sizes or (), strict=False):
            if most and type(most) is type(size) and _amount(size) > _amount(most):
                raise ValueError(class_rules.ABOVE_MAX.format(field))
        return self


def _read_size(key: str, text: str) -> Size:
    if text[-1].isalpha():
        return to_mib(values.read_size(key, text))
    return WHOLE if text == WHOLE.text else values.read_portion(key, text)


def _amount(size: Size) -> float:
    return size if isinstance(size, int) else float(size.share)


def amount_mib(text: Amount) -> int:
    return (parse_quantity(text) or 0) // BYTES_PER_MIB


class Quota(Model):
    """The most GPU memory that the slices of one namespace may request together."""

    namespace: Name
    gpu_memory: Amount = Field(description="Such as 80Gi.")

    @property
    def mib(self) -> int:
        return amount_mib(self.gpu_memory)
