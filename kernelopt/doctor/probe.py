"""A script that probes the named packages in turn. Each finding is printed at once, as the next probe may crash."""

import importlib
import json
import sys
import warnings
from typing import Any

MARK = "kernelopt-probe "


def _package(name: str) -> dict[str, Any]:
    module = importlib.import_module(name)
    version = getattr(module, "__version__", None) or importlib.import_module("importlib.metadata").version(name)
    return {"version": str(version), "cuda": module.version.cuda if name == "torch" else None}


def _gpu() -> dict[str, Any]:
    torch = importlib.import_module("torch")
    with warnings.catch_warnings(record=True) as warned:  # torch only warns of a driver that is too old
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return {"error": str(warned[0].message)} if warned else {}
    torch.ones(8, device="cuda").sum().item()  # a build may see a GPU and have no kernels for it
    return {"devices": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]}


def main() -> None:
    for name in sys.argv[1:]:
        try:
            found = _gpu() if name == "gpu" else _package(name)
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == name
            found = {"absent": True} if absent else {"error": f"{type(error).__name__}: {error}"}
        print(f"\n{MARK}{json.dumps({name: found})}", flush=True)


if __name__ == "__main__":
    main()
