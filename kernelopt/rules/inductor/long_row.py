"""Makes a reduction that loops over a long row twice read it once, with the row spread over many programs."""

from collections.abc import Iterator

from kernelopt.ir.recipe import KernelEdit
from kernelopt.rules.inductor.row_split import launch_settings, split_rows
from kernelopt.rules.proposal import Proposal, RuleContext


def propose(context: RuleContext) -> Iterator[Proposal]:
    if context.has_range:  # the edit holds the grid and the row's length
        return
    for kernel, source in context.dispatch.kernel_sources.items():
        calls = [call for call in context.dispatch.calls if call.kernel == kernel]
        ms = sum(call.ms for call in calls)
        floor = sum(context.hardware.memory_ms(call.bytes) for call in calls)
        if ms > floor and (split := split_rows(source)):
            evidence = f"{calls[0].name} takes {ms:.3g} ms, where one pass over memory needs {floor:.3g} ms"
            for rank, settings in enumerate(launch_settings(split.row_length, context.hardware.multiprocessors)):
                edit = KernelEdit(
                    f"read long rows once (block {settings['block']}, {settings['num_warps']} warps)",
                    "rule",
                    split.source,
                    (kernel,),
                    settings,
                )
                yield Proposal(edit, "fewer_passes", evidence, (ms - floor) * 0.9**rank)
