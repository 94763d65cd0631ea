"""Keeps the gRPC port that Ray Serve opens in each deployment on loopback, where the node itself is."""

from typing import Any

import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as serve_replica

from qwen25_omni_neuron.serving.exposure import is_loopback


def confine_grpc_port() -> None:
    """Patches how Serve binds its gRPC port. Call it in a deployment's constructor, which runs first."""
    # Ray's other ports follow the node's address. This one is always [::]:0, and has no setting.
    vars(serve_replica)["add_port_to_grpc_server"] = _add_port


def _add_port(server: Any, address: str) -> int:
    node = ray.util.get_node_ip_address()
    if is_loopback(node):
        address = build_address(node, address.rpartition(":")[2])
    return add_port_to_grpc_server(server, address)
