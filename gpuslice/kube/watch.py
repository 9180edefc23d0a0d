"""Follows one kind of object: list, watch from that version, and start over when it expires."""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, TypeVar

import msgspec

from gpuslice.kube.api import Api, ApiError, Page, Version, ignoring
from gpuslice.kube.records import Object
from gpuslice.kube.retry import until_done

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Object)

_OBJECTS_PER_TURN = 50  # of a listing, so that a page does not hold up a scheduler's call
_WATCH_SECONDS = (180, 300)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_LONGEST_PAUSE_AFTER_A_LISTING = 30.0  # which costs the API server far more than a call that fails
_SECONDS_BETWEEN_LOOKS_FOR_A_CRD = 2.0
_STALLED_SECONDS = 2.0


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    code: int = 500
    message: str = "the watch ended with an error"


class _Versioned(msgspec.Struct):
    metadata: Version


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_versioned = msgspec.json.Decoder(_Versioned).decode


@dataclass(kw_only=True)
class Watch(Generic[T]):
    """Events may repeat, and any number may be replaced by a new listing, so handlers must be idempotent."""

    path: str
    kind: type[T]
    put: Callable[[T], None] = lambda _item: None
    drop: Callable[[str], None] = lambda _key: None
    keep_only: Callable[[Set[str]], None] = lambda _keys: None  # called with the keys of a complete listing
    after_batch: Callable[[], None] = lambda: None
    selector: str = ""
    only_lists_select: bool = False  # so `put` also sees the change that takes an object out of the selection
    optional: bool = False  # a CRD that is not installed has no objects
    listed: asyncio.Event = field(default_factory=asyncio.Event)
    forbidden: bool = False  # it cannot watch, for lack of rights
    failing: bool = False  # its last try ended in an error, and no watch has opened since
    _version: str = ""  # where the watch resumes; empty when a listing is needed
    _patience: asyncio.Timeout | None = None  # at its end, the watch or its pause gives way to a listing

    async def run(self, api: Api) -> NoReturn:
        """Only a watch that lasts ends the back-off. Where none does, this comes to list at a slow pace."""
        pause = _FIRST_PAUSE
        while True:
            longest, opened_at = _LONGEST_PAUSE, math.inf
            try:
                if self.forbidden or not self._version:
                    await self.list_once(api)
                    if not self._version:
                        self.failing = False
                        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS_FOR_A_CRD)
                        continue
                    longest = _LONGEST_PAUSE_AFTER_A_LISTING
                opened_at = time.monotonic()
                await self._unless_stalled(self._watch(api))
            except (ApiError, msgspec.DecodeError) as error:
                status = error.status if isinstance(error, ApiError) else None
                self.forbidden, self.failing = status == 403, status not in (404, 410)
                if status in (404, 410) or isinstance(error, msgspec.DecodeError):
                    self._version = ""
                if status != 410 or pause >= _LONGEST_PAUSE:  # versions expire routinely, but not every time
                    log.warning("watch of %s failed, and will be retried: %s", self.path, error)
            has_lasted = time.monotonic() > opened_at + _LONGEST_PAUSE
            pause = _FIRST_PAUSE if has_lasted else min(pause * 2, longest)
            await self._unless_stalled(asyncio.sleep(pause * random.uniform(0.5, 1)))

    async def list_once(self, api: Api) -> None:
        """For a caller that wants failures raised, not retried. `run` carries on from this listing."""
        decode = msgspec.json.Decoder(self.kind).decode
        keys, version = set(), ""
        async for page in self.pages(api):
            version = page.metadata.resource_version
            for count, item in enumerate(map(decode, page.items or ())):
                keys.add(item.key)
                self.put(item)
                if count % _OBJECTS_PER_TURN == 0:
                    await asyncio.sleep(0)
        self.keep_only(keys)
        self.after_batch()
        self.listed.set()
        self._version = version

    async def catch_up(self, api: Api) -> None:
        """Return once the handlers have had every object as it is now, or as it is later.

        A watch cannot be asked whether it is up to date, and on an idle cluster it says nothing. So this
        reads a listing beside it. The first event that is as new as the listing settles the matter, and
        failing that, the listing's newest object does. A deletion may still be on its way.
        """

        async def compare_with_a_listing() -> None:
            newest = 0
            async for page in self.pages(api):
                if self._has_reached(int(page.metadata.resource_version)):
                    return
                for item in map(_decode_versioned, page.items or ()):
                    newest = max(newest, int(item.metadata.resource_version))
            await self._reach(newest)

        await until_done(compare_with_a_listing)

    def _has_reached(self, version: int) -> bool:
        return int(self._version or 0) >= version

    async def _reach(self, version: int) -> None:
        seen, since = self._version, time.monotonic()
        while not self._has_reached(version):
            now = time.monotonic()
            if self._version != seen:
                seen, since = self._version, now
            elif now > since + _STALLED_SECONDS and self._patience and not self._patience.expired():
                self._patience.reschedule(0)
                since = now
            await asyncio.sleep(0.01)

    async def _unless_stalled(self, waiting: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(None) as self._patience:
                await waiting
        except TimeoutError:
            log.warning("watch of %s has stalled, so it starts over", self.path)
            self._version = ""
        finally:
            self._patience = None

    async def pages(self, api: Api) -> AsyncIterator[Page]:
        with ignoring(404) if self.optional else contextlib.nullcontext():
            async for page in api.pages(self.path, self._params()):
                yield page

    async def _watch(self, api: Api) -> None:
        decode = msgspec.json.Decoder(self.kind).decode
        seconds = random.randint(*_WATCH_SECONDS)
        params = self._params(
            watch="true",
            allowWatchBookmarks="true",
            resourceVersion=self._version,
            timeoutSeconds=str(seconds),
        )
        async for lines in api.lines(self.path, params, timeout=seconds + 15):
            self.forbidden = self.failing = False
            for line in filter(None, lines):
                event = _decode_event(line)
                if event.type == "ERROR":
                    failure = msgspec.json.decode(event.object, type=_Failure)
                    if failure.code != 429:  # the fault may lie in this version, or in the event after it
                        self._version = ""
                    raise ApiError(failure.code, failure.message)
                # A bookmark has null for lists that every real object has.
                if event.type == "BOOKMARK":
                    self._version = msgspec.json.decode(event.object, type=Object).metadata.resource_version
                    continue
                item = decode(event.object)
                if event.type == "DELETED":
                    self.drop(item.key)
                else:
                    self.put(item)
                self._version = item.metadata.resource_version
            self.after_batch()
            await asyncio.sleep(0)  # buffered data is read without yielding to other tasks

    def _params(self, **params: str) -> Mapping[str, str]:
        selects = self.selector and not (self.only_lists_select and "watch" in params)
        return {**params, "fieldSelector": self.selector} if selects else params


def watch_one(
    path: str, name: str, kind: type[T], see: Callable[[T | None], None], **options: Any
) -> Watch[T]:
    """`see` is given None when the object does not exist."""
    return Watch(
        path=path,
        kind=kind,
        selector=f"metadata.name={name}",  # RBAC grants a listing or a watch of one named object only with it
        put=see,
        drop=lambda _name: see(None),
        keep_only=lambda names: None if names else see(None),
        **options,
    )
