// The list of items: ranked, filtered and searched.
const PAGE = 100;
const storeOrder = { name: "item number", items: items.numbers, isColumn: true, isNumber: true };
// The columns that the list shows. A long name would leave no room for its value.
const tagged = columns.filter(({ name, classes }) => name.length < 20 && classes.length > 1 && classes.length < allItems.length);
tagged.sort((a, b) => data.labels.includes(b.name) - data.labels.includes(a.name));
let listed = [];

const itemMeasures = () => ({
  Scores: signals.filter((signal) => signal.items),
  Latent: state.latent ? [state.latent] : [],
  Columns: [storeOrder, ...columns],
});

const searchable = cached((item) =>
  [tokensOf(item).map(textOf).join(""), ...columns.map((column) => column.items[item] ?? "")].join("\n").toLowerCase(),
);

function rankItems() {
  const { rank, filters, descending } = state;
  const words = state.search.toLowerCase();
  listed = allItems.filter(
    (item) => filters.every((each) => each.passes(each.measure.items[item])) && (!words || searchable(item).includes(words)),
  );
  const isMissing = (x) => x == null || Number.isNaN(x);
  listed.sort((a, b) => {
    const [x, y] = [rank.items[a], rank.items[b]];
    return isMissing(x) - isMissing(y) || (descending ? -1 : 1) * ((x > y) - (x < y));
  });
  $("direction").textContent = descending ? "↓ high first" : "↑ low first";
  $("direction").title = "Reverse the order";
  $("found").textContent = `${count(listed.length)} of ${count(allItems.length)} items`;
  fill($("list"));
  $("list-scroll").scrollTop = 0;
  listMore(PAGE);
}

function listMore(upTo) {
  for (const item of listed.slice($("list").children.length, upTo)) $("list").append(listEntry(item));
  $("more").hidden = upTo >= listed.length;
}

function listEntry(item) {
  const { rank } = state;
  const value = rank.items[item];
  const tags = tagged.filter((column) => column !== rank && column.items[item] != null).slice(0, 2);
  const color = rank.isColumn ? "" : scaleOf(rank, rank.items).color(value);
  return el(
    "li",
    { id: `item-${item}`, role: "option", "aria-selected": item === state.item, onclick: () => change({ item }) },
    el("div", { class: "line" },
      el("span", {}, `Item ${items.numbers[item]}`, tags.map((tag) => [" · ", el("bdi", {}, legible(`${tag.name}: ${tag.items[item]}`))])),
      rank !== storeOrder && el("bdi", { class: "value", style: `background: ${color}` }, valueText(rank, value)),
    ),
    el("div", { class: "preview", dir: "auto" }, preview(item)),
  );
}

/** How many characters all items begin with, such as an instruction's or a template's. */
const sharedLength = allItems.slice(1, 200).reduce((length, item) => {
  let same = 0;
  while (same < length && itemText(item)[same] === itemText(0)[same]) same++;
  return same;
}, allItems.length > 1 ? itemText(0).length : 0);

/** A line or two of an item: where the search matches, or where the ranking's measure peaks. */
function preview(item) {
  const text = itemText(item);
  const pattern = new RegExp(state.search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");
  const match = state.search ? pattern.exec(text) : null;
  let [at, length] = [match?.index, match?.[0].length];
  if (!match && data.has_text && state.rank.rows && (state.rank.sae ? state.rank.items[item] > 0 : text.length > 400)) {
    const peak = strongestToken(item, state.rank);
    [at, length] = [plainTexts(item).slice(0, peak - items.starts[item]).join("").length, textOf(peak).length];
  }
  const from = at == null ? (sharedLength > 24 ? Math.min(sharedLength, text.length - 24) : 0) : at - 32;
  const space = text.slice(0, Math.max(0, from) + 1).search(/[\s>]\S{0,12}$/);
  const start = from <= 0 ? 0 : space < 0 ? from : space + 1;
  const part = (first, last) => legible(text.slice(first, last).toWellFormed());
  if (at == null) return [start ? "…" : "", part(start, start + 200)];
  return [start ? "…" : "", part(start, at), el("mark", {}, part(at, at + length)), part(at + length, at + 160)];
}

function markOpenItem() {
  const list = $("list");
  const place = listed.indexOf(state.item);
  if (place >= list.children.length && place < list.children.length + PAGE) listMore(place + PAGE);
  list.querySelector("[aria-selected=true]")?.removeAttribute("aria-selected");
  const entry = $(`item-${state.item}`);
  entry?.setAttribute("aria-selected", true);
  list.setAttribute("aria-activedescendant", entry?.id ?? "");
  if (entry) reveal(entry, $("list-scroll"));
}

/** How the ranking's score is spread over the whole store, and where the open item stands. */
function showSpread() {
  const { histogram, items: values, threshold, name } = state.rank;
  $("spread").hidden = !histogram;
  if (!histogram) return;
  const { counts, low, high } = histogram;
  const width = (high - low) / counts.length;
  const [tallest, total] = [Math.max(...counts), counts.reduce((sum, n) => sum + n, 0)];
  const own = clamp(Math.floor((values[state.item] - low) / width), 0, counts.length - 1);
  const bars = Array.from(counts, (n, bin) => {
    const title = `${count(n)} from ${figure(low + bin * width)} to ${figure(low + (bin + 1) * width)}`;
    return el("i", { class: bin === own && "own", title, style: n > 0 && `height: max(2px, ${(100 * n) / tallest}%)` });
  });
  const isInside = threshold != null && low < threshold && threshold < high;
  const line = isInside && el("b", { title: `Threshold: ${figure(threshold)}`, style: `left: ${(100 * (threshold - low)) / (high - low)}%` });
  const words = `${count(total)} items${isInside ? "; threshold dashed" : ""}`;
  fill(
    $("spread"),
    el("div", { role: "img", "aria-label": `A histogram of ${legible(name)}` }, bars, line),
    el("figcaption", { class: "line" }, [figure(low), words, figure(high)].map((text) => el("span", {}, text))),
  );
}

/** A line of controls that keeps the items whose value is a class, in a range, or has a text. */
function addFilter(measure) {
  const filter = { measure, passes: () => true };
  const name = legible(measure.name);
  const set = (passes) => {
    filter.passes = passes;
    change({ filters: state.filters });
  };
  let inputs;
  if (measure.classes) {
    const classes = [...measure.classes, ...(measure.items.includes(null) ? [null] : [])];
    const options = classes.map((value, i) => el("option", { value: i }, value == null ? "(none)" : legible(String(value))));
    const onchange = ({ target }) => set((x) => target.value === "" || x === classes[target.value]);
    inputs = [el("select", { "aria-label": name, onchange }, el("option", { value: "" }, "(any)"), options)];
  } else if (measure.isColumn && !measure.isNumber) {
    const oninput = ({ target }) => set((x) => (x ?? "").toLowerCase().includes(target.value.toLowerCase()));
    inputs = [el("input", { placeholder: "contains", "aria-label": `${name} contains`, oninput })];
  } else {
    const passes = (x, input, sign) => input.value === "" || (x != null && sign * (x - input.value) >= 0);
    const oninput = () => set((x) => passes(x, inputs[0], 1) && passes(x, inputs[1], -1));
    inputs = ["from", "to"].map((end) =>
      el("input", { type: "number", step: "any", placeholder: end, "aria-label": `${name} ${end}`, oninput }),
    );
  }
  const remove = () => {
    line.remove();
    $("add-filter").focus();
    change({ filters: state.filters.filter((each) => each !== filter) });
  };
  const line = el("div", { class: "filter" }, el("span", { title: name }, name), inputs,
    el("button", { class: "plain", "aria-label": `Remove the filter on ${name}`, onclick: remove }, "×"));
  state.filters.push(filter);
  $("filters").append(line);
  $("add-filter").selectedIndex = 0;
  inputs[0].focus();
}

function offerItemMeasures() {
  const prompt = { name: "Add a filter…" };
  offer($("rank"), itemMeasures(), state.rank, (rank) => change({ rank, descending: rank !== storeOrder }));
  offer($("add-filter"), { "": [prompt], ...itemMeasures() }, prompt, (measure) => measure !== prompt && addFilter(measure));
}
