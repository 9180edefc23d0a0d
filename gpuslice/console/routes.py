"""The console's routes. Reads are cut down to the reader's scope, and writes use their own credentials."""

import asyncio
import contextlib
import importlib.resources
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from gpuslice.console import guard, moves, policy_edits
from gpuslice.console.follow import in_plain_words
from gpuslice.console.live import Live
from gpuslice.console.past import Past
from gpuslice.console.people import ASK_FOR_MOVES, CHANGE_POLICY, CORDON, READ_POLICY, Person
from gpuslice.console.policy_edits import Edit, Refused
from gpuslice.console.scope import narrow_preview
from gpuslice.core.policy.spec import Policy
from gpuslice.fleet.cordon import LONGEST_REASON, set_cordon
from gpuslice.fleet.measurements import measure
from gpuslice.fleet.resize import read_mib, resize
from gpuslice.fleet.view import View
from gpuslice.kube.api import ApiError
from gpuslice.preview.compare import preview_policy
from gpuslice.terminal.errors import Failure

T = TypeVar("T")

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_MOST_NODES_MEASURED = 25
_LONGEST_HEADER = 2**15  # a token that lists many groups, or a proxy's cookies
_SECONDS_FOR_A_RESIZE = 5  # after which it stays requested, and the slice's row follows it
_Name = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9][-a-z0-9.]*\Z")]


class Cordon(View):
    node: _Name
    gpu: str
    reason: Annotated[str, msgspec.Meta(max_length=LONGEST_REASON)] | None  # None lifts it


class Resize(View):
    namespace: _Name
    pod: _Name
    size: str
    container: str | None = None


@dataclass(frozen=True)
class Settings:
    install_namespace: str
    title: str
    allows_edits: bool
    past: Past | None


@dataclass(frozen=True)
class Console:
    live: Live
    identify: Callable[[web.Request], Awaitable[Person]]
    settings: Settings
    _copying: asyncio.Lock = field(default_factory=asyncio.Lock)  # previews and plans copy the ledger

    def application(self, *middlewares: Middleware) -> web.Application:
        app = web.Application(
            middlewares=[*middlewares, guard.only_our_own_page, _explaining_errors],
            handler_args={"max_field_size": _LONGEST_HEADER},
        )
        app.on_response_prepare.append(guard.add_headers)
        app.add_routes(
            [
                web.get("/healthz", _healthy),
                web.get("/me", self._as_json(self._me)),
                web.get("/updates", self._updates, allow_head=False),
                web.get("/usage", self._as_json(self._usage)),
                web.get("/usage/{node}", self._as_json(self._usage)),
                web.get("/history", self._as_json(self._history)),
                web.get("/policy", self._as_json(self._policy)),
                web.post("/policy/preview", self._as_json(self._preview)),
                web.put("/policy", self._as_json(self._save, writes=True)),
                web.post("/cordon", self._as_json(self._cordon, writes=True)),
                web.post("/resize", self._as_json(self._resize, writes=True)),
                web.get("/defrag", self._as_json(self._plan)),
                web.post("/defrag", self._move),
                *_files(),
            ]
        )
        return app

    def _as_json(
        self, answer: Callable[[web.Request, Person], Awaitable[object]], *, writes: bool = False
    ) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            return _json(await answer(request, await (self._writer if writes else self.identify)(request)))

        return handle

    async def _writer(self, request: web.Request) -> Person:
        person = await self.identify(request)
        if not self.settings.allows_edits:
            raise ApiError(403, "This page was started read-only")
        return person

    async def _me(self, _request: web.Request, person: Person) -> object:
        person.forget()  # so that a reload shows a new right at once
        move = ASK_FOR_MOVES._replace(namespace=self.settings.install_namespace)
        allowed = await person.among([READ_POLICY, CHANGE_POLICY, CORDON, move])
        return {
            "name": person.name,
            "title": self.settings.title,
            "readsPolicy": READ_POLICY in allowed,
            "savesPolicy": self.settings.allows_edits and CHANGE_POLICY in allowed,
            "cordons": self.settings.allows_edits and CORDON in allowed,
            "moves": self.settings.allows_edits and move in allowed,
            "allowsEdits": self.settings.allows_edits,
            "hasHistory": self.settings.past is not None,
        }

    async def _updates(self, request: web.Request) -> web.StreamResponse:
        person = await self.identify(request)
        await self.live.scope_of(person)  # while a token that has ended can still be answered with 401
        return await _stream(request, self.live.updates(person))

    async def _usage(self, request: web.Request, person: Person) -> object:
        nodes = {*request.query.getall("node", ()), *request.match_info.values()}
        if len(nodes) > _MOST_NODES_MEASURED:
            raise Failure(f"Ask for at most {_MOST_NODES_MEASURED} nodes at a time")
        scope, pods = await self.live.scope_of(person), self.live.source.pods.values()
        own = [pod for pod in pods if pod.spec.node_name in nodes and scope.has(pod.metadata.namespace)]
        try:
            return await measure(self.live.api, self.settings.install_namespace, own, self.live.fleet)
        except ApiError as error:
            raise ApiError(502, in_plain_words(error)) from error

    async def _history(self, request: web.Request, person: Person) -> object:
        if self.settings.past is None:
            raise ApiError(404, "This page was started without --prometheus")
        policy = self.live.fleet.policy if self.live.fleet else Policy()
        namespace = self.live.now().status.namespace or request.query.get("namespace", "")
        return await self.settings.past.period(person, policy, request.query.get("period", "7d"), namespace)

    async def _policy(self, _request: web.Request, person: Person) -> object:
        return {"stored": await policy_edits.read(person.api), "schema": policy_edits.SCHEMA}

    async def _preview(self, request: web.Request, person: Person) -> object:
        dry_run = self.settings.allows_edits and await person.may(CHANGE_POLICY)
        policy, commit = await policy_edits.try_out(person.api, await _body(request, Edit), dry_run=dry_run)
        if not self.live.fleet:
            return {"toCommit": commit, "effects": None}
        async with self._copying:
            effects = await preview_policy(person.api, self.live.fleet, policy)
        return {"toCommit": commit, "effects": narrow_preview(effects, await self.live.scope_of(person))}

    async def _save(self, request: web.Request, person: Person) -> object:
        return await policy_edits.save(person.api, await _body(request, Edit))

    async def _cordon(self, request: web.Request, person: Person) -> object:
        asked = await _body(request, Cordon)
        return await set_cordon(person.api, asked.node, asked.gpu, asked.reason, replace=False)

    async def _resize(self, request: web.Request, person: Person) -> object:
        asked = await _body(request, Resize)
        outcome = await resize(
            person.api,
            asked.namespace,
            asked.pod,
            asked.container,
            read_mib(asked.size),
            seconds=_SECONDS_FOR_A_RESIZE,
            on_news=lambda _: None,
        )
        return {"state": outcome.state, "sentence": outcome.sentence()}

    async def _plan(self, request: web.Request, person: Person) -> object:
        if not (self.live.fleet and (await self.live.scope_of(person)).has_fleet):
            raise ApiError(403, "A plan of moves takes the right to list the whole cluster's pods and nodes")
        async with self._copying:
            return await moves.plan(person.api, self.live.fleet, request.query.get("goal", ""))

    async def _move(self, request: web.Request) -> web.StreamResponse:
        person, asked = await self._writer(request), await _body(request, moves.Moves)
        return await _stream(request, moves.follow(person.api, self.settings.install_namespace, asked))


async def _healthy(_request: web.Request) -> web.Response:
    """Also with no API server, so that pages can say that they are out of date."""
    return web.Response(text="ok\n")


def _files() -> list[web.RouteDef]:
    def route(path: str, name: str, content: bytes) -> web.RouteDef:
        async def send(_request: web.Request) -> web.Response:
            return web.Response(body=content, content_type=_TYPES[PurePath(name).suffix], charset="utf-8")

        return web.get(path, send)

    page = importlib.resources.files("gpuslice.console") / "page"
    return [
        route("/" + file.name.removesuffix("index.html"), file.name, file.read_bytes())
        for file in page.iterdir()
        if PurePath(file.name).suffix in _TYPES
    ]


async def _stream(request: web.Request, events: AsyncGenerator[bytes, None]) -> web.StreamResponse:
    # Proxies pass this type on as it comes, and nginx needs the other header too.
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
    with contextlib.suppress(ConnectionError, ApiError):
        await response.prepare(request)
        async with contextlib.aclosing(events):
            async for event in events:
                # By the comment, each end notices that the other has gone.
                await response.write(b"data: %b\n\n" % event if event else b":\n\n")
    return response


async def _body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise Failure(f"The request cannot be read: {error}") from None


def _json(body: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(body), content_type="application/json")


@web.middleware
async def _explaining_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """What reaches here from the API server is its answer to the user's own credentials."""
    try:
        return await handler(request)
    except Refused as refused:
        return _json({"message": refused.fields[0].message, "fields": refused.fields}, refused.status)
    except ApiError as error:
        return _json(
            {"message": error.message if error.status else in_plain_words(error)}, error.status or 502
        )
    except Failure as failure:
        return _json({"message": str(failure)}, 400)
