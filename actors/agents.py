"""The actors of the five agents and of the Verifier. They keep no state, so every problem of a run shares them."""

import structlog

from actors import messages as m
from actors.device import client_for
from actors.gateway import llm_for
from actors.mailbox import Actor
from kernelopt.agents import analyst, executor, planner, profiler, summarizer

log = structlog.get_logger()


class Verifier(Actor):
    accepts = m.Verify

    async def serve(self, request: m.Verify) -> object:
        client = client_for(request)
        answer = await request.operation.perform(client)
        return m.Metered(answer, client.device_time)


class ProfilerAgent(Actor):
    accepts = m.ProfileRecipe

    async def serve(self, request: m.ProfileRecipe) -> object:
        client = client_for(request)
        profile = await profiler.profile(client, request.setup, request.recipe, request.counters)
        log.info("profiled", recipe=request.recipe.label, calls=len(profile.dispatch.calls), problem=profile.problem)
        return m.Metered(profile, client.device_time)


class StrategyAnalyst(Actor):
    accepts = m.Analyze

    async def serve(self, request: m.Analyze) -> object:
        analysis = analyst.analyze(request.setup, request.profile, request.ms)
        log.debug("analyzed", vendor_share=analysis.vendor_share, ceiling=analysis.ceiling)
        return analysis


class Planner(Actor):
    accepts = m.MakePlans | m.Advise

    async def serve(self, request: m.MakePlans | m.Advise) -> object:
        if isinstance(request, m.Advise):
            return await planner.plan_with_llm(llm_for(request), request.context, request.count)
        plans = planner.plan_from_rules(request.context)
        log.debug("planned", plans=[plan.name for plan in plans])
        return plans


class Executor(Actor):
    accepts = m.Execute

    async def serve(self, request: m.Execute) -> object:
        execution = await executor.execute(llm_for(request), request.context, request.plan, request.corrections)
        log.debug("executed", plan=request.plan.name, problem=execution.problem)
        return execution


class Summarizer(Actor):
    accepts = m.Summarize

    async def serve(self, request: m.Summarize) -> object:
        lesson = await summarizer.summarize(llm_for(request), request.attempt)
        log.debug("lesson", text=lesson.text)
        return lesson


AGENTS = (Verifier, ProfilerAgent, StrategyAnalyst, Planner, Executor, Summarizer)
