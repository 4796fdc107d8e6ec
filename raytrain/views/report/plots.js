"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads a little HTML in its labels.
const text = (value) => String(value).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const axis = (more) => ({ gridcolor: colour("line"), zeroline: false, automargin: true, ticklabelstandoff: 6, ...more });

function plot(element, traces, layout) {
  const base = {
    margin: { l: 44, r: 10, t: 20, b: 26 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("muted") },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") }, namelength: -1 },
    showlegend: false,
  };
  return Plotly.newPlot(element, traces, { ...base, ...layout }, { displayModeBar: false, responsive: true });
}

function floorMarks(steps, height, symbol, color, label) {
  return {
    x: steps, y: steps.map(() => height), yaxis: "y2", mode: "markers", cliponaxis: false,
    marker: { symbol, size: 8, color }, hovertemplate: `${label}<extra></extra>`,
  };
}

const logButton = (index) => document.querySelector(`[data-log="${index}"]`);
const isPressed = (button) => button.getAttribute("aria-pressed") === "true";

function curveAxes(title, index, curves) {
  const log = isPressed(logButton(index));
  // Plotly would give a constant a range of one either way, whatever its size.
  const values = new Set(curves.flatMap((curve) => curve.y));
  const [constant] = values.size === 1 ? values : [];
  return {
    xaxis: axis({ showgrid: false, rangemode: "tozero", hoverformat: ",d" }),
    yaxis: axis({
      type: log ? "log" : "linear", exponentformat: title.startsWith("perf/") ? "SI" : "e", nticks: 6,
      range: constant > 0 && !log ? [0, 2 * constant] : undefined,
    }),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
}

// Draws the page, and draws it again when a scale or the colour scheme changes.
function start(drawAll, drawOne) {
  data.charts.forEach((_, index) => {
    const button = logButton(index);
    button.onclick = () => {
      button.setAttribute("aria-pressed", !isPressed(button));
      drawOne(index);
    };
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  drawAll();
}
