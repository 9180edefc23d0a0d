"""A running slice's three sizes, as annotations of its pod.

    wanted    the author's `resize`, or the request that the enforcer finds by following use
    granted   the assignment, which only the extender changes
    applied   the same, unless the pod has `resizing-from`

The extender adds `resizing-from` with each grant, and the enforcer removes it once the grant is in force.
Both write only to the version of the pod that they judged, so a confirmation never covers a later grant.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import msgspec
from msgspec import Struct, structs

from gpuslice.core.request import keys, typos, values
from gpuslice.core.request.assignment import Slices, charged_mib, read_slices
from gpuslice.core.request.quantity import format_mib, parse_quantity, to_mib
from gpuslice.core.request.target import bound_target
from gpuslice.core.request.types import Container
from gpuslice.core.request.values import BadAnnotation

Annotations = Mapping[str, str]
Changes = dict[str, str | None]  # to annotations, where None removes one

_NAMED = keys.CONTAINER_RESIZE.format("")
_WHOLE_POD = "the pod"  # in place of a container's name, for a mistake that must hold up no resize


class Stage(StrEnum):
    REQUESTED = "Requested"  # the extender has not answered yet
    DEFERRED = "Deferred"
    INFEASIBLE = "Infeasible"
    IN_PROGRESS = "InProgress"

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


class Pending(Struct, frozen=True, omit_defaults=True):
    """Why a wanted size is not granted. `resize-pending` holds one for each container, as JSON."""

    state: Stage
    size: str  # the wanted request, or empty if that cannot be read
    reason: str
    since: str = ""  # when it was first deferred, which gives it its place in the queue


class Wish(NamedTuple):
    slices: Slices  # as they are wanted
    follows_use: bool = False  # otherwise the author asked for it


class Progress(NamedTuple):
    container: str
    stage: Stage
    size: str
    reason: str = ""

    def __str__(self) -> str:
        size, reason = self.size and f" to {self.size}", self.reason and f": {self.reason}"
        return f"the resize of {self.container}{size} is {self.stage.words}{reason}"

    def brief(self) -> str:
        return f"resize {self.size and f'to {self.size} '}{self.stage.words}"

    def sentence(self) -> str:
        return f"T{str(self)[1:].rstrip('.')}."


class SlicedPod(Struct, frozen=True, gc=False):
    """What a bound pod's annotations say of its sizes."""

    annotations: Annotations
    assignment: tuple[Slices, ...]
    target: str  # the container that `resize` describes
    counted: Mapping[str, int] = {}  # by container, the MiB on each GPU that Kueue or a ResourceQuota counts

    def slices(self, container: str) -> Slices | None:
        return next((each for each in self.assignment if each.container == container), None)

    def follows_use(self) -> bool:
        return follows_use(self.annotations)

    def is_applied(self, container: str) -> bool:
        return keys.RESIZING_FROM.format(container) not in self.annotations

    def followed_mib(self, container: str) -> int | None:
        size = parse_quantity(self.annotations.get(keys.FOLLOWED_REQUEST.format(container), ""))
        return to_mib(size) if size and size > 0 else None

    def wanted(self) -> dict[str, int | BadAnnotation]:
        """The author's sizes by container. One mistake is enough to tell of, however many there are."""
        wanted: dict[str, int | BadAnnotation] = {}
        for key in sorted(key for key in self.annotations if key == keys.RESIZE or key.startswith(_NAMED)):
            name = self.target if key == keys.RESIZE else key.removeprefix(_NAMED)
            try:
                wanted[name] = self._read_wanted(key, name, wanted.get(name))
            except BadAnnotation as error:
                if self.slices(name) or all(map(self.slices, wanted)):
                    wanted[name] = error
        try:
            values.read_switch(keys.FOLLOW_USE, self.annotations.get(keys.FOLLOW_USE, "false"))
        except BadAnnotation as error:
            wanted[_WHOLE_POD] = error
        return wanted

    def wishes(self, slices: Slices, wanted_mib: int | None) -> Iterator[Wish]:
        """The changes that one container waits for. The author's comes first."""
        follows = self.follows_use()
        if wanted_mib and wanted_mib != (slices.limit_mib if follows else slices.request_mib):
            moves = follows or slices.limit_mib == slices.request_mib
            limit_mib = wanted_mib if moves else max(slices.limit_mib, wanted_mib)
            yield Wish(structs.replace(slices, request_mib=wanted_mib, limit_mib=limit_mib))
        if follows and (followed_mib := self.followed_mib(slices.container)):
            request_mib = min(
                followed_mib, slices.limit_mib, self.counted.get(slices.container, followed_mib)
            )
            if request_mib != slices.request_mib:
                yield Wish(structs.replace(slices, request_mib=request_mib), follows_use=True)

    def grant(self, wish: Wish) -> Changes:
        new = wish.slices
        name, [old] = new.container, (each for each in self.assignment if each.container == new.container)
        first = keys.FIRST_REQUEST.format(name)
        changes: Changes = {
            keys.CONTAINER_REQUEST.format(name): format_mib(new.request_mib),
            keys.CONTAINER_LIMIT.format(name): format_mib(new.limit_mib),
            keys.RESIZING_FROM.format(name): format_mib(charged_mib(self.annotations, old)),
            keys.RESIZE_WAITS.format(name): None,
            first: self.annotations.get(first, format_mib(old.request_mib)),
        }
        # Following starts again from the size that the author chose.
        return changes if wish.follows_use else changes | {keys.FOLLOWED_REQUEST.format(name): None}

    def after(self, changes: Changes, slices: Slices) -> "SlicedPod":
        """The pod once the changes that grant these slices are written."""
        annotations = {key: text for key, text in {**self.annotations, **changes}.items() if text is not None}
        assignment = tuple(slices if each.container == slices.container else each for each in self.assignment)
        return structs.replace(self, annotations=annotations, assignment=assignment)

    def needs_an_answer(self) -> bool:
        """From the extender, which also removes an answer that is no longer needed."""
        wanted = self.wanted()
        sizes = {name: mib for name, mib in wanted.items() if isinstance(mib, int)}
        has_wishes = any(any(self.wishes(each, sizes.get(each.container))) for each in self.assignment)
        return has_wishes or len(sizes) < len(wanted) or keys.RESIZE_PENDING in self.annotations

    def pending(self) -> dict[str, Pending]:
        try:
            return msgspec.json.decode(
                self.annotations.get(keys.RESIZE_PENDING, "{}"), type=dict[str, Pending]
            )
        except msgspec.DecodeError:
            return {}

    def progress(self) -> list[Progress]:
        """Each change that has not ended. A container can have one in progress and the next one waiting."""
        wanted, pending, found = self.wanted(), self.pending(), []
        for slices in self.assignment:
            name, mib = slices.container, wanted.get(slices.container)
            if not self.is_applied(name):
                reason = self.annotations.get(keys.RESIZE_WAITS.format(name), "")
                found.append(Progress(name, Stage.IN_PROGRESS, format_mib(slices.request_mib), reason))
            if not isinstance(mib, BadAnnotation) and (wish := next(self.wishes(slices, mib), None)):
                size, answer = format_mib(wish.slices.request_mib), pending.get(name)
                if answer and answer.size == size:
                    found.append(Progress(name, answer.state, size, answer.reason))
                elif not wish.follows_use:  # the policy may keep a request above its use
                    found.append(Progress(name, Stage.REQUESTED, size))
        mistakes = ((name, each) for name, each in wanted.items() if isinstance(each, BadAnnotation))
        return found + [Progress(name, Stage.INFEASIBLE, "", str(error)) for name, error in mistakes]

    def _read_wanted(self, key: str, container: str, earlier: int | BadAnnotation | None) -> int:
        text = self.annotations[key]
        if not self.slices(container):
            meant = typos.nearest(container, (each.container for each in self.assignment))
            rule = f"is for the container {container}, which has no slice"
            raise BadAnnotation(key, text, rule, f"Did you mean {keys.CONTAINER_RESIZE.format(meant)}?")
        mib = to_mib(values.read_size_with_unit(key, text))
        if earlier not in (None, mib):
            raise BadAnnotation(key, text, f"must agree with {keys.RESIZE}", "Remove one of them")
        return mib


def read_sliced_pod(annotations: Annotations, containers: Sequence[Container]) -> SlicedPod | None:
    """None unless the pod has an assignment that can be read."""
    try:
        assignment = tuple(s for c in containers if (s := read_slices(annotations, c.name, c.role)))
        for slices in assignment:
            charged_mib(annotations, slices)
    except BadAnnotation:
        return None
    if not assignment:
        return None
    target = bound_target(annotations, containers, [slices.container for slices in assignment])
    totals = {each.name: parse_quantity(each.memory_resource) for each in containers if each.memory_resource}
    counted = {
        s.container: -(-to_mib(total) // len(s.gpus))
        for s in assignment
        if (total := totals.get(s.container))
    }
    return SlicedPod(annotations, assignment, target, counted)


def follows_use(annotations: Annotations) -> bool:
    return "true" in map(annotations.get, (keys.FOLLOW_USE, keys.CLASS_FOLLOWS_USE))


def may_be_resizing(annotations: Annotations) -> bool:
    """A quick test, for the many pods that never are."""
    return keys.FOLLOW_USE in annotations or any(key.startswith(keys.RESIZE_PREFIXES) for key in annotations)


def write_pending(pending: Mapping[str, Pending]) -> Changes:
    return {keys.RESIZE_PENDING: msgspec.json.encode(pending).decode() if pending else None}
