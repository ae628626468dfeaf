import { saved } from "./data.js";
import { el, hideTip, showTip, themeColour, whenSized } from "./dom.js";
import { zoomTo } from "./route.js";
import { counted, dateTime, duration, percent, period, toSeconds } from "./units.js";

// Charts over time, on uPlot. `frame` is a report with a window, and perhaps marks. Dragging chooses a new range.

const AXIS_FONT = "12px system-ui, sans-serif";

function timeLabels(_plot, seconds, _axis, _space, step) {
  const [from, to] = step >= 86400 ? [5, 10] : step >= 3 * 3600 ? [5, 16] : step >= 60 ? [11, 16] : [11, 19];
  return seconds.map((second) => dateTime(second).slice(from, to));
}

function logSplits(_plot, _axis, least, most) {
  const digits = most / least > 300 ? [1] : most / least > 8 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const all = Array.from({ length: 20 }, (_, power) => digits.map((digit) => digit * 10 ** power));
  return all.flat().filter((value) => value >= least && value <= most);
}

function drawMarks(plot, marks) {
  const { ctx, bbox } = plot;
  const scale = devicePixelRatio;
  ctx.save();
  ctx.fillStyle = ctx.strokeStyle = themeColour("text");
  Object.assign(ctx, { lineWidth: scale, font: `${11 * scale}px system-ui, sans-serif`, textBaseline: "bottom" });
  ctx.setLineDash([4 * scale, 4 * scale]);
  let taken = 0;
  for (const { name, time_ns } of marks.toSorted((a, b) => a.time_ns - b.time_ns)) {
    const x = Math.round(plot.valToPos(toSeconds(time_ns), "x", true));
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
    const width = ctx.measureText(name).width;
    const left = Math.min(x - width / 2, bbox.left + bbox.width - width);
    if (left < taken) continue;
    ctx.textAlign = "left";
    ctx.fillText(name, left, bbox.top - 2 * scale);
    taken = left + width + 6 * scale;
  }
  ctx.restore();
}

function zoomToSelection(plot) {
  const { left, width } = plot.select;
  if (width > 4) zoomTo(Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x")));
}

function chart(frame, { height, format, scale, series, data, hasLegend = true, paint, onReady, steps }) {
  const element = el("div.chart", { style: { minHeight: `${height}px` } });
  const axis = {
    stroke: themeColour("faint"),
    font: AXIS_FONT,
    grid: { stroke: themeColour("grid"), width: 1 },
    ticks: { show: false },
  };
  const logAxis = scale.distr === 3 && { splits: logSplits, filter: (_plot, splits) => splits };
  const options = {
    height,
    padding: [18, 28, 0, 0],
    legend: { show: hasLegend },
    cursor: {
      y: false,
      sync: { key: "time" },
      drag: { x: !saved, setScale: false },
      points: { show: hasLegend ? undefined : false },
    },
    scales: { x: { range: [frame.window.from_ns, frame.window.to_ns].map(toSeconds) }, y: scale },
    axes: [
      {
        ...axis,
        size: 28,
        space: 90,
        values: timeLabels,
        incrs: [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 86400, 604800],
      },
      { ...axis, size: 72, values: (_plot, splits) => splits.map(format), ...logAxis, ...(steps && { incrs: steps }) },
    ],
    series: [
      { label: "Time", value: (_plot, second) => (second == null ? "–" : dateTime(second).slice(5)) },
      ...series,
    ],
    hooks: {
      draw: [paint ?? (() => {}), (plot) => drawMarks(plot, frame.marks ?? [])],
      setSelect: [zoomToSelection],
      ready: onReady ? [onReady] : [],
    },
  };
  let plot;
  return whenSized(element, (width) => {
    plot?.setSize({ width, height });
    plot ??= new uPlot({ ...options, width }, data, element);
  });
}

/** A value between two gaps has no line, so it gets a dot. */
function lonePoints(plot, series) {
  const known = [...plot.data[series].entries()].filter(([, value]) => value !== undefined);
  const isLone = ([, value], at) => value != null && known[at - 1]?.[1] == null && known[at + 1]?.[1] == null;
  return known.filter(isLone).map(([place]) => place);
}

function logScale(least, most) {
  return { distr: 3, range: [Math.max(least, 1) / 1.3, Math.max(most, 1) * 1.3] };
}

/** Each line has a label, and its seconds and values. A null value is a gap. */
export function lineChart(frame, lines, { format, isLog, height = 220, steps }) {
  const values = lines.flatMap((line) => line.values).filter((value) => value != null);
  const most = Math.max(...values);
  const series = lines.map(({ label, colour }, place) => ({
    label,
    stroke: themeColour(colour ?? `line-${place % 6}`),
    width: 1.75,
    points: { show: false, filter: lonePoints },
    value: (_plot, value, _series, at) => (at == null ? "–" : format(value)),
  }));
  const scale = isLog ? logScale(Math.min(...values), most) : { range: [0, most > 0 ? most * 1.1 : 1] };
  return chart(frame, {
    height,
    format,
    scale,
    series,
    steps,
    data: uPlot.join(lines.map((line) => [line.seconds, line.values])),
  });
}

export function stepMiddles(report) {
  return report.steps.map((step) => (toSeconds(step.from_ns) + toSeconds(step.to_ns)) / 2);
}

/** The calls of each step by their duration. Darker is more calls a second, on a logarithmic scale. */
export function latencyHeatMap(report, row) {
  const cells = report.steps.flatMap((step, at) =>
    (row.series[at]?.histogram ?? []).map(([low, high, calls]) => {
      const [from, to] = [step.from_ns, step.to_ns].map(toSeconds);
      return {
        from,
        to,
        low: Math.max(low, 1),
        high: Math.max(high + 1, 2),
        calls,
        share: calls / row.series[at].ticks,
        rate: Math.log(calls / (to - from)),
      };
    }),
  );
  const extreme = (pick, key) => cells.reduce((found, cell) => pick(found, cell[key]), cells[0][key]);
  const [rarest, commonest] = [extreme(Math.min, "rate"), extreme(Math.max, "rate")];
  const paint = (plot) => {
    const box = (from, to, top, bottom) => {
      const [left, right] = [from, to].map((second) => Math.round(plot.valToPos(second, "x", true)));
      plot.ctx.fillRect(left, top, right - left, Math.max(bottom - top, 1));
    };
    plot.ctx.save();
    plot.ctx.fillStyle = themeColour("gap");
    for (const step of report.steps.filter((_, at) => !row.series[at])) {
      box(toSeconds(step.from_ns), toSeconds(step.to_ns), plot.bbox.top, plot.bbox.top + plot.bbox.height);
    }
    plot.ctx.fillStyle = themeColour("accent");
    for (const { from, to, low, high, rate } of cells) {
      plot.ctx.globalAlpha = 0.18 + 0.82 * ((rate - rarest + 0.01) / (commonest - rarest + 0.01)) ** 1.5;
      box(from, to, ...[high, low].map((ns) => Math.round(plot.valToPos(ns, "y", true))));
    }
    plot.ctx.restore();
  };
  const onReady = (plot) => {
    plot.over.onmouseleave = hideTip;
    plot.over.onmousemove = (event) => {
      const [second, ns] = [plot.posToVal(event.offsetX, "x"), plot.posToVal(event.offsetY, "y")];
      const cell = cells.find(({ from, to, low, high }) => from <= second && second < to && low <= ns && ns < high);
      if (!cell) return hideTip();
      showTip(
        event,
        `${duration(cell.low)} – ${duration(cell.high)}`,
        `${counted(cell.calls, "call")}, ${percent(cell.share)} of that step's`,
        period(cell.from, cell.to),
      );
    };
  };
  const data = [stepMiddles(report), row.series.map((step) => step?.p50_ns ?? null)];
  const scale = logScale(extreme(Math.min, "low"), extreme(Math.max, "high"));
  const series = [{ paths: () => null, points: { show: false } }];
  return chart(report, { height: 240, format: duration, scale, series, data, hasLegend: false, paint, onReady });
}
