"""Asks a running cluster's autoscaler for GPUs, without waiting for them: python -m cluster.request_gpus COUNT

A campaign takes GPUs as they join, but places nothing on one that is not there. So it gives an autoscaler no demand.
"""

import argparse

import ray
from ray.autoscaler.sdk import request_resources


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cluster.request_gpus", description=__doc__)
    parser.add_argument("count", type=int, help="how many the cluster should grow to; 0 withdraws the request")
    if (count := parser.parse_args().count) < 0:
        parser.error("the count cannot be negative")
    try:
        ray.init(address="auto", log_to_driver=False)
    except ConnectionError:
        parser.exit(2, "error: No Ray cluster is running here. Run this on one of its nodes, or set RAY_ADDRESS.\n")
    request_resources(bundles=[{"GPU": 1}] * count)


if __name__ == "__main__":
    main()
