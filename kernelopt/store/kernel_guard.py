"""The guard of a delivered Triton or Helion file. `kernel_file.py` copies this function into that file.

It runs there without KernelOpt and among the user's names, so it is one function that holds its own imports.
"""


def _kernelopt_guard(
    namespace: dict, verified: list[str], changes_inputs: bool, siblings: dict[str, str], checksum: str, original: str
) -> object:
    """A `run` that calls this file's own on the calls that KernelOpt verified, and the original on all others."""
    import functools
    import hashlib
    import linecache
    import pathlib
    import sys
    import threading
    import types
    import warnings
    from typing import Any

    import torch
    from torch.utils import _pytree as pytree

    tuned, path = namespace["run"], namespace.get("__file__", "")
    scalars, tensors = (bool, int, float, str, type(None)), (torch.Tensor, torch.nn.Parameter)
    takes_tuned: dict[tuple, bool] = {}  # for each kind of call that fits a verified signature
    loaded: dict[str, Any] = {}
    warned: set[str] = set()
    loading = threading.RLock()

    def hash_of(file: str, without: str = "") -> str | None:
        linecache.checkcache(file)
        text = "".join(linecache.getlines(file, namespace if file == path else None))
        return hashlib.sha256(text.replace(without, "").strip().encode()).hexdigest() if text else None

    # A sibling that is not beside this file is imported from elsewhere, and cannot be checked.
    beside = ((str(pathlib.Path(path).parent / name), known) for name, known in siblings.items())
    edited = hash_of(path, checksum) != checksum or any(hash_of(file) not in (known, None) for file, known in beside)

    def load_original() -> None:
        with loading:
            if loaded:
                return
            module = types.ModuleType(f"{namespace['__name__']}_original_{checksum[:8]}")
            module.__file__, module.__package__ = path, namespace.get("__package__")
            name = f"{module.__name__}.py"  # Triton and Helion read a kernel's text back by this name
            linecache.cache[name] = (len(original), None, original.splitlines(keepends=True), name)
            sys.modules[module.__name__] = module
            exec(compile(original, name, "exec", dont_inherit=True), vars(module))
            loaded["run"] = module.run

    vars(load_original)["_dynamo_marked_constant"] = True  # torch.compile calls it, and does not trace it

    def warn(reason: str, stacklevel: int) -> None:
        if reason not in warned:
            warned.add(reason)
            warnings.warn(f"KernelOpt is running the original `run`: {reason}.", stacklevel=stacklevel)

    def run_original(reason: str, args: tuple, kwargs: dict) -> Any:
        warn(reason, 4)
        if not loaded:
            load_original()
        return loaded["run"](*args, **kwargs)

    def kind_of(leaf: Any) -> Any:
        if type(leaf) in tensors and leaf.layout == torch.strided and not leaf.is_nested:
            return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.data_ptr() % 16
        return type(leaf) if isinstance(leaf, torch.Tensor) else described(leaf)

    def described(leaf: Any) -> str:
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf) if isinstance(leaf, scalars) else f"{type(leaf).__name__} {leaf!r}"
        if type(leaf) not in tensors or leaf.layout != torch.strided or leaf.is_nested or leaf.data_ptr() % 16:
            return "a tensor that is not plain, dense and aligned"
        strides = [stride if size > 1 else 0 for size, stride in zip(leaf.shape, leaf.stride(), strict=True)]
        return f"{leaf.device.type} {leaf.dtype} {list(leaf.shape)} strides {strides}"

    def signature_of(args: tuple, kwargs: dict) -> str:
        named = pytree.tree_flatten_with_path((args, kwargs))[0]
        return "; ".join(sorted(f"{pytree.keystr(place[1:])} {described(leaf)}" for place, leaf in named))

    @functools.wraps(tuned)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            load_original()
            return loaded["run"](*args, **kwargs)
        if edited:
            return run_original(changed, args, kwargs)
        flat = not kwargs and all(type(arg) in tensors or type(arg) in scalars for arg in args)
        leaves, nesting = (args, None) if flat else pytree.tree_flatten((args, kwargs))
        if torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in leaves):
            return run_original("gradients are wanted", args, kwargs)
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            return run_original("autocast is on", args, kwargs)
        kind = (nesting, *map(kind_of, leaves))
        if takes_tuned.get(kind):
            return tuned(*args, **kwargs)
        if kind not in takes_tuned:
            if signature_of(args, kwargs) not in verified:
                return run_original("these inputs differ from those that were verified", args, kwargs)
            # An earlier kernel may have written to an input by the time that a later one fails to launch.
            held = [leaf.untyped_storage() for leaf in leaves if changes_inputs and isinstance(leaf, torch.Tensor)]
            before = [storage.clone() for storage in held]
            try:
                result = tuned(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # as Triton's OutOfResources, on a GPU with less shared memory
                for storage, content in zip(held, before, strict=True):
                    storage.copy_(content)
                takes_tuned[kind] = False
            else:
                takes_tuned[kind] = True
                return result
        return run_original("the tuned kernels cannot be compiled or launched on this device", args, kwargs)

    changed = f"{path or 'its file'}, or a file that it imports, has changed since it was verified"
    if edited:
        warn(changed, 3)
    return run
