export const $ = (id) => document.getElementById(id);

/** Makes an element. Strings among the children become text nodes, never markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
