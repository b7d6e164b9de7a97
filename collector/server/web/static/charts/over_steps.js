// Charts over steps: lines in bands, and areas that add up.
import { amount, color, heightFor, stepAxis, stepsAt, text, valueAxis } from "./axes.js";

const MOST_DOTS = 60;
const MOST_LABELS = 6;

function band({ first, low, high, color: name }, scale) {
  return {
    x: [...first, ...first.toReversed()],
    y: [...high, ...low.toReversed()].map((value) => value / scale),
    fill: "toself",
    fillcolor: `${color(name)}30`,
    mode: "lines",
    // With no outline, one long step among hundreds would be too thin to see.
    line: { color: `${color(name)}50`, width: 0.7 },
    hoverinfo: "skip",
    showlegend: false,
  };
}

function line(series, scale, unit) {
  const name = text(series.name);
  const mode = series.values.length > MOST_DOTS ? "lines" : "lines+markers";
  return {
    name,
    x: series.first,
    y: series.values.map((value) => value / scale),
    hovertext: series.values.map((value, at) => `${name && `${name}, `}${stepsAt(series, at)}: ${amount(value, unit)}`),
    mode: series.dots ? "markers" : mode,
    line: { color: color(series.color), width: 1.8 },
    marker: { color: color(series.color), size: 5 },
  };
}

function shade(first, last, name) {
  const fillcolor = `${color(name)}22`;
  return { type: "rect", x0: first, x1: last, yref: "paper", y0: 0, y1: 1, fillcolor, line: { width: 0 }, layer: "below" };
}

// An open finding is a dotted line at its first step. One that has ended is a shaded range too.
function findingMarks(marks, start, end) {
  const visible = marks.filter(({ first, last }) => first <= end && (last ?? end) >= start);
  const shapes = [];
  const annotations = [];
  for (const { first, last, label } of visible) {
    const x = Math.max(first, start);
    const name = last === null ? "bad" : "warn";
    if (last !== null) shapes.push(shade(x, Math.min(last, end), name));
    if (first >= start) {
      const line = { color: color(name), width: 1, dash: "dot" };
      shapes.push({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });
    }
    if (annotations.length === MOST_LABELS) continue;
    annotations.push({
      text: text(label.length > 40 ? `${label.slice(0, 19)}…${label.slice(-20)}` : label),
      x,
      xanchor: x > 0.6 * end + 0.4 * start ? "right" : "left",
      yref: "paper",
      y: 0,
      yanchor: "bottom",
      yshift: 4 + 15 * annotations.length,
      showarrow: false,
      bgcolor: color("card"),
      font: { color: color(name) },
    });
  }
  return { shapes, annotations };
}

export function lines({ series, unit, top, bottom, marks = [], selected, limit, rows_beside = 0 }) {
  const [scale, yaxis] = valueAxis(top, unit, bottom);
  const steps = series.flatMap((one) => one.first);
  const [start, end] = [Math.min(...steps), Math.max(...series.flatMap((one) => one.last))];
  const { shapes, annotations } = findingMarks(marks, start, end);
  if (selected) shapes.push(shade(Math.max(selected[0], start) - 0.5, Math.min(selected[1], end) + 0.5, "muted"));
  if (limit && limit <= top) {
    const y = limit / scale;
    const dashes = { color: color("bad"), width: 1, dash: "dash" };
    shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: dashes });
    annotations.push({ text: "limit", xref: "paper", x: 0, y, xanchor: "left", yanchor: "bottom", showarrow: false });
  }
  const bands = series.filter((one) => one.low && !one.dots).map((one) => band(one, scale));
  return {
    traces: [...bands, ...series.map((one) => line(one, scale, unit))],
    layout: { xaxis: stepAxis(steps), yaxis, shapes, annotations, showlegend: series.length > 1, height: heightFor(rows_beside) },
    scale,
    isOverSteps: true,
  };
}

export function areas(data) {
  const [scale, yaxis] = valueAxis(data.top, "ns");
  const areFew = data.first.length < 8;
  const traces = data.parts.map(({ name, values, color: fill }) => ({
    name: text(name),
    x: data.first,
    y: values.map((value) => value / scale),
    hovertext: values.map((value, at) => `${text(name)}, ${stepsAt(data, at)}: ${amount(value, "ns")}`),
    ...(areFew
      ? { type: "bar", marker: { color: color(fill) } }
      : { stackgroup: "step", mode: "lines", fillcolor: color(fill), line: { width: 0, shape: "hvh" } }),
  }));
  const layout = { xaxis: stepAxis(data.first), yaxis, showlegend: true, barmode: "stack", height: 300 };
  return { traces, layout, scale, isOverSteps: true };
}
