"""Gives a Triton or Helion file the launch settings that were fastest in its profile."""

from collections.abc import Iterator

from kernelopt.ir.recipe import WHOLE_FILE, KernelEdit
from kernelopt.rules.proposal import Proposal, RuleContext


def propose(context: RuleContext) -> Iterator[Proposal]:
    file = context.dispatch.file
    if file and file.tuned and file.tuned_ms:
        evidence = f"it ran in {file.tuned_ms:.3g} ms with other settings, against {context.dispatch.ms:.3g} ms"
        saving = context.ms * (1 - file.tuned_ms / context.dispatch.ms)
        yield Proposal(KernelEdit(file.changes, "rule", file.tuned, WHOLE_FILE), "launch_settings", evidence, saving)
