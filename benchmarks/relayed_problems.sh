#!/usr/bin/env bash
# Four KernelBench problems side by side, with no rules and an LLM behind the relay.
#   benchmarks/relayed_problems.sh KERNELBENCH_CHECKOUT OUT
# Run it again each time that `kernelopt relay` has dealt with OUT/keep and OUT/replace.
set -uo pipefail
checkout=$1 out=$2
mkdir -p "$out"

bench() {
  python -m kernelopt bench "$checkout" --select "$2" --vendor "$1" --no-rules --llm relay --memory run \
    --effort quick --config benchmarks/relayed_problems.toml --out "$out/$1" --resume
}

bench keep 2/4,2/74 &
bench replace 2/14,2/44
wait
