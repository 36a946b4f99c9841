"""Give an assignment the parameters, the hidden test inputs and the reference answers of one course.

An assignment's `parameters` cell holds its defaults, and its Markdown refers to them as `{{ NAME }}`. Each
marking guide has a Python block that prints the reference answer and asserts that the effect exceeds the noise.
"""

__lazy_modules__ = ["matplotlib.pyplot", "ood.report"]

import io
import json
import re
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from random import Random
from typing import Any

import click
import matplotlib.pyplot as plt
import nbformat
from nbformat import NotebookNode

from ood.errors import UserError
from ood.report import format_list

MAX_DRAW_COUNT = 5
HIDDEN_TESTS = "### BEGIN HIDDEN TESTS"
ASSIGNMENT_STATEMENT = re.compile(r"^(\w+) = .+?(?=  #|$)", re.MULTILINE)
GENERATOR_SEED = re.compile(r"(default_rng|manual_seed)\(\d+\)")
REFERENCE_CODE = re.compile(r"```python\n(.*?)```", re.DOTALL)


def draw_parameters(name: str, random: Random) -> dict[str, Any]:
    """Return values for the `parameters` cell of the assignment `name`."""
    choose = random.choice
    parameters: dict[str, dict[str, Any]] = {
        "ood1_metrics": {
            # An easy, an average and a hard digit for the reconstruction error.
            "DIGITS": sorted([choose([0, 1]), choose([4, 5, 6, 7, 9]), choose([2, 3, 8])]),
            "ERROR_REDUCTION": choose(["mean", "sum"]),
            "BOTTLENECK": choose([12, 16, 20, 24]),
            "WIDE_BOTTLENECK": choose(range(160, 221, 10)),
            "FALSE_ALARM_RATE": choose([0.05, 0.08, 0.1, 0.12, 0.15]),
            "DETECTED_PERCENT": choose(range(70, 99)),
            "FALSE_ALARM_PERCENT": choose(range(2, 10)),
            "IMAGES_PER_UNKNOWN": choose(range(200, 3001, 100)),
        },
        "ood2_dimensions": {
            "POINT_COUNT": choose(range(80, 161, 2)),
            "DIGIT": choose(range(2, 10)),
            "IMAGE_COUNT": choose(range(150, 251, 5)),
            "SHRINKAGE": choose([0.2, 0.25, 0.3, 0.35, 0.4]),
            "NEIGHBOUR_COUNT": choose(range(8, 21)),
        },
        "ood3_layers": {
            "KNOWN_DIGITS": sorted(random.sample(range(10), 4)),
            "NOISE_LEVEL": choose(range(10, 17)),
            "QUARTER_TURNS": choose([1, 3]),
            "TUNING_COUNT": choose(range(80, 121, 10)),
            "ROW_COUNT": choose(range(30, 61, 2)),
            "PERCENTILE": choose(range(80, 91)),
        },
        "ood4_capsules": {
            "NEW_DIGIT": choose(range(10)),
            "EXAMPLE_COUNT": choose(range(50, 201, 10)),
            "SHIFT": choose([6, 7, 8]),
            "PRETRAINING_STEPS": choose(range(650, 801, 50)),
        },
        "ood5_patches": {
            "PERIOD": choose(range(60, 86)) / 10,
            "ANGLE": choose(range(10, 81)),
            "DEFECT": choose(["spot", "fuzz"]),
            "CALIBRATION_COUNT": choose(range(40, 81, 2)),
            "FALSE_ALARM_RATE": choose([0.03, 0.04, 0.05, 0.06, 0.07]),
            "CHANGES": sorted([choose(["brighter", "darker"]), choose(["finer", "noisier", "rotated"])]),
        },
    }
    return {"SEED": random.randrange(1, 10**6)} | parameters[name]


def create_variant(path: Path, seed: int | None) -> NotebookNode:
    """Return the assignment at `path` for the course `seed`, or with its default parameters for None.

    With a seed, the reference solution is executed, and parameters that fail one of its assertions are redrawn.
    """
    if seed is None:
        return render_assignment(path)
    click.echo(f"Running the reference solution of {path.stem}", err=True)
    for draw_index in range(MAX_DRAW_COUNT):
        # A string is hashed with SHA-512, so nearby seeds and different assignments get unrelated values.
        notebook = render_assignment(path, Random(f"{seed} {path.stem} {draw_index}"))
        try:
            add_reference_answers(notebook)
        except AssertionError:
            click.echo("An effect is too small with these parameters. Drawing again.", err=True)
        else:
            return notebook
    raise UserError(
        f"{path.stem} failed its checks in {MAX_DRAW_COUNT} draws for seed={seed}. Try another seed."
    )


def render_assignment(path: Path, random: Random | None = None) -> NotebookNode:
    """Fill in the text's placeholders, after drawing the parameters and hidden inputs from `random`, if given."""
    notebook = nbformat.read(path, as_version=4)
    (parameters,) = (cell for cell in notebook.cells if get_grade_id(cell) == "parameters")
    if random:
        drawn = draw_parameters(path.stem, random)
        parameters.source = ASSIGNMENT_STATEMENT.sub(
            lambda match: f"{match[1]} = {json.dumps(drawn[match[1]])}", parameters.source
        )
    values: dict[str, Any] = {}
    exec(parameters.source, values)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = re.sub(r"{{ (\w+) }}", lambda match: _format_value(values[match[1]]), cell.source)
        elif random:
            visible, delimiter, hidden = cell.source.partition(HIDDEN_TESTS)
            hidden = GENERATOR_SEED.sub(lambda match: f"{match[1]}({random.getrandbits(32)})", hidden)
            cell.source = visible + delimiter + hidden
    return notebook


def add_reference_answers(notebook: NotebookNode) -> None:
    """Execute `notebook` in this process, and insert the output of each marking guide's code below that code."""
    namespace = {"__name__": "__main__"}

    def execute_code(source: str) -> str:
        with redirect_stdout(io.StringIO()) as output:
            exec(source, namespace)
        return output.getvalue()

    plt.switch_backend("agg")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
        for cell in notebook.cells:
            if cell.cell_type == "code":
                execute_code(cell.source)
                plt.close("all")
            elif get_grade_id(cell):
                cell.source = REFERENCE_CODE.sub(
                    lambda match: f"{match[0]}\n\nFor this course:\n\n```text\n{execute_code(match[1])}```",
                    cell.source,
                )


def get_grade_id(cell: NotebookNode) -> str:
    """Return the nbgrader id of `cell`, or an empty string."""
    return cell.metadata.get("nbgrader", {}).get("grade_id", "")


def _format_value(value: Any) -> str:
    return format_list(value) if isinstance(value, list) else str(value)
