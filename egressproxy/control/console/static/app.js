import { SignedOut, adoptToken, get, post, query, setToken } from "./api.js";
import { blocked } from "./blocked.js";
import { h, toast } from "./dom.js";
import { relative } from "./format.js";
import { onKey } from "./keys.js";
import { overview } from "./overview.js";
import { paint } from "./paint.js";
import { empty } from "./parts.js";
import { proposals } from "./proposals.js";
import { FILTERS, filters, go, here, link, refresh } from "./route.js";
import { sessions } from "./sessions.js";

const VIEWS = new Map(Object.entries({ blocked, sessions, overview, proposals }));
const POLL_MS = 1000;
const $ = (id) => document.getElementById(id);
const title = (name) => name[0].toUpperCase() + name.slice(1);

let shown = null; // The status that the screen was drawn from.
let latest = 0;
let pressing = false;

async function render() {
  const turn = ++latest;
  const route = here();
  const name = VIEWS.has(route.view) ? route.view : "blocked";
  route.pin = (values) => turn === latest && history.replaceState(null, "", link(name, values));
  let status = null;
  let content;
  try {
    status = await get("status");
    content = await VIEWS.get(name)(route, status);
  } catch (error) {
    content = error instanceof SignedOut ? signIn() : empty("This view cannot be shown", error.message);
  }
  if (turn !== latest) return;
  shown = status;
  frame(name, status);
  paint($("view"), content);
}

function frame(name, status) {
  document.title = `${title(name)} · egressproxy`;
  const tab = (view) =>
    h(
      "a",
      { href: link(view), "aria-current": view === name && "page", "data-key": view },
      title(view),
      view === "proposals" && status.proposals > 0 && h("span.pending", status.proposals),
    );
  paint($("tabs"), ...(status ? [...VIEWS.keys()].map(tab) : []));
  pulse(status);
  $("filters").hidden = !status || name === "proposals";
  $("clear").hidden = !Object.values(filters()).some(Boolean);
}

function pulse(status) {
  $("pulse").dataset.tone = !status ? "block" : status.mode === "audit" ? "would_block" : "allow";
  $("pulse").textContent = status ? ["Live", status.mode && `${status.mode} mode`].filter(Boolean).join(" · ") : "Not connected";
}

function signIn() {
  const input = h("input", { type: "password", "aria-label": "Token", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value.trim().replace(/^.*#token=/, ""));
    refresh();
  };
  const box = empty("This console needs its token", "Open the link that it printed when it started, or paste that link here.");
  box.append(h("form.line", { onsubmit }, input, h("button.primary", "Open")));
  return box;
}

async function poll() {
  const started = performance.now();
  if (shown && !document.hidden) {
    try {
      const status = await get("status");
      pulse(status);
      // Redrawing would drop a selection, close an open menu or move a button from under a click.
      const busy = pressing || !getSelection().isCollapsed || $("view").querySelector("select:focus");
      if (!busy && JSON.stringify(status) !== JSON.stringify(shown)) await render();
    } catch (error) {
      if (error instanceof SignedOut) await render();
      else pulse(null);
    }
    for (const time of document.querySelectorAll("time")) {
      if (time.textContent !== relative(time.dateTime)) time.textContent = relative(time.dateTime);
    }
  }
  // On a large, busy trace the page asks less often, so that watching does not slow the proxy.
  setTimeout(poll, Math.max(POLL_MS, 4 * (performance.now() - started)));
}

function showFilters() {
  const { elements } = $("filters");
  const route = here();
  if (route.since && ![...elements.since.options].some((option) => option.value === route.since)) {
    elements.since.append(h("option", { value: route.since }, route.since));
  }
  for (const name of FILTERS) elements[name].value = route[name] ?? "";
}

function applyFilters(event) {
  event.preventDefault();
  const values = Object.fromEntries(FILTERS.map((name) => [name, $("filters").elements[name].value.trim()]));
  if (query(values) !== query(filters())) go(link(here().view, values));
}

function exportMenu({ newState }) {
  if (newState !== "open") return;
  const { view, call } = here();
  const chosen = { ...filters(), blocked: view === "blocked" && "1", call: view === "sessions" && call };
  const download = async (format) => {
    $("formats").hidePopover();
    try {
      h("a", { href: (await post(`export?${query(chosen)}`, { format })).url, download: true }).click();
    } catch (error) {
      toast(error.message, true);
    }
  };
  const what = chosen.blocked ? "the refusals" : chosen.call ? "this call's records" : "the records";
  $("formats").replaceChildren(
    h("h2", `Export ${what}`),
    h("p.soft", "The filters apply."),
    ...Object.entries(shown?.formats ?? {}).map(([format, text], index) =>
      h("button.format", { type: "button", autofocus: !index, onclick: () => download(format) }, h("strong", format), h("span.soft", text)),
    ),
  );
}

function theme(choice) {
  document.documentElement.dataset.theme = choice;
  $("theme").textContent = `Theme: ${choice}`;
  localStorage.setItem("theme", choice);
}

function followLink(event) {
  const anchor = event.target.closest("a[href^='/?']");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(anchor.href);
}

function navigate() {
  adoptToken();
  showFilters();
  render();
}

theme(localStorage.getItem("theme") ?? "auto");
$("theme").onclick = () => theme({ auto: "light", light: "dark" }[document.documentElement.dataset.theme] ?? "auto");
$("filters").onsubmit = $("filters").onchange = applyFilters;
$("clear").onclick = () => go(`/?${query({ view: here().view })}`);
$("formats").addEventListener("beforetoggle", exportMenu);
addEventListener("click", followLink);
addEventListener("keydown", onKey);
addEventListener("pointerdown", () => (pressing = true));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (pressing = false));
for (const type of ["navigate", "popstate"]) addEventListener(type, navigate);
navigate();
poll();
