"""The real site: built from the records, and then read in a browser."""

import re
from pathlib import Path

import pandas as pd
from browsers import launch_chromium, launch_firefox
from conftest import ood, write_notebook

from ood.paths import BOOK, CONTENT, data_folder

PHONE, DESKTOP = (390, 720), (1280, 800)
MEASUREMENTS = Path(__file__).with_name("site_measurements.js").read_text()
MIN_FIGURE_TEXT_PIXELS = 9
PIXELS_PER_POINT = 100 / 72  # at the width that a picture declares


def open_page(browser, site, name):
    browser.open_url(f"{site.as_uri()}/{name}")
    browser.evaluate(MEASUREMENTS)
    browser.evaluate("probe.waitForLayout()")


def read_min_font_size(svg_paths):
    """Return the smallest text in Matplotlib's SVG files, in points. An exponent's glyphs have their own scale."""
    texts = [
        text
        for path in svg_paths
        for text in re.findall(r"scale\((0\.\d+) -0\.\d+\)(.*?)</g>", path.read_text(), re.S)
    ]
    return min(
        100 * float(scale) * min(map(float, ["1", *re.findall(r"scale\((0\.[5-9]\d*)\)", glyphs)]))
        for scale, glyphs in texts
    )


def find_small_figure_text(figures, site, name):
    for figure in figures:
        path = Path.from_uri(figure["url"])
        # A PNG has the font sizes of the SVG that its chapter offers for download.
        paths = (
            [path] if path.suffix == ".svg" else site.glob(f"downloads/{name.replace('index', '*')}/*/*.svg")
        )
        if (
            pixels := read_min_font_size(paths) * PIXELS_PER_POINT * figure["scale"]
        ) < MIN_FIGURE_TEXT_PIXELS:
            yield f"text of {pixels:.1f} px in {path.name}"


def check_every_page(browser, site):
    """Measure each page on a phone in the dark theme, and on a desktop in the light one."""
    claims = re.findall(r'href="(\w+)\.html#(claim-[\w-]+)"', (site / "index.html").read_text())
    faults = []
    for name in sorted(path.stem for path in site.glob("*.html")):
        anchors = [anchor for page, anchor in reversed(claims) if page == name]
        for index, viewport in enumerate((PHONE, DESKTOP)):
            browser.set_viewport(*viewport)
            if (
                anchors or index == 0
            ):  # a link to a claim must hold while the page's formulas and figures load
                open_page(browser, site, f"{name}.html?{index}{f'#{anchors[0]}' if anchors else ''}")
            found = browser.evaluate(f"probe.findAnchorFaults({anchors})")
            measured = browser.evaluate(f"probe.measurePage({index})")
            found += [*measured["faults"], *find_small_figure_text(measured["figures"], site, name)]
            faults += [f"{name} at {viewport[0]} px: {fault}" for fault in found + browser.errors]
            browser.errors.clear()
    assert not faults, "\n".join(faults)


def check_first_screen(browser, site):
    for viewport in (PHONE, DESKTOP):
        browser.set_viewport(*viewport)
        open_page(browser, site, "index.html")
        in_view = browser.evaluate("probe.select('.problem img, .papers tbody tr').map(probe.isInView)")
        assert in_view == [True] * 4, "The first sentence of a chapter's answer may be too long."


def check_downloads(browser, site):
    open_page(browser, site, "background.html")
    assert browser.download_file(".btn-download-source-button") == (BOOK / "background.ipynb").read_bytes()
    for page, suffixes in {"background.html": ["pdf", "tex"], "index.html": ["svg", "csv"]}.items():
        open_page(browser, site, page)
        for selector in (f'.downloads a[href$=".{suffix}"]' for suffix in suffixes):
            path = Path.from_uri(browser.evaluate(f"document.querySelector('{selector}').href"))
            assert browser.download_file(selector) == path.read_bytes()
    for page, expected in {
        "api.html": b"### `evaluate_model(",
        "parameters.html": b"| `bottlenecks` |",
    }.items():
        open_page(browser, site, page)
        assert expected in browser.download_file(".btn-download-source-button")


def check_search(browser, site):
    browser.set_viewport(*PHONE)
    for query, page in {"false alarm": "your_images.html", "false_alarm_rate": "parameters.html"}.items():
        open_page(browser, site, f"search.html?q={query.replace(' ', '+')}")
        links = browser.evaluate("probe.select('#search-results a').map(link => link.getAttribute('href'))")
        excerpts = browser.evaluate("probe.select('#search-results .context').map(each => each.textContent)")
        glossary_index = [link.partition("?")[0] for link in links].index("glossary.html")
        assert "A known input that is flagged" in excerpts[glossary_index]
        assert query in "".join(excerpts) and not re.search(r"import \w+|report\.\w+\(", "".join(excerpts))
        open_page(browser, site, next(link for link in links if link.startswith(page)))
        assert browser.evaluate(
            "probe.waitUntil(() => probe.select('article .highlighted').some(probe.isInView))"
        )


def check_controls(browser, site):
    """Use the sliders, a figure's enlargement and both drawers on a phone, and print from the dark theme."""
    page = browser.page
    browser.set_viewport(*PHONE)
    for path in site.glob("*.html"):
        if 'class="slider"' in path.read_text():
            open_page(browser, site, path.name)
            slider = page.locator(".slider")
            frame, track = slider.locator("figure:visible"), slider.locator("input").bounding_box()
            assert track["width"] > 300 and track["height"] >= 44
            label, numbers = frame.get_attribute("data-label"), frame.inner_text()
            slider.locator("input").press("ArrowRight")
            assert label != frame.get_attribute("data-label") == slider.locator("output").inner_text()
            assert numbers != frame.inner_text() and re.search(r"\d", numbers)

    open_page(browser, site, "background.html")
    page.locator("picture img").first.click()
    assert page.locator("dialog[open] img").bounding_box()["width"] > 1.5 * PHONE[0]
    page.get_by_role("button", name="Close", exact=True).click()
    page.locator(".secondary-toggle:visible").first.click()
    page.locator("dialog[open] a[href='#notation']").click()
    assert page.locator("dialog[open]").count() == 0
    page.locator(".primary-toggle:visible").first.click()
    page.locator("dialog[open] a[href='glossary.html']").click()
    page.wait_for_url("**/glossary.html")

    page.evaluate("""
        document.documentElement.dataset.theme = "dark";
        addEventListener("beforeprint", () => (window.printedTheme = document.documentElement.dataset.theme));
        null""")
    page.pdf()
    assert page.evaluate("[printedTheme, document.documentElement.dataset.theme]") == ["light", "dark"]


def check_links(site):
    """Every relative link and image has a target, no page embeds an outside file, and each image has alt text."""
    pages = {path.name: path.read_text() for path in site.glob("*.html")}
    for name, html in pages.items():
        assert not re.search(r'<(script|link|img)[^>]*(src|href)="http', html) and str(CONTENT) not in html
        for path, anchor in set(
            re.findall(r'(?:<a [^>]*href|<img [^>]*src|srcset)="([^":#]*)#?([^":]*)"', html)
        ):
            assert (site / path).exists(), (name, path)
            assert not anchor or f'id="{anchor}"' in pages[path or name], (name, path, anchor)
        for image in re.findall(r"<img [^>]*>", html):
            assert len(re.search(r'alt="([^"]*)"', image)[1].split()) > 5


def check_site_in_browsers(site, subtests):
    checks = [check_every_page, check_first_screen, check_downloads, check_search]
    for launch_browser, extra_checks in {launch_chromium: [check_controls], launch_firefox: []}.items():
        with subtests.test(launch_browser.__name__), launch_browser() as browser:
            for check in checks + extra_checks:
                with subtests.test(f"{type(browser).__name__}: {check.__name__}"):
                    check(browser, site)
            assert not browser.errors
            assert not [url for url in browser.requests if not url.startswith(("file:", "data:"))]


def test_site_builds_from_records_without_warnings_or_data(subtests):
    """One test with subtests, as each worker of pytest-xdist would build a fixture again."""
    assert ood("run", write_notebook("mine.ipynb", "k = 6", "print(f'<i>{k * 7} found')")).returncode == 0
    done = ood("book", "--with", "runs/mine")
    assert done.returncode == 0, done.stderr
    assert not data_folder().exists() and [path.name for path in Path("_build").glob("[!.]*")] == ["html"]
    site = Path("_build/html")
    front = (site / "index.html").read_text()
    links = set(re.findall(r'href="(\w+\.html#claim-[\w-]+)"', front))
    assert len(links) >= 24 and "not-tested" not in front and "<!-- generated" not in front
    assert front.index("Gritsevskiy") < front.index('id="scoreboard"')

    api = (site / "api.html").read_text()
    for name in (
        "scorers.Scorer.fit",
        "scorers.KNN.score_gradient",
        "scorers.LOF.scores_by_k",
        "evaluation.evaluate_model",
        "screening.screen",
    ):
        assert f'id="ood.{name}"' in api
    assert "get_metadata_routing" not in api and ":param" not in api and "KNN.fit" not in api

    study = pd.read_csv(BOOK / "results/autoencoder/study.csv")
    grid = study.query("architecture == 'convolutional' and seed == 0 and max_epochs == 100")
    headline = format(grid.query("method == 'hybrid' and 16 <= bottleneck <= 64").auroc.mean(), ".3f")
    assert headline in (site / "autoencoder.html").read_text()
    assert headline in (CONTENT / "README.md").read_text()

    study = pd.read_csv(BOOK / "results/layer_ensembles/study.csv").query("epochs == 100")
    headline = study.query(
        "method == 'lof_d' and unknown == 'cifar100' and tuned_on == 'target'"
    ).auroc.mean()
    assert f"{headline:.3f}" in front and f"{headline:.3f}" in (CONTENT / "README.md").read_text()

    study = pd.read_csv(BOOK / "results/better_novelty/study.csv").query(
        "dataset == 'mnist' and n_known == 1"
    )
    headline = format(study.query("method == 'straightened_knn_euclidean'").auroc.mean(), ".3f")
    assert headline in front and headline in (CONTENT / "README.md").read_text()

    paper = pd.read_csv(BOOK / "results/better_novelty/paper.csv")
    means = paper.groupby(["mirror_average", "score"])[["auroc", "validation_auroc"]].mean()
    headline = means.auroc[means.validation_auroc.idxmax()]
    assert f"{headline:.4f}" in front and f"reach {headline:.3f}" in (CONTENT / "README.md").read_text()

    downloads = re.findall(r'href="(downloads/[^"]+)"', (site / "simulation.html").read_text())
    assert {Path(name).suffix for name in downloads} == {".pdf", ".svg", ".csv", ".tex"}
    assert all((site / name).is_file() for name in downloads)

    speed = (site / "speed.html").read_text()
    row = pd.read_csv(BOOK / "results/speed/evaluation.csv").iloc[0]
    assert f"{row.plain / row.ours:.3g}×" in speed and "nan" not in re.findall(r"\w+", speed)

    published = "".join(
        path.read_text() for path in site.rglob("*") if path.suffix in (".html", ".ipynb", ".js")
    )
    assert published.count("Write your answer here") >= 22 and "YOUR CODE HERE" in published
    assert not re.search("(BEGIN|END) (SOLUTION|HIDDEN|MARK)|1 point:|ShrunkCovariance", published)

    assert (site / "_sources/autoencoder.ipynb").read_bytes() == (
        CONTENT / "notebooks/autoencoder.ipynb"
    ).read_bytes()
    assert "&lt;i&gt;42 found" in (site / "your_run_1.html").read_text() and "your_run_1.html" in front

    check_links(site)
    check_site_in_browsers(site.resolve(), subtests)
