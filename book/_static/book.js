// Additions to the theme's behaviour. They work without a server.

const FIGURES = "article img:not(a img)";
const SCROLLERS = ".scroll, .pst-scrollable-table-container, div.math";
const MAX_SHORT_CELL_LENGTH = 16; // characters
const MAX_UNBROKEN_CODE_LENGTH = 22;
const MIN_SENTENCE_LENGTH = 50;

// Called by the download button and by the script of a download, which embed the file.
function saveFile(name, base64) {
  const link = document.createElement("a");
  link.download = name;
  link.href = `data:application/octet-stream;base64,${base64}`;
  link.click();
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Print with the light theme.
let screenTheme;
addEventListener("beforeprint", () => {
  screenTheme = document.documentElement.dataset.theme;
  document.documentElement.dataset.theme = "light";
});
addEventListener("afterprint", () => (document.documentElement.dataset.theme = screenTheme));

// Show a figure enlarged, in a dialog that scrolls. A click closes it.
function enlargeFigure({ currentSrc, alt }) {
  const button = createElement("button", { autofocus: true }, "Close");
  const dialog = createElement("dialog", { className: "enlarged" }, button, createElement("img", { src: currentSrc, alt }));
  dialog.onclick = () => dialog.close();
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
}

addEventListener("click", (event) => {
  const { target } = event;
  // From disk, a browser ignores `download` and displays the file. The script beside the file calls `saveFile`.
  if (location.protocol === "file:" && target.matches(".downloads a")) {
    event.preventDefault();
    document.head.append(createElement("script", { src: `${target.href}.js` }));
  }
  if (target.matches(FIGURES)) enlargeFigure(target);
  // On a phone, the page's contents are in a drawer that would cover the chosen section.
  if (target.closest("a[href^='#']")) target.closest("dialog")?.close();
});

addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.matches(FIGURES)) return;
  event.preventDefault(); // or the same key would press the dialog's button
  enlargeFigure(event.target);
});

// Give each cell its column's heading, for a phone, where the rows of a table of sentences become blocks.
function labelCells(table) {
  const headings = [...table.querySelectorAll("thead th")].map((heading) => heading.textContent.trim());
  for (const cell of table.querySelectorAll("td:has(> p)")) {
    const { length } = cell.textContent.trim();
    if (length && headings[cell.cellIndex]) cell.firstElementChild.dataset.label = headings[cell.cellIndex];
    cell.classList.toggle("short", length <= MAX_SHORT_CELL_LENGTH);
    if (length >= MIN_SENTENCE_LENGTH && headings.length > 2) table.classList.add("blocks");
  }
}

// A Markdown table that does not fit becomes blocks too. Anything else scrolls.
function handleOverflow(scroller) {
  const isOverflowing = () => scroller.scrollWidth > scroller.clientWidth + 1;
  if (isOverflowing()) scroller.querySelector("table.table")?.classList.add("blocks");
  scroller.tabIndex = scroller.classList.toggle("overflows", isOverflowing()) ? 0 : -1;
}

document.addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll("article table.table").forEach(labelCells);
  for (const word of document.querySelectorAll("code.literal span.pre")) {
    word.classList.toggle("long", word.textContent.length > MAX_UNBROKEN_CODE_LENGTH); // `--out` stays whole
  }
  document.querySelectorAll(FIGURES).forEach((image) => (image.tabIndex = 0));
  const observer = new ResizeObserver((entries) =>
    requestAnimationFrame(() => entries.forEach(({ target }) => handleOverflow(target))),
  );
  document.querySelectorAll(SCROLLERS).forEach((scroller) => observer.observe(scroller));
});
