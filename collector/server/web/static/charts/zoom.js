// A zoom is kept in the address, as zoom-ID=LEFT,RIGHT,BOTTOM,TOP,SCALE with blanks for an axis that was left alone.
// BOTTOM and TOP are in units of SCALE, so the range stays the same when the chart's unit goes from ms to s.
import { addressWith, replaceAddress } from "../address.js";

const parameterOf = (element) => `zoom-${element.id}`;
const rangeOrNull = (ends) => (ends.filter(Number.isFinite).length === 2 ? ends : null);

export const zoomText = (element) => new URLSearchParams(location.search).get(parameterOf(element)) ?? "";

// The range of each axis, or null. That of y is in units of `scale`.
export function zoomOf(element, scale) {
  const [left, right, bottom, top, itsScale] = zoomText(element).split(",").map(parseFloat);
  const factor = (itsScale || scale) / scale;
  return { xaxis: rangeOrNull([left, right]), yaxis: rangeOrNull([bottom * factor, top * factor]) };
}

export function setZoom(element, { xaxis, yaxis }, scale) {
  const ends = [xaxis, yaxis].flatMap((range) => range?.map((end) => Number(end.toPrecision(9))) ?? ["", ""]);
  const text = xaxis || yaxis ? [...ends, scale].join(",") : "";
  replaceAddress(addressWith([[parameterOf(element), text]]));
}

// The zoom after one of Plotly's relayout events, or null if that moved no axis.
export function zoomAfter(element, change, scale) {
  const zoom = zoomOf(element, scale);
  const moved = Object.keys(zoom).filter((name) => Object.keys(change).some((key) => key.startsWith(`${name}.range`)));
  for (const name of moved) zoom[name] = element.layout[name].range;
  return moved.length ? zoom : null;
}
