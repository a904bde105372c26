"""Which Kubernetes container holds each GPU, from the kubelet's pod-resources API."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from trainmon.model.errors import SourceError
from trainmon.model.gpu import Container

LIST = "/v1.PodResourcesLister/List"
TIMEOUT = 5.0
MOST_BYTES = 16 * 2**20
REPLICA = re.compile(r"(::|/vgpu)\d+$")  # of a time-sliced GPU, under NVIDIA's device plugin and GKE's
# The fields that we read, numbered from 1 as in the kubelet's api.proto. A list stands for a repeated field.
MESSAGES: dict[str, dict[str, Any]] = {
    "Devices": {"resource": str, "ids": [str]},
    "Container": {"name": str, "devices": ["Devices"]},
    "Pod": {"name": str, "namespace": str, "containers": ["Container"]},
    "Pods": {"pods": ["Pod"]},
}


def _answer_type() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="pods.proto", syntax="proto3")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (key, kind) in enumerate(fields.items(), 1):
            added = message.field.add(
                name=key, number=number, type=field.TYPE_STRING, label=field.LABEL_OPTIONAL
            )
            if kind is not str:
                added.label = field.LABEL_REPEATED
                if kind != [str]:
                    added.type, added.type_name = field.TYPE_MESSAGE, kind[0]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Pods"))


class PodSource:
    def __init__(self, socket: Path) -> None:
        self._socket = socket.absolute()
        self._answer = _answer_type()

    def poll(self) -> Iterator[dict[str, Container]]:
        """By the device plugin's id. A device that several containers share is nobody's."""
        # gRPC would send the socket's path as the authority, which the kubelet's server may refuse.
        options = [("grpc.default_authority", "localhost"), ("grpc.max_receive_message_length", MOST_BYTES)]
        try:
            with grpc.insecure_channel(f"unix:{self._socket}", options) as channel:
                answer = channel.unary_unary(LIST, response_deserializer=self._answer.FromString)(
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
