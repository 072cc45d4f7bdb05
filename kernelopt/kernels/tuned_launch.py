"""Launches a kernel of Inductor's with the fastest of a few settings, which Triton's autotuner chooses.

This file is copied whole into artifacts, so it imports only torch and Triton.
"""

from typing import Any

import torch
import triton

# A grid, and the block sizes and warps that go with it.
Setting = tuple[tuple[int, ...], dict[str, int]]


class TunedLaunch:
    """The kernel takes the first `pointers` arguments, and updates those named in `in_place`."""

    def __init__(
        self, kernel: Any, pointers: int, in_place: list[str], settings: list[Setting], **options: Any
    ) -> None:
        self.pointers, self.in_place, self.settings, self.options = pointers, in_place, settings, options
        self.saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        configs = []
        for _, chosen in settings:
            blocks = {name: size for name, size in chosen.items() if name != "num_warps"}
            configs.append(triton.Config(blocks, num_warps=chosen["num_warps"], num_stages=1))
        self.kernel = triton.autotune(configs, key=[], pre_hook=self.save, post_hook=self.restore)(kernel)

    def __call__(self, *args: Any) -> None:
        self.kernel[self.grid](*args[: self.pointers], **self.options)

    def grid(self, arguments: dict[str, Any]) -> tuple[int, ...]:
        return next(
            grid
            for grid, chosen in self.settings
            if all(arguments[name] == size for name, size in chosen.items() if name != "num_warps")
        )

    def save(self, arguments: dict[str, Any], reset_only: bool = False) -> None:
        """Before each trial. Whole storages, because a kernel indexes from its pointer, whatever the view's shape."""
        storages = [] if reset_only else [arguments[name].untyped_storage() for name in self.in_place]
        self.saved = [(storage, storage.clone()) for storage in storages]

    def restore(self, arguments: dict[str, Any], exception: Exception | None) -> None:
        while self.saved:
            storage, original = self.saved.pop()
            storage.copy_(original)
