// A view's state is in the address, so that it can be bookmarked and sent.
import { query } from "./api.js";

export function link(view, state = {}) {
  return `#/${view}${query(state)}`;
}

export function current() {
  const [, view, parameters] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [];
  return { view: view ?? "runs", state: Object.fromEntries(new URLSearchParams(parameters)) };
}

// Records a change without drawing the view again.
export function remember(state, changes) {
  history.replaceState(null, "", link(current().view, Object.assign(state, changes)));
}
