"""The one way to the API server. `login` supplies the address and credentials; bodies stay raw JSON."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from multidict import CIMultiDict

from gpuslice.kube.clock import ClusterClock
from gpuslice.kube.login import proxy
from gpuslice.kube.login.identity import Bearer, Login, Server
from gpuslice.kube.login.kubeconfig import NoCredentials as NoCredentials

T = TypeVar("T")

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_MERGE_PATCH = "application/strategic-merge-patch+json"  # it leaves other conditions alone
JSON_PATCH = "application/json-patch+json"
_TIMEOUT_SECONDS = 10.0
_RETRIES = 10
_LONGEST_RETRY_AFTER = 60
_PAGE_SIZE = 2000
_SECONDS_PER_PAGE = 120.0


class FieldError(msgspec.Struct):
    """Why the API server refused one field of an object."""

    field: str = ""
    message: str = ""


class ApiError(Exception):
    """A call failed. `status` is None when no answer came."""

    def __init__(self, status: int | None, message: str, causes: Sequence[FieldError] = ()) -> None:
        super().__init__(f"the API server answered {status}: {message}" if status else message)
        self.status, self.message, self.causes = status, message, causes

    @property
    def may_have_landed(self) -> bool:
        return self.status is None or self.status == 408 or self.status >= 500

    @property
    def is_outage(self) -> bool:
        """The API server is away or overloaded, which says nothing about the call."""
        return self.may_have_landed or self.status == 429

    @property
    def is_refusal(self) -> bool:
        """The same call would get the same answer. A 401 can be an outage of whatever checks tokens."""
        return not self.is_outage and self.status not in (401, 409)


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Leave the block quietly if the API server gives one of these answers."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{quote(namespace, safe='')}/leases"


class Version(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")  # only a list has one


class Page(msgspec.Struct):
    metadata: Version
    items: list[msgspec.Raw] | None = None


@dataclass(eq=False)
class Api:
    _server: Server
    _identity: Login | Bearer
    _session: aiohttp.ClientSession
    _encoding: str
    _retries: int
    clock: ClusterClock

    def with_token(self, token: str) -> "Api":
        """The same server, as the token's owner: without our client certificate or impersonation."""
        return replace(self, _identity=Bearer(self._server, token))

    async def get(self, path: str, kind: type[T]) -> T | None:
        """Read one object; None if it does not exist."""
        with ignoring(404):
            return msgspec.json.decode(await self.call("GET", path), type=kind)
        return None

    async def items(self, path: str, kind: type[T], **params: str) -> list[T]:
        decode = msgspec.json.Decoder(kind).decode
        return [decode(item) async for page in self.pages(path, params) for item in page.items or ()]

    async def pages(self, path: str, params: Mapping[str, str]) -> AsyncIterator[Page]:
        """List in pages. The API server prepares each while the caller works on the one before."""

        def fetch(**more: str) -> asyncio.Task[bytes]:
            query = {**params, "limit": str(_PAGE_SIZE), **more}
            return asyncio.create_task(self.call("GET", path, params=query, timeout=_SECONDS_PER_PAGE))

        coming = fetch()
        try:
            while True:
                page = msgspec.json.decode(await coming, type=Page)
                if page.metadata.next_page:
                    coming = fetch(**{"continue": page.metadata.next_page})
                yield page
                if not page.metadata.next_page:
                    return
        finally:
            coming.cancel()

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        timeout: float = _TIMEOUT_SECONDS,
    ) -> bytes:
        async with self._open(method, path, body, params, content_type, call_seconds=timeout) as response:
            return await response.read()

    async def patch(self, path: str, body: object) -> None:
        await self.call("PATCH", path, body, content_type=MERGE_PATCH)

    async def lines(self, path: str, params: Mapping[str, str], timeout: float) -> AsyncIterator[list[bytes]]:
        """Stream a watch. Lines that arrive together are given together, and none when it opens."""
        async with self._open("GET", path, None, params, stream_seconds=timeout) as response:
            yield []
            partial = b""
            # Small reads keep a backlog of events from holding up the other tasks.
            async for chunk in response.content.iter_chunked(2**16):
                *lines, partial = (partial + chunk).split(b"\n")
                yield lines

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        body: object,
        params: Mapping[str, str] | None,
        content_type: str = "application/json",
        *,
        call_seconds: float | None = None,
        stream_seconds: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """aiohttp's timer swallows a cancellation that comes as it expires, so calls use asyncio's.

        A stream cannot, since that timer would interrupt whatever its reader does between lines.
        """
        headers = {
            "Accept": "application/json",
            "Accept-Encoding": self._encoding,
            "Content-Type": content_type,
        }
        try:
            for attempt in itertools.count():
                credentials = await self._identity.credentials()
                sent_at = time.monotonic()
                request = self._session.request(
                    method,
                    f"{self._server.address}{path}",
                    data=None if body is None else msgspec.json.encode(body),
                    params=params,
                    headers=CIMultiDict([*headers.items(), *credentials.headers]),
                    timeout=aiohttp.ClientTimeout(total=stream_seconds),
                    ssl=credentials.tls,
                    server_hostname=self._server.tls_name,
                )
                async with asyncio.timeout(call_seconds), request as response:
                    self.clock.hear(response.headers.get("Date"), sent_at)
                    if response.status < 300:
                        yield response
                        return
                    if response.status == 401:
                        self._identity.refused()
                    if attempt == self._retries or (pause := _retry_after(response)) is None:
                        raise _error(response.status, await response.read())
                await asyncio.sleep(pause)
        except NoCredentials as error:
            raise ApiError(None, f"cannot log in again: {error}") from error
        except aiohttp.ClientHttpProxyError as error:  # its text has the proxy's password
            raise ApiError(None, f"the proxy before the API server answered {error.status}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(None, f"no answer from the API server: {str(error) or 'timed out'}") from error


def _retry_after(response: aiohttp.ClientResponse) -> int | None:
    """The API server asks for this while it is overloaded, or fills its caches after a restart."""
    seconds = response.headers.get("Retry-After", "")
    if (response.status == 429 or response.status >= 500) and seconds.isdecimal():
        return min(int(seconds[:9]), _LONGEST_RETRY_AFTER)
    return None


@contextlib.asynccontextmanager
async def connect(
    kubeconfig: Path | Sequence[Path] | None,
    context: str | None = None,
    *,
    compress: bool = False,
    patient: bool = False,
    clock: ClusterClock | None = None,
) -> AsyncIterator[Api]:
    """Connect with one or several kubeconfigs or, with None, as the pod's service account.

    A `patient` call is repeated when the server asks for that. The services have deadlines and loops instead.
    """
    login = Login([kubeconfig] if isinstance(kubeconfig, Path) else kubeconfig or (), context)
    await login.credentials()
    server = login.server
    # Inside a cluster, or on one machine, compression would cost more CPU than it saves.
    compress = compress and server.url.host != "127.0.0.1" and not server.cluster.disable_compression
    async with proxy.session(server.proxy) as session:
        encoding, retries = "gzip" if compress else "identity", _RETRIES if patient else 0
        yield Api(server, login, session, encoding, retries, clock or ClusterClock())


class _Details(msgspec.Struct):
    causes: list[FieldError] = []


class _Status(msgspec.Struct):
    message: str
    details: _Details | None = None


def _error(status: int, body: bytes) -> ApiError:
    try:
        answer = msgspec.json.decode(body, type=_Status)
    except msgspec.DecodeError:
        return ApiError(status, body[:200].decode(errors="replace").strip())
    return ApiError(status, answer.message, answer.details.causes if answer.details else ())
