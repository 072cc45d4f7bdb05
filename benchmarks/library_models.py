"""Twelve architectures with random weights, at sizes that people serve: six in fp32, and six in 16 bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf

from benchmarks.diffusion_block import DownBlock

Example = tuple[torch.nn.Module, dict[str, Any]]

TINY: dict[str, Any] = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}


class Scale(NamedTuple):
    layers: int | None = None  # cuts a transformer's depth
    tiny: bool = False  # toy sizes, for a CPU

    def of(self, real: Any, toy: Any) -> Any:
        return toy if self.tiny else real

    def depth(self, whole: int) -> int:
        return self.layers or self.of(whole, 1)


def _padded(vocabulary: int, batch: int, length: int) -> dict[str, Any]:
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    return {"input_ids": torch.randint(vocabulary, (batch, length)), "attention_mask": mask.long()}


def _prefill(config: Any, dtype: torch.dtype, scale: Scale) -> Example:
    """The logits that follow four prompts of 1,024 tokens. Rotary frequencies stay in fp32."""
    tokens = torch.randint(config.vocab_size, scale.of((4, 1024), (2, 8)))
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model, {"input_ids": tokens, "use_cache": False, "logits_to_keep": 1}


def _images(model: torch.nn.Module, dtype: torch.dtype, scale: Scale) -> Example:
    """Batch norms take the statistics of a few images, without which the values of a deep random network vanish."""
    images = torch.randn(scale.of((64, 3, 224, 224), (2, 3, 32, 32)))
    if norms := [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model.train()(images[:8])
    return model.to(dtype), {"pixel_values": images.to(dtype)}


def bert(scale: Scale) -> Example:
    config = hf.BertConfig(**scale.of({}, TINY) | {"num_hidden_layers": scale.depth(12)})
    return hf.BertModel(config), _padded(config.vocab_size, *scale.of((32, 256), (2, 8)))


def t5(scale: Scale) -> Example:
    sizes = scale.of({"d_model": 768, "d_ff": 2048, "num_heads": 12}, {"d_model": 32, "d_ff": 64, "d_kv": 8})
    config = hf.T5Config(**sizes, num_layers=scale.depth(12), feed_forward_proj="gated-gelu")
    return hf.T5EncoderModel(config), _padded(config.vocab_size, *scale.of((32, 256), (2, 8)))


def gpt2(scale: Scale) -> Example:
    sizes = scale.of({}, {"n_embd": 32, "n_head": 4, "vocab_size": 64})
    return _prefill(hf.GPT2Config(**sizes, n_layer=scale.depth(12)), torch.float32, scale)


def whisper(scale: Scale) -> Example:
    small = {"d_model": 768, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    toy = {"d_model": 32, "encoder_attention_heads": 4, "encoder_ffn_dim": 64, "max_source_positions": 8}
    config = hf.WhisperConfig(**scale.of(small, toy), encoder_layers=scale.depth(12))
    features = torch.randn(scale.of(8, 2), config.num_mel_bins, 2 * config.max_source_positions)
    return hf.models.whisper.modeling_whisper.WhisperEncoder(config), {"input_features": features}


def convnext(scale: Scale) -> Example:
    config = hf.ConvNextConfig(**scale.of({}, {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}), num_labels=1000)
    return _images(hf.ConvNextForImageClassification(config), torch.float32, scale)


def mobilenet(scale: Scale) -> Example:
    config = hf.MobileNetV2Config(depth_multiplier=scale.of(1.0, 0.25), tf_padding=False, num_labels=1000)
    return _images(hf.MobileNetV2ForImageClassification(config), torch.float32, scale)


def roberta(scale: Scale) -> Example:
    large = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config = hf.RobertaConfig(**scale.of(large, TINY) | {"num_hidden_layers": scale.depth(24)})
    model = hf.RobertaForSequenceClassification(config).half()
    return model, _padded(config.vocab_size, *scale.of((32, 256), (2, 8)))


def llama(scale: Scale) -> Example:
    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
    shape = scale.of(sizes, TINY) | {"num_hidden_layers": scale.depth(16), "num_key_value_heads": scale.of(8, 2)}
    return _prefill(hf.LlamaConfig(**shape, tie_word_embeddings=True), torch.bfloat16, scale)


def qwen2(scale: Scale) -> Example:
    sizes = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14}
    shape = scale.of(sizes, TINY) | {"num_hidden_layers": scale.depth(24), "num_key_value_heads": 2}
    return _prefill(hf.Qwen2Config(**shape, tie_word_embeddings=True), torch.bfloat16, scale)


def vit(scale: Scale) -> Example:
    shape = scale.of({}, TINY | {"image_size": 32}) | {"num_hidden_layers": scale.depth(12)}
    return _images(hf.ViTForImageClassification(hf.ViTConfig(**shape, num_labels=1000)), torch.bfloat16, scale)


def resnet(scale: Scale) -> Example:
    toy = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1] * 4}
    config = hf.ResNetConfig(**scale.of({}, toy), num_labels=1000)
    return _images(hf.ResNetForImageClassification(config), torch.bfloat16, scale)


def diffusion(scale: Scale) -> Example:
    batch, channels, side, time, words, prompt = scale.of((4, 640, 64, 1280, 77, 2048), (2, 64, 4, 16, 5, 16))
    shapes = {"latents": (batch, channels, side, side), "time": (batch, time), "prompt": (batch, words, prompt)}
    block = DownBlock(channels, channels // 64, time, prompt).half()
    return block, {name: torch.randn(shape).half() for name, shape in shapes.items()}


MODELS: dict[str, Callable[[Scale], Example]] = {
    make.__name__: make
    for make in (bert, t5, gpt2, whisper, convnext, mobilenet, roberta, llama, qwen2, vit, resnet, diffusion)
}
