#!/usr/bin/env bash
# Two checks of the verifier that take too long for the test suite. It exits with 1 if either fails.
#   benchmarks/gate_checks.sh KERNELBENCH_CHECKOUT OUT
set -uo pipefail
checkout=$1 out=$2 status=0
mkdir -p "$out"

verify() {
  python -m kernelopt verify "$checkout"/KernelBench/level1/34_*.py "benchmarks/candidates/instance_norm_$1.py" \
    --effort quick --json > "$out/1_34_$1.json"
  [ $? -eq "$2" ] || status=1
}

python -m benchmarks.self_timing > "$out/self_timing.json" &
# 1/34 has 7.5 GB of input. One candidate is right, and the other wrong in a single element of the last row.
verify right 0
verify wrong 1
wait $! && exit $status
