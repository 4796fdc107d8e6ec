"use strict";

// A numbered line for each incident, at its step or its time.
function incidentMarks(key, unit = 1) {
  const marks = data.incidents
    .map((incident, index) => ({ ...incident, number: index + 1 }))
    .filter((incident) => incident[key] !== null)
    .slice(-100);
  const line = { color: colour("fault"), width: 1, dash: "3px,3px" };
  return {
    shapes: marks.map((m) => ({ type: "line", x0: m[key] / unit, x1: m[key] / unit, yref: "paper", y0: 0, y1: 1, line })),
    annotations: marks.map((m) => ({
      x: m[key] / unit, yref: "paper", y: 1, yanchor: "bottom", showarrow: false, height: 13,
      text: ` <b>${m.number}</b> `, hovertext: text(m.title), bgcolor: colour("fault"), font: { color: "#fff", size: 10 },
    })),
  };
}

function curveTraces(curve, index) {
  const color = colour(`curve-${index % 5}`);
  const traces = [];
  if (curve.low) {
    const edge = { x: curve.x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    traces.push({ ...edge, y: curve.low }, { ...edge, y: curve.high, fill: "tonexty", fillcolor: `${color}30` });
  }
  traces.push({
    x: curve.x, y: curve.y, name: text(curve.name), hovertemplate: "%{y:.5~g}",
    mode: curve.x.length <= 30 ? "lines+markers" : "lines", line: { color, width: 1.7 }, marker: { size: 5 },
  });
  return [...traces, floorMarks(curve.nonFinite, 0.97, "x", colour("fault"), "not finite")];
}

function drawChart(chart, index) {
  const checkpoints = floorMarks(data.checkpoints, 0, "triangle-up", colour("saving"), "checkpoint");
  return plot(`chart-${index}`, [...chart.curves.flatMap(curveTraces), checkpoints], {
    ...incidentMarks("step"), hovermode: "x unified", ...curveAxes(chart.title, index, chart.curves),
  });
}

function drawTimeline() {
  const total = data.spans.reduce((sum, span) => sum + span.length, 0);
  const [unit, suffix] = total > 3 * 3600 ? [3600, " h"] : total > 300 ? [60, " min"] : [1, " s"];
  const traces = Object.entries(data.parts).map(([part, label]) => ({
    // A filled outline, since bars of unequal widths leave seams between them.
    x: data.spans.flatMap((span) => [span.start / unit, (span.start + span.length) / unit]),
    y: data.spans.flatMap((span) => Array(2).fill((span.seconds[part] || 0) / span.length)),
    name: label,
  }));
  let below = null;
  for (const [index, trace] of traces.entries()) {
    const shares = trace.y;
    below = shares.map((share, i) => share + (below ? below[i] : 0));
    const color = colour(Object.keys(data.parts)[index]);
    Object.assign(trace, {
      y: below, customdata: shares, mode: "lines", line: { width: 0, color, simplify: false },
      fill: index ? "tonexty" : "tozeroy", fillcolor: color, hovertemplate: "%{customdata:.0%}",
    });
    if (!shares.some((share) => share > 0)) Object.assign(trace, { hoverinfo: "skip", hovertemplate: null });
  }
  return plot("timeline", traces, {
    ...incidentMarks("at", unit),
    hovermode: "x unified",
    xaxis: axis({ showgrid: false, ticksuffix: suffix, range: [0, total / unit], hoverformat: ".1f" }),
    yaxis: axis({ showgrid: false, tickformat: ".0%", range: [0, 1], dtick: 0.5, fixedrange: true }),
  });
}

function drawRanks(element) {
  const section = element.dataset.section;
  const seconds = data.ranks[section];
  const flagged = (rank) => data.stragglers.some(([name, which]) => name === section && which === rank);
  const bars = {
    type: "bar", y: seconds.map((value) => value * 1000), hovertemplate: "rank %{x}: %{y:.3~f} ms<extra></extra>",
    marker: { color: seconds.map((_, rank) => colour(flagged(rank) ? "fault" : "curve-0")) },
  };
  const ticks = { showgrid: false, tickprefix: "rank ", dtick: Math.ceil(seconds.length / 6), showtickprefix: "first" };
  return plot(element, [bars], { bargap: 0.35, xaxis: axis(ticks), yaxis: axis({ nticks: 5 }) });
}

async function drawAll() {
  const ranks = [...document.querySelectorAll("[data-section]")];
  await Promise.all([...data.charts.map(drawChart), drawTimeline(), ...ranks.map(drawRanks)]);
  document.body.dataset.drawn = "true";
}

start(drawAll, (index) => drawChart(data.charts[index], index));
