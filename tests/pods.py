"""Acting on pods and policy in the lab, and waiting for what becomes of them."""

import json
import urllib.error
import urllib.request

from gpuslice.lab.errors import ApiError
from gpuslice.lab.waiting import wait_for
from tests import builders

PODS = "/api/v1/namespaces/default/pods"
POLICIES = "/apis/gpuslice.dev/v1alpha1/sharingpolicies"
STRICT = "fieldValidation=Strict"  # as kubectl asks
RUNNING = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
MARKER = {"gpuslice.dev/slices": "1"}


class Pods:
    def __init__(self, lab, namespace="default"):
        self.lab = lab
        self.api = lab.api
        self.namespace = namespace
        self.path = f"/api/v1/namespaces/{namespace}/pods"

    def of(self, namespace):
        """The pods of another namespace, which is created if need be."""
        if not self.api.find(f"/api/v1/namespaces/{namespace}"):
            self.api.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
        return Pods(self.lab, namespace)

    def create(self, name, annotations=None, *args, **kwargs):
        labels, body = kwargs.pop("labels", {}), builders.pod(name, annotations, *args, **kwargs)
        body["metadata"] |= {"namespace": self.namespace, "labels": labels}
        return self.api.create(self.path, body)

    def place(self, name, annotations=None, *args, **kwargs):
        self.create(name, annotations, *args, **kwargs)
        return self.bound(name)

    def get(self, name):
        return self.api.get(f"{self.path}/{name}")

    def all_bound(self):
        return [pod for pod in self.api.items(self.path) if pod["spec"].get("nodeName")]

    def delete(self, name, grace=0):
        self.api.delete(f"{self.path}/{name}", grace)

    def until(self, name, test, what, timeout=30):
        try:
            return wait_for(lambda: test(self.get(name)), f"{name} {what}", timeout)
        except TimeoutError as error:
            raise AssertionError(f"{error}; its status is {self.get(name)['status']}") from None

    def bound(self, name):
        return self.until(name, lambda pod: pod["spec"].get("nodeName") and pod, "to be bound")

    def waits(self, name, because):
        def reason(pod):
            messages = [c.get("message", "") for c in pod["status"].get("conditions", ())]
            return not pod["spec"].get("nodeName") and next((m for m in messages if because in m), None)

        return self.until(name, reason, f"to wait because {because!r}")

    def phase(self, name, phase):
        return self.until(name, lambda pod: pod["status"]["phase"] == phase and pod, f"to be {phase}", 60)

    def refused(self, name, because):
        """Wait until the node has refused one of the pod's containers, and return the message."""

        def message(pod):
            statuses = pod["status"].get("containerStatuses", ())
            states = [state for s in statuses for key in ("state", "lastState") for state in s[key].values()]
            return next((s["message"] for s in states if because in s.get("message", "")), None)

        return self.until(name, message, f"to be refused because {because!r}", 60)

    def output(self, name, container="app", until="done"):
        """A container's lines of output, once it has printed `until`."""

        def lines(_pod):
            text = log_of(self.lab, name, container)
            return until in text and text.splitlines()

        return self.until(name, lines, f"to print {until!r}", 60)

    def events(self, name, reason):
        selector = f"involvedObject.name={name},reason={reason}"
        path = f"/api/v1/namespaces/{self.namespace}/events?fieldSelector={selector}"
        return [event["message"] for event in self.api.items(path)]

    def event(self, name, reason):
        return wait_for(lambda: self.events(name, reason), f"a {reason} Event on {name}")[0]

    def gone(self, name):
        wait_for(lambda: self.api.find(f"{self.path}/{name}") is None, f"{name} to be gone", 60)


def log_of(lab, pod, container="app", namespace="default"):
    """What `kubectl logs` prints, which is nothing until the container has started."""
    try:
        return lab.api.get(f"/api/v1/namespaces/{namespace}/pods/{pod}/log?container={container}")["message"]
    except ApiError:
        return ""


def workload_events(lab, selector):
    """About pods and nodes. The API server also writes Events about its own Service, when it likes."""
    events = lab.api.items(f"/api/v1/events?fieldSelector={selector}")
    return [each for each in events if each["involvedObject"]["kind"] in ("Pod", "Node")]


def deploy(lab, name, replicas, annotations=None, *args, **kwargs):
    spec = builders.pod(name, None, *args, **kwargs)["spec"]
    template = {"metadata": {"labels": {"app": name}, "annotations": annotations or {}}, "spec": spec}
    selector = {"matchLabels": {"app": name}}
    body = {
        "metadata": {"name": name},
        "spec": {"replicas": replicas, "selector": selector, "template": template},
    }
    lab.api.create("/apis/apps/v1/namespaces/default/deployments", body)


def gpus_of(pod, container="app"):
    return pod["metadata"]["annotations"][f"nvidia.com/container.{container}.gpus.devices"].split(",")


def whole(count):
    """The containers of a pod that takes whole GPUs from the device plugin."""
    script = "trap 'exit 0' TERM; gpu list; echo done; sleep 9999 & wait"
    return [builders.container("app", script, resources={"limits": {"nvidia.com/gpu": str(count)}})]


def pause_pods(lab, role):
    pods = lab.api.items(f"/api/v1/namespaces/gpuslice/pods?labelSelector=app.kubernetes.io/component={role}")
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def add_priority_class(lab, name, value, policy="PreemptLowerPriority"):
    """Returns the part of a pod's spec that names it, once admission knows it."""
    body = {"metadata": {"name": name}, "value": value, "preemptionPolicy": policy}
    lab.api.create("/apis/scheduling.k8s.io/v1/priorityclasses", body)
    spec = {"priorityClassName": name}
    wait_for(lambda: not refusal(lab, builders.pod("probe", **spec)), "admission to know the class")
    return spec


def policy_body(spec, name="default"):
    return {
        "apiVersion": "gpuslice.dev/v1alpha1",
        "kind": "SharingPolicy",
        "metadata": {"name": name},
        "spec": spec,
    }


def apply_policy(lab, spec, name="default", check=True):
    return lab.kubectl("apply", "-f", "-", input=json.dumps(policy_body(spec, name)), check=check)


def set_policy(lab, spec):
    """Apply a policy, and return its status once the extender has seen it."""
    if lab.api.find(f"{POLICIES}/default"):
        change = [{"op": "add", "path": "/spec", "value": spec}]
        lab.api.request("PATCH", f"{POLICIES}/default?{STRICT}", change, "application/json-patch+json")
    else:
        lab.api.create(f"{POLICIES}?{STRICT}", policy_body(spec))

    def status():
        policy = lab.api.get(f"{POLICIES}/default")
        seen = policy.get("status", {}).get("observedGeneration") == policy["metadata"]["generation"]
        return seen and policy["status"]

    return wait_for(status, "the extender to see the policy")


def call(url, body=None):
    """One HTTP call to a service. Returns the status, and the reply as JSON where it is that."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, data, timeout=30)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        text = reply.read().decode()
        return reply.status, json.loads(text) if "json" in reply.headers["Content-Type"] else text


def filter_call(extender, body, names):
    return call(f"{extender.url}/filter", {"Pod": body, "Nodes": None, "NodeNames": names})[1]


def bind_call(extender, body, node):
    """Returns the error, which is empty on success."""
    meta = body["metadata"]
    arguments = {
        "PodName": meta["name"],
        "PodNamespace": meta["namespace"],
        "PodUID": meta["uid"],
        "Node": node,
    }
    return call(f"{extender.url}/bind", arguments)[1]["Error"]


def wait_until_refused(extender, annotations, node, because):
    """Probe with a pod that does not exist. A last call with no request withdraws any trace of it."""

    def probe(annotations):
        body = builders.pod("probe", annotations)
        body["metadata"]["uid"] = "probe"
        return filter_call(extender, body, [node])["FailedAndUnresolvableNodes"].get(node, "")

    def refused():
        reason, _ = probe(annotations), probe({})
        return because in reason

    wait_for(refused, f"the extender to refuse {node} because {because!r}")


def wait_until_seen(extender, *nodes):
    for node in nodes:
        wait_until_refused(extender, builders.sized(app="1Pi"), node.name, "even when empty")


def refusal(lab, body):
    try:
        lab.api.create(f"{PODS}?dryRun=All", body)
    except ApiError as error:
        return error.message
    return ""
