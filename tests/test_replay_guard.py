"""A replay touches nothing outside the process, and always ends."""

import asyncio
import contextlib
import socket
import sys

import pytest
import torch
from replaying import Cells

from inplace_check.replay.tracer import OUT_OF_TIME


@pytest.fixture
def cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.pt").write_text("precious")
    (tmp_path / "lines.txt").write_text("one\ntwo\nthree\n")
    cells = Cells()
    cells.run("import csv, json, logging, os, pathlib, shutil, sqlite3, subprocess, sys, threading")
    yield cells
    cells.run("for handler in logging.getLogger('training').handlers[:]: handler.close()")
    cells.run("logging.getLogger('training').handlers.clear()")
    for value in cells.ns.values():
        if not isinstance(value, type) and type(value).__module__ in ("_io", "sqlite3"):
            getattr(value, "close", lambda: None)()


def files_in(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


DISCARDED = {
    "print": ("", "print('a', flush=True); print('b', file=sys.stderr); import warnings; warnings.warn('c')"),
    "torch.save": ("from torch import save", "torch.save(1, 'old.pt'); save(1, pathlib.Path('new.pt'))"),
    "open": ("", "with open('old.pt', 'w') as f: json.dump([1], f); print(1, file=f); csv.writer(f).writerow([1])"),
    "pathlib and numpy": ("", "pathlib.Path('old.pt').write_text('x'); np.save('a', np.ones(2)); np.savez('b', a=1)"),
    "rotation": (
        "from os import remove",
        "os.makedirs('runs/1'); torch.save(1, 'tmp'); os.replace('tmp', 'new.pt'); shutil.copy('new.pt', 'best.pt')\n"
        "remove('old.pt'); pathlib.Path('lines.txt').unlink(); shutil.rmtree('runs')",
    ),
    "an open file": (
        "log = open('log.txt', 'a'); log.write('before'); table = csv.writer(log)",
        "log.write('x'); print('y', file=log, flush=True); table.writerow([1]); log.close()",
    ),
    "logging": (
        "logger = logging.getLogger('training'); logger.addHandler(logging.FileHandler('log.txt'))",
        "logger.error('x'); logger.addHandler(logging.FileHandler('other.txt')); logger.error('y')",
    ),
    "tqdm": (
        "import io; from tqdm import tqdm; bar = tqdm(total=3, mininterval=0, file=open('bar.txt', 'w'))",
        "for _ in tqdm(range(3)): bar.update()",
    ),
    "finalizer": ("class Run:\n def __del__(self): print('bye'); torch.save(1, 'old.pt')", "run = Run()"),
    "thread pool": (
        "from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor()",
        "pool.submit(torch.save, 1, 'old.pt').result(); assert list(pool.map(abs, [-1])) == [1]",
    ),
}


@pytest.mark.parametrize("name", DISCARDED)
def test_discards(name, cells, tmp_path, capfd):
    setup, effect = DISCARDED[name]
    cells.run(setup)
    before = files_in(tmp_path)
    stage, finished = cells.replay(effect + "\nTrue")
    assert finished, stage.effect
    assert files_in(tmp_path) == before
    assert capfd.readouterr() == ("", "")


STOPPED = {
    "command": ("", "subprocess.run(['touch', 'new'])", "start a command"),
    "shell": ("", "os.system('touch new')", "start a command"),
    "descriptor": ("", "os.open('old.pt', os.O_WRONLY | os.O_TRUNC)", "write a file"),
    "update in place": ("", "open('old.pt', 'r+').write('x')", "write a file"),
    "tofile": ("", "np.ones(1).tofile('old.pt')", "write a file"),
    "hidden torch.save": (
        "import functools; save = functools.partial(torch.save, 1)",
        "save('old.pt')",
        "write a file",
    ),
    "bound write": ("log = open('log.txt', 'wb', 0); write = log.write", "write(b'x')", "write to an open file"),
    "database": (
        "db = sqlite3.connect('runs.db', isolation_level=None); db.execute('create table t(x)')",
        "db.execute('insert into t values (1)')",
        "use a database",
    ),
    "reading back": ("", "torch.save(1, 'old.pt'); torch.load('old.pt')", "read back a file that it had saved"),
    "thread": ("", "threading.Thread(target=os.remove, args=['old.pt']).start()", "start a thread"),
    "queue": ("import queue; jobs = queue.Queue()", "jobs.put(1)", "use a thread's queue"),
    "input": ("", "input()", "ask for input"),
    "half-read file": (
        "lines = open('lines.txt'); next(lines)",
        "next(lines)",
        "read from a file that cannot be rewound",
    ),
}


@pytest.mark.parametrize("name", STOPPED)
def test_stops_even_inside_a_bare_except(name, cells, tmp_path):
    setup, effect, action = STOPPED[name]
    cells.run(setup)
    before = files_in(tmp_path)
    stage, finished = cells.replay(f"while True:\n try:\n  {effect}\n except:\n  {effect}\nTrue")
    assert (finished, stage.effect) == (None, action)
    assert files_in(tmp_path) == before


def test_handles_work_afterwards(cells, tmp_path):
    cells.run("log = open('log.txt', 'w'); log.write('a'); lines = open('lines.txt'); lines.readline()")
    cells.replay("log.write('b'); log.close(); assert list(lines) == ['two\\n', 'three\\n']; lines.close()")
    cells.run("log.write('c'); log.close()")
    assert (tmp_path / "log.txt").read_text() == "ac"
    assert cells.value("lines.readline()") == "two\n"


def test_a_memory_map_is_not_written(cells, tmp_path):
    cells.run("table = np.memmap('table', 'uint8', 'w+', shape=4)")
    with pytest.raises(ValueError, match="read-only"):
        cells.replay("table[:] = 1")
    cells.run("table[0] = 2; table.flush()")
    assert (tmp_path / "table").read_bytes() == b"\2\0\0\0"


def test_sends_nothing(cells):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        cells.ns.update(socket=socket, address=server.getsockname(), client=client)
        assert cells.replay("client.sendall(b'replayed')")[0].effect == "use the network"
        assert cells.replay("socket.create_connection(address)")[0].effect == "use the network"
        client.sendall(b"real")
        with contextlib.closing(server.accept()[0]) as peer:
            assert peer.recv(100) == b"real"


def test_plots_nothing(cells, tmp_path):
    cells.run(
        "import matplotlib; matplotlib.use('agg'); import matplotlib.pyplot as plt; figure, axes = plt.subplots()"
    )
    stage, finished = cells.replay(
        "axes.plot([1]); plt.plot([2]); plt.savefig('a.png'); plt.show(); plt.close('all'); 1"
    )
    assert finished, stage.effect
    assert cells.value("len(axes.lines) == 0 and plt.gcf() is figure and len(plt.get_fignums()) == 1")
    assert not (tmp_path / "a.png").exists()
    cells.run("plt.close(figure)")


ENDLESS = {
    "loop": "while True:\n x = 1",
    "nested handlers": "while True:\n try:\n  while True:\n   try:\n    x = 1\n   except: continue\n except: pass",
    "handler in a caller": "def spin():\n while True:\n  x = 1\nwhile True:\n try: spin()\n except BaseException: pass",
    "endless handler": "try:\n while True:\n  x = 1\nexcept:\n while True:\n  x = 2",
    "inside a library": "import fractions, itertools\nsum(map(fractions.Fraction, itertools.count()))",
    "with blocks": "while True:\n with torch.autograd.graph.save_on_cpu(), torch.inference_mode():\n  x = 1",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_endless_code_is_stopped(name):
    hooks = sys.gettrace(), sys.getprofile()
    stage, _ = Cells().replay(ENDLESS[name], seconds=0.1)
    assert stage.tracer.reason == OUT_OF_TIME
    assert (sys.gettrace(), sys.getprofile()) == hooks
    assert not torch.is_inference_mode_enabled()


def test_top_level_await_inside_a_running_loop():
    async def kernel():
        return Cells().replay("import asyncio\nx = await asyncio.sleep(0.001, 2)\nawait asyncio.sleep(0, x + 1)")[1]

    assert asyncio.run(kernel()) == 3
