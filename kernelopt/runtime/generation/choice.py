"""Choosing each row's next token, with the result that transformers' own loop would give.

Its usual limits on the length, and its test for the end of a text, take about twenty launches a token, and the host
longer than a small model's step. Those are done here in a few. Every other processor and criterion runs as it is.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import generation as hf


@dataclass
class Request:
    """One call of `generate()`, as transformers has prepared it."""

    tokens: torch.Tensor  # the prompts, to which each step adds
    mask: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    scores: list[torch.Tensor] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)
    cache: list[torch.Tensor] = field(default_factory=list)  # as the last token found it, if it is to be returned


class Chooser:
    """Adds tokens to a request, and keeps track of the rows that have not ended."""

    def __init__(self, request: Request) -> None:
        self._request, device = request, request.tokens.device
        self._unfinished = torch.ones(len(request.tokens), dtype=torch.long, device=device)
        self._pads = len(request.tokens) > 1 and any(hasattr(each, "eos_token_id") for each in request.criteria)
        self._processors = [_cheaper(each) for each in request.processors]
        self._ends: list[torch.Tensor] = []
        self._longest, self._criteria = math.inf, hf.StoppingCriteriaList()
        for each in request.criteria:
            if type(each) is hf.MaxLengthCriteria:
                self._longest = min(self._longest, each.max_length)
            elif type(each) is hf.EosTokenCriteria:
                self._ends.append(each.eos_token_id.to(device).flatten())
            else:
                self._criteria.append(each)

    def choose(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's next token, and which rows then go on."""
        request, config = self._request, self._request.config
        keeps_scores = config.return_dict_in_generate and config.output_scores
        scores = logits = logits.to(torch.float32, copy=True)
        for processor in self._processors:
            scores = processor(request.tokens, scores)
        request.scores += [scores] if keeps_scores else []
        request.logits += [logits] if config.return_dict_in_generate and config.output_logits else []
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        if self._pads:
            tokens = torch.where(self._unfinished.bool(), tokens, config._pad_token_tensor)
        request.tokens = torch.cat([request.tokens, tokens[:, None]], -1)
        for ends in self._ends:
            self._unfinished = self._unfinished & (
                tokens != ends if len(ends) == 1 else (tokens[:, None] != ends).all(1)
            )
        if self._criteria:
            ended = self._criteria(request.tokens, tuple(request.scores) if keeps_scores else None)
            self._unfinished = self._unfinished & ~ended
        if request.tokens.shape[1] >= self._longest:
            self._unfinished = torch.zeros_like(self._unfinished)
        return tokens, self._unfinished


def _cheaper(processor: Any) -> Any:
    if type(processor) is hf.MinLengthLogitsProcessor:
        least = processor.min_length
    elif type(processor) is hf.MinNewTokensLengthLogitsProcessor:
        least = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return processor

    @functools.cache
    def barred(vocabulary: int, device: torch.device) -> torch.Tensor:
        return torch.isin(torch.arange(vocabulary, device=device), processor.eos_token_id)

    def without_ends(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if tokens.shape[-1] >= least:
            return scores.clone()  # as transformers', so that a later processor cannot change the logits that are kept
        return scores.masked_fill(barred(scores.shape[-1], scores.device), -math.inf)

    return without_ends
