"""The executor: it turns one plan into an edit."""

from kernelopt.agents.bundling import BadImport, Bundle, as_written, bundled
from kernelopt.agents.own_kernels import offers_for
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.prompt_text import about, render
from kernelopt.agents.targets import resolve
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import DispatchEdit, Edit
from kernelopt.llm.exchange import Ask, Correction, Failure, Malformed, Prompt, Reply, parse, schema_of
from kernelopt.record import Record, digest
from kernelopt.verify import static


class Execution(Record, frozen=True):
    """The executor's answer to one plan: an edit, or why there is none."""

    edit: Edit | None
    problem: str = ""  # why there is none
    reply: Reply | None = None  # where a model answered, and so can be corrected
    contract: str = ""
    failure: Failure | None = None  # of the service
    is_empty: bool = False  # the model gave no source, which is how it says that it is done


async def execute(ask: Ask, context: PlanningContext, plan: Plan, corrections: tuple[Correction, ...]) -> Execution:
    """A rule's plan comes with its edit."""
    return Execution(plan.edit) if plan.edit else await _execute_with_llm(ask, context, plan, corrections)


class _Code(Record, frozen=True, kw_only=True):
    notes: str = ""
    source: str


async def _execute_with_llm(
    ask: Ask, context: PlanningContext, plan: Plan, corrections: tuple[Correction, ...]
) -> Execution:
    """The model writes only the source. Where that goes, and what it must match, is decided here."""
    target = resolve(context, plan)
    if isinstance(target.blank, DispatchEdit):
        return Execution(target.blank)
    known = about(context)
    system = render("executor_system", **known, imports=sorted(static.ALLOWED_IMPORTS - {"__future__"}))
    request = render(
        "executor_request",
        **known,
        plan=plan,
        contract=target.contract,
        previous=as_written(target.previous),
        own_kernels=offers_for(target.ops, context.setup),
        counters=target.counters,
    )
    name = f"{context.iteration}-code-{digest(context.recipe.id, plan)[:8]}"
    reply = await ask(Prompt(name, "executor", system, request, schema_of(_Code), corrections))
    if reply.failure not in (None, "cut_off"):
        return Execution(None, f"No code was written: {reply.detail}.", failure=reply.failure)
    try:
        source = parse(reply, _Code).source
        bundle = bundled(source) if _may_import(context) else Bundle(source, source)
    except (Malformed, BadImport) as error:
        return Execution(None, str(error), reply)
    # The model's own text first, so that nothing of ours can stand in for a part that it lacks.
    for text in dict.fromkeys(bundle):
        if objection := static.objection(
            target.edit(text), context.setup.settings.vendor, context.profile.dispatch.file
        ):
            return Execution(None, objection, reply, is_empty=not source.strip())
    return Execution(target.edit(bundle.whole), "", reply, target.contract)


def _may_import(context: PlanningContext) -> bool:
    """A Triton or Helion file stays the user's own."""
    return context.setup.settings.search.own_kernels and not context.profile.dispatch.file
