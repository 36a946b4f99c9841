import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.testing import assert_close

from ood.chapters.capsules.figures.few_examples import show_residual_results
from ood.experiments.few_examples import run_few_examples
from ood.models.residual_pairs import PairEnsemble, Residual, distort_digits


def test_imprinting_matches_linear_discriminant_analysis_and_changes_one_output(rng):
    model, labels = Residual(8), torch.tensor(rng.integers(10, size=(3000, 2)))
    model.features, has_digit = torch.nn.Identity(), (labels == 6).any(1)
    x = torch.tensor(rng.normal(size=(3000, 8)) @ (np.eye(8) + 0.3) + has_digit[:, None].numpy()).float()
    before = model.head.weight.detach().clone()
    model.imprint(x, labels, 6)
    expected = LinearDiscriminantAnalysis().fit(x, has_digit).decision_function(x)
    np.testing.assert_allclose(model.head(x)[:, 6].detach(), expected, atol=0.01)
    assert (model.head.weight != before).any(1).tolist() == [digit == 6 for digit in range(10)]


def test_each_digit_is_distorted_by_its_own_strength():
    torch.manual_seed(0)
    digits = torch.rand(2, 28, 28)
    kept, distorted = distort_digits(digits, torch.tensor([0, 0.1]))
    assert_close(kept, digits[0], atol=1e-4, rtol=0)
    assert (distorted - digits[1]).abs().mean() > 0.1


def test_ensemble_averages_the_logits_of_its_members():
    torch.manual_seed(0)
    first, second, x = Residual(8).eval(), Residual(8).eval(), torch.rand(3, 1, 36, 36)
    assert_close(PairEnsemble([first, second])(x)[0], (first(x)[0] + second(x)[0]) / 2)


def test_ensemble_members_are_pretrained_independently_of_the_seed():
    job = {"dataset": "mnist5k", "held_out": 6, "examples": 1, "imprint": True, "bend": False, "width": 8}
    job |= {"pre_steps": 3, "post_steps": 1, "n_test": 20}
    single = run_few_examples(**job, seed=0)
    first, second = (run_few_examples(**job, seed=seed, member_count=2) for seed in (0, 5))
    assert first["results"].parameters[0] == 2 * single["results"].parameters[0]
    before = [tables["image_scores"].query("stage == 'pre'") for tables in (first, second, single)]
    assert before[0].equals(before[1]) and not before[0].equals(before[2])
    assert not first["image_scores"].equals(second["image_scores"])


@pytest.mark.parametrize("post_steps, has_step_5", [(1, False), (5, True)])
def test_short_fine_tuning_reports_only_reached_steps(post_steps, has_step_5, capsys):
    job = {"dataset": "mnist5k", "held_out": 6, "examples": 1, "imprint": True, "bend": False, "width": 8}
    job |= {"pre_steps": 1, "post_steps": post_steps, "n_test": 20, "seed": 0}
    results = run_few_examples(**job)["results"].assign(**job, hardware="CPU", precision="float32")
    assert ("step_5_accuracy" in results) == has_step_5
    show_residual_results(results, "residual_seeds")
    assert "HTML" in capsys.readouterr().out
