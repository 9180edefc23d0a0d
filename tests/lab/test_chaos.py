"""Short runs of `make chaos`: one of the product as it is, and others with a bug planted in it."""

import pytest

from gpuslice.lab.chaos.faults import KINDS
from gpuslice.lab.chaos.run import Settings, run
from gpuslice.lab.errors import InvariantError
from tests.conftest import require_node_level

pytestmark = pytest.mark.long

FORGETS_BINDINGS_IN_FLIGHT = """
if "gpuslice_extender" in sys.orig_argv:
    from gpuslice.core.state.claim import State
    from gpuslice.core.state.ledger import Ledger

    put = Ledger.put
    Ledger.put = lambda ledger, claim: put(ledger, claim) if claim.state is State.BOUND else None
"""

STARTS_GROUPS_IN_PART = """
if "gpuslice_extender" in sys.orig_argv:
    from gpuslice.core.planning import groups

    groups.waits_for_others = lambda placer, queue, pod: False
"""


def test_every_promise_holds_through_every_kind_of_fault(tmp_path):
    require_node_level()
    # Pods go on coming until the last fault is over, so no fault need wait for any number of them.
    # The slack is for a busy machine. How soon a limit is repaired is for `make chaos` to measure.
    figures = run(
        Settings(
            seed=5,
            pods=1,
            faults=len(KINDS),
            pace=0.4,
            shuffled=False,
            backend="misc",
            slack_seconds=60,
            logs=tmp_path,
        )
    )

    assert figures.faults == {kind.name: 1 for kind in KINDS}
    judged = ("bound", "resized", "groups", "moved", "under a budget", "above a guarantee")
    assert all(figures.counts[each] for each in judged)
    assert figures.containers.seen


@pytest.mark.parametrize(
    ("bug", "complaint"),
    [
        pytest.param(FORGETS_BINDINGS_IN_FLIGHT, r"at version \d+ of \S+: ", id="in the ledger"),
        pytest.param(STARTS_GROUPS_IN_PART, "pods of its group had come", id="in the queue"),
    ],
)
def test_the_checker_catches_a_planted_bug(bug, complaint):
    with pytest.raises(InvariantError, match=complaint):
        run(Settings(seed=1, pods=2000, faults=0, backend=None, slack_seconds=0, planted=bug))
