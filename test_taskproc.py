"""Tests for taskproc, in the order of its sections. They use real children, signals and kills."""

import _thread
import abc
import ast
import asyncio
import base64
import collections
import collections.abc
import concurrent.futures as cf
import contextlib
import copy
import ctypes
import dataclasses
import decimal
import enum
import errno
import faulthandler
import functools
import gc
import importlib.util
import inspect
import io
import itertools
import linecache
import locale
import logging
import multiprocessing.connection
import operator
import os
import pickle
import pickletools
import pydoc
import queue
import random
import re
import reprlib
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
import traceback
import types
import typing
import unittest.mock
import warnings
import weakref
import xml.dom.minidom
import zipapp
import zlib
from concurrent.futures.process import BrokenProcessPool
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import taskproc
from taskproc import (
    AsyncTask,
    BackgroundTask,
    ExecingProcess,
    Pipe,
    Pool,
    ProcConnectionDied,
    ProcDied,
    ProcTimeout,
    SharedArrays,
    Worker,
    async_call,
    dumps,
    exec_in_main_proc,
    loads,
    shared_zeros,
)

# Under a name that nobody can import, this file's code travels by value, as a script's does.
sys.modules["tests_by_value"] = sys.modules[__name__]
__name__, __spec__ = "tests_by_value", None

ROOT = Path(__file__).parent
WINDOWS = sys.platform == "win32"
PATIENCE = 60  # Only a failing test waits this long.
MIB = 1 << 20

posix = pytest.mark.skipif(WINDOWS, reason="Windows lacks this")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
with_gil = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="without the GIL, Python has another allocator and another collector",
)
with_fallbacks = pytest.mark.usefixtures("system")
cases = pytest.mark.parametrize
seeded = settings(max_examples=120, derandomize=True, database=None, deadline=None)


def needs(*version):
    return pytest.mark.skipif(sys.version_info < version, reason="needs a newer Python")


def requires(*modules):
    """Skip where a library is missing. Importing it to find out would change this process."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


# ==== Helpers =====================================================================================


def eventually(condition):
    """Wait for a change that has no event of its own, such as one in /proc."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


@contextlib.contextmanager
def within(seconds):
    """Check a promise of the manual's, with a margin for a busy machine."""
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds + (10 if WINDOWS else 2.5)


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return None


def is_running(pid):
    if WINDOWS:
        import _winapi

        try:
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        except OSError:
            return False
        running = _winapi.WaitForSingleObject(handle, 0) != 0
        _winapi.CloseHandle(handle)
        return running
    return state_of(pid) not in (None, "Z", "X")


def wait_gone(*pids):
    eventually(lambda: not any(map(is_running, pids)))


def kill(pid):
    os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: state_of(pid) == "T")


def children():
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb", 0) as stat:
            if int(stat.read().rpartition(b") ")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def mapped_bytes():
    """Return the sizes of this process's mappings of our memory."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "(deleted)" in line]
    return [int(end, 16) - int(start, 16) for start, end in spans]


def memory(field, pid="self"):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def open_files(pid="self"):
    """Return the link and the status of each of a process's descriptors."""
    found = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found.append((os.readlink(path), path.stat()))
    return found


def shared_bytes(pid="self"):
    """Return how much shared memory a process holds, by mapping or by descriptor."""
    blocks = {stat.st_ino: stat.st_blocks for link, stat in open_files(pid) if "memfd:" in link}
    return max(memory("RssShmem", pid), 512 * sum(blocks.values()))


def held_bytes(pid="self"):
    return memory("RssAnon", pid) + shared_bytes(pid)


def sleeps_per_turn(turn, threads=128, turns=10):
    """Return how often this process's threads go to sleep for each of their calls of `turn`."""
    import resource

    barrier = threading.Barrier(threads + 1)
    takers = [
        thread(lambda: (barrier.wait(), [turn() for _ in range(turns)])) for _ in range(threads)
    ]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    barrier.wait()
    for taker in takers:
        taker.join()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before) / (threads * turns)


def resources():
    found = {"threads": threading.active_count()}
    if sys.platform == "linux":
        found["descriptors"] = len(os.listdir("/proc/self/fd"))
        found["mappings"] = len(mapped_bytes())
        found["processes"] = len(children())
    return found


@pytest.fixture(autouse=True)
def no_leaks():
    before = resources()
    yield
    deadline = time.monotonic() + 5
    while any(count > before[name] for name, count in resources().items()):
        assert time.monotonic() < deadline, f"leak: {before} became {resources()}"
        gc.collect()
        time.sleep(0.002)


@pytest.fixture(autouse=True)
def no_collector_callbacks():
    """Set aside the callback that hypothesis leaves. A signal's handler can run inside it, in the
    middle of any test, and Python drops the error that the handler raises there.
    """
    callbacks = gc.callbacks.copy()
    gc.callbacks.clear()
    yield
    gc.callbacks.extend(callbacks)


@pytest.fixture(params=["native", "portable"] if sys.platform == "linux" else ["native"])
def system(request, monkeypatch):
    """Run a test with Linux's features, and again with every fallback; children follow suit."""
    if request.param == "portable":
        monkeypatch.setattr(taskproc, "_linux", set())


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setattr(taskproc, "_linux", set())


@pytest.fixture
def long_grace(monkeypatch):
    """Let a child that `with` cancels take its time. A busy machine can stall it for a second."""
    monkeypatch.setitem(taskproc._Group.finish.__kwdefaults__, "grace", PATIENCE)


@pytest.fixture
def pipe():
    first, second = Pipe()
    with first, second:
        yield first, second


class Scripts:
    """Runs programs in a folder that holds nothing but a copy of taskproc.py."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        shutil.copy(taskproc.__file__, folder)

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        return path

    def start(self, source, *flags, command=None, **options):
        self.write("main.py", "import os, signal, sys, time, taskproc\n" + textwrap.dedent(source))
        unset = "PYTHONPATH", "PYTHONUNBUFFERED", "PYTEST_CURRENT_TEST"
        env = {name: value for name, value in os.environ.items() if name not in unset}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {"cwd": self.folder, "env": env, "text": True, **pipes, **options}
        command = [sys.executable, *flags, *(command or ["main.py"])]
        self.started.append(subprocess.Popen(command, **options))
        return self.started[-1]

    def host(self, source):
        """Return an environment in which every interpreter runs `source` before all else."""
        folder = self.write("host/sitecustomize.py", source).parent
        return {**os.environ, "PYTHONPATH": str(folder)}

    def run(self, source, *flags, input=None, **options):
        """Return what a program prints, after checking that it ends well and with no warning."""
        process = self.start(source, *flags, **options)
        out, err = process.communicate(input, timeout=2 * PATIENCE)
        assert (process.returncode, err) == (0, ""), err
        return out.strip()


@pytest.fixture
def scripts(tmp_path):
    scripts = Scripts(tmp_path)
    yield scripts
    for process in scripts.started:
        with process:
            process.kill()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Return a function that makes a module, importable or else loaded by its path."""
    names = []

    def make(source, importable=True):
        names.append(name := f"library_{len(names)}")
        path = tmp_path / ("" if importable else "elsewhere") / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))
        if importable:
            monkeypatch.syspath_prepend(tmp_path)
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    yield make
    for name in names:
        del sys.modules[name]


def thread(target, *args):
    started = taskproc.PropagatingThread(target=target, args=args, daemon=True)
    started.start()
    return started


def hang(announce=None):
    if announce is not None:
        announce.send(os.getpid())
    while True:
        time.sleep(0.05)


def segfault():
    faulthandler._sigsegv()


def fail(error):
    raise error


def echo(value):
    return value


class Alarm(KeyboardInterrupt):
    """Raised by `interrupted`, so that a real Ctrl-C still stops the tests."""


@contextlib.contextmanager
def interrupted(when, handler=lambda: fail(Alarm()), raises=Alarm):
    """Run a signal handler in the main thread as soon as `when()` holds, and expect its error."""

    def ring():
        eventually(when)
        # One that comes just before a system call blocks is not handled until the call ends.
        while not (handled.is_set() or is_over):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            handled.wait(1)

    def handle(*_):
        if not handled.is_set():
            handled.set()
            handler()

    handled, is_over = threading.Event(), False
    previous = signal.signal(signal.SIGUSR1, handle)
    try:
        with pytest.raises(raises):
            ringer = thread(ring)
            yield
    finally:
        is_over = True
        signal.signal(signal.SIGUSR1, previous)
    ringer.join()


class Signals:
    """`Signals()[number]` makes a signal pending. A call would run its handler on the spot."""

    __getitem__ = staticmethod(_thread.interrupt_main)


def is_finalizer(code):
    in_weakref = "weakref" in os.path.basename(code.co_filename)
    return code.co_name == "__del__" or (
        in_weakref and code.co_name in ("remove", "_remove", "__call__")
    )


def interrupt_everywhere(action, check, kind=Alarm):
    """Repeat `action()` with a handler's error at each point in turn, and `check()` each time.

    The handler makes its signal pending again as its last step. So Python runs it at every point
    where a real signal can land, and at no other: a function's entry, the return from a C call
    and a loop's back edge. It raises at the first point where it has not raised yet.
    """
    tried, signals = set(), Signals()

    def handler(number, frame):
        if not armed:
            return
        codes, stack = [], ()
        while frame is not None and frame.f_code is not attempt.__code__:
            codes.append(frame.f_code)
            stack += id(frame.f_code), frame.f_lasti  # Hashing the code itself is slow.
            frame = frame.f_back
        point = stack, stack in passed  # A loop's later rounds count as one more.
        passed.add(stack)
        if stack and point not in tried:
            tried.add(point)
            if not any(map(is_finalizer, codes)):
                places.extend(f"{code.co_name}+{at}" for code, at in zip(codes, stack[1::2]))
                raise error
        signals[number]

    def attempt():
        nonlocal armed
        try:
            armed = True
            signals[signal.SIGINT]
            action()
        except kind as caught:
            armed = False
            if caught is not error:
                raise
            caught.__traceback__ = None  # It holds the handles that the action has dropped.
            return True
        finally:
            armed = False
        return False

    action()  # Whatever is imported or cached on first use is so now.
    armed, quiet_rounds, ignored = False, 0, []
    previous = signal.signal(signal.SIGINT, handler), sys.unraisablehook
    # Python itself drops an error that is raised in a weak reference's callback.
    sys.unraisablehook = lambda report: ignored.append(report.exc_value)
    try:
        while quiet_rounds < 5:  # The path depends on who wins each race.
            error, passed, places = kind("from a handler"), set(), []
            try:
                assert attempt() or not places or error in ignored, "the error was swallowed"
                ignored.clear()
                check()
            except BaseException as failure:
                failure.add_note(f"The interrupt came in {' < '.join(places)}")
                raise
            quiet_rounds = 0 if places else quiet_rounds + 1
    finally:
        signal.signal(signal.SIGINT, previous[0])
        gc.collect()  # The finalizer of a half-built object may complain.
        sys.unraisablehook = previous[1]
    assert len(tried) > 1


def assert_goes_on_whole_or_raises(items, seen, count):
    """Read on after an interrupt. In another thread, so that a hang is a failure like any other."""

    def read_on():
        try:
            seen.extend(items)
        except (Exception, Alarm):
            return False
        return True

    if thread(read_on).join(PATIENCE):
        assert sorted(seen) == list(range(count))


def main_thread_is_in(function):
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
    return any(frame.f_code.co_name == function for frame, _ in frames)


class Unloadable:
    def __reduce__(self):
        return fail, (LookupError("cannot load"),)


class Counted:
    """Counts how often it is pickled, and arrives as 0."""

    times = 0

    def __reduce__(self):
        self.times += 1
        return int, ()


def one_child(kind, timeout=None):
    """Return a Worker or a Pool. Both can `submit` a function that ignores its arguments."""
    return Worker(int, timeout=timeout) if kind is Worker else Pool(1, task_timeout=timeout)


# ==== The file ====================================================================================


def test_help_documents_every_public_name_and_method():
    text = pydoc.render_doc(taskproc, renderer=pydoc.plaintext)
    for name in taskproc.__all__:
        obj = getattr(taskproc, name)
        assert f"{name}(" in text and obj.__doc__
        members = vars(obj).items() if isinstance(obj, type) else ()
        assert [key for key, member in members if key[0] != "_" and not member.__doc__] == []


def test_no_private_name_appears_in_help_or_in_the_error_of_a_wrong_call():
    text = pydoc.render_doc(taskproc, renderer=pydoc.plaintext)
    with Pool(1) as pool, Worker(list, in_process=True) as worker:
        iterators = pool.imap(abs, []), worker.stream("copy")
        methods = [Pool, pool.shutdown, pool.submit(int).result, *(it.close for it in iterators)]
        for method in *methods, taskproc.ReadWriteLock().readlock.release:
            with pytest.raises(TypeError) as caught:
                method(1, 2, 3)
            text += str(caught.value)
    assert re.findall(r"\b_[A-Z]\w*", text) == []


def test_import_starts_opens_and_changes_nothing(scripts):
    source = """
        import atexit, os, signal, sys, threading
        def state():
            fds = os.listdir("/proc/self/fd") if sys.platform == "linux" else None
            handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
            return fds, handlers, threading.active_count(), atexit._ncallbacks(), dict(os.environ)
        before = state()
        import taskproc
        print(state() == before, "numpy" in sys.modules)
    """
    assert scripts.run("", command=["-c", textwrap.dedent(source)]) == "True False"


@cases("example", re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S))
def test_readme_example_runs(scripts, example):
    if WINDOWS and "shared" in example.lower():
        pytest.skip("Windows has no shared memory")
    if "dask" in example:
        pytest.importorskip("distributed")
    for node in ast.walk(ast.parse(example)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [node.module] if hasattr(node, "module") else [n.name for n in node.names]:
                if importlib.util.find_spec(name.partition(".")[0]) is None:
                    pytest.skip(f"needs {name}")
    process = scripts.start(example)
    errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0, errors


@requires("mypy")
def test_type_checker_knows_results_and_rejects_wrong_arguments(scripts):
    source = """
        from typing import assert_type
        class Sim:
            def step(self, action: int) -> float: return 0.0
        def half(n: int) -> float: return n / 2
        worker = taskproc.Worker(Sim)
        assert_type(worker, taskproc.Worker[Sim])
        assert_type(worker.call(Sim.step, 1), float)
        assert_type(worker.submit(Sim.step, 1).result(), float)
        worker.call("step", 1)
        assert_type(taskproc.async_call(half, 1, timeout=5), float)
        assert_type(next(taskproc.Pool().imap(half, [1])), float)
        assert_type(next(taskproc.stream(lambda: iter([b""]))), bytes)
        taskproc.async_call(half, "wrong")  # type: ignore
        taskproc.Pool().submit(half, "wrong")  # type: ignore
    """
    mypy = ["-m", "mypy", "--warn-unused-ignores", "--follow-imports=silent", "--no-site-packages"]
    checker = scripts.start(source, command=[*mypy, "main.py"])
    report = checker.communicate(timeout=2 * PATIENCE)
    assert checker.returncode == 0, report


def test_handles_can_be_subscripted_in_annotations():
    for cls in Worker, ExecingProcess, AsyncTask:
        assert typing.get_origin(cls[int]) is cls


@cases("error", [ProcDied("text", 7, "stack", -9), ProcTimeout("text", 7, "stack")])
def test_errors_survive_plain_pickle(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "text", vars(error))


def test_reprs_show_the_state():
    lock = taskproc.ReadWriteLock()
    with lock.readlock, Worker(int, in_process=True) as worker:
        assert "in line: 1" in repr(lock) and "write lock" in repr(lock.writelock)
        assert "'a.b' of <Worker 'int' running" in repr(worker.proxy.a.b)
    assert "'abs' not started" in repr(ExecingProcess(functools.partial(abs, 1)))
    assert WINDOWS or "of 1 arrays" in repr(SharedArrays({"n": 1}))


# ---- Private names
#
# One test for each assumption in the list at the top of taskproc.py. Most would otherwise fail
# in silence, or far from their cause.


@cases(
    "module, names",
    [
        ("pickle", "Pickler Unpickler PicklingError UnpicklingError PickleBuffer dumps loads"),
        ("signal", "default_int_handler raise_signal"),
        ("struct", "Struct pack"),
        ("queue", "Empty SimpleQueue"),
        ("bisect", "bisect_left bisect_right"),
        ("locale", "LC_ALL"),
    ],
)
def test_c_half_of_a_module_has_its_public_objects(module, names):
    public, half = importlib.import_module(module), importlib.import_module(f"_{module}")
    assert [name for name in names.split() if getattr(half, name) != getattr(public, name)] == []


def test_other_halves_stand_for_their_modules(scripts):
    assert issubclass(socket.socket, sys.modules["_socket"].socket)
    assert sys.modules["_collections_abc"].Sequence is collections.abc.Sequence
    source = "import _warnings; a = list(_warnings.filters); import warnings; "
    assert scripts.run("", command=["-c", source + "print(a == warnings.filters)"]) == "True"


def test_c_lock_knows_its_owner():
    lock = _thread.RLock()
    with lock, lock:
        assert lock._is_owned() and not thread(lock._is_owned).join()
        assert sys.version_info < (3, 14) or lock._recursion_count() == 2


def test_threadings_exit_hooks_run_before_threads_are_joined(scripts):
    source = """
        import threading
        go = threading.Event()
        threading.Thread(target=lambda: (go.wait(), print("thread"))).start()
        threading._register_atexit(go.set)
        threading._shutdown()
        print("joined", flush=True)
        os._exit(0)
    """
    assert scripts.run(source).split() == ["thread", "joined"]


def test_thread_keeps_its_call_in_three_attributes():
    made = threading.Thread(target=print, args=(1,), kwargs={"end": ""})
    assert (made._target, made._args, made._kwargs) == (print, (1,), {"end": ""})


def test_standard_future_has_no_state_beyond_what_ours_stands_in_for():
    future = cf.Future()
    fields = {"_condition", "_state", "_result", "_exception", "_waiters", "_done_callbacks"}
    assert vars(future).keys() == fields and future._state == "PENDING"
    assert future.cancel() and not future.set_running_or_notify_cancel()
    assert future._state == "CANCELLED_AND_NOTIFIED"
    assert cf.ThreadPoolExecutor(3)._max_workers == 3


def test_interpreter_tells_its_flags_and_its_frames(scripts):
    source = """
        import subprocess
        print("-O" in subprocess._args_from_interpreter_flags(), sys._xoptions["mark"])
        print(sys._getframe().f_globals is globals(), os.path.exists(sys._base_executable))
    """
    assert scripts.run(source, "-O", "-Xmark=7").split() == ["True", "7", "True", "True"]


@pytest.mark.skipif(not WINDOWS, reason="only Windows uses these")
def test_windows_gives_its_handles():
    with subprocess.Popen([sys.executable, "-c", "exit(3)"]) as process:
        process.wait()
        assert sys.modules["_winapi"].GetExitCodeProcess(int(process._handle)) == 3
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        client.connect(server.getsockname())
        with socket.socket(fileno=server._accept()[0]) as accepted:
            assert accepted.getpeername() == client.getsockname()


def test_environment_keeps_its_raw_form_up_to_date(monkeypatch):
    monkeypatch.setenv("RAW_FORM", "1")
    raw = {os.fsdecode(key): os.fsdecode(value) for key, value in os.environ._data.items()}
    assert raw == dict(os.environ)


def test_warning_filters_in_force_are_where_we_read_them(scripts):
    source = """
        import warnings
        with warnings.catch_warnings(action="error", category=BytesWarning):
            print(getattr(warnings, "_get_filters", lambda: warnings.filters)()[0][:3:2])
    """
    assert scripts.run(source, "-Xcontext_aware_warnings=1") == repr(("error", BytesWarning))


def test_spec_tells_that_its_import_is_under_way(scripts):
    scripts.write("probe.py", "during = __spec__._initializing")
    source = "import probe; print(probe.during, probe.__spec__._initializing)"
    assert scripts.run(source) == "True False"


def test_any_change_of_a_level_empties_the_root_loggers_cache():
    for change in lambda: logging.getLogger("probe").setLevel(0), lambda: logging.disable(0):
        logging.root._cache["probe"] = True
        change()
        assert "probe" not in logging.root._cache


def test_abc_keeps_its_registry_where_we_read_and_write_it():
    c_half = sys.modules["_abc"]
    base = type.__new__(abc.ABCMeta, "Base", (), {})
    before = set(vars(base))
    c_half._abc_init(base)
    assert set(vars(base)) - before == {"_abc_impl", "__abstractmethods__"}
    c_half._abc_register(base, Fraction)
    assert issubclass(Fraction, base) and [ref() for ref in c_half._get_dump(base)[0]] == [Fraction]


def test_enum_and_cache_have_the_names_that_we_know_them_by():
    member = enum.Enum("Colour", {"RED": 5}).RED
    assert (vars(member)["_name_"], vars(member)["_value_"]) == ("RED", 5)
    assert type(member)._member_map_ == {"RED": member}
    kind = type(functools.cache(abs))
    assert (kind.__module__, kind.__name__) == ("functools", "_lru_cache_wrapper")


@posix
def test_multiprocessing_keeps_its_tracker_and_its_keys_where_we_look(scripts):
    source = """
        import multiprocessing
        from multiprocessing import resource_tracker, shared_memory
        tracker = resource_tracker._resource_tracker
        print(tracker._fd is None, resource_tracker.getfd() == tracker._fd)
        with multiprocessing.get_context("fork").Manager() as manager:
            print(manager.list()._authkey == multiprocessing.current_process().authkey)
        print(getattr(shared_memory.SharedMemory, "_track", sys.version_info < (3, 13)))
    """
    assert scripts.run(source).split() == ["True"] * 4


def test_memmap_keeps_its_mapping_in_an_attribute(tmp_path):
    mapped = np.memmap(tmp_path / "data", mode="w+", shape=8)
    assert mapped._mmap is mapped.base and mapped[2:]._mmap is mapped.base


@linux
@requires("torch")
def test_torch_shares_and_rebuilds_as_we_assume(scripts):
    source = """
        import torch
        def rebuilder(tensor):
            return tensor.__reduce_ex__(5)[0].__name__
        plain, noted = torch.zeros(4), torch.zeros(4)
        noted.note = 1
        print(rebuilder(plain), rebuilder(plain.to(torch.uint16)), rebuilder(noted))
        typed, *layout = plain[1:].__reduce_ex__(5)[1][:4]
        assert layout == [1, (3,), (1,)] and typed._untyped_storage.data_ptr() == plain.data_ptr()
        torch.TypedStorage(wrap_storage=plain.untyped_storage(), dtype=plain.dtype, _internal=True)
        assert os.fstat(plain.share_memory_().untyped_storage()._get_shared_fd()).st_size == 16
        torch.multiprocessing.set_sharing_strategy("file_system")
        storage = noted.share_memory_().untyped_storage()
        assert os.path.exists(b"/dev/shm" + storage._share_filename_cpu_()[1])
        storage._shared_incref()
        storage._shared_decref()
    """
    names = ["_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_from_type_v2"]
    assert scripts.run(source).split() == names


# ==== Pickling: functions =========================================================================

LIMIT = 8
COUNT = 0
A_LOCK = threading.Lock()
floor = (number for number in ())


def test_function_keeps_defaults_attributes_and_names():
    def scale(x: int, by=2, *, plus=1) -> int:
        """Scale it."""
        return x * by + plus

    scale.unit = "m"

    def probe(f):
        return f(3), f.unit, f.__doc__, f.__qualname__, f.__module__, f.__annotations__

    assert async_call(probe, scale) == probe(scale)


def test_recursive_generator_and_coroutine_functions_travel():
    def even(n):
        return n == 0 or odd(n - 1)

    def odd(n):
        return n != 0 and even(n - 1)

    def numbers():
        yield from range(LIMIT)

    async def later():
        return sum(numbers())

    assert async_call(lambda: (even(10), asyncio.run(later()))) == (True, 28)


def test_closures_share_cells_and_empty_cells_stay_empty():
    def make():
        total = 0

        def add(n):
            nonlocal total
            total += n

        return add, lambda: total, lambda: unset
        unset = None

    def probe(add, get, get_unset):
        add(5)
        with contextlib.suppress(NameError):
            return get_unset()
        return get()

    assert async_call(probe, *make()) == 5


def bump():
    global COUNT
    COUNT += 1
    return lambda: COUNT


def test_functions_share_globals_and_nothing_changes_ours():
    assert async_call(lambda a, b: (a(), a(), b())[2], bump, lambda: COUNT) == 2
    returned_reader, returned_bump = async_call(lambda: (bump(), bump))
    returned_bump()
    assert (returned_reader(), COUNT) == (2, 0)


def test_only_the_globals_that_code_reads_travel():
    def task():
        class Options:
            limit = LIMIT

        return np.floor(2.5), Options.limit, "A_LOCK" in globals()

    assert async_call(task) == (2, 8, False)


def test_submodule_used_in_nested_code_is_imported():
    def task():
        return (lambda: xml.dom.minidom.parseString("<a/>"))().documentElement.tagName

    assert async_call(task) == "a"


def test_functools_wrappers_travel():
    @functools.lru_cache(maxsize=64, typed=True)
    def fib(n):
        return n if n < 2 else fib(n - 1) + fib(n - 2)

    @functools.singledispatch
    def kind(x):
        return "other"

    kind.register(int, lambda x: "int")

    @contextlib.contextmanager
    def managed():
        yield 4

    def task(twice):
        with managed() as four:
            return fib(30), fib.cache_parameters(), kind(1), kind(""), twice(four)

    expected = 832040, {"maxsize": 64, "typed": True}, "int", "other", 8
    assert async_call(task, functools.partial(lambda a, b: a * b, 2)) == expected


def test_string_annotations_resolve():
    def split(part: "Fraction", rest: list["Path"]) -> "int": ...

    class Share:
        part: "Fraction"

    hints = async_call(lambda: typing.get_type_hints(split))
    assert hints == {"part": Fraction, "rest": list[Path], "return": int}
    assert async_call(typing.get_type_hints, Share) == {"part": Fraction}


def test_notebook_source_reaches_inspect_and_tracebacks(monkeypatch):
    cell, names = "def from_cell():\n    return 1 / 0\n", {}
    monkeypatch.setitem(
        linecache.cache, "<cell>", (len(cell), None, cell.splitlines(True), "<cell>")
    )
    exec(compile(cell, "<cell>", "exec"), names)
    assert async_call(inspect.getsource, names["from_cell"]) == cell
    with pytest.raises(ZeroDivisionError) as caught:
        async_call(names["from_cell"])
    assert "return 1 / 0" in str(caught.value.__cause__)


def test_importable_code_goes_by_reference_and_uses_its_own_globals(library):
    module = library("""
        import functools, threading
        state = threading.local()
        def flagged(func):
            @functools.wraps(func)
            def wrapper():
                state.inside = True
                return func()
            return wrapper
        class Session:
            @classmethod
            def inside(cls, lock=threading.Lock()):
                return getattr(state, "inside", False)
    """)
    assert async_call(module.flagged(lambda: module.Session.inside())) is True
    assert async_call(module.Session.inside) is False


def test_module_loaded_by_path_goes_by_value(library):
    module = library("SPOONS = 3\ndef sugar(cups): return cups * SPOONS", importable=False)
    assert async_call(module.sugar, 2) == 6

    def task(recipe):
        recipe.SPOONS = 5
        return recipe.sugar(2)

    assert (async_call(task, module), module.SPOONS) == (10, 3)


def test_relative_imports_work_from_main_and_from_a_package_loaded_by_path(scripts):
    scripts.write("far/pack/__init__.py", "def get():\n    from .part import X\n    return X")
    scripts.write("far/pack/part.py", "X = 4")
    scripts.write("app/part.py", "X = 5")
    source = """
        import importlib.util, sys, taskproc
        spec = importlib.util.spec_from_file_location("pack", "far/pack/__init__.py")
        sys.modules["pack"] = pack = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(pack)
        def get():
            from .part import X
            return X
        print(taskproc.async_call(pack.get), taskproc.async_call(get))
    """
    scripts.write("app/run.py", source)
    assert scripts.run("", command=["-m", "app.run"]) == "4 5"


def test_failing_assert_that_pytest_rewrote_raises_assertion_error():
    def check(sizes):
        assert max(sizes) < 3, "too large"

    with pytest.raises(AssertionError, match="too large"):
        async_call(check, [1, 5])


def run_pytest(scripts, source):
    scripts.write("test_inner.py", source)
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    process = scripts.start("", command=["-m", "pytest", "-q", "test_inner.py"], env=env)
    return process.communicate(timeout=PATIENCE)[0]


def test_failing_assert_in_an_importable_test_module_raises_assertion_error(scripts):
    source = """
        import pytest, taskproc
        def test_sizes():
            class Checker:
                def run(self, sizes):
                    assert [size for size in sizes if size > 3] == [], "too large"
            with pytest.raises(AssertionError, match="too large"):
                taskproc.async_call(Checker().run, [1, 5])
    """
    assert "1 passed" in run_pytest(scripts, source)


def test_module_from_our_own_import_hook_travels(scripts):
    source = """
        import importlib.machinery
        class Hook:
            def find_spec(self, name, *_):
                return importlib.machinery.ModuleSpec(name, self) if name == "made_up" else None
            def create_module(self, spec): ...
            def exec_module(self, module):
                exec("BASE = 4\\nclass Unit: ...\\ndef plus(n): return BASE + n", module.__dict__)
        sys.meta_path.insert(0, Hook())
        import made_up
        total, unit = taskproc.async_call(lambda: (made_up.plus(1), made_up.Unit()))
        print(taskproc.async_call(made_up.plus, 2), total, type(unit) is made_up.Unit)
    """
    assert scripts.run(source) == "6 5 True"


@cases("entry", ["'parts'", "''"])
def test_module_from_a_relative_path_entry_is_found_after_chdir(scripts, entry):
    scripts.write("start/parts/gear.py", "def teeth(): return 12")
    scripts.write("start/gear.py", "def teeth(): return 12")
    source = f"""
        os.chdir("start")
        sys.path.insert(0, {entry})
        import gear
        os.chdir("..")
        print(taskproc.async_call(gear.teeth), taskproc.async_call(lambda: gear.teeth()))
    """
    assert scripts.run(source) == "12 12"


def test_libraries_closures_travel_quietly(capfd):
    wrappers = (
        functools.singledispatch(abs),
        np.errstate(all="ignore")(abs),
        reprlib.recursive_repr()(abs),
    )
    assert async_call(lambda: [wrapper(-1) for wrapper in wrappers]) == [1, 1, 1]
    assert capfd.readouterr().err == ""


@needs(3, 12)
def test_type_parameters_and_aliases_travel(scripts):
    source = """
        type Tree = int | list[Tree]
        type Pair[T] = tuple[T, T]
        class Node[T: Node, *Rest, **P]:
            def join(self, other: "Node[T]") -> T: ...
        type Unknown[U: Undefined] = Undefined
        def first[K: Undefined](items: list[K], tree: Tree | Unknown) -> K: return items[0]
        def probe():
            (t,) = Pair.__type_params__
            names = [p.__name__ for p in Node.__type_params__ + first.__type_params__]
            recursive = Tree.__value__ == int | list[Tree]
            bound = Node.__type_params__[0].__bound__
            return names, recursive, Pair.__value__ == tuple[t, t], bound
        print(taskproc.async_call(probe) == (["T", "Rest", "P", "K"], True, True, Node))
    """
    assert scripts.run(source) == "True"


@needs(3, 14)
def test_lazy_annotations_stay_lazy(scripts):
    source = """
        import abc, dataclasses
        class Shape(abc.ABC):
            Unit = float
            sides: int
            def grow(self, by: Unit) -> None: ...
        @dataclasses.dataclass
        class Bill:
            amount: Undefined
        def halve(bill: Undefined): return bill.amount / 2
        probe = lambda: (Shape.__annotations__, Shape.grow.__annotations__, halve(Bill(8)))
        print(taskproc.async_call(probe) == ({"sides": int}, {"by": float, "return": None}, 4))
    """
    assert scripts.run(source) == "True"


@needs(3, 15)
def test_lazy_imports_and_named_sentinels_travel(scripts):
    source = """
        lazy import json
        NOTHING = sentinel("NOTHING")
        print(taskproc.async_call(lambda: (json.dumps(1), NOTHING)) == ("1", NOTHING))
    """
    assert scripts.run(source) == "True"


# ==== Pickling: classes ===========================================================================


@cases("fork", [False, pytest.param(True, marks=posix)])
def test_class_keeps_its_identity_there_and_back_and_ours_is_untouched(fork):
    class Shelf:
        stock = []

        def method(self): ...

    def task():
        Shelf.stock.append("theirs")
        Shelf.extra = 1
        return Shelf(), Shelf

    before = dict(vars(Shelf))
    instance, cls = async_call(task, fork=fork)
    assert type(instance) is cls is Shelf and Shelf.stock == [] and not hasattr(Shelf, "extra")
    assert all(vars(Shelf)[name] is value for name, value in before.items())


def test_class_keeps_order_names_and_descriptors():
    class measured(property):
        def __init__(self, getter):
            super().__init__(getter)
            self.unit = "m"

    class Base:
        def size(self):
            return 1

    class Rope(Base):
        """A rope."""

        wash, cut, boil = 1, 2, 3
        length = measured(lambda self: 12)
        cells = functools.cached_property(lambda self: [0])
        make = classmethod(lambda cls: cls())
        twice = staticmethod(lambda x: 2 * x)
        double = functools.partialmethod(lambda self, n: 2 * n, 4)
        __name__ = property(lambda self: "a rope's own")

        def size(self):
            return super().size() + 1

    def probe(cls):
        rope = cls.make()
        names = [key for key in vars(cls) if key[0] != "_"], cls.__qualname__, cls.__doc__
        values = rope.length, cls.length.unit, rope.size(), rope.twice(2), rope.double()
        return names, values, rope.cells is rope.cells, rope.__name__, cls.__name__

    assert async_call(probe, Rope) == probe(Rope)


def test_slots_are_real():
    class Pin:
        __slots__ = ("__secret", "__weakref__", "x")

        def __init__(self):
            self.x, self.__secret = 1, 2

        def probe(self):
            return self.x + self.__secret, hasattr(self, "__dict__"), weakref.ref(self)() is self

    assert async_call(Pin().probe) == (3, False, True)


@cases("options", [{}, {"frozen": True, "slots": True, "order": True}])
def test_dataclass_keeps_its_fields_and_markers(options):
    @dataclasses.dataclass(**options)
    class Crate:
        kilos: int
        tare: dataclasses.InitVar[int] = 0
        unit: typing.ClassVar[str] = "kg"
        tags: list = dataclasses.field(default_factory=list, metadata={"k": 1})

    def probe(crate):
        fields = dataclasses.fields(crate)
        required = [field.name for field in fields if field.default is dataclasses.MISSING]
        changed = dataclasses.replace(crate, kilos=5, tare=0)
        metadata = dict(fields[1].metadata)
        return required, dataclasses.asdict(Crate(2)), changed, repr(crate), metadata

    assert async_call(probe, Crate(3)) == probe(Crate(3))


def test_enums_keep_members_aliases_flags_and_attributes():
    class Access(enum.IntFlag):
        NONE, READ, WRITE, RUN, BOTH = 0, 1, 2, 4, 3

    class Planet(enum.Enum):
        EARTH = HOME = (6.0, 1)
        MARS = (0.6, 2)

        def __init__(self, mass, moons):
            self.moons = moons

        def other(self):
            return Planet.MARS

    class Word(enum.StrEnum):
        YES = enum.auto()

    def probe(access, planet):
        members = access | Access.WRITE, access | Access.RUN, planet.other(), Word("yes")
        return members, (Access.NONE.name, Planet["HOME"] is planet, planet.moons, len(Planet))

    members, facts = async_call(probe, Access.READ, Planet.EARTH)
    assert all(map(operator.is_, members, (Access.BOTH, Access(5), Planet.MARS, Word.YES)))
    assert facts == ("NONE", True, 1, 2)


def test_class_hooks_do_not_run_again(library):
    module = library("class Route:\n def __init_subclass__(cls, *, path): cls.path = path")

    class Sealed(type):
        def __new__(mcs, name, bases, body, *, scale=1, **rest):
            return super().__new__(mcs, name, bases, body | {"area": body["side"] * scale}, **rest)

        def __setattr__(cls, name, value):
            raise AttributeError("sealed")

    class Tile(metaclass=Sealed, scale=2):
        side, known = 3, []

        def __init_subclass__(cls):
            Tile.known.append(cls)

    class Small(Tile):
        side = 1

    class Home(module.Route, path="/"): ...

    expected = 6, Sealed, [Small], "/"
    assert async_call(lambda: (Tile.area, type(Small), Tile.known, Home.path)) == expected
    assert Tile.known == [Small]


def test_subclass_enters_its_importable_bases_registry_once_and_complete(library):
    module = library("""
        entries = []
        class Codec:
            def __init_subclass__(cls):
                entries.append((cls.suffix, cls().decode(), cls))
    """)

    class Text(module.Codec):
        suffix = "txt"

        def decode(self):
            return LIMIT

    class Table(Text):
        suffix = "csv"

    expected = [("txt", 8, Text), ("csv", 8, Table)]
    with Pool(1) as pool:
        for _ in range(2):
            assert pool.submit(lambda _: module.entries, Table).result() == expected
    assert module.entries == expected


@requires("pydantic")
def test_local_pydantic_model_travels_without_its_functions_other_locals(scripts):
    source = """
        import threading, pydantic
        def main():
            guard, worker = threading.Lock(), taskproc.Worker(int)
            class Part(pydantic.BaseModel):
                grams: int
            class Order(pydantic.BaseModel):
                parts: list["Part"]
            with worker:
                order = worker.call(lambda _: Order(parts=[{"grams": "7"}]))
            print(type(order) is Order, order.parts == [Part(grams=7)])
        main()
    """
    assert scripts.run(source) == "True True"


STRUCT = """
import msgspec
class Reading(msgspec.Struct, frozen=True):
    level: int
"""
MAPPED = """
from sqlalchemy import orm
class Base(orm.DeclarativeBase): ...
class Reading(Base):
    __tablename__ = "readings"
    level: orm.Mapped[int] = orm.mapped_column(primary_key=True)
"""


@cases(
    "definition",
    [
        pytest.param(STRUCT, marks=requires("msgspec"), id="msgspec"),
        pytest.param(MAPPED, marks=requires("sqlalchemy"), id="sqlalchemy"),
    ],
)
def test_class_that_cannot_be_rebuilt_is_refused_with_a_remedy_that_works(scripts, definition):
    scripts.write("models.py", definition)
    source = """
import models, pickle
try:
    taskproc.async_call(getattr, Reading(level=3), "level")
except pickle.PicklingError as error:
    print(error)
print(taskproc.async_call(getattr, models.Reading(level=3), "level"))
"""
    assert re.fullmatch(r"(?s).*(Reading|Base).*module.*\n3", scripts.run(definition + source))


def test_abstract_classes_stay_abstract_and_keep_registered_subclasses():
    class Shape(abc.ABC):
        @abc.abstractmethod
        def area(self): ...

    @collections.abc.Sequence.register
    class Row: ...

    assert async_call(isinstance, Row(), collections.abc.Sequence)
    assert async_call(isinstance, {}, collections.abc.Mapping)
    Shape.register(int)
    assert async_call(lambda: (inspect.isabstract(Shape), isinstance(1, Shape))) == (True, True)


def test_typing_constructs_travel():
    T = typing.TypeVar("T", bound=int)
    P = typing.ParamSpec("P")
    Metres = typing.NewType("Metres", float)
    Old = collections.namedtuple("Old", "a b", defaults=[2])

    class Box(typing.Generic[T]):
        pass

    Box.alias = Box[int]

    class Point(typing.NamedTuple):
        x: int = 1

    class Head(typing.TypedDict):
        id: int

    class Row(Head, total=False):
        note: str

    @typing.runtime_checkable
    class Closer(typing.Protocol):
        def close(self): ...

    def probe():
        rows = Row.__required_keys__, typing.get_type_hints(Row), Row(id=1)
        closers = isinstance(io.BytesIO(), Closer), isinstance(3, Closer)
        names = T, T.__bound__, P, P.__bound__, Metres, Metres(2.0), Box.alias
        return names, Point()._asdict(), Old(1), rows, closers

    assert async_call(probe) == probe()


class Config:
    scale = 10

    def __getstate__(self):
        return {"packed": self.depth}

    def default_depth(self):
        return DEFAULT.depth

    def __setstate__(self, state):
        self.depth = min(state["packed"] * self.scale, LIMIT * 10)

    def __hash__(self):
        return 1


DEFAULT = Config()
DEFAULT.depth = 4
Config.presets = {DEFAULT: "default"}


@cases("task", [lambda: Config().default_depth(), lambda: DEFAULT.depth, DEFAULT.default_depth])
def test_class_and_its_instances_may_refer_to_each_other(task):
    assert async_call(task) == 40


def test_instances_among_the_globals_load_after_what_their_hooks_need(scripts):
    source = """
        import dataclasses
        class Key:
            def __init__(self, n): self.n = n
            def __reduce__(self): return Key, (self.n,)
            def name(self): return NAMES[self]
            parts = property(lambda self: (self.n,))
            def __hash__(self): return hash(self.parts)
            def __eq__(self, other): return self.parts == other.parts
        @dataclasses.dataclass(frozen=True, slots=True)
        class Point:
            x: int
            def offset(self): return self.x - ORIGIN.x
        NAMES, ORIGIN = {Key(1): "one", Key(2): "two"}, Point(1)
        print(*taskproc.async_call(lambda: (Key(1).name(), Point(3).offset())))
    """
    assert scripts.run(source) == "one 2"


def test_class_made_in_a_child_is_freed_with_its_last_instance():
    made = weakref.ref(type(async_call(lambda: type("Made", (), {"f": lambda self: 1})())))
    gc.collect()
    assert made() is None


# ==== Pickling: other objects =====================================================================


def test_views_proxies_and_weak_containers_travel():
    class Symbol: ...

    ages, kept = {"b": 2, "a": 1}, Symbol()
    views = ages.keys(), ages.values(), ages.items(), types.MappingProxyType(ages)
    weak = weakref.WeakValueDictionary(k=kept), weakref.WeakKeyDictionary({kept: 1})
    weak += weakref.WeakSet([kept]), weakref.ref(kept), weakref.ref(Symbol())
    grid = memoryview(bytearray(range(8))).cast("H", (2, 2))

    def probe():
        links = weak[0]["k"] is kept, weak[1][kept], kept in weak[2], weak[3]() is kept, weak[4]()
        return [(type(v).__name__, list(v)) for v in views], links, grid.tolist(), grid.readonly

    assert async_call(probe) == probe()


def test_code_modules_and_hand_bound_methods_travel():
    holder = types.SimpleNamespace(base=5)
    holder.add = types.MethodType(lambda self, n: self.base + n, holder)
    code = compile("6 * 7", "<text>", "eval")
    assert async_call(lambda: (holder.add(2), eval(code), os.path)) == (7, 42, os.path)
    assert async_call(echo, types.CellType(5)).cell_contents == 5


def test_a_librarys_own_objects_go_by_reference(library):
    module = library("Boom = (lambda: type('Other', (Exception,), {}))()")

    def probe(uniform, randint, rand, environ, boom):
        ours = random.random, random.randint, np.random.rand, os.environ, module.Boom
        return all(map(operator.is_, (uniform, randint, rand, environ, boom), ours))

    assert async_call(probe, random.random, random.randint, np.random.rand, os.environ, module.Boom)


def test_global_generator_inside_an_object_is_the_childs_own_and_a_private_one_is_copied():
    dice = types.SimpleNamespace(common=np.random.rand.__self__, own=np.random.RandomState(0))
    with Pool(1) as pool:
        task = lambda _: (dice.common.rand(), copy.deepcopy(dice.own).rand())  # noqa: E731
        draws = list(pool.map(task, range(3)))
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [3, 1]


@requires("scipy")
def test_scipy_distributions_draw_anew_in_each_task(scripts):
    source = """
        from scipy.stats import expon, uniform
        frozen = expon(scale=2)
        with taskproc.Pool(1) as pool:
            futures = [pool.submit(lambda: (uniform.rvs(), frozen.rvs())) for _ in range(3)]
        print(len({draw for future in futures for draw in future.result()}))
    """
    assert scripts.run(source) == "6"


def test_weak_proxy_arrives_as_a_live_copy():
    parent = Counter(5)
    node = types.SimpleNamespace(parent=weakref.proxy(parent))
    assert async_call(lambda: (gc.collect(), node.parent.add(1))[1]) == 6
    assert parent.value == 5


@cases("origin", ["from valves import Valve", "exec(pathlib.Path('valves.py').read_text())"])
def test_reducer_that_the_script_registered_serves_both_directions(scripts, origin):
    valves = """
        import threading
        class Valve:
            def __init__(self, turns):
                self.turns, self.guard = turns, threading.RLock()
    """
    scripts.write("valves.py", valves)
    source = f"""
        import copyreg, pathlib
        {origin}
        copyreg.pickle(Valve, lambda valve: (Valve, (valve.turns,)))
        with taskproc.Pool(1) as pool:
            print(pool.submit(lambda v: [v, Valve(v.turns * 2)], Valve(2)).result()[1].turns)
    """
    assert scripts.run(source) == "4"


UNSET = object()


def test_bare_object_keeps_its_identity():
    with Pool(1, initializer=lambda: UNSET) as pool:
        assert pool.submit(lambda value=UNSET: value is UNSET and value).result() is UNSET


def test_librarys_sentinels_are_the_childs_own(library):
    module = library("class _Blank: ...\nUNSET, BLANK = object(), _Blank()")
    assert async_call(lambda *a: a == (module.UNSET, module.BLANK), module.UNSET, module.BLANK)
    module.BLANK.setting = 1
    assert async_call(getattr, module.BLANK, "setting") == 1


def test_sentinels_that_we_rebound_in_a_library_stay_what_they_are(library):
    module = library("class _Blank: ...\nmode = FAST = object()\nSAFE, lazy = object(), None")
    module.mode, module.lazy = module.SAFE, module._Blank()
    assert async_call(operator.is_not, module.FAST, module.SAFE)
    assert async_call(type, module.lazy) is module._Blank


def test_loggers_and_streams_become_the_childs_own():
    def probe(log, stream):
        return log is logging.getLogger("a.b"), stream is sys.stderr

    assert async_call(probe, logging.getLogger("a.b"), sys.stderr) == (True, True)


@cases("make", [threading.Lock, lambda: (n for n in ()), lambda: open(__file__)])  # noqa: SIM115
def test_what_cannot_travel_is_named_with_the_variable_that_led_to_it(make):
    culprit, harmless = make(), Fraction(1)
    holder = {"deep": [culprit]}
    with pytest.raises(pickle.PicklingError, match=f"{type(culprit).__name__}.*'holder'") as caught:
        async_call(lambda: (harmless, holder))
    assert "harmless" not in str(caught.value)
    getattr(culprit, "close", int)()


def test_error_names_the_whole_path_to_a_global():
    def inner():
        return A_LOCK

    with pytest.raises(pickle.PicklingError, match=r"global 'A_LOCK'.*variable 'inner'"):
        dumps(lambda: inner())
    with pytest.raises(pickle.PicklingError) as caught:
        dumps([lambda: DEFAULT, A_LOCK])
    assert "DEFAULT" not in str(caught.value)


def test_truncated_data_and_deep_nesting_raise_clear_errors():
    data = dumps({"f": lambda: LIMIT, "array": np.arange(4)})
    for size in range(len(data)):
        with pytest.raises(pickle.UnpicklingError, match="truncated"):
            loads(data[:size])
    nested = functools.reduce(lambda inner, _: [inner], range(200_000), [])
    with pytest.raises(pickle.PicklingError, match="deeply"):
        dumps(nested)


@cases("protocol", [None, 2, 3, 4, 5, -1])
def test_plain_pickle_reads_every_protocol(protocol):
    func, array = pickle.loads(dumps((lambda: DEFAULT.depth, np.arange(3)), protocol))
    assert (func(), array.tolist(), array.flags.writeable) == (40, [0, 1, 2], True)


def test_pickler_respects_a_dispatch_table():
    pickler = taskproc.Pickler(stream := io.BytesIO())
    pickler.dispatch_table = {ValueError: lambda error: (str, ("replaced",))}
    pickler.dump(ValueError())
    assert loads(stream.getvalue()) == "replaced"


def test_dumps_and_loads_take_pickles_keywords():
    buffers, payload = [], bytearray(b"out of band")
    data = dumps([pickle.PickleBuffer(payload), lambda: 1], 5, buffer_callback=buffers.append)
    view, func = loads(data, buffers=buffers)
    assert payload not in data and (bytes(view), func()) == (payload, 1)
    assert b"__builtin__" in dumps(len, 2) and b"__builtin__" not in dumps(
        len, 2, fix_imports=False
    )
    assert loads(b"U\x01\xe9.", encoding="latin-1") == "é"
    with pytest.raises(TypeError, match="colour"):
        dumps(1, colour="red")


@cases("size", [1, MIB])
@cases(
    "error",
    [OSError(errno.ENOSPC, "disk full"), ValueError("closed"), TypeError("not text")],
    ids=repr,
)
def test_error_of_the_picklers_file_is_not_blamed_on_the_object(error, size):
    file = types.SimpleNamespace(write=lambda _: fail(type(error)(*error.args)))
    with pytest.raises(type(error)) as caught:
        taskproc.Pickler(file).dump([lambda: LIMIT, bytes(size)])
    assert caught.value.args == error.args


# Output of `dumps` in version 0.1.0, compressed. Add to these, and never change them.
STORED_DATA = """
c-mc1!AiqG5KYq77DT1$p<cX+6-2}j@X*pq4Mu3s61M5s1k>HHyV2$#cxh{4ZjSz)-=dooA~=WLVcwhfX6CK-`E6T8w6UR?dP<
}S2<v_baRQP)2zPx6<1~sVK9iDVw4foizqYJ0Y|A0HvLLMSbe3f1pXe-syw{1YX#Kv*JKPG|*W`KL?T?A#aV<?_w7aAYA#`xRb
b@&RiH-y>+ziw#p+In@8P^4Zjl8HMt_Yj`C<agHzDW6`C#8_IG?cUDMq$r?jN<se^6>+;!&Z2NI~}H=SAuyHR+*eCaviKr1qV}
GQNgX>kN)(r22yfiXa+sUhSCxWFg)E9j4g0B1EZIxxyT6~`o2n&M1oTJMjGbY_i4Q%cr~ia;iZ}Qpxk)|Ga<9*2wsY*yAB%@+8
yJ$p!~RD3%4gsvmj<lfw@KfZZH}RyqjV|O&7nP=fM&
"""
STORED_CODE_3_11 = """
c-oy-OKcNI7+yPXNO*;cG!$wT5n>6&ulPj~EsqMJv{p+{E)`nM?v6cc*1OK`Ea0dqZlxp*-M+#`TzY6FS}A?pIUsRu)eBU8NWO
CDkpq`1r~Wfzuh#{7XcX_x%s-ERzyJHcf0_fE=SC&|=M7WjT&dfZ>U%>n!A2e1{w?1dlWnZHx}nLIsbYV{zvxeUv1DpCmro{Bd
9|3sDK(qT<q9g&v`n^KoYk_LPomzgV5Mpx$Kgw1cyD*uG98Lc$}Qe78>G7F_+CG4)Um(HM*GfK*L`mg26VFmo}I@gwsjReTk)5
{lO3{LvozPhvJ6{52k9nj_B;9#_DkLXwJ0*6u}hXMTd&9pa<Bt4O7NAkW~sah#yYZ54O46j<EShzy2vnL4EkiRONIA4<+5%VvI
77a;)`OJ{b~ML+`vCo#>h4rZ8LaD4v-1*QpsKR$z%@#W!F@xZkYmBFpY)4(FEFW?d&`AN<@+#MWyZ^YxlwLi2;wz$Zd&6y2fwe
_kGa&Dr9-y9BceNsT%BG?d!DYaCgPhfF#XJTai+Hpf%vQK#vxH&tSI7vfSc;w+5~v!-d!U+0$>n5$}UhY?ND3rO_IZ+t|ns+dd
X+ZV#Vys10E~)e=$K9)V!b@a70iagM>`@22z({<?Cf^5<0H*Qvt8sT03Vop>;{aF^a|+`IAnI|~nATX^vD!V~79Us@AE+83b6;
^)*+K-@ir6fWRGHeD>|^J-Sf_+;YdptSu<|L~2EC}$Lqs1x-G2saQzy@D#NUvk9(lU~<Rzc*+dR>UvDi&4f|>)}l(6Mz`x5E+1
E(v&<Zrt(U%m@emXN-~>DtI494)3SwBCYevO_4|V}L@IC}MdFNb7Fm`7nKJ}5raHKF%P0H1p-YfQ3&`f#!U#6+MK1BgDN$b`6U
@OC-(iVHE^vnqdLyz0p+(fPVYdpVI>j}%+kW!y>QmES1kc6;&ou0)wq9pT#c`u#%o_$tfemSc=QA;T@NzmIL5@$81Tg*V%|~In
MmjW~ga?p3WU2=91SzAf{&~j0zB3oj$0LGx4x1C}@(fxAswo;ewLQur*y%BrJL~~u+ka=GDTV2D(hFAkUe7W=E&zl{N66CUb^`
M_R}4!*Mmy3cmqCx1b3PAuF;zwdEj^3ztft{iI#<pWGPy!I3j&%fW+2=nUOzV78VK4O@M1w^5onSRy?!<jh~Eoxg~=hJST^x>D
)Zz6o-(}w1vBwAxrS>Bwwa>skX;AM$gVg-@!A%iAwu!mBQ;cK{e5D)bnoc6?3x5Q1Suf7d;(uQ)>+JyTkIyBv2mT94(jKz$Oze
Gj<LbRq$zau2-#%t9V43^wfuOUc$a;$fyig@`l2M{b4^eWW|3Qf#wbH$rnBFzfSSy{4)#f5e<n!1vp?rt9ki4xRw-v{$Qqh=Gh
C)vdLT+!dXewC-}SH6<P-R905x_8v=>;llVp=@%thnv@-iyu6PiHovq%qh+@6bigF>HRQ&y$G<+iT+WD^D)%cfB2G#2zZ$z8pe
bi&Sjx(r*8`#obD(C6Lv8C8L2o1z=__JoTXJVdEx!D16|Y1L=@^T~@PX2PLr$Bm^@iH7iq@e;U5&b71VFBW!wtS4%QKiAhed`J
86pwgZuv0lFz_`2d!+)lJ}unj<>;WBa!$|3229objfsCuzHDi@PDmBhKSGMmO3wG1k(pj=r^Wl%nwg^<SALW1|4?+XLBm&8Q(4
|XXCAr$|hw<;O7E2~H)ZS7kO)NkpL^ncZF0H|JXw4!x=OUT!=WY1<Ix3jBuKOX&Ix+&R%A+;keaYMRRJpd<#g2Yehg;lTBfpdI
*brNQ;1o3_jW}MJ9be&((=9+Lv1JTg@b(bw-#yuRI(3LEV(a${?F?_}uM!VQWD0*93m)0X%<jW}F5-n{-Tb+Yi;*>4PW=kA)*=
aVn3kln@Xkw<`z~<G&RX7T6V@@J7lS<9x6NauN>J3UPlMN(-It$Z7rQ~1`PN)o)3bKDHC=u+U_GGuX$J`zI>F9&wZ^M62fvFw>
%)&)n+=ja~=fC#%$?I^{;Ez>56t!2|QF~m?LTj$c!|}M9gU<R>p{XWeIEW4pRS{@#7=9qzyJZ=fCfs${MU~|g&;YJQ*KAY=JfY
7i;wr2D%s<s|V;=
"""
# The same in version 0.1.1.
STORED_HANDLES = """
c-mEv&q~BF5XSpw%dQ|5ZytPr^&;*gsCeo{#Cyo5aa-CZAxX6!1U;-pm|MqvUZ=Z7F%X7)$v59G^PYTHVX$AY@Z43#YJrg6byAd
Sb5AGf91eK#fp55knc|H^NQ{1wmMRmxt`QdNwyb@r970T2^gfHWWPn(92D8NV2s0+t^QeW_v{&fJ{iJP$U+uaGAid$D+F0GH{E;
~RA`^DVjGLB{=FAeAkw}&~D`ahmV?a11eT2xF(8_tPJZ|yfKUqoQ=O{+2E4qavrpe8{wo~^3dn`@}@t8HdV@9f+hCqKI!gEM}Be
=Evb>DxvJ3CA-n5Gy+Q;nyJSxiwOp@+BV$<pKH53_HG^8
"""
STORED_DECORATED_3_11 = """
c-n<j-D@0G6u&e3nPh7cH!*Fhbt9={5z;obA7I$BX(?67N)t7qH9JgZCb?r~XO_8ltqGgDKDh3NMGKu`#TFKk(2^Jb1RoT95jGN
V84v{Vp>Kg8N}fD-W_NZsHaa`^?!EVX%suD)&aV)-CxwvnRKipwD_PT!tV&40ik4MO>#kKfBACizPSs?Ah#AHD#G0`%U+MQwmvX
v9RYP|qV<2i7NQUehO!xSvBo3k9QQH%M@ghRpUK$qn_%9IUTEa~jTi%ZJQC~||_AhgJ^ffnwRFvnw;XdPL5s%8g_xYwq-jl5Jd4
3i>=2CH=9Z`vp5mjAaLE8Pwhl(V?u65*RvBU$mUo@AA9bCEP{+kNPY19r<*ecWx-7>{2B!{p7VzF4Eu;0^6-FSA@?1tmDm&}|_I
=qihYKA0gBr)Ew&-6oJ*FgF20{Wx(c=>ka_AcVOF8vxEt<Ke=iANMB_x<*R#xjzq5614iYu&7l)&|c!dKo5oOTl{YVCl#n3*Ab6
>Q<=ND}$QJ8YXoshuB;RPikUjQ5F*x9_Xx?qG^s|9CU|ZDq0kFjiUDmORA;`1UI$ti3O+R-LAm1#z!#%uhS6w)h0adS~!5iW4H&
vaQXWVB={O*?+Q$vIFPwb*ll?yRSrGn=|sycit{O(H%OefyM;#hf?x-sdRbL|jGRR6cM)osiVP*&_wr$eLBbk>48v4FKMenPWjl
F&Cwcvs<owUc`R(M5o#c%IGK1}@e%8yM4lP2mqU6GUtkQS>-1&<W%Eb%kq|;~4o}G{(_kxQF!P*FZ_sYo8cRngnYaMh!z|28_Pe
G~$aI+#Vvwe!mAj5232~83zt9ru9xt|}v197iLBlxui#~H+(G31=qa2FB;*^rp4T+u4doK6)jR$H(*iI3qEMK_K<w~QjCrn;D;3
UQr2zwX>xRwc+HcxRV$F)TChQ-nD7ffUnL;OjVnPvJ|APqnH(_1B>k@ZkR`Ak11k-`4VFKbep@8EMeuGQZ)^^Hu(7;Gm&4>hN{K
=_@4r9`ZEY1~~sFKyk~X8xF|~P=VAFwtIW+g_ufWWJP7s$5cHg#+D3o1=bP<06bwg00s#G)v$9r3>>1XI?#xpt?aN{V`IsFW+ta
oHKWYA3I}P&WVvw}$qq78MLvXZJVII<&EyCbbb|_u3gaGjgMZP^$BcHcOFMrCQQuH`wX({HCti;Z-Ffx?KrK2}eGVq}M#g|yc9F
kJ;Odd%rMKAcx4~njtM$mh=hGY059h1$m+1%T+VC6h`%|j+-okbyy%R~-BI$Z>v_#u!DazpL5X(V!8NmyTOHSgsHkw%OKnvHTiJ
(IhGUqnB&lL5?$aEx!H+Hbu*gZ~T?;>=Wzs5r+`&+lWaIl#ar<pq7+-RElva@&{-(0uwn=q!a^51<>w8sAdQ&LA4
"""
# A function, a closure, a class, an enum, a process and an array, as commits 3543d75 (0.1.1),
# 6c351e4 (0.2.0) and 1ead9f8 (0.3.0) have stored them.
STORED_PROGRAMS_3_11 = {
    "3543d75": """
c-oy<TWl298J?Zp^{(ypB>@K~3b27dy#(#zwd1uBaRUK@Mc5)tq*g5*&CZ<l+4b(sdM;qQxOFc0LZ>QKCJjnSl(s1<N+UH=BjqJ+
X&YMJ*2q$<l`2(=S}9T=kmv*QQ~z_$%<K%9B(1$WmvjDe`!C=B{W~9hy|;&>e|=Wm5cSELrb@OI6ELdOkY>MTTMr8wDww5;EL1d8
kVFY1`+|MS#=O<xb?IW&YkkOTEt-mClvIWG^aTb;s>}wQXb&G63~}6NA+Grsfo~YTcNXCC2FG*fxvTK>o+nWDo{VsFSebX9<j_@^
?>%qMcYIRKzu=rkoZIl(<ci^OF2(0RC)1~*ji{j-Vx<vP%xZ0>(IRT1GJzT`hFU4<Mk8|K;Hl%OP$OJWr**P{<a&3;sMazlqZ^qC
q@-a`SThx^4LZqJ&%kA#TkGk)H2#wp?HBED|7zE}dw)Ik^US-MPj?L8+A+McWB=-o{U0Cx<nTu?)O(KAJCEHVJG1kPOyx}*DPRb_
CQ3}XeO7lin-hm~gR=DW5XxoIkZr{Up(>UXL9j2j%<m2TC;fvZ!=3|K=pe(P13zN53j$0tDNd00Jn1WzD&*O^?=-ea_hFGk*?4=(
fEULX+R3Pjpo2SASliAsjwjHLiHcefD?01iHfLK*sbpxEccxOcrfLS0*-Nha0(sm+2T*kf<*TAL3BF4tt>nl+aabB2$PMiq$rXx2
($H{D9x9BW?8s07AvqWHSV>iMLsZyeR-7~%B}KQb7PU}Dl3|mTQ;Xgn;&~#7i1yk*t*UHR9R0-vK~^QAJ9EKaIJJ+6#H!-7UYbRq
&!{m|L$bYWl4(d^H;pXNxdtXMkfy`rxV;Z|LV!H?uh0B$OMH0~iH=UVyw1PDEpy8uIdp{|=dSVjYkb39r@>aa#%W}TPTY5XetkHj
sj86y!y)Bt<}54)A*yEv(*6DET&7YgWNI@8Ru$5ap&_iQ6&=La;|D5YwIGY5>%$%vqz_b72~0SemXV}tBB*P^3;brMJ2DQNxYGq2
xjWB&6#Lt*`rec9ndkieoUvNHWgSDf!)@#TUO5O@lIxHuSnxY=S+G5~-Hj#Yq;1SeJz0DvPpv+Izq@>o`SCIQA|7*W4KI)2NAY$m
AqZ2ZSaG9jJ4k?^3ZkL_f{<<M&<sut!FEm)YhWuPw$m&G_NppgI41{2a=C%0rEGS1UpCiYEROUK?#qn~N&_SPaxRx0B&Y0bp0Xn9
PH-K-&sY)S4%CIM@F8{D#?M}`+1?+ye_MGg;`u7UJ3CKyzZu+GG(<Wvb5<rBXfKvfMb=&1C@Ceweb!J-qt7jZfTrA5Eb5p(cM@na
BrJ&91RalS`1_{8jAAjPJmeUKu7pIbGQ$pNIVZtmRv#R$k8FN_(#5*;IJ_pGNgg2g^r5lm_a_HNQ#M}C<BRy^3${r{FL(j>)@Qsg
;CMISHq&%;K6IWFyiS>e<PgdO;!}O4c(|iVQRCf^OC}+3bVCF89Bp{|nB6W2l7>VB2}QC$&tF{uI=+KthD7)Lldq=c;ol!8+wg*w
fTMatYzn=2(LKhYAM*Dk)~I`ubq6{OUoRxtK+@bewFZ-Bk)I2l4=sn!avCp(#<}J2#;NxFJqbC)wSrogBloU3$HNSfuQr47*iP=N
OP}MW!{6f0h0gOdna_sP=`<vBz9ctdf`P#la-($u8A3@$iqQy*GIYo#T@p1J<fu^_;YkD;UqiZCF&YW#&5-mIFm0p5)RE@lj~=C#
PXgZV|6lOd3nD}iw-IBopv@*BbR-joo<%f>n*QQQd`{fuA_LZcc6MLdyo@dUR&2F5wbJ|4YVT9^&Zm~bYwewv_SW0C!Dnq#@1>{L
;+sE>_uh*4Uf#44-?|##T90qN&4*ieul4M>bmpDGm7c!Up1!4{|48(Hnn>PCB;VPzlGwGH*j1;WyGt)@*nIcyT363fhn|4#T<6*k
KEYjoV#~qdu!ryMzGJfJU35L!K?sV;K48X6o>O-bwzy$<o^-;q>~ra|kH={b!@K7aMQ~jI+a#THoHKk5#X>vWXcZj55m=NrI`gVA
R;^V~6`TdhZqzrTs)516_r<+~ce7g`81<x^#{3=@^U=0fh0BpEo%QH$_^h>eStCn(FZWz|>~hDgwq5n`uD`c#sq<TcfUsn>F*Q<f
rEp*_2B?@XB~ZkCY0kzk<Fk-jMzTY>;r{;Oz;Je8Xb{Mv3>*n%_YG!?{riT7Bpc6K5d{1U^6?S4ohHcy3WNxOR2zS2MMx{O(4=DZ
2*3`JMvkhWX+t<GR!l@7on)H?w4D>Gs9J!S0pM>FAbJ?;(=_1pP&P|i5^hUXtdaMJ*>u@p>n6ceNG=fzz{02i9o*p#Ch3pO#x_HJ
jpem4qy*>z)<!nQGS5eD=DA5S&n0}*%`ksh#(z9x;~OIWGu%EQ6F~l;dj5b&;lF}55=0wmcfQvg!pQnRhW^J`|AtBmO8*5v>wEQe
{NB${V}M<vVUU^)KifRWg2z?anCtMp5v0phIZlms6W=%<W@&^6JyDnO3E<n5$GZDG9)?6t*$qre*bcB{Cr)g96B=|N?t-ex#LCAx
6S$G?-^`!pU<!OY&~^jf7ufpU{!|Yarv?CX5CN2@WJ|}d;<rKcunQ?CDJuarq+YV~WV;cP9qlD6LhKE99!<eDO1EV%TkWQzi$z3P
2)wowHFXv#l$sat1sWc2ThXJ0)A%PP$0mK>gM-FoR1_g4fPSnl=UFI<Kw-5RLcQL$VkgGN$H(%|)18+)0d`<Nbj5tRgTBQiwF-m^
!PeqX0f+=5VJxc@z`orl0OtWqPHO7(%xRa%%`t);n>+_J5vb5IjdR#4b#}IPi*R)8$P0(5JUNtZGV+Rl!{}}~3mZ6Nd;G~|u^$kG
z^{NIHhIn>BVE!;H8_~#FoajeYnlov$e3ZLI{?%9ikJ5T41{+}`#lV-eE{7AV?PAXMhOgGqcF^{H%h&)5jl16^btzC0C*o*X*2S=
-b!GRK9b5_e~4l1<H;*ySHAJSyz+Rq-jfYN=_^)qjNPnhcb5-SZS}eJC)tI4oY(I!2%4(Q=ktay4k_?1QMCi-jN><*nNK@2d!A3?
xl}L>H%q<=3qq7R9!8_=_67R^OXDf>{4%&F5EjGK6evX<%PzvASDi(Xv*-l=#gA>Ly!oZieE+`hml>LCvtM9783=NdF#e2}`M1Ke
ESrY&vn`aGKeHZ61ruwaSaQg8(7FK{&4|MKgK0DqpeZ%U%-z~yZCh=9vi`Nv-$s7d3ODvyX&tTeqe1I0T3<GCz$d0Qj362f-y~MP
I!AwZkxP<6D?Y5#A^I13joEY;Fe5|7a)eB01rQK(R_BpvBr$N1knVsV%vXLC#Qo)S6l!OvW_|XZ3jDSZa>KKm+SlOxT<97rbBM=Z
V-@@T0oVMIK#PF@p@4b|RsV;Pc}|P^lwAH1tVS<>Rle>Iuk!Qo_9elUBB|Gk2*9pMEgcn#sx}GmT?mxIqNa(gQtbO_cc4_b{dM;a
VSK^1LNa`xqpZ`g)BgqSDF|)
""",
    "6c351e4": """
c-oy<ZEO?g9Y3G#*h!oa3MnZn;L^h47R5<Sh=U+26bcdGAws218#|rv9_O)R-#PaJNk*oWmb`Q~jj7iabri9!LqlDqRazy!bQ{~s
#y1B=BC<4T656Cn`+(FhD4+I!p6Bj-2chkj*!S{0|L5)h^85e(o{he<v6G{J-B#QX_3^5vO12dfFe+D(X1{G)PYD{zo5iv$lr>Y3
L<uANqJ7H7yw&D)>0-reUGKFPOhqz^szQ6Z0|O*gW&=*Nh7axzaoqh7*Z7OTHw@n|=HT)!$8+bo>+tlUCs6X9jBsOEiFcpm&~=#a
LvPM&KB>lEa84u6t@&(nh43hs;&Y#q=~K~q)KCqvT#qVdr8-q_5;aj7L-i&@Ef;m89yxK~)Ui~k9?q+iI@v&SwIgj*s%ezgjr15&
dSFmkGZn1`I>}d0!)2CR>Fl~R`qS6!*X-~9ddCO5elzil^atsC+p~AKXP36`UEaR;(?g#fx_P|Td9>Dk^b4{xJ2%f%-msAZhR~~`
#FX1@bx2t`Q;-Jo{k^@r^SyhrwiOqIida+x!9EsRFzgwSf+jK$n()(Bt02Gx<Kh^3&yl`Du}q$=$IfA!bO#nWj*Yja40v(8pp}d&
3pzMbnYBHC#_<8#F;-UdVp(ThTW4&Gsgn#{=bfflsj8a6WOk9OK1Uv3qywm;gYp$o8wal?l2)=;+%3z6J$(ZxQy7#7dx!dl3i)hi
NGeE${=!fp=&O>d=!U4U#jH4KG>VFDTTN=dge1czE2rkYJ;ZZF5E1RQfI?N-EIay(34*LjM0e(#J$I^?h{P)5q+XmxpwFl=RYkJB
Xp(7WsEJ5SfzCBBfq^s~CdaMaxE(^{m4Dy&J1p_y4J0nw;qnguF1N@nhUCx{ew4ex=Wg(Icbz(0<p!sbAv$r~+1b@>T2oac4TeL?
+4Nah3W8HlXL|bjdIr<wVm@7+GO((UhBOUcRW0ivz8c?G7AtvK9A3?ODA2R7tV&?Q;T{=DswRTE#=MYkbh;zsu!%3$!A2g=ayMgt
-%;Cj5<at>-;>i;v$w2c2zR(`{ogAGp-OTcG6f5M4=!`I=e9es#GJH+IjJX$&*Z4p$ME+TA2B~ZieJMcj;-P4Y5WY{W+en+!W7GH
RBZzZ@KZrl6u=I$O&yxSi6Pj|X<`*@MZ}&r^MSppiWkVqjJ&5eo9XY%4-B9_DLXir9h8O!r9sr6k+PXRGC5^?<CJAlcY<pl-fu;S
J5U$4!Uxq!8^3(fW_y47@onX-i07*W>FgZY{YG$W(Gcmx%vqUipuJE;Wm$J|qo@=O_gO<#jXpOC0-A7Jv8ZGE+)hBrkgy<XV{|;O
;vbp@Gm6EGvfeQYT?vU=d5Rs-a!!IrtZq15H`)B&q>FMrqwt#CpWH|8JqJgQ>`i8dQ#M}A;kWRGi?&Hd&v^m&{(asTaJ(CE8)+gs
A3DzoUZ>1KS_tI;>#4p{Jls*apz&_VC6f?1x}kx44%a<>Om7neNkgK6gaX;0=dZ2+9pA=sLZV~#g*Q{P@b8b4t$5B#z)`&+Hice1
?;hjekN8JYYScZ+sskN{uNTs5AYHDVRD<cVz|VxvhZe(UIgOV?qugS6?Ie5tkyISwnnA6Lkw@2@;bDfz*PB7v{5<#drO$Db;qP$g
Lg#s!#;3zQJw1@d`J!Bp2?hpJ$o1wiWC%qWDMmdk%FrPfbxG7@kfTPehsP1*dJXAj*{CO|H$&1>z_j%?Q%9PIKYEl}J_&fc_kY1#
FNhF9+<J_`f;OFm(2-0SdKS?jYWRyI@i}pqw-~VgtG(mW#zk!5_hZXlsim%$mb+f6wZF6wUTJN=w5!&-6+SB)x-Jc@#5dlHcioM5
UEZ)1-?ALvQj2eSz=xZ6u5@m{bmrRbrOxi<&hCX*|C#8zmq^}CB(H5)O6*up?5NSt!-eB(Ha~p0vaWNXO;5mfZgH&#p5tykx9LDO
?BRQ>@0cul=Uq>B5Q1W|518?S=hW*6Ph2xRPdedQ^0{=$$KbT5;N5eH0ywV!ZJf?I${9X~Vxb+bHwzBn2rSC$?K#yLsZ`6T0?vYD
H|pzA)xcok$Ku|>yXh@YjC#^dWBx@J^U;<!h0BpE?X~Dm_^h<9vxXLSUGBWH`EuLcmL0Y5j(;?7s_~nGfUsb-Ff~$erEp-*2dJ1Y
B~ZkCea6NY@L5PL1Hg%7IV;NfJq473{F2!{&@W{q)LW4IGW|m~p0*+g_!;Em!*DxIk_nUs5dx_;{=|xqR%oF~#p)D*9U_e!RY8-6
a8@jvh(J2YHVJ4uCsa@+4>1G4-y%TtFx01M!0Dkpmb4_?mWo&<?@zJm`h%?-1XCfoM9c#VqXKkrn>(1KKQ<fN4D~gZ*TRqzpa)nR
*%-?_H{Hy0hh&~h_>P-l{<w($bjHTFMf?}IeMTmL{6Y2nF_FT518pRTHhSFo-gXEh>;Dw`H?#gVl@yfzD}LGc>g)J}pP|M8yF|kv
)f#@eagaHWtFke-;Cnkrm#K1`>g*1_eJsq<2oHLqF5?rx4=9gy_jxP~iJY<<n3S*`V98FL*!T`K=s?^BRg;O8k8vh&Bi+B5KhMAv
_(7oUHoVWV^*j8j9xhG|0OlY9C`ZYbj^D&rLG+LdDJLl_0X3vvw{v8>5t1G41uH`A4R;<*z%@#@WiMK-rlN}lL|F*DHWf5=8Yz^T
=kY}v9#^gCtAx||Cnd)weLsMM#$;3wAtiu*taZ+_P!NH_YEy)IUA1B-Mn*?Ra!2USOYHzVuphc&uGB`~Vv<?`LWN*!ai{=90+BG5
RSIC=juU|MfF&n2b#m&oOXOx4L5_`|1DXg_XpzP_Y?V4YTf0ekb>#5zLsXs|N;esK#lK~Ax6}_CIAeSK$z`!06NJETfFU+`&LSgS
(u!3$nBy>nSH`QF3Mt5#VyD{&)A@>*j{*#YcZ>QL8Cd%Ox&g+12%e4-7`{Pam|<^}dS5+q>cHv4ly(8|KC#AT<aM=~z#@GlHNC!`
VeGTXD<fCF^^v^vY=5n@KM197SdB4uqo&<iIz+YA?be@U7xpn;f4m@Qs4|z!8NN8Az`H=z4xBTN-*aX@?ab_XK8fdI-Zb1S`5r6?
QRa9Ujj{(9?I$daC&=>!a8DpChN&q~iaM5^hefYDiy~*yG5pJ)*iL!#E1&uP^Vn}PG}rcjiTPw8$PL2yb6)1(4^Ojf8qQ5OQEI+_
HIxb_)<Ci3km;ax12mcuh1Dn1XeK~YYLc0|xy{<T-26iA8^gbg{Jt4(?6cH7T;qp>)}Ob&YT|%TOsp9}G#b85tbBcj{^BARC4*Lc
Sf@kuFZCL;;VxiChKi*Kna&CzAm*(0!;?s2;2<I00Y8|p^bCmm%jYQ6&QQ(z>^l+oZ6V}_X9u;f!TGt+4OZq5kH5hx_QwOR@gsp2
0|7z-^(LzRPa?CN7WFB)^kZ0!Ui_+j#~)s$Bk=YW!IdJZ*NO<hu1PH&6$+|04)C21l)|E>iL6rW{#i$$RCw@B_YPrv5lZ8Ig{*Cb
UZK3xuzUUsBV7qu
""",
    "1ead9f8": """
c-oCveQZ<L6@Ty9j-A*^fRK?<!OUoBOliI_P#{GFNZR1wQIcw;RrL1!-gT}W`#F6dKvJTm5>T7It{J?hOlze~YO7V<r2eu0CM3Fb
;;%_gm8p@XRh8QPQE5^uu@96#)}4Frd-gMgwvO|B?>*;!osZu+=gkLRANm1DKb=;{ko2i(tsvW0P{b%VjWqkZZ8eJ;N|~9QBI;5e
*_Z7zHWsXn)zP%6%0{N3Qc5R~Y7^vw!X}&w`;NWDbKK`VSNk-;e;fSYc@rM5^KWnhR}$WZ_WM<qIsPJ-t@Z@&B41Cxe`HcHe6=ku
a)!UwdshHX!R-|`!P-?`BUIzd2Hcj(rG2B^dweq1Pze|XL&{Z}GI~bU4M~+z#doZ5q2kvwv#8=9B~Rb6;iqE0iZ4aS4K!T|tLQw)
!Bh>T>14NPbbc+^uNz86JyP*$rn=Uim!^;it*-uDL6&m*kuK=81F!xxJnqhOtF2p$FP7%4xuSoyb(1x7BYq?PtNm~8Uy3iqf3yGX
{pGE@e}D1={pRuIJx5pe94+q|zcu>N*}pyW?8-Ca<-zfC>v%adeurGhPQJ|ax2dWm6||~POES|`r?sIEK0OEeQa$lhx+lJ`*S12U
n3poDDB20WXxMYW1w&*a4B<8_EQ+welr%~DNkU6!a-?m!H?>W=u|+OyTkGH0uD2bO%h40X&cKghpK&cOOcu|HI(8ZGt_jEPC}A>J
NWqef^w1pa30kUOyP#HY8%^((QWEOfo0j8y(@5$=X{opOpq!HXls-8w%VcIt?Nm8Q*YEcMxj;?ApcE@a1`V(h+wvPT)5yL;_`C5z
e8_4jq_Rjh=+I><$tDnPK{0cVEL%lUQdKZD;!`@6C$l_g1VvFP$aHKoG$li#=K<ksQeMA*Je@%~MR#?QQ8R|y*3h&@+YO?KUT{aT
q+{A{AqqESEK1rWn;#Ly7fdPV>b%<|8o@Dqn#q16lReuONm_1(3F$Q45Ff{Fc*yDnHFOeRITUrxsf#$xo@mBEdHql{m(h*rlhOXP
BpU^7=19!OBT0P9q7G(T0m=q~Gs&96IMj*51Xnr;u6TT&6I@(5N^nJZ12EzuC)O}QDEUlIYXY?K*JFpuUlf3|ictzT%EiF<1;@wP
31R{0qFh=d`)Fk2%4YHDfl=|q;LyOcBV*#w!11x4oEfi#MJ1gxL^??iP}h&n&##5RCA5q>d8AU+$?T6rQPz-TATdqEQuPX#fo!Gk
cEBLAVgBJuvDNK6%a0x|Zztd4^Tp>&6V^m=;#ND*cF)6~*WDk&!&U^uUtQ0}QE)5zxI%pkpRCIB72zJ74!H7MbL468UW9!Ydhb_9
yy%;)Vr{*g(*oc+U-F&fG(q7<xsq?mtH0XXeEr%y*GOW7|K2_4K%-0k@3(@wbtm`zxzBSKeB<1CunVvRAvx>o>godh3mK&n6b%e2
Q!0&<2$ZZK)u{L+1qez;mnBVc?WE$HLNk>H4e4gis6?pe0otix0+nV{M_M(4dW_^yw^k?^-Cff&NIlnm4q^wPckk`$?d>|yoy(-U
r)LaYP{}}d)!~s26Dq;;nluf;do~JgE}Jm*9HI_ivnz+=OJY`6nOXg#Wy8Ye61MPL!Ih5Ka>rvU9gme;9xM7*!z~MY%Hi$sU2W@F
*tZ(m{7I<e<50(qw&l>amC&|wXxrC<uW{FE`;QkUmg39poh$8~#i7q49iK#^A4j4~ZOf5IRw9p->Gy7NWZmJrcUN26i_Lljj`JZG
9@xQsxMRz}6TWK1YOSJeCO=)!9IOp{F3%w6q-*L9#@%P?iK?kTL7+qMSb)zpbqo&z99fT{*V+Id+o8{UXhO}nVOEX8dnr@2J<1sk
wJjOM_$!T~gPvj?+EiMS1!FirokMxBFr-j0B32bB7#Pe#peEx16$j8~w>=P22$=#(93Frtfu>914gZ@h<-jiZu7+E!g9~H!bLFNT
OM`Ep{H^)B7t1^QKW^$T`}+UhxTP#?sfU(?)x_jY<4BB%*nGJzRC|IZjRz;l<EOX}qVK^tf>fg~o$BjFJ-r8el+@n6>Av2B=s>);
Z{GpM#``TlQq4R>)j{|fBjFU1Qkrhr_$A9vMqz}-(spqYsYoNYR?!7RJSXK$1mTN>AP8Y37t5o33VaSiT9XLg$08gJc@Bl<LoDPu
BYA0>^f$5P`szp9L{lYkQ%XSurwnv*vpbn20BkjO7;2Spq9KUuqo)Q&Mu0}rMi$=52?;fcFS!wRkwn-ryy!;KSHMZh&^3G=;nyZ?
{7bSJ1Vt+JIl_pEWFkZ|UG9?CZT(7(UIO}7MqgK8_1p{isHf{8T=k|pLBK)DFi6dSkJj!&*u9IrI!Dj$^=Bq2r+!$(*AhInBH)QI
1M)E7n?%n+_n-+LG8mea*!UVrQXsu@+{ng@FrWichy_g{Do=3cl`}o~I{qWs=6b@%wz-9GlQaD(;lqCh;zvOHOM)k?ruX2#0Hy?w
ZvxxxI>I%4)7!m{Z?mpoZSZDA@L-rlG)fpy@`_E)bCxECev<ysaT7m<voQCBi)^Q9dIxfiy<{iJ_5CD@+eOPyj0t`P^a4Bs^qO|b
3Y)4fr4dc%pxcnv3bRPHOXd|jg`Z~5m$d>zBs=u3O5|t*?J!6#s6ZkN0n3KNWv$?;;nC6I<Wux~R;xo3olMQfckmZ*8oFN+e_phL
av={%DS}gl@?aJOq+un<WWgK2RyLf1_ycftS}R<b8FN$QIR@#$sq>JbLk3x*00M`kPQ*^qAPx-=j+|hEBKJ9q|LI%+e+8Yx_*48f
oabNg`$ZA|n;ZxKr-=WH|A)URWg(_R(FYGQ*EFe~0{8+|ODr1(!h~H-S(7GH&>Vp+JO~PHtJ<uBbXm(x!}T4zB{~d2^$cOvn4!nZ
w!?C;x)W`Vzf+f02~N1Vvzvt)Pk5<?4{!B48z8}g)S^B&LQp5D1V)b!j10zj78rCgIa(_*S@E#eNHCf<n+Wu8q|pCaYnwG={rsKw
<<?#0(5`x1AGB(77_2)|+D4_+i65uc72DlT2+ZgMNy3Hhm0>cOG(12+!$5+{8#4I-mYt;^ca|0aoSExXi#(C4f89)*N}Ec&mn`@*
{As=a5md^gOvB9(WH>fJg=578Dzb5yc-ely74EOem=7(2y?tsyW@nh1Y9~#{Tu#D;H0MIY>_Y5d>T8};7HXDpY|8^*jU4+H<4|~S
-tlWe5xg%npznJtFv~Iwe{!vX)?QDpg`9fp$u&M!pLW!hc=aVuy=~Q1Ff7YjdvFEA7^)QvBpi*+*7lXghs%$Sec=B?BmBVk*4RhS
u@-!n8^_ARSiL!(w7zSLIwO5{U00^!KTO20&C%ByN=7!QKFK=_mK7_+9>{e4TP>Pl$0wu!_JBE?LOlat!i#!M-#a||-bwV$tp^6=
W!%gB8=%{(e34J{if}132l@vc`jTIM1E2fmQ9Ie>yh1C%%-Lp+y9zB@vV2KY_8#Pzl>mJUMOEl|14Z9b&9*ylsA@tb!>uk-KzZ<4
sCi*ysi_!PZQWdqP}OL}N@If7NZLWdOOw%~8hMpg2|7z^VdymzYNuPjw#*Mg!4PQwnp@`);-J1wXiXm7TkcwRmK@)!=JO9!^Mmw;
PeZt1{(Bprov_Um=B$>%3rJ@1NJhF7YDr8Ch#-!f?LqNOodS4QaT}<k8k{$=Cs@rp@cbS}WmXkDI8jc@rxfW372OYsfEuWK{B_?v
rv<#%ud>=%>z?~Bc(FJeh2D1nag5}N_$#`Q<rks4B*q^Q(*<n`GK5s!+b&7dB=#bwb1~$(G5H6?zieB+{!HAq_~W#)GVHGZ0|CE4
<^
""",
}
# Each function that stored pickles may name, with its number of parameters.
STORED_HELPERS = """
    helper/1 fill_attributes/2 fill_cell/2 fill_class/2 fill_class_early/3 fill_class_last/2
    fill_exception/2 fill_globals/2 fill_member/2 fill_shell/2 fill_stale_globals/2 fill_state/2
    rebuild_alias/4 rebuild_array/4 rebuild_cell/1 rebuild_class/4 rebuild_code/3 rebuild_constant/2
    rebuild_descriptor/3 rebuild_exception/2 rebuild_function/5 rebuild_import/1
    rebuild_library_marker/3 rebuild_lru_cache/2 rebuild_marker/3 rebuild_member/4
    rebuild_memoryview/3 rebuild_method/3 rebuild_namespace/3 rebuild_once/3 rebuild_same/1
    rebuild_typing_name/2 fill_missing_globals/2
"""


def test_helpers_that_stored_pickles_name_keep_their_names_and_parameters():
    helpers = {taskproc._helper, *taskproc._HELPERS}
    found = {f"{f.__name__[1:]}/{len(inspect.signature(f).parameters)}" for f in helpers}
    assert found >= set(STORED_HELPERS.split())


def load_stored(text):
    return pickle.loads(zlib.decompress(base64.b85decode("".join(text.split()))))


def test_stored_data_still_loads():
    array, error, view, missing = load_stored(STORED_DATA)
    assert (array.tolist(), array.dtype, view) == ([0, 1, 2], ">i2", b"ab")
    assert missing is dataclasses.MISSING
    assert (type(error), error.errno, error.filename) == (FileNotFoundError, 2, "file")


def test_stored_code_loads_in_its_own_python_version_and_says_so_in_others():
    if sys.version_info[:2] == (3, 11):
        box, pi = load_stored(STORED_CODE_3_11)
        assert (box.total(), box.size.name, pi()) == (6, "BIG", np.pi)
    else:
        with pytest.raises(pickle.UnpicklingError, match=r"needs Python 3\.11"):
            load_stored(STORED_CODE_3_11)


def test_stored_unstarted_handles_still_start():
    process, task, array = load_stored(STORED_HANDLES)
    with process, task:
        task.put(3)
    assert (process.name, process.result(), list(task)) == ("power", 32, [30])
    assert WINDOWS or array.tolist() == [1, 2, 3]  # Its dtype is stored as C's long.


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="holds code of Python 3.11")
@cases("commit", STORED_PROGRAMS_3_11)
def test_program_that_a_release_stored_loads_and_runs_here_and_in_a_child(commit):
    run, box, process, array = load_stored(STORED_PROGRAMS_3_11[commit])
    assert run(box) == async_call(run, box) == (6, [0, 1], True)
    with process:
        assert (process.result(), array.tolist()) == (2, [1, 1])


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="holds code of Python 3.11")
def test_stored_decorated_functions_still_work():
    in_main, not_in_fork = load_stored(STORED_DECORATED_3_11)
    assert in_main() == async_call(in_main) == os.getpid() and not_in_fork() == "ran"
    assert async_call(not_in_fork, fork=True) is None


class Refused(Exception):
    __slots__ = ("host",)

    def __init__(self, code, *, host):
        super().__init__(f"{host} said {code}")
        self.code, self.host = code, host


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(2, "not here", path)


class Picky(Exception):
    def __reduce__(self):
        return Picky, ("by its own rule",)


@cases(
    "error",
    [
        Refused(503, host="alpha"),
        Missing("a.txt"),
        OSError(18, "cross-device", "from", 17, "to"),
        BlockingIOError(11, "full", 7),
        StopIteration(5),
        SyntaxError("bad", ("file.py", 3, 4, "x =")),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        ImportError("no", name="thing", path="/there"),
        KeyError("key"),
        AttributeError("no such", name="thing", obj=A_LOCK),
        subprocess.CalledProcessError(2, ["ls"], b"out"),
        asyncio.CancelledError("inside"),
    ],
    ids=repr,
)
def test_exception_arrives_with_its_type_text_and_fields(error):
    with pytest.raises(type(error)) as caught:
        async_call(fail, error)
    names = (
        "args code host errno filename filename2 value lineno text start reason name path output"
    )
    for name in [*names.split(), "characters_written"]:
        assert getattr(caught.value, name, None) == getattr(error, name, None)
    assert (type(caught.value), str(caught.value)) == (type(error), str(error))
    assert vars(caught.value) == vars(error)


def test_exception_keeps_its_fields_after_dask_is_imported():
    pytest.importorskip("distributed")
    assert loads(dumps(StopIteration(5))).value == 5


def test_exception_keeps_notes_and_groups_and_describes_what_cannot_travel():
    def task():
        inner = ValueError("inner", threading.Lock())
        inner.lock, inner.me = threading.Lock(), inner
        inner.add_note("a note")
        raise ExceptionGroup("both", [inner, Picky("x")])

    with pytest.raises(ExceptionGroup, match="both") as caught:
        async_call(task)
    inner, picky = caught.value.exceptions
    assert inner.__notes__ == ["a note"] and inner.me is inner
    assert "lock" in inner.lock and "lock" in inner.args[1]
    assert picky.args == ("by its own rule",)


def test_explicit_causes_stay_in_the_chain_behind_the_childs_traceback():
    def task():
        middle = Refused(503, host="alpha")
        middle.__cause__ = Missing("a.txt")
        raise ValueError("outer") from middle

    with pytest.raises(ValueError, match="outer") as caught:
        async_call(task)
    remote = caught.value.__cause__
    assert "in task" in str(remote) and remote.__cause__.code == 503
    assert remote.__cause__.__cause__.filename == "a.txt"


@cases(
    "make_cause",
    [
        lambda error: error,
        lambda _: type("Odd", (Exception,), {"__reduce__": Unloadable.__reduce__})(),
    ],
)
def test_cause_that_is_circular_or_cannot_be_rebuilt_does_not_hide_the_exception(make_cause):
    def task():
        error = KeyError("outer")
        raise error from make_cause(error)

    with pytest.raises(KeyError, match="outer"):
        async_call(task)


def test_exception_keeps_its_own_state_hooks():
    class Packed(Exception):
        def __getstate__(self):
            return 2

        def __setstate__(self, state):
            self.size = 2 * state

    assert loads(dumps(Packed())).size == 4


@cases("reduce", [lambda: Unloadable().__reduce__(), lambda: fail(TypeError("cannot be sent"))])
def test_exception_that_cannot_be_rebuilt_becomes_a_remote_error(reduce):
    class Stubborn(Exception):
        def __reduce__(self):
            return reduce()

    with pytest.raises(taskproc.RemoteError, match="Stubborn: the text") as caught:
        async_call(lambda: fail(Stubborn("the text")))
    assert "in fail" in str(caught.value.__cause__)


# ==== Pickling: arrays ============================================================================


@st.composite
def arrays(draw):
    dtype = draw(
        npst.scalar_dtypes() | npst.byte_string_dtypes() | npst.nested_dtypes(max_leaves=3)
    )
    shape = draw(npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
    if shape and draw(st.booleans()):  # Large enough for shared memory.
        shape = (*shape[:-1], 300_000 // dtype.itemsize)
    data = random.Random(draw(st.integers())).randbytes(int(np.prod(shape)) * dtype.itemsize + 1)
    array = np.ndarray(
        shape, dtype, data, draw(st.integers(0, 1)), order=draw(st.sampled_from("CF"))
    )
    steps = [slice(None, None, draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape]
    return array[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))


def assert_is_private_copy(copy, array):
    assert (type(copy), copy.shape, copy.dtype) == (type(array), array.shape, array.dtype)
    assert copy.tobytes() == array.tobytes()
    assert copy.flags.writeable and copy.flags.aligned and not taskproc.is_shared(copy)
    assert not np.shares_memory(copy, array)
    assert copy.flags.f_contiguous or not array.flags.f_contiguous


@seeded
@given(arrays())
def test_any_array_survives_dumps_and_a_connection(array):
    assert_is_private_copy(loads(dumps(array)), array)
    first, second = Pipe()
    with first, second:
        for _ in range(2):  # The second time, the memory is recycled.
            sender = thread(first.send, {"inside": [array]})
            assert_is_private_copy(second.recv(PATIENCE)["inside"][0], array)
            sender.join()


@cases("size", [3, 100_000])
def test_array_subclasses_and_object_arrays_travel(size, tmp_path):
    class Signal(np.ndarray):
        def __array_finalize__(self, source):
            self.hertz = getattr(source, "hertz", None)

    wave = np.arange(size).view(Signal)
    wave.hertz = 50
    masked = np.ma.masked_less(np.arange(size), 1)
    records = np.zeros(size, [("id", "i4")]).view(np.recarray)
    on_disk = np.memmap(tmp_path / "data", "u1", "w+", shape=size)
    objects = np.array([lambda: 1, None])
    back = async_call(lambda *a: (a[0] * 2, *a[1:]), wave, masked, records, on_disk, objects)
    assert (type(back[0]), back[0].hertz, back[0][2]) == (Signal, 50, 4)
    assert back[1].count() == size - 1 and back[2].id.shape == back[3].shape == (size,)
    assert back[4][0]() == 1


@cases("code", "lL")
def test_stored_integers_name_their_width_and_not_a_c_type(code):
    data = dumps(array := np.arange(4, dtype=code))
    words = [word for _, word, _ in pickletools.genops(data) if isinstance(word, str)]
    assert code not in words and any(word.endswith(array.dtype.str[1:]) for word in words)
    assert_is_private_copy(loads(data), array)


@posix
@cases("cut", [lambda a: a, lambda a: a[3], lambda a: a[::-2, 1:].T, lambda a: a[5:, 2]])
def test_writes_to_a_memmap_or_its_view_reach_the_file(tmp_path, cut):
    table = np.memmap(tmp_path / "table", "i4", "w+", offset=4100, shape=(8, 4))
    expected = np.zeros((8, 4), "i4")
    cut(expected).fill(7)
    async_call(async_call, lambda part: part.fill(7), cut(table))
    async_call(lambda part: part.fill(9), cut(table).copy())
    assert np.fromfile(tmp_path / "table", "i4", offset=4100).tolist() == expected.ravel().tolist()


@linux
def test_read_only_memmap_is_not_copied_and_its_file_is_never_written(tmp_path):
    def task(table):
        with contextlib.suppress(ValueError):
            table[0] = 1
        return int(table[-1]), str(path) in Path("/proc/self/maps").read_text()

    (path := tmp_path / "table").write_bytes(bytes(MIB) + b"\5")
    assert async_call(task, np.memmap(path, mode="r")) == (5, True)
    assert path.read_bytes()[0] == 0


@posix
@cases("mode", ["r", "r+"])
def test_memmap_keeps_its_values_though_its_file_is_deleted_or_replaced(tmp_path, pipe, mode):
    (path := tmp_path / "table").write_bytes(b"\1\2\3")
    table = np.memmap(path, mode=mode)
    with Pool(1, initializer=pipe[1].recv) as pool:
        futures = [pool.submit(list, table)]
        path.unlink()
        futures.append(pool.submit(list, table))
        path.write_bytes(b"\7\7\7")
        futures.append(pool.submit(list, table))
        pipe[0].send("go")
    assert [future.result() for future in futures] == [[1, 2, 3]] * 3


@posix
@requires("torch")
def test_shared_tensors_stay_shared_and_others_arrive_as_whole_values(scripts):
    source = """
        import torch
        class Tagged(torch.Tensor): ...
        def train(_, model):
            model(torch.ones(2)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
        with taskproc.Worker(int) as worker:
            echo = lambda value: worker.call(lambda _, value: value, value)
            model = torch.nn.Linear(2, 1).share_memory()
            before = model.weight.detach().clone()
            worker.call(train, model)
            assert torch.allclose(model.weight, before - 1)

            array, plain = taskproc.shared_zeros(4), torch.zeros(300_000)
            tensors = torch.from_numpy(array)[::2], plain
            worker.call(lambda _: [tensor.fill_(1) for tensor in tensors])
            assert array.tolist() == [1, 0, 1, 0] and not plain.any() and not plain.is_shared()

            for size in 0, 6, 600_000:
                for dtype in torch.bfloat16, torch.bool, torch.int64, torch.complex64:
                    sent = torch.arange(size).to(dtype).reshape(2, size // 2).T
                    assert (back := echo(sent)).dtype == dtype and torch.equal(back, sent)
            for size in 6, 600_000:
                base = torch.zeros(size)
                whole, part = echo((base, base[2::2]))
                part.fill_(1)
                assert whole[:4].tolist() == [0, 0, 1, 0] and not base.any()
            tagged = torch.ones(2).as_subclass(Tagged)
            tagged.unit = "m"
            leaf = torch.ones(2, requires_grad=True)
            weight, leaf, back = echo((torch.nn.Parameter(plain), leaf, tagged))
            assert type(weight) is torch.nn.Parameter
            assert weight.requires_grad and leaf.requires_grad
            assert (type(back), back.unit) == (Tagged, "m")
            assert echo(torch.tensor([1j]).conj()).tolist() == [-1j]
            assert echo(torch.eye(2).to_sparse()).to_dense().tolist() == [[1, 0], [0, 1]]
        print("ok")
    """
    assert scripts.run(source, env={**os.environ, "PYTHONWARNINGS": "ignore"}) == "ok"


LIMIT_256 = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n"


@posix
def test_memmap_travels_though_its_last_messages_descriptor_has_just_been_closed(tmp_path, pipe):
    table = np.memmap(tmp_path / "table", float, "w+", shape=4)
    packer = taskproc._Packer()
    packer.pack(table)
    packer.files[0].close()  # As its finalizer does, before weak references to it are cleared.
    pipe[0].send(table)
    pipe[1].recv(PATIENCE)[0] = 1
    assert table[0] == 1


@posix
@cases("mode", ["r", "r+"])
def test_memmap_keeps_its_offset_and_its_views_cost_no_descriptor_each(scripts, mode):
    source = f"""
        import numpy
        numpy.save("table.npy", numpy.arange(4000.0).reshape(-1, 2))
        table, (ours, theirs) = numpy.load("table.npy", {mode!r}), taskproc.Pipe()
        rows = [(ours.send(row[::-1]), theirs.recv())[1] for row in table[:600]]
        reopen = lambda m: numpy.memmap(m.filename, m.dtype, "r", m.offset, m.shape)[1].tolist()
        with taskproc.Pool(2) as pool:
            second_row = pool.submit(reopen, table).result()
            print(rows[-1].tolist(), sum(pool.imap(len, table)), second_row)
    """
    found = scripts.run(LIMIT_256 + textwrap.dedent(source))
    assert found == "[1199.0, 1198.0] 4000 [2.0, 3.0]"


@posix
@requires("torch")
def test_tensor_brings_only_what_it_shows_and_keeps_its_dtype_grad_and_overlaps(scripts):
    source = """
        import torch
        ours, theirs = taskproc.Pipe()
        trip = lambda value: (ours.send(value), theirs.recv())[1]
        size = lambda tensor: tensor.untyped_storage().nbytes()
        big = torch.arange(1 << 20).reshape(1024, 1024)
        for view in big[5], big[:, 5], big[5, 3:9:2], big[:0], torch.nn.Parameter(big.float()[5]):
            assert torch.equal(got := trip(view), view) and size(got) <= 8192, view
            assert type(got) is type(view)
        first, far, second = trip([big[0:2], big[900], big[1:3]])
        first[1] = -1
        assert (second[0] == -1).all() and torch.equal(far, big[900]) and size(first) < 1 << 16
        for column, whole in trip([big[:, 5], big]), trip([big, big[:, 5]])[::-1]:
            whole[7, 5] = -1
            assert column[7] == -1
        for dtype in torch.uint16, torch.float8_e4m3fn, torch.bfloat16:
            assert trip(torch.ones(2).to(dtype)).float().tolist() == [1, 1]
        model = torch.nn.Linear(1, 1)
        model(torch.full([1], 3.0)).backward()
        print(trip(model).weight.grad.item(), trip(torch.tensor([1j]).conj()).item())
    """
    assert scripts.run(source) == "3.0 -1j"


@linux
@requires("torch")
@cases("strategy", ["file_descriptor", "file_system"])
def test_shared_tensor_stays_shared_and_its_views_cost_no_descriptor_each(scripts, strategy):
    source = f"""
        import torch
        torch.multiprocessing.set_sharing_strategy({strategy!r})
        table, (ours, theirs) = torch.zeros(600, 2).share_memory_(), taskproc.Pipe()
        torch.zeros(2).numpy().tofile("data")
        mapped, private = (torch.from_file("data", shared, 2) for shared in (True, False))
        with taskproc.Pool(1) as pool:
            for _ in range(2):
                rows = list(pool.map(lambda n: table[n].add_(1), range(600)))
            list(pool.imap(lambda row: row.add_(1), [*rows, mapped]))
            pool.submit(lambda: private.add_(5)).result()
        print(table.unique().tolist(), mapped.tolist(), private.max().item() < 5)
    """
    assert scripts.run(LIMIT_256 + textwrap.dedent(source)) == "[3.0] [1.0, 1.0] True"


# ==== Shared memory ===============================================================================


@posix
@with_fallbacks
def test_shared_array_is_a_reference_through_any_number_of_hops():
    array = shared_zeros((4, 6), "i4", order="F")
    view = array[1::2, ::-2]
    back = async_call(async_call, lambda v: (v.fill(7), v)[1], view)
    assert array.sum() == 7 * view.size and type(back) is np.ndarray
    assert back.__array_interface__ == view.__array_interface__ and array.flags.f_contiguous


@posix
@seeded
@given(arrays(), st.booleans())
def test_any_view_of_a_shared_array_arrives_as_the_same_view(array, writable):
    shared = taskproc.as_shared(array)
    view = shared[::-2].T if shared.ndim else shared
    view.flags.writeable = writable
    first, second = Pipe()
    with first, second:
        first.send(view)
        back = second.recv()
    assert shared.tobytes() == array.tobytes() and taskproc.as_shared(view) is view
    assert taskproc.is_shared(back) and (back.dtype, back.flags.writeable) == (view.dtype, writable)
    assert not view.size or back.__array_interface__ == view.__array_interface__
    assert_is_private_copy(loads(dumps(view)), view)


@posix
@cases(
    "detour",
    [
        np.from_dlpack,
        np.lib.stride_tricks.as_strided,
        lambda a: np.frombuffer(a.data),
        lambda a: np.ctypeslib.as_array(np.ctypeslib.as_ctypes(a)),
        lambda a: np.ctypeslib.as_array(a.ctypes.data_as(ctypes.POINTER(ctypes.c_double)), a.shape),
    ],
)
def test_view_made_through_another_library_is_as_shared_as_its_memory(pipe, detour):
    arrays = [shared_zeros(512) for _ in range(3)]  # Whole pages, so that they can be neighbours.
    for part in (part for array in arrays for part in (array[:1], array[-1:])):
        view = detour(part)
        pipe[0].send(view)
        assert np.shares_memory(pipe[1].recv(), part) and taskproc.is_shared(view.data)
    assert not taskproc.is_shared(detour(np.zeros(512)))


@posix
def test_scratch_copy_of_a_shared_array_is_a_value_though_that_is_its_base(pipe):
    flags = [["readwrite", "updateifcopy"]]
    with np.nditer(shared_zeros(4), [], flags, ["f4"], casting="same_kind") as walk:
        pipe[0].send(walk.operands[0])
        assert_is_private_copy(pipe[1].recv(), walk.operands[0])


@posix
def test_shared_array_stays_a_reference_under_a_mask_and_in_an_exception():
    def task(masked):
        masked[0] = 7
        raise ValueError(masked)

    array = shared_zeros(2)
    with pytest.raises(ValueError) as caught:
        async_call(task, np.ma.array(array, mask=[False, True]))
    (back,) = caught.value.args
    assert array[0] == 7 and back.tolist() == [7, None] and np.shares_memory(back, array)


@posix
def test_shared_array_outlives_the_process_that_made_it():
    with AsyncTask(lambda task: (task.put(taskproc.as_shared([1, 2])), hang())) as task:
        array = task.get()
        task.kill()
    async_call(lambda: array.fill(3))
    assert array.tolist() == [3, 3] and not taskproc.is_shared(array.copy())


@posix
@cases(
    ("shape", "dtype", "error"),
    [
        (3, object, TypeError),
        (3, str, TypeError),
        (3, [("a", object)], TypeError),
        (-1, float, ValueError),
        (1.5, float, TypeError),
        (1 << 50, "u1", MemoryError),
    ],
)
def test_what_cannot_be_shared_raises(shape, dtype, error):
    with pytest.raises(error):
        shared_zeros(shape, dtype)


@posix
@with_fallbacks
def test_hundreds_of_shared_arrays_fit_in_one_message():
    many = [shared_zeros(1) for _ in range(600)]
    async_call(lambda: [array.fill(index) for index, array in enumerate(many)])
    assert [array[0] for array in many] == list(range(600))


@posix
@with_fallbacks
def test_kept_arrays_are_never_overwritten_and_hold_no_descriptor(pipe):
    before, kept = len(os.listdir("/dev/fd")), []
    for index in range(200):
        pipe[0].send(np.full(50_000, index))
        kept.append(pipe[1].recv()[::2] if index % 3 else pipe[1].recv().copy())
    assert len(os.listdir("/dev/fd")) <= before + 4
    pipe[0].close()
    assert all((array == index).all() for index, array in enumerate(kept))


@linux
def test_small_array_does_not_keep_the_large_one_that_came_with_it(pipe):
    before, kept = memory("RssShmem"), []
    for _ in range(8):
        pipe[0].send((np.ones(MIB), np.ones(10_000)))
        kept.append(pipe[1].recv()[1])
    assert memory("RssShmem") - before < 3 * 8 * MIB


@linux
@with_gil
def test_collector_may_free_a_received_array_at_any_point_of_the_next_receive(pipe):
    def receive(count):
        for _ in range(count):
            pipe[0].send(np.ones(30_000))
        return [pipe[1].recv() for _ in range(count)]

    def on_collection(phase, _):
        if phase == "stop":
            pairs.extend([(phase, n) for n in range(50)])  # Only a new tuple starts a collection.
            if next(collections_so_far) == moment:
                held.clear()

    thresholds, pairs = gc.get_threshold(), []
    for moment in itertools.count():
        held, collections_so_far = receive(3)[-1:], itertools.count()
        pipe[0].send(np.full(30_000, moment))
        pairs += [(moment, n) for n in range(3000)]  # More than Python keeps for reuse.
        gc.callbacks.append(on_collection)
        gc.set_threshold(1, 10**6)
        try:
            assert pipe[1].recv()[-1] == moment
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(on_collection)
        if held:  # The receive was over before that collection.
            break
    assert moment > 0


@linux
def test_memory_is_recycled_then_released_when_messages_shrink_or_at_close(pipe):
    def send(size):
        pipe[0].send(np.ones(size, "u1"))
        return pipe[1].recv().ctypes.data

    before = memory("RssShmem")
    assert len({send(32 * MIB) for _ in range(5)}) == 1
    assert memory("RssShmem") - before >= 32 * MIB
    for _ in range(10):
        send(MIB)
    assert memory("RssShmem") - before < 8 * MIB
    pipe[0].close()
    assert memory("RssShmem") - before < MIB / 2


@posix
@with_fallbacks
def test_received_array_stays_private_across_a_fork(pipe):
    pipe[0].send(np.ones(MIB))
    array, (ours, theirs) = pipe[1].recv(), Pipe()

    def forked(mine):
        mine[0] = 5
        theirs.send("written")
        theirs.recv()
        return mine[:3].tolist()

    array[2] = 3
    with ours, theirs, ExecingProcess(forked, [array], fork=True) as process:
        ours.recv()
        assert array[0] == 1
        array[1] = 9
        del array
        for _ in range(3):
            pipe[0].send(np.zeros(MIB))
            assert not pipe[1].recv().any()
        ours.send("go on")
        assert process.result() == [5, 1, 3]


@linux
def test_received_array_keeps_its_values_across_a_fork_under_mlockall(scripts):
    capabilities = re.search(r"CapEff:\s+(\w+)", Path("/proc/self/status").read_text())[1]
    if not int(capabilities, 16) >> 14 & 1:
        pytest.skip("needs CAP_IPC_LOCK")
    source = """
        import ctypes, numpy
        assert ctypes.CDLL(None).mlockall(2) == 0  # MCL_FUTURE
        ours, theirs = taskproc.Pipe()
        for n in range(4):
            array = None
            ours.send(numpy.full(200_000, n))
            array = theirs.recv()
        array[0] = 9
        look = lambda: array[[0, 1, -1]].tolist()
        print(taskproc.async_call(look, fork=True), look())
    """
    assert scripts.run(source) == "[9, 3, 3] [9, 3, 3]"


@linux
@cases("kind", [Worker, Pool])
def test_spare_memory_goes_back_within_three_seconds_in_the_child_too(kind):
    with one_child(kind) as handle:
        pid, before = handle.submit(lambda *_: os.getpid()).result(), shared_bytes()
        futures = [handle.submit(lambda *args: -args[-1], np.ones(MIB)) for _ in range(4)]
        assert [future.result()[-1] for future in futures] == [-1] * 4
        del futures
        with within(3):
            eventually(lambda: shared_bytes() - before + shared_bytes(pid) < 2 * MIB)
        assert handle.submit(lambda *args: -args[-1], np.ones(MIB)).result().sum() == -MIB


@linux
def test_spare_memory_of_an_idle_pipe_goes_back_within_three_seconds(pipe):
    before = shared_bytes()
    for size in 50_000, MIB:
        pipe[0].send(np.ones(size))
    kept = pipe[1].recv()
    pipe[1].recv()
    with within(3):
        eventually(lambda: shared_bytes() - before < 3 * MIB)
    assert kept.sum() == 50_000


@linux
@cases(
    "send",
    [
        "taskproc.async_call(len, numpy.broadcast_to(numpy.uint8(1), 4 * total))",
        "pool.submit(len, [sliding_window_view(numpy.ones(1 << 22), 1 << 21)]).result()",
        "pool.submit(lambda: numpy.broadcast_to(1.0, total)).result()",
    ],
)
def test_view_larger_than_the_machines_memory_is_refused_before_it_is_copied(scripts, send):
    source = f"""
        import numpy
        from numpy.lib.stride_tricks import sliding_window_view
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        pool = taskproc.Pool(1)
        print(pool.submit(os.getpid).result(), flush=True)
        try:
            {send}
        except MemoryError:
            print("refused", pool.submit(abs, -1).result(), flush=True)
        sys.stdin.read()
    """
    process = scripts.start(source)
    pids = process.pid, int(process.stdout.readline())
    reader = thread(process.stdout.readline)
    while reader.is_alive():
        if sum(map(held_bytes, pids)) > 400 * MIB:
            process.kill()
            pytest.fail("the view is being copied")
        reader.join(0.005)
    assert reader.join() == "refused 1\n"


AT_THE_LIMIT = """
import numpy, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
def use_up_descriptors(files=[]):
    try:
        while True:
            files.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return files
"""


@posix
def test_large_arrays_still_flow_at_the_descriptor_limit(scripts):
    source = """
with taskproc.Pool(1) as pool:
    kept = list(pool.map(numpy.negative, [numpy.full(50_000, n) for n in range(300)]))
    assert [array[-1] for array in kept] == [-n for n in range(300)]
    for run in (lambda: use_up_descriptors(), lambda: pool.submit(use_up_descriptors).result()):
        run()
        for n in range(3):
            assert pool.submit(numpy.negative, numpy.full(400_000, n)).result()[-1] == -n
print("ok")
"""
    assert scripts.run(AT_THE_LIMIT + source) == "ok"


@posix
def test_shared_arrays_at_the_descriptor_limit_raise_and_are_never_copied(scripts):
    source = """
ours, theirs = taskproc.Pipe()
ours.send([taskproc.shared_zeros(1) for _ in range(3)])
ours.send("next")
use_up_descriptors()
for attempt in (lambda: taskproc.shared_zeros(1), theirs.recv):
    try:
        attempt()
    except OSError as error:
        print("ulimit -n" in str(error))
print(theirs.recv())
"""
    assert scripts.run(AT_THE_LIMIT + source).split() == ["True", "True", "next"]


@linux
def test_arrays_are_copied_when_mappings_run_low(pipe, monkeypatch):
    pipe[0].send(np.ones(MIB))
    monkeypatch.setattr(taskproc, "_MOST_MAPPINGS", 0)
    before = len(mapped_bytes())
    sender = thread(pipe[0].send, np.ones(MIB))
    kept = [pipe[1].recv(), pipe[1].recv()]
    sender.join()
    assert len(mapped_bytes()) == before and sum(map(np.sum, kept)) == 2 * MIB


@linux
def test_nothing_depends_on_dev_shm(scripts):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    scripts.write(
        "small.py", "import numpy, taskproc as t\nprint(t.async_call(sum, numpy.ones(10**6)))"
    )
    line = 'mount -t tmpfs -o size=4k none /dev/shm && "$0" small.py'
    command = ["unshare", "-m", "sh", "-c", line, sys.executable]
    assert subprocess.check_output(command, cwd=scripts.folder).strip() == b"1000000.0"


@posix
def test_unread_results_cost_no_descriptor_each(scripts):
    source = """
        import numpy, threading
        make, gate = lambda n: numpy.full(25_000, n), threading.Event()
        with taskproc.Pool(4) as pool, taskproc.Worker(dict) as worker:
            pool.submit(time.sleep, 0.1).add_done_callback(lambda _: gate.wait())
            futures = [pool.submit(make, n) for n in range(400)]
            items = worker.stream(lambda _: map(make, range(400)), max_pending=400)
            worker.call(len)
            gate.set()
            sources = items, (future.result() for future in futures), pool.map(make, range(400))
            print({sum(array[0] for array in source).item() for source in sources})
    """
    assert scripts.run(LIMIT_256 + textwrap.dedent(source)) == "{79800}"


@posix
def test_masked_items_are_refused_and_not_turned_into_data():
    masked = np.ma.masked_equal([1.0, -999.0], -999.0)
    store = SharedArrays({"a": np.zeros(2)})
    for use in (
        taskproc.as_shared,
        lambda a: store.add({"a": a}),
        lambda a: SharedArrays({"b": [a]}),
    ):
        with pytest.raises(ValueError, match="masked"):
            use(masked)
    assert taskproc.as_shared(masked[:1]).tolist() == [1.0]


# ==== Connection ==================================================================================


def test_messages_from_many_threads_arrive_whole_and_in_order(pipe):
    def send(name):
        for index in range(40):
            pipe[0].send((name, index, bytes([name]) * (index * 20_000)))

    senders, seen = [thread(send, name) for name in range(4)], collections.Counter()
    for _ in range(160):
        name, index, data = pipe[1].recv(PATIENCE)
        assert index == seen[name] and data == bytes([name]) * (index * 20_000)
        seen[name] += 1
    for sender in senders:
        sender.join()


@cases(
    "buffer",
    [b"", bytearray(b"ab"), np.eye(3), np.eye(3)[:2].T, np.zeros((0, 2)), np.zeros(2, "M8[s]")],
    ids=repr,
)
def test_send_bytes_takes_any_contiguous_buffer(pipe, buffer):
    pipe[0].send_bytes(buffer)
    assert pipe[1].recv_bytes() == (buffer.tobytes("A") if hasattr(buffer, "flags") else buffer)


@linux
def test_message_over_2_gib(pipe):
    sender = thread(pipe[0].send_bytes, bytes(size := (2 << 30) + 5))
    assert len(pipe[1].recv_bytes()) == size
    sender.join()
    pipe[0].send(np.broadcast_to(np.uint8(3), size))
    assert pipe[1].recv()[-1] == 3


def test_connection_works_with_selectors_and_reads_no_further_than_a_message(pipe):
    assert not pipe[1].poll()
    pipe[0].send(1)
    pipe[0].send(2)
    with selectors.DefaultSelector() as selector:
        selector.register(pipe[1], selectors.EVENT_READ)
        assert pipe[1].recv() == 1 and selector.select(PATIENCE)
    assert WINDOWS or multiprocessing.connection.wait([pipe[1]], 0) == [pipe[1]]
    assert pipe[1].poll() and pipe[1].recv() == 2 and not pipe[1].poll(0.01)


def test_connection_can_be_sent_and_its_messages_outlive_the_sender(pipe):
    process = ExecingProcess(lambda conn: (conn.send("last words"), os._exit(1)), [pipe[1]])
    process.start()
    pipe[1].close()
    with pytest.raises(ProcDied):
        process.result()
    assert pipe[0].recv() == "last words" and pipe[0].poll(PATIENCE)
    with pytest.raises(ProcConnectionDied):
        pipe[0].recv()
    with pytest.raises(ProcConnectionDied):
        while True:
            pipe[0].send(1)


@linux
def test_timeout_half_way_through_a_message_loses_nothing(pipe):
    with ExecingProcess(pipe[1].send, [data := os.urandom(8 * MIB)]) as process:
        assert pipe[0].poll(PATIENCE)
        stop(process.pid)
        with pytest.raises(TimeoutError):
            pipe[0].recv(0.05)
        assert pipe[0].poll()
        os.kill(process.pid, signal.SIGCONT)
        assert pipe[0].recv() == data


def test_bad_messages_leave_the_connection_usable(pipe):
    with pytest.raises(pickle.PicklingError):
        pipe[0].send(A_LOCK)
    with pytest.raises((BufferError, ValueError)):
        pipe[0].send_bytes(np.eye(3)[:, 0])
    pipe[0].send(Unloadable())
    pipe[0].send("fine")
    with pytest.raises(LookupError):
        pipe[1].recv()
    assert pipe[1].recv() == "fine"


@posix
def test_interrupted_send_closes_the_connection_and_delivers_nothing(pipe):
    with interrupted(lambda: main_thread_is_in("_wait")):
        pipe[0].send(bytes(8 * MIB))
    assert pipe[0].closed
    with pytest.raises(ProcConnectionDied):
        pipe[1].recv()


@posix
def test_send_inside_a_send_raises_and_does_not_hang(pipe):
    with interrupted(pipe[1].poll, lambda: pipe[0].send("from a handler"), RuntimeError):
        pipe[0].send(bytes(8 * MIB))


@posix
def test_recv_bytes_leaves_a_message_that_holds_descriptors(pipe):
    pipe[0].send(shared_zeros(2))
    with pytest.raises(ValueError, match="recv"):
        pipe[1].recv_bytes()
    assert taskproc.is_shared(pipe[1].recv())


def test_closed_connection_raises_and_wakes_its_reader(pipe):
    reader = thread(pipe[0].recv)
    eventually(lambda: pipe[0]._wire.waiting)
    pipe[0].close()
    pipe[0].close()
    for use in reader.join, pipe[0].recv, pipe[0].poll, pipe[0].fileno, lambda: pipe[0].send(1):
        with pytest.raises(OSError, match="closed"):
            use()
    assert "closed" in repr(pipe[0])


@cases(
    "is_early",
    [pytest.param(True, marks=posix), False],  # On Windows, only the end of the close wakes it.
    ids=["reader waits already", "reader comes meanwhile"],
)
def test_reader_learns_of_a_close_that_is_still_under_way(pipe, is_early):
    def close_after_the_reader():
        del wire.sock.close
        with contextlib.closing(wire.sock), pytest.raises(OSError, match="closed"):
            (reader or thread(pipe[0].recv)).join()

    wire, reader = pipe[0]._wire, is_early and thread(pipe[0].recv)
    eventually(lambda: wire.waiting or not is_early)
    wire.sock.close = close_after_the_reader
    pipe[0].close()
    assert "close" not in vars(wire.sock) and pipe[0].closed


def test_connection_cannot_be_stored(pipe):
    with pytest.raises(pickle.PicklingError, match="not stored"):
        dumps(pipe[0])
    pipe[1].close()
    with pytest.raises(pickle.PicklingError, match="closed"):
        async_call(echo, pipe[1])


def test_one_way_pipe_has_a_reading_and_a_writing_end(pipe):
    reader, writer = Pipe(duplex=False)
    with reader, writer:
        ways = operator.attrgetter("readable", "writable")
        assert [*map(ways, [reader, writer, pipe[0]])] == [
            (True, False),
            (False, True),
            (True, True),
        ]
        assert async_call(lambda: (writer.send("sent"), ways(writer))[1]) == (False, True)
        assert reader.recv() == "sent"
        for use in (
            writer.recv,
            writer.recv_bytes,
            writer.poll,
            lambda: reader.send(1),
            lambda: reader.send_bytes(b""),
        ):
            with pytest.raises(OSError, match="only"):
                use()


def test_send_bytes_takes_an_offset_and_a_size_in_bytes(pipe):
    words = np.frombuffer(b"abcdefgh", "u2")
    for span, expected in ((3,), b"defgh"), ((1, 4), b"bcde"), ((8,), b""), ((2, 0), b""):
        pipe[0].send_bytes(words, *span)
        assert pipe[1].recv_bytes() == expected
    for span in (-1,), (9,), (0, -1), (5, 4):
        with pytest.raises(ValueError):
            pipe[0].send_bytes(words, *span)
    assert not pipe[1].poll()


def test_recv_bytes_into_fills_a_buffer_or_raises_with_the_whole_message(pipe):
    for data in b"abc", b"too long for it", b"next":
        pipe[0].send_bytes(data)
    words = np.zeros(3, "u2")
    for offset in -1, 7:
        with pytest.raises(ValueError):
            pipe[1].recv_bytes_into(words, offset)
    assert pipe[1].recv_bytes_into(words, 2) == 3 and words.tobytes() == b"\0\0abc\0"
    with pytest.raises(multiprocessing.BufferTooShort) as caught:
        pipe[1].recv_bytes_into(words)
    assert (caught.value.args, pipe[1].recv_bytes()) == ((b"too long for it",), b"next")


@posix
@with_fallbacks
def test_multiprocessing_pipe_ends_travel_both_ways_and_keep_their_direction():
    def task(conn):
        reader, writer = multiprocessing.Pipe(duplex=False)
        conn.send(conn.readable)
        writer.send("from the child's pipe")
        return reader

    ours, theirs = multiprocessing.Pipe(duplex=False)
    with ours, theirs, async_call(task, theirs) as returned:
        assert ours.poll(PATIENCE) and ours.recv() is False
        assert (returned.recv(), returned.writable) == ("from the child's pipe", False)
        with pytest.raises(pickle.PicklingError):
            dumps(theirs)


@posix
@cases("timeout", [None, 30.0])
def test_socket_travels_with_its_kind_and_timeout(timeout):
    def task(sock):
        return sock.send(b"hello"), sock.family, sock.type, sock.gettimeout()

    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    with ours, theirs:
        theirs.settimeout(timeout)
        assert async_call(task, theirs) == (5, socket.AF_UNIX, socket.SOCK_DGRAM, timeout)
        assert ours.recv(9) == b"hello" and os.get_blocking(theirs.fileno()) == (timeout is None)


def test_multiprocessing_shared_memory_outlives_the_children_that_use_it(scripts):
    source = """
        from multiprocessing import shared_memory
        def mark(n):
            block.buf[n] = row[n] = n + 1
        early = taskproc.Worker(int)
        block = shared_memory.SharedMemory(create=True, size=2)
        row = shared_memory.ShareableList([0, 0])
        with early:
            early.call(lambda _: mark(0))
        taskproc.async_call(taskproc.async_call, mark, 1)
        again = shared_memory.SharedMemory(block.name)
        print(*again.buf[:2], *row)
        again.close()
        for memory in block, row.shm:
            memory.close()
            memory.unlink()
        if os.name == "posix":  # Some Pythons wait like this at exit, until its pipe is closed.
            shared_memory.resource_tracker._resource_tracker._stop()
    """
    assert scripts.run(source) == "1 2 1 2"


def test_manager_proxies_work_though_the_manager_is_younger_than_the_pool(scripts):
    source = """
        import multiprocessing
        def report(table, lock):
            with lock:
                table["done"] = taskproc.async_call(len, table)
            return table
        if __name__ == "__main__":
            with taskproc.Pool(1) as pool:
                pool.submit(int).result()
                with multiprocessing.get_context("spawn").Manager() as manager:
                    table = manager.dict(started=True)
                    pool.submit(report, table, manager.Lock()).result()["back"] = 2
                    print(table.copy())
                    pool.shutdown()
    """
    assert scripts.run(source) == "{'started': True, 'done': 1, 'back': 2}"


def test_multiprocessings_inherited_objects_are_refused_with_what_to_use(scripts):
    source = """
        import multiprocessing, pickle
        context = multiprocessing.get_context("spawn")
        for make in "Queue()", "SimpleQueue()", "Event()", "Lock()", "Value('i')", "Array('i', 2)":
            try:
                taskproc.async_call(id, eval("context." + make))
            except pickle.PicklingError as error:
                print(repr(error))
    """
    remedies = "Manager|Pipe|SharedReadWriteLock|shared_zeros"
    assert [bool(re.search(remedies, line)) for line in scripts.run(source).splitlines()] == [
        True
    ] * 6


@posix
def test_emsgsize_for_descriptors_on_a_full_socket_is_waited_out(portable, pipe, monkeypatch):
    def sendmsg(sock, buffers, rights=(), *rest):
        if rights and next(tries) % 3 < 2:
            raise OSError(errno.EMSGSIZE, "as on macOS")
        return socket.socket.sendmsg(sock, buffers, rights, *rest)

    tries, array = itertools.count(), shared_zeros(1)
    monkeypatch.setattr(taskproc._Socket, "sendmsg", sendmsg)
    pipe[0].send(array)
    assert np.shares_memory(pipe[1].recv(), array)
    with Worker(int) as worker:
        worker.call(lambda _: array.fill(1))
    assert array[0] == 1 and next(tries) >= 6


@linux
def test_emsgsize_at_the_receivers_limit_costs_one_message(portable, pipe, monkeypatch):
    def recvmsg(sock, size, space=0, flags=0):
        """As macOS does, fail once, and then give the data without its descriptors."""
        has_rights = socket.socket.recvmsg(sock, size, 0, socket.MSG_PEEK)[2] & socket.MSG_CTRUNC
        if has_rights and next(tries) == 0:
            raise OSError(errno.EMSGSIZE, "as on macOS")
        return socket.socket.recvmsg(sock, size, 0, flags)[0], [], 0, None

    tries = itertools.count()
    pipe[0].send(shared_zeros(1))
    pipe[0].send("next")
    monkeypatch.setattr(taskproc._Socket, "recvmsg", recvmsg)
    with pytest.raises(OSError, match="ulimit -n"):
        pipe[1].recv(PATIENCE)
    assert pipe[1].recv(PATIENCE) == "next"


@linux
def test_no_single_write_is_over_2_gib(portable, pipe, monkeypatch):
    def spy(name):
        def write(sock, data, *rest):
            parts = data if name == "sendmsg" else [data]
            sizes.append(sum(memoryview(part).nbytes for part in parts))
            return getattr(socket.socket, name)(sock, data, *rest)

        monkeypatch.setattr(taskproc._Socket, name, write)

    sizes = []
    spy("send"), spy("sendmsg")
    closer = thread(lambda: (eventually(lambda: max(sizes, default=0) > 4096), pipe[1].close()))
    with pytest.raises(ProcConnectionDied):
        pipe[0].send_bytes(bytes((2 << 30) + 5))
    closer.join()
    assert max(sizes) < 2 << 30


@posix
def test_messages_from_many_processes_arrive_whole(pipe):
    def send(tag):
        for size in [MIB, 1] * 10:
            pipe[1].send(bytes([tag]) * size)

    with Pool(3) as pool:
        pool.wait_ready()
        pool.map(send, range(2))
        ours, found = thread(send, 2), collections.Counter()
        for _ in range(60):
            found[pipe[0].recv(PATIENCE)] += 1
            os.close(os.dup(pipe[1].fileno()))  # This ends our record lock.
        ours.join(PATIENCE)
    assert found == {bytes([tag]) * size: 10 for tag in range(3) for size in (MIB, 1)}


@posix
@with_fallbacks
def test_sender_that_dies_half_way_ends_the_connection_for_the_others(pipe):
    with ExecingProcess(pipe[1].send_bytes, [bytes(8 * MIB)]) as process:
        assert pipe[0].poll(PATIENCE)
        process.kill()
    with pytest.raises(ProcConnectionDied, match="half-way"):
        pipe[1].send("next")
    with pytest.raises(ProcConnectionDied):
        pipe[0].recv(PATIENCE)


def send_until_blocked(conn):
    while True:
        conn.send("tick")


def wait_until_blocked(pid, reader):
    """Wait until a process that sends for ever has filled the socket and sleeps."""

    def unread():
        with socket.socket(fileno=os.dup(reader.fileno())) as sock:
            return len(sock.recv(16 * MIB, socket.MSG_PEEK))

    assert reader.poll(PATIENCE)
    eventually(lambda: unread() == (time.sleep(0.05), unread())[1] and state_of(pid) == "S")


@linux
@with_fallbacks
def test_sender_that_is_killed_between_two_messages_spares_the_others(pipe):
    with ExecingProcess(send_until_blocked, [pipe[1]]) as process:
        wait_until_blocked(process.pid, pipe[0])
        process.kill()
    sender = thread(pipe[1].send, "next")
    assert set(iter(lambda: pipe[0].recv(PATIENCE), "next")) == {"tick"}
    sender.join(PATIENCE)


@linux
@cases("size", [100, 30_000])
def test_sender_that_is_killed_as_its_message_goes_out_spares_the_others(pipe, size):
    def send_and_die():
        def write(*args, real=taskproc._Message.write):
            real(*args)
            kill(os.getpid())

        taskproc._Message.write = write
        pipe[1].send(bytes(size))

    with pytest.raises(ProcDied):
        async_call(send_and_die)
    pipe[1].send("next")
    assert (pipe[0].recv(PATIENCE), pipe[0].recv(PATIENCE)) == (bytes(size), "next")


@linux
@with_fallbacks
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sender_that_is_dead_but_not_reaped_blocks_nobody(pipe):
    process = multiprocessing.get_context("fork").Process(target=send_until_blocked, args=pipe[1:])
    process.start()
    try:
        wait_until_blocked(process.pid, pipe[0])
        process.kill()
        eventually(lambda: state_of(process.pid) == "Z")
        sender = thread(pipe[1].send, "next")
        assert set(iter(lambda: pipe[0].recv(PATIENCE), "next")) == {"tick"}
        sender.join(PATIENCE)
    finally:
        process.kill(), process.join(), process.close()


@posix
def test_einval_from_a_socket_whose_peer_has_closed_means_that_it_died(pipe, monkeypatch):
    def setsockopt(*_):
        raise OSError(errno.EINVAL, "as on macOS")

    pipe[0].close()
    monkeypatch.setattr(taskproc._Socket, "setsockopt", setsockopt)
    with pytest.raises(ProcConnectionDied):
        pipe[1].send(bytes(10_000))


@posix
def test_named_resources_last_until_the_programs_end_and_no_longer(scripts):
    source = """
        from multiprocessing import resource_tracker, shared_memory
        def make_lock():
            import multiprocessing
            global LOCK
            LOCK = multiprocessing.get_context("spawn").Lock()
            return LOCK._semlock.name
        made = taskproc.async_call(lambda: shared_memory.SharedMemory(create=True, size=8))
        untracked = shared_memory.SharedMemory(create=True, size=8)
        resource_tracker.unregister(untracked._name, "shared_memory")
        taskproc.async_call(lambda *blocks: None, made, untracked)
        made.unlink()
        with taskproc.Pool(1) as pool:
            print("sem." + pool.submit(make_lock).result()[1:], untracked.name)
            pool.submit(os._exit, 1).exception()
    """
    out, _ = scripts.start(source).communicate(timeout=PATIENCE)  # The tracker holds its pipes.
    semaphore, untracked = (Path("/dev/shm", name) for name in out.split())
    untracked.unlink()
    assert not semaphore.exists()


# ==== Locks =======================================================================================


@pytest.fixture(params=["ReadWriteLock", pytest.param("SharedReadWriteLock", marks=posix)])
def lock(request, system):
    lock = getattr(taskproc, request.param)()
    yield lock
    vars(lock).clear()  # pytest keeps the object beyond the check for leaks.


def can_take(side):
    taken = side.acquire(blocking=False)
    if taken:
        side.release()
    return taken


def others_can_take(lock):
    """Return whether another thread can read and write, after checking that a process agrees."""
    answer = thread(lambda: (can_take(lock.readlock), can_take(lock.writelock))).join()
    if isinstance(lock, taskproc.SharedReadWriteLock):
        assert async_call(lambda: (can_take(lock.readlock), can_take(lock.writelock))) == answer
    return answer


def take_once(side):
    with side:
        return True


def test_readers_overlap_and_a_writer_excludes_everybody(lock):
    with lock.readlock:
        assert others_can_take(lock) == (True, False)
    with lock.writelock:
        assert others_can_take(lock) == (False, False)
    assert others_can_take(lock) == (True, True)


def test_waiting_writer_holds_back_new_readers_but_not_reentry(lock):
    with lock.readlock:
        writer = thread(take_once, lock.writelock)
        eventually(lambda: not thread(can_take, lock.readlock).join())
        assert can_take(lock.readlock)
    assert writer.join()


def test_writer_reenters_and_may_stay_on_as_a_reader(lock):
    with lock.writelock:
        assert can_take(lock.writelock) and lock.readlock.acquire()
    assert others_can_take(lock) == (True, False)
    lock.readlock.release()
    assert others_can_take(lock) == (True, True)


@cases(("stream", "late"), [("readlock", "writelock"), ("writelock", "readlock")])
def test_neither_side_starves(lock, stream, late):
    done = threading.Event()

    def keep_taking():
        while not done.is_set():
            with getattr(lock, stream):
                done.wait(0.001)

    others = [thread(keep_taking) for _ in range(3)]
    assert all(take_once(getattr(lock, late)) for _ in range(20))
    done.set()
    for other in others:
        other.join()


def test_misuse_of_a_lock_raises(lock):
    with lock.readlock:
        with pytest.raises(RuntimeError, match="inside the read lock"):
            lock.writelock.acquire()
        for release in lock.writelock.release, lambda: thread(lock.readlock.release).join():
            with pytest.raises(RuntimeError, match="does not hold"):
                release()
    with pytest.raises(ValueError, match="timeout"):
        lock.readlock.acquire(False, 1)
    assert others_can_take(lock) == (True, True)


def test_thread_lock_cannot_be_sent():
    with pytest.raises(pickle.PicklingError, match="SharedReadWriteLock"):
        async_call(echo, taskproc.ReadWriteLock())


@posix
def test_timeout_and_interrupt_leave_the_lock_sound(lock, pipe):
    def hold():
        with lock.readlock:
            pipe[1].send("held")
            pipe[1].recv()

    with Worker(int, in_process=type(lock) is taskproc.ReadWriteLock) as holder:
        waiter = thread(holder.call, lambda _: hold())
        pipe[0].recv()
        assert not lock.writelock.acquire(timeout=0.02)
        assert others_can_take(lock) == (True, False)
        with interrupted(lambda: not can_take(lock.readlock)):
            lock.writelock.acquire()
        assert others_can_take(lock) == (True, False)
        pipe[0].send("let go")
        waiter.join()
    assert others_can_take(lock) == (True, True)


@posix
@with_fallbacks
def test_writer_in_another_process_holds_back_new_readers():
    lock = taskproc.SharedReadWriteLock()
    with lock.readlock:
        (writer := ExecingProcess(take_once, [lock.writelock])).start()
        eventually(lambda: not thread(can_take, lock.readlock).join())
    assert writer.result()


@posix
@with_fallbacks
@cases("side", ["readlock", "writelock"])
def test_killing_a_holder_frees_the_lock_even_if_it_forked(side):
    lock = taskproc.SharedReadWriteLock()

    def hold(task):
        with getattr(lock, side):
            if not (pid := os.fork()):
                os.setsid()
                hang()
            eventually(lambda: os.getsid(pid) == pid)
            task.put(pid)
            hang()

    with AsyncTask(hold, env_update={"PYTHONWARNINGS": "ignore"}) as task:
        forked = task.get()
        assert not can_take(lock.writelock)
        task.kill()
    assert lock.writelock.acquire(timeout=PATIENCE) and is_running(forked)
    lock.writelock.release()
    kill(forked)


@posix
@with_fallbacks
def test_lock_that_arrives_again_is_the_same_lock_and_a_fork_does_not_hold_it():
    lock = taskproc.SharedReadWriteLock()
    with lock.writelock:
        assert can_take(async_call(echo, lock).writelock)
        assert others_can_take(lock) == (False, False)
        assert async_call(can_take, lock.readlock, fork=True) is False


@posix
def test_lock_stays_held_when_its_holder_drops_it():
    lock = taskproc.SharedReadWriteLock()
    with Worker(int) as worker:
        worker.call(lambda _, side: side.acquire(), lock.writelock)
        assert not can_take(lock.readlock)
        worker.call(lambda _, side: side.release(), lock.writelock)
        assert can_take(lock.readlock)


@cases("side", ["readlock", "writelock"])
def test_lock_works_in_an_exit_stack_and_is_released_on_an_exception(lock, side):
    with pytest.raises(KeyError), contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(getattr(lock, side))
        assert others_can_take(lock) == (side == "readlock", False)
        raise KeyError
    assert others_can_take(lock) == (True, True)


@cases("sides", ["readlock", "writelock", "writelock readlock", "readlock readlock"])
def test_interrupt_at_any_point_of_a_with_leaves_the_lock_free(lock, sides):
    outer, *inner = (getattr(lock, side) for side in sides.split())

    def action():
        with outer:
            for side in inner:
                take_once(side)

    def check():
        assert thread(can_take, lock.writelock).join(PATIENCE)
        assert other.call(lambda _: can_take(lock.writelock)) and can_take(lock.writelock)

    with Worker(int, in_process=type(lock) is taskproc.ReadWriteLock) as other:
        interrupt_everywhere(action, check)


def test_interrupt_at_any_point_of_a_timed_wait_leaves_no_place_in_the_line(lock):
    def hold():
        with lock.readlock:
            held.set()
            done.wait()

    def check():
        assert thread(can_take, lock.readlock).join(PATIENCE)

    held, done = threading.Event(), threading.Event()
    holder = thread(hold)
    try:
        held.wait()
        interrupt_everywhere(lambda: lock.writelock.acquire(timeout=0.003), check)
    finally:
        done.set()
    holder.join()
    assert others_can_take(lock) == (True, True)


@posix
@with_fallbacks
@cases(
    ("busy", "late"),
    [("writelock", "writelock"), ("writelock", "readlock"), ("readlock", "writelock")],
)
def test_timed_acquire_gets_its_turn_among_other_processes(busy, late):
    lock, turns, done = taskproc.SharedReadWriteLock(), shared_zeros(3, int), shared_zeros(1)

    def keep_taking(index):
        while not done[0]:
            with getattr(lock, busy):
                turns[index] += 1
                time.sleep(0.02)

    overtaken = []
    with Pool(3) as pool:
        try:
            results = pool.map(keep_taking, range(3))
            for _ in range(5):
                before = turns.copy()
                eventually(lambda before=before: (turns > before).all())
                start = turns.sum()
                assert getattr(lock, late).acquire(timeout=5)
                overtaken.append(turns.sum() - start)
                getattr(lock, late).release()
        finally:
            done[0] = 1
    assert list(results) == [None] * 3
    assert sorted(overtaken)[-2] <= 6  # Once, we may have lost the CPU before we got in line.


@linux
def test_release_does_not_wake_every_waiting_thread(lock):
    def turn():
        with lock.writelock:
            time.sleep(0.0001)

    assert sleeps_per_turn(turn, turns=4) < 32


NO_OFD_NAMES = """
    import fcntl
    for name in [name for name in vars(fcntl) if name.startswith("F_OFD_")]:
        delattr(fcntl, name)
"""
NO_OFD_LOCKS = """
    import errno, fcntl
    def old_kernel(fd, command, *args, real=fcntl.fcntl):
        if command in (36, 37, 38):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, command, *args)
    fcntl.fcntl = old_kernel
"""


@linux
@cases("host", [NO_OFD_NAMES, NO_OFD_LOCKS], ids=["in Python", "in the kernel"])
def test_shared_locks_exclude_where_open_file_locks_are_missing(scripts, host):
    source = """
        lock, store = taskproc.SharedReadWriteLock(), taskproc.SharedArrays({"n": 1})
        can_read = lambda: taskproc.async_call(lock.readlock.acquire, False)
        with lock.writelock:
            print(can_read())
        print(can_read(), taskproc.async_call(store.add, {"n": 1})["n"], store.read()["n"])
    """
    assert scripts.run(source, env=scripts.host(host)).split() == ["False", "True", "2", "2"]


# ==== Shared store ================================================================================


@posix
@with_fallbacks
def test_adds_from_four_processes_are_exact_and_never_seen_half_done():
    store = SharedArrays({"w": np.zeros(5000, "i8")})

    def train():
        for _ in range(2000):
            store.add({"w": np.ones(5000, "i8")})

    with Pool(4) as pool:
        futures = [pool.submit(train) for _ in range(4)]
        while not all(future.done() for future in futures):
            assert np.ptp(store.read()["w"]) == 0
    assert (store.read()["w"] == 8000).all()


@posix
@cases("store_dtype", [None, np.float16])
def test_store_keeps_dtypes_and_shapes(store_dtype):
    arrays = {"w": np.full((2, 2), 0.1, "f4"), "step": np.array(70001), "none": np.zeros((0, 3))}
    store = SharedArrays(arrays, store_dtype)
    values = async_call(store.read)
    assert [(a.dtype, a.shape) for a in values.values()] == [
        (a.dtype, a.shape) for a in arrays.values()
    ]
    assert values["w"][0, 0] == np.float32((store_dtype or np.float32)(0.1))
    assert store.add({"step": 1}) == {"step": 70002}
    store.write({"w": np.ones((2, 2))})
    store.read(["w"])["w"].fill(9)
    assert store.update({"w": np.zeros((2, 2))}, lambda new, old: (new + old) / 2)["w"].sum() == 2


@posix
def test_wrong_name_shape_dtype_or_failing_func_changes_nothing():
    store = SharedArrays({"a": [1, 2], "b": [3]})
    for bad, error in ({"c": [1]}, KeyError), ({"b": 1}, ValueError), ({"b": [0.5]}, TypeError):
        for change in store.write, store.add, lambda new: store.update(new, np.add):
            with pytest.raises(error, match=f"'{next(iter(bad))}'"):
                change({"a": [7, 7], **bad})
    with pytest.raises(ZeroDivisionError):
        store.update({"a": [7, 7]}, lambda new, old: (old.fill(0), 1 / 0))
    assert {name: a.tolist() for name, a in store.read().items()} == {"a": [1, 2], "b": [3]}
    with pytest.raises(TypeError, match="'a'"):
        SharedArrays({"a": [None]})


@posix
def test_integers_stay_exact_or_raise():
    store = SharedArrays({"big": np.uint64(2**60 + 1), "small": np.uint8(5)})
    assert store.add({"big": 1, "small": -1}) == {"big": 2**60 + 2, "small": 4}
    with pytest.raises(ValueError, match="range"):
        store.write({"small": 300})
    narrow = SharedArrays({"n": 100}, store_dtype="i1")
    for change in narrow.write, narrow.add, lambda new: SharedArrays(new, "i1"):
        with pytest.raises(ValueError, match="range of int8"):
            change({"n": 128})
    assert narrow.add({"n": -200}) == {"n": -100}


@posix
def test_different_arrays_are_updated_in_parallel():
    store = SharedArrays({"a": 0, "b": 0})
    assert store.update({"a": 1}, lambda *_: async_call(store.add, {"b": 5})["b"]) == {"a": 5}


@linux
def test_array_whose_writer_died_raises_until_it_is_written_again():
    store = SharedArrays({"a": np.zeros(MIB, "u1"), "b": 0})

    def die_while_storing():
        source = shared_zeros(MIB, "u1")
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(source.ctypes.data + MIB // 2), 4096, 0)
        store.write({"a": source})

    with pytest.raises(ProcDied, match="SIGSEGV"):
        async_call(die_while_storing)
    for use in store.read, lambda: store.add({"a": np.ones(MIB, "u1")}):
        with pytest.raises(RuntimeError, match="died while storing 'a'"):
            use()
    assert store.read(["b"]) == {"b": 0}
    store.write({"a": np.ones(MIB, "u1")})
    assert store.read()["a"].all()


@posix
@with_fallbacks
@cases("use", ["add", "write", "update", "read"])
def test_interrupt_at_any_point_of_a_store_call_leaves_the_arrays_in_step_and_free(use):
    ones = {"a": np.ones(100), "b": np.ones(3, "i4")}
    store = SharedArrays(ones)
    args = {"update": (ones, np.add), "read": ()}.get(use, (ones,))

    def check():
        for values in other.call("add", ones), thread(store.add, ones).join(PATIENCE), store.read():
            assert {*values["a"], *values["b"]} == {values["b"][0]}

    with Worker(echo, store, timeout=PATIENCE / 4) as other:
        interrupt_everywhere(lambda: getattr(store, use)(*args), check)


@posix
def test_thousand_arrays_need_few_descriptors(scripts):
    source = """
ones = {str(n): numpy.ones(3) for n in range(1000)}
store = taskproc.SharedArrays(ones)
taskproc.async_call(store.add, ones)
print(sum(array.sum() for array in store.read().values()))
"""
    assert scripts.run(AT_THE_LIMIT + source) == "6000.0"


@linux
def test_unrelated_process_attaches_by_key_and_bad_keys_open_nothing(scripts, tmp_path):
    store = SharedArrays({"n": 1})
    scripts.run(f"taskproc.SharedArrays.attach({store.key!r}).add({{'n': 2}})")
    assert store.read() == {"n": 3}
    pid, _, token = store.key.split("-")
    os.mkfifo(tmp_path / "fifo")  # Opening it would block.
    other = os.open(tmp_path / "fifo", os.O_PATH)
    stale = async_call(lambda: SharedArrays({}).key), SharedArrays({}).key
    for key in *stale, "", "../etc", None, f"{pid}-{other}-{token}", store.key + "0":
        with pytest.raises(LookupError):
            SharedArrays.attach(key)
    os.close(other)


@pytest.mark.skipif(not WINDOWS, reason="is about Windows")
def test_what_windows_lacks_raises_not_implemented():
    uses = lambda: shared_zeros(1), taskproc.SharedReadWriteLock, lambda: SharedArrays({})
    for use in *uses, lambda: SharedArrays.attach("1-2-3"), lambda: async_call(int, fork=True):
        with pytest.raises(NotImplementedError):
            use()


@posix
def test_read_never_sees_half_of_a_write_and_a_failing_update_changes_no_array():
    def write():
        for step in itertools.count(1):
            store.write({"b": np.full(20_000, step), "a": np.full(20_000, step)})

    store = SharedArrays({"a": np.zeros(20_000), "b": np.zeros(20_000)})
    with ExecingProcess(write) as writer:
        while (values := store.read())["b"][0] < 500:
            assert values["a"][0] == values["b"][0]
        writer.cancel()
    store.write(zeros := dict.fromkeys("ab", np.zeros(20_000)))
    results = [np.ones(20_000)]
    with pytest.raises(IndexError):
        store.update(zeros, lambda new, old: results.pop())
    assert not store.read()["a"].any()


@posix
@cases(
    ("old", "use", "new"),
    [
        (np.int8(0), "add", 300),
        (np.int8(100), "add", 100),
        (np.uint8(1), "add", -2),
        (np.int64(2**62), "add", 2**62),
        (np.float16(0), "write", 1e6),
        (np.float16(6e4), "add", np.float16(6e4)),
        (np.array((0,), [("n", "i1")]), "write", np.array((300,), [("n", "i8")])),
        (np.str_("cat"), "write", "caterpillar"),
        (np.datetime64("2026-01-01"), "write", np.datetime64("2026-01-01T12:00")),
    ],
)
def test_value_that_would_lose_its_meaning_raises_and_changes_nothing(old, use, new):
    store = SharedArrays({"other": 1, "value": old})
    with pytest.raises(ValueError, match="'value'"):
        getattr(store, use)({"other": 5, "value": new})
    assert store.read() == {"other": 1, "value": old}


# ==== Settings ====================================================================================


def each_way(func):
    """Return what `func()` gives by every way of running it in a child."""
    with Pool(1) as pool, Worker(dict) as worker:
        found = [pool.submit(func).result(), worker.call(lambda _: func())]
        found += [*pool.map(lambda _: func(), [0]), *pool.imap(lambda _: func(), [0])]
    with BackgroundTask(int, [], lambda _: func()) as task:
        task.put()
    return [*found, *task, async_call(func), *taskproc.stream(lambda: [func()])]


# ---- A script's globals


def test_globals_belong_to_the_child_only_if_its_initializer_or_tasks_claim_them(scripts):
    scripts.write("unrelated.py", "NOTHING = None")  # The same object as LAZY, and no home of it.
    source = """
        import unrelated
        MODEL, CACHE, LAZY, RATE = None, {}, None, 1
        class Settings: depth = 1
        def init():
            global MODEL
            MODEL = "loaded"
            CACHE["warm"] = True
        def task():
            global LAZY
            LAZY = (LAZY or 0) + 1
            return MODEL, CACHE, LAZY, RATE, Settings.depth, helper()
        helper = lambda: "old"
        with taskproc.Pool(1, initializer=init) as pool:
            print(*pool.submit(task).result())
            RATE, Settings.depth, helper = 2, 2, lambda: "new"
            print(*pool.submit(task).result())
        print(MODEL, CACHE, LAZY)
    """
    expected = [
        "loaded {'warm': True} 1 1 1 old",
        "loaded {'warm': True} 2 2 2 new",
        "None {} None",
    ]
    assert scripts.run(source).splitlines() == expected


def test_deleted_global_leaves_the_child_and_a_returned_function_overwrites_no_current_one(scripts):
    source = """
        RATE, sum = 1, lambda _: "shadowed"
        def task(schedule):
            return RATE, schedule(), sum([3])
        with taskproc.Pool(1) as pool:
            schedule = pool.submit(lambda: lambda: RATE).result()
            print(*pool.submit(task, schedule).result())
            RATE = 2
            del sum
            print(*pool.submit(task, schedule).result(), pool.submit(schedule).result())
    """
    assert scripts.run(source).splitlines() == ["1 1 shadowed", "2 2 3 1"]


@cases("kind", [Worker, Pool])
def test_global_that_the_initializer_or_factory_owns_is_not_sent_again(library, kind):
    module = library("def load(): return TABLE\ndef task(*_): return TABLE", importable=False)
    module.TABLE = Counted()
    with Worker(module.load) if kind is Worker else Pool(1, initializer=module.load) as handle:
        handle.submit(lambda *_: None).result()
        times = module.TABLE.times
        assert [handle.submit(module.task).result() for _ in range(3)] == [0] * 3
    assert module.TABLE.times == times


def test_new_worker_has_the_global_that_is_no_longer_sent(library):
    module = library(
        "TABLE = [1]\ndef load(): TABLE.append(2)\ndef task(_): return TABLE", importable=False
    )
    with Pool(1, initializer=module.load, max_tasks_per_child=1) as pool:
        assert list(pool.map(module.task, range(3))) == [[1, 2]] * 3


@cases("handle", ["Worker(warm_up)", "Pool(1, initializer=warm_up)"])
def test_redefined_function_or_class_replaces_the_one_that_the_initializer_used(scripts, handle):
    source = f"""
        STATE = []
        def scale(): return "old"
        class Model: version = "old"
        def warm_up(): STATE.append(scale() + Model.version)
        def task(*_): return scale(), Model.version, *STATE
        with taskproc.{handle} as handle:
            print(*handle.submit(task).result())
            def scale(): return "new"
            print(*handle.submit(task).result())
            class Model: version = "new"
            print(*handle.submit(task).result())
    """
    assert scripts.run(source).splitlines() == [
        "old old oldold",
        "new old oldold",
        "new new oldold",
    ]


def test_function_that_is_submitted_again_and_again_follows_every_change(scripts):
    scripts.write("package/__init__.py", "")
    scripts.write("package/late.py", "")
    source = """
        import types, typing, package
        SCALE, PAIR, Alias = 1, (1, 2), int
        def helper(): return SCALE
        def other(): return -SCALE
        def task(x: "Alias" = 0, *, y=0):
            try:
                value = helper()
            except NameError:
                value = "deleted"
            hints = typing.get_type_hints(task)
            seen = value, PAIR, x, y, hints, task.__doc__, task.__qualname__, vars(task), len("ab")
            return repr((seen, hasattr(package, "late") and package.late.__name__))
        changes = '''
            SCALE = 1.0
            SCALE = True
            del SCALE
            SCALE = [1]
            SCALE.append(2)
            SCALE = types.ModuleType("made")
            SCALE = 2
            PAIR = (1, [])
            PAIR[1].append(2)
            PAIR = ()
            helper.__code__ = other.__code__
            def helper(): return "new"
            task.__defaults__ = (5,)
            task.__kwdefaults__["y"] = 6
            Alias = float
            task.__doc__ = "text"
            task.__qualname__ = "renamed"
            task.note = 1
            del task.note
            import package.late
            len = repr; list(pool.map(task, [0])); del len
        '''
        with taskproc.Pool(1) as pool:
            for change in changes.strip().splitlines():
                for _ in range(4):
                    assert pool.submit(task).result() == task(), change
                exec(change.strip())
                assert pool.submit(task).result() == task(), change
        print(task())
    """
    assert "'renamed', {}, 2), 'package.late')" in scripts.run(source)


def test_class_that_comes_home_leaves_its_methods_globals_in_the_child(library):
    source = """
        DEVICE = None
        class Heavy:
            def __reduce__(self): raise SystemExit("the global was pickled")
        class Report:
            def device(self): return DEVICE
        def task():
            global DEVICE
            DEVICE = Heavy()
            return Report()
    """
    module = library(source, importable=False)
    with Pool(1) as pool:
        report = pool.submit(module.task).result()
    assert type(report) is module.Report and report.device() is None


def plugin(label):
    """Return a function from a new namespace, which keeps what it made on its first call."""
    source = f"""
        import sys, weakref
        STATE = None
        def run(*_):
            global STATE
            if STATE is None:
                STATE = {{{label!r}}}
                vars(sys).setdefault("states", []).append(weakref.ref(STATE))
            return set(STATE)
    """
    exec(textwrap.dedent(source), names := {"__name__": "plugin"})
    return names["run"]


@cases("kind", [Worker, Pool])
def test_namespaces_of_one_name_are_never_mixed_up(kind):
    with one_child(kind) as handle:
        for label in range(100):
            assert handle.submit(plugin(label)).result() == {label}
            gc.collect(1)  # The next one may get its address.


@cases("kind", [Worker, Pool])
def test_child_lets_go_of_the_namespaces_that_we_have_dropped(kind):
    def alive(*_):
        gc.collect()
        return [state() for state in sys.states if state()]

    with one_child(kind) as handle:
        kept = plugin("kept")
        assert handle.submit(kept).result() == {"kept"}
        assert all(handle.submit(plugin(label)).result() for label in range(5))
        gc.collect()
        eventually(lambda: handle.submit(alive).result() == [{"kept"}])


def test_script_global_that_a_task_assigned_gives_way_to_the_parents_next_value(library):
    source = "X = [1]\ndef read(): return X\ndef assign():\n global X\n X = 'child'"
    module = library(source, importable=False)
    with Pool(1) as pool:
        for value in [2], [3], 4, None:
            pool.submit(module.assign).result()
            assert [pool.submit(module.read).result() for _ in range(4)] == ["child"] * 4
            module.X = value
            assert pool.submit(module.read).result() == value


def test_workers_method_sees_its_class_and_the_scripts_globals_as_they_are_now(library):
    source = """
        GAIN = {"x": 1}
        class Sim:
            offset, steps = 0, 0
            def step(self):
                Sim.steps += 1
                return GAIN["x"], self.offset, self.steps
    """
    module = library(source, importable=False)
    with Worker(module.Sim) as worker:
        assert worker.proxy.step() == (1, 0, 1)
        module.GAIN["x"], module.Sim.offset = 2, 5
        assert worker.proxy.step() == (2, 5, 2)
        exec("def step(self): return LATER", vars(module))
        module.Sim.step = module.step
        for module.LATER in "new", "newer":
            assert worker.proxy.step() == module.LATER


# ---- Modules


def test_modules_setting_follows_into_every_kind_of_child(library):
    module = library("cfg = {'lr': 1}\ndef step(): return cfg['lr']")
    module.cfg["lr"] = 10
    assert each_way(module.step) == [10] * 7


CHANGING = """
    import argparse, collections, dataclasses, functools, logging, pathlib, threading, numpy
    log, lock = logging.getLogger(__name__), threading.Lock()
    RATE, SIZES, TAGS, ARRAY, PATH = 1, [1], {"a"}, numpy.zeros(2), pathlib.PurePath("a")
    CFG = {"opt": {"lr": 1}, "lock": lock, "gone": 0}
    OPT, ARGS, COUNTS = CFG["opt"], argparse.Namespace(n=1), collections.defaultdict(int)
    @dataclasses.dataclass
    class Config:
        depth: int = 1
    class Base:
        limit = 1
        @staticmethod
        def unit(): return "m"
    class Model(Base):
        @property
        def size(self): return self.limit * RATE
    CONFIG, LAZY = Config(), None
    def guarded(func):
        @functools.wraps(func)
        def wrapper(lock=lock):
            with lock:
                return func()
        return wrapper
    def helper(scale=1): return scale
    @functools.cache
    def cached(x): return RATE
    TABLE = {"f": helper}
    @guarded
    def look():
        log.debug("looking")
        cfg = {key: value for key, value in CFG.items() if key != "lock"}
        objects = ARGS, dict(COUNTS), CONFIG, LAZY, Model().size, Model.unit(), cached(RATE)
        data = RATE, SIZES, sorted(TAGS), ARRAY.tolist(), PATH, cfg, OPT, OPT is CFG.get("opt")
        return repr((data, objects, helper(), TABLE["f"](), globals().get("NEW")))
"""
CHANGES = """
    RATE = 2
    RATE = 2.0; cached.cache_clear(); RATE = 3
    SIZES.append(2)
    TAGS.add("b")
    ARRAY += 1
    ARRAY = numpy.ones(3, int)
    PATH = PATH / "b"
    CFG["opt"]["lr"] = 2
    del CFG["gone"]
    CFG["opt"] = CFG.pop("opt")
    OPT = {"lr": 3}
    CFG = {"lock": lock, "opt": OPT}
    ARGS.n = 2
    COUNTS["a"] += 1
    CONFIG.depth = 2
    LAZY = Config(5)
    Base.limit = 2
    Model.limit = 3
    del Model.limit
    Base.unit = staticmethod(lambda: "km")
    helper.__defaults__ = (2,)
    helper = lambda: RATE
    TABLE["f"] = helper
    NEW = 1
""".strip().splitlines()


def test_each_change_to_a_module_reaches_a_running_worker(library):
    module = library(CHANGING)
    with Pool(1) as pool:
        for change in CHANGES:
            for _ in range(3):
                assert pool.submit(module.look).result() == module.look()
            exec(change.strip(), vars(module))
            assert pool.submit(module.look).result() == module.look(), change


def test_changes_made_before_the_start_reach_a_new_child(library):
    module = library(CHANGING)
    for number, change in enumerate(CHANGES, 1):
        exec(change.strip(), vars(module))
        if not number % 4:
            assert async_call(module.look) == module.look(), change


@cases(
    "reader",
    [
        "return library_0.MODE",
        "import library_0 as other; return other.MODE",
        "from library_0 import MODE; return MODE",
        "return (lambda: library_0.MODE)()",
        "return getattr(library_0, 'mode'.upper())",
        "return vars(library_0)['MODE']",
        "alias = library_0; return alias.MODE",
        "return library_0.made_on_demand",
        "import importlib; return importlib.import_module('library_0').MODE",
    ],
)
@cases("importable", [True, False])
def test_setting_follows_however_the_code_names_it(library, reader, importable):
    settings = library(
        "MODE = 'test'\ndef __getattr__(name):\n"
        " if name == 'made_on_demand': return MODE\n raise AttributeError(name)"
    )
    module = library(f"import library_0\ndef read(): {reader}", importable)
    with Pool(1) as pool:
        for settings.MODE in "live", "test", "other":
            assert pool.submit(module.read).result() == settings.MODE


def test_module_given_as_an_argument_has_the_settings_that_the_code_reads(library):
    settings = library("MODE = 'test'")
    settings.MODE = "live"
    assert async_call(lambda module: module.MODE, settings) == "live"


def test_queued_tasks_see_a_module_as_it_was_when_each_was_sent(library, pipe):
    module = library("cfg = {'lr': 0}\ndef step(*_): return cfg['lr']")
    with Pool(1, initializer=pipe[1].recv) as pool:
        futures = [pool.submit(module.step) for module.cfg["lr"] in range(3)]
        lazy = pool.imap(module.step, range(2))
        module.cfg["lr"] = "too late"
        pipe[0].send("go")
        assert [future.result() for future in futures] + list(lazy) == [0, 1, 2, 2, 2]


def test_change_that_is_undone_is_undone_under_every_name_of_the_object(library):
    first = library("cfg = {'lr': 1}\ndef read(): return cfg['lr']")
    second = library("from library_0 import cfg\ndef read(): return cfg['lr']")
    with Pool(1) as pool:
        for rate, module in (1, first), (2, second), (1, first):
            module.cfg["lr"] = rate
            assert pool.submit(module.read).result() == rate


def test_argument_that_the_code_changes_is_a_copy_even_if_it_is_a_setting_too(library):
    module = library("""
        class Env:
            def __init__(self): self.time, self.dt, self.lr = 0, 1, 1.0
            def step(self): self.time += 1; return self.time
        env = Env()
        def roll_out(env_): return env_.step() * env.dt
        def halve(env_): env_.lr /= 2 * env.dt; return env_.lr
    """)
    module.env.time = 100
    with Pool(1) as pool:
        for func, expected in (module.roll_out, 101), (module.halve, 0.5):
            assert [pool.submit(func, module.env).result() for _ in range(3)] == [expected] * 3
            assert list(pool.map(func, [module.env] * 3)) == [expected] * 3


HELD_SETTINGS = {
    "a list in a tuple": ("X = (1, [2])", "X[1].append(3)", "X"),
    "a new tuple round an old list": ("L = [2]; X = (1, L)", "X = (5, L)", "X, X[1] is L"),
    "a named tuple": (
        "import collections; P = collections.namedtuple('P', 'a b'); X = P(1, [2])",
        "X = X._replace(a=3)",
        "X.a, X.b",
    ),
    "an attribute behind a setter": (
        """
class C:
    def __init__(self): self._lr = 1
    @property
    def lr(self): return self._lr
    @lr.setter
    def lr(self, value): self._lr = value
X = C()""",
        "X.lr += 1",
        "X.lr",
    ),
    "an array in a library's object": (
        "import numpy; X = numpy.poly1d([1.0, 2.0])",
        "X.coeffs[0] += 1",
        "X(1)",
    ),
    "a dict in a new frozen object": (
        "import dataclasses; C = dataclasses.make_dataclass('C', ['a', 'd'], frozen=True)\n"
        "C.__module__ = __name__; X = C(0, {})",
        "X.d.update(k=1) if X.a else globals().update(X=C(1, {}))",
        "X.a, X.d",
    ),
    "a bound method under its own name": (
        "class C:\n  def __init__(self, n): self.n = n\n  def get(self): return self.n\n"
        "get = C(1).get",
        "get = C(get() + 1).get",
        "get()",
    ),
    "a deque with another bound": (
        "from collections import deque; X = deque([1], 1)",
        "X = deque([*X, 1], X.maxlen + 1)",
        "list(X)",
    ),
    "an instance with a number among its names": (
        "class C: pass\nX = C(); vars(X).update({0: 0, 'a': 1})",
        "X.a += 1",
        "X.a",
    ),
    "a large list under two names": ("X = Y = [0.5] * 200_000", "X[-1] += 1", "X[-1], X is Y"),
    "a large dict of instances": (
        "class C: pass\nX = {n: C() for n in range(1200)}\n"
        "for n in X: X[n].text = str(n).ljust(1000)",
        "X[7].text += '!'",
        "X[7].text.count('!')",
    ),
}


@cases("source, change, value", HELD_SETTINGS.values(), ids=HELD_SETTINGS)
def test_setting_follows_into_each_map_whatever_holds_it(library, source, change, value):
    module = library(f"{source}\ndef task(_): return {value}")
    with Pool(1) as pool:
        for _ in range(3):
            assert list(pool.map(module.task, [0])) == [module.task(0)]
            exec(change, vars(module))


def test_modules_view_of_a_memmap_follows_to_other_rows_with_the_same_values(scripts):
    np.zeros(20).tofile(scripts.folder / "rows")
    source = """
        import numpy
        ALL = numpy.memmap("rows", float, "r+")
        PART = ALL[:10]
        def task(): PART[-1] = 1
    """
    scripts.write("lib.py", source)
    source = """
        import lib
        lib.PART = lib.ALL[10:]
        taskproc.async_call(lib.task)
        print(*lib.ALL.nonzero()[0])
    """
    assert scripts.run(source) == "19"


@posix
@cases("write", ["OUT[n] = n + 1", "global OUT; OUT += numpy.arange(3) >= n"])
@cases("at_import", ["None", "numpy.zeros(3)"])
def test_modules_shared_array_follows_though_tasks_only_write_into_it(library, at_import, write):
    module = library(f"import numpy\nOUT = {at_import}\ndef task(n): {write}")
    module.OUT = shared_zeros(3)
    with Pool(1) as pool:
        list(pool.map(module.task, range(3)))
    assert vars(module).pop("OUT").tolist() == [1, 2, 3]


@requires("sklearn")
def test_modules_tree_follows_when_it_is_fitted_again(scripts):
    source = """
        from sklearn.tree import DecisionTreeRegressor
        MODEL = DecisionTreeRegressor().fit([[0], [1]], [0, 1])
        def predict(): return MODEL.predict([[1]])[0]
    """
    scripts.write("lib.py", source)
    source = """
        import lib
        with taskproc.Pool(1) as pool:
            for y in 2, 3:
                lib.MODEL.fit([[0], [1]], [0, y])
                print(pool.submit(lib.predict).result())
    """
    assert scripts.run(source).split() == ["2.0", "3.0"]


@cases(
    "init, read",
    [
        ("[setattr(library_0, key, 5) for key in ['N']]", "library_0.N"),
        ("Config.setup(5)", "Config.made"),
    ],
)
def test_what_an_initializer_sets_by_a_computed_name_or_through_cls_stays(library, init, read):
    library("N = 1")
    module = library(f"""
        import library_0
        class Config:
            @classmethod
            def setup(cls, value): cls.made = value
        def init(): {init}
        def task(): return {read}
    """)
    with Pool(1, initializer=module.init) as pool:
        assert pool.submit(module.task).result() == 5


def test_setting_follows_through_an_optional_import_and_beside_an_or(library):
    config = library("N = 1")
    module = library("""
        SIZES = [1]
        def task(key=None):
            try:
                import library_0 as config
            except ImportError:
                config = None
            found = {}
            found[key or "sizes"] = SIZES
            return config.N, found
    """)
    config.N = module.SIZES[0] = 5
    assert async_call(module.task) == (5, {"sizes": [5]})


def test_modules_code_may_hold_any_constant(library):
    module = library("""
        ROWS = {-1: 1, "": 2}
        def task(x): return x[:2], x[0] in {"a", "b", "c"}, ROWS[-1], ROWS[""], ..., 1j
    """)
    with Pool(1) as pool:
        assert pool.submit(module.task, "abc").result() == module.task("abc")


LAZY_LOADERS = {
    "a slot and a dict": """
        model, meta = None, {}
        def task(x):
            global model
            if model is None:
                model = {"w": 2}
                meta["scale"] = 10
            return model["w"] * meta.get("scale", 1) * x
    """,
    "attributes": """
        class Data:
            def __init__(self): self.rows, self.index = None, []
            def get(self, x):
                if self.rows is None:
                    self.rows = [20]
                    self.index.append(0)
                return self.rows[self.index[0]] * x
        data = Data()
        def task(x): return data.get(x)
    """,
    "a key that starts at -1": """
        last, table = -1, None
        def task(x):
            global last, table
            if last != x:
                last, table = x, [20 * x]
            return table[0]
    """,
}


@cases("source", LAZY_LOADERS.values(), ids=LAZY_LOADERS)
def test_lazy_loader_that_the_parent_has_run_never_arrives_half_done(library, source):
    module = library(source)
    assert module.task(1) == 20
    with Pool(1) as pool:
        assert list(pool.map(module.task, [1, 2])) == [20, 40]


def test_lazy_setting_follows_beside_a_buffer_that_the_parent_has_left_empty(library):
    module = library("""
        cfg, LOG = None, []
        def task():
            global cfg
            if cfg is None:
                cfg = {"lr": 1}
            LOG.append(cfg)
            return cfg["lr"]
    """)
    module.cfg = {"lr": 5}
    assert async_call(module.task) == 5


def test_scripts_global_that_a_task_rebinds_gets_our_later_changes_in_place(scripts):
    source = """
        import numpy
        cfg, weights = {"lr": 0}, numpy.zeros(1)
        def task():
            global cfg, weights
            cfg, weights = dict(cfg, seed=0), weights + 0.5
            return cfg["lr"], weights[0]
        with taskproc.Pool(1) as pool:
            for cfg["lr"] in 1, 2, 3:
                weights += 10
                print(*pool.submit(task).result())
    """
    assert scripts.run(source).splitlines() == ["1 10.5", "2 20.5", "3 30.5"]


def test_scripts_table_stays_in_a_worker_with_the_flag_that_guards_it(scripts):
    source = """
        is_ready, TABLE = False, {}
        def task(x):
            global is_ready
            if not is_ready:
                TABLE.update(base=10)
                is_ready = True
            return TABLE["base"] + x
        with taskproc.Pool(1) as pool:
            print(*pool.map(task, [1, 2]), pool.submit(task, 3).result())
    """
    assert scripts.run(source) == "11 12 13"


def test_filling_a_new_list_or_set_makes_no_state_of_what_methods_of_that_name_fill(library):
    module = library("""
        class Vocab:
            def __init__(self): self.ids = {}
            def add(self, word): self.ids[word] = len(self.ids)
            append = add
        vocab = Vocab()
        def task(words):
            seen, ids = set(), []
            for word in words:
                seen.add(word)
                ids.append(vocab.ids.get(word))
            return ids
    """)
    module.vocab.add("a"), module.vocab.add("b")
    assert async_call(module.task, "ba") == [1, 0]


@posix
def test_time_in_milliseconds_is_a_setting_and_no_id(library):
    module = library("START = 1_700_000_000_000\ndef task(): return START")
    module.START += 1
    assert async_call(module.task) == 1_700_000_000_001


def test_object_that_is_imported_by_name_is_the_modules_own_and_so_are_its_members(library):
    source = """
        class Node: pass
        cfg, NODES = {"lr": 1}, [Node(), Node()]
        def step(): return cfg["lr"]
        def place(node): return NODES.index(node)
    """
    module = library(source)
    script = library(
        "from library_0 import *\ndef trial(lr): cfg['lr'] = lr; return step()\n"
        "def index(node): return NODES.index(node)",
        importable=False,
    )
    with Pool(2) as pool:
        assert list(pool.map(script.trial, [2, 3, 4])) == [2, 3, 4]
        for find in module.place, script.index:
            assert list(pool.map(find, module.NODES)) == [0, 1]
            assert [pool.submit(find, module.NODES[1]).result() for _ in range(5)] == [1] * 5


def test_globals_that_share_objects_share_them_in_the_child_too(library):
    source = """
        import collections, random, numpy
        class Kind:
            def __init__(self): self.weight = random.random()
        A, B = Kind(), Kind()
        ACTIVE, ALL, LARGE = [A], {A, B}, [B, bytes(2 << 20)]
        THETA = numpy.random.default_rng().random(4)
        HALF, Point = THETA[:2], collections.namedtuple("Point", "x")
        def look(point):
            weights = [kind.weight for kind in [*ACTIVE, A, LARGE[0]]]
            identities = B in ACTIVE, A in ALL, LARGE[0] is B, numpy.shares_memory(HALF, THETA)
            return weights, identities, HALF.tolist(), Point(*point)
    """
    module = library(source)
    with Pool(1) as pool:
        for change in "", "ACTIVE.append(B)", "A.weight = B.weight = 2", "ACTIVE = [Kind(), A]":
            exec(change, vars(module))
            assert list(pool.map(module.look, [module.Point(1)])) == [module.look([1])], change


@requires("torch")
@cases("width", [2, 600])
def test_worker_trains_a_modules_model_with_its_optimizer(scripts, width):
    source = f"""
        import torch
        net = torch.nn.Linear({width}, {width})
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.5)
        def train(_=None):
            optimizer.zero_grad()
            (loss := net(torch.ones({width})).square().mean()).backward()
            optimizer.step()
            return round(loss.item(), 4)
    """
    scripts.write("model.py", source)
    program = """
        import model
        model.train()
        with taskproc.Worker(dict) as worker:
            losses = [worker.call(model.train) for _ in range(3)]
        print(losses == [model.train() for _ in range(3)], len(set(losses)))
    """
    assert scripts.run(program) == "True 3"


def test_each_threads_task_sees_that_threads_latest_change(library):
    def submit_many(key):
        for module.TABLE[key] in range(200):
            assert pool.submit(module.read, key).result() == module.TABLE[key]

    module = library("TABLE = dict.fromkeys(range(4))\ndef read(key): return TABLE[key]")
    with Pool(2) as pool:
        for submitter in [thread(submit_many, key) for key in range(4)]:
            submitter.join(PATIENCE)


def test_module_is_imported_in_the_folder_where_the_worker_started(library, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with Pool(1) as pool:
        pool.wait_ready()
        module = library(
            "open('taskproc.py').close()\ndef here(): return __import__('os').getcwd()"
        )
        monkeypatch.chdir(tmp_path)
        assert pool.submit(module.here).result() == os.getcwd()


def test_patch_follows_with_the_scripts_globals_and_one_that_cannot_travel_raises(
    library, monkeypatch
):
    module = library("def price(): return 100\ndef bill(): return 2 * price()")
    script, lock = library("def price(): return PRICE", importable=False), threading.Lock()
    with Pool(1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(module, "price", script.price)
            for script.PRICE in 1, 2:
                assert pool.submit(module.bill).result() == 2 * script.PRICE
            patch.setattr(module, "price", lambda: lock.locked())
            message = r"library_0\.price is not as this child has it, and cannot travel"
            with pytest.raises(pickle.PicklingError, match=message):
                pool.submit(module.bill).result()
        assert pool.submit(module.bill).result() == 200


def test_workers_run_the_code_that_we_have_before_and_after_a_reload(library):
    source = "import enum\nclass Mode(enum.Enum): {0} = 1\ndef look(): return list(Mode), '{0}'"
    module = library(source.format("OLD"))
    with Pool(1) as pool:
        assert pool.submit(module.look).result() == module.look()
        Path(module.__file__).write_text(source.format("NEWER"))
        importlib.reload(module)
        assert pool.submit(module.look).result() == module.look() == ([module.Mode.NEWER], "NEWER")
    Path(module.__file__).write_text(source.format("NEWER").replace("'NEWER'", "'on disk'"))
    assert async_call(module.look) == module.look()


def test_module_that_is_dropped_and_imported_again_still_follows(scripts):
    scripts.write("lib.py", "RATE = 0\ndef rate(): return RATE")
    source = """
        import gc, importlib.util
        spec, address = importlib.util.find_spec("lib"), None
        for rate in range(1, 6):
            # If it can be had, the new module gets the address of the last, as it may by chance.
            blanks = [importlib.util.module_from_spec(spec) for _ in range(2000)]
            sys.modules["lib"] = lib = max(blanks, key=lambda each: id(each) == address)
            spec.loader.exec_module(lib)
            lib.RATE, address = rate, id(lib)
            print(taskproc.async_call(lib.rate))
            del blanks, lib, sys.modules["lib"]
            gc.collect()
    """
    assert scripts.run(source).split() == list("12345")


def test_installed_package_that_makes_the_pool_is_the_users_own(scripts):
    source = """
        import threading, taskproc
        class Config:
            def __init__(self): self.lr, self.lock = 1, threading.Lock()
        cfg = Config()
        def step(): return cfg.lr
        def main():
            cfg.lr = 10
            print(taskproc.async_call(step))
    """
    scripts.write("site-packages/app.py", source)
    program = "sys.path.append('site-packages'); import app; app.main()"
    assert scripts.run(program + "; print(taskproc.async_call(app.step))").split() == ["10", "1"]


def test_one_cell_of_a_grid_of_lists_follows_at_each_submit(library):
    module = library("GRID = [[0] * 300 for _ in range(300)]\ndef cell(y, x): return GRID[y][x]")
    with Pool(1) as pool:
        for row, column in (0, 0), (151, 7), (298, 299):
            module.GRID[row][column] = 1
            assert pool.submit(module.cell, row, column).result() == 1


def test_value_whose_comparison_raises_still_follows(library):
    source = """
        class Vague:
            def __init__(self, level): self.level = level
            def __eq__(self, other): raise ValueError("ambiguous")
        CFG = {"limit": Vague(0)}
        def level(): return CFG["limit"].level
    """
    module = library(source)
    with Pool(1) as pool:
        for level in range(1, 4):
            module.CFG["limit"] = module.Vague(level)
            assert pool.submit(module.level).result() == level
            module.CFG["limit"].level = -level
            assert pool.submit(module.level).result() == -level


@cases("value", ["{}", "numpy.full(3, {})", "numpy.full(150_000, {})"])
def test_older_imap_neither_undoes_a_later_change_nor_sees_it(library, value):
    module = library(f"import numpy\nX = {value.format(0)}\ndef read(*_): return numpy.take(X, 0)")
    exec(f"X = {value.format(1)}", vars(module))
    with Pool(1) as pool, contextlib.closing(pool.imap(module.read, itertools.count())) as older:
        assert next(older) == 1
        exec(f"X = {value.format(2)}", vars(module))
        for _ in range(3):
            assert pool.submit(module.read).result() == 2
            assert set(itertools.islice(older, 2000)) == {1}
        assert list(pool.map(module.read, range(2))) == [2, 2]


def test_changed_object_builds_its_private_cache_itself_and_is_never_half_built(library):
    source = """
        class Lexer:
            def __init__(self): self.words, self._table = ["a"], None
            def build(self):
                self.count = len(self.words)
                return dict.fromkeys(self.words)
            def scan(self):
                if self._table is None: self._table = self.build()
                return list(self._table), self.count
        LEXER = Lexer()
        def scan(): return LEXER.scan()
    """
    module = library(source)
    module.LEXER.words = ["a", "b"]
    assert module.scan() == async_call(module.scan) == (["a", "b"], 2)


def test_object_whose_public_attribute_has_changed_brings_its_private_ones(library):
    source = """
        class Scaler:
            def __init__(self): self.is_fitted, self._mean = False, None
            def fit(self, mean): self.is_fitted, self._mean = True, mean
        SCALER = Scaler()
        def centre(x): return x - SCALER._mean if SCALER.is_fitted else x
    """
    module = library(source)
    module.SCALER.fit(4)
    assert async_call(module.centre, 5) == 1


def test_rebound_object_with_a_connection_is_refused_and_never_half_applied(library, tmp_path):
    source = f"""
        import os, sqlite3
        class Store:
            def __init__(self, name):
                self.name, self.db = name, sqlite3.connect(os.path.join({str(tmp_path)!r}, name))
        STORE = Store("live")
        def names():
            *_, path = STORE.db.execute("pragma database_list").fetchone()
            return STORE.name, os.path.basename(path)
    """
    module = library(source)
    live, module.STORE = module.STORE, module.Store("trial")
    with Pool(1) as pool, contextlib.closing(live.db), contextlib.closing(module.STORE.db):
        for _ in range(2):
            with pytest.raises(pickle.PicklingError, match=r"library_0\.STORE"):
                pool.submit(module.names).result()
        module.STORE = live
        assert pool.submit(module.names).result() == ("live", "live")


MOCKED = """
    import os
    from os import unlink
    class Disk:
        def erase(self, path): os.unlink(path)
    DISK = Disk()
    def by_class(path): Disk().erase(path)
    def by_instance(path): DISK.erase(path)
    def by_function(path): unlink(path)
    def by_module(path): os.unlink(path)
"""


@cases("options", [{}, {"autospec": True}], ids=["plain", "autospec"])
@cases(
    ("target", "task"),
    [
        ("Disk", "by_class"),
        ("Disk.erase", "by_class"),
        ("DISK", "by_instance"),
        ("DISK.erase", "by_instance"),
        ("unlink", "by_function"),
        ("os", "by_module"),
    ],
)
def test_mock_is_refused_by_name_with_a_remedy_and_the_real_code_does_not_run(
    library, tmp_path, target, task, options
):
    task, path = getattr(library(MOCKED), task), tmp_path / "precious"
    path.touch()
    message = rf"library_0\.{target.split('.')[0]}\b.*\bmock\b.*initializer"
    with Pool(1) as pool:
        with (
            unittest.mock.patch(f"library_0.{target}", **options),
            pytest.raises(pickle.PicklingError, match=message),
        ):
            pool.submit(task, path).result()
        assert path.exists()
        pool.submit(task, path).result()
    assert not path.exists()


def test_mock_among_a_scripts_globals_is_refused_by_name(library):
    script = library("def task(): return CLIENT.get()", importable=False)
    script.CLIENT = unittest.mock.MagicMock()
    with pytest.raises(pickle.PicklingError, match=r"(?s)(?=.*CLIENT)(?=.*a mock).*initializer"):
        async_call(script.task)


@requires("pandas")
def test_modules_frame_follows_each_edit(scripts):
    source = """
        import pandas
        PRICES = pandas.DataFrame({"item": ["tea", "jam", "rye"], "cost": [3, 5, 2]})
        def table(): return PRICES.to_dict()
    """
    scripts.write("shop.py", source)
    program = """
        import shop
        edits = [
            "PRICES.loc[0, 'cost'] = 4",
            "PRICES.loc[1, 'item'] = 'fig'",
            "PRICES['tax'] = 0.2",
            "PRICES.rename(columns={'tax': 'vat'}, inplace=True)",
            "PRICES = PRICES.sort_values('cost').head(2)",
        ]
        with taskproc.Pool(1) as pool:
            pool.submit(shop.table).result()
            for edit in edits:
                exec(edit, vars(shop))
                assert pool.submit(shop.table).result() == shop.table(), edit
        print(shop.table()["item"])
    """
    assert scripts.run(program) == "{2: 'rye', 0: 'tea'}"


def test_librarys_object_is_left_alone_until_it_changes_and_then_replaced_whole(scripts):
    source = """
        import os
        class Model:
            def __init__(self): self.depth, self._maker = 1, os.getpid()
    """
    scripts.write("site-packages/learn.py", source)
    source = """
        import learn, os
        MODEL = learn.Model()
        def look(): return MODEL.depth, MODEL._maker == os.getpid()
    """
    scripts.write("app.py", source)
    program = """
        sys.path.append("site-packages")
        import app
        with taskproc.Pool(1) as pool:
            for app.MODEL.depth in 1, 2:
                print(*pool.submit(app.look).result())
    """
    assert scripts.run(program).splitlines() == ["1 True", "2 False"]


def test_looking_runs_none_of_the_users_code(library):
    source = """
        CALLS = []
        def spy(name):
            def method(*_):
                CALLS.append(name)
                raise RuntimeError(f"{name} has forced a lazy object")
            return method
        HOOKS = "len iter bool eq repr getattr getattribute getitem getstate reduce_ex sizeof dir"
        SPIES = {f"__{name}__": spy(name) for name in HOOKS.split()}
        SPIES |= {"items": spy("items"), "keys": spy("keys"), "rows": property(spy("rows"))}
        SPIES |= {"__class__": property(spy("class")), "__hash__": spy("hash")}
        QUERY, ROWS, INDEX = [type("Lazy", (base,), SPIES)() for base in (object, list, dict)]
        CFG = {"query": QUERY, "lr": 1}
        def task(is_needed): return (QUERY.rows, ROWS, INDEX) if is_needed else CFG["lr"]
    """
    module = library(source)
    with Pool(1) as pool:
        for module.CFG["lr"] in 1, 2:
            assert pool.submit(module.task, False).result() == module.CFG["lr"]
            assert list(pool.map(module.task, [False])) == [module.CFG["lr"]]
        assert pool.submit(lambda: vars(sys.modules["library_0"])["CALLS"]).result() == []
    assert module.CALLS == []


def test_nothing_is_looked_at_that_no_task_names(library):
    module = library("def double(x): return 2 * x.data")
    user = library("import library_0\ndef task(x): return library_0.double(x).real", False)
    module.data = module.real = secret = Counted()
    assert async_call(user.task, types.SimpleNamespace(data=2)) == 4
    assert secret.times == 0


@requires("IPython")
def test_workers_follow_a_notebooks_autoreload_also_when_it_adds_an_import(scripts):
    source = """
        import pathlib
        from IPython.core.interactiveshell import InteractiveShell
        os.environ["IPYTHONDIR"] = os.getcwd()
        shell = InteractiveShell.instance()
        def run(cell): shell.run_cell(cell).raise_error()
        run("%load_ext autoreload\\n%autoreload 2\\nimport taskproc; pool = taskproc.Pool(1)")
        versions = ("", "1"), ("", "2"), ("import math", "math.isqrt(9)")
        for age, (head, value) in enumerate(versions):
            lines = head, f"def f(): return {value}", "class C:", f"    def m(self): return {value}"
            pathlib.Path("lib.py").write_text("\\n".join(lines))
            os.utime("lib.py", (time.time() + 10 * age,) * 2)
            if not age:
                run("import lib; from lib import f; obj = lib.C()")
            run("print(*(pool.submit(g).result() for g in (lib.f, f, obj.m, lambda: f())))")
    """
    assert scripts.run(source).split() == list("111122223333")


# ---- Large values and references

LARGE = """
    import numpy
    TABLE = numpy.arange(4_000_000)
    def look_up(n): return int(TABLE[n])
"""


def test_large_table_is_sent_only_after_a_change(library):
    source = """
        import numpy
        PICKLINGS = []
        class Tag:
            def __reduce__(self):
                PICKLINGS.append(1)
                return Tag, ()
        def make(fill): return numpy.array([Tag(), *[fill] * 200_000])
        TABLE = make(0)
        def look_up(n): return TABLE[n]
    """
    module = library(source)
    with Pool(1) as pool:
        assert (list(pool.map(module.look_up, [5])), module.PICKLINGS) == ([0], [])
        module.TABLE[5] = -1
        assert list(pool.map(module.look_up, [5])) == [-1]
        module.TABLE = module.make(1)
        assert [pool.submit(module.look_up, 5).result() for _ in range(5)] == [1] * 5
    assert len(module.PICKLINGS) == 2


def test_large_table_is_compared_once_and_is_freed_with_its_name(library):
    module = library("def size(): return len(TABLE)")
    module.TABLE = [counted := Counted(), bytes(2 * MIB)]
    with Pool(1) as pool:
        assert pool.submit(module.size).result() == 2
        times, ref = counted.times, weakref.ref(counted)
        assert [pool.submit(module.size).result() for _ in range(5)] == [2] * 5
        assert counted.times == times
        module.TABLE.append(0)
        assert pool.submit(module.size).result() == 3
        module.TABLE = counted = None
        eventually(lambda: (gc.collect(), ref())[1] is None)


def test_large_table_that_changes_under_a_waiting_task_is_an_error_that_costs_that_task(
    library, pipe
):
    module = library(LARGE)
    module.TABLE[0] = 1
    with Pool(1, initializer=pipe[1].recv) as pool:
        future = pool.submit(module.look_up, 0)
        module.TABLE[0] = 2
        pipe[0].send("go")
        with pytest.raises(RuntimeError, match=r"library_0\.TABLE was changed in place"):
            future.result()
        assert list(pool.map(module.look_up, [0])) == [2]


def test_large_array_follows_each_training_step(library):
    module = library("import numpy\nW = numpy.zeros(300_000)\ndef total(): return W.sum()")
    with Pool(1) as pool:
        for step in range(4):
            assert pool.submit(module.total).result() == 300_000 * step
            module.W += 1


@requires("torch")
def test_large_network_follows_each_training_step(scripts):
    source = """
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = torch.nn.Linear(700, 700), torch.nn.Linear(700, 2)
        NET = Net()
        def weights(): return [each.flatten()[-2:].tolist() for each in NET.parameters()]
    """
    scripts.write("model.py", source)
    program = """
        import model, torch
        seen = set()
        with taskproc.Pool(1) as pool:
            for layer in model.NET.body, model.NET.head, model.NET.body, model.NET.head:
                assert (found := pool.submit(model.weights).result()) == model.weights()
                seen.add(str(found))
                with torch.no_grad():
                    layer.weight -= 0.1
        print(len(seen))
    """
    assert scripts.run(program) == "4"


def test_crash_after_an_edit_of_the_initializers_large_array_costs_one_task(library):
    module = library("W = None\ndef warm_up(): W.max()\ndef first(_): return W[0]")
    module.W = np.zeros(300_000)
    with Pool(1, initializer=module.warm_up) as pool:
        for step in range(2):
            assert list(pool.map(module.first, [0])) == [step]
            module.W += 1
        assert isinstance(pool.submit(os._exit, 1).exception(), ProcDied)
        assert pool.submit(module.first, 0).result() == 2


@cases("size", [10, 300_000])
def test_arrays_that_a_name_was_bound_to_do_not_pile_up(library, size):
    module, refs = library("W = None\ndef first(_): return W[0]"), []
    with Pool(1) as pool:
        for step in range(12):
            module.W = np.full(size, step)
            refs.append(weakref.ref(module.W))
            assert [*pool.map(module.first, [0]), pool.submit(module.first, 0).result()] == [
                step
            ] * 2
        eventually(lambda: not any(ref() is not None for ref in refs[:-1]))


@posix
def test_modules_shared_array_and_connection_are_the_parents(library):
    source = """
        import taskproc
        COUNTS, (OURS, THEIRS) = taskproc.shared_zeros(1), taskproc.Pipe()
        def count(): COUNTS[0] += 1; THEIRS.send("done")
    """
    module = library(source)
    with Pool(1) as pool:
        for _ in range(3):
            pool.submit(module.count).result()
            assert module.OURS.recv(PATIENCE) == "done"
    assert module.COUNTS[0] == 3
    vars(module).clear()


# ---- State that belongs to each process

PER_PROCESS = """
    import os, sqlite3
    SHARD = int(os.environ.get("SHARD", 0))
    FIRST_ROW, SCRATCH = SHARD * 100, f"part-{os.getpid()}"
    CFG = {"shard": os.getenv("SHARD"), "lr": 1}
    ready, db = False, None
    class Client:
        is_open, db = False, None
        def __init__(self): self.is_open = False
        def query(self):
            if not self.is_open:
                self.is_open, self.db = True, sqlite3.connect(":memory:")
            return self.db.execute("select 8").fetchone()[0]
    CLIENT, ENVIRONMENT, is_set_up = Client(), dict(os.environ), False
    def set_up():
        global is_set_up
        is_set_up, sqlite3.is_set_up = True, True
    def shard(default=os.getenv("SHARD")):
        if not is_set_up:
            set_up()
        return SHARD, default, ENVIRONMENT.get("SHARD"), vars(sqlite3)["is_set_up"]
    def look():
        global ready, db
        if not ready:
            ready, db = True, sqlite3.connect(":memory:")
        is_mine = SCRATCH == f"part-{os.getpid()}"
        return db.execute("select 7").fetchone()[0], CLIENT.query(), FIRST_ROW, is_mine, CFG
"""


def test_connections_flags_and_what_comes_from_the_pid_or_env_update_stay_the_childs(library):
    module = library(PER_PROCESS)
    module.look()
    module.CFG["lr"] = 10
    found = async_call(module.look, env_update={"SHARD": "3"})
    assert found == (7, 8, 300, True, {"shard": "3", "lr": 10})
    module.shard()
    assert async_call(module.shard, env_update={"SHARD": "3"}) == (3, "3", "3", True)
    module.db.close(), module.CLIENT.db.close()


STATEFUL = """
    LOG, STATE, SCALE = [], {"epoch": 0}, 1
    def set_up():
        global MODEL
        LOG.append("child")
        STATE["model"], MODEL = SCALE, lambda: SCALE
    def look(*_): return LOG, STATE, MODEL()
    def note(*_): STATE["calls"] = STATE.get("calls", 0) + 1
"""


@cases("importable", [True, False])
@cases("kind", [Worker, Pool])
def test_initializers_state_stays_though_the_parent_fills_its_own(library, kind, importable):
    module = library(STATEFUL, importable)
    with Worker(module.set_up) if kind is Worker else Pool(1, initializer=module.set_up) as handle:
        module.STATE["epoch"], module.SCALE = 1, 2
        assert handle.submit(module.look).result() == (["child"], {"epoch": 1, "model": 1}, 2)
        module.LOG.append("parent")
        for _ in range(2):
            assert handle.submit(module.look).result()[0] == ["child"]


def test_list_that_tasks_fill_belongs_to_each_process(library):
    module = library("LOG = []\ndef note(x): LOG.append(x); return LOG")
    with Pool(1) as pool:
        assert [pool.submit(module.note, n).result() for n in range(2)] == [[0], [0, 1]]
        module.note("parent")
        assert pool.submit(module.note, 2).result() == [0, 1, 2]
    assert module.LOG == ["parent"]


FILLINGS = {
    "append": ("[]", "PENDING.append(x)"),
    "+=": ("[]", "global PENDING; PENDING += [x]"),
    "key": ("{}", "PENDING[x] = True"),
    "setdefault": ("{}", "PENDING.setdefault(x)"),
    "add": ("set()", "PENDING.add(x)"),
    "deque": ("collections.deque()", "PENDING.appendleft(x)"),
    "heapq": ("[]", "heapq.heappush(PENDING, x)"),
    "bisect": ("[]", "bisect.insort(PENDING, x)"),
}


@cases("filling", FILLINGS)
def test_what_the_parent_has_pending_is_not_written_again_by_a_worker(library, filling):
    source = """
        import bisect, collections, heapq
        PENDING = {}
        def write(x): {}; return sorted(PENDING)
    """
    module = library(source.format(*FILLINGS[filling]))
    module.write("before")
    with Pool(1) as pool:
        assert pool.submit(module.write, "first").result() == ["first"]
        assert module.write("between") == ["before", "between"]
        assert pool.submit(module.write, "second").result() == ["first", "second"]


@cases(
    "source",
    [
        "CODES, NAMES = {}, []",
        "class own: CODES, NAMES = {}, []",
        "class Own:\n def __init__(self): self.CODES, self.NAMES = {}, []\nown = Own()",
    ],
    ids=["globals", "class", "instance"],
)
def test_caches_that_both_sides_fill_are_not_merged(library, source):
    lookup = """
        def round_trip(name):
            if name not in {0}CODES:
                {0}CODES[name] = len({0}NAMES)
                {0}NAMES.append(name)
            return {0}NAMES[{0}CODES[name]], {0}CODES[name]
    """
    module = library(source + textwrap.dedent(lookup).format("own." if "own" in source else ""))
    with Pool(1) as pool:
        assert pool.submit(module.round_trip, "cat").result() == ("cat", 0)
        assert module.round_trip("dog") == ("dog", 0)
        assert list(pool.map(module.round_trip, ["cat", "dog"])) == [("cat", 0), ("dog", 1)]


def test_keys_that_the_import_put_in_a_dict_follow_though_tasks_fill_it(library):
    module = library("CFG = {'depth': 1}\ndef trial(key): CFG[key] = 0; return CFG")
    module.CFG["depth"] = 5
    assert async_call(module.trial, "lr") == {"depth": 5, "lr": 0}


def test_config_that_is_made_on_first_use_follows(library):
    source = """
        _options = None
        def options():
            global _options
            if _options is None:
                _options = {"depth": 1}
            return _options
    """
    module = library(source)
    module.options()["depth"] = 5
    assert async_call(module.options) == {"depth": 5}


def test_temporary_folder_and_hash_from_the_import_are_each_childs_own(library):
    source = """
        import pathlib, tempfile
        HOLDER = tempfile.TemporaryDirectory()
        FOLDER, FILE, KEY = HOLDER.name, pathlib.Path(HOLDER.name, "part"), hash("key")
        def look(): return FOLDER, HOLDER.name, str(FILE.parent), KEY == hash("key")
    """
    module = library(source)
    with module.HOLDER:
        found = [module.look(), async_call(module.look), async_call(module.look)]
        assert os.path.isdir(module.FOLDER)
    assert found == [(folder, folder, folder, True) for folder, *_ in found]
    assert len(set(found)) == 3


def test_symbol_whose_value_is_a_hash_or_an_id_is_no_change(library):
    source = """
        class Symbol(int): pass
        class Registry(dict):
            def __init__(self): self.empty, self.todo = Symbol(id(self) << 30), (n for n in [1])
        REGISTRY = Registry()
        def is_own(): return REGISTRY.empty == id(REGISTRY) << 30
    """
    assert async_call(library(source).is_own)


# ---- Any program

PROGRAM = """
    import os
    RATE, SIZES, CFG = {0}, [], {{"inner": {{}}}}
    class Box: size = 0
    def helper(): return {0}
    def look(*_): return RATE, list(SIZES), repr(CFG), Box.size, helper(), os.getcwd()
    CODES, NAMES, PENDING = {{}}, [], []
    def round_trip(name):
        if name not in CODES:
            CODES[name] = len(NAMES)
            NAMES.append(name)
        return NAMES[CODES[name]]
    def write(line): PENDING.append(line)
    def flush():
        lines = PENDING.copy()
        PENDING.clear()
        return lines
"""
STEPS = """
    RATE = {n}
    SIZES.append({n})
    SIZES = [{n}]
    SIZES.clear()
    CFG[{n} % 3] = {n}
    CFG.pop({n} % 3, None)
    CFG["inner"]["x"] = [{n}]
    CFG = {{"inner": CFG["inner"]}}
    Box.size = {n}
    def helper(): return RATE + {n}
    assert round_trip("name {n}") == "name {n}"
    write("the parent's {n}")
    flush()
""".strip().splitlines()


@cases("seed", range(8))
def test_any_program_of_changes_and_tasks_gives_the_plain_calls_answer(
    library, tmp_path, monkeypatch, seed
):
    def look(*_):
        return module.look(), script.look(), script.borrowed["inner"]

    def fill(*_):
        module.write(name)
        return module.round_trip(name), module.flush(), look()

    def reload():
        Path(module.__file__).write_text(textwrap.dedent(PROGRAM).format("1" * number))
        importlib.reload(module)

    dice, module = random.Random(seed), library(PROGRAM.format(0))
    script = library(PROGRAM.format(0), importable=False)
    script.borrowed, reader = module.CFG, dice.choice([int, look, module.look, script.look])
    with Pool(2, initializer=reader) as pool, Worker(lambda: [reader()]) as worker:
        ways = [
            lambda task: pool.submit(task).result(),
            lambda task: list(pool.map(task, range(5)))[-1],
            lambda task: list(pool.imap(task, range(5)))[-1],
            worker.call,
        ]
        for number in range(2, 160):
            kind = dice.random()
            if kind < 0.5:
                step = dice.choice(STEPS).strip().format(n=dice.randrange(4))
                exec(step, vars(dice.choice([module, script])))
            elif kind < 0.53:
                reload()
            elif kind < 0.56:
                monkeypatch.chdir(dice.choice([tmp_path, ROOT]))
            elif kind < 0.7:
                name = f"name {dice.randrange(4)}"
                assert dice.choice(ways)(fill) == (name, [name], look()), number
            else:
                assert dice.choice(ways)(look) == look(), number


# ---- Random numbers

GENERATORS = {
    "Generator": ("rng = numpy.random.default_rng(0)", "rng.random()"),
    "spawn": ("rng = numpy.random.default_rng(0)", "rng.spawn(1)[0].random()"),
    "RandomState": ("rng = numpy.random.RandomState(0)", "rng.normal()"),
    "Random": ("rng = random.Random(0)", "rng.gauss()"),
    "method": ("draw = random.Random(0).random", "draw()"),
    "random": ("random.seed(0)", "random.random()"),
    "numpy.random": ("numpy.random.seed(0)", "numpy.random.rand()"),
    "numpy.random.sample": ("numpy.random.seed(0)", "numpy.random.sample()"),
    "subclass": ("class Dice(random.Random): pass\nrng = Dice(0)", "rng.random()"),
    "subclass with its own state": (
        """class Dice(random.Random):
            def seed(self, state): self.state = state
            def getstate(self): return self.state
            def setstate(self, state): self.state = state
            def __init__(self, state=0): self.state = state
            def random(self):
                self.state = (self.state * 48271 + 11) % (2**61 - 1)
                return self.state / 2**61
        \nrng = Dice(10**17)""",
        "rng.random()",
    ),
    "RandomState(PCG64)": ("rng = numpy.random.RandomState(numpy.random.PCG64(1))", "rng.rand()"),
    "PCG64": ("bits = numpy.random.PCG64(0)", "numpy.random.Generator(bits).random()"),
    "SeedSequence": (
        "root = numpy.random.SeedSequence(0)",
        "root.spawn(1)[0].generate_state(2).tobytes()",
    ),
}


@cases("importable", [True, False])
@cases("kind", GENERATORS)
def test_named_generator_gives_each_task_a_stream_that_the_seed_fixes(library, kind, importable):
    def run(workers):
        exec(seeding, vars(module))
        with Pool(workers) as pool, Worker(dict) as worker:
            draws = [*pool.map(module.task, range(30)), *pool.imap(module.task, range(30))]
            draws += [pool.submit(module.task, 0).result() for _ in range(6)]
            return draws + [worker.call(module.task) for _ in range(3)]

    seeding, drawing = GENERATORS[kind]
    module = library(f"import random, numpy\n{seeding}\ndef task(_): return {drawing}", importable)
    draws = run(1)
    assert len(set(draws)) == len(draws) and run(2) == draws


@cases("fork", [False, pytest.param(True, marks=posix)])
def test_single_calls_and_workers_do_not_repeat_each_others_numbers(fork):
    class Sim:
        def step(self):
            return rng.random()

    rng = np.random.default_rng(0)
    draws = [async_call(lambda: rng.random(), fork=fork) for _ in range(2)]
    with Worker(Sim) as first, Worker(Sim) as second:
        draws += [worker.proxy.step() for worker in [first, second] * 2]
    assert len(set(draws)) == 6


def test_generator_that_the_worker_has_seeded_is_its_own():
    expected = random.Random(7)
    expected = [expected.random() for _ in range(3)]
    with Pool(1, initializer=random.seed, initargs=[7]) as pool, Worker(dict) as worker:
        assert list(pool.map(lambda _: random.random(), range(3))) == expected
        worker.call(lambda _: random.seed(7))
        assert [worker.call(lambda _: random.random()) for _ in range(3)] == expected


@cases("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_other_generators_are_exact_copies_of_which_only_one_task_may_draw(make):
    rngs, expected = [make(n) for n in range(3)], [make(n).random() for n in range(3)]
    with Pool(2) as pool:
        assert list(pool.map(lambda n: rngs[n].random(), range(3))) == expected
        assert list(pool.imap(lambda rng: rng.random(), map(make, range(3)))) == expected
        fresh = [pool.submit(lambda rng: rng.random(), make(0)).result() for _ in range(3)]
        copied = pool.map(lambda rng: copy.deepcopy(rng).random(), rngs[:1] * 3)
        assert fresh == list(copied) == expected[:1] * 3
        with pytest.raises(RuntimeError, match=r"same numbers.*'rngs'.*spawn.*deepcopy"):
            pool.submit(lambda: rngs[0].random()).result()


def test_two_workers_may_not_draw_from_one_generator_inside_an_object(library):
    module = library(
        "import random\nDICE = {'rng': random.Random(0)}\ndef roll(_): return DICE['rng'].random()"
    )
    with Worker(dict) as first, Worker(dict) as second:
        assert first.call(module.roll) != first.call(module.roll)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"same numbers.*library_0\.DICE"):
                second.call(module.roll)


def test_tasks_may_seed_their_copies_and_a_classs_generator_is_named(library):
    def reseeded(n):
        dice[0].seed(n)
        return dice[0].random()

    dice = [random.Random()]
    module = library("import random\nclass Sim: rng = random.Random(0)")
    with Pool(2) as pool:
        assert list(pool.map(reseeded, range(4))) == list(map(reseeded, range(4)))
        assert len(set(pool.map(lambda _: module.Sim.rng.random(), range(4)))) == 4


def test_task_that_names_no_generator_leaves_ours_alone():
    np.random.seed(0)
    async_call(lambda: np.random.default_rng(1).random())
    assert np.random.rand() == np.random.RandomState(0).rand()


@cases("kind", ["MT19937", "PCG64DXSM", "Philox", "SFC64"])
def test_every_bit_generator_gives_each_task_a_stream_that_the_seed_fixes(kind):
    runs = []
    with Pool(1) as pool:
        for _ in range(2):
            bits = getattr(np.random, kind)(0)
            runs.append(list(pool.map(lambda _: bits.random_raw(), range(6))))  # noqa: B023
    assert runs[0] == runs[1] and len(set(runs[0])) == 6


@requires("torch")
def test_torch_generator_gives_each_task_a_stream_and_a_copy_serves_one_task(scripts):
    source = """
        import torch
        rng, runs = torch.Generator(), []
        draw = lambda rng: torch.randint(1 << 60, [], generator=rng).item()
        task = lambda _: draw(rng)
        with taskproc.Pool(1) as pool:
            for _ in range(2):
                rng.manual_seed(0)
                runs.append([*pool.map(task, range(4)), pool.submit(task, 0).result()])
            print(runs[0] == runs[1], len(set(runs[0])))
            print(*(type(pool.submit(draw, rng).exception()).__name__ for _ in range(2)))
    """
    assert scripts.run(source).split() == ["True", "5", "NoneType", "RuntimeError"]


@cases("module", [random, np.random], ids=["random", "numpy"])
def test_worker_follows_our_later_seed_and_state_so_that_a_resumed_run_repeats(module):
    class Sampler:
        def draw(self):
            return module.random()

    get_state = random.getstate if module is random else np.random.get_state
    set_state = random.setstate if module is random else np.random.set_state
    with Worker(Sampler) as worker:
        module.seed(3)
        first, state, second = worker.proxy.draw(), get_state(), worker.proxy.draw()
        module.seed(3)
        assert worker.proxy.draw() == first != second
    set_state(state)
    with Worker(Sampler) as resumed:
        assert resumed.proxy.draw() == second


@posix
def test_two_forks_may_not_draw_from_one_copy():
    def draw(dice):
        return dice.random()

    rng = random.Random(0)
    assert async_call(draw, rng, fork=True) == random.Random(0).random()
    with pytest.raises(RuntimeError, match="same numbers"):
        async_call(draw, rng, fork=True)


def test_numbers_do_not_depend_on_how_a_variable_is_spelled(library):
    source = """
        import random
        {0} = 1
        def warm_up():
            import colorsys  # Whether an initializer has seeded is harder to tell after an import.
            return {0} * vars(random)["random"]()
        def task(_): return {0} * random.random()
    """
    runs = []
    for name in "saplings", "seedlings":
        module = library(source.format(name))
        random.seed(0)
        with Pool(1, initializer=module.warm_up) as pool:
            runs.append(list(pool.map(module.task, range(4))))
    assert runs[0] == runs[1]


def test_generators_that_no_task_drew_from_do_not_pile_up_in_a_worker():
    class Dice(random.Random):
        pass

    def alive(_):
        gc.collect()
        return sum(type(each) is Dice for each in gc.get_objects())

    with Worker(dict) as worker:
        for number in range(30):
            assert list(worker.stream(lambda _, rng: [0], Dice(number))) == [0]
            assert worker.call(lambda _, rng: 0, Dice(number)) == 0
        assert worker.call(alive) <= 2


# ---- Surroundings


def surroundings():
    mask = os.umask(0o22)
    os.umask(mask)
    try:
        warnings.warn("watch out", FutureWarning, 1)
        is_error = False
    except FutureWarning:
        is_error = True
    numbers = decimal.Decimal(2) / 3, np.geterr(), locale.setlocale(locale.LC_CTYPE)
    return os.getcwd(), os.getenv("PHASE"), mask, is_error, numbers


@posix
def test_fork_of_a_worker_has_an_event_loop_of_its_own_and_leaves_the_workers_alone():
    async def await_thread():
        return await asyncio.to_thread(time.sleep, 0.05)

    async def fork():
        async_call(gc.collect, fork=True)
        return async_call(await_thread, fork=True)

    with Pool(1, task_timeout=10) as pool:
        for func in await_thread, fork, await_thread:
            assert pool.submit(func).result() is None


@pytest.mark.filterwarnings("ignore:watch out")
def test_task_has_its_senders_surroundings_also_in_a_coroutine(tmp_path, monkeypatch):
    async def in_coroutine():
        return surroundings()

    def check():
        for func in surroundings, in_coroutine:
            assert pool.submit(func).result() == surroundings()

    with Pool(1) as pool:
        check()
        with contextlib.ExitStack() as stack:
            patch = stack.enter_context(monkeypatch.context())
            patch.chdir(tmp_path)
            patch.setenv("PHASE", "second")
            stack.callback(os.umask, os.umask(0o77))
            stack.callback(locale.setlocale, locale.LC_CTYPE, locale.setlocale(locale.LC_CTYPE))
            locale.setlocale(locale.LC_CTYPE, "C")
            stack.enter_context(warnings.catch_warnings(action="error"))
            stack.enter_context(decimal.localcontext(prec=3, rounding=decimal.ROUND_DOWN))
            stack.enter_context(np.errstate(divide="raise"))
            check()
            assert async_call(surroundings) == surroundings()
        check()


def test_task_has_our_decimal_traps():
    with Pool(1) as pool, decimal.localcontext() as context:
        assert pool.submit(operator.truediv, decimal.Decimal(1), 3).exception() is None
        context.traps[decimal.Inexact] = True
        with pytest.raises(decimal.Inexact):
            pool.submit(operator.truediv, decimal.Decimal(1), 3).result()


def test_env_update_and_what_the_initializer_set_stay_in_force(tmp_path, monkeypatch):
    def set_up():
        os.chdir(tmp_path)
        warnings.simplefilter("error", FutureWarning)
        decimal.getcontext().prec = 2

    with Pool(1, initializer=set_up, env_update={"PHASE": "pinned"}) as pool:
        monkeypatch.setenv("PHASE", "ours")
        warnings.filterwarnings("ignore", "something else")
        folder, phase, _, is_error, numbers = pool.submit(surroundings).result()
    assert (folder, phase, is_error, str(numbers[0])) == (str(tmp_path), "pinned", True, "0.67")


def test_filter_for_a_librarys_warning_applies_without_importing_it_first(library):
    module = library(
        "import warnings\nclass Slow(UserWarning): pass\nwarn = lambda: warnings.warn(Slow())"
    )
    with warnings.catch_warnings(action="error", category=module.Slow), Pool(1) as pool:
        assert pool.submit(lambda: "library_0" in sys.modules).result() is False
        assert isinstance(pool.submit(module.warn).exception(), module.Slow)


def test_what_a_module_sets_at_import_gives_way_to_our_later_setting(library, monkeypatch):
    monkeypatch.setenv("PHASE", "")
    module = library(
        "import os\nos.environ['PHASE'] = 'import'\ndef f(): return os.getenv('PHASE')"
    )
    monkeypatch.setenv("PHASE", "later")
    assert async_call(module.f) == "later"


@requires("torch")
def test_task_has_torchs_default_dtype_and_grad_mode(scripts):
    source = """
        import torch
        look = lambda: print(torch.ones(1).dtype, torch.is_grad_enabled())
        with taskproc.Pool(1) as pool:
            torch.set_default_dtype(torch.float64)
            with torch.no_grad():
                pool.submit(look).result()
            torch.set_default_dtype(torch.float32)
            pool.submit(look).result()
    """
    assert scripts.run(source).split() == ["torch.float64", "False", "torch.float32", "True"]


def test_filter_with_a_tuple_of_categories_applies_to_each():
    with warnings.catch_warnings(action="ignore"), Pool(1) as pool:
        warnings.simplefilter("error", (FutureWarning, BytesWarning))
        kinds = FutureWarning, BytesWarning, UserWarning
        errors = [pool.submit(warnings.warn, "watch out", kind).exception() for kind in kinds]
    assert list(map(type, errors)) == [FutureWarning, BytesWarning, type(None)]


@posix
def test_time_zone_follows_once_we_have_applied_it(scripts):
    source = """
        hour = lambda: time.localtime(0).tm_hour
        with taskproc.Pool(1) as pool:
            for os.environ["TZ"] in "AAA-3", "BBB-11", "UTC":
                time.tzset()
                print(pool.submit(hour).result())
    """
    assert scripts.run(source).split() == ["3", "11", "0"]


def test_numpys_error_callback_follows():
    def divide():
        return np.ones(1) / 0

    with Pool(1) as pool:
        for kind in KeyError, IndexError:
            with np.errstate(divide="call", call=lambda *_, kind=kind: fail(kind())):
                assert type(pool.submit(divide).exception()) is kind
        with np.errstate(divide="ignore"):
            assert pool.submit(divide).result() == np.inf


def test_environment_follows_though_os_environ_is_rebound(monkeypatch):
    with Pool(1) as pool:
        assert pool.submit(os.getenv, "PHASE").result() is None
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {**os.environ, "PHASE": "rebound"})
            assert pool.submit(os.getenv, "PHASE").result() == "rebound"
            os.environ["PHASE"] = "edited"
            assert pool.submit(os.getenv, "PHASE").result() == "edited"
        assert pool.submit(os.getenv, "PHASE").result() is None


def test_variable_that_comes_and_goes_at_any_point_of_a_submit_does_not_stay(monkeypatch):
    def toggle(_frame, _event, _arg):  # As another thread might.
        if (step := next(steps)) == moment:
            os.environ["FLEETING"] = "1"
        elif step == moment + 12:
            del os.environ["FLEETING"]

    with Pool(1) as pool:
        for moment in itertools.count(0, 3):
            monkeypatch.setenv("MOMENT", str(moment))  # So that the environment is sent again.
            steps = itertools.count()
            sys.setprofile(toggle)
            try:
                future = pool.submit(int)
            finally:
                sys.setprofile(None)
                os.environ.pop("FLEETING", None)
            assert future.result() == 0
            assert pool.submit(os.getenv, "FLEETING").result() is None, moment
            if next(steps) <= moment:
                break


def test_children_at_any_depth_agree_on_hashes():
    assert async_call(hash, "key") == async_call(async_call, hash, "key")


def test_running_worker_imports_from_a_path_folder_that_was_made_later(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := tmp_path / "later")
    with Worker(importlib.util.find_spec, "no_such_module") as worker:
        worker.wait_ready()
        folder.mkdir()
        (folder / "latecomer.py").write_text("def answer(_): return 42")
        importlib.invalidate_caches()
        try:
            assert worker.call(importlib.import_module("latecomer").answer) == 42
        finally:
            del sys.modules["latecomer"]


def test_later_worker_gets_the_present_folder_and_environment_and_the_first_argv(
    tmp_path, monkeypatch
):
    def look():
        return os.getcwd(), os.getenv("PHASE"), os.getenv("ADDED"), list(sys.argv)

    with Pool(1, max_tasks_per_child=1) as pool:
        monkeypatch.setenv("PHASE", "first")
        assert pool.submit(look).result() == (first := look())
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PHASE", "second")
        monkeypatch.setenv("ADDED", "1")
        monkeypatch.setattr(sys, "argv", ["other"])
        assert [pool.submit(look).result() for _ in range(2)] == [(*look()[:3], first[3])] * 2


def test_module_added_to_the_path_after_the_start_is_found(library):
    with Pool(1) as pool:
        pool.submit(int).result()
        assert pool.submit(library("def f(): return 4").f).result() == 4


def test_initializer_is_found_on_the_path_that_the_pool_was_made_with(library):
    with Pool(1, initializer=library("def f(): ...").f) as pool:
        del sys.path[0]
        assert pool.submit(abs, -1).result() == 1


# ==== Process =====================================================================================


@with_fallbacks
def test_process_lifecycle(pipe):
    process = ExecingProcess(lambda a, b: pipe[1].recv() + a + b, [1], {"b": 2}, name="adder")
    assert (process.pid, process.exitcode, process.is_alive()) == (None, None, False)
    with process:
        assert process.join(0.01) is None and process.is_alive() and "running" in repr(process)
        with pytest.raises(TimeoutError) as caught:
            process.result(0.01)
        assert type(caught.value) is TimeoutError
        pipe[0].send(3)
    assert process.result() == process.result() == 6
    assert (process.exitcode, process.name) == (0, "adder")


def test_bad_input_raises_and_leaves_nothing_behind():
    for error, match, attempt in [
        (TypeError, "callable", lambda: async_call(3)),
        (pickle.PicklingError, "lock", lambda: async_call(echo, A_LOCK)),
        (pickle.PicklingError, "lock", lambda: AsyncTask(lambda task: A_LOCK)),
        (TypeError, "'A': 1", lambda: async_call(int, env_update={"A": 1})),
        (ValueError, "A=", lambda: async_call(int, env_update={"A=": "1"})),
        (ValueError, "fork", lambda: async_call(int, env_update={"A": "1"}, fork=True)),
        (ValueError, "negative", lambda: async_call(int, timeout=-1)),
        (TypeError, "mapping", lambda: async_call(int, env_update=["A"])),
        (ValueError, "nan", lambda: Pipe()[0].poll(np.nan)),
        (RuntimeError, "start", ExecingProcess(int).result),
    ]:
        with pytest.raises(error, match=match):
            attempt()
    with ExecingProcess(int) as process, pytest.raises(RuntimeError, match="already"):
        process.start()


def test_process_can_be_sent_only_before_its_start():
    process = ExecingProcess(abs, [-1])
    assert async_call(lambda: process.__enter__().result()) == 1
    with process, pytest.raises(pickle.PicklingError):
        dumps(process)


def test_child_gets_our_path_argv_folder_and_updated_environment(monkeypatch, tmp_path):
    def probe():
        env = [os.environ.get(name) for name in ("KEPT", "GONE")]
        return sys.path, sys.argv, os.getcwd(), env, sys.flags.hash_randomization, sys.stdin.read()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEPT", "1")
    monkeypatch.setenv("GONE", "1")
    found = async_call(probe, env_update={"GONE": None, "PYTHONHASHSEED": "0"})
    assert found == (sys.path, sys.argv, os.getcwd(), ["1", None], 0, "")


@linux
def test_child_has_no_terminal_and_none_of_our_descriptors(tmp_path):
    def probe():
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return os.getsid(0) == os.getpid(), links, Path("/proc/self/cmdline").read_text()

    with open(tmp_path / "secret", "w") as file:
        os.set_inheritable(file.fileno(), True)
        own_session, links, command = async_call(probe)
    assert own_session and file.name not in links and "taskproc.py\0--forkExecProc\0" in command


@linux
@cases(
    "name, shown",
    [("loader", "loader"), ("more than fifteen bytes", "more than fifte"), ("é" * 9, "é" * 7)],
)
def test_ps_shows_the_childs_name(name, shown):
    with Worker(int, name=name) as worker:
        worker.wait_ready()
        comm, command = (
            Path(f"/proc/{worker.pid}/{part}").read_bytes() for part in ("comm", "cmdline")
        )
    assert comm == f"{shown}\n".encode()
    assert name.encode() in command.split(b"\0")


@linux
def test_child_starts_under_a_name_that_the_locale_cannot_spell(scripts):
    source = """
        from pathlib import Path
        print(taskproc.async_call(Path("/proc/self/comm").read_text, name="caf\\xe9"))
    """
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0"}
    assert scripts.run(source, env=env) == "caf?"


def test_child_gets_our_recursion_limit(scripts):
    source = """
        sys.setrecursionlimit(4321)
        def count(n): return count(n - 1) + 1 if n else 0
        call = taskproc.async_call
        print(call(count, 4000), call(call, sys.getrecursionlimit))
    """
    assert scripts.run(source) == "4000 4321"


def test_child_without_arrays_imports_little(scripts):
    source = """
        import numpy
        heavy = {"numpy", "concurrent.futures", "subprocess", "pickle", "ctypes", "socket"}
        print(taskproc.async_call(lambda: heavy & sys.modules.keys()))
    """
    assert scripts.run(source) == "set()"


def test_prints_are_out_before_the_result(scripts):
    source = """
        print("one")
        with taskproc.Worker(int) as worker:
            worker.call(lambda _: print("two", end=" "))
            print("three", flush=True)
    """
    assert scripts.run(source).split() == ["one", "two", "three"]


def test_childs_traceback_is_the_cause_of_its_exception():
    with pytest.raises(KeyError) as caught:
        async_call(async_call, fail, KeyError("deep"))
    assert "raise error" in str(caught.value.__cause__)


@cases(("task", "error"), [(threading.Lock, pickle.PicklingError), (Unloadable, LookupError)])
def test_result_that_cannot_travel_raises(task, error):
    with pytest.raises(error):
        async_call(lambda: task())


def exit_despite_a_thread():
    threading.Thread(target=hang).start()
    sys.exit(4)


@with_fallbacks
@cases(
    ("task", "exitcode", "text"),
    [
        (lambda: sys.exit(0), 0, "status 0"),
        (lambda: sys.exit("a reason"), 1, "status 1"),
        (lambda: os._exit(3), 3, "status 3"),
        (exit_despite_a_thread, 4, "status 4"),
        (lambda: fail(KeyboardInterrupt()), -2, "SIGINT"),
        pytest.param(lambda: kill(os.getpid()), -9, "SIGKILL.*out of memory", marks=posix),
        pytest.param(segfault, -11, r"(?s)SIGSEGV.*in segfault", marks=posix),
        pytest.param(lambda: (os.closerange(3, 999), hang()), -9, "SIGKILL", marks=posix),
    ],
)
def test_child_that_ends_without_a_result_raises_proc_died(task, exitcode, text):
    with within(1), pytest.raises(ProcDied, match=text) as caught:
        async_call(task, name="trial")
    assert caught.value.exitcode == exitcode
    assert f"'trial' (pid {caught.value.pid})" in str(caught.value)


@linux
@with_fallbacks
@cases("moment", ["starting", "reading", "replying"])
def test_child_killed_at_an_awkward_moment_raises_proc_died(moment):
    def reply():
        conn = taskproc._parent  # Only a stalled send leaves the reply half-way for certain.
        conn._wait = lambda *_, **__: kill(os.getpid())
        return bytes(64 * MIB)

    process = ExecingProcess(*((reply,) if moment == "replying" else (len, [bytes(64 * MIB)])))
    process.start()
    if moment == "reading":
        eventually(lambda: memory("VmRSS", process.pid) > 20 * MIB)
    if moment != "replying":
        kill(process.pid)
    with pytest.raises(ProcDied, match="SIGKILL"):
        process.result(PATIENCE)


@linux
@with_fallbacks
def test_death_is_seen_though_a_grandchild_holds_the_sockets_open():
    def task(task):
        libc = ctypes.PyDLL(None)  # Its fork runs no hooks, so the copy closes nothing.
        if not (pid := libc.fork()):
            libc.setsid()
            libc.pause()
        eventually(lambda: os.getsid(pid) == pid)
        task.put(pid)
        os._exit(1)

    child = AsyncTask(task)
    grandchild = child.get()
    with pytest.raises(ProcDied):
        child.get(PATIENCE)
    kill(grandchild)


@posix
def test_broken_interpreter_fails_clearly_and_is_not_respawned(monkeypatch):
    with pytest.raises(ProcDied, match="while starting"):
        async_call(int, env_update={"PYTHONHOME": "/nowhere"})
    starts = []
    with Pool(1, env_update=lambda i: starts.append(i) or {"PYTHONHOME": "/nowhere"}) as pool:
        assert isinstance(pool.submit(int).exception(), cf.BrokenExecutor)
    assert starts == [0]
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(RuntimeError, match="Python interpreter"):
        async_call(int)


def start_helper_and_hang(announce):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    announce.send((os.getpid(), helper.pid))
    hang()


@with_fallbacks
def test_timeout_kills_what_the_child_started_and_shows_where_it_was(pipe):
    with Worker(int, timeout=2) as worker:
        worker.wait_ready()
        with pytest.raises(ProcTimeout, match="in start_helper_and_hang") as caught:
            worker.call(lambda _: start_helper_and_hang(pipe[1]))
        assert not worker.is_alive() and "in hang" in caught.value.stack
        with pytest.raises(ProcDied):
            worker.call(echo)
    wait_gone(*pipe[0].recv())


@posix
@cases("stuck", [lambda: os.kill(os.getpid(), signal.SIGSTOP), lambda: ctypes.PyDLL(None).pause()])
def test_timeout_ends_a_child_that_is_stopped_or_holds_the_gil(stuck):
    with pytest.raises(ProcTimeout):
        async_call(lambda: [stuck() for _ in iter(int, 1)], timeout=np.float32(0.5))


@with_fallbacks
def test_stack_shows_a_live_child_and_kill_ends_what_it_started(pipe):
    with ExecingProcess(start_helper_and_hang, [pipe[1]]) as process:
        pids = pipe[0].recv()
        assert "in start_helper_and_hang" in process.stack() and process.is_alive()
        process.kill()
    wait_gone(*pids)
    assert process.stack() == ""


def test_stack_never_harms_a_child_with_busy_threads(pipe):
    def climb(height):
        return sum(climb(height - 1) for _ in "x") if height else 0

    def churn():
        while True:
            thread(climb, 100).join()
            climb(200)

    with ExecingProcess(lambda: (thread(churn), hang(pipe[1]))) as process:
        pipe[0].recv()
        stacks = [process.stack() for _ in range(60)]
        alive = process.is_alive()
        process.kill()
    assert alive and any("in hang" in stack for stack in stacks)


@posix
def test_stack_shows_a_child_that_holds_the_gil_and_lets_it_live(pipe):
    def grip():
        libc = ctypes.PyDLL(None)
        pipe[1].send("gripping")
        while not pipe[1].poll():
            libc.sleep(600)

    with ExecingProcess(grip) as process:
        pipe[0].recv()
        stack, alive = process.stack(), process.is_alive()
        process.kill()
    assert alive and "in grip" in stack


def test_terminate_ends_the_child():
    with ExecingProcess(hang) as process:
        process.terminate()
    with pytest.raises(ProcDied, match="SIGTERM"):
        process.result()


@with_fallbacks
@cases("fork", [False, pytest.param(True, marks=posix)])
def test_cancel_runs_finally_blocks_and_prints_nothing(pipe, capfd, long_grace, fork):
    def task():
        try:
            start_helper_and_hang(pipe[1])
        finally:
            pipe[1].send("cleaned up")

    with pytest.raises(KeyError), ExecingProcess(task, fork=fork) as process:
        pids = pipe[0].recv()
        raise KeyError
    assert pipe[0].recv() == "cleaned up" and not process.is_alive()
    wait_gone(*pids)
    with ExecingProcess(hang, fork=fork) as early:
        early.cancel(PATIENCE)
    assert capfd.readouterr().err == ""


def ignore_everything(announce):
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    hang(announce)


@posix
def test_cancel_still_interrupts_after_terminate(pipe):
    def task():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with contextlib.suppress(KeyboardInterrupt):
            hang(pipe[1])
        return "interrupted"

    with ExecingProcess(task) as process:
        pipe[0].recv()
        process.terminate()
        process.cancel(PATIENCE)
    assert process.result() == "interrupted"


def test_leaving_with_on_an_exception_kills_no_sooner_than_after_a_second(pipe):
    with pytest.raises(KeyError), ExecingProcess(ignore_everything, [pipe[1]]) as process:
        pipe[0].recv()
        left = time.monotonic()
        raise KeyError
    assert time.monotonic() - left > 0.99 and not process.is_alive()


def test_cancel_kills_a_child_that_ignores_it(pipe):
    with ExecingProcess(ignore_everything, [pipe[1]]) as process:
        pipe[0].recv()
        process.cancel(grace=0.05)
        assert not process.is_alive()


def test_leaving_with_raises_only_an_error_that_nobody_has_seen():
    with pytest.raises(KeyError), ExecingProcess(fail, [KeyError()]) as process:
        process.join()
    with ExecingProcess(fail, [KeyError()]) as process, pytest.raises(KeyError):
        process.result()


def test_error_that_nobody_asked_for_is_printed_once(scripts):
    source = """
        def fail(text): raise KeyError(text)
        kept, dropped = (taskproc.ExecingProcess(fail, [text]) for text in ("kept", "dropped"))
        for process in kept, dropped:
            process.start()
            process.join()
        del process, dropped
        thread = taskproc.PropagatingThread(target=fail, args=["thread"])
        thread.start()
    """
    errors = scripts.start(source).communicate(timeout=PATIENCE)[1]
    assert errors.count("nobody asked") == 3
    assert all(f"KeyError: '{text}'" in errors for text in ("kept", "dropped", "thread"))


def test_dropped_process_runs_on_and_is_reaped(pipe):
    ExecingProcess(lambda: pipe[1].send(pipe[1].recv())).start()
    gc.collect()
    pipe[0].send("still there")
    assert pipe[0].recv() == "still there"


def test_child_started_from_a_finished_thread_lives_on():
    class Device:
        def serve(self, task):
            while (command := task.conn.recv()) != "quit":
                task.conn.send_bytes(task.conn.recv_bytes().upper() + command.encode())
            return task.name

    with thread(lambda: AsyncTask(Device().serve, name="device")).join() as task:
        task.conn.send("!")
        task.conn.send_bytes(b"abc")
        assert task.conn.poll(PATIENCE) and task.conn.recv_bytes() == b"ABC!"
        task.put("quit")
    assert task.result() == "device"


@posix
def test_fork_takes_a_module_as_an_argument():
    assert async_call(getattr, os, "sep", fork=True) == "/"


@posix
def test_fork_pickles_nothing_on_the_way_in_and_skips_marked_functions():
    marked = taskproc.must_not_be_in_fork(lambda: "ran")

    def task():
        with pytest.warns(RuntimeWarning, match="skipped") as warned:
            results = marked(), marked()
        below = async_call(taskproc.is_fork)
        return taskproc.is_fork(), A_LOCK.locked(), results, len(warned), below

    assert async_call(task, fork=True) == (True, False, (None, None), 1, False)
    assert (taskproc.is_fork(), marked(), async_call(marked)) == (False, "ran", "ran")


def test_module_that_starts_a_child_when_imported_hits_the_depth_limit(scripts):
    scripts.write("eager.py", "import taskproc\ndef f(): ...\ntaskproc.async_call(f)")
    errors = scripts.start("import eager").communicate(timeout=2 * PATIENCE)[1]
    assert re.search("RecursionError.*16.*imported", errors.splitlines()[-1])


@posix
@cases("method", ["fork", "spawn"])
def test_multiprocessing_works_inside_and_around_us(scripts, method):
    source = f"""
        import multiprocessing
        context = multiprocessing.get_context({method!r})
        def inside():
            with context.Pool(1) as pool:
                return pool.apply(abs, [-1])
        if __name__ == "__main__":
            with taskproc.Worker(list) as worker, context.Pool(1) as daemonic:
                print(taskproc.async_call(inside), daemonic.apply(taskproc.async_call, [abs, -2]))
                print(worker.call(len))
    """
    assert scripts.run(source, "-Wignore").split() == ["1", "2", "0"]


def test_failure_of_our_own_thread_fails_those_who_wait(monkeypatch, pipe):
    with Worker(int) as worker:
        running = worker.submit(lambda _: (pipe[1].send("running"), pipe[1].recv()))
        queued = worker.submit(echo)
        assert pipe[0].recv(PATIENCE) == "running"
        monkeypatch.setattr(taskproc._Child, "_read", lambda _: fail(MemoryError("injected")))
        pipe[0].send("go")
        for future in running, queued:
            with pytest.raises(RuntimeError, match="injected"):
                future.result(PATIENCE)


def test_failure_of_our_own_thread_after_a_reply_fails_that_call(monkeypatch):
    with Worker(int) as worker:
        worker.wait_ready()
        monkeypatch.setattr(taskproc, "_load_reply", lambda _: fail(MemoryError("injected")))
        with pytest.raises(RuntimeError, match="injected"):
            worker.submit(lambda _: Counted()).result(PATIENCE)


# ---- The parent's end

FAMILY = """
import ctypes, subprocess
def stuck(task):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    task.put((os.getpid(), helper.pid))
    while True:
        ctypes.PyDLL(None).sleep(600) if "setsig" in taskproc._linux else time.sleep(600)
"""


@cases("features", ["taskproc._linux", "set()"])
@cases("ending", ["kill", "exit"])
def test_children_never_outlive_the_parent(scripts, ending, features):
    source = f"""
taskproc._linux = {features}
task = taskproc.AsyncTask(stuck)
starting = taskproc.Worker(time.sleep, 600)
print(*task.get(), starting.pid, taskproc.Worker(time.sleep, 600).pid, flush=True)
sys.stdin.read()
"""
    parent = scripts.start(FAMILY + source)
    pids = list(map(int, parent.stdout.readline().split()))
    assert len(pids) == 4
    parent.kill() if ending == "kill" else parent.stdin.close()
    with within(2):
        wait_gone(parent.pid, *pids)
    assert parent.stderr.read() == ""


@posix
def test_forked_copy_neither_kills_our_children_nor_keeps_them_alive(scripts):
    source = """
        with taskproc.Worker(list) as worker:
            if not os.fork():
                try:
                    worker.call(len)
                except RuntimeError as error:
                    sys.exit(0 if "fork" in str(error) else 1)
            assert os.wait()[1] == 0 and worker.call(len) == 0
            if not (copy := os.fork()):
                time.sleep(600)
            print(worker.pid, copy, flush=True)
            worker.call(lambda _: time.sleep(600))
    """
    parent = scripts.start(source, "-Wignore")
    child, copy = map(int, parent.stdout.readline().split())
    parent.kill()
    wait_gone(child)
    kill(copy)


def test_pools_finish_their_futures_at_exit_and_workers_are_closed(scripts):
    source = """
        class Device:
            def close(self): print("closed")
        worker, pool = taskproc.Worker(Device), taskproc.Pool(1)
        worker.wait_ready()
        for n in range(3):
            pool.submit(print, n)
    """
    assert scripts.run(source).split() == ["0", "1", "2", "closed"]


@cases("registered", ["before", "after"])
def test_pools_finish_before_atexit_handlers_run(scripts, registered):
    source = f"""
        import atexit
        register = lambda when: when == {registered!r} and atexit.register(print, "handler")
        register("before")
        pool = taskproc.Pool(1)
        pool.submit(time.sleep, 0.2)
        pool.submit(print, "task").add_done_callback(lambda _: print("callback", flush=True))
        register("after")
    """
    assert scripts.run(source).split() == ["task", "callback", "handler"]


@cases("is_first_use", [True, False])
def test_work_that_an_atexit_handler_submits_is_finished(scripts, is_first_use):
    source = f"""
        import atexit
        task = lambda _: (time.sleep(0.2), print("task"))
        atexit.register(lambda: taskproc.Worker(int).submit(task))
        {is_first_use} or taskproc.async_call(int)
    """
    assert scripts.run(source) == "task"


@posix
@cases("earlier", ["None", "taskproc.Worker(int)"])
def test_pools_finish_and_workers_close_when_a_multiprocessing_fork_ends(scripts, earlier):
    source = f"""
        import multiprocessing
        class Device:
            def close(self): print("closed")
        def body():
            kept.extend([taskproc.Pool(1), taskproc.Worker(Device)])
            kept[-1].wait_ready()
            kept[-2].submit(time.sleep, 0.2)
            kept[-2].submit(print, "task")
        kept = [{earlier}]
        process = multiprocessing.get_context("fork").Process(target=body)
        process.start()
        process.join()
        print(process.exitcode)
    """
    assert scripts.run(source, "-Wignore").split() == ["task", "closed", "0"]


@posix
def test_objects_that_outlive_our_module_at_exit_print_nothing(scripts):
    source = """
        import numpy
        ours, theirs = taskproc.Pipe()
        for _ in range(2):
            ours.send(numpy.ones(100_000))
        handles = taskproc.Worker(int), taskproc.Worker(int, in_process=True), taskproc.Pool(1)
        shared = taskproc.shared_zeros(1), taskproc.SharedArrays({"n": 1})
        os.kept = ours, theirs, theirs.recv(), theirs._wire.read(), handles, shared
        sys.kept = os, taskproc  # Python empties the modules that remain, the newest first.
    """
    assert scripts.run(source, "-Xdev") == ""


def test_exit_is_not_held_up_by_a_thread_that_reads_the_last_reply(scripts):
    source = """
        import threading
        class Slow:
            def __reduce__(self): return taskproc.exec_in_main_proc, (linger,)
        reading = threading.Event()
        linger = taskproc.runs_in_main_proc(lambda: (reading.set(), time.sleep(0.2)))
        pool = taskproc.Pool(1)
        pool.submit(lambda: Slow and None).result()
        threading.Thread(target=lambda: pool.submit(Slow).result(), daemon=True).start()
        reading.wait()
    """
    assert scripts.run(source) == ""


@linux
@cases(
    "wait",
    [
        "taskproc.async_call(hang)",
        "taskproc.Worker(int).call(hang)",
        "pool = taskproc.Pool(1); [f.result() for f in [pool.submit(hang), pool.submit(hang)]]",
        "with taskproc.Pool(1) as pool: pool.submit(hang), pool.submit(hang)",
    ],
)
def test_ctrl_c_on_a_terminal_gives_one_traceback_and_ends_everything(scripts, wait):
    source = f"""
        import fcntl, termios
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def hang(*_):
            print(os.getpid(), flush=True)
            time.sleep(600)
        {wait}
    """
    terminal, far_end = os.openpty()
    parent = scripts.start(source, stdin=far_end, start_new_session=True)
    child = int(parent.stdout.readline())
    os.write(terminal, b"\x03")
    out, errors = parent.communicate(timeout=PATIENCE)
    os.close(terminal), os.close(far_end)
    assert (out, errors.count("Traceback"), parent.returncode) == ("", 1, -signal.SIGINT)
    assert not is_running(child)


@linux
@cases("call", ["worker.call(echo, data)", "pool.submit(echo, 0, data).result()", "one_shot(data)"])
def test_interrupts_at_random_moments_break_nothing(scripts, call):
    source = f"""
        import gc, random, numpy, threading
        swallowed = []
        sys.unraisablehook = lambda _: swallowed.append(1)  # An interrupt may land in a finalizer.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        echo, rng = lambda _, x: x, random.Random(0)
        one_shot = lambda data: taskproc.async_call(echo, 0, data)
        def call_until_interrupted():  # In 3.13, an interrupt can escape a loop's own `try`.
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, span))
            while not swallowed:
                assert {call} == data
        rounds, span = (60, 0.004) if "one_shot" in {call!r} else (1500, 0.0003)
        with taskproc.Worker(int) as worker, taskproc.Pool(2) as pool:
            for n in range(rounds):
                data = rng.choice([n, n, n, bytes(300_000), bytearray(n)])
                assert {call} == data
                try:
                    call_until_interrupted()
                except KeyboardInterrupt:
                    pass
                swallowed.clear()
        print("ok")
    """
    assert scripts.run(source) == "ok"


PAYLOADS = {
    "number": lambda n: n,
    "array": lambda n: np.full(140_000, n),
    "bytes": lambda n: n.to_bytes(4) * 100_000,
}


@cases("kind", [Alarm, TimeoutError])
@cases("payload", PAYLOADS)
def test_interrupt_at_any_point_of_a_call_reaches_the_caller_and_spares_the_worker(payload, kind):
    def check():
        number = next(numbers)
        assert thread(worker.call, "get", None, number).join(PATIENCE) == number
        assert np.array_equal(worker.call("get", None, data := PAYLOADS[payload](number)), data)

    numbers, first = itertools.count(1), PAYLOADS[payload](0)
    with Worker(dict) as worker:
        interrupt_everywhere(lambda: worker.call("get", None, first), check, kind)


@cases("kind", [Alarm, TimeoutError])
@cases("payload", ["number", "array"])
@cases("handle", [Worker, Pool])
def test_interrupt_at_any_point_of_a_submit_and_its_result_strands_nobody(handle, payload, kind):
    def action():
        futures.append(future := executor.submit(*call, data))
        future.result()

    def check():
        while futures:
            future, called = futures.pop(), queue.SimpleQueue()
            future.add_done_callback(called.put)
            assert called.get(timeout=PATIENCE) is future
            assert thread(cf.wait, [future]).join(PATIENCE).done
            # An ordinary exception inside pickle cannot be told from a failure to pickle.
            assert isinstance(future.exception(), TimeoutError) or np.array_equal(
                future.result(), data
            )
        number = next(numbers)
        assert thread(lambda: executor.submit(*call, number).result()).join(PATIENCE) == number
        assert executor.submit(*call, -number).result(PATIENCE) == -number

    futures, numbers, data = [], itertools.count(1), PAYLOADS[payload](0)
    call = ("get", None) if handle is Worker else (operator.pos,)
    with Worker(dict) if handle is Worker else Pool(1) as executor:
        interrupt_everywhere(action, check, kind)


def test_interrupt_at_any_point_of_sending_a_function_leaves_its_globals_right(library):
    def check():
        module.RATE += 1
        assert pool.submit(module.task).result(PATIENCE) == ("loaded", module.RATE)

    source = """
        MODEL, RATE = None, 0
        def load():
            global MODEL
            MODEL = "loaded"
        def task(): return MODEL, RATE
    """
    module = library(source, importable=False)
    with Pool(1, initializer=module.load) as pool:
        interrupt_everywhere(lambda: pool.submit(module.task).result(), check)


@linux
@cases(
    "start",
    [lambda: async_call(int), lambda: Worker(int), lambda: Pool(1).submit(int)],
    ids=["async_call", "Worker", "Pool"],
)
def test_interrupt_at_any_point_of_a_start_leaves_no_child_and_no_zombie(start):
    def all_gone():
        if left := set(children()) - before:
            gc.collect()  # A cycle may hold a dropped handle.
        return not left

    before = set(children())
    gc.freeze()  # So that each collection is quick.
    try:
        interrupt_everywhere(start, lambda: eventually(all_gone))
    finally:
        gc.unfreeze()
    assert thread(async_call, abs, -1).join(PATIENCE) == 1


@linux
@cases("kind", ["KeyboardInterrupt", "TimeoutError", "BrokenPipeError", "BlockingIOError"])
def test_storm_of_signals_reaches_the_caller_and_spares_a_second_thread(scripts, kind):
    source = f"""
        import random, threading, numpy
        rng, rung, ignored, done = random.Random(0), [], [], threading.Event()
        arrays = [numpy.full(size, size) for size in (1, 500, 40_000, 140_000)]
        sys.unraisablehook = lambda report: ignored.append(report.exc_value)
        def ring(*_):
            rung.append({kind}("from a handler"))
            raise rung[0]
        def use(rng):
            array = rng.choice(arrays)
            match rng.randrange(3):
                case 0: back = worker.call("get", None, array)
                case 1: back = worker.submit("get", None, array).result()
                case 2: back = pool.submit(abs, array).result()
            assert len(back) == back[0] == back[-1] == len(array)
        def use_until_rung():  # In 3.13, an interrupt can escape a loop's own `try`.
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 0.001))
            while not rung:
                use(rng)
        def bystander(rng=random.Random(1)):
            while not done.wait(rng.choice([0, 0.002])):
                use(rng)
        signal.signal(signal.SIGALRM, ring)
        with taskproc.Worker(dict) as worker, taskproc.Pool(2) as pool:
            for _ in range(30):
                use(rng)
            second = taskproc.PropagatingThread(target=bystander, daemon=True)
            second.start()
            for _ in range(1000):
                try:
                    use_until_rung()
                except {kind} as error:
                    assert [error] == rung
                else:
                    assert rung[0] in ignored, "the error was swallowed"
                rung.clear(), ignored.clear()
            done.set()
            second.join()
        print("ok")
    """
    assert scripts.run(source) == "ok"


def test_reply_left_by_an_interrupted_call_is_not_taken_for_the_next():
    def action():
        futures.append(worker.submit("get", None, "first"))
        futures[-1].result()

    def check():
        assert worker.submit("get", None, "second").result(PATIENCE) == "second"
        while futures:
            assert futures.pop().result(PATIENCE) == "first"

    futures = []
    with Worker(dict) as worker:
        interrupt_everywhere(action, check)


@posix
def test_signal_handler_may_close_a_worker_that_is_being_called(scripts):
    source = """
        for n in range(10):
            worker = taskproc.Worker(list)
            worker.wait_ready()
            signal.signal(signal.SIGALRM, lambda *_: (worker.close(), 1 / 0))
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                while True:
                    worker.call(len)
            except ZeroDivisionError:
                worker.close()
        print("ok")
    """
    assert scripts.run(source) == "ok"


@posix
def test_interrupt_at_any_point_of_a_call_to_the_top_spares_the_worker():
    def call():
        with contextlib.suppress(ProcConnectionDied):  # The child's call was refused.
            worker.call(lambda _: exec_in_main_proc(abs, -1))

    with Worker(dict) as worker:
        interrupt_everywhere(call, lambda: worker.submit("get", 0).result(PATIENCE / 4))


def test_signal_handler_may_call_a_worker_at_any_point_of_a_submit(monkeypatch):
    def handle_at_moment(_frame, event, _arg):
        if event == "call" and next(entries) == moment:
            answers.append(worker.submit("get", 1, 2).result(PATIENCE / 4))

    answers = []
    with Worker(dict) as worker:
        for moment in itertools.count():
            monkeypatch.setenv("MOMENT", str(moment))  # So that the call goes by the queue.
            entries = itertools.count()
            sys.setprofile(handle_at_moment)
            future = worker.submit("get", 1)
            sys.setprofile(None)
            future.result(PATIENCE)
            if next(entries) <= moment:
                break
    assert answers == [2] * moment and moment > 10


@posix
def test_fork_while_a_worker_starts_holds_up_nothing(scripts):
    source = """
        import multiprocessing
        for _ in range(15):
            with taskproc.Pool(2) as pool:
                futures = [pool.submit(abs, -1) for _ in range(2)]
                with multiprocessing.get_context("fork").Pool(4):
                    assert [future.result(30) for future in futures] == [1, 1]
    """
    assert scripts.run(source, "-Wignore") == ""


@cases("feed", ["list(pool.imap(nap, itertools.count()))", "while True: pool.submit(nap).result()"])
def test_daemon_thread_that_feeds_a_pool_does_not_hold_up_our_exit(scripts, feed):
    source = f"""
        import itertools, threading
        pool, nap = taskproc.Pool(2), lambda *_: time.sleep(0.02)
        def feed():
            {feed}
        threading.excepthook = lambda _: None
        threading.Thread(target=feed, daemon=True).start()
        pool.submit(lambda: (time.sleep(0.5), print("owed")))
    """
    assert scripts.run(source) == "owed"


def test_workers_and_background_tasks_finish_their_calls_at_exit(scripts):
    source = """
        save = lambda _, text: (time.sleep(1.2), os.write(1, text))
        worker, task = taskproc.Worker(dict), taskproc.BackgroundTask(int, [], save)
        task.start(), task.put(b"task ")
        worker.submit(save, b"call ").add_done_callback(lambda _: worker.submit(save, b"callback "))
        endless = taskproc.stream(iter, lambda: time.sleep(600), 0)
        stuck = taskproc.Worker(time.sleep, 600)
    """
    assert sorted(scripts.run(source).split()) == ["call", "callback", "task"]


@linux
def test_what_a_timeout_kills_leaves_no_zombie_to_a_containers_first_process(scripts):
    source = """
        import ctypes, subprocess
        ctypes.CDLL(None).prctl(36, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # Orphans come to us.
        ours = subprocess.Popen(["sh", "-c", "exit 7"])
        with taskproc.Pool(1, task_timeout=1) as pool:
            pid = pool.submit(os.spawnlp, os.P_NOWAIT, "sleep", "sleep", "600").result()
            pool.submit(time.sleep, 600).exception()
        while os.path.exists(f"/proc/{pid}"):
            time.sleep(0.01)
        print(ours.wait())
    """
    assert scripts.run(source) == "7"


def test_stack_right_after_the_start_does_no_harm():
    for _ in range(5):
        with ExecingProcess(abs, [-1]) as process:
            process.stack()
            assert process.result() == 1


# ---- Hosts and vendoring

EXERCISE = """
import numpy
class Point: pass
def work(array):
    with taskproc.Pool(1) as inner:
        return Point(), inner.submit(numpy.negative, array).result(), taskproc.is_main_proc()
point, array, is_main = taskproc.async_call(work, numpy.ones(100_000))
assert type(point) is Point and array.sum() == -100_000 and not is_main
with taskproc.Pool(1) as pool:
    assert type(pool.submit(os._exit, 1).exception()) is taskproc.ProcDied
    assert pool.submit(taskproc.exec_in_main_proc, os.getpid).result() == os.getpid()
    error = pool.submit(taskproc.async_call, os._exit, 1).exception()
    assert type(error) is taskproc.ProcDied
with taskproc.ExecingProcess(time.sleep, [600]) as process:
    process.cancel(600)
with taskproc.AsyncTask(lambda task: None) as task:
    try:
        while True:
            task.put(bytes(100_000))
    except taskproc.ProcConnectionDied:
        pass
with open(DONE, "w"):
    pass
"""

HOSTS = {
    "SIGCHLD ignored": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "SIGINT ignored": "signal.signal(signal.SIGINT, signal.SIG_IGN)",
    "signals blocked": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "SIGPIPE at its default": "signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
    "default socket timeout": "import socket; socket.setdefaulttimeout(1e-6)",
    "deleted folder": "os.mkdir('x'); os.chdir('x'); os.rmdir('../x')",
    "closed streams": "import numpy; os.closerange(0, 3)",
    "no streams": "sys.stdin = sys.stdout = sys.stderr = None",
    "file deleted": "os.remove('taskproc.py')",
    "no memfd or pidfd in os": "[vars(os).pop(n, 0) for n in ('memfd_create', 'pidfd_open')]",
    "high descriptors": "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (4096, 4096))\n"
    "[os.dup(0) for _ in range(1100)]",
}


def exercise(scripts, prelude, *flags, **options):
    done = scripts.folder / "done"
    scripts.run(f"DONE = {str(done)!r}\n{prelude}\n{EXERCISE}", *flags, **options)
    return done.exists()


@posix
@cases("host", HOSTS)
def test_works_in_an_unusual_host(scripts, host):
    assert exercise(scripts, HOSTS[host])


@linux
def test_works_without_epoll(scripts):
    assert exercise(scripts, "", env=scripts.host("import select; del select.epoll"))


@linux
def test_fork_works_where_only_an_existing_group_can_own_a_descriptor(scripts):
    gvisor = """
        import fcntl, os, time
        def strict(fd, command, argument=0, real=fcntl.fcntl):
            if command == fcntl.F_SETOWN:
                os.kill(argument, 0)
            return real(fd, command, argument)
        fcntl.fcntl = strict
        os.register_at_fork(after_in_child=lambda: time.sleep(0.1))  # The parent wins the race.
    """
    source = """
        import ctypes
        print(taskproc.async_call(abs, -1, fork=True), flush=True)
        grip = lambda: (print(os.getpid(), flush=True), ctypes.PyDLL(None).sleep(600))
        taskproc.async_call(grip, fork=True)
    """
    parent = scripts.start(source, env=scripts.host(gvisor))
    assert parent.stdout.readline() == "1\n", parent.stderr.read()
    child = int(parent.stdout.readline())
    parent.kill()
    wait_gone(child)


@requires("gevent")
@cases("order", ["patch(); import taskproc", "import taskproc; patch()"])
def test_gevent_is_refused_at_once_by_name(scripts, order):
    source = f"""
        from gevent.monkey import patch_all as patch
        {order}
        for use in "async_call(int)", "Worker(int)", "Pool(1).submit(int).result()":
            try:
                eval("taskproc." + use)
            except RuntimeError as error:
                print("gevent" in str(error))
    """
    assert scripts.run("", command=["-c", textwrap.dedent(source)]).split() == ["True"] * 3


@cases("flags", ["-OO", "-I", "-X dev -W error"])
def test_child_gets_our_interpreter_flags_and_we_cause_no_warning(scripts, flags):
    prelude = """
flags = lambda: (tuple(sys.flags), set(sys.warnoptions), sys._xoptions)
if taskproc.async_call(flags) != flags():
    sys.exit("flags differ")
if os.name == "posix":
    with taskproc.Worker(int):
        taskproc.async_call(int, fork=True)
"""
    runner = (
        "import pathlib, sys; sys.path.insert(0, '.'); exec(pathlib.Path('main.py').read_text())"
    )
    assert exercise(scripts, prelude, *flags.split(), command=["-c", runner])


@linux
def test_works_for_a_user_who_is_not_root_in_a_read_only_folder(scripts):
    # Dropping every capability leaves root's id, so that this Python stays readable.
    prelude = """
import ctypes, numpy, resource
libc = ctypes.CDLL(None)
libc.prctl(28, 3, 0, 0, 0)  # PR_SET_SECUREBITS: root's id brings no privilege, after exec either.
assert libc.capset((ctypes.c_int * 2)(0x20080522, 0), (ctypes.c_int * 6)()) == 0
open(DONE, "w").close(), os.chmod(".", 0o555)
assert not os.access(".", os.W_OK, effective_ids=True)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
store = taskproc.SharedArrays({"n": 1})
assert taskproc.async_call(lambda: taskproc.SharedArrays.attach(store.key).read()) == {"n": 1}
with taskproc.AsyncTask(lambda task: [task.put(numpy.ones(30_000)) for _ in range(200)]) as task:
    task.join(1)  # More descriptors are in flight than the limit allows.
    assert sum(task.get()[0] for _ in range(200)) == 200
"""
    assert exercise(scripts, prelude)


BY_PATH = """
import importlib.util
spec = importlib.util.spec_from_file_location({!r}, "vendor/taskproc.py")
taskproc = importlib.util.module_from_spec(spec)
spec.loader.exec_module(taskproc)
"""
VENDORED = {
    "renamed": ("procs.py", "import procs as taskproc"),
    "in a package": ("pack/sub/tp.py", "import pack.sub.tp as taskproc"),
    "odd letters": ("a b é 界/tp.py", "sys.path.append('a b é 界'); import tp as taskproc"),
    "by path": ("vendor/taskproc.py", BY_PATH.format("unlisted")),
    "by path, with a dotted name": ("vendor/taskproc.py", BY_PATH.format("no.such.package")),
    "by path, under the other copy's name": ("vendor/taskproc.py", BY_PATH.format("taskproc")),
}


@cases("how", VENDORED)
def test_vendored_copy_works_beside_another(scripts, how):
    path, load = VENDORED[how]
    scripts.write(path, Path(taskproc.__file__).read_text("utf-8"))
    prelude = f"""
other = taskproc.Worker(list)
{load}
copies = lambda: [name for name, m in list(sys.modules.items()) if "async_call" in vars(m)]
assert taskproc.async_call(copies) == [taskproc.async_call.__module__] and other.call(len) == 0
"""
    assert exercise(scripts, prelude)


def test_works_from_a_zipapp(scripts):
    source = (
        f"import os, time, taskproc\nassert '.pyz' in taskproc.__file__\nDONE = 'done'{EXERCISE}"
    )
    shutil.move(scripts.folder / "taskproc.py", scripts.write("app/__main__.py", source).parent)
    zipapp.create_archive(scripts.folder / "app")
    assert exercise(scripts, "", command=["app.pyz"])


@cases("command", [["-"], ["-c", "exec(input())"]])
def test_works_without_a_script(scripts, command):
    line = "import taskproc; x = 21; print(taskproc.async_call(lambda: 2 * x))"
    assert scripts.run("", command=command, input=line) == "42"


def test_files_beside_us_or_in_the_working_folder_shadow_nothing(scripts):
    for name in "pickle", "queue", "socket", "struct", "select", "threading", "weakref":
        scripts.write(f"trap/{name}.py", "raise SystemExit('shadowed')")
    shutil.copy(scripts.folder / "taskproc.py", scripts.folder / "trap/tp.py")
    source = """
        import ctypes, subprocess
        sys.path.insert(0, os.path.abspath("trap"))
        os.chdir("trap")
        import tp
        print(tp.async_call(lambda: 42))
    """
    assert scripts.run(source) == "42"


# ==== Calls =======================================================================================


@with_fallbacks
@cases("fork", [False, pytest.param(True, marks=posix)])
def test_task_messages_come_before_its_exception(fork):
    task = AsyncTask(lambda task: (task.put(task.get() + 1), fail(KeyError())), fork=fork)
    with pytest.raises(TimeoutError):
        task.get(0.01)
    task.put(1)
    task.join()
    assert task.get() == 2
    with pytest.raises(KeyError):
        task.get()
    with pytest.raises(ProcConnectionDied) as caught:
        task.conn.recv()
    assert type(caught.value.__cause__) is KeyError


@posix
def test_fork_leaves_a_waiting_reader_alone():
    with AsyncTask(lambda task: task.put(task.get())) as task:
        reader = thread(task.get)
        eventually(lambda: task.conn._wire.waiting)
        async_call(int, fork=True)
        task.put("intact")
        assert reader.join() == "intact"


def test_call_during_an_import_may_return_that_modules_classes(scripts):
    source = (
        "import taskproc\nclass C: ...\nmade = taskproc.is_main_proc() and taskproc.async_call(C)"
    )
    scripts.write("importing.py", source)
    assert scripts.run("import importing; print(type(importing.made).__name__)") == "C"


def test_get_raises_an_exception_that_is_falsy():
    class Problems(Exception):
        def __len__(self):
            return 0

    with AsyncTask(lambda task: fail(Problems())) as task, pytest.raises(Problems):
        task.get()


def test_get_from_a_task_that_ended_well_raises_connection_died():
    with AsyncTask(lambda task: 5) as task, pytest.raises(ProcConnectionDied):
        task.get()
    assert task.result() == 5


def test_unread_messages_survive_a_task_that_ends_with_input_unread(pipe):
    with AsyncTask(lambda task: (pipe[1].recv(), [task.put(n) for n in range(50)])) as task:
        task.put("never read")
        pipe[0].send("go")
    assert [task.get() for _ in range(50)] == list(range(50))


@linux
def test_some_process_holds_a_tasks_socket_while_its_child_starts(portable, scripts):
    """macOS flushes a socket whose only reference is in a message."""
    path = scripts.host("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)")["PYTHONPATH"]
    with AsyncTask(
        lambda task: os.fstat(task.conn.fileno()).st_ino, env_update={"PYTHONPATH": path}
    ) as task:
        eventually(lambda: state_of(task.pid) == "T")
        held = {stat.st_ino for _, stat in open_files() + open_files(task.pid)}
        os.kill(task.pid, signal.SIGCONT)
    assert task.result() in held


def test_coroutine_targets_run_to_their_end():
    async def double(*args):
        await asyncio.sleep(0)
        return 2 * args[-1] if args[-1] else fail(KeyError("awaited"))

    assert async_call(double, 1) == 2 and async_call(lambda: double(2)) == 4
    with (
        AsyncTask(lambda task: double(task.get())) as task,
        BackgroundTask(int, (), double) as steps,
    ):
        task.put(3), steps.put(4)
    assert (task.result(), list(steps)) == (6, [8])
    with Pool(1) as pool:
        for results in (
            pool.map(double, [1, 2]),
            pool.map(double, [1, 2], chunksize=2),
            pool.imap(double, [1, 2]),
        ):
            assert list(results) == [2, 4]
        with pytest.raises(KeyError, match="awaited"):
            pool.submit(double, 0).result()


def test_cancel_and_timeout_end_a_waiting_coroutine(pipe):
    async def sleep_forever():
        while True:
            await asyncio.sleep(0.05)

    async def wait():
        try:
            pipe[1].send("waiting")
            await sleep_forever()
        finally:
            pipe[1].send("cleaned up")

    with ExecingProcess(wait) as process:
        assert pipe[0].recv(PATIENCE / 4) == "waiting"
        process.cancel(PATIENCE)
    assert pipe[0].recv(0) == "cleaned up"
    with pytest.raises(ProcTimeout):
        async_call(sleep_forever, timeout=0.5)


def where():
    return os.getpid(), threading.get_ident(), taskproc.is_main_proc()


@cases("fork", [False, pytest.param(True, marks=posix)])
def test_exec_in_main_proc_runs_in_the_blocked_thread_from_any_depth_and_thread(fork):
    def grandchild():
        return thread(exec_in_main_proc, where).join(), taskproc.is_main_proc()

    assert async_call(async_call, grandchild, fork=fork) == (where(), False)
    assert exec_in_main_proc(where) == where()
    with pytest.raises(KeyError):
        async_call(exec_in_main_proc, fail, KeyError(), fork=fork)


@cases("size", [0, 4 * MIB])
def test_call_to_main_in_the_middle_of_another_is_served(size):
    """A signal handler or a finalizer that logs makes such a call."""

    def task():
        answers = []

        def intrude(frame, event, _):
            if event == "call" and frame.f_code.co_name in ("send", "await_frame"):
                answers.append(exec_in_main_proc(abs, -1))

        sys.setprofile(intrude)
        try:
            return exec_in_main_proc(echo, bytes(size)), answers
        finally:
            sys.setprofile(None)

    assert async_call(task, timeout=PATIENCE) == (bytes(size), [1, 1, 1])


def test_call_to_main_from_pickling_anothers_argument_runs_in_the_blocked_thread():
    class Asking:
        def __reduce__(self):
            return int, (exec_in_main_proc(threading.get_ident),)

    assert async_call(lambda: exec_in_main_proc(echo, Asking())) == threading.get_ident()


@posix
def test_fork_in_the_middle_of_a_call_to_main_calls_in_the_blocked_thread():
    def task():
        def intrude(frame, event, _):
            if event == "call" and frame.f_code.co_name == "await_frame" and not answers:
                sys.setprofile(None)
                answers.append(async_call(ask_parent_for_its_thread, fork=True))

        def ask_parent_for_its_thread():
            return taskproc._ask_parent(threading.get_ident)

        answers = []
        sys.setprofile(intrude)
        exec_in_main_proc(int)
        return answers == [threading.get_ident()]

    assert async_call(task, timeout=PATIENCE)


def test_calls_to_main_wait_neither_for_the_parent_nor_for_each_other():
    barrier = threading.Barrier(3)
    meet = taskproc.runs_in_main_proc(lambda: barrier.wait(PATIENCE))
    with ExecingProcess(lambda: [t.join() for t in [thread(meet), thread(meet)]]) as process:
        mine = barrier.wait(PATIENCE)
    assert {mine, *process.result()} == {0, 1, 2}


@posix
def test_plain_fork_of_a_child_says_that_it_cannot_call_the_top():
    def task():
        if not os.fork():
            with contextlib.suppress(ProcConnectionDied):
                os._exit(exec_in_main_proc(int))
            os._exit(7)
        return os.waitstatus_to_exitcode(os.wait()[1])

    assert async_call(task, env_update={"PYTHONWARNINGS": "ignore"}) == 7


def test_many_calls_to_main_open_few_sockets():
    """On Windows each would take two TCP ports, which stay taken for minutes."""

    def task():
        opened = []
        sys.addaudithook(lambda event, _: event == "socket.__new__" and opened.append(event))
        return [exec_in_main_proc(abs, -n) for n in range(200)], len(opened)

    results, sockets = async_call(task)
    assert results == list(range(200)) and sockets < 20


def test_function_that_runs_in_main_can_be_stored():
    assert loads(dumps(taskproc.runs_in_main_proc(lambda: 5)))() == 5


def test_function_from_main_uses_the_real_globals_there(scripts):
    source = """
        import threading
        seen, total, lock = [], 0, threading.Lock()
        def record(x):
            global total
            total += x
            seen.append(x)
        @taskproc.runs_in_main_proc
        def guarded(x, *, times):
            with lock:
                record(x * times)
        def work():
            taskproc.exec_in_main_proc(record, 1)
            guarded(2, times=2)
        taskproc.async_call(work)
        taskproc.async_call(taskproc.async_call, work)
        print(seen, total)
    """
    assert scripts.run(source) == "[1, 4, 1, 4] 10"


LOGGING = """
import logging, threading
records, log = [], logging.getLogger("app.part")
class Keep(logging.Handler):
    def emit(self, record):
        time.sleep(0.02)  # A result that did not wait for its records would overtake them.
        records.append((record.name, record.levelname, record.process, self.format(record)))
logging.getLogger().addHandler(Keep())
"""


@cases(
    "run",
    [
        "taskproc.async_call(task)",
        "taskproc.async_call(taskproc.async_call, task)",
        "taskproc.Pool(1).submit(task).result()",
        "taskproc.Worker(int).call(task)",
        pytest.param("taskproc.async_call(task, fork=True)", marks=posix),
    ],
)
def test_forwarded_records_arrive_once_at_our_levels_and_before_the_result(scripts, run):
    source = f"""
logging.getLogger("app").setLevel(logging.DEBUG)
logging.getLogger("app.noisy").setLevel(logging.ERROR)
taskproc.forward_logs()
taskproc.forward_logs()
def task(*_):
    log.debug("%d%% done", 50)
    logging.getLogger("app.noisy").warning("dropped")
    logging.info("dropped")
    logging.warning("100% of the root")
    return os.getpid()
pid = {run}
expected = [("app.part", "DEBUG", pid, "50% done"), ("root", "WARNING", pid, "100% of the root")]
assert records == expected, records
print(len(records))
"""
    assert scripts.run(LOGGING + source) == "2"


def test_forwarded_record_keeps_its_traceback_and_arguments_that_cannot_travel(scripts):
    source = """
taskproc.forward_logs()
def task():
    try:
        {}["port"]
    except KeyError:
        log.exception("holding %s", threading.Lock(), extra={"guard": threading.Lock()})
    helper = threading.Thread(target=log.error, args=["last words"])
    helper.start()
    helper.join()
    os._exit(1)
with taskproc.Pool(1) as pool:
    pool.submit(task).exception()
    print(*(record[-1] for record in records), sep="\\n")
"""
    expected = r"(?s)holding <unlocked.*\nTraceback.*in task.*\nKeyError: 'port'\nlast words"
    assert re.fullmatch(expected, scripts.run(LOGGING + source))


def test_forwarded_records_reach_caplog(scripts):
    source = """
        import logging, taskproc
        def test_logs(caplog):
            taskproc.forward_logs()
            with caplog.at_level(logging.INFO, "app"):
                taskproc.async_call(logging.getLogger("app").info, "step %d", 1)
            assert caplog.record_tuples == [("app", logging.INFO, "step 1")]
    """
    assert "1 passed" in run_pytest(scripts, source)


def test_children_started_before_forward_logs_neither_forward_nor_import_logging(scripts):
    source = """
with taskproc.Worker(int) as worker:
    print(worker.call(lambda _: "logging" in sys.modules))
    taskproc.forward_logs()
    worker.call(lambda _: (log.addHandler(logging.NullHandler()), log.error("kept there")))
print(records)
"""
    assert scripts.run(LOGGING + source).split() == ["False", "[]"]


def test_name_that_the_target_could_take_too_is_refused():
    def greet(name="nobody"):
        return name

    for start in async_call, ExecingProcess, Worker, taskproc.stream:
        with pytest.raises(TypeError, match=r"parameter `name`.*partial"):
            start(greet, name="Ada")
    assert async_call(greet, "Ada", name="child") == "Ada"
    assert async_call(functools.partial(greet, name="Ada"), name="child") == "Ada"


def test_forwarded_record_looks_like_one_of_our_own(scripts):
    source = """
        import logging, threading, traceback
        records, make = [], logging.getLogRecordFactory()
        def with_place(*args):
            record = make(*args)
            record.place = record.funcName
            return record
        logging.setLogRecordFactory(with_place)
        logging.addLevelName(5, "TRACE")
        logging.basicConfig(level=logging.NOTSET, handlers=[handler := logging.Handler()])
        handler.emit = records.append
        def look(record):
            _, error, frames = record.exc_info or [None] * 3
            trace = error and (repr(error), repr(error.__cause__), traceback.extract_tb(frames))
            members = [each.__traceback__.tb_lineno for each in getattr(error, "exceptions", ())]
            return members, record.msg, record.args, record.levelname, record.place, trace
        def task():
            logging.log(5, "%d of %s", 1, "two")
            logging.info({"event": "saved", "rows": [3]})
            logging.info("%(a)s", {"a": 1})
            try:
                raise ValueError("bad") from KeyError("key")
            except ValueError as error:
                logging.exception("failed")
                logging.error("all failed", exc_info=ExceptionGroup("group", [error]))
        taskproc.forward_logs()
        task(), taskproc.async_call(task), taskproc.async_call(taskproc.async_call, task)
        assert list(map(look, records)) == list(map(look, records[:5])) * 3
        taskproc.async_call(lambda: logging.info({"rows": 3, "guard": threading.Lock()}))
        print(len({record.processName for record in records}), records[-1].msg["rows"])
    """
    assert scripts.run(source) == "4 3"


@cases("is_imported", [True, False])
@cases("setting", ["", "log.propagate = False"])
def test_module_that_sets_up_its_logger_at_import_logs_as_in_the_plain_loop(
    scripts, setting, is_imported
):
    module = f"""
        import logging, sys
        class Printer(logging.Handler):
            def emit(self, record): print("own", record.msg)
        log = logging.getLogger("part")
        log.addHandler(Printer()), log.setLevel(logging.INFO)
        log.addFilter(lambda record: setattr(record, "msg", record.msg + "!") or True)
        {setting}
    """
    scripts.write("part.py", module)
    source = f"""
        import logging
        logging.basicConfig(stream=sys.stdout, format="root %(message)s")
        if {is_imported}:
            import part
            part.log.setLevel(logging.DEBUG)
        def task():
            log = __import__("part").log
            log.debug("debug"), log.info("info")
        taskproc.forward_logs()
        taskproc.async_call(task) if sys.argv[1:] else task()
    """
    plain, forwarded = (scripts.run(source, command=["main.py", *args]) for args in ([], ["child"]))
    assert sorted(forwarded.splitlines()) == sorted(plain.splitlines()) and "own info" in plain


def test_forwarded_record_whose_one_argument_is_a_mapping_reads_as_our_own(scripts):
    source = """
import collections, types
def task():
    for kind in collections.UserDict, collections.ChainMap, types.MappingProxyType:
        log.error("depth %(depth)d", kind({"depth": 3}))
        log.error("options %s", kind({"depth": 3}))
taskproc.forward_logs()
task()
taskproc.async_call(task)
texts = [record[-1] for record in records]
assert texts[:6] == texts[6:], texts
print(texts[6])
"""
    assert scripts.run(LOGGING + source) == "depth 3"


@linux
def test_threads_that_have_logged_and_ended_hold_no_descriptors(scripts):
    source = """
        import logging, threading
        COUNT, texts = 60, []
        class Gather(logging.Handler):
            def handle(self, record):
                texts.append(record.msg)
                time.sleep(0.02)  # So that many records are under way at once.
        def burst():
            threads = [threading.Thread(target=logging.error, args=["x"]) for _ in range(COUNT)]
            [each.start() for each in threads], [each.join() for each in threads]
        descriptors = lambda: len(os.listdir("/proc/self/fd"))
        logging.root.addHandler(Gather())
        taskproc.forward_logs()
        with taskproc.Pool(1) as pool:
            pool.wait_ready()
            before, deadline = descriptors(), time.monotonic() + 30
            pool.submit(burst).result()
            while descriptors() > before + 20:
                assert time.monotonic() < deadline, descriptors() - before
                time.sleep(0.01)
        print(len(texts))
    """
    assert scripts.run(source) == "60"


@posix
def test_more_threads_than_descriptors_may_log_at_once(scripts):
    source = """
        import logging, resource, threading
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        class Gather(logging.Handler):
            def emit(self, record):
                texts.append(record.msg)
                time.sleep(0.002)  # So that the others would all be under way.
        def burst():
            wait = threading.Barrier(100).wait
            log = lambda: (wait(), logging.error("x"))
            threads = [threading.Thread(target=log) for _ in range(100)]
            [each.start() for each in threads], [each.join() for each in threads]
        texts = []
        logging.root.addHandler(Gather())
        taskproc.forward_logs()
        taskproc.async_call(burst)
        print(len(texts))
    """
    assert scripts.run(source) == "100"


def test_child_may_log_while_another_of_its_records_waits_for_that(scripts):
    source = """
        import logging, threading
        class Gather(logging.Handler):
            def handle(self, record):
                if record.msg == "first":
                    arrived.set(), second.wait()
                texts.append(record.msg)
                second.set()
        @taskproc.runs_in_main_proc
        def await_first():
            arrived.wait()
        def log_twice():
            first = threading.Thread(target=logging.error, args=["first"])
            first.start()
            await_first()
            logging.error("second")
            first.join()
        texts, arrived, second = [], threading.Event(), threading.Event()
        logging.root.addHandler(Gather())
        taskproc.forward_logs()
        with taskproc.Pool(1) as pool:
            pool.submit(log_twice).result()
        print(*texts)
    """
    assert scripts.run(source) == "second first"


def test_forwarded_record_may_hold_deeply_nested_exception_groups(scripts):
    source = """
        import logging
        class Depth(logging.Handler):
            def emit(self, record):
                error, depth = record.exc_info[1], 0
                while isinstance(error, ExceptionGroup):
                    error, depth = error.exceptions[0], depth + 1
                print(depth, repr(error))
        def nest(depth):  # Each group has the next as its member and as its context: 2**30 paths.
            if not depth:
                raise KeyError("root")
            try:
                nest(depth - 1)
            except Exception as error:
                raise ExceptionGroup("level", [error])
        def task():
            try:
                nest(30)
            except ExceptionGroup:
                logging.exception("failed")
        logging.root.addHandler(Depth())
        taskproc.forward_logs()
        taskproc.async_call(task, timeout=60)
    """
    assert scripts.run(source) == "30 KeyError('root')"


# ==== Workers: Worker =============================================================================


class Counter:
    def __init__(self, start=0, announce=None):
        self.value, self.log, self.announce = start, [], announce

    def add(self, amount, *, times=1):
        self.value += amount * times
        return self.value

    def close(self):
        if self.announce:
            self.announce.send(self.value)


@with_fallbacks
@cases("in_process", [False, True])
def test_worker_keeps_its_object_and_closes_it_after_the_submitted_calls(pipe, in_process):
    with Worker(Counter, 10, pipe[1], in_process=in_process) as worker:
        assert worker.proxy.add(1, times=2) == 12 and worker.call("add", 1) == 13
        worker.proxy.log.append("x")
        assert worker.call(lambda counter, n: counter.log * n, 2) == ["x", "x"]
        for error, match, attempt in [
            (AttributeError, "missing", worker.proxy.missing),
            (TypeError, "not a method", worker.proxy.value),
            (TypeError, "worker.call", lambda: bool(worker.proxy.value)),
            (AttributeError, "worker.call", lambda: setattr(worker.proxy, "value", 1)),
            (pickle.PicklingError, "belongs to", lambda: dumps(worker.proxy)),
            (TypeError, "unsupported", worker.submit("add", None).result),
        ]:
            with pytest.raises(error, match=match):
                attempt()
        assert not taskproc.is_shared(worker.proxy.log)
        assert worker.is_alive() and (worker.pid == os.getpid()) == in_process
        futures = [worker.submit("add", 1) for _ in range(50)]
    assert [future.result() for future in futures] == list(range(14, 64))
    assert pipe[0].recv() == 63 and not pipe[0].poll() and "ended" in repr(worker)
    with pytest.raises(RuntimeError, match="shut down"):
        worker.call("add", 1)


@cases("in_process", [False, True])
@cases("first_use", [Worker.wait_ready, Worker.close, lambda worker: worker.call(echo)])
def test_factorys_error_is_raised_once(capfd, in_process, first_use):
    with Worker(fail, KeyError("factory"), in_process=in_process) as worker:
        with pytest.raises(KeyError, match="factory"):
            first_use(worker)
        assert not worker.is_alive()
    del worker
    gc.collect()
    assert capfd.readouterr().err == ""


def test_error_in_the_objects_close_is_raised():
    worker = Worker(lambda: types.SimpleNamespace(close=lambda: fail(KeyError("closing"))))
    with pytest.raises(KeyError, match="closing"):
        worker.close()


def test_constructor_and_submit_do_not_wait_and_copy_their_arguments(pipe):
    buffer = np.ones(MIB)
    with Worker(lambda data: pipe[1].recv(), bytes(8 * MIB)) as worker:
        future, cancelled = worker.submit(lambda _, a: a.sum(), buffer), worker.submit(fail)
        buffer.fill(0)
        with pytest.raises(TimeoutError):
            worker.wait_ready(0.01)
        assert cancelled.cancel()
        pipe[0].send("go")
        assert future.result() == MIB


def test_calls_from_many_threads_run_one_at_a_time_and_in_order():
    def use():
        future = worker.submit("add", 1)
        return worker.proxy.add(1) > future.result(0)

    with Worker(Counter) as worker:
        users = [thread(lambda: all(use() for _ in range(300))) for _ in range(4)]
        assert all(user.join() for user in users) and worker.proxy.add(0) == 2400


@posix
def test_ctrl_c_in_a_waiting_caller_leaves_the_worker_usable(pipe):
    with Worker(Counter) as worker:
        with interrupted(pipe[0].poll):
            worker.call(lambda _: (pipe[1].send("running"), pipe[1].recv()))
        pipe[0].send("go")
        assert worker.proxy.add(2) == 2


def test_timeout_counts_from_when_the_call_starts_to_run():
    with Worker(lambda: time.sleep(1.2), timeout=1) as worker:
        assert worker.call(echo) is None


@posix
@cases("kind", [Worker, Pool])
def test_busy_parent_causes_no_timeout(pipe, kind):
    def task(*_):
        pipe[1].send("running")
        time.sleep(0.1)
        return bytes(8 * MIB)

    with one_child(kind, timeout=1) as handle:
        future = handle.submit(task)
        pipe[0].recv()
        ctypes.PyDLL(None).usleep(1_300_000)  # No thread of ours runs until the time is up.
        assert len(future.result()) == 8 * MIB and handle.submit(lambda *_: 1).result() == 1


@linux
@cases(
    "call",
    [
        "taskproc.async_call(task, timeout=1.5)",
        "taskproc.Worker(int, timeout=1.5).call(task)",
        "taskproc.Pool(1, task_timeout=1.5).submit(task).result()",
    ],
)
def test_stopped_parent_causes_no_timeout(scripts, call):
    source = f"""
        def task(*_):
            os.kill(os.getppid(), signal.SIGSTOP)
            return bytes(4_000_000)
        print(len({call}))
    """
    parent = scripts.start(source)
    eventually(lambda: state_of(parent.pid) == "T")
    time.sleep(1.6)
    parent.send_signal(signal.SIGCONT)
    assert parent.communicate(timeout=PATIENCE) == ("4000000\n", "")


@cases("kind", [Worker, Pool])
def test_timeout_covers_neither_loading_the_task_nor_pickling_its_result(library, kind):
    module = library("""
        import taskproc, time
        time.sleep(0 if taskproc.is_main_proc() else 0.7)
        class Bulky:
            def __reduce__(self):
                time.sleep(0.7)
                return str, ("arrived",)
        def make(*_): return Bulky()
    """)
    with one_child(kind, timeout=0.5) as handle:
        assert handle.submit(module.make).result() == "arrived"
        with pytest.raises(ProcTimeout):
            handle.submit(lambda *_: hang()).result()


@cases("first", [Worker.call, lambda worker, func: worker.submit(func).result()])
def test_calls_after_a_workers_timeout_say_that_it_timed_out(first):
    with Worker(int, timeout=0.2) as worker:
        with pytest.raises(ProcTimeout):
            first(worker, lambda _: hang())
        for later in worker.call, lambda func: worker.submit(func).result():
            with pytest.raises(ProcDied, match="timeout") as caught:
                later(echo)
            assert "SIGKILL" not in str(caught.value)


@cases("kind", [Worker, Pool])
def test_future_ends_though_nobody_waits_for_it(kind):
    with one_child(kind, timeout=0.5) as handle:
        handle.submit(lambda *_: None).result()
        eventually((quick := handle.submit(lambda *_: 1)).done)
        eventually((stuck := handle.submit(lambda *_: hang())).done)
        assert (quick.result(0), type(stuck.exception(0))) == (1, ProcTimeout)


@cases("pause", [0, 0.03], ids=["quick", "slow"])
def test_each_result_is_unpickled_once(library, pause):
    source = f"""
        import time
        LOADED = []
        def load(number):
            LOADED.append(number)
            time.sleep({pause} if number % 5 == 4 else 0)
            return number
        class Result:
            def __init__(self, *args): self.number = args[-1]
            def __reduce__(self): return load, (self.number,)
    """
    module = library(source)
    make = module.Result
    with Worker(dict) as worker, Pool(1) as pool:
        found = [worker.call(make, n) for n in range(10)]
        found += [worker.submit(make, n).result() for n in range(10, 20)]
        found += [pool.submit(make, n).result() for n in range(20, 30)]
        found += [*pool.map(make, range(30, 35)), *pool.imap(make, range(35, 40))]
        found += worker.stream(lambda _: map(make, range(40, 45)))
    found.append(async_call(make, 45))
    assert found == sorted(module.LOADED) == list(range(46))


@linux
@cases("handle", ["Worker(int)", "Pool(1)"])
@cases("make", ["bytes", "numpy.zeros"])
@with_gil
def test_reply_too_large_for_our_memory_costs_one_future(scripts, handle, make):
    source = f"""
        import numpy, pathlib, resource
        size = (300 << 20) // memoryview({make}(1)).nbytes
        with taskproc.{handle} as handle:
            handle.submit(lambda *_: numpy.ones(200_000)).result()
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
            used = pages * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), resource.RLIM_INFINITY))
            large = handle.submit(lambda *_: {make}(size))
            small = handle.submit(lambda *_: "fine")
            print(isinstance(large.exception(), MemoryError | OSError), small.result())
    """
    assert scripts.run(source) == "True fine"


@cases("where", ["callback", "unpickling", "env_update"])
def test_users_code_that_is_stuck_in_one_handle_delays_no_other(pipe, where):
    def stick(*_):
        pipe[1].send("stuck")
        pipe[1].recv()

    class Sticky:
        def __reduce__(self):
            return stick, ()

    with Pool(1, env_update=stick if where == "env_update" else None) as pool:
        submitter = thread(pool.submit, Sticky if where == "unpickling" else int)
        adder = thread(
            lambda: where == "callback" and pool.submit(time.sleep, 0.1).add_done_callback(stick)
        )
        pipe[0].recv()
        try:
            with Worker(Counter, timeout=0.5) as worker:
                assert worker.submit(echo).result(PATIENCE).value == 0
                assert type(worker.submit(lambda _: hang()).exception(PATIENCE)) is ProcTimeout
        finally:
            pipe[0].send("go on")
        submitter.join().result(), adder.join()


@posix
@cases("kind", [Worker, Pool])
def test_cancelled_future_lets_go_of_its_arguments_at_once(pipe, kind):
    ours, theirs = Pipe()
    with ours, one_child(kind) as handle:
        handle.submit(lambda *_: pipe[1].recv())
        try:
            with theirs:
                future = handle.submit(print, theirs)
            assert future.cancel()
            with pytest.raises(ProcConnectionDied):
                ours.recv(PATIENCE / 4)
        finally:
            pipe[0].send("go")


@linux
@cases("kind", [Worker, Pool])
def test_cancelled_futures_hold_no_memory(pipe, kind):
    with one_child(kind) as handle:
        handle.submit(lambda *_: pipe[1].recv())
        before = held_bytes()
        futures = [handle.submit(print, np.full(5 * MIB, n, "u1")) for n in range(30)]
        try:
            assert all(future.cancel() for future in futures)
            with within(0):
                eventually(lambda: held_bytes() - before < 50 * MIB)
        finally:
            pipe[0].send("go")


@linux
def test_idle_workers_hold_one_thread_and_five_descriptors_each_and_use_no_cpu():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def switches():
        with contextlib.suppress(OSError):  # A thread may end meanwhile.
            texts = [(path / "status").read_text() for path in sorted(threads() - others)]
            return re.findall("ctxt_switches.*", "".join(texts))

    others, descriptors = threads(), len(open_files())
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker(list)) for _ in range(100)]
        assert [future.result() for future in [w.submit(len) for w in workers]] == [0] * 100
        eventually(lambda: len(threads() - others) <= 100)
        assert len(open_files()) - descriptors <= 5 * 100 + 5
        eventually(lambda: switches() == (time.sleep(0.3), switches())[1])
        for worker in workers:
            worker.close(wait=False)
    eventually(lambda: threads() <= others)


@linux
def test_reply_does_not_wake_every_calling_thread():
    with Worker(list) as worker:
        worker.wait_ready()
        assert sleeps_per_turn(lambda: worker.call("copy")) < 32


@cases("in_process", [False, True])
def test_async_methods_share_one_event_loop(in_process):
    class Client:
        async def connect(self):
            self.loop, self.reply = (
                asyncio.get_running_loop(),
                asyncio.create_task(asyncio.sleep(0.01, "pong")),
            )

        async def fetch(self):
            return await self.reply, self.loop is asyncio.get_running_loop()

    with Worker(Client, in_process=in_process) as worker:
        assert worker.proxy.connect() is None
        assert worker.submit(Client.fetch).result() == ("pong", True)


def test_cancelled_worker_closes_its_object(pipe, long_grace):
    with pytest.raises(KeyError), Worker(Counter, 5, pipe[1]) as worker:
        running, queued = worker.submit(lambda counter: hang(counter.announce)), worker.submit(echo)
        pipe[0].recv()
        raise KeyError
    assert pipe[0].recv(PATIENCE) == 5
    assert queued.cancelled() and type(running.exception()) is ProcDied


def test_cancelled_worker_frees_the_methods_locals_before_it_closes_its_object(pipe, long_grace):
    class Mapped:
        def __init__(self, announce):
            self.announce, self.memory = announce, memoryview(bytearray(8))

        def work(self):
            _exported = pickle.PickleBuffer(self.memory)
            hang(self.announce)

        def close(self):
            self.memory.release()  # BufferError, while the export lives.
            self.announce.send("closed")

    with pytest.raises(KeyError), Worker(Mapped, pipe[1]) as worker:
        running = worker.submit("work")
        pipe[0].recv()
        raise KeyError
    assert pipe[0].recv(0) == "closed" and "in work" in running.exception().stack


@with_fallbacks
def test_worker_killed_while_idle_raises_proc_died():
    with Worker(Counter) as worker:
        worker.wait_ready()
        kill(worker.pid)
        with pytest.raises(ProcDied):
            worker.proxy.add(1)


def test_calling_back_into_the_same_worker_raises():
    again = taskproc.runs_in_main_proc(lambda: worker.call(echo))
    with Worker(int) as worker:
        for call in worker.call, lambda func: worker.submit(func).result():
            with pytest.raises(RuntimeError, match="this very call"):
                call(lambda _: again())
        assert worker.call(lambda _: exec_in_main_proc(where)) == where()


@cases("make", [lambda: Worker(int), lambda: Pool(1)])
def test_handle_dropped_in_a_cycle_finishes_its_work_and_ends(make):
    handle = make()
    handle.cycle, future = handle, handle.submit(lambda *_: os.getpid())
    del handle
    gc.collect()
    wait_gone(future.result(PATIENCE))


@linux
def test_idle_worker_uses_no_cpu_and_many_calls_no_memory():
    def switches():
        paths = [*Path(f"/proc/{worker.pid}/task").iterdir(), f"/proc/self/task/{helper.native_id}"]
        return [re.findall("ctxt_switches.*", Path(path, "status").read_text()) for path in paths]

    def growth(count):
        before = memory("VmRSS") + memory("VmRSS", worker.pid)
        assert not any(worker.call(len) for _ in range(count))
        return memory("VmRSS") + memory("VmRSS", worker.pid) - before

    with Worker(list) as worker:
        growth(2000)
        gc.collect()
        blocks = sys.getallocatedblocks()
        # A process as large as this one may take a step of that size once. A leak goes on.
        assert growth(30_000) < MIB or growth(30_000) < MIB
        gc.collect()
        assert sys.getallocatedblocks() - blocks < 15_000  # A step down would hide it above.
        (helper,) = [t for t in threading.enumerate() if t.name.startswith("taskproc")]
        eventually(lambda: switches() == (time.sleep(0.3), switches())[1])


def test_gymnasium_environments_in_workers_match_one_process():
    gymnasium = pytest.importorskip("gymnasium")

    def trajectories(in_process):
        workers = [Worker(gymnasium.make, "CartPole-v1", in_process=in_process) for _ in range(3)]
        steps = [[w.submit("reset", seed=seed) for seed, w in enumerate(workers)]]
        steps += [[worker.submit("step", n % 2) for worker in workers] for n in range(15)]
        for wait in False, True:
            for worker in workers:
                worker.close(wait)
        return [[future.result()[0].tolist() for future in step] for step in steps]

    assert trajectories(False) == trajectories(True)


def test_dead_worker_keeps_no_arguments_of_the_calls_that_it_refuses():
    def refused():
        payload = Counter()
        with pytest.raises(ProcDied):
            worker.call(echo, payload)
        return weakref.ref(payload)

    with Worker(dict) as worker:
        kill(worker.pid)
        refs = [refused() for _ in range(10)]
        gc.collect()
        assert sum(ref() is not None for ref in refs) <= 2


def test_bare_objects_and_redefined_classes_are_freed_and_those_in_use_stay(scripts):
    source = """
        import gc, tracemalloc, weakref
        refs, kept = [], object()
        with taskproc.Worker(list, [kept]) as worker:
            for _ in range(5):
                class Trial: pass
                worker.call("append", Trial())
                refs.append(weakref.ref(Trial))
            tracemalloc.start()
            for _ in range(20):
                worker.call(lambda _, markers: None, [object() for _ in range(500)])
            gc.collect()
            print(tracemalloc.get_traced_memory()[0] < 500_000, sum(bool(ref()) for ref in refs))
            back = worker.call("copy")
        print(back[0] is kept, type(back[1]).__name__, type(back[-1]) is Trial)
    """
    assert scripts.run(source).split() == ["True", "1", "True", "Trial", "True"]


def test_numpys_numbers_keep_their_types_as_a_methods_arguments():
    numbers = np.True_, np.int32(1), np.int64(2**62), np.float32(0.1), np.float64(0.1)
    with Worker(list) as worker:
        for number in numbers * 2:
            worker.proxy.append(number)
        assert repr(worker.call(lambda items: [(type(n), n) for n in items])) == repr(
            [(type(n), n) for n in numbers * 2]
        )


# ==== Workers: BackgroundTask =====================================================================


def test_frames_from_one_reused_buffer_give_the_right_results():
    frame = np.empty((1080, 1920, 3), "u1")
    with BackgroundTask(int, [1], lambda step, image: image + step, max_pending=2) as task:
        for index in range(25):
            frame.fill(index)
            task.put(frame)
    assert [(image.min(), image.max()) for image in list(task)] == [(n, n) for n in range(1, 26)]
    with pytest.raises(queue.Empty):
        task.get()


def test_put_waits_only_while_max_pending_inputs_are_unprocessed(pipe):
    with BackgroundTask(echo, [pipe[1]], lambda conn: conn.recv(), max_pending=2) as task:
        task.put(), task.put()
        third = thread(task.put)
        third.join(0.1)
        assert third.is_alive()
        for get in task.get_nowait, lambda: task.get(timeout=0.01):
            with pytest.raises(queue.Empty):
                get()
        for value in None, 1, 2:
            pipe[0].send(value)
        third.join()
    assert list(task) == [None, 1, 2]


@cases("process_fn", [lambda _, x: 6 // x, lambda _, x: 6 // x if x else os._exit(1)])
def test_failure_ends_the_task_and_comes_after_the_earlier_results(pipe, process_fn):
    task = BackgroundTask(pipe[1].recv, (), process_fn)
    task.start()
    for x in 1, 2, 0, 3:
        task.put(x)
    pipe[0].send("go")
    for use in task.join, task.stop, lambda: task.put(1):
        with pytest.raises((ZeroDivisionError, ProcDied)):
            use()
    assert (task.get(), task.get()) == (6, 3)
    with pytest.raises((ZeroDivisionError, ProcDied)):
        task.get()


def test_death_between_inputs_is_raised_on_leaving_with():
    with pytest.raises(ProcDied), BackgroundTask(int, (), lambda _: os.getpid()) as task:
        task.put()
        kill(task.get())
        eventually(lambda: "failed" in repr(task))


def test_exec_empty_runs_while_no_input_comes():
    def process(calls, *args):
        calls.append(args)
        return args[0] if args else "third idle call" if calls.count(()) == 3 else None

    task = BackgroundTask(list, (), process)
    task.start(exec_empty=True)
    with task:
        assert task.get() == "third idle call"
        task.put("input")
        assert task.get() == "input"


def test_cancel_drops_the_queued_input(pipe):
    with BackgroundTask(echo, [pipe[1]], hang) as task:
        task.put(), task.put()
        pipe[0].recv()
        task.cancel()
        task.join()
    assert list(task) == [] and not pipe[0].poll()


def test_bad_input_to_workers_raises():
    for error, match, attempt in [
        (ValueError, "max_workers", lambda: Pool(0)),
        (TypeError, "max_workers", lambda: Pool(1.5)),
        (ValueError, "task_timeout", lambda: Pool(task_timeout=-1)),
        (ValueError, "max_tasks_per_child", lambda: Pool(max_tasks_per_child=0)),
        (TypeError, "initializer", lambda: Pool(initializer=1)),
        (pickle.PicklingError, "lock", lambda: Pool(initializer=echo, initargs=[A_LOCK])),
        (ValueError, "chunksize", lambda: Pool().map(abs, [], chunksize=0)),
        (ValueError, "belong", lambda: Pool().abort(cf.Future())),
        (cf.BrokenExecutor, "strings", Pool(env_update=lambda i: {"GPU": i}).submit(int).result),
        (ValueError, "timeout", lambda: Worker(int, timeout=-1)),
        (pickle.PicklingError, "lock", lambda: Worker(echo, A_LOCK)),
        (ValueError, "max_pending", lambda: BackgroundTask(int, (), echo, max_pending=0)),
        (RuntimeError, "start", BackgroundTask(int, (), echo).put),
        (KeyError, "init", BackgroundTask(fail, [KeyError("init")], echo).__enter__().get),
    ]:
        with pytest.raises(error, match=match):
            attempt()


# ==== Workers: Pool ===============================================================================


# ---- Failures


@with_fallbacks
def test_each_failure_in_a_sweep_costs_only_its_own_future(pipe):
    with Pool(2, task_timeout=3) as pool:
        good = [pool.submit(pow, n, 2) for n in range(5)]
        aborted = pool.submit(hang, pipe[1])
        bad = [
            (pool.submit(hang), ProcTimeout, "(?s)'hang'.*in hang"),
            (pool.submit(segfault), ProcDied, "(?s)'segfault'.*in segfault"),
            (pool.submit(fail, KeyError("trial")), KeyError, "trial"),
            (pool.submit(sys.exit, 3), ProcDied, "status 3"),
            (pool.submit(echo, A_LOCK), pickle.PicklingError, "lock"),
            (pool.submit(threading.Lock), pickle.PicklingError, "lock"),
            (pool.submit(echo, Unloadable()), LookupError, "cannot load"),
            (pool.submit(Unloadable), LookupError, "cannot load"),
            (aborted, cf.CancelledError, None),
        ]
        good += [pool.submit(pow, n, 2) for n in range(5, 10)]
        pid = pipe[0].recv()
        assert pool.abort(aborted)
        wait_gone(pid)
        assert [future.result() for future in good] == [n * n for n in range(10)]
        for future, error, match in bad:
            with pytest.raises(error, match=match):
                future.result()
        assert not pool.abort(good[0])


@with_fallbacks
@cases("when", ["dead", "dying", pytest.param("stopped", marks=linux)])
def test_idle_workers_death_fails_no_future(when):
    with Pool(1) as pool:
        pid = pool.submit(os.getpid).result()
        stop(pid) if when == "stopped" else kill(pid)
        if when == "dead" or WINDOWS:
            wait_gone(pid)
        future = pool.submit(np.sum, np.ones(MIB))
        if when == "stopped":
            kill(pid)
        assert future.result() == MIB


@linux
def test_task_is_passed_on_through_several_dead_workers(pipe):
    with Pool(3) as pool:
        held, pids = [], []
        for _ in range(3):
            held.append(pool.submit(lambda: (pipe[1].send(os.getpid()), pipe[1].recv())))
            pids.append(pipe[0].recv())
        for _ in held:
            pipe[0].send("go")
        cf.wait(held)
        list(map(stop, pids))
        future = pool.submit(abs, -1)
        for pid in pids:
            kill(pid)
            eventually(lambda pid=pid: state_of(pid) is None)
        assert future.result() == 1


@linux
def test_stopped_worker_holds_up_only_its_own_task():
    with Pool(2) as pool:
        stop(pid := pool.submit(os.getpid).result())
        held = pool.submit(len, bytes(8 * MIB))
        assert list(pool.map(abs, range(100))) == list(range(100)) and not held.done()
        os.kill(pid, signal.SIGCONT)
        assert held.result() == 8 * MIB
        stop(pid)


@cases("initializer", [lambda: fail(KeyError("no model")), lambda: kill(os.getpid())])
def test_failing_initializer_breaks_the_pool_and_is_not_retried(pipe, initializer):
    with Pool(1, initializer=lambda: (pipe[1].send("tried"), initializer())) as pool:
        error = pool.submit(int).exception()
        assert isinstance(error, cf.BrokenExecutor)
        assert type(error.__cause__) in (KeyError, ProcDied)
        with pytest.raises(cf.BrokenExecutor):
            pool.submit(int)
    assert pipe[0].recv() == "tried" and not pipe[0].poll()


def test_broken_pools_error_is_the_standard_librarys():
    with Pool(1, initializer=fail, initargs=[KeyError()]) as pool:
        for use in pool.submit(int).result, lambda: pool.submit(int):
            with pytest.raises(BrokenProcessPool):
                use()


def test_worker_that_cannot_be_started_costs_one_future(monkeypatch):
    with Pool(1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(subprocess.Popen, "__init__", lambda *_, **__: fail(BlockingIOError()))
            assert type(pool.submit(int).exception()) is BlockingIOError
        assert pool.submit(int).result() == 0


@posix
def test_workers_that_are_always_killed_while_starting_cost_one_future(scripts):
    scripts.write("sitecustomize.py", "import os; os.kill(os.getpid(), 9)")
    with Pool(1, env_update={"PYTHONPATH": str(scripts.folder)}) as pool:
        with pytest.raises(ProcDied, match="SIGKILL while starting"):
            pool.submit(int).result()
        assert "running" in repr(pool)


@linux
@with_gil
def test_worker_at_its_limit_of_descriptors_or_memory_reports_that(scripts):
    source = """
        import resource
        def use_files():
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            sys.kept = []
            while True:
                sys.kept.append(os.dup(0))
        def use_memory():
            resource.setrlimit(resource.RLIMIT_AS, (256 << 20,) * 2)
            sys.kept = None
            while True:
                sys.kept = sys.kept, bytes(100)
        for task in use_files, use_memory:
            with taskproc.Pool(1) as pool:
                print(type(pool.submit(task).exception()).__name__)
    """
    assert scripts.run(source).split() == ["OSError", "MemoryError"]


@linux
@with_gil
def test_memory_error_is_reported_though_no_room_is_left_for_a_frame(scripts):
    source = """
        import resource
        def use_memory():
            kept, places = [None] * 300_000, iter(list(range(300_000)))
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            sizes = [5000, *range(1000, 0, -8)] * 2
            resource.setrlimit(resource.RLIMIT_AS, (used, used))
            for size in sizes:
                try:
                    for place in places:
                        kept[place] = bytes(size)
                except MemoryError:
                    pass
            return bytes(10**8)
        with taskproc.Pool(1) as pool:
            print(type(pool.submit(use_memory).exception()).__name__)
    """
    assert scripts.run(source).split() == ["MemoryError"]


@posix
def test_sigint_to_a_worker_that_is_starting_does_not_break_the_pool(pipe):
    with Pool(1, initializer=lambda: (pipe[1].send(os.getpid()), pipe[1].recv())) as pool:
        future = pool.submit(abs, -1)
        os.kill(pipe[0].recv(PATIENCE), signal.SIGINT)
        pipe[0].recv(PATIENCE)
        pipe[0].send("go")
        assert future.result(PATIENCE) == 1


# ---- Starting and ending workers


def test_worker_that_has_done_its_share_lets_go_of_its_last_result(pipe):
    def linger():
        threading.Thread(target=pipe[1].recv).start()
        return Loader()

    with Pool(1, max_tasks_per_child=1) as pool:
        result = weakref.ref(pool.submit(linger).result())
        try:
            eventually(lambda: result() is None)
        finally:
            pipe[0].send("end")


def test_thread_caps_never_raise_the_users_own_limit(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    with Pool(1, env_update={"OMP_NUM_THREADS": "1"}) as pool:
        assert pool.submit(os.getenv, "OPENBLAS_NUM_THREADS").result() == "1"


@cases("name", ["NUMBA_NUM_THREADS", "POLARS_MAX_THREADS"])
def test_numbas_and_polars_threads_are_capped_unless_they_are_set(monkeypatch, name):
    monkeypatch.delenv(name, raising=False)
    for env, expected in ({}, "1"), ({name: "7"}, "7"):
        with Pool(1000, env_update=env) as pool:
            assert pool.submit(os.getenv, name).result() == expected


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


V1, V2 = "5:memory:/other\n4:cpu,cpuacct:/jobs/one\n", "0::/jobs/one\n"
QUOTAS = {
    "v1 in a container": (V1, v1_quota("cpu", 300000), 3),
    "v1 nested": (V1, v1_quota("cpu", -1) | v1_quota("cpu/jobs/one", 250000), 3),
    "v1 unlimited": (V1, v1_quota("cpu", -1), 64),
    "v2 in a container": ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
    "v2 nested": (V2, {"jobs/cpu.max": "max 100000\n", "jobs/one/cpu.max": "400000 100000\n"}, 4),
    "v2 tighter above": (
        V2,
        {"jobs/cpu.max": "100000 50000\n", "jobs/one/cpu.max": "800000 100000\n"},
        2,
    ),
    "garbled": ("nonsense\n", {"cpu.max": "\n"}, 64),
}


@linux
@cases("layout", QUOTAS)
def test_default_pool_size_follows_the_cgroup_quota(scripts, layout):
    groups, quotas, expected = QUOTAS[layout]
    for name, text in {"self": groups, **quotas}.items():
        scripts.write(f"cgroup/{name}", text)
    source = """
        import builtins
        def redirected(path, *args, real=open, **options):
            path = str(path).replace("/proc/self/cgroup", "cgroup/self")
            path = path.replace("cpu,cpuacct", "cpu")
            return real(path.replace("/sys/fs/cgroup", "cgroup"), *args, **options)
        builtins.open, os.cpu_count = redirected, lambda: 64
        os.sched_getaffinity = lambda _: set(range(64))
        print(taskproc.Pool()._max_workers)  # Dask reads this attribute.
    """
    assert scripts.run(source) == str(expected)


def test_workers_start_on_demand_with_their_index_and_share_of_threads(pipe, monkeypatch):
    def probe(conn):
        conn.send(tuple(map(os.getenv, ["GPU", "OMP_NUM_THREADS", "MKL_NUM_THREADS"])))
        hang()

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    with Pool(1000, env_update=lambda index: {"GPU": str(index)}) as pool:
        assert "0/1000" in repr(pool)
        futures = []
        for index in "01":
            futures.append(pool.submit(probe, pipe[1]))
            assert pipe[0].recv() == (index, "1", "7")
        assert "2/1000" in repr(pool) and all(map(pool.abort, futures))


def test_pool_at_the_depth_limit_raises_at_once(monkeypatch):
    monkeypatch.setattr(taskproc, "_depth", 16)
    with pytest.raises(RecursionError, match="imported"):
        Pool(1)


def test_max_tasks_per_child_replaces_workers():
    with Pool(1, max_tasks_per_child=2) as pool:
        pids = [pool.submit(os.getpid).result() for _ in range(5)]
    assert list(collections.Counter(pids).values()) == [2, 2, 1]


@linux
@with_gil
def test_pool_of_a_billion_workers_costs_nothing(scripts):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20))
        with taskproc.Pool(10**9) as pool:
            print(pool.submit(abs, -1).result(), *pool.map(abs, [-2, -3]))
    """
    assert scripts.run(source) == "1 2 3"


def test_submit_does_not_wait_while_a_worker_starts(monkeypatch):
    def slow_start(*args, real=subprocess.Popen.__init__, **options):
        starting.set()
        in_time.append(submitted.wait(PATIENCE / 4))
        real(*args, **options)

    starting, submitted, in_time = threading.Event(), threading.Event(), []
    monkeypatch.setattr(subprocess.Popen, "__init__", slow_start)
    with Pool(2) as pool:
        futures = [pool.submit(abs, 0)]
        assert starting.wait(PATIENCE)
        futures += [pool.submit(abs, -n) for n in range(1, 5)]
        submitted.set()
    assert [future.result() for future in futures] == list(range(5)) and all(in_time)


def test_pool_obeys_pythons_cpu_count_and_takes_any_timeout(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "7")
    with Pool(task_timeout=10**400) as pool:
        assert (pool._max_workers, pool.submit(abs, -1).result(10**400)) == (7, 1)


def test_workers_threads_are_waited_for_but_hold_up_no_replacement(pipe, tmp_path, monkeypatch):
    def save_later():
        threading.Thread(target=lambda: (tmp_path / pipe[1].recv()).touch()).start()

    monkeypatch.setattr(taskproc, "_THREAD_GRACE", 0.05)
    with Pool(1, max_tasks_per_child=1) as pool:
        pool.submit(save_later)
        assert pool.submit(abs, -1).result(PATIENCE) == 1
        pipe[0].send("saved")
    assert (tmp_path / "saved").exists()


def test_wait_ready_starts_every_worker_or_raises_what_broke_the_pool(pipe, tmp_path):
    with Pool(3, initializer=lambda: (tmp_path / str(os.getpid())).touch()) as pool:
        pool.wait_ready()
        assert len(os.listdir(tmp_path)) == 3
    with pytest.raises(RuntimeError, match="shut down"):
        pool.wait_ready()
    with Pool(1, initializer=lambda: 1 / pipe[1].recv()) as pool:
        with pytest.raises(TimeoutError):
            pool.wait_ready(0.01)
        pipe[0].send(0)
        with pytest.raises(BrokenProcessPool, match="ZeroDivisionError"):
            pool.wait_ready()


def test_initializer_that_wait_ready_gave_up_on_does_not_hold_up_the_pools_end():
    with pytest.raises(TimeoutError), Pool(1, initializer=hang) as pool:
        pool.wait_ready(0.5)


# ---- What submit and map copy and return


@cases("options", [{}, {"chunksize": 3}, {"buffersize": 2}, {"chunksize": 2, "buffersize": 1}])
def test_map_gives_results_in_order_and_raises_in_place(options):
    with Pool(2) as pool:
        assert list(pool.map(pow, range(10), [2] * 8, **options)) == [n * n for n in range(8)]
        results = pool.map(lambda x: 1 // x, [1] * 6 + [0], **options)
        assert [next(results) for _ in range(6)] == [1] * 6
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_map_submits_eagerly_unless_buffered_and_its_timeout_only_stops_waiting(pipe):
    with Pool(1, initializer=pipe[1].recv) as pool:
        eager, buffered = iter(range(9)), iter(range(9))
        pool.map(abs, eager), pool.map(abs, buffered, buffersize=2)
        assert (next(eager, None), next(buffered)) == (None, 2)
        results = pool.map(hang, [None] * 5, timeout=0.05)
        with pytest.raises(TimeoutError):
            next(results)
        pipe[0].send("the tasks that would hang were cancelled")


def submit_each(pool, func, items):
    futures = [pool.submit(func, item) for item in items]
    return (future.result() for future in futures)


@cases("run", [Pool.map, submit_each])
@cases("size", [2, MIB // 2])
def test_each_task_gets_its_own_copy_of_the_globals_as_they_were_at_the_call(
    library, pipe, run, size
):
    source = """
        def task(step):
            TABLE[-1] += step
            LOG.append(step)
            return TABLE[-1], len(LOG)
    """
    module = library(source, importable=False)
    module.TABLE, module.LOG = np.zeros(size), []
    with Pool(1, initializer=pipe[1].recv) as pool:
        first = run(pool, module.task, [1, 2, 3])
        module.TABLE[-1] = 10
        second = run(pool, module.task, [1, 2])
        module.TABLE[-1], module.LOG = 20, ["too late"]
        pipe[0].send("go")
        assert [*first, *second] == [(1, 1), (2, 1), (3, 1), (11, 1), (12, 1)]


@cases("run", [Pool.map, submit_each])
def test_items_are_copied_as_they_are_drawn_and_keep_their_identity_with_the_function(run):
    def refilled(buffer):
        for n in range(4):
            buffer.fill(n)
            yield buffer

    nodes, table = [Counter(), Counter()], np.ones(MIB // 4)
    with Pool(1) as pool:
        assert list(run(pool, np.min, refilled(np.empty(MIB // 4)))) == [0, 1, 2, 3]
        assert list(run(pool, lambda node: nodes.index(node), nodes[::-1])) == [1, 0]
        assert list(run(pool, lambda item: item is table, [table, table.copy()])) == [True, False]


def test_crash_in_a_map_comes_at_its_items_place():
    with Pool(2) as pool:
        results = pool.map(lambda n: n if n != 70 else os._exit(1), range(100))
        assert list(itertools.islice(results, 70)) == list(range(70))
        with pytest.raises(ProcDied):
            next(results)


@cases("options", [{}, {"chunksize": 4}, {"buffersize": 2}])
def test_map_pickles_its_function_once(options):
    offset = Counted()
    with Pool(2) as pool:
        assert list(pool.map(lambda n: n + offset, range(20), **options)) == list(range(20))
    assert offset.times == 1


@linux
@cases("run", [Pool.map, submit_each])
@cases(
    "make", [lambda size: np.ones(size, "u1"), lambda size: b"\1" * size], ids=["array", "bytes"]
)
def test_queued_tasks_share_one_stored_copy_of_a_large_global(library, pipe, run, make):
    module = library("def task(index): return TABLE[index]", importable=False)
    module.TABLE = make(size := 34 * MIB)  # From this size on, malloc keeps nothing that is freed.
    with Pool(1, initializer=pipe[1].recv) as pool:
        before = held_bytes()
        results = run(pool, module.task, range(10))
        grown = held_bytes() - before
        pipe[0].send("go")
        assert list(results) == [1] * 10
    assert grown < 3.5 * size


# ---- Futures and callbacks


def test_pool_keeps_the_executor_contract(pipe, caplog):
    pool, chained = Pool(1), queue.SimpleQueue()
    assert isinstance(pool, cf.Executor) and pool.submit(dict, fn=1, self=2).result()["self"] == 2
    first, dropped, last = pool.submit(pipe[1].recv), pool.submit(fail), pool.submit(abs, -2)
    first.add_done_callback(lambda _: fail(KeyError("in a callback")))
    first.add_done_callback(lambda _: chained.put(pool.submit(abs, -3)))
    eventually(first.running)
    assert dropped.cancel() and not first.cancel() and not cf.wait([first], 0.01).done
    pipe[0].send(1)
    assert not cf.wait([first, dropped, last]).not_done
    assert {f.result() for f in cf.as_completed([first, last, chained.get()])} == {1, 2, 3}
    assert "in a callback" in caplog.text
    running, pending = pool.submit(pipe[1].recv), pool.submit(fail)
    eventually(running.running)
    pool.shutdown(wait=False, cancel_futures=True)
    assert pending.cancelled() and cf.wait([pending], 0).done
    for use in lambda: pool.submit(int), lambda: pool.map(abs, []):
        with pytest.raises(RuntimeError, match="shut down"):
            use()
    pipe[0].send(4)
    pool.shutdown()
    assert running.result(0) == 4


@cases("end, args", [("cancel", ()), ("set_exception", [KeyError()]), ("set_result", [1])])
def test_wait_that_has_begun_sees_a_future_ended_from_outside(pipe, end, args):
    with Pool(1) as pool:
        running, queued = pool.submit(pipe[1].recv), pool.submit(abs, -1)
        with pytest.raises(TimeoutError):
            queued.result(0.01)
        waiter = thread(cf.wait, [running, queued], PATIENCE, cf.FIRST_COMPLETED)
        eventually(lambda: queued._request.callbacks)
        getattr(queued, end)(*args)
        assert waiter.join() == ({queued}, {running})
        with pytest.raises(cf.InvalidStateError):
            queued.set_result(2)
        pipe[0].send(None)


def test_slow_done_callback_neither_puts_off_a_timeout_nor_causes_one(pipe):
    def slow(_):
        pipe[0].send("the callback has begun")
        wait_gone(pid)
        seen.append("the callback has ended")

    seen, (gate, far_gate) = [], Pipe()
    with gate, far_gate, Pool(3, task_timeout=4) as pool:
        first, large = pool.submit(far_gate.recv), pool.submit(lambda: pipe[1].recv() * MIB)
        stuck = pool.submit(hang, pipe[1])
        first.add_done_callback(slow)
        pid = pipe[0].recv()
        gate.send("go")
        assert type(stuck.exception()) is ProcTimeout and seen
        assert large.result() == "the callback has begun" * MIB


def test_work_that_done_callbacks_submit_is_finished_at_exit(scripts):
    source = """
        pool = taskproc.Pool(1)
        def chain(n):
            if n < 3:
                pool.submit(print, n).add_done_callback(lambda _: chain(n + 1))
        chain(0)
    """
    assert scripts.run(source).split() == ["0", "1", "2"]


def test_done_callback_may_cancel_a_future_that_has_a_callback(pipe):
    seen = []
    with Pool(1, task_timeout=PATIENCE) as pool:
        first, _, last = pool.submit(pipe[1].recv), pool.submit(pipe[1].recv), pool.submit(int)
        first.add_done_callback(lambda _: (last.cancel(), pipe[0].send("go on")))
        last.add_done_callback(seen.append)
        pipe[0].send("go")
    assert seen == [last] and last.cancelled()


def test_done_callback_may_shut_the_pool_down():
    for _ in range(5):  # The callback runs in this thread when the reply is quick.
        with Pool(1) as pool:
            pool.submit(time.sleep, 0).result()
            future = pool.submit(time.sleep, 0.0003)
            future.add_done_callback(lambda _, pool=pool: pool.shutdown())
            assert future.result() is None


def test_leaving_with_on_keyboard_interrupt_cancels_everything(pipe):
    with pytest.raises(Alarm), Pool(1) as pool:
        futures = pool.submit(hang, pipe[1]), pool.submit(int)
        pipe[0].recv()
        raise Alarm
    for future in futures:
        with pytest.raises(cf.CancelledError):
            future.result(0)


def test_fifty_thousand_queued_tasks():
    count = 2000 if WINDOWS else 50_000
    with Pool(2) as pool:
        assert list(pool.map(abs, range(count))) == list(range(count))


@cases("kind", [Worker, Pool])
def test_call_that_has_ended_in_the_queue_is_given_to_no_child(kind, pipe):
    with one_child(kind) as handle:
        handle.submit(lambda *_: pipe[1].recv())
        handle.submit(lambda *_: 1).set_exception(KeyError())
        pipe[0].send("go")
        assert handle.submit(lambda *_: 2).result(PATIENCE) == 2


@cases("error", [asyncio.CancelledError, SystemExit, KeyboardInterrupt])
def test_callback_that_raises_anything_costs_no_other_future(error, pipe, caplog):
    with Pool(1) as pool:
        pool.submit(pipe[1].recv).add_done_callback(lambda _: fail(error()))
        other = pool.submit(abs, -1)
        pipe[0].send("go")
        assert other.result(PATIENCE) == pool.submit(abs, 1).result(PATIENCE)
    assert "exception calling callback" in caplog.text


def test_futures_can_be_awaited_and_a_cancelled_wait_ends_or_drops_the_task(pipe):
    async def main():
        calls = pool.submit(pow, 2, 5), worker.submit(len), local.submit(len)
        assert await asyncio.gather(*calls) == [32, 0, 0]
        with pytest.raises(ZeroDivisionError):
            await pool.submit(divmod, 1, 0)
        running = worker.submit(lambda _: pipe[1].recv())
        for future in pool.submit(hang), worker.submit("append", 1), running:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(future, 0.1)
        pipe[0].send("go")
        return await pool.submit(abs, -1), await running, await worker.submit(len)

    with Pool(1) as pool, Worker(list) as worker, Worker(list, in_process=True) as local:
        assert asyncio.run(main()) == (1, "go", 0)


# ---- With other libraries


def test_pool_works_with_asyncio():
    async def main(pool):
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(pool, lambda n=n: n) for n in range(3)))

    with Pool(2) as pool:
        assert asyncio.run(main(pool)) == [0, 1, 2]


def test_pool_works_with_tqdm(monkeypatch):
    tqdm = pytest.importorskip("tqdm").tqdm
    # Its thread and its lock would count as leaks.
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    tqdm.set_lock(threading.RLock())
    with Pool(2) as pool:
        assert sum(tqdm(pool.map(abs, range(5)), total=5, file=(bar := io.StringIO()))) == 10
    assert "5/5" in bar.getvalue()


def test_pool_serves_the_cells_of_a_notebook(scripts):
    pytest.importorskip("nbclient")
    source = """
        import nbclient, nbformat.v4 as v4
        cells = [
            "import taskproc\\npool = taskproc.Pool(1)\\ndef f(): return 'old'",
            "pool.submit(f).result()",
            "def f(): return 'new'\\npool.submit(f).result()",
            "def g(): raise KeyError('boom')\\npool.submit(g).result()",
            # The kernel relays our children's output from a thread, so the cell waits for that.
            "import sys, threading\\nrelayed = threading.Event()\\nwrite = sys.stdout.write\\n"
            "sys.stdout.write = lambda text: (write(text), relayed.set())\\n"
            "pool.submit(print, 'hello').result()\\nassert relayed.wait(60)",
        ]
        book = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in cells])
        nbclient.NotebookClient(book, allow_errors=True, timeout=90).execute()
        for cell in book.cells[1:]:
            print(cell.outputs)
    """
    out = scripts.start(source).communicate(timeout=2 * PATIENCE)[0].splitlines()[-4:]
    assert "'old'" in out[0] and "'new'" in out[1] and "hello" in out[3]
    assert "def g(): raise KeyError" in out[2]


def test_executor_code_moves_to_dask_and_we_run_inside_it(scripts):
    pytest.importorskip("distributed")
    source = """
        import dask, distributed
        def total(executor):
            return sum(executor.map(lambda x: x * x, range(5)))
        def stuck():
            try:
                taskproc.async_call(time.sleep, 600, timeout=0.5)
            except taskproc.ProcTimeout:
                return taskproc.async_call(lambda: "killed")
        if __name__ == "__main__":
            with taskproc.Pool(2) as pool:
                print(total(pool), *dask.compute(dask.delayed(abs)(-4), scheduler=pool))
            options = dict(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
            with distributed.LocalCluster(**options) as cluster, cluster.get_client() as client:
                print(total(client.get_executor()), client.submit(stuck).result())
    """
    out, errors = scripts.start(source).communicate(timeout=2 * PATIENCE)
    assert out.split() == ["30", "4", "30", "killed"], errors


# ---- Chaos


def chaos_task(number, array, fate):
    if fate == "hang":
        hang()
    return number, -array if fate != "raise" else fail(KeyError(number))


@contextlib.contextmanager
def lingering_forks():
    """Yield a function that forks this process. Each copy stays until three more have been made."""

    def end_oldest():
        kill(pid := pids.pop(0))
        os.waitpid(pid, 0)

    def fork():
        with warnings.catch_warnings(action="ignore"):
            pids.append(os.fork())
        while not pids[-1]:
            signal.pause()
        if len(pids) > 3:
            end_oldest()

    pids = []
    try:
        yield fork, pids
    finally:
        while pids:
            end_oldest()


def run_chaos(pool, numbers, rng, counts, fork, forks):
    """Keep a pool busy while we fork and its workers are killed and stopped. Check each outcome."""

    def check(number, fate, future):
        try:
            got, array = future.result(PATIENCE)
        except (ProcDied, ProcTimeout, cf.CancelledError, KeyError) as error:
            assert not isinstance(error, KeyError) or (fate, error.args) == ("raise", (number,))
            assert not isinstance(error, cf.CancelledError) or future in aborted
            counts[type(error).__name__] += 1
        else:
            assert fate == "return" and got == number and (array == -number).all()
            counts["right"] += 1

    window, aborted, called = collections.deque(), weakref.WeakSet(), []
    for number in numbers:
        fate = rng.choices(["return", "raise", "hang"], [1000, 20, 1])[0]
        array = np.full(rng.choice([1, 1000, 20_000, 200_000]), number)
        window.append((number, fate, pool.submit(chaos_task, number, array, fate)))
        blow = rng.choices(["none", "abort", "SIGKILL", "SIGSTOP", "fork"], [1000, 4, 14, 1, 4])[0]
        if number % 10 == 0:
            window[-1][2].add_done_callback(lambda _: called.append(None))
        if blow == "abort":
            aborted.add(victim := rng.choice(window)[2])
            pool.abort(victim)
        elif blow == "fork":
            fork()
        elif blow != "none" and (pids := [pid for pid in children() if pid not in forks]):
            with contextlib.suppress(OSError):
                pid = rng.choice(pids)
                # No timeout covers a worker that is still starting, so only others are stopped.
                if (
                    blow == "SIGKILL"
                    or "_multiarray_umath" in Path(f"/proc/{pid}/maps").read_text()
                ):
                    os.kill(pid, getattr(signal, blow))
                    counts[blow] += 1
        if len(window) > 20:
            check(*window.popleft())
    for entry in window:
        check(*entry)
    eventually(lambda: len(called) == len(numbers[::10]))


@linux
@pytest.mark.timeout(0)
def test_chaos_ends_every_future_with_the_right_value_or_error():
    tasks, counts = int(os.environ.get("TASKPROC_CHAOS_TASKS", "1500")), collections.Counter()
    before = memory("VmRSS")
    with Pool(3, task_timeout=1) as pool, lingering_forks() as forking:
        run_chaos(pool, range(tasks), random.Random(0), counts, *forking)
    gc.collect()
    print(dict(counts), f"memory grew by {(memory('VmRSS') - before) / MIB:.1f} MiB")
    assert counts["ProcDied"] <= counts["SIGKILL"] >= tasks // 200 and counts["right"] > tasks * 0.8
    assert memory("VmRSS") - before < 32 * MIB


@linux
@pytest.mark.timeout(0)
def test_chaos_in_an_imap_loses_no_result_and_runs_no_item_twice():
    def task(n):
        runs[n] += 1
        sum(range(5000))
        return n if n % 50 else np.full(1 if n % 1000 else 50_000, n)

    count = max(20_000, int(os.environ.get("TASKPROC_CHAOS_TASKS", "0")))
    runs, rng, kills, deaths = shared_zeros(count, int), random.Random(0), 0, 0
    with Pool(3) as pool, lingering_forks() as (fork, forks):
        for n, result in enumerate(pool.imap(task, range(count), return_exceptions=True)):
            if isinstance(result, ProcDied):
                deaths += 1
            else:
                assert np.all(result == n) and runs[n] == 1
            if rng.random() < 0.002 and (pids := [pid for pid in children() if pid not in forks]):
                with contextlib.suppress(OSError):
                    kill(rng.choice(pids))
                    kills += 1
                fork()
    print(f"{kills} kills cost {deaths} of {count} items")
    assert n == count - 1 and runs.max() == 1 and deaths <= kills > 0


# ---- map and imap


@cases("count", [0, 1, 30_000])
def test_imap_gives_every_result_in_order_or_as_it_comes(count):
    expected = [2 * n for n in range(count)]
    with Pool(2) as pool:
        assert list(pool.imap(lambda a, b: a + b, range(count), itertools.count())) == expected
        assert sorted(pool.imap(lambda n: 2 * n, range(count), ordered=False)) == expected


@cases("method", [Pool.map, Pool.imap])
def test_connection_in_a_mapped_function_reaches_every_task(pipe, method):
    with Pool(2, max_tasks_per_child=2) as pool:
        assert list(method(pool, lambda _: pipe[1].writable, range(6))) == [True] * 6


def test_unordered_imap_does_not_wait_for_an_earlier_item(pipe):
    with Pool(2) as pool:
        results = pool.imap(lambda n: n or pipe[1].recv(PATIENCE), range(2), ordered=False)
        assert next(results) == 1
        pipe[0].send("late")
        assert list(results) == ["late"]


@cases("ordered", [True, False])
def test_imap_draws_an_endless_input_in_our_thread_and_stays_near_the_reader(ordered):
    def endless():
        while True:
            drawers.append(threading.get_ident())
            yield 0.001

    drawers = []
    with Pool(2) as pool:
        results = pool.imap(time.sleep, endless(), ordered=ordered)
        leads = [len(drawers) - read for read, _ in zip(range(1000), results, strict=False)]
        results.close()
    assert len(leads) == 1000 and max(leads) < 700 and set(drawers) == {threading.get_ident()}


def test_imap_does_not_hold_results_back_to_fill_a_batch_from_a_slow_input():
    def items():
        yield from range(20_000)
        for n in range(20_000, 20_500):
            time.sleep(0.01)
            slow.append(n)
            yield n

    slow = []
    with Pool(2) as pool:
        assert list(itertools.islice(pool.imap(abs, items()), 20_003)) == list(range(20_003))
    assert len(slow) < 300


@cases(("size", "count"), [(1, 3000), (MIB // 4, 40)])
def test_imap_copies_a_reused_input_buffer_and_a_reused_result_buffer(size, count):
    def frames():
        for n in range(count):
            source.fill(n)
            yield source

    source, target = np.empty(size), np.empty(size)
    with Pool(2) as pool:
        results = list(pool.imap(lambda frame: np.negative(frame, out=target), frames()))
    assert [(array[0], array[-1]) for array in results] == [(-n, -n) for n in range(count)]


def test_imap_copies_a_reused_list_in_both_directions():
    def rows(row):
        for n in range(3000):
            row[:] = [n]
            yield row

    kept = [None]
    with Pool(1) as pool:
        results = pool.imap(lambda row: kept.__setitem__(0, row[0]) or kept, rows([]))
        assert list(results) == [[n] for n in range(3000)]


@linux
@cases("large", ["items", "results"])
def test_imap_bounds_its_window_in_bytes_when_small_things_turn_large(large):
    def make(size):
        return np.ones(size, "u1")

    sizes = [1] * 5000 + [4 * MIB] * 250
    with Pool(1) as pool:
        pids = "self", pool.submit(lambda: np and os.getpid()).result()
        before, peak = sum(map(held_bytes, pids)), 0
        results = (
            pool.imap(len, map(make, sizes))
            if large == "items"
            else map(len, pool.imap(make, sizes))
        )
        for index, (size, result) in enumerate(zip(sizes, results, strict=True)):
            assert result == size
            if size > 1 and index % 5 == 0:
                peak = max(peak, sum(map(held_bytes, pids)))
    assert peak - before < 500 * MIB


def test_imap_times_each_item_and_runs_it_once_when_quick_ones_turn_slow():
    def task(seconds):
        if seconds:
            time.sleep(seconds)
        seen.append(seconds)
        return len(seen)

    seen, items = [], [0] * 5000 + [0.1] * 15 + [0] * 100
    with Pool(1, task_timeout=1) as pool:
        assert list(pool.imap(task, items)) == list(range(1, len(items) + 1))


def test_imap_sends_its_function_once_and_the_next_imap_starts_afresh():
    def task(_):
        seen.append(offset)
        return len(seen)

    seen, offset = [], Counted()
    with Pool(1) as pool:
        for times in 1, 2:
            assert list(pool.imap(task, range(2000))) == list(range(1, 2001))
            assert (offset.times, seen) == (times, [])


def test_interleaved_imaps_keep_their_own_functions():
    with Pool(2) as pool:
        doubles, negatives = (pool.imap(lambda n, by=by: n * by, range(3000)) for by in (2, -1))
        assert list(map(operator.add, doubles, negatives)) == list(range(3000))


@cases(
    ("func", "odd_item", "error"),
    [
        (lambda n: n if n >= 0 else fail(KeyError()), lambda: -1, KeyError),
        (lambda n: n if n >= 0 else threading.Lock(), lambda: -1, pickle.PicklingError),
        (echo, threading.Lock, pickle.PicklingError),
        (echo, lambda: fail(EOFError()), EOFError),
    ],
    ids=["function", "result", "item", "input"],
)
def test_imap_raises_an_exception_at_its_items_place(func, odd_item, error):
    with Pool(2) as pool:
        results = pool.imap(func, (odd_item() if n == 2500 else n for n in range(3000)))
        assert list(itertools.islice(results, 2500)) == list(range(2500))
        with pytest.raises(error):
            next(results)
        assert pool.submit(abs, -1).result() == 1


@cases(("fate", "error"), [(lambda: os._exit(1), ProcDied), (hang, ProcTimeout)])
def test_imap_raises_a_crash_or_timeout_at_its_item_and_runs_no_item_twice(tmp_path, fate, error):
    def task(n):
        with open(tmp_path / f"{os.getpid()}.log", "a") as log:
            print(n, file=log)
        return fate() if n == 400 else n

    results = []
    with Pool(2, task_timeout=1) as pool:
        with pytest.raises(error):
            for result in pool.imap(task, range(600)):
                results.append(result)
        assert pool.submit(abs, -1).result() == 1
    runs = collections.Counter(n for log in tmp_path.iterdir() for n in log.read_text().split())
    assert results == list(range(400)) and set(runs.values()) == {1}


@cases("shape", [echo, str, lambda n: [n]], ids=["number", "text", "list"])
def test_each_failure_in_an_imap_costs_its_own_item_and_names_it(tmp_path, shape):
    fates = {
        300: (KeyError, lambda: fail(KeyError())),
        600: (ProcDied, lambda: os._exit(1)),
        601: (ProcDied, sys.exit),
        900: (ProcTimeout, hang),
        1200: (pickle.PicklingError, threading.Lock),
        1500: (LookupError, Unloadable),
    }
    odd_items = {1800: threading.Lock(), 2100: Unloadable()}

    def task(n):
        with open(tmp_path / f"{os.getpid()}.log", "a") as log:
            print(n, file=log)
        return fates[n][1]() if n in fates else shape(n)

    with Pool(2, task_timeout=2) as pool:
        items = (odd_items.get(n, n) for n in range(2500))
        results = list(pool.imap(task, items, return_exceptions=True))
    errors = {n: result for n, result in enumerate(results) if result != shape(n)}
    expected = {n: kind for n, (kind, _) in fates.items()}
    expected |= {1800: pickle.PicklingError, 2100: LookupError}
    assert {n: type(error) for n, error in errors.items()} == expected and len(results) == 2500
    assert all(f"item {n} " in error.__notes__[-1] for n, error in errors.items())
    runs = [int(n) for log in tmp_path.iterdir() for n in log.read_text().split()]
    assert sorted(runs) == sorted(set(range(2500)) - set(odd_items))


@cases("ordered", [True, False])
def test_imap_goes_on_after_a_caught_error_and_never_takes_one_for_its_end(ordered):
    values, errors = [], []
    with Pool(2) as pool:
        results = pool.imap(lambda n: n if n % 100 else next(iter(())), range(300), ordered=ordered)
        for _ in range(300):
            try:
                values.append(next(results))
            except RuntimeError as error:
                errors.append(type(error.__cause__))
        assert list(results) == []
    assert sorted(values) == [n for n in range(300) if n % 100] and errors == [StopIteration] * 3


@cases("chunksize", [1, 7])
def test_map_yields_every_result_before_a_crash_and_then_is_over(chunksize):
    with Pool(2) as pool:
        results = pool.map(
            lambda n: n if n != 3000 else os._exit(1), range(5000), chunksize=chunksize
        )
        assert list(itertools.islice(results, 3000)) == list(range(3000))
        with pytest.raises(ProcDied, match="item 3000"):
            next(results)
        assert list(results) == []


def test_map_keeps_its_results_for_a_reader_after_shutdown():
    with Pool(2) as pool:
        whole, buffered = pool.map(abs, range(5000)), pool.map(abs, range(9), buffersize=4)
    assert list(whole) == list(range(5000))
    assert list(itertools.islice(buffered, 4)) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="shut down"):
        next(buffered)


def test_shutdown_can_cancel_the_items_of_a_map_that_have_not_begun(pipe):
    with Pool(1) as pool:
        results = pool.map(lambda n: (pipe[1].send(n), pipe[1].recv())[1], range(5))
        pipe[0].recv()
        pool.shutdown(wait=False, cancel_futures=True)
        pipe[0].send("done")
    assert next(results) == "done"
    with pytest.raises(cf.CancelledError):
        next(results)


@cases("size", [1, 100_000])
def test_map_gives_each_chunk_its_own_globals_even_if_its_results_fill_the_journal(size):
    def task(_):
        seen.append(None)
        return len(seen), bytes(size)

    seen = []
    with Pool(1) as pool:
        assert [count for count, _ in pool.map(task, range(50), chunksize=5)] == [
            1,
            2,
            3,
            4,
            5,
        ] * 10


def test_map_renews_every_kind_of_state_for_each_item():
    class Tally:
        total = 0

    def by_attribute(_):
        by_attribute.calls = getattr(by_attribute, "calls", 0) + 1
        return by_attribute.calls

    def by_cell(_):
        nonlocal count
        count += 1
        return count

    def by_class(_):
        Tally.total += 1
        return Tally.total

    count, counter, array, nested = 0, Counter(), np.zeros(1), {"a": [{}]}
    cached = functools.cache(echo)
    with Pool(1) as pool:
        for task in [
            by_attribute,
            by_cell,
            by_class,
            lambda _: counter.add(1),
            lambda _: np.add(array, 1, out=array)[0],
            lambda n: (nested["a"][0].setdefault(n), len(nested["a"][0]))[1],
            lambda n: (cached(n), cached.cache_info().currsize)[1],
        ]:
            assert list(pool.map(task, range(300))) == [1] * 300


@cases("method", [Pool.map, Pool.imap])
def test_item_among_the_functions_globals_is_the_same_object(method):
    things = [Counter(), [1], {"a": 1}, np.ones(2), lambda: 1]
    with Pool(2) as pool:
        places = method(
            pool, lambda item: [thing is item[0] for thing in things], [[thing] for thing in things]
        )
        assert [place.index(True) for place in places] == list(range(5))


@cases("method", [Pool.map, Pool.imap])
def test_items_of_classes_that_the_function_does_not_name_keep_their_classes(method):
    kinds = [dataclasses.make_dataclass(f"Kind{n}", ["value"]) for n in range(3)]
    items = [kinds[n % 3](n) for n in range(60)]
    with Pool(2) as pool:
        assert list(method(pool, copy.copy, items)) == items


def test_map_of_a_function_that_cannot_travel_fails_when_it_is_read():
    lock = threading.Lock()
    with Pool(1) as pool:
        results = pool.map(lambda _: lock.locked(), [1])
        with pytest.raises(pickle.PicklingError, match="'lock'"):
            next(results)


@cases("method", [Pool.map, Pool.imap])
def test_other_worker_takes_the_items_behind_a_long_one(pipe, method):
    def task(n):
        if n == 20_000:  # By now the batches are long, and this one waits for its neighbours.
            return [pipe[0].recv(PATIENCE) for _ in range(2)]
        return pipe[1].send(n) if n in (20_001, 30_000) else None

    with Pool(2) as pool:
        assert sorted(list(method(pool, task, range(31_000)))[20_000]) == [20_001, 30_000]


def test_map_runs_an_item_while_its_input_waits_for_that(pipe):
    def items():
        for n in range(3):
            yield n
            assert pipe[0].recv(PATIENCE) == n

    with Pool(1) as pool:
        assert list(pool.map(pipe[1].send, items())) == [None] * 3


def test_error_of_a_map_that_nobody_reads_is_printed_once(scripts):
    source = "with taskproc.Pool(1) as pool: pool.map(lambda n: 1 / n, [1, 0, 0])"
    errors = scripts.start(source).communicate(timeout=PATIENCE)[1]
    assert errors.count("nobody asked") == 1 and "item 1" in errors and "ZeroDivision" in errors


@linux
def test_imap_holds_no_more_memory_for_ten_times_the_items():
    with Pool(2) as pool:
        sizes = []
        for count in 100_000, 1_000_000:
            results = pool.imap(str, range(count))
            sizes.append(max(memory("VmRSS") for n, _ in enumerate(results) if not n % 10_000))
    assert sizes[1] - sizes[0] < 16 * MIB


@linux
@cases("where", ["closure", "global"])
@with_gil
def test_idle_worker_lets_go_of_a_finished_maps_data(library, where):
    module = library("def task(n): return TABLE[n]", importable=False)
    module.TABLE = table = b"\1" * (100 * MIB)
    with Pool(1) as pool:
        pid = pool.submit(os.getpid).result()
        assert sum(pool.imap(module.task if where == "global" else lambda n: table[n], [0, 1])) == 2
        eventually(lambda: memory("VmRSS", pid) < 60 * MIB)


@posix
def test_ctrl_c_in_a_waiting_reader_loses_no_result(pipe):
    with Pool(1) as pool:
        results = pool.imap(lambda n: n or (pipe[1].send(n), pipe[1].recv())[1], range(3))
        with interrupted(lambda: pipe[0].poll() and main_thread_is_in("_sleep")):
            next(results)
        pipe[0].send("first")
        assert list(results) == ["first", 1, 2]


@posix
@cases("ordered", [True, False])
def test_interrupt_at_any_point_of_an_imap_skips_no_result_silently(ordered):
    def action():
        seen.clear()
        reading.append(pool.imap(abs, range(4), ordered=ordered))
        seen.extend(reading[0])

    def check():
        if reading:
            assert_goes_on_whole_or_raises(reading.pop(), seen, 4)
        assert pool.submit(abs, -1).result(PATIENCE) == 1

    seen, reading = [], collections.deque(maxlen=1)
    with Pool(1) as pool:
        interrupt_everywhere(action, check)


@linux
@with_gil
@cases("pause", [0, 0.1])
def test_result_that_meets_the_memory_limit_costs_at_most_its_own_item(pause):
    def limit_memory():
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + 96 * MIB, -1))

    def task(number):
        runs[number] += 1
        if number != 25:
            return number
        time.sleep(pause)
        return bytes(64 * MIB)  # There is no room for a copy.

    runs = shared_zeros(50, int)
    with Pool(1, initializer=lambda: (runs.sum(), limit_memory())) as pool:
        found = list(pool.imap(task, range(50), return_exceptions=True))
    assert isinstance(found.pop(25), MemoryError | pickle.PicklingError | bytes)
    assert found == [*range(25), *range(26, 50)] and runs.tolist() == [1] * 50


@linux
@with_gil
def test_item_that_does_not_fit_in_the_worker_fails_no_other():
    def limit_memory():
        import resource

        resource.setrlimit(
            resource.RLIMIT_AS, (memory("VmSize") + 32 * MIB, resource.RLIM_INFINITY)
        )

    items = [b"x"] * 500 + [bytes(64 * MIB)] + [b"x"] * 500
    with Pool(1, initializer=limit_memory) as pool:
        found = list(pool.imap(len, items, return_exceptions=True))
    assert isinstance(found.pop(500), MemoryError) and found == [1] * 1000


@posix
def test_item_that_ends_just_after_its_timeout_does_not_cost_the_next():
    def task(number):
        if number == 0:  # The parent asks for the stack once it has found the item overdue.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
            signal.sigwait([signal.SIGURG])
        return number if os.getpid() != first or number == 0 else hang()

    with Pool(1, task_timeout=0.5) as pool:
        first = pool.submit(os.getpid).result()
        assert list(pool.map(task, range(4), chunksize=4)) == [0, 1, 2, 3]


@posix
@cases("step", [0, -1000, 1000], ids=["frozen", "backwards", "racing"])
def test_patched_clock_in_the_workers_runs_each_item_once(step):
    def patch_clock():
        for name in "monotonic", "perf_counter", "time":
            setattr(time, name, itertools.count(0.0, step).__next__)

    def task(number):
        runs[number] += 1
        time.sleep(0.1 if number % 100 == 60 else 0)  # The rest of its batch is taken back.
        return number

    runs = shared_zeros(200, int)
    with Pool(2, initializer=patch_clock) as pool:
        pool.wait_ready()
        assert list(pool.imap(task, range(200))) == list(range(200))
    assert runs.tolist() == [1] * 200


def test_imap_goes_on_in_workers_that_replace_others():
    with Pool(1, max_tasks_per_child=2) as pool:
        results = list(pool.imap(lambda n: (time.sleep(0.03), n, os.getpid()), range(6)))
    assert [n for _, n, _ in results] == list(range(6)) and len({pid for *_, pid in results}) > 1


@cases("ending", ["close", "drop"])
def test_ending_an_imap_cancels_what_has_not_begun(pipe, ending):
    def task(n):
        pipe[1].send(n)
        return pipe[1].recv() if n else time.sleep(0.1)

    with Pool(1) as pool:
        results = pool.imap(task, range(20))
        assert next(results) is None
        if ending == "close":
            results.close()
        else:
            del results
        for _ in range(20):
            pipe[0].send("go")
    assert pipe[0].recv() == 0 and (not pipe[0].poll() or pipe[0].recv() == 1)
    assert not pipe[0].poll()


def test_bad_input_to_imap_raises_at_the_call():
    with Pool(1) as pool:
        for match, args in ("iterable", (abs, 3)), ("callable", (3, [1])):
            with pytest.raises(TypeError, match=match):
                pool.imap(*args)
    with pytest.raises(RuntimeError, match="shut down"):
        pool.imap(abs, [1])


# ---- stream


@cases("size", [1, MIB // 4])
def test_stream_yields_copies_in_order_and_its_child_ends_with_it(size):
    def batches(count):
        yield os.getpid(), os.environ["SPLIT"]
        buffer = np.empty(size)
        for n in range(count):
            buffer.fill(n)
            yield buffer

    items = taskproc.stream(batches, 20, env_update={"SPLIT": "train"})
    (pid, split), *arrays = items
    assert split == "train" and [(a[0], a[-1]) for a in arrays] == [(n, n) for n in range(20)]
    assert iter(items) is items and next(items, "over") == "over"
    wait_gone(pid)


@cases("values", [[], [None, StopIteration, (), False]])
def test_stream_takes_any_iterable_and_any_item(values):
    assert list(taskproc.stream(list, values)) == values


@cases("max_pending", [1, 3])
def test_stream_runs_ahead_of_its_reader_but_only_by_max_pending(pipe, max_pending):
    def produce():
        for n in itertools.count():
            pipe[1].send(n)
            yield n

    with taskproc.stream(produce, max_pending=max_pending) as items:
        assert next(items) == 0
        assert [pipe[0].recv(PATIENCE) for _ in range(1 + max_pending)] == [*range(1 + max_pending)]
        assert not pipe[0].poll(0.2)


@cases(
    ("fate", "error", "match"),
    [
        (lambda: fail(KeyError("bad file")), KeyError, "bad file"),
        (threading.Lock, pickle.PicklingError, "lock"),
        (lambda: os._exit(3), ProcDied, "status 3"),
        (hang, ProcTimeout, "in hang"),
    ],
)
def test_stream_raises_a_failure_after_the_earlier_items_and_then_is_over(
    capfd, fate, error, match
):
    def produce():
        yield os.getpid()
        yield from range(3)
        yield fate()

    items = taskproc.stream(produce, max_pending=8, timeout=1, name="loader")
    pid = next(items)
    assert [next(items) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(error, match=match):
        next(items)
    assert list(items) == []
    wait_gone(pid)
    assert capfd.readouterr().err == ""


def test_streams_timeout_counts_neither_earlier_items_nor_a_slow_reader():
    with taskproc.stream(map, time.sleep, [0.15] * 7, max_pending=1, timeout=0.8) as items:
        next(items)
        time.sleep(1)
        assert list(items) == [None] * 6


@cases("busy", [False, True])
@cases("ending", ["close", "with", "exception", "drop"])
def test_ending_a_stream_early_runs_its_finally_blocks_and_ends_the_child(
    pipe, capfd, ending, busy
):
    def produce():
        try:
            yield os.getpid()
            if busy:
                hang(pipe[1])
            yield from itertools.count()
        finally:
            pipe[1].send("cleaned up")

    items = taskproc.stream(produce)
    pid = next(items)
    assert not busy or pipe[0].recv() == pid
    if ending == "drop":
        del items
    elif ending == "close":
        items.close(), items.close()
    else:
        with contextlib.suppress(KeyError), items:
            if ending == "exception":
                raise KeyError
    assert pipe[0].recv(PATIENCE) == "cleaned up"
    wait_gone(pid)
    assert capfd.readouterr().err == ""


@cases("kind", ["stream", "Worker.stream"])
def test_leaving_a_stream_by_an_exception_lets_its_finally_block_finish(pipe, kind):
    def produce(*_):
        try:
            yield from itertools.count()
        finally:
            time.sleep(0.01)  # An interrupt that came late would land here.
            pipe[1].send("cleaned up")

    with Worker(dict) as worker:
        start = taskproc.stream if kind == "stream" else worker.stream
        for pause in [0, 0, 0.0001, 0.001] * 2:
            with pytest.raises(KeyError), start(produce) as items:
                next(items)
                time.sleep(pause)
                raise KeyError
            assert pipe[0].recv(PATIENCE) == "cleaned up"


def test_interrupted_item_of_a_stream_has_time_for_a_slow_finally_block(pipe):
    def produce():
        try:
            yield
            hang(pipe[1])
        finally:
            time.sleep(1.2)  # Longer than a cancelled child has.
            pipe[1].send("cleaned up")

    with taskproc.stream(produce):
        pipe[0].recv(PATIENCE)
    assert pipe[0].recv(0) == "cleaned up"


def test_error_in_closing_a_dropped_stream_is_printed(capfd):
    def produce(_):
        try:
            yield from itertools.count()
        finally:
            raise OSError("disk full")

    with Worker(int) as worker:
        next(worker.stream(produce))
    errors = capfd.readouterr().err
    assert "nobody asked" in errors and "disk full" in errors


@posix
def test_stream_goes_on_whole_after_a_handler_that_deletes_its_arguments(pipe):
    def handle(number, frame):
        del number, frame
        if not fired:
            fired.append(True)
            raise TimeoutError

    def produce():
        yield pipe[1].recv()
        yield "second"

    def ring():
        eventually(lambda: main_thread_is_in("_sleep"))
        while not fired:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.01)

    fired = []
    previous = signal.signal(signal.SIGUSR1, handle)
    with taskproc.stream(produce) as items:
        ringer = thread(ring)
        with pytest.raises(TimeoutError):
            next(items)
        ringer.join()
        signal.signal(signal.SIGUSR1, previous)
        pipe[0].send("first")
        assert list(items) == ["first", "second"]


@posix
def test_error_under_the_same_decorator_as_a_signal_handler_is_no_interrupt():
    def decorated(func):
        return lambda *args: func(*args)

    previous = signal.signal(signal.SIGUSR1, decorated(print))
    try:
        with Pool(1) as pool:
            results = pool.imap(abs, map(decorated(int), "12x"))
            assert (next(results), next(results)) == (1, 2)
            with pytest.raises(ValueError):
                next(results)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_bad_input_to_stream_raises():
    for error, match, attempt in [
        (TypeError, "callable", lambda: taskproc.stream([1])),
        (ValueError, "max_pending", lambda: taskproc.stream(list, max_pending=0)),
        (ValueError, "timeout", lambda: taskproc.stream(list, timeout=-1)),
        (pickle.PicklingError, "lock", lambda: taskproc.stream(list, A_LOCK)),
        (TypeError, "iterable", lambda: next(taskproc.stream(int))),
    ]:
        with pytest.raises(error, match=match):
            attempt()


def test_error_for_a_returned_generator_points_to_stream():
    with pytest.raises(pickle.PicklingError, match=r"\bstream\b"):
        async_call(lambda: (n for n in range(3)))


class Loader:
    finished = 0

    def epoch(self, count):
        try:
            yield from range(count)
        finally:
            self.finished += 1

    async def async_epoch(self, count):
        with contextlib.closing(self.epoch(count)) as items:
            for item in items:
                yield item


@cases("in_process", [False, True])
@cases("method", ["epoch", "async_epoch"])
def test_worker_streams_again_and_again_with_calls_in_between(method, in_process):
    def finished():
        return worker.call(lambda loader: loader.finished)

    with Worker(Loader, in_process=in_process) as worker:
        pairs = zip(worker.stream(method, 3), worker.stream(method, 3), strict=True)
        assert list(pairs) == [(0, 0), (1, 1), (2, 2)]
        with worker.stream(method, 10**9, max_pending=10**9) as items:
            assert (next(items), finished(), next(items)) == (0, 2, 1)
        assert finished() == 3
        next(worker.stream(method, 10**9))
        eventually(lambda: finished() == 4)
        with pytest.raises(TypeError):
            next(worker.stream(method, "many"))
        unfinished = worker.stream(method, 100)
    with pytest.raises(RuntimeError, match="shut down"):
        list(unfinished)


@posix
def test_stream_makes_its_next_item_while_the_last_is_loaded(pipe, tmp_path):
    class SlowToLoad:
        def __reduce__(self):
            return eventually, ((tmp_path / "second").exists,)

    def items():
        pipe[1].recv()  # By now both items have been asked for.
        yield taskproc.shared_zeros(1), SlowToLoad()
        (tmp_path / "second").touch()
        yield "second"

    with taskproc.stream(items) as stream:
        pipe[0].send("go")
        assert list(stream)[1:] == ["second"]


def test_dropped_stream_is_closed_before_the_next_call():
    with Worker(Loader) as worker:
        for count in range(1, 50):
            next(worker.stream("epoch", 10**9))
            assert worker.call(getattr, "finished") == count


def test_stream_whose_function_raises_stop_iteration_does_not_pass_for_empty():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(taskproc.stream(lambda: [next(iter([]))]))


@cases("kind", ["stream", "imap"])
def test_threads_that_read_one_iterator_get_each_item_once(kind):
    with Pool(2) as pool:
        items = taskproc.stream(range, 2000) if kind == "stream" else pool.imap(abs, range(2000))
        readers = [thread(list, items) for _ in range(3)]
        assert sorted(n for reader in readers for n in reader.join(PATIENCE)) == list(range(2000))


@posix
def test_interrupt_at_any_point_of_a_streams_next_loses_no_item():
    seen = []
    with taskproc.stream(itertools.count) as items:
        interrupt_everywhere(
            lambda: seen.extend(itertools.islice(items, 1)), lambda: seen.append(next(items))
        )
    assert seen == list(range(len(seen)))


@posix
def test_interrupt_at_any_point_of_a_workers_stream_lets_it_go_on_whole_or_raise():
    def action():
        seen.clear()
        reading.append(worker.stream(lambda _: range(3)))
        seen.extend(reading[0])

    def check():
        if reading:
            assert_goes_on_whole_or_raises(reading.pop(), seen, 3)
        assert worker.submit(len).result(PATIENCE) == 0

    seen, reading = [], collections.deque(maxlen=1)
    with Worker(dict) as worker:
        interrupt_everywhere(action, check)


@cases(
    "leave",
    [
        "next(taskproc.stream(items))",
        "worker = taskproc.Worker(int); next(worker.stream(items))",
        "taskproc.Worker(Saver).submit(id)",
        "worker = taskproc.Worker(Saver); worker.wait_ready(); worker.close(wait=False)",
    ],
)
def test_exit_waits_for_the_clean_up_of_what_has_been_closed_or_dropped(scripts, leave):
    source = f"""
        class Saver:
            def close(self):
                time.sleep(1.3)  # Longer than a cancelled child has.
                print("saved")
        def items(*_):
            try:
                yield from range(100)
            finally:
                Saver().close()
        {leave}
    """
    assert scripts.run(source) == "saved"


# ---- PropagatingThread


def test_propagating_thread_returns_or_raises_in_join():
    release = threading.Event()
    waiting = thread(lambda: release.wait() and "result")
    assert waiting.join(0.01) is None
    release.set()
    assert waiting.join() == "result"
    with pytest.raises(KeyError):
        thread(fail, KeyError()).join()


# ==== Child entry =================================================================================


def test_child_is_served_through_the_files_own_command_line(monkeypatch):
    def literal(popen, command, *args, real=subprocess.Popen.__init__, **options):
        flag = command.index("--forkExecProc")
        real(popen, [command[0], *command[flag - 1 : flag + 2]], *args, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", literal)
    command, counter = async_call(lambda: (sys.orig_argv, Counter(LIMIT)))
    assert command[1:3] == [taskproc.__file__, "--forkExecProc"] and len(command) == 4
    assert type(counter) is Counter and counter.value == LIMIT


@cases("args", [[], ["--help"], ["--forkExecProc"], ["--forkExecProc", "1"]])
def test_file_run_by_hand_says_what_it_is_for(scripts, args):
    process = scripts.start("", command=["taskproc.py", *args])
    assert process.wait(PATIENCE) == 2 and "Import it" in process.stderr.read()


@posix
def test_file_run_by_hand_needs_no_stdin(scripts):
    process = scripts.start(
        "import runpy; os.close(0); runpy.run_path('taskproc.py', None, '__main__')"
    )
    assert process.wait(PATIENCE) == 2 and "Import it" in process.stderr.read()
