// Asks the model a turn's question, and fills in the reply as it streams.

import { KeyError, stream } from "./api.js";
import { messages, thread } from "./conversation.js";
import { askForKey } from "./key.js";
import { chats, takesPictures } from "./models.js";

/** Sets `turn.reply` at once, and resolves when it has ended in any way. */
export async function writeReply(conversation, turn, { model, settings, signal, onProgress }) {
  const turns = thread(conversation, turn.id);
  const reply = (turn.reply = {
    model: model.id,
    state: "writing",
    answers: [],
    chosen: 0,
    picturesLeftOut:
      !takesPictures(model) && turns.some(({ question }) => question.pictures.length),
  });
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  // A model without a chat template gets each question alone, as a prompt.
  const [path, input] = chats(model)
    ? ["v1/chat/completions", { messages: [...system, ...messages(turns, takesPictures(model))] }]
    : ["v1/completions", { prompt: turn.question.text }];
  const body = { model: model.id, ...input, ...settings.fields };
  if (!chats(model)) body.max_tokens ??= -1; // or it would be 16

  const started = performance.now();
  let first;
  try {
    for await (const { choices, usage } of stream(path, body, signal)) {
      const seconds = (performance.now() - started) / 1000;
      first ??= seconds;
      for (const choice of choices) extend(reply.answers, choice);
      if (usage) Object.assign(reply, { usage, seconds: { first, all: seconds } });
      onProgress();
    }
    reply.state = "done";
  } catch (error) {
    if (signal.aborted) reply.state = "stopped";
    else Object.assign(reply, { state: "failed", error: error.message });
    if (error instanceof KeyError) askForKey();
  }
}

function extend(answers, { index, delta, text, score, finish_reason }) {
  while (answers.length <= index) answers.push({ text: "", reasoning: "" });
  const answer = answers[index];
  answer.text += delta?.content ?? text ?? "";
  answer.reasoning += delta?.reasoning_content ?? "";
  answer.score ??= score;
  answer.finish ??= finish_reason;
}
