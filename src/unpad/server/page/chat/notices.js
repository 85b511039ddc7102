// Messages that belong to no one answer.

import { $, element, iconButton } from "./dom.js";

const TOAST_MS = 2500;
const shown = new Map();
let toastTimer;

/** A problem that stays until it is mended or dismissed. The next of its kind replaces it. */
export function showNotice(kind, text, action) {
  if (shown.get(kind)?.firstChild.textContent === text) return;
  clearNotice(kind);
  const notice = element("div", { className: "notice", role: "alert" }, element("span", {}, text));
  if (action) notice.append(element("button", { onclick: action.run }, action.label));
  notice.append(iconButton("close", "Dismiss", () => clearNotice(kind)));
  shown.set(kind, notice);
  $("notices").append(notice);
}

export function clearNotice(kind) {
  shown.get(kind)?.remove();
  shown.delete(kind);
}

export function toast(text) {
  $("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => $("toast").replaceChildren(), TOAST_MS);
}

/** For screen readers only. */
export function announce(text) {
  $("announcer").textContent = text;
}
