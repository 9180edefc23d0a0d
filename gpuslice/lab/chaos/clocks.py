"""Skews the wall clock of one service, from outside it. The machine's clock is never touched.

Python runs a `sitecustomize.py` on its path in every program. A run puts a copy of this file there, so it
imports only the standard library. A program has a clock of its own if its kubeconfig has a file beside it.
"""

import ctypes
import datetime
import mmap
import os
import sys
import time
from pathlib import Path
from typing import Self

CLOCK_SECONDS = 2  # that the manual lets a service's time differ from the API server's


class Skew:
    """Seconds that a program's clock is ahead. The file is mapped, so every change is a jump."""

    def __init__(self, kubeconfig: Path) -> None:
        with _file_beside(kubeconfig).open("a+b") as file:
            file.truncate(ctypes.sizeof(ctypes.c_double))
            self.seconds = ctypes.c_double.from_buffer(mmap.mmap(file.fileno(), 0))


def environment(folder: Path, planted: str = "") -> dict[str, str]:
    """What makes a Python program follow its Skew. It also runs the `planted` code first."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(Path(__file__).read_text() + planted)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def _file_beside(kubeconfig: Path) -> Path:
    return kubeconfig.with_suffix(".skew")


def _follow(skew: Skew) -> None:
    true_time, true_ns, true_datetime = time.time, time.time_ns, datetime.datetime

    def skewed_time() -> float:
        """gRPC hands its deadlines to compiled code, which reads the true clock."""
        is_for_grpc = sys._getframe(1).f_globals.get("__name__", "").startswith("grpc")
        return true_time() + (0 if is_for_grpc else skew.seconds.value)

    class Lenient(type):
        def __instancecheck__(cls, instance: object) -> bool:
            """Compiled code goes on making the true kind."""
            return isinstance(instance, true_datetime)

    class Skewed(datetime.datetime, metaclass=Lenient):
        @classmethod
        def now(cls, tz: datetime.tzinfo | None = None) -> Self:
            return cls.fromtimestamp(time.time(), tz)

    vars(time).update(time_ns=lambda: true_ns() + round(skew.seconds.value * 1e9), time=skewed_time)
    vars(datetime).update(datetime=Skewed)


if __name__ == "sitecustomize" and "--kubeconfig" in sys.orig_argv[:-1]:
    _kubeconfig = Path(sys.orig_argv[sys.orig_argv.index("--kubeconfig") + 1])
    if _file_beside(_kubeconfig).exists():
        _follow(Skew(_kubeconfig))
