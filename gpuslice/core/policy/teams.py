"""The parts of the SharingPolicy that are about fairness: the queue's settings, and teams."""

from functools import cached_property
from typing import Self

from pydantic import ConfigDict, Field, model_validator

from gpuslice.core.policy.classes import Amount, amount_mib
from gpuslice.core.policy.fields import Model, Name, refusing, unless_set

_YEAR = 365 * 24 * 3600
_ABOVE_MAX = "guaranteed is above max. Lower guaranteed, or raise max"


class QueueSettings(Model):
    """How waiting pods are kept from starving."""

    hold_after_seconds: int = unless_set(
        300, "How long a pod waits before GPUs are held for it. Default: 300.", ge=0, le=_YEAR
    )
    max_held_percent: int = unless_set(
        25, "How many of a pool's GPUs may be held, rounded up. 0 turns holds off. Default: 25.", ge=0, le=100
    )
    min_run_seconds: int = unless_set(
        60, "A pod that has run for less than this is not reclaimed or moved. Default: 60.", ge=0, le=_YEAR
    )


class Defrag(Model):
    """Whether running pods are moved for pods that wait."""

    enabled: bool = unless_set(
        False, "Evict replicas that fit on other GPUs, if that lets a waiting pod run. Default: false."
    )


class Team(Model):
    """Namespaces that share a guarantee, a maximum and a weight."""

    model_config = ConfigDict(
        json_schema_extra=refusing(
            {
                _ABOVE_MAX: "!has(self.guaranteed) || !has(self.max) "
                "|| !quantity(self.guaranteed).isGreaterThan(quantity(self.max))",
                # The API server rounds `minimum` down when it is given a whole number.
                "weight must be at least 0.001. To give a team no more than its guarantee, set max": (
                    "!has(self.weight) || self.weight >= 0.001"
                ),
                **{
                    f"{field} needs a unit. Write it as in 160Gi": f"!has(self.{field}) "
                    f"|| self.{field}.matches('^0$|[MGTP]i?$')"
                    for field in ("guaranteed", "max")
                },
            }
        )
    )

    name: Name
    namespaces: tuple[Name, ...] = Field(min_length=1, max_length=1024, description="Whose slices count.")
    guaranteed: Amount | None = unless_set(
        None, "GPU memory that the team can always get, by reclaiming what others borrowed. Such as 160Gi."
    )
    max: Amount | None = unless_set(None, "The most GPU memory that it may have. Default: no maximum.")
    weight: float = unless_set(
        1, "Its part of the room that no guarantee covers, beside other teams'. Default: 1.", ge=0.001, le=1e6
    )
    pool: Name | None = unless_set(None, "Count only the slices in this pool. Default: all pools.")

    @cached_property
    def guaranteed_mib(self) -> int:
        return amount_mib(self.guaranteed or "0")

    @cached_property
    def max_mib(self) -> int | None:
        return None if self.max is None else amount_mib(self.max)

    def standing(self, used_mib: int) -> float:
        """Lower for a team that is further below its share, and negative while within its guarantee."""
        surplus = used_mib - self.guaranteed_mib
        return surplus / (self.guaranteed_mib if surplus < 0 else self.weight)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_mib is not None and self.guaranteed_mib > self.max_mib:
            raise ValueError(_ABOVE_MAX)
        return self


# The namespaces that no team lists compete as one team, which has a weight of 1 and no guarantee.
NO_TEAM = Team.model_construct(name="", namespaces=())
