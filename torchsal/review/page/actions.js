// Every action, with its keys. The buttons and the list of keys are made from this table.

import { find, html } from "./dom.js";
import * as editor from "./editor.js";
import { acceptAll, classFilter, cycle, verdictFilter } from "./filters.js";
import { moveCursor, openAtCursor } from "./grid.js";
import { redo, undo } from "./history.js";
import { stage, viewport } from "./viewport.js";

const PAN_STEP = 80;
/** @type {Record<string, Point>} */
const ARROWS = { "←": [-1, 0], "↑": [0, -1], "↓": [0, 1], "→": [1, 0] };
/** @type {Record<string, string>} */
const KEY_NAMES = { ArrowLeft: "←", ArrowUp: "↑", ArrowDown: "↓", ArrowRight: "→", Escape: "Esc", "=": "+" };

/** @type {Record<string, Action>} */
const EDITOR = {
  accept: { keys: ["A", "Enter"], label: "Accept, and go on", run: () => editor.decide("accepted") },
  reject: { keys: ["X"], label: "Reject, and go on", run: () => editor.decide("rejected") },
  next: { keys: ["→"], label: "Next photo", run: () => editor.move(1) },
  previous: { keys: ["←"], label: "Previous photo", run: () => editor.move(-1) },
  grid: { keys: ["Esc"], label: "Back to the grid", run: () => (location.hash = "") },
  reset: { keys: ["R"], label: "Reset the photo", run: editor.reset },
  newObject: { keys: ["N"], label: "New object", run: () => editor.choose(Infinity) },
  deleteObject: { keys: ["Delete", "Backspace"], label: "Delete the object", run: () => editor.deleteObject() },
  chooseObject: { keys: ["↑", "↓"], label: "Choose an object", run: (key) => editor.chooseNext(ARROWS[key][1]) },
  addTool: { keys: ["1"], label: "A click adds", run: () => editor.useTool("add") },
  removeTool: { keys: ["2"], label: "A click removes", run: () => editor.useTool("remove") },
  boxTool: { keys: ["3"], label: "A drag or swipe boxes", run: () => editor.useTool("box") },
  zoomIn: { keys: ["+"], label: "Zoom in", run: () => viewport.zoom(1.5) },
  zoomOut: { keys: ["-"], label: "Zoom out", run: () => viewport.zoom(1 / 1.5) },
  fit: { keys: ["0"], label: "Fit the window", run: () => viewport.fit() },
  pan: { keys: Object.keys(ARROWS).map((arrow) => `Shift+${arrow}`), label: "Pan", run: pan },
  hide: { keys: ["H"], label: "Hide or show the outlines", run: () => stage.classList.toggle("bare") },
};
/** @type {Record<string, Action>} */
const GRID = {
  moveCursor: { keys: Object.keys(ARROWS), label: "Move in the grid", run: (key) => moveCursor(...ARROWS[key]) },
  open: { keys: ["Enter"], label: "Open a photo of the grid", run: openAtCursor },
  acceptAll: { keys: ["Shift+A"], label: "Accept all that the grid shows", run: acceptAll },
  byClass: { keys: ["C"], label: "Filter by the next class", run: () => cycle(classFilter) },
  byVerdict: { keys: ["S"], label: "Filter by the next status", run: () => cycle(verdictFilter) },
};
/** @type {Record<string, Action>} */
const ANYWHERE = {
  undo: { keys: ["Z", "Ctrl+Z"], label: "Undo", run: undo },
  redo: { keys: ["Y", "Ctrl+Y", "Ctrl+Shift+Z"], label: "Redo", run: redo },
  help: { keys: ["?"], label: "This list", run: () => find("#help", HTMLDialogElement).showModal() },
};

/** @param {string} key */
function pan(key) {
  const [across, down] = ARROWS[key.slice(-1)];
  viewport.pan(-across * PAN_STEP, -down * PAN_STEP);
}

/** @param {KeyboardEvent} event */
function nameOf({ key, ctrlKey, metaKey, altKey, shiftKey }) {
  const name = KEY_NAMES[key] ?? (key.length === 1 ? key.toUpperCase() : key);
  // Some layouts need Shift for digits and signs.
  const isShifted = shiftKey && /^([a-z]|.{2,})$/i.test(key);
  return [(ctrlKey || metaKey) && "Ctrl", altKey && "Alt", isShifted && "Shift", name].filter(Boolean).join("+");
}

export function bindActions() {
  for (const [name, { keys, label, run }] of Object.entries({ ...EDITOR, ...GRID, ...ANYWHERE })) {
    const names = keys[0].startsWith("Shift+←") ? ["Shift+arrows"] : keys.slice(0, keys[0] in ARROWS ? 4 : 2);
    find("#keys", HTMLElement).append(html("dt", ...names.map((key) => html("kbd", key))), html("dd", label));
    const button = document.querySelector(`[data-action="${name}"]`);
    button?.setAttribute("title", `${label} (${keys[0]})`);
    button?.addEventListener("click", () => run(keys[0]));
  }
  // A button that was clicked would keep the focus, and take the next Enter.
  addEventListener(
    "click",
    ({ target, detail }) => detail && target instanceof Element && target.closest("button")?.blur(),
  );
  addEventListener("keydown", (event) => {
    const [key, focused] = [nameOf(event), document.activeElement];
    const isControls = focused?.matches("select")
      ? key in ARROWS || key === "Enter"
      : key === "Enter" && focused?.matches("button, a");
    if (isControls || document.querySelector("dialog[open]")) return;
    const actions = Object.values({ ...(document.body.dataset.view === "grid" ? GRID : EDITOR), ...ANYWHERE });
    const action = actions.find(({ keys }) => keys.includes(key));
    if (!action) return;
    event.preventDefault();
    action.run(key);
  });
}
