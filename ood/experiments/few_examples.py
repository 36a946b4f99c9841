"""Beyond Part III: add a digit to a residual network from few examples, by imprinting and fine-tuning."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from ood.cache import remember
from ood.data import Split
from ood.data.overlap import LABEL, SOURCE, plan, render, with_few
from ood.experiments.pair_task import Exam, Task, load_task
from ood.models.residual_pairs import PairEnsemble, Renderer, Residual, distort_digits, pretrain_residual

BASE_CLASS_DISTORTION, NEW_CLASS_DISTORTION = 0.03, 0.1
IMPRINT_IMAGE_COUNT = 2048
BATCH_SIZE, RATES = 128, (0.003, 0.002)  # after the injection
EVALUATION_STEPS = (0, 5)  # a step beyond `post_steps` has no columns in the results
TEST_SIZE_FACTOR = 4  # the evaluations before and at the end have this multiple of `n_test` images


def run_few_examples(
    *,
    dataset: str,
    held_out: int,
    examples: int,
    imprint: bool,
    bend: bool,
    width: int,
    pre_steps: int,
    post_steps: int,
    n_test: int,
    seed: int,
    mismatched: bool = False,
    member_count: int = 1,
    device: str = "cpu",
) -> dict[str, pd.DataFrame]:
    """Run one job. `imprint` sets the new output before the first step, and `bend` enables augmentation.

    With `mismatched`, all pairs are placed as in the authors' tests. A `member_count` above 1 makes an
    ensemble. Its members are pre-trained with the seeds from 0 up, so `seed` draws only what follows the injection.
    """
    task = load_task(dataset, [held_out], n_test, mismatched)
    pairs = plan(
        task.train.labels, IMPRINT_IMAGE_COUNT + post_steps * BATCH_SIZE, [seed, 1], placement=task.placement
    )
    pairs = with_few(pairs, task.train.labels, held_out, examples, seed).to(device)
    pretrain = partial(remember, pretrain_residual, task.train, held_out, width, pre_steps)
    member_seeds = range(member_count) if member_count > 1 else [seed]
    members = [pretrain(each, device, task.placement).to(device) for each in member_seeds]
    model = PairEnsemble(members)
    digits = torch.tensor(task.train.images[..., 0], device=device)
    large_task = replace(task, n_test=TEST_SIZE_FACTOR * n_test)
    evaluations = {"pre": remember(_evaluate_model, model, large_task, task.test, "pre", device)}
    snapshots: dict[str, PairEnsemble] = defaultdict(PairEnsemble)

    def save_snapshot(member: Residual, step: int) -> None:
        snapshots[f"step_{step}"].append(deepcopy(member))

    render_batch: Renderer = (
        partial(_render_augmented_pairs, digits, held_out) if bend else partial(render, digits)
    )
    torch.manual_seed(seed)
    imprint_pairs, training_pairs = pairs[:IMPRINT_IMAGE_COUNT], pairs[IMPRINT_IMAGE_COUNT:]
    for member in members:
        if imprint:
            member.imprint(*render_batch(imprint_pairs), held_out)
        on_step = partial(save_snapshot, member)
        member.fit_pairs(render_batch, training_pairs, BATCH_SIZE, RATES, seed, EVALUATION_STEPS, on_step)
    for stage, snapshot in snapshots.items():
        evaluations[stage] = _evaluate_model(snapshot, task, task.test, stage, device)
    evaluations["final"] = _evaluate_model(model, large_task, task.test, "final", device)
    metrics = {stage: each for stage, (each, _) in evaluations.items()}
    metrics["validation_final"], _ = _evaluate_model(model, task, task.validation, "final", device)
    row = {f"{stage}_{name}": value for stage, each in metrics.items() for name, value in each.items()}
    row["peak_accuracy"] = max(
        each["accuracy"] for stage, each in metrics.items() if stage.startswith(("step", "final"))
    )
    metadata = {"variant": "residual", "parameters": sum(weight.numel() for weight in model.parameters())}
    scores = pd.concat([table for _, table in evaluations.values()], ignore_index=True)
    return {"results": pd.DataFrame([metadata | row]), "image_scores": scores}


def _evaluate_model(
    model: PairEnsemble, task: Task, split: Split, stage: str, device: str
) -> tuple[dict[str, float], pd.DataFrame]:
    """Return the metrics on `split`, and its rows of `image_scores`."""
    exam = Exam(task, split, device)
    (predictions,) = exam.predict_digits(model)
    metrics = exam.evaluate_predictions(predictions)
    reported = {name: metrics[name] for name in ("accuracy", "new_recall", "old_recall", "shift_0")}
    return reported, exam.tabulate_predictions({(stage, 0): predictions})


def _render_augmented_pairs(images: Tensor, new_class: int, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Distort the old digits slightly too, so that interpolation blur does not identify the new class."""
    digits = images[pairs[..., SOURCE].flatten()]
    strength = torch.where(
        pairs[..., LABEL].flatten() == new_class, NEW_CLASS_DISTORTION, BASE_CLASS_DISTORTION
    )
    renumbered = pairs.clone()
    renumbered[..., SOURCE] = torch.arange(len(digits), device=digits.device).view(-1, 2)
    with torch.autocast(digits.device.type, enabled=False):
        return render(distort_digits(digits, strength * (torch.rand_like(strength) < 0.75)), renumbered)
