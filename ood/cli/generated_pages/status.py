"""The Status page: the hardware, time and commits of the recorded jobs."""

from itertools import groupby
from operator import itemgetter

import pandas as pd

from ood.report import format_list, format_markdown_table
from ood.runs.notebook import Notebook
from ood.sweep import records


def render_status(notebooks: list[Notebook]) -> str:
    """Return a table with a row for each chapter, profile, hardware and precision."""
    rows, versions = [], set()
    for notebook in notebooks:
        for profile, definition in notebook.profiles.items():
            labels = [f"[{notebook.name}]({notebook.name}.ipynb)", profile]
            jobs = records.read_records(notebook.name, profile)["results"].drop_duplicates("job")
            if not jobs.empty:
                versions |= {
                    tuple(each.split("=")) for text in jobs.versions.unique() for each in text.split()
                }
                groups = jobs.groupby(["hardware", "precision"], dropna=False)
                rows += [[*labels, *_summarise_jobs(group)] for _, group in groups]
            elif profile != "quick":  # which runs in seconds, and needs no records
                first = next(
                    name for name, each in notebook.profiles.items() if each["values"] == definition["values"]
                )
                rows.append([*labels, "not&nbsp;run" if first == profile else f"as&nbsp;{first}", "", "", ""])
    table = format_markdown_table(["Chapter", "Profile", "Jobs", "Hardware", "Minutes", "Commits"], rows)
    libraries = [
        f"- {name} {format_list(version for _, version in pairs)}"
        for name, pairs in groupby(sorted(versions), itemgetter(0))
    ]
    return "\n".join([table, "", "The jobs ran with these libraries:", "", *libraries])


def _summarise_jobs(jobs: pd.DataFrame) -> list[str]:
    """Return the count, hardware, minutes and commits of `jobs`, which share one hardware and precision."""
    hardware = ", ".join(jobs[["hardware", "precision"]].iloc[0].dropna())
    commits = " ".join(f"`{commit[:7]}`" for commit in jobs.commit.unique())
    minutes = jobs.seconds.sum() / 60
    return [str(len(jobs)), hardware, f"{minutes:,.0f}" if minutes >= 1 else "&lt;&nbsp;1", commits]
