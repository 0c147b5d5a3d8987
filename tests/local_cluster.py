"""Starts a Ray node on 127.0.0.1 for each set of variables given as JSON, and kills one for each line of its input."""

import json
import os
import sys
from unittest import mock

from samebits.jobs.fleet.cluster import private_start

with private_start():
    import ray
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), []
    for variables in json.loads(sys.argv[1]):
        with mock.patch.dict(os.environ, variables):
            cards = int(variables.get("CARDS", 0))
            nodes.append(
                cluster.add_node(num_cpus=0, num_gpus=cards, include_dashboard=False, object_store_memory=80 << 20)
            )
    try:
        ray.init(cluster.address, logging_level="error", log_to_driver=False)
        if any("CARDS" in variables for variables in json.loads(sys.argv[1])):
            tenant = ray.remote(num_cpus=0, num_gpus=1)(type("Tenant", (), {"ready": lambda self: 1})).remote()
            ray.get(tenant.ready.remote())
        print(json.dumps({"address": cluster.address, "nodes": [node.node_id for node in nodes]}), flush=True)
        for line in sys.stdin:
            cluster.remove_node(nodes[int(line)], allow_graceful=False)
    finally:
        ray.shutdown()
        cluster.shutdown()
