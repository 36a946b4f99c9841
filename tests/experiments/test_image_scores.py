"""Per-image scores give the reported AUROC in scikit-learn, and a user's scorers run beside the built-in ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import Y
from scipy.stats import norm, sem
from sklearn.metrics import roc_auc_score

from ood import data
from ood.chapters.lof import networks
from ood.chapters.lof.figures import last_layer as last_layer_figures
from ood.chapters.lof.figures import layer_ensembles as ensemble_figures
from ood.chapters.lof.figures import untuned as untuned_figures
from ood.errors import UserError
from ood.evaluation.methods import NO_HEAD
from ood.experiments import last_layer, layer_ensembles, simulation
from ood.experiments.autoencoder import run_autoencoder
from ood.experiments.better_novelty import run_better_novelty
from ood.experiments.few_examples import run_few_examples
from ood.experiments.injection import run_capsule_transfer
from ood.experiments.own_scorers import OwnLayers, load_own_scorers, score_live_points
from ood.experiments.untuned import run_untuned
from ood.runs.comparison import Run, compare_metric
from ood.scorers import Mahalanobis
from ood.sweep import grid, sweep

SETS = {"known": "mnist5k:0-1", "unknown": ("mnist5k:4", "mnist5k:7"), "n_tune": 20, "scorers": "mine.py"}
NETWORK = {"backbone": "resnet10", "width": 4, "epochs": 0, "mirror": False, "seed": 0}
SIMULATION = {"dimension": 5, "radius": 3, "n_train": 50, "n_test": 50, "shape": "spherical", "seed": 0}


@pytest.fixture(autouse=True)
def write_scorers():
    """`same` is the ensembles' own `lof`, and starts with the s of a last-layer method. `head` reads the head."""
    Path("mine.py").write_text(
        "from ood.scorers import LOF, ReAct\nSCORERS = {'same': LOF(20), 'head': ReAct()}"
    )


def check_aurocs(tables):
    results, scores = tables["results"], tables["image_scores"]
    keys = [key for key in ("unknown", "tuned_on", "pooling") if key in scores]
    for row in results.to_dict("records"):
        block = scores[(scores[keys] == [row[key] for key in keys]).all(axis=1)]
        splits = block.groupby(block.get("split", np.zeros(len(block))))
        actual = np.mean([roc_auc_score(each.is_unknown, each[row["method"]]) for _, each in splits])
        assert actual == pytest.approx(row["auroc"], abs=1e-12)


def check_same_aurocs(results, *pairs):
    for first, second in pairs:
        actual, expected = (results.auroc[results.method == method].to_numpy() for method in (first, second))
        assert len(actual) and actual == pytest.approx(expected)


def check_shown(export_directory, figure_names, table_names):
    for name in figure_names:
        assert "<!-- same" in (export_directory / f"figures/{name}.svg").read_text(), name
    for name in table_names:
        assert "same" in (export_directory / f"tables/{name}.csv").read_text(), name


def test_part_one_scores_have_each_test_images_index_and_label():
    job = {"dataset": "mnist5k", "digit": 1, "seed": 0}
    for tables in (
        run_autoencoder(**job, bottleneck=4, max_epochs=1),
        run_better_novelty(**job, n_known=1, model="pixels"),
    ):
        check_aurocs(tables)
        scores = tables["image_scores"]
        assert (data.load("mnist5k", "test").labels[scores["index"]] == scores.label).all()
        assert (scores.is_unknown == (scores.label != 1)).all()


def test_part_three_scores_give_the_reported_accuracies_and_a_paired_interval(export_directory):
    job = {"dataset": "mnist5k", "held_out": 6, "width": 8, "pre_steps": 2, "post_steps": 3, "n_test": 10}
    memo = job | {"architecture": "memo", "injection": 5, "warmup": 1, "batch_size": 4, "seed": 0}
    tables = sweep(run_capsule_transfer, grid(**memo, rate=[0.001, 0.01]))
    residual = sweep(run_few_examples, grid(**job, examples=1, imprint=True, bend=False, seed=0))
    labels, accuracies = data.load("mnist5k", "test").labels, {}
    for each, block_count in ((tables, 12), (residual, 3)):
        blocks = each["image_scores"].query("is_ten_digit").groupby(["job", "stage", "head"])
        assert len(blocks) == block_count
        for (job_id, stage, head), rows in blocks:
            best_two = rows.filter(like="score_").to_numpy().argsort(1)[:, None, -2:]
            expected_labels = labels[rows[["source_0", "source_1"]].to_numpy()]
            assert (rows[["label_0", "label_1"]].to_numpy() == expected_labels).all()
            accuracies[job_id, stage, head] = (expected_labels[:, :, None] == best_two).any(2).mean(1)
            assert (rows.accuracy == accuracies[job_id, stage, head]).all()
            reported = each["results"].set_index("job")[f"{'first_head_' * head}{stage}_accuracy"]
            assert rows.accuracy.mean() == reported[job_id]

    text = pd.read_csv(min(export_directory.glob(".sweeps/*/results.csv")), dtype=str, na_filter=False)
    runs = [Run(str(i), {}, text[i : i + 1], [*memo, "rate"], export_directory / "scores") for i in (0, 1)]
    (row,) = compare_metric(runs, "final_accuracy").itertuples()
    first, second = (accuracies[job_id, "final", 0] for job_id in text.job)
    expected = norm.interval(0.95, np.mean(second - first), sem(second - first))
    assert (row.low, row.high) == pytest.approx(expected)


def test_simulation_is_recomputed_when_a_value_that_a_scorer_uses_changes():
    def run_with_own_scorer():
        jobs = grid(**SIMULATION, scorers="mine.py")
        return sweep(simulation.run_simulation, jobs, reads=simulation.load_job_inputs)

    aurocs = []
    for sign in (1, -1):
        Path("sign.txt").write_text(str(sign))
        Path("mine.py").write_text(
            "SIGN = int(open('sign.txt').read())\nSCORERS = {'first': lambda features: SIGN * features[:, 0]}"
        )
        check_aurocs(tables := run_with_own_scorer())
        aurocs.append(tables["results"].set_index("method").auroc["first"])
    assert aurocs[0] != 0.5 and sum(aurocs) == pytest.approx(1)


def test_layer_ensembles_scores_and_shows_a_users_scorer(export_directory, monkeypatch):
    monkeypatch.setattr(layer_ensembles, "SPLIT_COUNT", 1)
    monkeypatch.setattr(layer_ensembles, "EPSILONS", layer_ensembles.EPSILONS[::6])
    monkeypatch.setattr(layer_ensembles, "ODIN_SETTINGS", layer_ensembles.ODIN_SETTINGS[:1])
    tables = sweep(layer_ensembles.run_layer_ensembles, grid(**SETS, **NETWORK))
    single = sweep(run_untuned, grid(**SETS, **NETWORK, validation=("mnist5k:9",), training="scratch"))
    for each in (tables, single):
        check_aurocs(each)
    check_same_aurocs(tables["results"], ("same", "lof"), ("ssame", "slof"))
    check_same_aurocs(single["results"], ("same", "lof"), ("head", "react"))
    check_same_aurocs(pd.concat([tables["results"], single["results"]]), ("shead", "react"))
    scores = tables["image_scores"]
    assert set(scores.label[scores.is_unknown & (scores.unknown == "mnist5k:7")]) == {"7"}

    tables = networks.label_networks(tables)
    for name in ("tuning", "networks", "layers", "ablation", "perturbation", "neighbour_counts"):
        getattr(ensemble_figures, f"show_{name}")(tables)
    untuned_figures.show_baselines(networks.collect_last_layer_results(tables, {}))
    figure_names = ["tuning", "layers", "baselines", "perturbation", "neighbour-counts"]
    check_shown(export_directory, figure_names, ["networks", "ablation"])


def test_finite_difference_gradient_matches_autograd(points):
    train, test = points
    (actual,) = OwnLayers("own", Mahalanobis(), [train], Y, NO_HEAD, "cpu").score_gradients([test], None)
    expected = Mahalanobis().fit(train, Y).score_gradient(test)
    cosines = (actual * expected).sum(1) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(cosines) > 0.999


def test_live_example_omits_a_scorer_that_rejects_its_data(points, caplog):
    train, test = points
    assert list(score_live_points("mine.py", train, Y, test)) == ["same (yours)"]
    assert "'head' failed" in caplog.text


def test_last_layer_scores_and_shows_a_users_scorer(export_directory, monkeypatch):
    monkeypatch.setattr(last_layer, "EPSILONS", last_layer.EPSILONS[:1])
    job = SETS | {"backbone": "small_cnn", "poolings": ("gmp",), "size": 32, "splits": 2, "shrink": True}
    tables = sweep(last_layer.run_last_layer, [job])
    results = tables["results"]
    check_aurocs(tables)
    check_same_aurocs(results, ("same", "lof"), ("ssame", "slof"))
    for name in ("ensembles", "tables_1_and_2", "poolings"):
        getattr(last_layer_figures, f"show_{name}")(results)
    last_layer_figures.show_layers(tables)
    check_shown(export_directory, ["ensembles", "poolings", "layers"], ["tables-1-and-2", "poolings"])

    text = pd.read_csv(next(export_directory.glob(".sweeps/*/results.csv")), dtype=str, na_filter=False)
    runs = [Run(name, {}, text, list(job), export_directory / "scores") for name in "ab"]
    assert (compare_metric(runs, "auroc").high == 0).all()  # pairing works across splits


@pytest.mark.parametrize("name", ["lof", "label", "plit", "<b>", "$x$"])
def test_scorer_name_that_is_taken_or_is_markup_is_refused(name):
    Path("mine.py").write_text(f"SCORERS = {{{name!r}: lambda features: features[:, 0]}}")
    with pytest.raises(UserError, match="The scorer name"):
        load_own_scorers("mine.py", ["lof"])
