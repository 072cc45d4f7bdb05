"""Optimize models from library code, with random weights, and print each result as a line of JSON.

python -m benchmarks.real_models [bert] [resnet] [llama] --out FOLDER

It needs transformers and torchvision, and downloads nothing. The same command goes on after an interruption.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

import kernelopt

Example = tuple[torch.nn.Module, Any]

TINY: dict[str, Any] = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
SMALL_LLAMA: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
}


def bert(tiny: bool) -> Example:
    """BERT-base in fp32, on 32 padded sequences of 256 tokens."""
    from transformers import BertConfig, BertModel

    config = BertConfig(**TINY) if tiny else BertConfig()
    batch, length = (2, 8) if tiny else (32, 256)
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    tokens = torch.randint(config.vocab_size, (batch, length))
    return BertModel(config), {"input_ids": tokens, "attention_mask": mask.long()}


def resnet(tiny: bool) -> Example:
    """ResNet-50 in bf16, on 64 images of 224 by 224."""
    from torchvision.models.resnet import Bottleneck, ResNet, resnet50

    model = ResNet(Bottleneck, [1, 1, 1, 1], width_per_group=4) if tiny else resnet50()
    return model.bfloat16(), torch.randn((2, 3, 32, 32) if tiny else (64, 3, 224, 224), dtype=torch.bfloat16)


def llama(tiny: bool) -> Example:
    """A Llama of 156M parameters in bf16, scoring 4 sequences of 512 tokens with no cache."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**(TINY if tiny else SMALL_LLAMA), num_key_value_heads=4)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # the rotary frequencies stay in fp32
    return model, {"input_ids": torch.randint(config.vocab_size, (2, 8) if tiny else (4, 512)), "use_cache": False}


MODELS = {"bert": bert, "resnet": resnet, "llama": llama}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--out", type=Path, required=True, help="gets a run folder for each model")
    parser.add_argument("--budget-minutes", type=float, help="for each model")
    parser.add_argument("--tiny", action="store_true", help="toy sizes on the CPU against eager, to check this script")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    modes = ["eager"] if options.tiny else ["eager", "default", "reduce-overhead"]
    status = 0
    for name in options.names or MODELS:
        torch.manual_seed(0)
        model, inputs = MODELS[name](options.tiny)
        try:
            result = kernelopt.optimize(
                model.eval(),
                inputs,
                device="cpu" if options.tiny else "cuda",
                effort="quick",
                timing={"modes": modes},
                budget_minutes=options.budget_minutes,
                out=options.out / name,
            ).to_dict()
        except kernelopt.KernelOptError as error:
            result, status = {"error": str(error)}, 1
        print(json.dumps({"model": name} | result), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
