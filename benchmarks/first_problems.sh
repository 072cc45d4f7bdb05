#!/usr/bin/env bash
# A search under --vendor keep, and an artifact that is given other weights in a new process.
#   benchmarks/first_problems.sh KERNELBENCH_CHECKOUT OUT
# Commands on one GPU take turns through its leases, so the small problem runs beside the large.
set -uo pipefail
problems=$1/KernelBench out=$2
mkdir -p "$out"

optimize() {
  local name=$1_$2 file=("$problems/level$1/$2"_*.py)
  python -m kernelopt optimize "${file[0]}" --memory off --out "$out/runs/$name" --resume --json "${@:3}" \
    > "$out/$name.json"
}

optimize 2 64 &
optimize 1 24 --vendor keep
wait
python -m benchmarks.reload_artifact "$problems"/level2/64_*.py "$out/runs/2_64" > "$out/2_64_reloaded.json"
