"""The code of docs/generation.md, with a toy model in place of the pretrained one, against eager alone."""

import functools
import re
from pathlib import Path

import tokenizers
import torch
import transformers as hf

import kernelopt
from tests.generation.decoders import decoder

GUIDE = Path(__file__).parents[2] / "docs" / "generation.md"


def toy_tokenizer(name, **options):
    words = ["unknown", "begin", "end", "The", "river", "rose", "At", "night", "the", *map(str, range(39))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "unknown"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inputs = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="end", model_input_names=inputs, **options)


def test_the_guide_generates_the_models_text_through_the_step(tmp_path, monkeypatch, compile_cache, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(hf.AutoTokenizer, "from_pretrained", toy_tokenizer)
    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", lambda name: decoder(num_hidden_layers=1))
    # Whether a toy gains is chance, so the loop is delivered whatever its time.
    quick = {"timing": {"modes": ["eager"]}, "gates": {"performance": False}, "cache_dir": compile_cache, "out": "run"}
    monkeypatch.setattr(kernelopt, "optimize_generation", functools.partial(kernelopt.optimize_generation, **quick))
    guide = {}
    for block in re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL):
        exec(block, guide)
    assert torch.equal(guide["tokens"], guide["model"].generate(**guide["prompts"], max_new_tokens=20))
    assert kernelopt.stats(guide["fast"])["optimized"] == 1
    assert kernelopt.stats(guide["fast"].forward.step)["optimized"] > 0
    assert guide["result"].settings["steps"] == 64
    for text in (capsys.readouterr().err, (tmp_path / "run" / "report.html").read_text()):
        assert "of the memory roofline" in text
