"use strict";
const element = (id) => document.getElementById(id);
const { summary, stepMs, rate, raster, stretch, traces, replay } = JSON.parse(element("data").textContent);
const decode = (text, Type) => new Type(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
const count = (number) => number.toLocaleString("en");
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#777777"];
const PHASES = { stable: "#46557a", ignition: "#ffd84d", overshoot: "#ff5a4d", cooling: "#3fb6ff" };
const RECEPTOR = "#4fe08a";
const MARGIN = { left: 58, right: 16, top: 8, bottom: 38 };

function add(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

function addKey(id, name, colour) {
  const entry = add(element(id), "span");
  add(entry, "i").style.background = colour;
  entry.append(name);
  element(id).append(" ");
}

// Clears a canvas, and gives a context that draws in CSS pixels.
function surface(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const context = canvas.getContext("2d", { willReadFrequently: canvas.id !== "ball" });
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  return { context, width, height };
}

function ticks(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 6));
  const gap = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 7);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => +((first + i) * gap).toPrecision(6));
}

// Draws a plot over the run's time, and gives a function that marks one step on it.
function plot(id, label, low, high, paint) {
  const canvas = element(id), { context, width, height } = surface(canvas), unit = stepMs ?? 1;
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = (step) => MARGIN.left + (step / Math.max(summary.steps, 1)) * (right - MARGIN.left);
  const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - MARGIN.top);
  Object.assign(context, { textAlign: "center", textBaseline: "middle", fillStyle: "#556070", strokeStyle: "#c5ccd6" });
  context.strokeRect(MARGIN.left, MARGIN.top, right - MARGIN.left, bottom - MARGIN.top);
  for (const time of ticks(0, Math.max(summary.steps, 1) * unit)) context.fillText(time, x(time / unit), bottom + 12);
  context.fillText(stepMs ? "time (ms)" : "step", (MARGIN.left + right) / 2, bottom + 29);
  context.save();
  context.rotate(-Math.PI / 2);
  context.fillText(label, -(MARGIN.top + bottom) / 2, 7);
  context.restore();
  context.textAlign = "right";
  for (const value of ticks(low, high)) context.fillText(value, MARGIN.left - 5, y(value));
  paint(context, x, y);
  const picture = context.getImageData(0, 0, canvas.width, canvas.height);
  return (step) => {
    context.putImageData(picture, 0, 0);
    context.fillStyle = "#1c2430";
    context.fillRect(x(step), MARGIN.top, 1, bottom - MARGIN.top);
  };
}

function plotRaster() {
  const spikes = decode(raster.spikes, Uint32Array), ranks = new Map();
  // A field's numbers say nothing of place, so its rows follow the spread of activity.
  for (let i = 1; i < spikes.length; i += 2) if (!ranks.has(spikes[i])) ranks.set(spikes[i], ranks.size);
  const rowOf = replay ? (cell) => ranks.get(cell) : (cell) => cell * raster.stride;
  const rows = Math.max(replay ? ranks.size : summary.cells, 1);
  return plot("raster", replay ? "cell, in order of first spike" : "cell", 0, rows, (context, x, y) => {
    context.fillStyle = "#1c2430b0";
    for (let i = 0; i < spikes.length; i += 2) context.fillRect(x(spikes[i]), y(rowOf(spikes[i + 1])) - 1, 1, 1);
  });
}

function plotRate() {
  return plot("rate", "rate (Hz)", 0, 1.05 * Math.max(...rate.hz, 0) || 1, (context, x, y) => {
    context.beginPath();
    const edge = (bin) => x(Math.min(bin * rate.bin, summary.steps));
    rate.hz.forEach((hz, bin) => (context.lineTo(edge(bin), y(hz)), context.lineTo(edge(bin + 1), y(hz))));
    context.strokeStyle = "#1c2430";
    context.stroke();
  });
}

function plotTraces() {
  const lines = traces.map((trace) => decode(trace.bounds, Float32Array));
  const values = lines.flatMap((line) => [...line]).filter(Number.isFinite);
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
  const room = (high - low) / 20 || 0.5;
  return plot("traces", stepMs ? "potential (mV)" : "mean potential", low - room, high + room, (context, x, y) =>
    lines.forEach((line, probe) => {
      context.beginPath();
      line.forEach((value, i) => context.lineTo(x((i >> 1) * stretch), y(value)));
      context.strokeStyle = COLOURS[probe];
      context.stroke();
    }),
  );
}

function startReplay() {
  const positions = decode(replay.positions, Float32Array), frames = decode(replay.frames, Uint8Array);
  const [ball, slider, play] = ["ball", "time", "play"].map(element);
  const frameCount = frames.length / replay.cells, outlines = Object.values(PHASES);
  const fills = Array.from({ length: 64 }, (_, level) => {
    const v = level / 32 - 0.5, light = 16 + 70 * Math.min(Math.abs(v), 1);
    return `hsl(${v < 0 ? 210 : 45} ${v === 0 ? 0 : 85}% ${light}%)`;
  });
  let [yaw, pitch, isPlaying] = [0.4, -0.3, !matchMedia("(prefers-reduced-motion: reduce)").matches];

  function project([x, y, z], size) {
    const [across, away] = [x * Math.cos(yaw) + z * Math.sin(yaw), z * Math.cos(yaw) - x * Math.sin(yaw)];
    const [up, depth] = [y * Math.cos(pitch) - away * Math.sin(pitch), y * Math.sin(pitch) + away * Math.cos(pitch)];
    const scale = (size * 1.7) / Math.max(4 - depth, 0.5);
    return { x: size / 2 + across * scale, y: size / 2 - up * scale, depth, scale };
  }

  function draw() {
    const { context, width } = surface(ball), frame = slider.valueAsNumber;
    const place = (cell) => ({ cell, ...project(positions.subarray(3 * cell, 3 * cell + 3), width) });
    const dots = Array.from({ length: positions.length / 3 }, (_, cell) => place(cell));
    const circle = (dot, radius, outline, fill) => {
      context.beginPath();
      context.arc(dot.x, dot.y, radius * dot.scale, 0, 2 * Math.PI);
      Object.assign(context, { strokeStyle: outline, fillStyle: fill });
      context.fill();
      context.stroke();
    };
    for (const dot of dots.sort((a, b) => a.depth - b.depth)) {
      const byte = frames[frame * replay.cells + dot.cell];
      if (dot.cell >= replay.cells) circle(dot, 0.008, RECEPTOR, RECEPTOR);
      else circle(dot, byte >> 6 ? 0.015 : 0.009, outlines[byte >> 6], fills[byte & 63]);
    }
    context.lineWidth = 2;
    replay.probes.forEach((probe, i) => circle(project(probe.centre, width), probe.radius, COLOURS[i], "#0000"));
    element("now").textContent = `step ${count(frame * replay.interval)}`;
    play.textContent = isPlaying ? "Pause" : "Play";
    markers.forEach((mark) => mark(frame * replay.interval));
  }

  function turn(dx, dy) {
    [yaw, pitch] = [yaw + dx / 150, Math.max(-1.57, Math.min(1.57, pitch + dy / 150))];
    draw();
  }

  slider.max = frameCount - 1;
  slider.oninput = () => ((isPlaying = false), draw());
  play.onclick = () => ((isPlaying = !isPlaying), draw());
  ball.onpointerdown = (event) => ball.setPointerCapture(event.pointerId);
  ball.onpointermove = (event) => event.buttons && turn(event.movementX, event.movementY);
  ball.onkeydown = (event) => {
    const move = { ArrowLeft: [-15, 0], ArrowRight: [15, 0], ArrowUp: [0, -15], ArrowDown: [0, 15] }[event.key];
    if (move) event.preventDefault(), turn(...move);
  };
  addEventListener("resize", draw);
  setInterval(() => isPlaying && ((slider.value = (slider.valueAsNumber + 1) % frameCount), draw()), 60);
  draw();
}

document.title = element("title").textContent =
  `${replay ? "Field" : "CUBA"}: ${count(summary.steps)} steps on ${summary.device}`;
const figures = {
  cells: count(summary.cells),
  synapses: count(summary.synapses),
  spikes: count(summary.spikes),
  "cells that fired": count(summary.cells_fired),
  "mean rate": stepMs && `${summary.mean_rate_hz.toFixed(2)} Hz`,
  "run time": `${summary.run_seconds.toPrecision(3)} s`,
};
for (const [name, value] of Object.entries(figures).filter(([, value]) => value)) {
  const figure = add(element("figures"), "div");
  add(figure, "dt", name);
  add(figure, "dd", value);
}
element("raster-note").textContent =
  raster.stride > 1 ? `One dot for each spike of one cell in ${count(raster.stride)}.` : "One dot for each spike.";
traces.forEach((trace, probe) => {
  const isEmpty = decode(trace.bounds, Float32Array).every(Number.isNaN);
  addKey("probe-key", trace.name + (isEmpty ? " (no cells)" : ""), COLOURS[probe]);
});
if (replay) {
  element("replay").hidden = false;
  const sample = replay.cells < summary.cells ? ` A sample of ${count(replay.cells)} cells.` : "";
  element("replay-note").textContent = `Drag to rotate. The fill is the potential, the outline the phase.${sample}`;
  Object.entries({ ...PHASES, receptor: RECEPTOR }).forEach(([name, colour]) => addKey("phase-key", name, colour));
}
if (rate) {
  element("population").hidden = false;
  const width = +(rate.bin * stepMs).toPrecision(6);
  element("rate-note").textContent = `The spikes of all cells, for each cell and second, in bins of ${width} ms.`;
}
const plotAll = () => [plotRaster, plotTraces, ...(rate ? [plotRate] : [])].map((draw) => draw());
let markers = plotAll();
addEventListener("resize", () => (markers = plotAll()));
if (replay) startReplay();
