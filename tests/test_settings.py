import math

import pytest

from kernelopt.config import resolve
from kernelopt.errors import InputError
from kernelopt.settings import Search


@pytest.fixture
def config(tmp_path):
    return tmp_path / "settings.toml"


def test_the_default_search_has_the_papers_sizes():
    assert resolve().search == Search(iterations=5, plans=4, beam=4)


def test_options_override_the_file_which_overrides_the_effort(config):
    config.write_text('effort = "thorough"\nseed = 1\nvendor = "keep"\n[search]\nplans = 2\n')
    settings = resolve(config, seed=0, vendor=None, search={"beam": 3})
    assert (settings.seed, settings.vendor) == (0, "keep")
    assert settings.search == Search(iterations=10, plans=2, beam=3, improvements=4, tune_seconds=600)


def test_quick_effort_leaves_out_max_autotune():
    assert resolve(effort="quick").timing.modes == ("eager", "default", "reduce-overhead")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"efort": "quick"}, "Unknown setting 'efort'. Did you mean 'effort'?"),
        ({"search": {"beem": 2}}, "Unknown setting 'search.beem'. Did you mean 'search.beam'?"),
        ({"iterations": 2}, "Unknown setting 'iterations'. Did you mean 'search.iterations'?"),
    ],
)
def test_an_unknown_key_suggests_the_nearest(given, message):
    with pytest.raises(InputError) as raised:
        resolve(**given)
    assert str(raised.value) == message


def test_a_key_that_is_like_none_gets_the_list():
    with pytest.raises(InputError, match="Choose from: device, effort, "):
        resolve(dynamic_shapes=2)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"search": {"iterations": 0}}, r"'search.iterations'.*>= 1"),
        ({"search": {"beam": 257}}, r"'search.beam'.*<= 256"),
        ({"search": 3}, "'search'"),
        ({"timing": {"rounds": 2}}, r"'timing.rounds'.*>= 3"),
        ({"timing": {"modes": []}}, r"'timing.modes'.*length >= 1"),
        ({"timing": {"modes": ["fast"]}}, r"'timing.modes'.*Choose from: eager, default"),
        ({"seed": 2**32}, "'seed'"),
        ({"budget_minutes": 0}, "'budget_minutes'"),
        ({"budget_minutes": math.nan}, "'budget_minutes'"),
        ({"budget_minutes": math.inf}, "'budget_minutes'"),
        ({"pass_env": ["HF_TOKEN=dummy"]}, "'pass_env'"),
        ({"device": "tpu"}, "Choose from: cuda, cpu"),
    ],
)
def test_a_value_out_of_range_names_the_setting_and_its_limit(given, cause):
    with pytest.raises(InputError, match=cause):
        resolve(**given)


@pytest.mark.parametrize(
    "url", ["ftp://me:dummy@host", "http://me:dummy/x@host", "http://me:12#dummy@host", "http://me:[dummy]@host"]
)
def test_an_address_that_cannot_be_read_is_refused_without_being_shown(url):
    with pytest.raises(InputError, match=r"llm\.base_url") as raised:
        resolve(llm_base_url=url)
    assert "dummy" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_editors_are_read(config, encoding):
    config.write_bytes("seed = 7  # café\r\n[search]\r\nbeam = 2\r\n".encode(encoding))
    assert resolve(config) == resolve(seed=7, search={"beam": 2})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "Cannot read the settings file"),
        (b"seed = 1\nvendor = keep\n", "not valid TOML.*line 2"),
        (b"# caf\xe9\n", "not UTF-8"),
        (b"#" * (2**20 + 1), "limit of 1 MiB"),
    ],
    ids=["missing", "syntax", "latin-1", "huge"],
)
def test_an_unusable_file_is_refused_with_its_cause(config, content, cause):
    if content:
        config.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        resolve(config)


def test_a_relative_cache_folder_is_made_absolute_for_the_workers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve(cache_dir="cache").cache_dir == str(tmp_path / "cache")
