"""Three layers of XLNet-base in bf16, with random weights, on 8 texts of 512 tokens."""

import torch
import transformers as hf

VOCABULARY = 8192


class Model(torch.nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        sizes = {"d_model": width, "d_inner": 4 * width, "n_head": width // 64}
        self.encoder = hf.XLNetModel(hf.XLNetConfig(**sizes, n_layer=layers, vocab_size=VOCABULARY)).bfloat16()

    def forward(self, tokens):
        return self.encoder(tokens, use_mems=False).last_hidden_state


def get_init_inputs():
    return [768, 3]


def get_inputs():
    return [torch.randint(VOCABULARY, (8, 512))]
