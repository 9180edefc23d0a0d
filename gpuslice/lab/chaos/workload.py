"""Plays the pods' owners, the garbage collector, and the kubelet and enforcer of the hand-made nodes."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from gpuslice.lab.api import Api, Json, path_of
from gpuslice.lab.chaos.crew import Crew
from gpuslice.lab.chaos.history import PodHistory
from gpuslice.lab.chaos.moves import replica_set_of
from gpuslice.lab.chaos.pods import REAL, Life
from gpuslice.lab.chaos.rules import RESIZE, is_holder
from gpuslice.lab.chaos.states import is_leaving, is_ready, is_running
from gpuslice.lab.checker import has_finished
from gpuslice.lab.errors import ApiError

_SECONDS_TO_END = 0.3  # that a deleted pod takes on a hand-made node
_SECONDS_TO_RESIZE = 0.1
_STRATEGIC_MERGE = "application/strategic-merge-patch+json"
_RESIZING = "gpuslice.dev/resizing-from."


@dataclass
class Stream:
    """Its pods age by its own clock, which slows with their arrival. So a slow machine fills the GPUs too."""

    lives: Iterator[Life]
    per_second: float
    most_at_once: int  # which bounds the backlog after an outage
    pace: float = 1  # of that clock, at most
    now: float = 0


class Workload:
    def __init__(self, api: Api, crew: Crew, history: PodHistory) -> None:
        self.created = 0
        self._api = api
        self._crew = crew
        self._history = history
        self._lives: dict[str, tuple[Stream, Life]] = {}
        self._since: dict[tuple[str, str], float] = {}  # when each pod was first seen in each state
        self._answered: dict[str, str] = {}  # the version of each pod that has been acted on
        self._moving = False
        self._creating = threading.Lock()
        crew.repeat(0.05, self._tend)

    def add_stream(self, stream: Stream) -> None:
        due = time.monotonic()

        def arrive() -> None:
            nonlocal due
            known = filter(None, (self._lives.get(pod["metadata"]["name"]) for pod in self._history.pods()))
            alive = sum(origin is stream for origin, _ in known)
            while time.monotonic() > due:
                with self._creating:
                    if not self._moving:
                        return
                    if alive < stream.most_at_once:
                        life = next(stream.lives)
                        self._lives[life.body["metadata"]["name"]] = stream, life
                        self.create(life.body)
                        self.created += 1
                        alive += 1
                stream.now += 1 / stream.per_second
                due = max(due + 1 / (stream.per_second * stream.pace), time.monotonic() - 2)

        self._crew.repeat(0.2, arrive)  # so they come a few at a time, and race for room

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """Outside the block no pod arrives, and none is ended by its owner."""
        self._moving = True
        yield
        self._moving = False
        with self._creating:  # a pod may be on its way
            pass

    def create(self, body: Json, collection: str = "") -> None:
        """It is a pod, unless a `collection` is named."""

        def send() -> None:
            try:
                self._api.create(collection or path_of(body).rpartition("/")[0], body)
            except ApiError as error:
                if error.status != 409:  # an earlier try landed
                    raise

        self._crew.insist(send, f"the API server to accept {body['metadata']['name']}")

    def discard(self, *paths: str) -> None:
        for path in paths:
            self._crew.insist(partial(self._api.discard, path), f"the API server to delete {path}")

    def _tend(self) -> None:
        for pod in self._history.pods():
            name, version = pod["metadata"]["name"], pod["metadata"]["resourceVersion"]
            if not is_holder(pod) and self._answered.get(name) != version and self._act_on(pod):
                self._answered[name] = version

    def _act_on(self, pod: Json) -> bool:
        meta, path, is_real = pod["metadata"], path_of(pod), pod["spec"]["nodeSelector"] == REAL
        if is_leaving(pod):
            if is_real or self._seconds(pod, "deleted", time.monotonic()) < _SECONDS_TO_END:
                return False
            self._api.discard(path, grace=0)
            return True
        if owner := replica_set_of(pod):
            return self._act_on_replica(pod, owner)
        applied = [key for key in meta.get("annotations", ()) if key.startswith(_RESIZING)]
        if applied and not is_real:
            if self._seconds(pod, meta["resourceVersion"], time.monotonic()) < _SECONDS_TO_RESIZE:
                return False
            return self._annotate(pod, dict.fromkeys(applied))
        if not (self._moving and meta["name"] in self._lives):
            return False
        stream, life = self._lives[meta["name"]]
        has_started = pod["status"]["phase"] == "Running" if is_real else "nodeName" in pod["spec"]
        state = "finished" if has_finished(pod) else "running" if has_started else "waiting"
        # A finished pod lingers, and its room must be free meanwhile.
        age = self._seconds(pod, state, stream.now)
        if age < (life.patience if state == "waiting" else life.seconds):
            return state == "running" and self._resize(pod, life, age)
        ending = life.ending if state == "running" else "deleted"
        if ending != "finished":
            self._api.discard(path, grace=0 if ending == "forced" else None)
            return True
        if not is_real:
            with contextlib.suppress(ApiError):  # it was evicted meanwhile
                self._api.patch(f"{path}/status", {"status": {"phase": "Succeeded"}})
                return True
        return False

    def _resize(self, pod: Json, life: Life, age: float) -> bool:
        if not life.sizes:
            return False
        size = life.sizes[int(age / life.seconds * len(life.sizes))]
        is_new = size != pod["metadata"].get("annotations", {}).get(RESIZE)
        return is_new and self._annotate(pod, {RESIZE: size})

    def _act_on_replica(self, pod: Json, owner: str) -> bool:
        if owner in self._history.moves.retired:
            self._api.discard(path_of(pod))
            return True
        if is_running(pod) and not is_ready(pod):  # only then does its disruption budget protect it
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            with contextlib.suppress(ApiError):  # it was evicted meanwhile
                self._api.request("PATCH", f"{path_of(pod)}/status", {"status": status}, _STRATEGIC_MERGE)
                return True
        return False

    def _annotate(self, pod: Json, changes: dict[str, str | None]) -> bool:
        patch = {"resourceVersion": pod["metadata"]["resourceVersion"], "annotations": changes}
        with contextlib.suppress(ApiError):  # it has changed meanwhile
            self._api.patch(path_of(pod), {"metadata": patch})
            return True
        return False

    def _seconds(self, pod: Json, state: str, now: float) -> float:
        return now - self._since.setdefault((pod["metadata"]["uid"], state), now)
