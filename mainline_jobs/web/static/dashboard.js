// Every page works without this. It adds a few conveniences, and guards against slips of the hand.

import "./live.js";

const main = document.querySelector("main");

// A notice of success disappears by itself. A notice of failure stays until a click, because someone who
// missed it would think that the change had been made.
const notice = document.querySelector(".notice");
if (notice?.matches(".retrying")) addEventListener("click", () => notice.remove());
else setTimeout(() => notice?.remove(), 8000);

// The second click of a double click may land on the next page, and on another button.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("main form[method=post] button")) event.preventDefault();
});
let submitted = false;
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (submitted) event.preventDefault();
  submitted = true;
  // Allow another try later, in case the user has stopped the page from loading.
  setTimeout(() => (submitted = false), 5000);
});

// A bulk change applies the filter that the page was loaded with, so the fields must show that one.
const filters = main.querySelector(".filters");
addEventListener("pageshow", (event) => (event.persisted ? location.reload() : filters?.reset()));
const isBulk = (menu) => menu.open && menu.querySelector("[name=count]");
main.addEventListener("toggle", (event) => isBulk(event.target) && filters?.reset(), true);
filters?.addEventListener("input", () => main.querySelector(".menu[open]")?.removeAttribute("open"));

// Check the payload here, because the server's refusal would reload the page and lose what was typed.
main.addEventListener("input", ({ target }) => {
  if (target.id !== "signal-payload") return;
  try {
    JSON.parse(target.value);
    target.setCustomValidity("");
  } catch {
    target.setCustomValidity('This is not JSON. Write it as true, 42, "text in quotes" or {"ok": true}.');
  }
});

const workflow = main.querySelector(".workflow");
if (workflow) {
  const [box, job] = [workflow, workflow.querySelector("[aria-current]")].map((e) => e.getBoundingClientRect());
  workflow.scrollLeft = job.left - box.left - (box.width - job.width) / 2;
}

addEventListener("keydown", (event) => {
  const menu = main.querySelector(".menu[open]");
  if (event.key === "Escape" && menu) {
    menu.open = false;
    menu.querySelector("summary").focus();
  }
});

addEventListener("pointerdown", (event) => {
  for (const menu of main.querySelectorAll(".menu[open]")) menu.open = menu.contains(event.target);
  const plot = event.target.closest(".plot");
  if (plot && event.isPrimary && event.button === 0) zoomByDragging(plot, event);
});

function zoomByDragging(plot, down) {
  const box = plot.getBoundingClientRect();
  const share = (event) => Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1);
  const range = (event) => [share(down), share(event)].sort((a, b) => a - b);
  const brush = plot.appendChild(Object.assign(document.createElement("div"), { className: "brush" }));
  plot.setPointerCapture(down.pointerId);
  plot.onpointermove = (event) => {
    const [from, to] = range(event);
    Object.assign(brush.style, { left: `${from * 100}%`, width: `${(to - from) * 100}%` });
  };
  const stop = () => {
    brush.remove();
    plot.onpointermove = plot.onpointerup = null;
  };
  plot.onpointercancel = stop; // A finger that moves up or down is scrolling.
  plot.onpointerup = (event) => {
    stop();
    const [from, to] = range(event);
    const since = Number(plot.dataset.since);
    const length = plot.dataset.until - since;
    if ((to - from) * box.width < 10) return;
    location.search = new URLSearchParams({
      span: ((to - from) * length).toFixed(3),
      until: (since + to * length).toFixed(3),
    });
  };
}
