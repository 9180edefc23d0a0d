"""The ledger's nodes as numpy arrays, so that a request can be tried on every GPU at once.

A node is a column. Arrays about GPUs are indexed [slot, column], which keeps sums over a node's
GPUs in contiguous memory. Slots that a node does not fill, and closed GPUs, have no free memory.
"""

import copy
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from gpuslice.core.request.gpu_selector import GpuChoice, names_model
from gpuslice.core.request.refusal import Cause
from gpuslice.core.request.types import ComputeMode, Size, resolve
from gpuslice.core.state.claim import Resources
from gpuslice.core.state.node import Node, Traits
from gpuslice.core.state.queue import Offer

Ints: TypeAlias = NDArray[np.int32]
Indices: TypeAlias = NDArray[np.intp]
Floats: TypeAlias = NDArray[np.float32]
Mask: TypeAlias = NDArray[np.bool_]

LEVELS = 1000
NO_MODE = 0
MODE_CODES = {None: NO_MODE, ComputeMode.TIME_SLICING: 1, ComputeMode.SM_SHARING: 2}
UNKNOWN_NODE = 0  # the column that stands for every node that the ledger does not know

_NO_SLOT = (0,) * 12
_NO_NODE = Node("")
_LARGEST = np.iinfo(np.int32).max

H = TypeVar("H", bound=Hashable)


class Kind(NamedTuple):
    """Nodes of one kind differ only in what is claimed on them."""

    traits: Traits
    model: str
    gpus: tuple[tuple[int, Cause | None, str, bool], ...]  # size, why closed, model, whether an instance


def tag(text: str | None) -> int:
    """A number for a text, which needs no dictionary. Two texts may rarely share one, but packing decides."""
    return hash(text) & _LARGEST or 1 if text else 0


class Codes(Generic[H]):
    """Numbers distinct values in order of first sight."""

    def __init__(self, first: H) -> None:
        self.values = [first]
        self._codes = {first: 0}

    def copy(self) -> "Codes[H]":
        other = Codes(self.values[0])
        other.values, other._codes = self.values.copy(), self._codes.copy()
        return other

    def only_those_in(self, codes: Ints) -> "Codes[H]":
        """Forget the values that the array does not use, and renumber it in place."""
        in_use = np.bincount(codes.ravel(), minlength=len(self.values)) > 0
        if in_use.all():
            return self
        other = Codes(self.values[0])
        pairs = zip(self.values, in_use.tolist(), strict=True)
        codes[:] = np.array([other[value] if used else 0 for value, used in pairs]).take(codes)
        return other

    def __getitem__(self, value: H) -> int:
        if value not in self._codes:
            self._codes[value] = len(self.values)
            self.values.append(value)
        return self._codes[value]


class Table:
    # For each GPU.
    size_code: Ints
    free_mib: Ints
    clients: Ints
    mode: Ints
    level: Ints  # its free share, in thousandths
    max_clients: Ints
    namespace: Ints  # a tag
    uuid: Ints  # a tag
    gpu_model: Ints
    parent: Ints  # a tag; 0 unless it is a MIG instance
    ceilings: Ints
    unheld_mib: Ints  # what would be free but for holds
    # For each node.
    cpu_milli: Ints
    memory_mib: Ints
    discouraged: Ints
    kind: Ints
    model: Ints
    open_gpus: Ints
    idle_gpus: Ints
    total_level: Ints
    largest_mib: Ints
    lendable: Ints  # how many of its GPUs a holder could get
    lendable_mib: Ints  # and their free memory

    def __init__(self) -> None:
        self.nodes = [_NO_NODE]
        self._columns: dict[str, int] = {}
        self._vacant: list[int] = []
        self.sizes = Codes(0)
        self.models = Codes("")
        self._gpu_models = Codes("")
        self.kinds = Codes(Kind(_NO_NODE.traits, "", ()))
        # Is replaced when the fleet itself changes, as opposed to what is claimed on it.
        self.layout = object()
        self._tidy_layout = self.layout
        # It counts changes, and each node has its value at the last one. So a planner can ask what is new.
        self.generation = self.last_gain = self._last_addition = 0
        self._generations = np.zeros((3, 16), np.int64)
        self._replica_columns: dict[str, frozenset[int]] = {}
        self._per_gpu = np.zeros((len(_NO_SLOT), 1, 16), np.int32)
        self._per_node = np.zeros((11, 16), np.int32)
        self._resolved: LRUCache[tuple[object, Size], Ints] = LRUCache(32)  # copies share it
        self._masks: LRUCache[tuple[int, int, int], Mask] = LRUCache(64)
        self._slice_views()

    def _slice_views(self) -> None:
        width = len(self.nodes)
        per_gpu, per_node = self._per_gpu[:, :, :width], self._per_node[:, :width]
        self.size_code, self.free_mib, self.clients, self.mode, self.level = per_gpu[:5]
        self.max_clients, self.namespace, self.uuid, self.gpu_model, self.parent = per_gpu[5:10]
        self.ceilings, self.unheld_mib = per_gpu[10:]
        self.cpu_milli, self.memory_mib, self.discouraged, self.kind, self.model = per_node[:5]
        self.open_gpus, self.idle_gpus, self.total_level, self.largest_mib = per_node[5:9]
        self.lendable, self.lendable_mib = per_node[9:]
        self._added_at, self.changed_at, self.gained_at = self._generations[:, :width]

    def copy(self) -> "Table":
        other = copy.copy(self)
        arrays = "_per_gpu", "_per_node", "_generations"
        codes = "sizes", "models", "_gpu_models", "kinds"
        for name in ("nodes", "_columns", "_vacant", "_replica_columns", *arrays, *codes):
            setattr(other, name, getattr(self, name).copy())
        other._slice_views()
        return other

    def columns(self, names: Sequence[str]) -> Indices:
        return np.fromiter(map(self._columns.get, names, itertools.repeat(UNKNOWN_NODE)), np.intp, len(names))

    def column(self, name: str) -> int:
        return self._columns.get(name, UNKNOWN_NODE)

    def node(self, name: str) -> Node:
        return self.nodes[self._columns.get(name, UNKNOWN_NODE)]

    def names(self, mask: Mask, most: int | None = None) -> list[str]:
        return [name for column in np.flatnonzero(mask)[:most].tolist() if (name := self.nodes[column].name)]

    def one_of_each_kind(self) -> list[Node]:
        return [self.nodes[column] for column in np.unique(self.kind, return_index=True)[1].tolist()]

    def mask(self, names: Sequence[str]) -> Mask:
        mask = np.zeros(len(self.nodes), np.bool_)
        mask[self.columns(names)] = True
        return mask

    def mask_of_many(self, names: Sequence[str]) -> Mask:
        """kube-scheduler offers the same nodes in ever new orders. A sum of hashes beats looking each up."""
        key = self._last_addition, len(self._columns), sum(map(hash, names))
        if key not in self._masks:
            self._masks[key] = self.mask(names)
        return self._masks[key].copy()

    def offer(self, mask: Mask, names: Sequence[str] = ()) -> Offer:
        """`names` are those that the mask was made from."""
        return Offer(np.packbits(mask).tobytes(), self._last_addition, frozenset(self.unknown(mask, names)))

    def unknown(self, mask: Mask, names: Sequence[str]) -> list[str]:
        """Those of the names that have no column, if the mask stands for any."""
        return [name for name in names if name not in self._columns] if mask[UNKNOWN_NODE] else []

    def offered(self, offer: Offer | None) -> Mask:
        """With None, every node."""
        if offer is None:
            return np.ones(len(self.nodes), np.bool_)
        mask = np.unpackbits(np.frombuffer(offer.columns, np.uint8), count=len(self.nodes)).view(np.bool_)
        mask &= self._added_at <= offer.as_of
        mask[self.columns(list(offer.others))] = True
        return mask

    def is_offered(self, offer: Offer | None, name: str) -> bool:
        return bool(self.offered(offer)[self.column(name)]) and name in self._columns

    def covers(self, wants: Resources) -> Mask:
        """The nodes with that much CPU and memory free."""
        return (self.cpu_milli >= wants.cpu_milli) & (self.memory_mib >= wants.memory_mib)

    def takes_mode(self, mode: ComputeMode) -> Mask:
        (other,) = (code for each, code in MODE_CODES.items() if each not in (None, mode))
        return np.asarray(self.mode != other)

    def of_namespace(self, namespace: str) -> Mask:
        return np.asarray(self.namespace == tag(namespace))

    def resolve(self, size: Size) -> Ints | np.int32:
        """A size in MiB on every GPU, exactly as `fit` would have it. Too large where it would be 0."""
        by_code = [min(resolve(size, usable) or _LARGEST, _LARGEST) for usable in self.sizes.values[1:]]
        if len(set(by_code)) == 1:
            return np.int32(by_code[0])
        if (key := (self.layout, size)) not in self._resolved:
            self._resolved[key] = np.take(np.array([_LARGEST, *by_code], np.int32), self.size_code)
        return self._resolved[key]

    def of_sizes(self, is_wanted: Callable[[int], bool]) -> Mask:
        return np.take(np.array([is_wanted(usable) for usable in self.sizes.values]), self.size_code)

    def admits(self, choice: GpuChoice) -> Mask:
        def among(names: tuple[str, ...]) -> Mask:
            named = [any(names_model(name, model) for name in names) for model in self._gpu_models.values]
            by_uuid = np.isin([self.uuid, self.parent], [tag(name.lower()) for name in names]).any(axis=0)
            return np.asarray(np.array(named).take(self.gpu_model) | by_uuid)

        return ~among(choice.deny) & (among(choice.allow) if choice.allow else True)

    def replicas(self, controller: str | None) -> Ints:
        """How many of a controller's spread pods each GPU has."""
        counts = np.zeros_like(self.level)
        for column in self._replica_columns.get(controller or "", ()):
            for slot, gpu in enumerate(self.nodes[column].gpus):
                if count := gpu.replicas.count(controller):
                    counts[slot, column] = count
        return counts

    def set(self, name: str, node: Node | None, *, gained: bool = False) -> None:
        self.generation += 1
        if node is not None:
            self._write(column := self._columns.get(name) or self._add_column(name), node)
            self.changed_at[column] = self.generation
            if gained:
                self.gained_at[column] = self.last_gain = self.generation
        elif column := self._columns.pop(name, UNKNOWN_NODE):
            self._write(column, _NO_NODE)
            self._vacant.append(column)
            self.last_gain = self.generation  # a hold there has ended

    def tidy(self) -> None:
        """Forget the kinds, sizes and models that no node has any more. Each costs every search some time."""
        if self.layout is not self._tidy_layout:
            self.kinds = self.kinds.only_those_in(self.kind)
            self.models = self.models.only_those_in(self.model)
            self.sizes = self.sizes.only_those_in(self.size_code)
            self._gpu_models = self._gpu_models.only_those_in(self.gpu_model)
            self.layout = self._tidy_layout = object()

    def _add_column(self, name: str) -> int:
        if not self._vacant:
            self._vacant.append(len(self.nodes))
            self.nodes.append(_NO_NODE)
            if len(self.nodes) > (room := self._per_node.shape[1]):
                self._grow(columns=room)
            self._slice_views()
            self.layout = object()
        column = self._columns[name] = self._vacant.pop()
        self._added_at[column] = self._last_addition = self.generation
        return column

    def _grow(self, slots: int = 0, columns: int = 0) -> None:
        self._per_gpu = np.pad(self._per_gpu, ((0, 0), (0, slots), (0, columns)))
        self._per_node = np.pad(self._per_node, ((0, 0), (0, columns)))
        self._generations = np.pad(self._generations, ((0, 0), (0, columns)))
        self._slice_views()

    def _write(self, column: int, node: Node) -> None:
        old, self.nodes[column] = self.nodes[column], node
        self._per_node[:3, column] = (
            _clamp(node.free.cpu_milli),
            _clamp(node.free.memory_mib),
            node.discouraged,
        )
        # Most changes are pods with no GPU coming and going.
        if node.gpus is not old.gpus or node.traits is not old.traits or node.cordoned != old.cordoned:
            self._write_gpus(column, node)
            self._note_replicas(column, old, node)

    def _note_replicas(self, column: int, old: Node, new: Node) -> None:
        before, after = ({uid for gpu in node.gpus for uid in gpu.replicas} for node in (old, new))
        for uid in before ^ after:
            if columns := self._replica_columns.pop(uid, frozenset()) ^ {column}:
                self._replica_columns[uid] = columns

    def _write_gpus(self, column: int, node: Node) -> None:
        if (missing := len(node.gpus) - len(self.free_mib)) > 0:
            self._grow(slots=missing)
        slots, open_sizes, idle = [_NO_SLOT] * len(self.free_mib), [], 0
        held = node.held_mib()
        for slot, gpu in enumerate(node.gpus):
            free = level = 0
            if not (gpu.closed or node.traits.closed):
                open_sizes.append(gpu.usable_mib)
                free = max(gpu.free_mib, 0)
                level = free * LEVELS // gpu.usable_mib
                idle += level == LEVELS
            slots[slot] = (
                *(self.sizes[gpu.usable_mib], free, gpu.clients, MODE_CODES[gpu.mode], level),
                *(gpu.max_clients, tag(gpu.namespace), tag(gpu.uuid.lower())),
                *(self._gpu_models[gpu.model], tag(gpu.parent.lower()), gpu.ceilings),
                max(gpu.free_mib + held[gpu.uuid], 0) if gpu.uuid in held else free,
            )
        size_codes = self.size_code[:, column].tolist()
        self._per_gpu[:, :, column].T[:] = slots

        # Sorted, or each pattern of borrowed and taken GPUs would be a kind of its own.
        shapes = sorted(
            ((gpu.usable_mib, gpu.closed, gpu.model, gpu.instance) for gpu in node.gpus), key=hash
        )
        kind, model = self.kinds[Kind(node.traits, node.model, tuple(shapes))], self.models[node.model]
        if (kind, model) != (self.kind[column], self.model[column]) or size_codes != [s[0] for s in slots]:
            self.layout = object()
        total_level, largest = sum(slot[4] for slot in slots), max(open_sizes, default=0)
        self._per_node[3:9, column] = kind, model, len(open_sizes), idle, total_level, largest
        lendable = [g.free_mib for g in node.gpus if g.lendable and not (node.cordoned or node.traits.closed)]
        self._per_node[9:, column] = len(lendable), _clamp(sum(lendable))


def _clamp(amount: int) -> int:
    return min(max(amount, 0), _LARGEST)
