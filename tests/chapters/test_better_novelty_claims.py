import re

import pandas as pd
import pytest

from ood.chapters.autoencoder import novelty_study
from ood.chapters.autoencoder.claims import better_novelty as claims
from ood.chapters.autoencoder.figures import better_novelty as figures
from ood.sweep import records

RESULTS = records.read_records("better_novelty", "study")["results"]


def make_paper_rows(name, validation_auroc, auroc, class_count=10):
    rows = RESULTS[RESULTS.model.str.contains("dinov2") & (RESULTS.digit < class_count)]
    model = f"vit_{name}_patch14_dinov2.lvd142m"
    rows = rows.assign(job=rows.job + name, model=model, method=model + rows.score, size=224, n_fit=5000)
    return rows.assign(validation_auroc=validation_auroc, auroc=auroc, profile="paper", hardware="GPU")


def test_paper_records_compete_on_validation_auroc_and_need_every_class(monkeypatch):
    paper = [
        make_paper_rows("small", 0.99, 0.6),
        make_paper_rows("base", 0.5, 1),
        make_paper_rows("large", 1, 1, 9),
    ]
    monkeypatch.setattr(novelty_study, "read_recorded_tables", lambda profile: {"results": pd.concat(paper)})
    study = claims.Study(RESULTS, "mnist", 32, ["cifar10"])
    assert sorted(study.natural.features[study.natural.is_pretrained].unique()) == [
        "DINOv2 base, 224 px, up to 5,000 images",
        "DINOv2 small, 168 px, up to 1,000 images",
        "DINOv2 small, 224 px, up to 5,000 images",
    ]
    assert claims.list_targets(study)[-1].ours == "0.6000 (one seed)"

    tables = []
    monkeypatch.setattr(figures.report, "table", lambda frame, folded="": tables.append(frame))
    figures.show_natural_images(study)
    assert tables[0].profile["DINOv2 small, 224 px, up to 5,000 images ★"] == "paper"
    assert tables[0].profile["DINOv2 small, 168 px, up to 1,000 images"] == "study"


@pytest.mark.parametrize("mirror_average", [False, True])
def test_caption_reports_a_missing_mirror_average(monkeypatch, mirror_average):
    paper = {"results": make_paper_rows("base", 1, 1).assign(mirror_average=mirror_average)}
    monkeypatch.setattr(novelty_study, "read_recorded_tables", lambda profile: paper)
    captions = []
    monkeypatch.setattr(figures.report, "say", captions.append)
    figures.show_natural_images(claims.Study(RESULTS, "mnist", 32, ["cifar10"]))
    assert ("Mirror average: not run." in captions[0]) != mirror_average


@pytest.mark.parametrize("digit_count, expected_count", [(10, 2), (9, 0)])
def test_published_results_are_compared_only_on_the_whole_task(digit_count, expected_count):
    study = claims.Study(RESULTS[RESULTS.digit < digit_count], "mnist", 32, [])
    assert len(claims.list_targets(study)) == expected_count


def test_answer_names_the_method_that_validation_selects():
    assert "trains no network" in claims.summarise_chapter(claims.Study(RESULTS, "mnist", 32, []))
    results = RESULTS.assign(validation_auroc=(RESULTS.method == "vae_elbo") * 1.0)
    assert "*VAE; ELBO*" in claims.summarise_chapter(claims.Study(results, "mnist", 32, []))


def make_transfer_study(aurocs):
    """Return a study whose transfer set has an AUROC of 0.5, except for the methods in `aurocs`."""
    main = RESULTS[RESULTS.dataset == "mnist"]
    transfer = main.query("n_known == 1 and bottleneck != 798")
    transfer = transfer.assign(dataset="other", auroc=transfer.method.map(aurocs).fillna(0.5))
    transfer["validation_auroc"] = transfer.auroc
    return claims.Study(pd.concat([main, transfer]), "mnist", 32, [], ["other"])


def test_transfer_set_has_no_part_in_the_selection():
    table = novelty_study.tabulate_transfer(make_transfer_study({"pixels_pca_10": 1.0}))
    assert table.index[0] == "straightened edges; Euclidean kNN, k = 5"
    assert (table.other == 0.5).all()


@pytest.mark.parametrize(
    "winner, autoencoder_auroc, expected",
    [
        ("straightened_knn_euclidean", 0.6, r"Yes.*stays first.* to \+0.100"),
        ("straightened_knn_euclidean", 0.4, r"Not fully.*stays first.* to -0.100"),
        ("pixels_knn", 0.6, r"Not fully.*of 0.500, and \*pixels; cosine kNN, k = 1\* has 0.900"),
    ],
)
def test_transfer_answer_follows_the_results(winner, autoencoder_auroc, expected):
    aurocs = {f"{model}_fisher_lof": autoencoder_auroc for model in claims.AUTOENCODERS}
    study = make_transfer_study(aurocs | {winner: 0.9})
    assert re.search(expected, claims.describe_transfer(study))
    assert ("autoencoders' score does not" in claims.summarise_chapter(study)) == (autoencoder_auroc < 0.5)


def test_main_set_is_not_its_own_transfer_set():
    study = claims.Study(RESULTS, "mnist", 32, [], ["mnist"])
    assert claims.describe_transfer(study).startswith("Not run")


def test_transfer_needs_no_autoencoder():
    study = claims.Study(RESULTS[RESULTS.model == "pixels"], "mnist", 32, [], ["fashion-mnist"])
    assert claims.describe_transfer(study).endswith("stays first.")
    assert "the hybrid" not in claims.summarise_chapter(study)
