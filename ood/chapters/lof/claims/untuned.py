"""The last-layer results of `layer_ensembles`: selection on validation data, and the published figures."""

import pandas as pd

from ood.chapters.lof.claims.szyc import read_published_tables
from ood.chapters.lof.labels import drop_own_methods
from ood.paths import BOOK
from ood.plots import NAMES
from ood.report import Published, Target, format_mean_over_seeds, select_on_validation

SCORERS = NAMES | {
    "mahalanobis_pseudo": "Mahalanobis",
    "max_logit": "maximum logit",
    "entropy": "entropy",
    "gen": "GEN",
    "react": "ReAct",
    "ash": "ASH",
    "scale": "SCALE",
    "dice": "DICE",
    "vim": "ViM",
    "fdbd": "fDBD",
    "nnguide": "NNGuide",
}
PRETRAINED = ["frozen", "fine-tuned"]  # values of `training`
BEST_PUBLISHED = {  # CIFAR-10 against CIFAR-100, without unknown images
    "from scratch": Published("0.923", "CSI", "https://github.com/alinlab/CSI"),
    "pretrained": Published("0.9852", "Fort et al. 2021, second-hand", "https://arxiv.org/abs/2106.03004"),
}


def read_openood_results() -> pd.DataFrame:
    """Return the mean AUROC over OpenOOD v1.5's near and far sets, for a ResNet-18 on CIFAR-10."""
    return pd.read_csv(BOOK / "published" / "openood-cifar10.csv", index_col="method")


def select_best_trial(withheld: pd.DataFrame) -> pd.DataFrame:
    """Return the best row of the results of `run_withheld_classes`, among the chapter's own methods."""
    return drop_own_methods(withheld).nlargest(1, "validation_auroc")


def select_scorers(results: pd.DataFrame, withheld: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return each network's rows for the scorer that validation selects.

    For a backbone in `withheld`, the results of `run_withheld_classes` select. Otherwise `validation_auroc` does.
    """

    def select_scorer(rows: pd.DataFrame) -> pd.DataFrame:
        if withheld is not None and len(trials := withheld[withheld.backbone == rows.backbone.iloc[0]]):
            best = select_best_trial(trials).iloc[0]
            if (rows.training == best.training).all() and (rows["size"] == best["size"]).all():
                return rows[rows.method == best.method]
        return select_on_validation(rows)

    return pd.concat(
        select_scorer(rows) for _, rows in drop_own_methods(results).groupby("network", sort=False)
    )


def select_finalists(selected: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows of the best network on validation, from scratch and pretrained, among `selected`."""
    groups = {
        "from scratch": selected[selected.training == "scratch"],
        "pretrained": selected[selected.training.isin(PRETRAINED)],
    }
    return {name: select_on_validation(rows, "network") for name, rows in groups.items() if len(rows)}


def list_targets(selected: pd.DataFrame) -> list[Target]:
    """Return the comparison with published results against CIFAR-100. `selected` is from `select_scorers`."""
    paper = read_published_tables().query("in_dist == 'CIFAR-10' and unknown == 'cifar100'").auroc.max()
    finalists = select_finalists(selected.query("known == 'cifar10' and unknown == 'cifar100'"))
    return [
        Target(
            f"CIFAR-10 against CIFAR-100, AUROC, {name}, no unknown examples",
            f"{paper:.4f}, {'from scratch and ' if name == 'pretrained' else ''}tuned on that set",
            BEST_PUBLISHED[name],
            format_mean_over_seeds(rows),
            f"{rows.network.iloc[0]}; {SCORERS[rows.method.iloc[0]]}",
        )
        for name, rows in finalists.items()
    ]
