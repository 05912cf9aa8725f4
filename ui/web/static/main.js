import { report } from "./api.js";
import { fill, h } from "./dom.js";
import { current } from "./route.js";
import api from "./views/api.js";
import data from "./views/data.js";
import episodes from "./views/episodes.js";
import playground from "./views/playground.js";
import runs from "./views/runs.js";

const views = new Map(Object.entries({ runs, episodes, data, playground, api }));
let leaving;

async function show() {
  leaving?.abort();
  const { signal } = (leaving = new AbortController());
  const { view, state } = current();
  for (const tab of document.querySelectorAll(".top nav a")) {
    tab.ariaCurrent = tab.hash === `#/${view}` ? "page" : null;
    if (tab.ariaCurrent) document.title = `${tab.textContent} · tooltune`;
  }
  report(null);
  const main = h("main");
  document.querySelector("main").replaceWith(main);
  try {
    await (views.get(view) ?? runs)(main, state, signal);
  } catch (error) {
    if (error.status === 401) askForKey(main);
    if (error.status !== 401 || sessionStorage.getItem("key")) report(error);
  }
}

function askForKey(main) {
  const input = h("input", { type: "password", required: true, "aria-label": "API key", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("key", input.value.trim());
    show();
  };
  const explanation = h("p", "It is in the environment variable that --api-key-env named.");
  const controls = h("div.row", input, h("button.primary", "Open"));
  fill(main, h("form.empty", { onsubmit }, h("h2", "This server needs its key"), explanation, controls));
  input.focus();
}

addEventListener("hashchange", show);
addEventListener("unhandledrejection", (event) => report(event.reason));
show();
