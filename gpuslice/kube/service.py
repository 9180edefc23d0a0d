"""What both services need in order to run: logging, signals, periodic work and listening sockets."""

import asyncio
import contextlib
import functools
import logging
import signal
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import typer
import uvloop
from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest

from gpuslice.kube.api import ApiError, NoCredentials
from gpuslice.kube.retry import name_of, pause_after, raise_if_cancelled

log = logging.getLogger(__name__)

T = TypeVar("T")


class CannotStart(Exception):
    """A setting is wrong. The message says which, and how to fix it."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address_option(purpose: str) -> Any:
    return typer.Option(parser=parse_address, metavar="HOST:PORT", help=purpose)


def parse_address(text: str) -> Address:
    host, colon, port = text.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and int(port) < 2**16):
        raise typer.BadParameter(f"{text!r} is not HOST:PORT. Write it as 127.0.0.1:8888")
    return Address(host.strip("[]"), int(port))


def command(settings: Callable[..., T], main: Callable[[T], Coroutine[Any, Any, None]]) -> typer.Typer:
    """The command that runs `main` until SIGTERM or Ctrl-C. Its options are the fields of `settings`.

    If any task of `main` dies, the process does, so it gets restarted.
    """
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

    @app.command()
    @functools.wraps(settings, updated=())  # typer reads the dataclass's signature and docstring
    def start(**options: object) -> None:
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
        try:
            uvloop.run(_until_signalled(main(settings(**options))))
        except (CannotStart, NoCredentials) as error:
            sys.exit(f"error: {error}")

    return app


async def _until_signalled(main: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(main)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def termination() -> None:
    """Wait for SIGTERM, which from now on cancels nothing: the caller winds down. Ctrl-C still does."""
    received = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, received.set)
    await received.wait()


async def every(
    seconds: float,
    work: Callable[[], Awaitable[None]],
    sooner: asyncio.Event | None = None,
    *,
    only_if: Callable[[], bool] = lambda: True,
) -> NoReturn:
    """Repeat level-triggered work. A round that fails loses nothing, since the next one starts afresh.

    Work that the API server keeps refusing is tried less and less often, unless `sooner` brings news.
    """
    sooner, pause = sooner or asyncio.Event(), 0.0
    while True:
        sooner.clear()
        try:
            if only_if():
                await work()
            pause = 0
        except ApiError as error:
            raise_if_cancelled(error)
            log.warning("%s will be retried: %s", name_of(work), error)
            pause = pause_after(error, pause)
            await asyncio.sleep(1)
        except Exception as error:
            raise_if_cancelled(error)
            log.exception("%s failed, and will be retried", name_of(work))
            await asyncio.sleep(1)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(seconds, pause - 1)):
                await sooner.wait()


def probe_routes(
    not_ready: Callable[[], str | None],
    registry: CollectorRegistry,
    needs_restart: Callable[[], str | None] = lambda: None,
    more_metrics: Callable[[], AsyncIterator[str]] | None = None,
) -> list[web.RouteDef]:
    def verdict(reason: str | None) -> web.Response:
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")

    async def healthz(_request: web.Request) -> web.Response:
        return verdict(needs_restart())

    async def readyz(_request: web.Request) -> web.Response:
        return verdict(not_ready())

    async def metrics(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
        registered = generate_latest(registry)
        with contextlib.suppress(ConnectionError):  # Prometheus gave up
            await response.prepare(request)
            await response.write(registered)
            if more_metrics:
                async for text in more_metrics():
                    await response.write(text.encode())
        return response

    return [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)]


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, address: Address, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
    await runner.setup()
    try:
        try:
            # kube-scheduler opens a connection for each bind of a burst.
            await web.TCPSite(
                runner, address.host or None, address.port, ssl_context=tls, backlog=2048
            ).start()
        except OSError as error:
            raise CannotStart(
                f"cannot listen on {address}: {error.strerror}. Choose another address"
            ) from error
        log.info("listening on %s", address)
        yield
    finally:
        await runner.cleanup()
