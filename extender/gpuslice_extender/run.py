"""Starts and stops the extender's parts, in order."""

import asyncio
import contextlib
import gc
import logging

from gpuslice.kube import service
from gpuslice.kube.api import Api, connect
from gpuslice.kube.clock import ClusterClock
from gpuslice.kube.election import Election
from gpuslice.kube.service import every, serving, termination
from gpuslice_extender import sidecar
from gpuslice_extender.http import webhook
from gpuslice_extender.http.forward import forwarding
from gpuslice_extender.http.routes import Server
from gpuslice_extender.leadership import LEASE, Leadership
from gpuslice_extender.metrics.counters import Counters
from gpuslice_extender.settings import Settings
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.tls.identity import Files, Identity, Names
from gpuslice_extender.tls.secret import ManagedSecret
from gpuslice_extender.verbs.bind import LANDING_SECONDS

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS_AT_CERTIFICATES = 2


async def run(settings: Settings) -> None:
    clock = ClusterClock()
    cluster = SchedulerState(clock, settings.namespace)
    watches = cluster.watches()
    identity = Identity(Names.of(settings.namespace), settings.client_ca)
    for_sidecar = sidecar.context(settings.listen_credentials) if settings.listen_credentials else None
    stopping = asyncio.Event()

    def not_ready() -> str | None:
        if stopping.is_set():
            return "the extender is stopping"
        if not all(watch.listed.is_set() for watch in watches) or not (election or leadership.places()):
            return "the extender is still listing the cluster"
        return "the extender has no certificate yet" if certificates and not identity.expiry else None

    async with contextlib.AsyncExitStack() as stack:
        api = await stack.enter_async_context(connect(settings.kubeconfig, clock=clock))
        certificates = _certificates(settings, api, identity)
        election = forwarder = None
        if settings.advertise:
            # With connections of its own, so that no burst of binds can hold up a renewal.
            quiet = await stack.enter_async_context(connect(settings.kubeconfig, clock=clock))
            election = Election(quiet, settings.namespace, LEASE, settings.advertise, LANDING_SECONDS)
            forwarder = await stack.enter_async_context(forwarding(election, identity))
        leadership = Leadership(cluster, watches, api, election, settings)
        counters = Counters(cluster)
        cluster.on_end = lambda pod: counters.ended(pod) if leadership.places() else None
        leadership.evictor.on_evicted = counters.evicted
        server = Server(cluster, leadership, forwarder, identity, counters, not_ready)

        # The servers stop before the connections close, so that binds under way can finish.
        for address, routes, tls in (
            (
                settings.webhook_listen,
                webhook.build_app(cluster, settings.routing, stopping),
                identity.for_webhook,
            ),
            (settings.tls_listen, server.app(), identity.for_verbs),
            (settings.listen, server.app(), for_sidecar),
            (settings.probe_listen, server.probes(), None),
        ):
            if address:
                await stack.enter_async_context(serving(routes, address, tls))

        async with asyncio.TaskGroup() as tasks:
            running = [
                tasks.create_task(watch.run(api))
                for watch in (*watches, leadership.evictor.watch, leadership.inbox.watch)
            ]
            if isinstance(certificates, ManagedSecret):
                running += [tasks.create_task(watch.run(api)) for watch in certificates.watches]
            if certificates:
                running.append(
                    tasks.create_task(every(_SECONDS_BETWEEN_LOOKS_AT_CERTIFICATES, certificates.refresh))
                )
            for watch in watches:
                await watch.listed.wait()
            while certificates and not identity.expiry:  # without one, no standby could reach this replica
                await asyncio.sleep(0.05)
            gc.freeze()  # what exists now mostly stays, and scanning it would pause calls
            log.info("ready, with %d nodes", len(cluster.ledger.node_names()))

            leading = tasks.create_task(leadership.run())
            try:
                await termination()
            finally:
                stopping.set()
                leading.cancel()
                await leadership.hand_over()
            # Kubernetes goes on sending calls here for a moment after it has asked the pod to stop.
            if election:
                running.append(tasks.create_task(election.follow()))
            await asyncio.sleep(settings.drain_seconds)
            for task in running:
                task.cancel()


def _certificates(settings: Settings, api: Api, identity: Identity) -> Files | ManagedSecret | None:
    if settings.tls_secret:
        return ManagedSecret(
            api, identity, settings.namespace, settings.tls_secret, settings.webhook_configuration
        )
    if settings.tls_cert and settings.tls_key:
        return Files(identity, settings.tls_cert, settings.tls_key, settings.tls_ca)
    return None


app = service.command(Settings, run)
