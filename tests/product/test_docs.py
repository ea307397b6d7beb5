"""Every example in the README and the manual runs, or is parsed and has a reason not to run."""

import ast
import functools
import importlib
import re
import tomllib

import huggingface_hub
import pytest

import tailrace
from tailrace.cli.main import main
from tailrace.cli.parser import parse
from tailrace.jobs.core import figures
from tests.product import pages
from tests.product.pages import PAGES, ROOT
from tests.product.stand_ins import StandIns

# The long jobs are cut short. Everything else runs as it is written.
SHORTER = {
    "capture": {"sample": 60},
    "evaluate": {"seeds": 1, "sample": 60},
    "quirky": {"steps": 1, "sample": 300},
    "study": {"sample": 60},
    "train_lens": {"steps": 1},
    "train_sae": {"epochs": 1, "batch": 1024, "held_out": 64},
}
RUN = {page: [e for e in pages.examples(page) if not e.why_not_run] for page in PAGES}
NOT_RUN = [example for page in PAGES for example in pages.examples(page) if example.why_not_run]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    made = StandIns(tmp_path_factory.mktemp("stand-ins"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(made.hub))
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        for name, shorter in SHORTER.items():
            job = getattr(tailrace, name)
            patch.setattr(importlib.import_module(job.__module__), name, overriding(job, shorter))
        patch.setattr(figures, "render", first_of_each_kind(figures.render))
        yield made


def first_of_each_kind(render):
    """Most of a tiny report's time is rendering its figures, which its own tests look at."""
    drawn = {}
    return lambda figure, kind: drawn.get(kind) or drawn.setdefault(kind, render(figure, kind))


def overriding(job, overrides):
    return functools.wraps(job)(lambda *args, **options: job(*args, **options | overrides))


def compiled(example):
    """With the page's own name and line numbers, for tracebacks."""
    return compile("\n" * (example.line - 1) + example.text, example.page, "exec")


@pytest.mark.parametrize("page", [page for page in PAGES if RUN[page]], ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, stand_ins, tmp_path, monkeypatch, capsys):
    stand_ins.furnish(tmp_path, RUN[page])
    monkeypatch.chdir(tmp_path)
    names, faults = {"__name__": "__main__", "tailrace": tailrace}, []
    for example in RUN[page]:
        try:
            run(example, names, capsys)
        except (Exception, SystemExit) as fault:  # one run then shows all of a page's faults
            fault.add_note(f"In {example}. {capsys.readouterr().err}")
            faults.append(fault)
    if faults:
        raise BaseExceptionGroup(page.name, faults)


def run(example, names, capsys):
    capsys.readouterr()
    if example.language == "python":
        exec(compiled(example), names)
    else:
        program, *arguments = example.words
        assert program == "tailrace", "it needs a reason not to run"
        assert main(arguments) == 0 and capsys.readouterr().out


@pytest.mark.parametrize("example", NOT_RUN, ids=lambda e: f"{e}, not run as {e.why_not_run}")
def test_an_example_that_cannot_run_here_is_well_formed(example):
    if example.language == "python":
        assert compiled(example)
        for node in ast.walk(ast.parse(example.text)):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "tailrace":
                assert hasattr(tailrace, node.attr)
        return
    program, *arguments = example.words
    match [program.rpartition("/")[2], *arguments]:
        case ["tailrace", *_]:
            assert callable(parse(arguments).run)
        case ["make", target]:
            rules = (ROOT / "Makefile").read_text() + (ROOT / "tests/vllm/vllm.mk").read_text()
            assert f"\n{target}:" in rules
        case ["python" | "python3", "-m", module, *_] if module.startswith("benchmarks."):
            source = (ROOT / f"{module.replace('.', '/')}.py").read_text("utf-8")
            options = re.findall(r"--([\w-]+)", example.text)
            assert all(re.search(f'"(--)?{option}"', source) for option in options)
        case ["pip", "install", target]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
            assert target in {".", *(f".[{extra}]" for extra in project["optional-dependencies"])}
        case words:
            assert words[:3] == ["python3", "-m", "venv"], "no check is known for this command"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in pages.links(page):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in pages.anchors(target), link


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {(index.parent / link).resolve() for link in pages.links(index)}
    assert not {*PAGES} - listed - {ROOT / "README.md", index}


def test_the_reference_has_every_public_name_and_every_method_that_the_manual_calls():
    headings = pages.anchors(ROOT / "docs/reference.md")
    assert all({name.lower(), f"class-{name.lower()}"} & headings for name in tailrace.__all__)
    code = "\n".join(e.text for page in PAGES for e in RUN[page] if e.language == "python")
    called = set(re.findall(r"\b(model|store|sae)\.(\w+)\(", code))
    assert called and not {owner + name for owner, name in called} - headings


def test_every_kind_of_block_is_found(tmp_path):
    blocks = [
        "```sh\n# first\ntailrace info \\\n  a  # b\nmake test\n```",
        "<!-- not run: slow -->\n```python\nx = 1\n```",
        "```csv\na,b\n```",
        "    tailrace lens s3://a/b",
        "- ```\n  tailrace verify a\n  ```",
        "| Theirs | Tailrace |\n|---|---|\n| `theirs()` | `ours()` |",
    ]
    (page := tmp_path / "page.md").write_text("\n\n".join(blocks))
    assert [(e.line, e.words, bool(e.why_not_run)) for e in pages.examples(page)] == [
        (3, ["tailrace", "info", "a"], False),
        (5, ["make", "test"], True),
        (10, ["x", "=", "1"], True),
        (17, ["tailrace", "lens", "s3://a/b"], True),
        (20, ["tailrace", "verify", "a"], False),
        (25, ["ours()"], False),
    ]
