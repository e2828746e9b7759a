// What a click or a box does to a photo's objects. Nothing here changes what it is given.

/** A box that has to take in a click grows this share of its extent beyond it. */
const BOX_GROWTH = 0.1;

/** @type {Shape} */
const NEW_SHAPE = { outline: "", hints: { clicks: [], box: null }, anchors: [] };

/** @param {Click} click */
export const isPositive = (click) => click[2] !== 0;

/**
 * @param {number[]} first
 * @param {number[]} second
 */
export const distance = (first, second) => Math.hypot(first[0] - second[0], first[1] - second[1]);

/**
 * @param {Box} box
 * @param {number[]} point
 */
const holds = ([left, top, right, bottom], [x, y]) => left <= x && x < right && top <= y && y < bottom;

/**
 * Add a click to an object, or to a new one past the last.
 * @param {Shape[]} shapes
 * @param {number} index
 * @param {Click} click
 * @param {number} reach The object's earlier clicks within this distance give way to it.
 */
export function withClick(shapes, index, click, reach) {
  const shape = shapes[index] ?? NEW_SHAPE;
  const clicks = [...shape.hints.clicks.filter((other) => distance(other, click) > reach), click];
  const box = shape.hints.box && isPositive(click) ? grown(shape.hints.box, click) : shape.hints.box;
  return anchored(shapes.toSpliced(index, 1, { ...shape, hints: { clicks, box } }));
}

/**
 * Box an object, or a new one past the last.
 * @param {Shape[]} shapes
 * @param {number} index
 * @param {Box} box
 */
export function withBox(shapes, index, box) {
  const { outline, hints } = shapes[index] ?? NEW_SHAPE;
  return anchored(shapes.toSpliced(index, 1, { outline, hints: { ...hints, box }, anchors: [] }));
}

/**
 * Say whether a box is meant for an object. One that would replace its box, or cut off its clicks, is for a new one.
 * @param {Shape | undefined} shape
 * @param {Box} box
 */
export function fits(shape, box) {
  if (!shape || shape.hints.box) return false;
  return [...shape.hints.clicks.filter(isPositive), ...shape.anchors.slice(0, 1)].every((point) => holds(box, point));
}

/**
 * @param {Shape[]} shapes
 * @param {number} index
 */
export function without(shapes, index) {
  return anchored(shapes.toSpliced(index, 1));
}

/**
 * Give each object that the model found a click of its own, well away from the clicks that speak against it.
 * An object with neither a click on it nor a box is gone.
 * @param {Shape[]} shapes
 * @returns {Shape[]}
 */
function anchored(shapes) {
  return shapes.flatMap((shape) => {
    const { hints, anchors } = shape;
    if (!anchors.length) return hints.box || hints.clicks.some(isPositive) ? [shape] : [];
    const others = shapes.flatMap((other) => (other === shape ? [] : other.hints.clicks.filter(isPositive)));
    const against = [...others, ...hints.clicks.filter((click) => !isPositive(click))];
    const merits = anchors.map((anchor) => anchor[2] * Math.min(...against.map((c) => distance(c, anchor) ** 2)));
    const [x, y] = anchors[against.length ? merits.indexOf(Math.max(...merits)) : 0];
    return [{ ...shape, hints: { ...hints, clicks: [[x, y], ...hints.clicks] }, anchors: [] }];
  });
}

/**
 * @param {Box} box
 * @param {Click} click
 * @returns {Box}
 */
function grown(box, click) {
  if (holds(box, click)) return box;
  const [[left, top, right, bottom], [x, y]] = [box, click];
  const [across, down] = [right - left, bottom - top].map((extent) => Math.ceil(extent * BOX_GROWTH));
  return [
    x < left ? Math.max(x - across, 0) : left,
    y < top ? Math.max(y - down, 0) : top,
    x >= right ? x + across : right,
    y >= bottom ? y + down : bottom,
  ];
}
