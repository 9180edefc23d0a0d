"""Which container the keys that name none describe, whatever meshes and workflow engines have added."""

from collections.abc import Mapping, Sequence

from gpuslice.core.request import keys
from gpuslice.core.request.types import Container

# Containers that are added to other people's pods, some of them ahead of the author's own.
HELPERS = frozenset(
    {
        *("istio-proxy", "linkerd-proxy", "linkerd-debug", "kuma-sidecar", "daprd"),  # meshes
        *("envoy", "envoy-sidecar", "consul-dataplane", "consul-sidecar"),
        *("vault-agent", "oauth-proxy", "oauth2-proxy", "kube-rbac-proxy", "cloud-sql-proxy"),  # access
        *("gke-gcsfuse-sidecar", "fluid-fuse", "git-sync"),  # storage
        *("otc-container", "jaeger-agent", "fluent-bit", "fluentbit", "datadog-agent-injected"),  # telemetry
        "queue-proxy",  # Knative and KServe
        "wait",  # Argo Workflows and Kubeflow Pipelines
        "airflow-xcom-sidecar",
        "metrics-logger-and-collector",  # Katib
        "autoscaler",  # KubeRay
        "jnlp",  # Jenkins
        "helper",  # GitLab Runner
    }
)


def candidates(annotations: Mapping[str, str], containers: Sequence[Container]) -> list[str]:
    """For a pod that does not name its target. The first is taken, which is a guess if there are others."""
    parts = (keys.split_container_key(key) for key in annotations if key.startswith("nvidia.com/"))
    named = {each[1] for each in parts if each}
    if len(named) == 1:
        return list(named)
    regular = [container for container in containers if container.regular] or containers[:1]
    with_gpus = [c for c in regular if c.gpu_resource not in (None, "0") and c.name not in named]
    return [c.name for c in with_gpus or [c for c in regular if c.name not in HELPERS] or regular]


def bound_target(
    annotations: Mapping[str, str], containers: Sequence[Container], sliced: Sequence[str]
) -> str:
    """For a pod on a node. `sliced` names its containers that have an assignment."""
    if named := annotations.get(keys.TARGET):
        return named
    return sliced[0] if len(sliced) == 1 else candidates(annotations, containers)[0]
