// One episode: alone, beside the rest of its group, or beside the same task at another point of training.
import { get, keepFresh } from "../api.js";
import { badge, empty, figure, note, select, tabs, warning } from "../controls.js";
import { conversation, message } from "../conversation.js";
import { fill, h } from "../dom.js";
import { count, number, signed, text, words } from "../format.js";
import { lineage, runName } from "../lineage.js";
import { remember } from "../route.js";

const TABS = [
  ["", "Conversation"],
  ["group", "Group"],
  ["task", "Before and after"],
];
const LARGEST_GROUP = 64;

export function verdict({ success, reward }) {
  if (success === true || success === false)
    return badge(`${success ? "✓" : "✗"} ${number(reward)}`, success ? "good" : "bad");
  return badge(typeof reward === "number" ? number(reward) : "not graded");
}

// Returns the function that shows the episode which `state` names.
export function episodeReader(reader, runs, state, leaving) {
  const read = keepFresh(async (signal) => {
    if (!state.file) return Infinity;
    const row = await get("episode", { run: state.run, file: state.file, line: state.line }, signal);
    const draw = { group, task: beforeAndAfter }[state.tab] ?? alone;
    const body = await draw(
      row,
      runs.find((run) => run.id === state.run),
      runs,
      signal,
    );
    const place = `${row.source}${row.step === undefined ? "" : `, step ${row.step}`} · ${state.file}, line ${state.line}`;
    const choose = (tab) => (remember(state, { tab }), read());
    fill(
      reader,
      h("header", h("div", h("h1", text(row.task_id ?? "Episode")), note(place)), tabs(TABS, state.tab ?? "", choose)),
      body,
    );
    reader.parentElement.scrollTop = 0;
    return Infinity;
  }, leaving);
  return read;
}

function alone(row) {
  const figures = [
    figure("reward", verdict(row)),
    typeof row.advantage === "number" && figure("advantage", signed(row.advantage)),
    Object.entries(row.rewards ?? {}).map(([name, value]) => figure(words(name), number(value))),
    row.stop_reason && figure("stop reason", words(row.stop_reason)),
    row.failure && figure("cause", words(row.failure)),
    ["turns", "completion_tokens", "seconds"].map((name) => name in row && figure(words(name), number(row[name]))),
  ];
  const expected = row.expected && note("Expected: ", h("code", text(row.expected)));
  return h(
    "div.stack.narrow",
    h("div.figures", figures),
    row.outage && warning(text(row.outage)),
    conversation(row),
    expected,
  );
}

async function listAll(parameters, signal) {
  for (;;) {
    const found = await get("episodes", parameters, signal);
    if (found.indexed === 1) return found;
  }
}

const rowOf = (run, { file, line }, signal) => get("episode", { run: run.id, file, line }, signal);
const opening = (row) => row.opening_length ?? 0;
const request = (row) => row.messages.slice(0, opening(row)).findLast((one) => one.role === "user");

async function group(row, run, _, signal) {
  const step = { min_step: row.step, max_step: row.step };
  const asked = {
    run: run.id,
    source: row.source,
    task: row.task_id,
    ...step,
    order: "highest_reward",
    limit: LARGEST_GROUP,
  };
  const found = await listAll(asked, signal);
  const rows = await Promise.all(found.episodes.map((episode) => rowOf(run, episode, signal)));
  const largest = Math.max(...rows.map((one) => Math.abs(one.advantage ?? 0)));
  const flat = rows.length > 1 && rows.every((one) => one.advantage === 0);
  const summary = [
    `${count(found.total, "attempt")} at this task, the best first. Mean reward ${number(found.mean_reward)}.`,
    found.total > rows.length && ` The first ${rows.length} are shown.`,
    flat && " No attempt has an advantage, so the group teaches nothing.",
  ];
  const card = (one) =>
    h(
      "article.card.attempt",
      h("header", verdict(one), stopBadge(one), advantage(one.advantage, largest)),
      conversation(one, { from: opening(one) }),
    );
  return h("div.stack", request(row) && message(request(row)), note(summary), h("div.group", rows.map(card)));
}

const stopBadge = (row) => row.stop_reason && row.stop_reason !== "finished" && badge(words(row.stop_reason), "warn");

function advantage(value, largest) {
  if (typeof value !== "number") return null;
  const bar = h(`i.${value < 0 ? "bad" : "good"}`, { style: { "--share": Math.abs(value) / (largest || 1) } });
  return h("span.advantage", "advantage ", h("b", signed(value)), h("span.bar", bar));
}

// A task's id means the same through one line of training, and among the evaluations of one folder.
function related(runs, run) {
  const folder = (one) => one.id.slice(0, one.id.lastIndexOf("/") + 1);
  const siblings = runs.filter((other) => other.kind === run.kind && folder(other) === folder(run));
  if (run.kind === "eval") return siblings.sort((a, b) => a.start_step - b.start_step || a.updated - b.updated);
  return runs.filter((other) => lineage(runs, run).includes(other) || lineage(runs, other).includes(run));
}

async function beforeAndAfter(row, run, runs, signal) {
  const attempts = [];
  for (const other of related(runs, run).filter((one) => one.has_episodes)) {
    const found = await listAll({ run: other.id, task: row.task_id, order: "earliest", limit: 1000 }, signal);
    attempts.push(...found.episodes.map((episode) => ({ ...episode, run: other })));
  }
  const moment = (one) => `${runName(one.run)} · ${one.source}${one.step === null ? "" : ` · step ${one.step}`}`;
  if (new Set(attempts.map(moment)).size < 2) {
    return empty(
      "This task was played at one point only",
      "Held-out tasks are played after each stage, and with eval_on_start or eval_steps within it.",
    );
  }
  const label = (one) => `${moment(one)}${one.sample ? ` · sample ${one.sample}` : ""} · reward ${number(one.reward)}`;
  const options = attempts.map((one, index) => [String(index), label(one)]);
  const column = async (title, first) => {
    const [head, body] = [h("span.row"), h("div")];
    const show = async (index) => {
      const shown = await rowOf(attempts[index].run, attempts[index], signal);
      fill(head, stopBadge(shown), verdict(shown));
      fill(body, conversation(shown));
    };
    await show(first);
    return h(
      "article.card.attempt",
      h("header", h("h2", title), head),
      select(title, options, String(first), show),
      body,
    );
  };
  const last = attempts.findIndex((one) => moment(one) === moment(attempts.at(-1)));
  return h("div.columns", await Promise.all([column("Before", 0), column("After", last)]));
}
