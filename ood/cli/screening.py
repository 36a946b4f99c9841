"""`ood fit` and `ood screen`."""

__lazy_modules__ = [  # these import PyTorch, which `ood --help` must not wait for
    "ood.runs.outputs",
    "ood.cli.feature_screening",
    "ood.data.image_files",
    "ood.screening.detector",
    "ood.screening.feature_files",
    "ood.screening.html_report",
    "ood.screening.inputs",
    "ood.screening.results",
]

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

import click

from ood.cli.feature_screening import fit_feature_files, screen_feature_files
from ood.data.image_files import SkippedFile, SkippedFilesWarning
from ood.errors import IncompleteRunError, UserError
from ood.runs.outputs import OutputDirectory, stage_file
from ood.screening.detector import Detector, ScoredImage, make_table
from ood.screening.feature_files import are_feature_files
from ood.screening.html_report import IMAGE_DIRECTORY, REPORT_NAME, write_report
from ood.screening.inputs import collect_images
from ood.screening.results import (
    LabelledMetrics,
    Screening,
    collect_results,
    describe_known_images,
    describe_skipped_files,
    evaluate_labels,
    format_csv,
)

EXIT_FLAGGED, EXIT_SKIPPED = 3, IncompleteRunError.EXIT_CODE  # added together if both apply; 1 is an error
PATH = click.Path(path_type=Path)
DEVICE_OPTION = click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)
DECIMAL_OPTION = click.option(
    "--decimal-comma", is_flag=True, help="The numbers in the CSV files are written as 1,5."
)
SIZE_OPTION = click.option(
    "--size",
    type=int,
    help="The network sees about SIZE x SIZE pixels.  [default: 224 to 336, by the images]",
)


@click.command("fit")
@click.argument("paths", metavar="PATH...", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, required=True, metavar="DETECTOR_FILE", help="The file to write.")
@click.option(
    "--false-alarm-rate", type=float, default=0.05, show_default=True, help="The default for screening."
)
@click.option(
    "--backbone", default="auto", show_default=True, help="A timm name, local-dir:PATH or gradients."
)
@SIZE_OPTION
@click.option(
    "--independent", is_flag=True, help="Each image shows a different object: do not look for bursts."
)
@click.option(
    "--id", "identifier_names", multiple=True, metavar="COLUMN", help="A CSV column that is not a feature."
)
@DECIMAL_OPTION
@DEVICE_OPTION
def fit_detector(
    paths: tuple[Path, ...],
    out: Path,
    false_alarm_rate: float,
    backbone: str,
    size: int | None,
    independent: bool,
    identifier_names: tuple[str, ...],
    decimal_comma: bool,
    device: str,
) -> None:
    """Fit a detector on directories of normal images, or on CSV or .npy files of features, and save it.

    The exit code is 4 if some files could not be read.
    """
    if are_feature_files(paths):
        check_image_options(backbone != "auto" or size is not None or independent)
        fit_feature_files(
            remove_nested_paths(list(paths)), out, false_alarm_rate, identifier_names, decimal_comma
        )
        return
    if identifier_names or decimal_comma:
        raise UserError("--id and --decimal-comma apply to CSV files of features, and not to images.")
    detector = Detector(false_alarm_rate, backbone, size, device, independent)
    inputs = collect_images(paths)  # before staging, which may be inside the image directory
    with (
        stage_file(out, "ood fit") as staged,
        warnings.catch_warnings(action="ignore", category=SkippedFilesWarning),
    ):
        detector.fit(inputs).save(staged)
    state = detector.state_
    print_skipped_files(state.skipped)
    click.echo(describe_known_images(state), err=True)
    click.echo(f"Wrote {out}")
    if sentences := describe_skipped_files(state.skipped, "Files"):
        click.echo(sentences[0], err=True)
        sys.exit(EXIT_SKIPPED)


@click.command("screen")
@click.argument("source", metavar="DETECTOR_FILE", type=PATH)
@click.argument("paths", metavar="[PATH]...", type=PATH, nargs=-1)
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), help="Write a report in this directory."
)
@click.option("--false-alarm-rate", type=float, help="[default: the one given to `ood fit`]")
@click.option(
    "--good", type=PATH, multiple=True, help="Images labelled normal. With --bad, reports the AUROC."
)
@click.option("--bad", type=PATH, multiple=True, help="Images labelled defective.")
@click.option("--backbone", help="Another source of the detector's weights, such as local-dir:PATH.")
@SIZE_OPTION
@DECIMAL_OPTION
@DEVICE_OPTION
def screen_paths(
    source: Path,
    paths: tuple[Path, ...],
    out: Path | None,
    false_alarm_rate: float | None,
    good: tuple[Path, ...],
    bad: tuple[Path, ...],
    backbone: str | None,
    size: int | None,
    decimal_comma: bool,
    device: str,
) -> None:
    """Score image files, directories, or CSV or .npy files of features: CSV on stdout, or a report with --out.

    Given one directory in place of DETECTOR_FILE and PATH, rank its images against each other.

    The exit code is 0 if no image is flagged, 3 if some are, 4 if some files could not be read, 7 for both, and
    1 for an error.
    """
    is_unsorted = source.is_dir()
    if is_unsorted and paths:
        raise UserError(
            f"{source} is a directory. Fit a detector first: ood fit IMAGE_DIR --out DETECTOR_FILE"
        )
    if bool(good) != bool(bad):
        raise UserError("--good and --bad must be given together.")
    if not (is_unsorted or paths or good):
        raise UserError("Give the files or directories to screen after the detector file.")
    if size is not None and not is_unsorted:
        raise UserError("A detector file has a fixed --size. Give the option to `ood fit`.")
    if not is_unsorted and are_feature_files([*paths, *good, *bad]):
        check_image_options(backbone is not None)
        flagged_count = screen_feature_files(source, paths, good, bad, out, false_alarm_rate, decimal_comma)
        sys.exit(EXIT_FLAGGED * bool(flagged_count))
    inputs = collect_images(remove_nested_paths([source] if is_unsorted else [*paths, *good, *bad]))
    label_names = [set(collect_images(group).names) for group in (good, bad) if group]
    if label_names and (shared := label_names[0] & label_names[1]):
        raise UserError(f"{min(shared)} is under both --good and --bad.")

    names = [REPORT_NAME, "results.csv", f"{IMAGE_DIRECTORY}/"]
    with OutputDirectory(out, "ood screen").stage_files(names) if out else nullcontext() as staging:
        if is_unsorted:
            rate = 0.05 if false_alarm_rate is None else false_alarm_rate
            with warnings.catch_warnings(action="ignore", category=SkippedFilesWarning):
                detector = Detector(rate, backbone or "auto", size, device, independent=True).fit(inputs)
        else:
            detector = Detector.load(source, device, backbone)
            if false_alarm_rate is not None:
                detector.false_alarm_rate = false_alarm_rate
        results = detector.stream_results(inputs)
        screening = collect_results(
            detector, inputs, results if out or is_unsorted else print_rows(results), is_unsorted
        )
        metrics = compute_metrics(screening, *label_names) if label_names else None
        if staging:
            (staging / "results.csv").write_text(format_csv(screening.table), encoding="utf-8", newline="")
            write_report(screening, staging, metrics)
        elif is_unsorted:
            click.echo(format_csv(screening.table), nl=False)

    print_skipped_files(screening.skipped)
    click.echo("\n".join(screening.summarise()), err=True)
    if metrics:
        click.echo(f"{metrics.summarise()}\n{metrics.rates.round(3).to_string(index=False)}", err=True)
    if out:
        click.echo(f"Wrote {out / REPORT_NAME}\nWrote {out / 'results.csv'}")
    has_errors = any(file.is_error for file in screening.skipped)
    sys.exit(EXIT_FLAGGED * bool(screening.flagged_count) + EXIT_SKIPPED * has_errors)


def check_image_options(are_given: bool) -> None:
    if are_given:
        raise UserError("--backbone, --size and --independent are for images, and not for files of features.")


def remove_nested_paths(paths: list[Path]) -> list[Path]:
    """Return `paths` without repeats, and without those below another one, so that no file is screened twice."""
    by_location = {
        path.resolve() if path.is_dir() else path.parent.resolve() / path.name: path for path in paths
    }
    return [
        path
        for location, path in by_location.items()
        if not path.exists() or by_location.keys().isdisjoint(location.parents)
    ]


def compute_metrics(screening: Screening, good_names: set[str], bad_names: set[str]) -> LabelledMetrics:
    table = screening.table
    return evaluate_labels(
        screening.detector, table[table.file.isin(good_names)], table[table.file.isin(bad_names)]
    )


def print_rows(results: Iterable[ScoredImage | SkippedFile]) -> Iterator[ScoredImage | SkippedFile]:
    """Yield `results`, and print each scored image as a CSV row as soon as it arrives."""
    is_first = True
    for result in results:
        if isinstance(result, ScoredImage):
            click.echo(format_csv(make_table([result]), header=is_first), nl=False)
            is_first = False
        yield result


def print_skipped_files(skipped: list[SkippedFile]) -> None:
    for file in skipped:
        click.echo(f"Skipped {file.name!r}: {file.reason}", err=True)
