"""The means by which a chaos run skews a clock and cuts a network."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import pytest

from gpuslice.lab.chaos import clocks
from gpuslice.lab.proxies.link import Link
from gpuslice.lab.waiting import wait_for

TELLS_THE_TIME = """
import sys, time
from datetime import datetime
for _ in sys.stdin:
    print(time.time(), time.time_ns() / 1e9, datetime.now().timestamp(), flush=True)
"""


def test_a_running_program_s_clocks_jump_with_its_skew(tmp_path):
    skew, env = clocks.Skew(tmp_path / "a.kubeconfig"), os.environ | clocks.environment(tmp_path / "site")
    command = [sys.executable, "-c", TELLS_THE_TIME, "--kubeconfig", tmp_path / "a.kubeconfig"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    ) as child:
        for seconds in (0, 600, -600):
            skew.seconds.value, before = seconds, time.time()
            print(file=child.stdin, flush=True)
            told = [float(each) - seconds for each in child.stdout.readline().split()]
            assert [before <= each <= time.time() for each in told] == [True] * 3


@pytest.fixture
def ends():
    """A link, and the two ends of a connection over it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        stack.callback((link := Link(0, listener.getsockname()[1])).stop)
        client = stack.enter_context(socket.create_connection(link.server_address))
        yield link, client, stack.enter_context(listener.accept()[0])


def test_what_is_sent_over_a_cut_link_arrives_once_it_is_whole(ends):
    link, client, server = ends
    with link.cut(resets=False):
        client.sendall(b"late")
        wait_for(lambda: link.stopped, "the link to stop the bytes")
        with pytest.raises(BlockingIOError):
            server.recv(4, socket.MSG_DONTWAIT)
    assert server.recv(4) == b"late"


def test_a_cut_that_resets_loses_what_is_sent(ends):
    link, client, server = ends
    with link.cut(resets=True):
        client.sendall(b"lost")
        assert server.recv(4) == b""
