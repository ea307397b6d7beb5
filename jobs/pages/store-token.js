// The chosen token's scores, latents and layers, and the chosen latent's top examples.
const STRONGEST = 6;
const EXAMPLES = 10;

function showToken() {
  const { token } = state;
  const row = tokens.rows[token];
  const position = tokens.positions[token];
  const scored = signals.filter((signal) => signal.rows);
  const focused = document.activeElement.id;
  fill(
    $("token-pane"),
    el("h2", { "aria-live": "polite" }, "Token ", spelt(textOf(token))),
    el("p", { class: "quiet" }, position < 0 ? "The mean of its tokens" : `Position ${position}`, ` · row ${data.rows[row]} of the store`),
    scored.map((signal) => el("p", {}, `${legible(signal.name)}: `, el("b", {}, figure(signal.rows[row])))),
    saes.length > 0 && [
      el("h3", {}, "Strongest latents, with their activations"),
      el("table", { id: "strongest" }, el("tbody", {}, saes.map((sae) => strongestLatents(sae, row)))),
    ],
    data.sites.length > 0 && [el("h3", {}, "Layers"), layerTable(row)],
  );
  if (focused.startsWith("chip-")) $(focused)?.focus();
}

function strongestLatents(sae, row) {
  const active = activeOn(sae, row);
  const chips = active.slice(0, STRONGEST).map(({ latent, value }) => {
    const attributes = {
      id: `chip-${saes.indexOf(sae)}-${latent}`,
      class: "chip",
      style: `background: ${shade((0.6 * value) / active[0].value)}`,
      "aria-label": `Latent ${latent} of ${sae.name}, activation ${figure(value)}`,
      "aria-pressed": String(sae === state.latent.sae && latent === state.latent.latent),
      onclick: () => chooseLatent(sae, latent),
    };
    return el("button", attributes, el("b", {}, `#${latent}`), el("small", {}, figure(value)));
  });
  return el("tr", {}, el("th", { scope: "row" }, sae.name), el("td", {}, active.length ? chips : "None is active."));
}

function layerTable(row) {
  const { lens } = data;
  const slot = lens ? lens.slots[row] : -1;
  const largest = Math.max(...norms.map((norm) => norm.rows[row])) || 1;
  const chip = (share, ...content) => el("span", { class: "chip", style: `background: ${shade(share)}` }, content);

  function likeliest(site) {
    const layer = slot < 0 ? -1 : lens.sites.indexOf(site.name);
    const first = (slot * lens?.sites.length + layer) * lens?.top;
    return layer >= 0 && range(first, first + lens.top).map((i) =>
      chip(lens.probabilities[i], spelt(data.pieces[lens.pieces[i]]), el("small", {}, lens.probabilities[i].toFixed(2))),
    );
  }

  function heads(site) {
    const own = [...headNorms(site, row)];
    return own.map((norm, head) => chip((0.6 * norm) / (Math.max(...own) || 1), `h${head}`, el("small", {}, figure(norm))));
  }

  const described = [
    slot >= 0 && `${lens.name}, with probabilities`,
    lens && slot < 0 && "For this token's lens, use --lens all",
    data.sites.some((site) => site.heads > 1) && "Each head's norm",
  ];
  return el("table", { id: "layers" },
    el("thead", {}, el("tr", {}, ["Site", "Norm", described.filter(Boolean).join(" · ")].map((name) => el("th", { scope: "col" }, name)))),
    el("tbody", {}, data.sites.map((site, i) =>
      el("tr", {},
        el("th", { scope: "row" }, site.name),
        el("td", { class: "norm", style: `--share: ${(100 * norms[i].rows[row]) / largest}%` }, figure(norms[i].rows[row])),
        el("td", {}, site.heads > 1 ? heads(site) : likeliest(site)),
      ),
    )),
  );
}

/** Whatever was ranked or coloured by the last latent now is by this one. */
function chooseLatent(sae, number) {
  const latent = latentMeasure(sae, number);
  change({ latent, color: latent, ...(state.rank === state.latent && { rank: latent }) });
}

function showLatent() {
  const { sae, latent, known, active } = state.latent;
  const { examples } = sae;
  $("latent").max = sae.n_latents - 1;
  $("latent").value = latent;
  offer($("sae"), { "": saes }, sae, (other) => chooseLatent(other, Math.min(latent, other.n_latents - 1)));
  const isKnown = known >= 0 || examples?.complete;
  const [n, total] = isKnown ? [known < 0 ? 0 : examples.counts[known], examples.searched] : [active.length, data.rows.length];
  const where = data.whole ? "rows" : isKnown ? "rows searched" : "rows of this page, which has no room for its examples from the others";
  $("latent-facts").textContent = `Active on ${count(n)} (${figure((100 * n) / total)}%) of the ${count(total)} ${where}.`;

  // The page's own rows may be outside a search that took a sample.
  const stored = known < 0 ? [] : range(examples.starts[known], examples.starts[known + 1]).map((i) => storedExample(examples, i));
  const found = new Map([...stored, ...active.slice(0, EXAMPLES).map(shownExample)].map((each) => [each.row, each]));
  const best = [...found.values()].sort((a, b) => b.value - a.value || a.row - b.row).slice(0, stored.length || EXAMPLES);
  const scale = scaleOf(state.latent);
  const elsewhere = best.some((each) => each.token == null) ? ". Outside this page only the top token is coloured." : "";
  fill($("example-legend"), best.length > 0 && scale.legend(`activation in its top examples${elsewhere}`));
  fill($("examples"), best.map((example) => exampleEntry(example, scale)));
}

/** An example among the page's rows, where each token's activation is known. */
function shownExample(row) {
  const token = tokenOfRow[row];
  const item = itemOfToken(token);
  const around = range(Math.max(items.starts[item], token - 10), Math.min(items.starts[item + 1], token + 5));
  const { rows } = state.latent;
  const parts = around.map((each) => ({ text: textOf(each), value: rows[tokens.rows[each]], isPeak: each === token }));
  return { row: data.rows[row], value: rows[row], number: items.numbers[item], position: tokens.positions[token], parts, token };
}

function storedExample({ values, context, contexts }, i) {
  const [own, value] = [context[i], values[i]];
  const parts = range(contexts.starts[own], contexts.starts[own + 1]).map((each, place) => {
    const isPeak = place === contexts.at[own];
    return { text: data.pieces[contexts.pieces[each]], value: isPeak ? value : null, isPeak };
  });
  return { row: contexts.row[own], value, number: contexts.item[own], position: contexts.position[own], parts };
}

function exampleEntry({ value, number, position, parts, token }, scale) {
  const spans = parts.map((part) => {
    const span = tokenSpan(part.text, { style: `background: ${scale.color(part.value)}` });
    span.classList.toggle("peak", part.isPeak);
    return span;
  });
  const place = `Item ${number}${position < 0 ? "" : `, position ${position}`}${token == null ? " · not in this page" : ""}`;
  const content = [
    el("span", { class: "line" }, el("span", {}, place), el("span", { class: "value" }, figure(value))),
    el("span", { class: "tokens" }, spans),
  ];
  const open = () => change({ item: itemOfToken(token), token, color: state.latent });
  return el("li", {}, token == null ? el("div", {}, content) : el("button", { onclick: open }, content));
}
