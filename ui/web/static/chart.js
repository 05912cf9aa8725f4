// A line chart. A line is {name, colour, points: [{x, step, y}], from}, where `from` is the point that it grew out of.
import { fill, h, svg } from "./dom.js";
import { number } from "./format.js";

const HEIGHT = 220;
const MARGIN = { left: 48, right: 14, top: 10, bottom: 24 };

export function chart(title, lines, { action, ...scale }) {
  const plot = h("div.plot");
  const draw = () => plot.clientWidth && fill(plot, drawing(plot.clientWidth, title, lines, scale));
  if (lines.length) new ResizeObserver(draw).observe(plot);
  else fill(plot, h("p.note", "The chosen runs have not logged this."));
  const latest = lines.map((line) =>
    h(
      "span",
      { style: { "--colour": line.colour } },
      h("i.swatch"),
      line.name,
      h("b", scale.format(line.points.at(-1).y)),
    ),
  );
  return h("figure.card.chart", h("figcaption", h("h2", title), action), plot, h("div.legend", latest));
}

function drawing(width, title, lines, { format, range = [], firstStep, lastStep }) {
  const values = lines
    .flatMap((line) => line.points.map((point) => point.y))
    .filter(Number.isFinite)
    .concat(range);
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
  const margin = range.length ? 0 : 0.06 * (most - least || Math.abs(most) || 1);
  const [low, high] = [least - margin, most + margin];
  const levels = ticks(low, high, 5);
  const end = Math.max(firstStep + 1, lastStep);
  const x = (step) => MARGIN.left + ((step - firstStep) / (end - firstStep)) * (width - MARGIN.left - MARGIN.right);
  const share = (value) => (Number.isFinite(value) ? (value - low) / (high - low) : 1);
  const y = (value) => HEIGHT - MARGIN.bottom - share(value) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  const steps = ticks(firstStep, end, width / 90).filter(Number.isInteger);
  const axes = [
    levels.map((level) => [
      svg("line.grid", { x1: MARGIN.left, x2: x(end), y1: y(level), y2: y(level) }),
      svg("text", { x: MARGIN.left - 8, y: y(level) + 4, "text-anchor": "end" }, format(level)),
    ]),
    steps.map((step) => svg("text", { x: x(step), y: HEIGHT - 6, "text-anchor": "middle" }, number(step))),
  ];
  const cursor = svg("line.cursor", { y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom, visibility: "hidden" });
  const tip = h("div.tip", { hidden: true });
  const onpointermove = (event) => {
    const pointer = event.clientX - event.currentTarget.getBoundingClientRect().left;
    const points = lines.flatMap((line) => line.points.map((point) => [line, point]));
    const nearest = points.reduce((a, b) => (Math.abs(x(b[1].x) - pointer) < Math.abs(x(a[1].x) - pointer) ? b : a));
    const at = x(nearest[1].x);
    const row = ([line, point]) =>
      h(
        "div",
        { style: { "--colour": line.colour } },
        h("i.swatch"),
        `${line.name}, step ${point.step}`,
        h("b", format(point.y)),
      );
    fill(tip, points.filter(([, point]) => point.x === nearest[1].x).map(row)).hidden = false;
    tip.style.left = `${Math.max(0, at > width / 2 ? at - tip.offsetWidth - 10 : at + 10)}px`;
    Object.entries({ x1: at, x2: at, visibility: "visible" }).forEach((pair) => cursor.setAttribute(...pair));
  };
  const onpointerleave = () => {
    tip.hidden = true;
    cursor.setAttribute("visibility", "hidden");
  };
  const attributes = {
    width,
    height: HEIGHT,
    role: "img",
    "aria-label": `${title} by step`,
    onpointermove,
    onpointerleave,
  };
  return [
    svg(
      "svg",
      attributes,
      axes,
      cursor,
      lines.map((line) => trace(line, x, y)),
    ),
    tip,
  ];
}

// A value that is not finite breaks the line, and is marked at the top.
function trace({ colour, points, from }, x, y) {
  const place = (point) => `${x(point.x).toFixed(1)},${y(point.y).toFixed(1)}`;
  const isFinite = (point) => Number.isFinite(point?.y);
  const path = points.map((point, index) =>
    isFinite(point) ? (isFinite(points[index - 1]) ? "L" : "M") + place(point) : "",
  );
  const dot = (point) => svg("circle", { cx: x(point.x), cy: y(point.y), r: 3.5 });
  const cross = (point) => svg("text.broken", { x: x(point.x), y: y(point.y) + 5, "text-anchor": "middle" }, "×");
  return svg(
    "g",
    { style: { "--colour": colour } },
    isFinite(from) && svg("path.link", { d: `M${place(from)}L${place(points[0])}` }),
    svg("path", { d: path.join("") }),
    points.length <= 24 && points.filter(isFinite).map(dot),
    points
      .filter((point) => !isFinite(point))
      .slice(0, 200)
      .map(cross),
  );
}

function ticks(low, high, wanted) {
  const rough = Math.max((high - low) / wanted, Math.abs(high) * 1e-9);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 2.5, 5, 10].find((multiple) => multiple * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}
