// Keeps a page that is marked Live up to date, and says so whenever it is not.

const main = document.querySelector("main");
const live = document.querySelector("#live");
const trouble = document.querySelector("#trouble");
const CONTROLS = "button[id], summary[id]";
const PERIOD = 2000;
const SLOW = 5000;
const REACTION = 600; // A click this soon after a control moved was aimed at what was there before.

let pointer = null;
let pointerIsDown = false;
let updatedAt = new Date();
let moved = { at: 0, ids: new Set() };

// Replacing the page must not take away something that is in use, nor move focus to another job's button.
function reasonToHold() {
  const focused = document.activeElement;
  if (!getSelection().isCollapsed) return "text is selected";
  if (main.querySelector("details[open]")) return "a panel is open";
  if (pointerIsDown || (main.contains(focused) && !focused.id)) return "in use";
  return null;
}

function showBadge() {
  const held = reasonToHold();
  if (live.ariaPressed !== "true") live.textContent = "Not live";
  else if (document.body.classList.contains("stale")) live.textContent = "Out of date";
  else if (main.querySelector("#error")) live.textContent = "Retrying";
  else live.textContent = held && !pointerIsDown ? `Held: ${held}` : "Live";
  live.classList.toggle("held", /^(Held|Retrying)/.test(live.textContent));
}

function showTrouble(reason) {
  const stale = Boolean(reason) && !main.querySelector("#error");
  const since = `${updatedAt.toISOString().slice(11, 19)} UTC`;
  if (stale) trouble.textContent = `This page is as it was at ${since}. ${reason}`;
  trouble.hidden = !stale;
  document.body.classList.toggle("stale", stale);
  showBadge();
}

function boxesOfControls() {
  return new Map([...main.querySelectorAll(CONTROLS)].map((control) => [control.id, control.getBoundingClientRect()]));
}

// The control that the pointer is on or about to reach.
function aimedAt(boxes) {
  const distance = ([, box]) =>
    Math.hypot(Math.max(box.left - pointer.x, pointer.x - box.right, 0), Math.max(box.top - pointer.y, pointer.y - box.bottom, 0));
  return pointer && [...boxes].filter((one) => distance(one) < 80).sort((a, b) => distance(a) - distance(b))[0];
}

// Scroll a control back to where it was, and add room if the page is too short for that.
function keepInPlace(id, box) {
  const drift = () => document.getElementById(id).getBoundingClientRect().top - box.top;
  main.style.marginBottom = `${Math.max(scrollY + drift() + innerHeight - document.body.offsetHeight, 0)}px`;
  scrollBy(0, drift());
  main.style.marginTop = `${Math.max(-drift(), 0)}px`;
}

function replaceWith(fresh) {
  const focusedId = main.contains(document.activeElement) && document.activeElement.id;
  const scrolled = main.querySelector(".workflow")?.scrollLeft;
  const before = boxesOfControls();
  const aim = aimedAt(before);
  // The filters follow from the address alone, and may hold text that has yet to be sent.
  const filters = main.querySelector(".filters");
  if (filters) fresh.querySelector(".filters")?.replaceWith(filters);
  main.replaceChildren(...fresh.childNodes);
  main.style.margin = "";
  if (aim && document.getElementById(aim[0])) keepInPlace(...aim);
  main.querySelector(".workflow")?.scrollTo(scrolled, 0);
  if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
  const hasMoved = ([id, box]) => !(Math.hypot(box.x - before.get(id)?.x, box.y - before.get(id)?.y) < 4);
  moved = { at: performance.now(), ids: new Set([...boxesOfControls()].filter(hasMoved).map(([id]) => id)) };
  updatedAt = new Date();
}

// Fetch the page even while its refresh is held, so that an outage always shows.
async function update() {
  const slow = setTimeout(showTrouble, SLOW, "The dashboard or its database is slow to answer.");
  try {
    const options = { headers: { "X-Refresh": "1" }, redirect: "manual", signal: AbortSignal.timeout(40000) };
    const response = await fetch(location.href, options);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    // The app that mounts the dashboard may answer with its own log-in page, or lead to it.
    const fresh = page.querySelector("main[data-dashboard]");
    if (!response.ok || !fresh) {
      const other = response.status < 404 ? "Reload it to log in again." : `The dashboard answered with status ${response.status}.`;
      showTrouble(fresh?.querySelector("#problem")?.textContent ?? other);
      return false;
    }
    if (main.querySelector("#error")) location.reload();
    else if (!reasonToHold()) replaceWith(fresh);
    showTrouble(null);
    return true;
  } catch {
    showTrouble("The dashboard cannot be reached.");
    return false;
  } finally {
    clearTimeout(slow);
  }
}

async function refresh() {
  const began = performance.now();
  const answered = live.ariaPressed === "true" && !document.hidden && (await update());
  // A database that is slow to answer is asked less often.
  setTimeout(refresh, answered ? Math.max(PERIOD, 8 * Math.min(performance.now() - began, 2000)) : PERIOD);
}

if (live) {
  live.hidden = false;
  live.addEventListener("click", () => {
    live.ariaPressed = String(live.ariaPressed !== "true");
    showBadge();
  });
  for (const type of ["selectionchange", "toggle"]) document.addEventListener(type, showBadge, true);
  for (const type of ["pointermove", "pointerdown", "pointerup", "pointercancel"]) {
    addEventListener(type, (event) => {
      pointer = event.pointerType === "touch" ? null : { x: event.clientX, y: event.clientY };
      pointerIsDown = event.buttons > 0 && type !== "pointercancel";
    });
  }
  document.documentElement.addEventListener("pointerleave", () => (pointer = null));
  // Ignore a click on a control that has only just moved. On a touch screen there is no pointer to keep it
  // under.
  main.addEventListener("click", (event) => {
    const misaimed = moved.ids.has(event.target.closest(CONTROLS)?.id) && performance.now() - moved.at < REACTION;
    if (misaimed && event.detail > 0) event.preventDefault();
  });
  showBadge();
  setTimeout(refresh, PERIOD);
}
