import pytest

from kernelopt.ir.lesson import Lesson
from kernelopt.search.lessons import is_instructive, retain


@pytest.mark.parametrize(
    ("gain", "kept"), [(None, True), (1.05, True), (1.04, False), (1 / 1.19, False), (1 / 1.20, True)]
)
def test_only_clear_gains_clear_losses_and_failures_teach(gain, kept):
    assert is_instructive(gain) is kept


def test_gains_outlast_losses_and_losses_outlast_failures():
    gain, loss, failure = Lesson("gain", "tiling", 1.1), Lesson("loss", "tiling", 0.2), Lesson("fail", "tiling", None)
    assert retain([gain, loss, failure], capacity=2) == (gain, loss)
    assert retain([gain, loss, failure], capacity=1) == (gain,)


def test_of_equal_lessons_the_latest_eight_stay_across_iterations():
    lessons = ()
    for number in range(12):
        lessons = retain([*lessons, Lesson(str(number), "tiling", None)])
    assert [int(lesson.text) for lesson in lessons] == list(range(4, 12))


def test_a_repeated_lesson_is_kept_once_with_its_latest_figure():
    assert retain([Lesson("same", "tiling", 1.5), Lesson("same", "tiling", 1.2)]) == (Lesson("same", "tiling", 1.2),)
