// Measurements of a rendered page, for `test_site.py`. Each `find...` function returns a description of each fault.
window.probe = {
  select: (selector) => [...document.querySelectorAll(selector)],
  describe: (element) => `${element.localName}: ${element.textContent.trim().replaceAll(/\s+/g, " ").slice(0, 60)}`,

  async waitUntil(predicate) {
    const deadline = Date.now() + 30_000;
    while (!predicate() && Date.now() < deadline) await new Promise((resolve) => setTimeout(resolve, 20));
    return Boolean(predicate());
  },

  async waitForLayout() {
    [...document.images].forEach((image) => (image.loading = "eager"));
    await window.MathJax?.startup?.promise;
    await document.fonts.ready;
    for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
    await this.waitUntil(() => [...document.images].every((image) => image.complete));
  },

  // Whether `element` is on the screen, and below the theme's fixed header.
  isInView(element) {
    const { top, bottom } = element.getBoundingClientRect();
    return top >= document.querySelector(".bd-header-article").getBoundingClientRect().bottom - 1 && bottom <= innerHeight;
  },

  async findAnchorFaults(anchors) {
    const faults = [];
    for (const anchor of anchors) {
      if (location.hash !== `#${anchor}`) location.hash = anchor;
      const claim = document.getElementById(anchor).closest("p");
      const isAtTop = () => this.isInView(claim) && claim.getBoundingClientRect().top < innerHeight / 2;
      if (!(await this.waitUntil(isAtTop))) faults.push(`${anchor} is at ${claim.getBoundingClientRect().top}`);
    }
    return faults;
  },

  findOverflowFaults(isDesktop) {
    const faults = document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways"] : [];
    for (const element of this.select("article :is(div, pre, mjx-container)")) {
      const excess = element.scrollWidth - element.clientWidth;
      if (excess <= 1 || getComputedStyle(element).overflowX === "visible" || !element.checkVisibility()) continue;
      const label = element.querySelector("tbody tr:last-child > :first-child");
      const isEvident = getComputedStyle(element, "::before").content.includes("Scroll");
      const keepsLabels = label && getComputedStyle(label).position === "sticky" && label.offsetWidth < element.clientWidth / 2;
      if (isDesktop || !isEvident || !keepsLabels) faults.push(`${excess} px are hidden in ${this.describe(element)}`);
    }
    return faults;
  },

  // Return an element of each kind that contains text.
  listTextElements() {
    const kinds = new Map();
    const walker = document.createTreeWalker(document.querySelector("article, #search-results"), NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const element = walker.currentNode.parentElement;
      const kind = [element, element.parentElement].map((each) => `${each.localName}.${each.className}`).join();
      const isText = walker.currentNode.data.trim() && !element.closest("mjx-container, .headerlink");
      if (isText && !kinds.has(kind) && element.checkVisibility({ opacityProperty: true })) kinds.set(kind, element);
    }
    return [...kinds.values()];
  },

  // The contrast ratio of WCAG 2, between the text of `element` and the backgrounds of its ancestors.
  measureContrast(element) {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const paint = (colour) => {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
      const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) =>
        value <= 10 ? value / 3294.6 : ((value / 255 + 0.055) / 1.055) ** 2.4,
      );
      return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    const colours = [getComputedStyle(element).color];
    for (let each = element; each; each = each.parentElement) colours.unshift(getComputedStyle(each).backgroundColor);
    const [background, text] = ["white", ...colours].map(paint).slice(-2);
    return Math.max(background / text, text / background);
  },

  findTextFaults() {
    return this.listTextElements().flatMap((element) => {
      const size = parseFloat(getComputedStyle(element).fontSize);
      const contrast = this.measureContrast(element);
      return size < 9 || contrast < 4.5 ? `${size} px, contrast ${contrast.toFixed(2)} in ${this.describe(element)}` : [];
    });
  },

  async measurePage(isDesktop) {
    this.select("article details").forEach((fold) => (fold.open = true));
    document.documentElement.dataset.theme = isDesktop ? "light" : "dark";
    document.getAnimations().forEach((animation) => animation.finish());
    await this.waitForLayout();
    const brokenElements = this.select(".math:not(:has(mjx-container)), mjx-merror");
    brokenElements.push(...[...document.images].filter((image) => !image.naturalWidth));
    return {
      faults: [...this.findOverflowFaults(isDesktop), ...this.findTextFaults(), ...brokenElements.map(this.describe)],
      // A slider's hidden frames are as wide as its visible one.
      figures: this.select("picture img").map((image) => ({
        url: image.currentSrc,
        scale:
          (image.closest(".slider")?.querySelector("figure:not([hidden]) img") ?? image).width /
          (this.select("source").find((source) => image.currentSrc.endsWith(source.srcset)) ?? image).getAttribute("width"),
      })),
    };
  },
};
0; // Playwright would serialise the last value
