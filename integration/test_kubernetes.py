"""The PyTorchJob recipes, with no cluster: against Kubeflow's own models, and as two pods' commands on loopback."""

import json
import re
import shutil

import psutil
import pytest
import yaml
from kubeflow.training import models

from integration.support.network import JOBS, RECIPES, private_network
from integration.support.reports import code_at, findings_of, steps_by_attempt
from tests.support.processes import report, wait_until

SHARED, S3 = "pytorchjob-shared-volume.yaml", "pytorchjob-s3.yaml"
NAME = "train-x7k2p"
PODS = {f"{NAME}-master-0": "Master", f"{NAME}-worker-0": "Worker"}
LABELS = {"metadata.labels['training.kubeflow.org/job-name']": NAME}
BUCKET = "recordings"
ENDPOINT = {"AWS_ENDPOINT_URL": "http://127.0.0.1:5000"}
# Kubernetes takes a number for a quantity too.
PLAIN_TYPES = {"str": str, "int": int, "bool": bool, "quantity": str | int}


def manifest(recipe):
    return yaml.safe_load((RECIPES / recipe).read_text())


def build(value, kind):
    """As the model of that name. Unlike the client's own reader, this refuses unknown fields and wrong types."""
    if kind in PLAIN_TYPES:
        assert isinstance(value, PLAIN_TYPES[kind]), f"{value!r} is no {kind}"
        return value
    if element := re.fullmatch(r"list\[(.+)\]", kind):
        assert isinstance(value, list), f"{value!r} is no list"
        return [build(item, element[1]) for item in value]
    if element := re.fullmatch(r"dict[(\[]str, (.+)[)\]]", kind):
        return {key: build(item, element[1]) for key, item in value.items()}
    model = getattr(models, kind)
    names = {key: name for name, key in model.attribute_map.items()}
    assert value.keys() <= names.keys(), f"{kind} has no {value.keys() - names.keys()}"
    types = model.openapi_types
    if kind == "V1ResourceRequirements":
        types = types | {"limits": "dict(str, quantity)"}
    return model(**{names[key]: build(item, types[names[key]]) for key, item in value.items()})


@pytest.mark.parametrize("recipe", [SHARED, S3])
def test_the_manifest_fits_kubeflows_schema(recipe):
    job = build(manifest(recipe), "KubeflowOrgV1PyTorchJob")
    assert (job.api_version, job.kind) == ("kubeflow.org/v1", "PyTorchJob")
    assert job.spec.pytorch_replica_specs.keys() == {"Master", "Worker"}
    for replicas in job.spec.pytorch_replica_specs.values():
        pod = replicas.template.spec
        assert [container.name for container in pod.containers] == ["pytorch"]  # the operator refuses another name
        for container in [*pod.containers, *(pod.init_containers or [])]:
            assert {mount.name for mount in container.volume_mounts} <= {volume.name for volume in pod.volumes}


def test_the_schema_refuses_a_misspelt_field():
    text = (RECIPES / SHARED).read_text().replace("claimName", "claim")
    with pytest.raises(AssertionError, match=r"has no .'claim'"):
        build(yaml.safe_load(text), "KubeflowOrgV1PyTorchJob")


def operators_variables(rank):
    """Those of release 1.9 of the operator, with one rank in each pod."""
    shared = {"MASTER_ADDR": next(iter(PODS)), "MASTER_PORT": "23456"}
    for_torchrun = shared | {"NODE_RANK": str(rank), "NNODES": str(len(PODS)), "NPROC_PER_NODE": "1"}
    own = {"RANK": str(rank), "WORLD_SIZE": str(len(PODS)), "PYTHONUNBUFFERED": "1"}
    return shared | own | {f"PET_{name}": value for name, value in for_torchrun.items()}


def start_containers(network, recipe, group):
    """The one container of that group, in each pod. A claim is one folder for all pods, and emptyDir one for each."""
    started = []
    for rank, (name, role) in enumerate(PODS.items()):
        pod = manifest(recipe)["spec"]["pytorchReplicaSpecs"][role]["template"]["spec"]
        [container] = pod[group]
        [mount] = [mount for mount in container["volumeMounts"] if mount["name"] == "runs"]
        [volume] = [volume for volume in pod["volumes"] if volume["name"] == "runs"]
        folder = network.folder / ("claim" if "persistentVolumeClaim" in volume else name)
        folder.mkdir(exist_ok=True)
        variables = {
            each["name"]: LABELS[each["valueFrom"]["fieldRef"]["fieldPath"]] for each in container.get("env", [])
        }
        command = []
        for word in container["command"]:
            word = re.sub(rf"(?<!\S){mount['mountPath']}", str(folder), word).replace("YOUR_BUCKET", BUCKET)
            command.append(re.sub(r"\$\((\w+)\)", lambda name, known=variables: known[name[1]], word))
        environment = variables | operators_variables(rank) | ENDPOINT
        started.append(network.start(name, *command, env=environment, log=f"{group}.log"))
    return started


def write_script(folder, *attempts):
    shutil.copy(JOBS / "resumable.py", folder)
    (folder / "train.py").write_text(f"import sys\nsys.argv += {attempts}\nimport resumable\n")


def test_restarted_pods_on_a_shared_volume_are_the_next_attempt(tmp_path):
    write_script(tmp_path, "25:crash", "40:exit")
    with private_network(tmp_path, PODS) as network:
        for status in (1, 0):
            containers = start_containers(network, SHARED, "containers")
            assert [container.wait() for container in containers] == [status] * 2, network.log("containers.log")
    data = report(tmp_path / "claim" / NAME)
    assert (data["job"]["state"], data["job"]["ranks"], data["job"]["nodes"]) == ("finished", [0, 1], 2)
    assert steps_by_attempt(data) == [25, 20]
    [crash] = findings_of(data, "Crash")
    assert crash["ranks"] == [1]
    assert code_at(crash["location"]) == 'raise ValueError("a bad sample")'


def test_pods_with_no_shared_volume_make_one_job_in_s3(tmp_path):
    write_script(tmp_path, "40:exit")
    with private_network(tmp_path, PODS) as network:
        network.start("localhost", "moto_server", "--host", "127.0.0.1", "--port", 5000, log="s3.log")
        wait_until(lambda: "Running on" in network.log("s3.log"))
        network.run("localhost", "aws", "s3", "mb", f"s3://{BUCKET}", env=ENDPOINT)
        sidecars = start_containers(network, S3, "initContainers")
        containers = start_containers(network, S3, "containers")
        assert [container.wait() for container in containers] == [0, 0], network.log("containers.log")
        for sidecar in sidecars:
            [first_process] = psutil.Process(sidecar.pid).children()
            first_process.terminate()
        assert [sidecar.wait() for sidecar in sidecars] == [0, 0], network.log("initContainers.log")
        done = network.run("localhost", "sdp-profile", "report", f"s3://{BUCKET}/runs/{NAME}", "--json", env=ENDPOINT)
        assert network.attempts_to_leave == 0
    job = json.loads(done.stdout)["job"]
    assert (job["state"], job["ranks"], job["nodes"], job["steps"], job["attempts"]) == ("finished", [0, 1], 2, 40, 1)
    assert report(*(tmp_path / pod / NAME for pod in PODS))["job"] == job  # as after `kubectl cp`
