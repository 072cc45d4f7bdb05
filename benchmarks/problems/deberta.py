"""Six layers of DeBERTa-v3-base in bf16, with random weights, on 16 padded texts of 512 tokens."""

import torch
import transformers as hf

RELATIVE = {
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
VOCABULARY = 8192


class Model(torch.nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
        config = hf.DebertaV2Config(**RELATIVE, **sizes, num_hidden_layers=layers, vocab_size=VOCABULARY)
        self.encoder = hf.DebertaV2Model(config).bfloat16()

    def forward(self, tokens, mask):
        return self.encoder(tokens, mask).last_hidden_state


def padded(batch, length):
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    return [torch.randint(VOCABULARY, (batch, length)), mask.long()]


def get_init_inputs():
    return [768, 6]


def get_inputs():
    return padded(16, 512)
