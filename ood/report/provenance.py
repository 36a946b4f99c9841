"""The profile and hardware that results come from, and the records of a chapter's other profiles."""

import pandas as pd

from ood.report.text import format_list
from ood.settings import Settings
from ood.sweep import records


def read_recorded_tables(profile: str, notebook: str = "") -> records.Tables:
    """Return every table that `notebook` (default: this one) has recorded under `profile`, with all of its jobs.

    `results` gains a `profile` column, which `format_provenance` reads. The dictionary is empty if nothing
    is recorded, and outside the book, where a page shows only what its own parameters computed.
    """
    settings = Settings.current()
    if settings.mode != "read":
        return {}
    tables = records.read_records(notebook or settings.notebook, profile)
    return {} if tables["results"].empty else tables | {"results": tables["results"].assign(profile=profile)}


def format_provenance(results: pd.DataFrame) -> str:
    """Return a caption's last sentence: the hardware of each profile among the rows of `results`."""
    current = Settings.current().profile
    profiles = results.profile.fillna(current) if "profile" in results else [current] * len(results)
    sentences = []
    for profile, rows in results.assign(profile=profiles).groupby("profile", sort=False):
        origin = f"Profile `{profile}`" if profile else "Your own parameters"
        is_trained = rows.filter(["epochs", "pre_steps"]).notna().to_numpy().any()
        precision = f"; trained in {format_list(rows.precision.unique())}" if is_trained else ""
        sentences.append(f"{origin}; {format_list(rows.hardware.unique())}{precision}.")
    return f"*{' '.join(sentences)}*"
