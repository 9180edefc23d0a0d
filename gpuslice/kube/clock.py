"""Reads and writes times as the API server does. Inside, a time is seconds since the epoch."""

import time
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

_TOLERANCE_SECONDS = 1.0  # so that API servers whose clocks differ a little do not pull it to and fro


class ClusterClock:
    """The API server's time, which stamps every object. A node's own clock can be wrong, and can jump.

    It starts from the local time, runs with the monotonic clock, and is set by any reply that disproves it.
    """

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._heard: str | None = None

    def __call__(self) -> float:
        return time.monotonic() + self._offset

    def hear(self, date: str | None, sent_at: float) -> None:
        """`date` is a reply's Date header, in whole seconds. The call began at the monotonic `sent_at`."""
        if date == self._heard:
            return
        self._heard = date
        try:
            second = parsedate_to_datetime(date or "").timestamp()
        except ValueError:
            return
        least, most = second - time.monotonic(), second + 1 - sent_at
        if not least - _TOLERANCE_SECONDS <= self._offset <= most + _TOLERANCE_SECONDS:
            self._offset = min(max(self._offset, least), most)


def seconds_of(timestamp: str | None) -> float | None:
    try:
        return datetime.fromisoformat(timestamp or "").timestamp()
    except ValueError:
        return None


def stamp(seconds: float | None = None, timespec: str = "seconds") -> str:
    """Now, unless a time is given. A Lease takes only the `timespec` "microseconds"."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec=timespec).replace("+00:00", "Z")
