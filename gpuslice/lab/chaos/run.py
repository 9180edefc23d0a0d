"""One run: rounds of pods and faults, each with the checks of its ending."""

import contextlib
import functools
import itertools
import logging
import math
import random
import shutil
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpuslice.lab.chaos import clocks, ending, faults, pods
from gpuslice.lab.chaos.containers import ContainerHistory
from gpuslice.lab.chaos.crew import Crew
from gpuslice.lab.chaos.replica_sets import ReplicaSets
from gpuslice.lab.chaos.stage import Stage
from gpuslice.lab.chaos.workload import Stream, Workload
from gpuslice.lab.cluster import Lab
from gpuslice.lab.errors import InvariantError
from gpuslice.lab.install import replicas
from gpuslice.lab.standin.driver.model import Backend

log = logging.getLogger(__name__)

# A restart wipes a replica's ledger, and any binding wakes every waiting pod. So an ending sees only what
# the last few faults did, and a long run needs several.
_PODS_PER_ROUND = 2500
_REPLICA_SETS = 4  # among the other pods, for a whole round


@dataclass(frozen=True)
class Settings:
    seed: int
    pods: int
    faults: int
    backend: Backend | None  # with None there is no real node
    slack_seconds: float  # that a repair may take beyond the documented interval
    logs: Path | None = None  # where the programs' logs are copied
    pace: float = 1  # with less, the hand-made nodes are as full, but their pods come and go more slowly
    shuffled: bool = True  # or the faults come in the order that takes the least time
    planted: str = ""  # code that every Python program runs first, to plant a bug in a service


@dataclass
class Figures:
    seconds: float = 0
    counts: Counter[str] = field(default_factory=Counter)  # of what the API server showed
    faults: Counter[str] = field(default_factory=Counter)
    settling_seconds: list[float] = field(default_factory=list)  # for each round
    containers: ContainerHistory | None = None  # of the real node


def run(settings: Settings) -> Figures:
    """Raise InvariantError at the first violation."""
    with Lab(controllers=False) as lab:
        lab.workspace.env = clocks.environment(lab.dir / "site", settings.planted)
        try:
            with contextlib.closing(replicas.Deployment(lab)) as deployment, Crew() as crew:
                stage = Stage(lab, crew, deployment, settings.backend, settings.slack_seconds)
                return _Run(settings, stage).play()
        finally:
            if settings.logs:
                shutil.copytree(lab.dir / "logs", settings.logs, dirs_exist_ok=True)


class _Run:
    def __init__(self, settings: Settings, stage: Stage) -> None:
        self._settings = settings
        self._stage = stage
        self._figures = Figures()
        self._workload = workload = Workload(stage.lab.api, stage.crew, stage.history)
        self._sets = ReplicaSets(stage, workload)
        self._templates = pods.replicated(self._rng("ReplicaSets"))
        many = pods.for_hand_made_nodes(self._rng("pods"))
        workload.add_stream(Stream(many, per_second=24, most_at_once=160, pace=settings.pace))
        jobs = pods.in_groups(self._rng("groups"))
        workload.add_stream(Stream(jobs, per_second=3, most_at_once=30, pace=settings.pace))
        rivals = pods.of_rivals(self._rng("rivals"))
        workload.add_stream(Stream(rivals, pods.RIVALS_PODS_PER_SECOND, most_at_once=40, pace=settings.pace))
        if stage.real:
            few = pods.for_the_real_node(self._rng("real pods"))
            workload.add_stream(Stream(few, per_second=1, most_at_once=7))
            capped = pods.with_ceilings(self._rng("ceilings"))
            workload.add_stream(Stream(capped, per_second=2, most_at_once=1))

    def play(self) -> Figures:
        settings, stage, figures, started = self._settings, self._stage, self._figures, time.monotonic()
        kinds = faults.draw(
            self._rng("faults"), settings.faults, real_node=bool(stage.real), shuffled=settings.shuffled
        )
        rounds = math.ceil(settings.pods / _PODS_PER_ROUND)
        for number in range(rounds):
            last_pod = math.ceil(settings.pods * (number + 1) / rounds)
            for template in itertools.islice(self._templates, _REPLICA_SETS):
                self._sets.add(template, replicas=3, may_lose=1)
            with self._workload.moving():
                self._strike(list(enumerate(kinds))[number::rounds], last_pod)
            self._end_round()
        figures.seconds, figures.counts = time.monotonic() - started, stage.history.counts
        if stage.real:
            figures.containers = stage.real.history
            figures.containers.look()
        return figures

    def _strike(self, numbered: Sequence[tuple[int, faults.Kind]], last_pod: int) -> None:
        """Spread faults over the pods still to come. Pods go on coming until the last fault is over."""
        crew, is_over, rng = self._stage.crew, threading.Event(), self._rng(f"scatter {last_pod}")
        scattering = crew.start(lambda: self._sets.scatter(rng, is_over.is_set))
        first_pod = self._workload.created

        def play_lane(lane: str) -> None:
            if lane not in faults.OF_THE_NODE:
                self._wait_before_stopping_placement()
            for place, (number, kind) in enumerate(numbered):
                if kind.lane == lane:
                    self._wait_for_pod(
                        first_pod + max(last_pod - first_pod, 0) * (place + 0.5) / len(numbered)
                    )
                    log.info("pod %d, fault %d: %s", self._workload.created, number + 1, kind.name)
                    kind.strike(self._stage, self._rng(f"fault {number}"))
                    log.debug("fault %d is over", number + 1)
                    self._figures.faults[kind.name] += 1

        lanes = [crew.start(functools.partial(play_lane, lane)) for lane in {k.lane for _, k in numbered}]
        self._wait_for_pod(last_pod)
        while not all(lane.done() for lane in lanes):
            crew.sleep(0.1)
        is_over.set()
        crew.until(scattering.done, "the scattering of replicas to end")

    def _wait_before_stopping_placement(self) -> None:
        """Or a short run might judge no move and no guarantee, and the node's faults would find no slice."""
        crew, counts = self._stage.crew, self._stage.history.counts
        crew.until(lambda: counts["moved"], "a pod to be moved")
        crew.until(lambda: counts["above a guarantee"], "a team to reclaim room from another")
        if self._stage.real:
            faults.busy_node(self._stage)

    def _wait_for_pod(self, number: float) -> None:
        while (created := self._workload.created) < number:
            self._stage.crew.until(lambda: self._workload.created > created, "another pod to arrive")

    def _end_round(self) -> None:
        stage, started = self._stage, time.monotonic()
        stage.crew.until_none(lambda: ending.not_running(stage))
        self._figures.settling_seconds.append(time.monotonic() - started)
        waiting = sum("nodeName" not in pod["spec"] for pod in stage.history.pods())
        log.info("everything that fits is running, and %d pods wait", waiting)
        self._sets.remove_all()
        ending.wait_until_all_room_is_back(stage, self._workload)
        log.info("the emptied cluster has all its room back")
        if surprises := list(stage.surprises()):
            raise InvariantError(surprises)

    def _rng(self, purpose: str) -> random.Random:
        """One for each purpose, so that the threads' timing changes no draw."""
        return random.Random(f"{self._settings.seed} {purpose}")
