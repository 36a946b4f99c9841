"""What the two chapters on CNN features share: the paper's tables and metrics."""

import pandas as pd

from ood.paths import BOOK

LOFS = ["lof", "lof_d"]
MATCH = 0.005  # of AUROC: the least difference that we count


def read_published_tables() -> pd.DataFrame:
    """Tables 1 and 2, under our names and as fractions."""
    table = pd.read_csv(BOOK / "published" / "lof-tables-1-2.csv")
    table = table.assign(
        method=table.method.str.lower().replace({"mahal.": "mahalanobis"}),
        unknown=table.ood.str.lower().replace({"cifar-100": "cifar100"}),
        metric=table.metric.replace({"tnr_at_95tpr": "tnr_at_95_tpr", "dtacc": "detection_accuracy"}),
    )
    wide = table.pivot(
        index=["table", "in_dist", "model", "unknown", "method"], columns="metric", values="value"
    )
    return (wide / 100).rename_axis(columns=None).reset_index()


def summarise_metrics(results: pd.DataFrame, index: list[str]) -> pd.DataFrame:
    """The paper's metrics. It gives one AUPR, which the authors' later code takes as the mean of the two."""
    if "aupr" not in results:
        results = results.assign(aupr=(results.aupr_in + results.aupr_out) / 2)
    names = {"tnr_at_95_tpr": "TNR", "auroc": "AUROC", "detection_accuracy": "detection", "aupr": "AUPR"}
    return results.groupby(index, sort=False)[list(names)].mean().rename(columns=names)


def format_lead(rows: pd.DataFrame) -> str:
    """The mean lead in AUROC, and the span of the rows' 95% intervals."""
    return f"{rows.lead.mean():+z.3f} ({rows.lead_low.min():+z.3f} to {rows.lead_high.max():+z.3f})"
