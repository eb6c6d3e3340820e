// Every page works without this. It keeps a page up to date, and adds a few conveniences.

const main = document.querySelector("main");
const live = document.querySelector("#live");
let pointerIsDown = false;

// Replacing the page must not take away something that is in use, nor move focus to another job's button.
function isInUse() {
  const focused = document.activeElement;
  return (
    pointerIsDown ||
    main.querySelector("details[open]") ||
    !getSelection().isCollapsed ||
    (main.contains(focused) && !focused.id)
  );
}

function replaceWith(html) {
  const focusedId = main.contains(document.activeElement) && document.activeElement.id;
  const scrolled = main.querySelector(".workflow")?.scrollLeft;
  const page = new DOMParser().parseFromString(html, "text/html");
  main.replaceChildren(...page.querySelector("main").childNodes);
  main.querySelector(".workflow")?.scrollTo(scrolled, 0);
  if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
}

async function refresh() {
  const began = performance.now();
  if (live.ariaPressed === "true" && !document.hidden && !isInUse()) {
    try {
      const options = { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(15000) };
      const response = await fetch(location.href, options);
      if (!response.ok) throw new Error(response.statusText);
      const html = await response.text();
      if (!isInUse()) replaceWith(html);
      live.textContent = "Live";
    } catch {
      live.textContent = "Out of date";
    }
    live.classList.toggle("bad", live.textContent !== "Live");
  }
  // A database that is slow to answer is asked less often.
  setTimeout(refresh, Math.max(2000, 8 * Math.min(performance.now() - began, 2000)));
}

if (live) {
  live.hidden = false;
  live.addEventListener("click", () => (live.ariaPressed = String(live.ariaPressed !== "true")));
  setTimeout(refresh, 2000);
}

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
  pointerIsDown = true;
  for (const menu of main.querySelectorAll(".menu[open]")) menu.open = menu.contains(event.target);
  const plot = event.target.closest(".plot");
  if (plot && event.pointerType === "mouse" && event.button === 0) zoomByDragging(plot, event);
});
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (pointerIsDown = false));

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
  plot.onpointerup = (event) => {
    brush.remove();
    const [from, to] = range(event);
    const since = Number(plot.dataset.since);
    const length = plot.dataset.until - since;
    if (to - from < 0.01) return;
    location.search = new URLSearchParams({
      span: ((to - from) * length).toFixed(3),
      until: (since + to * length).toFixed(3),
    });
  };
}
