// The open photo, and all that can be done to it.

import { call, causeOf } from "./api.js";
import { buttonFor, find, set } from "./dom.js";
import { drawBand, drawShapes, shapeAt } from "./drawing.js";
import { fits, withBox, withClick, without } from "./edits.js";
import { notify } from "./feedback.js";
import { listen } from "./gestures.js";
import { offer, remember } from "./history.js";
import { library } from "./library.js";
import { loadPhoto, photoEvents } from "./photo.js";
import { viewport } from "./viewport.js";

/** @import { Photo } from "./photo.js" */

/** A click within this many screen pixels of an earlier one replaces it. */
const SAME_PLACE = 7;
const PREPARED = 3;

const picture = find("#picture", SVGImageElement);
/** @type {Photo | null} */
let photo = null;
let wanted = -1;
let chosen = 0;
/** @type {Tool} */
let tool = "add";

/** @param {number} id */
export async function open(id) {
  if (id !== wanted) close();
  wanted = id;
  const place = library.placeOf(id);
  const ids = [id, ...library.shown.slice(place + 1, place + PREPARED).map((entry) => entry.id)];
  find("#name", HTMLElement).textContent = library.entries.get(id)?.name ?? "";
  try {
    const [loaded] = await Promise.all([loadPhoto(id), call("prepare", { ids })]);
    if (id !== wanted || photo) return;
    const { width, height, version } = loaded.stored;
    // The version's last part names the photo's content.
    set(picture, { href: `photos/${id}/image?${version.slice(-4)}`, width, height });
    [photo, chosen] = [loaded, 0];
    viewport.fit(width, height);
    draw();
  } catch (error) {
    notify(`Cannot open this photo: ${causeOf(error)}.`);
  }
}

export function close() {
  [photo, wanted] = [null, -1];
  picture.removeAttribute("href");
  draw();
}

/** @param {number} step */
export function move(step) {
  const entry = library.shown[library.placeOf(wanted) + step];
  if (entry) location.hash = String(entry.id);
  else if (step > 0) location.hash = "";
}

/** @param {Status} status */
export function decide(status) {
  if (!photo) return;
  commit({ ...photo.current, status });
  move(1);
}

export function reset() {
  if (photo?.verdict) commit({ hints: null, status: null, shapes: [] });
  choose(0);
}

/** @param {number} index Past the last one, it is a new object. */
export function choose(index) {
  chosen = Math.max(index, 0);
  draw();
}

/** @param {number} step */
export function chooseNext(step) {
  const count = photo?.current.shapes.length || 1;
  choose((chosen + step + count) % count);
}

export function deleteObject(index = chosen) {
  if (photo?.current.shapes[index]) edit(without(photo.current.shapes, index));
  choose(Math.min(chosen - Number(index < chosen), (photo?.current.shapes.length ?? 0) - 1));
}

/** @param {Tool} next */
export function useTool(next) {
  tool = next;
  for (const name of ["add", "remove", "box"]) set(buttonFor(`${name}Tool`), { "aria-pressed": name === tool });
}

/**
 * @param {Point} pixel
 * @param {boolean} isPositive
 */
function click([x, y], isPositive) {
  if (!photo || x < 0 || y < 0 || x >= photo.stored.width || y >= photo.stored.height) return;
  const { shapes } = photo.current;
  const under = shapeAt([x, y]);
  if (!isPositive && under >= 0 && under !== chosen) {
    // A click against a second object that the model found means all of it.
    if (under > 0 && shapes[under].anchors.length) return deleteObject(under);
    chosen = under;
  }
  const index = Math.min(chosen, shapes.length);
  if (!isPositive && !shapes[index]) return notify("Click on the object first.");
  const edited = withClick(shapes, index, isPositive ? [x, y] : [x, y, 0], SAME_PLACE / viewport.scale);
  edit(edited, edited.length < shapes.length ? undefined : index);
}

/** @param {Box} drawn */
function box(drawn) {
  if (!photo) return;
  const { shapes } = photo.current;
  chosen = fits(shapes[chosen], drawn) ? chosen : shapes.length;
  edit(withBox(shapes, chosen, drawn), chosen);
}

/**
 * @param {Shape[]} shapes
 * @param {number} [changed]
 */
function edit(shapes, changed) {
  commit({ hints: { objects: shapes.map((shape) => shape.hints) }, status: null, shapes }, changed);
}

/**
 * @param {Snapshot} after
 * @param {number} [changed]
 */
function commit(after, changed) {
  if (!photo) return;
  remember(stepOf(photo, photo.current, after));
  photo.change(after, changed);
}

/**
 * @param {Photo} target
 * @param {Snapshot} before
 * @param {Snapshot} after
 */
function stepOf(target, before, after) {
  /** @param {Snapshot} snapshot */
  const restore = (snapshot) => {
    location.hash = String(target.id);
    target.change({ ...snapshot });
  };
  return { undo: () => restore(before), redo: () => restore(after) };
}

function draw() {
  const shapes = photo?.current.shapes ?? [];
  chosen = Math.min(chosen, shapes.length);
  drawShapes(shapes, photo ? chosen : -1, choose);
  find("header", HTMLElement).dataset.verdict = find("#verdict", HTMLElement).textContent = photo?.verdict ?? "";
  buttonFor("reset").disabled = !photo?.verdict;
  buttonFor("deleteObject").disabled = !shapes[chosen];
}

photoEvents.addEventListener("change", draw);
photoEvents.addEventListener("conflict", (event) => {
  const { photo: target, refused } = /** @type {CustomEvent} */ (event).detail;
  offer(stepOf(target, target.current, refused));
  notify(`${target.stored.name} was changed elsewhere, so your last change is not applied. Redo puts it in its place.`);
});
picture.addEventListener("error", () => {
  call(picture.href.baseVal).catch((error) => photo && notify(`Cannot show this photo: ${causeOf(error)}.`));
});
listen({ tool: () => tool, click, box, dragging: drawBand });
useTool(tool);
