"""Launches a kernel of Inductor's with the fastest of a few settings, which are timed on the first call.

This file is copied whole into artifacts, so it imports only torch and Triton.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.testing

# A grid, and the block sizes and warps that go with it.
Setting = tuple[tuple[int, ...], dict[str, int]]


class TunedLaunch:
    """The kernel takes the first `pointers` arguments, and updates those numbered in `in_place`."""

    def __init__(
        self, kernel: Any, pointers: int, in_place: list[int], settings: list[Setting], **options: Any
    ) -> None:
        self.pointers, self.in_place = pointers, in_place
        self.launches = [functools.partial(kernel[grid], **blocks, **options) for grid, blocks in settings]

    def __call__(self, *args: Any) -> None:
        tensors = args[: self.pointers]
        # Timing waits for the device, which a stream may not do while it is captured.
        if len(self.launches) > 1 and tensors[0].is_cuda and not torch.cuda.is_current_stream_capturing():
            self.tune(tensors)
        self.launches[0](*tensors)

    def tune(self, tensors: tuple[torch.Tensor, ...]) -> None:
        # Whole storages, because a kernel indexes from its pointer, whatever the shape of the view.
        storages = [tensors[index].untyped_storage() for index in self.in_place]
        saved = [storage.clone() for storage in storages]

        def run(launch: Any) -> None:
            launch(*tensors)
            for storage, original in zip(storages, saved, strict=True):
                storage.copy_(original)

        def ms(launch: Any) -> float:
            try:
                return float(triton.testing.do_bench(lambda: run(launch), warmup=1, rep=10, return_mode="median"))
            except triton.OutOfResources:
                return math.inf

        self.launches = [min(self.launches, key=ms)]
