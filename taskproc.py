# MIT License
#
# Copyright (c) 2026 Taskproc maintainers
#
# Permission is hereby granted, free of charge, to any person obtaining a copy of this software and
# associated documentation files (the "Software"), to deal in the Software without restriction,
# including without limitation the rights to use, copy, modify, merge, publish, distribute,
# sublicense, and/or sell copies of the Software, and to permit persons to whom the Software is
# furnished to do so, subject to the following conditions:
#
# The above copyright notice and this permission notice shall be included in all copies or
# substantial portions of the Software.
#
# THE SOFTWARE IS PROVIDED "AS IS", WITHOUT WARRANTY OF ANY KIND, EXPRESS OR IMPLIED, INCLUDING BUT
# NOT LIMITED TO THE WARRANTIES OF MERCHANTABILITY, FITNESS FOR A PARTICULAR PURPOSE AND
# NONINFRINGEMENT. IN NO EVENT SHALL THE AUTHORS OR COPYRIGHT HOLDERS BE LIABLE FOR ANY CLAIM,
# DAMAGES OR OTHER LIABILITY, WHETHER IN AN ACTION OF CONTRACT, TORT OR OTHERWISE, ARISING FROM,
# OUT OF OR IN CONNECTION WITH THE SOFTWARE OR THE USE OR OTHER DEALINGS IN THE SOFTWARE.
"""Run any callable in a fresh interpreter, with numpy arrays in shared memory.

Copy this file into your project. Scripts need no `__main__` guard:

    data = numpy.ones((4000, 4000))
    total = taskproc.async_call(lambda: data.sum(), timeout=30)

    parent                                          child
    ExecingProcess, Worker, Pool, ...
      _Crew: a queue and one thread  -- request ->  _serve: receive, run, flush, reply
        _Child: a Connection         <-- reply ---
          _Process                   - lifeline ->  dies when the parent's end closes
                                     <- scratch --  the request it began, and its stack

Each section uses only the ones before it: errors, operating system, pickling, shared memory,
connection, locks, shared store, process, calls, workers, child entry.
"""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import _thread
import atexit
import contextlib
import copyreg
import errno
import faulthandler
import functools
import gc
import io
import itertools
import marshal
import os
import select
import sys
import threading
import time
import types
import weakref
from collections import deque

# Every import is start-up time for each child, and `pickle`, `socket`, `signal` and `typing`
# together cost as much as the interpreter. So their C halves stand in for them, and whatever
# only some callers need is imported where it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    import pickle
    import queue
    import signal
    import socket
    import struct
    from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
    from concurrent.futures import Executor, Future
    from typing import Any, Generic, Literal, NoReturn, ParamSpec, Self, TypeVar

    from _typeshed import ReadableBuffer, SupportsWrite
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    _T = TypeVar("_T")
    _CrewT = TypeVar("_CrewT", bound="_Crew")
    _P = ParamSpec("_P")
    _Env = Mapping[str, str | None]
    _Array = NDArray[Any]
    _Reducer = Callable[[Any, Any], Any]
else:
    import _pickle as pickle
    import _queue as queue
    import _signal as signal
    import _socket as socket
    import _struct as struct

    class Generic:
        __class_getitem__ = classmethod(types.GenericAlias)

    class Future(Generic):
        """Holds the place of a base class until `_futures` supplies it."""

    Executor = Future


if sys.platform != "win32":
    import fcntl

__version__ = "0.1.1"
__all__ = [
    "AsyncTask",
    "BackgroundTask",
    "Connection",
    "ExecingProcess",
    "Pickler",
    "Pipe",
    "Pool",
    "ProcConnectionDied",
    "ProcDied",
    "ProcTimeout",
    "PropagatingThread",
    "ReadWriteLock",
    "RemoteError",
    "SharedArrays",
    "SharedReadWriteLock",
    "Worker",
    "as_shared",
    "async_call",
    "dumps",
    "exec_in_main_proc",
    "is_fork",
    "is_main_proc",
    "is_shared",
    "loads",
    "must_not_be_in_fork",
    "runs_in_main_proc",
    "shared_zeros",
]

# Children run this bytecode, so they compile nothing and match the parent even if the file changes.
_BYTECODE = sys._getframe().f_code


# ==== Errors ======================================================================================


class ProcConnectionDied(EOFError):
    """The other end of a connection is gone."""


class ProcDied(ProcConnectionDied):
    """A child ended with no result.

    `exitcode` is -N after signal N, or None if unknown. `stack` is its Python stack after a crash.
    """

    def __init__(
        self, message: str, pid: int | None = None, stack: str = "", exitcode: int | None = None
    ) -> None:
        super().__init__(message)
        self.pid, self.stack, self.exitcode = pid, stack, exitcode


class ProcTimeout(TimeoutError):
    """A child was killed for running too long. `stack` shows where it was."""

    def __init__(self, message: str, pid: int | None = None, stack: str = "") -> None:
        super().__init__(message)
        self.pid, self.stack = pid, stack


class RemoteError(Exception):
    """Stands in for a child's exception that cannot be rebuilt here."""


class _RemoteTraceback(Exception):
    """The text of a child's traceback, as the cause of its exception."""


class _Failure:
    """An error that waits for its owner, and is printed if the owner never asks."""

    # By id. A WeakSet cannot be listed while another thread adds to it.
    alive: weakref.WeakValueDictionary[int, _Failure] = weakref.WeakValueDictionary()

    def __init__(self, name: str, error: BaseException, seen: bool = False) -> None:
        self.name, self.error, self.seen = name, error, seen
        self._pid = os.getpid()
        self.alive[id(self)] = self

    def take(self) -> BaseException:
        self.seen = True
        return self.error

    def report(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not (self.seen or _exiting()) and self._pid == os.getpid() and sys.stderr is not None:
            print(f"{self.name!r} failed, and nobody asked for the error:", file=sys.stderr)
            sys.__excepthook__(type(self.error), self.take(), self.error.__traceback__)

    __del__ = report


def _check_callable(role: str, func: object) -> None:
    if not callable(func):
        raise TypeError(f"{role} must be callable, not {type(func).__name__}")


def _check_count(role: str, count: int | None) -> None:
    if count is not None and not hasattr(count, "__index__"):
        raise TypeError(f"{role} must be an integer, not {type(count).__name__}")
    if count is not None and count < 1:
        raise ValueError(f"{role} must be at least 1, not {count}")


def _check_seconds(role: str, seconds: float | None) -> None:
    if seconds is not None and not seconds >= 0:
        raise ValueError(f"{role} must be a number of seconds that is not negative, not {seconds}")


def _check_env(update: _Env | None) -> _Env:
    """Return a copy of `env_update`, or raise if no environment could hold it."""
    if update is not None and not hasattr(update, "items"):
        raise TypeError(f"env_update must be a mapping, not {type(update).__name__}")
    for name, value in (update or {}).items():
        if not isinstance(name, str) or not isinstance(value, str | None):
            raise TypeError(f"env_update takes strings or None, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + (value or ""):
            raise ValueError(f"env_update cannot set {name!r} to {value!r}")
    return dict(update or {})


# ==== Operating system ============================================================================

_WINDOWS = sys.platform == "win32"
_NEVER = float("inf")
_LONGEST_WAIT = 0.2 if _WINDOWS else 86400.0  # Ctrl-C does not end a wait on Windows.
_SPIN = 0.0001  # About what it costs to sleep and be woken, on both sides together.
_PASSES_FILES = not _WINDOWS
_FILES_PER_BATCH = 253  # The most that one SCM_RIGHTS message takes.
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)  # The host may have SIGPIPE at its default.

# What Linux offers beyond POSIX. Each use has a fallback, which the tests force by emptying this.
_linux = {"epoll", "memfd", "mremap", "ofd", "pidfd", "setsig"}
if sys.platform != "linux":
    _linux.clear()


def _deadline(timeout: float | None) -> float:
    if timeout is None:
        return _NEVER
    if not timeout <= _NEVER:
        raise ValueError(f"a timeout must be a number of seconds, not {timeout}")
    return time.monotonic() + float(timeout)  # A numpy float would spread its type.


def _left(deadline: float) -> float:
    """Return how long the next wait may last. It can end early, so callers loop."""
    return max(0.0, min(deadline - time.monotonic(), _LONGEST_WAIT))


def _start_thread(target: Callable[..., object], *args: Any) -> threading.Thread | None:
    """Start a daemon thread, or return None at the system's limit or during our exit."""
    with contextlib.suppress(RuntimeError):
        thread = threading.Thread(target=target, args=args, daemon=True)
        thread.start()
        return thread
    return None


class _Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that KeyboardInterrupt never leaves held."""

    _is_owned: Callable[[], bool]

    if sys.version_info >= (3, 14):  # There it can come between a C `__enter__` and the block.

        def __enter__(self: Any) -> None:  # type: ignore[override]
            before = self._recursion_count()
            try:
                self.acquire()
            except BaseException:
                if self._recursion_count() > before:
                    self.release()
                raise

    def without(self: Any, func: Callable[..., _T], *args: Any) -> _T:
        """Call `func` with the lock released, however often this thread holds it."""
        held: list[Any] = []
        try:
            if self._is_owned():  # C code stores the result, so no interrupt comes in between.
                held.extend(map(type(self)._release_save, [self]))
            return func(*args)
        finally:
            if held:
                self._acquire_restore(held[0])


class _Waiters:
    """Threads that wait for a change. Unlike a Condition, it is sound under KeyboardInterrupt."""

    def __init__(self) -> None:
        self.bells: set[queue.SimpleQueue[None]] = set()

    def wait(self, ready: Callable[[], object], deadline: float = _NEVER) -> bool:
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self.bells.add(bell)  # Before the first look, or a change in between would be missed.
            while not ready():
                if not (seconds := _left(deadline)):
                    return False
                with contextlib.suppress(queue.Empty):
                    bell.get(timeout=seconds)
            return True
        finally:
            self.bells.discard(bell)

    def ring(self) -> None:
        for bell in list(self.bells):
            bell.put(None)


class _ForkHook:
    """Around every `os.fork`, tells the objects that follow it and closes the private ones."""

    def __init__(self) -> None:
        # Held from an object's creation to its registration. Otherwise A opens a lifeline,
        # B forks, A registers it, and B's copy keeps the child alive.
        self.lock = _Lock()
        self._told: dict[str, weakref.WeakSet[Any]] = {}

    def call(self, obj: _T, method: Literal["_before_fork", "_after_fork", "close"]) -> _T:
        """While `obj` lives, call its method: the first in the parent, the others in the copy."""
        with self.lock:
            if sys.platform != "win32" and not self._told:
                os.register_at_fork(
                    before=self._prepare, after_in_parent=self._resume, after_in_child=self._renew
                )
            if method not in self._told:
                self._told[method] = weakref.WeakSet()
            self._told[method].add(obj)
        return obj

    def _tell(self, method: str) -> None:
        for obj in list(self._told.get(method, ())):
            getattr(obj, method)()

    def _prepare(self) -> None:
        self.lock.acquire()
        self._tell("_before_fork")

    def _resume(self) -> None:
        with contextlib.suppress(RuntimeError):  # Not held if the hook came in during this fork.
            self.lock.release()

    def _renew(self) -> None:
        self._resume()
        self._tell("_after_fork")
        self._tell("close")


_forks = _ForkHook()


def _private(file: _T) -> _T:
    """Have forked copies of this process close `file`."""
    return _forks.call(file, "close")


def _private_pair() -> tuple[_Socket, _Socket]:
    """Return our end of a new socket pair, which forked copies close, and a child's end."""
    with _forks.lock:
        ours, theirs = _socket_pair()
        return _private(ours), theirs


def _above_streams(fd: int) -> int:
    """Move `fd` off 0, 1 and 2, which are free in a daemon; prints would land in it there."""
    if sys.platform != "win32" and fd <= 2:
        try:
            return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
        finally:
            os.close(fd)
    return fd


class _File:
    """Owns one descriptor, until `close()` or until it is dropped."""

    _fds: list[int] = []  # For an instance whose __init__ failed.

    def __init__(self, fd: int) -> None:
        self._fds = [_above_streams(fd)]

    def fileno(self) -> int:
        return self._fds[0] if self._fds else -1

    def detach(self) -> int:
        return self._fds.pop()

    def close(self, _close: Callable[[int], None] = os.close) -> None:
        try:  # At shutdown, finalizers run after the module's names are gone.
            _close(self._fds.pop())  # Only one of two racing threads gets the number.
        except (IndexError, OSError):
            pass

    __del__ = close


class _Socket(socket.socket):
    """A non-blocking stream socket that closes quietly when dropped."""

    def __init__(self, fd: Any) -> None:
        super().__init__(fileno=_above_streams(fd))
        self.setblocking(False)  # Also undoes socket.setdefaulttimeout().

    def __del__(self) -> None:
        try:  # As in _File.close.
            self.close()
        except OSError:
            pass

    def hang_up(self, how: int = socket.SHUT_RDWR) -> None:
        """End the stream for every holder of either end, and wake whoever waits on it."""
        with contextlib.suppress(OSError):
            self.shutdown(how)

    def wait(self, deadline: float, *, write: bool = False, spin: bool = False) -> bool:
        """Wait until a read or write would not block. With `spin`, poll briefly before sleeping."""
        if (fd := self.fileno()) < 0:
            return True
        ready = _poller((), (fd,)) if write else _poller((fd,), ())
        if sys.platform != "win32" and spin:
            until = time.monotonic() + _SPIN
            while time.monotonic() < until:
                if ready(0):
                    return True
                os.sched_yield()
        while not ready(_left(deadline) * 1000):
            if time.monotonic() >= deadline:
                return False
        return True

    def send_files(self, files: Sequence[_File | _Socket], counts: list[int]) -> None:
        """Send one byte that carries `files`, and add its count to `counts`."""
        if sys.platform != "win32":
            fds = struct.pack(f"{len(files)}i", *(file.fileno() for file in files))
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)]
            try:
                counts.extend(map(self.sendmsg, [[b"f"]], [rights], [_SEND_FLAGS]))
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
                time.sleep(0.001)  # Too many are in flight, and no event tells when that ends.
                raise BlockingIOError from None

    def receive_files(self, batches: _Batches) -> None:
        """Add the next byte and its descriptors to `batches`."""
        if sys.platform != "win32":
            space, flags = socket.CMSG_SPACE(4 * _FILES_PER_BATCH), 0
            if sys.platform == "linux":
                flags = socket.MSG_CMSG_CLOEXEC
            batches.extend(map(self.recvmsg, [1], [space], [flags]))
            if not batches[-1][0]:
                batches.pop()
                raise ConnectionResetError


class _Batches(list["Any"]):
    """Owns the descriptors in results of `recvmsg`. At our limit, the kernel leaves some out."""

    def take(self) -> list[_File]:
        files: list[_File] = []
        while self:
            for _, _, data in self.pop(0)[1]:
                files += map(_File, memoryview(data).cast("i"))
        for file in files:
            os.set_inheritable(file.fileno(), False)
        return files

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not _exiting():
            self.take()


class _Reserve:
    """One descriptor that connections keep between them, to receive an array at the limit."""

    _shared: weakref.WeakValueDictionary[None, _Reserve] = weakref.WeakValueDictionary()
    _file: _File | None = None

    @classmethod
    def get(cls) -> _Reserve:
        reserve = cls._shared.setdefault(None, cls())
        reserve.refill()
        return reserve

    def release(self) -> None:
        self._file = None

    def refill(self) -> None:
        if self._file is None:
            with contextlib.suppress(OSError):
                self._file = _File(os.open(os.devnull, os.O_RDONLY))


def _poller(readers: Iterable[int], writers: Iterable[int]) -> Callable[[float], list[Any]]:
    """Return a function that waits some milliseconds and lists ready (descriptor, event) pairs."""
    if sys.platform == "win32":
        ask = functools.partial(select.select, readers, writers, [])
        return lambda ms: [(fd, 0) for fds in ask(ms / 1000) for fd in fds]
    poller = select.poll()  # select() fails above descriptor 1023.
    for fd in readers:
        poller.register(fd, select.POLLIN)
    for fd in writers:
        poller.register(fd, select.POLLOUT | (select.POLLIN if fd in readers else 0))
    return poller.poll


class _Watch:
    """Lets one thread wait on many descriptors, and others wake it or borrow one of them."""

    def __init__(self) -> None:
        with _forks.lock:
            self._bell, self._clapper = map(_private, _socket_pair())
            self._epoll: Any = None
            if sys.platform == "linux" and "epoll" in _linux:
                with select.epoll() as epoll:
                    self._epoll = select.epoll.fromfd(fcntl.fcntl(epoll, fcntl.F_DUPFD_CLOEXEC, 3))
                _private(self)
        self._modes: dict[int, str] = {}
        self.set(self._bell.fileno(), "read")

    def set(self, fd: int, mode: Literal["read", "write", "mute"]) -> None:
        """Watch `fd` for reading, or for writing too. "mute" hints that another thread reads."""
        if (before := self._modes.get(fd)) != mode:
            self._modes[fd] = "" if before else mode  # If we are interrupted, the next call acts.
            if sys.platform == "linux" and self._epoll:
                events = select.EPOLLIN * (mode != "mute") | select.EPOLLOUT * (mode == "write")
                (self._epoll.register if before is None else self._epoll.modify)(fd, events)
            self._modes[fd] = mode

    def remove(self, fd: int | None) -> None:
        if fd is not None and self._modes.pop(fd, None) is not None and self._epoll:
            self._epoll.unregister(fd)

    def wait(self, deadline: float) -> dict[int, int]:
        if self._epoll:
            ready = dict(self._epoll.poll(_left(deadline), len(self._modes)))
        else:
            modes = self._modes.copy()
            writers = [fd for fd in modes if modes[fd] == "write"]
            ready = dict(_poller(modes, writers)(_left(deadline) * 1000))
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        return ready

    def wake(self) -> None:
        """End the current or the next wait. Never blocks, so finalizers may call it."""
        with contextlib.suppress(OSError):
            self._clapper.send(b"!", _SEND_FLAGS)

    def close(self) -> None:
        for file in self._clapper, self._bell, self._epoll:
            if file is not None:
                file.close()


def _libc(name: str, *args: int | bytes) -> int:
    """Call the C library. Some Python builds lack calls that it has, and `mmap` holds a file."""
    import ctypes

    words = [ctypes.c_ssize_t(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = _libc_function(name)(*words)
    if sys.platform != "win32" and result in (-1, 0xFFFFFFFF):  # As a pointer, or as an int.
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@functools.cache
def _libc_function(name: str) -> Any:
    import ctypes

    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is None:
        raise OSError(errno.ENOSYS, f"the C library has no {name}")
    function.restype = ctypes.c_ssize_t
    return function


def _anonymous_file(size: int, label: str = "taskproc") -> _File:
    """Return a file of zeros that has no name, so the kernel frees it with its last user."""
    file = None
    if sys.platform == "linux" and "memfd" in _linux:
        with contextlib.suppress(OSError):  # A sandbox may refuse the call.
            create = getattr(os, "memfd_create", None)
            file = _File(create(label) if create else _libc("memfd_create", label.encode(), 1))
    if file is None:
        import tempfile

        with tempfile.TemporaryFile(buffering=0) as temporary:
            file = _File(os.dup(temporary.fileno()))
        if sys.platform == "linux" and size:  # A full disk fails here, not later with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
    os.ftruncate(file.fileno(), size)
    return file


def _reopen_anonymous_file(pid: int, fd: int, label: str) -> _File:
    """Open another process's anonymous file, after checking that it is the one with this label."""
    if sys.platform != "linux" or "memfd" not in _linux:
        raise NotImplementedError("attaching by key needs Linux's /proc and memfd_create")
    pinned = _File(os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH))  # This alone opens nothing.
    path = f"/proc/self/fd/{pinned.fileno()}"
    if os.readlink(path) != f"/memfd:{label} (deleted)":
        raise FileNotFoundError(label)
    return _File(os.open(path, os.O_RDWR))


def _write_at(file: _File, data: ReadableBuffer, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = _pwrite(file.fileno(), view, offset)
        view, offset = view[count:], offset + count


def _usable_cpus() -> int:
    """Return how many CPUs this process may use, by its affinity and its container's quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    count = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max", "rb") as limit:
        quota, period = map(int, limit.read().split())
        count = min(count, -(-quota // period))
    return count


class _Mapping:
    """Maps a file until it is dropped, and holds no descriptor. `numpy.asarray` gives its bytes."""

    count = 0
    address = 0

    def __init__(self, file: _File, size: int, mode: str = "shared") -> None:
        """`mode` is "shared", "private", or "warm": shared, with all its pages mapped at once."""
        read_write, flags = 3, 2 if mode == "private" else 1
        if mode == "warm" and sys.platform == "linux":
            flags |= 0x8000  # MAP_POPULATE: one call is cheaper than a fault for each page.
        self.size, self._unmap = size, _libc_function("munmap")
        self._word = sys.modules["ctypes"].c_size_t  # At shutdown, __del__ can look up no names.
        self.address = _libc("mmap", 0, size, read_write, flags, file.fileno(), 0)
        type(self).count += 1

    def head(self) -> memoryview:
        """Return a view of the first 8 bytes, which must not outlive the mapping."""
        return memoryview(self._word.from_address(self.address)).cast("B")

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return dict(version=3, typestr="|u1", shape=(self.size,), data=(self.address, False))

    @staticmethod
    def can_replace() -> bool:
        return "mremap" in _linux

    def replace(self, other: _Mapping) -> None:
        """Show `other`'s pages at our address, in one step that other threads cannot see."""
        may_move_to_fixed = 3
        _libc("mremap", other.address, self.size, self.size, may_move_to_fixed, self.address)
        other.address = 0
        type(self).count -= 1

    def __del__(self) -> None:
        if self.address:
            self._unmap(self._word(self.address), self._word(self.size))
            type(self).count -= 1


class _FileLocks:
    """This process's read/write locks in one file. The kernel frees them when it dies.

    Each is two bytes. The second is the lock. The first is a gate that a writer takes while it
    waits, and that readers only pass through, so a waiting writer holds back new readers.
    """

    def __init__(self, file: _File) -> None:
        self._file, self._mutex = file, _Lock()
        self._own: _File | None = None
        self._holders: dict[int, set[int]] = {}  # The threads that rely on each lock.
        self._twins: list[_File] = []

    def acquire(self, index: int, thread: int, write: bool, deadline: float) -> bool:
        """Take a lock by the deadline. Whatever the outcome, `release` must follow."""
        if self._own is None and "ofd" in _linux and not self._holders:
            # Passed and forked descriptors would share these locks, so we open our own.
            with _forks.lock, contextlib.suppress(FileNotFoundError, PermissionError):
                path = f"/proc/self/fd/{self._file.fileno()}"
                self._own = self._own or _private(_File(os.open(path, os.O_RDWR)))
        gate, mode = 2 * index, "exclusive" if write else "shared"
        if not write:
            # Not yet as a holder. Otherwise the last reader would leave the lock to us,
            # while we wait at the gate for a writer who waits for that lock.
            try:
                if not self._set(mode, gate, 1, deadline):
                    return False
            finally:
                self._set("free", gate)
        with self._mutex:
            self._holders.setdefault(index, set()).add(thread)
        passed = not write or self._set(mode, gate, 1, deadline)
        return passed and self._set(mode, gate + 1, 1, deadline)

    def release(self, index: int, thread: int, *, keep_reading: bool) -> None:
        with self._mutex:
            if (holders := self._holders.get(index)) and thread in holders:
                if keep_reading:
                    self._set("shared", 2 * index + 1)
                    self._set("free", 2 * index)
                else:
                    holders.discard(thread)
                    if not holders:
                        self._set("free", 2 * index, 2)

    def discard(self, twin: _File) -> None:
        """Close another descriptor of the file once that is safe: it ends all portable locks."""
        with self._mutex:
            self._twins.append(twin)
            while self._twins and (self._own or not any(self._holders.values())):
                self._twins.pop().close()

    def _set(self, mode: str, start: int, length: int = 1, deadline: float = _NEVER) -> bool:
        """Make bytes "shared", "exclusive" or "free". Return False if the deadline comes first."""
        while True:
            try:
                self._try(mode, start, length, wait=deadline == _NEVER)
                return True
            except OSError as error:  # EDEADLK is a false alarm: the kernel overlooks threads.
                if error.errno not in (errno.EAGAIN, errno.EACCES, errno.EDEADLK):
                    raise
            if not (seconds := _left(deadline)):
                return False
            time.sleep(min(seconds, 0.001))  # The kernel has no timed wait for these locks.

    def _try(self, mode: str, start: int, length: int, *, wait: bool) -> None:
        if sys.platform == "linux" and self._own:
            kinds = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "free": fcntl.F_UNLCK}
            command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
            fcntl.fcntl(self._own, command, struct.pack("hhqq8x", kinds[mode], 0, start, length))
        elif sys.platform != "win32":
            kinds = {"shared": fcntl.LOCK_SH, "exclusive": fcntl.LOCK_EX, "free": fcntl.LOCK_UN}
            flags = 0 if wait or mode == "free" else fcntl.LOCK_NB
            fcntl.lockf(self._file, kinds[mode] | flags, length, start)


class _BaseProcess:
    """A child as the system sees it: the only place that signals or reaps.

    Its scratch file holds our bytecode and its settings at first. The child writes the number
    of the request it began over the first bytes, and adds its stacks to the end.
    """

    # The working folder must not shadow the imports of this file.
    _STUB = (
        "import marshal,sys;sys.flags.safe_path or sys.path.pop(0);"
        "exec(marshal.loads(marshal.loads(sys.stdin.buffer.read())[0]))"
    )

    pid = 0
    ended = killed = False
    exitcode: int | None = None
    exit_fd: int | None = None  # Readable once the child has ended. Without one, poll `reap`.
    _exit_watch: _File | None = None

    def __init__(self) -> None:
        # Guards reaping and signalling. Otherwise A sees "alive", B reaps, the pid is reused,
        # and A signals a stranger.
        self._lock = _Lock()
        self.scratch, self._stack_start = _anonymous_file(0), 8
        self._lifeline, self._far_end = _private_pair()

    def _launch(self, control: _Socket, settings: Any, env: _Env, **options: Any) -> None:
        import subprocess

        python = sys.executable
        if getattr(sys, "frozen", False) or not python:
            raise RuntimeError(f"children need a Python interpreter, and {python!r} is not one")
        boot = marshal.dumps((marshal.dumps(_BYTECODE), settings | {"linux": _linux}))
        _write_at(self.scratch, boot, 0)
        os.lseek(self.scratch.fileno(), 0, os.SEEK_SET)
        self._stack_start = len(boot)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        flags += [f"-X{k}" if v is True else f"-X{k}={v}" for k, v in sys._xoptions.items()]
        entry = ["-c", self._STUB, settings["file"], "--forkExecProc", str(control.fileno())]
        merged = {name: value for name, value in {**os.environ, **env}.items() if value is not None}
        command, start = [python, *flags, *entry], subprocess.Popen.__init__
        self._popen: Any = object.__new__(subprocess.Popen)
        try:
            start(self._popen, command, stdin=self.scratch.fileno(), env=merged, **options)
        finally:  # An interrupt may come when the child exists already.
            if getattr(self._popen, "pid", None) and self._popen.returncode is None:
                self.pid = self._popen.pid
                if sys.platform != "win32":
                    self._popen.returncode = 0  # Popen is not to reap it.

    def _ask_for_stack(self) -> None:
        raise NotImplementedError

    def began(self) -> int:
        """Return the last request number that the child has noted, or 0 while it starts."""
        with self._lock:
            mark = _pread(fd, 8, 0) if (fd := self.scratch.fileno()) >= 0 else b""
        return 0 if any(mark[:1]) else int.from_bytes(mark)  # Boot data starts with no zero.

    def new_stacks(self) -> str:
        """Return what the child wrote since the last call."""
        with self._lock:
            fd = self.scratch.fileno()
            data = _pread(fd, 1 << 20, self._stack_start) if fd >= 0 else b""
            self._stack_start += len(data)
        return data.decode(errors="replace")

    def stack(self) -> str:
        """Return the live child's stacks, or "" if it does not answer within a second."""
        self._ask_for_stack()
        size, deadline = self._stack_start, _deadline(1.0)
        with contextlib.suppress(OSError):  # The child may end, and the file be closed.
            while not self.ended and _left(deadline):
                time.sleep(0.02)  # The dump has no end mark; it is whole once it stops growing.
                before, size = size, os.fstat(self.scratch.fileno()).st_size
                if size == before > self._stack_start:
                    break
        return "" if self.ended else self.new_stacks()

    def close(self) -> None:
        with self._lock:
            for file in self._lifeline, self._far_end, self.scratch, self._exit_watch:
                if file is not None:
                    file.close()


def _boot_settings() -> tuple[_File, dict[str, Any]]:
    """In a new child: return the scratch file, which came as stdin, and the settings in it."""
    settings = marshal.loads(_pread(0, os.fstat(0).st_size, 0))[1]
    _linux.intersection_update(settings["linux"])
    return _File(os.dup(0)), settings


def _describe_exit(code: int | None) -> str:
    from signal import Signals

    if code is None or code >= 0:
        return "ended" if code is None else f"exited with status {code}"
    names = {known.value: known.name for known in Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _follow_lifeline(lifeline: _Socket, scratch: _File) -> None:
    """In a child's thread: do what the parent cannot do by signal, and die when it is gone."""
    while lifeline.wait(_NEVER):
        try:
            order = lifeline.recv(1)
        except OSError:
            order = b""
        if order == b"s":
            faulthandler.dump_traceback(scratch)
        elif order == b"i":
            signal.raise_signal(signal.SIGINT)
        else:
            if sys.platform != "win32":
                os.killpg(0, signal.SIGKILL)
            os._exit(1)


def _tie_to_parent(control: _Socket, lifeline: _Socket, scratch: _File) -> None:
    """In a new child: report stacks, die with the parent, and undo inherited signal settings."""
    os.lseek(scratch.fileno(), max(8, os.fstat(scratch.fileno()).st_size), os.SEEK_SET)
    nothing = _File(os.open(os.devnull, os.O_RDONLY))
    os.dup2(nothing.fileno(), 0)
    faulthandler.enable(scratch)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform != "win32":
        for sock in control, _private(lifeline):
            os.set_inheritable(sock.fileno(), False)
        for number in signal.SIGTERM, signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
        faulthandler.register(signal.SIGURG, scratch)  # It is ignored until now, so never fatal.
    if "setsig" not in _linux:
        threading.Thread(target=_follow_lifeline, args=(lifeline, scratch), daemon=True).start()


def _let_signals_in() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_SETMASK, [])


if sys.platform != "win32":
    _pread, _pwrite = os.pread, os.pwrite

    def _require_posix(feature: str) -> None:
        """Raise NotImplementedError on Windows."""

    def _socket_pair() -> tuple[_Socket, _Socket]:
        with contextlib.ExitStack() as undo:
            pair = [undo.enter_context(contextlib.closing(end)) for end in socket.socketpair()]
            return _Socket(pair[0].detach()), _Socket(pair[1].detach())

    def _lend_socket(sock: _Socket, attach: Callable[[_File], int]) -> Any:
        """Return a ticket with which a message's receiver gets a copy of `sock`."""
        return attach(_File(os.dup(sock.fileno())))

    def _claim_socket(ticket: Any, attached: Callable[[int], _File]) -> _Socket:
        return _Socket(attached(ticket).detach())

    _inherit_socket = _Socket

    def _cut_off(sock: _Socket) -> None:
        """End a stream whose peer has died, though other processes may hold the peer's end."""
        if sys.platform == "linux":  # Other systems would discard the data that has come.
            sock.hang_up()

    def _physical_memory() -> int:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def _can_spare(file: _File) -> bool:
        """Tell whether descriptors are plenty: the upper half of them is left to the program."""
        return not 0 <= os.sysconf("SC_OPEN_MAX") <= 2 * file.fileno()

    class _Process(_BaseProcess):
        """A child that leads its own session, so that one signal reaches all that it started."""

        def spawn(self, control: _Socket, settings: dict[str, Any], env: _Env) -> None:
            with self._starting():
                settings["sockets"] = fds = control.fileno(), self._far_end.fileno()
                self._launch(control, settings, env, pass_fds=fds, start_new_session=True)

        def fork(self, main: Callable[[_Socket, _File], int]) -> None:
            """Fork, and end the copy with the status that `main(lifeline, scratch)` returns."""
            import warnings

            with self._starting():
                with warnings.catch_warnings(action="ignore"):  # Python warns about our threads.
                    self.pid = os.fork()
                if not self.pid:
                    self._run_forked(main)

        def _run_forked(self, main: Callable[[_Socket, _File], int]) -> NoReturn:
            status = 1
            try:
                os.setsid()
                signal.set_wakeup_fd(-1)
                if (status := main(self._far_end, self.scratch)) < 0:
                    signal.signal(-status, signal.SIG_DFL)
                    _let_signals_in()
                    signal.raise_signal(-status)
            finally:
                os._exit(status)

        @contextlib.contextmanager
        def _starting(self) -> Iterator[None]:
            # The child inherits the mask, so an early cancel() waits until it can be handled.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                yield
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            # If we die before this is armed, the child reads EOF in place of its first request.
            if sys.platform == "linux" and "setsig" in _linux:
                fcntl.fcntl(self._far_end, fcntl.F_SETOWN, -self.pid)
                fcntl.fcntl(self._far_end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(self._far_end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
            self._far_end.close()
            if "pidfd" in _linux:
                pidfd_open = getattr(os, "pidfd_open", functools.partial(_libc, "syscall", 434))
                with _forks.lock, contextlib.suppress(OSError):
                    self._exit_watch = _private(_File(pidfd_open(self.pid, 0)))
                    self.exit_fd = self._exit_watch.fileno()

        def reap(self, *, block: bool = False) -> bool:
            """Tell whether the child has ended."""
            with self._lock:
                if self.pid and not self.ended:
                    try:
                        pid, status = os.waitpid(self.pid, 0 if block else os.WNOHANG)
                        if not pid:
                            return False
                        self.exitcode = os.waitstatus_to_exitcode(status)
                    except ChildProcessError:  # SIGCHLD is ignored, or the program reaps for us.
                        pass
                    self.ended = True
            return True

        def sweep(self) -> None:
            """Right after `reap`, kill what the child started; those keep its pid from reuse."""
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

        def _send(self, number: int, pid: int) -> None:
            with self._lock, contextlib.suppress(ProcessLookupError, PermissionError):
                if pid and not self.ended:
                    os.kill(pid, number)

        def _ask_for_stack(self) -> None:
            self._send(signal.SIGURG, self.pid)

        def resume(self) -> None:
            self._send(signal.SIGCONT, self.pid)

        def interrupt(self) -> None:
            self._send(signal.SIGINT, self.pid)

        def terminate(self) -> None:
            self._send(signal.SIGTERM, self.pid)

        def kill(self) -> None:
            self.killed = True
            with self._lock:
                self._send(signal.SIGKILL, self.pid)  # A fresh fork leads no group yet.
                self._send(signal.SIGKILL, -self.pid)

        def close(self) -> None:
            self.kill()
            self.reap(block=True)
            super().close()

else:
    import _winapi

    def _require_posix(feature: str) -> None:
        raise NotImplementedError(f"{feature} needs POSIX: Windows cannot fork or pass descriptors")

    def _pread(fd: int, size: int, offset: int) -> bytes:
        os.lseek(fd, offset, os.SEEK_SET)
        data = os.read(fd, size)
        os.lseek(fd, 0, os.SEEK_END)  # Where the child adds its stacks.
        return data

    def _pwrite(fd: int, data: ReadableBuffer, offset: int) -> int:
        os.lseek(fd, offset, os.SEEK_SET)
        count = os.write(fd, data)
        os.lseek(fd, 0, os.SEEK_END)
        return count

    def _tcp(source: Any = None) -> Any:
        """Return a socket: new, or from a handle, or from the result of `share`."""
        sock = _Socket(source)
        sock.setblocking(not isinstance(source, bytes))  # The mode is common to all who share it.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def _listener() -> Any:
        listener = _tcp()
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        return listener

    def _socket_pair() -> tuple[_Socket, _Socket]:
        """Connect over loopback, since only sockets work with `selectors`."""
        listener, first = _listener(), _tcp()
        first.connect(listener.getsockname())
        while (second := _tcp(listener._accept()[0])).getpeername() != first.getsockname():
            pass  # It was a stranger.
        return _Socket(first.detach()), _Socket(second.detach())

    _lenders: dict[object, Any] = {}  # Listeners, by the address of the socket that each lends.

    def _lend_socket(sock: _Socket, attach: object = None) -> Any:
        """Sharing a socket takes the receiver's pid, so a thread waits to be told it."""
        copy, secret = _tcp(sock.share(os.getpid())), os.urandom(16)
        listener = _lenders[sock.getsockname()] = _listener()
        ticket = listener.getsockname(), secret
        threading.Thread(target=_hand_over, args=(listener, copy, secret), daemon=True).start()
        return ticket

    def _hand_over(listener: Any, sock: _Socket, secret: bytes) -> None:
        with contextlib.closing(listener), contextlib.closing(sock), contextlib.suppress(OSError):
            while (claim := (caller := _tcp(listener._accept()[0])).recv(20))[:16] != secret:
                pass
            _lenders.pop(sock.getsockname(), None)
            caller.sendall(sock.share(int.from_bytes(claim[16:])))
            caller.shutdown(socket.SHUT_WR)
            caller.recv(1)  # Our copy must live until the receiver has its own.

    def _claim_socket(ticket: Any, attached: object = None) -> _Socket:
        with contextlib.closing(_tcp()) as lender:
            lender.connect(ticket[0])
            lender.sendall(ticket[1] + os.getpid().to_bytes(4))
            sock: _Socket = _tcp(b"".join(iter(lambda: lender.recv(4096), b"")))
            return sock

    _inherit_socket = _claim_socket

    def _cut_off(sock: _Socket) -> None:
        with contextlib.suppress(OSError):  # The other end may never have been claimed.
            _end_loan(sock.getpeername())

    def _end_loan(name: object) -> None:
        if listener := _lenders.pop(name, None):
            listener.close()

    def _physical_memory() -> int:
        return 0

    def _can_spare(file: _File) -> bool:
        return False

    def _kernel32(name: str, *args: int | bytes) -> int:
        import ctypes

        function = getattr(ctypes.WinDLL("kernel32", use_last_error=True), name)
        function.restype = ctypes.c_ssize_t
        result: int = function(*(ctypes.c_ssize_t(a) if isinstance(a, int) else a for a in args))
        if not result & 0xFFFFFFFF:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    class _Process(_BaseProcess):
        """A child in a job object, which ends with all that is in it when our handle closes."""

        _KILLED = 0x10000  # Our own exit status for a kill, reported as SIGTERM.
        _job = 0
        _lent: Sequence[object] = ()

        def spawn(self, control: _Socket, settings: dict[str, Any], env: _Env) -> None:
            import subprocess

            self._lent = [control.getsockname(), self._far_end.getsockname()]
            settings["sockets"] = _lend_socket(control), _lend_socket(self._far_end)
            self._job = _kernel32("CreateJobObjectW", 0, 0)
            kill_on_close, extended_limits, size = 0x2000, 9, 144 if sys.maxsize >> 32 else 112
            limits = struct.pack("qqI", 0, 0, kill_on_close).ljust(size, b"\0")
            _kernel32("SetInformationJobObject", self._job, extended_limits, limits, size)
            # A virtual environment's python.exe is only a launcher, with a pid of its own.
            python = getattr(sys, "_base_executable", sys.executable)
            env = {name.upper(): value for name, value in env.items()}
            if python != sys.executable:
                env = {**env, "__PYVENV_LAUNCHER__": sys.executable}
            own_group = subprocess.CREATE_NEW_PROCESS_GROUP  # Ctrl-C is for the parent.
            self._launch(control, settings, env, executable=python, creationflags=own_group)
            _kernel32("AssignProcessToJobObject", self._job, int(self._popen._handle))
            self._far_end.close()

        def fork(self, main: Callable[[_Socket, _File], int]) -> None:
            _require_posix("fork=True")

        def reap(self) -> bool:
            code = self._popen.poll()
            self.exitcode, self.ended = -15 if code == self._KILLED else code, code is not None
            return self.ended

        def _order(self, order: bytes) -> None:
            with contextlib.suppress(OSError):
                self._lifeline.send(order)

        def _ask_for_stack(self) -> None:
            self._order(b"s")

        def resume(self) -> None:
            """Nothing stops a process here."""

        def interrupt(self) -> None:
            self._order(b"i")

        def kill(self) -> None:
            with self._lock:
                if self.pid and self._job:
                    _kernel32("TerminateJobObject", self._job, self._KILLED)

        terminate = sweep = kill

        def close(self) -> None:
            with self._lock:
                self.kill()
                if self._job:
                    _winapi.CloseHandle(self._job)
                self._job = 0
            for name in self._lent:
                _end_loan(name)
            super().close()


# ==== Pickling ====================================================================================
#
# What the receiver cannot import is made as an empty shell and then filled by a list of steps,
# which lets it refer to itself. Stored pickles name `_helper` and the `_rebuild_*` and `_fill_*`
# functions, so those must keep their names and arguments.

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = frozenset({tuple, list, set, frozenset, dict})
_MISSING: Any = object()
_LEDGER = "__taskproc_ledger__"
_PROCESS_TOKEN = os.urandom(8).hex()


class _Loading(threading.local):
    """The message that this thread is loading, for the rebuild functions.

    In `mode` "task", globals and classes carry over between loads; in "home", ours are used.
    """

    message: Any = types.SimpleNamespace(mode="plain", number=0)


_loading = _Loading()


class _Step:
    """A call that is made when the pickle loads. `trail` names the variables that led to it."""

    __slots__ = ("call", "trail")

    def __init__(self, func: Callable[..., Any], *args: Any) -> None:
        self.call = func, args
        self.trail: tuple[str, ...] | None = None


class Pickler(pickle.Pickler):
    """A pickler that sends by value whatever a child could not import.

    That covers lambdas, closures, and functions and classes that are local or come from
    `__main__`, a notebook or a module loaded by path. Plain `pickle.loads` reads the output.
    `dump` raises PicklingError for what cannot travel, and names the variable that led to it.
    """

    _trail: tuple[str, ...] = ()
    _last: object = None
    _probing = False
    _for_child = False  # Only there do the stand-ins for our modules go into sys.modules.
    _protocol = 5
    _reducers: Any = None  # These two are made on first use, which plain data never comes to.
    _stand_ins: Any = None
    _home: str | None = None  # The token of a receiver that needs no copy of its own globals.

    def __init__(
        self, file: SupportsWrite[bytes], protocol: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        protocol = 5 if protocol is None or protocol < 0 else protocol
        super().__init__(file, protocol, *args, **kwargs)
        self._protocol = protocol

    def dump(self, obj: Any) -> None:
        """Write `obj` to the file."""
        try:
            pickle.Pickler.dump(self, obj)
        except RecursionError:
            raise pickle.PicklingError("cannot pickle an object nested this deeply") from None
        except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            path = "".join(f", reached through {name}" for name in reversed(self._trail))
            culprit = f"a {type(self._last).__module__}.{type(self._last).__qualname__} object"
            raise pickle.PicklingError(f"cannot pickle {culprit}{path}: {error}") from error

    def reducer_override(self, obj: Any) -> Any:
        """Choose how `obj` travels; `pickle` calls this for all but the simplest types."""
        kind = type(obj)
        if kind is _Step:
            self._trail = self._trail if obj.trail is None else obj.trail
            return obj.call
        if obj is _helper or (kind is types.BuiltinFunctionType and obj.__module__):
            return NotImplemented
        if kind is types.FunctionType and obj in _HELPERS:
            return _helper, (obj.__name__,)
        if self._reducers is None:
            self._reducers, self._stand_ins = _EXACT_REDUCERS.copy(), {}
            _own_name()
        self._last = obj
        try:
            reducer = self._reducers[kind]
        except KeyError:
            reducer = self._reducers[kind] = self._choose(kind)
        return NotImplemented if reducer is None else reducer(self, obj)

    def _choose(self, kind: type) -> _Reducer | None:
        registered = getattr(self, "dispatch_table", copyreg.dispatch_table).get(kind)
        # Importing Dask has tblib register itself for every exception, and it drops their fields.
        if registered and not str(getattr(registered, "__module__", "")).startswith("tblib"):
            return None
        if hasattr(kind, "flush") and kind in map(type, _streams().values()):
            return _reduce_stream
        # Other classes may be short-lived, and the cache would keep them.
        lasting = kind.__module__ in sys.stdlib_module_names or kind.__module__ == "numpy"
        return _reducer_for(kind) if lasting else _reducer_for.__wrapped__(kind)

    def _stand_in(self, obj: object, make: Callable[[Any, Any], _T]) -> _T:
        """Return the one step that makes `obj`'s shell, however often it is asked for."""
        if (entry := self._stand_ins.get(id(obj))) is None:
            entry = self._stand_ins[id(obj)] = obj, make(self, obj)
        return entry[1]  # type: ignore[no-any-return]

    def _step(self, label: str, func: Callable[..., Any], *args: Any) -> _Step:
        step = _Step(func, *args)
        step.trail = (*self._trail, label)
        return step

    def _filled(self, call: Any, steps: list[Any], attrs: Any = None, last: Any = None) -> Any:
        """Return the reduction that makes a shell, takes the steps, and sets the attributes."""
        if steps:
            steps.append(last := last or _Step(_rebuild_same, None))
            last.trail = self._trail
        return (*call, (steps, attrs), None, None, _fill_shell)

    def _sends_reference(self, array: _Array) -> bool:
        return False

    def _reduce_values(self, array: _Array) -> Any:
        layout = _layout(array)
        data = _raw_bytes(array)
        buffer = pickle.PickleBuffer(data) if self._protocol >= 5 else bytes(data)
        return _rebuild_array, (buffer, *layout)

    def _portable(self, value: object) -> object:
        """Return `value`, or its repr if it cannot travel."""
        if self._probing:  # It will travel one way or the other.
            return None
        if not _is_plain(value):
            probe = Pickler(io.BytesIO())
            probe._probing = True
            try:
                probe.dump(value)
            except Exception:
                return repr(value)
        return value


def dumps(obj: Any, protocol: int | None = None) -> bytes:
    """Pickle `obj` with `Pickler`. Shared arrays are stored as their values."""
    stream = io.BytesIO()
    Pickler(stream, protocol).dump(obj)
    return stream.getvalue()


def loads(data: ReadableBuffer) -> Any:
    """Unpickle `data`. That can run any code, so load only what you trust."""
    try:
        return pickle.loads(data)
    except EOFError as error:
        raise pickle.UnpicklingError("the pickle data was truncated") from error


def _helper(name: str) -> Any:
    """Find a rebuild function. Naming each to `pickle` would cost an import on both sides."""
    return globals()[name]


def _rebuild_same(value: _T) -> _T:
    return value


def _fill_shell(obj: object, state: tuple[object, dict[str, Any] | None]) -> None:
    if state[1]:
        _fill_attributes(obj, state[1])


def _is_plain(value: Any) -> bool:
    """Tell whether `value` loads without running anybody's code."""
    kind = type(value)
    if kind in _CONTAINERS:
        values = value.values() if kind is dict else ()
        return _ATOMS.issuperset(map(type, itertools.chain(value, values)))
    return kind in _ATOMS


def _native(kind: Any, name: str) -> Any:
    """Return the built-in method that `kind` inherits, past any override written in Python."""
    built_in = types.BuiltinFunctionType, types.WrapperDescriptorType
    while not isinstance(vars(kind).get(name), built_in):
        kind = kind.__base__
    return vars(kind)[name]


# ---- What the child can import


def _take_name(name: str, module: types.ModuleType | None = None) -> None:
    """Make this file's functions and classes known as module `name`."""
    for value in list(globals().values()):
        if isinstance(value, type | types.FunctionType) and value.__module__ == __name__:
            value.__module__ = name
    globals()["__name__"] = name
    if module is None:
        module = types.ModuleType(name)
        vars(module).update(globals())
    sys.modules[name] = module


@functools.cache
def _own_name() -> str:
    """Return the name under which pickles find this file, even if it was loaded by path."""
    package = __name__.rpartition(".")[0]
    reachable = not package or _importable(package)
    if not reachable or getattr(sys.modules.get(__name__), "_BYTECODE", None) is not _BYTECODE:
        name = __name__.replace(".", "_")
        while name in sys.modules:
            name += "_"
        _take_name(name)
    return __name__


def _importable(name: str) -> bool:
    """Tell whether a fresh interpreter on our path would import this module as we have it."""
    module = sys.modules.get(name)
    if module is None or name == "__main__":
        return False
    attrs = getattr(module, "__dict__", {})
    if name.partition(".")[0] in sys.stdlib_module_names or attrs.get("_BYTECODE") is _BYTECODE:
        return True
    try:
        folder = os.getcwd() if "" in sys.path else ""
    except OSError:
        folder = ""
    return _LEDGER not in attrs and _finders_have(name, attrs.get("__file__"), folder, *sys.path)


@functools.lru_cache(maxsize=1024)
def _finders_have(name: str, file: str | None, *_search_path: str) -> bool:
    package = name.rpartition(".")[0]
    if package and not _importable(package):
        return False
    if package and file is None:
        return True  # Extensions make submodules that no finder knows.
    path = getattr(sys.modules[package], "__path__", []) if package else None
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            if spec := finder.find_spec(name, path):
                if not (file and spec.origin and spec.has_location):
                    return True
                return os.path.realpath(spec.origin) == os.path.realpath(file)
    # A package may put a module of another name among its own.
    return bool(package) and sys.modules[name].__name__ != name


def _findable(obj: Any) -> bool:
    """Tell whether the child gets `obj` by importing its module and looking up its name."""
    module = getattr(obj, "__module__", None)
    if module == "__main__" or not isinstance(module, str):
        return False
    found: Any = sys.modules.get(module)
    for part in (getattr(obj, "__qualname__", None) or obj.__name__).split("."):
        found = getattr(found, part, None)
    return found is obj and _importable(module)


def _variables_of(obj: Any) -> dict[str, Any]:
    """Return the globals of the module in which `obj` says it was made."""
    return getattr(sys.modules.get(obj.__module__), "__dict__", {})


def _names_of(obj: object, variables: dict[str, Any]) -> list[str]:
    return [name for name, value in variables.copy().items() if value is obj]


def _rebuild_import(name: str) -> types.ModuleType:
    __import__(name)
    return sys.modules[name]


# ---- Modules and globals


class _Ledger:
    """Marks a module as a stand-in for another process's globals, and guards the child's own.

    Its key is the origin's process token, the module's name, the id of its globals, and whether
    `sys.modules` lists it there. One that no task brought is a snapshot, which grows stale.
    """

    shared: dict[Any, types.ModuleType] = {}  # The stand-ins that tasks share.
    sent: set[str] = set()  # The names of the globals that we have ever sent.

    def __init__(self, key: tuple[str, str, int, bool]) -> None:
        self.key, self.is_snapshot = key, _loading.message.mode != "task"
        self.arrived: dict[str, Any] = {}
        self.last_request: dict[str, int] = {}  # The last that brought each name's current value.
        self.owned: set[str] = set()

    def admit(self, variables: dict[str, Any], name: str, value: Any) -> None:
        if name in variables and variables[name] is not self.arrived.get(name, _MISSING):
            self.owned.add(name)  # It was rebound here.
        if name not in self.owned:
            variables[name] = self.arrived[name] = value
            if value is _MISSING:
                del variables[name], self.arrived[name]


def _keep_arrivals() -> None:
    """Make the globals and classes that have arrived so far this process's own."""
    for module in _Ledger.shared.values():
        ledger = vars(module)[_LEDGER]
        ledger.owned.update(ledger.arrived)
    for identity in list(_Identity.by_id.values()):
        identity.follows_sender = False


def _namespace_shell(pickler: Pickler, variables: dict[str, Any]) -> _Step:
    if variables is globals():
        return _Step(_rebuild_import, _own_name())
    name = str(variables.get("__name__"))
    for known in {getattr(variables.get("__spec__"), "name", name), name} - {"__main__"}:
        if getattr(sys.modules.get(known), "__dict__", None) is variables and _importable(known):
            return _Step(_rebuild_import, known)
    listed = getattr(sys.modules.get(name), "__dict__", None) is variables
    key = _PROCESS_TOKEN, name, id(variables), listed
    basics: dict[str, Any] = {"__name__": name, "__package__": variables.get("__package__")}
    if "__file__" in variables:
        basics["__file__"] = variables["__file__"]
    if "__path__" in variables:
        basics["__path__"] = list(variables["__path__"])
    package = sys.modules.get(name.rpartition(".")[0])  # Relative imports start from it.
    outer = pickler._stand_in(vars(package), _namespace_shell) if package else None
    key = variables[_LEDGER].key if _LEDGER in variables else key
    return _Step(_rebuild_namespace, key, basics, outer)


def _rebuild_namespace(key: Any, basics: dict[str, Any], _package: object) -> types.ModuleType:
    (process, name, _, listed), mode = key, _loading.message.mode
    if mode == "home" and process == _PROCESS_TOKEN and listed and name in sys.modules:
        return sys.modules[name]
    if mode == "task" and key in _Ledger.shared:
        return _Ledger.shared[key]
    module = types.ModuleType(name)
    vars(module).update(basics, __builtins__=sys.modules["builtins"], **{_LEDGER: _Ledger(key)})
    if mode == "task":
        _Ledger.shared[key] = module
        if listed and (name == "__main__" or name not in sys.modules):
            sys.modules[name] = module  # For get_type_hints(), plain pickle and relative imports.
    return module


def _global_steps(pickler: Pickler, variables: Any, names: Iterable[str], owner: str) -> list[Any]:
    """Return the steps that bring the named globals along, if the receiver needs them."""
    shell = pickler._stand_in(variables, _namespace_shell)
    func, (key, *_) = shell.call
    if func is _rebuild_import:
        return []
    process, _, _, listed = key
    if listed and process == pickler._home:
        return []
    stale = _LEDGER in variables and variables[_LEDGER].is_snapshot
    fill = _fill_stale_globals if stale else _fill_globals
    plain, early, late = {}, [], []
    for name in names:
        if name not in variables:
            if pickler._for_child and name in _Ledger.sent and not stale:  # It was deleted since.
                plain[name] = _Step(_helper, "_MISSING")
            continue
        _Ledger.sent.add(name)
        if _is_plain(value := variables[name]):
            plain[name] = value
            continue
        step = pickler._step(f"the global {name!r} of {owner}", fill, shell, {name: value})
        if _is_definition(value):
            early.append(step)
        else:  # Loading an instance may run code that needs the others.
            late.append(step)
    return [_Step(fill, shell, plain), *early, *late] if plain else early + late


def _fill_globals(module: types.ModuleType, values: dict[str, Any]) -> None:
    if ledger := vars(module).get(_LEDGER):  # Our real globals have none, and stay as they are.
        for name, value in values.items():
            ledger.admit(vars(module), name, value)
            ledger.last_request[name] = _loading.message.number


def _fill_stale_globals(module: types.ModuleType, values: dict[str, Any]) -> None:
    """Fill in a snapshot's globals, except those whose current values came in this message."""
    if ledger := vars(module).get(_LEDGER):
        for name, value in values.items():
            if ledger.last_request.get(name) != _loading.message.number:
                ledger.admit(vars(module), name, value)


def _is_definition(value: object) -> bool:
    kinds = type, types.ModuleType, types.FunctionType, staticmethod, classmethod, property
    return issubclass(type(value), kinds)


def _reduce_module(pickler: Pickler, module: types.ModuleType) -> Any:
    if _importable(module.__name__) and sys.modules[module.__name__] is module:
        return _rebuild_import, (module.__name__,)
    variables = vars(module)
    machinery = "__builtins__", "__loader__", "__spec__", "__path__", _LEDGER
    names = [name for name in list(variables) if name not in machinery]
    shell = _rebuild_same, (pickler._stand_in(variables, _namespace_shell),)
    return pickler._filled(shell, _global_steps(pickler, variables, names, module.__name__))


def _submodules(values: Iterable[object], attributes: frozenset[str]) -> Iterator[object]:
    """Yield the loaded submodules that code with these attribute names could reach."""
    for value in values:
        if issubclass(type(value), types.ModuleType) and "__path__" in vars(value):
            names = (f"{vars(value)['__name__']}.{attribute}" for attribute in sorted(attributes))
            found = [sys.modules[name] for name in names if name in sys.modules]
            # An alias of an outer package would lead round in a circle.
            found = [module for module in found if module.__name__ > vars(value)["__name__"]]
            yield from found
            yield from _submodules(found, attributes)


def _annotation_names(annotations: Any, variables: Mapping[str, Any]) -> Iterator[str]:
    """Yield the globals that string annotations name, as far as they hold types or modules."""
    if isinstance(annotations, dict):
        annotations = tuple(annotations.values())
    elif isinstance(annotations, types.FunctionType):  # They are lazy.
        annotations = annotations.__code__.co_consts
    for annotation in annotations if isinstance(annotations, tuple) else ():
        if type(annotation) is type:
            continue
        text = getattr(annotation, "__forward_arg__", annotation)
        if isinstance(text, str):
            for name in "".join(c if c.isalnum() or c == "_" else " " for c in text).split():
                value = variables.get(name)
                is_alias = type(value).__module__ in ("typing", "types")
                if is_alias or isinstance(value, type | types.ModuleType):
                    yield name
        else:
            yield from _annotation_names(getattr(annotation, "__args__", None), variables)


# ---- Functions


@functools.lru_cache(maxsize=1024)
def _names_used(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the globals that `code` and the code inside it read, and all the names in them."""
    import dis

    reads = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"
    used = [step.argval for step in dis.get_instructions(code) if step.opname in reads]
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            used += _names_used(constant)[0]
            names |= _names_used(constant)[1]
    return tuple(dict.fromkeys(used)), frozenset(names)


def _reduce_code(pickler: Pickler, code: types.CodeType) -> Any:
    # A notebook's cells are in no file; their lines exist only in this cache.
    entry = getattr(sys.modules.get("linecache"), "cache", {}).get(code.co_filename, ())
    source = entry if len(entry) == 4 and entry[1] is None else None
    return _rebuild_code, (sys.hexversion >> 16, marshal.dumps(code), source)


def _rebuild_code(version: int, data: bytes, source: Any) -> types.CodeType:
    if version != sys.hexversion >> 16:
        raise pickle.UnpicklingError(f"this code needs Python {version >> 8}.{version & 255}")
    code: types.CodeType = marshal.loads(data)
    if source:
        import linecache

        linecache.cache.setdefault(code.co_filename, source)
    return code


def _cell_shell(pickler: Pickler, cell: types.CellType) -> _Step:
    return _Step(_rebuild_cell)


def _cell_steps(pickler: Pickler, cell: types.CellType, label: str) -> list[_Step]:
    shell = pickler._stand_in(cell, _cell_shell)
    try:
        return [pickler._step(label, _fill_cell, shell, cell.cell_contents)]
    except ValueError:  # It is empty.
        return []


def _reduce_cell(pickler: Pickler, cell: types.CellType) -> Any:
    shell = _rebuild_same, (pickler._stand_in(cell, _cell_shell),)
    return pickler._filled(shell, _cell_steps(pickler, cell, "a cell"))


def _rebuild_cell(*contents: object) -> types.CellType:
    return types.CellType(*contents)


def _fill_cell(cell: types.CellType, contents: object) -> None:
    cell.cell_contents = contents


def _function_shell(pickler: Pickler, func: types.FunctionType) -> _Step:
    code = func.__code__
    cells = [pickler._stand_in(cell, _cell_shell) for cell in func.__closure__ or ()]
    if "__classdict__" in code.co_freevars:  # Lazy annotations see the class body through it.
        cells[code.co_freevars.index("__classdict__")] = _Step(_rebuild_cell, {})
    namespace = pickler._stand_in(func.__globals__, _namespace_shell)
    return _Step(_rebuild_function, code, namespace, func.__name__, func.__qualname__, tuple(cells))


def _reduce_function(pickler: Pickler, func: types.FunctionType) -> Any:
    if id(func) not in pickler._stand_ins and _findable(func):
        return NotImplemented
    shell, variables = pickler._stand_in(func, _function_shell), func.__globals__
    owner, (used, names) = f"{func.__qualname__}()", _names_used(func.__code__)
    attrs: dict[str, Any] = {"__module__": func.__module__, "__doc__": func.__doc__}
    lazy = getattr(func, "__annotate__", None)  # Evaluating it could fail; it goes as code.
    if annotations := lazy or func.__annotations__:
        attrs["__annotate__" if lazy else "__annotations__"] = annotations
        used += tuple(_annotation_names(annotations, variables))
    if pickler._for_child:
        used += _own_global(func, variables)
    steps = _global_steps(pickler, variables, used, owner) if used else []
    reachable = [*map(variables.get, used), *(func.__defaults__ or ())]
    if func.__closure__:
        steps += _closure_steps(pickler, func, owner)
        reachable += gc.get_referents(*func.__closure__)
    if reachable:
        steps += _submodules(reachable, names)
    for name in "__defaults__", "__kwdefaults__", "__dict__", "__type_params__":
        if (value := getattr(func, name, None)) and _is_plain(value):
            attrs[name] = value
        elif value:
            label = f"the {name} of {owner}"
            steps.append(pickler._step(label, _fill_attributes, shell, {name: value}))
    return pickler._filled((_rebuild_same, (shell,)), steps, attrs)


def _own_global(obj: Any, variables: Mapping[str, Any]) -> tuple[str, ...]:
    """Return `obj`'s name if it is a global: under it, plain pickle finds `obj` in a child."""
    name = obj.__name__
    return (name,) if variables.get(name) is obj else ()


def _closure_steps(pickler: Pickler, func: types.FunctionType, owner: str) -> list[_Step]:
    steps = []
    *_, cell_shells = pickler._stand_in(func, _function_shell).call[1]
    for index, cell in enumerate(func.__closure__ or ()):
        if (name := func.__code__.co_freevars[index]) == "__classdict__":
            names = _names_used(func.__code__)[1]  # The rest of the class body stays behind.
            body = {key: value for key, value in cell.cell_contents.items() if key in names}
            steps.append(_Step(_fill_cell, cell_shells[index], body))
        else:
            steps += _cell_steps(pickler, cell, f"the closure variable {name!r} of {owner}")
    return steps


def _rebuild_function(code: types.CodeType, module: Any, name: str, path: str, cells: Any) -> Any:
    func = types.FunctionType(code, vars(module), name, None, cells)
    func.__qualname__ = path
    return func


def _fill_attributes(obj: object, attrs: dict[str, Any]) -> None:
    for name, value in attrs.items():
        setattr(obj, name, value)


def _reduce_method(pickler: Pickler, method: Any) -> Any:
    obj, name = method.__self__, getattr(method, "__name__", "")
    owner = obj if isinstance(obj, type) else type(obj)
    # A copy of `random.randint` would take the generator along, and repeat its numbers.
    if _variables_of(owner).get(name) is method and _importable(owner.__module__):
        return _rebuild_constant, (owner.__module__, name)
    if type(method) is types.BuiltinFunctionType:
        return NotImplemented
    if _findable(owner):
        found = getattr(owner, name, None)
        if getattr(found, "__func__", found) is method.__func__:
            return _rebuild_method, (owner, name, obj)
    return types.MethodType, (method.__func__, obj)


def _rebuild_method(owner: type, name: str, obj: object) -> types.MethodType:
    found = getattr(owner, name)
    return types.MethodType(getattr(found, "__func__", found), obj)


def _reduce_lru_cache(pickler: Pickler, wrapper: Any) -> Any:
    if _findable(wrapper):
        return NotImplemented
    return _rebuild_lru_cache, (wrapper.__wrapped__, wrapper.cache_parameters()), vars(wrapper)


def _rebuild_lru_cache(func: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(func)


# ---- Classes


class _Identity:
    """Lets a class or type variable that travels by value be the same object when it returns."""

    by_id: dict[int, _Identity] = {}  # A metaclass may redefine hashing.
    by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def __init__(self, obj: object, token: str, *, foreign: bool) -> None:
        self.token, self.complete, self.follows_sender = token, not foreign, foreign
        self._ref = weakref.ref(obj, functools.partial(self.by_id.pop, id(obj)))
        self.by_token[token] = obj

    @classmethod
    def token_of(cls, obj: object) -> str:
        known = cls.by_id.get(id(obj)) or cls(obj, os.urandom(16).hex(), foreign=False)
        return cls.by_id.setdefault(id(obj), known).token

    @classmethod
    def accepts_changes(cls, obj: object) -> bool:
        known = cls.by_id[id(obj)]
        return not known.complete or (known.follows_sender and _loading.message.mode == "task")


def _rebuild_once(token: str, make: Callable[..., Any], *args: Any) -> Any:
    obj = _Identity.by_token.get(token)
    if obj is None:
        made = make(*args)
        obj = _Identity.by_token.setdefault(token, made)  # Another thread may have been quicker.
        _Identity.by_id.setdefault(id(obj), _Identity(obj, token, foreign=True))
    return obj


def _identify_classes() -> None:
    """Give every class without an importable name its token, so that a fork knows it too."""
    found: dict[int, type] = {}
    importable = functools.cache(_importable)
    todo: list[type] = [object]
    while todo:
        subclasses: list[type] = type.__subclasses__(todo.pop())
        for cls in subclasses:
            if id(cls) not in found:
                found[id(cls)] = cls
                todo.append(cls)
                module = vars(cls).get("__module__")
                listed = sys.modules.get(module) if isinstance(module, str) else None
                named = getattr(listed, "__dict__", {}).get(cls.__name__) is cls
                if isinstance(module, str) and not (named and importable(module)):
                    _Identity.token_of(cls)


def _reduce_class(pickler: Pickler, cls: type) -> Any:
    if cls.__flags__ & 1 << 8:  # It is immutable, so it was written in C.
        if cls.__module__ == "builtins":  # Quicker than pickle's import, and finds `function` too.
            return _reduce_constant(cls, "types" if id(cls) in _constants("types") else "builtins")
        return NotImplemented
    if _findable(cls):
        return NotImplemented
    if _importable(cls.__module__) and (names := _names_of(cls, _variables_of(cls))):
        return _rebuild_constant, (cls.__module__, names[0])  # A factory made it, under that name.
    body = _class_body(cls)
    blank = dict.fromkeys(body) | {"__qualname__": cls.__qualname__, "__module__": cls.__module__}
    if "__slots__" in body:
        blank["__slots__"] = body["__slots__"]
    token = _Identity.token_of(cls)
    shell = _rebuild_once, (token, _rebuild_class, type(cls), cls.__name__, cls.__bases__, blank)
    steps = _class_steps(pickler, cls, body)
    if pickler._for_child and (variables := _variables_of(cls)):
        annotations = body.get("__annotations__") or body.get("__annotate_func__")
        used = [*_annotation_names(annotations, variables), *_own_global(cls, variables)]
        steps += _global_steps(pickler, variables, used, cls.__qualname__)
    return pickler._filled(shell, steps, last=_Step(_fill_class_last, cls, _registrations(cls)))


def _registrations(cls: type) -> list[tuple[type, type]]:
    """Return the (ABC, subclass) pairs of `register` calls on `cls`, or for it on standard ABCs."""
    subclasses = [ref() for ref in _abc._get_dump(cls)[0]] if "_abc_impl" in vars(cls) else []
    pairs = [(cls, subclass) for subclass in subclasses if subclass is not None]
    if type(cls).__hash__ is type.__hash__:  # Otherwise ABCs cannot even look it up.
        for name in "Sequence", "Mapping", "Set", "Number":
            module = sys.modules.get("numbers" if name == "Number" else "_collections_abc")
            base = getattr(module, name, None)
            if base and issubclass(cls, base) and base not in cls.__mro__:
                abcs = [
                    kind for kind in vars(module).values() if base in getattr(kind, "__mro__", ())
                ]
                pairs += [(kind, cls) for kind in abcs if issubclass(cls, kind)]
    return pairs


def _class_body(cls: type) -> dict[str, Any]:
    """Return the attributes of a class, less those that come with making it."""
    body = vars(cls).copy()
    for name in "_abc_impl", "__slotnames__", "__dict__", "__weakref__", "__classdictcell__":
        if not isinstance(body.get(name), property):
            body.pop(name, None)
    slot = types.MemberDescriptorType
    return {k: v for k, v in body.items() if type(v) is not slot or v.__objclass__ is not cls}


def _class_steps(pickler: Pickler, cls: type, body: dict[str, Any]) -> list[_Step]:
    """Return the steps that fill a class, in the order that lets its instances load soonest."""
    plain, shells, special, hooks, methods = {}, {}, {}, {}, {}
    descriptors, data = list[_Step](), list[_Step]()
    for name, value in body.items():
        func = value.__func__ if type(value) is staticmethod else value
        if type(func) is types.FunctionType and not _findable(func):
            # A method's globals may hold an instance, whose loading calls other methods.
            shell = pickler._stand_in(func, _function_shell)
            shells[name] = shell if func is value else _Step(staticmethod, shell)
            if name in ("__new__", "__setstate__", "__hash__", "__eq__"):
                hooks[name] = value
            else:
                methods[name] = value
        elif name == "__parameters__" or _is_plain(value):  # `cls[T]` needs the former.
            plain[name] = value
        elif name.startswith("__"):
            special[name] = value
        else:
            label = f"the attribute {name!r} of {cls.__qualname__}"
            step = pickler._step(label, _fill_class, cls, {name: value})
            (descriptors if _is_definition(value) else data).append(step)
    label = f"the class {cls.__qualname__}"
    steps = [_Step(_fill_class_early, cls, plain, shells)]
    steps += [pickler._step(label, _fill_class, cls, special)] if special else []
    if descriptors:  # Their globals may hold instances too, so the hooks are filled before them.
        steps += [*hooks.values(), *descriptors]
    return [*steps, pickler._step(label, _fill_class, cls, hooks | methods), *data]


class _ClassCatcher:
    """Takes a class out of `type.__new__` just before `__init_subclass__` would run again."""

    caught: Any = None

    def __set_name__(self, owner: type, name: str) -> None:
        self.caught = owner
        raise RuntimeError


def _rebuild_class(meta: type, name: str, bases: tuple[type, ...], blank: dict[str, Any]) -> Any:
    catcher = _ClassCatcher()
    try:
        _native(meta, "__new__")(meta, name, bases, {**blank, "<catcher>": catcher})
    except RuntimeError:
        if catcher.caught is None:
            raise
    cls, catcher.caught = catcher.caught, None
    for extra in {"<catcher>", "__hash__"} & vars(cls).keys() - blank.keys():
        _native(meta, "__delattr__")(cls, extra)
    _native(meta, "__init__")(cls, name, bases, blank)
    if issubclass(meta, sys.modules["abc"].ABCMeta):
        _abc._abc_init(cls)
    return cls


def _fill_class_early(cls: type, plain: dict[str, Any], shells: dict[str, Any]) -> None:
    _fill_class(cls, plain)
    if not _Identity.by_id[id(cls)].complete:
        _fill_class(cls, {name: shell for name, shell in shells.items() if not vars(cls)[name]})


def _fill_class(cls: type, attrs: dict[str, Any]) -> None:
    if _Identity.accepts_changes(cls):
        meta, assign = type(cls), _native(type(cls), "__setattr__")
        for name, value in attrs.items():
            hook = next((vars(base)[name] for base in meta.__mro__ if name in vars(base)), None)
            if hasattr(type(hook), "__set__") and name != "__abstractmethods__":
                # Assigning would call the metaclass's descriptor. The second line clears caches.
                gc.get_referents(vars(cls))[0][name] = value
                assign(cls, "__qualname__", cls.__qualname__)
            else:
                assign(cls, name, value)


def _fill_class_last(cls: type, registrations: list[tuple[type, type]]) -> None:
    if _Identity.accepts_changes(cls):
        for base, subclass in registrations:
            _abc._abc_register(base, subclass)
        _Identity.by_id[id(cls)].complete = True


def _reduce_member(pickler: Pickler, member: Any) -> Any:
    """Reduce a member of an enum that travels by value, and so may not be complete yet."""
    base = _native(type(member), "__new__").__self__
    if hasattr(base, "__getnewargs__"):
        args = base.__getnewargs__(member)
    else:
        args = () if base is object else base.__reduce__(member)[1]
    shell = type(member), member._name_, member._value_, args
    return _rebuild_member, shell, vars(member), None, None, _fill_member


def _rebuild_member(cls: Any, name: str | None, value: Any, args: tuple[Any, ...]) -> Any:
    if _Identity.by_id[id(cls)].complete:
        return cls._member_map_[name] if name in cls._member_map_ else cls(value)
    member = _native(cls, "__new__")(cls, *args)
    vars(member).update(_name_=name, _value_=value)
    return member


def _fill_member(member: Any, attrs: dict[str, Any]) -> None:
    if _Identity.accepts_changes(type(member)):
        vars(member).update(attrs)


def _lazy(obj: object, name: str, fallback: object) -> Any:
    """Evaluate a lazy attribute, which may name what exists only for type checkers."""
    try:
        return getattr(obj, name, fallback)
    except NameError:
        return fallback


def _reduce_typing_name(pickler: Pickler, obj: Any) -> Any:
    """Reduce a type variable or NewType, which `pickle` would look up by name."""
    if id(obj) in pickler._stand_ins:  # It is a parameter of an alias, which makes its own.
        return pickler._stand_ins[id(obj)][1].call
    if _findable(obj):
        return NotImplemented
    args = (obj.__supertype__,) if hasattr(obj, "__supertype__") else ()
    args += _lazy(obj, "__constraints__", ())
    flags = "bound", "covariant", "contravariant", "infer_variance"
    options = {flag: value for flag in flags if (value := _lazy(obj, f"__{flag}__", None))}
    if options.get("bound") is type(None):  # How a ParamSpec says that it has none.
        del options["bound"]
    if hasattr(obj, "has_default") and obj.has_default():
        options["default"] = _lazy(obj, "__default__", object)
    make = functools.partial(obj.__class__, obj.__name__, *args, **options)
    return _rebuild_once, (_Identity.token_of(obj), _rebuild_typing_name, make, obj.__module__)


def _rebuild_typing_name(make: Callable[[], Any], module: str) -> Any:
    obj = make()
    obj.__module__ = module
    return obj


def _reduce_alias(pickler: Pickler, alias: Any) -> Any:
    """Reduce a `type` statement's alias. Only that statement makes one that can refer to itself."""
    if _findable(alias):
        return NotImplemented
    stars = {"TypeVarTuple": "*", "ParamSpec": "**"}
    params = [stars.get(type(p).__name__, "") + p.__name__ for p in alias.__type_params__]
    box: list[Any] = []
    shell = _Step(_rebuild_alias, alias.__module__, alias.__name__, params, box)
    for index, param in enumerate(alias.__type_params__):
        own = _Step(getattr, shell, "__type_params__")
        pickler._stand_ins[id(param)] = param, _Step(tuple.__getitem__, own, index)
    fill = _Step(list.append, box, _lazy(alias, "__value__", object))
    return pickler._filled((_rebuild_same, (shell,)), [fill])


def _rebuild_alias(module: str, name: str, params: list[str], box: list[Any]) -> Any:
    variables = {"__name__": module, "__box__": box}
    exec(f"type {name}{'[' + ', '.join(params) + ']' if params else ''} = __box__[0]", variables)
    return variables[name]


def _reduce_forward_ref(pickler: Pickler, ref: Any) -> Any:
    options = {"module": ref.__forward_module__, "is_class": ref.__forward_is_class__}
    return functools.partial(ref.__class__, **options), (ref.__forward_arg__,)


# ---- Exceptions, arrays and other objects that `pickle` gets wrong


def _reduce_exception(pickler: Pickler, error: Any) -> Any:
    """Reduce an exception without its `__init__`. A part that cannot travel becomes its repr."""
    portable = pickler._portable
    fields: list[Any] = [(BaseException, "args", tuple(map(portable, error.args)))]
    for base in type(error).__mro__[:-1]:
        built_in = base.__module__ == "builtins"
        for name, field in vars(base).items():
            is_field = type(field) is types.MemberDescriptorType or name == "characters_written"
            # AttributeError.obj may be any huge object, and a group's fields go to `__new__`.
            if is_field and not (built_in and name in ("obj", "message", "exceptions")):
                with contextlib.suppress(AttributeError):
                    if (value := field.__get__(error)) is not None or not built_in:
                        fields.append((base, name, portable(value)))
    if isinstance(error.__getstate__, types.MethodType):
        state = error.__getstate__()
    else:
        state = {name: portable(value) for name, value in vars(error).items()}
    args = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    return _rebuild_exception, (type(error), args), (fields, state), None, None, _fill_exception


def _rebuild_exception(kind: type, args: tuple[Any, ...]) -> Any:
    return _native(kind, "__new__")(kind, *args)


def _fill_exception(error: Any, parts: tuple[list[tuple[type, str, Any]], Any]) -> None:
    fields, state = parts
    for base, name, value in fields:
        vars(base)[name].__set__(error, value)
    if isinstance(error.__setstate__, types.MethodType):
        error.__setstate__(state)
    else:
        vars(error).update(state or {})


def _reduce_array(pickler: Pickler, array: _Array) -> Any:
    import numpy

    if type(array) not in (numpy.ndarray, numpy.memmap):
        hook = type(array).__setstate__
        masked = getattr(hook, "__qualname__", "") == "MaskedArray.__setstate__"  # It would copy.
        if not (hook is numpy.ndarray.__setstate__ or (masked and pickler._sends_reference(array))):
            return NotImplemented
        plain, state = numpy.asarray(array), object.__getstate__(array)
        return numpy.ndarray.view, (plain, type(array)), state, None, None, _fill_state
    if array.dtype.hasobject or not array.itemsize:
        return numpy.asarray(array).__reduce__()
    return pickler._reduce_values(numpy.asarray(array))


def _layout(array: _Array) -> tuple[tuple[int, ...], Any, Literal["C", "F"]]:
    dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype  # Quicker to pickle.
    return array.shape, dtype, "F" if array.flags.fnc else "C"


def _raw_bytes(array: _Array) -> memoryview:
    import numpy

    flat = array.ravel(_layout(array)[2])
    return numpy.frombuffer(flat, "u1").data if array.nbytes else memoryview(b"")


def _rebuild_array(data: Any, shape: Any, dtype: Any, order: Literal["C", "F"]) -> _Array:
    import numpy

    buffer = data if memoryview(data) else None
    array: _Array = numpy.ndarray(shape, dtype, buffer, order=order)
    return array if array.flags.behaved else array.copy(order)


def _fill_state(obj: object, state: Any) -> None:
    attrs, slots = state if isinstance(state, tuple) else (state, {})
    if attrs:
        vars(obj).update(attrs)
    _fill_attributes(obj, slots)


def _reduce_descriptor(pickler: Pickler, obj: Any) -> Any:
    state: Any = object.__getstate__(obj)
    base: Any
    args: tuple[Any, ...]
    if isinstance(obj, property):
        base, args = property, (obj.fget, obj.fset, obj.fdel, obj.__doc__)
    elif isinstance(obj, functools.cached_property):
        base, args = functools.cached_property, (obj.func,)
        state = {name: value for name, value in state.items() if name != "lock"}
    elif isinstance(obj, functools.partialmethod):
        base, args = functools.partialmethod, (obj.func,)
    else:
        base, args = _native(type(obj), "__new__").__self__, (obj.__func__,)
    return _rebuild_descriptor, (type(obj), base, *args), state


def _rebuild_descriptor(kind: type, base: Any, *args: Any) -> Any:
    obj = base.__new__(kind, *args)
    base.__init__(obj, *args)
    return obj


def _reduce_weak_dict(pickler: Pickler, mapping: Any) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _reduce_weak_ref(pickler: Pickler, ref: Any) -> Any:
    target = ref()
    return (weakref.ref, (set(),)) if target is None else (type(ref), (target,))


def _reduce_memoryview(pickler: Pickler, view: memoryview) -> Any:
    data = view.tobytes() if view.readonly else bytearray(view)
    _rebuild_memoryview(data, view.format, view.shape)  # An exotic format fails in the sender.
    return _rebuild_memoryview, (data, view.format, view.shape)


def _rebuild_memoryview(data: bytes | bytearray, code: Any, shape: Any) -> Any:
    return memoryview(data).cast(code, shape) if data else memoryview(data).cast(code)


def _streams() -> dict[str, object]:
    names = "stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__"
    return {name: getattr(sys, name, None) for name in names}


def _reduce_stream(pickler: Pickler, stream: object) -> Any:
    names = _names_of(stream, _streams())
    return (_rebuild_constant, ("sys", names[0])) if names else NotImplemented


# An `object()` is there to be compared by identity, and takes no weak reference.
_markers: dict[str, object] = {}
_marker_tokens: dict[object, str] = {}


def _reduce_marker(pickler: Pickler, marker: Any) -> Any:
    named = type(marker) is not object
    if named and _findable(marker):
        return NotImplemented
    token = _marker_tokens.setdefault(marker, os.urandom(16).hex())
    _markers[token] = marker
    for module, names in _marker_homes(len(sys.modules)).get(marker, {}).items():
        if _importable(module):
            return _rebuild_marker, (token, _rebuild_library_marker, (object, module, names))
    return _rebuild_marker, (token, type(marker), (marker.__name__,) if named else ())


@functools.lru_cache(maxsize=1)
def _marker_homes(_module_count: int) -> dict[object, dict[str, list[str]]]:
    """Return the modules in which each `object()` is a global, with its names there."""
    homes: dict[object, dict[str, list[str]]] = {}
    for module_name, module in sys.modules.copy().items():
        if type(module) is types.ModuleType:  # Looking into a lazy one would load it.
            for name, value in vars(module).copy().items():
                if type(value) is object:
                    homes.setdefault(value, {}).setdefault(module_name, []).append(name)
    return homes


def _reduce_blank(pickler: Pickler, obj: object) -> Any:
    """Reduce an instance of a private class. With no state, a library's global is a sentinel."""
    names = object.__getstate__(obj) is None and _names_of(obj, _variables_of(type(obj)))
    if not names or obj.__getstate__() is not None:
        return NotImplemented
    return _rebuild_library_marker, (type(obj), type(obj).__module__, names)


def _rebuild_library_marker(kind: type, module: str, names: list[str]) -> object:
    """Return the library's object of these names, or a new one if the sender has rebound them."""
    with contextlib.suppress(ImportError):
        variables = vars(_rebuild_import(module))
        for found in map(variables.get, names):
            if type(found) is kind and set(_names_of(found, variables)) <= set(names):
                return found
    return object.__new__(kind)


def _rebuild_marker(token: str, kind: Any, args: tuple[Any, ...]) -> object:
    marker = _markers.setdefault(token, kind(*args))
    _marker_tokens[marker] = token
    return marker


def _reduce_sentinel(pickler: Pickler, obj: object) -> Any:
    """Reduce an object such as `dataclasses.MISSING` or `os.environ`, of which there is one."""
    return _reduce_constant(obj, type(obj).__module__)


def _reduce_constant(obj: object, module: str) -> Any:
    name = _constants(module).get(id(obj))
    if name is None or getattr(sys.modules[module], name, None) is not obj:
        return NotImplemented
    return _rebuild_constant, (module, name)


@functools.cache
def _constants(module: str) -> dict[int, str]:
    return {id(value): name for name, value in reversed(vars(sys.modules[module]).copy().items())}


def _rebuild_constant(module: str, name: str) -> Any:
    return getattr(_rebuild_import(module), name)


_EXACT_REDUCERS: dict[type, _Reducer] = {
    type: _reduce_class,
    types.FunctionType: _reduce_function,
    types.MethodType: _reduce_method,
    types.BuiltinFunctionType: _reduce_method,
    object: _reduce_marker,
    types.CodeType: _reduce_code,
    types.CellType: _reduce_cell,
    types.MappingProxyType: lambda _, proxy: (types.MappingProxyType, (dict(proxy),)),
    memoryview: _reduce_memoryview,
    struct.Struct: lambda _, layout: (struct.Struct, (layout.format,)),
    weakref.ref: _reduce_weak_ref,
    weakref.WeakMethod: _reduce_weak_ref,
    weakref.ProxyType: lambda _, proxy: (weakref.proxy, (proxy.__repr__.__self__,)),
}


# These also serve subclasses with no pickling of their own. Names spare us importing the types.
_REDUCERS: dict[tuple[str, str], _Reducer] = {
    ("builtins", "BaseException"): _reduce_exception,
    ("builtins", "module"): _reduce_module,
    ("builtins", "lazy_import"): lambda _, lazy: (_rebuild_same, (lazy.resolve(),)),
    ("builtins", "sentinel"): _reduce_marker,
    ("builtins", "property"): _reduce_descriptor,
    ("builtins", "classmethod"): _reduce_descriptor,
    ("builtins", "staticmethod"): _reduce_descriptor,
    ("builtins", "dict_keys"): lambda _, view: (dict.keys, (dict.fromkeys(view),)),
    ("builtins", "dict_values"): lambda _, view: (dict.values, (dict(enumerate(view)),)),
    ("builtins", "dict_items"): lambda _, view: (dict.items, (dict(view),)),
    ("functools", "cached_property"): _reduce_descriptor,
    ("functools", "partialmethod"): _reduce_descriptor,
    ("functools", "_lru_cache_wrapper"): _reduce_lru_cache,
    ("weakref", "WeakKeyDictionary"): _reduce_weak_dict,
    ("weakref", "WeakValueDictionary"): _reduce_weak_dict,
    ("typing", "NewType"): _reduce_typing_name,
    ("typing", "ParamSpec"): _reduce_typing_name,
    ("typing", "TypeVar"): _reduce_typing_name,
    ("typing", "TypeVarTuple"): _reduce_typing_name,
    ("typing", "TypeAliasType"): _reduce_alias,
    ("typing", "ForwardRef"): _reduce_forward_ref,
    ("annotationlib", "ForwardRef"): _reduce_forward_ref,
    ("numpy", "ndarray"): _reduce_array,
    ("numpy.ma", "MaskedArray"): _reduce_array,
    ("numpy.ma.core", "MaskedArray"): _reduce_array,
}


@functools.lru_cache(maxsize=256)
def _reducer_for(kind: type) -> _Reducer | None:
    if issubclass(kind, type):
        return _reduce_class
    if "enum" in sys.modules and issubclass(kind, sys.modules["enum"].Enum):
        return None if _findable(kind) else _reduce_member
    for base in kind.__mro__[:-1]:
        module = str(base.__module__)
        if reducer := _REDUCERS.get((module, base.__name__)):
            return reducer
        if module != "builtins" and ("__reduce__" in vars(base) or "__reduce_ex__" in vars(base)):
            return None
    if kind.__module__ in ("dataclasses", "functools", "os"):
        return _reduce_sentinel
    is_bare = kind.__name__.startswith("_") and kind.__bases__ == (object,) and _findable(kind)
    return _reduce_blank if is_bare else None


_HELPERS = {obj for name, obj in globals().items() if name.startswith(("_rebuild_", "_fill_"))}


# ==== Shared memory ===============================================================================

_ALIGNMENT = 64
# The socket is faster while a message fits its buffer, and for tiny arrays in any message.
_SOCKET_BYTES, _TINY_ARRAY = 192 << 10, 16 << 10
_MOST_MAPPINGS = 16384  # Linux allows a process 65,530 by default.


def _aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return -(-size // unit) * unit


def _inode(file: _File) -> tuple[tuple[int, int], int]:
    """Return a file's identity, which is the same for all its descriptors, and its size."""
    status = os.fstat(file.fileno())
    return (status.st_dev, status.st_ino), status.st_size


class _Attachable:
    """An object that travels only in a message between processes, not through plain `dumps`."""

    def _reduce_in_message(self, pickler: _MessagePickler) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> Any:
        raise pickle.PicklingError(f"{self!r} can be sent to a process, but not stored or copied")


class _Segment(_Attachable):
    """Memory that processes share by reference. It is its arrays' base, and goes with the last."""

    _known: weakref.WeakValueDictionary[object, _Segment] = weakref.WeakValueDictionary()

    def __init__(self, file: _File) -> None:
        identity, self.size = _inode(file)
        self.file, self.mapping = file, _Mapping(file, self.size)
        self.__array_interface__ = self.mapping.__array_interface__
        self._after_fork()
        self._known[identity] = _forks.call(self, "_after_fork")

    def _after_fork(self) -> None:
        self.locks = _FileLocks(self.file)

    @classmethod
    def create(cls, size: int, label: str = "taskproc") -> _Segment:
        _require_posix("shared memory")
        if size > _physical_memory():  # The kernel would agree, and kill us when we touch it.
            raise MemoryError(f"cannot share {size:,} bytes, which is more than this machine has")
        try:
            return cls(_anonymous_file(max(size, 1), label))
        except OSError as error:
            raise _out_of_descriptors() if error.errno == errno.EMFILE else error from None

    @classmethod
    def adopt(cls, file: _File) -> _Segment:
        """Return this process's one segment for `file`, and take the descriptor over."""
        with _forks.lock:
            segment = cls._known.get(_inode(file)[0])
            if segment is None:
                return cls(file)
            segment.locks.discard(file)
            return segment

    @classmethod
    def at(cls, address: int) -> _Segment | None:
        for ref in cls._known.valuerefs():  # A list, which other threads do not change.
            if (segment := ref()) and 0 <= address - segment.mapping.address < segment.size:
                return segment
        return None

    def view(self, shape: Any, dtype: Any, offset: int = 0, **layout: Any) -> _Array:
        import numpy

        return numpy.ndarray(shape, dtype, numpy.asarray(self), offset, **layout)

    def _reduce_in_message(self, pickler: _MessagePickler) -> Any:
        return _rebuild_segment, (pickler.attach(self.file),)

    def __repr__(self) -> str:
        return "a shared lock or store"


def _rebuild_segment(index: int) -> _Segment:
    return _Segment.adopt(_attached(index))


def _rebuild_view(segment: _Segment, shape: Any, dtype: Any, place: Any, writable: bool) -> _Array:
    array = segment.view(shape, dtype, place[0], strides=place[1])
    array.flags.writeable = writable
    return array


def _out_of_descriptors() -> OSError:
    advice = "each shared array and connection holds one; drop some, or raise `ulimit -n`"
    return OSError(errno.EMFILE, f"this process is at its limit of file descriptors: {advice}")


def _segment_of(array: _Array) -> _Segment | None:
    """Return the segment that holds the items of a plain `ndarray`, if one does."""
    ndarray = type(array)
    owner: Any = array
    while type(owner) is memoryview or (type(owner) is ndarray and not owner.flags.owndata):
        owner = owner.obj if type(owner) is memoryview else owner.base
    if type(owner) in (ndarray, bytes, bytearray, _Loan):
        return None
    # A tensor, a DLPack capsule or a ctypes pointer does not say whose memory it shows.
    return owner if type(owner) is _Segment else _Segment.at(_address(array))


def _address(array: _Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def shared_zeros(
    shape: int | Sequence[int], dtype: DTypeLike = float, order: Literal["C", "F"] = "C"
) -> NDArray[Any]:
    """Return an array of zeros that is sent by reference: all processes see the same memory.

    It holds one descriptor until its last view is gone. Raises TypeError for object and
    variable-width dtypes, MemoryError above the machine's memory, OSError at the descriptor limit.
    """
    import numpy

    dtype = numpy.dtype(dtype)
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(f"dtype {dtype} cannot be shared: its items are not of one fixed width")
    count = numpy.broadcast_to(False, shape).size  # Checks the shape, and allocates nothing.
    return _Segment.create(count * dtype.itemsize).view(shape, dtype, order=order)


def as_shared(array: ArrayLike) -> NDArray[Any]:
    """Return `array` itself if it is shared, and otherwise a shared copy."""
    import numpy

    if isinstance(array, numpy.ndarray) and is_shared(array):
        return array
    array = numpy.asarray(array)
    shared = shared_zeros(array.shape, array.dtype, _layout(array)[2])
    shared[...] = array
    return shared


def is_shared(array: object) -> bool:
    """Tell whether `array` is from `shared_zeros` or `as_shared`, or is a view of such an array."""
    array = array.obj if isinstance(array, memoryview) else array
    if not hasattr(array, "__array_interface__"):
        return False
    import numpy

    return _segment_of(numpy.asarray(array)) is not None


# ---- Large ordinary arrays
#
# They are the cargo of a carrier: memory that the sender fills, lends and uses again. Its first
# bytes say whether the receiver still uses it, and whether the sender has let it go.
#
#   sender                            message        receiver
#   _Spares keeps a _Carrier  ---->   _Parcel  --->  _Berths keeps its mapping, a _Berth
#          ^                                         a _Loan holds that while arrays use it
#          +------------- the last array is dropped, and the flag goes down -----------+

_CARGO_START = 4096


class _Flagged:
    IN_USE, DROPPED = 0, 1  # Not globals, which are gone when finalizers run at exit.
    flags: memoryview


class _Carrier(_Flagged):
    """The sender's side of a carrier."""

    _pid = 0

    def __init__(self, file: _File, capacity: int) -> None:
        self.file, self.capacity, self.age = file, capacity, 0
        self._mapping: _Mapping | None = None
        self._page = _Mapping(file, _CARGO_START)
        self.flags, self._fresh = self._page.head(), True
        self._pid = os.getpid()

    def fill(self, cargo: list[tuple[int, _Array]]) -> None:
        import numpy

        for offset, array in cargo:
            order = _layout(array)[2]
            if self._fresh and array.flags.forc:  # This spares a fault and zeroing for each page.
                _write_at(self.file, _raw_bytes(array), offset)
                continue
            if self._mapping is None:
                self._mapping = _Mapping(self.file, self.capacity, "warm")
            memory = numpy.asarray(self._mapping)
            numpy.ndarray(array.shape, array.dtype, memory, offset, order=order)[...] = array
        self._fresh = False

    def __del__(self, _getpid: Any = os.getpid, _truncate: Any = os.ftruncate) -> None:
        if self._pid == _getpid():
            self.flags[self.DROPPED] = True
            if not self.flags[self.IN_USE]:  # The receiver's mapping would keep the pages alive.
                _truncate(self.file.fileno(), len(self.flags))


class _Spares:
    """The carriers that one sender may use again."""

    def __init__(self, limit: int = 4) -> None:
        self._limit = limit
        self.close()

    def close(self) -> None:
        self._lock = _Lock()  # In a forked copy, a thread that is gone may hold the old one.
        self.carriers: list[_Carrier] = []

    def grow_older(self, by: int) -> None:
        """Let go of the carriers that recent messages had no use for.

        A large message counts 8 and a small one 1, so a few replies in between cost no carrier.
        """
        with self._lock:
            for carrier in self.carriers:
                carrier.age += by
            self.carriers = [kept for kept in self.carriers if kept.age <= 16 * self._limit]

    def load(self, cargo: list[tuple[int, _Array]], size: int) -> _Carrier | None:
        """Copy the arrays into a carrier, or return None if descriptors or mappings run low."""
        self.grow_older(8)
        try:
            carrier = self._take(size)
            if carrier is not None:
                carrier.fill(cargo)
        except OSError:
            return None
        return carrier

    def _take(self, size: int) -> _Carrier | None:
        with self._lock:
            fitting = (c for c in reversed(self.carriers) if size <= c.capacity <= 2 * size)
            if carrier := next((c for c in fitting if not c.flags[c.IN_USE]), None):
                self.carriers.remove(carrier)
            else:
                capacity = _aligned(size, 1 << (size.bit_length() - 4))  # Suits similar sizes too.
                file = _anonymous_file(capacity)
                if not _can_spare(file) or _Mapping.count > _MOST_MAPPINGS:
                    return None
                carrier = _Carrier(file, capacity)
                _private(self)
            carrier.flags[carrier.IN_USE], carrier.age = True, 0
            self.carriers = [*self.carriers, carrier][-self._limit :]
            return carrier


class _Berth(_Flagged):
    """The receiver's side of a carrier. It is mapped once, and holds no descriptor."""

    def __init__(self, file: _File, size: int) -> None:
        self.mapping = _Mapping(file, size)
        self.flags = self.mapping.head()
        # Never touched, so on Linux it shows the file as it is at the time of a fork.
        self.private_twin: _Mapping | None = _Mapping(file, size, "private")


class _Berths(dict[object, _Berth]):
    """One receiver's mapped carriers that no array uses at present."""

    def unload(self, file: _File) -> _Array:
        """Return the bytes in a carrier, which the sender gets back when they are dropped."""
        import numpy

        identity, size = _inode(file)
        with _forks.lock, contextlib.suppress(OSError):
            berth = self.pop(identity, None)
            # A copy. Listing the items could start the collector, whose loans add to them.
            for rank, (key, idle) in enumerate(reversed(self.copy().items())):
                if idle.flags[idle.DROPPED] or rank >= 8:
                    self.pop(key, None)
            if berth is not None and berth.private_twin is not None:
                return numpy.asarray(_Loan(berth, self, identity))
            if _Mapping.can_replace() and _Mapping.count < _MOST_MAPPINGS:
                return numpy.asarray(_Loan(_Berth(file, size), self, identity))
        copy = numpy.empty(size, "u1")
        for start in range(0, size, 1 << 20):
            copy.data[start : start + (1 << 20)] = _pread(file.fileno(), 1 << 20, start)
        _write_at(file, b"\0", _Flagged.IN_USE)
        return copy


class _Loan:
    """The base of the arrays that arrived in one carrier."""

    def __init__(self, berth: _Berth, home: _Berths, identity: object) -> None:
        self._berth, self._home, self._identity = berth, weakref.ref(home), identity
        self.__array_interface__ = berth.mapping.__array_interface__
        _forks.call(self, "_before_fork")

    def _before_fork(self) -> None:
        """Keep a fork from sharing our writes. The flags turn private too, so the loan is final."""
        if twin := self._berth.private_twin:
            self._berth.private_twin = None
            self._berth.mapping.replace(twin)

    def __del__(self) -> None:
        berth, home = self._berth, self._home()
        if home is not None and berth.private_twin and not berth.flags[berth.DROPPED]:
            home[self._identity] = berth
        berth.flags[berth.IN_USE] = False


class _Parcel:
    """The descriptors that come with one message. If it has a carrier, that is the last."""

    _cargo: _Array | None = None

    def __init__(self, berths: _Berths, reserve: _Reserve) -> None:
        self._berths, self._reserve, self._batches = berths, reserve, _Batches()
        self.files: list[_File] = []

    def receive(self, sock: _Socket, count: int) -> None:
        while len(self._batches) * _FILES_PER_BATCH < count:
            self._reserve.release()
            sock.receive_files(self._batches)

    @contextlib.contextmanager
    def opened(self, count: int) -> Iterator[None]:
        """Make `files` and `cargo` available, and then close whatever nobody took."""
        try:
            self.files = self._batches.take()
            if len(self.files) < count:
                raise _out_of_descriptors()
            yield
        finally:
            self.files, self._cargo = [], None
            self._reserve.refill()

    def cargo(self) -> _Array:
        if self._cargo is None:
            self._cargo = self._berths.unload(self.files[-1])
        return self._cargo


def _attached(index: int) -> _File:
    return _File(_loading.message.parcel.files[index].detach())


def _rebuild_cargo(offset: int, shape: Any, dtype: Any, order: Literal["C", "F"]) -> _Array:
    import numpy

    cargo = _loading.message.parcel.cargo()
    array: _Array = numpy.ndarray(shape, dtype, cargo, offset, order=order)
    # Whoever keeps a small array is not to keep a large carrier with it.
    return array.copy(order) if array.nbytes < min(cargo.nbytes // 8, 1 << 20) else array


class _MessagePickler(Pickler):
    """Pickles for a live receiver: it sets descriptors and large arrays aside."""

    __init__ = pickle.Pickler.__init__  # Ours would double the cost of a small message.
    _for_child = True
    carry = False
    cargo_end = _array_bytes = 0
    cargo: Any = ()
    files: Any = ()

    def attach(self, file: _File) -> int:
        self.files = self.files or []
        self.files.append(file)
        return len(self.files) - 1

    def _choose(self, kind: type) -> _Reducer | None:
        if issubclass(kind, _Attachable):
            return lambda pickler, obj: obj._reduce_in_message(pickler)
        return super()._choose(kind)

    def _sends_reference(self, array: _Array) -> bool:
        return is_shared(array)

    def _reduce_values(self, array: _Array) -> Any:
        if segment := _segment_of(array):
            offset = _address(array) - segment.mapping.address
            place = (offset, array.strides) if array.size else (0, None)
            return _rebuild_view, (segment, *_layout(array)[:2], place, array.flags.writeable)
        self._array_bytes += array.nbytes
        if not self.carry or self._array_bytes < _SOCKET_BYTES or array.nbytes < _TINY_ARRAY:
            return super()._reduce_values(array)
        offset, self.cargo = self.cargo_end or _CARGO_START, self.cargo or []
        self.cargo_end = offset + _aligned(array.nbytes)
        self.cargo.append((offset, array))
        return _rebuild_cargo, (offset, *_layout(array))


# ==== Connection ==================================================================================
#
# A frame is a header, a payload, and then one byte for each batch of descriptors.
#
# KeyboardInterrupt can come between a call and the storing of its result. So the bytes and counts
# of socket calls are stored by C code, as in `counts.extend(map(send, ...))`, and any thread can
# take up a half-moved frame from what was stored.

_HEADER = struct.Struct("<BIqQ")  # Kind, number of descriptors, request number, payload's end.
_SMALLEST_FRAME = 192  # Shorter ones are padded: one read then gets them, with no reading ahead.
_BLANK_FRAME = bytes(_SMALLEST_FRAME)
_SCALARS = _ATOMS - {str, bytes}
_DATA, _CALL, _KEEP, _METHOD, _VALUE, _ERROR, _UPCALL, _EXIT = range(8)


class _Outgoing:
    """A frame to send. It can be sent more than once."""

    __slots__ = ("files", "parts", "size")

    def __init__(self, parts: Sequence[Any], size: int, files: Sequence[_File] = ()) -> None:
        self.parts, self.files = parts, files
        self.size = size
        if files:
            self.size += _aligned(len(files), _FILES_PER_BATCH) // _FILES_PER_BATCH

    def write(self, sock: _Socket, counts: list[int]) -> bool:
        """Send what the socket takes, noting it in `counts`. Return whether all is out."""
        end = 0
        try:
            if not counts:  # Most frames are out after this.
                counts.extend(map(sock.send, self.parts[:1], (_SEND_FLAGS,)))
                if counts[0] == self.size:
                    return True
            for part in self.parts:
                start, end = end, end + len(part)
                while (done := sum(counts)) < end:
                    counts[:], rest = [done], memoryview(part)[done - start :]
                    counts.extend(map(sock.send, (rest,), (_SEND_FLAGS,)))
            while self.files and (done := (sum(counts) - end) * _FILES_PER_BATCH) < len(self.files):
                sock.send_files(self.files[done : done + _FILES_PER_BATCH], counts)
        except BlockingIOError:
            return False
        return True


def _encode(
    obj: object, spares: _Spares | None, kind: int = _DATA, number: int = 0, home: str | None = None
) -> _Outgoing:
    """Copy `obj` into a frame. Without `spares`, large arrays go through the socket."""
    if type(obj) in _SCALARS and not (spares and spares.carriers):  # The commonest replies.
        data = pickle.dumps(obj, 5)
        data = _HEADER.pack(kind, 0, number, _HEADER.size + len(data)) + data
        return _Outgoing((data := data.ljust(_SMALLEST_FRAME),), len(data))
    stream = io.BytesIO(_BLANK_FRAME)
    stream.seek(_HEADER.size)
    pickler = _MessagePickler(stream, 5)
    pickler.carry, pickler._home = spares is not None and _PASSES_FILES, home
    pickler.dump(obj)
    if spares is not None and pickler.cargo_end:
        if (carrier := spares.load(pickler.cargo, pickler.cargo_end)) is None:
            return _encode(obj, None, kind, number, home)
        pickler.attach(carrier.file)
        # Padding fills the socket, so that a fast sender cannot put all memory in flight.
        stream.write(bytes(min(pickler.cargo_end >> 12, 48 << 10)))
    elif spares is not None and spares.carriers:
        spares.grow_older(1)
    header = _HEADER.pack(kind, len(pickler.files), number, stream.tell())
    stream.seek(0)
    stream.write(header)
    data = stream.getvalue()
    return _Outgoing((data,), len(data), pickler.files)


class _Incoming(io.BytesIO):
    """A frame as far as it has arrived. Its header is readable without unpickling."""

    kind = file_count = number = end = 0
    mode = "plain"
    texts: tuple[str, ...] = ()  # What describes an error.
    parcel: _Parcel | None = None

    def fill(self, sock: _Socket, size: int) -> None:
        while (have := self.tell()) < size:
            self.writelines(map(sock.recv, (min(size - have, 1 << 18),)))
            if self.tell() == have:
                raise ConnectionResetError

    def payload(self) -> memoryview:
        return memoryview(self.getvalue())[_HEADER.size : self.end]

    def decode(self, mode: Literal["plain", "task", "home"] = "plain") -> Any:
        outer, self.mode = _loading.message, mode
        try:
            _loading.message = self
            if self.parcel is None:
                return pickle.loads(self.payload())
            with self.parcel.opened(self.file_count):
                return pickle.loads(self.payload())
        finally:
            _loading.message = outer


class Connection(_Attachable):
    """One end of a `Pipe`: whole messages of any size, in order.

    Any thread may send, and one at a time may receive. It works with `selectors`, and can itself
    be sent to a child. Once the other end is gone and its messages are read, ProcConnectionDied
    is raised. A message that fails to pickle or unpickle leaves the connection usable.
    """

    def __init__(self, sock: _Socket) -> None:
        self._socket, self._incoming = sock, _Incoming()
        self._spares, self._berths, self._reserve = _Spares(), _Berths(), _Reserve.get()
        self._after_fork()
        _forks.call(self, "_after_fork")

    def _after_fork(self) -> None:
        self._send_lock = _Lock()
        self._waiting: set[int] = set()
        self._berths.clear()

    def send(self, obj: object) -> None:
        """Send a copy of `obj`. Blocks while the socket is full; an interrupted send closes it."""
        self._write(_encode(obj, self._spares))

    def send_bytes(self, buffer: ReadableBuffer) -> None:
        """Send the bytes of any contiguous buffer as one message."""
        array: Any = buffer
        is_array = hasattr(array, "__array_interface__") and array.flags.forc
        data = _raw_bytes(array) if is_array else pickle.PickleBuffer(buffer).raw()
        header = _HEADER.pack(_DATA, 0, 0, _HEADER.size + len(data))
        parts = [(header + data).ljust(_SMALLEST_FRAME)] if len(data) < 1 << 16 else [header, data]
        self._write(_Outgoing(parts, sum(map(len, parts))))

    def recv(self, timeout: float | None = None) -> Any:
        """Return the next object. After `timeout` seconds, raise TimeoutError and lose nothing."""
        self._await_frame(_deadline(timeout))
        return self._take().decode()

    def recv_bytes(self, timeout: float | None = None) -> bytes:
        """Return the next message's bytes, with the timeout of `recv`."""
        self._await_frame(_deadline(timeout))
        if self._incoming.file_count:
            raise ValueError("the next message holds more than bytes; read it with recv()")
        return bytes(self._take().payload())

    def poll(self, timeout: float | None = 0.0) -> bool:
        """Wait up to `timeout` seconds; tell whether a message has begun or the peer is gone."""
        self.fileno()
        return bool(self._incoming.tell()) or self._wait(_deadline(timeout))

    def fileno(self) -> int:
        """Return the socket's descriptor. Raises OSError after `close()`, as all methods do."""
        if self.closed:
            raise OSError(errno.EBADF, "this connection is closed") from None
        return self._socket.fileno()

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._socket.fileno() < 0

    def close(self) -> None:
        """Close this end and release its spare memory. Arrays that it delivered stay valid."""
        if self._waiting:  # Closing alone would leave those threads asleep.
            self._socket.hang_up()
        self._socket.close()
        self._spares.close()
        self._incoming, self._berths, self._reserve = _Incoming(), _Berths(), _Reserve()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Connection {'closed' if self.closed else f'fd={self.fileno()}'}>"

    def _wait(self, deadline: float, *, write: bool = False) -> bool:
        me = threading.get_ident()
        try:
            self._waiting.add(me)
            return self._socket.wait(deadline, write=write)
        finally:
            self._waiting.discard(me)

    def _write(self, frame: _Outgoing) -> None:
        counts: list[int] = []
        if self._send_lock._is_owned():
            raise RuntimeError("a signal handler or finalizer cannot send in the middle of a send")
        with self._send_lock:
            try:
                while not frame.write(self._socket, counts):
                    self._wait(_NEVER, write=True)
            except BaseException as error:
                self._explain(error)
                if 0 < sum(counts) < frame.size:  # The peer must not wait for the rest.
                    self._socket.hang_up()
                    self.close()
                raise

    def _read(self) -> _Incoming | None:
        """Read what has come of one frame. Once it is whole, return it; it stays until `_take`."""
        frame = self._incoming
        try:
            if not frame.end:
                frame.fill(self._socket, _SMALLEST_FRAME)
                header = _HEADER.unpack_from(frame.getvalue())
                frame.kind, frame.file_count, frame.number, frame.end = header
            if frame.end > _SMALLEST_FRAME:
                frame.fill(self._socket, frame.end)
            if frame.file_count:
                frame.parcel = frame.parcel or _Parcel(self._berths, self._reserve)
                frame.parcel.receive(self._socket, frame.file_count)
        except BlockingIOError:
            return None
        return frame

    def _await_frame(self, deadline: float = _NEVER) -> None:
        try:
            while not self._read():
                if not self._wait(deadline):
                    raise TimeoutError("no whole message arrived in time")
        except OSError as error:
            self._explain(error)
            raise

    def _take(self) -> _Incoming:
        frame, self._incoming = self._incoming, _Incoming()
        return frame

    def _explain(self, error: BaseException) -> None:
        """Raise a clearer error if one end or the other is closed."""
        if isinstance(error, OSError):
            self.fileno()
        if isinstance(error, ConnectionError):
            raise ProcConnectionDied("the other end of the connection is gone") from self._cause()

    def _cause(self) -> BaseException | None:
        return None

    def _reduce_in_message(self, pickler: _MessagePickler) -> Any:
        if self.closed or self._incoming.tell():
            raise ValueError("this connection is closed, or half-way through a message")
        return _rebuild_connection, (_lend_socket(self._socket, pickler.attach),)


def _rebuild_connection(ticket: Any) -> Connection:
    return Connection(_claim_socket(ticket, _attached))


def Pipe() -> tuple[Connection, Connection]:
    """Return the two ends of a new two-way connection."""
    first, second = _socket_pair()
    return Connection(first), Connection(second)


# ==== Locks =======================================================================================


class _Line(dict[int, list[int]]):
    """The threads that hold or await one lock, in order of arrival, with their [reads, writes].

    A writer goes when it is first, and a reader when no writer is ahead of it, so nobody starves.
    Joining and leaving are single dict operations, which no interrupt can split.
    """

    def __init__(self) -> None:
        self.waiters = _Waiters()

    def admits(self, thread: int, write: bool) -> bool:
        for other, holds in self.copy().items():
            if other == thread:
                break
            if write or holds[True]:
                return False
        return True


class _Side:
    """The read or write side of a lock. Use it in `with`, or call `acquire` and `release`."""

    __slots__ = ("_line", "_write")

    def __init__(self, line: _Line, write: bool) -> None:
        self._line, self._write = line, write

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        """Take the lock, or return False if that would block, or takes over `timeout` seconds."""
        if timeout != -1 and not (blocking and timeout >= 0):
            raise ValueError("timeout must be -1, or else not negative and with blocking=True")
        line, write, me = self._line, self._write, threading.get_ident()
        if me in line:
            if write and not line[me][True]:
                raise RuntimeError("cannot take the write lock inside the read lock: it would hang")
            line[me][write] += 1
            return True
        taken = False
        try:
            line[me] = [0, 1] if write else [1, 0]
            if len(line) == 1 and type(self) is _Side:
                taken = True
            else:
                patience = _NEVER if timeout == -1 else timeout
                taken = self._await(me, _deadline(patience if blocking else 0))
        finally:
            if not taken:
                self._give_up(me, 0)
        return taken

    def release(self) -> None:
        """Undo one `acquire`. Raises RuntimeError if this thread does not hold the lock."""
        self.__exit__(None, None, None)

    __enter__ = acquire

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        me, write = threading.get_ident(), self._write
        holds = self._line.get(me)
        if holds is None or not holds[write]:
            raise RuntimeError(f"this thread does not hold the {'write' if write else 'read'} lock")
        holds[write] -= 1
        if not holds[True] and (write or not holds[False]):
            self._give_up(me, holds[False])

    def _await(self, me: int, deadline: float) -> bool:
        line = self._line
        return len(line) == 1 or line.waiters.wait(lambda: line.admits(me, self._write), deadline)

    def _give_up(self, me: int, reads_left: int) -> None:
        line = self._line
        try:
            if not reads_left:
                line.pop(me, None)
        finally:
            if line:
                line.waiters.ring()

    def __reduce__(self) -> Any:
        raise pickle.PicklingError("a ReadWriteLock is for threads; use a SharedReadWriteLock")

    def __repr__(self) -> str:
        return f"<{'write' if self._write else 'read'} lock, threads in line: {len(self._line)}>"


class _SharedSide(_Side):
    """A thread whose turn has come in this process goes on to take a lock of a segment's."""

    __slots__ = ("_index", "_segment")
    # By the segment's locks, which a fork makes anew: it starts with none held.
    _lines: weakref.WeakKeyDictionary[_FileLocks, dict[int, _Line]] = weakref.WeakKeyDictionary()
    _held: set[tuple[_Segment, int, int]] = set()  # Dropping a held lock must not release it.

    def __init__(self, segment: _Segment, index: int, write: bool) -> None:
        self._segment, self._index, self._write = segment, index, write

    @property
    def _line(self) -> Any:  # type: ignore[override]
        lines = self._lines.setdefault(self._segment.locks, {})
        if self._index not in lines:
            lines.setdefault(self._index, _Line())  # Another thread may have been quicker.
        return lines[self._index]

    def _await(self, me: int, deadline: float) -> bool:
        self._held.add((self._segment, self._index, me))
        in_turn = super()._await(me, deadline)
        return in_turn and self._segment.locks.acquire(self._index, me, self._write, deadline)

    def _give_up(self, me: int, reads_left: int) -> None:
        try:
            self._segment.locks.release(self._index, me, keep_reading=reads_left > 0)
        finally:
            super()._give_up(me, reads_left)
        if not reads_left:
            self._held.discard((self._segment, self._index, me))

    def __reduce__(self) -> Any:
        return _SharedSide, (self._segment, self._index, self._write)


class ReadWriteLock:
    """Many reading threads or one writing thread, served in order of arrival.

    `readlock` and `writelock` each have `acquire(blocking=True, timeout=-1)` and `release()`,
    and work in `with`. Both re-enter, but writing inside reading raises RuntimeError.
    """

    def __init__(self) -> None:
        line = _Line()
        self.readlock, self.writelock = _Side(line, write=False), _Side(line, write=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, threads in line: {len(self.readlock._line)}>"


class SharedReadWriteLock(ReadWriteLock):
    """A ReadWriteLock across processes too. Pass it as an argument; a holder's death frees it."""

    def __init__(self) -> None:
        segment = _Segment.create(1)
        self.readlock = _SharedSide(segment, 0, write=False)
        self.writelock = _SharedSide(segment, 0, write=True)


# ==== Shared store ================================================================================


class _Slot:
    """One array of a store, with its lock and the flag that is up while it is being stored."""

    def __init__(self, segment: _Segment, index: int, name: str, layout: tuple[Any, ...]) -> None:
        shape, self.dtype, stored_dtype, offset = layout
        self.name, self.stored = name, segment.view(shape, stored_dtype, offset + _ALIGNMENT)
        self._torn = segment.view(1, "u1", offset).data
        self.readlock = _SharedSide(segment, index, write=False)
        self.writelock = _SharedSide(segment, index, write=True)

    def checked(self, value: ArrayLike, *, delta: bool = False) -> _Array:
        import numpy

        given = array = numpy.asarray(value)
        if array.shape != self.stored.shape:
            raise ValueError(f"{self.name!r} has shape {self.stored.shape}, not {array.shape}")
        if array.dtype.kind in "iu" and self.dtype.kind in "iu":
            array = array.astype(self.dtype, copy=False)  # Mixed signs would add as floats.
        if not numpy.can_cast(array.dtype, self.dtype, "same_kind"):
            raise TypeError(f"{self.name!r} has dtype {self.dtype}, and cannot hold {array.dtype}")
        if given.dtype.kind in "iuf" and given.size and not delta:
            self._check_range(given)
        return array

    def _check_range(self, array: _Array) -> None:
        import numpy

        for dtype in {self.dtype, self.stored.dtype} - {array.dtype}:
            if dtype.kind in "iu":
                limits = numpy.iinfo(dtype)  # A fraction beyond them is cut off.
                if not limits.min - 1 < array.min().item() <= array.max().item() < limits.max + 1:
                    raise ValueError(f"a value of {self.name!r} is out of the range of {dtype}")

    def load(self, copy: bool = True) -> _Array:
        if self._torn[0]:
            raise RuntimeError(f"a process died while storing {self.name!r}; write it again")
        return self.stored.astype(self.dtype, copy=copy)

    def store(self, value: _Array, *, add: bool = False) -> None:
        import numpy

        old = self.load(copy=False) if add else None
        if old is not None and old is not self.stored:  # The sum may not fit the stored type.
            old, value = None, self.checked(old + value)
        try:
            self._torn[0] = True
            if old is None:
                self.stored[...] = value
            else:
                numpy.add(old, value, out=old, casting="unsafe")
        finally:  # Each branch is one C call, so only death can stop it half-way.
            self._torn[0] = False


class SharedArrays:
    """Named arrays in shared memory, each under its own lock. Pass it to children as an argument.

    Each array's change is atomic, and a wrong name (KeyError), shape (ValueError) or dtype
    (TypeError) raises before anything changes. `store_dtype` sets the stored type, and reads
    convert back; a floating type applies to floating arrays only, and an integer type raises
    ValueError for a value out of its range. An array whose writer died while storing it raises
    RuntimeError until it is written again.
    """

    def __init__(self, arrays: Mapping[str, ArrayLike], store_dtype: DTypeLike | None = None):
        import numpy

        values = {name: numpy.asarray(value) for name, value in arrays.items()}
        layouts, end = {}, _ALIGNMENT
        for name, value in values.items():
            stored = value.dtype if store_dtype is None else numpy.dtype(store_dtype)
            if stored.kind == "f" and value.dtype.kind != "f":  # A step counter must stay exact.
                stored = value.dtype
            if stored.hasobject or not stored.itemsize:
                raise TypeError(f"{name!r} cannot be shared, because of dtype {stored}")
            layouts[name] = value.shape, value.dtype, stored, end
            end += _ALIGNMENT + _aligned(value.size * stored.itemsize)
        token, contents = os.urandom(8).hex(), dumps(layouts)
        segment = _Segment.create(end + len(contents), f"taskproc-{token}")
        _write_at(segment.file, end.to_bytes(8), 0)
        _write_at(segment.file, contents, end)
        self.__setstate__((segment, f"{os.getpid()}-{segment.file.fileno()}-{token}"))
        for slot, value in self._checked(values):
            slot.store(value)

    def __getstate__(self) -> tuple[_Segment, str]:
        return self._segment, self._key

    def __setstate__(self, state: tuple[_Segment, str]) -> None:
        self._segment, self._key = segment, _ = state
        memory = segment.view(segment.size, "u1").data
        layouts = loads(memory[int.from_bytes(memory[:8]) :])
        slots = (_Slot(segment, index, name, layouts[name]) for index, name in enumerate(layouts))
        self._slots = {slot.name: slot for slot in slots}

    @property
    def key(self) -> str:
        """A short string with which `attach` finds this store while its creator has it."""
        return self._key

    @classmethod
    def attach(cls, key: str) -> Self:
        """Open a store of the same user's from any process. A stale key raises LookupError."""
        try:
            pid, fd, token = str(key).split("-")
            file = _reopen_anonymous_file(int(pid), int(fd), f"taskproc-{token}")
        except (ValueError, OSError) as error:
            if getattr(error, "errno", None) == errno.EMFILE:
                raise _out_of_descriptors() from None
            raise LookupError(f"no store has the key {key!r}; is its creator alive?") from None
        store = cls.__new__(cls)
        store.__setstate__((_Segment.adopt(file), key))
        return store

    def read(self, names: Iterable[str] | None = None) -> dict[str, NDArray[Any]]:
        """Return private copies of the named arrays, or of all."""
        names = self._slots if names is None else [names] if isinstance(names, str) else names
        values = {}
        for slot in list(map(self._slot, names)):
            with slot.readlock:
                values[slot.name] = slot.load()
        return values

    def write(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Replace the given arrays."""
        for slot, value in self._checked(arrays):
            with slot.writelock:
                slot.store(value)

    def add(self, deltas: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Add to the given arrays, and return the sums."""
        values = {}
        for slot, delta in self._checked(deltas, delta=True):
            with slot.writelock:
                slot.store(delta, add=True)
                values[slot.name] = slot.load()
        return values

    def update(
        self, arrays: Mapping[str, ArrayLike], func: Callable[[Any, Any], ArrayLike]
    ) -> dict[str, NDArray[Any]]:
        """Store and return `func(new, old)` for each array. If `func` fails, `old` stays."""
        values = {}
        for slot, new in self._checked(arrays):
            with slot.writelock:
                slot.store(slot.checked(func(new, slot.load())))
                values[slot.name] = slot.load()
        return values

    def _slot(self, name: str) -> _Slot:
        if name not in self._slots:
            raise KeyError(f"this store has no array named {name!r}")
        return self._slots[name]

    def _checked(self, arrays: Mapping[str, ArrayLike], *, delta: bool = False) -> list[Any]:
        slots = map(self._slot, arrays)
        return [(slot, slot.checked(arrays[slot.name], delta=delta)) for slot in slots]

    def __repr__(self) -> str:
        return f"<SharedArrays of {len(self._slots)} arrays, key={self._key!r}>"


# ==== Process =====================================================================================
#
# A child gets one request at a time. _CALL calls a function, _KEEP also keeps its result, and
# _METHOD calls a method of that result. The reply is _VALUE or _ERROR. Unasked, a child may send
# _UPCALL, with a connection that holds a _CALL for the parent, and _EXIT with its exit status.

_MAX_DEPTH = 16
_GRACE = 1.0  # For a child that is cancelled at our exit, or that has said it is exiting.
_GLANCE = 0.001  # How long a caller waits to read its own reply, before the thread takes over.
_numbers = itertools.count(1)


class _Here:
    """This process's place in the family."""

    depth = 0
    top = _PROCESS_TOKEN
    forked = False
    parent: Connection | None = None
    ties: tuple[object, ...] = ()  # What must stay open until we exit.
    kept: list[Any] = []  # The object of a _KEEP request, or the call that a fork inherited.


def _name_of(func: object) -> str:
    if type(func) is functools.partial:
        return _name_of(func.func)
    return func if type(func) is str else getattr(func, "__qualname__", None) or type(func).__name__


def _flush_prints() -> None:
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except Exception:
            pass


# ---- The child's side


def _traceback_text(error: BaseException) -> str:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _encode_error(error: BaseException, number: int) -> _Outgoing:
    """Put an exception behind its texts, which then arrive even if it cannot be rebuilt."""
    import traceback

    summary = "".join(traceback.format_exception_only(error)).strip()
    text = f"in process {os.getpid()}:\n{_traceback_text(error).rstrip()}"
    texts = _Step(_note_error, summary, text)
    try:
        return _encode((texts, error), None, _ERROR, number)
    except Exception:
        return _encode((texts, None), None, _ERROR, number)


def _note_error(summary: str, text: str) -> None:
    _loading.message.texts = summary, text


def _decode_error(frame: _Incoming) -> BaseException:
    try:
        rebuilt = frame.decode()[1]
    except Exception:
        if not frame.texts:
            raise
        rebuilt = None
    summary, text = frame.texts
    error = rebuilt if isinstance(rebuilt, BaseException) else RemoteError(summary)
    BaseException.__setattr__(error, "__cause__", _RemoteTraceback(text))
    return error


def _extend_path(path: list[str]) -> None:
    """Take up what the parent added to its path after we started; its pickles count on that."""
    for index, entry in enumerate(path):
        if entry not in sys.path:
            sys.path.insert(index, entry)


def _call_method(obj: Any, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not isinstance(method, str):
        return method(obj, *args, **kwargs)
    for name in method.split("."):
        obj = getattr(obj, name)
    if not callable(obj):
        advice = f"read it with worker.call(lambda obj: obj.{method})"
        raise TypeError(f"{method!r} is of type {type(obj).__name__}, not a method; {advice}")
    return obj(*args, **kwargs)


def _close_kept(kept: list[Any] | None = None) -> None:
    kept = _Here.kept if kept is None else kept
    if kept and callable(close := getattr(kept.pop(), "close", None)):
        close()


def _perform(frame: _Incoming, mode: Literal["task", "home"]) -> Any:
    _, func, args, kwargs = frame.decode(mode)
    frame.close()  # A large payload need not stay while the call runs.
    if frame.kind == _METHOD:
        return _call_method(_Here.kept[0], func, args, kwargs)
    if frame.kind == _KEEP:
        _keep_arrivals()
        return _Here.kept.append(func(*args, **kwargs))
    return func(*args, **kwargs)


def _answer(conn: Connection, frame: _Incoming, mode: Literal["task", "home"]) -> None:
    """Run one request and reply. KeyboardInterrupt passes on, and so does a task's SystemExit."""
    try:
        reply = _encode(_perform(frame, mode), conn._spares, _VALUE, frame.number)
    except BaseException as error:
        exiting = isinstance(error, SystemExit) and mode == "task"
        if exiting or isinstance(error, KeyboardInterrupt):
            raise
        reply = _encode_error(error, frame.number)
    _flush_prints()
    conn._write(reply)


def _answer_all(conn: Connection, scratch: _File) -> None:
    try:
        _let_signals_in()
        while True:
            conn._await_frame()
            frame = conn._take()
            # A worker's methods must be quick, and nobody asks whether one of them began.
            if frame.kind != _METHOD or _Here.forked:
                _pwrite(scratch.fileno(), frame.number.to_bytes(8), 0)
            quick_until = _deadline(_SPIN)
            _answer(conn, frame, "task")
            # After a long call, the time that spinning saves is not worth the CPU that it takes.
            conn._socket.wait(_NEVER, spin=time.monotonic() < quick_until)
    except (ProcConnectionDied, OSError):  # We are dismissed, or a task's fork came back here.
        pass
    finally:
        signal.signal(signal.SIGINT, lambda *_: None)  # One is enough to make us leave.


def _serve(conn: Connection, lifeline: _Socket, scratch: _File) -> int:
    """Be a child: answer requests until the parent has no more. Return the exit status."""
    _Here.parent, _Here.ties = _private(conn), (lifeline, scratch)
    _tie_to_parent(conn._socket, lifeline, scratch)
    status, me = 0, os.getpid()
    try:
        _answer_all(conn, scratch)
    except KeyboardInterrupt as error:
        status = -signal.SIGINT
        with contextlib.suppress(OSError):
            os.write(scratch.fileno(), _traceback_text(error).encode(errors="replace"))
    except SystemExit as error:
        status = error.code & 255 if isinstance(error.code, int) else int(error.code is not None)
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
    if os.getpid() == me:
        _close_kept()
        _flush_prints()
        with contextlib.suppress(OSError, EOFError):  # Our threads may delay the exit itself.
            conn._write(_encode(None, None, _EXIT, status))
    return status


def _serve_forked(sock: _Socket, call: Callable[[], Any], lifeline: _Socket, scratch: _File) -> int:
    _Here.depth, _Here.forked, _Here.kept = _Here.depth + 1, True, [call]
    status = _serve(Connection(sock), lifeline, scratch)
    if status == 0:
        threading._shutdown()  # type: ignore[attr-defined]
    _end_children(interrupted=status < 0)
    _flush_prints()
    return status


# ---- The parent's side
#
#   submit           _dispatch                  a reply, or a death               _settle
#   ------> queue ---------------> child.request ------------------> _finished ---------> done
#
# A crew's lock guards these places and its children. Users' code, as in unpickling, runs outside.


class _Request:
    """One call on its way to a child, and then its outcome."""

    counts: list[int]  # How much of it is sent.
    child: _Child | None = None
    reply: _Incoming | None = None
    upcalls: list[_Incoming] | None = None  # A list while a caller attends it and would run them.
    value: Any = None
    error: BaseException | None = None
    done = False
    retries = 0
    vital = False  # Its failure ends the crew.

    def __init__(self, message: _Outgoing | None, number: int, name: str, timeout: float | None):
        self.message, self.number, self.name, self.timeout = message, number, name, timeout

    def is_awaited(self) -> bool:
        return self.upcalls is not None

    def begin(self) -> bool:
        """Mark it as running, and return False if it has been called off. May be repeated."""
        return True

    def decode(self) -> None:
        try:
            if self.reply is not None and self.reply.kind == _VALUE:
                self.value = self.reply.decode()
            elif self.reply is not None:
                self.error = _decode_error(self.reply)
        except (Exception, SystemExit) as error:
            error.add_note("The child's result could not be loaded in the parent.")
            self.error = error
        self.reply = self.message = self.child = None

    def publish(self) -> None:
        self.done = True

    def drop(self, error: BaseException) -> None:
        self.error = error
        self.publish()


class _Child:
    """One child of a crew: its process, its connection, and the request it has been given."""

    request: _Request | None = None
    sent = True  # All of the request is in the socket.
    served = 0
    time_limit = kill_time = _NEVER
    leaving = False  # It gets no more requests.
    dismissed = False  # We told it so, in good order.
    silent = False  # Its connection has ended.
    cancelled = False  # The user asked for its end.
    interrupted = False  # We sent SIGINT, and the user's grace counts.
    verdict: BaseException | None = None  # Why we killed it.
    declared: int | None = None  # The status with which it said it would exit.

    def __init__(self, name: str, index: int) -> None:
        self.name, self.index, self.process = name, index, _Process()
        ours, self._theirs = _private_pair()
        self.conn, self.fd = _private(Connection(ours)), ours.fileno()

    def start(self, env: _Env, forked_call: Callable[[], Any] | None) -> None:
        _flush_prints()
        with contextlib.closing(self._theirs) as theirs:  # A copy left here would hide EOF.
            if forked_call is not None:
                _identify_classes()
                self.process.fork(functools.partial(_serve_forked, theirs, forked_call))
            else:
                settings = {
                    "name": _own_name(),
                    "file": str(globals().get("__file__", _BYTECODE.co_filename)),
                    "path": _search_path(),
                    "argv": list(map(str, sys.argv)),
                    "family": (_Here.depth + 1, _Here.top),
                }
                self.process.spawn(theirs, settings, env)

    def write(self, request: _Request) -> None:
        """Send as much of the request as the socket takes."""
        if request.timeout is not None and not request.counts:
            self.time_limit = _deadline(request.timeout)
        try:
            message = request.message
            self.sent = message is None or message.write(self.conn._socket, request.counts)
        except OSError:
            self.sent = True
            self.expect_exit(_GRACE)

    def read(self) -> _Incoming | None:
        """Return the next frame if it is whole, and leave it in place."""
        try:
            return None if self.silent else self.conn._read()
        except OSError:
            self.silent = True
            self.expect_exit(_GRACE)
            return None

    def awaits(self, frame: _Incoming) -> bool:
        """Tell whether this reply is due. An interrupted `take_reply` leaves an old one behind."""
        return self.request is not None and self.request.number == frame.number and not self.verdict

    def take_reply(self, request: _Request, frame: _Incoming) -> None:
        request.reply, self.request, self.time_limit = frame, None, _NEVER
        self.sent, self.served = True, self.served + 1
        self.conn._take()

    def expect_exit(self, grace: float) -> None:
        if not (self.leaving or self.interrupted):
            self.kill_time = _deadline(grace)
        self.leaving = True

    def dismiss(self, grace: float) -> None:
        """Tell an idle child that no more requests will come."""
        self.dismissed = True
        self.expect_exit(grace)
        self.conn._socket.hang_up(socket.SHUT_WR)
        self.process.resume()

    def cancel(self, kill_time: float) -> None:
        if not (self.interrupted or self.leaving):
            self.process.interrupt()
            self.process.resume()
        self.cancelled = self.interrupted = True
        self.kill_time = min(self.kill_time, kill_time)

    def kill(self, verdict: BaseException | None = None) -> None:
        self.leaving, self.verdict = True, self.verdict or verdict
        self.time_limit = self.kill_time = _NEVER
        self.process.kill()

    def time_out(self, request: _Request) -> None:
        """Kill the child once it has shown its stack. A thread waits for that, and not the crew."""

        def show_and_kill() -> None:
            self.process.resume()
            if stack := self.process.began() and self.process.stack():
                text = f"{message}. It was here:\n{stack.rstrip()}"
                self.verdict = ProcTimeout(text, self.process.pid, stack)
            self.process.kill()

        message = f"{self._label()} was killed after its timeout of {request.timeout} s"
        self.verdict, self.time_limit = ProcTimeout(message, self.process.pid), _NEVER
        self.leaving, self.kill_time = True, min(self.kill_time, _deadline(2 * _GRACE))
        _start_thread(show_and_kill)  # With no thread to be had, `kill_time` does it.

    def death(self) -> ProcDied:
        """Describe how the child ended."""
        code = self.process.exitcode if self.declared is None else self.declared
        stack = self.process.new_stacks()
        when = "before it returned" if self.request else "while idle"
        if not self.process.began():
            when = "while starting" + (f"; can {sys.executable} run?" if (code or 0) > 0 else "")
        elif code == -9 and not self.process.killed:
            when += "; was it out of memory?"
        message = f"{self._label()} {_describe_exit(code)} {when}\n{stack}".rstrip()
        return ProcDied(message, self.process.pid, stack, code)

    def _label(self) -> str:
        return f"{self.request.name if self.request else self.name!r} (pid {self.process.pid})"

    def close(self) -> None:
        """Kill and reap the child if it still lives, and release all that it held."""
        self.process.close()
        self.conn.close()
        self._theirs.close()


def _search_path() -> list[str]:
    return [str(entry) for entry in sys.path if isinstance(entry, str)]


class _Serving(threading.local):
    crews: tuple[_Supervisor, ...] = ()  # Those that wait for this thread.


_serving = _Serving()


class _Service:
    """What a handle stands for. It is open, then closing, then ended, and may fail on the way."""

    name: str
    failure: _Failure | None = None
    closing = ended = False
    foreign = False  # This process is a forked copy of the owner.

    def check_owner(self) -> None:
        if self.foreign:
            raise RuntimeError(f"{self.name!r} belongs to the process that this is a fork of")

    def check_failure(self) -> None:
        if self.failure is not None:
            raise self.failure.take()

    def check_open(self) -> None:
        if self.closing:
            self.check_owner()
            self.check_failure()
            raise RuntimeError(f"{self.name!r} has been shut down, and takes no more work")

    def finish(self, *, cancel: bool = False) -> None:
        raise NotImplementedError

    def conclude(self, *, cancel: bool = False) -> None:
        """Cancel; or else finish, and raise an error that nobody has seen."""
        self.finish(cancel=cancel)
        if self.failure and not (cancel or self.failure.seen or self.foreign):
            self.check_failure()


class _Supervisor(_Service):
    """A queue of requests, the children that serve them, and the thread that looks after both.

    The thread does all that must happen unasked: it finishes sends, reads replies, keeps time,
    and buries the dead. It works from the state alone, so whoever leaves a job half done, even
    on KeyboardInterrupt, need only wake it.
    """

    running: set[Any] = set()
    exit_grace = 5.0  # A stray thread in a dismissed child must not hang us.
    calls_report_death = True  # So a death between calls is no error for `with` to raise.
    cancel_time = _alarm = _NEVER
    _watch: _Watch
    _turns_to_stream = 0

    def __init__(self, name: str, spares: int = 4) -> None:
        self.name, self.spares, self.waiters = name, _Spares(spares), _Waiters()
        self.lock = _Lock()
        self.queue: deque[_Request] = deque()
        self.children: list[_Child] = []
        self._finished: deque[_Request] = deque()
        self._settlers: set[int] = set()  # Callers that are settling a request of their own.
        self._path = list(sys.path)
        self._owner = threading.Lock()  # Taken by whoever is to clean up.

    def _run(self) -> None:
        if not self._owner.acquire(blocking=False):
            return
        try:
            _serving.crews = (self,)  # For done-callbacks.
            ready: dict[int, int] = {}
            while self._turn(ready):
                ready = self._watch.wait(self._alarm)
        except BaseException as error:
            failure = RuntimeError(f"the thread that looks after {self.name!r} failed: {error!r}")
            failure.__cause__ = error
            with self.lock:
                self._fail(failure)
                for child in self.children:
                    self._end_request(child, failure)
            for request in self._finished:
                with contextlib.suppress(BaseException):
                    request.error = failure
                    request.publish()
        finally:
            self._end()

    def _turn(self, ready: dict[int, int]) -> bool:
        """Do all that is due, and return whether the crew goes on."""
        now = time.monotonic()
        self._tend_all(ready, now)
        if self.queue and self._finished and self.children:
            self._stream(self.children[0])
        while True:
            if self.cancel_time < _NEVER:
                self.drop_queue()
            self._settle_all()
            with self.lock:
                alarm = self._plan()
                if not self._finished:
                    # An alarm stays until it is due, which spares later requests waking us.
                    if alarm < self._alarm or self._alarm <= now:
                        self._alarm = alarm
                    self.waiters.ring()
                    return bool(self.children or self.queue or self._settlers) or not self.closing

    def _stream(self, child: _Child) -> None:
        """Feed one child for a while if it replies within a spin, so nobody has to be woken."""
        self._turns_to_stream -= 1
        until = _deadline(0.004)
        while self._turns_to_stream <= 0 and self._finished and time.monotonic() < until:
            with self.lock:
                if self._dispatch() or not self.queue:
                    return
            self._settle_all()
            if not child.conn._socket.wait(0, spin=True):
                self._turns_to_stream = 8  # The tasks are too long for this; try again later.
            elif not child.process.ended:
                with self.lock:
                    self._tend(child, {child.fd: 0}, time.monotonic())

    def _tend_all(self, ready: dict[int, int], now: float) -> None:
        with self.lock:
            for child in self.children.copy():
                self._tend(child, ready, now)

    def _tend(self, child: _Child, ready: dict[int, int], now: float) -> None:
        """Move one child's frames along, and act on its end or its deadlines."""
        exit_fd = child.process.exit_fd
        ended = (exit_fd is None or exit_fd in ready) and child.process.reap()
        if not child.sent and child.request is not None:
            self._send(child, child.request)
        if ended or child.fd in ready or child.conn._incoming.tell():
            while frame := child.read():
                self._receive(child, frame)
                if not ended:  # The rest can wait for the next turn.
                    break
        if ended:
            self._bury(child)
        elif now >= child.kill_time:
            child.kill()
        elif now >= child.time_limit and child.request is not None:
            child.time_out(child.request)

    def _receive(self, child: _Child, frame: _Incoming) -> None:
        request = child.request
        if frame.kind == _UPCALL:
            self._pass_upcall(frame, [request, *itertools.islice(self.queue, 1)])
        elif frame.kind == _EXIT:
            child.declared = frame.number
            child.expect_exit(_GRACE)
        elif request is not None and child.awaits(frame):
            self._take_reply(child, request, frame)
            return self._finished.append(request)
        child.conn._take()

    def _bury(self, child: _Child) -> None:
        if not child.dismissed or child.cancelled:
            child.process.sweep()
            self._on_death(child)
        self._watch.remove(child.fd)
        self._watch.remove(child.process.exit_fd)
        self.children.remove(child)
        child.close()

    def _plan(self) -> float:
        """Hand out work, dismiss whom we no longer need, and return when to look again."""
        closing = self.closing  # Read first, or `_on_turn` could miss what the loop below sees.
        self._dispatch()
        alarm = self._on_turn()
        for child in self.children:
            if self.cancel_time < _NEVER:
                child.cancel(self.cancel_time)
            if closing and not (self.queue or child.request or child.leaving):
                child.dismiss(self.exit_grace)
        return min(alarm, self._watch_children())

    def _watch_children(self) -> float:
        """Watch what each child needs watched, and return the first of their deadlines."""
        alarm = _NEVER
        for child in self.children:
            self._watch_child(child)
            if child.process.exit_fd is None:
                alarm = min(alarm, _deadline(0.002 if child.silent else 0.1))
            else:
                self._watch.set(child.process.exit_fd, "read")
            alarm = min(alarm, child.time_limit, child.kill_time)
        return alarm

    def _hire(self, first: _Request, env: _Env, index: int = 0, forked_call: Any = None) -> _Child:
        """Start a child and give it its first request, which is vital. A failure leaves nothing."""
        with contextlib.ExitStack() as undo:
            child = undo.enter_context(contextlib.closing(_Child(first.name, index)))
            child.start(env, forked_call)
            self.children.append(child)
            undo.pop_all()
        child.request, first.vital, first.counts = first, True, []
        self._send(child, first)
        return child

    def _dispatch(self) -> bool:
        """Give queued requests to idle children. Return whether the thread has to follow up."""
        if self.cancel_time < _NEVER:
            return True
        if self._finished and any(request.vital for request in self._finished.copy()):
            return True  # That outcome may yet end the crew.
        follow_up = False
        for child in self.children:
            while self.queue and child.request is None and not child.leaving:
                request = self.queue[0]
                if not request.begin():
                    del self.queue[0]
                    continue
                child.request, request.child, request.counts, child.sent = request, child, [], False
                del self.queue[0]  # No call lies between these lines, so no interrupt does.
                self._send(child, request)
                if child.time_limit < self._alarm:
                    self._alarm, follow_up = child.time_limit, True
                follow_up = follow_up or child.leaving or not child.sent
        return follow_up or (bool(self.queue) and self._understaffed())

    def _watch_child(self, child: _Child, *, muted: bool = False) -> None:
        if child.silent:
            self._watch.remove(child.fd)
        elif not child.process.ended:
            self._watch.set(child.fd, "mute" if muted else "read" if child.sent else "write")

    def _pass_upcall(self, frame: _Incoming, requests: Iterable[_Request | None]) -> None:
        """Give an upcall to a thread that attends one of the requests, or else to a new one."""
        for request in requests:
            if request is not None and request.upcalls is not None:
                return request.upcalls.append(frame)
        _start_thread(self._serve_upcall, frame)  # With no thread to be had, the child sees EOF.

    def _serve_upcall(self, frame: _Incoming) -> None:
        outer = _serving.crews
        try:
            _serving.crews = (*outer, self)
            with contextlib.suppress(OSError, ProcConnectionDied), frame.decode() as conn:
                conn._await_frame()
                _answer(conn, conn._take(), "home")
        finally:
            _serving.crews = outer

    def _settle_all(self) -> None:
        while self._finished:
            self._settle(self._finished[0])
            self._finished.popleft()

    def _settle(self, request: _Request) -> None:
        if not request.done:
            if request.upcalls is None:  # Else its caller decodes: it may hold an import lock.
                request.decode()
            self._on_outcome(request)
            request.publish()

    def _end_request(self, child: _Child, error: BaseException) -> None:
        if (request := child.request) is not None:
            request.error, child.request = error, None
            self._finished.append(request)

    def _fail_next(self, error: BaseException) -> None:
        if self.queue:
            self.queue[0].error = error
            self._finished.append(self.queue.popleft())

    def _fail(self, error: BaseException, *, seen: bool = False) -> None:
        """Take no more work, and fail what is queued. A waiter there counts as having seen it."""
        with self.lock:
            seen = seen or any(request.is_awaited() for request in self.queue)
            self.failure, self.closing = self.failure or _Failure(self.name, error, seen), True
            while self.queue:
                self._fail_next(self.failure.error)

    def drop_queue(self) -> None:
        with self.lock:
            dropped, self.queue = self.queue, deque()
        for request in dropped:
            request.drop(ProcDied(f"{self.name!r} was cancelled before this call began"))

    def _end(self) -> None:
        try:
            with self.lock:
                self._finished.clear()
                while self.children:
                    self.children.pop().close()
                self._watch.close()
                self.spares.close()
        finally:
            self.closing = self.ended = True
            self.running.discard(self)
            self.waiters.ring()

    # ---- The policy for one child that is never replaced. Subclasses change it.

    def _understaffed(self) -> bool:
        return False

    def _send(self, child: _Child, request: _Request) -> None:
        child.write(request)
        if child.sent:
            request.message = None

    def _take_reply(self, child: _Child, request: _Request, frame: _Incoming) -> None:
        child.take_reply(request, frame)

    def _on_turn(self) -> float:
        """Add requests or children, and return when to be asked again."""
        return _NEVER

    def _on_outcome(self, request: _Request) -> None:
        if request.vital and request.error is not None:
            self._fail(request.error, seen=request.is_awaited())

    def _on_death(self, child: _Child) -> None:
        death, request = child.death(), child.request
        # A vital request reports the death as its own outcome, and a finished crew lost nothing.
        covered = request.vital if request else self.closing and not self.queue
        if request is not None and child.cancelled:
            request.vital = False  # The user asked for its end.
        elif not (covered or child.cancelled):
            self._fail(death, seen=self.calls_report_death)
        self._end_request(child, child.verdict or death)


class _Crew(_Supervisor):
    """What the users' threads do with a supervisor: start it, feed it, wait for it and end it."""

    first: _Request  # These two are for a crew of one child.
    child: _Child

    def request(
        self,
        kind: int,
        call: Sequence[Any],
        timeout: float | None = None,
        make: type[_Request] = _Request,
    ) -> Any:
        """Copy a (function, args, kwargs) call into a request."""
        path = None if sys.path == self._path else _Step(_extend_path, _search_path())
        number = next(_numbers)
        message = _encode((path, *call), self.spares, kind, number)
        return make(message, number, _name_of(call[0]), timeout)

    def start(self, first: _Request | None, env: _Env, forked_call: Any = None) -> None:
        """Start the thread and, given its first request, the child. A failure leaves nothing."""
        if _Here.depth >= _MAX_DEPTH:
            cause = "does a module start a child when it is imported?"
            raise RecursionError(f"children are nested more than {_MAX_DEPTH} deep; {cause}")
        self._watch = _Watch()
        self._thread = threading.Thread(target=self._run, name=f"taskproc {self.name}", daemon=True)
        try:
            _end_children_at_exit()
            self.running.add(_forks.call(self, "_after_fork"))
            if first is not None:
                self.first, first.name = first, self.name
                self.child = self._hire(first, env, forked_call=forked_call)
            self._thread.start()
        except BaseException:
            if self._owner.acquire(blocking=False):
                self._end()
            self.cancel(0.0)
            raise

    def _after_fork(self) -> None:
        self.foreign = self.closing = True
        self.lock = _Lock()
        self.running.discard(self)

    def submit(self, request: _Request) -> None:
        """Queue a request, and send it at once if a child is idle. Never waits for a child."""
        try:
            with self.lock:
                self.check_open()
                self.queue.append(request)
                behind_others = len(self.queue) > 1  # Then no child is idle.
                follow_up = self._understaffed() if behind_others else self._dispatch()
            if follow_up:
                self._watch.wake()
        except BaseException:
            self._watch.wake()
            raise

    def attend(self, request: _Request, *, submit: bool) -> Any:
        """Serve a request's upcalls until its outcome can be returned or raised."""
        upcalls = request.upcalls
        try:
            if submit:
                self.submit(request)
                self.glance(request)
            while not request.done:
                self.wait(lambda: request.done or upcalls)
                while upcalls:
                    self._serve_upcall(upcalls.pop(0))
            request.decode()
            if request.error is not None:
                raise request.error
            return request.value
        finally:
            with self.lock:
                request.upcalls = None
            for frame in upcalls or ():
                self._pass_upcall(frame, [])
            if request.done:
                request.error = None  # Its traceback holds the request, and with it the handle.

    def glance(self, request: _Request) -> None:
        """Read a quick reply in this thread, which spares two hand-overs between threads."""
        child, me, mine = request.child, threading.get_ident(), False
        if child is None or self.queue or self.foreign or not child.sent:
            return
        try:
            with self.lock:
                self._watch_child(child, muted=child.request is request)
            arrived = request.done or child.conn._socket.wait(_deadline(_GLANCE), spin=True)
            with self.lock:
                alone = not (self.queue or self._finished or self.closing)
                frame = child.read() if arrived and alone and child.request is request else None
                # Descriptors would not survive a second decoding after an interrupt.
                if frame and frame.kind == _VALUE and not frame.file_count and child.awaits(frame):
                    mine = True
                    self._settlers.add(me)
                    self._take_reply(child, request, frame)
                self._watch_child(child)
            if mine:
                self._settle(request)
                self._settlers.discard(me)
                self.waiters.ring()
            if (arrived and not mine) or child.leaving or self.closing:
                self._watch.wake()
        except BaseException:
            if mine and child.request is not request:
                self._finished.append(request)  # Settling may be repeated.
            if mine:
                self._settlers.discard(me)
            self._watch.wake()
            raise

    def check_can_wait(self) -> None:
        if self.foreign or self in _serving.crews:
            self.check_owner()
            raise RuntimeError(f"cannot wait for {self.name!r} while it waits for this very call")

    def wait(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `ready()`, which is asked again after each outcome and at the crew's end."""
        if ready():
            return True
        self.check_can_wait()
        # A signal handler or a done-callback may have called us from inside `glance`. The thread
        # would then wait for our lock or our settling, while we wait for the thread.
        if threading.get_ident() in self._settlers:
            self._settlers.discard(threading.get_ident())
            self._watch.wake()
        return self.lock.without(self.waiters.wait, ready, _deadline(timeout))

    def join(self, timeout: float | None = None) -> None:
        """Wait until every child is gone. In a forked copy or a done-callback, return at once."""
        if self.foreign or threading.current_thread() is self._thread:
            return
        if self.wait(lambda: self.ended, timeout) and self._thread.is_alive():
            self._thread.join()

    def close(self) -> None:
        """End the crew once its queue is done. Takes no lock, so finalizers may call it."""
        self.closing = True
        self._watch.wake()

    def cancel(self, grace: float = _GRACE) -> None:
        """Drop the queue, interrupt the children, and kill them after `grace`. Does not wait."""
        self.cancel_time = min(self.cancel_time, _deadline(grace))
        self.close()

    def finish(self, *, cancel: bool = False, grace: float = _GRACE) -> None:
        """Close or cancel the crew and wait for its end. An interrupted wait cancels it."""
        try:
            if cancel:
                self.cancel(grace)
            self.close()
            self.join()
        except KeyboardInterrupt:
            self.cancel()
            self.join()
            raise

    def owes_work(self) -> bool:
        """Tell whether a normal exit of this process must wait for the crew."""
        return False


def _end_children(interrupted: bool | None = None) -> None:
    """Wait for the work that is owed, unless we were interrupted; then end every child."""
    if interrupted is None:
        last = getattr(sys, "last_value", None)
        interrupted = isinstance(last, KeyboardInterrupt) and not hasattr(sys, "ps1")
    try:
        while not interrupted and (busy := [c for c in list(_Crew.running) if c.owes_work()]):
            busy[0].wait(lambda: not busy[0].owes_work())
    finally:
        crews, deadline = list(_Crew.running), _deadline(_GRACE + 0.5)
        for crew in crews:
            crew.cancel()
        for crew in crews:
            crew.join(deadline - time.monotonic())
        for ref in _Failure.alive.valuerefs():
            if failure := ref():
                failure.report()


_end_children_at_exit = functools.cache(lambda: atexit.register(_end_children))


class _OneCall(_Crew):
    """A crew that makes its first call and ends."""

    closing = True
    limit = _NEVER

    def take_error(self) -> BaseException | None:
        """Return the call's error, if it has one, and count it as seen."""
        return self.failure.take() if self.failure else self.first.error

    def _on_outcome(self, request: _Request) -> None:
        super()._on_outcome(request)
        self.exit_grace = self.limit - time.monotonic()  # A timeout covers the child's exit too.


class _Handle:
    """The users' hold on a crew. When it is dropped, the crew finishes its work and ends."""

    _crew: Any = None
    start: Callable[..., None]  # For the handles that do not start at once.

    def __enter__(self) -> Self:
        if self._crew is None:
            self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._crew is not None:
            self._crew.conclude(cancel=kind is not None)

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._crew is not None and not _exiting():  # By then, the module's names are gone.
            self._crew.close()

    def __getstate__(self) -> object:
        if self._crew is not None:
            raise pickle.PicklingError(f"{self!r} belongs to the process that made it")
        return super().__getstate__()

    def _check_unstarted(self) -> None:
        if self._crew is not None:
            raise RuntimeError(f"{self._crew.name!r} has been started already")

    def _status(self) -> str:
        if self._crew is None:
            return "not started"
        return "failed" if self._crew.failure else "ended" if self._crew.ended else "running"


def _started(crew: _CrewT | None) -> _CrewT:
    if crew is None:
        raise RuntimeError("this has not been started; call start() first")
    crew.check_owner()
    return crew


class ExecingProcess(_Handle, Generic["_T"]):
    """Runs `target(*args, **kwargs)` in a fresh interpreter, from `start()` or `with` on.

    `env_update` is in force before the interpreter starts, and None removes a variable.
    `fork=True` forks without exec: it is faster, and nothing is pickled on the way in.
    Leaving `with` waits for the child and raises an error that nobody has seen; on an
    exception it cancels the child. A dropped process runs on, and its error is printed.
    """

    _crew: _OneCall | None
    __getstate__ = object.__getstate__  # Dropping a copy of this handle ends nothing.

    def __init__(
        self,
        target: Callable[..., _T],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        env_update: Mapping[str, str | None] | None = None,
        fork: bool = False,
    ) -> None:
        _check_callable("the target", target)
        if fork and env_update:
            raise ValueError("env_update needs a fresh interpreter, so it cannot go with fork=True")
        self.name = _name_of(target) if name is None else name
        self._call: Any = target, tuple(args), dict(kwargs or {})
        self._env, self._fork = _check_env(env_update), fork

    def start(self) -> None:
        """Copy the arguments and start the child, without waiting for it. Works once."""
        self._start(_OneCall(self.name))

    def _start(self, crew: _OneCall, timeout: float | None = None, attended: bool = False) -> None:
        self._check_unstarted()
        target, args, kwargs = self._call
        if self._fork:
            request = crew.request(_METHOD, ("__call__", (), {}), timeout)
        else:
            request = crew.request(_CALL, self._call, timeout)
        request.upcalls, crew.limit = [] if attended else None, _deadline(timeout)
        forked_call = functools.partial(target, *args, **kwargs) if self._fork else None
        crew.start(request, self._env, forked_call)
        self._crew, self._call = crew, None

    def result(self, timeout: float | None = None) -> _T:
        """Return the target's result or raise its exception, or ProcDied if there is neither.

        After `timeout` seconds, raise TimeoutError and leave the child running.
        """
        crew, deadline = _started(self._crew), _deadline(timeout)
        if not crew.wait(lambda: crew.first.done, timeout):
            raise TimeoutError(f"{self.name!r} has no result after {timeout} s")
        crew.join(min(_GRACE, deadline - time.monotonic()))  # Its threads may keep it for longer.
        if crew.first.error is not None and (error := crew.take_error()) is not None:
            raise error
        result: _T = crew.first.value
        return result

    def join(self, timeout: float | None = None) -> None:
        """Wait until the child has ended, or for `timeout` seconds. Raises no outcome."""
        _started(self._crew).join(timeout)

    def is_alive(self) -> bool:
        """Tell whether the child has been started and has not ended."""
        return self._crew is not None and not _started(self._crew).ended

    def terminate(self) -> None:
        """Send SIGTERM to the child, without waiting."""
        child = _started(self._crew).child
        child.cancelled = True
        child.process.terminate()

    def kill(self) -> None:
        """Kill the child and what it started, without waiting."""
        child = _started(self._crew).child
        child.cancelled = True
        child.process.kill()

    def cancel(self, grace: float = 1.0) -> None:
        """Raise KeyboardInterrupt in the child, and wait for its end.

        After `grace` seconds, kill it and what it started.
        """
        _check_seconds("grace", grace)
        _started(self._crew).finish(cancel=True, grace=grace)

    def stack(self) -> str:
        """Return the live child's Python stacks, or "" if they cannot be had within a second."""
        return _started(self._crew).child.process.stack()

    @property
    def pid(self) -> int | None:
        """The child's process id, or None before `start()`."""
        return self._crew.child.process.pid if self._crew else None

    @property
    def exitcode(self) -> int | None:
        """The exit status: -N after signal N, and None while it runs or if it is unknown."""
        return self._crew.child.process.exitcode if self._crew else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self._status()}, pid={self.pid}>"


# ==== Calls =======================================================================================


def async_call(
    func: Callable[..., _T],
    /,
    *args: Any,
    timeout: float | None = None,
    name: str | None = None,
    env_update: Mapping[str, str | None] | None = None,
    fork: bool = False,
) -> _T:
    """Return `func(*args)` from a fresh interpreter, or raise its exception. Blocks until it ends.

    After `timeout` seconds, kill the child and what it started, and raise ProcTimeout. If the child
    ends with no result, raise ProcDied. The other keywords are those of ExecingProcess.
    """
    _check_seconds("timeout", timeout)
    process = ExecingProcess(func, args, name=name, env_update=env_update, fork=fork)
    crew = _OneCall(process.name)
    try:
        process._start(crew, timeout, attended=True)
        result: _T = crew.attend(crew.first, submit=False)
        return result
    finally:
        if crew in crew.running:
            crew.finish(cancel=not crew.first.done)


class _TaskCrew(_OneCall):
    """A single call that also has a connection to its caller."""

    conn: weakref.ref[Connection]

    def _end(self) -> None:
        if conn := self.conn():
            _cut_off(conn._socket)  # Something that the child started may hold its end open.
        super()._end()


class _TaskConnection(Connection):
    """The parent's end of a task's connection, which knows why the child is gone."""

    crew: _TaskCrew

    def _cause(self) -> BaseException | None:
        self.crew.wait(lambda: self.crew.first.done, _GRACE)  # EOF can outrun the outcome.
        return self.crew.take_error()


class _Task:
    """What the function of an AsyncTask receives."""

    def __init__(self, name: str, conn: Connection) -> None:
        self.name, self.conn, self.put, self.get = name, conn, conn.send, conn.recv


def _run_task(func: Callable[[_Task], _T], name: str, conn: Connection) -> _T:
    _Here.ties += (_private(conn),)
    return func(_Task(name, conn))


class AsyncTask(ExecingProcess["_T"]):
    """Starts `func(task)` in a child at once, with a connection between the two.

    The child's `task` has `put`, `get`, `conn` and `name`. Our `conn` stays readable after the
    child has ended. The keywords and the other methods are those of ExecingProcess.
    """

    conn: Connection

    def __init__(
        self,
        func: Callable[[Any], _T],
        *,
        name: str | None = None,
        env_update: Mapping[str, str | None] | None = None,
        fork: bool = False,
    ) -> None:
        super().__init__(func, name=name, env_update=env_update, fork=fork)
        ours, theirs = _private_pair()
        self.conn = conn = _private(_TaskConnection(ours))
        with Connection(theirs) as far_end, contextlib.ExitStack() as undo:
            undo.enter_context(conn)
            conn.crew = crew = _TaskCrew(self.name)
            crew.conn = weakref.ref(conn)
            self._call = _run_task, (func, self.name, far_end), {}
            self._start(crew)
            undo.pop_all()

    def put(self, obj: object) -> None:
        """Send a copy of `obj` to the child, as `conn.send` does."""
        self.conn.send(obj)

    def get(self, timeout: float | None = None) -> Any:
        """Return the child's next object, or raise TimeoutError after `timeout` seconds.

        When nothing is left to read, raise the child's exception, or else ProcConnectionDied.
        """
        try:
            return self.conn.recv(timeout)
        except ProcConnectionDied as died:
            error = died if died.__cause__ is None else died.__cause__
        raise error


def is_main_proc() -> bool:
    """Tell whether this is the top process, and not one of its children at any depth."""
    return _Here.depth == 0


def exec_in_main_proc(func: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Run `func` in the top process, and return its result or raise its exception. Blocks.

    It runs in the thread that is blocked in `async_call` or `Worker.call`, or else in a thread of
    its own. A function from the top process's `__main__` uses the real globals there. In a plain
    `os.fork` of a child, which has no way up, it raises ProcConnectionDied.
    """
    _check_callable("func", func)
    if _Here.parent is None:
        return func(*args, **kwargs)
    if _Here.parent.closed:
        raise ProcConnectionDied("a plain fork of a child cannot call the top process")
    ours, theirs = Pipe()  # Each call has its own, so that no call waits for another.
    with ours:
        with theirs:
            call = None, exec_in_main_proc, (func, *args), kwargs
            message = _encode(call, ours._spares, _CALL, home=_Here.top)
            _flush_prints()
            _Here.parent._write(_encode(theirs, None, _UPCALL))
        ours._write(message)
        ours._await_frame()
        if (reply := ours._take()).kind == _ERROR:
            raise _decode_error(reply)
        result: _T = reply.decode()
        return result


class _MainFunction(_Attachable):
    """A function that stays in the top process, with its globals; only a token for it travels."""

    known: dict[str, Callable[..., Any]] = {}  # A child may call them at any time.

    def __init__(self, func: Callable[..., Any] | None, token: str | None = None) -> None:
        if token is None and func is not None and is_main_proc():
            token = os.urandom(16).hex()
            self.known[token] = func
        self.func, self._token = func or self.known.get(token or ""), token
        if self.func is not None:
            self.__wrapped__ = self.func

    def _reduce_in_message(self, pickler: _MessagePickler) -> Any:
        return (_MainFunction, (None, self._token)) if self._token else self.__reduce__()

    def __reduce__(self) -> Any:
        return _MainFunction, (self.func, None if self.func else self._token)


def runs_in_main_proc(func: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make every call of `func` go through `exec_in_main_proc`. What it uses need not travel."""
    target: Any = _MainFunction(func)

    @functools.wraps(func)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not is_main_proc():
            return exec_in_main_proc(wrapper, *args, **kwargs)
        result: _T = target.func(*args, **kwargs)
        return result

    wrapper.__wrapped__ = target
    return wrapper


def is_fork() -> bool:
    """Tell whether this process was started with `fork=True`."""
    return _Here.forked


def must_not_be_in_fork(func: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """Make `func` do nothing under `fork=True`: there it warns once, and returns None."""
    warned = False

    @functools.wraps(func)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        nonlocal warned
        if not is_fork():
            return func(*args, **kwargs)
        if not warned:
            import warnings

            warned = True
            warnings.warn(f"{_name_of(func)} is skipped in a forked child", RuntimeWarning, 2)
        return None

    return wrapper


# ==== Workers =====================================================================================


class _Latch(_Lock):  # type: ignore[misc]
    """A future's condition. Ctrl-C inside `threading.Condition` can leave it locked for good."""

    _open = False
    _waiters: _Waiters | None = None

    def wait(self, timeout: float | None = None) -> None:
        self._waiters = self._waiters or _Waiters()
        self.without(self._waiters.wait, lambda: self._open, _deadline(timeout))

    def notify_all(self) -> None:
        self._open = True
        if self._waiters is not None:
            self._waiters.ring()


class _TaskFuture(Future["Any"]):
    """A future whose waiter reads a quick reply itself."""

    _request: _Request | None = None
    _state, _result = "PENDING", None
    _exception: Any = None

    def __init__(self, crew: _FutureCrew) -> None:  # The base's builds a Condition, which is slow.
        self._crew = crew
        self._condition: Any = _Latch()
        self._done_callbacks: list[Any] = []
        self._waiters = []

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (request := self._request) and timeout != 0:
            self._crew.glance(request)
        return super().exception(timeout)

    def result(self, timeout: float | None = None) -> Any:
        try:
            if self.exception(timeout) is None:
                return self._result
            raise self._exception
        finally:
            del self  # An exception's traceback would hold the future that holds it.

    def _invoke_callbacks(self) -> None:
        if self._done_callbacks:
            self._crew.run_callbacks(super()._invoke_callbacks)  # type: ignore[misc]


@functools.cache
def _futures() -> Any:
    """Return `concurrent.futures`, which would add half to a child's start-up if we imported it."""
    import concurrent.futures

    _TaskFuture.__bases__ = (concurrent.futures.Future,)
    _Pool.__bases__ = _Handle, concurrent.futures.Executor
    return concurrent.futures


class _FutureRequest(_Request):
    """A request whose outcome goes to a future."""

    future: _TaskFuture

    def is_awaited(self) -> bool:
        return True

    def begin(self) -> bool:
        if self.future._state in ("PENDING", "CANCELLED"):
            self.future.set_running_or_notify_cancel()
        return self.future._state == "RUNNING"

    def publish(self) -> None:
        future, error = self.future, self.error
        if self.begin():
            future.set_result(self.value) if error is None else future.set_exception(error)
        self.done, future._request = True, None

    def drop(self, error: BaseException) -> None:
        self.future.cancel()
        super().drop(error)


class _FutureCrew(_Crew):
    """A crew that hands out futures."""

    _deputy: threading.Thread | None = None

    def __init__(self, name: str, timeout: float | None, spares: int = 4) -> None:
        super().__init__(name, spares)
        self._timeout = timeout

    def submit_call(self, kind: int, *call: Any) -> Future[Any]:
        """Return the future of a call. A call that cannot be pickled costs only that future."""
        self.check_open()
        _futures()
        future = _TaskFuture(self)
        try:
            request = self.request(kind, call, self._timeout, _FutureRequest)
        except Exception as error:
            future.set_exception(error)
        else:
            request.future, future._request = future, request
            self.submit(request)
        return future

    def run_callbacks(self, run: Callable[[], None]) -> None:
        """Run done-callbacks. If they hold up our own thread, a deputy keeps time meanwhile."""
        if self._timeout is None or self._deputy or threading.current_thread() is not self._thread:
            return run()
        relieved = threading.Event()
        self._deputy = _start_thread(self._deputize, relieved)
        try:
            run()
        finally:
            relieved.set()
            self._watch.wake()
            if self._deputy is not None:
                self._deputy.join()
            self._deputy = None
            self._watch.wake()  # The deputy may have taken a wake-up that was meant for us.

    def _deputize(self, relieved: threading.Event) -> None:
        while not relieved.is_set():
            with self.lock:
                self._alarm = self._watch_children()
            ready = self._watch.wait(self._alarm)
            self._tend_all(ready, time.monotonic())


class _WorkerCrew(_FutureCrew):
    """A crew whose child keeps an object, and closes it as its last request."""

    def __init__(self, name: str, timeout: float | None) -> None:
        super().__init__(name, timeout)
        self._farewells = [self.request(_CALL, (_close_kept, (), {}), timeout)]
        self._farewells[0].name, self._farewells[0].vital = "close", True

    def call(self, *call: Any) -> Any:
        self.check_can_wait()
        request = self.request(_METHOD, call, self._timeout)
        request.upcalls = []
        return self.attend(request, submit=True)

    def call_later(self, *call: Any) -> Future[Any]:
        if threading.current_thread() is not self._thread:  # A done-callback may submit.
            self.check_can_wait()
        return self.submit_call(_METHOD, *call)

    def wait_ready(self, timeout: float | None) -> None:
        if not self.wait(lambda: self.first.done, timeout):
            raise TimeoutError(f"{self.name!r} is not ready after {timeout} s")
        self.check_failure()

    def _on_turn(self) -> float:
        if self.closing and self._farewells and not self.failure and self.cancel_time == _NEVER:
            self.queue.append(self._farewells.pop())
            self._dispatch()
        return _NEVER


class _NoCrew(_Service):
    """Does a _WorkerCrew's work in this process."""

    def __init__(self, name: str, factory: Callable[..., Any], args: Sequence[Any]) -> None:
        self.name, self._lock, self._kept = name, _Lock(), []
        try:
            self._kept.append(factory(*args))
        except Exception as error:
            self.failure, self.closing = _Failure(name, error), True
            _end_children_at_exit()  # Which also prints it.

    def wait_ready(self, timeout: float | None) -> None:
        self.check_failure()

    def call(self, *call: Any) -> Any:
        with self._lock:
            self.check_open()
            return _call_method(self._kept[0], *call)

    def call_later(self, *call: Any) -> Future[Any]:
        self.check_open()
        future: Future[Any] = _futures().Future()
        try:
            future.set_result(self.call(*call))
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        self.closing = self.ended = True
        _close_kept(self._kept)

    def finish(self, *, cancel: bool = False) -> None:
        with self._lock:
            self.close()


class _Proxy:
    """Turns `proxy.net.reset(x)` into `worker.call("net.reset", x)`."""

    __slots__ = ("target",)

    def __init__(self, worker: Worker, path: str) -> None:
        _set_target(self, (worker, path))

    def __getattribute__(self, name: str) -> Any:
        if name.startswith(("__", "_ipython_", "_repr_")):  # Libraries probe for these.
            return object.__getattribute__(self, name)
        worker, path = _target_of(self)
        return _Proxy(worker, f"{path}.{name}" if path else name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        worker, path = _target_of(self)
        return worker._crew.call(path or "__call__", args, kwargs)

    def __bool__(self) -> NoReturn:
        advice = f"read the value with worker.call(lambda obj: obj.{_target_of(self)[1]})"
        raise TypeError(f"a proxy only calls methods; {advice}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a proxy only calls methods; use worker.call(setattr, {name!r}, ...)")

    def __getstate__(self) -> object:
        return _target_of(self)[0].__getstate__()

    def __repr__(self) -> str:
        return f"<proxy {_target_of(self)[1]!r} of {_target_of(self)[0]!r}>"


# The slot is reached past the proxy's own attribute hooks.
_target_of, _set_target = vars(_Proxy)["target"].__get__, vars(_Proxy)["target"].__set__


class Worker(_Handle):
    """Builds `factory(*args)` in a child, keeps it there, and runs its methods one at a time.

    The constructor does not wait; `wait_ready()` or the first call raises what the factory raised.
    `timeout` is for each call, from when it starts to run: it kills the child and raises
    ProcTimeout. `in_process=True` is for debugging: the object stays here, and nothing is copied
    or timed. Leaving `with` closes the worker, or cancels it on an exception. A dropped worker
    finishes its calls and ends.
    """

    _crew: _WorkerCrew | _NoCrew

    def __init__(
        self,
        factory: Callable[..., Any],
        /,
        *args: Any,
        name: str | None = None,
        env_update: Mapping[str, str | None] | None = None,
        timeout: float | None = None,
        in_process: bool = False,
    ) -> None:
        _check_callable("the factory", factory)
        _check_seconds("timeout", timeout)
        env, name = _check_env(env_update), _name_of(factory) if name is None else name
        if in_process:
            self._crew = _NoCrew(name, factory, args)
        else:
            crew = _WorkerCrew(name, timeout)
            crew.start(crew.request(_KEEP, (factory, args, {})), env)
            self._crew = crew

    @property
    def proxy(self) -> Any:
        """Calls methods by attribute: `proxy.net.reset(x)` is `call("net.reset", x)`."""
        return _Proxy(self, "")

    def call(self, method: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a method, given by its dotted name or as a function of the object, and wait for it.

        An exception, or Ctrl-C while waiting, leaves the worker usable.
        """
        return self._crew.call(method, args, kwargs)

    def submit(self, method: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue what `call` would run, and return its future without waiting."""
        return self._crew.call_later(method, args, kwargs)

    def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until the object is built. Raises the factory's error, or TimeoutError."""
        self._crew.wait_ready(timeout)

    def close(self, wait: bool = True) -> None:
        """Finish the submitted calls, call the object's `close()` if it has one, and end the child.

        With `wait`, block until then, and raise an unseen error of the factory or of `close()`.
        """
        if wait:
            self._crew.conclude()
        else:
            self._crew.close()

    def is_alive(self) -> bool:
        """Tell whether the worker has neither failed nor ended."""
        return self._status() == "running"

    @property
    def pid(self) -> int:
        """The id of the process that holds the object."""
        return os.getpid() if isinstance(self._crew, _NoCrew) else self._crew.child.process.pid

    def __repr__(self) -> str:
        return f"<Worker {self._crew.name!r} {self._status()}, pid={self.pid}>"


def _background_step(init_fn: Any, init_args: Sequence[Any], process_fn: Any) -> Any:
    return functools.partial(process_fn, init_fn(*init_args))


class _BackgroundCrew(_Crew):
    """A crew that keeps its results in order, and may make a call whenever it has been idle."""

    calls_report_death = False

    def __init__(self, name: str, exec_empty: bool) -> None:
        super().__init__(name)
        self.results: deque[Any] = deque()
        self.put_lock = _Lock()
        self._exec_empty, self._idle_time = exec_empty, _NEVER

    def step(self, args: Sequence[Any], name: str) -> _Request:
        request: _Request = self.request(_METHOD, ("__call__", args, {}))
        request.name, request.vital = name, True
        return request

    def unprocessed(self) -> int:
        running = self.child.request
        return len(self.queue) + bool(running and self._is_input(running))

    def _is_input(self, request: _Request) -> bool:
        return request is not self.first and request.name == self.name

    def _on_turn(self) -> float:
        if not self._exec_empty or self.closing or self.queue or self.child.request:
            return _NEVER
        if _left(self._idle_time):
            return self._idle_time
        self.queue.append(self.step((), f"{self.name}, with no input"))
        self._dispatch()
        return _NEVER

    def _on_outcome(self, request: _Request) -> None:
        super()._on_outcome(request)
        if request.error is None and (self._is_input(request) or request.value is not None):
            self.results.append(request.value)
        self._idle_time = _deadline(0.03)


class BackgroundTask(_Handle):
    """Computes `state = init_fn(*init_args)` in a child, then `process_fn(state, *args)` per `put`.

    With `max_pending`, `put` waits while that many inputs are unprocessed. A failure ends the task:
    `put`, `stop` and `join` raise it, and so does `get` after the earlier results. Entering `with`
    starts the task; leaving it stops the task, or cancels it on an exception.
    """

    _crew: _BackgroundCrew | None

    def __init__(
        self,
        init_fn: Callable[..., Any],
        init_args: Iterable[Any],
        process_fn: Callable[..., Any],
        *,
        name: str | None = None,
        env_update: Mapping[str, str | None] | None = None,
        max_pending: int | None = None,
    ) -> None:
        _check_callable("init_fn", init_fn)
        _check_callable("process_fn", process_fn)
        _check_count("max_pending", max_pending)
        self._name = _name_of(process_fn) if name is None else name
        self._recipe = init_fn, tuple(init_args), process_fn
        self._env, self._max_pending = _check_env(env_update), max_pending or _NEVER

    def start(self, exec_empty: bool = False) -> None:
        """Start the child, without waiting for it.

        With `exec_empty`, `process_fn(state)` also runs whenever no input has come for 30 ms, and
        what it returns joins the results unless it is None.
        """
        self._check_unstarted()
        crew = _BackgroundCrew(self._name, exec_empty)
        crew.start(crew.request(_KEEP, (_background_step, self._recipe, {})), self._env)
        self._crew = crew

    def put(self, *args: Any) -> None:
        """Queue a copy of the arguments. Never waits for results to be read."""
        crew = _started(self._crew)
        with crew.put_lock:
            crew.wait(lambda: crew.unprocessed() < self._max_pending or crew.closing)
            crew.submit(crew.step(args, crew.name))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Return the next result. Raises queue.Empty if none comes in time, or the task is over."""
        crew, deadline = _started(self._crew), _deadline(timeout if block else 0)
        while crew.wait(lambda: crew.results or crew.ended, deadline - time.monotonic()):
            with contextlib.suppress(IndexError):  # Another thread may have been quicker.
                return crew.results.popleft()
            if crew.ended and not crew.results:
                break
        raise crew.failure.take() if crew.failure and not crew.results else queue.Empty

    def get_nowait(self) -> Any:
        """Return the next result if there is one, or raise queue.Empty."""
        return self.get(block=False)

    def stop(self) -> None:
        """Let the queued input finish, and wait for the child's end. Results stay readable."""
        _started(self._crew).finish()
        self.join()

    def cancel(self) -> None:
        """Drop the queued input, interrupt the child, and wait for its end."""
        _started(self._crew).finish(cancel=True)

    def join(self, timeout: float | None = None) -> None:
        """Wait until the task has ended, or for `timeout` seconds."""
        crew = _started(self._crew)
        crew.join(timeout)
        crew.check_failure()

    def __iter__(self) -> Iterator[Any]:
        """Yield results until the task has ended."""
        with contextlib.suppress(queue.Empty):
            while True:
                yield self.get()
        self.join()  # The failure itself may be a queue.Empty.

    def __repr__(self) -> str:
        return f"<BackgroundTask {self._name!r} {self._status()}>"


def _initialize(initializer: Callable[..., object] | None, args: Sequence[Any]) -> None:
    if initializer is not None:
        initializer(*args)


def _thread_caps(workers: int, env: _Env) -> dict[str, str]:
    """Return the variables that hold BLAS and OpenMP to a worker's share of the CPUs."""
    share, given = max(1, _usable_cpus() // workers), {**os.environ, **env}
    with contextlib.suppress(ValueError):  # BLAS would have obeyed it, so ours must not be higher.
        share = min(share, int(given.get("OMP_NUM_THREADS") or "") or share)
    names = [f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")]
    return {name: str(share) for name in [*names, "VECLIB_MAXIMUM_THREADS"] if name not in given}


class _PoolCrew(_FutureCrew):
    """A crew that hires children as work comes, and replaces those that it loses."""

    _greeting: _Outgoing  # Each child's first request, which runs the initializer.
    _proven = False  # Some child has come through the greeting.
    _lost_in_a_row = 0

    def __init__(self, size: int, timeout: float | None, env_for: Any, tasks_each: float) -> None:
        super().__init__("Pool", timeout, spares=size + 3)
        self._size, self._env_for, self._tasks_each = size, env_for, tasks_each

    def open(self, initializer: Callable[..., object] | None, args: Sequence[Any]) -> None:
        # The path may be another when a child starts. A carrier would serve only one child.
        path, self._number = _Step(_extend_path, _search_path()), next(_numbers)
        call: Any = path, _initialize, (initializer, args), {}
        self._greeting = _encode(call, None, _KEEP, self._number)
        self.start(None, {})

    def check_can_wait(self) -> None:
        self.check_owner()  # A call from one child does not hold up the whole pool.

    def owes_work(self) -> bool:
        with self.lock:
            busy = any(child.request and not child.request.vital for child in self.children)
            return not self.ended and bool(self.queue or busy or self._finished or self._settlers)

    def abort(self, request: _Request) -> bool:
        error = _futures().CancelledError()
        with self.lock:
            if (child := request.child) and child.request is request:
                child.kill(error)
                child.request = None
            elif request in self.queue:  # It was waiting for another try.
                self.queue.remove(request)
            else:
                return False
            request.error = error
        self._watch.wake()
        self._settle(request)
        return True

    def _understaffed(self) -> bool:
        return len(self.children) < self._size

    def _send(self, child: _Child, request: _Request) -> None:
        child.write(request)  # Its message stays, in case this child dies before it begins.

    def _take_reply(self, child: _Child, request: _Request, frame: _Incoming) -> None:
        child.take_reply(request, frame)
        if child.served > self._tasks_each:  # The greeting counts as one.
            child.dismiss(self.exit_grace)

    def _on_turn(self) -> float:
        while self._understaffed() and self.cancel_time == _NEVER and not self._finished:
            if len(self.queue) <= sum(not child.served for child in self.children):
                break
            try:
                self._hire_worker()
            except OSError as error:
                if not self.children:  # Else the others do the work, and we try again later.
                    self._fail_next(error)
                break
            except Exception as error:
                self._break(error)
        return _NEVER

    def _hire_worker(self) -> None:
        index = min(set(range(self._size)) - {child.index for child in self.children})
        env = _check_env(self._env_for(index) if callable(self._env_for) else self._env_for)
        first = _Request(self._greeting, self._number, "pool worker", None)
        self._hire(first, {**_thread_caps(self._size, env), **env}, index)

    def _break(self, cause: BaseException) -> None:
        text = f"a worker could not start: {type(cause).__name__}: {cause}"
        error = _futures().BrokenExecutor(text)
        error.__cause__ = cause
        self._fail(error)

    def _on_outcome(self, request: _Request) -> None:
        if request.vital and request.error is not None:
            self._break(request.error)
        elif request.vital:
            self._proven, self._lost_in_a_row = True, 0

    def _on_death(self, child: _Child) -> None:
        if (request := child.request) is None or (child.cancelled and request.vital):
            return
        error, began = child.verdict or child.death(), child.process.began() == request.number
        if request.vital:
            # A kill from outside says nothing about the initializer, unless it never succeeds.
            self._lost_in_a_row += 1
            if child.process.exitcode not in (-9, -15) or (began and not self._proven):
                self._break(error)
            elif self._lost_in_a_row >= 10:
                self._fail_next(error)
        elif began or child.verdict or child.cancelled or request.retries > self._size:
            self._end_request(child, _futures().CancelledError() if child.cancelled else error)
        else:  # It was dead or stopped before it read the task, which has not run at all.
            request.retries, request.child = request.retries + 1, None
            self.queue.appendleft(request)

    def _end(self) -> None:
        del self._greeting  # It may hold descriptors.
        super()._end()


class Pool(_Handle, Executor):
    """A `concurrent.futures.Executor` whose workers start on demand and are replaced when lost.

    A crash (ProcDied), a `task_timeout` (ProcTimeout), an `abort` or a pickling failure costs only
    that one future. A failing initializer breaks the pool with BrokenExecutor. `env_update` may be
    a function of the worker's index. BLAS and OpenMP threads are capped at each worker's share of
    the CPUs, unless their variables are set. Leaving `with` on KeyboardInterrupt cancels all work.
    """

    _crew: _PoolCrew

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        env_update: _Env | Callable[[int], _Env | None] | None = None,
        task_timeout: float | None = None,
        max_tasks_per_child: int | None = None,
    ) -> None:
        _check_count("max_workers", max_workers)
        _check_count("max_tasks_per_child", max_tasks_per_child)
        _check_seconds("task_timeout", task_timeout)
        if initializer is not None:
            _check_callable("the initializer", initializer)
        env_for = env_update if callable(env_update) else _check_env(env_update)
        self._max_workers = int(max_workers or _usable_cpus())  # Dask reads this attribute.
        crew = _PoolCrew(self._max_workers, task_timeout, env_for, max_tasks_per_child or _NEVER)
        crew.open(initializer, tuple(initargs))
        self._crew = crew

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Copy the arguments, queue `fn(*args, **kwargs)`, and return its future. Never blocks."""
        return self._crew.submit_call(_CALL, fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """Submit `fn` for each item, and return an iterator over the results in order.

        Items are copied and sent `chunksize` at a time. With `buffersize`, only that many chunks
        are submitted ahead of the reader. `timeout` counts from this call, and only stops waiting.
        """
        _check_count("chunksize", chunksize)
        _check_count("buffersize", buffersize)
        self._crew.check_open()
        deadline, items = _deadline(timeout), zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(items, chunksize)), [])
        unsent: Iterator[Future[Any]] = (self.submit(fn, *args) for args in items)
        if chunksize > 1:
            unsent = (self.submit(_run_chunk, fn, chunk) for chunk in chunks)
        futures = deque(itertools.islice(unsent, buffersize))
        return _map_results(futures, unsent, deadline, chunked=chunksize > 1)

    def abort(self, future: Future[Any]) -> bool:
        """Cancel a future even if it runs, by killing its worker. Return False if it was done.

        Its `result()` then raises CancelledError.
        """
        if getattr(future, "_crew", None) is not _started(self._crew) and not future.done():
            raise ValueError("this future does not belong to this pool")
        request = getattr(future, "_request", None)
        return future.cancel() or bool(request and self._crew.abort(request))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work, and end the workers when it is done; with `wait`, block until then.

        `cancel_futures` cancels the futures that have not started.
        """
        self._crew.close()
        if cancel_futures and not self._crew.foreign:
            self._crew.drop_queue()
        if wait:
            self._crew.finish()
        else:
            self._crew.close()  # Again, now that the queue may be empty.

    def __exit__(self, exc_type: type[BaseException] | None, *_: object, **__: object) -> None:
        self._crew.finish(cancel=exc_type is not None and issubclass(exc_type, KeyboardInterrupt))

    def __repr__(self) -> str:
        workers = f"{len(self._crew.children)}/{self._max_workers} workers"
        return f"<Pool {self._status()}, {workers}, {len(self._crew.queue)} queued>"


def _run_chunk(func: Callable[..., _T], chunk: list[tuple[Any, ...]]) -> list[_T]:
    return [func(*args) for args in chunk]


def _map_results(
    futures: deque[Future[Any]], unsent: Iterator[Future[Any]], deadline: float, *, chunked: bool
) -> Iterator[Any]:
    try:
        while futures:
            if not futures[0].done():
                # Waking for each quick result would take the GIL from the thread that gets them.
                if len(futures) > 256:
                    with contextlib.suppress(Exception):
                        futures[256].exception(min(0.005, _left(deadline)))
                futures[0].exception(None if deadline == _NEVER else deadline - time.monotonic())
            futures.extend(itertools.islice(unsent, 1))
            if chunked:
                yield from futures.popleft().result()
            else:
                yield futures.popleft().result()
    finally:
        while futures:
            futures.pop().cancel()


class PropagatingThread(threading.Thread):
    """A thread whose `join` returns the target's result or raises its exception.

    It takes the arguments of `threading.Thread`. An exception that nobody asks for is printed.
    """

    _result: Any = None
    _failure: _Failure | None = None

    def start(self) -> None:
        """Start the thread."""
        vars(self).setdefault("run", functools.partial(self._keep_outcome, self.run))
        super().start()

    def run(self) -> Any:
        """Return the target's result. A subclass may override this."""
        target, args, kwargs = map(vars(self).pop, ("_target", "_args", "_kwargs"))
        return None if target is None else target(*args, **kwargs)

    def _keep_outcome(self, run: Callable[[], Any]) -> None:
        try:
            del self.run  # It would hold the thread in a cycle.
            self._result = run()
        except BaseException as error:
            self._failure = _Failure(self.name, error)
            _end_children_at_exit()  # Which also prints it.

    def join(self, timeout: float | None = None) -> Any:
        """Wait for the thread, and return or raise its outcome. At the timeout, return None."""
        super().join(timeout)
        if self._failure is not None:
            raise self._failure.take()
        return self._result


_Pool: Any = Pool
if not TYPE_CHECKING:  # Pool gets its base class on first use.
    del Pool

    def __getattr__(name):
        if name != "Pool":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _futures()
        return globals().setdefault(name, _Pool)

    def __dir__():
        return sorted({*globals(), "Pool"})


# ==== Child entry =================================================================================


def _read_settings() -> tuple[_File, dict[str, Any]]:
    """Return what the parent passed, or exit with status 2 if no parent started us."""
    if len(sys.argv) == 3 and sys.argv[1] == "--forkExecProc":
        with contextlib.suppress(ValueError, OSError, EOFError, TypeError):
            return _boot_settings()
    purpose = "is a library that runs Python callables in child processes"
    print(f"{sys.argv[0]} {purpose}. Import it; only its children run it.", file=sys.stderr)
    sys.exit(2)


def _main() -> None:
    """Become the parent's copy of this module, in a process that looks like the parent."""
    sys.argv = sys.argv[sys.argv[0] == "-c" :]
    scratch, settings = _read_settings()
    control, lifeline = map(_inherit_socket, settings["sockets"])
    sys.path[:], sys.argv = settings["path"], settings["argv"]
    _Here.depth, _Here.top = settings["family"]
    module, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    package, _, leaf = settings["name"].rpartition(".")
    vars(module).update(__file__=settings["file"], __package__=package)
    _take_name(settings["name"], module)
    if package:
        setattr(_rebuild_import(package), leaf, module)
    getattr(sys.modules.get("linecache"), "cache", {}).clear()  # It holds the stub as "<string>".
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A crash must not take prints with it.
    gc.freeze()  # The collections at exit can skip all that came before the user's code.
    status = _serve(Connection(control), lifeline, scratch)
    if status < 0:
        sys.excepthook = lambda *_: None  # Only the parent shows a traceback.
        raise KeyboardInterrupt
    sys.exit(status)


if __name__ == "__main__":
    _main()
