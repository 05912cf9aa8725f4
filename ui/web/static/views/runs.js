import { get, keepFresh } from "../api.js";
import { chart } from "../chart.js";
import { badge, empty, fold, select, setOptions, warning } from "../controls.js";
import { fill, h, whenChanged } from "../dom.js";
import { ago, count, number, percent } from "../format.js";
import { lineage, newest, runName } from "../lineage.js";
import { link, remember } from "../route.js";

const TITLES = {
  eval_success: "Held-out success",
  eval_next_call_accuracy: "Held-out next-call accuracy",
  loss: "Loss",
  eval_loss: "Held-out loss",
  reward: "Reward",
  completion_tokens: "Tokens written per episode",
};
const SHARES = ["eval_success", "eval_next_call_accuracy", "success"];
const COLOURS = 8;
const QUIET_SECONDS = 180;

export default async function (main, state, leaving) {
  let runs = await get("runs", {}, leaving);
  const details = new Map();
  const [list, charts, files, alerts] = [h("div.runs"), h("div.charts"), h("div.stack"), h("div.stack")];
  const listed = (key) => JSON.parse(state[key] ?? "[]");
  const change = (changes) => (remember(state, changes), refresh());
  const adding = select("Add a chart", [], "", (name) =>
    change({ metrics: JSON.stringify([...listed("metrics"), name]) }),
  );
  const axes = [
    ["", "Stages end to end"],
    ["own", "Each run from step 0"],
  ];
  const toolbar = h(
    "div.row",
    select("Steps", axes, state.axis, (axis) => change({ axis })),
    adding,
  );
  const layout = h("div.split", h("aside", list), h("section.stack", toolbar, alerts, charts, files));

  function chosenRuns() {
    if (state.runs) return runs.filter((run) => listed("runs").includes(run.id));
    return lineage(runs, newest(runs.filter((run) => run.steps)));
  }
  function choose(ids, isChosen) {
    const others = chosenRuns()
      .map((run) => run.id)
      .filter((id) => !ids.includes(id));
    change({ runs: JSON.stringify(isChosen ? [...others, ...ids] : others) });
  }
  const drawList = whenChanged((all, chosen) =>
    fill(
      list,
      all.map((run) => entry(run, all, chosen, choose)),
    ),
  );
  const drawFiles = whenChanged((shown) => fill(files, shown.map(runFiles)));
  const drawChoices = whenChanged((names) => setOptions(adding, [["", "Add a chart…"], ...names]));
  const drawCharts = whenChanged((chosen, added, axis) => {
    const shown = chosen.map((run, index) => ({ ...run, ...details.get(run.id), colour: colour(index) }));
    const logged = [...new Set(shown.flatMap((run) => Object.keys(run.curves)))].sort();
    const usual = Object.keys(TITLES).filter((name) => logged.includes(name));
    const remove = (name) => () => change({ metrics: JSON.stringify(added.filter((other) => other !== name)) });
    const button = (name) => h("button.quiet", { "aria-label": `Remove ${name}`, onclick: remove(name) }, "×");
    const drawn = [...new Set([...usual, ...added])].map((name) =>
      metricChart(name, shown, axis, !usual.includes(name) && button(name)),
    );
    fill(charts, drawn.length ? drawn : empty("No curves to show", "Tick a run that has logged a step."));
    fill(alerts, shown.map(brokenValues));
    drawChoices(logged.filter((name) => !usual.includes(name) && !added.includes(name)));
    drawFiles(shown.map((run) => [runName(run), run.recipe, run.summary]));
  });

  const refresh = keepFresh(async (signal) => {
    runs = await get("runs", {}, signal);
    if (!runs.length) {
      fill(
        main,
        empty("No runs here yet", "They appear as soon as they start. Try ", h("code", "tooltune quickstart"), "."),
      );
      return;
    }
    const chosen = chosenRuns();
    for (const run of chosen.filter((one) => details.get(one.id)?.updated !== one.updated)) {
      details.set(run.id, { ...(await get("run", { run: run.id }, signal)), updated: run.updated });
    }
    if (!layout.isConnected) fill(main, layout);
    drawList(
      runs.map((run) => ({ ...run, age: ago(run.updated), active: isActive(run) })),
      chosen.map((run) => run.id),
    );
    drawCharts(chosen, listed("metrics"), state.axis);
  }, leaving);
}

const colour = (index) => `var(--line-${index % COLOURS})`;
const trains = (run) => ["sft", "dpo", "grpo"].includes(run.kind);
const isActive = (run) => trains(run) && !run.finished && Date.now() / 1000 - run.updated < QUIET_SECONDS;

function entry(run, all, chosen, choose) {
  const isStage = (other) => trains(other) && (run.id === "." || other.id.startsWith(`${run.id}/`));
  const ids = (run.kind === "pipeline" ? all.filter(isStage) : [run]).map((one) => one.id);
  const checked = ids.length > 0 && ids.every((id) => chosen.includes(id));
  const box = h("input", { type: "checkbox", checked, onchange: () => choose(ids, !checked) });
  const place = chosen.indexOf(run.id);
  const facts = [
    trains(run) && count(run.steps, "step"),
    trains(run) && !run.finished && !run.active && "unfinished",
    run.age,
  ];
  return h(
    "div.run",
    { style: { "--colour": place >= 0 ? colour(place) : "var(--muted)" }, title: run.model },
    h("label", box, h("b", runName(run)), badge(run.kind), run.active && badge("active", "good")),
    run.success !== null && h("span.score", { title: "Held-out success" }, percent(run.success)),
    h("span.note", facts.filter(Boolean).join(" · ")),
    run.has_episodes && h("a", { href: link("episodes", { run: run.id }) }, "Episodes"),
  );
}

function metricChart(name, runs, axis, action) {
  const start = (run) => (axis === "own" ? 0 : run.start_step);
  const pointsOf = (run) =>
    run?.curves[name]?.steps.map((step, at) => ({ step, x: start(run) + step, y: run.curves[name].values[at] }));
  // A held-out score is one measure through all the stages, which a loss is not.
  const from = (run) =>
    axis !== "own" && name.startsWith("eval_") && SHARES.includes(name)
      ? pointsOf(runs.find((other) => other.id === run.continues))?.find((point) => point.x === start(run))
      : null;
  const having = runs.filter((run) => run.curves[name]);
  const lines = having.map((run) => ({
    name: runName(run),
    colour: run.colour,
    points: pointsOf(run),
    from: from(run),
  }));
  const scale = SHARES.includes(name) ? { format: percent, range: [0, 1] } : { format: number };
  const lastStep = Math.max(...having.map((run) => start(run) + run.steps));
  const firstStep = Math.min(...having.map((run) => start(run)));
  return chart(TITLES[name] ?? name, lines, { ...scale, firstStep, lastStep, action });
}

function brokenValues(run) {
  for (const name of ["loss", "grad_norm"]) {
    const { steps = [], values = [] } = run.curves[name] ?? {};
    const first = values.findIndex((value) => !Number.isFinite(value));
    if (first >= 0) return warning(`${runName(run)}: ${name} was ${values[first]} at step ${steps[first]}.`);
  }
  return null;
}

function runFiles([name, recipe, summary]) {
  const files = [
    ["recipe.yaml", recipe],
    ["summary.json", Object.keys(summary).length && JSON.stringify(summary, null, 2)],
  ];
  const draw = () =>
    h(
      "div.columns",
      files.filter(([, content]) => content).map(([file, content]) => h("div", h("h3", file), h("pre", content))),
    );
  return h("div.card.slim", fold([h("b", name), " recipe and summary"], draw));
}
