// Keeps conversations, and tells the tabs of each other's changes. One that cannot be stored stays
// in memory, with a notice.

import { VERSION, newId } from "./conversation.js";
import * as database from "./database.js";
import { clearNotice, showNotice, toast } from "./notices.js";

const tabs = new BroadcastChannel("unpad");
const unsaved = new Set();
const removed = new WeakSet();
let writes = Promise.resolve(); // in order, as each checks the revision of the one before
let onChange;

/** Calls `listener` after every change, with the conversation's id if another tab made it. */
export function watch(listener) {
  onChange = listener;
  tabs.onmessage = ({ data }) => listener(data);
}

/** Newest first. */
export async function list() {
  const stored = await database.list().catch((error) => {
    showNotice("storage", `Conversations cannot be kept: ${cause(error)}`);
    return [];
  });
  const byId = new Map([...stored, ...unsaved].map((each) => [each.id, each]));
  return [...byId.values()].sort((a, b) => b.updated - a.updated);
}

/** Undefined if there is none. Throws if there is one that this page cannot read. */
export async function load(id) {
  await writes;
  const found = [...unsaved].find((each) => each.id === id) ?? (await database.get(id));
  if (found && found.version !== VERSION) throw new Error("a newer version of unpad saved it.");
  return found;
}

export function save(conversation) {
  writes = writes.then(() => write(conversation));
}

/** `held` is its object, if this tab has one that may yet be saved. */
export async function remove(id, held) {
  if (held) removed.add(held);
  await writes;
  for (const each of unsaved) if (each.id === id) unsaved.delete(each);
  try {
    await database.remove(id);
    tabs.postMessage(id);
  } catch (error) {
    showNotice("storage", `The conversation could not be deleted from storage: ${cause(error)}`);
  }
  onChange();
}

async function write(conversation) {
  if (removed.has(conversation)) return;
  try {
    if (!(await database.put(conversation))) {
      Object.assign(conversation, { id: newId(), title: `Copy: ${conversation.title}` });
      await database.put(conversation);
      toast("Another tab changed this conversation too, so this one goes on as a copy.");
    }
    if (unsaved.delete(conversation) && !unsaved.size) clearNotice("storage");
    tabs.postMessage(conversation.id);
  } catch (error) {
    unsaved.add(conversation);
    showNotice(
      "storage",
      `This conversation is not saved, and will go with the tab: ${cause(error)}`,
    );
  }
  onChange();
}

function cause(error) {
  return error?.name === "QuotaExceededError"
    ? "the browser's storage is full. Delete old conversations to make room."
    : `the browser's storage is blocked or damaged (${error?.name}).`;
}
