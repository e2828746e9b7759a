// Undo and redo, across photos.

import { buttonFor } from "./dom.js";

/** @typedef {{ undo: () => unknown, redo: () => unknown }} Step */

/** @type {Step[]} */
const done = [];
/** @type {Step[]} */
const undone = [];

/** @param {Step} step It has just been taken. */
export function remember(step) {
  done.push(step);
  undone.length = 0;
  show();
}

/** @param {Step} step It was not taken, and redo takes it. */
export function offer(step) {
  undone.push(step);
  show();
}

export function undo() {
  return move(done, undone)?.undo();
}

export function redo() {
  return move(undone, done)?.redo();
}

/**
 * @param {Step[]} from
 * @param {Step[]} to
 */
function move(from, to) {
  const step = from.pop();
  if (step) to.push(step);
  show();
  return step;
}

function show() {
  buttonFor("undo").disabled = !done.length;
  buttonFor("redo").disabled = !undone.length;
}

show();
