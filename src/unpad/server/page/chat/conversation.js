// A conversation, which is also the stored record. Its turns form a tree: editing or regenerating
// adds a version beside a turn, so nothing is overwritten.
//
//   conversation  { version, id, revision, title, updated, turns, last }
//   turn          { id, parent, question: { text, pictures: [{ name, url }] }, reply }
//   reply         { model, state, answers, chosen, error, picturesLeftOut, usage, seconds }
//   answer        { text, reasoning, score, finish }
//
// A turn's id is its index in `turns`. `last` is the last turn shown, and null stands for no turn.
// A reply's state is "writing", "done", "stopped" or "failed".

export const VERSION = 1;
const TITLE_LENGTH = 80;

// Not crypto.randomUUID, which plain http lacks.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function newConversation() {
  return {
    version: VERSION,
    id: newId(),
    revision: 0,
    title: "",
    updated: 0,
    turns: [],
    last: null,
  };
}

export function addTurn(conversation, parent, question) {
  const turn = { id: conversation.turns.length, parent, question, reply: null };
  conversation.turns.push(turn);
  conversation.last = turn.id;
  const text = question.text.trim().replace(/\s+/g, " ") || question.pictures[0].name;
  conversation.title ||= [...text].slice(0, TITLE_LENGTH).join("");
  return turn;
}

/** The turns from the first to `last`. */
export function thread({ turns }, last) {
  const found = [];
  for (let id = last; id !== null; id = turns[id].parent) found.push(turns[id]);
  return found.reverse();
}

export const children = ({ turns }, id) => turns.filter(({ parent }) => parent === id);

/** Shows `turn`, followed by its newest continuation. */
export function switchTo(conversation, turn) {
  for (; turn; turn = children(conversation, turn.id).at(-1)) conversation.last = turn.id;
}

export const chosenAnswer = (reply) => reply.answers[reply.chosen];

/**
 * The messages that ask the last of `turns`. A question that failed is left out, since it may be
 * the cause. One that got no answer otherwise joins the next: templates want roles to alternate.
 */
export function messages(turns, withPictures) {
  const all = [];
  let waiting = [];
  for (const { question, reply } of turns.slice(0, -1)) {
    const answer = chosenAnswer(reply);
    if (answer?.text) {
      const reasoning = answer.reasoning && { reasoning_content: answer.reasoning };
      all.push(userMessage([...waiting, question], withPictures));
      all.push({ role: "assistant", content: answer.text, ...reasoning });
      waiting = [];
    } else if (reply.state !== "failed") {
      waiting.push(question);
    }
  }
  return [...all, userMessage([...waiting, turns.at(-1).question], withPictures)];
}

function userMessage(questions, withPictures) {
  const text = questions.flatMap((question) => question.text || []).join("\n\n");
  const pictures = withPictures ? questions.flatMap((question) => question.pictures) : [];
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: pictures.length ? parts : text };
}
