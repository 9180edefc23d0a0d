"""Translates one workload's request, and has the webhook's own code check the result."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from gpuslice.admission import foreign
from gpuslice.admission.foreign import Counts, System
from gpuslice.core.request import keys
from gpuslice.core.request.assignment import has_slices
from gpuslice.core.request.ceiling import PER_PERCENT, format_ceiling
from gpuslice.core.request.quantity import BYTES_PER_MIB, to_mib
from gpuslice.core.request.types import MAX_CLIENTS, ComputeMode
from gpuslice.core.request.values import BadAnnotation
from gpuslice.files.documents import read_documents
from gpuslice.lint.inputs import Severity, Where, dotted
from gpuslice.lint.judge import judge
from gpuslice.lint.pods import Workload
from gpuslice.migrate import current as old
from gpuslice.migrate.changes import Change, changed
from gpuslice.migrate.current import Current, Replicas
from gpuslice.migrate.notes import Note, Subject

_SCHEDULERS = {
    "hami-scheduler": System.HAMI,
    "kai-scheduler": System.KAI,
    "runai-scheduler": System.RUNAI,
    "volcano": System.VOLCANO,
    "koord-scheduler": System.KOORDINATOR,
}
# The labels that a node loses when it moves. The switches start HAMi's and gpushare's device plugins.
_SHARING_LABELS = (old.PLUGIN_CONFIG, old.STRATEGY, old.REPLICAS, old.GKE_STRATEGY, old.GKE_REPLICAS)
_SWITCHES = {("gpu", "on"): System.HAMI, ("gpushare", "true"): System.GPUSHARE}
# Ray counts a worker's GPUs by nvidia.com/gpu, and KServe picks its image by it.
_READ_THE_RESOURCE = ("ray.io/", "serving.kserve.io/")
_HAMI_OPT_OUT = "hami.io/webhook"
_KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"
_LARGEST_GPU_MIB = 2**18 + 2**15


class Translation(Struct):
    system: System | None = None
    changes: list[Change] = []
    notes: list[Note] = []
    pool: tuple[dict[str, str], int] | None = None  # a selector and clientsPerGpu, in place of changes
    was_capped: bool = False  # whether the other system limited its memory


class _Resources(Struct):
    limits: dict[str, Any] = {}
    requests: dict[str, Any] = {}


class _Container(Struct):
    name: str = ""
    resources: _Resources = msgspec.field(default_factory=_Resources)


class _Spec(Struct, rename="camel"):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    scheduler_name: str = ""
    node_name: str = ""
    node_selector: dict[str, Any] = {}
    affinity: dict[str, Any] = {}


class _Undecided(Exception):
    """A person must choose. The message says what."""


def translate(workload: Workload, current: Current, pools: list[dict[str, str]]) -> Translation:
    """`pools` has the node selectors of those that earlier workloads were given."""
    subject = Subject.of(workload.manifest, workload.where)
    draft = None
    try:
        draft = _Draft(workload, current, subject)
        draft.translate(pools)
        return draft.result
    except msgspec.ValidationError as error:
        if "gpu" not in json.dumps(workload.manifest.at(*workload.where)):
            return Translation()
        problem = "its pod is not valid: " + str(error).replace("`", "").replace("$", "spec")
    except (_Undecided, BadAnnotation) as error:
        problem = str(error)
    return Translation(draft.result.system if draft else None, notes=[Note(subject, problem, blocks=True)])


class _Draft:
    def __init__(self, workload: Workload, current: Current, subject: Subject) -> None:
        self.workload, self.current, self.subject = workload, current, subject
        pod = workload.pod("default")
        self.spec = msgspec.convert(pod["spec"], _Spec)
        self.had: dict[str, str] = pod["metadata"].get("annotations") or {}
        self.selector = {key: str(value) for key, value in self.spec.node_selector.items()}
        self.request: dict[str, str] = {}
        self.keeps_the_resource = False
        self.result = Translation(_SCHEDULERS.get(self.spec.scheduler_name))

    def translate(self, pools: list[dict[str, str]]) -> None:
        if not isinstance(self.had, dict):
            raise _Undecided("its annotations must be a mapping of keys to text")
        if self._fits_a_pool(pools):
            return
        for at, container in self._containers():
            self._container(at, container)
        if not self.request and not (self.result.system and has_slices(self.had)):
            if self.result.system in (System.KAI, System.RUNAI):
                self._note(f"it asks for no slice, so it stays with {self.spec.scheduler_name}")
            else:
                self.result.system = None
            return
        if self.request.get(keys.GPU_COUNT) == "1":
            del self.request[keys.GPU_COUNT]
        if self.workload.where[-2:] == ("resources", "limits"):  # as in a chart's values
            ours = " and ".join(f'{key}: "{value}"' for key, value in self.request.items())
            raise _Undecided(f"it has no pod template. Annotate its pods by hand, as with {ours}")
        for key, (ours, value) in foreign.choices_for(self.had).items():
            self.request.setdefault(ours, self.had.get(ours, value))
            self._remove(self.workload.annotation_at(key))
            if key.endswith("gputype"):
                self._note(f'{ours} matches whole words of a model, so "A10" does not match an A100')
        for key, value in self.request.items():
            if key not in self.had:
                self._add((*self.workload.annotations_at, key), value)
        self._leave_the_old_scheduler()
        self._free_from_old_nodes()
        if any(_KUEUE_QUEUE in mapping for _, mapping in self.workload.manifest.mappings()):
            self._note(
                f"Kueue does not count a request in annotations. Write the size as {keys.MEMORY_RESOURCE} in "
                "the container's limits, and cover that in the ClusterQueue with a flavor for the moved nodes"
            )
        self._check()

    def _containers(self) -> Iterator[tuple[Where, _Container]]:
        for field, listed in (
            ("initContainers", self.spec.init_containers),
            ("containers", self.spec.containers),
        ):
            yield from ((("spec", field, index), each) for index, each in enumerate(listed))

    def _fits_a_pool(self, pools: list[dict[str, str]]) -> bool:
        """A pool with clientsPerGpu spares a manifest that picks time-sliced nodes by lasting labels."""
        limits = [each.resources.limits for _, each in self._containers()]
        counts = {str(each[keys.GPU_RESOURCE]) for each in limits if keys.GPU_RESOURCE in each}
        if counts != {"1"} or any(map(foreign.resources_in, limits)) or has_slices(self.had):
            return False
        if self.workload.manifest.kind == "DaemonSet" or self.spec.node_name:  # which cannot have slices
            return False
        nodes = self.current.selected(self.selector)
        offers = {node.replicas for node in nodes}
        if not self.selector or self.spec.scheduler_name in _SCHEDULERS or len(offers) != 1:
            return False
        replicas = offers.pop()
        if (
            not replicas
            or replicas != Replicas(self.current.given or replicas.count)
            or replicas.count > MAX_CLIENTS
        ):
            return False
        is_in_another = any(
            other != self.selector and other.items() <= node.labels.items()
            for other in pools
            for node in nodes
        )
        if is_in_another or any(map(self._goes, self.selector.items())):
            return False
        self.result = Translation(System.TIME_SLICING, pool=(self.selector, replicas.count))
        return True

    def _container(self, at: Where, container: _Container) -> None:
        name, limits = container.name, container.resources.requests | container.resources.limits
        found = foreign.resources_in(limits)
        gpus = str(limits.get(old.RENAMED_GPU if old.RENAMED_GPU in found else keys.GPU_RESOURCE, 0))
        if old.RENAMED_GPU in found:
            request = self._replica(name, old.RENAMED_GPU, gpus)
        elif found:
            request = self._sized(name, limits, found)
        elif gpus == "0" or has_slices(self.had):
            return
        elif self._goes_to_hami():
            request = self._sized(name, limits, {})
        else:
            request = self._replica(name, keys.GPU_RESOURCE, gpus)
        for key, value in request.items():
            if self.request.setdefault(key, self.had.get(key, value)) != value:
                raise _Undecided(self._clash(key, name, value))
        for section in ("requests", "limits") if request else ():
            for resource in getattr(container.resources, section):
                if resource == keys.GPU_RESOURCE and self._operator_reads_the_resource():
                    self.keeps_the_resource = True
                elif resource == keys.GPU_RESOURCE or foreign.resource(resource):
                    self._remove(self.workload.place(*at, "resources", section, resource))

    def _operator_reads_the_resource(self) -> bool:
        """In a cluster, only its labels tell which operator made a pod."""
        manifest = self.workload.manifest
        labels = manifest.mapping(*self.workload.place("metadata", "labels"))
        return any(name.startswith(_READ_THE_RESOURCE) for name in (manifest.api_version, *labels))

    def _leave_the_old_scheduler(self) -> None:
        if self.keeps_the_resource and self.result.system is System.HAMI:  # whose webhook would claim it
            self._add(self.workload.place("metadata", "labels", _HAMI_OPT_OUT), "ignore")
        where = self.workload.place("spec", "schedulerName")
        if self.spec.scheduler_name in _SCHEDULERS and self.workload.scheduler:
            self._add(where, keys.DEFAULT_SCHEDULER)
            self._note(f"its pods leave Volcano. To start them together, add {keys.GROUP_SIZE}")
        elif self.spec.scheduler_name in _SCHEDULERS:
            self._remove(where)

    def _goes_to_hami(self) -> bool:
        """Its webhook sends every pod with nvidia.com/gpu to its scheduler, unless the pod opts out."""
        if self.workload.manifest.at(*self.workload.place("metadata", "labels", _HAMI_OPT_OUT)) == "ignore":
            return False
        if self.spec.scheduler_name not in ("", keys.DEFAULT_SCHEDULER):
            return self.result.system is System.HAMI
        nodes = self.current.selected(self.selector)
        return System.HAMI in ({node.system for node in nodes} if nodes else self.current.systems)

    def _sized(self, name: str, limits: dict[str, Any], found: dict[str, foreign.Resource]) -> dict[str, str]:
        self.result.system = system = next((each.system for each in found.values()), System.HAMI)
        self.result.was_capped = system is not System.GPUSHARE
        limits, kinds = dict(limits), {each.counts for each in found.values()}
        for key, resource in found.items():
            if resource.counts is Counts.MEMORY and (amount := old.whole_number(limits[key])):
                mib = to_mib(amount * self.current.unit_bytes(key, resource))
                if mib > _LARGEST_GPU_MIB:
                    raise _Undecided(_too_large(key, limits[key], mib))
                if mib * BYTES_PER_MIB != amount * resource.unit_bytes:
                    limits = {k: v for k, v in limits.items() if k != key} | {foreign.HAMI_MEMORY: mib}
            elif resource.counts is Counts.COMPUTE:
                self._compute(name, key, foreign.whole_number(name, limits, key, "percent", 6400))
            elif resource.counts is Counts.PRIORITY:
                self._note(f"{key}: {limits[key]} is dropped, because the pods on a GPU take equal turns")
        if system is System.HAMI and not kinds & {Counts.MEMORY, Counts.PERCENT}:
            limits[foreign.HAMI_MEMORY] = self.current.hami_default_mib
        if not (request := foreign.request_for(name, limits)):
            raise _Undecided(
                f"container {name} asks for 0 GPUs. Remove {' and '.join(found)}, which no node will offer"
            )
        if (size := keys.CONTAINER_REQUEST.format(name)) in request and not self.workload.passes_on(size):
            mib = to_mib(old.whole_number(request.pop(size)))
            request |= {keys.TARGET: name, keys.MIB: str(mib)}
        if keys.WHOLE_GPUS not in request:
            request.setdefault(keys.GPU_COUNT, str(limits.get(keys.GPU_RESOURCE, 1)))
        return request

    def _compute(self, name: str, resource: str, percent: int) -> None:
        """Only sm-sharing has ceilings. A pod is not moved to it unasked, since its clients share faults."""
        if percent >= 100:
            self._note(f"{resource}: {percent} is dropped, so other pods can use any memory that it leaves")
        elif self.had.get(keys.CONTAINER_MODE.format(name)) == ComputeMode.SM_SHARING:
            self.request[keys.CONTAINER_CEILING.format(name)] = format_ceiling(percent * PER_PERCENT)
        else:
            self._note(f"{resource}: {percent} is dropped. {_for_a_ceiling(name)}")

    def _replica(self, name: str, resource: str, count: str) -> dict[str, str]:
        offers = self.current.replicas(resource, self.selector)
        shared = sorted(filter(None, offers), key=lambda each: each.count)
        product = self.selector.get(old.PRODUCT, "")
        is_on_shared_nodes = resource == old.RENAMED_GPU or product.endswith("-SHARED")
        if not shared and not is_on_shared_nodes:
            return {}
        self.result.system = System.TIME_SLICING
        if not shared:
            raise _Undecided("the number of replicas of each GPU is not known. Pass --replicas")
        if None in offers:
            raise _Undecided(
                f"{resource} is a whole GPU on some of the nodes that it selects, and a replica on others. "
                f'For a slice, replace it with {keys.PORTION}: "{_portion(shared[0])}". Otherwise leave it'
            )
        if not old.whole_number(count):
            raise _Undecided(f"{resource}: {count[:80]} is not a whole number. Write 1")
        if count != "1":
            raise _Undecided(
                f"its {count} replicas may be of one GPU or of several. Replace {resource} with "
                f"{keys.PORTION}, and add {keys.GPU_COUNT} if it needs several GPUs"
            )
        if shared[0].count != shared[-1].count:
            self._note(f"GPUs have {shared[0].count} to {shared[-1].count} replicas. It is given the largest")
        if shared[0].uses_mps:
            self.result.was_capped = True
            self._note(f"it ran under MPS, and will take turns on its GPU instead. {_for_a_ceiling(name)}")
        return {keys.TARGET: name, keys.PORTION: _portion(shared[0])}

    def _clash(self, key: str, container: str, value: str) -> str:
        if key == keys.TARGET:
            size = keys.CONTAINER_REQUEST.format(container)
            return f"only one container can have a portion of a GPU. Give {container} a size with {size}"
        if key in self.had:
            return (
                f'{key} is "{self.had[key]}", but container {container} means "{value}". Remove one of them'
            )
        return "its containers ask for different numbers of GPUs, and a pod has one number. Split the pod"

    def _goes(self, label: tuple[str, str]) -> bool:
        key, value = label
        is_switch = label in _SWITCHES and _SWITCHES[label] is self.result.system
        is_usual = value in ("none", "1")
        return is_switch or (key in _SHARING_LABELS and not is_usual) or value.endswith("-SHARED")

    def _free_from_old_nodes(self) -> None:
        """A pod that selects what marks the other system's nodes could never follow them to gpuslice."""
        for key, value in filter(self._goes, self.selector.items()):
            where = self.workload.place("spec", "nodeSelector", key)
            if key == old.PRODUCT:
                self._add(where, value.removesuffix("-SHARED"))
            else:
                self._remove(where)
                self._note(f"its node selector loses {key}, as moved nodes do. Add another label if needed")
        affinity = json.dumps(self.spec.affinity.get("nodeAffinity"))
        switch = [f'"{key}"' for (key, _), system in _SWITCHES.items() if system is self.result.system]
        for word in (word for word in (*_SHARING_LABELS, "-SHARED", *switch) if word in affinity):
            self._note(f"its node affinity has {word}, which nodes lose when they move. Change it first")

    def _check(self) -> None:
        manifest = self.workload.manifest
        try:
            value = changed(manifest.document.value, self.result.changes)
        except (LookupError, TypeError, AttributeError):
            raise _Undecided(
                f"it needs a mapping at {dotted(self.workload.annotations_at)}. Add one"
            ) from None
        (document,) = read_documents(json.dumps(value).encode())
        moved = msgspec.structs.replace(
            self.workload, manifest=msgspec.structs.replace(manifest, document=document)
        )
        for finding in judge(moved, None, "default").findings:
            if finding.severity is Severity.ERROR:
                raise _Undecided(finding.message)
            self._note(finding.message)

    def _add(self, where: Where, value: str) -> None:
        self.result.changes.append(Change("add", where, value))

    def _remove(self, where: Where) -> None:
        self.result.changes.append(Change("remove", where, self.workload.manifest.at(*where)))

    def _note(self, message: str) -> None:
        self.result.notes.append(Note(self.subject, message))


def _portion(replicas: Replicas) -> str:
    """Rounded down, so that as many still fit."""
    return f"{10_000 // replicas.count / 10_000:g}"


def _for_a_ceiling(container: str) -> str:
    mode, ceiling = keys.CONTAINER_MODE.format(container), keys.CONTAINER_CEILING.format(container)
    return f'The nearest is a ceiling under MPS: add {mode}: "sm-sharing" and {ceiling}'


def _too_large(resource: str, amount: object, mib: int) -> str:
    fix = "Write it with no unit"
    if resource == old.GPUSHARE_MEMORY:
        fix = "If gpushare counts in MiB, add its DaemonSet's file, or pass --cluster"
    return f"{resource}: {amount} comes to {mib // 1024:,}Gi, which is more than any GPU has. {fix}"
