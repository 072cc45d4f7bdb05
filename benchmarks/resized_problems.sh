#!/usr/bin/env bash
# Write KernelBench's 3/32 and 3/48 at other sizes.
#   benchmarks/resized_problems.sh KERNELBENCH_CHECKOUT FOLDER
set -euo pipefail
level=$1/KernelBench/level3
mkdir -p "$2"
sed 's/^batch_size = .*/batch_size = 16/; s/^num_classes = .*/num_classes = 100/' "$level"/32_*.py > "$2/cvt_batch_16.py"
sed 's/^batch_size = .*/batch_size = 512/; s/^n_heads = .*/n_heads = 16/' "$level"/48_*.py > "$2/mamba_16_heads.py"
