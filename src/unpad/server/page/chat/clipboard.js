// Copying text.

import { toast } from "./notices.js";

export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain http, only localhost has navigator.clipboard.
    if (!copyByCommand(text)) return toast("The browser refused to copy. Select the text instead.");
  }
  toast("Copied");
}

function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}
