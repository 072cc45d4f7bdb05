import importlib.resources
from pathlib import Path

import pytest

from kernelopt.ir.wrapper import Wrapper
from kernelopt.kernelbench import static_check
from kernelopt.kernelbench.bundle import Bundle, kernel_variables
from kernelopt.kernelbench.embedded.inductor_kernels import kernel_hashes

FIRST = """
import math as m
size, max = 1, 10
def total(): return size + max + m.floor(0.5)
"""
SECOND = '''
from __future__ import annotations
import operator as m
from os import sep
size = 2  # é stays
size_2 = 100

class Box:
    size = size + 1
    sizes = [size for _ in range(size)]
    def get(self):
        """Nothing to pass."""
    def outer(self): return "é", size

def grow():
    global size
    size += 1

def shadowed(size=size):
    return (lambda: size)()

def total():
    grow()
    return m.add(size, max(size_2, 0)), shadowed(size=7), shadowed(), Box.size, Box.sizes, Box().outer(), f"{size}"
'''


def joined(*sources):
    bundle, names = Bundle(), []
    for source in sources:
        names.append(bundle.claim(source))
        bundle.add("a section", source, names[-1])
    return bundle.text("# a header"), names


def test_modules_that_share_names_work_as_they_do_apart():
    text, names = joined(FIRST, SECOND)
    exec(text, together := {})
    for source, own in zip((FIRST, SECOND), names, strict=True):
        exec(source, apart := {})
        assert together[own["total"]]() == apart["total"]()
    assert "# é stays" in text


def sources(package):
    return [file.read_text() for file in importlib.resources.files(package).iterdir() if file.name.endswith(".py")]


def test_the_static_check_refuses_nothing_in_our_kernels_or_support_code():
    text, _ = joined(*sources("kernelopt.kernels"), *sources("kernelopt.kernelbench.embedded"))
    compile(text, "joined", "exec")
    assert not static_check.objections(text)
    assert static_check.objections(f"{text}\nclass Empty:\n    pass\n")


@pytest.mark.parametrize("file", sorted(Path(__file__).parents[1].glob("recorded/inductor_*.txt")))
def test_a_file_knows_inductors_kernels_by_the_hashes_that_edits_store(file):
    expected = {name: kernel.hash for name, kernel in Wrapper(file.read_text()).kernels.items()}
    assert expected
    assert kernel_hashes(file.read_text()) == expected


def test_no_function_gets_the_name_of_a_kernels_variable():
    variables = kernel_variables("@triton.jit\ndef kernel(x):\n    graph = row = x\ndef host():\n    other = 1")
    bundle = Bundle(not_callable=variables)
    assert bundle.claim("x = 1\ndef row(): ...\ndef other(): ...") == {"x": "x", "row": "row_2", "other": "other"}
    assert bundle.fresh("graph") == "graph_2"
