#!/usr/bin/env bash
# Eight problems on which the rules gain little: first with the rules alone, and then with an LLM behind the relay.
#   benchmarks/beyond_rules.sh KERNELBENCH_CHECKOUT OUT
set -uo pipefail
checkout=$1 out=$2
eight=3/32,3/48,deberta,deformable_detr,diffusion,gemma2,w2v_bert,xlnet

python -m kernelopt bench "$checkout" benchmarks/problems --select "$eight" --effort quick --memory off \
  --out "$out/rules" --resume
