"""The task of Part III: its training sets before and after an injection, its test sets and its metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ood import data
from ood.data.overlap import DIGIT_SIZE, LABEL, SOURCE, Placement, plan, render, with_few
from ood.device import full_precision
from ood.errors import UserError
from ood.experiments.image_scores import hash_images

Injection = int | Literal["full", "none"]  # how many examples of each held-out digit there are to train on
N_TRAIN = 200_000
SHIFTS = (0, 2, 4, 6, 8)


@dataclass(frozen=True)
class Task:
    """The single digits to draw from. With `mismatched`, they are placed as in the authors' code."""

    train: data.Split
    validation: data.Split
    test: data.Split
    held_out: tuple[int, ...]
    n_test: int  # images at each shift
    mismatched: bool = False

    def plan_training_pairs(self, injection: Injection, seed: int) -> Tensor:
        """Return the plan of subMMNIST for `none`, multiMNIST for `full`, and ldMMNIST for a number.

        Unless `mismatched`, the last two differ only in which examples of the new digit they show.
        """
        labels = self.train.labels
        pairs = plan(
            labels,
            N_TRAIN,
            [seed, injection == "none"],
            without=self.held_out if injection == "none" else (),
            placement="cornered" if self.mismatched and injection == "full" else self.placement,
            twins=self.mismatched and isinstance(injection, int),
        )
        if isinstance(injection, int):
            for digit in self.held_out:
                pairs = with_few(pairs, labels, digit, injection, seed)
        return pairs

    @property
    def placement(self) -> Placement:
        return "nested" if self.mismatched else "matched"


def load_task(dataset: str, held_out: Sequence[int], n_test: int, mismatched: bool = False) -> Task:
    """Load `dataset`, and hold out a twelfth of its training split for validation."""
    splits = *data.load(dataset, "train").hold_out(1 / 12, seed=0), data.load(dataset, "test")
    for split, name in zip(splits, ("training", "validation", "test"), strict=True):
        if split.images.shape[1:] != (DIGIT_SIZE, DIGIT_SIZE, 1):
            raise UserError(
                f"Overlapping images need 28 x 28 x 1 pixels, but {dataset} has {split.images.shape[1:]}."
            )
        if (classes := np.unique(split.labels).tolist()) != list(range(10)):
            raise UserError(
                f"This chapter needs the classes 0 to 9, but the {name} images of {dataset} have {classes}."
            )
    return Task(*splits, tuple(held_out), n_test, mismatched)


class Predictions(NamedTuple):
    """One head's output for each image of an `Exam`."""

    scores: np.ndarray  # N x classes
    best_two: np.ndarray  # N x 2 classes, the highest score first


class Exam:
    """A fixed evaluation set. At each shift it has `n_test` with all ten digits, and as many without the held-out ones.

    The two sets share the images without a held-out digit, which saves 40% of the forward passes.
    """

    def __init__(self, task: Task, split: data.Split, device: str | torch.device) -> None:
        held_out, parts = torch.tensor(task.held_out), []
        for shift in SHIFTS:
            ten_digit = plan(split.labels, task.n_test, [shift, 10], shift=shift, placement=task.placement)
            new_count = int(torch.isin(ten_digit[..., LABEL], held_out).any(1).sum())
            replacements = plan(
                split.labels,
                new_count,
                [shift, 9],
                without=task.held_out,
                shift=shift,
                placement=task.placement,
            )
            parts.append((ten_digit, replacements))
        blocks = [part[index] for index in (0, 1) for part in parts]
        pairs = torch.cat(blocks)
        self.pairs, self.labels = pairs.to(device), pairs[..., LABEL].numpy()
        self.shifts = np.repeat(2 * SHIFTS, [len(block) for block in blocks])
        self.digits = torch.tensor(split.images[..., 0], device=device)
        self.is_new = np.isin(self.labels, task.held_out)
        self.ten_digit_count = len(SHIFTS) * task.n_test

    @torch.no_grad()
    def predict_digits(self, model: nn.Module) -> list[Predictions]:
        """Return the predictions of each of the model's heads."""
        with full_precision(self.pairs.device):
            batches = self.pairs.split(128 if self.pairs.is_cpu else 2048)
            outputs = [torch.stack(model.eval()(render(self.digits, pairs)[0])) for pairs in batches]
        scores = torch.cat(outputs, 1)  # heads, N, classes
        return list(map(Predictions, scores.cpu().numpy(), scores.topk(2).indices.cpu().numpy()))

    def evaluate_model(self, model: nn.Module) -> list[dict[str, float]]:
        """Return the metrics of each of the model's heads."""
        return [self.evaluate_predictions(head) for head in self.predict_digits(model)]

    def evaluate_predictions(self, predictions: Predictions) -> dict[str, float]:
        """Return the metrics of one head."""
        return self.compute_metrics(self.find_digits(predictions))

    def find_digits(self, predictions: Predictions) -> np.ndarray:
        """Return an N x 2 mask of the digits that have one of the two highest scores."""
        return (self.labels[:, :, None] == predictions.best_two[:, None]).any(2)

    def tabulate_predictions(self, predictions: Mapping[tuple[str, int], Predictions]) -> pd.DataFrame:
        """Return the table `image_scores`, with a block of rows for each (stage, head) of `predictions`."""
        digits, pairs = self.digits.cpu(), self.pairs.cpu()
        images = {
            "index": np.arange(len(pairs)),
            "image_id": hash_images(
                x for batch in pairs.split(1024) for x in render(digits, batch)[0].numpy()
            ),
            "is_ten_digit": np.arange(len(pairs)) < self.ten_digit_count,
            "shift": self.shifts,
        }
        images |= _name_columns("source", pairs[..., SOURCE].numpy()) | _name_columns("label", self.labels)
        return pd.concat(
            [
                pd.DataFrame(
                    {"stage": stage, "head": head}
                    | images
                    | _name_columns("predicted", each.best_two)
                    | {"accuracy": self.find_digits(each).mean(1)}
                    | _name_columns("score", each.scores)
                )
                for (stage, head), each in predictions.items()
            ],
            ignore_index=True,
        )

    def compute_metrics(self, found: np.ndarray) -> dict[str, float]:
        """Return the metrics of `found`, an N x 2 mask of the digits that were among the two highest scores."""
        ten = found[: self.ten_digit_count]
        return {
            "accuracy": ten.mean(),
            "both_digits": ten.all(1).mean(),
            "new_recall": found[self.is_new].mean(),
            "old_recall": found[~self.is_new.any(1)].mean(),
            **{f"shift_{k}": part.mean() for k, part in zip(SHIFTS, np.split(ten, len(SHIFTS)), strict=True)},
        }


def _name_columns(prefix: str, matrix: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{prefix}_{index}": column for index, column in enumerate(matrix.T)}
