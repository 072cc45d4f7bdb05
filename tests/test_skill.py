"""The skill file teaches only commands, options, fields and files that KernelOpt has."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from kernelopt.cli.main import app
from kernelopt.config import resolve
from kernelopt.result import Result
from kernelopt.search.diagnosis import Diagnosis
from kernelopt.settings import Settings
from kernelopt.verify.standalone import Verification
from kernelopt.workload.source import read_workload

SKILL = Path(__file__).parents[1] / "skills" / "kernelopt" / "SKILL.md"
TEXT = SKILL.read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE)


def test_the_front_matter_names_the_folder_and_has_a_description():
    name, description = re.match(r"---\nname: (.+)\ndescription: (.+)\n---\n", TEXT).groups()
    assert name == SKILL.parent.name
    assert len(description) <= 1024
    assert ": " not in description  # YAML would take it for a mapping


def test_every_command_parses_and_gives_valid_settings():
    commands, taught = typer.main.get_command(app).commands, set()
    for line in "".join(blocks("sh")).splitlines():
        program, name, *arguments = shlex.split(line)
        options = commands[name].make_context(name, arguments).params
        resolve(**{key: value for key, value in options.items() if key in Settings.__struct_fields__ and value})
        assert (program, options["json"]) == ("kernelopt", True)
        taught.add(name)
    assert taught >= {"profile", "verify", "optimize"}


@pytest.mark.parametrize(
    ("command", "printed"), [("profile", Diagnosis), ("optimize", Result), ("verify", Verification)]
)
def test_every_field_is_one_that_its_command_prints(command, printed):
    table = TEXT.partition(f"| Field of {command} |")[2].partition("\n\n")[0]
    assert set() < set(re.findall(r"`(\w+)`", table)) <= set(printed.__struct_fields__)


def test_the_model_file_is_taken_and_runs(tmp_path):
    (file := tmp_path / "model.py").write_text(source := blocks("python")[0])
    assert read_workload(file).language == "torch"
    exec(source, names := {})
    assert names["Model"](*names["get_init_inputs"]())(*names["get_inputs"]()).shape == (512,)
