// One block's heads. The data has the last `queries` rows of each head's pattern.
const keys = data.tokens.length;
const firstQuery = keys - data.queries;
const state = { head: 0, query: keys - 1 };

const weight = (head, query, key) =>
  data.weights[(head * data.queries + query - firstQuery) * keys + key] / data.levels;

function paint(canvas, head) {
  Object.assign(canvas, { width: keys, height: data.queries });
  const image = new ImageData(keys, data.queries);
  for (let cell = 0; cell < keys * data.queries; cell++) {
    const share = data.weights[head * keys * data.queries + cell] / data.levels;
    image.data.set([240, 130, 20, 255 * 0.85 * share], 4 * cell);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

const spans = data.tokens.map((text, index) =>
  tokenSpan(text, { "data-index": index >= firstQuery && index, onclick: () => show({ query: index }) }),
);
const buttons = range(0, data.heads).map((head) =>
  el("button", { onclick: () => show({ head }) }, paint(el("canvas", {}), head), `${data.block}.${head}`),
);

function show(change) {
  if ("head" in change) paint($("pattern"), change.head);
  const { head } = Object.assign(state, change);
  const query = (state.query = clamp(state.query, firstQuery, keys - 1));
  const weights = range(0, keys).map((key) => weight(head, query, key));
  buttons.forEach((button, each) => button.setAttribute("aria-pressed", each === head));
  spans.forEach((span, key) => {
    span.style.background = shade(weights[key]);
    span.title = `Position ${key}: ${weights[key].toFixed(3)}`;
    span.ariaCurrent = key === query ? "true" : null;
  });
  fill($("reading"), `Where head ${data.block}.${head} looks from `, spelt(data.tokens[query]), ` at position ${query}`);
  fill($("legend"), legend(0, 0, 1, `attention weight. Spread evenly, it would be ${figure(1 / (query + 1))}.`));
  const strongest = range(0, query + 1).sort((a, b) => weights[b] - weights[a]).slice(0, 5);
  fill($("strongest"), "Strongest: ", strongest.map((key) => [spelt(data.tokens[key]), ` ${weights[key].toFixed(3)}\u2003`]));
}

$("title").textContent = document.title;
$("note").textContent =
  "Choose a head, and then a token to see what it reads." +
  (firstQuery ? ` Only the last ${count(data.queries)} of ${count(keys)} queries are shown.` : "");
fill($("heads"), buttons);
fill($("text"), spans);
onKeys($("text"), ALONG, (step) => show({ query: state.query + step }));
$("pattern").onclick = ({ offsetY, target }) =>
  show({ query: firstQuery + Math.floor((offsetY / target.clientHeight) * data.queries) });
show({ head: 0 });
