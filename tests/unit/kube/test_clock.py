import time
from email.utils import formatdate

import pytest

from gpuslice.kube.clock import ClusterClock, seconds_of, stamp


def test_a_time_is_written_as_the_api_server_writes_it_and_read_back():
    assert stamp(86400.5) == "1970-01-02T00:00:00Z"
    assert stamp(86400, "microseconds") == "1970-01-02T00:00:00.000000Z"
    assert seconds_of(stamp(86400.5, "microseconds")) == 86400.5


@pytest.mark.parametrize("timestamp", [None, "", "yesterday"])
def test_what_is_not_a_time_reads_as_none(timestamp):
    assert seconds_of(timestamp) is None


NOON = 1_800_000_000


@pytest.fixture
def machine(monkeypatch):
    """Its two clocks."""
    clocks = {"time": NOON + 0.25, "monotonic": 50.0}
    for name in clocks:
        monkeypatch.setattr(time, name, lambda name=name: clocks[name])
    return clocks


@pytest.mark.parametrize("skew", [-86400, -45, -3, 3, 45, 86400])
def test_a_reply_sets_a_wrong_clock_to_within_a_second(machine, skew):
    machine["time"] += skew
    clock = ClusterClock()
    clock.hear(formatdate(NOON, usegmt=True), sent_at=50)
    assert NOON <= clock() <= NOON + 1


def test_a_jump_of_the_local_clock_changes_nothing(machine):
    clock = ClusterClock()
    machine["time"] += 300
    machine["monotonic"] += 2
    assert clock() == NOON + 2.25


@pytest.mark.parametrize(
    ("date", "sent_at"),
    [
        (formatdate(NOON, usegmt=True), 50),
        (formatdate(NOON + 1, usegmt=True), 50),
        (formatdate(NOON - 20, usegmt=True), 30),
        ("soon", 50),
        (None, 50),
    ],
    ids=["in time", "a second server", "slow reply", "unreadable", "no date"],
)
def test_a_reply_that_disproves_nothing_leaves_the_clock_alone(machine, date, sent_at):
    clock = ClusterClock()
    clock.hear(date, sent_at)
    assert clock() == NOON + 0.25
