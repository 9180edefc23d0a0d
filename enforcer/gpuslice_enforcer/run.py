"""Starts and stops the enforcer's parts, in order."""

import asyncio
import contextlib
import gc
import sys
from collections.abc import Coroutine, Iterator
from pathlib import Path

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from gpuslice.kube import service
from gpuslice.kube.api import Api, ApiError, connect
from gpuslice.kube.service import every, probe_routes, serving
from gpuslice_enforcer.chargeback import ChargebackMetrics
from gpuslice_enforcer.controllers.audit import Auditor
from gpuslice_enforcer.controllers.drain import Drainer
from gpuslice_enforcer.controllers.faults import FaultWatcher
from gpuslice_enforcer.controllers.inventory import Reporter
from gpuslice_enforcer.controllers.lease import NodeLease
from gpuslice_enforcer.controllers.mps_audit import MpsAuditor
from gpuslice_enforcer.controllers.pod_reports import PodReporter
from gpuslice_enforcer.controllers.resize import Resizer
from gpuslice_enforcer.controllers.survey import Surveyor
from gpuslice_enforcer.controllers.usage import Usage, measure, measure_unmanaged
from gpuslice_enforcer.controllers.whole_gpus import Readings, live_grants, measure_whole_gpus
from gpuslice_enforcer.host.limits import Limits
from gpuslice_enforcer.host.mps import Mps
from gpuslice_enforcer.host.nvml import Driver
from gpuslice_enforcer.metrics import Metrics, XidMetrics
from gpuslice_enforcer.mps_metrics import MpsMetrics
from gpuslice_enforcer.nri import session
from gpuslice_enforcer.nri.inject import Injector
from gpuslice_enforcer.nri.plugin import Plugin
from gpuslice_enforcer.nri.routes import Router
from gpuslice_enforcer.settings import Settings
from gpuslice_enforcer.state.containers import Tenants
from gpuslice_enforcer.state.node import NodeState

_CDI_DIRECTORIES = (Path("/etc/cdi"), Path("/var/run/cdi"))
_HEAD_START_SECONDS = 3
_SECONDS_PER_THREAD_TURN = 0.0002


async def run(settings: Settings) -> None:
    async with contextlib.AsyncExitStack() as stack:
        enforcer = _Enforcer(settings, await stack.enter_async_context(connect(settings.kubeconfig)))
        # Every container on the node waits for the event loop. So the loop should wait neither for a full
        # collection of all that was imported, nor for the usual 5 ms while a thread audits.
        gc.freeze()
        sys.setswitchinterval(_SECONDS_PER_THREAD_TURN)
        if settings.listen:
            await stack.enter_async_context(serving(enforcer.app(), settings.listen))
        await enforcer.run()


class _Enforcer:
    def __init__(self, settings: Settings, api: Api) -> None:
        self._settings = settings
        self._api = api
        self._node = node = NodeState(
            settings.node,
            settings.namespace,
            holder_namespace=settings.holder_namespace,
            inventory_only=settings.inventory_only,
            clock=api.clock,
        )
        self._watches = node.watches()
        self._tenants = tenants = Tenants()
        self._usage = Usage()
        self._whole_gpus: Readings = {}
        self._surveyed = asyncio.Event()
        self._news = asyncio.Event()
        self._pod_news = asyncio.Event()
        self._setting_limits = asyncio.Lock()
        self._for_mps_audit = asyncio.Event()  # a fresh survey
        self._driver = driver = Driver()
        mps = Mps(settings.mps_directory)
        limits, router = Limits(driver), Router(node, settings.inject, settings.runtime_class)
        self._surveyor = Surveyor(
            node,
            driver,
            limits,
            mps,
            settings.kubelet_socket,
            settings.cdi_directory or _CDI_DIRECTORIES,
            settings.driver_directory,
        )
        self._plugin = Plugin(node, tenants, Injector(node, mps, router), limits)
        self._auditor = Auditor(api, node, tenants, limits, mps, settings.evictor)
        self._faults = FaultWatcher(node, settings.xid_seconds, self._news)
        self._resizer = Resizer(node, tenants, limits)
        self._pod_reporter = PodReporter(api, node, tenants, settings.lease_seconds)
        self._mps_auditor = MpsAuditor(node, tenants, mps, self._auditor)
        self._drainer = Drainer(node, tenants, mps)
        self._lease = NodeLease(api, node, settings.lease_seconds, self._news)
        self._reporter = Reporter(api, node, router, self._lease, keep_condition=settings.ready_condition)

    def app(self) -> web.Application:
        registry = CollectorRegistry()
        patience = self._settings.lease_seconds
        registry.register(Metrics(self._node, self._tenants, self._auditor, lambda: self._usage, patience))
        registry.register(XidMetrics(self._node, self._faults.counts))
        registry.register(ChargebackMetrics(self._node, self._tenants, lambda: self._whole_gpus, patience))
        registry.register(MpsMetrics(self._node, self._tenants, self._mps_auditor, self._drainer))
        ProcessCollector(registry=registry)
        app = web.Application()
        app.add_routes(probe_routes(self._not_ready, registry, self._needs_restart))
        return app

    def _not_ready(self) -> str | None:
        return self._node.not_ready() or self._lease.not_ready()

    def _needs_restart(self) -> str | None:
        """Containers go unchecked during a restart, so every fault that can pass without one is sat out."""
        if self._driver.lacks_library:
            return "the NVIDIA driver's library is missing, and only a new container can be given it"
        return None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for loop in self._loops():
                    tasks.create_task(loop)
        finally:
            with contextlib.suppress(ApiError):
                await self._reporter.leave()

    def _loops(self) -> Iterator[Coroutine[None, None, None]]:
        node, interval, lease = self._node, self._settings.interval, self._lease
        for watch in (*self._watches, lease.watch):
            yield watch.run(self._api)
        yield every(1, self._report, self._news)
        yield every(0, self._faults.listen)
        if self._settings.inventory_only:
            yield every(interval, self._take_stock, node.changed)
            return
        yield every(interval, self._reconcile, node.changed)
        yield every(interval, self._uncap, node.uncapped_started)
        yield every(1, self._auditor.notify)
        yield every(interval, self._resize, node.sizes_changed)
        yield every(1, self._retry_resizes)
        yield every(5, self._pod_reporter.report, self._pod_news, only_if=lambda: not lease.superseded)
        yield every(1, self._drainer.drain, node.stopping)
        yield every(interval, self._audit_mps, self._for_mps_audit)
        yield self._serve_runtime()

    async def _report(self) -> None:
        self._faults.inherit()  # before the last enforcer's inventory is replaced
        await self._reporter.report()

    async def _audit_mps(self) -> None:
        # Without the runtime's list of containers, every namespace would seem to be left over.
        if self._node.connected and not self._lease.superseded:
            await self._mps_auditor.check()

    async def _serve_runtime(self) -> None:
        # Knowing the node first spares containers a refusal. But with the API server or the
        # driver down, to connect and refuse is safer than to let containers through.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEAD_START_SECONDS):
                await self._surveyed.wait()
                await self._listed()
        await session.stay_connected(self._settings.nri_socket, self._plugin)

    async def _reconcile(self) -> None:
        node = self._node
        self._auditor.stop_unprepared()  # first, because it must not wait on a driver that hangs
        await self._survey()
        self._tenants.remove_unstarted(node.has_finished)
        if node.connected and not node.survey.problem:
            devices, tenants = node.survey.devices.values(), list(self._tenants)
            self._note(await asyncio.to_thread(measure, self._driver, devices, tenants, self._usage))
            self._pod_reporter.observe(self._usage)
            self._pod_news.set()
        self._news.set()
        if not self._lease.superseded:  # or both enforcers would repair, and tell of it
            async with self._setting_limits:
                await self._auditor.check_limits(self._usage)
        await self._measure_whole_gpus()

    async def _uncap(self) -> None:
        """Apart from the audit, so that a container's start does not cost a look at every slice."""
        if not self._lease.superseded:
            await self._auditor.clear_inherited_limits()

    async def _resize(self) -> None:
        async with self._setting_limits:
            if self._lease.superseded:
                self._resizer.stand_by()
            elif not self._node.survey.problem:
                await self._resizer.resize()
        self._pod_news.set()

    async def _retry_resizes(self) -> None:
        """A shrink that waits should follow soon after the memory is freed."""
        if self._resizer.is_unfinished:
            self._node.sizes_changed.set()

    async def _take_stock(self) -> None:
        await self._listed()
        await self._survey()
        sliced = {each for pod in self._node.pods.values() for each in pod.sliced_container_ids}
        self._note(measure_unmanaged(self._node.survey.devices.values(), sliced, self._usage))
        self._news.set()
        await self._measure_whole_gpus()

    async def _survey(self) -> None:
        survey = await asyncio.to_thread(self._surveyor.take, self._node.survey)
        self._faults.inherit()
        self._node.survey = self._faults.marked(survey)
        self._surveyed.set()
        self._for_mps_audit.set()

    async def _measure_whole_gpus(self) -> None:
        grants = live_grants(self._node)
        asked = self._driver, self._node, grants, self._whole_gpus
        self._whole_gpus = await asyncio.to_thread(measure_whole_gpus, *asked) if grants else {}

    async def _listed(self) -> None:
        for watch in self._watches:
            await watch.listed.wait()

    def _note(self, usage: Usage) -> None:
        self._node.mps_server.note(usage.mps_server_bytes.values(), usage.taken_at)
        self._usage, self._reporter.unmanaged_bytes = usage, usage.unmanaged_bytes


app = service.command(Settings, run)
