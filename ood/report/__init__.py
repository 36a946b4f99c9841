"""Computed prose, tables and verdicts, so that a chapter's text always follows its results."""

from ood.report.claims import (
    Claim,
    Finding,
    Outcome,
    Verdict,
    format_badge,
    judge_claims,
    judge_conditions,
    mark_untested,
    verdicts,
)
from ood.report.comparison import TARGET_COLUMNS, Published, Target, format_mean_over_seeds, targets
from ood.report.provenance import format_provenance, read_recorded_tables
from ood.report.selection import select_on_validation
from ood.report.tables import format_markdown_table, table
from ood.report.text import answer, format_list, format_seed_count, reserve_answer, say, split_sentences

__all__ = [
    "TARGET_COLUMNS",
    "Claim",
    "Finding",
    "Outcome",
    "Published",
    "Target",
    "Verdict",
    "answer",
    "format_badge",
    "format_list",
    "format_markdown_table",
    "format_mean_over_seeds",
    "format_provenance",
    "format_seed_count",
    "judge_claims",
    "judge_conditions",
    "mark_untested",
    "read_recorded_tables",
    "reserve_answer",
    "say",
    "select_on_validation",
    "split_sentences",
    "table",
    "targets",
    "verdicts",
]
