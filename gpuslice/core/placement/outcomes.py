"""Sorts a fleet's kinds of node by what the policy makes of one pod there, so like ones share a search."""

import functools
from collections import defaultdict

import numpy as np
from msgspec import structs

from gpuslice.core.placement.fit import screen, without_idle_quota
from gpuslice.core.placement.table import Mask, Table
from gpuslice.core.policy.resolve import Applicant, Case
from gpuslice.core.policy.spec import Policy
from gpuslice.core.policy.terms import Bounds
from gpuslice.core.request.refusal import Refusal
from gpuslice.core.request.types import ComputeMode, SharingMode

Outcomes = dict[Case | Refusal, Mask]  # the masks are over the table's kinds


def outcomes(policy: Policy, table: Table, applicant: Applicant, bounds: Bounds) -> Outcomes:
    kinds, largest_mib = table.kinds.values, max(table.sizes.values)

    @functools.cache
    def case_in(pool: str, model: str) -> Case:
        request, terms = applicant.case(policy, pool, model, bounds)
        return request, without_idle_quota(terms, request, largest_mib)

    @functools.cache
    def kinds_for(pool: str, model: str, has_instances: bool) -> Mask:
        """Settings that decide nothing past the screen are made alike."""
        request, terms = case_in(pool, model)
        if not has_instances:
            terms = structs.replace(terms, sharing=SharingMode.ADVISORY)
        if all(ask.mode is not ComputeMode.SM_SHARING for ask in request.asks):
            terms = structs.replace(terms, across_namespaces=False)
        return found[request, terms]

    found: Outcomes = defaultdict(lambda: np.zeros(len(kinds), np.bool_))
    for code, kind in enumerate(kinds):
        where = kind.traits.pool, kind.model if applicant.wants_shares else ""
        refusal = screen(kind.traits, *case_in(*where))
        has_instances = any(is_instance for *_, is_instance in kind.gpus)
        (found[refusal] if refusal else kinds_for(*where, has_instances))[code] = True
    return dict(found)
