"""The residual network's results in `capsule_controls`, beside the paper's."""

import pandas as pd

from ood.chapters.capsules.published import read_published_peaks, read_published_table
from ood.report import Target, format_mean_over_seeds, select_on_validation


def select_augmentation(results: pd.DataFrame) -> pd.DataFrame:
    """For each number of examples, return the imprinted runs with the `bend` that the first seed validates best."""
    selected = []
    for _, rows in results[results.imprint.astype(bool)].groupby("examples"):
        best = select_on_validation(rows[rows.seed == rows.seed.iloc[0]], "bend", "validation_final_accuracy")
        selected.append(rows[rows.bend == best.bend.iloc[0]])
    return pd.concat(selected).eval("forgotten = pre_old_recall - final_old_recall").astype({"examples": int})


def select_published_task(results: pd.DataFrame) -> pd.DataFrame:
    """Return the selected runs with the paper's data, withheld digit and 100 examples."""
    if results.empty:
        return results
    return select_augmentation(results).query("examples == 100 and dataset == 'mnist' and held_out == 6")


def format_residual_model(rows: pd.DataFrame) -> str:
    """Return a noun phrase for the model of `rows`: one network, or an ensemble."""
    member_count = rows.iloc[0].get("member_count", 1)
    return f"an ensemble of {member_count:.0f} residual CNNs" if member_count > 1 else "a residual CNN"


def build_targets(on_authors_test: pd.DataFrame, on_matched_test: pd.DataFrame) -> list[Target]:
    """Return the row of the comparison, from the residual network's results. Either table may be empty."""
    table_2 = (
        read_published_table().query("table == 'Table 2' and metric == 'peak_accuracy'").value_numeric.max()
    )
    paper = (
        f"{read_published_peaks().loc['100'].max():.1f}% ({table_2:.1f}% in Table 2, which is not comparable)"
    )
    task = "Overlapping digits after 100 examples of a new one, accuracy on the authors' test"
    rows, matched = select_published_task(on_authors_test), select_published_task(on_matched_test)
    if len(rows):
        ours = format_mean_over_seeds(rows, "final_accuracy", ".1%")
        return [Target(task, paper, None, ours, format_residual_model(rows))]
    how = ""
    if len(matched):
        how = f"on our easier test, a residual CNN has {format_mean_over_seeds(matched, 'final_accuracy', '.1%')}"
    return [Target(task, paper, None, "not run", how)]
