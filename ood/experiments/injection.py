"""Part III: train a network without one digit, inject that digit, and record its learning curve."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ood import storage
from ood.cache import remember
from ood.data.overlap import CANVAS, render
from ood.experiments.pair_task import Exam, Injection, Task, load_task
from ood.models.pair_networks import CNN, NETWORKS, CapsNet, Memo, PairNetwork
from ood.training import Trainer, check_training_memory, derive_epoch_seed

State = dict[str, Any]  # the weights, the optimisers' moments, and the evaluation results so far
Reset = Literal["optimiser", "output"] | None
TARGET_RECALL = 0.8  # of the new digit, for `steps_to_learn`


@dataclass(frozen=True)
class Learner:
    """A network and the settings of its training."""

    architecture: str
    width: int
    rate: float
    batch_size: int
    seed: int
    warmup: int = 0  # steps before a memo network's second half starts to learn
    has_spare_capsule: bool = True  # whether a CapsNet has a capsule for a digit before its injection
    options: dict[str, Any] = field(default_factory=dict)  # of the network

    def build_network(self) -> PairNetwork:
        return NETWORKS[self.architecture](self.width, **self.options)

    def build(
        self, device: str, state: State | None = None
    ) -> tuple[PairNetwork, list[torch.optim.Optimizer]]:
        """Return the network and its optimisers, newly initialised or restored from `state`."""
        torch.manual_seed(self.seed)
        model = self.build_network().to(device)
        optimisers: list = [
            torch.optim.Adam(weights, self.rate, fused=True) for weights in model.get_parameter_groups()
        ]
        if state:
            model.load_state_dict(state["model"])
            for optimiser, moments in zip(optimisers, state["optimisers"], strict=False):
                optimiser.load_state_dict(moments)
        return model, optimisers


def run_capsule_transfer(
    *,
    dataset: str,
    held_out: int,
    architecture: str,
    width: int,
    injection: Injection,
    pre_steps: int,
    post_steps: int,
    warmup: int,
    batch_size: int,
    rate: float,
    n_test: int,
    seed: int,
    mismatched: bool = False,
    device: str = "cpu",
) -> dict[str, pd.DataFrame]:
    """Run one job. With `mismatched`, the digits of every set are placed as in the authors' code."""
    learner = Learner(architecture, width, rate, batch_size, seed, warmup)
    return run_injection(
        load_task(dataset, [held_out], n_test, mismatched), learner, injection, pre_steps, post_steps, device
    )


def run_injection(
    task: Task,
    learner: Learner,
    injection: Injection,
    pre_steps: int,
    post_steps: int,
    device: str,
    before: Injection = "none",
    reset: Reset = None,
) -> dict[str, pd.DataFrame]:
    """Every injection branches from one cached pre-training. With the injection `none`, there is only that.

    In the curves the injection is at step 0. `reset` discards Adam's moments there, or a CNN's withheld output.
    """
    task.plan_training_pairs(injection, learner.seed)  # refuse too many examples before the pre-training
    check_training_memory(learner.build_network, (learner.batch_size, 1, CANVAS, CANVAS), device)
    steps = np.unique(np.linspace(0, pre_steps, 1 + min(20, math.ceil(pre_steps / 100))).round()).astype(int)
    state = remember(learn, task, learner, before, steps.tolist(), device)
    curve = pd.DataFrame(state["curve"]).eval(f"step = step - {pre_steps}")
    model, _ = learner.build(device, state)
    metadata = {
        "validation_accuracy": Exam(task, task.validation, device).evaluate_model(model)[0]["old_recall"],
        "parameters": sum(weight.numel() for weight in model.parameters()),
    }
    predictions = {
        ("pre", head): each for (stage, head), each in state["predictions"].items() if stage == "final"
    }
    if injection != "none":
        if reset == "output" and isinstance(model, CNN):
            model.reset_output(*task.held_out)
        start = {
            "model": model.state_dict(),
            "optimisers": [] if reset == "optimiser" else state["optimisers"],
        }
        after, later_predictions = remember(
            _compute_curve, task, learner, injection, get_evaluation_steps(post_steps), device, start
        )
        curve = pd.concat([curve, after], ignore_index=True)
        predictions |= later_predictions

    main, *others = (summarise_curve(rows.set_index("step")) for _, rows in curve.groupby("head"))
    first_head = {f"first_head_{name}": value for each in others for name, value in each.items()}
    shifts = curve.filter(like="shift_").columns
    return {
        "results": pd.DataFrame([main | first_head | metadata]),
        "curves": curve.drop(columns=shifts),
        "shifts": curve.loc[(curve["head"] == 0) & curve.step.isin([0, post_steps]), ["step", *shifts]],
        "image_scores": Exam(task, task.test, "cpu").tabulate_predictions(predictions),
    }


def _compute_curve(*arguments: Any, checkpoint: Path | None = None) -> tuple[pd.DataFrame, dict]:
    """Return only the curve and predictions of `learn`, so that the cache holds no weights for an injection."""
    state = learn(*arguments, checkpoint=checkpoint)  # type: ignore[misc]
    return pd.DataFrame(state["curve"]), state["predictions"]


def get_evaluation_steps(last_step: int) -> list[int]:
    """Return the steps to evaluate at after an injection: 0, 1, 2, 3, 5, 7, 10, 15, 20, 30, ..., `last_step`."""
    steps = {int(step * 10**power) for power in range(7) for step in (1, 1.5, 2, 3, 5, 7)}
    return [0, *sorted(step for step in steps if step < last_step), last_step]


def learn(
    task: Task,
    learner: Learner,
    injection: Injection,
    evaluation_steps: list[int],
    device: str,
    start: State | None = None,
    checkpoint: Path | None = None,
) -> State:
    """Train a new network, or continue from `start`, and evaluate it at each of the `evaluation_steps` above 0."""
    saved = storage.load_object(checkpoint) if checkpoint else None
    model, optimisers = learner.build(device, saved or start)
    if isinstance(model, CapsNet) and not learner.has_spare_capsule:
        model.routing.present[list(task.held_out)] = float(injection != "none")
    digits, exam = torch.tensor(task.train.images[..., 0], device=device), Exam(task, task.test, device)
    pairs = task.plan_training_pairs(injection, learner.seed).to(device)
    warmup = 0 if start else learner.warmup

    def compute_losses(batch: Tensor, **phase: Any) -> list[Tensor]:
        return model.losses(*render(digits, batch), **phase)

    trainer = Trainer(model, compute_losses, optimisers, [pairs], learner.batch_size)
    state = saved or {"curve": [], "predictions": {}, "step": 0}
    stops = {step for step in (*evaluation_steps, warmup) if state["step"] <= step <= evaluation_steps[-1]}
    for first, last in pairwise(sorted(stops)):
        indices = torch.arange(first * learner.batch_size, last * learner.batch_size) % len(pairs)
        trainer.shuffle(derive_epoch_seed(derive_epoch_seed(learner.seed, last), 1), indices)
        phase = {"warming_up": last <= warmup} if isinstance(model, Memo) else {}
        trainer.run_steps(last - first, lambda sample_count, phase=phase: phase)  # type: ignore[misc]
        if last in evaluation_steps:
            _record_evaluation(state, last, exam, model)
        state |= {
            "step": last,
            "model": model.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in optimisers],
        }
        if checkpoint:
            storage.save_object(checkpoint, state)
    return state


def _record_evaluation(state: State, step: int, exam: Exam, model: PairNetwork) -> None:
    """Add each head's metrics to the curve, and keep its predictions at its peak and at the latest step."""
    for head, predictions in enumerate(exam.predict_digits(model)):
        metrics = exam.evaluate_predictions(predictions)
        if all(metrics["accuracy"] > row["accuracy"] for row in state["curve"] if row["head"] == head):
            state["predictions"]["peak", head] = predictions
        state["predictions"]["final", head] = predictions
        state["curve"].append({"step": step, "head": head} | metrics)


def summarise_curve(curve: pd.DataFrame) -> dict[str, float]:
    """Summarise one head's metrics, indexed by step. A step count is NaN if its level was never reached."""
    before, after = curve.accuracy[0], curve[curve.index >= 0]
    if len(after) == 1:
        return {"pre_accuracy": before, "pre_old_recall": curve.old_recall[0]}
    is_recovered = after.accuracy[::-1].cummin() >= before  # never below it again
    return {
        "pre_accuracy": before,
        "pre_old_recall": curve.old_recall[0],
        "peak_accuracy": after.accuracy.iloc[1:].max(),
        **{
            f"final_{name}": curve[name].iloc[-1]
            for name in ("accuracy", "both_digits", "new_recall", "old_recall")
        },
        "steps_to_recover": is_recovered.index[is_recovered].min(),
        "steps_to_learn": after.index[after.new_recall >= TARGET_RECALL].min(),
    }
