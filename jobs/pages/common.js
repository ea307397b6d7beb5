// What every page shares. Text reaches the document only as text nodes, never as markup.
"use strict";

const $ = (id) => document.getElementById(id);
const range = (start, stop) => Array.from({ length: Math.max(0, stop - start) }, (_, i) => start + i);

/** The page's data, with each packed array as a typed one. */
const data = JSON.parse($("data").textContent, (_, value) => {
  if (!value?.typed) return value;
  const text = atob(value.bytes);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new globalThis[`${value.typed}Array`](bytes.buffer);
});

/** An element. Attributes named on… are listeners, and those that are false or null are left out. */
function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child !== false && child != null) node.append(child);
  return node;
}

const count = (n) => n.toLocaleString("en-US");

/** A number to three significant digits, or with all of its whole ones. */
function figure(x) {
  if (x == null || Number.isNaN(x)) return "–";
  const text = Math.abs(x) >= 1000 ? count(Math.round(x)) : x === 0 ? "0" : x.toPrecision(3);
  return text.replace("-", "−");
}

// Characters that would be invisible, or would reorder the text around them.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}]/gu;

const codePoint = (c) => `⟨U+${c.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`;
const legible = (text) => text.replace(UNSEEN, codePoint);
const BLANKS = { " ": "␣", "\n": "↵", "\t": "⇥" };

/** A token by itself, with its spaces and line breaks spelt out. */
const spelt = (text) => el("code", {}, legible(text).replace(/\s/g, (c) => BLANKS[c] ?? codePoint(c)) || "…");

/** A token in running text. One that is only a part of a character has no text. */
function tokenSpan(text, attributes = {}) {
  const span = el("span", { class: "token", ...attributes }, text !== "" && legible(text));
  span.classList.toggle("break", /^ *\n/.test(text));
  return span;
}

// Orange and blue, which readers with any kind of colour blindness can tell apart.
const shade = (share) =>
  `rgb(${share < 0 ? "56 150 220" : "240 130 20"} / ${0.85 * Math.min(1, Math.abs(share))})`;

/**
 * The key to colours that are blue down to `low`, white at `center` and orange up to `high`.
 * If it `isOpen`, values beyond those ends have their colours too.
 */
function legend(low, center, high, words, isOpen = false) {
  const stops = [low < center && shade(-1), shade(0), high > center && shade(1)].filter(Boolean);
  const bar = el("i", { style: `background: linear-gradient(90deg, ${stops})` });
  const end = (sign, x) => el("span", {}, isOpen && x !== center && sign, figure(x));
  return [end("≤ ", low), bar, end("≥ ", high), el("span", {}, words)];
}

/** Calls `move(step)` for the keys in `steps`, such as {ArrowLeft: -1}, unless a field in `node` takes them. */
function onKeys(node, steps, move) {
  node.addEventListener("keydown", (event) => {
    const isTaken = event.defaultPrevented || (event.target !== node && event.target.matches("input, select"));
    if (isTaken || !(event.key in steps) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    move(steps[event.key]);
  });
}

const ALONG = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };
const clamp = (x, least, most) => Math.max(least, Math.min(most, x));
