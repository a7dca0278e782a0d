// Server requests and DOM helpers. User-supplied text is only ever inserted as text nodes.

export const ERROR_SECONDS = 10;

export const getElement = (id) => document.getElementById(id);
export const formatNumber = (number) => number.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

// Falsy children other than 0 are omitted.
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

// The tile's badge shows the photo's label, or else its predicted class if `showsPrediction`.
export function createTile(photo, showsPrediction) {
  const badgeText = photo.label ?? (showsPrediction && photo.guess && `${photo.guess}?`);
  return createElement(
    "div",
    { className: "tile", title: photo.name, photo },
    createElement("img", { src: `thumbnail/${photo.number}`, alt: photo.name, loading: "lazy" }),
    badgeText && createElement("span", { className: photo.label ? "badge labelled" : "badge" }, badgeText),
  );
}

let messageTimer;
// With `seconds` of 0, the message stays until the next one.
export function showMessage(text, seconds = 4) {
  const message = Object.assign(getElement("message"), { textContent: text, hidden: false });
  clearTimeout(messageTimer);
  if (seconds) messageTimer = setTimeout(() => (message.hidden = true), 1000 * seconds);
}

// Returns the action's result. Every response also has the session's state, which is dispatched as a "state" event.
export async function postAction(action, parameters = {}) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(parameters), referrerPolicy: "same-origin" };
  const response = await fetch(action, request).catch(() => {
    throw new Error("veduta has stopped. Your labels are saved: run the command again to go on.");
  });
  const { error, result, state } = await response.json();
  if (error) throw new Error(error);
  dispatchEvent(new CustomEvent("state", { detail: state }));
  return result;
}

let actionQueue = Promise.resolve();
// Actions run sequentially, so that each key press acts on the result of the previous one.
export function enqueueAction(action) {
  actionQueue = actionQueue.then(action).catch((error) => showMessage(error.message, ERROR_SECONDS));
}

// Opens `dialog`, and resolves to its return value, which is empty if it was cancelled.
export function awaitDialogResult(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}
