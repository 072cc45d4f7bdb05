import ast
import pkgutil
from collections import Counter

import pytest

import kernelopt.kernels
from kernelopt.ir.recipe import GraphEdit
from kernelopt.rules.proposal import whole_source
from kernelopt.verify.static import objection

KERNELS = [each.name for each in pkgutil.iter_modules(kernelopt.kernels.__path__)]


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_file_passes_the_static_gate(name):
    """The planner drops a proposal that does not, so its rule would never fire."""
    source = whole_source(name) + "\n\ndef entry():\n    return None\n"
    assert objection(GraphEdit(name, "rule", source, "entry"), "replace") is None


@pytest.mark.parametrize("name", KERNELS)
def test_no_function_hides_one_of_a_file_that_is_copied_in(name):
    names = Counter(node.name for node in ast.parse(whole_source(name)).body if isinstance(node, ast.FunctionDef))
    assert [each for each, count in names.items() if count > 1] == []
