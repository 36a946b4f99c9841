"""The figures, tables and findings of the `your_images` chapter."""

from pathlib import Path

import numpy as np
import pandas as pd
from IPython.display import HTML, display
from PIL import Image

from ood import plots, report
from ood.errors import UserError
from ood.screening import Screening
from ood.screening.html_report import render_gallery
from ood.screening.results import describe_skipped_files, format_csv
from ood.sweep import records
from ood.sweep.export import export_incomplete, export_results

DEMO_SETS = "mnist5k:0-3", "mnist5k:0-4"
METHODS = {
    "detector": "The detector",
    "patch": "Its patch score alone",
    "image": "Its image score alone",
    "baseline": "kNN on one ResNet-18 embedding",
}
THRESHOLD_COLOUR = "#D55E00"


def select_sets(known: str | None, new: str | None) -> tuple[str, str]:
    """Return both image sets, or those of the demonstration if neither is given."""
    if known is None and new is None:
        return DEMO_SETS
    if known is None or new is None:
        missing = "known" if known is None else "new"
        raise UserError(
            f"Give the other directory too, with -p {missing} DIRECTORY. "
            "To rank the images of one directory against each other, give it as both known and new."
        )
    return known, new


def describe_screening(screening: Screening, sets: tuple[str, str]) -> str:
    first, *others = screening.summarise()
    demo = ["This run uses the embedded digits: 0 to 3 are known, and a fifth of the new images are 4s."]
    return " ".join([*(demo if sets == DEMO_SETS else []), f"**{first}**", *others])


def show_screening(screening: Screening, sets: tuple[str, str], count: int) -> None:
    """Display the summary and the `count` most unusual images, and export the table as the run's results."""
    report.say(describe_screening(screening, sets))
    report.say("Here are the most unusual, each with its anomaly map and its nearest known image.")
    display(HTML(render_gallery(screening, count)))
    if len(set(screening.inputs.labels)) > 1:
        labels = (
            pd.Series(screening.inputs.labels).str.encode("utf-8", "backslashreplace").str.decode("utf-8")
        )
        counts = screening.table.flagged.groupby(labels).agg(images="size", flagged="sum", fraction="mean")
        report.table(counts, "Flagged images in each subdirectory or class")
    export_results(format_csv(screening.table))
    for sentence in describe_skipped_files(screening.list_skipped_files(), "Files"):
        export_incomplete(sentence)


def show_score_histograms(screening: Screening) -> None:
    known_images, table = screening.detector.state_.images, screening.table
    held_out, weights = np.array([(image.score, image.weight) for image in known_images]).T
    threshold = screening.detector.get_threshold()
    figure, (left, right) = plots.create_panels(1, 2, height=3)
    edges = np.linspace(min(held_out.min(), table.score.min()), threshold + 3, 41)
    for label, scores, fractions, colour in (
        ("known, held out", held_out, weights / weights.sum(), plots.KNOWN),
        ("new", table.score, np.full(len(table), 1 / len(table)), plots.UNKNOWN),
    ):
        left.hist(
            np.minimum(scores, edges[-1]), edges, weights=fractions, color=colour, alpha=0.6, label=label
        )
    left.axvline(threshold, color=THRESHOLD_COLOUR, label="threshold")
    left.set(xlabel="score (the last bar holds all higher ones)", ylabel="fraction of images")
    right.hist(table.p_value, np.linspace(0, 1, 21), color=plots.UNKNOWN, alpha=0.6)
    right.axhline(len(table) / 20, color=plots.KNOWN, label="if all were normal")
    right.set(xlabel="p-value", ylabel="new images")
    figure.legend(loc="outside lower center", ncols=2)
    plots.show(
        figure,
        """**Are the new images like the known ones?** Normal images have evenly spread p-values, and unusual
        ones pile up at 0. A slope across the whole range means that the new images differ as a whole, perhaps by
        camera or lighting.""",
        alt="Histograms of the known and new images' scores with the threshold, and of the new images' p-values.",
    )


def make_damaged_image(screening: Screening) -> Image.Image:
    """Return the least unusual of the screened images, with a square of noise pasted on it."""
    state, inputs = screening.detector.state_, screening.inputs
    value_range = state.select_value_range(inputs)
    ((_, image),) = inputs.decode_images([screening.images[-1].row], value_range, state.settings.decode_side)
    assert isinstance(image, Image.Image)
    side = max(min(image.size) // 4, 1)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (7, 7), np.uint8))
    image.paste(
        noise.resize((side, side), Image.Resampling.NEAREST), (image.width - 5 * side // 4, side // 4)
    )
    return image


def show_patch_scores(image: Image.Image, patch_scores: np.ndarray) -> None:
    figure, (left, right) = plots.create_panels(1, 2, height=2.8)
    plots.plot_images([left], [np.asarray(image)], ["with a square of noise"])
    figure.colorbar(right.imshow(patch_scores, cmap="magma"), cax=right.inset_axes((1.04, 0, 0.05, 1)))
    right.set(xticks=[], yticks=[], title="patch scores (cosine distance)")
    plots.show(
        figure,
        "**Where is the anomaly?** A patch scores high if no known image has a patch like it, wherever that lies.",
        alt="An image with a square of noise at its upper right, beside a heat map of its patch scores.",
    )


def select_headline_rows(results: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each method and task, with all kinds of defect as one task, for the first network."""
    rows = results[
        (results.backbone == results.backbone.iloc[0]) & (results["size"] == results["size"].iloc[0])
    ]
    has_kinds = rows.job.isin(rows.job[rows.unknown == "all"])
    rows = rows[~has_kinds | (rows.unknown == "all")]
    tasks = [
        f"{Path(row.known).parent.name}: defects" if row.unknown == "all" else f"{row.known}: {row.unknown}"
        for row in rows.itertuples()
    ]
    return rows.assign(task=tasks)


def show_study(results: pd.DataFrame) -> None:
    rows, source = select_headline_rows(results), report.format_provenance(results)
    aurocs = rows.pivot_table("auroc", "method", "task", sort=False).rename(METHODS)
    figure, (axis,) = plots.create_panels(height=1.4 + 0.7 * aurocs.shape[1])
    for index, (method, marker) in enumerate(zip(aurocs.index, "o^sx", strict=False)):
        positions = np.arange(aurocs.shape[1]) + 0.16 * (index - 1.5)
        axis.plot(aurocs.loc[method], positions, marker, markersize=9 if index == 0 else 6, label=method)
    axis.set_yticks(
        range(aurocs.shape[1]), [task.replace(": ", ":\n").replace("$", r"\$") for task in aurocs]
    )
    axis.set(xlabel="AUROC", ylim=(aurocs.shape[1] - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=2)
    plots.show(
        figure,
        f"""**Is one score enough?** The detector takes the largest of its scores, so that it can follow the patch score
        on small defects and the image score on wrong objects. {source}""",
        alt="The AUROC of the detector, of two of its components and of a baseline, on each task.",
        headline=True,
    )
    columns = {"auroc": "AUROC", "false_alarms": "false alarms", "caught": "caught", "located": "located"}
    calibrated = rows.dropna(subset="false_alarms").replace({"method": {"baseline": "kNN"}})
    table = calibrated.set_index(["task", "method"]).rename_axis([None, None])
    report.table(table[table.columns.intersection(list(columns))].rename(columns=columns))
    report.say(
        f"""*Fractions of the test images, at a false-alarm rate of {100 * results.rate.iloc[0]:g}%. A defect is located
        if the patch with the highest score overlaps its mask.* {source}"""
    )
    rows = results.query("method == 'detector'")
    setups = [
        f"{row.known}: {row.n_known:,.0f} known images in {row.n_scenes:,.0f} scenes, and {row.n_fresh:,.0f} fresh "
        f"ones; backbone {row.backbone} at {row.input_size:.0f} px"
        for row in rows.itertuples()
    ]
    columns["n_unknown"] = "images"
    table = rows.set_index([pd.Index(setups), "unknown"]).filter(columns).rename(columns=columns)
    report.table(table, "Every set")


def show_benchmark() -> None:
    """Display the rows that `benchmarks/screening.py --record` wrote."""
    if not (path := records.RESULTS / "speed" / "screening.csv").exists():
        report.say("*Time and memory beside PatchCore: not run. `benchmarks/screening.py` measures them.*")
        return
    rows = pd.read_csv(path)
    columns = {
        "auroc": "AUROC",
        "fit_seconds": "fit, s",
        "screen_seconds": "screen, s",
        "peak_mb": "memory, MB",
    }
    sizes = [f"{row.n_known} known images, {row.n_new} new" for row in rows.itertuples()]
    for column in ("fit_seconds", "screen_seconds"):
        rows[column] = rows[column].round().astype("Int64")
    report.table(rows.set_index([pd.Index(sizes), "method"])[list(columns)].rename(columns=columns))
    report.say(
        f"*Beside our own plain implementation of PatchCore, on subsets of `tiles`; {rows.hardware[0]}.*"
    )


def describe_study(results: pd.DataFrame) -> str:
    rows = select_headline_rows(results).query("method == 'detector'")
    sentences = []
    for _, job_rows in rows.groupby("job", sort=False):
        first = job_rows.iloc[0]
        known = Path(first.known).parent.name if first.unknown == "all" else first.known
        caught = report.format_list(
            f"{row.caught:.1%} of "
            + ("the defects" if row.unknown == "all" else f"the images in `{row.unknown}`")
            for row in job_rows.itertuples()
        )
        sentences.append(
            f"With `{known}` as the normal set, it flags {first.false_alarms:.1%} of normal images "
            f"and {caught}."
        )
    return f"""**Our answer.** A detector that is fitted on normal images alone can say which new ones deserve a look,
        and where to look. We asked for {100 * rows.rate.iloc[0]:g}% false alarms.
        {" ".join(sentences)} {report.format_provenance(results)}"""
