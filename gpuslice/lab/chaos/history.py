"""Judges every version of every pod, in the order in which the API server stored them."""

import json
import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence

from gpuslice.lab.api import Api, Json
from gpuslice.lab.chaos.groups import GroupHistory, has_a_waiting_mate
from gpuslice.lab.chaos.holds import hold_of
from gpuslice.lab.chaos.moves import MoveHistory, open_steps, replica_set_of, step_of
from gpuslice.lab.chaos.rules import Rules, assignment_of, gpus_of
from gpuslice.lab.chaos.states import is_leaving, is_ready, outranks
from gpuslice.lab.chaos.teams import Guarantees
from gpuslice.lab.checker import name_of
from gpuslice.lab.errors import InvariantError, LabError

log = logging.getLogger(__name__)

_PODS = "/api/v1/pods"
_WATCH_SECONDS = 2  # which is also the longest that it takes to stop


class PodHistory:
    """A watch that resumes where it was cut, and never lists again, so that no moment goes unseen."""

    def __init__(self, rules: Rules) -> None:
        self.counts: Counter[str] = Counter()
        self.moves = MoveHistory()
        self._rules = rules
        self._pods: dict[str, Json] = {}
        self._evictable: set[str] = set()  # by UID: for a pod of higher priority, or for a lost holder
        self._guarantees = Guarantees(rules.teams)
        self._groups = GroupHistory()
        self._lock = threading.Lock()
        self._version = ""

    def pods(self) -> list[Json]:
        with self._lock:
            return list(self._pods.values())

    def start_at_present(self, api: Api) -> None:
        listing = api.get(_PODS)
        for pod in listing["items"]:
            self.note("ADDED", pod)
        self._version = listing["metadata"]["resourceVersion"]

    def follow(self, api: Api) -> None:
        query = f"watch=true&resourceVersion={self._version}&timeoutSeconds={_WATCH_SECONDS}"
        for line in api.lines(f"{_PODS}?{query}"):
            event = json.loads(line)
            if event["type"] == "ERROR":
                if event["object"]["code"] == 410:
                    raise LabError("the checker fell so far behind that part of the history is lost")
                return
            pod, version = event["object"], event["object"]["metadata"]["resourceVersion"]
            is_eviction = _is_evicted(pod) and not _is_evicted(self._pods.get(pod["metadata"]["uid"], pod))
            self.note(event["type"], pod, open_steps(api, version) if is_eviction else ())
            self._version = version

    def note(self, change: str, pod: Json, steps: Sequence[Json] = ()) -> None:
        """Raise InvariantError if this change breaks a rule. `steps` are the moves that were under way."""
        uid = pod["metadata"]["uid"]
        with self._lock:
            before = self._pods.get(uid)
            if change == "DELETED":
                del self._pods[uid]
            else:
                self._pods[uid] = pod
        self.counts["changes"] += 1
        self.counts["made"] += before is None
        log.debug("%s %s: %s", change, name_of(pod), _summary(pod))
        if violations := list(self._judge(before, pod, self.pods(), steps)):
            version = pod["metadata"]["resourceVersion"]
            raise InvariantError([f"at version {version} of {name_of(pod)}: {each}" for each in violations])

    def _judge(
        self, before: Json | None, pod: Json, pods: Sequence[Json], steps: Sequence[Json]
    ) -> Iterator[str]:
        uid = pod["metadata"]["uid"]
        self.moves.note(pod)
        self._guarantees.note(pod, pods)
        yield from self._groups.broken_by(pod)
        self.counts["groups"] = len(self._groups.started)
        if before and "nodeName" in before["spec"]:
            if assignment_of(before) != assignment_of(pod):
                self.counts["resized"] += "gpuslice.dev/resizing-from.app" in pod["metadata"]["annotations"]
                yield from self._rules.broken_by_resize(before, pod, pods)
            if _is_evicted(pod) and not _is_evicted(before):
                yield from self._judge_eviction(pod, pods, steps)
            if is_ready(before) and not (is_ready(pod) and uid in self._pods):
                yield from self.moves.overdrawn_by(pod, pods)
        elif "nodeName" in pod["spec"]:
            # Only this and a resize add to a GPU or to a namespace's use.
            self.counts["bound"] += 1
            self.counts["held"] += bool(before and (hold := hold_of(before)) and hold.reason == "Aged")
            yield from self._rules.broken_by(pod, pods)
            is_borrowing = "gpuslice.dev/holders" in pod["metadata"].get("annotations", {})
            if is_borrowing or any(outranks(each, pod) for each in pods if "nodeName" not in each["spec"]):
                self._evictable.add(uid)
        elif before is None:
            bound = (each for each in pods if "nodeName" in each["spec"])
            self._evictable.update(each["metadata"]["uid"] for each in bound if outranks(pod, each))

    def _judge_eviction(self, pod: Json, pods: Sequence[Json], steps: Sequence[Json]) -> Iterator[str]:
        self.counts["evicted"] += 1
        self.counts["under a budget"] += bool(replica_set_of(pod))
        if step := step_of(pod, steps):
            log.debug("%s is moved by %s", name_of(pod), step)
            self.counts["moved"] += 1
            yield from self.moves.broken_by_move(pod, step, steps)
            return
        is_wanted = pod["metadata"]["uid"] in self._evictable or self._guarantees.may_be_reclaimed(pod)
        if not (is_wanted or has_a_waiting_mate(pod, pods)):
            yield "it was evicted, though no pod that may have its room has waited since it was bound"
        yield from self._guarantees.broken_by_eviction(pod, pods)
        self.counts["above a guarantee"] = len(self._guarantees.taken_for_others)
        self.counts["near a guarantee"] = len(self._guarantees.last_to_spare)


def _is_evicted(pod: Json) -> bool:
    return any(each.get("reason") == "EvictionByEvictionAPI" for each in pod["status"].get("conditions", ()))


def _summary(pod: Json) -> str:
    status = pod["status"]
    words = [status["phase"], pod["spec"].get("nodeName"), *sorted(gpus_of(pod))]
    words.append(is_leaving(pod) and "deleting")
    words += [each.get("message") for each in status.get("conditions", ())]
    words += [json.dumps(each["state"]) for each in status.get("containerStatuses", ())]
    return " ".join(filter(None, [*words, status.get("message")]))
