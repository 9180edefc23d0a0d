"""Replays a workload in which pods wait, through the extender's own planners, in virtual time.

The planners decide everything. This plays what is around them: kube-scheduler, which offers nodes and brings
a pod as soon as it has room, and the pods' owners, who replace an evicted pod. Neither takes any time.
"""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs

from gpuslice.core.placement.expected_waste import ExpectedWaste
from gpuslice.core.placement.placer import FilterResult, Placement
from gpuslice.core.planning.aging import AgingPlanner
from gpuslice.core.planning.borrowing import BorrowingPlanner
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.groups import waits_for_others
from gpuslice.core.planning.holds import HOLD_SECONDS, change_holds, useless_holds
from gpuslice.core.planning.plan import Plan, finish
from gpuslice.core.planning.preemption import PreemptionPlanner
from gpuslice.core.planning.turns import Turns
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request.group import Group
from gpuslice.core.request.refusal import Refusal
from gpuslice.core.state import claim
from gpuslice.core.state.claim import Hold, PodRef, State
from gpuslice.core.state.node import in_pool
from gpuslice.core.state.queue import Offer, PendingPod, Queue, Wait
from gpuslice.simulate.replay import SimulatedFleet
from gpuslice.simulate.workload import Job, Workload

_RETRY_SECONDS = 300  # after which kube-scheduler tries a pod again, although nothing has changed


@dataclass(slots=True)
class Attempt:
    """One life of a GPU pod. After an eviction it has another."""

    number: int  # in the workload's jobs
    created: float
    started: float = math.inf
    ended: float = math.inf
    had_a_hold: bool = False
    eviction: str = ""  # its Event's reason
    obstacle: str = ""  # why it never started


@dataclass
class History:
    attempts: list[Attempt] = field(default_factory=list)
    start: float = 0
    end: float = 0  # when the last pod came, started or left


def replay_with_queue(
    workload: Workload, policy: Policy, started: Callable[[], None] = lambda: None, until: float = math.inf
) -> History:
    """The jobs must be in order of arrival. `started` is called whenever a pod starts."""
    return _Replay(workload, policy, started).run(until)


class _Replay:
    def __init__(self, workload: Workload, policy: Policy, started: Callable[[], None]) -> None:
        self._jobs, self._started = workload.jobs, started
        self._fleet = SimulatedFleet([in_pool(node, policy) for node in workload.nodes], ExpectedWaste())
        self._placer, self._queue = self._fleet.placer, Queue()
        self._placer.policy = policy
        self._turns = Turns(self._placer, self._queue)
        self._aging = AgingPlanner()
        self._preemption = PreemptionPlanner(BorrowingPlanner(self._queue, {}, ()))

        self._now = self._jobs[0].arrives
        self._history = History(start=self._now)
        self._live: dict[str, Attempt] = {}  # by UID
        self._without_gpus = defaultdict[object, deque[int]](deque)  # that wait, by their needs
        self._ends: list[tuple[float, str]] = []
        self._alarms: list[float] = []  # when a planner may decide otherwise, although no pod comes or goes
        self._group_sizes = Counter((job.namespace, job.group) for job in self._jobs if job.request)
        self._finished = Counter[Group]()

    def run(self, until: float) -> History:
        coming = list(enumerate(self._jobs))[::-1]
        while self._now < until and (coming or self._ends or (self._alarms and self._queue)):
            arrival = coming[-1][1].arrives if coming else math.inf
            self._now = min([arrival, *self._alarms[:1], *(time for time, _ in self._ends[:1])])
            while self._alarms and self._alarms[0] <= self._now:
                heapq.heappop(self._alarms)
            while self._ends and self._ends[0][0] <= self._now:
                self._finish(heapq.heappop(self._ends)[1])
            while coming and coming[-1][1].arrives <= self._now:
                self._create(*coming.pop())
            self._schedule()
        for pod in self._queue:
            self._live[pod.uid].obstacle = self._obstacle(pod)
        return self._history

    def _schedule(self) -> None:
        """Until nothing more happens at this moment."""
        self._start_those_with_no_gpu()
        while self._queue:
            self._filter()
            self._change_holds(Plan(ended_holds=list(useless_holds(self._placer, self._queue, -1))))
            finish(self._turns.settle(self._now))
            if not (self._bind() or self._preempt() or self._hold()):
                return

    def _filter(self) -> None:
        """A pod has a place in the queue while kube-scheduler has nodes to offer it."""
        self._placer.catch_up(self._now)
        offers: dict[object, Offer | None] = {}
        refusals: dict[object, frozenset[Refusal]] = {}
        for pod in self._queue:
            job, wait = self._job(pod), pod.wait
            if (needs := (job.resources, job.models)) not in offers:
                offers[needs] = self._offer(job)
            if (offer := offers[needs]) is None:
                self._queue.set_wait(pod, None)
            elif wait is None or wait.offer != offer or wait.since <= self._now - _RETRY_SECONDS:
                if (likeness := (pod.applicant, offer)) not in refusals:
                    refusals[likeness] = frozenset(refusal for refusal, _ in self._find(pod).refusals())
                self._queue.set_wait(pod, Wait(self._now, offer, refusals[likeness]))
                if pod.first_filtered_at is None:
                    pod.first_filtered_at = self._now
                    self._find(pod).observe(pod.resources, selective=job.models is not None)

    def _offer(self, job: Job) -> Offer | None:
        offered = self._fleet.offered(job)
        return self._placer.table.offer(offered) if offered.any() else None

    def _find(self, pod: PendingPod) -> FilterResult:
        return self._placer.find(pod.applicant, self._fleet.offered(self._job(pod)))

    def _bind(self) -> bool:
        """Start the pods whose turn it is, or else one that was woken because its hold has been met."""
        placer = self._placer
        holds = [(hold, pod) for hold in placer.promised.values() if (pod := self._queue.get(hold.uid))]
        turns = [(hold, pod) for hold, pod in holds if hold.hold is Hold.TURN]
        woken = ((hold, pod) for hold, pod in holds if pod.wait and pod.wait.retry_at is not None)
        alone = ((hold, pod) for hold, pod in woken if not waits_for_others(placer, self._queue, pod))
        has_changed = False
        for hold, pod in turns or alone:
            met = placer.refit(hold, pod.applicant)
            if met and met.node in placer.table.names(self._fleet.offered(self._job(pod))):
                self._start(pod, met)
            elif met or turns:
                self._change_holds(Plan(ended_holds=[pod.uid]))
            else:
                continue
            has_changed = True
            if not turns:  # it took CPU that other pods were offered
                break
        return has_changed

    def _preempt(self) -> bool:
        if not (plan := finish(self._preemption.plan(self._placer, self._queue, EvictionRules(self._now)))):
            return False
        self._set_alarm(1)  # the planner leaves a pod alone for that long
        self._set_alarm(HOLD_SECONDS)
        for pod in plan.wake:  # it wants kube-scheduler's word on them afresh
            self._queue.set_wait(pod, None)
        self._change_holds(plan)
        for notice in plan.evictions:
            attempt = self._end(notice.pod.uid)
            attempt.eviction = notice.reason
            self._create(attempt.number, self._jobs[attempt.number])
        return True

    def _hold(self) -> bool:
        plan = finish(self._aging.plan(self._placer, self._queue, self._now))
        for hold in plan.holds:
            self._live[hold.uid].had_a_hold = True
        self._change_holds(plan)
        return bool(plan.holds or plan.ended_holds) or not self._turns.are_settled

    def _change_holds(self, plan: Plan) -> None:
        change_holds(self._placer, self._queue, plan)
        self._placer.catch_up(self._now)

    def _create(self, number: int, job: Job) -> None:
        self._history.end = self._now
        if job.request is None:
            self._without_gpus[job.resources, job.models].append(number)
            return
        policy, applicant = self._placer.policy, Applicant(job.request, job.namespace)
        uid = f"pod-{len(self._history.attempts):09}"
        chosen, size = applicant.service_class(policy), self._group_sizes[job.namespace, job.group]
        deadline = chosen.max_run_seconds if chosen else None
        group = Group(job.namespace, job.group, size) if job.group and size > 1 else None
        workload = claim.Workload(
            group=group, endless=job.leaves == math.inf and not deadline, run_seconds=deadline
        )
        ref = PodRef(job.namespace, uid, uid)
        self._queue.put(PendingPod(ref, applicant, job.resources, job.priority, self._now, workload=workload))
        if group:
            self._queue.excuse(group, self._finished[group])
        self._live[uid] = Attempt(number, self._now)
        self._history.attempts.append(self._live[uid])
        self._set_alarm(policy.queue.hold_after_seconds)

    def _start(self, pod: PendingPod, where: Placement) -> None:
        placer, job = self._placer, self._job(pod)
        placer.ledger.put(structs.replace(placer.claim_for(pod, where, State.BOUND), started_at=self._now))
        placer.catch_up(self._now)
        self._queue.drop(pod.uid)
        self._live[pod.uid].started = self._now
        self._run_for(min(job.leaves - job.arrives, pod.workload.run_seconds or math.inf), pod.uid)
        if any(team.guaranteed_mib for team in placer.policy.teams):
            self._set_alarm(placer.policy.queue.min_run_seconds)

    def _start_those_with_no_gpu(self) -> None:
        for alike in self._without_gpus.values():
            while alike and self._fleet.place(alike[0], job := self._jobs[alike[0]]):
                self._run_for(job.leaves - job.arrives, str(alike.popleft()))

    def _run_for(self, seconds: float, uid: str) -> None:
        self._history.end = self._now
        self._started()
        if seconds < math.inf:
            heapq.heappush(self._ends, (self._now + seconds, uid))

    def _finish(self, uid: str) -> None:
        if (running := self._placer.ledger.claim(uid)) is None:
            return  # it was evicted
        self._history.end = self._now
        if running.charges:
            self._end(uid)
        else:
            self._placer.ledger.drop(uid)
            self._queue.recheck_groups()
        if group := running.workload.group:
            self._finished[group] += 1
            self._queue.excuse(group, self._finished[group])

    def _end(self, uid: str) -> Attempt:
        self._placer.ledger.drop(uid)
        attempt = self._live.pop(uid)
        attempt.ended = self._now
        return attempt

    def _set_alarm(self, seconds: float) -> None:
        heapq.heappush(self._alarms, self._now + seconds)

    def _job(self, pod: PendingPod) -> Job:
        return self._jobs[self._live[pod.uid].number]

    def _obstacle(self, pod: PendingPod) -> str:
        if pod.wait is None:
            return "no node of its GPU model has the CPU and main memory free"
        if (result := self._find(pod)).fitting().any():
            return "its group cannot all be placed"
        return max(result.refusals(), key=lambda each: np.count_nonzero(each[1]))[0].fact
