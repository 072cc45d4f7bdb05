"""The paper's accuracy rule, beside the strict one."""

from pathlib import Path

import pytest

WRONG = Path(__file__).parents[1] / "verify/cases/wrong"
PAPER = {"gates": {"accuracy": "paper"}}


@pytest.fixture
def reason(judge):
    return lambda case, **settings: judge(WRONG / f"{case}.py", **settings).reason


def test_fp16_operands_on_positive_data_pass_the_papers_rule_but_not_the_strict_one(reason):
    assert reason("half_precision_operands", **PAPER) == ""
    assert "lower precision" in reason("half_precision_operands")


def test_the_papers_rule_still_rejects_a_different_result(reason):
    assert "is not close to the reference's" in reason("last_leaf_wrong", **PAPER)
