// The settings form, and what it means as fields of a request.

import { $ } from "./dom.js";
import { recall, remember } from "./preferences.js";

const FIELDS = ["system", "best", "temperature", "tokens"];
const form = $("system").form;
const number = (id) => ($(id).value === "" ? null : Number($(id).value));

export function setUpSettings() {
  const kept = recall("settings");
  for (const id of FIELDS) $(id).value = kept?.[id] ?? $(id).value;
  show();
  form.oninput = () => {
    show();
    remember("settings", Object.fromEntries(FIELDS.map((id) => [id, $(id).value])));
  };
  $("open-settings").onclick = () => $("settings").showModal();
}

/** Null if a setting is invalid, which the user is then shown. */
export function readSettings() {
  if (!form.checkValidity()) {
    $("settings").showModal();
    form.reportValidity();
    return null;
  }
  const best = number("best");
  const decoding =
    best > 1
      ? { n: best, num_beams: best, temperature: 0 }
      : { temperature: number("temperature") };
  return {
    system: $("system").value.trim(),
    fields: { ...decoding, max_tokens: number("tokens") },
  };
}

function show() {
  const searches = number("best") > 1;
  $("temperature").disabled = searches;
  const changes = [
    $("system").value.trim() && "System prompt",
    searches && `Best ${$("best").value} answers`,
    !searches && $("temperature").value && `Temperature ${$("temperature").value}`,
  ];
  $("summary").textContent = changes.filter(Boolean).join(" · ");
}
