// Text reaches the page only as text nodes, so nothing that a model writes can become markup.

const $ = (id) => document.getElementById(id);
const url = (path) => new URL(path, location.origin + location.pathname); // without credentials
let messages = [];
let running = null;
let replies = 0;

const json = (body) => `-H 'Content-Type: application/json' \\\n  -d '${JSON.stringify(body)}'`;
const EXAMPLES = {
  "/v1/embeddings": json({ input: ["A cat sleeps.", "Prices fell."] }),
  "/v1/rerank": json({ query: "Who sleeps?", documents: ["A cat sleeps.", "Prices fell."] }),
  "/v1/audio/transcriptions": "-F file=@talk.mp3",
};

function add(parent, tag, className, text = "") {
  return parent.appendChild(
    Object.assign(document.createElement(tag), { className, textContent: text }),
  );
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer ended.");
}

class Answer {
  constructor(parent) {
    this.element = add(parent, "div", "answer");
    this.thoughts = add(this.element, "details", "");
    this.thoughts.hidden = true;
    add(this.thoughts, "summary", "", "Reasoning");
    this.reasoning = add(this.thoughts, "div", "reasoning");
    this.text = add(this.element, "div", "text");
  }

  extend(delta) {
    if (delta.reasoning_content) {
      this.thoughts.hidden = false;
      this.reasoning.append(delta.reasoning_content);
    }
    if (delta.content) this.text.append(delta.content);
  }

  // The conversation goes on from whichever answer is chosen.
  rank(index, score, choose) {
    const label = add(this.element, "label", "score", `#${index + 1}, score ${score.toFixed(3)}`);
    const radio = Object.assign(document.createElement("input"), {
      type: "radio",
      name: `reply-${replies}`,
      checked: index === 0,
      onchange: choose,
    });
    label.prepend(radio);
    this.element.prepend(label);
  }
}

function options() {
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  const best = number("best");
  const decoding =
    best > 1 ? { n: best, num_beams: best, temperature: 0 } : { temperature: number("temperature") };
  return { ...decoding, max_tokens: number("tokens") };
}

function speed(usage, started, first, beams) {
  const [now, count] = [performance.now(), usage.completion_tokens];
  const seconds = (from, to) => (to - from) / 1000;
  const timing =
    beams || count < 2
      ? `${count} tokens in ${seconds(started, now).toFixed(2)} s`
      : `${count} tokens at ${((count - 1) / Math.max(seconds(first, now), 0.001)).toFixed(1)} ` +
        `tokens/s, the first in ${seconds(started, first).toFixed(2)} s`;
  const cached = usage.prompt_tokens_details.cached_tokens;
  return `${timing} · prompt of ${usage.prompt_tokens}, ${cached} cached`;
}

async function ask(content) {
  const [log, history, settings] = [$("log"), messages, options()];
  const question = { role: "user", content };
  const reply = { role: "assistant", content: "" };
  add(log, "div", "user", content);
  const block = add(log, "div", settings.num_beams ? "reply ranked" : "reply");
  const list = add(block, "div", "");
  const status = add(block, "div", "speed", settings.num_beams ? "Searching…" : "Reading…");
  log.scrollTop = log.scrollHeight;
  replies += 1;

  const answers = [];
  const started = performance.now();
  let first = null;
  let cutShort = false;
  let beams = false;
  try {
    // A model without a chat template gets each message alone, as a prompt.
    const chats = (await model).routes.includes("/v1/chat/completions");
    const response = await fetch(url(chats ? "v1/chat/completions" : "v1/completions"), {
      method: "POST",
      headers: { "content-type": "application/json" },
      signal: running.signal,
      body: JSON.stringify({
        ...(chats ? { messages: [...history, question] } : { prompt: content }),
        stream: true,
        stream_options: { include_usage: true },
        ...settings,
      }),
    });
    if (!response.ok) throw new Error((await response.json()).error.message);
    for await (const { choices, usage } of chunks(response)) {
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      first ??= performance.now();
      for (const { index, delta, text, score, finish_reason } of choices) {
        const answer = (answers[index] ??= new Answer(list));
        answer.extend(delta ?? { content: text });
        cutShort ||= finish_reason === "length";
        beams ||= score !== undefined; // the checkpoint may search by default
        if (score !== undefined) {
          answer.rank(index, score, () => (reply.content = answer.text.textContent));
        }
      }
      status.textContent = usage
        ? speed(usage, started, first, beams) + (cutShort ? " · cut short" : "")
        : "Writing…";
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    status.textContent = stopped ? "Stopped" : error.message;
    if (!stopped) status.className = "error";
    if (!answers.length && history === messages) $("message").value ||= content;
  }
  if (answers.length) {
    reply.content = answers[0].text.textContent;
    history.push(question, reply);
  }
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = $("message").value;
  if (!content.trim()) return;
  $("message").value = "";
  $("send").textContent = "Stop";
  running = new AbortController();
  await ask(content);
  running = null;
  $("send").textContent = "Send";
};

$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("form").requestSubmit();
};

$("best").oninput = () => ($("temperature").disabled = $("best").value > 1);

$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
  $("message").focus();
};

const model = fetch(url("v1/models")).then(async (response) => (await response.json()).data[0]);
const { id, routes } = await model;
$("model").textContent = id;
if (!routes.includes("/v1/completions")) {
  const route = routes.find((it) => it in EXAMPLES);
  $("example").textContent = `curl ${url(`.${route}`)} ${EXAMPLES[route]}`;
  $("routes").textContent = routes.join(", ");
  $("usage").hidden = false;
  $("form").hidden = $("log").hidden = $("clear").hidden = true;
}
