// Marks where one beam differs from the best, since beams often share all but a few words.

import { element } from "./dom.js";

const segmenter = new Intl.Segmenter(undefined, { granularity: "word" });
const words = (text) => Array.from(segmenter.segment(text), ({ segment }) => segment);

/** Marks the text of `root` that lies between the beginning and the end it shares with `best`. */
export function markDifference(root, best) {
  const nodes = textNodes(root);
  const [own, other] = [nodes, textNodes(best)].map((all) =>
    words(all.map((n) => n.data).join("")),
  );
  const shorter = Math.min(own.length, other.length);
  let [head, tail] = [0, 0];
  while (head < shorter && own[head] === other[head]) head++;
  while (head + tail < shorter && own.at(-1 - tail) === other.at(-1 - tail)) tail++;

  let start = own.slice(0, head).join("").length;
  let end = own.slice(0, own.length - tail).join("").length;
  for (const node of nodes) {
    const { length } = node;
    const [from, to] = [Math.max(start, 0), Math.min(end, length)];
    if (from < to) {
      const part = node.splitText(from);
      part.splitText(to - from);
      part.replaceWith(element("mark", {}, part.data));
    }
    [start, end] = [start - length, end - length];
  }
}

function textNodes(node) {
  if (node instanceof Text) return [node];
  return node.matches(".code > .row") ? [] : [...node.childNodes].flatMap(textNodes);
}
