// Small parts that several views use.
import { fill, h } from "./dom.js";

// An option is a value, or [value, label].
export function select(label, options, value, onchange) {
  const element = h("select", { "aria-label": label, onchange: () => onchange(element.value) });
  return setOptions(element, options, value);
}

export function setOptions(element, options, value) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (value && !pairs.some(([one]) => one === value)) pairs.push([value, value]);
  return fill(
    element,
    pairs.map(([one, label]) => h("option", { value: one, selected: one === (value ?? "") }, label)),
  );
}

export const field = (label, ...controls) => h("div.field", h("span", label), h("div.row", controls));
export const badge = (label, tone = "plain") => h(`span.badge.${tone}`, label);
export const note = (...content) => h("p.note", content);
export const warning = (...content) => h("p.warning", content);
export const empty = (title, ...content) => h("div.empty", h("h2", title), h("p", content));
export const figure = (label, value) => h("div.figure", h("b", value), h("span", label));

export function fold(summary, draw, open = false) {
  // Drawn when it is first opened, since an episode may hold hundreds.
  const element = h("details", { open }, h("summary", summary), open && draw());
  if (!open) element.addEventListener("toggle", () => element.append(draw()), { once: true });
  return element;
}

export function tabs(options, chosen, choose) {
  const tab = ([name, label]) =>
    h("button", { role: "tab", "aria-selected": String(name === chosen), onclick: () => choose(name) }, label);
  return h("div.tabs", { role: "tablist" }, options.map(tab));
}

export const PAGE = 50;

export function pager(offset, total, go) {
  if (total <= PAGE && !offset) return null;
  const range = `${(offset + 1).toLocaleString("en")}–${Math.min(offset + PAGE, total).toLocaleString("en")}`;
  return h(
    "div.pager",
    h("button", { disabled: !offset, onclick: () => go(Math.max(0, offset - PAGE)) }, "Previous"),
    h("span", `${range} of ${total.toLocaleString("en")}`),
    h("button", { disabled: offset + PAGE >= total, onclick: () => go(offset + PAGE) }, "Next"),
  );
}

// A list beside a reader. A narrow screen shows one of the two, and j and k move through the list.
export function browser(leaving) {
  const [list, reader] = [h("div.list"), h("div.reader")];
  const back = h("button.back", { onclick: () => element.classList.remove("reading") }, "← Back to the list");
  const element = h("div.browser", list, h("div.pane", back, reader));
  list.addEventListener("click", (event) => {
    const item = event.target.closest(".item");
    if (!item) return;
    for (const other of list.querySelectorAll(".item")) other.ariaCurrent = other === item ? "true" : null;
    element.classList.add("reading");
    if (back.checkVisibility()) back.scrollIntoView({ block: "start" });
  });
  const move = (event) => {
    const step = { j: 1, k: -1 }[event.key];
    if (!step || event.ctrlKey || event.metaKey || event.target.closest("input, select, textarea")) return;
    const items = [...list.querySelectorAll(".item")];
    const next = items[items.findIndex((item) => item.ariaCurrent) + step];
    next?.focus();
    next?.click();
  };
  addEventListener("keydown", move, { signal: leaving });
  return { element, list, reader };
}
