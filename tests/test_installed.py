"""gpuslice as a user gets it: installed with only its declared dependencies, outside the checkout.

The image is built and run by tests/install.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.conftest import require_node_level

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.long

PIP = (sys.executable, "-m", "pip")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_tree(source, target):
    shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))


@pytest.fixture(scope="module", autouse=True)
def without_an_index():
    """Reading an index takes pip longer than all the rest, and `make` keeps what it has downloaded."""
    with pytest.MonkeyPatch.context() as patch:
        if (wheels := Path(sys.prefix, "wheels")).is_dir():
            patch.setenv("PIP_NO_INDEX", "1")
            patch.setenv("PIP_FIND_LINKS", wheels.as_uri())
        yield


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("installed")


@pytest.fixture(scope="module")
def commands(scratch):
    """The commands of a plain install. Of what it was built from, only the wheel is kept."""
    copy_tree(ROOT, source := scratch / "src")
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", scratch / "wheels", source)
    shutil.rmtree(source)
    run(sys.executable, "-m", "venv", "--without-pip", scratch / "venv")
    python = scratch / "venv/bin/python"
    run(*PIP, "--python", python, "install", "--no-compile", *scratch.glob("wheels/*.whl"))
    return python.parent


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_command_is_installed_with_what_it_needs(commands):
    for service in "gpuslice-extender", "gpuslice-enforcer":
        assert "--listen" in run(commands / service, "--help")
    assert run(commands / "kubectl-gpuslice", "--version").startswith("gpuslice 0.")
    assert "latency-sensitive:" in run(commands / "gpuslice", "qualify", "--print-thresholds")


def files_of(folder):
    [wheel] = folder.glob("gpuslice-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return {entry.filename: entry.CRC for entry in archive.infolist()}


def test_an_sdist_and_a_git_url_give_the_same_package_and_its_extras_resolve(commands, scratch, tmp_path):
    copy_tree(ROOT, source := tmp_path / "source")
    identity = ["-c", "user.name=test", "-c", "user.email=test@gpuslice.test", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run("git", *identity, *arguments, cwd=source)
    # `commands` has shown that the declared build backend is enough, so these use the installed one.
    options = ["--no-deps", "--no-cache-dir", "--no-build-isolation"]
    run(*PIP, "wheel", *options, "--wheel-dir=git", f"git+file://{source}")
    # This wheel comes by way of the sdist.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir=sdist", source)
    assert files_of(tmp_path / "git") == files_of(tmp_path / "sdist") == files_of(scratch / "wheels")

    [wheel] = tmp_path.glob("sdist/*.whl")
    run(*PIP, "--python", commands / "python", "install", "--dry-run", f"{wheel}[all]")


def assert_shows_placement(output):
    assert re.search(r"GPU \d \|.*\n +12Gi of 40Gi free; time-slicing; .*inference 10Gi", output)
    assert re.search(r"16Gi of 40Gi free; sm-sharing; speech 12Gi, vision 12Gi", output)
    assert re.search(r"fine-tune is Pending: .*asked for 0.5 of a GPU.*not enough free GPU memory", output)
    assert "fine-tune 20Gi" in output
    assert 'gpu-fraction: "50%" must be a number above 0 and below 1' in output
    assert re.search(r"annotate pod inference .*\n.*\n.*inference 20Gi", output)
    assert len(re.findall(r"worker-\d is Pending: .*no room yet for all 2 pods of its group", output)) == 2
    assert re.search(r"delete pod embeddings.*\n.*\n.*worker-0 8Gi, worker-1 8Gi", output)
    assert "Stand-in:" in output


def test_the_whole_demo_runs(commands):
    require_node_level()
    output = run(commands / "gpuslice", "demo")
    assert_shows_placement(output)
    assert re.search(r"out of memory: 512 MiB refused\n.*exec inference.*\n +allocated 1024 MiB", output)
    assert re.search(
        r"out of memory: 8192 MiB refused\n.*inference 20Gi.*allocated 8192 MiB", output, re.DOTALL
    )
    assert "in progress" not in output
    assert "Left out" not in output


def test_a_kept_demo_runs_without_root(commands):
    not_root = ["unshare", "--user", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    with subprocess.Popen(
        [*not_root, commands / "gpuslice", "demo", "--keep"], stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            output = ""
            while "--force deletes them" not in output:
                output += (line := demo.stdout.readline())
                assert line, output
            assert_shows_placement(output)
            assert "Left out: running containers and enforcing their limits" in output
            exports = "\n".join(re.findall("export .*", output))
            assert "pod/inference" in run("sh", "-c", f"{exports}\nkubectl get pods -o name")
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 0
        finally:
            demo.kill()
    assert not Path(re.search("KUBECONFIG=(.*)", output)[1]).exists()
