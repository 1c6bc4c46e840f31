"""What only a real process shows: imports, descriptors, encodings, pipes, signals, terminals."""

import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from torch import nn

import fxsum

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")

EACH_LINE = """
import sys
from fxsum.cli import main
statuses = [main(line.split()) for line in sys.argv[1:]]
print(statuses, "torch" in sys.modules)
"""
NOISY = """
import atexit, ctypes, logging, os, sys, warnings
from torch import nn

def chatter():
    print("by print")
    os.write(1, b"by descriptor\\n")
    print("by the first stdout", file=sys.__stdout__)
    os.write(2, b"native log\\n")
    logging.getLogger("transformers").error("log line")
    warnings.warn("a warning")

chatter()
atexit.register(print, "at exit")
if os.name == "posix":
    ctypes.CDLL(None).puts(b"by C")

class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        chatter()
        return super().forward(x)
"""
STUCK = """
import time
print("importing")
while True:
    try:
        time.sleep(60)
    except KeyboardInterrupt:
        pass
"""
SLOW = """
import sys, time
from fxsum.cli.streams import Backstage

with Backstage(debug="debug" in sys.argv, owns_process=True) as stage:
    stage.announce("[/bold] :smile: \\u5c42" + " long" * 30)
    time.sleep(2)
    print("[red]one", end="")
    time.sleep(0.5)
    print(" line")
    print("x" * 100)
    time.sleep(0.5)
"""


@pytest.fixture
def saved():
    model = nn.Sequential()
    fxsum.analyze(model.append(nn.Linear(4, 4)), (2, 4)).save("a.json")
    for name in ("层1", "层2"):
        model.add_module(name, nn.Linear(4, 4))
    fxsum.analyze(model, (2, 4)).save("b.json")


def test_help_and_saved_reports_need_no_torch_and_fit_an_ascii_stream(process, saved):
    lines = [
        *("--help", "diff -h", "--version", "b.json -o b.html", "b.json --table"),
        *("b.json --markdown", "b.json --json", "diff a.json b.json"),
        *("diff a.json b.json --markdown", "diff a.json b.json --json"),
        *("b.json --max-params 1", "x -i 1xx3", "b.json --focus 层"),
    ]
    ran = process(" ".join(map(repr, lines)), EACH_LINE, PYTHONIOENCODING="ascii")
    assert ran.out.endswith(f"{[0] * 10 + [1, 2, 2]} False\n"), ran.err
    assert f"fxsum {fxsum.__version__}\n" in ran.out
    assert "2x4 float32" in ran.out and "2&#215;4 float32" in ran.out


def test_json_is_alone_on_stdout_and_logs_are_dropped(process, folder):
    (folder / "noisy.py").write_text(NOISY)
    ran = process("noisy.py:Net -i 3x4 --json")
    assert ran.totals["macs"] == 3 * 4 * 2
    printed = {"by print", "by descriptor", "by the first stdout", "at exit"}
    assert set(ran.err.splitlines()) - {"by C"} == printed


def test_hub_failures(process, folder):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if "unreachable" not in self.path:  # which is hung up on
                is_gated = "gated" in self.path
                self.send_response(403 if is_gated else 404)
                self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
                self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        ran = process(
            "hf:a/gated hf:a/absent hf:a/unreachable",
            EACH_LINE,
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=str(folder),
            HF_HUB_OFFLINE="0",
            HF_TOKEN="",
            no_proxy="127.0.0.1",
        )
        server.shutdown()
    assert ran.out.startswith("[2, 2, 2]")
    gated, absent, unreachable = ran.err.splitlines()
    assert "is gated" in gated and "not found" in absent and "network" in unreachable


@pytest.mark.parametrize(
    ("line", "status"),
    [("--help", 0), ("b.json", 0), ("b.json --json", 0), ("diff a.json b.json --max-params 1", 1)],
)
def test_a_closed_pipe_is_quiet_and_keeps_the_status(saved, line, status):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "fxsum", *line.split()]
    done = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, text=True)
    assert subprocess.run(arguments, stdout=writer, stderr=writer).returncode == status
    os.close(writer)
    assert done.returncode == status
    assert re.fullmatch("fxsum: over budget: .*\n" if status else "", done.stderr)


@posix_only
@pytest.mark.parametrize("closing", ["2>&-", ">&-"])
def test_a_missing_stream(saved, folder, closing):
    script = f'"$0" -m fxsum b.json -o b.txt {closing}'
    done = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Parameters  60," in (folder / "b.txt").read_text(encoding="utf-8")


def left_on_screen(seen):
    """The lines that a terminal holds after some output, and whether its cursor is visible."""
    lines, row, column, is_visible = [""], 0, 0, True
    for piece in re.findall(r"\x1b\[[?\d]*\w|.", seen.decode("ascii"), re.DOTALL):
        if piece == "\r":
            column = 0
        elif piece in ("\n", "\x1b[1A"):
            row += 1 if piece == "\n" else -1
            lines.append("")
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif piece in ("\x1b[?25h", "\x1b[?25l"):
            is_visible = piece.endswith("h")
        else:
            lines[row] = lines[row][:column] + piece + lines[row][column + 1 :]
            column += 1
    return "\n".join(lines).rstrip().split("\n"), is_visible


def on_a_terminal(arguments, interrupt_at=None):
    """Run Python with an ASCII terminal as stderr. Return its status and what it wrote there."""
    screen, terminal = os.openpty()
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "60", "PYTHONIOENCODING": "ascii"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        os.close(terminal)
        seen = b""
        try:
            with suppress(OSError):  # Linux ends a terminal's output with an error
                while chunk := os.read(screen, 4096):
                    seen += chunk
                    if interrupt_at and re.search(interrupt_at, seen, re.DOTALL):
                        child.send_signal(signal.SIGINT)
                        interrupt_at = None
            child.wait(timeout=60)
        finally:
            child.kill()
            os.close(screen)
        assert child.stdout.read() == b""
    return child.returncode, seen


@posix_only
def test_a_terminal_shows_progress_and_ctrl_c_wipes_it(folder):
    (folder / "stuck.py").write_text(STUCK)
    progress = rb"importing.*Building stuck.py:Net \(\d+ s\)"
    status, seen = on_a_terminal(["-m", "fxsum", "stuck.py:Net"], progress)
    assert status == 130
    assert left_on_screen(seen) == (["importing"], True)


@posix_only
@pytest.mark.parametrize("debug", [False, True])
def test_progress_is_plain_text_and_leaves_only_the_models_prints(debug):
    status, seen = on_a_terminal(["-c", SLOW, *["debug"] * debug])
    assert status == 0
    assert (b"[/bold] :smile: \\u5c42 long" in seen) is not debug
    assert left_on_screen(seen) == (["[red]one line", "x" * 100], True)


def test_rich_is_not_imported_without_a_terminal(process, saved):
    ran = process("'b.json -o b.txt'", EACH_LINE.replace('"torch"', '"rich.live"'))
    assert ran.out.endswith("[0] False\n")
