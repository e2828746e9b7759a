// Start the page, and follow its address: "#12" is a photo, and anything else the grid.

import { bindActions } from "./actions.js";
import { causeOf } from "./api.js";
import * as editor from "./editor.js";
import { isAllSaved, notify } from "./feedback.js";
import { listClasses } from "./filters.js";
import { showPlace } from "./grid.js";
import { library } from "./library.js";

let last = -1;

function route() {
  const id = location.hash ? Number(location.hash.slice(1)) : -1;
  document.body.dataset.view = library.entries.has(id) ? "editor" : "grid";
  if (library.entries.has(id)) return editor.open((last = id));
  editor.close();
  const place = library.placeOf(last);
  library.filter();
  if (last >= 0) showPlace(library.placeOf(last) < 0 ? place : library.placeOf(last));
  last = -1;
}

/** Take up what another tab, or a run of detect, has done. */
async function refresh() {
  if (!isAllSaved()) return;
  try {
    if (!library.entries.size || document.body.dataset.view === "grid") await library.load();
    listClasses();
    await route();
  } catch (error) {
    notify(`Cannot list the photos: ${causeOf(error)}.`);
  }
}

bindActions();
addEventListener("hashchange", route);
addEventListener("focus", refresh);
await refresh();
