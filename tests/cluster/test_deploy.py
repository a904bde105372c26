import configparser
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.programs import need
from trainmon.cli.main import trainmon
from trainmon.sources.gpu.hpc_jobs import poll_jobs

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def parsed(words):
    """The options that trainmon's own parser makes of a command."""
    name, *arguments = words[1:]
    return trainmon.get_command(None, name).make_context(name, arguments).params


def test_the_units_command_is_one_of_ours():
    unit = configparser.ConfigParser()
    unit.read(DEPLOY / "trainmon.service")
    options = parsed(shlex.split(unit["Service"]["ExecStart"]))
    assert (options["notify"], str(options["data_dir"])) == (
        "off",
        f"/var/lib/{unit['Service']['StateDirectory']}",
    )


def test_the_prolog_maps_jobs_and_never_fails(tmp_path):
    def call(context, job, gpus, directory=tmp_path):
        env = {"SLURM_SCRIPT_CONTEXT": f"{context}_slurmd", "SLURM_JOB_ID": job, "SLURM_JOB_GPUS": gpus}
        subprocess.run(
            [DEPLOY / "slurm/job-mapping.sh"],
            env=env | {"PATH": "/nowhere", "TRAINMON_HPC_JOB_MAPPING_DIR": directory},
            check=True,
        )
        return {gpu: jobs for gpu, jobs in next(poll_jobs(tmp_path)).items() if jobs}

    call("prolog", "7", "0,1")
    assert call("prolog", "77", "1") == {"0": ["7"], "1": ["7", "77"]}
    assert (
        call("epilog", "7", "")
        == call("prolog", "8", "")
        == call("prolog", "9", "2", os.devnull)
        == {"1": ["77"]}
    )
    subprocess.run(["bash", "-n", DEPLOY / "slurm/train.sbatch"], check=True)


def rendered(folder, *options, kubectl="true"):
    """`kubectl` is the body of a stand-in."""
    (folder / "kubectl").write_text(f"#!/bin/sh\n{kubectl}\n")
    (folder / "kubectl").chmod(0o755)
    command = [sys.executable, DEPLOY / "kubernetes/render.py", "--image=own/image:1", *options]
    manifests = yaml.safe_load_all(subprocess.check_output(command, env={"PATH": folder}))
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests}


@pytest.mark.parametrize(
    ("kubectl", "options", "selector", "runtime"),
    [
        ("true", [], None, None),
        ("echo found", [], {"nvidia.com/gpu.present": "true"}, "nvidia"),
        ("[ $2 = nodes ] || echo found", [], None, "nvidia"),
        ("echo found", ["--node-selector=pool=gpu", "--runtime-class="], {"pool": "gpu"}, None),
    ],
)
def test_the_exporters_need_only_what_the_cluster_has(tmp_path, kubectl, options, selector, runtime):
    pod = rendered(tmp_path, *options, kubectl=kubectl)["DaemonSet", "trainmon"]["spec"]["template"]["spec"]
    assert (pod.get("nodeSelector"), pod.get("runtimeClassName")) == (selector, runtime)


def test_kube_prometheus_can_mute_no_end_of_a_run(tmp_path):
    groups = rendered(tmp_path)["PrometheusRule", "trainmon"]["spec"]["groups"]
    severities = {
        rule["alert"]: rule["labels"].get("severity")
        for group in groups
        for rule in group["rules"]
        if "alert" in rule
    }
    assert "info" not in severities.values()
    assert {name for name, severity in severities.items() if severity == "notice"} == {
        "TrainingFinished",
        "TrainingStopped",
        "TrainingEnded",
    }


def test_the_manifests_come_from_the_bundle_and_agree(tmp_path):
    manifests = rendered(tmp_path, "--label=release=x")
    assert {each["metadata"]["labels"]["release"] for each in manifests.values()} == {"x"}

    (tmp_path / "rules.yml").write_text(yaml.safe_dump(manifests["PrometheusRule", "trainmon"]["spec"]))
    subprocess.run(
        [need("promtool"), "check", "rules", tmp_path / "rules.yml"], check=True, capture_output=True
    )
    rules = [
        rule for group in manifests["PrometheusRule", "trainmon"]["spec"]["groups"] for rule in group["rules"]
    ]
    routing = manifests["AlertmanagerConfig", "trainmon"]["spec"]
    ours = routing["route"]["matchers"][0]["value"]
    assert [
        rule["alert"] for rule in rules if "alert" in rule and not re.fullmatch(ours, rule["alert"])
    ] == []
    assert routing["inhibitRules"][1]["sourceMatch"] == [
        {"name": "alertname", "matchType": "=", "value": "TrainingStalled"}
    ]
    assert (
        routing["receivers"][1]["webhookConfigs"][0]["url"]
        == "http://trainmon-relay.monitoring.svc:9401/alerts"
    )

    for path in (ROOT / "grafana/dashboards").glob("*.json"):
        assert list(manifests["ConfigMap", f"trainmon-{path.stem}"]["data"].values()) == [path.read_text()]
        assert len(path.read_bytes()) < 200_000  # `kubectl apply` copies it into an annotation of 256 KiB

    for kind, name in (("DaemonSet", "trainmon"), ("Deployment", "trainmon-relay")):
        pod, monitor = manifests[kind, name]["spec"]["template"], manifests["PodMonitor", name]["spec"]
        (container,) = pod["spec"]["containers"]
        assert (container["image"], "nvidia" in str(container["resources"])) == ("own/image:1", False)
        assert monitor["selector"]["matchLabels"] == pod["metadata"]["labels"] == {monitor["jobLabel"]: name}
        assert monitor["podMetricsEndpoints"][0]["port"] == container["ports"][0]["name"]
        assert parsed(container["args"])
    job = yaml.safe_load((DEPLOY / "kubernetes/pytorchjob.yaml").read_text())
    (container,) = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"]
    assert parsed(container["command"])["command"] == ("torchrun", "train.py")
    assert container["volumeMounts"] == [{"name": "shm", "mountPath": "/dev/shm"}]
