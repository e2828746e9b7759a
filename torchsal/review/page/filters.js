// The bar above the grid: its filters, its counts, and accepting all that it shows.

import { call, causeOf } from "./api.js";
import { buttonFor, find } from "./dom.js";
import { markDone, markUnsaved, notify } from "./feedback.js";
import { showPlace } from "./grid.js";
import { remember } from "./history.js";
import { library } from "./library.js";

export const classFilter = find("#class-filter", HTMLSelectElement);
export const verdictFilter = find("#verdict-filter", HTMLSelectElement);
const confirmation = find("#confirm", HTMLDialogElement);

export function listClasses() {
  const names = [...new Set(library.entries.values().map((entry) => entry.className))].sort();
  if (names.length + 1 === classFilter.length) return;
  classFilter.replaceChildren(new Option("All classes", ""), ...names.map((name) => new Option(name, name)));
  classFilter.value = library.className;
}

/** @param {HTMLSelectElement} select */
export function cycle(select) {
  select.selectedIndex = (select.selectedIndex + 1) % select.length;
  apply();
}

export async function acceptAll() {
  const ids = undecided().map((entry) => entry.id);
  if (!ids.length) return;
  find("#question", HTMLElement).textContent = `Accept ${counted(ids.length)}? Rejected ones stay rejected.`;
  confirmation.returnValue = "";
  confirmation.showModal();
  await new Promise((resolve) => confirmation.addEventListener("close", resolve, { once: true }));
  const changed = confirmation.returnValue ? await accept(ids, false) : [];
  if (changed.length) remember({ undo: () => accept(changed, true), redo: () => accept(changed, false) });
}

/**
 * @param {number[]} ids
 * @param {boolean} undo
 */
async function accept(ids, undo) {
  markUnsaved(ids);
  try {
    const verdicts = Object.entries(await call("accept", { ids, undo }));
    library.update(verdicts.map(([id, verdict]) => [Number(id), { verdict }]));
    location.hash = "";
    library.filter();
    return verdicts.map(([id]) => Number(id));
  } catch (error) {
    notify(`Not saved, and nothing has changed: ${causeOf(error)}.`);
    return [];
  } finally {
    markDone(ids);
  }
}

function undecided() {
  return library.shown.filter(({ verdict }) => !verdict || verdict === "corrected");
}

/** @param {number} count */
function counted(count) {
  return `${count.toLocaleString("en")} photo${count === 1 ? "" : "s"}`;
}

function apply() {
  [library.className, library.verdict] = [classFilter.value, verdictFilter.value];
  library.filter();
  showPlace(0);
}

for (const select of [classFilter, verdictFilter]) select.addEventListener("change", apply);
library.addEventListener("change", () => {
  const { left, entries, shown } = library;
  find("#left", HTMLElement).textContent = `${left.toLocaleString("en")} of ${entries.size.toLocaleString("en")} left`;
  find("#progress", HTMLProgressElement).value = 1 - left / (entries.size || 1);
  find("#shown", HTMLElement).textContent = `${counted(shown.length)}, least confident first`;
  buttonFor("acceptAll").disabled = !undecided().length;
});
