"""The `better_novelty` chapter's findings: each section's answer, and the results beside the published ones."""

from ood.chapters.autoencoder.claims.denouden import compute_published_means
from ood.chapters.autoencoder.labels import format_method
from ood.chapters.autoencoder.novelty_study import (
    Study,
    compute_leads_over_hybrid,
    compute_selected_aurocs,
    pivot_by_bottleneck,
    select_natural_methods,
    tabulate_transfer,
)
from ood.experiments.descriptions import AUTOENCODERS
from ood.report import Published, Target, format_list, format_mean_over_seeds, select_on_validation

BEST_CIFAR10 = {  # by whether the features are pretrained
    False: Published("0.943", "Tack et al. 2020", "https://arxiv.org/abs/2007.08176"),
    True: Published(
        "0.993 (GeneralAD, second-hand); 0.986",
        "Reiss and Hoshen 2021",
        "https://arxiv.org/abs/2106.03844",
    ),
}


def list_targets(study: Study) -> list[Target]:
    """Return the results on the tasks that have published figures: all ten classes of MNIST or CIFAR-10."""
    targets, main = [], study.main
    if study.dataset == "mnist" and main.digit.nunique() == 10:
        paper = "{:.3f}; {:.3f} at its best bottlenecks".format(*compute_published_means())
        for suffix, rows in {"": main, ", by an autoencoder": study.autoencoders}.items():
            if len(rows):
                best = select_on_validation(rows)
                task = f"One MNIST digit known{suffix}, AUROC"
                targets.append(Target(task, paper, None, format_mean_over_seeds(best), format_method(best)))
    for (dataset, is_pretrained), best in select_natural_methods(study).items():
        if dataset == "cifar10":
            task = f"One CIFAR-10 class known, {'with' if is_pretrained else 'without'} pre-training, AUROC"
            ours = format_mean_over_seeds(best)
            targets.append(Target(task, "not tried", BEST_CIFAR10[is_pretrained], ours, format_method(best)))
    return targets


def summarise_chapter(study: Study) -> str:
    best, aurocs = select_on_validation(study.main), compute_selected_aurocs(study.main)
    if best.method.iloc[0].startswith("straightened_knn"):
        text = (
            "The best detector trains no network: it straightens each image, takes histograms of its edge directions, "
            "and measures the distance to the nearest known images."
        )
    else:
        text = f"The best detector on validation data is *{format_method(best)}*."
    text += f" With one class of `{study.dataset}` known, its mean AUROC is **{best.auroc.mean():.3f}**."
    if len(study.autoencoders) and best.model.iloc[0] not in AUTOENCODERS:
        text += f" Our best autoencoder has **{select_on_validation(study.autoencoders).auroc.mean():.3f}**."
    if study.dataset == "mnist" and study.main.digit.nunique() == 10:
        text += f" The paper's hybrid has {compute_published_means()[1]:.3f} at best."
    for dataset, rows in study.transfer.groupby("dataset"):
        if "paper_hybrid" in (means := rows.groupby("method").auroc.mean()):
            detector = "beats" if means[best.method.iloc[0]] > means.paper_hybrid else "does not beat"
            score = "does" if compute_leads_over_hybrid(study)[dataset] > 0 else "does not"
            text += (
                f" On `{dataset}`, with nothing selected anew, the detector {detector} the hybrid, and the "
                f"autoencoders' score {score}."
            )
    if "straightened" in aurocs:
        text += (
            " Straightening is for handwriting only. On photographs, our methods need pretrained features."
        )
    return f"**Our answer.** {text} {study.source}"


def describe_ranking(study: Study) -> str:
    best, aurocs = select_on_validation(study.main), compute_selected_aurocs(study.main)
    text = f"Validation chooses *{format_method(best)}*."
    trained = aurocs.filter(list(AUTOENCODERS))
    if len(trained) and "pixels" in aurocs:
        lead = trained.max() - aurocs["pixels"]
        relation = "are well ahead of" if lead > 0.01 else "barely beat" if lead > 0 else "do not beat"
        text += f" At their best, the autoencoders {relation} the raw pixels."
    return text


def describe_changes(study: Study) -> str:
    mean = study.main.pivot_table("auroc", "score", "model")
    if not ({"paper", "wide"} <= set(mean) and "fisher_lof" in mean.index):
        return "Not tested: that needs the models `paper` and `wide`, and a bottleneck above 1."
    by_score = mean.paper.fisher_lof - mean.paper.hybrid
    by_network = mean.loc["fisher_lof"].max() - mean.paper.fisher_lof
    larger = (
        "The score matters more than the network" if by_score > by_network else "The network matters most"
    )
    return (
        f"{larger}. On `{study.dataset}` and the paper's network, replacing its hybrid by p-values of the "
        f"relative error and LOF changes the mean AUROC by {by_score:+z.3f}. "
        f"The best autoencoder under that score adds {by_network:.3f}."
    )


def describe_wide_bottleneck(study: Study) -> str:
    if (table := pivot_by_bottleneck(study)).empty:
        return "Not run: that needs `too_wide`."
    model = table.columns[0][0]
    narrow, wide = table[model].columns[[0, -1]]
    change = table[model, wide] - table[model, narrow]
    if change[["hybrid_plain", "fisher_lof"]].hasnans:
        return "Not tested: a score is undefined at one of these bottlenecks."
    if change.hybrid_plain > -0.01:
        return f"Here there is nothing to repair: the paper's hybrid loses little or nothing at a bottleneck of {wide}."
    return (
        f"{'Yes' if change.fisher_lof > -0.01 else 'Not fully'}. When `{model}` goes from a bottleneck of {narrow} to "
        f"{wide}, the hybrid's AUROC changes by {change.hybrid_plain:+z.3f} with a plain inverse, and that of our "
        f"score by {change.fisher_lof:+z.3f}."
    )


def describe_groups(study: Study) -> str:
    if study.groups.empty:
        return "Not run: that needs `groups`."
    best = select_on_validation(study.groups)
    relation = "again" if best.model.iloc[0] == select_on_validation(study.main).model.iloc[0] else "now"
    return f"Validation {relation} chooses *{format_method(best)}*, with a mean AUROC of {best.auroc.mean():.3f}."


def describe_natural_images(study: Study) -> str:
    sentences = []
    selected = {key: rows.auroc.mean() for key, rows in select_natural_methods(study).items()}
    for dataset in study.natural.dataset.unique():
        scratch, pretrained = selected.get((dataset, False)), selected.get((dataset, True))
        results = format_list(
            f"{auroc:.3f} {word} pre-training"
            for word, auroc in (("without", scratch), ("with", pretrained))
            if auroc
        )
        if scratch and pretrained and scratch < 0.9 < pretrained:
            sentences.append("Here, only with pretrained features.")
        sentences.append(
            f"On `{dataset}`, the methods that validation chooses reach a mean AUROC of {results}."
        )
    return " ".join(sentences) or "Not run: that needs `natural`."


def describe_transfer(study: Study) -> str:
    """Return a paragraph for each transfer set: whether the main set's selections keep their leads on it."""
    if study.transfer.empty:
        return "Not run: that needs `transfer_datasets`."
    leads, paragraphs = compute_leads_over_hybrid(study), []
    for dataset, aurocs in tabulate_transfer(study).drop(columns=study.dataset).items():
        is_best = aurocs.iloc[0] == aurocs.max()
        answer = "Yes" if is_best and (leads.empty or leads[dataset] > 0) else "Not fully"
        rank = " and stays first" if is_best else f", and *{aurocs.idxmax()}* has {aurocs.max():.3f}"
        text = (
            f"**{answer}.** On `{dataset}`, the detector selected on `{study.dataset}` has a mean AUROC of "
            f"{aurocs.iloc[0]:.3f}{rank}."
        )
        if len(leads):
            text += (
                f" On an average autoencoder, the lead of the selected score (*{leads.name}*) over the paper's "
                f"hybrid goes from {leads[study.dataset]:+z.3f} to {leads[dataset]:+z.3f}."
            )
        paragraphs.append(text)
    return "\n\n".join(paragraphs)
