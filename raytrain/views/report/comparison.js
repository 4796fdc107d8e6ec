"use strict";

const table = document.getElementById("runs");
const rows = [...table.tBodies[0].rows];
const boxes = rows.map((row) => row.querySelector("input"));
// Hues a golden angle apart stay distinct for any number of runs.
const runColour = (index) => `hsl(${Math.round(224 + index * 137.5) % 360}, 70%, ${index % 2 ? 45 : 56}%)`;

function drawChart(name, index) {
  const drawn = data.runs.map((run, i) => ({ ...run, i, curve: run.curves[name] })).filter((run) => run.curve && boxes[run.i].checked);
  const lines = drawn.map(({ name, i, curve }) => ({
    x: curve.x, y: curve.y, name: text(name), hovertemplate: "%{y:.5~g} at step %{x:,d}",
    mode: curve.x.length <= 30 ? "lines+markers" : "lines", line: { color: runColour(i), width: 1.6 }, marker: { size: 4 },
  }));
  const gaps = drawn.filter(({ curve }) => curve.nonFinite.length).map(({ name, i, curve }) => (
    floorMarks(curve.nonFinite, 0.97, "x", runColour(i), `${text(name).replace(/%/g, "&#37;")}: not finite`)));
  return plot(`chart-${index}`, [...lines, ...gaps], { hovermode: "closest", ...curveAxes(name, index, lines) });
}

// Numbers in their order, then text, and cells without a value last either way.
function sortBy(header) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const key = (row) => row.cells[header.cellIndex].dataset.key;
  const isMissing = (value) => value === "" || value === "nan";
  const number = (value) => Number(value.replace(/^(-?)inf$/, "$1Infinity"));
  const order = (a, b) => (isNaN(number(a)) - isNaN(number(b)) || number(a) - number(b) || a.localeCompare(b, "en", { numeric: true }));
  const sorted = [...rows].sort((a, b) => isMissing(key(a)) - isMissing(key(b)) || sign * order(key(a), key(b)));
  table.tBodies[0].append(...sorted);
}

async function drawAll() {
  await Promise.all(data.charts.map(drawChart));
  document.body.dataset.drawn = "true";
}

for (const button of table.tHead.querySelectorAll("button")) button.onclick = () => sortBy(button.parentElement);
boxes.forEach((box, index) => {
  box.style.accentColor = runColour(index);
  box.onchange = drawAll;
});
document.getElementById("all").onchange = ({ target }) => {
  for (const box of boxes) box.checked = target.checked;
  drawAll();
};
start(drawAll, (index) => drawChart(data.charts[index], index));
