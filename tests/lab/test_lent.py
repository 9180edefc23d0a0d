from gpuslice.lab.cluster import API_SERVICE, POLICY_GROUP
from gpuslice.lab.controlplane.services import add_webhook, admission
from gpuslice.lab.waiting import wait_for

NAMESPACES = "/api/v1/namespaces"


def test_a_lab_that_was_lent_comes_back_as_new(workers_lab):
    lab = workers_lab

    def namespaces():
        return {each["metadata"]["name"]: each["metadata"]["labels"] for each in lab.api.items(NAMESPACES)}

    before = namespaces()
    with lab.lent():
        lab.install_crd()
        lab.add_node("n")
        lab.api.create(NAMESPACES, {"metadata": {"name": "extra"}})
        lab.api.patch(f"{NAMESPACES}/default", {"metadata": {"labels": {"changed": "yes"}}})
        add_webhook(
            lab.plane,
            lab.plane.credentials.certificate.read_bytes(),
            f"https://127.0.0.1:{lab.workspace.free_port()}",
        )
        wait_for(lambda: admission(lab.plane) == "refused", "the webhook to be called")

    assert namespaces() == before
    assert lab.api.find(API_SERVICE)
    assert (lab.api.items("/api/v1/nodes"), lab.api.find(POLICY_GROUP)) == ([], None)
    assert admission(lab.plane) == "untouched"
