"""The files that pages link to: the images of their figures, and their generated tables as downloads."""

__lazy_modules__ = ["ood.cli.html_export", "ood.report.export"]

import base64
import hashlib
import re
from pathlib import Path

from ood.cli.html_export import format_download_links
from ood.report.export import export_markdown_tables
from ood.settings import Settings

PICTURE = re.compile(r"<picture>.*?</picture>")
DATA_URL = re.compile(r"data:image/(svg|png)(?:\+xml)?;base64,([\w+/=]+)")
MARKDOWN_TABLE = re.compile(r"(?:^\|.*\|$\n?)+", re.MULTILINE)


def extract_images(text: str, source: Path) -> str:
    """Move the images of each `<picture>` in `text` to files in `source`, so that a browser loads only one."""

    def write_image(url: re.Match[str]) -> str:
        content = base64.b64decode(url[2])
        name = f"_static/figures/{hashlib.sha256(content).hexdigest()[:16]}.{url[1]}"
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
        return name

    return PICTURE.sub(lambda picture: DATA_URL.sub(write_image, picture[0]), text)


def add_table_downloads(markdown: str, name: str, source: Path) -> str:
    """Export each table of `markdown` to `source` under `name`, and follow it with links to its files."""

    def export_table(table: re.Match[str]) -> str:
        files = export_markdown_tables(table[0].replace("<br>", " "), name)
        return f"{table[0].rstrip()}\n\n{format_download_links(files, '_static/')}\n"

    with Settings(export_directory=str(source / "_static")).activate():
        return MARKDOWN_TABLE.sub(export_table, markdown)


def write_download_scripts(site: Path) -> None:
    """Write `NAME.js` beside each download `NAME` of the built `site`, which saves it if the site is on disk."""
    for path in [*site.glob("downloads/*/*/*"), *site.glob("_static/tables/*")]:
        script = format_save_script(path.name, path.read_bytes())
        path.with_name(f"{path.name}.js").write_text(script, encoding="ascii")


def format_save_script(name: str, content: bytes) -> str:
    """Return JavaScript that saves `content` as the file `name`. `saveFile` is in `book/_static/book.js`."""
    return f"saveFile({name!a}, '{base64.b64encode(content).decode()}')"
