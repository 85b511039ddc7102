// The choice of model, and what to show for one that cannot chat.

import { KeyError, listModels, url } from "./api.js";
import { codeBlock } from "./code.js";
import { $, element, patch } from "./dom.js";
import { askForKey } from "./key.js";
import { clearNotice, showNotice } from "./notices.js";
import { recall, remember } from "./preferences.js";

const EXAMPLES = {
  "/v1/embeddings": (model) => json({ model, input: ["A cat sleeps.", "Prices fell."] }),
  "/v1/rerank": (model) =>
    json({ model, query: "Who sleeps?", documents: ["A cat sleeps.", "Prices fell."] }),
  "/v1/audio/transcriptions": (model) => `-F file=@talk.mp3 -F ${quoted(`model=${model}`)}`,
};
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const json = (body) =>
  `-H 'Content-Type: application/json' \\\n  -d ${quoted(JSON.stringify(body))}`;

let models = [];
let wanted = recall("model");
let requests = 0;
let shownRequest = 0;

export const chats = (model) => model.routes.includes("/v1/chat/completions");
export const takesPictures = (model) => model.input_modalities?.includes("image") ?? false;
const generates = (model) => chats(model) || model.routes.includes("/v1/completions");

/** Undefined until the server has answered. */
export const currentModel = () =>
  models.find(({ id }) => id === wanted) ??
  models.find(chats) ??
  models.find(generates) ??
  models[0];

export function chooseModel(id) {
  wanted = id;
  if (models.length) show();
}

export async function loadModels() {
  try {
    await fetchModels();
  } catch (error) {
    if (!(error instanceof KeyError)) {
      return showNotice("server", error.message, { label: "Try again", run: loadModels });
    }
    showNotice("server", error.message, { label: "Enter the key", run: askForKey });
    askForKey();
  }
}

/** The server may have been restarted with other models. A failure can wait for a question. */
export const refreshModels = () => fetchModels().catch(() => {});

export function setUpModels() {
  addEventListener("focus", refreshModels);
  $("models").onchange = () => {
    chooseModel($("models").value);
    remember("model", wanted);
  };
  return loadModels();
}

async function fetchModels() {
  const request = ++requests;
  const listed = await listModels();
  if (request < shownRequest) return; // a later request was answered first
  shownRequest = request;
  models = listed;
  clearNotice("server");
  show();
}

function show() {
  const model = currentModel();
  const label = (each) => (generates(each) ? each.id : `${each.id} (no chat)`);
  const options = models.map((each) => element("option", { value: each.id }, label(each)));
  patch($("models"), options);
  $("models").value = model.id;
  $("model").replaceChildren(...model.id.split(/(?<=\/)/).flatMap((it) => [it, element("wbr")]));
  $("models").hidden = models.length < 2;
  $("attach").ariaDisabled = !takesPictures(model);
  $("form").hidden = !generates(model);
  $("usage").hidden = generates(model);
  if (generates(model)) return;
  const route = model.routes.find((each) => each in EXAMPLES);
  const command = route && `curl ${url(`.${route}`)} ${EXAMPLES[route](model.id)}`;
  patch($("example"), command ? [codeBlock(command, "sh")] : []);
  $("routes").textContent = model.routes.join(", ");
}
