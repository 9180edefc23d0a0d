import numpy as np
import pytest

from benchmarks.packing import not_behind


@pytest.mark.parametrize(
    ("leads", "shown", "met"),
    [
        ([0, 0], "+0.00 ± 0.00", True),
        ([-0.2, -0.8], "-0.50 ± 0.30", True),
        ([-0.3, -0.7], "-0.50 ± 0.20", False),
    ],
)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["fgd", "best-fit"])
def test_trailing_a_baseline_by_over_two_standard_errors_is_a_miss(leads, shown, met, order):
    by_seed = np.array([[ours, ours - lead, 50] for ours, lead in zip((80, 90), leads, strict=True)])
    figure = not_behind("some fleet", by_seed[:, order])
    assert (figure.result, figure.met) == (f"85.00% ({shown})", met)
