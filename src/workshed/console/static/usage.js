// The panel that shows the token usage and the timing of the runs on the page.

import * as api from "./api.js";
import { h, setChildren, svg } from "./dom.js";
import { formatCount, formatDuration, formatNumber } from "./format.js";

const KIND_LABELS = { model: "Model", calls: "Tools", compaction: "Compaction" };
const SLOWEST_STEP_COUNT = 5;
const MAX_BARS = 60;

const filterByKind = (steps, kind) => steps.filter((step) => step.kind === kind);
const sumField = (steps, field) => steps.reduce((total, step) => total + (step[field] ?? 0), 0);

/** Creates the panel. The caller may add to `runs` later. */
export function createUsagePanel(runs) {
  const element = h("div.usage");
  const cachedSteps = new WeakMap();

  async function fetchSteps(run) {
    const hadEnded = !run.isRunning;
    const steps = cachedSteps.get(run) ?? (await api.get(api.buildPath`responses/${run.response.id}/steps`)).data;
    if (hadEnded) cachedSteps.set(run, steps);
    return steps;
  }

  async function refresh() {
    try {
      const steps = (await Promise.all(runs.map(fetchSteps))).flat();
      const sections = [renderTokens, renderTime, renderContextChart, renderSlowestSteps];
      setChildren(element, steps.length ? sections.map((render) => render(steps)) : h("p.empty", "No steps yet."));
    } catch (error) {
      setChildren(element, h("p.error-message", error.message));
    }
  }
  return { element, refresh };
}

function renderTokens(steps) {
  const renderCount = (label, field) => h("div", h("dt", label), h("dd", formatNumber(sumField(steps, field))));
  const counts = [
    renderCount("Input", "input_tokens"),
    renderCount("Cached", "cached_tokens"),
    renderCount("Output", "output_tokens"),
  ];
  return h("section", h("h3", "Tokens"), h("dl.token-counts", counts));
}

function renderTime(steps) {
  const durations = Object.keys(KIND_LABELS)
    .map((kind) => ({ kind, seconds: sumField(filterByKind(steps, kind), "seconds") }))
    .filter(({ seconds }) => seconds);
  const total = sumField(durations, "seconds");
  const segments = durations.map(({ kind, seconds }) => {
    const segment = h("span", { "data-kind": kind });
    segment.style.flexGrow = seconds / total;
    return segment;
  });
  const legend = durations.map(({ kind, seconds }) => renderLegendEntry(kind, KIND_LABELS[kind], seconds));
  return renderSection("Time", formatDuration(total), h("div.time-bar", segments), h("ul.legend", legend));
}

/** Renders input tokens by step. With more than MAX_BARS steps, a bar shows the maximum of several. */
function renderContextChart(steps) {
  const sizes = filterByKind(steps, "model").map((step) => step.input_tokens ?? 0);
  const width = Math.ceil(sizes.length / MAX_BARS);
  const heights = Array.from({ length: Math.ceil(sizes.length / width) }, (_, index) =>
    Math.max(...sizes.slice(index * width, (index + 1) * width)),
  );
  const peak = Math.max(0, ...heights);
  if (!peak) return null;
  const renderBar = (height, index) =>
    svg(
      "rect",
      { x: index, y: 1 - height / peak, width: 0.8, height: height / peak },
      svg("title", formatCount(height, "token")),
    );
  const attributes = {
    viewBox: `0 0 ${Math.max(heights.length, 12)} 1`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": "Input tokens by step",
  };
  const chart = svg("svg.context-chart", attributes, heights.map(renderBar));
  return renderSection("Context by step", `peak ${formatNumber(peak)}`, chart);
}

function renderSlowestSteps(steps) {
  let stepCount = 0;
  const legend = steps
    .map((step) => ({ ...step, number: step.kind === "model" ? ++stepCount : stepCount }))
    .sort((first, second) => second.seconds - first.seconds)
    .slice(0, SLOWEST_STEP_COUNT)
    .map(({ kind, number, seconds }) => renderLegendEntry(kind, `${KIND_LABELS[kind]}, step ${number}`, seconds));
  return renderSection("Slowest", `of ${formatCount(stepCount, "step")}`, h("ul.legend", legend));
}

function renderSection(title, summary, ...content) {
  return h("section", h("h3", title, h("span.secondary", summary)), content);
}

function renderLegendEntry(kind, label, seconds) {
  return h("li", h("i", { "data-kind": kind }), label, h("span.secondary", formatDuration(seconds)));
}
