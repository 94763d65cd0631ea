export const $ = (id) => document.getElementById(id);

export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** Makes an element. Strings among the children become text nodes, never markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
