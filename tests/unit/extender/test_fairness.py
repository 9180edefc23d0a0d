"""Random teams and jobs, with controllers that replace what is evicted and leaders that change."""

import itertools
import os
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from gpuslice.core.planning.entitlement import Entitlement
from gpuslice.core.planning.partial_groups import PARTIAL_SECONDS
from gpuslice.core.request import keys
from gpuslice.lab.checker import placement_violations
from tests.builders import GI
from tests.unit.extender.rig import Rig, gi, teams

SEEDS = range(int(os.environ.get("GPUSLICE_FUZZ_EXAMPLES", "1000")) // 100)
TEAMS = "red", "green", "blue"
STEP, MIN_RUN = 2, 6
BELOW, SPLIT, CYCLE = "a team was pushed below its guarantee", "a group is partly bound", "evictions go on"


@dataclass
class Job:
    name: str
    team: str
    gib: int
    size: int
    priority: int
    pods: list = field(default_factory=list)


class World:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        nodes = {name: [16 * GI] * pick.randint(1, 3) for name in "abc"[: pick.randint(1, 3)]}
        third = 16 * sum(map(len, nodes.values())) // 3
        self.guaranteed = {team: pick.choice([0, third // 2, third]) for team in TEAMS}
        self.max = {team: pick.choice([3 * third, 3 * third, third + 8]) for team in TEAMS}
        settings = {
            team: {
                "guaranteed": f"{self.guaranteed[team]}Gi" if self.guaranteed[team] else "0",
                "max": f"{self.max[team]}Gi",
                "weight": pick.choice([1, 2]),
            }
            for team in TEAMS
        }
        self.rig = Rig(
            teams(**settings) | {"queue": {"holdAfterSeconds": 10, "minRunSeconds": MIN_RUN}}, **nodes
        )
        self.rig.before_call = self.judge_evictions
        self.jobs, self.numbers, self.leaving = [], itertools.count(), {}
        self.judged, self.partial_since = 0, {}

    def arrive(self):
        pick = self.random.choice
        size, priority = pick([1, 1, 1, 2, 3]), pick([0, 0, 5, 10])
        self.jobs.append(Job(f"j{next(self.numbers)}", pick(TEAMS), pick([2, 4, 8, 12, 16]), size, priority))

    def finish(self):
        if self.jobs:
            job = self.jobs.pop(self.random.randrange(len(self.jobs)))
            self.rig.end(*(name for name in job.pods if name in self.rig.pods))

    async def step(self):
        rig, before = self.rig, len(self.rig.woken)
        for job in self.jobs:
            job.pods = [name for name in job.pods if name in rig.pods and name not in rig.evicted]
            while len(job.pods) < job.size:
                job.pods.append(name := f"{job.name}-{next(self.numbers)}")
                annotations = gi(job.gib) | {keys.GROUP_SIZE: str(job.size)}
                await rig.submit(name, annotations, namespace=job.team, owner=job.name, priority=job.priority)
        await rig.round(STEP)
        self.judge_evictions()
        for name in rig.evicted:
            if (
                name in rig.pods
                and self.leaving.setdefault(name, rig.now + self.random.randint(0, 6)) <= rig.now
            ):
                rig.end(name)
        waiting = [name for name in rig.pods if not rig.node_of(name)]
        retried = [name for name in waiting if name in rig.woken[before:] or self.random.random() < 0.2]
        for name in self.random.sample(retried, len(retried)):
            await rig.schedule(name)
        self.check()

    def judge_evictions(self, *_):
        """Within a team priority decides, so only what a pod of another team evicts is judged."""
        rig = self.rig
        for name, reason, message in rig.events[self.judged :]:
            if reason in ("Reclaimed", "Preempted") and name in rig.pods:
                team = rig.pods[name]["metadata"]["namespace"]
                if reason == "Reclaimed" or not self.outranked_at_home(name, message):
                    assert rig.gib_by_namespace()[team] >= self.guaranteed[team], BELOW
        self.judged = len(rig.events)

    def outranked_at_home(self, name, message):
        team = self.rig.pods[name]["metadata"]["namespace"]
        return any(job.team == team and f"priority {job.priority}." in message for job in self.jobs)

    def check(self):
        rig = self.rig
        nodes = [rig.node_body(name) for name in rig.nodes]
        assert placement_violations(nodes, list(rig.pods.values())) == []
        assert all(gib <= self.max[team] for team, gib in rig.gib_by_namespace().items())
        running = Counter(
            job.name
            for job in self.jobs
            for name in job.pods
            if name in rig.pods and rig.node_of(name) and name not in rig.evicted
        )
        partial = [job.name for job in self.jobs if 0 < running[job.name] < job.size]
        self.partial_since = {name: self.partial_since.get(name, rig.now) for name in partial}
        assert all(rig.now <= since + 2 * PARTIAL_SECONDS for since in self.partial_since.values()), SPLIT

    async def run(self):
        for _ in range(50):
            for happen, chance in ((self.arrive, 0.6), (self.finish, 0.25), (self.rig.restart, 0.04)):
                if self.random.random() < chance:
                    happen()
            await self.step()
        quiet = 0  # nothing comes or ends any more, so it must come to rest
        for _ in range(150):
            evicted = len(self.rig.evicted)
            await self.step()
            quiet = quiet + 1 if len(self.rig.evicted) == evicted and not self.partial_since else 0
            if quiet * STEP > 5 * MIN_RUN:
                return
        raise AssertionError(SPLIT if self.partial_since else CYCLE)


@pytest.mark.parametrize("seed", SEEDS)
async def test_groups_stay_whole_guarantees_are_kept_and_evictions_end(seed):
    await World(seed).run()


def ignores_guarantees(monkeypatch):
    monkeypatch.setattr(Entitlement, "below_guarantees", lambda *_: [])


def evicts_its_equals(monkeypatch):
    monkeypatch.setattr(Entitlement, "price", lambda _, claim, _node: claim.priority - 1)


def knows_no_groups(monkeypatch):
    monkeypatch.setattr("gpuslice.kube.records.pods.read_group", lambda *_: None)


@pytest.mark.parametrize(
    ("plant", "finding"),
    [(ignores_guarantees, BELOW), (evicts_its_equals, CYCLE), (knows_no_groups, SPLIT)],
)
@pytest.mark.long
async def test_a_planted_bug_is_caught(monkeypatch, plant, finding):
    async def search():
        for seed in range(40):
            await World(seed).run()

    plant(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        await search()
