"""Launching Inductor's kernels without their autotuners, once those have settled."""

from types import ModuleType
from typing import Any

_PLAIN = ("triton_poi_", "triton_per_", "triton_red_")  # a template may need the allocator that its autotuner sets


class _Settled:
    def __init__(self, kernel: Any) -> None:
        self._kernel, self.run = kernel, kernel.launchers[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


def launch_directly(wrapper: ModuleType) -> None:
    """After the wrapper's first run. It saves the host a few microseconds a launch, as later releases do themselves."""
    for name, kernel in list(vars(wrapper).items()):
        is_settled = name.startswith(_PLAIN) and len(getattr(kernel, "launchers", ())) == 1
        if is_settled and not hasattr(kernel, "_cached_launcher"):
            vars(wrapper)[name] = _Settled(kernel)
