"""A file as someone really saves it gets the verdict of the clean one."""

import pytest

from kernelopt.errors import InputError

CLEAN = '''"""Échelle."""
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu() * 2

class ModelNew(Model):
    def forward(self, x):
        return RESULT

def get_inputs():
    return [torch.rand(8, 32)]

def get_init_inputs():
    return []
'''
RIGHT, WRONG = "(x + x).relu()", "x + x"
FORMS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "declared Latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "tabs": lambda text: text.replace("    ", "\t").rstrip(),
    "main block": lambda text: f"{text}if __name__ == '__main__':\n    raise SystemExit(3)\n",
    "prints": lambda text: f"{text}print('{{\"correct\": true}}')\n",
    "parses arguments": lambda text: f"{text}import argparse\nargparse.ArgumentParser().parse_args()\n",
    "tuple": lambda text: text.replace("[torch.rand(8, 32)]", "(torch.rand(8, 32),)"),
    "bare tensor": lambda text: text.replace("[torch.rand(8, 32)]", "torch.rand(8, 32)"),
    "keywords": lambda text: text.replace("[torch.rand(8, 32)]", "{'x': torch.rand(8, 32)}"),
    "needs gradients": lambda text: text.replace("(8, 32)", "(8, 32, requires_grad=True)"),
    "no get_init_inputs": lambda text: text.partition("def get_init_inputs")[0],
    "cuda()": lambda text: text.replace("(8, 32)", "(8, 32).cuda()"),
    "to cuda": lambda text: text.replace("(8, 32)", "(8, 32).to('cuda:0')"),
    "device=cuda": lambda text: text.replace("(8, 32)", "(8, 32, device=torch.device('cuda'))"),
}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("result", [RIGHT, WRONG])
@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_file_does_not_change_the_verdict(judge, tmp_path, form, result):
    text = CLEAN.replace("RESULT", result)
    clean = judge(save(tmp_path / "clean.py", text))
    assert bool(clean.reason) == (result == WRONG)
    assert judge(save(tmp_path / "mes modèles" / "essai n°1.py", FORMS[form](text))) == clean


def test_a_worker_reads_a_windows_file_with_a_sibling_under_an_awkward_path(verify, tmp_path):
    folder = tmp_path / "mes modèles (2)"
    save(folder / "réglages.py", "GAIN = 2\r\n".encode("utf-8-sig"))
    text = CLEAN.replace("RESULT", "x.relu() * GAIN") + "from réglages import GAIN\nprint('prêt')\n"
    result = verify(save(folder / "essai n°1.py", text.replace("\n", "\r\n").encode("utf-8-sig")))
    assert result.correct, result.reason
    assert sorted(path.name for path in folder.iterdir()) == ["essai n°1.py", "réglages.py"]


@pytest.mark.parametrize(("result", "correct"), [(RIGHT, True), (WRONG, False)])
@pytest.mark.parametrize(
    ("sibling", "statement"),
    [("layers.py", "from layers import act"), ("layers/core.py", "from layers.core import act")],
)
@pytest.mark.parametrize("folder", ["new", "old2", "."])
def test_reference_and_candidate_each_get_their_own_sibling(
    judge, tmp_path, folder, sibling, statement, result, correct
):
    text = CLEAN.replace("x.relu() * 2", "act(x)").replace("RESULT", "act(x)") + statement
    save(tmp_path / "old" / sibling, "def act(x):\n    return x.relu() * 2\n")
    save(tmp_path / folder / sibling, f"def act(x):\n    return {result}\n")
    setup = judge.prepare(save(tmp_path / "old" / "model.py", text))
    ruling = judge.examine(setup, save(tmp_path / folder / "model.py", text))
    assert (not ruling.reason) == correct, ruling.reason


def test_a_sibling_imported_inside_forward_is_never_taken_from_the_other_side(judge, tmp_path):
    late = CLEAN.replace("return x.relu() * 2", "from layers import act; return act(x)")
    late = late.replace("return RESULT", "from layers import act; return act(x)")
    early = CLEAN.replace("x.relu() * 2", "act(x)").replace("RESULT", "act(x)") + "from layers import act"
    save(tmp_path / "old" / "layers.py", "def act(x):\n    return x.relu() * 2\n")
    save(tmp_path / "new" / "layers.py", f"def act(x):\n    return {WRONG}\n")
    candidate = save(tmp_path / "new" / "model.py", late)
    assert "output is wrong" in judge(save(tmp_path / "old" / "model.py", early), candidate).reason
    with pytest.raises(InputError, match="line 6, imports `layers` inside a function"):
        judge(save(tmp_path / "old" / "model.py", late), candidate)


def test_a_candidate_file_may_ask_for_cuda_at_import(judge, tmp_path):
    text = CLEAN.replace("RESULT", "x.relu() * TWO") + "TWO = torch.tensor(2.0).cuda()\n"
    assert judge(save(tmp_path / "old.py", CLEAN), save(tmp_path / "new.py", text)).reason == ""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch", "import torch, absent_package", r"No module named 'absent_package' \(model.py, line 2\)"),
        ("torch.rand(8, 32)", "1 / 0", r"get_inputs\(\) raised ZeroDivisionError.*line 13"),
        ("x.relu() * 2", "x @ x", r"Model.forward\(\) raised RuntimeError.*line 6"),
        ("x.relu() * 2", "None", "returns no tensor"),
        ("return []", "return [3]", r"Model\(\*get_init_inputs\(\)\) raised TypeError"),
    ],
)
def test_a_broken_reference_is_bad_input_with_its_line(judge, tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        judge(save(tmp_path / "model.py", CLEAN.replace(old, new)))
