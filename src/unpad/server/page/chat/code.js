// A block of code, with its colours and its Copy button.

import hljs from "../vendor/highlight.js";
import { copy } from "./clipboard.js";
import { element } from "./dom.js";

// How many characters get colours. A growing block is coloured again at every update.
const COLOURED = 100_000;
const COLOURED_WHILE_GROWING = 4_000;
const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };

export function codeBlock(text, language, growing = false) {
  const code = element("code");
  const length = hljs.getLanguage(language) ? (growing ? COLOURED_WHILE_GROWING : COLOURED) : 0;
  if (length) appendColoured(code, text.slice(0, length), language);
  code.append(text.slice(length));
  const button = element("button", {
    className: "hint",
    textContent: "Copy",
    ariaLabel: "Copy the code",
    onclick: () => copy(code.textContent),
  });
  const bar = element("div", { className: "row hint" }, element("span", {}, language), button);
  return element("div", { className: "code" }, bar, element("pre", {}, code));
}

// highlight.js writes spans and five entities. Reading just those keeps an HTML parser out of it.
function appendColoured(parent, text, language) {
  const { value } = hljs.highlight(text, { language, ignoreIllegals: true });
  for (const [, className, plain] of value.matchAll(/<span class="([^"]*)">|<\/span>|([^<]+)/g)) {
    if (plain) parent.append(plain.replace(/&[^;]+;/g, (entity) => ENTITIES[entity]));
    else if (className) parent = parent.appendChild(element("span", { className }));
    else parent = parent.parentNode;
  }
}
