"""Running the user's own model on its cases, to learn the `Facts` about it."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from msgspec.structs import replace

from kernelopt.compiler import flags
from kernelopt.compiler.internals import synchronize, version_of
from kernelopt.compiler.precision import NARROW, Observed, generator_states
from kernelopt.compiler.size_guards import SizeGuards, marked
from kernelopt.compiler.tracing import traced
from kernelopt.errors import InputError
from kernelopt.ir.interface import Interface
from kernelopt.runtime.examples import example_of, mapped, tensors_of
from kernelopt.runtime.signature import signature_of
from kernelopt.verify.worker.reference import restored
from kernelopt.verify.worker.special_values import SpecialValues
from kernelopt.verify.worker.tensors import address, checksum, leaves, magnitude
from kernelopt.workers.protocol import Facts, WithoutDomains
from kernelopt.workload.arguments import as_tensor, attributes_of, tensors_in, unshared
from kernelopt.workload.draws import Edge, check_domains, edges_of, input_tensors, is_exact
from kernelopt.workload.problem import Domain, Inputs, KernelModule, Problem, blamed, host_random_state
from kernelopt.workload.shape_range import case_at, fixed_interface, interface_of
from kernelopt.workload.state import slots_of, state_of
from kernelopt.workload.weights import stored_weights, variable_tensors

_MISSING = object()
_FIXED = "or give fixed cases with dynamic_shapes=False"


def inspect(problem: Problem) -> Facts:
    model, device = problem.model, problem.device
    with blamed("get_inputs()"):
        cases = unshared(problem.cases(0))
    if not cases:
        raise InputError("There are no sample inputs: give at least one case.")
    if any(tensor.layout != torch.strided or tensor.is_nested for inputs in cases for tensor in tensors_in(inputs)):
        raise InputError(
            "Sparse and nested inputs cannot be redrawn. Pass dense tensors, and convert them in forward()."
        )
    if any(map(torch.nn.parameter.is_lazy, state_of(model).values())):
        raise InputError("The model has lazy layers with no weights yet. Give their sizes, or call them in __init__.")
    interface = interface_of(model, cases, problem.dynamic_shapes)
    if interface.dimensions:
        with restored(model, tuple(_stamps(model))), blamed("Model.forward()"):
            args, kwargs = mapped(cases[0], torch.clone)
            model(*args, **kwargs)
        if objection := _objection(model, interface, cases):
            if problem.dynamic_shapes is not None:
                raise InputError(objection)
            interface = fixed_interface(cases)
    cases = [mapped(case_at(interface, cases, sizes), torch.clone) for sizes in interface.timed] or cases
    entry = "run()" if isinstance(model, KernelModule) else "Model.forward()"
    changed_inputs: set[int] = set()
    changed_state: set[str] = set()
    finite, random, eager_ms, least_bytes = True, False, 0.0, []
    observed, changes_containers, returns_inputs = Observed(device), False, False
    edges: list[Edge] = []
    all_edges: list[Edge] = []
    weights, tables = variable_tensors(model)
    signatures = tuple(signature_of(*inputs) for inputs in cases)
    for inputs in cases:
        check_domains(problem.domains, inputs)
        tensors, before = tensors_in(inputs), _stamps(model)
        stamps = [_stamp(tensor) for tensor in tensors]
        generators = generator_states(device), host_random_state()
        special = SpecialValues({name: tensor for name, tensor, _ in input_tensors(inputs, {}) if is_exact(tensor)})
        (args, kwargs), attributes = mapped(inputs), attributes_of(inputs)
        with restored(model, tuple(before)):
            with blamed(entry), observed, special:
                result = list(filter(torch.is_tensor, leaves(model(*args, **kwargs)).values()))
                synchronize()
            after = _stamps(model)
        if replaced := dict(attributes.items() - attributes_of(inputs).items()):
            raise InputError(
                f"{entry} replaces {min(replaced)} of an input, so no two calls are alike. "
                "Keep such state in tensors of a fixed shape, and write to them in place, as a static cache does."
            )
        changes_containers |= example_of(args, kwargs) != example_of(*inputs)
        returns_inputs |= not set(map(address, result)).isdisjoint(map(address, tensors))
        edges += edges_of(inputs, problem.domains, special.found)
        all_edges += edges_of(inputs, {}, special.found) if problem.domains else []
        random |= observed.random or generators != (generator_states(device), host_random_state())
        changed_inputs |= {index for index, tensor in enumerate(tensors) if _stamp(tensor) != stamps[index]}
        changed_state |= {name for name in before if after.get(name, _MISSING) != before[name]}
        if not result and not changed_inputs:
            raise InputError(f"{entry} returns no tensor, so there is nothing to check or to speed up.")
        finite &= all(magnitude(part.to_dense())[1] for part in result if part.is_floating_point())
        held = {id(tensor): tensor for tensor in (*tensors, *stored_weights(model).values(), *result)}
        least_bytes.append(sum(tensor.numel() * tensor.element_size() for tensor in held.values()))
        del result, held
        args, kwargs = mapped(inputs)
        with restored(model, tuple(changed_state)), blamed(entry):
            start = time.perf_counter()
            model(*args, **kwargs)
            synchronize()
            eager_ms += (time.perf_counter() - start) * 1000
    floats = [t for t in (*tensors_in(cases[0]), *model.parameters()) if t.is_floating_point()]
    without_domains = WithoutDomains(_integer_inputs(cases, {}), tuple(dict.fromkeys(all_edges)))
    only_reads = not (changed_inputs or changes_containers or returns_inputs or observed.restrides)
    return Facts(
        signatures=signatures,
        flags=flags.changed(),
        input_bytes=max(sum(tensor.nbytes for tensor in tensors_in(inputs)) for inputs in cases),
        least_bytes=min(least_bytes),
        peak_bytes=torch.cuda.max_memory_allocated() if device.type == "cuda" else 2 * max(least_bytes),
        eager_ms=eager_ms,
        clears_cache=hasattr(model, "kernelopt_clears_cache"),
        changed_inputs=tuple(sorted(changed_inputs)),
        changed_state=tuple(sorted(changed_state)),
        has_weights=bool(weights),
        finite=finite,
        random=random,
        narrow=observed.narrow,
        all_narrow=bool(floats) and all(tensor.dtype in NARROW for tensor in floats),
        tf32=observed.tf32,
        products=observed.products or isinstance(model, KernelModule),  # no dispatch mode sees inside a kernel
        reinterprets=observed.reinterprets,
        integer_inputs=_integer_inputs(cases, problem.domains),
        edges=tuple(dict.fromkeys(edges)),
        weights=weights,
        tables=tables,
        interface=replace(interface, autocast=flags.autocast(device.type), only_reads=only_reads),
        changes_containers=changes_containers,
        without_domains=without_domains if problem.domains else None,
    )


def _integer_inputs(cases: list[Inputs], domains: Mapping[int | str, Domain]) -> tuple[str, ...]:
    named = (entry for inputs in cases for entry in input_tensors(inputs, domains))
    return tuple(dict.fromkeys(name for name, tensor, domain in named if is_exact(tensor) and domain != "given"))


def _objection(model: torch.nn.Module, interface: Interface, cases: list[Inputs]) -> str | None:
    """Why the range cannot be served: the model fails at one of its sizes, or each would need its own compile."""
    state = tuple(_stamps(model))
    for sizes in sorted(interface.compile_order, key=interface.examples[0].elements_at):
        args, kwargs = mapped(case_at(interface, cases, sizes), torch.clone)
        try:
            with restored(model, state), blamed("Model.forward()"):
                model(*args, **kwargs)
                synchronize()
        except InputError as error:
            where = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            return f"The model itself cannot run the range. With {where}: {error} Narrow the range, {_FIXED}."
    guards, sizes = SizeGuards(interface), interface.timed[0]
    args, kwargs = call = mapped(case_at(interface, cases, sizes), torch.clone)

    def note(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        guards.note(sizes)
        return graph.forward

    tensors = tensors_of(interface.examples[0], call)
    with restored(model, state), marked((tensor, node.axes) for node, tensor in tensors), blamed("Tracing the model"):
        traced(type(model).__call__, note, static=False)(model, *args, **kwargs)
    if pinned := guards.pinned(sizes):
        return (
            f"The model's code takes {pinned[0]} as a constant, as a Python loop over it or int() does, so each size "
            f"would be compiled anew. Leave that dimension out of the range, {_FIXED}."
        )
    return None


def _stamp(value: Any) -> tuple[int, ...]:
    """Equal before and after a call only if the call neither replaced the value nor wrote to it."""
    if (tensor := as_tensor(value)) is not None:
        return id(value), version_of(tensor), int(checksum(tensor))
    return (id(value),)


def _stamps(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    return {
        name: _stamp(table[key])
        for name, (table, key) in slots_of(model).items()
        if isinstance(table[key], int | float | None) or as_tensor(table[key]) is not None
    }
