"use strict";

// Highlights every element with the same `data-key` as `element`, and no other.
function highlightKey(element) {
  const key = element?.closest?.("[data-key]")?.dataset.key;
  for (const previous of document.querySelectorAll(".highlighted")) {
    previous.classList.remove("highlighted");
  }
  if (!key) return;
  for (const match of document.querySelectorAll(`[data-key="${key}"]`)) {
    match.classList.add("highlighted");
  }
}
addEventListener("pointerover", ({ target }) => {
  highlightKey(target.closest("[data-key]") ?? document.activeElement);
});
addEventListener("focusin", ({ target }) => highlightKey(target));
addEventListener("focusout", () => highlightKey(null));

function openDialog(templateId) {
  const dialog = document.querySelector("dialog");
  const content = document.getElementById(templateId).content.cloneNode(true);
  dialog.lastElementChild.replaceChildren(content);
  dialog.showModal();
  dialog.scrollTop = 0;
}

function downloadNames() {
  const rows = [...document.querySelectorAll("[data-concept]")].map((input) => {
    // The apostrophe stops a spreadsheet from evaluating a name as a formula.
    const name = input.value.trim().replace(/^'*[=+@-]/, "'$&");
    return `${input.dataset.concept},"${name.replaceAll('"', '""')}"\r\n`;
  });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeffconcept,name\r\n", ...rows], { type: "text/csv" }));
  link.download = "names.csv";
  link.click();
}

function acceptProposal(button) {
  const input = button.closest("header").querySelector("input");
  input.value ||= button.dataset.proposal;
}

addEventListener("click", ({ target }) => {
  const dialogButton = target.closest("[data-template]");
  const proposalButton = target.closest("[data-proposal]");
  if (dialogButton) openDialog(dialogButton.dataset.template);
  else if (proposalButton) acceptProposal(proposalButton);
  else if (target.matches("dialog")) target.close();
  else if (target.id === "save-names") downloadNames();
  else if (target.id === "accept-all") document.querySelectorAll("[data-proposal]").forEach(acceptProposal);
  else highlightKey(target);
});

// In a notebook, the iframe is resized to the height of its content.
if (window.frameElement) {
  new ResizeObserver(() => {
    frameElement.style.height = `${document.documentElement.offsetHeight + 1}px`;
  }).observe(document.body);
}
