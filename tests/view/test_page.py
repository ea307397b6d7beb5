"""Clicking and typing through a page in Chromium. Its numbers are held to the store's own."""

import copy
import io
import re

import numpy as np
import pytest
import torch

import tailrace
from tests.browser import HOSTILE, opened
from tests.view.reading import AWKWARD, ITEMS


@pytest.fixture(scope="module")
def path(store, probe, sae, tmp_path_factory):
    out = tmp_path_factory.mktemp("page") / "page.html"
    tailrace.view(store, out, probe=probe, saes=sae, device="cpu")
    return out


@pytest.fixture
def page(path, browser):
    with opened(path, browser, scripts=2) as page:
        yield page


def listed(page):
    return [int(re.match(r"Item (\d+)", x)[1]) for x in page.locator("#list li").all_inner_texts()]


def numbers(texts):
    return [float(text.replace("−", "-").replace(",", "")) for text in texts]


def titles(page):
    return numbers(page.locator("#text .token").evaluate_all("all => all.map(x => x.title)"))


def shown(values):
    return pytest.approx(np.asarray(values), rel=6e-3, abs=1e-4)  # to three digits


def rows_of(store, item):
    return np.flatnonzero(np.asarray(store.rows["item"]) == item)


def test_items_are_ranked_filtered_and_searched(page, store, probe):
    scores = np.diff(probe.apply(store).details["scores"].to_pylist())[:, 0]
    ranked = np.argsort(-scores).tolist()
    assert listed(page) == ranked
    assert numbers(page.locator("#list .value").all_inner_texts()) == shown(scores[ranked])
    bars = page.locator("#spread i").evaluate_all("all => all.map(x => parseInt(x.title))")
    assert bars == np.histogram(scores, len(bars))[0].tolist()
    assert page.locator("#spread i").last.get_attribute("class") == "own"
    page.click("#direction")
    assert listed(page) == ranked[::-1]

    page.select_option("#add-filter", label="label")
    page.get_by_label("label", exact=True).select_option(label="1")
    page.select_option("#add-filter", label="probe score")
    page.get_by_label("probe score from").fill(str(least := np.median(scores[1::2])))
    page.select_option("#rank", label="size")
    assert set(listed(page)) == {n for n in range(1, 60, 2) if scores[n] >= least}
    page.get_by_label("Remove the filter on probe score").click()
    assert listed(page) == [*range(59, 7, -2), 5, 3, 1, 7]  # which has no size

    page.fill("#search", "NUMBER 1")
    assert listed(page) == [19, 17, 15, 13, 11] and page.inner_text("#item-title") == "Item 19"
    assert page.locator("#list mark").all_inner_texts() == ["number 1"] * 5
    page.fill("#search", "(nothing [")
    assert page.inner_text("#found") == "0 of 60 items"


def test_a_token_shows_its_score_layers_and_latents(page, model, store, probe, sae):
    page.locator("#list li", has_text="number 12").click()
    rows = rows_of(store, 12)
    assert titles(page) == shown(probe(store.read(2, rows)))
    page.locator("#text .token").nth(3).click()
    assert f"Position 3 · row {rows[3]} " in page.inner_text("#token-pane")
    x = [store.read(site, rows[3:4]) for site in store.sites]
    assert numbers(page.locator("#layers .norm").all_inner_texts()) == shown([v.norm() for v in x])
    heads, _, last = (page.locator("#layers tbody tr").nth(n) for n in range(3))
    assert numbers(heads.locator("small").all_inner_texts()) == shown(x[0][0].norm(dim=1))
    best = model.logits(ITEMS[12]["prompt"], tokens=[3]).softmax(-1)[0].topk(3).values
    assert numbers(last.locator("small").all_inner_texts()) == pytest.approx(best, abs=0.006)

    code = sae.encode_dense(store.read(2))
    strongest = code[rows[3]].topk(5)
    assert page.locator("#strongest b").all_inner_texts() == [f"#{n}" for n in strongest.indices]
    page.locator("#strongest button").nth(1).click()
    own = code[:, strongest.indices[1]]
    assert titles(page) == shown(own[rows]) and page.inner_text("#item-title") == "Item 12"
    assert f"Active on {own.count_nonzero():,} " in page.inner_text("#latent-facts")
    assert numbers(page.locator("#examples .value").all_inner_texts()) == shown(own.topk(10).values)
    page.locator("#examples button").first.click()
    opened_row = int(re.search(r"row (\d+)", page.inner_text("#token-pane"))[1])
    assert own[opened_row].isclose(own.max())
    page.click("#rank-by-latent")
    largest = [own[rows_of(store, item)].max() for item in listed(page)]
    assert numbers(page.locator("#list .value").all_inner_texts()) == shown(largest)
    assert np.diff(largest).max() < 1e-4


def test_the_keyboard_reaches_items_tokens_and_latents(page):
    order = listed(page)
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#item-title") == f"Item {order[1]}"
    page.focus("#text")
    for key in ("Home", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert "Position 2 " in page.inner_text("#token-pane")
    page.locator("#strongest button").last.focus()
    page.keyboard.press("Enter")
    assert page.locator(":focus b").inner_text() == f"#{page.input_value('#latent')}"
    page.keyboard.type("/number 33")
    assert listed(page) == [33]


def test_users_text_stays_text(page):
    page.select_option("#rank", label="item number")
    for n, text in enumerate(AWKWARD):
        page.locator("#list li").nth(n).click()
        spelt = re.sub("[\u202e\x07\u200b\r]", lambda c: f"⟨U+{ord(c[0]):04X}⟩", text)
        assert page.text_content("#text") == f"<s>{spelt}"
    page.locator("#list li").nth(1).click()
    assert page.locator("#fields > *", has_text=HOSTILE).all_text_contents() == [HOSTILE] * 2
    assert page.locator("img").count() == 0


def test_a_sampled_page_shows_examples_from_the_whole_store(store, sae, browser, tmp_path):
    code = sae.encode_dense(store.read(2))
    latent = int(code.count_nonzero(0).argsort()[-9])
    tailrace.view(store, tmp_path / "a.html", saes=sae, max_items=4, latents=latent, lens="none")
    with opened(tmp_path / "a.html", browser, scripts=2) as page:
        assert "4 of the 60 items, the top and a random sample" in page.inner_text("#notes")
        values = numbers(page.locator("#examples .value").all_inner_texts())
        assert values == shown(code[:, latent].topk(10).values)
        assert f"Active on {code[:, latent].count_nonzero()} " in page.inner_text("#latent-facts")
        assert "not in this page" in page.inner_text("#examples")


def test_a_notebook_shows_the_page_the_lens_and_attention(model, store, browser, tmp_path):
    pattern, [ids] = model.attention(HOSTILE, 1), model.encode(HOSTILE)
    lens = model.logit_lens(HOSTILE[:30], layers=[1, 4])
    outputs = [tailrace.view(store, lens="none"), pattern, lens]
    cells = "".join(output._repr_html_() for output in outputs)
    head = '<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,">'
    (tmp_path / "notebook.html").write_text(head + cells, "utf-8")
    with opened(tmp_path / "notebook.html", browser) as page:
        viewed, attention = (page.frame_locator("iframe").nth(n) for n in range(2))
        viewed.locator("#list li").nth(9).click()
        assert viewed.locator("#text").text_content() == f"<s>{ITEMS[9]['prompt']}"
        attention.get_by_role("button", name="1.2").click()
        attention.locator(".token").nth(5).click()
        weights = attention.locator(".token").evaluate_all("all => all.map(x => x.title)")
        assert numbers(x.split(": ")[1] for x in weights) == pytest.approx(pattern[2, 5], abs=6e-4)
        assert attention.locator("#text").text_content() == model.tokenizer.decode(ids)
        top = page.locator(".tailrace-lens tr").nth(1).locator("td").last.get_attribute("title")
        assert float(top.split()[0]) == pytest.approx(
            lens.summary["probability"][1].as_py(), abs=6e-4
        )


def test_attention_is_still_a_tensor(model):
    pattern, file = model.attention("What is", 0), io.BytesIO()
    torch.save(pattern, file)
    file.seek(0)
    for plain in (torch.load(file), copy.deepcopy(pattern), pattern[:], pattern + 0):
        assert type(plain) is torch.Tensor and plain.equal(pattern)
    assert repr(pattern).startswith("tensor(")
    ax, scale = pattern.plot(3).axes
    assert np.array_equal(ax.images[0].get_array(), pattern[3]) and scale.get_ylabel()
    assert [label.get_text() for label in ax.get_xticklabels()][-1] == "␣is"
