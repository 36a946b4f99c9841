"""Rearrange a figure for a phone's screen. Its panels stack, and its text keeps its size."""

import math
from itertools import batched, pairwise
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

NARROW_WIDTH = 4.4  # inches: 8-point text is 9 pixels high in the text column of a 390-pixel screen
MAX_LABEL_LENGTH = 23  # characters in a line of a row's label
MAX_TITLE_LENGTH = 45  # characters in a line of titles, over all of its panels
LINE_HEIGHT = 0.17  # inches


def stack_panels(figure: Figure) -> None:
    """Rearrange `figure`, whose layout has been solved, to `NARROW_WIDTH`, and solve its new layout."""
    rows = _get_rows(figure)
    row_height = (figure.get_figheight() - _measure_legends(figure)) / len(rows)
    if len(rows[0]) == 1 and rows[0][0].get_aspect() != "auto":  # its height follows its width
        row_height *= 0.7
    row_height += max(_wrap_row_labels(row[0]) for row in rows)
    lines = _wrap_rows(rows)
    grid = figure.add_gridspec(len(lines), max(map(len, lines)))
    specs = {
        axes.get_subplotspec(): grid[line_index, column_index]
        for line_index, line in enumerate(lines)
        for column_index, axes in enumerate(line)
    }
    for axes in figure.axes:
        if spec := specs.get(axes.get_subplotspec()):
            axes.set_subplotspec(spec)
            title_length = MAX_TITLE_LENGTH // grid.ncols
            axes.title.set_text("\n".join(fill(line, title_length) for line in axes.get_title().splitlines()))
    figure.set_figwidth(NARROW_WIDTH)
    for legend in list(figure.legends):
        _fit_legend(figure, legend)
    figure.set_figheight(row_height * len(lines) + _measure_legends(figure))
    figure.set_layout_engine("constrained", h_pad=0.04 if grid.ncols > 1 else 0.09)
    solve_layout(figure)
    if sum(_rotate_crowded_labels(axes) for line in lines for axes in line):
        figure.set_figheight(figure.get_figheight() + 0.5 * len(lines))
        solve_layout(figure)


def solve_layout(figure: Figure) -> None:
    """Position the panels of `figure`. Unlike a draw, this renders nothing."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)


def _get_rows(figure: Figure) -> list[list[Axes]]:
    """Return the panels of each row of the grid. Twin axes count once, and a colour bar is no panel."""
    rows: dict[int, dict[int, Axes]] = {}
    for axes in figure.axes:
        if spec := axes.get_subplotspec():
            rows.setdefault(spec.rowspan.start, {}).setdefault(spec.colspan.start, axes)
    return [list(row.values()) for row in rows.values()]


def _wrap_rows(rows: list[list[Axes]]) -> list[list[Axes]]:
    """Break each row into lines, and repeat its y labels on each. Up to three panels get a line each."""
    column_count = max(map(len, rows))
    line_length = math.ceil(column_count / 2) if column_count > 3 else 1
    wrapped_rows = [[list(line) for line in batched(row, line_length)] for row in rows]
    for row, lines in zip(rows, wrapped_rows, strict=True):
        for axes, *_ in lines[1:]:
            axes.set_ylabel(axes.get_ylabel() or row[0].get_ylabel(), visible=True)
            axes.tick_params(labelleft=True)
            _wrap_row_labels(axes)
    if line_length > 1 and all(axes.images for row in rows for axes in row):  # a column of images stays whole
        return [lines[index] for index in range(2) for lines in wrapped_rows if index < len(lines)]
    return [line for lines in wrapped_rows for line in lines]


def _wrap_row_labels(axes: Axes) -> float:
    """Wrap the long y tick labels of `axes`, and return the height in inches that they then lack."""
    labels = [label.get_text() for label in axes.get_yticklabels()]
    if max(map(len, labels), default=0) <= MAX_LABEL_LENGTH:
        return 0
    labels = [fill(label, MAX_LABEL_LENGTH, break_long_words=False) for label in labels]
    axes.set_yticks(axes.get_yticks(), labels)
    line_count = 1 + max((first + second).count("\n") for first, second in pairwise([*labels, ""])) / 2
    return max(0, len(labels) * (line_count * LINE_HEIGHT + 0.04) - axes.bbox.height / axes.figure.dpi)


def _rotate_crowded_labels(axes: Axes) -> bool:
    """Rotate the x tick labels of `axes` if any two overlap, and return whether they did."""
    labels = [label for label in axes.get_xticklabels() if label.get_text()[:1].strip()]  # on the first line
    boxes = [label.get_window_extent().padded(1) for label in labels]
    is_crowded = axes.axison and any(first.overlaps(second) for first, second in pairwise(boxes))
    if is_crowded:
        axes.tick_params(axis="x", rotation=90)
    return is_crowded


def _fit_legend(figure: Figure, legend: Legend) -> None:
    """Replace `legend` by one below the panels, with as many columns as fit."""
    handles, labels = list(filter(None, legend.legend_handles)), [text.get_text() for text in legend.texts]
    style = {"handlelength": legend.handlelength, "columnspacing": 1}
    for column_count in range(min(len(labels), 4), 0, -1):
        if legend.get_window_extent().width < 0.97 * figure.bbox.width:
            return
        legend.remove()
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=column_count, **style)


def _measure_legends(figure: Figure) -> float:
    """Return the total height of the legends of `figure`, in inches."""
    return sum(legend.get_window_extent().height for legend in figure.legends) / figure.dpi
