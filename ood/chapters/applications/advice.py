"""The table of recommendations in `what_to_use`, with its evidence from the recorded studies."""

import pandas as pd

from ood import report
from ood.chapters.autoencoder.labels import format_method
from ood.chapters.capsules.claims import few_examples
from ood.chapters.lof import networks
from ood.chapters.lof.claims import untuned
from ood.experiments.descriptions import AUTOENCODERS
from ood.sweep import records
from ood.sweep.tables import Tables

LAST_LAYER_LINK = "layer_ensembles.ipynb#beyond-the-paper-one-layer-and-no-unknown-examples"


def read_study(chapter: str, query: str) -> pd.DataFrame:
    return records.read_records(chapter, "study")["results"].query(query)


def format_fit_time(rows: pd.DataFrame) -> str:
    return f"{rows.query('digit == 0 and seed == 0').fit_seconds.iloc[0]:.1f} s to fit on one core"


def format_set_aurocs(rows: pd.DataFrame) -> str:
    aurocs = rows.groupby("dataset").auroc.mean()
    return f"{aurocs['mnist']:.3f} on MNIST and {aurocs['fashion-mnist']:.3f} on Fashion-MNIST"


def show_recommendations(ensembles: Tables, last_layers: Tables) -> None:
    """Show a method for each situation. The arguments are from `networks.read_recorded_study`."""
    tiles = read_study("your_images", "unknown == 'all' and method == 'detector'").iloc[0]
    novelty = read_study("better_novelty", "n_known == 1 and bottleneck != 798 and dataset != 'cifar10'")
    straightened = report.select_on_validation(novelty.query("dataset == 'mnist'"))
    novelty = novelty.query("seed == 0")  # the seed that both sets have
    fixed_features = report.select_on_validation(novelty)
    autoencoder = report.select_on_validation(novelty[novelty.model.isin(list(AUTOENCODERS))])
    selected = untuned.select_scorers(last_layers["results"], networks.read_recorded_trials())
    finalists = untuned.select_finalists(selected.query("unknown == 'cifar100'"))
    from_scratch, fine_tuned = (finalists[kind].iloc[0] for kind in ("from scratch", "pretrained"))
    main_results = networks.select_main_network(ensembles)["results"]
    classifier = main_results.query("tuned_on == 'target' or method == 'energy'").pivot_table(
        "auroc", "method", "unknown"
    )
    untuned_lof_d = main_results.query(
        "method == 'lof_d' and tuned_on == 'none' and unknown == 'svhn'"
    ).auroc.mean()
    clusters = read_study("simulation", "dimension == n_train == 1000 and radius == 8")
    simulation = clusters.pivot_table("auroc", "method", "shape").spherical
    residual = read_study("capsule_controls", "variant == 'residual' and width == 192")
    few_shot = few_examples.select_augmentation(residual).groupby("examples").mean(numeric_only=True)
    recommendations = [
        [
            "A directory of normal photographs",
            "[`ood fit`](your_images.ipynb): patches and whole images in a pretrained network",
            f"On factory photographs, an AUROC of {tiles.auroc:.2f}; it catches {tiles.caught:.0%} of defects "
            f"at {tiles.false_alarms:.1%} false alarms",
            "No training; one download",
            "A false-alarm rate of 5% needs 19 distinct scenes, and catching much needs more",
        ],
        [
            "Handwriting, or other small grey images",
            f"[Fixed features: {format_method(fixed_features)}](better_novelty.ipynb)",
            f"With one class known, an AUROC of {format_set_aurocs(fixed_features)}",
            format_fit_time(fixed_features),
            f"Selected on both sets' validation images. Straightening gives {straightened.auroc.mean():.3f} on "
            "handwriting, but harms the other sets. Weak on photographs",
        ],
        [
            "One known class, and no fixed features that suit it",
            f"[Learnt features: {format_method(autoencoder)}](better_novelty.ipynb#which-change-matters)",
            format_set_aurocs(autoencoder),
            format_fit_time(autoencoder),
            "Selected in the same way. It trails the fixed features above",
        ],
        [
            "Labelled photographs, and time to train",
            f"[Fine-tuned DINOv2; {untuned.SCORERS[fine_tuned.method]}]({LAST_LAYER_LINK})",
            f"{fine_tuned.auroc:.3f} for CIFAR-10 against CIFAR-100",
            f"One pass over {fine_tuned.n_train:,.0f} images",
            "Pre-training had seen the like of the unknown; one seed",
        ],
        [
            "Labelled photographs, and no pretrained network",
            f"[{from_scratch.network}; {untuned.SCORERS[from_scratch.method]}]({LAST_LAYER_LINK})",
            f"{from_scratch.auroc:.3f} on that task",
            "A longer training, and four passes for each image",
            "For images that have an upright orientation; one seed",
        ],
        [
            "A classifier of your own",
            f"[GEN]({LAST_LAYER_LINK})",
            f"The simpler energy score, which is close to it, has {classifier.cifar100.energy:.3f} on that task, "
            f"and tuned LOF_D on five layers {classifier.cifar100.lof_d:.3f}",
            "GEN and energy need no fitting",
            f"Against SVHN, energy has {classifier.svhn.energy:.3f}, and LOF_D on five layers {untuned_lof_d:.3f} "
            f"({classifier.svhn.lof_d:.3f} if tuned on SVHN)",
        ],
        [
            "About as many features as examples",
            "[Mahalanobis with `shrink=True`, or LOF](simulation.ipynb)",
            f"{simulation.mahalanobis_shrunk:.3f} and {simulation.lof:.3f}; "
            f"the pseudo-inverse has {simulation.mahalanobis_pseudo:.3f}",
            "One matrix; LOF keeps every point",
            "Simulated clusters. Where the classes' spreads differ, pass `outlier_score` the class with the nearer "
            "mean, or Mahalanobis picks the widest one and fails",
        ],
        [
            "A few examples of a class that you want to add",
            "[Imprint, then train, with augmentation if the examples are few]"
            "(capsule_controls.ipynb#beyond-the-paper-any-network-any-recipe)",
            f"Finds {few_shot.final_new_recall[100]:.0%} of a new digit from 100 examples, "
            f"and {few_shot.final_new_recall[1]:.0%} from one, where imprinting alone finds "
            f"{few_shot.step_0_new_recall[1]:.0%}",
            "A few hundred steps",
            "Needs the old classes' images; tested on one digit, with "
            + report.format_seed_count(residual.seed.nunique()),
        ],
    ]
    rows = [
        [f"**{situation}**", method, evidence, f"{cost}. *{limit}.*"]
        for situation, method, evidence, cost, limit in recommendations
    ]
    report.say(report.format_markdown_table(["You have", "Use", "Evidence", "Cost, and *limits*"], rows))
