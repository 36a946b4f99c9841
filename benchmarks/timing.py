"""What the benchmarks share. Each prints its rows, and with `--record` saves them for the book's Speed page."""

import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.profiler import ProfilerActivity, profile

from ood.device import get_provenance, mixed_precision
from ood.sweep import records

CPU = torch.device("cpu")
OOD = str(Path(sys.executable).with_name("ood"))
THROTTLING_VARIABLES = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_NUM_THREADS"}
ROUND_COUNT, MIN_ROUND_SECONDS = 2, 0.25


class ResultTable:
    """The rows that one script measures."""

    def __init__(self, name: str, device: torch.device = CPU, commit: str = "") -> None:
        if device == CPU and (variables := THROTTLING_VARIABLES & os.environ.keys()):
            sys.exit(f"Unset {', '.join(sorted(variables))}, which would slow the baselines down.")
        self.path = records.RESULTS / "speed" / f"{name}.csv" if "--record" in sys.argv else None
        self.provenance = get_provenance(device)
        if self.path:
            self.provenance["commit"] = commit or records.get_current_commit()
        self.rows: list[dict[str, Any]] = []

    def add_row(self, **row: Any) -> None:
        print(*(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items()), flush=True)
        self.rows.append(row)

    def add_comparison(
        self,
        work: str,
        case: str,
        ours: Callable,
        plain: Callable | dict[str, Callable],
        *inputs: Any,
        rtol: float = 1e-4,
        with_profile: bool = False,
    ) -> None:
        """Time `ours(*inputs)` and `plain(*inputs)` in alternate rounds, and add a row with the minimum of each.

        Their results must agree within `rtol`. `plain` may name several settings, of which the fastest in the
        first round counts. `with_profile` also records the operator profile of `ours`.
        """
        settings = plain if isinstance(plain, dict) else {"": plain}
        our_seconds = plain_seconds = math.inf
        for _ in range(ROUND_COUNT):
            seconds, actual = time_fastest_call(ours, *inputs)
            timings = {name: time_fastest_call(function, *inputs) for name, function in settings.items()}
            name = min(timings, key=lambda name: timings[name][0])
            np.testing.assert_allclose(actual, timings[name][1], rtol=rtol, err_msg=f"{work}, {case}")
            settings = {name: settings[name]}
            our_seconds, plain_seconds = min(our_seconds, seconds), min(plain_seconds, timings[name][0])
        row = {"ours": our_seconds, "plain": plain_seconds, "ratio": plain_seconds / our_seconds}
        row |= {"profile": profile_operators(ours, *inputs)} if with_profile else {}
        self.add_row(work=work, case=f"{case}; {name}" if name else case, **row)

    def save_records(self) -> None:
        """Replace this script's recorded table, if `--record` was given."""
        if self.path:
            self.path.parent.mkdir(exist_ok=True)
            rows = pd.DataFrame(self.rows).assign(**self.provenance)
            rows.to_csv(self.path, index=False, float_format="%.4g", lineterminator="\n")


def select_precision(is_ours: bool) -> torch.autocast:
    """Return our trainer's autocast context for a CPU, or the baseline's, which is disabled."""
    return mixed_precision(CPU) if is_ours else torch.autocast("cpu", enabled=False)


def time_call(function: Callable, *arguments: Any, **options: Any) -> tuple[float, Any]:
    """Return the wall time of the call in seconds, and its result."""
    start, result = time.perf_counter(), function(*arguments, **options)
    return time.perf_counter() - start, result


def time_fastest_call(function: Callable, *arguments: Any) -> tuple[float, Any]:
    """Repeat the call for MIN_ROUND_SECONDS, and return its shortest wall time and its last result."""
    durations: list[float] = []
    while sum(durations) < MIN_ROUND_SECONDS:
        seconds, result = time_call(function, *arguments)
        durations.append(seconds)
    return min(durations), result


def profile_operators(function: Callable, *inputs: Any) -> str:
    """Return the three PyTorch operators with the most self time, as fractions of all operators' time."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        function(*inputs)
    times = pd.Series(
        {event.key.removeprefix("aten::"): event.self_cpu_time_total for event in profiler.key_averages()}
    )
    return ", ".join(
        f"`{name}` {fraction:.0%}" for name, fraction in (times / times.sum()).nlargest(3).items()
    )
