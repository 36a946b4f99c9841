"""The `better_novelty` chapter's results: their sections, what validation selects in each, and summary tables."""

from collections.abc import Sequence

import pandas as pd

from ood.chapters.autoencoder.labels import SCORES, format_method, format_model
from ood.experiments.better_novelty import MAX_PRETRAINED, SIZE
from ood.experiments.descriptions import AUTOENCODERS, FEATURE_EXTRACTORS
from ood.report import format_provenance, read_recorded_tables, select_on_validation


class Study:
    """The sweep's results, divided by section. In the book, `natural` includes the `paper` profile's records."""

    def __init__(
        self,
        results: pd.DataFrame,
        dataset: str,
        bottleneck: int,
        natural: Sequence[str],
        transfer_datasets: Sequence[str] = (),
    ) -> None:
        self.dataset, self.bottleneck = dataset, bottleneck
        results = results.reindex(columns=results.columns.union(["bottleneck"]))
        self.groups = results[results.n_known > 1]
        self.one_class = results[(results.dataset == dataset) & (results.n_known == 1)]
        self.main = self.one_class[self.one_class.bottleneck.fillna(bottleneck) == bottleneck]
        self.autoencoders = self.main[self.main.model.isin(list(AUTOENCODERS))]
        self.transfer = results[results.dataset.isin(transfer_datasets) & (results.dataset != dataset)]
        self.source = format_provenance(self.main)
        if paper := read_recorded_tables("paper"):
            results = pd.concat([results, paper["results"]], ignore_index=True).drop_duplicates(
                ["job", "score"]
            )
        self.natural = _label_candidates(results[results.dataset.isin(natural) & (results.n_known == 1)])


def _label_candidates(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `is_pretrained` and `features`, a label that tells a network's settings apart.

    Drop each seed of a feature extractor that lacks a class, since its mean is not comparable.
    """
    defaults = {"size": SIZE, "n_fit": MAX_PRETRAINED, "mirror_average": False}
    rows = rows.reindex(columns=rows.columns.union(list(defaults))).astype({"mirror_average": object})
    rows = rows.fillna(defaults)
    rows["is_pretrained"] = ~rows.model.isin([*AUTOENCODERS, *FEATURE_EXTRACTORS])
    rows["features"] = [
        format_model(row.model)
        + row.is_pretrained * f", {row.size:.0f} px, up to {row.n_fit:,.0f} images"
        + row.mirror_average * ", mirror average"
        for row in rows.itertuples()
    ]
    class_count = rows.groupby(["dataset", "features", "seed"]).digit.transform("nunique")
    return rows[class_count == rows.groupby("dataset").digit.transform("nunique")]


def compute_selected_aurocs(rows: pd.DataFrame) -> pd.Series:
    """Return each model's mean test AUROC, under the score that is best for it on validation data."""
    return pd.Series(
        {model: select_on_validation(each).auroc.mean() for model, each in rows.groupby("model")}, dtype=float
    )


def select_natural_methods(study: Study) -> dict[tuple[str, bool], pd.DataFrame]:
    """Return the rows of the best method on validation data, for each data set, without and with pre-training."""
    groups = study.natural.groupby(["dataset", "is_pretrained"])
    return {key: select_on_validation(rows, ["features", "score"]) for key, rows in groups}


def select_entries(study: Study, baselines: Sequence[str]) -> list[pd.DataFrame]:
    """Return the main set's rows of each model's validated method, and of the best with each prefix in `baselines`."""
    main = study.main
    candidates = [rows for _, rows in main.groupby("model")]
    candidates += [main[main.method.str.startswith(prefix)] for prefix in baselines]
    return [select_on_validation(rows) for rows in candidates if len(rows)]


def tabulate_transfer(study: Study) -> pd.DataFrame:
    """Return the mean test AUROC of the methods that the main set selects, with a column for each data set.

    The rows are each model's validated method and the paper's hybrid, from the best validation AUROC down.
    """
    entries = sorted(select_entries(study, ["paper_hybrid"]), key=lambda rows: -rows.validation_auroc.mean())
    names = {rows.method.iloc[0]: format_method(rows) for rows in entries}
    table = pd.concat([study.main, study.transfer]).pivot_table("auroc", "method", "dataset", sort=False)
    return table.loc[list(names)].rename(index=names)


def tabulate_autoencoder_scores(study: Study) -> pd.DataFrame:
    """Return the mean test AUROC over the autoencoders, with a row for each score and a column for each data set."""
    transfer = study.transfer[study.transfer.model.isin(study.autoencoders.model)]
    return pd.concat([study.autoencoders, transfer]).pivot_table("auroc", "score", "dataset", sort=False)


def compute_leads_over_hybrid(study: Study) -> pd.Series:
    """Return, by data set, the lead over the hybrid of the best autoencoder's score. It is named after that score."""
    if study.autoencoders.empty:
        return pd.Series(dtype=float)
    score, aurocs = select_on_validation(study.autoencoders).score.iloc[0], tabulate_autoencoder_scores(study)
    return (aurocs.loc[score] - aurocs.loc["hybrid"]).rename(SCORES[score])


def pivot_by_bottleneck(study: Study) -> pd.DataFrame:
    """Return mean AUROC by score and (model, bottleneck), for the models and seeds run at several bottlenecks."""
    rows = study.one_class.dropna(subset="bottleneck").astype({"bottleneck": int})
    rows = rows[rows.groupby(["model", "seed"]).bottleneck.transform("nunique") > 1]
    table = rows.pivot_table("auroc", "score", ["model", "bottleneck"])
    return table.reindex(["hybrid_plain", "hybrid", "fisher", "fisher_relative", "fisher_lof"])
