// The box at the foot of the page, with Send, Stop and the ways to attach a picture.

import { $, isComposing } from "./dom.js";
import { Draft, mayAttach } from "./draft.js";
import { recall, remember } from "./preferences.js";

/** `send` says whether it took the question. */
export function setUpComposer({ send, stop }) {
  const keepText = () => remember("draft", $("message").value, "sessionStorage");
  const draft = new Draft($("form"), (question) => {
    if (!send(question)) return;
    draft.set({ text: "", pictures: [] });
    keepText();
  });
  $("message").value ||= recall("draft", "sessionStorage") ?? "";
  $("message").oninput = keepText;

  $("stop").onclick = stop;
  addEventListener("keydown", (event) => {
    const closes = event.defaultPrevented || document.querySelector(":modal, :popover-open");
    if (event.key === "Escape" && !isComposing(event) && !closes) stop();
  });

  $("attach").onclick = () => {
    if (mayAttach()) $("files").click();
  };
  $("files").onchange = () => {
    draft.attach($("files").files);
    $("files").value = ""; // so that the same file can be chosen again
  };
  const outline = (on) => document.querySelector("main").classList.toggle("dropping", on);
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would leave the page to show the file
      outline(type === "dragover");
      if (type === "drop") draft.attach(event.dataTransfer.files);
    });
  }
}

export function showBusy(busy) {
  if (!busy && document.activeElement === $("stop")) $("send").focus();
  $("stop").hidden = !busy;
  $("send").ariaDisabled = busy; // not `disabled`, which would drop the keyboard's focus
}
