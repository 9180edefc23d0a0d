"""The default scorer: put a pod where it adds least to the GPU memory that will end up unused.

Costs are in GPUs. Four things waste a GPU, and each is a term:

- a gap that no likely request fills (`expected_waste`);
- free GPUs on a node that has too little CPU or memory left to feed them (`_Prices.starved`);
- one of the last nodes that could take a pod with several GPUs, spent on another (`_Prices.spoilt`);
- a scarce model spent on a pod that could have used another (`_Prices.of_models`).

Holding a gap open for the ideal pod pays only while other pods have idle GPUs to go to. So as those run
out, the costs slide towards best fit. `docs/performance.md` has the evidence, and the constants' origin.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from gpuslice.core.placement.scorer import Demand, Options
from gpuslice.core.placement.table import LEVELS, Floats, Ints, Table
from gpuslice.core.request.types import ComputeMode

WINDOW = 2048  # the mix is that of this many latest requests
_REFIT_EVERY = 256  # it is refitted after 1, 2, 4... requests, and then this often
_OFFERS = 20  # how many pods a gap gets to choose among
_HALF_TIGHT_AT = 10  # idle GPUs left when the fleet counts as half tight
_FILL_GPUS = 2.0  # in a tight fleet, the weight of leaving a GPU half used
_FILL_NODES = 0.05  # and of each idle GPU on the node, which a pod with several GPUs could have had
_HEADROOM = 1.1  # the CPU and memory to keep per free GPU, over the mean request; 1.15 packs worse
_LARGE_FIRST_GAPS = 10.0  # the weight of gaps when large pods come first; 20 packs much alike
_PRIOR_GPUS = 3.0  # demand assumed for the models, in equal parts, once any pod has left one out
_FIRST_PRIOR_GPUS = 0.25  # and until then, so that the first few pods do not use up a model
_UNSEEN_SHARE = 0.01  # of demand, assumed for pods that need all of the roomiest node

# These bound the time that a refit and a ranking take.
_QUANTILES = 64
_LARGE_SHAPES = 8
_SMALLEST_LEVEL = 20

_GAP = np.linspace(0, 1, LEVELS + 1)
_HALF_USED = (_GAP * (1 - _GAP)).astype(np.float32)
_TINY = 1e-9
_MOST = np.iinfo(np.int32).max


class ExpectedWaste:
    def __init__(self) -> None:
        self._recent: deque[Demand] = deque(maxlen=WINDOW)
        self._until_refit = 0
        self._mix: Counter[Demand] | None = None
        self._prices: _Prices | None = None
        self._waste: dict[tuple[ComputeMode, int], Floats] = {}
        self._outdated: set[tuple[ComputeMode, int]] = set()

    def learn(self, demand: Demand) -> None:
        self._recent.append(demand)
        self._until_refit -= 1
        if self._until_refit <= 0:
            self._until_refit = min(len(self._recent), _REFIT_EVERY)
            self._mix = None

    def rank(self, options: Options) -> tuple[Floats, Floats]:
        table, demand = options.table, options.demand
        if self._mix is None:
            self._mix, self._prices, self._outdated = Counter(self._recent), None, set(self._waste)
        if self._prices is None or self._prices.layout != table.layout:
            self._prices = _Prices(self._mix, table)
        prices = self._prices

        idle_by_model = _by_model(table, table.idle_gpus)
        tight = np.float32(_HALF_TIGHT_AT / (_HALF_TIGHT_AT + idle_by_model.sum()))
        costs = self._costs_by_level(self._mix, prices, demand, tight, prices.of_models(idle_by_model))
        gpu_costs = costs.take(prices.row + table.level, mode="wrap")  # that mode is the fastest

        gpus = table.total_level / LEVELS
        taken = demand.gpu_count * (demand.portion + demand.mib / np.maximum(table.largest_mib, 1))
        cpu, memory = demand.resources.cpu_milli, demand.resources.memory_mib
        node_costs = options.cheapest(gpu_costs) + _FILL_NODES * float(tight) * table.idle_gpus
        node_costs += prices.starved(gpus - taken, table.cpu_milli - cpu, table.memory_mib - memory)
        node_costs -= prices.starved(gpus, table.cpu_milli, table.memory_mib)
        node_costs += prices.spoilt(table, demand)
        return gpu_costs, node_costs

    def _costs_by_level(
        self, mix: Counter[Demand], prices: "_Prices", demand: Demand, tight: np.float32, of_models: Floats
    ) -> Floats:
        """For each type of GPU and each free level. A large fleet has far fewer of those than it has GPUs."""
        sizes = prices.type_mib.tolist()
        keys = [(demand.mode, size * prices.asks_in_mib) for size in sizes]
        rows = self._waste_tables(mix, keys, prices.large_first)
        gap_cost = np.array(rows) + _FILL_GPUS * tight * _HALF_USED
        shares = [demand.portion + demand.mib / max(size, 1) for size in sizes]
        costs = np.array(shares, np.float32)[:, None] * (
            1 + of_models.take(prices.type_model)[:, None] * prices.is_wanted
        )
        for cost, gap, share in zip(costs, gap_cost, shares, strict=True):
            taken = min(max(_level(share), 1), LEVELS)
            cost[taken:] += gap[: LEVELS + 1 - taken] - gap[taken:]
        return np.asarray(costs * prices.worth)

    def _waste_tables(
        self, mix: Counter[Demand], keys: list[tuple[ComputeMode, int]], large_first: float
    ) -> list[Floats]:
        """One for each mode and GPU size. The size 0 serves all, which is right while pods ask for portions.

        After a refit only one is rebuilt in each call, so that no call pays for all of a fleet's sizes.
        """
        due = {key for key in keys if key not in self._waste} or set(sorted(self._outdated & set(keys))[:1])
        for mode, size_mib in due:
            levels: Counter[int] = Counter()
            for demand, count in mix.items():
                share = demand.portion + demand.mib / max(size_mib, 1)
                if demand.mode is mode and demand.portion < 1:
                    levels[max(_level(share), _SMALLEST_LEVEL) if share <= 1 else LEVELS + 1] += count
            # The other terms cannot see which sizes a GPU still has room for, and must not outweigh that.
            weight = np.float32(1 + large_first * (_LARGE_FIRST_GAPS - 1))
            self._waste[mode, size_mib] = weight * expected_waste(levels.elements(), large_first)
        self._outdated -= due
        return [self._waste[key] for key in keys]


def _level(share: float) -> int:
    return int(share * LEVELS + 1e-6)  # the addend keeps an exact level from falling just under itself


def expected_waste(requested_levels: Iterable[int], large_first: float = 0) -> Floats:
    """For each free level of a GPU, the share of it that is likely to stay empty.

    Each size in the mix is on offer with a chance that rises with how common it is. A gap takes the
    offered size that leaves the least waste, or stays empty if none fits.

    Sizes in MiB seldom divide a GPU, so large pods leave more gaps than there are small pods, and a small pod
    that fills one gap leaves another empty. With a `large_first` of 1, a pod therefore counts as waste
    itself, by the share of requests that are larger.
    """
    requested = np.sort(np.fromiter(requested_levels, np.intp))
    levels = requested[requested <= LEVELS]
    waste = _GAP.copy()
    if len(levels):
        sizes, counts = np.unique(
            levels[(np.arange(_QUANTILES) * 2 + 1) * len(levels) // (2 * _QUANTILES)], return_counts=True
        )
        absent = np.exp(-_OFFERS * counts / _QUANTILES)
        larger = 1 - requested.searchsorted(sizes, side="right") / len(requested)
        left_elsewhere = large_first * larger * _GAP[sizes]
        # Gaps that are less than the smallest size apart do not depend on each other.
        for first in range(sizes[0], LEVELS + 1, sizes[0]):
            gaps = np.arange(first, min(first + sizes[0], LEVELS + 1))
            left = gaps[:, None] - sizes
            outcomes = np.where(left >= 0, waste[left] + left_elsewhere, _GAP[gaps, None])
            order = outcomes.argsort(axis=1)
            # Best first, and last the gap itself; each step down is taken if all better sizes are absent.
            outcomes = np.column_stack([np.take_along_axis(outcomes, order, axis=1), _GAP[gaps]])
            waste[gaps] = outcomes[:, 0] + (absent[order].cumprod(axis=1) * np.diff(outcomes)).sum(axis=1)
    waste[LEVELS] *= large_first  # otherwise an idle GPU is taken to suit any pod
    return waste.astype(np.float32)


class _Prices:
    """What the mix makes of this fleet's models, GPU sizes, CPU and memory."""

    def __init__(self, mix: Counter[Demand], table: Table) -> None:
        self.layout = table.layout
        self._capacity = _by_model(table, table.open_gpus)
        # A type of GPU is a size on a node of some model. Each has a row in the table of costs.
        codes = table.size_code * len(table.models.values) + table.model
        counts = np.bincount(codes.ravel())
        size_codes, self.type_model = np.divmod(np.flatnonzero(counts), len(table.models.values))
        self.type_mib = np.array(table.sizes.values).take(size_codes)
        self.row = ((np.cumsum(counts > 0) - 1) * (LEVELS + 1)).take(codes)
        real = counts[counts > 0] * (self.type_mib > 0)
        mean_size = float(np.average(self.type_mib, weights=real)) if real.any() else 1
        gpus = {d: n * d.gpu_count * (d.portion + d.mib / mean_size) for d, n in mix.items()}
        total = max(sum(gpus.values()), _TINY)

        # A larger GPU is worth more only to the pods that ask in MiB.
        in_mib = sum(amount for demand, amount in gpus.items() if demand.mib) / total
        self.asks_in_mib = bool(in_mib)
        self.worth = (1 + in_mib * (self.type_mib[:, None] / mean_size - 1)).astype(np.float32)
        # Keeping room for large pods opens more GPUs. That pays only if some GPUs are too small for them.
        least_mib = int(self.type_mib.min(where=self.type_mib > 0, initial=_MOST))
        self.large_first = in_mib if any(demand.mib > least_mib for demand in mix) else 0

        cpu = sum(count * demand.resources.cpu_milli for demand, count in mix.items())
        memory = sum(count * demand.resources.memory_mib for demand, count in mix.items())
        self._fed_per_cpu, self._fed_per_mib = (
            total / _HEADROOM / used if used else None for used in (cpu, memory)
        )
        wanted, smallest_mib = self._wanted(gpus, table)
        self._pressure = wanted / max(total, 1) * self._capacity.sum() / np.maximum(self._capacity, 1)
        # A gap too small for any of the pods that are limited to its model is not scarce.
        from_level = smallest_mib.take(self.type_model) * np.int64(LEVELS) // np.maximum(self.type_mib, 1)
        self.is_wanted = np.arange(LEVELS + 1) >= from_level[:, None]

        large = _large_shapes({demand: amount / total for demand, amount in gpus.items()}, table)
        shapes = [[min(amount, _MOST) for amount in shape] for shape, _ in large]
        self._large = np.array(shapes, np.int32).reshape(-1, 3).T[:, :, None]
        self._large_share = np.array([share for _, share in large])

    def spoilt(self, table: Table, demand: Demand) -> NDArray[np.float64]:
        """A charge for using up one of the last nodes that could take a pod with several whole GPUs."""
        if not self._large_share.size:
            return np.zeros(1)
        count, cpu, memory = self._large
        idle, wants = table.idle_gpus, demand.resources
        fits = (idle >= count) & (table.cpu_milli >= cpu) & (table.memory_mib >= memory)
        still_fits = (
            (idle - demand.gpu_count >= count)
            & (table.cpu_milli - wants.cpu_milli >= cpu)
            & (table.memory_mib - wants.memory_mib >= memory)
        )
        expected = self._large_share * idle.sum()
        scarcity = np.minimum(expected / np.maximum(count[:, 0] * fits.sum(axis=1), 1), 1)
        return np.asarray(scarcity**2 @ (fits & ~still_fits))

    def of_models(self, idle_by_model: NDArray[np.float64]) -> Floats:
        """A model that some pods are limited to costs extra, and more as it runs out before the rest."""
        if_even = self._capacity * idle_by_model.sum() / max(self._capacity.sum(), 1)
        return np.asarray(self._pressure * (if_even + 1) / (idle_by_model + 1), np.float32)

    def starved(self, gpus: NDArray[np.float64], cpu_milli: Ints, memory_mib: Ints) -> NDArray[np.float64]:
        """A charge for the free GPU that a node's free CPU and memory cannot feed.

        It starts early and gently, which leaves CPU for the pods that the extender never sees.
        """
        fed = gpus
        for amount, rate in ((cpu_milli, self._fed_per_cpu), (memory_mib, self._fed_per_mib)):
            if rate:
                fed = np.minimum(fed, amount * rate)
        return np.asarray((gpus - fed) ** 2 / (2 * np.maximum(gpus, _TINY)))

    def _wanted(self, gpus: dict[Demand, float], table: Table) -> tuple[NDArray[np.float64], Ints]:
        """Spread the demand of pods that cannot use every model over those that they can.

        Also give, for each model, the smallest size among those pods.
        """
        exists = self._capacity > 0
        largest = np.zeros(len(exists), np.int32)
        np.maximum.at(largest, table.model, table.largest_mib)
        by_limits: dict[tuple[frozenset[str] | None, int], tuple[float, int]] = {}
        steps = np.unique(largest).tolist()
        for demand, amount in gpus.items():
            limits = demand.models, next((step for step in steps if step >= demand.mib), demand.mib)
            so_far, least_mib = by_limits.get(limits, (0, demand.mib))
            by_limits[limits] = so_far + amount, min(least_mib, demand.mib)

        wanted, smallest, any_selective = np.zeros(len(exists)), largest.copy(), False
        for (models, mib), (amount, least_mib) in by_limits.items():
            allowed = np.array([models is None or model in models for model in table.models.values])
            any_selective |= not allowed[exists].all()
            usable = self._capacity * (allowed & (largest >= mib))
            if 0 < usable.sum() < self._capacity.sum():
                wanted += amount * usable / usable.sum()
                smallest[usable > 0] = np.minimum(smallest[usable > 0], least_mib)
        if any_selective:
            return wanted + _PRIOR_GPUS * exists / exists.sum(), np.zeros_like(smallest)
        if exists.sum() > 1:
            wanted += _FIRST_PRIOR_GPUS * exists / exists.sum()
        return wanted, smallest


def _large_shapes(shares: dict[Demand, float], table: Table) -> list[tuple[tuple[int, int, int], float]]:
    """The GPUs, CPU and memory of the commonest pods with several whole GPUs, and their shares of demand.

    The largest are so rare that the mix often has none, and by the time that one comes its nodes are spent.
    So where there are such pods at all, one is assumed that needs all of the roomiest node.
    """
    large: defaultdict[tuple[int, int, int], float] = defaultdict(float)
    for demand, share in shares.items():
        if demand.gpu_count > 1 and demand.portion == 1:
            large[demand.gpu_count, demand.resources.cpu_milli, demand.resources.memory_mib] += share
    shapes = sorted(large.items(), key=lambda entry: -entry[1])[: _LARGE_SHAPES - 1]
    if shapes and (gpus := int(table.idle_gpus.max())) > 1:
        column = np.where(table.idle_gpus == gpus, table.cpu_milli, -1).argmax()
        shapes.append(((gpus, int(table.cpu_milli[column]), int(table.memory_mib[column])), _UNSEEN_SHARE))
    return shapes


def _by_model(table: Table, per_node: Ints) -> NDArray[np.float64]:
    return np.asarray(np.bincount(table.model, per_node, len(table.models.values)), np.float64)
