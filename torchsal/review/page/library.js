// All the photos, least confident first, and those that the filters let through.

import { call } from "./api.js";

class Library extends EventTarget {
  /** @type {Map<number, Entry>} */
  entries = new Map();
  /** @type {Entry[]} A photo stays here once it is decided, so that the order holds while one works. */
  shown = [];
  /** @type {string[]} */
  colours = [];
  className = "";
  verdict = "";

  async load() {
    const { columns, colours } = await call("photos");
    this.colours = colours;
    this.entries.clear();
    for (const [row, id] of columns.id.entries()) {
      this.entries.set(id, {
        id,
        name: columns.name[row],
        className: columns.className[row],
        confidence: columns.confidence[row],
        version: columns.version[row],
        verdict: columns.verdict[row],
      });
    }
    this.filter();
  }

  filter() {
    this.shown = [...this.entries.values()].filter(
      ({ className, verdict }) =>
        ["", className].includes(this.className) && ["", verdict ?? "open"].includes(this.verdict),
    );
    this.dispatchEvent(new Event("change"));
  }

  /** @param {[number, Partial<Entry>][]} changes */
  update(changes) {
    for (const [id, fields] of changes) Object.assign(this.entries.get(id) ?? {}, fields);
    this.dispatchEvent(new Event("change"));
  }

  /** @param {number} id */
  placeOf(id) {
    return this.shown.findIndex((entry) => entry.id === id);
  }

  get left() {
    return this.entries.values().reduce((count, { verdict }) => count + Number(!verdict), 0);
  }
}

export const library = new Library();
