// The detail dialog: one photo's prediction, its most influential labels, its evidence, and the ignored boxes.

import { awaitDialogResult, createElement, createTile, getElement, postAction, showMessage } from "./shared.js";

// As a fraction of the photo's side. A smaller drag is treated as a click.
const MIN_BOX_SIDE = 0.01;
const MAX_IMAGE_HEIGHT_VH = 48;

const dialog = getElement("detail-dialog");
const frame = getElement("image-frame");
const image = getElement("detail-image");
const evidence = getElement("evidence");
const evidenceStatus = getElement("evidence-status");

let ignoredBoxes = [];
addEventListener("state", (event) => (ignoredBoxes = event.detail.ignored ?? []));

// A box is [left, top, right, bottom], in fractions of the photo.
function drawBoxes(...pendingBoxes) {
  const overlays = [...ignoredBoxes, ...pendingBoxes].map(([left, top, right, bottom]) => {
    const overlay = createElement("span", { className: "box" });
    overlay.style.inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
    return overlay;
  });
  frame.replaceChildren(image, ...overlays);
}

// Returns the box between two pointer events, clipped to the frame.
function computeBox(...events) {
  const { x, y, width, height } = frame.getBoundingClientRect();
  const clampFraction = (fraction) => Math.min(1, Math.max(0, fraction));
  const xs = events.map((event) => clampFraction((event.clientX - x) / width));
  const ys = events.map((event) => clampFraction((event.clientY - y) / height));
  return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
}

const exceedsMinimumSize = ([left, top, right, bottom]) => Math.min(right - left, bottom - top) > MIN_BOX_SIDE;

frame.onpointerdown = (downEvent) => {
  frame.setPointerCapture(downEvent.pointerId);
  frame.onpointermove = (moveEvent) => drawBoxes(computeBox(downEvent, moveEvent));
  frame.onpointerup = async (upEvent) => {
    frame.onpointermove = frame.onpointerup = null;
    const box = computeBox(downEvent, upEvent);
    if (exceedsMinimumSize(box) && confirm("Ignore this region in every photo? They are all read again.")) {
      await postAction("ignore", { box }).catch((error) => showMessage(error.message));
    }
    drawBoxes();
  };
};

// The frame must have the image's exact size, since boxes are fractions of it.
image.onload = () => (frame.style.maxWidth = `${(MAX_IMAGE_HEIGHT_VH * image.naturalWidth) / image.naturalHeight}vh`);

evidence.onload = () => {
  const report = evidence.contentDocument;
  if (!report.querySelector("main")) {
    evidenceStatus.textContent = "There is no evidence to show yet.";
    return;
  }
  report.querySelectorAll("body > header, footer, .help").forEach((element) => element.remove());
  report.querySelector("main").style.padding = 0;
  report.onkeydown = (event) => event.key === "Escape" && dialog.close();
  evidenceStatus.textContent = "A model that was trained on your labels alone sees it so. It may guess otherwise.";
  evidence.hidden = false;
  evidence.style.height = `${report.body.scrollHeight + 40}px`;
};

// Resolves to "like" if the user asks for similar photos.
export async function showDetail(photoIndex) {
  const photo = await postAction("about", { number: photoIndex });
  const prefix = photo.label ? "You labelled it " : photo.guess ? "Guessed " : "No guess yet";
  getElement("detail-title").replaceChildren(prefix, createElement("strong", {}, photo.label ?? photo.guess));
  getElement("file-name").textContent = image.alt = photo.name;
  image.src = `photo/${photoIndex}`;
  getElement("influential-photos").replaceChildren(...photo.deciding.map((labelledPhoto) => createTile(labelledPhoto)));
  evidence.hidden = true;
  evidenceStatus.textContent = photo.hasEvidence ? "Finding the evidence…" : "Label two classes to see evidence.";
  if (photo.hasEvidence) evidence.src = `evidence/${photoIndex}`;
  drawBoxes();
  return awaitDialogResult(dialog);
}
