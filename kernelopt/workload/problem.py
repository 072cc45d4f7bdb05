"""A workload as a worker loads it: its model, and its sample inputs by seed."""

import contextlib
import functools
import importlib.util
import linecache
import os
import random
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy
import torch

from kernelopt.compiler.flag_transfer import set_flags
from kernelopt.compiler.internals import pytree
from kernelopt.credentials import advice_on_withheld
from kernelopt.errors import InputError, describe
from kernelopt.runtime.examples import laid_out, mapped
from kernelopt.workload.placement import CudaMeansCpu
from kernelopt.workload.source import missing, sibling_names
from kernelopt.workload.spec import FileWorkload, LiveWorkload, SourceFile, Workload

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Domain = tuple[float | None, float | None] | str


class KernelModule(torch.nn.Module):
    """A Triton or Helion file's `run`, with the plain torch `reference` that it may have."""

    def __init__(self, run: Callable[..., Any], reference: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self.run, self.reference = run, reference

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)


class Arguments(NamedTuple):
    """A case that has both positional and keyword arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Problem:
    model: torch.nn.Module
    device: torch.device
    make_cases: Callable[[], list[Any]]
    seed: int = 0
    domains: Mapping[int | str, Domain] = field(default_factory=dict)
    build: Callable[[Any], torch.nn.Module] | None = None  # makes another class with Model's arguments
    namespace: ModuleType | None = None
    source: SourceFile | None = None
    dynamic_shapes: Any = False  # as torch.export takes them; None for those that the cases imply
    _on_host: bool = False

    def cases(self, seed: int) -> list[Inputs]:
        """Fresh sample inputs for every case, made on the device where the user's code allows."""
        seed_everything(self.seed * 1_000_003 + seed)
        if self.device.type != "cpu" and not self._on_host:
            try:
                with self.device:
                    return self._placed(self.make_cases())
            except (RuntimeError, TypeError) as error:  # such as a CPU generator, or .numpy()
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                self._on_host = True
        with placement(self.device):
            return self._placed(self.make_cases())

    def _placed(self, cases: list[Any]) -> list[Inputs]:
        # Draws overwrite these, so a tensor that the user's file holds on to must be copied.
        shared = (
            {id(value) for value in pytree.tree_leaves(list(vars(self.namespace).values()))}
            if self.namespace
            else set()
        )
        placed = functools.cache(lambda tensor: tensor.detach().to(self.device, copy=id(tensor) in shared))
        return list(pytree.tree_map_only(torch.Tensor, placed, [*map(as_inputs, cases)]))


def as_inputs(case: Any) -> Inputs:
    """A list or tuple is positional arguments, a mapping is keywords, and anything else is one argument."""
    if isinstance(case, Arguments):
        return case.args, case.kwargs
    if isinstance(case, Mapping):
        return (), dict(case)
    return (tuple(case) if isinstance(case, list | tuple) else (case,)), {}


def placement(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return CudaMeansCpu() if device.type == "cpu" else contextlib.nullcontext()


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    # For each kind of device that is absent, torch.manual_seed formats and queues a stack trace.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(seed)


def host_random_state() -> object:
    """Changes when Python's or NumPy's global generator is drawn from."""
    _, keys, *position = numpy.random.get_state()
    return random.getstate(), keys.tobytes(), position


@contextlib.contextmanager
def blamed(what: str) -> Iterator[None]:
    """Report an exception in the user's own code as bad input, with the line that raised it."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        why = explain(error, limit=400).splitlines()[0]
        raise InputError(f"{what} raised {why}{advice_on_withheld(why)}") from None


def explain(error: BaseException, limit: int = 2000) -> str:
    ours = ("kernelopt_model", "kernelopt_candidate", "kernelopt_edit")
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(ours)
    ]
    first, newline, rest = describe(error, limit).partition("\n")
    where = f" ({Path(frames[-1][0]).name}, line {frames[-1][1]})" if frames else ""
    return first + where + newline + rest


def load_problem(workload: Workload, device: torch.device, seed: int) -> Problem:
    _enter(workload)
    if isinstance(workload, LiveWorkload):
        return _load_live(workload, device, seed)
    return _load_file(workload, device, seed)


def import_libraries(workload: LiveWorkload) -> None:
    """Ahead of loading it, which may not need them all."""
    _enter(workload)
    with blamed("Importing the model's libraries"):
        for name in workload.libraries:
            importlib.import_module(name)


def _enter(workload: Workload) -> None:
    with contextlib.suppress(OSError):
        os.chdir(workload.directory)
    if isinstance(workload, LiveWorkload):
        sys.path[:0] = [path for path in workload.import_paths if path not in sys.path]


def import_source(source: SourceFile, name: str) -> ModuleType:
    """Run the file as a module. Where it is not on this machine as it was read, its stored text is used."""
    folder = source.root
    if not all(_holds(folder / relative, text) for relative, text in source.texts.items()):
        folder = Path(tempfile.mkdtemp())
        for relative, text in source.texts.items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_text(text, encoding="utf-8")
    for sibling in sibling_names(source):
        _forget_namesake(sibling, folder)
    sys.path.insert(0, str(folder))
    # A file in a package may also import its neighbours by their bare names, as a script would.
    sys.path += [str(folder / package) for package in Path(source.name).parents[:-1]]
    sys.argv = [source.path]
    sys.dont_write_bytecode |= len(source.texts) > 1  # nothing is written beside the user's files
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = filename = str(folder / source.name)
    module.__package__ = source.package
    text = source.texts[source.name]
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    exec(compile(text, filename, "exec", dont_inherit=True), vars(module))
    return module


def _forget_namesake(name: str, folder: Path) -> None:
    """Another file's sibling may have taken the name. Installed modules keep theirs."""
    module = sys.modules.get(name)
    place = next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None)
    if not place or Path(place).parent == folder or name == "kernelopt":
        return
    if "site-packages" in Path(place).parts or any(
        Path(place).is_relative_to(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")
    ):
        return
    for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
        del sys.modules[loaded]


def _holds(file: Path, text: str) -> bool:
    try:
        return file.read_text(encoding="utf-8-sig") == text
    except (OSError, UnicodeDecodeError):
        return False


def _load_file(workload: FileWorkload, device: torch.device, seed: int) -> Problem:
    if workload.language == "helion" and importlib.util.find_spec("helion") is None:
        raise InputError(f"{workload.name} needs Helion. Install KernelOpt with its helion extra.")
    seed_everything(seed)
    with blamed(f"Importing {workload.name}"), placement(device):
        namespace = import_source(workload.source, "kernelopt_model")
    is_kernel = workload.language != "torch"
    for name in ("run" if is_kernel else "Model", "get_cases" if hasattr(namespace, "get_cases") else "get_inputs"):
        if not callable(getattr(namespace, name, None)):
            raise InputError(missing(workload.name, name))

    def build(model_class: Any) -> torch.nn.Module:
        seed_everything(seed)
        arguments: Any = getattr(namespace, "get_init_inputs", list)()
        args, kwargs = as_inputs(() if arguments is None else arguments)
        with placement(device):
            model = model_class(*args, **kwargs)
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"it gave a {type(model).__name__}, not a torch.nn.Module")
        return model.to(device).eval()

    def make_cases() -> list[Any]:
        return list(namespace.get_cases()) if hasattr(namespace, "get_cases") else [namespace.get_inputs()]

    with blamed("Model(*get_init_inputs())"):
        model = (
            KernelModule(namespace.run, getattr(namespace, "reference", None)).eval()
            if is_kernel
            else build(namespace.Model)
        )
    with blamed("get_input_domains()"):
        domains = dict(getattr(namespace, "get_input_domains", dict)())
    with blamed("get_dynamic_shapes()"):
        dynamic_shapes = not is_kernel and getattr(namespace, "get_dynamic_shapes", lambda: None)()
    return Problem(model, device, make_cases, seed, domains, build, namespace, workload.source, dynamic_shapes)


def _load_live(workload: LiveWorkload, device: torch.device, seed: int) -> Problem:
    with blamed("Loading the model in a worker"):
        model, cases, domains, dynamic_shapes, flags = torch.load(
            workload.pickle_path, map_location=device, weights_only=False
        )
    set_flags(flags)

    def make_cases() -> list[Any]:
        return list(mapped(cases, lambda tensor: laid_out(tensor, tensor.stride())))

    return Problem(model.to(device).eval(), device, make_cases, seed, domains, dynamic_shapes=dynamic_shapes)
