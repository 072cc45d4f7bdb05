import functools
import gc
import os
import shutil
import subprocess
import sys

import pytest
import torch

gc.set_threshold(50_000)  # at the default, collecting takes a tenth of the time
# Or each worker that compiles would first try out the CPU's vector instructions, in subprocesses.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"

pytest_plugins = ["tests.verify.fixtures"]


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=5, help="on how many seeds each right candidate must be accepted")


def pytest_collection_modifyitems(items):
    """Files are dealt to the runners in order, and a long one near the end would leave the other runner idle.

    A runner's Ray cluster lives from its first use to the end, and costs time even when idle. So those tests come
    late, with only short files after them.
    """
    places = {"tests/verify/test_cases.py": -1, "tests/cluster/": 1, "tests/kernels/": 2, "tests/rules/": 2}
    items.sort(key=lambda item: next((at for start, at in places.items() if item.nodeid.startswith(start)), 0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def fresh_torch():
    """Which files share a runner differs from run to run, so no test may see what another left."""
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def unprofiled_guards():
    """Dynamo flushes the CPU's caches after each compile, only to log how long its guards take."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_users_memory(tmp_path_factory):
    """A search tries the edits that its cache's memory holds, so no test may use the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def compile_cache(request):
    """One for every worker in the suite, since a cold one costs half a minute.

    It outlasts the session, so a test that searches with an LLM must give `memory` a value.
    """
    folder = request.config.cache.mkdir("compiled")
    yield folder
    if (edits := folder / "memory/edits").exists():
        shutil.rmtree(edits, ignore_errors=True)
        pytest.fail("A test has kept an LLM's edit where other tests' searches would try it. Set its `memory`.")


@pytest.fixture
def device():
    """Where Triton kernels run: the GPU, or else the interpreter on the CPU."""
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def run_uninterpreted(tmp_path, pytestconfig):
    """Runs a module in a process where Triton compiles its kernels, and returns what it prints."""

    def run(module):
        environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
        command, root = [sys.executable, "-m", module], pytestconfig.rootpath
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def without_inductor(monkeypatch):
    """A stock mode runs Dynamo's graph as it is, which is quicker where only the guards are tested."""
    monkeypatch.setattr("kernelopt.compiler.stock._inductor_or_eager", lambda options, graph, inputs: graph.forward)


@pytest.fixture
def interpreted_loop_bounds(monkeypatch):
    """Triton 3.6's interpreter calls int() on a one-element array for `range`, which NumPy 2.5 refuses."""
    from triton.runtime import interpreter  # only after TRITON_INTERPRET is set

    patch = interpreter._patch_lang_tensor

    def patch_with_item(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_item)


@pytest.fixture(autouse=True)
def interpreted_comparisons(monkeypatch):
    """Triton 3.9's interpreter gives a comparison its operands' type, and then refuses it as a mask."""
    if HAS_GPU:
        return
    from triton.runtime import interpreter

    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed(*args):
        result = binary_op(*args)
        return interpreter.TensorHandle(result.data, interpreter.tl.int1) if result.data.dtype == bool else result

    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", typed)


@pytest.fixture(autouse=True)
def interpreted_calls(monkeypatch):
    """The interpreter patches the whole language anew at each call of a device function. Once a launch is enough."""
    if HAS_GPU:
        return
    from triton.runtime import interpreter

    patch, launch = functools.cache(interpreter._patch_lang), interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        patch.cache_clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
