#!/usr/bin/env bash
# The Triton and the Helion example, optimized side by side. Each delivered file then runs alone.
#   benchmarks/kernel_files.sh OUT
set -uo pipefail
out=$1
mkdir -p "$out"

optimize() {
  python -m kernelopt optimize "examples/$1.py" --effort quick --out "$out/runs/$1" --resume --json > "$out/$1.json" &&
    (cd "$out/runs/$1/artifact" && python "$1.py")
}

optimize triton_rms_norm &
optimize helion_gated_transpose
status=$?
wait $! && exit $status
