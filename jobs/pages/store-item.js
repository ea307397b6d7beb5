// The open item: its tokens in sections, coloured by a measure, and its columns.

function showItem() {
  const { item } = state;
  const [first, last] = [items.starts[item], items.starts[item + 1]];
  $("item-title").textContent = `Item ${items.numbers[item]}`;
  $("cut").textContent =
    last - first < items.lengths[item]
      ? `${count(last - first)} of its ${count(items.lengths[item])} tokens, from position ${count(tokens.positions[first])}.`
      : "";
  fill($("text"), sectionsOf(item).map(section));
  const fields = [
    ...signals.filter((signal) => signal.items).map((signal) => [signal.name, score(signal, signal.items[item])]),
    ...columns.filter((column) => column.items[item] != null).map((column) => [column.name, legible(String(column.items[item]))]),
  ];
  fill($("fields"), fields.map(([name, value]) => [el("dt", {}, legible(name)), el("dd", {}, value)]));
  $("item-pane").scrollTop = 0;
}

function score(signal, value) {
  const side = value > signal.threshold ? "above" : "not above";
  const threshold = signal.threshold == null ? "" : `; ${side} the threshold of ${figure(signal.threshold)}`;
  return [el("b", {}, figure(value)), !Number.isNaN(value) && el("span", { class: "quiet" }, ` is ${signal.item_unit}${threshold}`)];
}

function section({ name, own }) {
  const spans = own.map((token) => tokenSpan(textOf(token), { "data-index": tokens.rows[token] >= 0 && token }));
  const text = el("p", { class: name === "template" ? "tokens template" : "tokens" }, spans);
  if (!name || name === "template") return text;
  return el("div", { class: "turn", "data-name": name }, el("h3", {}, legible(name)), text);
}

function colorItem() {
  const { color } = state;
  $("color-choice").hidden = !color;
  if (!color) return;
  const groups = { Scores: signals.filter((signal) => signal.rows), Latent: state.latent ? [state.latent] : [], Norms: norms };
  offer($("color"), groups, color, (color) => change({ color }));
  const scale = scaleOf(color);
  fill($("legend"), scale.legend(legible(color.unit)));
  for (const span of $("text").querySelectorAll("[data-index]")) {
    const value = color.rows[tokens.rows[span.dataset.index]];
    span.style.background = scale.color(value);
    span.title = figure(value);
  }
}

function markToken() {
  $("text").querySelector("[aria-current]")?.removeAttribute("aria-current");
  const span = $("text").querySelector(`[data-index="${state.token}"]`);
  span.setAttribute("aria-current", true);
  reveal(span, $("item-pane"));
}

/** Scrolls `pane`, and nothing around it, until it shows `node`. */
function reveal(node, pane) {
  const [own, outer] = [node.getBoundingClientRect(), pane.getBoundingClientRect()];
  if (own.top < outer.top) pane.scrollTop -= outer.top - own.top + 40;
  else if (own.bottom > outer.bottom) pane.scrollTop += own.bottom - outer.bottom + 40;
}
