// One question and its reply, with their buttons.

import { AnswerView } from "./answer-view.js";
import { copy } from "./clipboard.js";
import { children, chosenAnswer } from "./conversation.js";
import { fromTemplate, isComposing, setText } from "./dom.js";
import { Draft } from "./draft.js";
import { thumbnail } from "./pictures.js";
import { note, speed } from "./status.js";

export class TurnView {
  root = fromTemplate("turn");
  #parts = new Map();
  #answers = [];
  #actions;
  #turn;
  #key;

  constructor(actions) {
    this.#actions = actions;
    this.#part(".copy").onclick = () => copy(chosenAnswer(this.#turn.reply).text);
    this.#part(".regenerate").onclick = () => actions.regenerate(this.#turn);
    this.#part(".retry").onclick = () => actions.regenerate(this.#turn);
    this.#setUpEditor();
  }

  /** `active` is the turn of this conversation that this tab is writing, if there is one. */
  show(conversation, turn, active) {
    this.#turn = turn;
    const key = `${conversation.id}-${turn.id}`;
    if (key !== this.#key) {
      this.#key = key;
      this.#showQuestion();
      this.#answers = [];
      this.#part(".answers").replaceChildren();
    }
    const { reply } = turn;
    const writing = turn === active;
    this.#showAnswers(writing, children(conversation, turn.id).length > 0);
    this.#showVersions(children(conversation, turn.parent), active);
    setText(this.#part(".error"), reply.error ?? "");
    setText(this.#part(".note"), note(reply, writing));
    setText(this.#part(".speed"), speed(reply, writing));

    const answered = Boolean(chosenAnswer(reply)?.text);
    const retries = !answered || reply.state === "failed";
    this.#part(".copy").hidden = writing || !answered;
    this.#part(".regenerate").hidden = writing || retries;
    this.#part(".retry").hidden = writing || !retries;
    for (const button of [".regenerate", ".retry", "form .primary"]) {
      this.#part(button).ariaDisabled = Boolean(active);
    }
  }

  // Remembered, since a search would go through a long answer at every update.
  #part(selector) {
    if (!this.#parts.has(selector)) this.#parts.set(selector, this.root.querySelector(selector));
    return this.#parts.get(selector);
  }

  #showQuestion() {
    const { text, pictures } = this.#turn.question;
    this.#part(".user").textContent = text;
    this.#part(".question .pictures").replaceChildren(...pictures.map(thumbnail));
    this.#showEditor(false);
  }

  #showAnswers(writing, continued) {
    const { reply } = this.#turn;
    const ranked = reply.answers.length > 1 && reply.answers.every(({ score }) => score != null);
    this.#part(".reply").classList.toggle("ranked", ranked);
    this.#part(".legend").hidden = !ranked;
    for (const view of this.#answers.splice(reply.answers.length)) view.root.remove();
    reply.answers.forEach((answer, index) => {
      const view = (this.#answers[index] ??= new AnswerView());
      if (!view.root.parentNode) this.#part(".answers").append(view.root);
      view.show(answer, writing && !answer.finish);
      if (!ranked) return;
      view.showRank({
        index,
        score: answer.score,
        best: this.#answers[0],
        group: this.#key,
        chosen: index === reply.chosen,
        fixed: continued, // later answers rest on the choice
        onChoose: () => this.#actions.choose(reply, index),
      });
    });
  }

  #showVersions(versions, active) {
    const index = versions.indexOf(this.#turn);
    this.#part(".versions").hidden = versions.length < 2;
    setText(this.#part(".versions .hint"), `${index + 1} / ${versions.length}`);
    for (const [button, step] of Object.entries({ ".previous": -1, ".next": 1 })) {
      const other = active ? undefined : versions[index + step];
      this.#part(button).ariaDisabled = !other;
      this.#part(button).onclick = other && (() => this.#actions.switchTo(other));
    }
  }

  #setUpEditor() {
    const form = this.#part("form");
    const draft = new Draft(form, (question) => this.#actions.edit(this.#turn, question));
    const cancel = () => {
      this.#showEditor(false);
      this.#part(".edit").focus();
    };
    this.#part(".edit").onclick = () => {
      draft.set(this.#turn.question);
      this.#showEditor(true);
      draft.text.focus();
    };
    this.#part(".cancel").onclick = cancel;
    form.onkeydown = (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.preventDefault(); // so that it does not stop an answer too
      cancel();
    };
  }

  #showEditor(editing) {
    this.#part("form").hidden = !editing;
    this.#part(".question").hidden = editing;
  }
}
