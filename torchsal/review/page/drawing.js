// Draw a photo's objects on the stage, and list them beside it.

import { find, html, set, svg } from "./dom.js";
import { isPositive } from "./edits.js";
import { library } from "./library.js";

const layer = find("#shapes", SVGGElement);
const band = find("#band", SVGRectElement);
const list = find("#objects", HTMLElement);

/**
 * @param {Shape[]} shapes
 * @param {number} chosen It is past the last one for an object that has no click yet.
 * @param {(index: number) => void} choose
 */
export function drawShapes(shapes, chosen, choose) {
  layer.replaceChildren(
    ...shapes.map(({ outline, hints }, index) => {
      const group = svg("g", { color: colourOf(index), class: index === chosen ? "chosen" : "" });
      group.append(svg("path", { d: outline }), ...(hints.box ? [svg("rect", extentOf(hints.box))] : []));
      for (const click of hints.clicks) {
        group.append(
          svg("circle", { cx: click[0] + 0.5, cy: click[1] + 0.5, class: isPositive(click) ? "" : "negative" }),
        );
      }
      return group;
    }),
  );
  // Buttons stay in place, since one that was replaced while pressed would lose its click.
  const count = Math.max(shapes.length, chosen + 1);
  while (list.children.length > count) list.lastElementChild?.remove();
  for (let index = 0; index < count; index++) {
    if (!list.children[index]) {
      const button = list.appendChild(html("button"));
      button.style.setProperty("--colour", colourOf(index));
      button.addEventListener("click", () => choose(index));
    }
    list.children[index].textContent = index < shapes.length ? String(index + 1) : "New";
    set(list.children[index], { "aria-pressed": index === chosen, "aria-label": `Object ${index + 1}` });
  }
}

/** @param {Box | null} box The one that is being dragged. */
export function drawBand(box) {
  set(band, extentOf(box ?? [0, 0, 0, 0]));
}

/**
 * Give the object that holds a pixel, or -1.
 * @param {Point} pixel
 */
export function shapeAt([x, y]) {
  return [...layer.querySelectorAll("path")].findIndex((path) => path.isPointInFill({ x: x + 0.5, y: y + 0.5 }));
}

/** @param {number} index */
function colourOf(index) {
  return library.colours[index % library.colours.length];
}

/** @param {Box} box */
function extentOf([left, top, right, bottom]) {
  return { x: left, y: top, width: Math.max(right - left, 0), height: Math.max(bottom - top, 0) };
}
