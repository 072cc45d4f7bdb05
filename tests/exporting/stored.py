"""Finished runs, written without a search."""

from pathlib import Path

import torch
from msgspec.structs import replace

from kernelopt.ir.recipe import GraphEdit, Recipe
from kernelopt.result import CaseResult
from kernelopt.runtime.signature import signature_of
from kernelopt.store.artifact import write_artifact
from kernelopt.store.files import write_json
from kernelopt.store.run import RunDirectory
from kernelopt.workload.source import read_workload
from tests.compiler.replay import graphs_of, pattern_of

FIXTURES = Path(__file__).parents[1] / "store/fixtures"
_SUMMED = RunDirectory(FIXTURES / "v2/campaign/problems/summed")


def built(source, device="cpu"):
    """The model in eval mode, and its inputs."""
    namespace = {}
    exec(source, namespace)
    model = namespace["Model"](*namespace.get("get_init_inputs", list)())
    return model.to(device).eval(), [x.to(device) if torch.is_tensor(x) else x for x in namespace["get_inputs"]()]


def edit_at(model_source, op, source, name=None, device="cpu", **constants):
    """An edit that puts `entry` of the source in the place of one op."""
    model, inputs = built(model_source, device)
    with torch.no_grad():
        pattern = pattern_of(graphs_of(model, *inputs)[0], op, **constants)
    return GraphEdit(name or f"own {op}", "llm", source, "entry", (pattern,))


def stored_run(folder, source, *edits, mode="eager", configurations=None, device="cpu", **changes):
    run, file = RunDirectory(folder / "run"), folder / "net.py"
    file.write_text(source)
    case = CaseResult(signature_of(tuple(built(source, device)[1]), {}), 2.0, 1.0, 2.0)
    name = torch.cuda.get_device_name() if device == "cuda" else "A host (CPU, 1 threads)"
    result = replace(_SUMMED.read_result(), problem=file.name, cases=(case,), edits_by_case=(), device=name, **changes)
    run.write_request(replace(_SUMMED.read_request(), workload=read_workload(file)))
    write_json(run.result, result)
    write_artifact(run.artifact, result, Recipe(mode, edits, configurations))
    return run
