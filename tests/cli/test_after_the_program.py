"""What a program does as Python exits, and what it does to the process, must not clash with the replay."""

import json
import os
import subprocess
import time

import pytest

FAULT = "w = torch.ones(3, requires_grad=True)\ny = w.exp()\ny += 1\ny.sum().backward()\n"
SAVING = """
import atexit, os, pickle, random, sys, threading, time, torch
from settings import Settings
class Local:
    pass
def save():
    time.sleep({delay})
    with open("results.pkl", "wb") as file:
        pickle.dump((Local(), Settings(), random.random(), sys.argv), file)
    import late
    print("saved")
random.seed(0)
os.chdir("run")
{start}
"""


@pytest.mark.parametrize(
    ("start", "delay"),
    [
        ("atexit.register(save)", 0),
        ("threading.Thread(target=save).start()", 1),
        ("threading.Timer(1, save).start()", 0),
    ],
)
def test_late_save_is_that_of_a_plain_run(command, python, tmp_path, start, delay):
    (tmp_path / "run").mkdir()
    (tmp_path / "late.py").touch()
    (tmp_path / "settings.py").write_text("class Settings:\n    pass\n")
    (tmp_path / "results.pkl").write_text("precious")
    (tmp_path / "train.py").write_text(SAVING.format(start=start, delay=delay) + FAULT)
    python("train.py")
    saved = tmp_path / "run" / "results.pkl"
    plain = saved.read_bytes()
    saved.unlink()
    checked = command("--json", "train.py")
    assert (saved.read_bytes(), (tmp_path / "results.pkl").read_text()) == (plain, "precious")
    assert "saved\n" in checked.stderr
    fix = json.loads(checked.stdout)["fixes"][0]
    assert fix["safety"] == ("same-results" if "atexit" in start else "unverified")
    assert fix["edits"][0]["origin"]["label"] == "train.py"


@pytest.mark.parametrize(
    "set_up",
    [
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer, 'utf-8')",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach(), 'utf-8')",
        "sys.stdout = os.fdopen(sys.stdout.fileno(), 'w', buffering=1)",
        "multiprocessing.set_start_method('spawn'); torch.set_num_interop_threads(1)",
    ],
)
def test_usual_set_up_lines_do_not_hinder_the_report(command, tmp_path, set_up):
    (tmp_path / "train.py").write_text(f"import io, multiprocessing, os, sys, torch\n{set_up}\nprint('hello')\n{FAULT}")
    (tmp_path / "html.py").write_text("raise SystemExit('not the standard library')")
    checked = command("--html", "report.html", "train.py")
    assert checked.returncode == 1 and "Traceback" not in checked.stderr
    assert checked.stdout.startswith("hello\nIP001") and checked.stdout.count("hello") == 1
    assert "(same results)" in checked.stdout


def test_file_from_the_future_with_no_last_line_end(command, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"import torch\n{FAULT}".rstrip())
    os.utime(script, (time.time() + 300,) * 2)
    patch = command("--diff", "train.py").stdout
    subprocess.run(["git", "apply", "--check", "-p0"], input=patch, text=True, cwd=tmp_path, check=True)
    assert command("--fix", "train.py").returncode == 0
