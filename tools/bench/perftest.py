"""Bare verbs on soft-RoCE, as perftest drives them."""

import json

from testing.harness.node import Node
from testing.harness.polling import eventually
from testing.harness.roce import rdma_device, underlay_address

IPV4_GID_INDEX = 1


def run(command: str, client: Node, server: Node, *, witness: Node, figure: str) -> float:
    """Runs one of its programs on both nodes, and returns a figure of one's report."""

    def on(node: Node) -> str:
        return (
            f"{command} --ib-dev {rdma_device(node)} --gid-index {IPV4_GID_INDEX} --noPeak "
            f"--CPU-freq --out_json --out_json_file /tmp/{node.name}.json"
        )

    serving = server.start(on(server))
    eventually(lambda: server.run("ss -H --tcp --listening"))
    client.run(f"{on(client)} {underlay_address(server)}")
    serving.output()
    return float(json.loads(witness.run(f"cat /tmp/{witness.name}.json"))["results"][figure])
