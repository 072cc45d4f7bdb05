import copy
import shutil
import sys

import pytest

from kernelopt import runs
from kernelopt.errors import InputError
from kernelopt.settings import Settings
from kernelopt.store.run import RunDirectory, RunRequest
from kernelopt.workload.problem import import_source
from kernelopt.workload.source import MAX_FILES, MAX_SOURCE_BYTES, read_source, read_workload


def test_a_file_at_the_size_limit_is_read_and_a_larger_one_refused(tmp_path):
    path = tmp_path / "model.py"
    path.write_bytes(b"#" * MAX_SOURCE_BYTES)
    assert len(read_source(path).texts["model.py"]) == MAX_SOURCE_BYTES
    path.write_bytes(b"#" * (MAX_SOURCE_BYTES + 1))
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        read_source(path)


def test_too_many_siblings_are_refused(tmp_path):
    for index in range(MAX_FILES + 1):
        (tmp_path / f"part{index}.py").write_text(f"import part{index + 1}")
    with pytest.raises(InputError, match="imports over 200 files"):
        read_source(tmp_path / "part0.py")


def test_only_imported_siblings_travel_with_a_file(tmp_path):
    (tmp_path / "blocks").mkdir()
    files = {
        "model.py": "import torch\nfrom blocks import attention",
        "blocks/__init__.py": "",
        "blocks/attention.py": "from .mask import causal",
        "blocks/mask.py": "import model",
    }
    for name, text in (files | {"notes.py": ""}).items():
        (tmp_path / name).write_text(text)
    assert read_source(tmp_path / "model.py").texts == files


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """Write a model file with this import into a package."""
    for name in ("path", "argv", "dont_write_bytecode"):
        monkeypatch.setattr(sys, name, copy.copy(getattr(sys, name)))

    def shop(line, marked=True):
        files = {"sizes.py": "WIDTH = 1", "nets/near.py": "from ..sizes import WIDTH", "nets/bare.py": "WIDTH = 1"}
        files |= {"nets/model.py": f"{line}\nModel = get_inputs = None"}
        for name, text in (files | ({"__init__.py": "", "nets/__init__.py": ""} if marked else {})).items():
            (file := tmp_path / "src/shop" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return tmp_path / "src/shop/nets/model.py"

    yield shop
    for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "bare")]:
        del sys.modules[name]


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "from .near import WIDTH",
        "from ..sizes import WIDTH",
        "from .. import sizes; WIDTH = sizes.WIDTH",
        "from shop.sizes import WIDTH",
        "import shop.nets.near; WIDTH = shop.nets.near.WIDTH",
        "from . import near; from bare import WIDTH",
    ],
)
def test_a_file_in_a_package_imports_from_it_here_and_on_another_machine(shop, tmp_path, line, marked, moved):
    source = read_source(shop(line, marked))
    assert (source.name, source.root) == ("shop/nets/model.py", tmp_path / "src")
    if moved:
        shutil.rmtree(tmp_path / "src")
    assert import_source(source, "kernelopt_model").WIDTH == 1


def test_a_file_that_needs_no_package_is_read_alone(shop):
    assert list(read_source(shop("import bare")).texts) == ["model.py", "bare.py"]


def test_an_installed_package_does_not_travel_and_its_run_goes_on_where_it_must(shop, tmp_path):
    path, run = shop("from shop.sizes import WIDTH"), RunDirectory(tmp_path / "run")
    sys.path.append(str(tmp_path / "src"))
    run.write_request(RunRequest(read_workload(path), Settings()))
    assert list(read_source(path).texts) == ["model.py"]
    sys.path.pop()
    runs.check_unchanged(run, read_workload(path))
    with pytest.raises(InputError, match="Start a new run"):
        runs.check_unchanged(run, read_workload(shop("from shop.sizes import WIDTH as OTHER")))


def test_line_ends_and_encodings_do_not_change_the_hash(tmp_path):
    hashes = set()
    for encoding, end in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        (tmp_path / "model.py").write_bytes(f"name = 'é'{end}size = 2{end}".encode(encoding))
        hashes.add(read_source(tmp_path / "model.py").hash)
    assert len(hashes) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not define `Model`"),
        (b"class Model: ...", "does not define `get_inputs`"),
        (b"x = 1\ndef f(:\n", "line 2: syntax error"),
        (b"\n\n\nname = '\xe9'", "Save it as UTF-8"),
        (b"x = 1\0", "syntax error|UTF-8"),
    ],
)
def test_an_unusable_file_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "model.py").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_workload(tmp_path / "model.py")


def test_a_missing_file_and_a_folder_are_told_apart(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_source(tmp_path / "absent.py")
    with pytest.raises(InputError, match="is a folder"):
        read_source(tmp_path)


def test_a_checkpoint_is_named_as_one(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"PK\x03\x04\xff")
    with pytest.raises(InputError, match="is a checkpoint"):
        read_source(tmp_path / "model.pt")
