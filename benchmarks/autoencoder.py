"""The autoencoder grid against plain PyTorch, one model after another: python benchmarks/autoencoder.py

Each side starts a new Python with an empty cache, and has every core. Both start from the same weights and
draw the same batches. Rounding differences grow in training, so their AUROCs agree only roughly.
"""

import os
from collections.abc import Callable
from functools import partial
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from joblib.externals.loky import ProcessPoolExecutor
from plain import compute_plain_losses
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import roc_auc_score
from timing import ResultTable, profile_operators, time_call

from ood import data
from ood.experiments.autoencoder import VALIDATION_FRACTION, run_autoencoder
from ood.models.autoencoder import as_input, build_plain_autoencoder
from ood.sweep import grid, sweep
from ood.training import derive_epoch_seed

DIGITS, BOTTLENECKS = [3, 7], [8, 64]
CASES = {
    "400 digits a class": {"dataset": "mnist5k", "batch_size": 32, "max_epochs": 40, "patience": 40},
    "MNIST": {"dataset": "mnist", "batch_size": 128, "max_epochs": 25, "patience": 25},
}


def run_plain_model(digit: int, bottleneck: int, dataset: str, batch_size: int, max_epochs: int) -> float:
    """Train one plain autoencoder, and return the hybrid's AUROC with the weights of the best epoch."""
    splits = *data.load(dataset, "train").hold_out(VALIDATION_FRACTION, 0), data.load(dataset, "test")
    images, held_out = (as_input(split.images[split.labels == digit]) for split in splits[:2])
    torch.manual_seed(0)
    model = build_plain_autoencoder(bottleneck)
    optimiser, states_by_loss = torch.optim.Adadelta(model.parameters(), rho=0.95), {}

    @torch.no_grad()
    def evaluate_batches(x: torch.Tensor) -> tuple[float, torch.Tensor, torch.Tensor]:
        losses, latent, errors = zip(
            *(compute_plain_losses(model, batch) for batch in x.split(128)), strict=True
        )
        return np.average(losses, weights=[*map(len, errors)]), torch.cat(latent), torch.cat(errors)

    for epoch in range(1, max_epochs + 1):
        torch.manual_seed(derive_epoch_seed(0, epoch))
        for rows in torch.randperm(len(images)).split(batch_size):
            optimiser.zero_grad()
            compute_plain_losses(model, images[rows])[0].backward()
            optimiser.step()
        states_by_loss[evaluate_batches(held_out)[0]] = {k: v.clone() for k, v in model.state_dict().items()}
    model.load_state_dict(states_by_loss[min(states_by_loss)])

    gaussian = EmpiricalCovariance().fit(evaluate_batches(images)[1].double().numpy())
    known, test = (
        np.column_stack([gaussian.mahalanobis(latent.numpy()) ** 0.5, errors])
        for _, latent, errors in map(evaluate_batches, (held_out, as_input(splits[2].images)))
    )
    return roc_auc_score(splits[2].labels != digit, (test / known.std(0)).sum(1))


def run_plain_grid(values: dict) -> list[float]:
    settings = values["dataset"], values["batch_size"], values["max_epochs"]
    return [run_plain_model(*job, *settings) for job in product(DIGITS, BOTTLENECKS)]


def run_our_grid(values: dict) -> pd.DataFrame:
    jobs = grid(digit=DIGITS, bottleneck=BOTTLENECKS, seed=0, **values)
    return sweep(run_autoencoder, jobs, [values["dataset"]])["results"]


def run_in_new_process(function: Callable, values: dict) -> Any:
    with TemporaryDirectory() as cache, ProcessPoolExecutor(1, env={"OOD_CACHE": cache}) as executor:
        return executor.submit(function, values).result()


if __name__ == "__main__":
    table = ResultTable("autoencoder")
    for name, values in CASES.items():
        baseline, expected = time_call(run_in_new_process, run_plain_grid, values)
        seconds, results = time_call(run_in_new_process, run_our_grid, values)
        hybrid_rows = results.query("method == 'hybrid'")
        np.testing.assert_allclose(hybrid_rows.auroc.mean(), np.mean(expected), atol=0.05)
        row = {"ours": seconds, "plain": baseline, "ratio": baseline / seconds}
        if values["dataset"] == "mnist":
            overhead = seconds - hybrid_rows.seconds.sum() / min(len(hybrid_rows), os.cpu_count())
            job = partial(
                run_autoencoder,
                digit=DIGITS[0],
                bottleneck=BOTTLENECKS[0],
                seed=0,
                **values | {"max_epochs": 3},
            )
            row["profile"] = (
                f"{overhead:.0f} s outside the jobs; in a job of 3 epochs, {profile_operators(job)}"
            )
        table.add_row(work="Autoencoder grid", case=f"4 models, {values['max_epochs']} epochs, {name}", **row)
    table.save_records()
