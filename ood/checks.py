"""Assertions that the assignments apply to a student's function."""

import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from copy import deepcopy
from types import FrameType
from typing import Any

import numpy as np

FORBIDDEN_MODULE_PREFIXES = (
    "ood.",
    "pytorch_ood.",
    "sklearn.covariance.",
    "sklearn.metrics.",
    "sklearn.neighbors.",
)


def own_work(function: Callable, *arguments: Any) -> Any:
    """Return `function(*arguments)`. Raise `AssertionError` if it calls a library's implementation."""
    forbidden_modules = []

    def record_call(frame: FrameType, event: str, _: Any) -> None:
        module = frame.f_globals.get("__name__")
        if event == "call" and f"{module}.".startswith(FORBIDDEN_MODULE_PREFIXES):
            forbidden_modules.append(module)

    previous_profiler = sys.getprofile()
    with redirect_stderr(sys.stdout):  # nbgrader fails a test that writes to stderr, even a warning
        sys.setprofile(record_call)
        try:
            result = function(*arguments)
        finally:
            sys.setprofile(previous_profiler)
    if forbidden_modules:
        raise AssertionError(f"{function.__name__} calls {forbidden_modules[0]}. Write your own.")
    return result


def expect(
    function: Callable,
    *arguments: Any,
    gives: Any,
    mistakes: Mapping[str, Any] | None = None,
    hint: str = "",
    within: float = 1e-4,
) -> None:
    """Raise `AssertionError` unless `own_work(function, *arguments)` equals `gives`.

    `mistakes` maps a cause, as a clause that follows "if", to the result that it produces. The message names a
    cause only if the result matches it, whereas `hint` accompanies any wrong value.
    `within` is the relative tolerance. The function must not modify its arguments.
    """
    copies = deepcopy(arguments)
    result = own_work(function, *copies)
    name = function.__name__
    if result is None:
        raise AssertionError(f"{name} returns None.")
    if not all(map(np.array_equal, arguments, copies)):
        raise AssertionError(f"{name} modifies its argument. Work on a copy.")
    actual, expected = np.asarray(result), np.asarray(gives)
    if actual.shape != expected.shape:  # the hints describe wrong values, so none applies here
        raise AssertionError(f"{name} returns the shape {actual.shape}; expected {expected.shape}.")

    def matches_result(value: Any) -> bool:
        return np.allclose(actual, np.asarray(value), rtol=within, atol=within / 100, equal_nan=True)

    if not matches_result(expected):
        causes = [cause for cause, value in (mistakes or {}).items() if matches_result(value)]
        diagnosis = f"You would get this result if {', or if '.join(causes)}." if causes else hint
        raise AssertionError(f"{name} returns\n{actual}\nbut the expected value is\n{expected}\n{diagnosis}")
