// The form that asks for the API key.

import { listModels, useKey } from "./api.js";
import { $ } from "./dom.js";
import { recall, remember } from "./preferences.js";

let accepted = recall("key", "sessionStorage") ?? recall("key") ?? "";

export function askForKey() {
  $("key").value = accepted;
  $("remember").checked = recall("key") !== null;
  $("key-error").textContent = "";
  $("key-dialog").showModal();
}

export function setUpKey(onAccepted) {
  useKey(accepted);
  $("open-key").onclick = askForKey;
  $("close-key").onclick = () => $("key-dialog").close();
  $("key").form.onsubmit = async (event) => {
    event.preventDefault();
    const key = $("key").value.trim();
    useKey(key);
    try {
      await listModels();
    } catch (error) {
      useKey(accepted);
      $("key-error").textContent = error.message;
      return $("key").select();
    }
    accepted = key;
    remember("key", key, "sessionStorage");
    remember("key", $("remember").checked ? key : null);
    $("key-dialog").close();
    onAccepted();
  };
}
