// The list of conversations.

import { $, element, iconButton, patch } from "./dom.js";

export function showConversations(entries, currentId, remove) {
  const items = entries.map(({ id, title }) => {
    const link = element("a", { href: `#${id}`, title, dir: "auto" }, title);
    if (id === currentId) link.ariaCurrent = "page";
    link.addEventListener("click", () => $("sidebar").togglePopover(false));
    const button = iconButton("close", `Delete ${title}`, () => {
      if (confirm(`Delete “${title}”?`)) remove(id);
    });
    return element("li", { id: `conversation-${id}` }, link, button);
  });
  patch($("conversations"), items);
}
