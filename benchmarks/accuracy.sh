#!/usr/bin/env bash
# Four problems whose convolutions cuDNN runs in plain fp32, and an LSTM: each artifact's error beside the stock modes'.
#   benchmarks/accuracy.sh KERNELBENCH_CHECKOUT OUT
set -uo pipefail
problems=$1 out=$2
python -m kernelopt bench "$problems" --select 1/54,2/24,2/27,3/4,3/37 --effort quick --memory off \
  --out "$out" --resume || exit

for name in 1_54 2_24 2_27 3_4 3_37; do
  python -m benchmarks.artifact_errors "$problems/KernelBench/level${name%_*}/${name#*_}"_*.py "$out/problems/$name" \
    > "$out/errors_$name.json" &
done
status=0
for job in $(jobs -p); do wait "$job" || status=1; done
exit $status
