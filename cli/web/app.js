import { fetchAnswer, Outage } from "./data.js";
import { el, empty, fill, hideTip, link } from "./dom.js";
import { showControls, showCoverage, showNavigation } from "./header.js";
import { address, currentRoute } from "./route.js";
import { memoryView } from "./views/memory.js";
import { nodesView, nodeView } from "./views/nodes.js";
import { overviewView } from "./views/overview.js";
import { pointsView, pointView } from "./views/points.js";
import { profileView } from "./views/profile.js";
import { linksView, tailView, traceView } from "./views/requests.js";

const RETRY_MS = 3000;
const VIEWS = new Map(
  Object.entries({
    overview: overviewView,
    points: pointsView,
    point: pointView,
    tail: tailView,
    trace: traceView,
    nodes: nodesView,
    node: nodeView,
    links: linksView,
    memory: memoryView,
    profile: profileView,
  }),
);

let currentPage = null;
let knownMarks = [];

/** One showing of a view. What arrives after the reader has left it changes nothing. */
class Page {
  constructor() {
    this.left = new AbortController();
    this.waiting = 0;
    this.status = fetchAnswer("status", {}, this.left.signal);
    this.status.then(
      (status) => this.learn({ coordinators: status }),
      (error) => this.fail(error),
    );
  }

  /** The first question of a view is the one whose coverage is shown. */
  ask(topic, params = {}) {
    // A profile goes on when the reader leaves, so that its probes are taken out in order.
    const answer = fetchAnswer(topic, params, topic === "profile" ? undefined : this.left.signal);
    this.first ??= answer.then(
      (report) => this.learn({ report }),
      () => {},
    );
    return answer;
  }

  learn(news) {
    Object.assign(this, news);
    if (this !== currentPage || this.outage) return;
    showCoverage(this.report, this.coordinators);
    if (news.coordinators && JSON.stringify(news.coordinators.marks) !== JSON.stringify(knownMarks)) {
      knownMarks = news.coordinators.marks;
      showControls(knownMarks, render);
    }
  }

  fail(error) {
    if (this !== currentPage) return;
    this.outage = true;
    showCoverage(null, null, error);
    if (!(error instanceof Outage)) return;
    fill(
      document.querySelector("main"),
      el(
        "section.outage",
        null,
        el("h2", null, "The cluster cannot be reached"),
        el("p", null, error.message),
        el("p.hint", null, "This page comes back by itself. Agents keep what they measure meanwhile."),
      ),
    );
    this.retry();
  }

  retry() {
    const again = () => this === currentPage && this.retry();
    setTimeout(
      () => fetchAnswer("status", {}, this.left.signal).then(() => this === currentPage && render(), again),
      RETRY_MS,
    );
  }

  /** A part of the view, which is drawn when its own answer comes. */
  panel(title, answer, draw, waitingText = "Loading…") {
    const body = el("div", null, el("p.loading", null, waitingText));
    const notes = (report) =>
      [...new Set([...(report.coverage?.notes ?? []), ...(report.notes ?? [])])].map((note) =>
        el("p.note", null, note),
      );
    this.count(1);
    answer
      .then((report) => fill(body, report.coverage?.expected !== 0 && notes(report), draw(report)))
      .catch((error) => fill(body, el("p.error", null, error.message)))
      .finally(() => this.count(-1));
    return el("section", null, title && el("h2", null, title), body);
  }

  count(change) {
    this.waiting += change;
    if (this === currentPage) document.querySelector("main").ariaBusy = this.waiting > 0;
  }
}

function unknownView() {
  return {
    title: "Not found",
    content: el("section", null, empty("There is no such view. ", link(address("overview"), "Go to the overview"))),
  };
}

function render() {
  const { view, params } = currentRoute();
  currentPage?.left.abort();
  currentPage = new Page();
  const { title, section = view, content } = (VIEWS.get(view) ?? unknownView)(currentPage, params);
  document.title = `${title} · ubdiag`;
  hideTip();
  showNavigation(section);
  showControls(knownMarks, render);
  showCoverage();
  currentPage.count(0);
  fill(document.querySelector("main"), content);
}

addEventListener("hashchange", render);
// Canvases have the colours that they were drawn with.
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
render();
