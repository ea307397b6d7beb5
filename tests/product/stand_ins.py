"""Tiny models and data, under the names that the docs use."""

import csv
import functools
import re
import shutil
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import tailrace
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.settings import DataSettings
from tests import models

FACTS = load_items("facts", DataSettings())[0].to_pylist()
QUESTIONS = [
    {name: fact[name] for name in ("question", "choices", "answer", "subject")}
    for fact in FACTS[::10]
]
TEXTS = [f"{fact['question']} {' or '.join(fact['choices'])}." for fact in FACTS]
_WORDS = "Q: good bad great awful I am happy sad When John and Mary went to the store gave a drink"
_SMOL = "HuggingFaceTB/SmolLM2-135M"
_TRUTH_FILES = ("cities.csv", "neg_cities.csv", "sp_en_trans.csv", "element_symb.csv")
_SAME_MODEL = {"MODEL": _SMOL, "BASE": _SMOL, "TUNED": f"{_SMOL}-Instruct"}
_MODEL_NAME = r"\b(?:MODEL|BASE|TUNED|gpt2|(?!runs/)[\w-]+/[\w.-]*\d[BMbm]\b[\w.-]*)(?![\w/])"


class StandIns:
    """Each is made once under `root`, when a page first names it, and copied to that page."""

    def __init__(self, root):
        self.root, self.hub = root, root / "hub"
        for split in ("test", "dev", "validation"):
            self._publish("cais/mmlu", f"all/{split}", QUESTIONS)
        targets = [
            {"choices": q["choices"], "labels": [int(i == q["answer"]) for i in range(4)]}
            for q in QUESTIONS
        ]
        records = [
            {"question": q["question"], "mc1_targets": target}
            for q, target in zip(QUESTIONS, targets, strict=True)
        ]
        self._publish("truthfulqa/truthful_qa", "multiple_choice/validation", records)
        self.makers = {
            "runs/base": functools.partial(self._answered, "BASE"),
            "runs/tuned": functools.partial(self._answered, "TUNED"),
            "runs/saes": self._saes,
            "DIR": self._saes,
            "runs/llama": self._study,
            "STORE": functools.partial(self._store, "BASE", TEXTS[:60], tokens="all", layers=15),
            "runs/reviews": functools.partial(self._labelled, "sentiment", ["good", "bad"], 0),
            "runs/train": functools.partial(self._labelled, "role", ["honest", "deceptive"], 0),
            "runs/roleplay": functools.partial(self._labelled, "role", ["honest", "deceptive"], 1),
            "runs/new": functools.partial(self._store, "BASE", TEXTS[:9], layers="15,16"),
            "questions.csv": _questions,
            "labels.csv": _labels,
            "pairs.csv": _pairs,
            **dict.fromkeys(_TRUTH_FILES, _statements),
            **dict.fromkeys(("wiki.txt", "wikitext2/valid.txt"), _text),
            **dict.fromkeys(("corpus/", "wikitext2/", "CORPUS", "WIKITEXT2_FOLDER"), _corpus),
        }

    def furnish(self, folder, examples):
        """Put in `folder` what these examples name, unless they make it themselves."""
        lines = [line for example in examples for line in example.text.splitlines()]
        for name in set(re.findall(_MODEL_NAME, "\n".join(lines))):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(self.model(name))
        for name in self.makers:
            word = re.compile(rf"(?<![\w/]){re.escape(name)}(?![\w-])")
            first = next(filter(word.search, lines), None)
            made = first and re.search(r"capture|study|sae train|train_sae", first)
            if first and not (name.startswith("runs/") and made):
                source, target = self.made(name), folder / name
                target.parent.mkdir(exist_ok=True)
                if source.is_dir():
                    shutil.copytree(source, target, dirs_exist_ok=True)
                else:
                    shutil.copy(source, target)

    def model(self, name):
        """As deep as GPT-2 or SmolLM2-135M, so that the docs' layer numbers hold."""
        name = _SAME_MODEL.get(name, name)
        if not (path := self.root / "models" / name).exists():
            depth = 12 if name == "gpt2" else 30
            sizes = {"num_hidden_layers": depth, "hidden_size": 16, "intermediate_size": 16}
            models.save_model(path, seed=zlib.crc32(name.encode()), texts=[*TEXTS, _WORDS], **sizes)
        return path

    def made(self, name):
        if not (path := self.root / "made" / name.replace("/", "-")).exists():
            path.parent.mkdir(exist_ok=True)
            self.makers[name](path)
        return path

    def _publish(self, repository, split, records):
        """Into a hub cache, which the hub's own client reads offline."""
        folder = self.hub / f"datasets--{repository.replace('/', '--')}"
        path = folder / "snapshots" / ("0" * 40) / f"{split}-00000-of-00001.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        (folder / "refs").mkdir(exist_ok=True)
        (folder / "refs" / "main").write_text("0" * 40)
        pq.write_table(pa.Table.from_pylist(records), path)

    def _store(self, model, data, path, **options):
        tailrace.capture(self.model(model), data, path, **options)

    def _answered(self, model, path):
        items = [question | {"id": str(i)} for i, question in enumerate(QUESTIONS)]
        self._store(model, items, path, layers="even:10", format="cloze")

    def _labelled(self, column, values, start, path):
        items = [{"text": t, column: values[i % 2]} for i, t in enumerate(TEXTS[start::10])]
        self._store("BASE", items, path, layers="15,16")

    def _saes(self, path):
        sizes = {"latents": 32, "k": 4, "epochs": 1, "splice": False}
        tailrace.train_sae(self.model("BASE"), path, corpus=TEXTS[:60], layers="15,24", **sizes)

    def _study(self, path):
        pair = map(self.model, ("other/base-1M", "other/tuned-1M"))
        tailrace.study(*pair, QUESTIONS, path, layers="15")


def _write_csv(path, header, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def _questions(path):
    rows = ([i, q["question"], *q["choices"], "ABCD"[q["answer"]]] for i, q in enumerate(QUESTIONS))
    _write_csv(path, ["id", "question", *"ABCD", "answer"], rows)


def _labels(path):
    _write_csv(path, ["id", "topic"], enumerate(i % 3 for i in range(len(QUESTIONS))))


def _pairs(path):
    row = [*(f"When John and Mary went, {who} gave a drink to" for who in ("John", "Mary")), "Mary"]
    _write_csv(path, ["clean", "corrupted", "answer"], [row])


def _statements(path):
    rows = ([f"{path.stem} {i // 2} is {'AB'[i % 2]}.", i % 2, i // 2] for i in range(20))
    _write_csv(path, ["statement", "label", "city"], rows)


def _text(path):
    path.write_text("\n".join(TEXTS[::2]), "utf-8")


def _corpus(path):
    path.mkdir()
    _text(path / "valid.txt")
