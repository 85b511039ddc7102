// The words under a reply: how it ended, and how fast it came.

import { chosenAnswer } from "./conversation.js";

export function note(reply, writing) {
  const leftOut = reply.picturesLeftOut
    ? `${reply.model} does not take pictures, so it saw none.`
    : "";
  return `${writing ? "" : ending(reply)} ${leftOut}`.trim();
}

function ending(reply) {
  const answer = chosenAnswer(reply);
  if (reply.state === "failed") {
    return answer?.text
      ? ""
      : "This question is left out of the conversation until it is answered.";
  }
  const how = {
    writing: "Unfinished: the page was left, or another tab is still writing.",
    stopped: answer?.text ? "Stopped." : "Stopped before the answer began.",
    done: answer?.text ? "" : "The model gave no answer.",
  }[reply.state];
  const cut = "Cut short by “Most tokens” in the settings, or by the model's context.";
  const rest = answer?.text ? "" : " The question will go with your next message.";
  return (answer?.finish === "length" ? cut : how) + rest;
}

export function speed({ model, answers, usage, seconds }, writing) {
  if (writing) return answers.length ? "Writing…" : "Working…";
  if (!usage) return "";
  const count = usage.completion_tokens;
  const rate = (count - 1) / Math.max(seconds.all - seconds.first, 0.001);
  const timing =
    answers[0]?.score !== undefined || count < 2 // beams arrive whole
      ? `${count} tokens in ${seconds.all.toFixed(2)} s`
      : `${count} tokens at ${rate.toFixed(1)} tokens/s, the first in ${seconds.first.toFixed(2)} s`;
  const cached = usage.prompt_tokens_details?.cached_tokens ?? 0;
  return `${model.split("/").at(-1)} · ${timing} · prompt of ${usage.prompt_tokens}, ${cached} cached`;
}
