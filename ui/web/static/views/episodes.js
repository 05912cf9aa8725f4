import { get, keepFresh } from "../api.js";
import { PAGE, badge, browser, empty, field, note, pager, select, setOptions, warning } from "../controls.js";
import { fill, h, whenChanged } from "../dom.js";
import { count, number, percent, words } from "../format.js";
import { newest, runName } from "../lineage.js";
import { link, remember } from "../route.js";
import { episodeReader, verdict } from "./episode.js";

const FILTERS = [
  "source",
  "task",
  "min_step",
  "max_step",
  "min_reward",
  "max_reward",
  "success",
  "stop_reason",
  "tool",
  "text",
];
const ORDERS = ["latest", "earliest", "highest_reward", "lowest_reward", "longest"];

export default async function (main, state, leaving) {
  const runs = await get("runs", {}, leaving);
  const played = runs.filter((run) => run.has_episodes);
  if (!played.length) {
    fill(
      main,
      empty(
        "No episodes yet",
        "GRPO, held-out evaluation, ",
        h("code", "tooltune rollout"),
        " and ",
        h("code", "tooltune eval run"),
        " write them.",
      ),
    );
    return;
  }
  remember(state, { run: state.run ?? newest(played).id });
  const { element, list, reader } = browser(leaving);
  element.classList.toggle("reading", Boolean(state.file));
  const read = episodeReader(reader, runs, state, leaving);
  const open = (episode) => (remember(state, { file: episode.file, line: episode.line }), read());
  let changes = 0;
  const change = (changed) => {
    changes += 1;
    remember(state, { offset: null, file: null, line: null, ...changed });
    element.classList.remove("reading");
    list.scrollTop = 0;
    refresh();
  };
  const { bar, drawChoices } = filterBar(played, state, change);
  fill(main, bar, element);

  const drawList = whenChanged((found, offset) => {
    const item = (episode) => entry(episode, episode.file === state.file && episode.line === Number(state.line), open);
    const none =
      found.indexed === 1 &&
      !found.total &&
      empty("No episode matches", h("a", { href: link("episodes", { run: state.run }) }, "Clear the filters"));
    fill(
      list,
      totals(found),
      none,
      found.episodes.map(item),
      pager(offset, found.total, (to) => change({ offset: to })),
    );
  });
  const refresh = keepFresh(async (signal) => {
    const asked = Object.fromEntries(["run", "order", "offset", ...FILTERS].map((key) => [key, state[key]]));
    const found = await get("episodes", { ...asked, limit: PAGE }, signal);
    if (!state.file && found.episodes.length) open(found.episodes[0]);
    if (!state.file) fill(reader);
    drawList(found, Number(state.offset ?? 0), changes);
    drawChoices(found.choices);
    return found.indexed < 1 ? 10 : 3000;
  }, leaving);
}

function filterBar(runs, state, change) {
  const choice = (key, label, options = []) => select(label, options, state[key], (value) => change({ [key]: value }));
  const input = (key, label, attributes) => {
    let timer;
    const oninput = ({ target }) => {
      clearTimeout(timer);
      if (target.validity.valid) timer = setTimeout(() => target.isConnected && change({ [key]: target.value }), 200);
    };
    return h("input", { "aria-label": label, value: state[key], oninput, ...attributes });
  };
  const between = (name, limits) => [
    input(`min_${name}`, `Lowest ${name}`, { type: "number", placeholder: "from", ...limits }),
    input(`max_${name}`, `Highest ${name}`, { type: "number", placeholder: "to", ...limits }),
  ];
  const selects = {
    source: choice("source", "Source"),
    stop_reason: choice("stop_reason", "Stop reason"),
    tool: choice("tool", "Tool"),
  };
  const switchRun = (run) => (location.hash = link("episodes", { run }));
  const bar = h(
    "div.filters",
    field(
      "Run",
      select(
        "Run",
        runs.map((run) => [run.id, runName(run)]),
        state.run,
        switchRun,
      ),
    ),
    field("Source", selects.source),
    field("Step", between("step", { min: 0 })),
    field("Reward", between("reward", { step: "any" })),
    field(
      "Outcome",
      choice("success", "Outcome", [
        ["", "any"],
        ["true", "passed"],
        ["false", "failed"],
      ]),
    ),
    field("Stop reason", selects.stop_reason),
    field("Tool", selects.tool),
    field(
      "Order",
      choice(
        "order",
        "Order",
        ORDERS.map((order) => [order, words(order)]),
      ),
    ),
    field("Text", input("text", "Text", { type: "search", minlength: 3, placeholder: "Three characters or more" })),
  );
  const drawChoices = whenChanged((choices) => {
    for (const [key, element] of Object.entries(selects))
      setOptions(element, [["", "any"], ...choices[key]], state[key]);
  });
  return { bar, drawChoices };
}

function totals(found) {
  const figures = [
    found.success_rate !== null && ` · ${percent(found.success_rate)} passed`,
    found.mean_reward !== null && ` · mean reward ${number(found.mean_reward)}`,
  ];
  const unreadable = Object.entries(found.unreadable).map(([file, lines]) => `${count(lines, "line")} of ${file}`);
  return h(
    "div.totals",
    note(h("b", count(found.total, "episode")), figures),
    found.indexed < 1 && [
      note(`Indexing: ${Math.floor(found.indexed * 100)}% so far`),
      h("progress", { value: found.indexed }),
    ],
    unreadable.length > 0 &&
      warning(
        `Not readable as episodes: ${unreadable.slice(0, 3).join(", ")}${unreadable.length > 3 ? ", and more" : ""}.`,
      ),
  );
}

function entry(episode, isOpen, open) {
  const facts = [episode.source, episode.step !== null && `step ${episode.step}`, count(episode.turns, "turn")];
  return h(
    "button.item",
    { "aria-current": isOpen && "true", onclick: () => open(episode) },
    h("span.title", episode.request || episode.task_id),
    verdict(episode),
    h("span.answer", episode.answer),
    h(
      "span.facts",
      facts.filter(Boolean).join(" · "),
      episode.stop_reason !== "finished" && badge(words(episode.stop_reason), "warn"),
      episode.rollbacks > 0 && badge(count(episode.rollbacks, "rollback"), "warn"),
    ),
  );
}
