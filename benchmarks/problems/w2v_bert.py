"""Two conformer layers of W2v-BERT 2.0 in bf16, with random weights, on 4 recordings of 30 seconds."""

import torch
import transformers as hf


class Model(torch.nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
        config = hf.Wav2Vec2BertConfig(**sizes, num_hidden_layers=layers, layerdrop=0.0, mask_time_prob=0.0)
        self.encoder = hf.Wav2Vec2BertModel(config).bfloat16()

    def forward(self, features):
        return self.encoder(features).last_hidden_state


def get_init_inputs():
    return [1024, 2]


def get_inputs():
    return [torch.randn(4, 1500, 160).bfloat16()]
