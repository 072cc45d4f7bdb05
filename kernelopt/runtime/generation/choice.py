"""Choosing each row's next token, with the result that transformers' own loop would give.

Its usual limits on the length, and its test for the end of a text, take about twenty launches a token, and the host
longer than a small model's step. Those are done here in a few. Every other processor and criterion runs as it is.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import generation as hf

from kernelopt.compiler.host_copy import HostCopy

_LEAST_LENGTHS = {
    hf.MinLengthLogitsProcessor: lambda own: own.min_length,
    hf.MinNewTokensLengthLogitsProcessor: lambda own: own.prompt_length_to_skip + own.min_new_tokens,
}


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


def longest_text(criteria: Any) -> float:
    """A caller's own limit replaces the configuration's, whether it is shorter or longer."""
    return min((each.max_length for each in criteria if type(each) is hf.MaxLengthCriteria), default=math.inf)


class Chooser:
    """Adds tokens to a request, and keeps track of the rows that have not ended."""

    def __init__(self, request: Request) -> None:
        self._request, device = request, request.tokens.device
        self._unfinished = torch.ones(len(request.tokens), dtype=torch.long, device=device)
        self._pads = len(request.tokens) > 1 and any(hasattr(each, "eos_token_id") for each in request.criteria)
        self._processors = [_LeastLength(each) if type(each) in _LEAST_LENGTHS else each for each in request.processors]
        self._ends: list[torch.Tensor] = []
        self.longest, self._criteria = longest_text(request.criteria), hf.StoppingCriteriaList()
        for each in request.criteria:
            if type(each) is hf.EosTokenCriteria:
                self._ends.append(each.eos_token_id.to(device).flatten())
            elif type(each) is not hf.MaxLengthCriteria:
                self._criteria.append(each)

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """Each row's next token, on the device."""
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
        if request.tokens.shape[1] >= self.longest:
            self._unfinished = torch.zeros_like(self._unfinished)
        self._sent = HostCopy(torch.stack([tokens, self._unfinished]))
        return tokens

    def arrived(self) -> tuple[torch.Tensor, bool]:
        """The last tokens on the host, and whether any row goes on."""
        tokens, unfinished = self._sent.arrived()
        return tokens, bool(unfinished.any())


class GreedyChooser(Chooser):
    """For the likeliest tokens, where nothing on the device reads the text so far. The host keeps track of the rows.

    Each launch between two steps takes the device about 2 microseconds. This has four, and the general way has eleven.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._end_ids = {token for ends in self._ends for token in ends.tolist()}
        self._pad = int(request.config._pad_token_tensor) if self._pads else None
        self._going, self._chosen = [True] * len(request.tokens), list[list[Any]]()

    @staticmethod
    def serves(request: Request) -> bool:
        is_plain = not (request.config.do_sample or request.config.return_dict_in_generate)
        has_usual_ends = all(type(each) in (hf.MaxLengthCriteria, hf.EosTokenCriteria) for each in request.criteria)
        return is_plain and has_usual_ends and all(type(each) in _LEAST_LENGTHS for each in request.processors)

    @property
    def _length(self) -> int:
        return self._request.tokens.shape[1] + len(self._chosen)

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """It overwrites the logits. A row that has ended goes on with tokens that are not kept."""
        scores = logits.float() if logits.element_size() > 4 else logits  # widening changes no order
        for processor in self._processors:
            if self._length < processor.length:
                scores.masked_fill_(processor.barred(scores), -math.inf)
        self._sent = HostCopy(tokens := scores.argmax(-1))
        return tokens

    def arrived(self) -> tuple[torch.Tensor, bool]:
        """After the last tokens, the request has them all."""
        request, likeliest = self._request, self._sent.arrived().tolist()
        tokens = [token if going else self._pad for token, going in zip(likeliest, self._going, strict=True)]
        self._going = [going and token not in self._end_ids for token, going in zip(tokens, self._going, strict=True)]
        self._chosen.append(tokens)
        if not (goes_on := any(self._going) and self._length < self.longest):
            request.tokens = torch.cat([request.tokens, torch.tensor(self._chosen).T.to(request.tokens.device)], -1)
        return torch.tensor(tokens), goes_on


def chooser_for(request: Request) -> Chooser:
    return (GreedyChooser if GreedyChooser.serves(request) else Chooser)(request)


class _LeastLength:
    """Stands for one of transformers' processors that bar the end of a text until it is long enough."""

    def __init__(self, processor: Any) -> None:
        self.length, self._ends = _LEAST_LENGTHS[type(processor)](processor), processor.eos_token_id
        self._barred: torch.Tensor | None = None

    def barred(self, scores: torch.Tensor) -> torch.Tensor:
        if self._barred is None:
            self._barred = torch.isin(torch.arange(scores.shape[-1], device=scores.device), self._ends)
        return self._barred

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if tokens.shape[-1] >= self.length:
            return scores.clone()  # as transformers', so that a later processor cannot change the logits that are kept
        return scores.masked_fill(self.barred(scores), -math.inf)
