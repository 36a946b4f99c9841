"""The assertions that the assignments use."""

import sys

import numpy as np
import pytest

from ood.checks import expect
from ood.metrics import evaluate as renamed


@pytest.mark.parametrize(
    ("function", "arguments", "expected", "message"),
    [
        (abs, [-2], -2, r"abs returns\n2\nbut the expected value is\n-2\nThe hint"),
        (np.ones, [2], 1, r"shape \(2,\); expected \(\)\.$"),
        (list.sort, [[2, 1]], [1, 2], "returns None"),
        (list.pop, [[2, 1]], 1, "modifies its argument"),
        (lambda: renamed([2.5], [3.5])["auroc"], [], 1, r"calls ood\."),
    ],
)
def test_failed_check_names_the_cause(function, arguments, expected, message):
    with pytest.raises(AssertionError, match=message):
        expect(function, *arguments, gives=expected, hint="The hint")


@pytest.mark.parametrize(
    ("argument", "diagnosis"), [(-2, "You would get this result if the sign is lost."), (-3, "")]
)
def test_cause_is_named_only_if_it_gives_the_result(argument, diagnosis):
    with pytest.raises(AssertionError) as error:
        expect(abs, argument, gives=-2, mistakes={"the sign is lost": 2, "it is squared": 4})
    assert str(error.value).rpartition("\n")[2] == diagnosis


def test_warning_from_correct_answer_is_redirected_to_stdout(capsys):
    def warn_and_return():
        print("careful", file=sys.stderr)
        return 1

    expect(warn_and_return, gives=1)
    captured = capsys.readouterr()
    assert "careful" in captured.out and not captured.err
