"""The command line as a whole: help, slips, pipes, tables and signals."""

import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

import tailrace
from tailrace.cli.main import main
from tailrace.cli.output import show
from tailrace.cli.parser import all_commands, parse
from tailrace.notebook import brief_traceback
from tests.product.pages import ROOT

STORE = str(ROOT / "tests/store/version_1/plain")
# Those of version 0.2, less two that `study` only ever refused.
RELEASED_FLAGS = json.loads((ROOT / "tests/product/released_flags.json").read_text())
COMMAND = (sys.executable, "-m", "tailrace")


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    printed = capsys.readouterr()
    assert stop.value.code == 2 and not printed.out
    return printed.err


def with_info(body, *arguments, **options):
    """The real process, with `body` in place of a job."""
    script = (
        "import os, signal, sys, threading, time, warnings\n"
        "from tailrace.cli import command, main, stores\n"
        f"def info(typed):\n    {body}\n"
        "stores.COMMANDS = [command.Command(name='info', summary='', run=info, settings=[])]\n"
        "sys.exit(main.main())"
    )
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    command = [sys.executable, "-c", script, "info", *arguments]
    return subprocess.run(command, timeout=60, **options)


@pytest.mark.parametrize("command", all_commands(), ids=lambda command: command.name)
def test_help_fits_80_columns_and_has_each_flag(command, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        main([*command.name.split(), "--help"])
    shown = capsys.readouterr().out
    assert max(map(len, shown.splitlines())) <= 80
    assert command.summary in " ".join(shown.split())
    assert set(RELEASED_FLAGS.get(command.name, "").split()) <= set(re.findall(r"-[-\w]+", shown))


def test_only_what_is_typed_reaches_the_job():
    line = "capture --chat m d s --sample 3 --template {question}\\nA: --vllm-options {} --json"
    _, typed, as_json = parse(line.split())
    assert as_json and typed == {"model": "m", "data": ["d"], "path": "s"} | {
        "chat": True,
        "sample": 3,
        "template": "{question}\nA:",
        "vllm_options": {},
    }
    typed = parse(["sae", "train", "a", "b", "--no-splice", "-k", "4"]).typed
    assert typed == {"source": "a", "out": "b", "splice": False, "k": 4}


def test_no_arguments_and_version(capsys):
    shown = refusal(capsys)
    assert all(f"\n  {command.name.split()[0]} " in shown for command in all_commands())
    assert "encode" in refusal(capsys, "sae")
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"tailrace {tailrace.__version__}\n")


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("studdy", "tailrace: there is no command 'studdy'. Did you mean study?"),
        ("sae trian", "tailrace sae: there is no command 'trian'. Did you mean train?"),
        ("zzz", "tailrace: there is no command 'zzz'.\n"),
        ("capture m d s --formt=cloze", "no option --formt. Did you mean --format?"),
        ("capture m d s --shots_from x", "no option --shots_from. Did you mean --shots-from?"),
        ("probe s -label x", "Did you mean --label?"),
        ("probe s --layer 3", "Did you mean --layers?"),
        ("--json info s", "A command's options come after it."),
        ("info my store", "tailrace info: too many arguments: store. Quote"),
        ("sae top s", "tailrace sae top: the following arguments are required: LATENT"),
        ("capture m d s --adapter=", "--adapter: it is empty."),
        ("capture m d", "required: STORE"),
        ("capture m d s --sample ten", "--sample: invalid int value: 'ten'"),
        ("capture m d s --adapter", "--adapter: expected one argument"),
        ("capture m d s --vllm-options {a}", "--vllm-options: write it as JSON"),
        ("info s --\x1b[2J", r"no option --\x1b[2J."),
    ],
)
def test_a_slip_gets_two_lines(typed, said, capsys):
    shown = refusal(capsys, *typed.split())
    assert said in shown and len(shown.splitlines()) == 2


@pytest.mark.parametrize("arguments", [["--help"], ["info", STORE]], ids=["help", "info"])
def test_it_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tailrace", *arguments]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    modules = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "tailrace.cli.main" in modules
    assert not modules & {"torch", "transformers", "ray", "sklearn", "matplotlib", "pandas"}
    assert "pyarrow" not in modules or "info" in arguments  # which reads this store's labels


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["--help"], ["info", STORE]], ids=["help", "info"])
def test_a_closed_pipe_is_no_error_to_print(arguments, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run([*COMMAND, *arguments], stdout=writer, stderr=subprocess.PIPE, env=env)
    os.close(writer)
    assert done.stderr == b"" and done.returncode in (0, 128 + signal.SIGPIPE)


def test_json_is_alone_on_standard_output_and_a_warning_is_one_line():
    body = "print('noise'); warnings.warn('mind \\x1b'); return {'x': [float('nan'), 'é']}"
    done = with_info(body, "--json")
    assert json.loads(done.stdout) == {"x": [None, "é"]}
    assert done.stderr == "noise\ntailrace: mind \\x1b\n"


def test_a_terminal_that_cannot_show_a_letter_gets_its_code():
    body = "return {'rows': [{'name': 'é', 'x': 0.5, 'low': 0.25, 'high': 0.75}]}"
    done = with_info(body, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "\\xe9" in done.stdout


def test_a_terminal_sees_a_sign_of_life_at_once():
    screen, terminal = pty.openpty()
    with_info("os._exit(0)", stderr=terminal)
    assert os.read(screen, 100).decode() == "starting…\r"
    os.close(screen), os.close(terminal)


def test_ctrl_c_does_not_wait_for_threads_and_says_how_to_resume():
    work = "threading.Thread(target=time.sleep, args=[600]).start()"
    done = with_info(f"{work}; signal.raise_signal(signal.SIGINT)")
    assert done.returncode == 130
    assert done.stderr == "\ntailrace: stopped. Run the same command again to resume.\n"


def test_a_mistake_is_a_message_and_a_bug_is_not(capsys, tmp_path):
    assert main(["info", str(tmp_path / "no\x1b[2J"), "--json"]) == 1
    printed = capsys.readouterr()
    assert not printed.out and r"no\x1b[2J" in printed.err and len(printed.err.splitlines()) <= 2
    assert "Traceback" in with_info("1 / 0").stderr


def test_a_notebook_shows_the_users_line_and_the_message(tmp_path):
    with pytest.raises(tailrace.StoreError) as caught:
        tailrace.open(tmp_path)
    line, *message = brief_traceback(caught.value)
    assert re.fullmatch(r"----> \d+ tailrace.open\(tmp_path\)", line)
    assert "\n".join(message) == f"StoreError: {caught.value}"
    script = "import sys; sys.modules['ipykernel'] = sys; import tailrace as t"
    subprocess.run([sys.executable, "-c", f"{script}; t.InputError._render_traceback_"], check=True)


def printed(rows, capsys, monkeypatch, columns=None):
    if columns:
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show({"summary": rows}, as_json=False)
    return re.sub(r"\x1b\[\d*m", "", capsys.readouterr().out).splitlines()


def test_an_interval_stands_beside_its_figure(capsys, monkeypatch):
    rows = [
        {"layer": 3, "effect": -0.5, "low": -1.0, "high": 0.25, "n": 60, "below": 1},
        {"layer": 12, "effect": 12.0, "low": None, "high": None, "n": 2, "below": 0},
    ]
    assert printed(rows, capsys, monkeypatch) == [
        "layer  effect (95%)               n  below",
        "──────────────────────────────────────────",
        "    3  -0.500 (-1.000 to 0.250)  60      1",
        "   12  12.000                     2      0",
    ]


@pytest.mark.parametrize("columns", [None, 40, 80])
def test_no_number_is_broken_at_any_width(columns, capsys, monkeypatch):
    row = {"layer": 12, "text": "[bold]a rather long cell[/bold] " * 3}
    for i, name in enumerate(["accuracy", "auroc", "recall_at_1pct", "shuffled"]):
        row |= {name: 0.5 + i, f"{name}_low": 0.25 + i, f"{name}_high": 0.75 + i}
    lines = printed([row], capsys, monkeypatch, columns)
    assert max(map(len, lines)) <= columns if columns else len(lines) == 3
    for i in range(4):
        (line,) = (line for line in lines if f"{i}.500 ({i}.250–{i}.750)" in line)
        assert line.split()[0] == "12"
    assert "".join(lines).count("[bold]") == 3


def test_a_share_that_is_nearly_whole_is_not_shown_as_whole(capsys, monkeypatch):
    rows = [{"layer": 1, "accuracy": 1.0, "low": 0.9997, "high": 1.0}]
    assert printed(rows, capsys, monkeypatch)[-1].endswith("1.000 (0.9997–1.000)")
