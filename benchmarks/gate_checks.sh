#!/usr/bin/env bash
# Two checks of the verifier that take too long for the test suite.
#   benchmarks/gate_checks.sh KERNELBENCH_CHECKOUT OUT
set -uo pipefail
out=$2
mkdir -p "$out"
python -m benchmarks.self_timing > "$out/self_timing.json" &
# 1/34 has 7.5 GB of input. One candidate is right, and the other wrong in a single element of the last row.
for candidate in right wrong; do
  python -m kernelopt verify "$1"/KernelBench/level1/34_*.py "benchmarks/candidates/instance_norm_$candidate.py" \
    --effort quick --json > "$out/1_34_$candidate.json"
done
wait
