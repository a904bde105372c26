"""Prints every manifest, with the rules, dashboards and routing made from the bundle's own files.

python deploy/kubernetes/render.py --image REGISTRY/trainmon:0.1.0 --label release=prometheus | kubectl apply -f -
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MATCHER = re.compile(r'(\w+)(=~|!~|!=|=)"(.*)"')
RELAY = "http://trainmon-relay.{namespace}.svc:9401"
OURS = "Training.+|Gpu.+|Exporter.+|NotificationsFailing|NotifierDown|Heartbeat"
GPU_NODES, RUNTIME_CLASS = "nvidia.com/gpu.present=true", "nvidia"  # NVIDIA's GPU Operator makes these.

Manifest = dict[str, Any]


def manifest(api: str, kind: str, name: str, **content: object) -> Manifest:
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **content}


def workloads(image: str, placement: Manifest) -> Iterator[Manifest]:
    for name in ("exporter.yaml", "relay.yaml"):
        for each in yaml.safe_load_all((HERE / name).read_bytes()):
            if "template" in each["spec"]:
                each["spec"]["template"]["spec"]["containers"][0]["image"] = image
            if each["kind"] == "DaemonSet":
                each["spec"]["template"]["spec"] |= placement
            yield each


def placement(selector: str | None, runtime_class: str | None) -> Manifest:
    """A selector that no node matches, or a class that does not exist, would start no exporter at all."""
    if selector is None:
        selector = GPU_NODES if cluster_has("nodes", "--selector", GPU_NODES) else ""
    if runtime_class is None:
        runtime_class = RUNTIME_CLASS if cluster_has("runtimeclass", RUNTIME_CLASS) else ""
    print(
        f"Exporters run on: {selector or 'every node'}. Runtime: {runtime_class or 'the default'}.",
        file=sys.stderr,
    )
    found = {"nodeSelector": pairs(selector.split(",")), "runtimeClassName": runtime_class}
    return {key: value for key, value in found.items() if value}


def cluster_has(*what: str) -> bool:
    try:
        command = ["kubectl", "get", *what, "--output=name", "--ignore-not-found", "--request-timeout=10s"]
        return bool(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    except FileNotFoundError:
        return False


def pairs(words: list[str]) -> dict[str, str]:
    return dict(each.partition("=")[::2] for each in words if each)


def rules() -> Manifest:
    files = sorted((ROOT / "prometheus/rules").glob("*.y*ml"))
    groups = [
        {"interval": "5s"} | group for path in files for group in yaml.safe_load(path.read_bytes())["groups"]
    ]
    # kube-prometheus mutes every alert of severity `info`, and so would mute the ends of runs.
    for rule in (
        rule for group in groups for rule in group["rules"] if rule.get("alert", "").startswith("Training")
    ):
        if rule.get("labels", {}).get("severity") == "info":
            rule["labels"] = rule["labels"] | {"severity": "notice"}
    return manifest("monitoring.coreos.com/v1", "PrometheusRule", "trainmon", spec={"groups": groups})


def dashboards() -> Iterator[Manifest]:
    for path in sorted((ROOT / "grafana/dashboards").glob("*.json")):
        name = f"trainmon-{path.stem}"
        each = manifest("v1", "ConfigMap", name, data={f"{name}.json": path.read_text("utf-8")})
        each["metadata"]["labels"] = {"grafana_dashboard": "1"}  # which Grafana's sidecar looks for
        yield each


def routing(namespace: str) -> Manifest:
    text = (ROOT / "alertmanager/alertmanager.yml").read_text("utf-8-sig")
    config = yaml.safe_load(text.replace("http://relay:9401", RELAY.format(namespace=namespace)))
    config["route"]["matchers"] = [f'alertname=~"{OURS}"']  # the cluster has alerts of its own
    token = {"authorization": {"credentials": {"name": "trainmon", "key": "TRAINMON_TOKEN"}}}
    for receiver in config["receivers"]:
        for webhook in receiver.get("webhook_configs", ()):
            webhook["http_config"] = token
    return manifest(
        "monitoring.coreos.com/v1alpha1", "AlertmanagerConfig", "trainmon", spec=as_operator_has_it(config)
    )


def as_operator_has_it(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {operator_key(name): as_operator_has_it(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [as_operator_has_it(each, key) for each in value]
    if key.endswith("matchers") and (parts := MATCHER.fullmatch(value)):
        return dict(zip(("name", "matchType", "value"), parts.groups(), strict=True))
    return value


def operator_key(name: str) -> str:
    return re.sub(r"_(\w)", lambda letter: letter[1].upper(), name.replace("_matchers", "_match"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--image", required=True, help="built from exporter/Dockerfile")
    parser.add_argument("--namespace", default="monitoring")
    parser.add_argument(
        "--label", action="append", default=[], metavar="KEY=VALUE", help="that your Prometheus selects"
    )
    parser.add_argument(
        "--node-selector", metavar="KEY=VALUE", help=f"default: {GPU_NODES}, if a node has it"
    )
    parser.add_argument(
        "--runtime-class", metavar="NAME", help=f"default: {RUNTIME_CLASS}, if the cluster has it"
    )
    args = parser.parse_args()
    labels, where = pairs(args.label), placement(args.node_selector, args.runtime_class)
    manifests = [*workloads(args.image, where), rules(), routing(args.namespace), *dashboards()]
    for each in manifests:
        each["metadata"] |= {
            "namespace": args.namespace,
            "labels": labels | each["metadata"].get("labels", {}),
        }
    yaml.safe_dump_all(manifests, sys.stdout, sort_keys=False)


if __name__ == "__main__":
    main()
