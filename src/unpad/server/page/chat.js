// The chat page: which conversation is open, which are being answered, and what the buttons do.

import { setUpComposer, showBusy } from "./chat/composer.js";
import { addTurn, children, chosenAnswer, newConversation, switchTo } from "./chat/conversation.js";
import { $ } from "./chat/dom.js";
import { mayAttach } from "./chat/draft.js";
import * as kept from "./chat/history.js";
import { setUpKey } from "./chat/key.js";
import {
  chooseModel,
  currentModel,
  loadModels,
  refreshModels,
  setUpModels,
} from "./chat/models.js";
import { announce, clearNotice, showNotice, toast } from "./chat/notices.js";
import { writeReply } from "./chat/reply.js";
import { setFollowing, setUpScrolling } from "./chat/scrolling.js";
import { readSettings, setUpSettings } from "./chat/settings.js";
import { showConversations } from "./chat/sidebar.js";
import { Transcript } from "./chat/transcript.js";

const SAVE_EVERY_MS = 1000;
const running = new Map(); // conversation -> { turn, controller }; it goes on while another is open
let current = newConversation();

const transcript = new Transcript({
  edit: (turn, question) => ask(() => addTurn(current, turn.parent, question)),
  regenerate(turn) {
    // An attempt that left nothing is not worth keeping as a version.
    const empty = !turn.reply.answers.length && !children(current, turn.id).length;
    ask(() => (empty ? turn : addTurn(current, turn.parent, turn.question)));
  },
  choose(reply, index) {
    reply.chosen = index;
    changed(current);
  },
  switchTo(turn) {
    switchTo(current, turn);
    changed(current);
    setFollowing(false);
  },
});

function show() {
  transcript.show(current, running.get(current)?.turn);
  showBusy(running.has(current));
}

function changed(conversation) {
  kept.save(conversation);
  if (conversation === current) show();
}

/** Answers the turn that `makeTurn` gives, if nothing is in the way. Says whether it began. */
function ask(makeTurn) {
  if (running.has(current)) return false;
  const model = currentModel();
  if (!model) {
    loadModels(); // which says what is wrong
    return false;
  }
  const settings = readSettings();
  if (settings) answer(current, makeTurn(), model, settings);
  return Boolean(settings);
}

async function answer(conversation, turn, model, settings) {
  const controller = new AbortController();
  let saving = null;
  const onProgress = () => {
    if (conversation === current) transcript.grow();
    saving ??= setTimeout(() => {
      saving = null;
      kept.save(conversation);
    }, SAVE_EVERY_MS);
  };
  const { signal } = controller;
  const writing = writeReply(conversation, turn, { model, settings, signal, onProgress });
  running.set(conversation, { turn, controller });
  conversation.updated = Date.now();
  changed(conversation);
  showAddress();
  setFollowing(true);
  announce("The model is answering.");
  if (!$("form").contains(document.activeElement)) $("scroller").focus(); // the button has gone

  await writing;
  clearTimeout(saving);
  running.delete(conversation);
  changed(conversation);
  refreshModels();
  if (conversation !== current) return;
  if (turn.reply.state === "failed") setFollowing(true);
  else announce(turn.reply.state === "stopped" ? "Stopped." : chosenAnswer(turn.reply)?.text);
}

const runningWithId = (id) => [...running.keys()].find((each) => each.id === id);

/** Opens the conversation that the address names, or a new one. */
async function open() {
  const { hash } = location;
  const id = hash.slice(1);
  let found;
  clearNotice("opening");
  try {
    found = id && (runningWithId(id) ?? (await kept.load(id)));
    if (id && !found) toast("That conversation is not in this browser.");
  } catch (error) {
    showNotice("opening", `That conversation cannot be opened: ${error.message}`);
  }
  if (hash !== location.hash) return;
  current = found || newConversation();
  if (found) chooseModel(found.turns[found.last].reply.model);
  show();
  setFollowing(true);
  showList();
}

/** Takes another tab's change to the open conversation, unless this tab is changing it too. */
async function refresh(id) {
  const before = current;
  if (id !== before.id) return;
  const stored = await kept.load(id).catch(() => before);
  if (current !== before || running.has(before)) return;
  current = stored ?? newConversation();
  show();
}

function remove(id) {
  const held = id === current.id ? current : runningWithId(id);
  running.get(held)?.controller.abort();
  kept.remove(id, held);
  if (held === current) startNew();
}

function startNew() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  open();
  $("message").focus();
}

let addressed = null;

// Only when the id changes: a save must not undo a click on another conversation's link.
function showAddress() {
  const hash = current.turns.length ? `#${current.id}` : "";
  if (hash !== addressed)
    history.replaceState(null, "", location.pathname + location.search + hash);
  addressed = hash;
  document.title = current.title ? `${current.title} · unpad` : "unpad";
}

async function showList() {
  showAddress();
  const entries = await kept.list();
  showConversations(entries, current.id, remove);
}

setUpScrolling();
setUpSettings();
setUpKey(loadModels);
setUpComposer({
  send: (question) =>
    (!question.pictures.length || mayAttach()) &&
    ask(() => addTurn(current, current.last, question)),
  stop: () => running.get(current)?.controller.abort(),
});
kept.watch(async (id) => {
  await refresh(id);
  showList();
});
$("clear").onclick = startNew;
addEventListener("hashchange", open);
open();
setUpModels();
