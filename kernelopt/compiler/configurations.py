"""The choices that timing makes while a recipe is verified, stored so that loading it makes the same ones.

They are each Triton autotuner's in an edit, each launch configuration of Inductor's kernels, and Inductor's choices
of a matrix product's template and padding.
"""

import contextlib
import contextvars
import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kernelopt.compiler.edit_source import MODULE_PREFIX
from kernelopt.record import digest

_TUNING = threading.RLock()  # Triton's autotuner keeps a call's arguments on itself


class NotStored(Exception):
    """An edit launches a kernel on arguments that no verified call gave it."""


class Configurations:
    """One recipe's launch configurations. With none stored, each is timed at its first use, and noted in `chosen`.

    `by_size` is for a range of shapes. An edit's kernel is then timed once for each class of sizes, and a class that
    was never timed takes the configuration of the nearest that was.
    """

    def __init__(self, stored: Mapping[str, Any] | None, by_size: bool = False) -> None:
        self.chosen, self.is_final, self.by_size = dict(stored or {}), stored is not None, by_size
        self._picked: dict[Any, Any] = {}  # a quicker way to Triton's

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        _watch_inductor()
        token = ACTIVE.set(self)
        try:
            yield
        finally:
            ACTIVE.reset(token)

    def pin(self, kernels: Mapping[str, Any]) -> None:
        """Give Inductor's kernels, by hash, their stored configurations, before they first run."""
        for name, kernel in kernels.items():
            if (wanted := self.chosen.get(f"launch/{name}")) is not None:
                _pin(kernel, wanted)

    def note(self, kernels: Mapping[str, Any]) -> None:
        """Take the configurations that Inductor's kernels have settled on."""
        for name, kernel in kernels.items():
            if len(kernel.launchers) == 1:
                self.chosen.setdefault(f"launch/{name}", plain(kernel.launchers[0].config))

    def launch(self, tuner: Any, tune_and_launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A launch of one of an edit's autotuned kernels."""
        if self.by_size:
            arguments = _form_and_sizes(tuner, args, kwargs)
        else:
            arguments = _described((args, [item for item in kwargs.items() if item[0] != "grid"]))
        if (config := self._picked.get((tuner, arguments))) is None:
            name = tuner.base_fn.__module__, tuner.base_fn.__name__
            if self.by_size:
                key = f"triton/{digest(*name)}/{digest(repr(arguments[0]))}/{'-'.join(map(str, arguments[1]))}"
            else:
                key = f"triton/{digest(*name, repr(arguments))}"
            if key not in self.chosen and not self.is_final:
                with _TUNING, self.tuning(tuner, key, args, kwargs):
                    launched = tune_and_launch(tuner, *args, **kwargs)
                    self.chosen[key] = plain(tuner.best_config)
                return launched
            config = self._nearest(tuner, key, args, kwargs) if self.by_size else self._exact(tuner, key)
            # What a pruning function allows may change within a class.
            if not (self.by_size and tuner.early_config_prune):
                self._picked[tuner, arguments] = config
        if config.pre_hook:
            config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs())
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    @contextlib.contextmanager
    def tuning(self, tuner: Any, key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """Surrounds a launch for which Triton's autotuner chooses. The search's workers shorten that."""
        yield

    def _exact(self, tuner: Any, key: str) -> Any:
        config = next((each for each in tuner.configs if plain(each) == self.chosen.get(key)), None)
        if config is None:
            raise NotStored(f"{tuner.base_fn.__name__} has no verified configuration for these arguments")
        return config

    def _nearest(self, tuner: Any, key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Also compiles what other sizes of this launch would take, since a warmup does not visit every class."""
        allowed = tuner.configs
        if tuner.early_config_prune:
            allowed = tuner.early_config_prune(allowed, dict(zip(tuner.arg_names, args, strict=False)), **kwargs)
        kernel, form = (key.rsplit("/", parts)[0] + "/" for parts in (2, 1))
        stored = {
            other: config
            for other, wanted in list(self.chosen.items())
            if other.startswith(kernel)
            for config in allowed
            if plain(config) == wanted
        }
        for config in dict.fromkeys(config for other, config in stored.items() if other.startswith(form)):
            tuner.fn.run(*args, **kwargs | {"warmup": True}, **config.all_kwargs())
        ranked = sorted(stored, key=lambda other: (not other.startswith(form), _distance(key, other), other))
        return stored[ranked[0]] if ranked else allowed[0]


ACTIVE: contextvars.ContextVar[Configurations | None] = contextvars.ContextVar("configurations", default=None)


def plain(config: Any) -> dict[str, Any]:
    """A Triton configuration as it is stored."""
    values = config.all_kwargs().items()
    return {name: value if isinstance(value, bool | int | str) else repr(value) for name, value in values}


def _described(value: Any) -> Any:
    """What a configuration may depend on, in a form that is the same in every process."""
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), str(value.dtype)
    return value if isinstance(value, bool | int | str | None) else type(value).__name__


def _form_and_sizes(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[int, ...]]:
    """A launch without its sizes, and the class of each. Classes are a factor of four apart."""
    sizes: list[int] = []

    def form(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(form, value))
        if isinstance(value, torch.Tensor):
            return form(value.shape), str(value.dtype)
        if isinstance(value, int) and not isinstance(value, bool):
            sizes.append((value.bit_length() + 1) // 2)
            return "size"
        return _described(value)

    constants = _constexprs(tuner.base_fn)
    named = (*zip(tuner.arg_names, args, strict=False), *(item for item in kwargs.items() if item[0] != "grid"))
    return tuple(_described(value) if name in constants else form(value) for name, value in named), tuple(sizes)


@functools.cache
def _constexprs(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(each.name for each in parameters if "constexpr" in str(each.annotation))


def _distance(key: str, other: str) -> int:
    """Between the size classes that end two keys."""
    classes = (map(int, filter(None, each.rpartition("/")[2].split("-"))) for each in (key, other))
    return sum(abs(first - second) for first, second in zip(*classes, strict=False))


def _pin(kernel: Any, wanted: dict[str, Any]) -> None:
    import triton

    if not kernel.launchers:
        kernel.precompile()
    if [plain(launcher.config) for launcher in kernel.launchers] != [wanted]:
        result = next((each for each in kernel.compile_results if plain(each.config) == wanted), None)
        if result is None:  # Inductor's cache has narrowed the list to another, or coordinate descent found this one
            if kernel.fn.fn is None:  # it was compiled in another process
                kernel.fn = kernel._reload_kernel().fn
            options = {
                name: wanted[name] for name in ("num_warps", "num_stages", "num_ctas", "maxnreg") if name in wanted
            }
            blocks = {name: value for name, value in wanted.items() if name not in options}
            with kernel.lock:
                result = kernel._precompile_config(triton.Config(blocks, **options))
        with torch.cuda.device(kernel.triton_meta["device"]):
            kernel.compile_results, kernel.launchers = [result], [result.make_launcher()]
    kernel.launchers[0].config.found_by_coordesc = True


@functools.cache
def watch_triton() -> None:
    """For the life of the process. Autotuners outside edits are left as they are."""
    from triton.runtime.autotuner import Autotuner  # a CPU build of torch may come without Triton

    run = Autotuner.run

    @functools.wraps(run)
    def run_as_stored(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        active = ACTIVE.get()
        if active and len(tuner.configs) > 1 and tuner.base_fn.__module__.startswith(MODULE_PREFIX):
            return active.launch(tuner, run, *args, **kwargs)
        return run(tuner, *args, **kwargs)

    Autotuner.run = run_as_stored


@functools.cache
def _watch_inductor() -> None:
    """For the life of the process. A choice that is not stored belongs to an unedited graph, and is Inductor's."""
    padding: Any = importlib.import_module("torch._inductor.fx_passes.pad_mm")
    selector = importlib.import_module("torch._inductor.select_algorithm").AlgorithmSelectorCache
    should_pad, lookup = padding._should_pad, selector.lookup

    @functools.wraps(should_pad)
    def pad_as_stored(*args: Any, **kwargs: Any) -> Any:
        if not (active := ACTIVE.get()):
            return should_pad(*args, **kwargs)
        operands = [(_described(x), x.stride()) for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if (key := f"padding/{digest(repr(operands))}") not in active.chosen:
            active.chosen[key] = bool(should_pad(*args, **kwargs))
        return active.chosen[key]

    @functools.wraps(lookup)
    def select_as_stored(cache: Any, choices: list[Any], op: str, inputs: str, *args: Any, **kwargs: Any) -> Any:
        if not (active := ACTIVE.get()):
            return lookup(cache, choices, op, inputs, *args, **kwargs)
        key = f"template/{digest(op, inputs)}"
        if stored := [choice for choice in choices if digest(choice.hash_key()) == active.chosen.get(key)]:
            return {choice: 1.0 if choice is stored[0] else 2.0 for choice in choices}
        timings = lookup(cache, choices, op, inputs, *args, **kwargs)
        if timings and len(timings) == len(choices):
            active.chosen[key] = digest(min(timings, key=timings.get).hash_key())
        return timings

    padding._should_pad, selector.lookup = pad_as_stored, select_as_stored
