"""The effects that the guard knows. A name is `module:attribute`, and counts only once its module is imported."""

from __future__ import annotations

_BOARD = "torch.utils.tensorboard.writer"

# These do nothing in a replay.
DISCARDED = (
    *(f"os:{name}" for name in ("remove", "unlink", "rmdir", "fsync")),
    "shutil:rmtree",
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    "time:sleep",
    "atexit:register",
    "signal:signal",
    *(f"{module}:set_start_method" for module in ("multiprocessing", "torch.multiprocessing")),
    "torch:set_num_interop_threads",
    "logging:Logger.handle",
    "logging:FileHandler.close",
    "logging:basicConfig",
    *(f"tqdm.std:tqdm.{name}" for name in ("refresh", "clear", "close")),
    *(f"rich.live:Live.{name}" for name in ("start", "refresh", "stop")),
    *(f"rich.live:_RefreshThread.{name}" for name in ("start", "join")),
    "torch.jit:save",
    "torch.jit:RecursiveScriptModule.save",
    *(f"{_BOARD}:FileWriter.{name}" for name in ("__init__", "get_logdir", "add_event")),
    *(f"{_BOARD}:SummaryWriter.{name}" for name in ("flush", "close", "add_scalars", "add_hparams", "add_embedding")),
    "safetensors.torch:save_file",
    "pandas:DataFrame.to_parquet",
    "wandb:log",
    "wandb.sdk.wandb_run:Run.log",
    *(f"matplotlib.pyplot:{name}" for name in ("show", "pause", "draw", "draw_if_interactive", "savefig", "close")),
    "matplotlib.figure:Figure.savefig",
    "matplotlib.figure:Figure.show",
    "IPython.core.display_functions:publish_display_data",
    "jupyter_client.session:Session.send",
)

# These do nothing either, and the path that they would have made is noted. Each value is its position.
MAKERS = {
    **dict.fromkeys(("os:mkdir", "pathlib:Path.touch"), 0),
    **dict.fromkeys(("os:rename", "os:replace", "os:symlink"), 1),
    **{f"shutil:{name}": 1 for name in ("move", "copy", "copy2", "copyfile", "copytree")},
}

# These save only into memory. Each value is the position and the keyword of the file, and then of the content.
SAVERS = {"torch:save": ((1, "f"), (0, "obj")), "numpy:save": ((0, "file"), (1, "arr"))}

OPENERS = ("builtins:open", "io:open", "IPython.core.interactiveshell:io_open")

# These stop a replay. Each value completes "the code was about to ...".
REFUSED = {
    "builtins:input": "ask for input",
    "threading:Thread.start": "start a thread",
    "multiprocessing.process:BaseProcess.start": "start a process",
    "multiprocessing.queues:Queue.put": "talk to another process",
    "multiprocessing.queues:Queue.get": "talk to another process",
    "multiprocessing.connection:_ConnectionBase.recv": "talk to another process",
    "concurrent.futures.process:ProcessPoolExecutor.submit": "talk to another process",
    "torch.distributed:init_process_group": "talk to another process",
    "h5py:File.__init__": "open an HDF5 file",
    "h5py:Dataset.__setitem__": "write to an HDF5 file",
}

REFUSED_AUDIT_EVENTS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.rename", "os.truncate", "os.mkdir"), "change a file"),
    **dict.fromkeys(("os.link", "os.symlink", "os.chmod", "os.chown", "os.utime"), "change a file"),
    **dict.fromkeys(("os.system", "os.exec", "os.spawn", "os.posix_spawn", "subprocess.Popen"), "start a command"),
    **dict.fromkeys(("os.fork", "os.forkpty", "os.startfile", "webbrowser.open"), "start a command"),
    **dict.fromkeys(("os.kill", "os.killpg"), "signal a process"),
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"), "use the network"),
    **dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname"), "use the network"),
    "sqlite3.connect": "use a database",
    "builtins.breakpoint": "start the debugger",
}

# Functions and methods written in C, by name: this is how handles that were already open are seen.
REFUSED_BUILTINS = {
    **dict.fromkeys(("write", "writelines", "writev", "pwrite", "writerow", "writerows"), "write to an open file"),
    **dict.fromkeys(("tofile", "imwrite", "serialize_file", "save_to_file", "write_record"), "write a file"),
    **dict.fromkeys(("send", "sendall", "sendfile", "recv", "recv_into", "recvfrom", "accept"), "use the network"),
    **dict.fromkeys(("execute", "executemany", "executescript", "commit", "rollback"), "use a database"),
    **dict.fromkeys(("start_new_thread", "start_joinable_thread"), "start a thread"),
    "fork_exec": "start a command",
    "_exit": "end the process",
}
