// The service's dashboard. It asks for the whole state each second, so it needs no repair after a lost connection.

const EVERY = 1000;
const PATIENCE = 8000; // a request that hangs is a lost connection too
const part = (id) => document.getElementById(id);
const count = (number) => number?.toLocaleString("en", { maximumFractionDigits: number < 10 ? 1 : 0 }) ?? "";
const shown = new Map();
let heardAt = null;
let wake = () => {};

class Unauthorized extends Error {}

async function get(path, patience) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const answer = await fetch(path, { headers, signal: AbortSignal.timeout(patience) });
  if (answer.status === 401) throw new Unauthorized();
  if (!answer.ok) throw new Error(`status ${answer.status}`);
  return answer;
}

// A script tag cannot send the token.
async function loadPlotly() {
  const src = URL.createObjectURL(await (await get("dashboard/plotly.js", 20 * PATIENCE)).blob());
  await new Promise((onload, onerror) => document.head.append(Object.assign(element("script"), { onload, onerror, src })));
}

// Whatever has not changed is left alone, so that its text can be selected.
function changed(key, value) {
  const before = shown.get(key);
  shown.set(key, JSON.stringify(value));
  return shown.get(key) !== before;
}

function stateOf(model) {
  if (model.problem) return ["stopped", "bad"];
  if (model.active_episode) return ["ALARM", "bad"];
  if (model.silent) return ["silent", "bad"];
  if (model.baseline) return [`baseline, ${count(model.baseline.rows)} of ${count(model.baseline.needed)} rows`];
  return [model.state];
}

function showModels(models, chosen) {
  if (changed("names", models.map((model) => model.name))) {
    part("models").replaceChildren();
    for (const { name } of models) {
      const link = Object.assign(element("a", name), { href: `#${encodeURIComponent(name)}` });
      part("models").insertRow().insertCell().append(link);
    }
  }
  models.forEach((model, index) => {
    const row = part("models").rows[index];
    const age = model.commit_age == null ? "" : `${count(Math.round(model.commit_age))} s ago`;
    const figures = [model.rows_per_second, model.pending, model.received, model.monitor ? model.episodes : null];
    row.className = model.name === chosen ? "chosen" : "";
    while (row.cells.length > 1) row.deleteCell(1);
    row.append(element("td", ...stateOf(model)), ...[...figures.map(count), age].map((text) => element("td", text)));
  });
}

function showEpisodes(lines) {
  part("episodes").hidden = !lines.length;
  if (!changed("episodes", lines)) return;
  part("alarms").replaceChildren();
  for (const { cells, open } of lines) {
    const row = Object.assign(part("alarms").insertRow(), { className: open ? "bad" : "" });
    row.append(...cells.map((text) => element("td", text)));
  }
}

function firstCommand(needsToken) {
  const curl = `curl${needsToken ? ' -H "Authorization: Bearer $STREAMPCA_TOKEN"' : ""} -H 'Content-Type: application/json'`;
  const model = new URL("models/example", location.href).href;
  const rows = '[{"flow": 1.0, "level": 2.1}, {"flow": 2.0, "level": 3.9}, {"flow": 3.0, "level": 6.2}]';
  return `${curl} -X PUT -d '{}' '${model}' && ${curl} -d '${rows}' '${model}/rows'`;
}

async function show(state) {
  part("no-model").hidden = state.models.length > 0;
  part("content").hidden = !state.models.length;
  if (changed("curl", state.token)) part("curl").textContent = firstCommand(state.token);
  showModels(state.models, state.name);
  part("name").textContent = state.name;
  part("remark").textContent = state.remark;
  showEpisodes(state.episodes);
  if (changed("name", state.name)) await drawFigures(part("figures"), []);
  if (changed("figures", [state.name, state.figures])) await drawFigures(part("figures"), state.figures);
}

function tell(message, lost = false) {
  if (changed("connection", message)) part("connection").textContent = message;
  document.body.classList.toggle("lost", lost);
}

async function signIn() {
  tell("");
  part("refusal").hidden = !sessionStorage.getItem("token");
  sessionStorage.removeItem("token");
  part("content").hidden = part("no-model").hidden = true;
  part("sign-in").hidden = false;
  await new Promise((resolve) => (part("sign-in").onsubmit = (event) => resolve(event.preventDefault())));
  // A header holds bytes, and the service compares them with the token's UTF-8.
  sessionStorage.setItem("token", String.fromCharCode(...new TextEncoder().encode(part("token").value.trim())));
  part("token").value = "";
  part("sign-in").hidden = true;
}

async function fetchState() {
  try {
    const state = await (await get(`dashboard/state?model=${encodeURIComponent(location.hash.slice(1))}`, PATIENCE)).json();
    if (!window.Plotly) await loadPlotly();
    heardAt = new Date();
    tell("Live. Times are in UTC.");
    return state;
  } catch (error) {
    if (error instanceof Unauthorized) return signIn().then(fetchState);
    const since = heardAt ? ` This is as of ${heardAt.toISOString().slice(11, 19)} UTC.` : "";
    tell(`Connection lost. Trying again.${since}`, true);
    return null;
  }
}

async function watch() {
  addEventListener("hashchange", () => wake());
  for (;;) {
    const state = document.hidden ? null : await fetchState();
    if (state) await show(state).catch(console.error);
    await new Promise((resolve) => setTimeout((wake = resolve), EVERY));
  }
}

watch();
