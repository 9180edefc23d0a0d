"""What becomes of pods under one policy. The webhook's and the extender's own code decide."""

import contextlib
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import structs

from gpuslice.admission import shares
from gpuslice.admission.decide import forbidden
from gpuslice.advice.groups import party_of, seat
from gpuslice.advice.trial import Trial
from gpuslice.core.placement.table import Mask
from gpuslice.core.planning.order import in_order
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.request.types import ComputeMode, SharingMode
from gpuslice.core.request.values import BadAnnotation
from gpuslice.core.state.node import Node
from gpuslice.core.state.queue import PendingPod
from gpuslice.fleet.load import Fleet
from gpuslice.kube.records import Pod
from gpuslice.preview.view import Outcome, Outlook

_WHOLE_GPUS = Outlook(Outcome.WHOLE_GPUS, "whole GPUs from the device plugin")
_NO_NODE = Outlook(Outcome.WAITS, "kube-scheduler's own checks rule out every node that has room for it")


class Outlooks:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._policy = fleet, fleet.policy
        self._queue_trial = Trial(fleet, with_holds=False)  # in which waiting pods take room in turn
        self._plan = self._queue_trial.fork().plan  # from which one running pod at a time is taken
        self._allowed: dict[bytes, Mask] = {}
        self._elsewhere: dict[object, Outlook] = {}

    def node(self, name: str) -> Node:
        return self._plan.table.node(name)

    def is_the_same_in(self, other: "Outlooks", name: str, applicant: Applicant) -> bool:
        """Whether both policies put a pod back on its node on the same terms. Most need no search."""
        node = self.node(name)
        if node.cordoned or node.traits.closed or node != other.node(name):
            return False
        case = self._plan.case(node, applicant)
        same_class = applicant.service_class(self._policy) == applicant.service_class(other._policy)
        return same_class and not case[1].barred and case == other._plan.case(node, applicant)

    def of_queue(self, pods: Sequence[PendingPod]) -> Iterator[tuple[str, Outlook]]:
        """By UID. `pods` come by priority and age, and one that starts takes its room."""
        trial, records = self._queue_trial, self._fleet.pods
        parties = {}
        for each in in_order(trial.plan, self._fleet.cache.queue, pods):
            pod = records[each.uid]
            if each.group and each.group not in parties:
                parties[each.group] = self._of_its_group(pod)
            stop = parties[each.group] if each.group else None
            yield (
                each.uid,
                self._at_the_webhook(pod, each.applicant) or stop or self._of_waiting(pod, each.applicant),
            )

    def _of_its_group(self, pod: Pod) -> Outlook | None:
        """Why none of it would start."""
        if not (party := party_of(self._queue_trial, pod)):
            return None
        if len(party.ready) < party.needed:
            return Outlook(Outcome.WAITS, Refusal(Cause.GROUP_INCOMPLETE, str(party.needed)).fact)
        left = seat(self._queue_trial, party.unit)[2]
        return Outlook(Outcome.WAITS, Refusal(Cause.GROUP_NO_ROOM, str(party.needed)).fact) if left else None

    def _of_waiting(self, pod: Pod, applicant: Applicant) -> Outlook:
        trial, allowed = self._queue_trial, self._allowed_for(pod)
        if not trial.plan.could_place(PendingPod(pod.ref, applicant, pod.resources()), allowed):
            return _waits(trial.plan.find(applicant, allowed).refusals())
        placed = trial.fill(pod, applicant, 1)
        return self._starts(applicant, trial.node(next(iter(placed)))) if placed else _NO_NODE

    def of_replacement(self, pod: Pod, applicant: Applicant | None) -> Outlook:
        """As if this pod alone ended now, and was created again. A whole-GPU pod has no `applicant`."""
        if applicant is None:
            return self._of_whole_gpu_pod(pod)
        if outlook := self._at_the_webhook(pod, applicant):
            return outlook
        allowed = self._allowed_for(pod)
        with self._without(pod):
            own = self.node(pod.spec.node_name)
            is_allowed = (allowed & self._plan.table.mask([own.name])).any()
            if is_allowed and not isinstance(self._plan.fit(own, applicant), Refusal):
                return self._starts(applicant, own)
            if (likeness := (applicant, pod.resources(), allowed.tobytes())) not in self._elsewhere:
                self._elsewhere[likeness] = self._anywhere(pod, applicant, allowed)
            return self._elsewhere[likeness]

    def _anywhere(self, pod: Pod, applicant: Applicant, allowed: Mask) -> Outlook:
        pending, result = PendingPod(pod.ref, applicant, pod.resources()), self._plan.find(applicant, allowed)
        if not self._plan.could_place(pending, allowed):
            return _waits(result.refusals())
        found = result.best(pending.resources)  # None if a GPU must be borrowed for it
        return self._starts(applicant, self.node(found.node if found else pod.spec.node_name))

    def _of_whole_gpu_pod(self, pod: Pod) -> Outlook:
        """Its GPU would come free, so it starts if the policy lets it."""
        marked, _ = shares.translate({}, pod, self._policy)
        if not marked:
            return _WHOLE_GPUS
        annotations = pod.metadata.annotations | marked["metadata"]["annotations"]
        pod = structs.replace(pod, metadata=structs.replace(pod.metadata, annotations=annotations))
        try:
            applicant = pod.applicant()
        except BadAnnotation as error:
            return Outlook(Outcome.REFUSED, str(error))
        assert applicant
        return self._at_the_webhook(pod, applicant) or self._starts(applicant, self.node(pod.spec.node_name))

    def _at_the_webhook(self, pod: Pod, applicant: Applicant) -> Outlook | None:
        pool = self._policy.pool_of(pod.spec.node_selector)
        if applicant.wants_shares and not (pool and pool.clients_per_gpu):
            return _WHOLE_GPUS
        remark = forbidden(applicant, pod, self._policy)
        return Outlook(Outcome.REFUSED, remark.text) if remark else None

    def _starts(self, applicant: Applicant, node: Node) -> Outlook:
        request, terms = applicant.case(self._policy, node.traits.pool, node.model)
        chosen = applicant.service_class(self._policy)
        traits = [
            str(request),
            "by sm-sharing" * any(ask.mode is ComputeMode.SM_SHARING for ask in request.asks),
            "with no enforced limit" * (terms.sharing is SharingMode.ADVISORY),
            f"in the class {chosen.name}" if chosen else "",
        ]
        return Outlook(Outcome.STARTS, ", ".join(filter(None, traits)))

    def _allowed_for(self, pod: Pod) -> Mask:
        """The nodes that its own rules allow, whatever other pods are there. Few pods differ in those."""
        spec = pod.spec
        spreads = [(each.topology_key, each.when_unsatisfiable) for each in spec.topology_spread_constraints]
        affinity = spec.affinity.get("nodeAffinity")
        key = msgspec.json.encode([spec.node_selector, affinity, spec.tolerations, spreads])
        if key not in self._allowed:
            rules, nodes = self._queue_trial.rules_of(pod), self._fleet.nodes
            names = [name for name, node in nodes.items() if not any(rules.lasting_obstacles(node))]
            self._allowed[key] = self._plan.table.mask(names)
        return self._allowed[key]

    @contextlib.contextmanager
    def _without(self, pod: Pod) -> Iterator[None]:
        claim = self._fleet.cache.ledger.claim(pod.key)
        assert claim
        self._plan.remove(claim)
        yield
        self._plan.add(claim)


def _waits(refusals: Iterator[tuple[Refusal, Mask]]) -> Outlook:
    nearest = max((refusal for refusal, _ in refusals), key=lambda each: each.cause.rank, default=None)
    return Outlook(Outcome.WAITS, nearest.fact) if nearest else _NO_NODE
