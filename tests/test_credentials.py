"""Which of the user's variables reach a worker, and that no value of a credential is shown."""

import pytest

from actors.variables import on_node
from kernelopt import runs
from kernelopt.errors import InputError, KernelOptWarning, describe
from kernelopt.settings import Settings
from kernelopt.workers.environment import model_environment, worker_environment
from kernelopt.workload.problem import blamed
from kernelopt.workload.spec import FileWorkload, SourceFile

KEPT = {
    "ACTIVATION": "tanh",
    "TOKENIZERS_PARALLELISM": "false",
    "TOKENIZER": "bert-base",
    "MAX_TOKENS": "1048576",
    "PAD_TOKEN_ID": "50256",
    "NUM_KEY_VALUE_HEADS": "8",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "KEYPOINTS": "coco",
    "PWD": "/home/me",
    "SSL_CERT_FILE": "/etc/ca.pem",
    "HF_ENDPOINT": "http://127.0.0.1:9/hub?revision=main",
    "REPOSITORY": "ssh://git@127.0.0.1/model",
    "https_proxy": "http://me:dummy@127.0.0.1:9",
}
WITHHELD = {
    **dict.fromkeys(("HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "openai_api_key"), "dummy"),
    **dict.fromkeys(("MYSQL_PWD", "GITHUB_PAT", "SSH_AUTH_SOCK", "GOOGLE_APPLICATION_CREDENTIALS"), "dummy"),
    "PGPASSWORD": "1234",
    "PIP_INDEX_URL": "https://dummy@127.0.0.1:9/simple",
    "QUEUE": "redis://:dummy@127.0.0.1:9",
    "WEIGHTS": "https://127.0.0.1:9/model?sv=1&sig=dummy",
    "STORAGE": "Name=me;AccountKey=dummy",
}


def test_a_worker_gets_every_variable_but_credentials():
    environment = worker_environment(KEPT | WITHHELD, "cpu", None)
    assert environment.items() >= KEPT.items()
    assert environment.keys() & WITHHELD.keys() == set()


@pytest.mark.parametrize("joined", [False, True])
def test_the_users_variables_and_named_credentials_get_through_ray(joined):
    users = {
        "ACTIVATION": "tanh",
        "HF_TOKEN": "dummy",
        "API_KEY": "dummy",
        "HOME": "/mine",
        "CUDA_VISIBLE_DEVICES": "2,3",
    }
    actors = {"ACTIVATION": "relu", "NODE_SECRET": "dummy", "HOME": "/node", "CUDA_VISIBLE_DEVICES": "3"}
    workers = worker_environment(on_node(model_environment(users, ["HF_TOKEN"]), actors, joined), "cuda", None)
    assert {name: workers[name] for name in workers.keys() & {*users, *actors}} == {
        "ACTIVATION": "tanh",
        "HF_TOKEN": "dummy",
        "HOME": "/node" if joined else "/mine",
        "CUDA_VISIBLE_DEVICES": "3",
    }


def test_an_error_shows_no_credential(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "dummy-token")
    error = OSError("dummy-token was refused by http://me:dummy@127.0.0.1:9/path")
    assert describe(error) == "OSError: *** was refused by http://***@127.0.0.1:9/path"


def test_a_model_that_misses_a_credential_is_told_of_the_setting(monkeypatch):
    for name, value in model_environment({"SERVICE_TOKEN": "dummy"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=r"SERVICE_TOKEN looks like a credential.*pass_env"), blamed("Importing"):
        raise KeyError("SERVICE_TOKEN")


@pytest.mark.filterwarnings("error")
def test_a_file_that_names_a_withheld_variable_gets_a_warning(monkeypatch):
    monkeypatch.setenv("CACHE_KEY", "dummy")
    workload = FileWorkload(SourceFile("net.py", {"net.py": "os.environ.get('CACHE_KEY')"}), ".")
    runs.warn_of_withheld(workload, Settings(pass_env=("CACHE_KEY",)))
    with pytest.warns(KernelOptWarning, match="--pass-env CACHE_KEY"):
        runs.warn_of_withheld(workload, Settings())
