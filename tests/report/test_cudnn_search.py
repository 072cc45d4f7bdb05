import json

import pytest

from benchmarks import campaign_tables, cudnn_search
from benchmarks.whole_campaign import PROBLEMS
from kernelopt.errors import InputError
from tests.report.test_published_tables import write
from tests.report.test_whole_campaign import figures, won  # noqa: F401

MODEL = "import torch\nModel = lambda: torch.nn.{}\nget_inputs = lambda: [torch.rand(1, 2, 4, 4)]\n"


def test_a_speedup_is_cut_only_where_the_flag_beats_the_baseline(figures, tmp_path):  # noqa: F811
    constant = won(2.0**101, degenerate=True)
    write(tmp_path / "kernelbench.json", figures(_1_1=won(2.0, baseline_ms=2.0**10), _1_3=won(1.0), _2_1=constant))
    times = dict.fromkeys(name for name in PROBLEMS[:-1] if name != "1/3") | {"1/1": 2.0, "1/2": 1e6}
    write(tmp_path / "cudnn_search.json", times)
    assert campaign_tables.against_cudnn_search(tmp_path / "cudnn_search.json").splitlines()[2:] == [
        f"| 1 | H200 | {2**0.9:.2f}x | 2.00x | {2**0.9:.2f}x (100) | 2 | 1/1 (0.00x) |",
        "| 2 | H200 | 4.00x | 2.00x | 2.00x (99) | 0 |  |",
        "| 3 | H200 | not finished |  |  |  |  |",
    ]
    headline = campaign_tables.cudnn_search_headline(tmp_path / "cudnn_search.json")
    assert headline[1] == f"{2**0.9:.2f}x, 4.00x, not finished"


def test_only_gains_with_a_convolution_are_timed_and_only_on_the_campaigns_device(figures, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    write(tmp_path / "level1" / "1_transposed.py", MODEL.format("ConvTranspose2d(2, 2, 3)"))
    write(tmp_path / "level1" / "2_linear.py", MODEL.format("Linear(4, 4)"))
    whole = figures(_1_1=won(2.0, baseline_mode="eager"), _1_3=won(1.0))
    write(out := tmp_path / "times.json", done := dict.fromkeys(PROBLEMS[3:], 7.0))
    write(file := tmp_path / "kernelbench.json", whole)
    with pytest.raises(InputError, match="ran on NVIDIA H200, and this is CPU"):
        cudnn_search.measure(tmp_path, file, out)
    write(file, whole | {"device": "CPU"})
    cudnn_search.measure(tmp_path, file, out)
    times = json.loads(out.read_text())
    assert times.pop("1/1") > 0
    assert times == done | {"1/2": None}
