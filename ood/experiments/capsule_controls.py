"""Run one variant of Part III's experiment."""

import pandas as pd

from ood.errors import UserError
from ood.experiments.injection import Learner, Reset, run_injection
from ood.experiments.pair_task import Injection, load_task
from ood.experiments.variants import NETWORK_OPTIONS

RESETS: dict[str, Reset] = {"reset": "optimiser", "reset_output": "output"}


def run_capsule_controls(
    *,
    dataset: str,
    held_out: int,
    other_digit: int,
    variant: str,
    width: int,
    injection: Injection,
    pre_steps: int,
    post_steps: int,
    warmup: int,
    batch_size: int,
    rate: float,
    n_test: int,
    seed: int,
    device: str = "cpu",
) -> dict[str, pd.DataFrame]:
    """Run one job. `variant` is a key of `VARIANTS`."""
    architecture, _, change = variant.partition("_")
    if other_digit == held_out and change in ("other_digit", "two_digits"):
        raise UserError(
            f"The variant {variant} needs an other_digit that differs from held_out ({held_out})."
        )
    digits = {"other_digit": [other_digit], "two_digits": [held_out, other_digit]}.get(change, [held_out])
    task = load_task(dataset, digits, n_test, mismatched=change == "mismatched")
    warmup, options = 0 if change == "no_warmup" else warmup, NETWORK_OPTIONS.get(change, {})
    learner = Learner(architecture, width, rate, batch_size, seed, warmup, change != "no_spare", options)
    before: Injection = "full" if change == "all_ten" else "none"
    tables = run_injection(
        task, learner, injection, pre_steps, post_steps, device, before, reset=RESETS.get(change)
    )
    del tables["shifts"]
    return tables | {"results": tables["results"].assign(architecture=architecture)}
