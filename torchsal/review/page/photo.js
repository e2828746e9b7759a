// One photo's correction, and its way to the disk. It goes on saving after the user has moved to another.

import { call, causeOf, Refusal } from "./api.js";
import { markDone, markUnsaved, notify } from "./feedback.js";
import { library } from "./library.js";

const RETRY_MS = 2000;

/** @type {Map<number, Photo>} */
const photos = new Map();
/** "change" follows any photo's change, and "conflict" one that another page has overtaken. */
export const photoEvents = new EventTarget();

/**
 * Give a photo as it is on disk now, unless this page has a later word on it.
 * @param {number} id
 */
export async function loadPhoto(id) {
  const before = photos.get(id)?.current;
  const stored = await call(`photos/${id}`);
  const photo = photos.get(id) ?? new Photo(id, stored);
  photos.set(id, photo);
  if (!photo.isUnsaved && photo.current === (before ?? stored)) photo.adopt(stored);
  return photo;
}

export class Photo {
  isUnsaved = false;
  #isSending = false;
  #isWriting = false;
  /** @type {Promise<unknown>} */
  #sketching = Promise.resolve();

  /**
   * @param {number} id
   * @param {Stored} stored
   */
  constructor(id, stored) {
    this.id = id;
    this.stored = stored;
    this.revision = stored.revision;
    /** @type {Snapshot} What the page shows. */
    this.current = stored;
    /** @type {Snapshot} The last one whose correction is on disk. */
    this.sent = stored;
  }

  /** @returns {Verdict} */
  get verdict() {
    return this.current.status ?? (this.current.hints ? "corrected" : null);
  }

  /** @param {Stored} stored */
  adopt(stored) {
    this.stored = this.current = this.sent = stored;
    this.revision = stored.revision;
    // The server was stopped between a correction and its outputs.
    if (stored.isBehind) this.#write();
    this.#announce();
  }

  /**
   * Show a snapshot, and save it.
   * @param {Snapshot} snapshot
   * @param {number} [changed] The object to sketch meanwhile.
   */
  change(snapshot, changed) {
    this.current = snapshot;
    this.isUnsaved = true;
    markUnsaved(this);
    if (changed !== undefined) this.#sketching = this.#sketch(snapshot.shapes[changed]);
    this.#send();
    this.#announce();
  }

  /** @param {Shape} shape */
  async #sketch(shape) {
    // If this fails, so does saving, which says why.
    const sketch = await call(`photos/${this.id}/sketch`, shape.hints).catch(() => null);
    if (!sketch) return;
    shape.outline = sketch.outline;
    this.#announce();
  }

  /** The correction goes first, since it alone cannot be made again. */
  async #send() {
    if (this.#isSending) return;
    this.#isSending = true;
    while (this.sent !== this.current) {
      const snapshot = this.current;
      try {
        const fields = { ...snapshot.hints, status: snapshot.status, revision: this.revision };
        this.revision = (await call(`photos/${this.id}/correction`, fields)).revision;
        this.sent = snapshot;
      } catch (error) {
        await this.#recover(error).catch((again) => this.#pause(again));
      }
    }
    this.#isSending = false;
    this.#write();
  }

  async #write() {
    if (this.#isWriting) return;
    this.#isWriting = this.isUnsaved = true;
    markUnsaved(this);
    while (this.isUnsaved && !this.#isSending) {
      await this.#sketching;
      const snapshot = this.sent;
      try {
        const stored = await call(`photos/${this.id}/outputs`, {});
        if (snapshot !== this.current || stored.isBehind) continue;
        this.isUnsaved = false;
        this.adopt(stored);
        markDone(this);
      } catch (error) {
        await this.#pause(error);
      }
    }
    this.#isWriting = false;
  }

  /** @param {unknown} error */
  async #recover(error) {
    if (!(error instanceof Refusal) || ![400, 409].includes(error.status)) return this.#pause(error);
    const [stored, refused] = [await call(`photos/${this.id}`), this.current];
    this.adopt(stored);
    if (error.status === 400) notify(`Not applied: ${error.message}.`);
    else photoEvents.dispatchEvent(new CustomEvent("conflict", { detail: { photo: this, refused } }));
  }

  /** @param {unknown} error */
  async #pause(error) {
    markUnsaved(this, causeOf(error));
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }

  #announce() {
    const { confidence, version } = this.stored;
    library.update([[this.id, { confidence, version, verdict: this.verdict }]]);
    photoEvents.dispatchEvent(new Event("change"));
  }
}
