"""The `ood` command."""

# Each command imports only what it uses, so `ood --help` and `ood list` start at once.
__lazy_modules__ = [
    "ood.cli.book",
    "ood.cli.comparison",
    "ood.cli.course",
    "ood.cli.grading.grades",
    "ood.runs.notebook",
    "ood.cli.parameter_files",
    "ood.cli.runner",
]

import signal
import sys
from pathlib import Path

import click

from ood.cli.book import build_book
from ood.cli.comparison import compare_runs
from ood.cli.course import create_course
from ood.cli.grading.grades import grade_assignment
from ood.cli.parameter_files import read_parameter_file
from ood.cli.runner import run_notebook
from ood.cli.screening import DEVICE_OPTION, fit_detector, screen_paths
from ood.cli.startup import speed_up_imports
from ood.errors import IncompleteRunError, UserError
from ood.runs.notebook import list_chapters, open_notebook
from ood.settings import Settings

DIRECTORY = click.Path(file_okay=False, path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ood-book")
def ood() -> None:
    """Re-run the chapters of ood-book, build the book, teach from it, or screen images."""


@ood.command("list")
def list_notebooks() -> None:
    """Show the notebooks, with their parameters and profiles."""
    for notebook in map(open_notebook, list_chapters()):
        click.echo(f"{notebook.name}: {notebook.title}\n\n  Parameters")
        for name, parameter in notebook.parameters.items():
            click.echo(f"    {name:<17} {parameter.default!s:<23}  {parameter.meaning}")
        click.echo("\n  Profiles")
        for name, profile in notebook.profiles.items():
            click.echo(f"    {name:<18}{profile['cost']}")
        click.echo()


@ood.command("run")
@click.argument("notebook")
@click.option("--profile", default="quick", show_default=True, help="A named set of parameter values.")
@click.option("-p", "pairs", nargs=2, multiple=True, metavar="NAME VALUE", help="Set one parameter.")
@click.option("-f", "file", type=click.Path(path_type=Path), help="A YAML file of parameters; -p wins.")
@click.option(
    "--out",
    type=DIRECTORY,
    help="The output directory.  [default: its own in runs/, and runs/NOTEBOOK]",
)
@DEVICE_OPTION
@click.option(
    "--jobs", type=click.IntRange(min=1), help="Parallel jobs.  [default: one per core; 1 on a GPU]"
)
@click.option("--scheduler", default="", metavar="ADDRESS", help="Run the jobs on this Dask cluster.")
@click.option("--record", is_flag=True, help="Also add the results to the book's records.")
def run_chapter(
    notebook: str,
    profile: str,
    pairs: tuple[tuple[str, str], ...],
    file: Path | None,
    out: Path | None,
    device: str,
    jobs: int | None,
    scheduler: str,
    record: bool,
) -> None:
    """Run NOTEBOOK, a name from `ood list` or the path of your own copy."""
    source = open_notebook(notebook)
    names = [name for name, _ in pairs]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UserError(f"-p {duplicates[0]} is given twice. Write a list as one value, such as 8,32.")
    changes = (read_parameter_file(file) if file else {}) | dict(pairs)
    settings = Settings(
        profile=profile, mode="record" if record else "compute", device=device, jobs=jobs, scheduler=scheduler
    )
    for path in run_notebook(source, changes, settings, out):
        click.echo(f"Wrote {path}")


@ood.command("compare")
@click.argument("runs", metavar="RUN_DIR...", nargs=-1, required=True)
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    help="A column of results.csv.  [default: AUROC and TNR, or accuracy]",
)
@click.option(
    "--by", "group_columns", multiple=True, metavar="COLUMN", help="Do not average over this parameter."
)
@click.option("--out", type=DIRECTORY, help="The output directory.  [default: runs/comparison]")
def write_comparison(
    runs: tuple[str, ...], metrics: tuple[str, ...], group_columns: tuple[str, ...], out: Path | None
) -> None:
    """Compare each run with the first. A RUN_DIR such as simulation:study names a chapter's records."""
    click.echo(compare_runs(runs, metrics, group_columns, out or Path("runs/comparison")))


@ood.command("book")
@click.option("--profile", help="Recompute every study with this profile, instead of reading the records.")
@click.option("--out", type=DIRECTORY, default="_build", show_default=True, help="The output directory.")
@click.option(
    "--with", "runs", type=DIRECTORY, multiple=True, help="Add a directory that `ood run` wrote, as a page."
)
def write_book(profile: str | None, out: Path, runs: tuple[Path, ...]) -> None:
    """Build the book as a web site."""
    click.echo(f"Wrote {build_book(out, profile, runs)}")


@ood.command("course")
@click.argument("directory", type=DIRECTORY)
@click.option(
    "--seed", type=click.IntRange(min=0), help="Draw the course's own parameters, data and answers."
)
@click.option(
    "--book-url", default="", metavar="URL", help="Link the assignments to the book at this address."
)
def write_course(directory: Path, seed: int | None, book_url: str) -> None:
    """Create an nbgrader course of the assignments in DIRECTORY. No existing file is replaced."""
    for path in create_course(directory, seed, book_url):
        click.echo(f"For students: {path}")


@ood.command("grade")
@click.argument("course", type=DIRECTORY)
@click.argument("assignment")
@click.argument("download", type=click.Path(exists=True, path_type=Path), required=False)
@click.option("--out", type=click.Path(path_type=Path), help="[default: COURSE/grades/ASSIGNMENT.csv]")
def write_grades(course: Path, assignment: str, download: Path | None, out: Path | None) -> None:
    """Collect a learning platform's DOWNLOAD, a zip file or a directory, and grade the new submissions."""
    output_path = out or course / "grades" / f"{assignment}.csv"
    table = grade_assignment(course, assignment, download, output_path)
    for row in table[table.review != ""].itertuples():
        click.echo(f"Review {row.student_id or 'a file'}: {row.review}")
    click.echo(f"Wrote {table.score.count()} grades to {output_path}")


ood.add_command(fit_detector)
ood.add_command(screen_paths)


def _rejoin_lists(arguments: list[str]) -> list[str]:
    """Join the arguments that the shell splits an unquoted list into, as in `-p bottlenecks [8, 32]`."""
    words: list[str] = []
    for word in arguments:
        value = words[-1] if words[-3:-2] == ["-p"] else ""
        is_incomplete = value.endswith(",") or (value.startswith("[") and "]" not in value)
        if is_incomplete and not word.startswith(("--", "-p", "-f")):
            words[-1] += f" {word}"
        else:
            words.append(word)
    return words


def main() -> None:
    """Run the command. A `UserError` or `OSError` becomes one line on stderr, and a non-zero exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as cleanly as on Ctrl-C
    speed_up_imports()
    try:
        ood(_rejoin_lists(sys.argv[1:]) or ["--help"], prog_name="ood", standalone_mode=False)
    except click.ClickException as error:
        sys.exit(f"Error: {error.format_message()}")
    except IncompleteRunError as error:
        click.echo(error, err=True)
        sys.exit(error.EXIT_CODE)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except click.Abort:
        click.echo("Interrupted. Finished jobs are saved, and earlier outputs are untouched.", err=True)
        sys.exit(130)
