"""The lab, for the tests that need a cluster."""

import contextlib
import functools
import gc
import os
import signal
from collections.abc import Iterator
from typing import Any

import pytest
import typer.testing

from gpuslice.lab.cluster import Lab
from gpuslice.lab.node import missing_prerequisite
from gpuslice.lab.node.real import RealNode
from gpuslice.lab.programs.debian import ContainerdVersion

# The files that take longest start first, and the unit tests come last, so that the workers end together.
FIRST = (
    "lab/test_chaos.py",
    "node/test_platforms.py",
    "chart/test_options.py",
    "chart/test_doctor.py",
    "node/test_limits.py",
    "node/test_borrowing.py",
    "cluster/test_replicas.py",
    "test_installed.py",
    "node/test_qualify.py",
    "node/test_distrust.py",
    "node/test_mps.py",
    "node/test_resize.py",
    "cluster/test_faults.py",
    "cluster/test_long_queue.py",
    "chart/test_install.py",
    "monitoring/test_live.py",
    "node/",
    "fleet/",
    "chart/",
)

# Settings for every program that the tests start. They trade memory and idle threads for CPU time.
os.environ |= {"GOGC": "400", "GOMAXPROCS": "1", "OPENBLAS_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Or CliRunner would build every subcommand anew for each call, which takes longer than most commands do.
typer.testing._get_command = functools.cache(typer.main.get_command)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "unchecked: the test breaks an invariant on purpose")
    config.addinivalue_line("markers", "long: `make test-long` runs it, and `make test` does not")
    # A shell starts background jobs with SIGINT ignored, and programs that tests interrupt inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers() -> int:
    """Tests also wait, so workers outnumber cores. With many more, they would miss deadlines."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores * 2, 8)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def turn(item: pytest.Item) -> int:
        name = item.nodeid.removeprefix("tests/")
        return next((place for place, start in enumerate(FIRST) if name.startswith(start)), len(FIRST))

    items.sort(key=turn)


def pytest_collection_finish() -> None:
    gc.freeze()  # or each collection of garbage would search all that the test files have imported
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def workers_lab() -> Iterator[Lab]:
    with Lab(controllers=False) as lab:
        yield lab


@pytest.fixture(scope="module")
def control_plane(workers_lab: Lab) -> Iterator[Lab]:
    """As new for each file, so that no test depends on which files its worker ran before."""
    with workers_lab.lent():
        yield workers_lab


@pytest.fixture
def lab(control_plane: Lab, request: pytest.FixtureRequest) -> Iterator[Lab]:
    """The cluster, checked after the test and then emptied. Programs that the test starts end with it."""
    try:
        with control_plane.scope():
            yield control_plane
            if not request.node.get_closest_marker("unchecked"):
                control_plane.check()
    finally:
        control_plane.reset()


def require_node_level(containerd: ContainerdVersion = "1.7") -> None:
    """Skip where the node level cannot run, except in CI, where a skip would hide that nothing was tested."""
    if reason := missing_prerequisite(containerd):
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)


@contextlib.contextmanager
def real_node(lab: Lab, **options: Any) -> Iterator[RealNode]:
    """The body of a fixture with a real node. The node, and all that starts in the block, ends with it."""
    require_node_level(options.get("containerd", "1.7"))
    with lab.scope():
        yield lab.start_real_node(**options)
