// Labels are inserted only through textContent, so they are never parsed as HTML.
"use strict";

const FLICKER_MS = 500;

function bindControls(controls) {
  const figure = controls.closest("figure");
  const slider = controls.querySelector("input");
  onToggle(controls.querySelector(".outlines"), (isPressed) => figure.classList.toggle("outlines-hidden", !isPressed));
  onToggle(controls.querySelector(".enlarge"), (isPressed) => figure.classList.toggle("large", isPressed));
  if (!slider) return;
  const updateOpacity = () => figure.querySelector(".upper").setAttribute("opacity", slider.value / 100);
  const toggleImage = () => {
    slider.value = slider.value < 50 ? 100 : 0;
    updateOpacity();
  };
  let timer;
  slider.addEventListener("input", updateOpacity);
  onToggle(controls.querySelector(".flicker"), (isPressed) => {
    clearInterval(timer);
    if (isPressed) timer = setInterval(toggleImage, FLICKER_MS);
  });
}

function onToggle(button, callback) {
  button.addEventListener("click", () => {
    const isPressed = button.getAttribute("aria-pressed") === "false";
    button.setAttribute("aria-pressed", isPressed);
    callback(isPressed);
  });
}

function describeCell(image, event) {
  const { names, label, directed, values } = (image.matrix ??= JSON.parse(image.dataset.matrix));
  const box = image.getBoundingClientRect();
  const toIndex = (fraction) => Math.max(0, Math.min(names.length - 1, Math.floor(fraction * names.length)));
  const row = toIndex((event.clientY - box.top) / box.height);
  const column = toIndex((event.clientX - box.left) / box.width);
  const pair = `${names[row]} ${directed ? "→" : "↔"} ${names[column]}`;
  if (!values) return pair;
  image.values ??= new Float32Array(Uint8Array.from(atob(values), (c) => c.charCodeAt(0)).buffer);
  const value = image.values[row * names.length + column];
  const rounded = Math.abs(value) >= 100 ? Math.round(value) : Number(value.toPrecision(3));
  return `${pair}\n${label}: ${Number.isNaN(value) ? "n/a" : rounded}`;
}

function showTooltip(event) {
  const tip = document.getElementById("tip");
  const target = event.target.closest?.("[data-tip], [data-matrix]");
  tip.hidden = !target;
  if (!target) return;
  tip.textContent = target.dataset.tip ?? describeCell(target, event);
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
}

// A cell sorts by its data-value where it has one. Missing values come last in both directions.
function sortBy(heading) {
  const table = heading.closest("table");
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const collator = new Intl.Collator("en", { numeric: true });
  const compareRows = ([a], [b]) =>
    typeof a === "string"
      ? sign * collator.compare(a, b)
      : Number.isNaN(a) - Number.isNaN(b) || sign * (a - b) || 0;
  const keyed = Array.from(table.tBodies[0].rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return ["value" in cell.dataset ? parseFloat(cell.dataset.value) : cell.textContent, row];
  });
  table.tBodies[0].replaceChildren(...keyed.sort(compareRows).map(([, row]) => row));
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

function filterRows(input) {
  const query = input.value.toLowerCase();
  for (const row of input.closest(".table").querySelector("tbody").rows) {
    row.hidden = !row.textContent.toLowerCase().includes(query);
  }
}

document.querySelectorAll(".controls").forEach(bindControls);
document.addEventListener("pointermove", showTooltip);
for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}
for (const input of document.querySelectorAll(".filter")) {
  input.addEventListener("input", () => filterRows(input));
}
