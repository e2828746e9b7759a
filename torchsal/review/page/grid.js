// The grid. Only the cards in view exist, so it is as quick with 50,000 photos as with 50.

import { find, set } from "./dom.js";
import { library } from "./library.js";

const GAP = 10;
const CAPTION = 30;
/** A card that is scrolled past within this time never asks for its picture. */
const SETTLE_MS = 60;

const scroller = find("#grid", HTMLElement);
const sheet = find("#cards", HTMLElement);
const template = find(".card", HTMLAnchorElement, find("#card", HTMLTemplateElement).content);
/** @type {Map<number, HTMLAnchorElement>} */
const cards = new Map();
let [columns, rowHeight, cursor] = [1, 1, 0];

/**
 * @param {number} across
 * @param {number} down
 */
export function moveCursor(across, down) {
  showPlace(cursor + across + down * columns);
}

/** @param {number} place */
export function showPlace(place) {
  draw();
  cursor = Math.max(Math.min(place, library.shown.length - 1), 0);
  const top = Math.floor(cursor / columns) * rowHeight;
  scroller.scrollTop = Math.max(Math.min(scroller.scrollTop, top), top + rowHeight + GAP - scroller.clientHeight);
  draw();
}

export function openAtCursor() {
  if (library.shown[cursor]) location.hash = String(library.shown[cursor].id);
}

function draw() {
  const { clientWidth, clientHeight, scrollTop } = scroller;
  if (!clientWidth) return;
  columns = Math.max(Math.floor(clientWidth / 230), 2);
  const width = (clientWidth - GAP) / columns - GAP;
  rowHeight = Math.round(0.75 * width) + CAPTION + GAP;
  sheet.style.setProperty("--card-width", `${width}px`);
  sheet.style.setProperty("--card-height", `${rowHeight - GAP}px`);
  sheet.style.height = `${Math.ceil(library.shown.length / columns) * rowHeight + GAP}px`;
  find("#empty", HTMLElement).hidden = library.shown.length > 0 || !library.entries.size;

  const first = Math.max(Math.floor(scrollTop / rowHeight) - 1, 0) * columns;
  const visible = library.shown.slice(first, (Math.ceil((scrollTop + clientHeight) / rowHeight) + 1) * columns);
  for (const id of new Set(cards.keys()).difference(new Set(visible.map((entry) => entry.id)))) {
    cards.get(id)?.remove();
    cards.delete(id);
  }
  for (const [offset, entry] of visible.entries()) {
    const [card, place] = [cardOf(entry), first + offset];
    card.style.left = `${GAP + (place % columns) * (width + GAP)}px`;
    card.style.top = `${GAP + Math.floor(place / columns) * rowHeight}px`;
    set(card, { "aria-current": place === cursor });
  }
}

/** @param {Entry} entry */
function cardOf({ id, name, confidence, version, verdict }) {
  const card = cards.get(id) ?? sheet.appendChild(/** @type {HTMLAnchorElement} */ (template.cloneNode(true)));
  cards.set(id, card);
  if (card.dataset.verdict !== (verdict ?? ""))
    card.dataset.verdict = find(".badge", HTMLElement, card).textContent = verdict ?? "";
  if (card.dataset.version !== version) {
    set(card, { href: `#${id}`, title: name, "data-version": version });
    find("bdi", HTMLElement, card).textContent = name;
    find("b", HTMLElement, card).textContent = confidence ? confidence.toFixed(2) : "empty";
    setTimeout(() => {
      if (card.isConnected) find("img", HTMLImageElement, card).src = `photos/${id}/thumbnail?${version}`;
    }, SETTLE_MS);
  }
  return card;
}

scroller.addEventListener("scroll", draw, { passive: true });
library.addEventListener("change", draw);
new ResizeObserver(draw).observe(scroller);
