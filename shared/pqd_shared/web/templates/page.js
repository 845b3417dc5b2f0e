"use strict";
// The server renders all HTML. This script refreshes it, and submits forms to the JSON API.
const getById = (id) => document.getElementById(id);
const token = new URLSearchParams(location.search).get("token");
const authHeaders = token ? { Authorization: `Bearer ${token}` } : {};
let lastResponseTime = new Date();
let submissionCount = 0; // A refresh that began before a submission is stale.

async function fetchDocument(url) {
  const response = await fetch(url, { headers: authHeaders, signal: AbortSignal.timeout(20000) });
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Nodes with equal keys are the same control or row, so patching never changes a focused button's action.
function getKey(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const subject = node.matches(":is(tr, li):not([id])") ? (node.querySelector("a, form") ?? node) : node;
  const names = ["id", "href", "name", ...(subject.matches("button, [type=checkbox]") ? ["value"] : [])];
  const action = subject.closest("form")?.dataset.send;
  return [node.nodeName, action, ...names.map((name) => subject.getAttribute(name))].join("|");
}

const CLIENT_ATTRIBUTES = new Set(["open", "aria-busy", "tabindex"]);

// Mutates `node` to match `updated`. Retained nodes keep their focus, typed text and scroll position.
function patchNode(node, updated) {
  if (node.isEqualNode(updated)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) return void (node.nodeValue = updated.nodeValue);
  for (const name of new Set([...node.getAttributeNames(), ...updated.getAttributeNames()])) {
    const value = updated.getAttribute(name);
    if (CLIENT_ATTRIBUTES.has(name) || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  const candidates = Map.groupBy(node.children, getKey);
  const pairs = [...updated.childNodes].map((child) => [child, candidates.get(getKey(child))?.shift()]);
  const retained = new Set(pairs.map(([, match]) => match));
  for (const child of [...node.children]) if (!retained.has(child)) child.remove();
  let cursor = node.firstChild;
  for (let [child, match] of pairs) {
    if (child.nodeType === Node.TEXT_NODE && cursor?.nodeType === Node.TEXT_NODE) match = cursor;
    while (match && cursor && cursor !== match && !retained.has(cursor)) {
      cursor = cursor.nextSibling;
      cursor.previousSibling.remove();
    }
    if (match) patchNode(match, child);
    if (match && match === cursor) cursor = cursor.nextSibling;
    else node.insertBefore(match ?? child, cursor);
  }
  while (cursor?.nextSibling) cursor.nextSibling.remove();
  cursor?.remove();
}

// Patches `block`, then restores the typed text and the focus of controls that were replaced.
function patchBlock(block, updated) {
  if (!updated) return;
  const focused = block.contains(document.activeElement) ? document.activeElement : null;
  const typed = [...block.querySelectorAll("input")].filter((input) => input.value !== input.defaultValue);
  patchNode(block, updated);
  const findMatch = (old) =>
    old.isConnected ? old : [...block.querySelectorAll(old.localName)].find((node) => getKey(node) === getKey(old));
  for (const input of typed) if (!input.isConnected && findMatch(input)) findMatch(input).value = input.value;
  if (focused && focused !== document.activeElement) {
    (findMatch(focused) ?? Object.assign(block, { tabIndex: -1 })).focus({ preventScroll: true });
  }
}

async function refreshBlocks(selector, url) {
  const initialCount = submissionCount;
  const updated = await fetchDocument(url);
  for (const block of document.querySelectorAll(selector)) {
    if (initialCount === submissionCount) patchBlock(block, updated.getElementById(block.id)?.cloneNode(true));
  }
}

// Waits `intervalMs` after each response, so that requests cannot queue up on a slow server.
async function pollBlocks(selector, intervalMs) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    const block = document.querySelector(selector);
    if (!block || document.hidden || !getById("auto-refresh").checked) continue;
    try {
      await refreshBlocks(selector, block.dataset.live || location.href);
      lastResponseTime = new Date();
      getById("connection-error").hidden = true;
    } catch {
      const since = lastResponseTime.toLocaleTimeString([], { timeZoneName: "short" });
      getById("connection-error").textContent = `No response since ${since}, so this page is out of date. Check that the service is running.`;
      getById("connection-error").hidden = false;
    }
  }
}

function collectFields(form, button) {
  const fields = {};
  for (const [name, value] of new FormData(form, button)) {
    if (name.endsWith("[]")) (fields[name.slice(0, -2)] ??= []).push(value);
    else if (value !== "") fields[name] = value;
  }
  for (const list of form.querySelectorAll("[name$='[]']")) fields[list.name.slice(0, -2)] ??= [];
  // Unchanged checkboxes are left out, so that the server chooses as it does for the API and the command.
  const boxes = [...form.querySelectorAll("[data-preselected] input")];
  if (boxes.length && boxes.every((box) => box.checked === box.defaultChecked)) delete fields[boxes[0].name.slice(0, -2)];
  return fields;
}

function saveDownload(content, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(content), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

async function submitForm(form, button) {
  const [method, url] = form.dataset.send.split(" ");
  const fields = collectFields(form, button);
  const headers = { ...authHeaders, "Content-Type": "application/json" };
  const response = await fetch(url, { method, headers, body: JSON.stringify(fields) });
  if (!response.ok) throw new Error((await response.json()).error);
  const name = response.headers.get("Content-Disposition")?.match(/"(.*)"/)[1];
  if (name) saveDownload(await response.blob(), name);
  const message = name ? `Saved ${name}. ${form.dataset.saved}` : (await response.json()).message;
  submissionCount += 1;
  form.reset();
  for (const details of form.querySelectorAll("details")) details.open = false;
  patchBlock(getById("main"), (await fetchDocument(location.href)).getElementById("main"));
  return message;
}

function showToast(message, tone) {
  Object.assign(getById("toast"), { textContent: message, className: `note ${tone}` });
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.send) return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  try {
    showToast(await submitForm(form, event.submitter), "good");
    getById("toast").focus();
  } catch (error) {
    showToast(error instanceof TypeError ? "The service did not respond. Check that it is running." : error.message, "bad");
  }
  form.ariaBusy = null;
});
// The second click of a double click can land on the button that has replaced the first one.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("[data-send] button")) event.preventDefault();
});
getById("toast").addEventListener("click", () => showToast("", ""));
document.addEventListener("keydown", (event) => event.key === "Escape" && showToast("", ""));

// The cycle checkboxes are one tab stop (roving tabindex), and a grid for the arrow keys.
const listCycleBoxes = () => [...document.querySelectorAll(".cycles input")];
const countPhases = () => document.querySelectorAll(".cycles > :first-child input").length;
let anchorIndex = -1;

document.addEventListener("keydown", (event) => {
  const step = { ArrowUp: -1, ArrowDown: 1, ArrowLeft: -countPhases(), ArrowRight: countPhases() }[event.key];
  if (!step || event.altKey || !event.target.matches(".cycles input")) return;
  event.preventDefault();
  const next = listCycleBoxes()[listCycleBoxes().indexOf(event.target) + step];
  if (!next) return;
  for (const box of listCycleBoxes()) box.tabIndex = box === next ? 0 : -1;
  next.focus();
});

document.addEventListener("click", ({ target, shiftKey }) => {
  const boxes = listCycleBoxes();
  if (target.matches("[data-clear]")) boxes.forEach((box) => (box.checked = false));
  const index = boxes.indexOf(target);
  if (index < 0) return;
  if (shiftKey && anchorIndex >= 0) {
    const isBetween = (value, a, b) => Math.min(a, b) <= value && value <= Math.max(a, b);
    const coordinates = [(n) => n % countPhases(), (n) => Math.floor(n / countPhases())];
    const isInRange = (n) => coordinates.every((coordinate) => isBetween(coordinate(n), coordinate(index), coordinate(anchorIndex)));
    boxes.filter((_, n) => isInRange(n)).forEach((box) => (box.checked = target.checked));
  }
  anchorIndex = index;
});

pollBlocks("[data-live]", 500);
pollBlocks("[data-refresh]", 4000);
