// Sphinx's search finds the pages. This shows the best paragraph of each, and leads to it. Sphinx's own excerpts
// include source code, and are fetched, which fails from disk. `PROSE` has the paragraphs of each page.

const EXCERPT_LENGTH = 240; // characters

// Return the fraction of the lower-case `terms` that `text` contains, plus 1 if it has them as a phrase.
function scoreMatch(text, terms) {
  const lowerText = text.toLowerCase().replaceAll(/\s+/g, " ");
  return terms.filter((term) => lowerText.includes(term)).length / terms.length + lowerText.includes(terms.join(" "));
}

// Return the first of `items` whose text has the highest score, or undefined if none contains a term.
function findBestMatch(items, getText, terms) {
  const scores = items.map((item) => scoreMatch(getText(item), terms));
  return items[scores.indexOf(Math.max(Number.MIN_VALUE, ...scores))];
}

function createResult({ page, title, anchor, terms, text }) {
  const start = Math.max(0, text.toLowerCase().indexOf(terms[0]) - EXCERPT_LENGTH / 3);
  const end = start + EXCERPT_LENGTH;
  const excerpt = createElement("p", { className: "context" });
  excerpt.append(`${start ? "…" : ""}${text.slice(start, end)}${end < text.length ? "…" : ""}`);
  terms.forEach((term) => _highlightText(excerpt, term, "highlighted"));
  const href = `${page}.html?${new URLSearchParams({ highlight: terms.join(" ") })}${anchor}`;
  return createElement("li", {}, createElement("a", { href, innerHTML: title }), excerpt);
}

function showResults(query) {
  const parsedQuery = Search._parseQuery(query);
  const words = [...parsedQuery[3]];
  const stemmer = new Stemmer();
  const stems = words.map((word) => stemmer.stemWord(word).replace(/i$/, "")); // the stem of "study" is "studi"
  localStorage.removeItem("sphinx_highlight_terms"); // the links carry the terms: Firefox isolates each local file
  const results = Search._performSearch(...parsedQuery).reverse().flatMap(([page, title, anchor]) => {
    if (anchor) {
      // The match is a heading, a glossary term or an API entry. A paragraph follows the first two.
      const slug = anchor.toLowerCase().replace(/^#(term-)?/, "");
      const index = PROSE[page].findIndex((text) => text.toLowerCase().replaceAll(/\W+/g, "-") === slug);
      const text = index < 0 ? "" : PROSE[page].slice(index, index + 2).join(": ");
      return { page, title, anchor, terms: words, text, score: 3 };
    }
    for (const terms of [words, stems]) {
      const text = findBestMatch(PROSE[page], String, terms);
      if (text) return { page, title, anchor, terms, text, score: scoreMatch(text, terms) };
    }
    return []; // the match is in source code
  });
  Search.output.append(...results.toSorted((first, second) => second.score - first.score).map(createResult));
  _finishSearch(results.length);
}

function scrollToBestMatch(terms) {
  const paragraphs = [...document.querySelectorAll("article :is(p, h1, h2, h3, dt)")];
  const match = findBestMatch(paragraphs, (paragraph) => paragraph.textContent, terms);
  for (let fold = match?.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  (match?.querySelector(".highlighted") ?? match)?.scrollIntoView({ block: "center", behavior: "instant" });
}

document.addEventListener("DOMContentLoaded", () => (Search.query = showResults));

addEventListener("load", async () => {
  const highlight = new URLSearchParams(location.search).get("highlight");
  if (!highlight) return;
  const terms = highlight.split(" ");
  terms.forEach((term) => _highlightText(document.querySelector("article"), term, "highlighted"));
  await window.MathJax?.startup?.promise; // formulas change the page's height
  if (!location.hash) scrollToBestMatch(terms);
});
