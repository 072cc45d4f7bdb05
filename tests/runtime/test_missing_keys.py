"""A key or a variable that the model looks for takes effect when it comes, changes or goes. No other one matters."""

import collections
import os

import pytest
import torch
from torch.testing import assert_close

import kernelopt
from kernelopt.ir.recipe import Recipe
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of

pytestmark = pytest.mark.usefixtures("without_inductor")
NAME = "LOOKED_FOR"


def caught(table, name):
    try:
        return table[name]
    except KeyError:
        return "1"


READS = {
    "caught": caught,
    "caught, by a literal": lambda table, name: caught(table, "LOOKED_FOR"),
    "get": lambda table, name: table.get(name, "1"),
    "a computed name": lambda table, name: table.get(name.lower().upper(), "1"),
    "in": lambda table, name: table[name] if name in table else "1",  # noqa: SIM401
}
OF_VARIABLES = READS | {"getenv": lambda table, name: os.getenv(name, "1")}
OF_VARIABLES["getenvb"] = lambda table, name: os.getenvb(name.encode(), b"1")
OF_ALL = {
    "copy": lambda table, name: table.copy().get(name, "1"),
    "items": lambda table, name: max([value for key, value in table.items() if key == name], default="1"),
}


class Reader(torch.nn.Module):
    def __init__(self, table, read):
        super().__init__()
        self.table, self.read, self.name = table, read, NAME

    def forward(self, x):
        return x * int(self.read(self.table, self.name))


def delivered(table, read):
    signatures = [signature_of((torch.ones(2),), {})]
    return optimized_module(Reader(table, read).eval(), Recipe("default"), signatures)


def assert_follows(table, read):
    module, x = delivered(table, read), torch.ones(2)
    for value in (None, 3, 5, None, 3):
        table.update({NAME: str(value)}) if value else table.pop(NAME, None)
        assert_close(module(x), x * (value or 1))


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    monkeypatch.setenv(NAME, "1")  # to be removed afterwards


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict, collections.ChainMap])
def test_a_key_of_a_mapping(kind, read):
    assert_follows(kind(), READS[read])


@pytest.mark.parametrize("read", OF_VARIABLES | OF_ALL)
def test_an_environment_variable(read):
    assert_follows(os.environ, (OF_VARIABLES | OF_ALL)[read])


@pytest.mark.parametrize("read", OF_VARIABLES)
def test_another_variable_compiles_nothing(read, monkeypatch):
    monkeypatch.delenv(NAME)
    module = delivered(os.environ, OF_VARIABLES[read])
    module(torch.ones(2))
    compiled = kernelopt.stats(module)["compiled"]
    monkeypatch.setenv("NOT_LOOKED_FOR", "0")
    module(torch.ones(2))
    assert kernelopt.stats(module)["compiled"] == compiled == 1
