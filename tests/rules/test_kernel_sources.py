import pkgutil

import pytest

import kernelopt.kernels
from kernelopt.ir.recipe import GraphEdit
from kernelopt.rules.proposal import whole_source
from kernelopt.verify.static import objection


@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(kernelopt.kernels.__path__)])
def test_every_kernel_file_passes_the_static_gate(name):
    """The planner drops a proposal that does not, so its rule would never fire."""
    source = whole_source(name) + "\n\ndef entry():\n    return None\n"
    assert objection(GraphEdit(name, "rule", source, "entry"), "replace") is None
