// Colors, labels and axes that all charts share.

const UNITS = {
  ns: [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]],
  bytes: [[2 ** 40, "TiB"], [2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]],
  "": [[1, ""]],
};

export const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads tags and entities in every label, so a name must be escaped to stay text.
export const text = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// The scale and the name of the unit in which a value reads best. `unit` is "ns", "bytes" or "".
export function scaleFor(value, unit) {
  return UNITS[unit].find(([scale]) => value >= scale) ?? UNITS[unit].at(-1);
}

export function amount(value, unit) {
  const [scale, name] = scaleFor(value, unit);
  return `${Number((value / scale).toPrecision(3))} ${name}`.trim();
}

export function stepsAt({ first, last }, at) {
  return first[at] === last[at] ? `step ${first[at]}` : `steps ${first[at]} to ${last[at]}`;
}

// The height of a heat map with so many rows, and of the chart beside it.
export const heightFor = (rows) => Math.min(Math.max(14 * rows + 50, 260), 1100);

export function axis(more) {
  const line = color("line");
  return { gridcolor: line, linecolor: line, zeroline: false, automargin: true, ticklabelstandoff: 4, ...more };
}

export function stepAxis(steps) {
  const areFew = Math.max(...steps) - Math.min(...steps) < 6;
  return axis({
    title: { text: "step", standoff: 6 },
    tickformat: "d",
    dtick: areFew ? 1 : undefined,
    showgrid: false,
    showline: true,
    ticks: "outside",
    tickcolor: color("line"),
  });
}

// An axis with a little room around `bottom` and `top`, and the scale by which its values are divided.
export function valueAxis(top, unit, bottom = 0) {
  const [scale, name] = scaleFor(top, unit);
  const room = 0.15 * (top - bottom || top || 1);
  const range = [Math.max(bottom - room, 0) / scale, (top + room) / scale];
  return [scale, axis({ range, ticksuffix: ` ${name}` })];
}

// Workers lie on a numbered axis with at most `most` labels.
export function workerAxis(labels, most) {
  const every = Math.ceil(labels.length / most);
  const tickvals = [...labels.keys()].filter((place) => place % every === 0);
  return axis({ tickvals, ticktext: tickvals.map((place) => text(labels[place])), showgrid: false, ticks: "" });
}
