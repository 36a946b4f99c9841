"""The front page: each paper's claim and our finding, the scoreboard, and the chapters' answers."""

import tomllib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, get_args

import nbformat

from ood.cli.html_export import format_download_links
from ood.paths import PACKAGE
from ood.report import TARGET_COLUMNS, Outcome, format_badge, format_markdown_table, split_sentences
from ood.runs.notebook import Notebook

MIN_FINDING_LENGTH = 25  # in characters, so that a bare "Yes." is followed by the next sentence


class Paper(NamedTuple):
    """The contents of a part's `ood/chapters/<part>/paper.toml`. The texts are Markdown."""

    chapter: str  # the chapter whose answer opens with our finding about the paper
    authors: str
    url: str
    claim: str
    introduction: str  # explains the terms that the part's answers use


@dataclass
class Findings:
    """What an executed chapter has marked for the front page in the metadata of its outputs."""

    name: str
    answer: str = ""
    picture: str = ""  # the HTML of the headline figure
    caption: str = ""  # of that figure, with the links to its files
    verdicts: list[dict[str, str]] = field(default_factory=list)
    targets: list[list[str]] = field(default_factory=list)

    def format_link(self, text: str, anchor: str) -> str:
        """Return an HTML link. The anchors are raw HTML ids, which MyST cannot resolve."""
        return f'<a href="{self.name}.html#{anchor}">{text}</a>'


def render_front_page(parts: dict[str, list[Notebook]], source: Path) -> dict[str, str]:
    """Return the front page's sections by name, from the executed notebooks in `source`."""
    papers = read_papers()
    paper_rows, scoreboard, target_rows, answers = [], [], [], []
    for caption, notebooks in parts.items():
        chapters = [read_findings(notebook.name, source) for notebook in notebooks]
        answers += [f"## {caption}"] if any(chapter.answer for chapter in chapters) else []
        for chapter in chapters:
            if paper := papers.get(chapter.name):
                paper_rows.append(format_paper_row(paper, chapter))
                answers.append(paper.introduction)
        for notebook, chapter in zip(notebooks, chapters, strict=True):
            target_rows += [
                [chapter.format_link(task, "comparison"), *rest] for task, *rest in chapter.targets
            ]
            if chapter.answer:
                title = f"**[{notebook.title}]({notebook.name}.ipynb)**"
                answers += [f"{title}\\\n{chapter.answer}", chapter.picture, chapter.caption]
        if any(chapter.verdicts for chapter in chapters):
            scoreboard.append(format_scoreboard(caption, chapters))
    return {
        "problem": read_findings("background", source).picture,
        "papers": format_markdown_table(["Paper", "It claims", "We found"], paper_rows),
        "scoreboard": "\n\n".join(scoreboard),
        "comparison": format_markdown_table(TARGET_COLUMNS, target_rows),
        "answers": "\n\n".join(answers),
    }


def read_papers() -> dict[str, Paper]:
    """Return each part's paper, by the name of its main chapter."""
    paths = (PACKAGE / "chapters").glob("*/paper.toml")
    papers = [Paper(**tomllib.loads(path.read_text(encoding="utf-8"))) for path in paths]
    return {paper.chapter: paper for paper in papers}


def read_findings(name: str, source: Path) -> Findings:
    """Collect the marked outputs of the executed notebook `name` in `source`."""
    findings = Findings(name)
    for cell in nbformat.read(source / f"{name}.ipynb", as_version=4).cells:
        for output in cell.get("outputs", []):
            marks = output.get("metadata", {}).get("ood", {})
            findings.verdicts += marks.get("verdicts", [])
            findings.targets += marks.get("targets", [])
            if marks.get("answer"):
                answer = output.data["text/markdown"].removeprefix("**Our answer.**")
                findings.answer = answer.partition("*Profile `")[0].strip()  # the figure's caption has it too
            if figure := marks.get("headline_figure"):
                findings.picture = f"<figure>{output.data['text/html']}</figure>"
                links = format_download_links(figure["files"], f"downloads/{name}/")
                findings.caption = f"{figure['caption']}\n\n{links}"
    return findings


def format_paper_row(paper: Paper, chapter: Findings) -> list[str]:
    """Return the paper, its claim, and the opening of the answer of its main `chapter`."""
    finding = ""
    for sentence in split_sentences(chapter.answer.partition("\n\n")[0]):
        if len(finding) < MIN_FINDING_LENGTH:
            finding += f"{sentence} "
    link = f"[Chapter]({chapter.name}.ipynb)"
    return [f"[{paper.authors}]({paper.url})", " ".join(paper.claim.split()), finding + link]


def format_scoreboard(caption: str, chapters: list[Findings]) -> str:
    """Return the `caption` of a part, a count of its verdicts, and a table that links to each."""
    verdicts = [(chapter, verdict) for chapter in chapters for verdict in chapter.verdicts]
    counts = Counter(verdict["outcome"] for _, verdict in verdicts)
    outcomes = [outcome for outcome in get_args(Outcome.__value__) if counts[outcome]]
    tally = " ".join(f'<span class="tally">{counts[each]} × {format_badge(each)}</span>' for each in outcomes)
    rows = [
        [f"{chapter.format_link(each['id'], each['anchor'])}. {each['claim']}", format_badge(each["outcome"])]
        for chapter, each in verdicts
    ]
    return f"**{caption}**\\\n{tally}\n\n{format_markdown_table(['Claim', 'Verdict'], rows)}"
