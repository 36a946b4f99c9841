"""The files of a run that describe it: `parameters.yml` and `citations.bib`."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from ood.paths import BOOK, hash_file
from ood.sweep.export import collect_exports

PARAMETERS_NAME, CITATIONS_NAME = "parameters.yml", "citations.bib"
RUN_FILE_NAMES = ["results.csv", "jobs.csv", PARAMETERS_NAME, CITATIONS_NAME]
BOOK_ENTRY = """@misc{{oodbook,
  author = {{{{The ood-book authors}}}},
  title = {{ood-book: papers on out-of-distribution detection, re-run claim by claim}},
  year = {{2027}},
  note = {{Version {version}}},
}}
"""


def write_run_files(export_directory: Path, values: Mapping[str, Any], text: str, staging: Path) -> None:
    """Write the exported files to `staging`, with the parameters `values` and the works that `text` cites."""
    collect_exports(export_directory, staging)
    (staging / PARAMETERS_NAME).write_text(format_parameters(values), encoding="utf-8")
    (staging / CITATIONS_NAME).write_text(format_citations(text), encoding="utf-8")


def format_parameters(values: Mapping[str, Any]) -> str:
    """Return `values` as YAML that `ood run -f` reads back. A comment gives the digest of each Python file."""
    lines = [
        yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=2**31).strip()[1:-1]
        for value in to_jsonable_python(list(values.values()))
    ]
    body = "".join(
        f"{name}: {line}{_format_digest(value)}\n"
        for (name, value), line in zip(values.items(), lines, strict=True)
    )
    return f"# To repeat this run: ood run NOTEBOOK -f {PARAMETERS_NAME}\n{body}"


def read_digests(text: str) -> dict[str, str]:
    """Return, by parameter, the digests that `format_parameters` wrote into `text`."""
    return dict(re.findall(r"^(\w+): .*  # sha256 (\w+)$", text, re.M))


def _format_digest(value: Any) -> str:
    is_source_file = isinstance(value, str) and value.endswith(".py") and Path(value).expanduser().is_file()
    return f"  # sha256 {hash_file(Path(value).expanduser())[:12]}" if is_source_file else ""


def format_citations(text: str) -> str:
    """Return BibTeX for this book, and for each work that `text` cites by arXiv id, or by author and year."""
    entries = [BOOK_ENTRY.format(version=version("ood-book"))]
    for entry in re.findall(r"^@.*?^}\n", (BOOK / "references.bib").read_text("utf-8"), re.M | re.S):
        fields = dict(re.findall(r"^ *(\w+) = \{(.*)\},?$", entry, re.M))
        surname = re.escape(fields["author"].partition(",")[0])
        eprint = fields.get("eprint")
        if (eprint and eprint in text) or re.search(rf"\b{surname}\b.{{0,30}}{fields['year']}", text):
            # BibTeX's standard styles ignore `eprint`.
            source = f"  howpublished = {{arXiv:{eprint}}},\n" if eprint else ""
            entries.append(entry.removesuffix("}\n") + source + "}\n")
    return "\n".join(entries)


def find_differences(runs: list[dict[str, Any]]) -> list[str]:
    """Return the names of the parameters whose values are not the same in all of `runs`."""
    names = dict.fromkeys(name for values in runs for name in values)
    return [name for name in names if len({format_value(values.get(name)) for values in runs}) > 1]


def format_value(value: Any) -> str:
    """Return a parameter's value as it is written after `-p NAME`."""
    if isinstance(value, list | tuple):
        return ",".join(map(format_value, value)) or "[]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)
