"""Render figures, and write the displayed ones to a run's `figures/` as PDF and SVG."""

import re
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from ood.report.export import find_output_name
from ood.sweep.export import find_unused_path, get_export_directory

# Publishers refuse Matplotlib's default Type 3 fonts. With no date and a fixed salt, the files repeat exactly.
VECTOR_STYLE = {"pdf.fonttype": 42, "svg.hashsalt": "ood"}
FORMATS: dict[str, dict[str, Any]] = {
    "pdf": {"dpi": 300, "metadata": {"CreationDate": None}},
    "svg": {"dpi": 300, "metadata": {"Date": None}},
    "png": {"dpi": 150},
    "webp": {"dpi": 120, "pil_kwargs": {"lossless": True, "method": 0}},
}


def export_figure(figure: Figure, caption: str, name: str = "") -> list[str]:
    """Write `figure`, whose layout is solved, to the run's `figures/`. Return the files' paths within the run."""
    if not (directory := get_export_directory()):
        return []
    name = name or find_output_name(re.split(r"[.,:]", caption.strip(), maxsplit=1)[0])
    path = find_unused_path(directory / "figures", name, ".pdf")
    return [f"figures/{each.name}" for each in write_figure(figure, path)]


def write_figure(figure: Figure, path: Path) -> list[Path]:
    """Write `figure`, whose layout is solved, as PDF and SVG under the stem of `path`. Return both paths."""
    paths = [path.with_suffix(suffix) for suffix in (".pdf", ".svg")]
    for each in paths:
        each.write_bytes(render_figure(figure, each.suffix[1:]))
    return paths


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure`, whose layout is solved, as a file in one of the `FORMATS`."""
    engine, buffer = figure.get_layout_engine(), BytesIO()
    with mpl.rc_context(VECTOR_STYLE):  # type: ignore[arg-type]
        figure.set_layout_engine("none")
        figure.set_layout_engine(None)  # keeps the solved layout: solving it again would triple the time
        figure.savefig(buffer, format=file_format, **FORMATS[file_format])
    figure.set_layout_engine(engine)
    return buffer.getvalue()
