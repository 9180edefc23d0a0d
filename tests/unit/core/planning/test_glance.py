import random

import pytest
from msgspec import structs

from gpuslice.core.planning.glance import Glance
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.request.refusal import Refusal
from gpuslice.core.state.claim import Claim, Hold, State
from tests.builders import GI, node, portion, request, sized
from tests.unit.core.placement.fleets import placer_of, used


def suits(placer, annotations):
    placer.catch_up(0)
    glance, need = Glance(placer.table, placer.table.mask(["n"])), Applicant(request(annotations)).need
    assert glance.may_suit(need) == glance.suited(need).any()
    return glance.may_suit(need)


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_packing_where_only_memory_decides(seed):
    rng = random.Random(seed)
    size = rng.choice([997, 15360, 81008])
    left = [rng.choice([0, size // 3 - 1, size // 3, size * 81 // 100, size]) for _ in range(4)]
    placer = placer_of([node("n", [size] * 4)], [used(at, size - mib) for at, mib in enumerate(left)])
    for asks in portion(0.81), portion(0.811), portion(0.3333), sized(app=f"{size // 3}Mi"):
        for count in range(1, 6):
            annotations = asks | {"gpu-fraction-num-devices": str(count)}
            verdict = suits(placer, annotations)
            fit = placer.fit(placer.table.node("n"), Applicant(request(annotations)))
            assert verdict == (not isinstance(fit, Refusal)), annotations


def test_held_memory_counts_as_free_until_the_pod_takes_it():
    placer = placer_of([node()], [used(0, 4 * GI)])
    placer.ledger.put(hold := Claim("held", "n", State.NOMINATED, (used(0, 16 * GI),), hold=Hold.AGED))
    assert [suits(placer, sized(app=size)) for size in ("12Gi", "13Gi")] == [True, False]
    placer.ledger.put(structs.replace(hold, state=State.RESERVED, hold=None))
    assert not suits(placer, sized(app="1Gi"))
