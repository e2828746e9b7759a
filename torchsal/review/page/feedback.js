// What the page says of its own work: whether all is saved, and passing notices.

import { find } from "./dom.js";

const NOTICE_MS = 5000;

const saving = find("#saving", HTMLElement);
const problem = find("#problem", HTMLElement);
const notice = find("#notice", HTMLElement);
/** @type {Map<unknown, string>} What is not on disk yet, with the cause if saving it has failed. */
const unsaved = new Map();
let noticeTimer = 0;

/**
 * @param {unknown} work
 * @param {string} [cause]
 */
export function markUnsaved(work, cause = unsaved.get(work) ?? "") {
  unsaved.set(work, cause);
  show();
}

/** @param {unknown} work */
export function markDone(work) {
  unsaved.delete(work);
  show();
}

export function isAllSaved() {
  return !unsaved.size;
}

/** @param {string} text */
export function notify(text) {
  notice.textContent = text;
  notice.hidden = false;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.hidden = true), NOTICE_MS + 30 * text.length);
}

function show() {
  const cause = [...unsaved.values()].find(Boolean);
  const [state, text] = cause ? ["failed", "Not saved"] : unsaved.size ? ["saving", "Saving…"] : ["saved", "✓ Saved"];
  saving.dataset.state = state;
  saving.textContent = text;
  problem.hidden = !cause;
  problem.textContent = cause ? `Not saved: ${cause}. This page keeps trying.` : "";
}

addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});
