import pytest

from kernelopt.search.meltdown import barred


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (["tiling"] * 6, ("tiling",)),
        (["tiling", "fusion"] * 3, ("tiling", "fusion")),
        (["algebra", *["tiling", "fusion"] * 3], ("tiling", "fusion")),
    ],
)
def test_six_plans_in_two_directions_or_fewer_bar_them(history, expected):
    assert barred(history) == expected


@pytest.mark.parametrize("history", [[], ["tiling"] * 5, ["algebra", "fusion", *["tiling"] * 4]])
def test_a_short_or_varied_history_bars_nothing(history):
    assert barred(history) == ()
