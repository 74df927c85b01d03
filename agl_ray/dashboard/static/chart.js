// A line chart. The pointer or the arrow keys read it, and a click or Enter opens the step.

import { h, interval, number, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [520, 220, 56, 14, 10, 24];
export const colour = (index) => `var(--series-${index % 6})`;

function ticks(low, high, smallest = 0) {
  const rough = (high - low) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(smallest, [1, 2, 5, 10].find((times) => times * power >= rough) * power);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap + 1e-9) - first + 1 }, (_, index) => (first + index) * gap + 0);
}

function range(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return high - low > 1e-9 * Math.abs(high) ? [low, high] : [low - (low > 0 ? Math.min(low, 1) : 0), high + 1];
}

// `lines` are { label, points: [[step, value]], colour, dashed }, and perhaps with `bars`: [[step, low, high]].
export function chart(title, lines, open) {
  lines = lines.filter((line) => line.points?.length);
  if (!lines.length) return null;
  const points = lines.flatMap((line) => line.points);
  const steps = [...new Set(points.map(([step]) => step))].sort((a, b) => a - b);
  const [first, last] = range(steps);
  const [low, high] = range([0, ...points.map(([, value]) => value), ...lines.flatMap((line) => line.bars ?? []).flatMap(([, ...ends]) => ends)]);
  const x = (step) => LEFT + ((step - first) / (last - first)) * (WIDTH - LEFT - RIGHT);
  const y = (value) => TOP + ((high - value) / (high - low)) * (HEIGHT - TOP - BOTTOM);

  const cursor = svg("line", { class: "cursor", y1: TOP, y2: HEIGHT - BOTTOM });
  const legend = h("p", { class: "legend", "aria-live": "polite" });
  let place;
  function read(index) {
    place = Math.max(0, Math.min(steps.length - 1, index));
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(steps[place]));
    const keys = lines.map((line) => {
      const key = h("i", { class: line.dashed ? "dashed" : null, style: { color: line.colour } });
      const point = line.points.findLast(([step]) => step <= steps[place]) ?? line.points[0];
      const bar = line.bars?.find(([step]) => step === point[0]);
      const elsewhere = point[0] !== steps[place] && ` at step ${point[0]}`;
      return h("span", {}, key, `${line.label} ${number(point[1])}`, bar && ` ${interval(bar.slice(1))}`, elsewhere);
    });
    legend.replaceChildren(h("b", {}, `step ${steps[place]}`), ...keys);
  }
  function point(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const distances = steps.map((step) => Math.abs(x(step) - ((event.clientX - box.left) / box.width) * WIDTH));
    read(distances.indexOf(Math.min(...distances)));
  }
  function press(event) {
    const to = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: steps.length }[event.key];
    if (event.key === "Enter") open(steps[place]);
    if (to === undefined || event.altKey) return;
    event.preventDefault();
    read(to);
  }
  read(steps.length);

  const plot = svg(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      tabindex: 0,
      role: "img",
      "aria-label": `${title}, by step. The arrow keys read it, and Enter opens the step's rollouts.`,
      onpointermove: point,
      onkeydown: press,
      onclick: (event) => {
        point(event); // a finger does not move there first
        open(steps[place]);
      },
    },
    ticks(low, high).map((value) => [
      svg("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, number(value)),
    ]),
    ticks(first, last, 1).map((step) => svg("text", { x: x(step), y: HEIGHT - 6, "text-anchor": "middle" }, number(step))),
    cursor,
    // Each line is thinner than the one under it, so that equal curves all show.
    lines.map(({ points: own, bars, colour: color, dashed }) => {
      const above = lines.filter((other) => !other.dashed === !dashed).reverse().findIndex((other) => other.points === own);
      const extra = Math.min(above, 3) * 2;
      const path = own.map(([step, value]) => `${x(step)},${y(value)}`).join(" ");
      return svg(
        "g",
        { style: { color } },
        bars?.map(([step, low, high]) => svg("line", { class: "error-bar", x1: x(step), x2: x(step), y1: y(low), y2: y(high) })),
        svg("polyline", { class: dashed ? "dashed" : null, points: path, "stroke-width": 2 + extra }),
        own.length <= 40 && own.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 3 + extra })),
      );
    }),
  );
  return h("figure", {}, h("figcaption", {}, title), plot, legend);
}
