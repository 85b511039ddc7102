// Making and updating elements. Strings only ever become text nodes.

export const $ = (id) => document.getElementById(id);

export const fromTemplate = (id) => document.importNode($(id).content.firstElementChild, true);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function iconButton(name, label, onclick) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `#i-${name}`);
  svg.ariaHidden = true;
  svg.append(use);
  return element("button", { type: "button", className: "icon", ariaLabel: label, onclick }, svg);
}

/** Leaves equal text alone, so that it stays selected and is not announced again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Makes `parent`'s children, from index `start`, equal to `nodes`. Nodes that match are kept, and
 * with them the reader's selection, focus and scroll positions.
 */
export function patch(parent, nodes, start = 0) {
  let old = parent.childNodes[start];
  for (const node of nodes) {
    const next = old?.nextSibling;
    if (old) patchNode(old, node);
    else parent.append(node);
    old = next;
  }
  while (parent.childNodes.length > start + nodes.length) parent.lastChild.remove();
}

function patchNode(old, node) {
  if (old.isEqualNode(node)) return;
  if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
    old.appendData(node.data.slice(old.length));
  } else if (old instanceof Element && old.cloneNode().isEqualNode(node.cloneNode())) {
    patch(old, [...node.childNodes]);
  } else {
    old.replaceWith(node);
  }
}

/** Enter and Escape also end an input method's composition. Safari tells only by code 229. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;
