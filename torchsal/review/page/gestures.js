// Tell clicks, boxes, pans and zooms apart, for a mouse, a trackpad, a pen and fingers.

import { distance } from "./edits.js";
import { stage, viewport } from "./viewport.js";

/** A pointer that moves less than this many screen pixels has only slipped. */
const SLIP = 14;
/** A wheel's notch scrolls at least this far, and a trackpad's steps less. */
const NOTCH = 40;

/**
 * @param {object} editor
 * @param {() => Tool} editor.tool
 * @param {(pixel: Point, isPositive: boolean) => void} editor.click
 * @param {(box: Box) => void} editor.box
 * @param {(box: Box | null) => void} editor.dragging
 */
export function listen({ tool, click, box, dragging }) {
  /** @type {Map<number, Point>} */
  const pointers = new Map();
  /** @type {{ start: Point, isPositive: boolean, boxes: boolean, clicks: boolean, hasMoved: boolean } | null} */
  let gesture = null;

  stage.addEventListener("pointerdown", (event) => {
    stage.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, placeOf(event));
    dragging(null);
    // On a Mac, Control-click is the right button.
    const isOther = event.button !== 0 || event.shiftKey || event.ctrlKey || event.altKey;
    gesture =
      pointers.size > 1
        ? null
        : {
            start: placeOf(event),
            isPositive: isOther === (tool() === "remove"),
            boxes: !isOther && (tool() === "box" || (tool() === "add" && event.pointerType !== "touch")),
            clicks: event.button !== 1,
            hasMoved: false,
          };
  });

  stage.addEventListener("pointermove", (event) => {
    const [before, now] = [pointers.get(event.pointerId), placeOf(event)];
    if (!before) return;
    pointers.set(event.pointerId, now);
    const other = pointers.entries().find(([id]) => id !== event.pointerId)?.[1];
    if (other) {
      const spread = (distance(now, other) || 1) / (distance(before, other) || 1);
      viewport.zoom(spread, [(before[0] + other[0]) / 2, (before[1] + other[1]) / 2]);
      viewport.pan((now[0] - before[0]) / 2, (now[1] - before[1]) / 2);
    } else if (gesture && (gesture.hasMoved || distance(now, gesture.start) > SLIP)) {
      const from = gesture.hasMoved ? before : gesture.start;
      gesture.hasMoved = true;
      if (gesture.boxes) dragging(viewport.boxBetween(gesture.start, now));
      else viewport.pan(now[0] - from[0], now[1] - from[1]);
    }
  });

  stage.addEventListener("pointerup", (event) => {
    if (gesture && !gesture.hasMoved && gesture.clicks) click(viewport.pixelAt(gesture.start), gesture.isPositive);
    else if (gesture?.boxes) {
      const drawn = viewport.boxBetween(gesture.start, placeOf(event));
      if (Math.min(drawn[2] - drawn[0], drawn[3] - drawn[1]) * viewport.scale > SLIP / 2) box(drawn);
    }
    end(event);
  });

  /** @param {PointerEvent} event */
  function end(event) {
    pointers.delete(event.pointerId);
    gesture = null;
    dragging(null);
  }

  stage.addEventListener("pointercancel", end);
  stage.addEventListener("contextmenu", (event) => event.preventDefault());
  stage.addEventListener("wheel", onWheel, { passive: false });
}

/** @param {WheelEvent} event */
function onWheel(event) {
  event.preventDefault();
  const isNotch = event.deltaMode !== WheelEvent.DOM_DELTA_PIXEL || (!event.deltaX && Math.abs(event.deltaY) >= NOTCH);
  // A trackpad's pinch comes as a wheel with Control.
  if (isNotch) viewport.zoom(1.25 ** -Math.sign(event.deltaY), placeOf(event));
  else if (event.ctrlKey) viewport.zoom(Math.exp(-event.deltaY / 100), placeOf(event));
  else viewport.pan(-event.deltaX, -event.deltaY);
}

/**
 * @param {MouseEvent} event
 * @returns {Point}
 */
function placeOf(event) {
  return [event.clientX, event.clientY];
}
