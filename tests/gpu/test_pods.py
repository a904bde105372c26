"""Against a gRPC stand-in for the kubelet, whose answers are encoded here by hand."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.exporter import wait_for


def field(number, content):
    content = content.encode() if isinstance(content, str) else content
    size = len(content)
    return bytes([number << 3 | 2, *([size] if size < 128 else [size & 127 | 128, size >> 7])]) + content


def pod(name, resource, *ids):
    devices = field(1, resource) + b"".join(field(2, each) for each in ids) + field(3, b"")
    container = field(1, "main") + field(2, devices) + field(3, b"\x01\x02")  # with its topology and CPUs
    return field(1, field(1, name) + field(2, "ml") + field(3, container))


@pytest.fixture
def kubelet():
    server = grpc.server(ThreadPoolExecutor(1))
    methods = {"List": grpc.unary_unary_rpc_method_handler(lambda *_: server.answer)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)])
    with tempfile.TemporaryDirectory() as short:  # a socket's path has about 100 bytes at most
        server.socket, server.answer = f"{short}/kubelet.sock", b""
        server.add_insecure_port(f"unix:{server.socket}")
        server.start()
        yield server
        server.stop(None).wait()


def test_gpus_and_instances_carry_their_holders(serve, gpus, kubelet):
    gpus.partition(
        1, {"id": 3, "profile": "1g.10gb", "uuid": "MIG-a"}, {"id": 4, "profile": "1g.10gb", "uuid": "MIG-b"}
    )
    exporter = serve("-k", env=gpus.env | {"DCGM_POD_RESOURCES_KUBELET_SOCKET": kubelet.socket})

    def holders():
        found = (each.labels for each in exporter.samples("DCGM_FI_DEV_FB_USED") if "pod" in each.labels)
        return {
            (each["gpu"], each.get("GPU_I_ID")): (each["namespace"], each["pod"], each["container"])
            for each in found
        }

    for answer, expected in [
        (
            pod("a", "nvidia.com/gpu", gpus.uuid(0)) + pod("b", "nvidia.com/mig-1g.10gb", "MIG-b"),
            {("0", None): "a", ("1", "4"): "b"},
        ),
        (
            pod("c", "nvidia.com/gpu", f"{gpus.uuid(0)}::1") + pod("net", "rdma/hca", "MIG-a"),
            {("0", None): "c"},
        ),
        (
            pod("c", "nvidia.com/gpu", "nvidia0/vgpu0")
            + pod("d", "nvidia.com/gpu", "nvidia0/vgpu1", "nvidia1/gi3"),
            {("1", "3"): "d"},
        ),
    ]:
        kubelet.answer = answer
        wait_for(
            lambda expected=expected: (
                holders() == {key: ("ml", name, "main") for key, name in expected.items()}
            )
        )
    kubelet.stop(None)
    wait_for(lambda: not holders())
    assert (
        exporter.value("trainmon_source_up", source="pods"),
        len(exporter.samples("DCGM_FI_DEV_FB_USED")),
    ) == (0, 3)
