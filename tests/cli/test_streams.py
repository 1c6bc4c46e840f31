"""What only a real process shows: imports, descriptors, encodings, pipes, signals, terminals."""

import os
import re
import signal
import subprocess
import sys
import threading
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


@posix_only
def test_a_terminal_shows_progress_and_ctrl_c_wipes_it(folder):
    (folder / "stuck.py").write_text(STUCK)
    screen, terminal = os.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "fxsum", "stuck.py:Net"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        os.close(terminal)
        seen = b""
        try:
            while not re.search(rb"importing.*Building stuck.py:Net \(\d+ s\)", seen, re.DOTALL):
                seen += os.read(screen, 4096)
            child.send_signal(signal.SIGINT)
            assert child.wait(timeout=60) == 130
        finally:
            child.kill()
        assert child.stdout.read() == b""
    seen += os.read(screen, 4096)
    os.close(screen)
    assert re.search(rb"\r +\r$", seen) and seen.count(b"\n") == 1
