// Where the photo lies on the stage.

import { find } from "./dom.js";

const MARGIN = 12;
const MOST_ZOOM = 32;

export const stage = find("#stage", SVGSVGElement);
const world = find("#world", SVGGElement);

class Viewport {
  width = 1;
  height = 1;
  /** Screen pixels for one of the photo's. */
  scale = 1;
  left = 0;
  top = 0;
  isZoomed = false;

  get #fittingScale() {
    const { clientWidth, clientHeight } = stage;
    return Math.max(Math.min((clientWidth - 2 * MARGIN) / this.width, (clientHeight - 2 * MARGIN) / this.height), 1e-4);
  }

  fit(width = this.width, height = this.height) {
    Object.assign(this, { width, height, isZoomed: false });
    this.scale = this.#fittingScale;
    this.pan(0, 0);
  }

  /**
   * @param {number} factor
   * @param {Point} [about] The place on the screen that stays still. By default, the stage's centre.
   */
  zoom(factor, about) {
    const { x, y, width, height } = stage.getBoundingClientRect();
    const [across, down] = about ? [about[0] - x, about[1] - y] : [width / 2, height / 2];
    const least = this.#fittingScale;
    const change = Math.min(Math.max(this.scale * factor, least), Math.max(MOST_ZOOM, least)) / this.scale;
    this.scale *= change;
    this.isZoomed = this.scale > least * 1.001;
    this.pan((across - this.left) * (1 - change), (down - this.top) * (1 - change));
  }

  /**
   * @param {number} across
   * @param {number} down
   */
  pan(across, down) {
    this.left = inView(this.left + across, this.width * this.scale, stage.clientWidth);
    this.top = inView(this.top + down, this.height * this.scale, stage.clientHeight);
    world.setAttribute("transform", `translate(${this.left} ${this.top}) scale(${this.scale})`);
    world.style.setProperty("--scale", String(this.scale));
  }

  /**
   * Give the photo's pixel at a place on the screen. It may lie outside the photo.
   * @param {Point} place
   * @returns {Point}
   */
  pixelAt([across, down]) {
    const { x, y } = stage.getBoundingClientRect();
    return [Math.floor((across - x - this.left) / this.scale), Math.floor((down - y - this.top) / this.scale)];
  }

  /**
   * Give the box between two places on the screen, within the photo.
   * @param {Point} from
   * @param {Point} to
   * @returns {Box}
   */
  boxBetween(from, to) {
    const [[x0, y0], [x1, y1]] = [this.pixelAt(from), this.pixelAt(to)];
    return [
      Math.max(Math.min(x0, x1), 0),
      Math.max(Math.min(y0, y1), 0),
      Math.min(Math.max(x0, x1) + 1, this.width),
      Math.min(Math.max(y0, y1) + 1, this.height),
    ];
  }
}

/**
 * Centre a photo that fits. A larger one can bring its edge a quarter of the way in, clear of the buttons.
 * @param {number} start
 * @param {number} extent
 * @param {number} room
 */
function inView(start, extent, room) {
  return extent <= room ? (room - extent) / 2 : Math.min(Math.max(start, 0.75 * room - extent), room / 4);
}

export const viewport = new Viewport();
new ResizeObserver(() => (viewport.isZoomed ? viewport.zoom(1) : viewport.fit())).observe(stage);
