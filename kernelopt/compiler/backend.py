"""The `torch.compile` backend that applies a recipe to each of a model's graphs."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.exc import RestartAnalysis, SkipFrame, exceptions_allowed_to_be_fallback
from torch._inductor import list_mode_options
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.utils import align_inputs_from_check_idxs
from torch.fx import GraphModule

from kernelopt.compiler import capture, flags, freezing, module_marks
from kernelopt.compiler.configurations import ACTIVE, Configurations, watch_triton
from kernelopt.compiler.custom_ops import declare_custom_ops
from kernelopt.compiler.detour import DETOUR, without_hooks
from kernelopt.compiler.direct_launch import launch_directly
from kernelopt.compiler.edit_source import load_source, uses_triton
from kernelopt.compiler.graph_edit import SUCCESSORS, TAPED, apply_edit
from kernelopt.compiler.hand_over import handed_over
from kernelopt.compiler.host_constants import write_out_scalars
from kernelopt.compiler.in_place import write_in_place
from kernelopt.compiler.kernel_edit import LaunchSite, apart, replace_launches
from kernelopt.compiler.memory_format import convolutions, with_memory_format
from kernelopt.compiler.padded_outputs import pack_outputs
from kernelopt.compiler.preconditions import conditions_of, guarded, question
from kernelopt.compiler.symbols import is_symbolic
from kernelopt.compiler.tensor_guards import is_guarded
from kernelopt.ir.graph import Graph
from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import WITHOUT_CUDA_GRAPHS, GraphEdit, KernelEdit, Recipe
from kernelopt.ir.wrapper import Wrapper, without_input_checks

if TYPE_CHECKING:
    from kernelopt.runtime.cuda_graph import CudaGraphs


@dataclass
class Program:
    """One of the model's graphs, compiled."""

    graph: Graph | None = None  # None where the graph has no functional ATen form
    launch_sites: list[LaunchSite] = field(default_factory=list)
    edits: set[str] = field(default_factory=set)
    edit_names: dict[str, str] = field(default_factory=dict)  # by the name that the wrapper calls
    source: str = ""  # the wrapper as it runs; empty in eager mode
    module: ModuleType | None = None  # the wrapper
    inductor: Any = None
    kernels: dict[str, Any] = field(default_factory=dict)  # Inductor's, by hash
    weights: list[int] = field(default_factory=list)  # positions among the compiled function's arguments
    written: list[int] = field(default_factory=list)  # positions among the graph's inputs
    state: list[int] = field(default_factory=list)  # the same tensors, among the compiled function's arguments
    extend: freezing.Extend | None = None  # makes the compiled function's arguments, with frozen values
    marks: list[module_marks.Mark] = field(default_factory=list)  # for each node of the graph that Inductor is given
    conditions: list[GraphModule] = field(default_factory=list)  # on its arguments, under which its edits hold
    is_random: bool = False
    detour: str | None = None  # why it is not the verified code, once that is known
    is_guarded: bool = False  # all its tensors are checked before it runs
    last_run: int = 0  # its place among all runs of its backend's programs; 0 for never


class Backend:
    """Compiles each of a model's graphs with the recipe's edits. One that none matches is compiled as stock.

    Where an edit cannot be compiled or run, the graph runs as Dynamo captured it, and `failure` holds the cause.
    Starting the whole call again would repeat what its earlier part had done to the model's state.
    """

    program_type = Program

    def __init__(
        self,
        recipe: Recipe,
        cuda_graphs: "CudaGraphs",
        frozen: bool = False,
        is_stock: bool = False,
        has_range: bool = False,
    ) -> None:
        self.recipe, self.frozen, self.is_stock = recipe, frozen, is_stock
        self.programs: list[Program] = []
        self.runs = 0
        self._recurrent_run = 0  # as a program's `last_run`, for the edit of recurrent layers
        self.failure: Exception | None = None
        self.cuda_graphs = cuda_graphs
        self.configurations = Configurations(recipe.configurations, by_size=has_range)
        if any(uses_triton(edit.source) for edit in recipe.edits if isinstance(edit, GraphEdit | KernelEdit)):
            watch_triton()

    def edits_that_ran(self, since: int = 0) -> set[str]:
        """`since` is an earlier value of `runs`."""
        ran = {edit for program in self.programs if program.last_run > since for edit in program.edits}
        recurrent = self.recipe.recurrent
        return ran | {recurrent.id} if recurrent and self._recurrent_run > since else ran

    def run_recurrent(self, edited: Callable[..., Any], stock: Callable[..., Any], *arguments: Any) -> Any:
        """One call of a recurrent layer that the recipe replaces."""
        self._recurrent_run = self.runs = self.runs + 1
        token = ACTIVE.set(self.configurations)
        try:
            return edited(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            results = stock(*arguments)  # raises too if the inputs are at fault
            self.failure = error
            return results
        finally:
            ACTIVE.reset(token)

    def __call__(self, captured: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if capture.records_gradients(captured):
            return captured.forward
        program = self.program_type(is_guarded=is_guarded(captured))
        try:
            with contextlib.nullcontext() if self.is_stock else self.configurations.compiling():
                compiled = self._compile(program, captured, inputs)
            replayed = self.cuda_graphs.around_check
            questions = [question(each, inputs, self.frozen, replayed) for each in program.conditions]
        except (RestartAnalysis, SkipFrame, *exceptions_allowed_to_be_fallback):  # Dynamo tries again another way
            raise
        except Exception as error:
            self.failure = error
            return captured.forward
        self.programs.append(program)
        if self.recipe.wants_cuda_graph:
            devices = getattr(program.inductor, "device_types", ())
            compiled = self.cuda_graphs.around_graph(compiled, captured, program.weights, program.state, devices)
        run = functools.partial(self._run, program, compiled, captured)
        has_effects = bool(program.written) or program.is_random
        return guarded(run, captured, questions, has_effects) if questions else run

    def _run(self, program: Program, compiled: Callable[..., Any], captured: GraphModule, *arguments: Any) -> Any:
        if program.detour:
            DETOUR.set(program.detour)
        is_first = not program.last_run
        program.last_run = self.runs = self.runs + 1
        saved = [(arguments[index], arguments[index].clone()) for index in program.written] if is_first else ()
        token = ACTIVE.set(self.configurations)
        try:
            results = compiled(*(program.extend(arguments) if program.extend else arguments))
        except Exception as error:
            # A GPU that is too small for a kernel says so at its first launch.
            if not program.edits or isinstance(error, torch.OutOfMemoryError) or (program.written and not is_first):
                raise
            for tensor, content in saved:
                tensor.detach().copy_(content)
            results = captured.forward(*arguments)  # raises too if the inputs are at fault
            self.failure = error
        finally:
            ACTIVE.reset(token)
        if is_first:
            self.configurations.note(program.kernels)
            if program.module:
                launch_directly(program.module)
        return results

    def _compile(self, program: Program, captured: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        mode = WITHOUT_CUDA_GRAPHS.get(self.recipe.mode, self.recipe.mode)
        options = {} if mode == "eager" else dict(list_mode_options(mode))
        if options.get("max_autotune") and not self.is_stock:
            # Both would choose kernels out of sight of the stored configurations.
            options |= {"fx_graph_cache": False, "benchmark_epilogue_fusion": False}
        program.weights = [index for index, value in enumerate(inputs) if capture.is_weight(value)]
        module_marks.mark_captured(captured)
        try:
            aten = capture.trace_captured(captured, inputs)
        except Exception:  # control flow and the user's own kernels do not functionalize
            module = captured
        else:
            program.is_random = any(map(capture.is_random, aten.graph.nodes))
            if program.is_random:
                options["fallback_random"] = True  # draw the numbers that eager would
            program.state = program.written = capture.written_inputs(aten)
            aten = flags.without_autocast(self._edit_graph)(program, aten, options)
            if self.frozen and self.is_stock and mode != "eager" and not is_symbolic(inputs):
                program.weights = []
                return flags.without_autocast(freezing.frozen_by_inductor(aten, options))
            if self.frozen and (extend := freezing.fold(aten)):
                program.extend = flags.without_autocast(extend)
                inputs, program.state = program.extend(inputs), capture.written_inputs(aten)
                placeholders = enumerate(aten.graph.find_nodes(op="placeholder"))
                program.weights = [index for index, node in placeholders if node.meta.get("weight")]
            write_in_place(aten)
            write_out_scalars(aten, captured)
            module = aten if program.edits or program.extend else captured
        # An ATen graph holds the casts that autocast made, and has none where the model turned autocast off.
        as_traced = flags.without_autocast if module is not captured else lambda function: function
        if mode == "eager":
            return as_traced(without_hooks(module).forward)
        # The AOTAutograd cache would keep our edited code under the key of the stock graph.
        with torch._functorch.config.patch(enable_autograd_cache=False):
            inner = functools.partial(self._compile_inner, program, module)
            compiled = as_traced(compile_fx)(module, inputs, inner_compile=inner, config_patches=options)
        # Dynamo is off round all that a backend returns, and need not be turned off twice.
        return as_traced(innermost_fn(compiled))

    def _edit_graph(self, program: Program, aten: GraphModule, options: dict[str, Any]) -> GraphModule:
        graph = capture.describe(aten)
        for edit in (edit for edit in self.recipe.edits if isinstance(edit, GraphEdit)):
            if sites := edit.sites_in(graph):
                if (settled := handed_over(aten, sites)) != sites:
                    graph, sites = capture.describe(aten, graph.fingerprint), settled
                self._apply(program, aten, graph, edit, sites)
                graph = capture.describe(aten, graph.fingerprint)
        program.graph = graph
        layout = self.recipe.dispatch("channels_last") or self.recipe.dispatch("contiguous")
        if layout and convolutions(aten):
            with module_marks.carried_from(aten):
                aten = with_memory_format(aten, channels_last=layout.setting == "channels_last")
            options["layout_optimization"] = False
            program.edits.add(layout.id)
        return aten

    def _apply(self, program: Program, aten: GraphModule, graph: Graph, edit: GraphEdit, sites: Sequence[Site]) -> None:
        program.conditions += conditions_of(aten, edit, sites)
        marks = module_marks.marks_of(aten)
        program.edit_names |= dict.fromkeys(apply_edit(aten, edit, sites), edit.name)
        module_marks.mark_replacements(aten, sites, marks, aten.meta[SUCCESSORS])
        program.edits.add(edit.id)

    def _compile_inner(
        self, program: Program, module: GraphModule, traced: GraphModule, *args: Any, **kwargs: Any
    ) -> Any:
        pack_outputs(traced, module)
        program.marks = module_marks.marks_by_place(traced, module)
        declare_custom_ops(traced)
        program.inductor = compiled = compile_fx_inner(traced, *args, **kwargs)
        program.source = getattr(compiled, "source_code", None) or ""
        if not program.source:
            return compiled
        kernels = {} if self.is_stock else Wrapper(program.source).kernels
        edits = [edit for edit in self.recipe.edits if isinstance(edit, KernelEdit) and not edit.recurrent_calls]
        source, program.launch_sites = replace_launches(program.source, edits)
        if program.launch_sites:
            program.source = source
            program.edits |= {launch_site.edit.id for launch_site in program.launch_sites}
            program.edit_names |= {launch_site.name: launch_site.edit.name for launch_site in program.launch_sites}
        direct = [name for name in list(TAPED) if f"kernelopt.{name}" in program.edit_names]
        for name in direct:
            source = source.replace(f"torch.ops.kernelopt.{name}.default(", f"{name}(")
        if program.is_guarded and not program.extend:
            source = without_input_checks(source)
        program.module = load_wrapper(program, source)
        vars(program.module).update({name: TAPED[name] for name in direct})
        install(program, program.module)
        program.kernels = {kernel.hash: vars(program.module)[name] for name, kernel in kernels.items()}
        self.configurations.pin(program.kernels)
        return compiled


def launcher(edit: KernelEdit) -> Callable[..., Any]:
    return functools.partial(load_source(edit.source).launch, **edit.constants)


def load_wrapper(program: Program, source: str) -> ModuleType:
    """A module of its own for a rewritten wrapper, with the program's constants and edits bound."""
    key, path = PyCodeCache.write(source)
    module = PyCodeCache.load_by_key_path(key, path, attrs=dict(program.inductor.constants or {}))
    vars(module).update(
        {launch_site.name: launcher(launch_site.edit) for launch_site in program.launch_sites}, kernelopt_apart=apart
    )
    return module


def install(program: Program, wrapper: ModuleType) -> None:
    """Make the program run `wrapper`. Misaligned inputs are copied first, as its kernels assume."""
    compiled = program.inductor
    call = align_inputs_from_check_idxs(wrapper.call, compiled.inputs_to_check, compiled.mutated_input_idxs)

    def below_autograd(arguments: list[Any]) -> Any:
        """No gradient is recorded here, and each of its ops then costs the host less."""
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return call(arguments)

    compiled.current_callable = below_autograd
