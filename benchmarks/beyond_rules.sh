#!/usr/bin/env bash
# Eight problems on which the rules gain little: with the rules alone, and then with an LLM behind the relay.
# Last come other sizes of four of them, with no LLM and the edits that memory has kept.
#   benchmarks/beyond_rules.sh KERNELBENCH_CHECKOUT OUT
# Run it again each time that `kernelopt relay OUT/llm` has dealt with the requests.
set -euo pipefail
checkout=$1 out=$2
eight=3/32,3/48,deberta,deformable_detr,diffusion,gemma2,w2v_bert,xlnet
narrow=(--config benchmarks/beyond_rules.toml)

python -m kernelopt bench "$checkout" benchmarks/problems --select "$eight" --effort quick --memory off \
  --out "$out/rules" --resume

[ -d "$out/llm" ] || cp -r "$out/rules" "$out/llm"
python -m kernelopt bench "$checkout" benchmarks/problems --select "$eight" --effort quick --memory "$out/memory" \
  --llm relay "${narrow[@]}" --out "$out/llm" --resume

python -m kernelopt bench benchmarks/problems/other_sizes --effort quick --memory "$out/memory" "${narrow[@]}" \
  --out "$out/other_models" --resume

benchmarks/resized_problems.sh "$checkout" "$out/resized"
python -m kernelopt bench "$out/resized" --effort quick --memory "$out/memory" --no-rules "${narrow[@]}" \
  --out "$out/other_shapes" --resume
