"""The run's model as KernelBench's harness builds and calls it: from a seed, and without `eval()`."""

import contextlib
import os
from typing import Any

import torch

from kernelopt.errors import InputError
from kernelopt.workload.problem import Problem, blamed, import_source, placement, seed_everything
from kernelopt.workload.spec import FileWorkload

SEED = 42  # the harness's default


class Reference:
    def __init__(self, workload: FileWorkload, device: str) -> None:
        self.device = torch.device(device)
        with contextlib.suppress(OSError):
            os.chdir(workload.directory)
        seed_everything(SEED)
        with blamed(f"Importing {workload.name}"), placement(self.device):
            self.namespace = import_source(workload.source, "kernelopt_model")
        if not hasattr(self.namespace, "get_inputs"):
            raise InputError(f"{workload.name} has no get_inputs(), which KernelBench's harness calls.")
        with blamed("Model(*get_init_inputs())"):
            self.model = self.build(self.namespace.Model)
        self._problem = Problem(
            self.model, self.device, lambda: [self.namespace.get_inputs()], namespace=self.namespace
        )

    def build(self, model_class: Any) -> torch.nn.Module:
        seed_everything(SEED)
        arguments: Any = getattr(self.namespace, "get_init_inputs", list)() or ()
        if not isinstance(arguments, list | tuple):
            raise InputError("KernelBench's harness needs get_init_inputs() to return a list.")
        seed_everything(SEED)
        with torch.no_grad(), placement(self.device):
            return model_class(*arguments).to(self.device)

    def inputs(self, seed: int) -> tuple[Any, ...]:
        with blamed("get_inputs()"):
            ((args, kwargs),) = self._problem.cases(seed)
        if kwargs or not all(isinstance(each, torch.Tensor | bool | int | float | str | None) for each in args):
            raise InputError("KernelBench's harness needs get_inputs() to return a flat list of tensors and scalars.")
        return args
