// Draws an OpenAI chat row as a conversation, with its rollbacks and side conversations where they happened.
import { badge, fold } from "./controls.js";
import { h } from "./dom.js";
import { count, text, words } from "./format.js";

// `from` leaves out the messages before that index, and the tools with them.
export function conversation(row, { from = 0, open = false } = {}) {
  const sides = row.side_conversations ?? [];
  const unplaced = sides.filter((side) => !side.parent).map((side) => sideConversation(side, sides, open));
  return h("div.conversation", !from && toolList(row.tools), turns(row, "main", sides, from, open), unplaced);
}

function turns(row, id, sides, from, open) {
  const before = (position) => [
    (row.rollbacks ?? []).filter((one) => one.position === position).map(rollback),
    sides
      .filter((one) => one.parent === id && one.position === position)
      .map((one) => sideConversation(one, sides, open)),
  ];
  const messages = row.messages.slice(from).map((one, index) => [before(from + index), message(one)]);
  return [messages, before(row.messages.length), row.writing && turn("assistant.writing", "Agent", prose(row.writing))];
}

export function message(one) {
  if (one.role === "system")
    return h(
      "div.turn.system",
      fold("System prompt", () => prose(one.content)),
    );
  if (one.role === "user") return turn("user", "User", prose(one.content));
  if (one.role === "tool") {
    const label = [one.is_error ? "Error" : "Result", one.name && h("code", text(one.name))];
    return turn(one.is_error ? "result.failed" : "result", label, h("pre", text(one.content ?? "") || "(empty)"));
  }
  return turn("assistant", ["Agent", one.weight === 0 && badge("not trained")], reply(one));
}

const turn = (kind, label, ...body) => h(`div.turn.${kind}`, h("div.speaker", label), body);
const prose = (content) => h("div.prose", text(content ?? ""));

function reply(one) {
  const parts = [
    one.reasoning_content &&
      h(
        "div.thinking",
        fold("Thinking", () => prose(one.reasoning_content), true),
      ),
    one.content && prose(one.content),
    ...(one.tool_calls ?? []).map(call),
  ].filter(Boolean);
  return parts.length ? parts : h("p.note", "(empty)");
}

function call(one) {
  const { name, arguments: given } = one.function ?? one;
  return h("div.call", h("span.name", text(name)), Object.entries(parsed(given)).map(argument));
}

// Text of one line keeps its quotes, since "5" for 5 is a common mistake.
function argument([key, value]) {
  const isBlock = typeof value === "string" && value.includes("\n");
  const shown = typeof value === "string" && !isBlock ? `"${value}"` : text(value);
  return h(isBlock ? "div.argument.block" : "div.argument", h("span", key), h("pre", shown));
}

function parsed(given) {
  // Large integers and 1.0 are shown as they were written.
  const exact = (_, value, { source } = {}) =>
    typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(source) : value;
  try {
    return Object(typeof given === "string" ? JSON.parse(given, exact) : given);
  } catch {
    return { arguments: given };
  }
}

function rollback(one) {
  return turn(
    "withdrawn",
    ["Rolled back", badge(words(one.reason), "warn")],
    reply(one.message),
    h("p.note", text(one.detail)),
  );
}

function sideConversation(side, sides, open) {
  const stopped = side.stop_reason && side.stop_reason !== "finished" && badge(words(side.stop_reason), "warn");
  const model = side.model && badge(text(side.model));
  const summary = [
    h("b", text(side.agent)),
    ` ${words(side.kind).replace("sub agent", "sub-agent")}, ${count(side.messages.length, "message")} `,
    model,
    stopped,
  ];
  const others = sides.filter((other) => other !== side);
  const draw = () => h("div.conversation", toolList(side.tools), turns(side, side.id, others, 0, open));
  return h("div.turn.side", fold(summary, draw, open));
}

function toolList(tools) {
  if (!tools?.length) return null;
  const described = tools.map((tool) => tool.function ?? tool);
  const entry = (tool) =>
    fold([h("code", text(tool.name)), " ", text(tool.description ?? "")], () =>
      h("pre", JSON.stringify(tool.parameters, null, 2)),
    );
  return h(
    "div.turn.system",
    fold(count(tools.length, "tool"), () => h("div.tools", described.map(entry))),
  );
}
