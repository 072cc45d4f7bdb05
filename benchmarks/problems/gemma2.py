"""Two global layers of Gemma-2-2B in bf16, with random weights, on 4,096 tokens. Only eager attention caps scores."""

import torch
import transformers as hf

VOCABULARY = 8192


class Model(torch.nn.Module):
    def __init__(self, width, heads, layers):
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": VOCABULARY}
        attention = {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "attn_implementation": "eager"}
        config = hf.Gemma2Config(
            **sizes, **attention, num_hidden_layers=layers, layer_types=["full_attention"] * layers
        )
        self.decoder = hf.Gemma2Model(config).bfloat16()

    def forward(self, tokens):
        return self.decoder(tokens, use_cache=False).last_hidden_state


def get_init_inputs():
    return [2304, 8, 2]


def get_inputs():
    return [torch.randint(VOCABULARY, (1, 4096))]
