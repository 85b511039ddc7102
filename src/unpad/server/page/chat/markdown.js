// Shows Markdown as it grows. markdown-it only parses: the elements are made here from its tokens,
// so a model's text is never read as HTML, and its only attribute is a link's checked address.

import MarkdownIt from "../vendor/markdown-it.js";
import { codeBlock } from "./code.js";
import { element, patch } from "./dom.js";

const parser = new MarkdownIt({ html: false, breaks: true, linkify: true });
parser.linkify.set({ fuzzyLink: false }); // setup.py is not a site

export class MarkdownView {
  #text = "";
  #growing = false;
  // The first blocks of a growing text, which more text cannot change, are not parsed again.
  #settled = { characters: 0, blocks: 0 };

  constructor(root) {
    this.root = root;
  }

  show(text, growing) {
    text = text.replace(/\r\n?/g, "\n");
    if (text === this.#text && growing === this.#growing) return;
    const definesLinks = !growing && text.includes("]:"); // which any earlier block may use
    if (definesLinks || !this.#growing || !text.startsWith(this.#text)) {
      this.#settled = { characters: 0, blocks: 0 };
    }
    [this.#text, this.#growing] = [text, growing];

    const rest = text.slice(this.#settled.characters);
    const tokens = parser.parse(rest, {});
    const built = element("div");
    build(built, tokens, growing ? tokens.findLast((token) => token.nesting === 0) : null);
    patch(this.root, [...built.childNodes], this.#settled.blocks);
    this.#settle(rest, tokens);
  }

  #settle(rest, tokens) {
    const blocks = tokens.filter(
      (token) => token.level === 0 && token.nesting >= 0 && !token.hidden,
    );
    // The last block may yet join the one before, as "2" joins a list once it becomes "2.".
    const count = blocks.length - (blocks.at(-2)?.type === "fence" ? 1 : 2);
    if (count < 1) return;
    this.#settled.characters += rest.split("\n", blocks[count].map[0]).join("\n").length + 1;
    this.#settled.blocks += count;
  }
}

function build(root, tokens, growingToken) {
  const parents = [root];
  for (const token of tokens.filter((token) => !token.hidden)) {
    const parent = parents.at(-1);
    if (token.nesting < 0) {
      parents.pop();
    } else if (token.nesting > 0) {
      const opened = container(token);
      parent.append(
        token.tag === "table" ? element("div", { className: "table" }, opened) : opened,
      );
      parents.push(opened);
    } else if (token.type === "inline") {
      build(parent, token.children);
    } else {
      parent.append(leaf(token, token === growingToken));
    }
  }
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const made = element(token.tag);
  if (token.attrGet("start") !== null) made.start = token.attrGet("start");
  const alignment = token.attrGet("style")?.match(/left|center|right/);
  if (alignment) made.style.textAlign = alignment[0];
  return made;
}

function leaf(token, growing) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0], growing);
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    case "image": // loading it would tell its site whatever the model put in the address
      return link(token.attrGet("src"), token.content ? `Image: ${token.content}` : "Image");
    default:
      return token.content;
  }
}

function link(href, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return element("span", {}, ...children);
  const properties = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return element("a", properties, ...children);
}
