"""A proxy that makes the API server slow, stale or unreliable for one client.

Rules match a method and a regular expression that is searched for in the path and query. The oldest rule
that matches a request applies.
"""

import asyncio
import contextlib
import json
import re
import ssl
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import aiohttp
from aiohttp import web

from gpuslice.lab.api import Json
from gpuslice.lab.controlplane.plane import ControlPlane
from gpuslice.lab.waiting import wait_for

T = TypeVar("T")
FORWARDED_HEADERS = ("Authorization", "Accept", "Content-Type", "User-Agent")
_CONNECT_SECONDS = 3


@dataclass(eq=False)
class Rule(contextlib.AbstractContextManager["Rule"]):
    """One fault. It lasts for `times` requests, until `release`, or until its `with` block ends."""

    action: Literal["hold", "hold-reply", "answer", "drop-reply", "lose"]
    method: str
    pattern: str
    times: int | None
    status: int = 0
    requests: list[str] = field(default_factory=list)  # the paths that it has caught
    released: bool = False

    def catches(self, request: web.BaseRequest) -> bool:
        spent = self.released or len(self.requests) == self.times
        matches = self.method in ("*", request.method) and re.search(self.pattern, request.path_qs)
        return bool(matches) and not spent

    def wait(self, count: int = 1) -> None:
        wait_for(lambda: len(self.requests) >= count, f"{count} of {self.method} {self.pattern}")

    def release(self) -> None:
        self.released = True

    def __exit__(self, *_: object) -> None:
        self.release()


class Proxy:
    def __init__(self, plane: ControlPlane, user: str) -> None:
        self._plane = plane
        self._port = plane.workspace.free_port()
        self.kubeconfig = plane.credentials.kubeconfig(user, self._port)
        self.requests: list[tuple[str, str]] = []  # the method and path of everything received
        self._rules: list[Rule] = []
        self._paused: str | None = None
        self._watches: dict[asyncio.Task[None], web.BaseRequest] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="lab-proxy", daemon=True)
        self._thread.start()
        self._call(self._listen())

    def hold(self, method: str, pattern: str, times: int | None = None) -> Rule:
        """Keep requests back until released, then forward them even if their sender has given up."""
        return self._add(Rule("hold", method, pattern, times))

    def hold_reply(self, method: str, pattern: str, times: int | None = None) -> Rule:
        """Forward requests, and keep their replies back until released."""
        return self._add(Rule("hold-reply", method, pattern, times))

    def answer(self, method: str, pattern: str, status: int, times: int | None = None) -> Rule:
        """Answer with a failure, without forwarding."""
        return self._add(Rule("answer", method, pattern, times, status))

    def drop_reply(self, method: str, pattern: str, times: int | None = None) -> Rule:
        """Forward requests, then hang up instead of replying."""
        return self._add(Rule("drop-reply", method, pattern, times))

    def cut_off(self) -> Rule:
        """Like a network that loses every packet: no request arrives, and open watches fall silent."""
        return self._add(Rule("lose", "*", "", None))

    def pause_watches(self, pattern: str = "") -> None:
        self._paused = pattern

    def resume_watches(self) -> None:
        self._paused = None

    def expire_watches(self, pattern: str = "") -> int:
        """End open watches with 410, losing any events that are paused, so that the client lists again."""
        return self._call(self._end_watches(pattern, cut=False))

    def cut_watches(self, pattern: str = "") -> int:
        """Hang up on open watches. Like `expire_watches`, it returns how many there were."""
        return self._call(self._end_watches(pattern, cut=True))

    def stop(self) -> None:
        if self._thread.is_alive():
            self._call(self._shut_down())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _add(self, rule: Rule) -> Rule:
        self._rules.append(rule)
        return rule

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _end_watches(self, pattern: str, *, cut: bool) -> int:
        ending = [each for each in self._watches.items() if re.search(pattern, each[1].path_qs)]
        for delivery, request in ending:
            if cut:
                _hang_up(request)
            delivery.cancel()
        return len(ending)

    async def _listen(self) -> None:
        credentials = self._plane.credentials
        self._upstream = aiohttp.ClientSession(
            f"https://127.0.0.1:{self._plane.port}",
            connector=aiohttp.TCPConnector(
                ssl=ssl.create_default_context(cafile=credentials.certificate), limit=0
            ),
            # An API server listens long before it serves. No request should wait for it here, unseen.
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
        )
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(credentials.certificate, credentials.key)
        self._runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port, ssl_context=tls).start()

    async def _shut_down(self) -> None:
        await self._runner.cleanup()
        leftovers = asyncio.all_tasks() - {asyncio.current_task()}
        for task in leftovers:
            task.cancel()
        await asyncio.gather(*leftovers, return_exceptions=True)
        await self._upstream.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await request.read()
        self.requests.append((request.method, request.path_qs))
        rule = next((rule for rule in self._rules if rule.catches(request)), None)
        if rule:
            rule.requests.append(request.path_qs)
            if rule.action == "answer":
                return web.json_response(_failure(rule.status, "Injected"), status=rule.status)
            if rule.action in ("hold", "lose"):
                await _until(lambda: rule.released)
            if rule.action == "lose":
                return _hang_up(request)
        headers = {name: request.headers[name] for name in FORWARDED_HEADERS if name in request.headers}
        try:
            async with self._upstream.request(
                request.method, request.rel_url, data=body, headers=headers
            ) as reply:
                if rule and rule.action == "drop-reply":
                    return _hang_up(request)
                if rule and rule.action == "hold-reply":
                    await _until(lambda: rule.released)
                if reply.ok and request.query.get("watch", "").lower() in ("1", "true"):
                    return await self._watch(request, reply)
                content = await reply.read()
                return web.Response(status=reply.status, body=content, content_type=reply.content_type)
        except (aiohttp.ClientError, OSError):
            return _hang_up(request)

    def _is_silent(self, watch: web.BaseRequest) -> bool:
        if self._paused is not None and re.search(self._paused, watch.path_qs):
            return True
        return any(rule.action == "lose" and not rule.released for rule in self._rules)

    async def _watch(self, request: web.BaseRequest, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": reply.content_type})

        async def deliver() -> None:
            partial = b""
            async for chunk in reply.content.iter_any():
                # Whole lines only, so that an injected error never lands inside an event.
                events, newline, partial = (partial + chunk).rpartition(b"\n")
                await _until(lambda: not self._is_silent(request))
                await response.write(events + newline)

        await response.prepare(request)
        delivery = asyncio.create_task(deliver())
        self._watches[delivery] = request
        try:
            await asyncio.wait([delivery])
        finally:
            del self._watches[delivery]
            delivery.cancel()  # it is still running if the proxy is being stopped
        if delivery.cancelled():
            expiry = {"type": "ERROR", "object": _failure(410, "Expired")}
            with contextlib.suppress(ConnectionError):
                await response.write(json.dumps(expiry).encode() + b"\n")
        else:
            delivery.result()
        return response


async def _until(condition: Callable[[], bool]) -> None:
    """Poll, which lets other threads steer the proxy by setting plain attributes."""
    while not condition():
        await asyncio.sleep(0.005)


def _hang_up(request: web.BaseRequest) -> web.Response:
    if request.transport:
        request.transport.abort()
    return web.Response()


def _failure(status: int, reason: str) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": status,
        "reason": reason,
        "message": f"the lab's proxy answered {status}",
    }
