"""What a policy would change on a live cluster. `gpuslice policy diff` and the console call this."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from gpuslice.cache.recall import recall
from gpuslice.core.planning.order import teams_of
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.core.request.values import BadAnnotation
from gpuslice.core.state.policy_warnings import caveats
from gpuslice.fleet.load import Fleet
from gpuslice.fleet.teams import describe_teams
from gpuslice.kube.api import Api, ignoring
from gpuslice.kube.records import Object, Pod
from gpuslice.preview.guarantees import overpromises, reclaims
from gpuslice.preview.outlooks import Outlooks
from gpuslice.preview.replay import Replay
from gpuslice.preview.settings import changed_settings
from gpuslice.preview.view import Excess, MissingNamespace, Outcome, Outlook, PodChange, Preview, Vanishing

_NAMESPACES_UNCHECKED = "You may not list namespaces, so those that the policy names were not checked."


async def preview_policy(api: Api, fleet: Fleet, proposed: Policy) -> Preview:
    """It changes nothing, and `fleet` may go on following its watches meanwhile.

    The answer names pods of every namespace. `api` is used only to list the namespaces.
    """
    namespaces = None
    with ignoring(403):
        namespaces = {each.name for each in await api.items("/api/v1/namespaces", Object)}
    return await asyncio.to_thread(compare, Replay(fleet), proposed, namespaces)


def compare(cluster: Replay, proposed: Policy, namespaces: Collection[str] | None) -> Preview:
    """`namespaces` are those that exist, or None if that is not known."""
    old, new = cluster.under(cluster.policy), cluster.under(proposed)
    warned, exceeded = _caveats(old), list(_excesses(old))
    return Preview(
        settings=list(changed_settings(old.policy, new.policy)),
        pods=_by_workload(_changed_pods(old, new)),
        over_bounds=[*(each for each in _excesses(new) if each not in exceeded), *_lost_guarantees(old, new)],
        vanishing=list(_vanishing(old, new.policy)),
        missing_namespaces=[] if namespaces is None else _missing(new.policy, namespaces),
        repriced=_repriced(old, new.policy),
        warnings=[each for each in _caveats(new) if each not in warned],
        notes=[
            *reclaims(old, new),
            *filter(None, [old.doubt()]),
            *[_NAMESPACES_UNCHECKED] * (namespaces is None),
        ],
    )


def _changed_pods(old: Fleet, new: Fleet) -> Iterator[tuple[Pod, Outlook, Outlook]]:
    before, after = Outlooks(old), Outlooks(new)
    waiting = _of_waiting(old, before), _of_waiting(new, after)
    for uid, outlook in waiting[0].items():
        yield old.pods[uid], outlook, waiting[1][uid]
    for pod in old.pods.values():
        name = pod.spec.node_name
        if name not in old.nodes or pod.metadata.deletion_timestamp:
            continue
        try:
            applicant = recall(pod, before.node(name), old.policy)
        except BadAnnotation:  # the pod has an Event that says so
            continue
        if applicant and before.is_the_same_in(after, name, applicant):
            continue
        if applicant or pod.whole_gpus():
            yield pod, before.of_replacement(pod, applicant), after.of_replacement(pod, applicant)


def _of_waiting(fleet: Fleet, outlooks: Outlooks) -> dict[str, Outlook]:
    """A pod that no scheduler has tried yet, such as a gated one, waits for no policy."""
    tried = (pod for pod in fleet.cache.queue if pod.unschedulable)
    return dict(outlooks.of_queue(sorted(tried, key=lambda pod: (-pod.priority, pod.created_at))))


def _by_workload(outlooks: Iterator[tuple[Pod, Outlook, Outlook]]) -> list[PodChange]:
    names = defaultdict(list)
    for pod, before, after in outlooks:
        if before.outcome is not after.outcome or (after.outcome is Outcome.STARTS and before != after):
            owner = pod.metadata.controller
            workload = f"{owner.kind.lower()}/{owner.name}" if owner else f"pod/{pod.name}"
            names[pod.metadata.namespace, workload, bool(pod.spec.node_name), before, after].append(pod.name)
    changes = (
        PodChange(namespace, workload, sorted(pods), running, before, after)
        for (namespace, workload, running, before, after), pods in names.items()
    )
    return sorted(changes, key=lambda each: (-len(each.pods), each.namespace, each.workload))


def _excesses(fleet: Fleet) -> Iterator[Excess]:
    for quota in fleet.policy.quotas:
        if (used_mib := fleet.cache.ledger.used.get(quota.namespace, 0)) > quota.mib:
            yield Excess("namespace", quota.namespace, "quota", quota.mib, used_mib)
    for team in describe_teams(fleet, (), None):
        if team.name and team.max_mib is not None and team.used_mib > team.max_mib:
            yield Excess("team", team.name, "max", team.max_mib, team.used_mib)


def _lost_guarantees(old: Fleet, new: Fleet) -> Iterator[Excess]:
    """To borrow is normal. It counts only if memory that is safe from a reclaim now would not be."""
    safe = {team.name: team.used_mib - team.borrowed_mib for team in describe_teams(old, (), None)}
    for team in describe_teams(new, (), None):
        if team.name and team.guaranteed_mib < min(safe.get(team.name, 0), team.used_mib):
            yield Excess("team", team.name, "guaranteed", team.guaranteed_mib, team.used_mib)


def _vanishing(old: Fleet, proposed: Policy) -> Iterator[Vanishing]:
    users, ledger = Counter[tuple[str, str | None]](), old.cache.ledger
    for name in ledger.node_names():
        if node := ledger.node(name):
            users["pool", node.traits.pool] += len(node.claims)
            users.update(
                ("team", old.policy.team_of(c.namespace, node.traits.pool).name) for c in node.claims
            )
            users.update(
                ("class", old.pods[each.uid].metadata.annotations.get(keys.CLASS)) for each in node.claims
            )
    for pod in old.cache.queue:
        chosen, pool = pod.applicant.service_class(old.policy), old.policy.pool_of(pod.node_rules.selector)
        users.update([("class", chosen.name if chosen else None), ("pool", pool.name if pool else None)])
        users.update(("team", team.name) for team in teams_of(old.policy, pod))
    kept = set(_named_parts(proposed))
    for part in _named_parts(old.policy):
        if part not in kept and users[part]:
            yield Vanishing(*part, users[part])


def _named_parts(policy: Policy) -> Iterator[tuple[str, str]]:
    yield from (("class", each.name) for each in policy.classes)
    yield from (("pool", each.name) for each in policy.pools)
    yield from (("team", each.name) for each in policy.teams)


def _missing(policy: Policy, existing: Collection[str]) -> list[MissingNamespace]:
    named_by = defaultdict(list)
    for namespace, place in _named_namespaces(policy):
        if namespace not in existing:
            named_by[namespace].append(place)
    return [MissingNamespace(name, places) for name, places in sorted(named_by.items())]


def _named_namespaces(policy: Policy) -> Iterator[tuple[str, str]]:
    """Each with the place that names it. Exemptions are left out, since their defaults need not exist."""
    for each in policy.classes:
        for name in dict.fromkeys((*each.namespaces, *(each.allowed_namespaces or ()))):
            yield name, f"the class {each.name}"
    yield from ((quota.namespace, "quotas") for quota in policy.quotas)
    for team in policy.teams:
        yield from ((name, f"the team {team.name}") for name in dict.fromkeys(team.namespaces))


def _repriced(old: Fleet, proposed: Policy) -> list[str]:
    models = sorted({gpu.model for node in old.ledger_nodes() for gpu in node.gpus if gpu.model})
    return [
        each for each in models if proposed.hourly_rates.reprices(old.policy.hourly_rates, each, old.now())
    ]


def _caveats(fleet: Fleet) -> list[str]:
    nodes = fleet.ledger_nodes()
    return [*caveats(fleet.policy, nodes), *overpromises(fleet.policy, nodes)]
