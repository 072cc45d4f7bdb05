"""Gate 2: checking each edited region alone, so that the rest of the model can hide none of its error."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from kernelopt.compiler import flags, float64_kernel
from kernelopt.compiler.backend import Program, launcher
from kernelopt.compiler.graph_edit import copy_of
from kernelopt.compiler.instrumented import InstrumentedProgram, Region
from kernelopt.compiler.kernel_edit import LaunchSite
from kernelopt.compiler.precision import NARROW
from kernelopt.compiler.symbols import Values, values_in
from kernelopt.ir.graph import TensorType
from kernelopt.ir.recipe import Mode
from kernelopt.ir.wrapper import buffer_of
from kernelopt.record import digest
from kernelopt.verify import accuracy
from kernelopt.verify.accuracy import Tally
from kernelopt.verify.worker import fills, nonfinite, paper
from kernelopt.verify.worker.expected import KEEP_NAN
from kernelopt.verify.worker.inspection import inspect
from kernelopt.verify.worker.judge import Candidate, Judge
from kernelopt.verify.worker.reference import Parts, Undefined
from kernelopt.verify.worker.side_effects import candidate_code
from kernelopt.verify.worker.tensors import Rejected, address, checksum, distance, magnitude, poisoned, prefixed
from kernelopt.workers.link import Link
from kernelopt.workers.protocol import Draw, Load, Passed
from kernelopt.workload.draws import compact
from kernelopt.workload.problem import Problem

# An edit this close to the stock kernel passes the error rule whatever the stock kernel's own error is.
_CLOSE_TO_STOCK = accuracy.FLOOR / 2
_MOST_NAMED = 12  # ops, in a message


def check_regions(
    programs: Sequence[InstrumentedProgram],
    run_model: Callable[[int], object],
    device: torch.device,
    link: Link,
    load: Load,
    passed: Collection[str] = (),
    stock_modes: Collection[Mode] = (),
) -> Passed:
    """`run_model(seed)` calls each case, with no CUDA graph, on signed inputs. Equal regions are checked once."""
    stock: Mode = "default" if set(stock_modes) - {"eager"} else "eager"
    check_graph_edit = flags.without_autocast(_check_graph_edit)
    ratios: dict[str, float] = {}
    alone: dict[str, float] = {}
    checked: list[str] = []
    for program in programs:
        for sizes, found in _calls(program, run_model, link):
            for region, exact in zip(program.regions, found, strict=True):
                values = [(place, int(checksum(value))) for place, value in exact.items()]
                key = digest(region.edit.id, region.pattern, values, list(sizes.values()))
                if key not in ratios and key not in passed:
                    checked.append(key)
                    alone_check = functools.partial(check_graph_edit, region, sizes, exact, device, link, load, stock)
                    try:
                        ratios[key] = alone_check()
                    except Undefined:  # a few layers of weights near 1 overflow fp16
                        ratios[key] = alone_check(small_weights=True)
        for launch_site in program.launch_sites:
            if launch_site.edit.id not in ratios:
                check = _KernelCheck(program, launch_site, link, load.paper)
                ratios[launch_site.edit.id] = check.run(run_model, device)
                alone[launch_site.edit.name] = check.speedup
    return Passed(max(ratios.values(), default=0.0), (), {}, alone, regions=tuple(checked))


def _calls(
    program: InstrumentedProgram, run_model: Callable[[int], object], link: Link
) -> list[tuple[Values, list[dict[int, torch.Tensor]]]]:
    """For each size at which the program runs: its symbols' values, and each region's indices and masks by place.

    Those cannot be made up, so they are taken from a real call.
    """
    wanted: dict[torch.fx.GraphModule, list[tuple[int, int, str]]] = defaultdict(list)
    for number, region in enumerate(program.regions):
        for place, name in enumerate(region.site.inputs):
            if region.pattern.inputs[place] in region.pattern.origins:
                wanted[region.module].append((number, place, name))
    calls: dict[tuple[int, ...], tuple[Values, list[dict[int, torch.Tensor]]]] = {}

    def tap(arguments: Sequence[Any]) -> None:
        sizes, found = values_in(program.regions[0].module, arguments), [dict[int, Any]() for _ in program.regions]
        for module, slots in wanted.items():
            values = flags.without_autocast(copy_of(module, [name for _, _, name in slots]))(*arguments)
            for (number, place, _), value in zip(slots, values, strict=True):
                found[number][place] = value.clone()
        calls[tuple(sizes.values())] = sizes, found

    if wanted or any(region.pattern.sizes for region in program.regions):
        program.tap = tap
        try:
            with link.lease("shared", "verify"):
                run_model(0)
        finally:
            program.tap = None
    return list(calls.values()) or [({}, [{} for _ in program.regions])]


def _check_graph_edit(
    region: Region,
    sizes: Values,
    exact: dict[int, torch.Tensor],
    device: torch.device,
    link: Link,
    load: Load,
    stock: Mode,
    small_weights: bool = False,
) -> float:
    """Compiled code may give a convolution a layout in which cuDNN uses TF32, so there `stock`'s error counts too.

    Inputs are drawn near 1. With `small_weights`, a weight has the size at which a product keeps its input's.
    """

    def make(index: int, like: TensorType) -> torch.Tensor:
        tensor = torch.empty_strided(like.shape, like.strides, dtype=getattr(torch, like.dtype), device=like.device)
        own = compact(tensor)
        terms = math.prod(like.shape[1:]) if small_weights and region.reads_weight(index) else 1
        own.copy_(exact[index][tuple(map(slice, own.shape))] if index in exact else torch.full((), terms**-0.5))
        return tensor

    domains: dict[int | str, Any] = dict.fromkeys(exact, "given")
    original, types = region.original_at(sizes), region.input_types(sizes)
    problem = Problem(original, device, lambda: [[make(*item) for item in enumerate(types)]], domains=domains)
    with link.lease("shared", "verify"):
        judge = Judge(problem, inspect(problem), link, load.precision)
    # A value that the site lists twice, as in `x @ x`, is drawn twice. The region reads the last draw.
    function, names = region.replacement_at(sizes), region.site.inputs
    last = {name: index for index, name in enumerate(names)}
    candidate = Candidate(lambda *values: function(*(values[last[name]] for name in names)), original)
    candidate.exact = region.edit.origin != "rule"
    shapes = f" on shapes {', '.join(str(list(like.shape)) for like in types)}" if sizes else ""
    ops = region.site.ops
    named = ", ".join(ops) if len(ops) <= _MOST_NAMED else f"{len(ops)} ops from {ops[0]} to {ops[-1]}"
    with prefixed(f"The edit '{region.edit.name}' alone, in place of {named}{shapes}. "):
        if load.paper:
            return paper.check(judge, candidate, Draw("signed", positive=True), whole_model=False).error_ratio
        check = functools.partial(
            judge.check, candidate, baseline=stock if judge.facts.tf32 else "eager", drop_in=False
        )
        try:
            passed = check([draw := Draw("signed")])
        except Undefined:
            passed = check([draw := Draw("signed", positive=True)])
        with link.lease("shared", "verify"):
            _check_nans_kept(judge, candidate, draw)
        if candidate.exact:  # among terms of one sign an infinity stays one, and does not become NaN
            with contextlib.suppress(Undefined):
                check([Draw("signed", positive=True, nonfinite="infinities")])
        return passed.error_ratio


def _check_nans_kept(judge: Judge, candidate: Candidate, draw: Draw) -> None:
    inputs = judge.samples.inputs(draw, 0, 0)

    def run() -> Parts:
        with candidate_code("A call with an infinity"):
            return judge.reference.run(candidate.call, inputs, 0)

    for place, path, count in nonfinite.lost_nans(judge.reference, inputs, run, candidate.exact):
        raise Rejected(
            f"With an infinity in input {place}: {path} is not NaN at {count} positions where the reference is. "
            f"Even an infinity will not do, since a later op could make it finite. {KEEP_NAN}"
        )


class _KernelCheck:
    """Checks a kernel edit from its place in Inductor's wrapper, on the buffers that the model really passes."""

    def __init__(self, program: Program, launch_site: LaunchSite, link: Link, as_in_paper: bool) -> None:
        self.as_in_paper = as_in_paper
        self.scope, self.launch_site, self.link = vars(program.module), launch_site, link
        self.kernels = [launch.kernel for launch in launch_site.replaced if launch.kernel]
        slots = [
            (parameter, buffer_of(argument))
            for launch, kernel in zip(launch_site.replaced, self.kernels, strict=True)
            for parameter, argument in zip(
                [*kernel.parameters, *[""] * len(launch.call.args)], launch.call.args, strict=False
            )
        ]
        self.written = [
            index for index, (name, _) in enumerate(slots) if name.startswith(("out_ptr", "in_out_ptr", "ws_ptr"))
        ]
        self.compared = {
            f"{slots[index][0]} (argument {index})": index
            for index in self.written
            if slots[index][1] in launch_site.needed
        }
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.against_float64 = self.compared_any = False
        self.speedup = 0.0

    def run(self, run_model: Callable[[int], object], device: torch.device) -> float:
        name, original = self.launch_site.name, self.scope[self.launch_site.name]
        self.scope[name] = self
        try:
            with prefixed(f"The edit '{self.launch_site.edit.name}' alone, on signed inputs: "):
                return self._judge(run_model, device)
        finally:
            self.scope[name] = original

    def _judge(self, run_model: Callable[[int], object], device: torch.device) -> float:
        """The float64 kernel costs a compile and much memory, so it is used only where it can change the verdict."""
        for seeds, against_float64 in ((accuracy.SEEDS, False), (accuracy.SEEDS, True), (accuracy.SEEDS_FOR_FEW, True)):
            self.against_float64 = against_float64
            self.tallies.clear()
            for seed in range(seeds):
                with self.link.lease("shared", "verify"), poisoned(device, ()):
                    run_model(seed)
            if not self.compared_any:
                raise Rejected("nothing was compared: the kernels write no buffer that the model reads")
            failing = {path: tally for path, tally in self.tallies.items() if tally.violation()}
            if not failing:
                return max((tally.ratio for tally in self.tallies.values()), default=0.0)
            if against_float64 and any(tally.elements >= accuracy.FEW_ELEMENTS for tally in failing.values()):
                break
        path, tally = next(iter(failing.items()))
        raise Rejected(f"{path} is wrong: {tally.violation()}", tally.ratio)

    def __call__(self, *arguments: Any) -> None:
        written = {address(arguments[index]) for index in self.written}
        read = {
            index: checksum(value)
            for index, value in enumerate(arguments)
            if torch.is_tensor(value) and address(value) not in written
        }
        edited = _copied(arguments, lambda tensor: tensor.dtype if address(tensor) in written else None)
        with candidate_code("launch()"):
            launcher(self.launch_site.edit)(*edited)
        for index, before in read.items():
            if checksum(arguments[index]) != before:
                raise Rejected(f"launch() changed argument {index}, which the stock kernel only reads.")
        truth = arguments
        if self.against_float64:
            truth = _copied(arguments, lambda tensor: torch.float64 if tensor.is_floating_point() else tensor.dtype)
            self._launch(
                [
                    float64_kernel.compile_kernel(kernel.name, float64_kernel.widened(kernel.source))
                    for kernel in self.kernels
                ],
                truth,
            )
        self._launch([self.scope[kernel.name] for kernel in self.kernels], arguments)
        for path, index in self.compared.items():
            self._compare(path, edited[index], arguments[index], truth[index])
        self.speedup = self.speedup or self._time(edited)

    def _time(self, spare: Sequence[Any]) -> float:
        """A rough speedup of the kernel alone. It explains a result, and is never claimed."""
        from triton.testing import do_bench  # a CPU build of torch may come without Triton

        stock = functools.partial(self._launch, [self.scope[kernel.name] for kernel in self.kernels], spare)
        edited = functools.partial(launcher(self.launch_site.edit), *spare)
        with candidate_code("launch()"):
            old, new = (do_bench(launch, warmup=2, rep=15, return_mode="median") for launch in (stock, edited))
        return float(old / new)

    def _launch(self, kernels: Sequence[Any], arguments: Sequence[Any]) -> None:
        start = 0
        for kernel, launch in zip(kernels, self.launch_site.replaced, strict=True):
            kernel.run(
                *arguments[start : start + len(launch.call.args)], stream=torch.cuda.current_stream().cuda_stream
            )
            start += len(launch.call.args)

    def _compare(self, path: str, edited: torch.Tensor, stock: torch.Tensor, truth: torch.Tensor) -> None:
        self.compared_any = True
        if self.as_in_paper:
            if not paper.is_close(edited, stock, paper.REGION_TOLERANCE):
                raise Rejected(f"{path} is not close to the stock kernel's.")
            return
        if not stock.is_floating_point():
            if count := int(((edited != stock) & (edited != truth)).sum()):
                raise Rejected(f"{path} differs from the stock kernel's at {count} of {stock.numel()} positions.")
            return
        scales = fills.scales(path, truth, magnitude(truth)[0])
        errors, misplaced = fills.errors(edited, truth, scales)
        if misplaced and (count := distance(edited, stock)[1]):
            raise Rejected(
                f"{path} differs from the stock kernel's in being NaN or infinite at {count} of {stock.numel()} "
                "positions. Memory that is never written reads as NaN here: check masks and tails, and overflow."
            )
        own = fills.errors(stock, truth, scales)[0] if self.against_float64 else {}
        for name, error in errors.items():
            tally = self.tallies[name]
            tally.candidate += error
            tally.magnitude, tally.elements = max(tally.magnitude, scales[name].magnitude), error.count
            if self.against_float64:
                tally.eager += own[name]
                tally.narrow = stock.dtype in NARROW
            else:
                tally.floor = _CLOSE_TO_STOCK


def _copied(arguments: Sequence[Any], dtype_for: Callable[[torch.Tensor], torch.dtype | None]) -> tuple[Any, ...]:
    """Copy whole storages, so that arguments which alias each other still do. None shares the original."""
    storages: dict[int | None, torch.Tensor] = {}

    def copy(tensor: Any) -> Any:
        if not torch.is_tensor(tensor) or (dtype := dtype_for(tensor)) is None:
            return tensor
        if address(tensor) not in storages:
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            storages[address(tensor)] = whole.to(dtype, copy=True)
        return storages[address(tensor)].view(dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tuple(map(copy, arguments))
