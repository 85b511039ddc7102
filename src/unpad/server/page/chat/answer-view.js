// One answer: its reasoning, its text and, among beams, its rank.

import { markDifference } from "./differences.js";
import { fromTemplate, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const PREVIEW_LENGTH = 80;

export class AnswerView {
  root = fromTemplate("answer");
  #part = (selector) => this.root.querySelector(selector);
  #reasoning = new MarkdownView(this.#part(".reasoning"));
  #text = new MarkdownView(this.#part(".text"));
  #marked = false;

  show({ text, reasoning }, writing) {
    const thinking = writing && !text;
    this.#part(".rank").hidden = true;
    this.#part("details").hidden = !reasoning.trim();
    setText(this.#part(".state"), thinking ? "Thinking…" : "Reasoning");
    const lastLine = reasoning.slice(reasoning.trimEnd().lastIndexOf("\n") + 1);
    setText(this.#part(".preview"), thinking ? lastLine.slice(-PREVIEW_LENGTH) : "");
    this.#reasoning.show(reasoning, thinking);
    this.#text.show(text, writing);
  }

  showRank({ index, score, best, group, chosen, fixed, onChoose }) {
    this.#part(".rank").hidden = false;
    setText(this.#part(".place"), index ? `Answer ${index + 1}` : "Best answer");
    setText(this.#part(".score"), `score ${score.toFixed(3)}`);
    const radio = { name: group, checked: chosen, disabled: fixed && !chosen, onchange: onChoose };
    Object.assign(this.#part(".rank input"), radio);
    if (!this.#marked && best !== this) markDifference(this.#text.root, best.#text.root);
    this.#marked = true;
  }
}
