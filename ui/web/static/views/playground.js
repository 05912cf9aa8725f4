import { get, keepFresh, report, send, stream } from "../api.js";
import { badge, empty, field, note, select, setOptions, warning } from "../controls.js";
import { conversation, message } from "../conversation.js";
import { fill, h } from "../dom.js";
import { ago, words } from "../format.js";
import { link, remember } from "../route.js";
import { composer } from "./composer.js";
import { LiveEpisode } from "./live.js";

const STATUSES = { waiting: "Waiting for its turn…", loading: "Loading the model…", playing: "Working…" };

export default async function (main, state, leaving) {
  const agents = (await get("agents", {}, leaving)).filter((agent) => agent.playable);
  const [list, head, thread] = [h("div.list"), h("header.filters"), h("div.thread")];
  const path = () => `conversations/${state.id}`;
  const choice = { agent: agents.at(-1)?.id, adapter: null };
  const box = composer(submit, () => send("POST", `${path()}/cancel`));
  const pane = h("section.chat", head, thread, box.element);
  fill(
    main,
    h(
      "div.split.playground",
      h("aside", h("a.button", { href: link("playground", { new: Date.now() }) }, "New conversation"), list),
      pane,
    ),
  );

  async function submit(form) {
    report(null);
    if (!state.id) remember(state, { new: null, id: (await send("POST", "conversations", choice)).id });
    await send("POST", `${path()}/messages`, form).finally(() => show());
  }

  async function showList(signal) {
    const entry = (one) =>
      h(
        "a.item",
        { href: link("playground", { id: one.id }), "aria-current": one.id === state.id && "true" },
        h("span.title", one.title),
        h("span.facts", `${one.agent} · ${ago(one.updated)}`),
      );
    fill(list, (await get("conversations", {}, signal)).map(entry));
  }

  const show = keepFresh(async (signal) => {
    await showList(signal);
    if (!state.id) {
      fill(head, agents.length > 0 && pickers(agents, choice));
      fill(
        thread,
        agents.length ? empty("Give the agent a task", "It has the tools and the harness of its recipe.") : noAgents(),
      );
      box.element.hidden = !agents.length;
      return Infinity;
    }
    const held = await get(path(), {}, signal);
    fill(head, heading(held, path()));
    fill(thread, held.exchanges.slice(0, held.playing ? -1 : undefined).map(exchange));
    thread.scrollTop = thread.scrollHeight;
    box.setBusy(held.playing);
    if (!held.playing) return Infinity;
    await follow(thread, held.exchanges.at(-1), stream(`${path()}/events`, signal));
    return 0;
  }, leaving);
}

const noAgents = () =>
  empty(
    "No agent to talk to",
    "Train one, or name one when you start the page: ",
    h("code", "tooltune ui --agent recipe.yaml"),
  );

function pickers(agents, choice) {
  const adapters = select("Adapter", [], "", (adapter) => (choice.adapter = adapter || null));
  const about = note();
  const pick = (id) => {
    const agent = agents.find((one) => one.id === id);
    Object.assign(choice, { agent: id, adapter: null });
    setOptions(adapters, [["", "the agent's own"], ["none", "none: the base model"], ...agent.adapters]);
    fill(about, `${agent.model}, ${agent.dialect} dialect`);
  };
  pick(choice.agent);
  return [
    field(
      "Agent",
      select(
        "Agent",
        agents.map((agent) => agent.id),
        choice.agent,
        pick,
      ),
    ),
    field("Adapter", adapters),
    about,
  ];
}

function heading(held, path) {
  const saved = h("p.note.saved", { role: "status" });
  const save = async () => fill(saved, "Saved to ", h("code", (await send("POST", `${path}/save`)).file));
  const remove = async () => {
    if (!confirm("Delete this conversation?")) return;
    await send("DELETE", path);
    location.hash = link("playground");
  };
  const canSave = !held.playing && held.exchanges.findLast((one) => one.remembered)?.outcome === "finished";
  return [
    h(
      "div.row.grow",
      h("h1", held.agent),
      held.adapter && badge(held.adapter === "none" ? "base model" : held.adapter),
    ),
    h("button", { onclick: save, disabled: !canSave }, "Save as trajectory"),
    h("button", { onclick: remove, disabled: held.playing }, "Delete"),
    saved,
  ];
}

function request({ text, files }) {
  const element = message({ role: "user", content: text });
  if (files.length)
    element.append(
      h(
        "div.row",
        files.map((name) => badge(name)),
      ),
    );
  return element;
}

function exchange(one) {
  const forgotten = one.remembered ? "" : " The agent will not remember this request.";
  return h(
    "div.conversation",
    one.tools_restarted && note("The tools started afresh here. Earlier files and variables are gone."),
    request(one),
    one.episode && conversation(one.episode, { from: one.episode.opening_length }),
    one.outcome !== "finished" && warning(one.error ?? `Stopped: ${words(one.outcome)}.`, forgotten),
  );
}

async function follow(thread, asked, batches) {
  const [live, body, status] = [new LiveEpisode(), h("div"), h("p.note.status", { role: "status" })];
  thread.append(h("div.conversation", request(asked), body, status));
  for await (const events of batches) {
    const atEnd = thread.scrollHeight - thread.scrollTop - thread.clientHeight < 160;
    events.forEach((event) => live.add(event));
    fill(body, conversation(live.row, { open: true }));
    fill(status, STATUSES[live.status]);
    if (atEnd) thread.scrollTop = thread.scrollHeight;
  }
}
