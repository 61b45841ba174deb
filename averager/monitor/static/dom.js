// Strangers choose the names shown here, so text enters the page only as text nodes, never as markup.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) if (value || value === 0) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

export const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

export const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// Changes only what differs, so a selection, the focus and scrolled tables stay as they are.
// A node with a data-key follows its subject, and the others are matched by their order.
export function patch(parent, wanted) {
  const spare = new Map();
  for (const node of parent.childNodes) spare.set(kindOf(node), [...(spare.get(kindOf(node)) ?? []), node]);
  const nodes = wanted.map((node) => updated(spare.get(kindOf(node))?.shift(), node));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function updated(old, node) {
  if (!old) return node;
  if (node instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "style" && !node.hasAttribute(name)) old.removeAttribute(name); // styles are set after drawing
  }
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (!node.hasAttribute("data-plot")) patch(old, [...node.childNodes]); // a plot is drawn once its size is known
  return old;
}
