"""Which Kubernetes container holds each GPU, from the kubelet's pod-resources API."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import grpc

from trainmon.model.errors import SourceError
from trainmon.model.gpu import Container
from trainmon.sources.schema import Field, Schema, message_class

LIST = "/v1.PodResourcesLister/List"
TIMEOUT = 5.0
MAX_BYTES = 16 * 2**20
# NVIDIA's and GKE's device plugins add this to a time-sliced GPU's id.
REPLICA = re.compile(r"(::|/vgpu)\d+$")
# This is the part of the kubelet's api.proto that we read.
SCHEMA: Schema = {
    "Pods": {"pods": (1, "Pod")},
    "Pod": {
        "name": (1, Field.TYPE_STRING),
        "namespace": (2, Field.TYPE_STRING),
        "containers": (3, "Container"),
    },
    "Container": {"name": (1, Field.TYPE_STRING), "devices": (2, "Devices")},
    "Devices": {"resource": (1, Field.TYPE_STRING), "ids": (2, Field.TYPE_STRING)},
}
PODS = message_class("trainmon.kubelet", SCHEMA, repeated=("pods", "containers", "devices", "ids"))


class PodSource:
    def __init__(self, socket: Path) -> None:
        self._socket = socket.absolute()

    def poll(self) -> Iterator[dict[str, Container]]:
        """Yield the containers by the device plugin's id. A shared device is left out."""
        # gRPC would send the socket's path as the authority, which the kubelet's server may refuse.
        options = [("grpc.default_authority", "localhost"), ("grpc.max_receive_message_length", MAX_BYTES)]
        try:
            with grpc.insecure_channel(f"unix:{self._socket}", options) as channel:
                answer = channel.unary_unary(LIST, response_deserializer=PODS.FromString)(
                    b"", timeout=TIMEOUT
                )
        except grpc.RpcError as error:
            raise SourceError(
                f"the kubelet at {self._socket} does not answer ({error.code().name})"
            ) from None
        holders = defaultdict(set)
        for pod in answer.pods:
            for container in pod.containers:
                ids = (
                    each
                    for devices in container.devices
                    if "nvidia.com/" in devices.resource
                    for each in devices.ids
                )
                for device in ids:
                    holders[REPLICA.sub("", device)].add(Container(pod.name, pod.namespace, container.name))
        yield {device: found.pop() for device, found in holders.items() if len(found) == 1}
