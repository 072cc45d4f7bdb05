import pytest

from kernelopt.report.module_label import module_label


@pytest.mark.parametrize(
    ("names", "label"),
    [
        ([], ""),
        (["encoder.layer.3.attention"] * 2, "encoder.layer.3.attention"),
        ([f"encoder.layer.{n}.attention" for n in range(12)], "encoder.layer.{0-11}.attention"),
        ([f"h.{n}" for n in (10, 0, 2, 3, 9)], "h.{0,2-3,9-10}"),
        ([f"h.{n}.{part}" for n in (0, 1) for part in "qk"], "h.{0-1}.{k,q}"),
        (["h.0.q", "h.1.q", "h.1.k"], "h.0.q, h.1.{k,q}"),
        (["h", "h.0", "h.01", "h.1"], "h, h.{0-1,01}"),
        (["a.v", "b.w", "c.x", "d.y", "e.z"], "a.v, b.w, c.x and 2 more"),
    ],
)
def test_a_label_stands_for_exactly_its_modules(names, label):
    assert module_label(names) == label
