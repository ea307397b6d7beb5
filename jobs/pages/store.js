// Keeping the panes in step with the reader's choices, and what the page opens on.

function change(changes) {
  Object.assign(state, changes);
  const has = (...names) => names.some((name) => name in changes);
  if (has("rank", "latent")) offerItemMeasures();
  if (has("rank", "descending", "filters", "search")) {
    rankItems();
    // A new latent leaves the reader with the token at which they chose it.
    if (!has("latent", "item") && listed.length) return change({ item: listed[0] });
  }
  if (has("item")) {
    state.token = changes.token ?? strongestToken(state.item, state.color);
    showItem();
  }
  if (has("item", "color", "latent")) colorItem();
  if (has("item", "token", "latent")) showToken();
  if (has("item", "token")) markToken();
  if (has("item", "rank")) markOpenItem();
  if (has("item", "rank")) showSpread();
  if (has("latent") && state.latent) showLatent();
}

function moveItem(step) {
  if (listed.length) change({ item: listed[clamp(listed.indexOf(state.item) + step, 0, listed.length - 1)] });
}

function moveToken(step) {
  const stored = tokensOf(state.item).filter((token) => tokens.rows[token] >= 0);
  change({ token: stored[clamp(stored.indexOf(state.token) + step, 0, stored.length - 1)] });
}

const DOWN = { ArrowUp: -1, ArrowDown: 1 };
onKeys(document.body, { ArrowLeft: -1, ArrowRight: 1 }, moveToken);
onKeys(document.body, DOWN, moveItem);
onKeys($("text"), ALONG, moveToken);
onKeys($("search"), DOWN, moveItem);
onKeys($("list"), { PageUp: -10, PageDown: 10 }, moveItem);
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  $("search").select();
});

$("search").oninput = ({ target }) => change({ search: target.value });
$("direction").onclick = () => change({ descending: !state.descending });
$("more").onclick = () => listMore($("list").children.length + PAGE);
$("text").onclick = ({ target }) => target.dataset.index && change({ token: Number(target.dataset.index) });
$("rank-by-latent").onclick = () => change({ rank: state.latent, descending: true, color: state.latent });
$("latent").onchange = ({ target }) => {
  const { sae, latent } = state.latent;
  chooseLatent(sae, target.value === "" ? latent : clamp(Math.round(target.value), 0, sae.n_latents - 1));
};

$("title").textContent = legible(data.title);
$("facts").textContent = legible(data.facts.join(" · "));
fill($("notes"), data.notes.map((note) => el("li", {}, legible(note))));
$("latent-pane").hidden = !saes.length;

function begin() {
  const scored = signals.find((signal) => signal.items);
  const sae = saes[saes.length >> 1];
  const byLatent = data.latent != null && latentMeasure(sae, data.latent);
  Object.assign(state, { rank: byLatent || scored || storeOrder, descending: Boolean(byLatent || scored) });
  rankItems();
  const item = listed[0];
  const row = tokens.rows[strongestToken(item, byLatent || scored)];
  const latent = byLatent || (sae ? latentMeasure(sae, activeOn(sae, row)[0]?.latent ?? 0) : null);
  const color = byLatent || signals.find((signal) => signal.rows) || latent || norms[norms.length >> 1];
  change({ item, latent, color });
}

begin();
