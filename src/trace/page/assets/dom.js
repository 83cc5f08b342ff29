// @ts-check
// Building the page from nodes. Nothing is ever parsed as markup, so labels stay text.

/** @param {string} id */
export function byId(id) {
  const found = document.getElementById(id);
  if (!found) throw new Error(`the page has no #${id}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/**
 * Text that wraps after the separators of a path or a name, before it does within a word.
 * @param {string} text
 */
export function breakable(text) {
  return text.split(/(?<=[/\\_]|::)/).flatMap((part) => [part, element("wbr", "")]);
}

/**
 * @param {string} colourName
 * @param {"box" | "solid" | "dashed"} shape
 */
export function swatch(colourName, shape = "box") {
  const made = element("span", `swatch ${shape}`);
  made.style.background = `var(--${colourName})`;
  return made;
}

/**
 * A colour of the style sheet, in the current scheme.
 * @param {string} name
 */
export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}
