"""The tables of the residual network in `capsule_controls`."""

import pandas as pd

from ood import report
from ood.chapters.capsules.claims.few_examples import format_residual_model, select_augmentation
from ood.chapters.capsules.labels import format_injection, format_percent

ROWS = {
    "accuracy before": "pre_accuracy",
    "accuracy after imprinting": "step_0_accuracy",
    "accuracy at the end": "final_accuracy",
    "new digit after imprinting": "step_0_new_recall",
    "new digit after 5 steps": "step_5_new_recall",
    "new digit at the end": "final_new_recall",
    "old digits, points lost": "forgotten",
}
TRIED_COLUMNS = {
    "validation": "validation_final_accuracy",
    "test": "final_accuracy",
    "new digit, 5 steps": "step_5_new_recall",
    "new digit, end": "final_new_recall",
}


def show_residual_results(results: pd.DataFrame, parameter: str) -> None:
    """Tabulate `results` by the number of examples. If there are none, name the `parameter` that runs them."""
    if results.empty:
        report.say(f"*Not run. It needs the parameter `{parameter}`.*")
        return
    selected = select_augmentation(results)
    most = selected.query("examples == examples.max()")
    report.say(
        f"**From {format_injection(str(most.examples.max()))}, {format_residual_model(most)} reaches "
        f"{most.final_accuracy.mean():.1%}.** Before any gradient step, imprinting alone finds "
        f"{most.step_0_new_recall.mean():.0%} of the new digits."
    )
    values = selected.reindex(columns=list(ROWS.values())).set_axis(list(ROWS), axis=1)
    table = values.groupby(selected.examples.astype(str).map(format_injection).to_numpy(), sort=False)
    report.table(table.agg(format_percent).T)
    first = most.iloc[0]
    shared = " All seeds share the members' pre-training." if first.get("member_count", 1) > 1 else ""
    report.say(f"""
        In percent; brackets span {report.format_seed_count(selected.seed.nunique())}. The model has
        {first.parameters:,.0f} parameters, and trains for {first.pre_steps:,.0f} steps before the injection and
        {first.post_steps:,.0f} after. The end is the last step, not a peak.{shared} {report.format_provenance(results)}
        """)
    tried = results[results.seed == first.seed].astype({"examples": int}).rename(columns={"bend": "augment"})
    tried = tried.set_index(["examples", "imprint", "augment"]).sort_index()
    table = tried.reindex(columns=list(TRIED_COLUMNS.values())).set_axis(list(TRIED_COLUMNS), axis=1)
    report.table(table, "Every recipe that was tried, with the first seed")
