"""Which of a cluster's objects stand for its workloads. tests/cluster/test_migrate.py lists real ones."""

import json

from gpuslice.files.documents import read_documents
from gpuslice.lint.inputs import Manifest
from gpuslice.migrate.cluster import once_each

MPI_JOB = {"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "name": "train"}
LAUNCHER = {"apiVersion": "batch/v1", "kind": "Job", "name": "launcher"}


def owned(kind, name, owner):
    metadata = {"name": name, "ownerReferences": [owner | {"controller": True}]}
    (document,) = read_documents(json.dumps({"metadata": metadata}).encode())
    return Manifest("", document, "", kind)


def test_an_operators_job_does_not_hide_its_pods():
    listed = [
        owned("Job", "launcher", MPI_JOB),
        owned("Pod", "launcher-x", LAUNCHER),
        owned("Pod", "worker-0", MPI_JOB),
        owned("Pod", "worker-1", MPI_JOB),
    ]
    assert [each.title for each in once_each(listed)] == ["Job/launcher", "Pod/worker-0"]
