// The store as the page holds it. Items, tokens and rows are numbered within the page.
const { items, tokens, saes } = data;
const allItems = range(0, items.numbers.length);
const tokensOf = (item) => range(items.starts[item], items.starts[item + 1]);
const textOf = (token) => data.pieces[tokens.pieces[token]];

const tokenOfRow = new Int32Array(data.rows.length);
tokens.rows.forEach((row, token) => row >= 0 && (tokenOfRow[row] = token));

/** The last place in ascending `values` whose value is at most `x`, or -1. */
function placeOf(values, x) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] <= x) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}
const find = (values, x) => (values[placeOf(values, x)] === x ? placeOf(values, x) : -1);
const itemOfToken = (token) => placeOf(items.starts, token);

/** `make(key)`, made once for each key. */
function cached(make) {
  const made = new Map();
  return (key) => (made.has(key) ? made : made.set(key, make(key))).get(key);
}

/** The tokens of each section of an item, with the section's name. */
const sectionsOf = (item) =>
  items.headings[item].map(([start, name], i, all) => {
    const stop = i + 1 < all.length ? items.starts[item] + all[i + 1][0] : items.starts[item + 1];
    return { name, own: range(items.starts[item] + start, stop) };
  });

/** The texts of an item's tokens, with only a dot where a chat template parts two turns. */
const plainTexts = (item) =>
  sectionsOf(item).flatMap(({ name, own }, i, all) =>
    own.map((token) => (name !== "template" ? textOf(token) : token === own[0] && i > 0 && i < all.length - 1 ? " · " : "")),
  );

const prompts = data.columns.find((column) => column.name === "prompt");
const itemText = cached((item) =>
  data.has_text || !prompts ? plainTexts(item).join("") : (prompts.values[item] ?? ""),
);

// A measure has a name, and values by item to rank and filter by, or by row to colour by, or both.
// Its colours start from `center`.

/** The values that colours span. The top hundredth is left out, since first tokens are outliers. */
const spanOf = cached((values) => {
  const sorted = Float32Array.from(values).filter(Number.isFinite).sort();
  const trim = Math.floor(sorted.length / 100);
  return [sorted[trim] ?? 0, sorted.at(-1 - trim) ?? 0];
});

function scaleOf(measure, values = measure.rows) {
  const center = measure.center ?? 0;
  const [low, high] = measure.span ?? spanOf(measure.typical?.(values) ?? values);
  const limit = Math.max(center - low, high - center) || 1;
  const ends = [low < center ? center - limit : center, high > center ? center + limit : center];
  return {
    color: (x) => (x == null || Number.isNaN(x) ? "" : shade((x - center) / limit)),
    legend: (words) => legend(ends[0], center, ends[1], words, !measure.span),
  };
}

/** The values of the rows that are not a text's first, unless there are no others. */
const withoutFirsts = cached((values) => {
  const later = values.length === data.rows.length ? values.filter((_, row) => tokens.positions[tokenOfRow[row]] !== 0) : [];
  return later.length ? later : values;
});

const signals = data.signals.map((signal) => ({ ...signal, typical: withoutFirsts }));

const headNorms = (site, row) => site.norms.subarray(row * site.heads, (row + 1) * site.heads);
const norms = data.sites.map((site) => ({
  name: `norm at ${site.name}`,
  unit: "Euclidean norm",
  typical: withoutFirsts,
  rows: site.heads === 1 ? site.norms : Float32Array.from(data.rows, (_, row) => Math.hypot(...headNorms(site, row))),
}));

const columns = data.columns.map(({ name, values }) => {
  const distinct = [...new Set(values)].filter((value) => value != null);
  const isNumber = distinct.every((value) => typeof value === "number");
  distinct.sort(isNumber ? (a, b) => a - b : undefined);
  return { name, items: values, isColumn: true, isNumber, classes: distinct.length <= 40 && distinct };
});

/** The latents that are active on a row, each with its value, from the largest. */
const activeOn = (sae, row) =>
  range(sae.starts[row], sae.starts[row + 1])
    .map((i) => ({ latent: sae.latents[i], value: sae.values[i] }))
    .sort((a, b) => b.value - a.value);

/** One latent as a measure. An item's value is that of its largest token. */
function latentMeasure(sae, latent) {
  const rows = new Float32Array(data.rows.length);
  const largest = new Float32Array(allItems.length);
  const active = [];
  for (let i = sae.latents.indexOf(latent); i >= 0; i = sae.latents.indexOf(latent, i + 1)) {
    const row = placeOf(sae.starts, i);
    const item = itemOfToken(tokenOfRow[row]);
    rows[row] = sae.values[i];
    largest[item] = Math.max(largest[item], rows[row]);
    active.push(row);
  }
  active.sort((a, b) => rows[b] - rows[a]);
  const known = sae.examples ? find(sae.examples.latents, latent) : -1;
  const peak = Math.max(rows[active[0]] ?? 0, known < 0 ? 0 : sae.examples.values[sae.examples.starts[known]]);
  const name = `latent ${latent} of ${sae.name}`;
  return { name, unit: "activation", sae, latent, rows, items: largest, active, known, span: [0, peak] };
}

/** Of an item's stored tokens, the one that did most to give it its value, or else the last. */
function strongestToken(item, chosen) {
  const stored = tokensOf(item).filter((token) => tokens.rows[token] >= 0);
  const measure = chosen?.sae || chosen?.locates ? chosen : signals.includes(chosen) && signals.find((x) => x.locates);
  if (!measure) return stored.at(-1);
  const value = (token) => measure.rows[tokens.rows[token]];
  const candidates = measure.sae ? stored : stored.filter((token) => tokens.positions[token] !== 0);
  return candidates.reduce((best, token) => (value(token) > value(best) ? token : best), stored.at(-1));
}

/** What the reader has chosen. `change` in store.js redraws whatever depends on it. */
const state = { rank: null, descending: true, filters: [], search: "", item: null, token: null, color: null, latent: null };

/** Fills a <select> with measures. Those in a named group stand under its name. */
function offer(select, groups, chosen, choose) {
  const offered = Object.values(groups).flat();
  const option = (measure) =>
    el("option", { value: offered.indexOf(measure), selected: measure === chosen && "" }, legible(measure.name));
  fill(select, Object.entries(groups).map(([label, measures]) =>
    label ? measures.length > 0 && el("optgroup", { label }, measures.map(option)) : measures.map(option),
  ));
  select.onchange = () => choose(offered[select.value]);
}

const valueText = (measure, value) =>
  measure.isColumn && value != null ? legible(String(value)) : figure(value);
