"""`ood fit` and `ood screen` on tables of features."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import click
import pandas as pd

from ood.errors import UserError
from ood.metrics import evaluate
from ood.runs.outputs import OutputDirectory, stage_file
from ood.screening.feature_detector import FeatureDetector
from ood.screening.feature_files import read_feature_file
from ood.table_formats import escape_formulas

RESULT_COLUMNS = ["file", "row", "score", "p_value", "flagged"]


def fit_feature_files(
    paths: Sequence[Path],
    out: Path,
    false_alarm_rate: float,
    identifier_names: Sequence[str],
    decimal_comma: bool,
) -> None:
    """Fit a detector on the rows of all `paths`, and save it to `out`. The first file decides the features."""
    detector = FeatureDetector(false_alarm_rate)
    with stage_file(out, "ood fit") as staged:
        first = read_feature_file(paths[0], identifier_names, decimal_comma=decimal_comma)
        others = [read_feature_file(path, (), list(first.features), decimal_comma) for path in paths[1:]]
        detector.fit(pd.concat([table.features for table in (first, *others)], ignore_index=True)).save(
            staged
        )
    names = [repr(name) for name in detector.feature_names_]
    listed = ", ".join(names if len(names) <= 20 else [*names[:3], "...", *names[-3:]])
    click.echo(
        f"The detector has {len(detector.held_out_):,} known rows of {len(names):,} features: {listed}.",
        err=True,
    )
    if len(first.identifiers.columns):
        click.echo(
            f"Identifiers, which are not features: {', '.join(map(repr, first.identifiers))}.", err=True
        )
    click.echo(f"Wrote {out}")


def screen_feature_files(
    source: Path,
    paths: Sequence[Path],
    good: Sequence[Path],
    bad: Sequence[Path],
    out: Path | None,
    false_alarm_rate: float | None,
    decimal_comma: bool,
) -> int:
    """Print or write a result for each row of `paths`, `good` and `bad`. Return the number of flagged rows."""
    unlabelled_files, good_files, bad_files = (
        {path.resolve(): path for path in group} for group in (paths, good, bad)
    )
    if shared := good_files.keys() & bad_files.keys():
        raise UserError(f"{min(shared)} is under both --good and --bad.")
    detector = FeatureDetector.load(source)
    if false_alarm_rate is not None:
        detector.false_alarm_rate = false_alarm_rate
    with OutputDirectory(out, "ood screen").stage_files(["results.csv"]) if out else nullcontext() as staging:
        files = unlabelled_files | good_files | bad_files
        tables = {key: _screen_file(detector, path, decimal_comma) for key, path in files.items()}
        table = pd.concat(tables.values(), ignore_index=True)
        ordered = table.sort_values("score", ascending=False, kind="stable") if staging else table
        text = escape_formulas(ordered).to_csv(index=False, lineterminator="\n")
        content = text.encode(errors="backslashreplace")
        if staging:
            (staging / "results.csv").write_bytes(content)
        else:
            click.echo(content.decode(), nl=False)

    flagged_count, rate = int(table.flagged.sum()), detector.false_alarm_rate
    click.echo(
        f"{flagged_count:,} of {len(table):,} new rows are flagged.\n"
        f"If all were normal, a false-alarm rate of {100 * rate:g}% would flag about {rate * len(table):,.0f}.",
        err=True,
    )
    if good:
        metrics = evaluate(
            *(pd.concat(tables[key].score for key in group) for group in (good_files, bad_files))
        )
        interval = f"95% interval {metrics['auroc_low']:.3f} to {metrics['auroc_high']:.3f}"
        click.echo(f"The AUROC on the labelled rows is {metrics['auroc']:.3f} ({interval}).", err=True)
    if out:
        click.echo(f"Wrote {out / 'results.csv'}")
    return flagged_count


def _screen_file(detector: FeatureDetector, path: Path, decimal_comma: bool) -> pd.DataFrame:
    """Return the file's name, each row's number from 1, its identifiers, and its result."""
    features, identifiers = read_feature_file(path, (), detector.feature_names_, decimal_comma)
    identifiers = identifiers.rename(
        columns={name: f"{name}_input" for name in RESULT_COLUMNS} | {"": "index"}
    )
    location = pd.DataFrame({"file": str(path), "row": range(1, len(features) + 1)})
    return pd.concat([location, identifiers, detector.screen_features(features)], axis="columns")
