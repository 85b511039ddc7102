// The turns on show, and how often a growing one is drawn.

import { thread } from "./conversation.js";
import { $ } from "./dom.js";
import { TurnView } from "./turn-view.js";

const MIN_PAUSE_MS = 30;
const PAUSE_PER_WORK = 3; // drawing takes at most a quarter of the time, however long the answer

export class Transcript {
  #views = [];
  #actions;
  #drawLast;
  #timer = null;
  #pause = MIN_PAUSE_MS;

  constructor(actions) {
    this.#actions = actions;
  }

  show(conversation, active) {
    const turns = thread(conversation, conversation.last);
    for (const view of this.#views.splice(turns.length)) view.root.remove();
    turns.forEach((turn, index) => {
      const view = (this.#views[index] ??= new TurnView(this.#actions));
      view.show(conversation, turn, active);
      if (!view.root.parentNode) $("log").append(view.root);
    });
    this.#drawLast = () => this.#views.at(-1)?.show(conversation, turns.at(-1), active);
  }

  /** Draws the last turn again soon. */
  grow() {
    this.#timer ??= setTimeout(() => {
      this.#timer = null;
      const started = performance.now();
      this.#drawLast();
      $("log").getBoundingClientRect(); // lays it out now, to count that time too
      this.#pause = Math.max(MIN_PAUSE_MS, PAUSE_PER_WORK * (performance.now() - started));
    }, this.#pause);
  }
}
