import { get, keepFresh } from "../api.js";
import {
  PAGE,
  badge,
  browser,
  empty,
  field,
  figure,
  note,
  pager,
  select,
  setOptions,
  tabs,
  warning,
} from "../controls.js";
import { conversation } from "../conversation.js";
import { fill, h } from "../dom.js";
import { count, number, words } from "../format.js";
import { link, remember } from "../route.js";

const TABS = [
  ["", "As trained"],
  ["conversation", "Conversation"],
];

export default async function (main, state, leaving) {
  const [datasets, offered] = await Promise.all([get("datasets", {}, leaving), get("agents", {}, leaving)]);
  if (!datasets.length) {
    fill(
      main,
      empty("No data sets here", "Name one when you start the page: ", h("code", "tooltune ui --data train.jsonl")),
    );
    return;
  }
  const agents = offered.filter((agent) => agent.has_tokenizer);
  const dataset = state.dataset ?? datasets[0];
  const owner = agents.find((agent) => dataset === `${agent.id}/dataset.jsonl`) ?? agents[0];
  remember(state, { dataset, agent: state.agent ?? owner?.id ?? "none" });
  const asked = { dataset, agent: state.agent === "none" ? null : state.agent };
  const go = (changes) => (location.hash = link("data", changes));
  const { element, list, reader } = browser(leaving);
  const summary = h("div.figures", note("Reading the data set…"));
  const change = (changes) => (remember(state, { offset: null, position: null, ...changes }), showRows());
  const problems = select("Rows", [["", "all"]], state.problem, (problem) => change({ problem }));
  const tokenizers = agents.map((agent) => [
    agent.id,
    `${agent.id} (${agent.model.split("/").at(-1)}, ${agent.dialect})`,
  ]);
  const bar = h(
    "div.filters",
    field(
      "Data set",
      select(
        "Data set",
        datasets.map((id) => [id, id.length > 36 ? `…${id.slice(-35)}` : id]),
        dataset,
        (chosen) => go({ dataset: chosen }),
      ),
    ),
    field(
      "Tokenizer and dialect",
      select("Tokenizer", [["none", "none"], ...tokenizers], state.agent, (agent) => go({ ...state, agent })),
    ),
    field("Rows", problems),
    summary,
  );
  fill(main, bar, element);

  const report = await get("dataset", asked, leaving).finally(() => fill(summary));
  fill(summary, figures(report));
  const kinds = Object.entries(report.problem_counts).map(([kind, total]) => [
    kind,
    `${words(kind)} (${number(total)})`,
  ]);
  setOptions(problems, [["", "all"], ["any", "with any problem"], ...kinds], state.problem);

  let opened;
  const showRow = keepFresh(async (signal) => {
    const row = opened;
    if (!row) return Infinity;
    const detail = await get("dataset/row", { ...asked, position: row.position }, signal);
    const tab = asked.agent ? (state.tab ?? "") : "conversation";
    const chooser = asked.agent && tabs(TABS, tab, (name) => (remember(state, { tab: name }), showRow()));
    const found = new Set([...row.problems.map((problem) => problem.message), detail.error].filter(Boolean));
    const body = tab || !detail.segments.length ? conversations(detail) : segments(detail);
    const header = h("header", h("div", h("h1", `Row ${row.row}`), note(row.file)), chooser);
    fill(
      reader,
      header,
      h(
        "div.stack",
        [...found].map((message) => warning(message)),
        body,
      ),
    );
    return Infinity;
  }, leaving);
  const open = (row) => ((opened = row), remember(state, { position: row.position }), showRow());

  const showRows = keepFresh(async (signal) => {
    const offset = Number(state.offset ?? 0);
    const page = await get("dataset/rows", { ...asked, problem: state.problem, offset, limit: PAGE }, signal);
    const first = page.rows.find((row) => row.position === Number(state.position)) ?? page.rows[0];
    const capped =
      state.problem && Object.values(report.problem_counts).reduce((a, b) => a + b, 0) > report.problems.length;
    const head = h(
      "div.totals",
      note(h("b", count(page.total, "row")), capped && " · only the first 1,000 problems of a kind are listed"),
    );
    fill(
      list,
      head,
      page.rows.map((row) => entry(row, row === first, open)),
      pager(offset, page.total, (to) => change({ offset: to })),
    );
    list.scrollTop = 0;
    if (first) open(first);
    else fill(reader, empty("No such rows", "Nothing was found wrong here."));
    return Infinity;
  }, leaving);
}

function figures(report) {
  const problems = Object.values(report.problem_counts).reduce((a, b) => a + b, 0);
  const most = Math.max(...report.histogram.map((bin) => bin.rows));
  const bar = (bin) =>
    h("i", { style: { "--share": bin.rows / most }, title: `${bin.low} to ${bin.high}: ${count(bin.rows, "row")}` });
  return [
    figure("valid rows", `${number(report.valid)} of ${number(report.rows)}`),
    figure("problems", badge(number(problems), problems ? "warn" : "good")),
    figure("tool calls", number(report.tool_calls)),
    report.histogram.length > 0 && [
      figure(
        `${number(report.lengths.min)} to ${number(report.lengths.max)} ${report.unit}`,
        h("span.histogram", report.histogram.map(bar)),
      ),
      figure(`sharing in steps of ${report.tree.batch_size}`, `${report.tree.ratio.toFixed(1)}×`),
    ],
  ];
}

function entry(row, isOpen, open) {
  const kinds = [...new Set(row.problems.map((problem) => problem.kind))];
  return h(
    "button.item",
    { "aria-current": isOpen && "true", onclick: () => open(row) },
    h("span.title", row.request || "(no request)"),
    h("span.note", String(row.row)),
    kinds.length > 0 &&
      h(
        "span.facts",
        kinds.map((kind) => badge(words(kind), kind === "unreadable" ? "bad" : "warn")),
      ),
  );
}

const sideBadge = (side) => side && badge(side, side === "chosen" ? "good" : "bad");

function conversations(detail) {
  const column = (row) => h("div.stack.narrow", row.side && h("div", sideBadge(row.side)), conversation(row));
  return h("div.columns", detail.conversations.map(column));
}

// The middle of a long untrained stretch is folded away, or a system prompt would fill the screen.
function context(part) {
  const lines = part.split(/(?<=\n)/);
  if (lines.length < 16) return part;
  const middle = lines.slice(4, -6);
  const onclick = () => more.replaceWith(middle.join(""));
  const more = h("button.more", { onclick }, `Show ${count(middle.length, "more line")}`);
  return [lines.slice(0, 4).join(""), more, lines.slice(-6).join("")];
}

function segments(detail) {
  const card = (segment) =>
    h(
      "div.card.attempt",
      h(
        "header",
        sideBadge(segment.side),
        note(`${count(segment.tokens, "token")}. Only the `, h("mark", "coloured"), " ones are trained."),
      ),
      h(
        "pre.tokens",
        segment.parts.map(([part, isTrained]) => (isTrained ? h("mark", part) : context(part))),
      ),
    );
  return h(detail.segments[0].side ? "div.columns" : "div.stack", detail.segments.map(card));
}
