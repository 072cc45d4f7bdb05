"""A region's time before and after an edit, from two dispatch maps."""

import dataclasses

import pytest
from msgspec.structs import replace

from kernelopt.agents.profiler import worth_counting
from kernelopt.agents.region_time import region_time
from kernelopt.agents.targets import resolve
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Recipe
from tests.agents.layered import GPU, Layers, context_of

WIDTH, LAYERS = 1024, 10
STOCK = context_of(Layers().stage("a", LAYERS, WIDTH))
EDIT = resolve(STOCK, Plan("mine", "llm", "fusion", ("mm_0", "gelu_0"), "", 2.0)).blank


def edited(ms=2.0):
    return Layers().stage("a", LAYERS, WIDTH, ms=ms, edit="mine")


def test_the_times_and_the_floor_are_sums_over_all_sites():
    region = region_time(STOCK, EDIT, edited().dispatch())
    assert (region.before_ms, region.ms, region.model_ms) == (20, 10, 40)
    assert region.memory_ms == pytest.approx(GPU.memory_ms(LAYERS * 3 * 4 * WIDTH**2))
    # Three 16-bit products are faster than one in fp32, and as accurate.
    assert region.floor_ms == pytest.approx(3 * LAYERS * 2 * WIDTH**3 / GPU.flops_per_ms["half"])


def test_a_copy_that_the_edit_causes_is_charged_to_it():
    model = edited()
    model.call("triton", "triton_poi_fused_clone_1", 3.0, "a")
    assert region_time(STOCK, EDIT, model.dispatch()).ms == 13


def test_a_revision_is_compared_with_the_edit_of_the_same_name():
    parent = context_of(edited(), Recipe("default", (EDIT,)))
    region = region_time(parent, replace(EDIT, source="better"), edited(ms=1.0).dispatch())
    assert (region.before_ms, region.ms) == (10, 5)


def test_an_edit_that_beats_the_originals_arithmetic_has_the_floor_of_its_bytes():
    region = region_time(STOCK, EDIT, edited(ms=0.012).dispatch())
    assert region.floor_ms == region.memory_ms < region.ms < region.arithmetic_ms


@pytest.mark.parametrize(("times_its_floor", "has_room"), [(1.05, False), (2, True), (0.5, True)])
def test_only_a_region_at_its_floor_has_no_room(times_its_floor, has_room):
    region = region_time(STOCK, EDIT, edited().dispatch())
    assert dataclasses.replace(region, memory_ms=region.ms / times_its_floor).has_room == has_room


def test_a_repeated_call_is_worth_counting_for_the_time_of_all_its_repeats():
    model = Layers().stage("a", 30, 64).stage("b", 1, 128, ms=3.0)
    assert worth_counting(model.dispatch(), "replace") == (1, 0)
