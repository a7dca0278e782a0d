// The photo grid, the class list and the keyboard shortcuts.

import { showDetail } from "./detail.js";
import {
  ERROR_SECONDS, awaitDialogResult, createElement, createTile, enqueueAction, formatCount, formatNumber, getElement, postAction, showMessage,
} from "./shared.js";

const ADVICE_MESSAGES = {
  "good enough": "You can stop: the guesses are very likely over 90% right.",
  settled: "You can stop: more labels hardly change the guesses.",
};
const CONFIRMATION_SECONDS = 2;
const STARTUP_POLL_INTERVAL_MS = 300;
const POLL_INTERVAL_MS = 2000;

let classes = [];
// The `postAction` arguments that produced `sections`.
let currentView = ["round"];
let sections = [];
// [currentView, sections] from before each action that can be undone.
const undoStack = [];

const isSelected = (tile) => tile.ariaSelected === "true";
const getTiles = (container = getElement("grid")) => [...container.querySelectorAll(".tile")];
const getSelectedTiles = () => getTiles().filter(isSelected);
const getFocusedTile = () => getTiles().find((tile) => tile === document.activeElement);
const getTargetTiles = () => (getSelectedTiles().length ? getSelectedTiles() : [getFocusedTile()].filter(Boolean));
const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
const createButton = (action, properties, ...children) => createElement("button", { onclick: () => enqueueAction(action), ...properties }, ...children);
const createKeyHint = (classIndex) => classIndex < 9 && createElement("kbd", {}, classIndex + 1);

function renderState(state) {
  const labelledCount = state.classes.reduce((sum, { labelled }) => sum + labelled, 0);
  const encodingStatus = state.busy ? ` · reading, ${formatNumber(state.encoded)} so far` : "";
  getElement("progress").textContent = state.fault || `${formatNumber(labelledCount)} of ${formatCount(state.photos, "photo")} labelled${encodingStatus}`;
  getElement("finish").disabled = !state.canFinish;
  if (JSON.stringify(classes) !== JSON.stringify(state.classes)) {
    classes = state.classes;
    renderClasses();
  }
  renderEstimate(state.estimate ?? {});
}

function renderEstimate({ checked, accuracy, interval, advice }) {
  const paragraphs = interval
    ? [
        createElement("p", {}, createElement("strong", {}, formatPercent(accuracy)), " of guesses are right"),
        createElement("p", { className: "small" }, `${interval.map(formatPercent).join(" to ")}, from ${formatCount(checked, "photo")} drawn at random.`),
        createElement("p", { className: "advice" }, ADVICE_MESSAGES[advice]),
      ]
    : [createElement("p", { className: "small" }, "Each round holds a few photos drawn at random. After 20 of those, the accuracy appears here.")];
  getElement("estimate").replaceChildren(...(classes.length > 1 ? paragraphs : []));
}

function renderClasses() {
  const createLabelButton = ({ name }, index) => createButton(() => labelTiles(getTargetTiles(), name), {}, createKeyHint(index), " ", name);
  getElement("classes").replaceChildren(...classes.map(createClassItem));
  getElement("label-buttons").replaceChildren(...classes.map(createLabelButton));
  getElement("class-names").replaceChildren(...classes.map(({ name }) => createElement("option", { value: name })));
}

function createClassItem({ name, labelled, guessed }, index) {
  const counts = createElement("small", {}, `${labelled} + ${formatNumber(guessed)}`);
  return createElement(
    "li",
    {},
    createButton(() => openView("class", { name }), { title: `${labelled} labelled, ${guessed} guessed` }, createKeyHint(index), createElement("span", {}, name), counts),
    createButton(() => renameClass(name), { className: "rename", ariaLabel: `Rename or merge ${name}`, title: "Rename or merge" }, "✎"),
  );
}

function renderGrid(focusIndex = 0) {
  sections = sections.filter((section) => section.photos.length);
  getElement("grid").replaceChildren(...sections.map(createSection));
  getElement("next-round").hidden = false;
  getElement("hint").textContent = !sections.length
    ? "Nothing is left here."
    : sections.some((section) => section.guess)
      ? "Most of these are the hardest calls. Relabel those that are wrong, then confirm the rest of each group."
      : "Name each group, or select some of its photos and name those. Two classes are enough to start guessing.";
  renderSelection();
  getTiles().at(Math.min(focusIndex, getTiles().length - 1))?.focus();
}

function createSection({ title, guess: predictedClass, photos }) {
  const list = createElement("div", { className: "photos", role: "listbox", ariaMultiSelectable: "true", ariaLabel: title });
  for (const photo of photos) {
    const tile = Object.assign(createTile(photo, !predictedClass), { tabIndex: 0, role: "option", ariaSelected: "false" });
    tile.append(createElement("span", { className: "checkbox" }));
    tile.onclick = (event) => {
      const isSelecting = event.target.matches(".checkbox") || event.shiftKey || event.ctrlKey || event.metaKey || getSelectedTiles().length;
      enqueueAction(() => (isSelecting ? toggleSelection([tile]) : openDetail(tile)));
    };
    list.append(tile);
  }
  list.submitSection = () => (predictedClass ? labelTiles(getTiles(list), predictedClass) : promptForClass(getTiles(list)));
  const heading = createElement("h2", {}, title, " ", createElement("strong", {}, predictedClass));
  const submitButton = predictedClass
    ? createButton(list.submitSection, { className: "primary" }, photos.length > 1 ? `All ${photos.length} are right` : "It is right")
    : createButton(list.submitSection, {}, "Name these");
  return createElement("section", {}, createElement("div", { className: "row" }, heading, submitButton), list);
}

function renderSelection() {
  const selectedCount = getSelectedTiles().length;
  getElement("selection-bar").hidden = !selectedCount;
  getElement("selected-count").textContent = `${selectedCount} selected`;
}

function toggleSelection(tiles, shouldSelect = !tiles.every(isSelected)) {
  tiles.forEach((tile) => (tile.ariaSelected = String(shouldSelect)));
  renderSelection();
}

async function openView(...view) {
  sections = await postAction(...view);
  currentView = view;
  renderGrid();
  scrollTo(0, 0);
}

async function postUndoableAction(action, parameters) {
  await postAction(action, parameters);
  undoStack.push([currentView, structuredClone(sections)]);
}

// Tiles are removed from the grid only after the server has saved the change.
async function submitPhotos(tiles, action, parameters, confirmation) {
  if (!tiles.length) return showMessage("Select a photo first.");
  const focusIndex = getTiles().indexOf(tiles[0]);
  const photoIndices = tiles.map((tile) => tile.photo.number);
  await postUndoableAction(action, { photos: photoIndices, ...parameters });
  showMessage(`${formatCount(photoIndices.length, "photo")} ${confirmation}`, CONFIRMATION_SECONDS);
  sections.forEach((section) => (section.photos = section.photos.filter((photo) => !photoIndices.includes(photo.number))));
  return sections.some((section) => section.photos.length) ? renderGrid(focusIndex) : openView("round");
}

const labelTiles = (tiles, name) => submitPhotos(tiles, "label", { name }, `labelled ${name}`);

// Resolves to the entered text, or to "" if the dialog was cancelled.
async function promptText(label, initialValue = "") {
  const input = getElement("prompt-input");
  getElement("prompt-label").textContent = label;
  input.value = initialValue;
  const result = awaitDialogResult(getElement("prompt-dialog"));
  input.select();
  return (await result) && input.value;
}

// Labels `tiles` with the entered class name. With no tiles, it only adds the class.
async function promptForClass(tiles) {
  const name = await promptText(tiles.length ? `The class of ${formatCount(tiles.length, "photo")}` : "A new class");
  if (name) await (tiles.length ? labelTiles(tiles, name) : postUndoableAction("add", { name }));
}

async function renameClass(name) {
  const newName = await promptText(`Rename ${name}, or give another class's name to merge them`, name);
  if (!newName) return;
  await postUndoableAction("rename", { name, to: newName });
  await openView("round");
}

const openSimilar = (tile) => tile && openView("like", { number: tile.photo.number });

async function openDetail(tile) {
  if (tile && (await showDetail(tile.photo.number)) === "like") await openSimilar(tile);
}

// One of `columnStep` and `rowStep` is ±1, and the other 0.
function moveFocus(columnStep, rowStep) {
  const tiles = getTiles();
  const focusedTile = getFocusedTile();
  if (!focusedTile) return tiles[0]?.focus();
  if (columnStep) return tiles[tiles.indexOf(focusedTile) + columnStep]?.focus();
  const origin = focusedTile.getBoundingClientRect();
  const computeDistance = (tile) => {
    const { x, y } = tile.getBoundingClientRect();
    return (y - origin.y) * rowStep > 1 ? 100 * Math.abs(y - origin.y) + Math.abs(x - origin.x) : Infinity;
  };
  const [nearestTile] = tiles.filter((tile) => computeDistance(tile) < Infinity).sort((a, b) => computeDistance(a) - computeDistance(b));
  nearestTile?.focus();
}

async function undoAction() {
  if (!(await postAction("undo"))) return showMessage("There is nothing to undo.");
  showMessage("Undone", CONFIRMATION_SECONDS);
  if (!undoStack.length) return openView(...currentView);
  [currentView, sections] = undoStack.pop();
  renderGrid();
}

async function finishReview() {
  const dialog = getElement("finish-dialog");
  if (getElement("finish").disabled || !(await awaitDialogResult(dialog))) return;
  showMessage("Training the model, and writing…", 0);
  const outputPaths = await postAction("finish", { folders: dialog.querySelector(":checked").value });
  showMessage(["Wrote", ...outputPaths].join("\n"), 0);
}

// By the `data-action` attribute of a button.
const BUTTON_ACTIONS = {
  round: () => openView("round"),
  name: () => promptForClass(getTargetTiles()),
  skip: () => submitPhotos(getTargetTiles(), "skip", {}, "skipped"),
  clear: () => toggleSelection(getTiles(), false),
  undo: undoAction,
  finish: finishReview,
};
const KEY_ACTIONS = {
  r: BUTTON_ACTIONS.round,
  n: BUTTON_ACTIONS.name,
  s: BUTTON_ACTIONS.skip,
  z: undoAction,
  f: finishReview,
  escape: BUTTON_ACTIONS.clear,
  arrowleft: () => moveFocus(-1, 0),
  arrowright: () => moveFocus(1, 0),
  arrowup: () => moveFocus(0, -1),
  arrowdown: () => moveFocus(0, 1),
  " ": () => toggleSelection([getFocusedTile()].filter(Boolean)),
  a: () => toggleSelection(getTiles(getFocusedTile()?.parentElement)),
  enter: () => getFocusedTile()?.parentElement.submitSection(),
  e: () => openDetail(getFocusedTile()),
  m: () => openSimilar(getFocusedTile()),
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const activatesButton = event.target.matches("button") && (key === "enter" || key === " ");
  const hasModifier = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  // Auto-repeat must not confirm sections that the user has not looked at.
  const isAutoRepeat = event.repeat && !key.startsWith("arrow");
  if (document.querySelector("dialog[open]") || activatesButton || hasModifier || isAutoRepeat) return;
  const shortcutClass = /^[1-9]$/.test(key) && classes[key - 1];
  const action = shortcutClass ? () => labelTiles(getTargetTiles(), shortcutClass.name) : KEY_ACTIONS[key];
  if (!action) return;
  event.preventDefault();
  enqueueAction(action);
});
for (const button of document.querySelectorAll("[data-action]")) button.onclick = () => enqueueAction(BUTTON_ACTIONS[button.dataset.action]);

const refreshState = () => postAction("state").catch((error) => showMessage(error.message, ERROR_SECONDS));

let hasStarted = false;
let pollTimer;
addEventListener("state", ({ detail: state }) => {
  renderState(state);
  if (state.encoded && !hasStarted) enqueueAction(BUTTON_ACTIONS.round);
  hasStarted ||= state.encoded > 0;
  clearTimeout(pollTimer);
  if (state.busy && !state.fault) pollTimer = setTimeout(refreshState, hasStarted ? POLL_INTERVAL_MS : STARTUP_POLL_INTERVAL_MS);
});
// Another tab, or an editor, may have changed the labels.
addEventListener("focus", refreshState);
refreshState();
