// Turns a reply's Markdown into DOM nodes. HTML in it stays text, and a picture becomes a link, so nothing is loaded.

import { element } from "./dom.js";

const MAX_DEPTH = 8; // deeper quotes and lists stay text
const MAX_COLUMNS = 64; // and so do wider tables
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
// Each span has a longest length, so that a reply full of unclosed marks is still read in linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[*_`~|#])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<href>https?:\/\/(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    /\*\*(?!\s)(?<strong>.{1,1000}?)(?<!\s)\*\*(?!\*)/,
    /~~(?!\s)(?<del>.{1,1000}?)(?<!\s)~~/,
    // Not within a word, which spares 2*3*4 and snake_case_names.
    /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>.{1,1000}?)(?<![\s*_])\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/** Returns the blocks of `text`, which may be the first part of a reply. */
export function render(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader takes the lines and the index of a block's first line, and returns its node and the next index.

function blocks(lines, depth) {
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    const [node, next] = (readerAt(lines, at, depth) ?? paragraph)(lines, at, depth);
    nodes.push(node);
    at = next;
  }
  return nodes;
}

function readerAt(lines, at, depth) {
  const line = lines[at];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (depth < MAX_DEPTH && QUOTE.test(line)) return quote;
  if (depth < MAX_DEPTH && ITEM.test(line)) return list;
  return startsTable(line, lines[at + 1]) ? table : null;
}

/** The index of the first line from `at` that fails `test`, or of the end. */
function skip(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

function indentOf(line) {
  return line.search(/[^ ]|$/);
}

function dedent(lines, width) {
  return lines.map((line) => line.slice(Math.min(width, indentOf(line))));
}

function paragraph(lines, at, depth) {
  const end = skip(lines, at + 1, (line, index) => line.trim() && !readerAt(lines, index, depth));
  return [element("p", { dir: "auto" }, ...spans(lines.slice(at, end).join("\n"))), end];
}

function code(lines, at) {
  const [, indent, fence] = lines[at].match(FENCE);
  const closing = new RegExp(`^\\s*${fence[0]}{${fence.length},}\\s*$`);
  const end = skip(lines, at + 1, (line) => !closing.test(line));
  const text = dedent(lines.slice(at + 1, end), indent.length).join("\n");
  return [element("pre", { tabIndex: 0 }, element("code", {}, text)), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING);
  return [element(`h${Math.min(marks.length + 1, 6)}`, { dir: "auto" }, ...spans(text)), at + 1]; // h1 is the page's
}

function rule(lines, at) {
  return [element("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", { dir: "auto" }, ...blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const [, indent, start] = lines[at].match(ITEM);
  const node = start ? element("ol", { start }) : element("ul");
  for (;;) {
    const [marker, , number] = lines[at]?.match(ITEM) ?? [];
    if (!marker || Boolean(number) !== Boolean(start) || RULE.test(lines[at])) return [node, at];
    const end = skip(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const inner = [lines[at].slice(marker.length), ...dedent(lines.slice(at + 1, end), marker.length)];
    node.append(element("li", {}, ...blocks(inner, depth + 1)));
    at = end;
  }
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(line, next) {
  if (!line.includes("|") || !next?.includes("|")) return false;
  const dashes = cellsOf(next);
  return dashes.length <= MAX_COLUMNS && dashes.every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, at) {
  const sides = cellsOf(lines[at + 1]).map((cell) => (/^:.*:$/.test(cell) ? "center" : /:$/.test(cell) ? "right" : ""));
  const row = (tag, line) => {
    const cells = cellsOf(line).map((cell, index) => element(tag, { className: sides[index] ?? "" }, ...spans(cell)));
    return element("tr", {}, ...cells);
  };
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const body = element("tbody", {}, ...lines.slice(at + 2, end).map((line) => row("td", line)));
  return [element("table", { tabIndex: 0 }, element("thead", {}, row("th", lines[at])), body), end];
}

function spans(text) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(at, match.index), span(match.groups));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span(groups) {
  const { escaped, code, label, href } = groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (href) return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, ...spans(label || href));
  const tag = ["strong", "del", "em"].find((name) => groups[name]);
  return element(tag, {}, ...spans(groups[tag]));
}
