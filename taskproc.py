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

    Job                                            Use
    many independent tasks                         Pool: submit, map, imap
    items that a child makes ahead of the reader   stream
    an object that lives in a child                Worker
    one call, waited for or in the background      async_call, ExecingProcess
    a child that you talk to                       AsyncTask, Pipe
    inputs that a child processes in order         BackgroundTask
    memory and parameters that processes share     shared_zeros, SharedArrays, SharedReadWriteLock
    reaching the top process from a child          exec_in_main_proc, forward_logs
    threads                                        ReadWriteLock, PropagatingThread

A task gives the answer that the plain loop would, or a clear error. It sees the globals that its
code names and its sender's surroundings as they were when it was sent, and gets random numbers of
its own. What it changes in its copies never comes back.
"""

#     parent                                               child
#     Pool, Worker, ...: check, pickle, post, wait
#       _Hub: the thread that owns all that follows
#         _Group: a queue of requests
#           _Child: a _Wire             --- request --->   _serve: receive, run, flush, reply
#                                       <--- reply -----
#             _Process                  --- lifeline -->   dies when the parent's end closes
#                                       <-- scratch ----   its progress, results and stacks
#
# Each section opens with a banner of `====` and uses only the ones before it:
#
#     Errors                    the public exceptions, and what an "interrupt" is
#     Operating system          every difference between platforms; steps that no interrupt splits
#     Pickling                  functions and classes by value; where to add a reducer
#     Shared memory             arrays, tensors and descriptors inside a message
#     Connection                frames on a socket
#     Locks, Shared store
#     The plain loop's answer   how a changed setting reaches a worker
#     Process                   the protocol and the child's loop. Start reading at "The parent's
#                               core", which walks through one call, Ctrl-C and a death
#     Calls, Workers            the public classes; "Pool.map and Pool.imap" walks through a crash
#     Child entry

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import _locale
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
import mmap
import operator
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
    import bisect
    import pickle
    import queue
    import signal
    import socket
    import struct
    from collections.abc import (
        Callable,
        Coroutine,
        Generator,
        Iterable,
        Iterator,
        Mapping,
        Sequence,
    )
    from concurrent import futures
    from typing import (
        Any,
        Concatenate,
        Generic,
        Literal,
        NoReturn,
        ParamSpec,
        Self,
        TypeAlias,
        TypeVar,
        TypeVarTuple,
        overload,
    )

    from _typeshed import ReadableBuffer, SupportsWrite, WriteableBuffer
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    # These exist only for type checkers. `help()` shows them, so they have no underscore.
    T = TypeVar("T")
    R = TypeVar("R")
    Ts = TypeVarTuple("Ts")
    GroupT = TypeVar("GroupT", bound="_Group")
    P = ParamSpec("P")
    Env = Mapping[str, str | None]
    Stream: TypeAlias = "_Stream[T]"
    MapResults: TypeAlias = "_MapResults[T]"
    Wire: TypeAlias = "_Wire"
    _Array = NDArray[Any]
    _Reducer = Callable[[Any, Any], Any]
    _Mode = Literal["plain", "task", "home"]

    class Future(futures.Future[T]):
        def __await__(self) -> Generator[Any, None, T]: ...

else:
    import _bisect as bisect
    import _pickle as pickle
    import _queue as queue
    import _signal as signal
    import _socket as socket
    import _struct as struct

    class Generic:
        __class_getitem__ = classmethod(types.GenericAlias)


if sys.platform != "win32":
    import fcntl

__version__ = "0.3.0"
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
    "forward_logs",
    "is_fork",
    "is_main_proc",
    "is_shared",
    "loads",
    "must_not_be_in_fork",
    "runs_in_main_proc",
    "shared_zeros",
    "stream",
]

# Children run this bytecode, so they compile nothing and match the parent even if the file changes.
_BYTECODE = sys._getframe().f_code


# ==== Errors ======================================================================================
#
# The public exceptions, the checks of users' input, and the way to tell an error of our own from
# an "interrupt": Ctrl-C, or whatever else a signal handler raises in the middle of our code.


def _shown_as(name: str) -> Callable[[type[T]], type[T]]:
    """Give a class that users meet, but do not make, a plain name in errors and in `help()`."""

    def rename(cls: type[T]) -> type[T]:
        cls.__name__ = cls.__qualname__ = name
        for member in vars(cls).values():
            if type(member) is types.FunctionType:
                member.__qualname__ = f"{name}.{member.__name__}"
        return cls

    return rename


class ProcConnectionDied(EOFError):
    """The other end of a connection is gone."""


class ProcDied(ProcConnectionDied):
    """A child ended with no result.

    `exitcode` is -N after signal N, or None if unknown, as when the program ignores SIGCHLD.
    `stack` is its Python stack after a crash.
    """

    def __init__(
        self, message: str, pid: int | None = None, stack: str = "", exitcode: int | None = None
    ) -> None:
        super().__init__(message)
        self.pid, self.stack, self.exitcode = pid, stack, exitcode


class ProcTimeout(TimeoutError):
    """A child was killed for running too long. `stack` shows where it was.

    A timeout covers the call alone, and never a factory or an initializer. Loading the task and
    sending its result each get the timeout or 30 s, whichever is longer. Children report their
    stacks on SIGURG and SIGWINCH, so a Go extension, which takes SIGURG, leaves `stack` empty.
    """

    def __init__(self, message: str, pid: int | None = None, stack: str = "") -> None:
        super().__init__(message)
        self.pid, self.stack = pid, stack


class RemoteError(Exception):
    """Stands in for a child's exception that cannot be rebuilt here."""


class _RemoteTraceback(Exception):
    """The text of a child's traceback, as the cause of its exception."""


def _is_interrupt(error: BaseException) -> bool:
    """Tell whether a signal handler raised `error`, which then belongs to our caller.

    Its type does not tell: an alarm's TimeoutError is an OSError, like a broken socket's. But a
    handler leaves a frame in the traceback whose arguments hold a signal's number and a frame.
    """
    entry = error.__traceback__
    while entry is not None:
        frame, entry = entry.tb_frame, entry.tb_next
        if frame.f_globals is not globals() and {int, types.FrameType} <= _argument_types(frame):
            return True
    return isinstance(error, KeyboardInterrupt)


def _argument_types(frame: types.FrameType) -> set[type]:
    code, variables = frame.f_code, frame.f_locals
    values = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & 4:  # It has `*args`.
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        values += rest if type(rest) is tuple else ()
    return set(map(type, values))


class _Ignoring:
    """Like `contextlib.suppress`, but it lets interrupts through."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not _is_interrupt(error)


class _Failure:
    """An error that waits for its owner, and is printed if the owner never asks."""

    # By id. A WeakSet cannot be listed while another thread adds to it.
    alive: weakref.WeakValueDictionary[int, _Failure] = weakref.WeakValueDictionary()

    def __init__(self, name: str, error: BaseException, seen: bool = False) -> None:
        self.name, self.error, self.seen = name, error, seen  # `seen`: its owner has been shown it.
        self._pid, self._traceback = os.getpid(), error.__traceback__
        self.alive[id(self)] = self

    def take(self) -> BaseException:
        """Return the error to raise. It lets go of the frames of earlier raises."""
        self.seen = True
        return BaseException.with_traceback(self.error, self._traceback)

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


def _check_env(update: Env | None) -> Env:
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
#
# Every difference between platforms is here: threads and waiting, descriptors, memory, file
# locks, and last of all processes.
#
# Python runs a signal handler when a function is entered, when a call returns, and at the end of
# a loop's round, but never inside C code that does not block. The handler may raise: that is an
# "interrupt". So steps that must not be split are chained with `map` and its kin, and run as one C
# call. Each such device has a name, and its docstring gives the plain Python that it stands for:
#
#   _call_into       call a function and store its result
#   _transfer        the same for a socket call and a running total
#   _call_if         call a function if another returns true
#   _uninterrupted   call some functions in order
#   _closer          take a descriptor out of a list and close it
#
# One more habit follows. No loop stands directly in a `with` or `try` that has to clean up, because
# in Python 3.13 an interrupt at the end of a round can skip the clean-up. It gets its own function.

_WINDOWS = sys.platform == "win32"
_NEVER = float("inf")
_LONGEST_WAIT = 0.2 if _WINDOWS else 86400.0  # Ctrl-C does not end a wait on Windows.
_SPIN = 0.0001  # About what it costs to sleep and be woken, on both sides together.
_PASSES_FILES = not _WINDOWS
_FILES_PER_BATCH = 253  # The most that one SCM_RIGHTS message takes.
_LARGEST_TRANSFER = 1 << 30  # macOS refuses a single call of 2 GiB.
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)  # The host may have SIGPIPE at its default.

# What Linux offers beyond POSIX. Each use has a fallback, which the tests force by emptying this.
_linux = {"inflight", "memfd", "mremap", "ofd", "pidfd", "setsig", "socket lock"}
if sys.platform != "linux":
    _linux.clear()


# ---- Steps that no interrupt can split


def _call_into(results: list[Any], func: Callable[..., Any], *args: Any) -> None:
    """Do `results.append(func(*args))`, so that no interrupt can lose the result."""
    results.extend(itertools.starmap(func, [args]))


def _transfer(
    totals: list[int], socks: Sequence[_Socket], move: Any, data: Any, flags: int
) -> None:
    """Move some bytes, so that no interrupt can lose their count. In plain Python:

    for sock in socks:  # One, or none if the socket has been taken away from us.
        totals.append(totals[-1] + move(sock, data, flags))
    """
    counts = map(move, socks, (data,), (flags,))
    totals.extend(map(totals[-1].__add__, counts) if totals[-1] else counts)


def _call_if(condition: Callable[[], bool], func: Callable[..., Any], *args: Any) -> bool:
    """Do `if condition(): func(*args)`, and return the condition. Both must be C functions."""
    chosen = itertools.compress([args], map(operator.call, [condition]))
    return bool(list(itertools.starmap(func, chosen)))


def _uninterrupted(step_lists: Iterable[Iterable[Callable[[], object]]]) -> Callable[[], None]:
    """Return a C function that does this:

        for step in next(step_lists):
            step()

    If the steps are C functions too, no interrupt can come before or between them.
    """
    calls = map(map, itertools.repeat(operator.call), step_lists)
    discard: deque[object] = deque(maxlen=0)
    return functools.partial(next, map(discard.extend, calls))


_do_nothing: Callable[[], object] = int  # As a C function, and so as such a step.


def _closer(fds: list[int]) -> Callable[[], object]:
    """Return a C function that does `if fds: os.close(fds.pop())`, once, and never raises."""
    popped = map(list.pop, filter(None, [fds]))
    first, last = itertools.tee(popped)
    return functools.partial(any, map(os.closerange, first, map((1).__add__, last)))


# ---- Threads and waiting


def _deadline(timeout: float | None) -> float:
    if timeout is None:
        return _NEVER
    if not timeout <= _NEVER:
        raise ValueError(f"a timeout must be a number of seconds, not {timeout}")
    return time.monotonic() + _seconds(timeout)


def _seconds(number: float) -> float:
    """Return a plain float. A numpy float would spread its type, and a huge int overflow."""
    try:
        return float(number)
    except OverflowError:
        return _NEVER if number > 0 else 0.0


def _left(deadline: float) -> float:
    """Return how long the next wait may last. It can end early, so callers loop."""
    return max(0.0, min(deadline - time.monotonic(), _LONGEST_WAIT))


def _start_thread(target: Callable[..., object], *args: Any) -> bool:
    """Start a daemon thread, or return False at the system's limit or during our exit."""
    with _Ignoring(RuntimeError):
        threading.Thread(target=target, args=args, name="taskproc", daemon=True).start()
        return True
    return False


def _refuse_gevent() -> None:
    monkey = sys.modules.get("gevent.monkey")
    if monkey is not None and monkey.is_module_patched("threading"):
        raise RuntimeError("children need real threads here, and gevent has patched `threading`")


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


class _Waiters(set["Callable[[], None]"]):
    """Threads that wait for a change. Unlike a Condition, it is sound under interrupts."""

    def wait(self, ready: Callable[[], object], deadline: float = _NEVER) -> bool:
        """Sleep until `ready()` is true after a `ring`, or return False at the deadline."""
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        ring = functools.partial(bell.put, None)
        try:
            self.add(ring)  # Before the first look, or a change in between would be missed.
            return self._sleep(bell, ready, deadline)
        finally:
            self.discard(ring)

    @staticmethod
    def _sleep(bell: queue.SimpleQueue[None], ready: Callable[[], object], deadline: float) -> bool:
        while not ready():
            if not (seconds := _left(deadline)):
                return False
            with _Ignoring(queue.Empty):
                bell.get(timeout=seconds)
        return True

    def ring(self) -> None:
        for ring in self.copy():  # Without the GIL, `list` is one step only for an exact set.
            ring()


class _OnDemandThread:
    """A thread that runs only while it has work. To give it some, store that and call `wake`."""

    ident: int | None = None  # The thread's id while it runs.

    def __init__(self) -> None:
        self._running = _thread.allocate_lock()  # Held from its start to its end.
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        """Never blocks, so finalizers may call it. Raises RuntimeError if no thread can be had."""
        if self._running.locked() or not self._start():
            self._ring()

    def _start(self) -> bool:
        """Start the thread unless it is running, and tell whether we did."""
        # Taking the lock and starting the thread are one C call. `Thread.start` is Python code
        # that an interrupt can break, so a bare thread, which gets no interrupts, calls it for us.
        take_lock = functools.partial(self._running.acquire, False)
        try:
            return _call_if(take_lock, _thread.start_new_thread, self._launch, ())
        except RuntimeError as error:
            if not _is_interrupt(error):
                self._running.release()
            raise

    def _launch(self) -> None:
        if not _start_thread(self._run):
            self._run()

    def _run(self) -> None:
        while True:
            self.ident = _thread.get_ident()
            try:
                self._serve()
            finally:
                self.ident = None
                self._running.release()
            # Whoever stored work just now saw the lock held, and has started no thread.
            if not (self._has_work() and self._running.acquire(blocking=False)):
                return

    def _ring(self) -> None:
        self._rings.put(None)

    def _sleep(self, seconds: float) -> bool:
        """Wait for a `wake`, and tell whether one came."""
        with _Ignoring(queue.Empty):
            self._rings.get(timeout=seconds)
            return True
        return False

    def _has_work(self) -> bool:
        raise NotImplementedError

    def _serve(self) -> None:
        """Work until there is nothing to do."""
        raise NotImplementedError


class _ForkHook:
    """Around every `os.fork`, tells the objects that follow it and closes the private ones."""

    def __init__(self) -> None:
        # Held from an object's creation to its registration. Otherwise A opens a lifeline,
        # B forks, A registers it, and B's copy keeps the child alive.
        self.lock = _Lock()
        self._told: dict[str, weakref.WeakSet[Any]] = {}  # The objects, by the method to call.

    def call(self, obj: T, method: Literal["_before_fork", "_after_fork", "close"]) -> T:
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
        with _Ignoring(RuntimeError):  # Not held if the hook came in during this fork.
            self.lock.release()

    def _renew(self) -> None:
        self._resume()
        self._tell("_after_fork")
        self._tell("close")


_forks = _ForkHook()


# ---- Descriptors


def _private(file: T) -> T:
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


class _File(io.IOBase):
    """Owns the descriptor that `opener(*args)` returns, until `close()` or until it is dropped.

    The base class's finalizer calls `close`. Both are C code, so no interrupt can cause a leak.
    """

    def __init__(self, opener: Callable[..., int] | None = None, *args: Any) -> None:
        self.fds: list[int] = []  # The descriptor, or nothing. Popping it hands it over.
        vars(self)["close"] = _closer(self.fds)
        if opener is not None:
            _call_into(self.fds, opener, *args)
            self.fds[0] = _above_streams(self.fds[0])

    def fileno(self) -> int:
        return self.fds[0] if self.fds else -1

    def detach(self) -> int:
        return self.fds.pop()


class _Socket(socket.socket):
    """A non-blocking stream socket that closes quietly when dropped."""

    def __init__(self, fd: Any) -> None:
        super().__init__(fileno=_above_streams(fd))
        self.setblocking(False)  # Also undoes socket.setdefaulttimeout().

    def __del__(self) -> None:
        try:  # Finalizers run at shutdown too, when the module's names are gone.
            self.close()
        except OSError:
            pass

    def hang_up(self, how: int = socket.SHUT_RDWR) -> None:
        """End the stream for every holder of either end, and wake whoever waits on it."""
        with _Ignoring(OSError):
            self.shutdown(how)

    def wait(self, deadline: float, *, write: bool = False, spin: bool = False) -> bool:
        """Wait until a read or write would not block. With `spin`, poll briefly before sleeping."""
        if (fd := self.fileno()) < 0:
            return True
        poller = _new_poller()
        poller.register(fd, _WRITABLE if write else _READABLE)
        if sys.platform != "win32" and spin:
            until = time.monotonic() + _SPIN
            while time.monotonic() < until:
                if poller.poll(0):
                    return True
                os.sched_yield()
        while not poller.poll(_left(deadline) * 1000):
            if time.monotonic() >= deadline:
                return False
        return True


class _SendTurn:
    """Lets one sender at a time use a socket that many processes may hold.

    A socket option that has no effect here is a flag that all of them see. It is up during each
    message, and the socket's owner, which has no effect either, is then the sender. So the others
    wait while that lives, and know of a half-sent message if it does not.

    On Linux, a record lock lets only one raise the flag, and spares the others polling. It is not
    enough by itself: a process loses it when any of its threads closes a copy of the socket.
    Windows has neither the lock nor the owner, so there an overlap is an error.
    """

    _FLAG = socket.SOL_SOCKET, socket.SO_KEEPALIVE
    # Record locks do not keep apart the threads of one process, even on two copies of a socket.
    _thread_locks: weakref.WeakValueDictionary[object, _Lock] = weakref.WeakValueDictionary()

    @classmethod
    def thread_lock(cls, sock: _Socket) -> _Lock:
        if sys.platform != "linux" or sock.fileno() < 0:  # Elsewhere, a socket's inode may be 0.
            return _Lock()
        return cls._thread_locks.setdefault((os.getpid(), os.fstat(sock.fileno()).st_ino), _Lock())

    @classmethod
    def take(cls, sock: _Socket, send: Callable[[], None]) -> None:
        """Call `send` in our turn. Raises ProcConnectionDied if another has left half a message."""
        unlock, is_ours = _do_nothing, [False]
        if sys.platform == "linux" and "socket lock" in _linux:
            unlock = functools.partial(fcntl.lockf, sock.fileno(), fcntl.LOCK_UN)
        try:
            cls._raise_flag(sock, unlock, is_ours)
            send()
        finally:
            try:
                if is_ours[0]:
                    sock.setsockopt(*cls._FLAG, 0)
            except OSError:  # It has been closed, and the lock went with it.
                unlock = _do_nothing
            finally:
                unlock()

    @classmethod
    def _raise_flag(cls, sock: _Socket, unlock: Callable[[], object], is_ours: list[bool]) -> None:
        """Return when the flag is up and ours. The second look is for a lock that we have lost."""
        me = os.getpid()
        while True:
            if unlock is not _do_nothing:
                cls._lock(sock)
            if not sock.getsockopt(*cls._FLAG):
                is_ours[0] = True
                if sys.platform != "win32":
                    fcntl.fcntl(sock.fileno(), fcntl.F_SETOWN, me)
                sock.setsockopt(*cls._FLAG, 1)
                continue
            owner = cls._living_owner(sock)
            if owner == me or (is_ours[0] and _WINDOWS):
                is_ours[0] = True
                return
            is_ours[0] = False
            if not owner and sock.getsockopt(*cls._FLAG):  # Or else it was done before it ended.
                sock.hang_up(socket.SHUT_WR)
                raise ProcConnectionDied("another process's message on this end was left half-way")
            unlock()
            time.sleep(0.001)

    @staticmethod
    def _living_owner(sock: _Socket) -> int:
        with _Ignoring(ProcessLookupError):
            if sys.platform != "win32" and (owner := fcntl.fcntl(sock.fileno(), fcntl.F_GETOWN)):
                os.kill(owner, 0)
                return owner
        return 0

    @staticmethod
    def _lock(sock: _Socket) -> None:
        while True:
            try:
                if sys.platform == "linux":
                    fcntl.lockf(sock.fileno(), fcntl.LOCK_EX)
                return
            except OSError as error:  # EDEADLK is a false alarm: the kernel overlooks threads.
                if error.errno != errno.EDEADLK:
                    raise
            time.sleep(0.001)


def _send_files(socks: Sequence[_Socket], files: Sequence[_File], sent: list[int]) -> None:
    """Send one byte that carries `files`, and append the new total to `sent`."""
    if sys.platform != "win32":
        fds = struct.pack(f"{len(files)}i", *(file.fileno() for file in files))
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)]
        try:
            # As `_transfer`, with one argument more.
            counts = map(_Socket.sendmsg, socks, [[b"f"]], [rights], [_SEND_FLAGS])
            sent.extend(map(sent[-1].__add__, counts))
        except OSError as error:
            # Too many are in flight (Linux), or the socket is nearly full (macOS).
            if error.errno not in (errno.ETOOMANYREFS, errno.EMSGSIZE):
                raise
            time.sleep(0.001)  # No event tells when that ends.
            raise BlockingIOError from None


class _ReceivedFiles:
    """Owns the descriptors that came with one message. At our limit, the kernel leaves some out."""

    _batches: Any = ()  # For an instance whose __init__ was interrupted.
    _loose: Iterator[int] | None = None  # The descriptors that have no owner yet.

    def __init__(self) -> None:
        self._batches = []  # Results of `recvmsg`.

    def receive(self, sock: _Socket, count: int) -> None:
        """Go on receiving `count` descriptors. Raises BlockingIOError until all have come."""
        if sys.platform != "win32":
            space, flags = socket.CMSG_SPACE(4 * _FILES_PER_BATCH), 0
            if sys.platform == "linux":
                flags = socket.MSG_CMSG_CLOEXEC
            while len(self._batches) * _FILES_PER_BATCH < count:
                try:
                    _call_into(self._batches, sock.recvmsg, 1, space, flags)
                except OSError as error:
                    # At our limit, macOS fails once and then gives the byte alone.
                    if error.errno != errno.EMSGSIZE:
                        raise
            if not self._batches[-1][0]:
                raise ConnectionResetError

    def take(self) -> list[_File]:
        """Hand the descriptors over. Works once."""
        fds = [fd for batch in self._batches for *_, data in batch[1] for fd in _integers(data)]
        files = [_File() for _ in fds]
        slots = [file.fds for file in files]
        self._loose = self._loose or iter(fds)
        # `for slot, fd in zip(slots, loose): slot.append(fd)` in C, so that each has one owner.
        any(map(list.append, slots, self._loose))
        for file in files:
            if file.fds:
                file.fds[0] = _above_streams(file.fds[0])
                os.set_inheritable(file.fds[0], False)
        return files

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._batches and not _exiting():
            self.take()


def _integers(data: bytes, code: Literal["i", "I"] = "i") -> Iterable[int]:
    return memoryview(data).cast(code)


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
        if file := vars(self).pop("_file", None):
            file.close()  # Without the GIL, dropping it would wait for the thread that made it.

    def refill(self) -> None:
        if self._file is None:
            with _Ignoring(OSError):
                self._file = _File(os.open, os.devnull, os.O_RDONLY)


_READABLE, _WRITABLE = getattr(select, "POLLIN", 1), getattr(select, "POLLOUT", 4)


class _Selector(dict[int, int]):
    """Stands in for `select.poll` on Windows. Elsewhere, `select` fails above descriptor 1023."""

    register, unregister = dict.__setitem__, dict.__delitem__

    def poll(self, milliseconds: float) -> list[tuple[int, int]]:
        readers = [fd for fd in self if self[fd] & _READABLE]
        writers = [fd for fd in self if self[fd] & _WRITABLE]
        ready = select.select(readers, writers, [], milliseconds / 1000)
        return [(fd, 0) for fds in ready for fd in fds]


_new_poller: Callable[[], Any] = getattr(select, "poll", _Selector)
_MOST_CHILDREN = 510 if _WINDOWS else _NEVER  # There, `select` takes 512 sockets.


# ---- Memory and files


def _libc(name: str, *args: int | bytes, results: list[int] | None = None) -> int:
    """Call the C library. Some Python builds lack calls that it has, and `mmap` holds a file.

    The result is also appended to `results`, before any interrupt can come.
    """
    import ctypes

    words = [ctypes.c_size_t(arg) if isinstance(arg, int) else arg for arg in args]
    results = [] if results is None else results
    _call_into(results, _libc_function(name), *words)
    # It is -1, as a pointer or as an int.
    if sys.platform != "win32" and results[-1] in (ctypes.c_size_t(-1).value, 0xFFFFFFFF):
        results.pop()
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return results[-1]


@functools.cache
def _libc_function(name: str) -> Any:
    import ctypes

    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is None:
        raise OSError(errno.ENOSYS, f"the C library has no {name}")
    function.restype = ctypes.c_size_t  # On 32-bit systems, a signed address can be negative.
    return function


def _same_memory(first: int, second: int, size: int) -> bool:
    import ctypes

    words = map(ctypes.c_size_t, (first, second, size))
    return not _libc_function("memcmp")(*words) & 0xFFFFFFFF


def _anonymous_file(size: int, label: str = "taskproc") -> _File:
    """Return a file of zeros that has no name, so the kernel frees it with its last user."""
    file = None
    if sys.platform == "linux" and "memfd" in _linux:
        with _Ignoring(OSError):  # A sandbox may refuse the call.
            file = _memory_file(label.encode())
    if file is None:
        import tempfile

        with tempfile.TemporaryFile(buffering=0) as temporary:
            file = _File(os.dup, temporary.fileno())
        if sys.platform == "linux" and size:  # A full disk fails here, not later with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
    os.ftruncate(file.fileno(), size)
    return file


def _memory_file(label: bytes) -> _File:
    close_on_exec = 1
    if create := getattr(os, "memfd_create", None):
        return _File(create, label, close_on_exec)
    file = _File()
    file.fds[0] = _above_streams(_libc("memfd_create", label, close_on_exec, results=file.fds))
    return file


def _reopen_anonymous_file(pid: int, fd: int, label: str) -> _File:
    """Open another process's anonymous file, after checking that it is the one with this label."""
    if sys.platform != "linux" or "memfd" not in _linux:
        raise NotImplementedError("attaching by key needs Linux's /proc and memfd_create")
    pinned = _File(os.open, f"/proc/{pid}/fd/{fd}", os.O_PATH)  # This alone opens nothing.
    path = f"/proc/self/fd/{pinned.fileno()}"
    if os.readlink(path) != f"/memfd:{label} (deleted)":
        raise FileNotFoundError(label)
    return _File(os.open, path, os.O_RDWR)


def _reopen_mapped_file(path: str, mapping: mmap.mmap, start: int, write: bool) -> _File | None:
    """Open the file that `mapping` shows from `start` on, or return None if `path` is another.

    A mapping does not name its file. But it keeps it open, and shows its size and its bytes.
    """
    try:
        file = _File(os.open, path, os.O_RDWR if write else os.O_RDONLY)
    except FileNotFoundError:
        return None
    status = os.fstat(file.fileno())
    for offset in 0, max(0, len(mapping) - 4096):
        shown = mapping[offset : offset + 4096]
        if not write and _pread(file.fileno(), len(shown), start + offset) != shown:
            return None  # Other processes may be changing a writable one, so that proves nothing.
    for fd in set(map(int, os.listdir("/dev/fd"))) - {file.fileno()}:
        with _Ignoring(OSError):
            if os.path.samestat(os.fstat(fd), status) and status.st_size == mapping.size():
                return file
    return None


def _write_at(file: _File, data: ReadableBuffer, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = _pwrite(file.fileno(), view[:_LARGEST_TRANSFER], offset)
        view, offset = view[count:], offset + count


def _usable_cpus() -> int:
    """Return how many CPUs this process may use, by its affinity and its container's quota."""
    override = str(sys._xoptions.get("cpu_count") or os.environ.get("PYTHON_CPU_COUNT"))
    if override.isdecimal() and int(override):
        return int(override)
    if sys.platform != "linux":
        return os.cpu_count() or 1
    count = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders():
        words = _read_words(f"{folder}/cpu.max")  # Version 2 has one file, and version 1 has two.
        for name in "quota", "period":
            words += _read_words(f"{folder}/cpu.cfs_{name}_us")
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            count = min(count, -(-int(words[0]) // int(words[1])))
    return count


def _cgroup_folders() -> set[str]:
    """Return the folders of our CPU control group and of those above it. Each may set a quota."""
    roots = {"": "/sys/fs/cgroup", "cpu": "/sys/fs/cgroup/cpu"}
    folders = set(roots.values())  # A container sees its own group there.
    for line in _read_words("/proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        for name in roots.keys() & controllers.split(","):
            steps = path.split("/")
            folders.update(roots[name] + "/".join(steps[: n + 1]) for n in range(len(steps)))
    return folders


def _read_words(path: str) -> list[str]:
    with _Ignoring(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read()).split()
    return []


class _Mapping:
    """Maps a file until it is dropped, and holds no descriptor. `numpy.asarray` gives its bytes."""

    addresses: set[int] = set()  # Of all mappings.
    _mapped: Any = ()  # Its address, or nothing once it is unmapped.

    def __init__(self, file: _File, size: int, mode: str = "shared", start: int = 0) -> None:
        """`mode` is one of these:

        shared    Writes reach the file.
        warm      The same, with all its pages mapped at once.
        private   Copy-on-write.
        standby   The same, but only for `replace`. It is read-only until then, because `mlockall`
                  would have a writable one copy the pages at once.
        """
        access = 1 if mode == "standby" else 3
        flags = 2 if mode in ("private", "standby") else 1
        if mode == "warm" and sys.platform == "linux":
            flags |= 0x8000  # MAP_POPULATE: one call is cheaper than a fault for each page.
        self.size, self._unmap = size, _libc_function("munmap")
        self._word = sys.modules["ctypes"].c_size_t  # At shutdown, __del__ can look up no names.
        self._mapped = []
        fd = file.fileno()
        self.address = _libc("mmap", 0, size, access, flags, fd, start, results=self._mapped)
        self.addresses.add(self.address)

    def head(self) -> memoryview:
        """Return a view of the first 8 bytes that even a finalizer may use.

        The collector runs the finalizers of a cycle in any order. But it cannot look through an
        array, so it never takes this mapping for a part of one.
        """
        import numpy

        return numpy.asarray(self)[:8].data

    def __bool__(self) -> bool:
        return bool(self._mapped)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return dict(version=3, typestr="|u1", shape=(self.size,), data=(self.address, False))

    @staticmethod
    def can_replace() -> bool:
        return "mremap" in _linux

    def replace(self, standby: _Mapping) -> None:
        """Show `standby`'s pages at our address, in one step that other threads cannot see."""
        read_write = may_move_to_fixed = 3
        _libc("mprotect", standby.address, self.size, read_write)
        self.addresses.discard(standby._mapped.pop())
        _libc("mremap", standby.address, self.size, self.size, may_move_to_fixed, self.address)

    def __del__(self) -> None:
        if self._mapped:
            self.addresses.discard(address := self._mapped.pop())
            self._unmap(self._word(address), self._word(self.size))


class _ByteLocks:
    """This process's locks on byte ranges of one file. The kernel frees them when it dies."""

    users: dict[object, Any] = {}  # The segments whose locks are in use, which must stay open.
    _SET, _SET_AND_WAIT = 37, 38  # F_OFD_SETLK and F_OFD_SETLKW, whose names some builds lack.

    def __init__(self, file: _File) -> None:
        self._file, self._mutex = file, _Lock()
        self._own: _File | None = None  # The file opened anew, where Linux's own locks are used.
        self._probed = False  # We have tried to open that.
        self._twins: list[_File] = []  # Other descriptors of the file, which wait to be closed.

    def enter(self, user: object, segment: object) -> None:
        """Come before a user's other calls. It leaves with `users.pop(user)`."""
        with self._mutex:
            if not self._probed and "ofd" in _linux:
                self._own = self._reopen()
            self._probed = True
            self.users[user] = segment

    def _reopen(self) -> _File | None:
        """Open the file anew, since passed and forked descriptors would share their locks."""
        if sys.platform == "linux":
            try:
                path = f"/proc/self/fd/{self._file.fileno()}"
                with _forks.lock:
                    own = _private(_File(os.open, path, os.O_RDWR))
                fcntl.fcntl(own, self._SET, struct.pack("hhqq8x", fcntl.F_UNLCK, 0, 0, 1))
                return own
            except OSError as error:  # There may be no /proc, or no such locks in the kernel.
                if error.errno not in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EINVAL):
                    raise
        return None

    def discard(self, twin: _File) -> None:
        """Close another descriptor of the file once that is safe: it ends all portable locks."""
        with self._mutex:
            self._twins.append(twin)
            if self._own or not any(user.locks is self for user in self.users.copy().values()):
                self._twins.clear()

    def step(self, mode: str, start: int, length: int = 1, wait: bool = False) -> Callable[[], Any]:
        """Return a C function that makes bytes "shared", "exclusive" or "free"."""
        if sys.platform == "linux" and self._own:
            kinds = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "free": fcntl.F_UNLCK}
            command = self._SET_AND_WAIT if wait else self._SET
            span = struct.pack("hhqq8x", kinds[mode], 0, start, length)
            return functools.partial(fcntl.fcntl, self._own.fds[0], command, span)
        if sys.platform != "win32":
            kinds = {"shared": fcntl.LOCK_SH, "exclusive": fcntl.LOCK_EX, "free": fcntl.LOCK_UN}
            command = kinds[mode] if wait or mode == "free" else kinds[mode] | fcntl.LOCK_NB
            return functools.partial(fcntl.lockf, self._file.fds[0], command, length, start)
        raise NotImplementedError("Windows has no shared segments to lock")

    def take(self, mode: str, start: int, length: int, deadline: float, free: int = 0) -> bool:
        """Lock bytes, or return False at the deadline. The first `free` are let go at once."""
        steps = [self.step(mode, start, length, wait=deadline == _NEVER)]
        if free:
            steps.append(self.step("free", start, free))
        while True:
            try:
                list(map(operator.call, steps))
                return True
            except OSError as error:  # EDEADLK is a false alarm: the kernel overlooks threads.
                if error.errno not in (errno.EAGAIN, errno.EACCES, errno.EDEADLK):
                    raise
            if not (seconds := _left(deadline)):
                return False
            time.sleep(min(seconds, 0.001))  # The kernel has no timed wait for these locks.


# ---- Processes

# Each child has a scratch file, which we can still read after its death. It holds, in this order:
#
#   progress   the number of its request, the phase of that, and when the phase began
#   count      how many results the journal has
#   journal    the results of a batch of items so far, each in `marshal`'s format
#   boot       this file's bytecode, the child's settings, and the size of those
#   stacks     what `faulthandler` adds
_PROGRESS, _COUNT = struct.Struct("qqd"), struct.Struct("q")
_JOURNAL_START = _PROGRESS.size + _COUNT.size
_BOOT_START = 1 << 18
_JOURNAL_BYTES = _BOOT_START - _JOURNAL_START


class _Launch:
    """What a child inherits, as it is now in this thread. Another thread starts it, maybe later."""

    def __init__(self, settings: dict[str, Any]) -> None:
        import subprocess

        self.settings, self.environ = settings, dict(os.environ)
        self.flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self.flags += [f"-X{k}" if v is True else f"-X{k}={v}" for k, v in sys._xoptions.items()]
        self.folder = _working_folder()
        if sys.platform == "linux":  # There, each thread has its own.
            self._cpus = os.sched_getaffinity(0)
            self._nice = os.getpriority(os.PRIO_PROCESS, 0)

    def schedule(self, pid: int) -> None:
        if sys.platform == "linux":
            with _Ignoring(OSError):
                os.sched_setaffinity(pid, self._cpus)
                os.setpriority(os.PRIO_PROCESS, pid, self._nice)


def _working_folder() -> str:
    """Return the working folder, or "" if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


class _BaseProcess:
    """A child as the system sees it. Once it is started, only one thread may use this object."""

    # The working folder must not shadow the imports of this file. The scratch file is mapped and
    # not read, because on Windows our own reads move the position that we share with the child.
    # There, `mmap` also takes descriptor 0 to mean no file at all. The collector would only slow
    # down the start, so it is off until `_main`.
    _STUB = (
        "import gc,marshal,sys;gc.disable();sys.flags.safe_path or sys.path.pop(0);import mmap,os;"
        f"code=marshal.loads(memoryview(mmap.mmap(fd:=os.dup(0),0))[{_BOOT_START}:]);"
        "os.close(fd);del fd;exec(globals().pop('code'))"
    )

    ended = killed = stopped = False  # Reaped; sent SIGKILL by us; stopped by a signal.
    exitcode: int | None = None
    exit_watch: _File | None = None  # Readable once the child has ended. Without one, poll `reap`.

    def __init__(self) -> None:
        self._pids: list[int] = []  # Its pid, once it is started.
        self.scratch, self._stack_start = _anonymous_file(_BOOT_START), _BOOT_START
        self._lifeline, self._far_end = _private_pair()

    @property
    def pid(self) -> int:
        return self._pids[0] if self._pids else 0

    def _exec(self, launch: _Launch, settings: Any, env: Env, fd: int, **options: Any) -> Any:
        """Write the boot data into the scratch file, and start Python with that as its stdin."""
        import subprocess

        python = sys.executable
        if getattr(sys, "frozen", False) or not python:
            raise RuntimeError(f"children need a Python interpreter, and {python!r} is not one")
        settings = launch.settings | settings | {"linux": _linux, "pinned": list(env)}
        data = marshal.dumps(settings)
        for part in _marshalled_self(), data, _COUNT.pack(len(data)):
            _write_at(self.scratch, part, self._stack_start)
            self._stack_start += len(part)
        entry = ["-c", self._STUB, settings["file"], "--forkExecProc", str(fd), settings["title"]]
        wanted = {"PYTHONHASHSEED": settings["hash seed"], **launch.environ, **env}
        merged = {key: value for key, value in wanted.items() if value is not None}
        if launch.folder != _working_folder() and os.path.isdir(launch.folder):
            options["cwd"] = launch.folder
        command = [python, *launch.flags, *entry]
        # Popen waits for EOF on a pipe of its own, which a fork in between would keep open.
        with _forks.lock:
            popen = subprocess.Popen(command, stdin=self.scratch.fileno(), env=merged, **options)
        self._pids.append(popen.pid)
        launch.schedule(popen.pid)
        return popen

    def _read_steadily(self, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
        data, before = b"", None
        while data != before:  # The child may be writing just now.
            before, data = data, _pread(self.scratch.fileno(), layout.size, offset)
        return layout.unpack(data)

    def progress(self) -> tuple[int, int, float]:
        """Return what the child noted last. The number is 0 while it starts."""
        return self._read_steadily(_PROGRESS, 0)

    def journal(self) -> list[Any]:
        """Return the results that the child has noted for its latest batch."""
        (count,) = self._read_steadily(_COUNT, _PROGRESS.size)
        if not count:
            return []
        records = _pread(self.scratch.fileno(), _JOURNAL_BYTES, _JOURNAL_START)
        # A list's header makes one list of them, and `marshal` ignores whatever follows it.
        results: list[Any] = marshal.loads(b"[" + count.to_bytes(4, "little") + records)
        return results

    def new_stacks(self) -> str:
        """Return what the child wrote since the last call."""
        data = _pread(self.scratch.fileno(), 1 << 20, self._stack_start)
        self._stack_start += len(data)
        return data.decode(errors="replace")

    def close(self) -> None:
        for file in self._lifeline, self._far_end, self.scratch, self.exit_watch:
            if file is not None:
                file.close()


@functools.cache
def _marshalled_self() -> bytes:
    return marshal.dumps(_BYTECODE)


def _boot_settings() -> tuple[_File, dict[str, Any]]:
    """In a new child: return the scratch file, which came as stdin, and the settings in it."""
    file = _File(os.dup, 0)
    with mmap.mmap(file.fileno(), 0) as scratch:
        (size,) = _COUNT.unpack(scratch[-_COUNT.size :])
        settings = marshal.loads(scratch[-_COUNT.size - size : -_COUNT.size])
    _linux.intersection_update(settings["linux"])
    return file, settings


def _show_title(title: str) -> None:
    """Give this process the name that `ps` and `top` show."""
    if sys.platform == "linux":
        with _Ignoring(OSError), open("/proc/self/comm", "wb", buffering=0) as comm:
            # The kernel keeps 15 bytes. Half a letter would break those who read /proc as text.
            comm.write(title.encode()[:15].decode(errors="ignore").encode())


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


def _tie_to_parent(control: _Socket, lifeline: _Socket, scratch: _File, timed: bool) -> None:
    """In a new child: report stacks, die with the parent, and undo inherited signal settings."""
    os.lseek(scratch.fileno(), 0, os.SEEK_END)
    nothing = _File(os.open, os.devnull, os.O_RDONLY)
    os.dup2(nothing.fileno(), 0)
    faulthandler.enable(scratch)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform != "win32":
        for sock in control, _private(lifeline):
            os.set_inheritable(sock.fileno(), False)
        for number in signal.SIGTERM, signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
        # Both signals are ignored until now, so they are never fatal. SIGWINCH asks for the stacks
        # under the GIL. SIGURG works without it, but walking a running thread can then crash the
        # child, so it shows other threads only where it is sent just before a timeout's kill.
        signal.signal(signal.SIGWINCH, lambda *_: faulthandler.dump_traceback(scratch))
        faulthandler.register(signal.SIGURG, scratch, all_threads=timed)
    if "setsig" not in _linux:
        _start_thread(_follow_lifeline, lifeline, scratch)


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

    def _lend_file(fd: int, attach: Callable[[_File], int]) -> int:
        """Attach a copy of a descriptor, which may be a socket's, and return its index."""
        copy = _File(os.dup, fd)
        if "inflight" not in _linux:
            # macOS flushes a socket whose only reference is in a message. So a thread keeps a copy
            # until the receipt, which travels along, has been closed everywhere.
            ours, receipt = _socket_pair()
            attach(_File(receipt.detach))
            _start_thread(lambda _kept: ours.wait(_NEVER), _private(_File(os.dup, fd)))
        return attach(copy)

    def _lend_socket(sock: _Socket, attach: Callable[[_File], int], keeper: object) -> Any:
        """Return a ticket with which a message's receiver gets a copy of `sock`.

        A message for many receivers has a `keeper`, which lives as long as they may come.
        """
        return _lend_file(sock.fileno(), attach)

    def _claim_socket(ticket: Any, attached: Callable[[int], _File]) -> _Socket:
        return _Socket(attached(ticket).detach())

    _inherit_socket = _Socket

    def _close_at_exit(sock: _Socket) -> None:
        """See to it that the peer can read all that we have sent, after we have ended."""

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

        def spawn(self, control: _Socket, launch: _Launch, settings: Any, env: Env) -> None:
            settings["sockets"] = fds = control.fileno(), self._far_end.fileno()
            with self._holding_sigint():
                popen = self._exec(
                    launch, settings, env, fds[0], pass_fds=fds, start_new_session=True
                )
            popen.returncode = 0  # Popen is not to reap it.
            # If we die before this, the child reads EOF in place of its first request.
            self._arm_lifeline(self.pid)

        def fork(self, main: Callable[[_Socket, _File], int]) -> None:
            """Fork, and end the copy with the status that `main(lifeline, scratch)` returns."""
            import warnings

            with self._holding_sigint():
                try:
                    with warnings.catch_warnings(action="ignore"):  # It warns about our threads.
                        _call_into(self._pids, os.fork)
                finally:
                    if self._pids == [0]:
                        self._run_forked(main)

        def _run_forked(self, main: Callable[[_Socket, _File], int]) -> NoReturn:
            status = 1
            try:
                os.setsid()
                self._arm_lifeline(os.getpid())  # gVisor refuses a group that is yet to be made.
                if self._far_end.wait(0):  # The parent died before that.
                    os._exit(1)
                signal.set_wakeup_fd(-1)
                if (status := main(self._far_end, self.scratch)) < 0:
                    signal.signal(-status, signal.SIG_DFL)
                    _let_signals_in()
                    signal.raise_signal(-status)
            finally:
                os._exit(status)

        @contextlib.contextmanager
        def _holding_sigint(self) -> Iterator[None]:
            # The child inherits the mask, so an early cancel() waits until it can be handled.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                yield
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        def _arm_lifeline(self, group: int) -> None:
            """Have the kernel kill the child's group when the parent's end closes."""
            if sys.platform == "linux" and "setsig" in _linux:
                with _Ignoring(ProcessLookupError):  # It may have died already.
                    fcntl.fcntl(self._far_end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(self._far_end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(self._far_end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

        def watch(self) -> None:
            """Finish the start, in the thread that will own the process."""
            self._far_end.close()
            if "pidfd" in _linux:
                pidfd_open = getattr(os, "pidfd_open", functools.partial(_libc, "syscall", 434))
                with _forks.lock, _Ignoring(OSError):
                    self.exit_watch = _private(_File(pidfd_open, self.pid, 0))

        def reap(self, *, block: bool = False) -> bool:
            """Tell whether the child has ended, and bring `stopped` up to date."""
            options = 0 if block else os.WNOHANG | os.WUNTRACED | os.WCONTINUED
            while self.pid and not self.ended:
                try:
                    pid, status = os.waitpid(self.pid, options)
                except ChildProcessError:  # SIGCHLD is ignored, or the program reaps for us.
                    self.ended = True
                    break
                if not pid:
                    return False
                self.stopped = os.WIFSTOPPED(status)
                if not (self.stopped or os.WIFCONTINUED(status)):
                    self.ended, self.exitcode = True, os.waitstatus_to_exitcode(status)
            return True

        def sweep(self) -> None:
            """Right after `reap`, kill what the child started; those keep its pid from reuse."""
            with _Ignoring(ProcessLookupError, PermissionError):
                if self.pid:  # Group 0 would be our own.
                    os.killpg(self.pid, signal.SIGKILL)

        def _send(self, number: int) -> None:
            with _Ignoring(ProcessLookupError, PermissionError):
                if self.pid and not self.ended:  # Once it is reaped, the pid may be a stranger's.
                    os.kill(self.pid, number)

        def ask_for_stack(self, *, urgently: bool) -> None:
            self._send(signal.SIGURG if urgently else signal.SIGWINCH)

        def resume(self) -> None:
            self._send(signal.SIGCONT)

        def interrupt(self) -> None:
            self._send(signal.SIGINT)

        def terminate(self) -> None:
            self._send(signal.SIGTERM)

        def kill(self) -> None:
            self.killed = True
            self._send(signal.SIGKILL)  # A fresh fork leads no group yet.
            if not self.ended:
                self.sweep()

        def close(self) -> None:
            self.kill()
            self.reap(block=True)
            super().close()
            if self.pid and _reap_orphans(self.pid, os.WNOHANG):
                _start_thread(_reap_orphans, self.pid, 0)

    def _reap_orphans(group: int, options: int) -> bool:
        """Reap what a child has left to us, if we are a container's first process.

        Tell whether some of that is still running.
        """
        with _Ignoring(ChildProcessError):
            while os.waitpid(-group, options)[0]:
                pass
            return True
        return False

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

    def _lend_file(fd: int, attach: object) -> int:
        raise TypeError("Windows cannot pass descriptors; use our own Pipe")

    def _lend_socket(sock: _Socket, attach: object = None, keeper: object = None) -> Any:
        """Sharing a socket takes the receiver's pid, so a thread waits to be told it."""
        copy, secret, listener = _tcp(sock.share(os.getpid())), os.urandom(16), _listener()
        if keeper is None:
            _lenders[sock.getsockname()] = listener
        else:
            weakref.finalize(keeper, listener.close)
        ticket = listener.getsockname(), secret
        _start_thread(_lend, listener, copy, secret, keeper is not None)
        return ticket

    def _lend(listener: Any, sock: _Socket, secret: bytes, to_many: bool) -> None:
        with contextlib.closing(listener), contextlib.closing(sock), _Ignoring(OSError):
            while not _hand_over(_tcp(listener._accept()[0]), sock, secret) or to_many:
                pass
            _lenders.pop(sock.getsockname(), None)

    def _hand_over(caller: Any, sock: _Socket, secret: bytes) -> bool:
        """Serve a caller, and return False if it was a stranger."""
        claim = b""
        with contextlib.closing(caller), _Ignoring(OSError):
            if (claim := caller.recv(20))[:16] == secret:
                caller.sendall(sock.share(int.from_bytes(claim[16:])))
                caller.shutdown(socket.SHUT_WR)
                caller.recv(1)  # Our copy must live until the receiver has its own.
        return claim[:16] == secret

    def _claim_socket(ticket: Any, attached: object = None) -> _Socket:
        with contextlib.closing(_tcp()) as lender:
            lender.connect(ticket[0])
            lender.sendall(ticket[1] + os.getpid().to_bytes(4))
            sock: _Socket = _tcp(b"".join(iter(lambda: lender.recv(4096), b"")))
            return sock

    _inherit_socket = _claim_socket

    def _close_at_exit(sock: _Socket) -> None:
        atexit.register(_close_gently, sock)

    def _close_gently(sock: _Socket) -> None:
        """A socket that is left open at exit, or closed with unread data, resets its peer."""
        with contextlib.closing(sock), _Ignoring(OSError):
            while sock.recv(1 << 16):
                pass

    def _cut_off(sock: _Socket) -> None:
        with _Ignoring(OSError):  # The other end may never have been claimed.
            _end_loan(sock.getpeername())

    def _end_loan(name: object) -> None:
        if listener := _lenders.pop(name, None):
            listener.close()

    def _physical_memory() -> int:
        return sys.maxsize  # Windows itself refuses what it cannot back.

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

        def spawn(self, control: _Socket, launch: _Launch, settings: Any, env: Env) -> None:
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
            options = {"executable": python, "creationflags": own_group}
            self._popen = self._exec(launch, settings, env, control.fileno(), **options)
            _kernel32("AssignProcessToJobObject", self._job, int(self._popen._handle))

        def watch(self) -> None:
            self._far_end.close()

        def fork(self, main: Callable[[_Socket, _File], int]) -> None:
            _require_posix("fork=True")

        def reap(self) -> bool:
            code = self._popen.poll()
            self.exitcode, self.ended = -15 if code == self._KILLED else code, code is not None
            return self.ended

        def _order(self, order: bytes) -> None:
            with _Ignoring(OSError):
                self._lifeline.send(order)

        def ask_for_stack(self, *, urgently: bool) -> None:
            self._order(b"s")

        def resume(self) -> None:
            """Nothing stops a process here."""

        def interrupt(self) -> None:
            self._order(b"i")

        def kill(self) -> None:
            if self.pid and self._job:
                _kernel32("TerminateJobObject", self._job, self._KILLED)

        terminate = sweep = kill

        def close(self) -> None:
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
#
# The parts, in order: `Pickler` and `_Step`; what a child can import; modules and their globals,
# which go into a "stand-in" module in the receiver; functions; classes; all other objects.
#
# To teach it a new type:
#
# 1. Write `_reduce_x(pickler, obj)`, which returns what `__reduce__` would, or NotImplemented.
# 2. If the receiver needs a function of ours, call it `_rebuild_x` or `_fill_x`, and put it in this
#    section, above `_HELPERS`. From then on, stored pickles may name it.
# 3. Enter the reducer into a table at the end of this section: `_EXACT_REDUCERS` by type, or
#    `_REDUCERS` by module and name, which needs no import and also serves subclasses with no
#    `__reduce__` of their own.
#
# A type that needs a file descriptor or shared memory can travel only between live processes. Its
# reducer belongs in the next section: copy `_reduce_socket` and `_rebuild_socket`, and enter it
# into `_MESSAGE_REDUCERS`, which serves no subclasses. If two processes must not both use it, add
# it to `_CHANNEL_REDUCERS` too. Windows passes no descriptors. Our own classes derive from
# `_Attachable` instead.

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = frozenset({tuple, list, set, frozenset, dict})
_SCALARS = _ATOMS - {str, bytes}
_IMMUTABLE_TYPE = 1 << 8  # A flag of classes that are written in C.
_MISSING: Any = object()
_STAND_IN = "__taskproc_stand_in__"
_PROCESS_TOKEN = os.urandom(8).hex()


class _Load:
    """One message that is being loaded, as the rebuild functions see it.

    In `mode` "task", globals and classes carry over between loads; in "home", ours are used.
    """

    mode: _Mode = "plain"
    number = 0  # That of its request.
    head: Any = None  # The function that came ahead of it, whose objects it may refer to.
    twins: Mapping[int, Any] = {}  # In a child, the objects that follow the parent's.
    dice: Any = None  # The random generators that it has brought.
    classes: Mapping[int, type] = {}  # Those that the sender keeps until it has our reply, by id.
    unfinished: tuple[type, ...] = ()  # The classes that are being filled.
    # The globals that it has brought, as (module, name, value), if somebody asks for them.
    arrivals: list[tuple[types.ModuleType, str, Any]] | None = None


class _Loading(threading.local):
    """The message that this thread is loading."""

    message: Any = _Load()


_loading = _Loading()


class _Step:
    """A call that is made when the pickle loads. `trail` names the variables that led to it."""

    __slots__ = ("call", "trail")

    def __init__(self, func: Callable[..., Any], *args: Any) -> None:
        self.call = func, args
        self.trail: tuple[str, ...] | None = None


class _Output:
    """Passes writes on to a file, and remembers its error, which is no fault of the object's."""

    error: Exception | None = None

    def __init__(self, file: SupportsWrite[bytes]) -> None:
        if not hasattr(file, "write"):
            raise TypeError("the file must have a 'write' method")
        self._file = file

    def write(self, data: bytes) -> object:
        try:
            return self._file.write(data)
        except Exception as error:
            self.error = error
            raise


class Pickler(pickle.Pickler):
    """A pickler that sends by value whatever a child could not import.

    That covers lambdas, closures, and functions and classes that are local or come from
    `__main__`, a notebook or a module loaded by path. Plain `pickle.loads` reads the output.
    `dump` raises PicklingError for what cannot travel, and names the variable that led to it.

    Code that goes by value needs the same Python version. A class that C code builds, such as a
    `msgspec.Struct`, must be importable, and so must an object whose `__reduce__` gives a global's
    name. A mapping proxy no longer follows its dict, a `weakref.proxy` arrives as a copy of its
    object, the parameters of a `type` alias lose their bounds and constraints, and inside an
    exception what cannot travel becomes its repr.
    """

    _trail: tuple[str, ...] = ()  # The variables that led to the present object.
    _last: object = None  # The latest object, which an error blames.
    _probing = False  # It only finds out whether something can travel.
    _for_child = False  # Only there do the stand-ins for our modules go into sys.modules.
    _sends_globals = True  # Functions take along the globals that they use.
    _protocol, _marshal_version = 5, marshal.version
    _output: _Output | None = None
    _reducers: Any = None  # These three are made on first use, which plain data never comes to.
    _shells: Any = None  # By id: an object, and the step that makes its shell.
    _sent: Any = None  # An `_Inventory`.
    # What the receiver has already:
    _home: str | None = None  # The token of a receiver that needs no copy of its own globals.
    _known_globals: Mapping[tuple[int, str], object] = {}  # By their dict's id, and name.
    _known_classes: Sequence[Mapping[int, type]] = ()  # By id.
    _references: Mapping[int, tuple[Any, ...]] = {}  # By id: (the receiver's key for it, object).
    _members: Mapping[int, int] = {}  # By id: the serial of an object in a global that it follows.

    def __init__(
        self, file: SupportsWrite[bytes], protocol: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        self._protocol = 5 if protocol is None or protocol < 0 else protocol
        self._output = _Output(file)
        super().__init__(self._output, self._protocol, *args, **kwargs)

    def dump(self, obj: Any) -> None:
        """Write `obj` to the file."""
        try:
            pickle.Pickler.dump(self, obj)
        except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            if _is_interrupt(error) or (self._output and error is self._output.error):
                raise
            if isinstance(error, RecursionError):
                raise pickle.PicklingError("cannot pickle an object nested this deeply") from None
            path = "".join(f", reached through {name}" for name in reversed(self._trail))
            culprit = f"a {_full_name(type(self._last))} object"
            raise pickle.PicklingError(f"cannot pickle {culprit}{path}: {error}") from error

    def reducer_override(self, obj: Any) -> Any:
        """Choose how `obj` travels; `pickle` calls this for all but the simplest types."""
        kind = type(obj)
        if self._reducers is None:
            self._prepare()
        if obj is _helper or (kind is types.BuiltinFunctionType and obj.__module__):
            return NotImplemented
        if kind is types.FunctionType and obj in _HELPERS:
            return _helper, (obj.__name__,)
        if id(obj) in self._references:
            return _rebuild_reference, self._references[id(obj)][:1]
        if id(obj) in self._members:
            return _rebuild_twin, (self._members[id(obj)],)
        if kind is _Step:
            self._trail = self._trail if obj.trail is None else obj.trail
            return obj.call
        self._last = obj
        try:
            reducer = self._reducers[kind]
        except KeyError:
            reducer = self._reducers[kind] = self._choose(kind)
        return NotImplemented if reducer is None else reducer(self, obj)

    def _prepare(self) -> None:
        self._reducers, self._shells, self._sent = _EXACT_REDUCERS.copy(), {}, _Inventory()
        _own_name()

    def _choose(self, kind: type) -> _Reducer | None:
        """Return the reducer for a type that this pickler meets for the first time."""
        if _is_users_reducer(getattr(self, "dispatch_table", copyreg.dispatch_table).get(kind)):
            return None
        if hasattr(kind, "flush") and kind in map(type, _streams().values()):
            return _reduce_stream
        # Other classes may be short-lived, and the cache would keep them.
        lasting = kind.__module__ in sys.stdlib_module_names or kind.__module__ == "numpy"
        return _reducer_for(kind) if lasting else _reducer_for.__wrapped__(kind)

    def _shell(self, obj: object, make: Callable[[Any, Any], T]) -> T:
        """Return the one step that makes `obj`'s shell, however often it is asked for."""
        if (entry := self._shells.get(id(obj))) is None:
            entry = self._shells[id(obj)] = obj, make(self, obj)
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

    def _finds(self, obj: Any) -> bool:
        """Tell whether a function or class travels by its name, and if so, note that."""
        if is_found := _findable(obj):
            self._sent.met.append((obj, False))
        return is_found

    def _imported(self, name: str, value: Any) -> Any:
        """Return what to pickle for a variable's value, which the receiver may get by import."""
        return value

    def _stamp(self, value: object) -> object:
        """Return something small that differs after `value` has changed, or None if not needed."""
        return None

    def _reduce_values(self, array: _Array) -> Any:
        _check_fits_memory(array.nbytes)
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
            with _Ignoring(Exception):
                probe.dump(value)
                return value
            return repr(value)
        return value


class _Inventory:
    """The classes and globals that one pickle has sent by value."""

    def __init__(self) -> None:
        self.classes: dict[int, type] = {}  # By id.
        self.globals: dict[tuple[int, str], dict[str, Any]] = {}  # By their dict's id, and name.
        self.absent: dict[tuple[int, str], dict[str, Any]] = {}  # Names that were not defined.
        self.origins: dict[int, _Origin] = {}  # By their dict's id.
        self.assigned: dict[tuple[int, str], dict[str, Any]] = {}  # Names that its code assigns.
        # The functions, classes and modules in it. True stands for a function that goes by value.
        self.met: list[tuple[Any, bool]] = []
        self.homes: list[tuple[dict[str, Any], str]] = []  # The modules' globals that it refers to.
        self.generators: dict[int, tuple[Any, str]] = {}  # Random ones by id, with a description.
        self.others: list[object] = []  # What else must live until the receiver has loaded it.


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_users_reducer(reducer: object) -> bool:
    # Importing Dask has tblib register itself for every exception, and it drops their fields.
    return bool(reducer) and not str(getattr(reducer, "__module__", "")).startswith("tblib")


def dumps(obj: Any, protocol: int | None = None, **options: Any) -> bytes:
    """Pickle `obj` with `Pickler` and pickle's options. Shared arrays are stored as values."""
    file = io.BytesIO()
    Pickler(file, protocol, **options).dump(obj)
    return file.getvalue()


def loads(data: ReadableBuffer, **options: Any) -> Any:
    """Unpickle `data`, with pickle's options. That can run any code: load only what you trust."""
    try:
        return pickle.loads(data, **options)
    except EOFError as error:
        raise pickle.UnpicklingError("the pickle data was truncated") from error


def _helper(name: str) -> Any:
    """Find a rebuild function. Naming each to `pickle` would cost an import on both sides."""
    return globals()[name]


def _rebuild_same(value: T) -> T:
    """Return `value`. It lets a reducer stand in for its object with any other, or with a step."""
    return value


def _rebuild_first(value: T, *_others: object) -> T:
    """Return `value`, once the steps that were pickled behind it have been taken."""
    return value


def _rebuild_twin(serial: int) -> Any:
    """Return the child's counterpart of an object in one of the parent's globals."""
    if (twin := _loading.message.twins.get(serial)) is None:
        raise pickle.UnpicklingError("an argument is part of a global that this child lacks")
    return twin.value


def _rebuild_reference(key: int) -> Any:
    """Return an object that came with the function of a map, and that an item holds too."""
    return _loading.message.head.objects()[key]


def _rebuild_error(error: BaseException, *_args: object) -> NoReturn:
    """Raise in the place of a map's item or function that could not be pickled."""
    raise error


def _fill_shell(obj: object, state: tuple[object, dict[str, Any] | None]) -> None:
    """Set a shell's plain attributes. Loading `state` has already taken the steps in it."""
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


def _drop_empty_spec(variables: dict[str, Any]) -> None:
    """Since 3.15, a traceback warns of a module whose `__spec__` is None, unless it is missing.

    The import system needs the attribute in a package.
    """
    is_exempt = variables["__name__"] == "__main__" or "__path__" in variables
    if sys.version_info >= (3, 15) and not is_exempt:
        variables.pop("__spec__", None)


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
    if _STAND_IN in attrs:
        return False
    return _finders_have(name, attrs.get("__file__"), _working_folder(), *sys.path)


def _search_path() -> list[str]:
    return [str(entry) for entry in sys.path if isinstance(entry, str)]


def _absolute_path() -> list[str]:
    """Return the search path as a process that starts now would understand it."""
    folder = _working_folder()
    return [os.path.normpath(os.path.join(folder, entry)) for entry in _search_path()]


def _start_up_finders() -> list[Any]:
    """Return the import finders that a fresh interpreter has, without those added since."""
    # A module moves to the end of sys.modules when its import is over, so `site` stands behind
    # all that it has imported, such as the finders of editable installs.
    names = list(sys.modules)
    early = set(names[: names.index("site" if "site" in names else "__main__")]) - {"__main__"}
    return [finder for finder in sys.meta_path if getattr(finder, "__module__", None) in early]


def _is_library(variables: Mapping[str, Any]) -> bool:
    """Tell whether these are the globals of an installed module, as against the user's own."""
    folders = str(variables.get("__file__")).split(os.sep)
    is_standard = str(variables.get("__name__")).partition(".")[0] in sys.stdlib_module_names
    is_ours = variables is globals()
    return is_standard or is_ours or "site-packages" in folders or "dist-packages" in folders


@functools.lru_cache(maxsize=1024)
def _finders_have(name: str, file: str | None, *_search_path: str) -> bool:
    """Tell whether the import finders lead from `name` to this file. The path keys the cache."""
    package = name.rpartition(".")[0]
    if package and not _importable(package):
        return False
    if package and file is None:
        return True  # Extensions make submodules that no finder knows.
    path = getattr(sys.modules[package], "__path__", []) if package else None
    for finder in sys.meta_path if package else _start_up_finders():  # A package brings its own.
        # The path's own finder remembers what a relative entry meant in an earlier folder.
        is_path_finder = getattr(finder, "__name__", "") == "PathFinder"
        with _Ignoring(Exception):
            where = _absolute_path() if is_path_finder and not package else path
            if spec := finder.find_spec(name, where):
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
    """Return a module by its full name, after importing it."""
    __import__(name)
    return sys.modules[name]


# ---- Modules and globals


class _Life:
    """A serial number for something of which children keep a copy for as long as we have it."""

    alive: set[int] = set()
    deaths = [0]  # How many have ended. In a list, so that a finalizer can count.
    serials = itertools.count(1)
    serial = 0

    def __init__(self) -> None:
        self.serial = next(self.serials)
        self.alive.add(self.serial)

    def __del__(self) -> None:
        self.alive.discard(self.serial)
        self.deaths[0] += 1


class _Origin(_Life):
    """The life of a dict of globals, whose id alone could later be another's.

    A dict takes no weak reference. So this lasts as long as any "anchor": a module or function
    that holds the dict.
    """

    _by_id: weakref.WeakValueDictionary[int, _Origin] = weakref.WeakValueDictionary()
    by_anchor: weakref.WeakKeyDictionary[object, _Origin] = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, variables: dict[str, Any], module: types.ModuleType | None) -> _Origin:
        origin = cls._by_id.get(id(variables))
        if origin is None:
            origin = cls._by_id.setdefault(id(variables), cls())
            for value in list(variables.values()):
                members = list(vars(value).values()) if issubclass(type(value), type) else [value]
                for member in members:
                    if type(member) is types.FunctionType and member.__globals__ is variables:
                        cls.by_anchor[member] = origin
        if module is not None and module not in cls.by_anchor:
            cls.by_anchor[module] = origin
        return origin


class _StandIn:
    """Marks a module as a stand-in for another process's globals, and guards the child's own.

    Its key is that process's token, the module's name, the serial number of its _Origin, and
    whether `sys.modules` lists it there. One that no task brought is a snapshot, which grows stale.
    """

    shared: dict[Any, types.ModuleType] = {}  # The stand-ins that tasks share.
    ever_sent: set[str] = set()  # The names of the globals that we have ever sent.
    ever_assigned: set[str] = set()  # Those that any function which we have sent assigns.

    def __init__(self, key: tuple[str, str, int, bool]) -> None:
        self.key, self.is_snapshot = key, _loading.message.mode != "task"
        self.arrived: dict[str, Any] = {}  # Each global's value as it last came.
        self.last_request: dict[str, int] = {}  # The last that brought each name's current value.
        self.owned: set[str] = set()  # The child's value of these stays.
        self.stamps: dict[str, object] = {}  # The parent's last, for the names that tasks assign.

    def admit(self, variables: dict[str, Any], name: str, value: Any) -> None:
        if name in variables and variables[name] is not self.arrived.get(name, _MISSING):
            self.owned.add(name)  # It was rebound here.
        if name not in self.owned:
            variables[name] = self.arrived[name] = value
            if value is _MISSING:
                del variables[name], self.arrived[name]

    @classmethod
    def forget(cls, process: str, is_dead: Callable[[int], bool]) -> None:
        """Let go of the stand-ins for globals that `process` has dropped."""
        for key in [key for key in cls.shared if key[0] == process and is_dead(key[2])]:
            module = cls.shared.pop(key)
            if sys.modules.get(key[1]) is module and key[1] != "__main__":
                del sys.modules[key[1]]


def _keep_arrivals(message: _Load) -> None:
    """Make the globals and classes that have arrived so far this process's own."""
    for module in _StandIn.shared.values():
        stand_in = vars(module)[_STAND_IN]
        stand_in.owned.update(stand_in.arrived)
    for identity in list(_Identity.by_id.values()):
        identity.follows_sender = False
    _Identity.in_parent.update(message.classes)


def _namespace_shell(pickler: Pickler, variables: dict[str, Any]) -> _Step:
    """Return the step that gives the receiver the module of these globals, or a stand-in."""
    if variables is globals():
        return _Step(_rebuild_import, _own_name())
    name = str(variables.get("__name__"))
    for known in {getattr(variables.get("__spec__"), "name", name), name} - {"__main__"}:
        if getattr(sys.modules.get(known), "__dict__", None) is variables and _importable(known):
            return _Step(_rebuild_import, known)
    if _STAND_IN in variables:
        key = variables[_STAND_IN].key
    else:
        listed = getattr(sys.modules.get(name), "__dict__", None) is variables
        origin = _Origin.of(variables, sys.modules[name] if listed else None)
        pickler._sent.origins[id(variables)] = origin
        key = _PROCESS_TOKEN, name, origin.serial, listed
    basics: dict[str, Any] = {"__name__": name, "__package__": variables.get("__package__")}
    if "__file__" in variables:
        basics["__file__"] = variables["__file__"]
    if "__path__" in variables:
        basics["__path__"] = list(variables["__path__"])
    package = sys.modules.get(name.rpartition(".")[0])  # Relative imports start from it.
    outer = pickler._shell(vars(package), _namespace_shell) if package else None
    return _Step(_rebuild_namespace, key, basics, outer)


def _anchored_namespace(pickler: Pickler, variables: dict[str, Any], anchor: object) -> _Step:
    shell = pickler._shell(variables, _namespace_shell)
    if origin := pickler._sent.origins.get(id(variables)):
        _, (key, *_) = shell.call
        _process, _name, _serial, is_listed = key
        if not is_listed:  # Or else its module is the anchor.
            _Origin.by_anchor[anchor] = origin
    return shell


def _rebuild_namespace(key: Any, basics: dict[str, Any], _package: object) -> types.ModuleType:
    """Make the stand-in module for the sender's globals, or find the one that we have."""
    (process, name, _, listed), mode = key, _loading.message.mode
    if mode == "home" and process == _PROCESS_TOKEN and listed and name in sys.modules:
        return sys.modules[name]
    if mode == "task" and key in _StandIn.shared:
        return _StandIn.shared[key]
    module = types.ModuleType(name)
    vars(module).update(basics, __builtins__=sys.modules["builtins"], **{_STAND_IN: _StandIn(key)})
    _drop_empty_spec(vars(module))
    if mode == "task":
        _StandIn.shared[key] = module
        if listed and (name == "__main__" or name not in sys.modules):
            sys.modules[name] = module  # For get_type_hints(), plain pickle and relative imports.
    return module


def _global_steps(pickler: Pickler, variables: Any, names: Iterable[str], owner: str) -> list[Any]:
    """Return the steps that bring the named globals along, if the receiver needs them."""
    shell = pickler._shell(variables, _namespace_shell)
    func, (key, *_) = shell.call
    if not pickler._sends_globals:
        return []
    if func is _rebuild_import:
        return _importable_steps(shell, variables, names)
    process, _, _, listed = key
    if listed and process == pickler._home:
        return []
    stale = _STAND_IN in variables and variables[_STAND_IN].is_snapshot
    fill = _fill_stale_globals if stale else _fill_globals
    plain, early, late = {}, [], []
    for name in names:
        if (id(variables), name) in pickler._known_globals:
            continue
        if name not in variables:
            pickler._sent.absent[id(variables), name] = variables
            if pickler._for_child and name in _StandIn.ever_sent and not stale:
                plain[name] = _Step(_helper, "_MISSING")  # It may have been deleted since.
            continue
        _StandIn.ever_sent.add(name)
        pickler._sent.globals[id(variables), name] = variables
        if _is_plain(value := pickler._imported(name, variables[name])):
            plain[name] = value
            continue
        step = pickler._step(f"the global {name!r} of {owner}", fill, shell, {name: value})
        if _is_definition(variables[name]):
            early.append(step)
        else:  # Loading an instance may run code that needs the others.
            late.append(step)
    return [_Step(fill, shell, plain), *early, *late] if plain else early + late


def _fill_globals(module: types.ModuleType, values: dict[str, Any]) -> None:
    """Put globals that have come by value into their stand-in module."""
    # Our real globals have no stand-in, and stay as they are.
    if stand_in := vars(module).get(_STAND_IN):
        message = _loading.message
        for name, value in values.items():
            stand_in.admit(vars(module), name, value)
            stand_in.last_request[name] = message.number
            if message.arrivals is not None:
                message.arrivals.append((module, name, value))


def _fill_stale_globals(module: types.ModuleType, values: dict[str, Any]) -> None:
    """Fill in a snapshot's globals, except those whose current values came in this message."""
    if stand_in := vars(module).get(_STAND_IN):
        message = _loading.message
        current = message.number, message.head and message.head.number
        for name, value in values.items():
            if stand_in.last_request.get(name, -1) not in current:
                stand_in.admit(vars(module), name, value)


def _stamp_steps(pickler: Pickler, func: types.FunctionType, facts: _CodeFacts) -> list[_Step]:
    """Return the steps that tell a child of our changes to globals that it may have assigned."""
    variables = func.__globals__
    shell = pickler._shell(variables, _namespace_shell)
    is_stale = _STAND_IN in variables and variables[_STAND_IN].is_snapshot
    if shell.call[0] is _rebuild_import or is_stale:
        return []
    _StandIn.ever_assigned.update(facts.writes)
    steps = []
    for name in _StandIn.ever_assigned & (facts.writes | facts.reads.keys()):
        if name in facts.writes:
            pickler._sent.assigned[id(variables), name] = variables
        is_known = (id(variables), name) in pickler._known_globals
        if not is_known and (stamp := pickler._stamp(variables.get(name))):
            steps.append(_Step(_fill_stamp, shell, name, stamp))
    return steps


def _fill_stamp(module: types.ModuleType, name: str, stamp: object) -> None:
    """Give up our own value of a global if the parent has changed that name since."""
    stand_in = vars(module)[_STAND_IN]
    if stand_in.stamps.setdefault(name, stamp) != stamp:
        stand_in.stamps[name] = stamp
        stand_in.owned.discard(name)
        vars(module).pop(name, None)


def _importable_steps(shell: _Step, variables: dict[str, Any], names: Iterable[str]) -> list[_Step]:
    """Return the steps for code whose globals the receiver gets by importing their module."""
    # An import hook, such as pytest's, adds names that no source could. The child lacks the hook.
    added = {name: variables[name] for name in variables.keys() & names if not name.isidentifier()}
    return [_Step(_fill_missing_globals, shell, added)] if added else []


def _fill_missing_globals(module: types.ModuleType, values: dict[str, Any]) -> None:
    """Give an imported module the globals that only the sender's import hook has made."""
    for name, value in values.items():
        vars(module).setdefault(name, value)


def _is_definition(value: object) -> bool:
    kinds = type, types.ModuleType, types.FunctionType, staticmethod, classmethod, property
    return issubclass(type(value), kinds)


def _reduce_module(pickler: Pickler, module: types.ModuleType) -> Any:
    """Reduce a module to an import, or else to a stand-in with all its globals."""
    if _importable(module.__name__) and sys.modules[module.__name__] is module:
        pickler._sent.met.append((module, False))
        return _rebuild_import, (module.__name__,)
    variables = vars(module)
    machinery = "__builtins__", "__loader__", "__spec__", "__path__", _STAND_IN
    names = [name for name in list(variables) if name not in machinery]
    shell = _rebuild_same, (_anchored_namespace(pickler, variables, module),)
    return pickler._filled(shell, _global_steps(pickler, variables, names, module.__name__))


def _submodules(values: Iterable[object], attributes: set[str]) -> Iterator[object]:
    """Yield the loaded submodules that code with these attribute names could reach."""
    for value in values:
        if issubclass(type(value), types.ModuleType) and "__path__" in vars(value):
            names = (f"{vars(value)['__name__']}.{attribute}" for attribute in sorted(attributes))
            found = [sys.modules[name] for name in names if name in sys.modules]
            # An alias of an outer package would lead round in a circle.
            found = [module for module in found if module.__name__ > vars(value)["__name__"]]
            yield from found
            yield from _submodules(found, attributes)


def _words(text: str) -> list[str]:
    return "".join(c if c.isalnum() or c == "_" else " " for c in text).split()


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
            for name in _words(text):
                value = variables.get(name)
                is_alias = type(value).__module__ in ("typing", "types")
                if is_alias or isinstance(value, type | types.ModuleType):
                    yield name
        else:
            yield from _annotation_names(getattr(annotation, "__args__", None), variables)


# ---- Functions


class _CodeFacts:
    """What a code object and the code inside it do with names."""

    def __init__(self, code: types.CodeType) -> None:
        import dis

        self.reads: dict[str, None] = {}  # The globals that it reads, in order.
        self.writes: set[str] = set()  # Those that it assigns.
        self.words = set(code.co_names)  # All its globals, attributes and imports.
        self.texts = {text for text in code.co_consts if type(text) is str and len(text) < 80}
        self.chains: dict[tuple[Any, ...], None] = {}  # (is it global, "a", "b", "c") for `a.b.c`.
        self.imports: dict[str, tuple[int, str, list[str]]] = {}  # Level, module and attributes.
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            self._note(steps, index, step.opname)
        # Before 3.12 a method has an instruction of its own, and since then a bit of LOAD_ATTR's.
        calls = [s for s in steps if s.opname == "LOAD_METHOD" or "self" in s.argrepr]
        self.reseeds = any(step.argval in ("seed", "setstate", "set_state") for step in calls)
        stored = {step.argval for step in steps if step.opname in ("STORE_ATTR", "DELETE_ATTR")}
        # The attributes that it both reads and assigns.
        self.updates = stored & {step.argval for step in steps if step.opname == "LOAD_ATTR"}
        sets_cell = any(step.opname in ("STORE_DEREF", "DELETE_DEREF") for step in steps)
        self.sets_state = bool(stored) or sets_cell or "setattr" in self.words
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                for name, facts in vars(_facts_of(constant)).items():
                    vars(self)[name] |= facts

    def _note(self, steps: list[Any], index: int, kind: str) -> None:
        """Note what one instruction does with a name."""
        name = steps[index].argval
        if kind in _GLOBAL_READS:
            self.reads[name] = None
        elif kind == "STORE_GLOBAL":
            self.writes.add(name)
        elif kind == "IMPORT_NAME":
            self._note_import(steps, index)
        is_global = kind in _GLOBAL_READS or kind == "STORE_GLOBAL"
        if is_global or "LOAD_FAST" in kind or kind == "LOAD_DEREF":
            chain = [is_global, name[-1] if type(name) is tuple else name]  # One step may load two.
            while steps[index := index + 1].opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                chain.append(steps[index].argval)
            self.chains[tuple(chain)] = None

    def _note_import(self, steps: list[Any], index: int) -> None:
        """Note the variables to which the import at `index` assigns."""
        level, names, module = (step.argval for step in steps[index - 2 : index + 1])
        module = module if names else module.partition(".")[0]
        attributes, count = list[str](), len(names or [module])
        for step in steps[index + 1 :]:
            if step.opname == "IMPORT_FROM":
                attributes.append(step.argval)
            elif step.opname.startswith("STORE_"):
                name = step.argval[0] if type(step.argval) is tuple else step.argval
                self.imports[name], attributes = (level, module, attributes), []
                if not (count := count - 1):
                    return


_GLOBAL_READS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"
_facts_of = functools.lru_cache(maxsize=4096)(_CodeFacts)


def _reduce_code(pickler: Pickler, code: types.CodeType) -> Any:
    """Reduce a code object to `marshal`'s bytes, which only the same Python version can load."""
    # A notebook's cells are in no file; their lines exist only in this cache.
    entry = getattr(sys.modules.get("linecache"), "cache", {}).get(code.co_filename, ())
    source = entry if len(entry) == 4 and entry[1] is None else None
    return _rebuild_code, (
        sys.hexversion >> 16,
        marshal.dumps(code, pickler._marshal_version),
        source,
    )


def _rebuild_code(version: int, data: bytes, source: Any) -> types.CodeType:
    """Make a code object, and let tracebacks find its lines if they are in no file."""
    if version != sys.hexversion >> 16:
        raise pickle.UnpicklingError(f"this code needs Python {version >> 8}.{version & 255}")
    code = _load_code(data)
    if source:
        import linecache

        linecache.cache.setdefault(code.co_filename, source)
    return code


@functools.lru_cache(maxsize=256)
def _load_code(data: bytes) -> types.CodeType:
    """Tasks with the same code share one object, which keeps what the interpreter has optimised."""
    code: types.CodeType = marshal.loads(data)
    return code


def _cell_shell(pickler: Pickler, cell: types.CellType) -> _Step:
    return _Step(_rebuild_cell)


def _cell_steps(pickler: Pickler, cell: types.CellType, label: str, name: str = "") -> list[_Step]:
    shell = pickler._shell(cell, _cell_shell)
    try:
        contents = cell.cell_contents
    except ValueError:  # It is empty.
        return []
    return [pickler._step(label, _fill_cell, shell, pickler._imported(name, contents))]


def _reduce_cell(pickler: Pickler, cell: types.CellType) -> Any:
    shell = _rebuild_same, (pickler._shell(cell, _cell_shell),)
    return pickler._filled(shell, _cell_steps(pickler, cell, "a cell"))


def _rebuild_cell(*contents: object) -> types.CellType:
    """Make a closure's cell, which is empty unless its contents are given."""
    return types.CellType(*contents)


def _fill_cell(cell: types.CellType, contents: object) -> None:
    """Give a cell its contents, which may refer to the function that holds it."""
    cell.cell_contents = contents


def _function_shell(pickler: Pickler, func: types.FunctionType) -> _Step:
    code = func.__code__
    cells = [pickler._shell(cell, _cell_shell) for cell in func.__closure__ or ()]
    if "__classdict__" in code.co_freevars:  # Lazy annotations see the class body through it.
        cells[code.co_freevars.index("__classdict__")] = _Step(_rebuild_cell, {})
    namespace = _anchored_namespace(pickler, func.__globals__, func)
    return _Step(_rebuild_function, code, namespace, func.__name__, func.__qualname__, tuple(cells))


def _reduce_function(pickler: Pickler, func: types.FunctionType) -> Any:
    """Reduce a function to its name, or else to a shell and the steps that fill it."""
    if id(func) not in pickler._shells and pickler._finds(func):
        return NotImplemented
    pickler._sent.met.append((func, True))
    shell, owner = pickler._shell(func, _function_shell), f"{func.__qualname__}()"
    attrs: dict[str, Any] = {"__module__": func.__module__, "__doc__": func.__doc__}
    lazy = getattr(func, "__annotate__", None)  # Evaluating it could fail; it goes as code.
    if annotations := lazy or func.__annotations__:
        attrs["__annotate__" if lazy else "__annotations__"] = annotations
    steps = _function_global_steps(pickler, func, annotations) if pickler._sends_globals else []
    if func.__closure__:
        steps += _closure_steps(pickler, func, owner)
    for name in "__defaults__", "__kwdefaults__", "__dict__", "__type_params__":
        if (value := getattr(func, name, None)) and _is_plain(value):
            attrs[name] = value
        elif value:
            label = f"the {name} of {owner}"
            steps.append(pickler._step(label, _fill_attributes, shell, {name: value}))
    return pickler._filled((_rebuild_same, (shell,)), steps, attrs)


def _function_global_steps(pickler: Pickler, func: Any, annotations: object) -> list[Any]:
    """Return the steps that bring the globals and the submodules that a function uses."""
    variables, facts = func.__globals__, _facts_of(func.__code__)
    used, steps = tuple(facts.reads), []
    if annotations:
        used += tuple(_annotation_names(annotations, variables))
    if pickler._for_child:
        used += _own_global(func, variables)
        if facts.writes or _StandIn.ever_assigned:
            steps = _stamp_steps(pickler, func, facts)
    if used:
        steps += _global_steps(pickler, variables, used, f"{func.__qualname__}()")
    reachable = [*map(variables.get, used), *(func.__defaults__ or ())]
    reachable += gc.get_referents(*func.__closure__ or ())
    for module in _submodules(reachable, facts.words):
        steps.append(pickler._imported("", module))
    return steps


def _own_global(obj: Any, variables: Mapping[str, Any]) -> tuple[str, ...]:
    """Return `obj`'s name if it is a global: under it, plain pickle finds `obj` in a child."""
    name = obj.__name__
    return (name,) if variables.get(name) is obj else ()


def _closure_steps(pickler: Pickler, func: types.FunctionType, owner: str) -> list[_Step]:
    """Return the steps that fill a function's cells."""
    steps = []
    *_, cell_shells = pickler._shell(func, _function_shell).call[1]
    for index, cell in enumerate(func.__closure__ or ()):
        if (name := func.__code__.co_freevars[index]) == "__classdict__":
            names = _facts_of(func.__code__).words  # The rest of the class body stays behind.
            body = {key: value for key, value in cell.cell_contents.items() if key in names}
            steps.append(_Step(_fill_cell, cell_shells[index], body))
        else:
            steps += _cell_steps(pickler, cell, f"the closure variable {name!r} of {owner}", name)
    return steps


def _rebuild_function(code: types.CodeType, module: Any, name: str, path: str, cells: Any) -> Any:
    """Make the shell of a function: its code, its globals' module and its empty cells."""
    func = types.FunctionType(code, vars(module), name, None, cells)
    func.__qualname__ = path
    return func


def _fill_attributes(obj: object, attrs: dict[str, Any]) -> None:
    """Set some attributes of an object that has been made already."""
    for name, value in attrs.items():
        setattr(obj, name, value)


def _reduce_method(pickler: Pickler, method: Any) -> Any:
    """Reduce a bound method, without taking along the object behind a library's global one."""
    obj, name = method.__self__, getattr(method, "__name__", "")
    owner = obj if isinstance(obj, type) else type(obj)
    # A copy of `random.randint` would take the generator along, and repeat its numbers.
    if _variables_of(owner).get(name) is method and _importable(owner.__module__):
        pickler._sent.met.append((method, False))
        return _rebuild_constant, (owner.__module__, name)
    if type(method) is types.BuiltinFunctionType:
        return NotImplemented
    if _findable(owner):
        found = getattr(owner, name, None)
        if getattr(found, "__func__", found) is method.__func__:
            return _rebuild_method, (owner, name, obj)
    return types.MethodType, (method.__func__, obj)


def _rebuild_method(owner: type, name: str, obj: object) -> types.MethodType:
    """Make a bound method whose function is found in an importable class."""
    found = getattr(owner, name)
    return types.MethodType(getattr(found, "__func__", found), obj)


def _reduce_lru_cache(pickler: Pickler, wrapper: Any) -> Any:
    if pickler._finds(wrapper):
        return NotImplemented
    return _rebuild_lru_cache, (wrapper.__wrapped__, wrapper.cache_parameters()), vars(wrapper)


def _rebuild_lru_cache(func: Any, parameters: dict[str, Any]) -> Any:
    """Make a `functools.lru_cache` wrapper, whose cache is empty."""
    return functools.lru_cache(**parameters)(func)


# ---- Classes


class _Identity:
    """Lets a class or type variable that travels by value be the same object when it returns."""

    by_id: dict[int, _Identity] = {}  # A metaclass may redefine hashing.
    by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
    # A class that its receiver is sure to have travels as its token alone. These are by id too.
    kept_for_children: dict[int, type] = {}
    in_parent: dict[int, type] = {}

    def __init__(self, obj: object, token: str, *, foreign: bool) -> None:
        self.token = token  # Names it in all processes.
        self.complete = not foreign  # It has all its attributes.
        self.follows_sender = foreign  # Each task that brings it sets those again.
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
    """Return the class or type variable that has this token. Only the first time is it made."""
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


def _rebuild_known(token: str) -> Any:
    """Return a class that the sender knows we have, by its token alone."""
    return _Identity.by_token[token]


def _reduce_class(pickler: Pickler, cls: type) -> Any:
    """Reduce a class to its name, its token, or else a shell and the steps that fill it."""
    if cls.__flags__ & _IMMUTABLE_TYPE:
        if cls.__module__ == "builtins":  # Quicker than pickle's import, and finds `function` too.
            return _reduce_constant(cls, "types" if id(cls) in _constants("types") else "builtins")
        return NotImplemented
    for known in pickler._known_classes:
        if id(cls) in known:
            pickler._sent.met.append((cls, False))
            return _rebuild_known, (_Identity.token_of(cls),)
    if Pickler._finds(pickler, cls):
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
    if pickler._for_child:
        steps += _lending_steps(pickler, cls)
    return pickler._filled(shell, steps, last=_Step(_fill_class_last, cls, _registrations(cls)))


def _lending_steps(pickler: Pickler, cls: type) -> list[_Step]:
    """Return the last steps of a class in a task: what it needs in order to be at home there."""
    pickler._sent.classes[id(cls)] = cls
    # A child often keeps an instance of a script's class, so those stay until they are redefined.
    if is_kept := _is_scripts_class(cls):
        _Identity.kept_for_children[id(cls)] = cls
    return [_Step(_fill_lent_class, cls, is_kept), *_subclass_hook_steps(pickler, cls)]


def _is_scripts_class(cls: type) -> bool:
    return cls.__module__ == "__main__" and bool(_own_global(cls, _variables_of(cls)))


def _fill_lent_class(cls: type, is_kept: bool) -> None:
    """Note that the parent keeps this class, so that our reply may name it by its token."""
    if (message := _loading.message).mode == "task":
        message.classes = {**message.classes, id(cls): cls}
        message.unfinished = tuple(other for other in message.unfinished if other is not cls)
        if is_kept:
            _Identity.in_parent[id(cls)] = cls


def _subclass_hook_steps(pickler: Pickler, cls: type) -> list[_Step]:
    """Return the steps that enter a class where its importable bases' `__init_subclass__` has.

    The class's keywords are lost, so we look for it in the containers that those hooks name, and
    copy its entries. Only if there are none, and the hook takes no keywords, does it run again.
    """
    hooks = {}
    for base in cls.__mro__[1:-1]:
        hook = getattr(vars(base).get("__init_subclass__"), "__func__", None)
        if type(hook) is types.FunctionType and _findable(base):
            hooks[base] = hook
    entries = [entry for base, hook in hooks.items() for entry in _entries_of(cls, base, hook)]
    if entries:
        return [_Step(_fill_registries, cls, entries)]
    for base, hook in hooks.items():
        takes_keywords = hook.__code__.co_argcount + hook.__code__.co_kwonlyargcount > 1
        if pickler._sends_globals and not (takes_keywords or _is_library(hook.__globals__)):
            return [_Step(_fill_by_hook, cls, base)]
    return []


def _entries_of(cls: type, base: type, hook: types.FunctionType) -> Iterator[tuple[Any, ...]]:
    """Yield (owner, container's name, key) for the places where `hook` may have put `cls`."""
    module = sys.modules.get(base.__module__)
    for owner, name in itertools.product([base, module], _facts_of(hook.__code__).words):
        container = getattr(owner, "__dict__", {}).get(name)
        if isinstance(container, dict | weakref.WeakValueDictionary):
            keys = [key for key, value in list(container.items()) if value is cls]
            yield from ((owner, name, key) for key in keys)
        elif isinstance(container, list | set) and any(item is cls for item in container):
            yield owner, name, None


def _is_new_in_task(cls: type) -> bool:
    return _loading.message.mode == "task" and not _Identity.by_id[id(cls)].complete


def _fill_registries(cls: type, entries: list[tuple[object, str, object]]) -> None:
    """Enter a new class into its bases' registries, where the sender has it too."""
    for owner, name, key in entries if _is_new_in_task(cls) else ():
        container = vars(owner).get(name)
        if isinstance(container, set):
            container.add(cls)
        elif isinstance(container, list) and cls not in container:
            container.append(cls)
        elif isinstance(container, dict | weakref.WeakValueDictionary):
            container[key] = cls


def _fill_by_hook(cls: type, base: type) -> None:
    """Run a base's `__init_subclass__` for a new class, for what it does outside the class."""
    if _is_new_in_task(cls):
        body = _class_body(cls)
        with _Ignoring(KeyError, TypeError):  # It wanted keywords after all, through `**options`.
            vars(base)["__init_subclass__"].__func__(cls)
        _fill_class(cls, body)  # What the hook does to the class had been done already.


def _registrations(cls: type) -> list[tuple[type, type]]:
    """Return the (ABC, subclass) pairs of `register` calls on `cls`, or for it on standard ABCs."""
    subclasses = [ref() for ref in _abc._get_dump(cls)[0]] if "_abc_impl" in vars(cls) else []
    pairs = [(cls, subclass) for subclass in subclasses if subclass is not None]
    if type(cls).__hash__ is type.__hash__:  # Otherwise ABCs cannot even look it up.
        for name in "Sequence", "Mapping", "Set", "Number":
            module = sys.modules.get("numbers" if name == "Number" else "_collections_abc")
            base = getattr(module, name, None)
            if base and issubclass(cls, base) and base not in cls.__mro__:
                kinds = vars(module).values()
                abcs = [kind for kind in kinds if base in getattr(kind, "__mro__", ())]
                pairs += [(kind, cls) for kind in abcs if issubclass(cls, kind)]
    return pairs


def _class_body(cls: type) -> dict[str, Any]:
    """Return the attributes of a class, less those that come with making it."""
    body = vars(cls).copy()
    for name in "_abc_impl", "__slotnames__", "__dict__", "__weakref__", "__classdictcell__":
        if not isinstance(body.get(name), property):
            body.pop(name, None)
    for name, value in body.items():
        # A metaclass may keep the locals around the class, to resolve its annotations later.
        if name.endswith("_namespace__") and type(value) is dict:
            annotations = repr(_lazy(cls, "__annotations__", None))
            body[name] = {key: value[key] for key in value if key in _words(annotations)}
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
            shell = pickler._shell(func, _function_shell)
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

    caught: Any = None  # The class.

    def __set_name__(self, owner: type, name: str) -> None:
        self.caught = owner
        raise RuntimeError


def _cannot_rebuild(name: str, reason: object) -> Exception:
    remedy = "move it to a module that the child can import"
    return pickle.PicklingError(f"the class {name} cannot be sent by value ({reason}); {remedy}")


def _rebuild_class(meta: type, name: str, bases: tuple[type, ...], blank: dict[str, Any]) -> Any:
    """Make the shell of a class, with None for each attribute, and without running its hooks."""
    catcher = _ClassCatcher()
    try:
        _native(meta, "__new__")(meta, name, bases, {**blank, "<catcher>": catcher})
    except Exception as error:
        if _is_interrupt(error):
            raise
        if catcher.caught is None:
            raise _cannot_rebuild(name, error) from error
    cls, catcher.caught = catcher.caught, None
    for extra in {"<catcher>", "__hash__"} & vars(cls).keys() - blank.keys():
        _native(meta, "__delattr__")(cls, extra)
    _native(meta, "__init__")(cls, name, bases, blank)
    if issubclass(meta, sys.modules["abc"].ABCMeta):
        _abc._abc_init(cls)
    return cls


def _fill_class_early(cls: type, plain: dict[str, Any], shells: dict[str, Any]) -> None:
    """Give a class its plain attributes and its methods' shells, before any instance is loaded."""
    _fill_class(cls, plain)
    if (message := _loading.message).mode == "task":
        message.unfinished += (cls,)
    if not _Identity.by_id[id(cls)].complete:
        _fill_class(cls, {name: shell for name, shell in shells.items() if not vars(cls)[name]})


def _fill_class(cls: type, attrs: dict[str, Any]) -> None:
    """Set attributes of a class past its metaclass, unless the class is our own."""
    if _Identity.accepts_changes(cls):
        meta, assign = type(cls), _native(type(cls), "__setattr__")
        for name, value in attrs.items():
            hook = next((vars(base)[name] for base in meta.__mro__ if name in vars(base)), None)
            if hasattr(type(hook), "__set__") and name != "__abstractmethods__":
                # Assigning would call the metaclass's descriptor. The second line clears caches.
                _class_dict(cls)[name] = value
                assign(cls, "__qualname__", cls.__qualname__)
            else:
                assign(cls, name, value)


def _fill_class_last(cls: type, registrations: list[tuple[type, type]]) -> None:
    """Register a class with its ABCs, and mark it as complete."""
    if _Identity.accepts_changes(cls):
        for base, subclass in registrations:
            _abc._abc_register(base, subclass)
        _Identity.by_id[id(cls)].complete = True


def _reduce_member(pickler: Pickler, member: Any) -> Any:
    """Reduce a member of an enum that travels by value, and so may not be complete yet."""
    base = _native_base(type(member))
    if hasattr(base, "__getnewargs__"):
        args = base.__getnewargs__(member)
    else:
        args = () if base is object else base.__reduce__(member)[1]
    shell = type(member), member._name_, member._value_, args
    return _rebuild_member, shell, vars(member), None, None, _fill_member


def _rebuild_member(cls: Any, name: str | None, value: Any, args: tuple[Any, ...]) -> Any:
    """Make an enum's member, or find it if the enum is complete."""
    if _Identity.by_id[id(cls)].complete:
        return cls._member_map_[name] if name in cls._member_map_ else cls(value)
    member = _native(cls, "__new__")(cls, *args)
    vars(member).update(_name_=name, _value_=value)
    return member


def _fill_member(member: Any, attrs: dict[str, Any]) -> None:
    """Give an enum's member its attributes."""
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
    if id(obj) in pickler._shells:  # It is a parameter of an alias, which makes its own.
        return pickler._shells[id(obj)][1].call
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
    """Make a type variable or a NewType, as from `module`."""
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
        pickler._shells[id(param)] = param, _Step(tuple.__getitem__, own, index)
    fill = _Step(list.append, box, _lazy(alias, "__value__", object))
    return pickler._filled((_rebuild_same, (shell,)), [fill])


def _rebuild_alias(module: str, name: str, params: list[str], box: list[Any]) -> Any:
    """Make a `type` alias. Its value is lazy, and is put into `box` later."""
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
                with _Ignoring(AttributeError):
                    if (value := field.__get__(error)) is not None or not built_in:
                        fields.append((base, name, portable(value)))
    if isinstance(error.__getstate__, types.MethodType):
        state = error.__getstate__()
    else:
        state = {name: portable(value) for name, value in vars(error).items()}
    args = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    return _rebuild_exception, (type(error), args), (fields, state), None, None, _fill_exception


def _rebuild_exception(kind: type, args: tuple[Any, ...]) -> Any:
    """Make an empty exception, without running its `__init__`."""
    return _native(kind, "__new__")(kind, *args)


def _fill_exception(error: Any, parts: tuple[list[tuple[type, str, Any]], Any]) -> None:
    """Give an exception its built-in fields and its attributes."""
    fields, state = parts
    for base, name, value in fields:
        vars(base)[name].__set__(error, value)
    if isinstance(error.__setstate__, types.MethodType):
        error.__setstate__(state)
    else:
        vars(error).update(state or {})


def _reduce_array(pickler: Pickler, array: _Array) -> Any:
    """Reduce an array. How its values travel is up to the pickler."""
    import numpy

    if type(array) not in (numpy.ndarray, numpy.memmap):
        hook = type(array).__setstate__
        masked = getattr(hook, "__qualname__", "") == "MaskedArray.__setstate__"  # It would copy.
        if not (hook is numpy.ndarray.__setstate__ or (masked and pickler._sends_reference(array))):
            return NotImplemented
        plain, state = numpy.asarray(array), object.__getstate__(array)
        return numpy.ndarray.view, (plain, type(array)), state, None, None, _fill_state
    if array.dtype.hasobject or not array.itemsize:
        _check_fits_memory(array.nbytes)
        return numpy.asarray(array).__reduce__()
    return pickler._reduce_values(array)


def _check_fits_memory(size: int) -> None:
    """The kernel would grant the memory, and kill some process once we had touched enough of it."""
    if size > 1 << 26 and size > _physical_memory():
        raise MemoryError(f"cannot hold {size:,} bytes of arrays: this machine has less memory")


def _layout(array: _Array) -> tuple[tuple[int, ...], Any, Literal["C", "F"]]:
    # A text is quicker to pickle. It names the width, which a C type's letter would leave open.
    dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
    return array.shape, dtype, "F" if array.flags.fnc else "C"


def _raw_bytes(array: _Array) -> memoryview:
    import numpy

    flat = array.ravel(_layout(array)[2])
    return numpy.frombuffer(flat, "u1").data if array.nbytes else memoryview(b"")


def _rebuild_array(data: Any, shape: Any, dtype: Any, order: Literal["C", "F"]) -> _Array:
    """Make a writable, aligned array from bytes that came inside the pickle."""
    import numpy

    buffer = data if memoryview(data) else None
    array: _Array = numpy.ndarray(shape, dtype, buffer, order=order)
    return array if array.flags.behaved else array.copy(order)


def _fill_state(obj: object, state: Any) -> None:
    """Restore what `object.__getstate__` has returned: attributes, and maybe slots."""
    attrs, slots = state if isinstance(state, tuple) else (state, {})
    if attrs:
        vars(obj).update(attrs)
    _fill_attributes(obj, slots)


def _reduce_property_like(pickler: Pickler, obj: Any) -> Any:
    """Reduce a property, a class method or the like to the functions that it wraps."""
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
        base, args = _native_base(type(obj)), (obj.__func__,)
    return _rebuild_descriptor, (type(obj), base, *args), state


def _rebuild_descriptor(kind: type, base: Any, *args: Any) -> Any:
    """Make a property, a class method or the like, without running a subclass's `__init__`."""
    obj = base.__new__(kind, *args)
    base.__init__(obj, *args)
    return obj


def _reduce_weak_dict(pickler: Pickler, mapping: Any) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _reduce_weak_ref(pickler: Pickler, ref: Any) -> Any:
    target = ref()
    return (weakref.ref, (set(),)) if target is None else (type(ref), (target,))


def _reduce_weak_proxy(pickler: Pickler, proxy: Any) -> Any:
    """Send what the proxy stands for. Nothing else may keep that alive in the receiver."""
    return _rebuild_same, (proxy.__repr__.__self__,)


_GLOBAL_GENERATORS = ("random", "_inst"), ("numpy.random.mtrand", "_rand")
_GENERATOR_TYPES = {
    ("random", "Random"),
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
    ("numpy.random._generator", "Generator"),
    ("numpy.random.mtrand", "RandomState"),
}


def _reduce_generator(pickler: Pickler, generator: object) -> Any:
    """A copy of a library's global generator would give every task the same numbers."""
    for module, name in _GLOBAL_GENERATORS:
        if getattr(sys.modules.get(module), name, None) is generator:
            pickler._sent.met.append((generator, False))
            return _rebuild_constant, (module, name)
    where = pickler._trail[-1] if pickler._trail else "the arguments"
    label = f"the {_full_name(type(generator))} in {where}"
    pickler._sent.generators[id(generator)] = generator, label
    return NotImplemented


def _refusal(reason: str) -> _Reducer:
    def refuse(pickler: Pickler, obj: object) -> NoReturn:
        raise TypeError(reason)

    return refuse


def _reduce_memoryview(pickler: Pickler, view: memoryview) -> Any:
    data = view.tobytes() if view.readonly else bytearray(view)
    _rebuild_memoryview(data, view.format, view.shape)  # An exotic format fails in the sender.
    return _rebuild_memoryview, (data, view.format, view.shape)


def _rebuild_memoryview(data: bytes | bytearray, code: Any, shape: Any) -> Any:
    """Make a view, in the sender's format and shape, of a copy of its bytes."""
    return memoryview(data).cast(code, shape) if data else memoryview(data).cast(code)


def _streams() -> dict[str, object]:
    names = "stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__"
    return {name: getattr(sys, name, None) for name in names}


def _reduce_stream(pickler: Pickler, stream: object) -> Any:
    names = _names_of(stream, _streams())
    return (_rebuild_constant, ("sys", names[0])) if names else NotImplemented


class _Markers:
    """The tokens of bare objects, which are there to be compared by identity.

    They take no weak reference, so now and then we drop those that nobody else holds.
    """

    by_token: dict[str, object] = {}
    tokens: dict[int, str] = {}  # By id.
    _limit = 256

    @classmethod
    def add(cls, token: str, marker: object) -> object:
        """Return the marker that has this token, which is `marker` unless there is one."""
        marker = cls.by_token.setdefault(token, marker)
        cls.tokens[id(marker)] = token
        if len(cls.by_token) > cls._limit:
            cls._drop_unused()
        return marker

    @classmethod
    def _drop_unused(cls) -> None:
        def holders(markers: dict[str, object], token: str) -> int:
            return sys.getrefcount(markers.get(token))

        only_ours = holders({"": object()}, "")
        for token in list(cls.by_token):
            if holders(cls.by_token, token) <= only_ours:
                cls.tokens.pop(id(cls.by_token.get(token)), None)
                cls.by_token.pop(token, None)
        cls._limit = 256 + len(cls.by_token) * 5 // 4


def _reduce_marker(pickler: Pickler, marker: Any) -> Any:
    """Reduce a bare object to a token, or to its name in the library that has it."""
    named = type(marker) is not object
    if named and _findable(marker):
        return NotImplemented
    token = _Markers.tokens.setdefault(id(marker), os.urandom(16).hex())
    _Markers.add(token, marker)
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
    with _Ignoring(ImportError):
        variables = vars(_rebuild_import(module))
        for found in map(variables.get, names):
            if type(found) is kind and set(_names_of(found, variables)) <= set(names):
                return found
    return object.__new__(kind)


def _rebuild_marker(token: str, kind: Any, args: tuple[Any, ...]) -> object:
    """Return the one object that stands here for the marker with this token."""
    return _Markers.add(token, kind(*args))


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
    """Return a global of an importable module."""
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
    weakref.ProxyType: _reduce_weak_proxy,
    weakref.CallableProxyType: _reduce_weak_proxy,
    types.GeneratorType: _refusal("to get a generator's items from a child, use stream()"),
}


# These also serve subclasses with no pickling of their own. Names spare us importing the types.
_REDUCERS: dict[tuple[str, str], _Reducer] = {
    ("builtins", "BaseException"): _reduce_exception,
    ("builtins", "module"): _reduce_module,
    ("builtins", "lazy_import"): lambda _, lazy: (_rebuild_same, (lazy.resolve(),)),
    ("builtins", "sentinel"): _reduce_marker,
    ("builtins", "property"): _reduce_property_like,
    ("builtins", "classmethod"): _reduce_property_like,
    ("builtins", "staticmethod"): _reduce_property_like,
    ("builtins", "dict_keys"): lambda _, view: (dict.keys, (dict.fromkeys(view),)),
    ("builtins", "dict_values"): lambda _, view: (dict.values, (dict(enumerate(view)),)),
    ("builtins", "dict_items"): lambda _, view: (dict.items, (dict(view),)),
    ("functools", "cached_property"): _reduce_property_like,
    ("functools", "partialmethod"): _reduce_property_like,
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
    **dict.fromkeys(_GENERATOR_TYPES, _reduce_generator),
    ("multiprocessing.connection", "_ConnectionBase"): _refusal("it holds a descriptor"),
    ("multiprocessing.queues", "Queue"): _refusal("use a Pipe, or a Manager's Queue"),
    ("multiprocessing.queues", "SimpleQueue"): _refusal("use a Pipe, or a Manager's Queue"),
    ("multiprocessing.synchronize", "SemLock"): _refusal("use SharedReadWriteLock or a Manager"),
    ("multiprocessing.synchronize", "Condition"): _refusal("use a Pipe, or a Manager's objects"),
    ("multiprocessing.sharedctypes", "SynchronizedBase"): _refusal("use shared_zeros"),
    ("multiprocessing.heap", "BufferWrapper"): _refusal("use shared_zeros"),
}


@functools.lru_cache(maxsize=256)
def _reducer_for(kind: type) -> _Reducer | None:
    """Find the reducer for a type that `_EXACT_REDUCERS` lacks. None leaves it to `pickle`."""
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
#
# How arrays and descriptors travel between live processes. Three kinds of memory serve that:
#
#   _Segment      a shared array's own memory, which travels by reference
#   _SendBuffer   carries the large ordinary arrays of one message, and is then used again
#   _Snapshot     a stored copy of a large global, which many tasks map copy-on-write
#
# A `_Packer` pickles for one message, and sets these and other descriptors aside. They arrive as
# `_Attachments`, where the `_rebuild_*` functions of this section find them. No stored pickle names
# those. Last comes `_Watch`, which tells whether an object would still give the same pickle.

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


@_shown_as("Attachable")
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
        # The old ones stay, so that whoever follows them is told of the fork too.
        self._inherited_locks = vars(self).get("locks")
        self.locks = _ByteLocks(self.file)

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
    """Return this process's segment for one of the message's descriptors."""
    segment: _Segment = _loading.message.attachments.segment(index)
    return segment


def _rebuild_view(segment: _Segment, shape: Any, dtype: Any, place: Any, writable: bool) -> _Array:
    """Make a shared array: a view of `segment` with the sender's offset and strides."""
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
    if type(owner) in (ndarray, bytes, bytearray, _ReceivedBuffer, _Mapping):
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
    `dumps` stores its values, and a subclass with pickling of its own sends whatever that sends.
    """
    import numpy

    dtype = numpy.dtype(dtype)
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(f"dtype {dtype} cannot be shared: its items are not of one fixed width")
    count = numpy.broadcast_to(False, shape).size  # Checks the shape, and allocates nothing.
    return _Segment.create(count * dtype.itemsize).view(shape, dtype, order=order)


def _has_masked_items(value: Any, masks: Any) -> bool:
    if type(value) in (list, tuple):
        return any(_has_masked_items(item, masks) for item in value if type(item) not in _ATOMS)
    return isinstance(value, masks.MaskedArray) and b"\1" in value.mask.tobytes()


def _unmasked(value: Any, label: str) -> _Array:
    """Return `value` as a plain array, or raise if that would turn masked items into data."""
    import numpy

    masks = sys.modules.get("numpy.ma")
    if masks and _has_masked_items(value, masks):
        advice = "use its `.filled(value)`, or share its `.data` and `.mask` apart"
        raise ValueError(f"{label} has masked items, and shared memory has no mask; {advice}")
    return numpy.asarray(value)


def as_shared(array: ArrayLike) -> NDArray[Any]:
    """Return `array` itself if it is shared, and otherwise a shared copy.

    Raises as `shared_zeros` does, and ValueError for an array with masked items.
    """
    import numpy

    if isinstance(array, numpy.ndarray) and is_shared(array):
        return array
    array = _unmasked(array, "this array")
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
# A buffer's first bytes say whether the receiver still uses it, and whether the sender has let go.
#
#   sender                                       receiver
#   _BufferPool keeps a _SendBuffer  --------->  _MappedBuffers keeps a _MappedBuffer, which is
#          ^                                     held by a _ReceivedBuffer while arrays use it
#          +------------ the last array is dropped, and the flag goes down ------------+

_DATA_START = 4096
_SPARE_SECONDS = 2.0


class _Flagged:
    """One side of a buffer, with the view of the flags that both sides share."""

    IN_USE, DROPPED = 0, 1  # Not globals, which are gone when finalizers run at exit.
    flags: memoryview


class _SendBuffer(_Flagged):
    """The sender's side of a buffer."""

    _pid = 0

    def __init__(self, file: _File, capacity: int) -> None:
        self.file, self.capacity = file, capacity
        self.age, self.last_use = (
            0,
            time.monotonic(),
        )  # Its age counts messages that did not use it.
        self._mapping: _Mapping | None = None
        self._page = _Mapping(file, _DATA_START)
        self.flags, self._fresh = self._page.head(), True
        self._pid = os.getpid()

    def fill(self, arrays: list[tuple[int, _Array]]) -> None:
        """Copy each array to its offset."""
        import numpy

        for offset, array in arrays:
            order = _layout(array)[2]
            if self._fresh and array.flags.forc:  # This spares a fault and zeroing for each page.
                _write_at(self.file, _raw_bytes(array), offset)
                continue
            if self._mapping is None:
                self._mapping = _Mapping(self.file, self.capacity, "warm")
            memory = numpy.asarray(self._mapping)
            numpy.ndarray(array.shape, array.dtype, memory, offset, order=order)[...] = array
        self._fresh = False

    def drop(self, _getpid: Any = os.getpid, _truncate: Any = os.ftruncate) -> None:
        """Give the memory back. Without the GIL, a finalizer waits for the thread that made us."""
        if self._pid == _getpid():
            self.flags[self.DROPPED] = True
            # The receiver's mapping would keep the pages alive.
            if self.file.fds and not self.flags[self.IN_USE]:
                _truncate(self.file.fileno(), len(self.flags))

    __del__ = drop


class _BufferPool:
    """The buffers that one sender may use again. Whoever pops one from `buffers` has it alone."""

    def __init__(self, limit: int = 4) -> None:
        self._limit = limit  # How many it keeps.
        self.buffers: dict[_SendBuffer, bool] = {}  # The most recently used comes last.
        self.snapshots: dict[int, tuple[_Snapshot, float]] = {}  # By array, with their last use.

    def keep(self, array: _Array, snapshot: _Snapshot) -> None:
        """Hold a snapshot for a while, so that the next map need not store its array again."""
        self.snapshots[id(array)] = snapshot, time.monotonic()
        for key in list(self.snapshots)[: -self._limit]:
            self.snapshots.pop(key, None)
        _trimmer.watch(self)

    def close(self) -> None:
        if self.buffers or self.snapshots:
            self.buffers.clear()
            self.snapshots.clear()
            _trimmer.ring()

    def _grow_older(self) -> None:
        """Let go of the buffers that recent messages had no use for."""
        for rank, buffer in enumerate(reversed(list(self.buffers))):
            buffer.age += 1
            if buffer.age > 2 * self._limit or rank >= self._limit:
                self.buffers.pop(buffer, None)

    def drop_unused(self, since: float) -> None:
        for buffer in list(self.buffers):
            if buffer.last_use < since and self.buffers.pop(buffer, False):
                buffer.drop()
        for key, (_, last_use) in self.snapshots.copy().items():
            if last_use < since:
                self.snapshots.pop(key, None)

    def load(self, arrays: list[tuple[int, _Array]], size: int) -> _File | None:
        """Copy the arrays into a buffer, or return None if descriptors or mappings run low."""
        with _Ignoring(OSError):
            if buffer := self._reuse(size) or self._create(size):
                buffer.flags[buffer.IN_USE] = True
                buffer.fill(arrays)
                buffer.age, buffer.last_use = 0, time.monotonic()
                self.buffers[buffer] = True
                self._grow_older()
                _trimmer.watch(self)
                return buffer.file
        return None

    def _reuse(self, size: int) -> _SendBuffer | None:
        for buffer in reversed(list(self.buffers)):
            fits = size <= buffer.capacity <= 2 * size and not buffer.flags[buffer.IN_USE]
            if fits and self.buffers.pop(buffer, False) and not buffer.flags[buffer.IN_USE]:
                return buffer  # The second look was for a thread that used it in between.
        return None

    def _create(self, size: int) -> _SendBuffer | None:
        _private(self)
        capacity = _aligned(size, 1 << (size.bit_length() - 4))  # Suits similar sizes too.
        file = _anonymous_file(capacity)
        return _SendBuffer(file, capacity) if _is_plentiful(file) else None


def _is_plentiful(file: _File) -> bool:
    return _can_spare(file) and len(_Mapping.addresses) <= _MOST_MAPPINGS


class _Trimmer(_OnDemandThread):
    """Lets go of buffers that have not been used for a while."""

    def __init__(self) -> None:
        super().__init__()
        self._pools: set[weakref.ref[_BufferPool]] = set()

    _after_fork = __init__
    ring = _OnDemandThread._ring

    def watch(self, pool: _BufferPool) -> None:
        self._pools.add(weakref.ref(pool))
        if self.ident is None:
            with _Ignoring(RuntimeError):  # With no thread to be had, buffers stay until `close`.
                _forks.call(self, "_after_fork").wake()

    def _has_work(self) -> bool:
        since = time.monotonic() - _SPARE_SECONDS
        for ref in list(self._pools):
            self._pools.discard(ref)  # First, so that a `watch` in between is not undone.
            if pool := ref():
                pool.drop_unused(since)
                if pool.buffers or pool.snapshots:
                    self._pools.add(ref)
        return bool(self._pools)

    def _serve(self) -> None:
        while self._has_work():
            self._sleep(_SPARE_SECONDS / 4)


_trimmer = _Trimmer()


class _MappedBuffer(_Flagged):
    """The receiver's side of a buffer. It is mapped once, and holds no descriptor."""

    def __init__(self, file: _File, size: int) -> None:
        self.mapping = _Mapping(file, size)
        self.flags = self.mapping.head()
        # Never touched, so on Linux it shows the file as it is at the time of a fork.
        self.standby: _Mapping | None = _Mapping(file, size, "standby")


class _MappedBuffers(dict[object, _MappedBuffer]):
    """One receiver's mapped buffers that no array uses at present, by their files' identity."""

    def receive(self, file: _File) -> _Array:
        """Return the bytes in a buffer, which the sender gets back when they are dropped."""
        import numpy

        identity, size = _inode(file)
        mapped = self.pop(identity, None)
        # A copy. Listing the items could start the collector, whose finalizers add to them.
        for rank, (key, idle) in enumerate(reversed(self.copy().items())):
            if idle.flags[idle.DROPPED] or rank >= 8:
                self.pop(key, None)
        with _Ignoring(OSError):
            if mapped is not None and mapped.standby:
                return numpy.asarray(_ReceivedBuffer(mapped, self, identity))
            if _Mapping.can_replace() and len(_Mapping.addresses) < _MOST_MAPPINGS:
                return numpy.asarray(_ReceivedBuffer(_MappedBuffer(file, size), self, identity))
        try:
            return _read_whole(file, size)
        finally:
            _write_at(file, b"\0", _Flagged.IN_USE)


def _read_whole(file: _File, size: int) -> _Array:
    import numpy

    copy = numpy.empty(size, "u1")
    for start in range(0, size, 1 << 20):
        copy.data[start : start + (1 << 20)] = _pread(file.fileno(), 1 << 20, start)
    return copy


class _ReceivedBuffer:
    """The base of the arrays that arrived in one buffer."""

    _home: Any = None  # For an instance whose __init__ was interrupted.

    def __init__(self, mapped: _MappedBuffer, home: _MappedBuffers, identity: object) -> None:
        self._mapped, self._identity = mapped, identity
        self._home = weakref.ref(home)
        self.__array_interface__ = mapped.mapping.__array_interface__
        _forks.call(self, "_before_fork")

    def _before_fork(self) -> None:
        # After a fork, both processes would write to the same pages, so switch to a copy-on-write
        # mapping first. The in-use flag is in those pages too: the sender never sees it cleared,
        # and so never uses this buffer again.
        if standby := self._mapped.standby:
            self._mapped.standby = None
            self._mapped.mapping.replace(standby)

    def __del__(self) -> None:
        if self._home is not None:
            mapped, home = self._mapped, self._home()
            if home is not None and mapped.standby and not mapped.flags[mapped.DROPPED]:
                home[self._identity] = mapped
            mapped.flags[mapped.IN_USE] = False


def _rebuild_buffered(index: int, offset: int, shape: Any, dtype: Any, order: Any) -> _Array:
    """Make an ordinary array whose values came in the message's recycled buffer."""
    import numpy

    memory = _loading.message.attachments.buffer(index)
    array: _Array = numpy.ndarray(shape, dtype, memory, offset, order=order)
    # Whoever keeps a small array is not to keep a large buffer with it.
    return array.copy(order) if array.nbytes < min(memory.nbytes // 8, 1 << 20) else array


class _Snapshot(_File):
    """A copy of an array's bytes that never changes. Messages and a `_BufferPool` keep it."""

    _latest: weakref.WeakValueDictionary[int, _Snapshot] = weakref.WeakValueDictionary()
    _mapping: _Mapping

    @classmethod
    def of(cls, array: _Array) -> _Snapshot | None:
        """Return the last one if it still matches, or a new one, or None if files run low."""
        import numpy

        data = numpy.asarray(_raw_bytes(array))
        last = cls._latest.get(id(array))
        is_as_large = last is not None and last._mapping.size == data.size
        if last and is_as_large and _same_memory(last._mapping.address, _address(data), data.size):
            return last
        with _Ignoring(OSError):
            file = _anonymous_file(data.size)
            snapshot = cls(file.fds.pop)
            if _is_plentiful(snapshot):
                _write_at(snapshot, data.data, 0)
                snapshot._mapping = _Mapping(snapshot, data.size)
                cls._latest[id(array)] = snapshot
                return snapshot
        return None


def _rebuild_snapshot(index: int, shape: Any, dtype: Any, order: Literal["C", "F"]) -> _Array:
    """Make an ordinary array as a copy-on-write mapping of a snapshot."""
    import numpy

    file = _loading.message.attachments.file(index)
    size = _inode(file)[1]
    if len(_Mapping.addresses) < _MOST_MAPPINGS:
        memory = numpy.asarray(_Mapping(file, size, "private"))
    else:
        memory = _read_whole(file, size)
    return numpy.ndarray(shape, dtype, memory, order=order)


# ---- Memory-mapped files, tensors, and the standard library's shared things

# The file of each mapping, for as long as a message holds it: the rows of one table share it.
_mapped_files: weakref.WeakKeyDictionary[mmap.mmap, Any] = weakref.WeakKeyDictionary()
_file_roots: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


def _reduce_file_view(pickler: _MessagePickler, array: _Array) -> Any:
    """Reduce a view of a `numpy.memmap` to a reference. Return None if it has to be copied."""
    import numpy

    root: Any = array
    while isinstance(root.base, numpy.ndarray):
        root = root.base
    mapping = root.base
    # In mode "c", the sender may have made changes that the file does not have.
    if type(mapping) is not mmap.mmap or not getattr(root, "filename", None) or root.mode == "c":
        return None
    start, writable = root.offset - root.offset % mmap.ALLOCATIONGRANULARITY, root.mode != "r"
    index = None  # On Windows the name is enough, since a mapped file cannot be replaced.
    if _PASSES_FILES:
        file = _mapped_files[mapping]() if mapping in _mapped_files else None
        if not (file := file or _reopen_mapped_file(root.filename, mapping, start, writable)):
            return None
        _mapped_files[mapping], index = weakref.ref(file), pickler.attach(file)
    span = root.filename, start, len(mapping), writable
    offset = _address(array) - _address(root) + root.offset - start
    view = type(array), *_layout(array)[:2], offset, array.strides, getattr(array, "offset", 0)
    return _rebuild_file_view, (index, span, view, array.flags.writeable or not writable)


def _rebuild_file_view(index: int | None, span: Any, view: Any, writable: bool) -> _Array:
    """Make a view of a mapped file: shared if the sender could write to it, else copy-on-write."""
    import numpy

    (name, start, size, is_shared), (kind, shape, dtype, offset, strides, own_offset) = span, view
    file = None if index is None else _loading.message.attachments.file(index)
    memory, mode = None, "r+" if is_shared else "c"
    if file is not None and not is_shared:
        low, high = _byte_range(shape, strides, numpy.dtype(dtype).itemsize)
        skipped = offset + low - (offset + low) % mmap.ALLOCATIONGRANULARITY
        # Each view has a mapping of its own, which holds no descriptor. The kernel refuses one
        # that is larger than the machine's memory, and then a read-only one has to do.
        if len(_Mapping.addresses) < _MOST_MAPPINGS:
            with _Ignoring(OSError):
                mapping = _Mapping(file, offset + high - skipped, "private", start + skipped)
                memory, offset = numpy.asarray(mapping), offset - skipped
        mode, writable = ("r", False) if memory is None else (mode, writable)
    if memory is None:
        memory = _map_file(file, name, mode, start, size)
    array: _Array = numpy.ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    if kind is numpy.memmap:
        attrs = {"filename": name, "offset": own_offset, "mode": mode}
        vars(array).update(attrs, _mmap=memory.base)
    array.flags.writeable = writable
    return array


def _byte_range(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Return where a view that is not empty begins and ends, counted from its first item."""
    reaches = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
    low = sum(reach for reach in reaches if reach < 0)
    return low, sum(reaches) - low + itemsize


def _map_file(file: _File | None, name: str, mode: Any, start: int, size: int) -> Any:
    """Return a `numpy.memmap` of bytes. It holds a descriptor, so all views share it."""
    import numpy

    key = (_inode(file)[0], mode, start, size) if file else object()
    if (root := _file_roots.get(key)) is None:
        source, access = file.fileno() if file else name, "r+b" if mode == "r+" else "rb"
        with open(source, access, buffering=0, closefd=file is None) as opened:
            root = _file_roots[key] = numpy.memmap(opened, "u1", mode, start, size)
        vars(root)["filename"] = name  # numpy's types call the attribute final.
    return root


# PyTorch pickles a tensor as a storage and a layout. We leave all of that to it, and only choose
# the storage: a shared one travels as a reference, and of a private one, the part that is shown
# travels as an array.


class _Span:
    """A part of a private storage, and the tensors in one message that lie in it."""

    def __init__(self, start: int, end: int, tensors: list[Any]) -> None:
        self.start, self.end, self.tensors = start, end, tensors
        self.storage: Any = None  # The part itself, once it has been cut out.


class _TensorSpans:
    """Finds the parts of private storages that one message needs. Overlapping views share one."""

    def __init__(self) -> None:
        self._spans: dict[int, list[_Span]] = {}  # By their storage's address.
        self.have_grown = False  # Some span has, after it was used. So the message is made again.
        self.are_final = False

    def part_for(self, tensor: Any) -> tuple[Any, int, Any]:
        """Return a storage that holds `tensor`'s values, and their offset and strides there."""
        storage, width = tensor.untyped_storage(), tensor.element_size()
        offset, strides = tensor.storage_offset(), tensor.stride()
        if storage.nbytes() < _SOCKET_BYTES or not _is_private(storage):
            return storage, offset, strides
        if not tensor.numel():
            return type(storage)(), 0, strides
        start = offset * width
        end = start + _byte_range(tensor.shape, strides, 1)[1] * width
        span = self._span_of(tensor, start - start % 16, end)  # No item is wider than that.
        is_alone = span.storage is None and len(span.tensors) == 1
        if is_alone and 2 * tensor.numel() * width < end - start:  # It has gaps, as a column has.
            values = sys.modules["torch"].empty(0, dtype=tensor.dtype)
            values = values.set_(storage, offset, tensor.shape, strides).clone()
            return values.untyped_storage(), 0, values.stride()
        if span.storage is None:
            is_all = span.end - span.start == storage.nbytes()
            span.storage = storage if is_all else storage[span.start : span.end]
        return span.storage, (start - span.start) // width, strides

    def _span_of(self, tensor: Any, start: int, end: int) -> _Span:
        """Return the span that holds these bytes, after merging all that they touch."""
        spans = self._spans.setdefault(tensor.untyped_storage().data_ptr(), [])
        first = bisect.bisect_right(spans, start, key=operator.attrgetter("end"))
        last = bisect.bisect_left(spans, end, key=operator.attrgetter("start"))
        touched = spans[first:last]
        is_inside = len(touched) == 1 and touched[0].start <= start and end <= touched[0].end
        if is_inside and (self.are_final or touched[0].storage is not None):
            return touched[0]
        self.have_grown |= bool(touched)
        if touched:
            start, end = min(start, touched[0].start), max(end, touched[-1].end)
        others = [each for span in touched for each in span.tensors[:1]]
        spans[first:last] = [_Span(start, end, [tensor, *others])]
        return spans[first]


def _is_private(storage: Any) -> bool:
    return _sharing_of(storage) is None and not _Segment.at(storage.data_ptr())


def _sharing_of(storage: Any) -> Literal["descriptor", "file", "name"] | None:
    """Tell by what a storage is shared, if it is.

    PyTorch has no public way to ask, and using the wrong kind would move it to new memory.
    """
    if not (storage.nbytes() and storage.is_shared()):
        return None
    try:
        has_descriptor = storage._get_shared_fd() >= 0
    except RuntimeError:
        return "name"
    return "descriptor" if has_descriptor else "file" if storage.filename else None


def _reduce_tensor(pickler: _MessagePickler, tensor: Any) -> Any:
    """Reduce a tensor as PyTorch does, but with a storage of our choice and with its `.grad`."""
    reduction = tensor.__reduce_ex__(5)
    if len(reduction) != 2:  # A subclass has its own way.
        return reduction
    func, args = reduction
    if tensor.device.type == "cpu":
        args = _with_our_storage(pickler, tensor, func, args)
    grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    return func, args, None if grad is None else {"grad": grad}, None, None, _fill_attributes


def _with_our_storage(pickler: _MessagePickler, tensor: Any, func: Any, args: Any) -> Any:
    """Return the arguments for one of PyTorch's rebuild functions, with a storage of our choice."""
    name = getattr(func, "__name__", "")
    if name == "_rebuild_from_type_v2":  # It wraps another.
        return *args[:2], _with_our_storage(pickler, tensor, args[0], args[2]), *args[3:]
    if name not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return args
    storage, offset, strides = pickler.packer.tensor_spans().part_for(tensor)
    dtype = getattr(args[0], "dtype", sys.modules["torch"].uint8)
    return _Step(_rebuild_typed_storage, storage, dtype), offset, args[2], strides, *args[4:]


def _reduce_typed_storage(pickler: _MessagePickler, storage: Any) -> Any:
    return _rebuild_typed_storage, (storage._untyped_storage, storage.dtype)


def _rebuild_typed_storage(untyped: Any, dtype: Any) -> Any:
    """Make the kind of storage that PyTorch's own rebuild functions expect."""
    # Without `_internal`, PyTorch warns that the class is deprecated, though its pickles need it.
    return sys.modules["torch"].TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _reduce_storage(pickler: _MessagePickler, storage: Any) -> Any:
    """Reduce the memory of PyTorch's tensors. All else about them is left to its own pickling."""
    import numpy

    if storage.device.type != "cpu":
        return _rebuild_device_storage, (storage.cpu(), storage.device)
    if sharing := _sharing_of(storage):
        return _reduce_shared_storage(pickler, storage, sharing)
    interface = dict(typestr="|u1", shape=(storage.nbytes(),), data=(storage.data_ptr(), False))
    owner = types.SimpleNamespace(__array_interface__=interface, storage=storage)
    memory = numpy.asarray(owner) if storage.nbytes() else numpy.empty(0, "u1")
    return _rebuild_storage, (memory,)


def _rebuild_storage(memory: _Array) -> Any:
    """Make a private storage of PyTorch's from an array of bytes."""
    storage = _rebuild_import("torch").from_numpy(memory).untyped_storage()
    # A storage over an array cannot be resized, so where a copy costs little, make one.
    return storage.clone() if memory.size < _SOCKET_BYTES and not is_shared(memory) else storage


def _rebuild_device_storage(storage: Any, device: Any) -> Any:
    """Make a storage on a GPU or another device, from its copy on the CPU."""
    return type(storage)(storage.nbytes(), device=device).copy_(storage)


_storage_files: weakref.WeakValueDictionary[object, _File] = weakref.WeakValueDictionary()


def _reduce_shared_storage(pickler: _MessagePickler, storage: Any, sharing: str) -> Any:
    """Reduce it as `torch.multiprocessing` does, whose cache gives each process one copy of it."""
    torch_mp, kind = _rebuild_import("torch.multiprocessing.reductions"), type(storage)
    if sharing == "file":
        return _rebuild_file_storage, (kind, os.path.abspath(storage.filename), storage.nbytes())
    if sharing == "descriptor":
        key = torch_mp.fd_id(fd := storage._get_shared_fd())
        file = _storage_files.get(key) or _storage_files.setdefault(key, _File(os.dup, fd))
        reduction = _rebuild_shared_storage, (kind, pickler.attach(file), storage.nbytes())
    else:
        _, key, _ = address = storage._share_filename_cpu_()
        # The name goes with its last user, so a message counts as one. But a request may be loaded
        # any number of times, so there the sender holds the storage in its place.
        is_held = pickler.packer.home_of is not None or not pickler._sends_globals
        pickler._sent.others.append(storage) if is_held else storage._shared_incref()
        reduction = _rebuild_named_storage, (kind, address, is_held)  # type: ignore[assignment]
    torch_mp.shared_cache[key] = torch_mp.StorageWeakRef(storage)
    return reduction


def _rebuild_shared_storage(kind: Any, index: int, size: int) -> Any:
    """Make a storage of PyTorch's "file_descriptor" strategy."""
    file = _File(os.dup, _loading.message.attachments.file(index).fileno())
    return _rebuild_import("torch.multiprocessing.reductions").rebuild_storage_fd(kind, file, size)


def _rebuild_named_storage(kind: Any, address: Any, is_held: bool) -> Any:
    """Make a storage of its "file_system" strategy."""
    torch_mp = _rebuild_import("torch.multiprocessing.reductions")
    storage = torch_mp.rebuild_storage_filename(kind, *address)
    if is_held:  # That has counted the message off.
        storage._shared_incref()
    return storage


def _rebuild_file_storage(kind: Any, path: str, size: int) -> Any:
    """Make a storage of `torch.from_file(shared=True)`, which would create a file that is gone."""
    if os.path.getsize(path) < size:
        raise OSError(f"the file {path!r} of a shared tensor has been replaced")
    return kind.from_file(path, True, size)


def _reduce_pipe_end(pickler: _MessagePickler, conn: Any) -> Any:
    index = _lend_file(conn.fileno(), pickler.attach)
    return _rebuild_pipe_end, (type(conn), index, conn.readable, conn.writable)


def _rebuild_pipe_end(kind: type, index: int, readable: bool, writable: bool) -> Any:
    """Make an end of a `multiprocessing.Pipe` from one of the message's descriptors."""
    return kind(_attached(index).detach(), readable, writable)


def _reduce_socket(pickler: _MessagePickler, sock: Any) -> Any:
    index = _lend_file(sock.fileno(), pickler.attach)
    return _rebuild_socket, (type(sock), index, sock.gettimeout())


def _rebuild_socket(kind: type, index: int, timeout: float | None) -> Any:
    """Make a socket from one of the message's descriptors."""
    sock = kind(fileno=_attached(index).detach())
    sock.settimeout(timeout)
    return sock


def _reduce_manager_proxy(pickler: _MessagePickler, proxy: Any) -> Any:
    """A proxy leaves its key out, since `multiprocessing`'s own children inherit it."""
    func, (*args, options) = proxy.__reduce__()
    pickler._sent.others.append(proxy)  # The manager frees its object with the last proxy.
    own_key = bytes(sys.modules["multiprocessing"].current_process().authkey)
    options = {**options, "authkey": bytes(proxy._authkey)}
    return _rebuild_manager_proxy, (own_key, func, *args, options)


def _rebuild_manager_proxy(key: bytes, func: Callable[..., T], *args: Any) -> T:
    """Make a proxy of a `multiprocessing` manager, which needs the sender's key."""
    if _loading.message.mode == "task":  # Proxies that are stored in the manager will need it.
        sys.modules["multiprocessing"].current_process().authkey = key
    return func(*args)


def _reduce_shared_memory(pickler: _MessagePickler, block: Any) -> Any:
    return _rebuild_shared_memory, (type(block), block.name, getattr(block, "_track", True))


def _rebuild_shared_memory(kind: Any, name: str, is_tracked: bool) -> Any:
    """Attach to a block, without telling the resource tracker to destroy it: its maker decides."""
    init, block = kind.__init__, kind.__new__(kind)
    deaf = types.SimpleNamespace(register=lambda *_: None)  # `track=False` came only with 3.13.
    variables = {**init.__globals__, "resource_tracker": deaf}
    quiet_init = types.FunctionType(init.__code__, variables, None, init.__defaults__)
    quiet_init.__kwdefaults__ = init.__kwdefaults__
    quiet_init(block, name)
    block._track = is_tracked
    return block


# A channel in one of the user's modules is not sent, and the child keeps its own, since two
# processes would mix up their messages on it.
_CHANNEL_REDUCERS = _reduce_pipe_end, _reduce_socket
_MESSAGE_REDUCERS: dict[tuple[str, str], _Reducer] = {
    ("multiprocessing.connection", "Connection"): _reduce_pipe_end,
    ("multiprocessing.shared_memory", "SharedMemory"): _reduce_shared_memory,
    ("socket", "socket"): _reduce_socket,
    ("torch.storage", "TypedStorage"): _reduce_typed_storage,
    ("torch.storage", "UntypedStorage"): _reduce_storage,
}


# ---- Packing a message

# What loading a message takes, beyond pickle's own types.
_NEEDS_NUMPY, _NEEDS_CODE = 1, 2


class _Attachments:
    """The descriptors that come with one message. A pickle names them by their index."""

    is_reusable = False  # The message may be loaded again, so it keeps its descriptors.
    places: Sequence[int] = range(sys.maxsize)  # Where in `files` each index of this pickle is.

    def __init__(self, mapped: _MappedBuffers, reserve: _Reserve) -> None:
        self._mapped, self._reserve, self._received = mapped, reserve, _ReceivedFiles()
        self.files: list[_File] = []
        self._opened: dict[int, Any] = {}  # The buffers and segments so far, by their place.

    def receive(self, sock: _Socket, count: int) -> None:
        self._reserve.release()
        self._received.receive(sock, count)

    def open(self, count: int) -> None:
        self.files = self.files or self._received.take()
        if len(self.files) < count:
            raise _out_of_descriptors()

    def file(self, index: int) -> _File:
        """Return a descriptor that stays the message's."""
        return self.files[self.places[index]]

    def take(self, index: int) -> _File:
        """Return a descriptor that is the caller's."""
        file = self.file(index)
        return _File(os.dup, file.fileno()) if self.is_reusable else _File(file.fds.pop)

    def buffer(self, index: int) -> Any:
        if (place := self.places[index]) not in self._opened:
            self._opened[place] = self._mapped.receive(self.files[place])
        return self._opened[place]

    def segment(self, index: int) -> Any:
        if (place := self.places[index]) not in self._opened:
            self._opened[place] = _Segment.adopt(_File(self.files[place].fds.pop))
        return self._opened[place]

    def close(self) -> None:
        """Close whatever nobody took."""
        self.files, self._opened, self._received = [], {}, _ReceivedFiles()
        self._reserve.refill()


def _attached(index: int) -> _File:
    """Take a descriptor out of the message that is being loaded."""
    file: _File = _loading.message.attachments.take(index)
    return file


class _Parts(list["Any"]):
    """A file that keeps what `pickle` writes: 64 KiB at a time, and large strings on their own."""

    write = list.append


class _NotPlain(Exception):
    """The object needs a `_MessagePickler`."""


class _PlainPickler(pickle.Pickler):
    """The short cut for the commonest messages: a little plain data, small arrays and numbers.

    Such a message loads without running anybody's code. An instance is used again and again.
    """

    spare: list[_PlainPickler] = []
    numbers: frozenset[type] = frozenset()  # These four are for numpy, once we have met it.
    plain_types: Any = None  # Python's type for each of those. It is quicker than `item()`.
    _ndarray: Any = None
    _memo: Any = {id(None): (0, None)}
    # Naming a class is slow. So our memo starts with `ndarray` as its entry 0, and each pickle gets
    # a prefix that fills that entry in the receiver: with the class, or else with None.
    _MEMOIZE_AND_POP, _GET_ENTRY_0 = b"\x94" + b"0", b"h\x00"  # See `pickletools` for opcodes.
    _PUSH_NONE, _PUSH_NDARRAY = b"N", b"\x8c\x05numpy" + b"\x8c\x07ndarray" + b"\x93"
    _PREFIXES = {0: _PUSH_NONE + _MEMOIZE_AND_POP, _NEEDS_NUMPY: _PUSH_NDARRAY + _MEMOIZE_AND_POP}

    def __init__(self) -> None:
        super().__init__(self, 5)
        self._data, self.flags = b"", 0

    @classmethod
    def learn_numpy(cls) -> None:
        import numpy as np

        cls._ndarray, cls._memo = np.ndarray, {id(np.ndarray): (0, np.ndarray)}
        floats, integers = (np.float32, np.float64), (np.int32, np.int64)
        cls.plain_types = (
            {np.bool_: bool} | dict.fromkeys(floats, float) | dict.fromkeys(integers, int)
        )
        cls.numbers = frozenset(cls.plain_types)

    def pack(self, obj: object) -> bytes:
        """Return the pickle and set `flags`, or raise _NotPlain."""
        try:
            self.flags, self.memo = 0, self._memo
            self.dump(obj)
        finally:
            self.clear_memo()
        if not self.flags and self._GET_ENTRY_0 in self._data and self._ndarray is not None:
            raise _NotPlain  # It may refer to the class `ndarray` itself.
        return self._PREFIXES[self.flags] + self._data

    def write(self, data: bytes) -> None:
        # Giving up at the first long piece bounds what is pickled twice.
        if type(data) is not bytes or len(data) > 1 << 15:
            raise _NotPlain
        self._data = data

    def reducer_override(self, obj: Any) -> Any:
        kind, self.flags = type(obj), _NEEDS_NUMPY
        if kind is self._ndarray and obj.base is None and 0 < obj.nbytes < _TINY_ARRAY:
            dtype = obj.dtype
            if dtype.isbuiltin == 1 and dtype.kind in "biufc" and obj.flags.c_contiguous:
                return kind, (obj.shape, dtype.str, bytearray(obj.data))
        elif kind in self.numbers:
            return kind, (self.plain_types[kind](obj),)
        elif kind is type and obj in self.numbers:
            return NotImplemented
        raise _NotPlain


class _MessagePickler(Pickler):
    """Pickles one object for a `_Packer`."""

    __init__ = pickle.Pickler.__init__  # Ours would double the cost of a small message.
    _for_child = True
    packer: _Packer
    buffered: Any = None  # (offset, array) pairs for the buffer, which is attached at `index`.
    index = buffer_end = array_bytes = 0  # The last counts all ordinary arrays so far.

    # The reducers that the parent has registered with `copyreg`, pickled, by their class's name.
    lent_reducers: dict[str, list[bytes]] = {}

    def _prepare(self) -> None:
        packer = self.packer
        packer.flags |= _NEEDS_CODE
        self._reducers, self._sent = _EXACT_REDUCERS.copy(), packer.inventory()
        self._shells, self._references = dict(packer.shells), packer.references
        self._home, self._known_globals = packer.home, packer.known_globals
        self._known_classes, self._members = packer.known_classes, packer.members
        _own_name()

    def attach(self, file: _File) -> int:
        files = self.packer.files
        if file not in files:
            files.append(file)
        return files.index(file)

    def _choose(self, kind: type) -> _Reducer | None:
        if issubclass(kind, _Attachable):
            return lambda pickler, obj: obj._reduce_in_message(pickler)
        if kind.__module__ == "numpy" and not _PlainPickler.numbers:
            _PlainPickler.learn_numpy()
        for data in self.lent_reducers.pop(_full_name(kind), ()):
            with _Ignoring(Exception):
                copyreg.dispatch_table.setdefault(*loads(data))
        managers = sys.modules.get("multiprocessing.managers")
        if managers is not None and issubclass(kind, getattr(managers, "BaseProxy", ())):
            return _reduce_manager_proxy
        is_tensor = issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))
        if is_tensor and kind not in copyreg.dispatch_table:
            return _reduce_tensor
        return _MESSAGE_REDUCERS.get((kind.__module__, kind.__name__)) or super()._choose(kind)

    def _sends_reference(self, array: _Array) -> bool:
        return is_shared(array)

    def _imported(self, name: str, value: Any) -> Any:
        if self.packer.home_of is None:
            return value
        if type(value) is types.ModuleType and _is_fixed(value):
            return _Step(_rebuild_import, value.__name__)  # Only what the code names in it counts.
        if home := self.packer.home_of(name, value):
            self._sent.homes.append(home)
            return _Step(_rebuild_constant, home[0]["__name__"], home[1])
        return value

    def _stamp(self, value: Any) -> object:
        if self.packer.home_of is None:  # It is no request.
            return None
        if type(value) in _SCALARS:
            return repr(value)
        # An id alone could be that of an earlier value. But a large one is not worth a look.
        is_large = getattr(value, "nbytes", 0) > 1 << 16 or sys.getsizeof(value) > 1 << 16
        contents = _pack_plain(value) if not is_large else None
        return id(value), type(value).__name__, hash(contents), repr(_size_of(value))

    def _reduce_values(self, array: _Array) -> Any:
        """Choose an array's way: as a reference, in a buffer, as a snapshot, or in the pickle."""
        import numpy

        if array.base is not None and array.size and (reference := _reduce_file_view(self, array)):
            return reference
        array = numpy.asarray(array)
        if segment := _segment_of(array):
            offset = _address(array) - segment.mapping.address
            place = (offset, array.strides) if array.size else (0, None)
            return _rebuild_view, (segment, *_layout(array)[:2], place, array.flags.writeable)
        self.array_bytes += array.nbytes
        _check_fits_memory(self.array_bytes)
        is_large = self.array_bytes >= _SOCKET_BYTES and array.nbytes >= _TINY_ARRAY
        buffers, for_many = self.packer.buffers, self.packer.for_many
        if is_large and buffers is not None and not for_many:
            return self._reduce_buffered(array)
        wants_snapshot = for_many and array.nbytes >= _SOCKET_BYTES and _PASSES_FILES
        if wants_snapshot and (snapshot := _Snapshot.of(array)):
            if buffers is not None:
                buffers.keep(array, snapshot)
            return _rebuild_snapshot, (self.attach(snapshot), *_layout(array))
        return super()._reduce_values(array)

    def _reduce_buffered(self, array: _Array) -> Any:
        if self.buffered is None:  # The buffer is chosen at the end, when its size is known.
            self.buffered, self.index, self.buffer_end = [], self.attach(_File()), _DATA_START
        offset = self.buffer_end
        self.buffer_end += _aligned(array.nbytes)
        self.buffered.append((offset, array))
        return _rebuild_buffered, (self.index, offset, *_layout(array))


class _ItemPickler(_MessagePickler):
    """Also looks up lists, dicts and the like, which `pickle` shows to no reducer. It is slower."""

    def persistent_id(self, obj: object) -> object:
        entry = self.packer.references.get(id(obj))
        return entry and entry[0]


class _ItemUnpickler(pickle.Unpickler):
    """Loads what an `_ItemPickler` has made."""

    def persistent_load(self, key: int) -> Any:
        return _rebuild_reference(key)


class _Packer:
    """Makes the pickles of one message, and gathers the descriptors that go with them."""

    pickler_class = _MessagePickler
    flags = buffered_bytes = 0  # What loading it needs, and how much of it is in buffers.
    for_many = False  # Many tasks may load this, so large arrays go in snapshots and not buffers.
    sent: _Inventory | None = None
    spans: _TensorSpans | None = None
    # As in Pickler:
    home: str | None = None
    known_globals: Mapping[tuple[int, str], object] = {}
    known_classes: Sequence[Mapping[int, type]] = ()
    references: Mapping[int, tuple[Any, ...]] = {}
    members: Mapping[int, int] = {}
    shells: Mapping[int, Any] = {}
    # Only for a request, and explained in "The plain loop's answer":
    home_of: Callable[[str, Any], Any] | None = None  # Finds the module that a value came from.
    mentions: Any = None  # What the pickle names so far.
    reach: Any = None  # All that this leads to, once the pickle is done.
    is_first = False  # It builds each child's object, so its globals stay there.
    has_dice = False  # It brings random generators or their seeds.

    def __init__(self, buffers: _BufferPool | None = None) -> None:
        self.buffers = buffers if _PASSES_FILES else None
        self.files: list[_File] = []

    def inventory(self) -> _Inventory:
        self.sent = self.sent or _Inventory()
        return self.sent

    def tensor_spans(self) -> _TensorSpans:
        self.spans = self.spans or _TensorSpans()
        return self.spans

    def pack(self, obj: object) -> list[bytes]:
        """Return a pickle of `obj`, in parts. Nothing that happens to `obj` later changes it."""
        count, for_many = len(self.files), self.for_many
        parts, pickler = self.pickle(obj)
        if self.buffers is not None and pickler.buffered:
            if (file := self.buffers.load(pickler.buffered, pickler.buffer_end)) is None:
                self.buffers, self.files[count:], self.for_many = None, [], for_many
                return self.pack(obj)
            self.files[pickler.index] = file
            self.buffered_bytes += pickler.buffer_end
        return parts

    def pickle(self, obj: object) -> tuple[list[bytes], _MessagePickler]:
        """Return the parts of a pickle, and its pickler, whose large arrays are not yet copied."""
        parts, count, for_many = _Parts(), len(self.files), self.for_many
        pickler = self.pickler_class(parts, 5)
        pickler.packer = self
        pickler.dump(obj)
        if self.spans and self.spans.have_grown and not self.spans.are_final:
            self.spans.are_final, self.files[count:], self.for_many = True, [], for_many
            return self.pickle(obj)
        # The parts between frames may be views of the object's own memory.
        return parts if len(parts) == 1 else [_frozen(part) for part in parts], pickler


class _Later(_Attachable):
    """Stands for `make(pickler)`, which is called when all that comes before it is pickled."""

    def __init__(self, make: Callable[[_MessagePickler], object]) -> None:
        self._make = make

    def _reduce_in_message(self, pickler: _MessagePickler) -> Any:
        return _rebuild_same, (self._make(pickler),)


def _frozen(part: Any) -> bytes:
    return part if type(part) is bytes else bytes(pickle.PickleBuffer(part).raw())


# ---- Noticing changes

_LRU_CACHE: Any = type(functools.cache(int))
# Types whose whole state is the objects that the garbage collector sees them hold.
_TRANSPARENT = _CONTAINERS | {
    object,
    deque,
    property,
    classmethod,
    staticmethod,
    functools.partial,
    types.BuiltinFunctionType,
    types.CellType,
    types.MappingProxyType,
    types.MethodType,
    types.SimpleNamespace,
    _LRU_CACHE,
}
_PICKLING_HOOKS = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"
_ALWAYS_MISSING = itertools.repeat(_MISSING)


class _Watch:
    """Tells cheaply whether some objects, and all that they hold, are still as they were.

    It notes which objects each container holds, and later compares those by identity, in C. That
    takes a microsecond where pickling takes fifty. Add things, call `start`, and ask `is_same`.
    It keeps alive all that it watches.
    """

    def __init__(self, budget: float) -> None:
        self._budget = budget  # How many more objects it may look at.
        self.is_blind = False  # Something could change unseen, or there was too much of it.
        self.has_data = False  # Something is mutable, other than a function or class itself.
        self.has_hooks = False  # Something pickles itself, and might use what it does not hold.
        self.functions: list[types.FunctionType] = []  # Those that travel by value.
        self._seen: set[int] = set()  # The ids of the objects so far.
        self._holders: list[object] = []  # Compared by what the collector sees in them.
        self._dicts: list[Any] = []  # Compared by their keys and values.
        self._sized: list[Any] = []  # Compared by their length too.
        self._measured: list[Any] = []  # Compared by their size alone.
        self._arrays: list[Any] = []  # Small ones, compared by their bytes.
        self._namespaces: list[Any] = []  # With `_names`: single entries of dicts.
        self._names: list[object] = []

    def add_name(self, variables: dict[Any, Any], name: object) -> None:
        """Notice when this entry is rebound, made or deleted."""
        self._namespaces.append(variables)
        self._names.append(name)

    def add_dict(self, variables: dict[Any, Any]) -> None:
        """Notice when any entry is."""
        self._dicts.append(variables)
        self._sized.append(variables)

    def add_class(self, cls: type) -> None:
        self.add_holder(_class_dict(cls))
        self.add(*_class_body(cls).values())

    def add_holder(self, obj: object) -> None:
        """Notice when `obj` holds other objects. For a dict, that may leave out its keys."""
        self._holders.append(obj)

    def add_function(self, func: types.FunctionType) -> None:
        """Notice any change in a function, even if it could travel by its name."""
        if id(func) not in self._seen:
            self._seen.add(id(func))
            self.add(*self._take_in_function(func))

    def add_size(self, value: object) -> None:
        self._measured.append(value)

    @classmethod
    def of_all(cls, watches: Sequence[_Watch], dicts: Iterable[Any] = ()) -> _Watch:
        """Return one watch that goes on for many started ones, and notices new keys in `dicts`."""
        merged = cls(0)
        for watch in watches:
            merged._holders += watch._holders
            merged._dicts += watch._dicts
            merged._sized += watch._sized
            merged._measured += watch._measured
            merged._arrays += watch._arrays
            merged._namespaces += watch._namespaces
            merged._names += watch._names
        merged._sized += dicts
        merged.start()
        merged.is_blind = not all(map(cls.is_same, watches))  # Another thread may have been busy.
        return merged

    @property
    def is_overrun(self) -> bool:
        return self._budget < 0

    def add(self, *values: object) -> None:
        """Notice any change in these values. That stops at classes, modules and globals."""
        todo = list(values)
        while todo and not self.is_blind:
            value = todo.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen.add(id(value))
                contents = self._take_in(value)
                self._budget -= len(contents or ())
                self.is_blind = contents is None or self._budget < 0
                todo += contents or ()

    def _take_in(self, value: Any) -> list[Any] | None:
        """Watch one object and return what it holds, or None if we cannot see into it."""
        kind = type(value)
        if _is_fixed(value):
            return []
        if kind is types.FunctionType:
            return self._take_in_function(value)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            return self._take_in_array(value)
        base: Any = kind if kind in _TRANSPARENT else _native_base(kind)
        if base not in _TRANSPARENT:
            return None
        if base in _CONTAINERS or base is deque:
            if base.__len__(value) > self._budget:
                self._budget = -1
                return None
            self._sized.append(value)
        if kind not in _TRANSPARENT:
            hooks = (getattr(kind, name, None) for name in _PICKLING_HOOKS)
            self.has_hooks |= types.FunctionType in map(type, hooks)
        self.has_data |= kind not in (tuple, frozenset, types.CellType, types.BuiltinFunctionType)
        # Asking for `__dict__` may make one, so that comes before the look at the contents.
        contents = [value.__dict__] if kind.__dictoffset__ else []
        if base is dict:
            self._dicts.append(value)
            contents += itertools.chain(*dict.copy(value).items())
        if kind is not dict:
            self._holders.append(value)
            contents += gc.get_referents(value)
        return contents

    def _take_in_function(self, func: types.FunctionType) -> list[Any]:
        """Watch a function, and return what it holds apart from its globals."""
        contents = [func.__defaults__, *(func.__closure__ or ())]
        lazy = getattr(func, "__annotate__", None)  # Evaluating it could fail.
        for entries in vars(func), func.__kwdefaults__, None if lazy else func.__annotations__:
            if entries is not None:
                self._holders.append(entries)
                contents += entries.values()
        self._holders.append(func)
        self.functions.append(func)
        return contents

    def _take_in_array(self, array: Any) -> list[Any] | None:
        self.has_data = True
        if _segment_of(array):  # It is a reference, so its values are not ours to compare.
            return []
        if array.nbytes > 1 << 16 or array.dtype.hasobject:
            return None
        self._arrays.append(array)
        return []

    def _objects_now(self) -> list[object]:
        """Return what must stay the same objects."""
        objects = gc.get_referents(*self._holders)
        objects += map(dict.get, self._namespaces, self._names, _ALWAYS_MISSING)
        for entries in self._dicts:
            objects += entries
            objects += entries.values()
        return objects

    def _facts_now(self) -> list[object]:
        """Return what must stay equal."""
        facts: list[object] = list(map(len, self._sized))
        for value in self._measured:
            facts.append(_size_of(value))
        for array in self._arrays:
            facts += array.shape, array.dtype, array.tobytes()
        return facts

    def start(self) -> None:
        with _Ignoring(RuntimeError):  # Another thread is changing a dict.
            self._objects, self._facts = self._objects_now(), self._facts_now()
            return
        self.is_blind = True

    def is_same(self) -> bool:
        if self.is_blind or (self._facts and self._facts_now() != self._facts):
            return False
        objects = self._objects_now()
        return len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))


def _size_of(value: Any) -> object:
    with _Ignoring(Exception):
        return tuple(value.shape) if hasattr(value, "shape") else len(value)
    return None


def _is_fixed(value: Any) -> bool:
    """Tell whether `value` cannot change, or else travels by its name."""
    kind: Any = type(value)
    if issubclass(kind, type) or kind is types.CodeType or kind.__module__ == __name__:
        return True
    if issubclass(kind, getattr(sys.modules.get("logging"), "Logger", ())):
        return True
    if kind is types.ModuleType:
        return _importable(value.__name__) and sys.modules[value.__name__] is value
    if callable(value) and isinstance(getattr(value, "__name__", None), str):
        return _findable(value)
    if isinstance(value, getattr(sys.modules.get("enum"), "Enum", ())):
        return True
    # What these libraries hash by its value is immutable: a date, a path, a pattern, a scalar.
    package = str(kind.__module__).partition(".")[0]
    is_trusted = package in sys.stdlib_module_names or package == "numpy"
    has_own_hash = kind.__hash__ is not None and kind.__hash__ is not object.__hash__
    return is_trusted and has_own_hash and kind not in _TRANSPARENT and kind is not memoryview


def _native_base(kind: type) -> Any:
    """Return the class written in C that lays out the instances of `kind`."""
    return getattr(_native(kind, "__new__"), "__self__", None)


def _class_dict(cls: type) -> dict[str, Any]:
    """Return the dict behind the read-only `vars(cls)`."""
    variables: dict[str, Any] = gc.get_referents(vars(cls))[0]
    return variables


# ==== Connection ==================================================================================
#
# A frame is a header, a payload, and then one byte for each batch of descriptors. A `_Message` is
# one on its way out, and a `_Frame` one on its way in. A `_Wire` moves them over a socket, and
# `Connection` is its public face.
#
# `_transfer` appends each socket call's running total to a list, so an interrupt loses nothing, and
# any thread can take up a half-moved frame. The socket is passed in a list as well: emptying that
# list turns the calls of whoever holds it into no-ops, even if they are about to be made.

_HEADER = struct.Struct("<BBIqQ")  # Kind, flags, number of descriptors, request number, end.
_DATA, _NOTICE = 0, 1  # The kinds of a user's message and of a `_Notice`. Others are in "Process".
# Shorter frames are padded, so that one read gets them with no reading ahead. Users' frames have
# less padding than others, since they may pile up in the socket.
_SMALLEST_DATA, _SMALLEST_OTHER = 192, 512


class _Message:
    """A frame to send. It can be sent more than once."""

    __slots__ = ("_ends", "files", "flags", "number", "parts", "size")

    def __init__(
        self, kind: int, number: int, parts: list[Any], files: Sequence[_File] = (), flags: int = 0
    ) -> None:
        end = _HEADER.size + (len(parts[0]) if len(parts) == 1 else sum(map(len, parts)))
        self.parts = [_HEADER.pack(kind, flags, len(files), number, end), *parts]
        smallest = _SMALLEST_OTHER if kind else _SMALLEST_DATA
        self.size = end if end > smallest else smallest
        self.files, self.flags, self.number = files, flags, number
        if end > 1 << 16:
            self._ends = list(itertools.accumulate(map(len, self.parts)))

    def write(self, socks: Sequence[_Socket], sent: list[int]) -> bool:
        """Send what the socket takes, going on from `sent[-1]`. Return whether all is out."""
        size = self.size
        try:
            if size <= 1 << 16 and not sent[-1]:  # Most frames are out after this.
                data = b"".join(self.parts).ljust(size)
                _transfer(sent, socks, _Socket.send, data, _SEND_FLAGS)
                if sent[-1] == size and not self.files:
                    return True
            while socks and (done := sent[-1]) < size:
                _transfer(sent, socks, _Socket.send, self._rest(done), _SEND_FLAGS)
            while socks and (done := (sent[-1] - size) * _FILES_PER_BATCH) < len(self.files):
                _send_files(socks, self.files[done : done + _FILES_PER_BATCH], sent)
        except BlockingIOError as error:
            if _is_interrupt(error):
                raise
            return False
        return bool(socks)

    def _rest(self, done: int) -> ReadableBuffer:
        if self.size <= 1 << 16:
            return b"".join(self.parts).ljust(self.size)[done:]
        index = bisect.bisect_right(self._ends, done)
        return memoryview(self.parts[index])[done - self._ends[index] :][:_LARGEST_TRANSFER]

    def share_with(self, other: _Message) -> None:
        """Use `other`'s parts in place of ours where they are equal, so that ours are freed."""
        for index, part in enumerate(other.parts[: len(self.parts)]):
            if part == self.parts[index]:
                self.parts[index] = part

    def is_half_sent(self, sent: list[int]) -> bool:
        return 0 < sent[-1] < self.size + -(-len(self.files) // _FILES_PER_BATCH)


def _pack_plain(obj: object) -> tuple[bytes, int] | None:
    """Return a pickle of `obj` and its flags, or None if it is not plain."""
    if type(obj) in _SCALARS:
        return pickle.dumps(obj, 5), 0
    try:
        pickler = _PlainPickler.spare.pop()
    except IndexError:
        pickler = _PlainPickler()
    try:
        packed = pickler.pack(obj), pickler.flags
    except (_NotPlain, RecursionError, pickle.PicklingError):
        packed = None
    _PlainPickler.spare.append(pickler)
    return packed


def _encode_plain(
    obj: object, kind: int = _DATA, number: int = 0, flags: int = 0
) -> _Message | None:
    """Copy `obj` into a message, or return None if it is not plain."""
    if (packed := _pack_plain(obj)) is None:
        return None
    data, needs = packed
    return _Message(kind, number, [data], (), flags | needs)


def _encode(obj: object, packer: _Packer, kind: int = _DATA, number: int = 0) -> _Message:
    """Copy `obj` into a message."""
    parts = packer.pack(obj)
    if packer.buffered_bytes:
        # Padding fills the socket, so that a fast sender cannot put all memory in flight.
        parts.append(bytes(min(packer.buffered_bytes >> 12, 48 << 10)))
    return _Message(kind, number, parts, packer.files, packer.flags)


class _Frame(_Load):
    """A frame as far as it has arrived. Its header is readable without unpickling."""

    kind = flags = file_count = end = 0  # From the header, once that is in.
    is_refused = False  # It is a request whose notices have failed.
    attachments: _Attachments | None = None
    _whole: bytearray | None = None  # For a frame that is longer than the smallest.

    def __init__(self, smallest: int) -> None:
        self._start, self.received = bytearray(smallest), [0]

    def fill(self, socks: Sequence[_Socket]) -> bool:
        """Read what has come of the header and the payload, and tell whether they are whole."""
        try:
            if not self.end:
                if not self.received[-1]:  # Most frames are in after this.
                    _transfer(self.received, socks, _Socket.recv_into, self._start, 0)
                if self.received[-1] < len(self._start):
                    self._fill(socks, self._start, len(self._start))
                header = _HEADER.unpack_from(self._start)
                self.kind, self.flags, self.file_count, self.number, self.end = header
            if self.received[-1] < self.end:
                whole = self._whole or vars(self).setdefault("_whole", self._make_room())
                self._fill(socks, whole, self.end)
        except BlockingIOError as error:
            if _is_interrupt(error):
                raise
            return False
        return True

    def _make_room(self) -> bytearray:
        try:
            whole = bytearray(self.end)
        except MemoryError:  # The frame passes through a small buffer, and then fails to load.
            return bytearray(min(self.end - 1, 1 << 18))
        whole[: len(self._start)] = self._start
        return whole

    def _fill(self, socks: Sequence[_Socket], buffer: bytearray, end: int) -> None:
        while (done := self.received[-1]) < end:
            room: Any = buffer
            if done:
                room = memoryview(buffer)[done if len(buffer) == end else 0 :]
                room = room[: min(end - done, _LARGEST_TRANSFER)]
            _transfer(self.received, socks, _Socket.recv_into, room, 0)
            if self.received[-1] == done:
                raise ConnectionResetError

    def payload(self) -> memoryview:
        data = self._whole or self._start
        if len(data) < self.end:
            raise MemoryError(f"a message of {self.end:,} bytes does not fit in memory")
        return memoryview(data)[_HEADER.size : self.end]

    def load(self, data: Any, mode: _Mode = "plain", loads: Any = pickle.loads) -> Any:
        """Unpickle the payload, or a pickle inside it that its sender's packer has made."""
        if not self.flags & _NEEDS_CODE:
            return loads(data)
        outer, self.mode = _loading.message, mode
        try:
            _loading.message = self
            if self.attachments is not None:
                self.attachments.open(self.file_count)
            return loads(data)
        except TypeError as error:
            if not self.unfinished or _is_interrupt(error):
                raise
            raise _cannot_rebuild(self.unfinished[-1].__qualname__, error) from error
        finally:
            _loading.message = outer

    def decode(self, mode: _Mode = "plain") -> Any:
        """Return the payload's object. If the frame has descriptors, this works only once."""
        if self.end <= len(self._start) and not self.flags & _NEEDS_CODE:
            return pickle.loads(self._start[_HEADER.size :])
        try:
            return self.load(self.payload(), mode)
        finally:
            if self.attachments is not None:
                self.attachments.close()

    def take_payload(self) -> bytes:
        data, self._whole = bytes(self.payload()), None
        return data

    def close(self) -> None:
        """Let go of all but the header."""
        self._whole = None
        if self.attachments is not None:
            self.attachments.close()


class _Wire(_Attachable):
    """Frames over one socket. Any thread may send, and one at a time may read."""

    find_cause: Callable[[], BaseException | None] | None = None  # Tells why the peer is gone.

    def __init__(self, sock: _Socket, smallest: int = _SMALLEST_OTHER) -> None:
        self.sock, self._smallest, self._is_closing = sock, smallest, False
        self.incoming = _Frame(smallest)
        self.buffers, self._mapped, self.reserve = _BufferPool(), _MappedBuffers(), _Reserve.get()
        self._after_fork()
        _forks.call(self, "_after_fork")

    def _after_fork(self) -> None:
        self._send_lock = _SendTurn.thread_lock(self.sock)
        self.waiting: set[int] = set()  # The threads that are blocked on the socket.
        self._mapped.clear()

    @property
    def closed(self) -> bool:
        return self._is_closing or self.sock.fileno() < 0

    def has_begun(self) -> bool:
        """Tell whether some of the next frame has been read."""
        return self.incoming.received[-1] > 0

    def read(self) -> _Frame | None:
        """Read what has come of one frame. Once it is whole, return it; it stays until `take`."""
        frame = self.incoming
        if not frame.fill((self.sock,)):
            return None
        if not frame.file_count:
            return frame
        frame.attachments = frame.attachments or _Attachments(self._mapped, self.reserve)
        with _Ignoring(BlockingIOError):
            frame.attachments.receive(self.sock, frame.file_count)
            return frame
        return None

    def take(self) -> _Frame:
        frame, self.incoming = self.incoming, _Frame(self._smallest)
        return frame

    def await_frame(self, deadline: float = _NEVER) -> _Frame:
        """Block until a frame is whole, and return it. It stays until `take`."""
        try:
            while not (frame := self.read()):
                if not self._wait(deadline):
                    raise TimeoutError("no whole message arrived in time")
        except OSError as error:
            self._explain(error)
            raise
        return frame

    def poll(self, deadline: float) -> bool:
        return self.has_begun() or self._wait(deadline)

    def send(self, message: _Message, *, in_turn: bool = False) -> None:
        """Block until the message is out. An interrupt half-way closes the wire.

        `in_turn` is for a wire on which other processes may send too.
        """
        sent = [0]
        if self._send_lock._is_owned():
            raise RuntimeError("a signal handler or finalizer cannot send in the middle of a send")
        with self._send_lock:
            try:
                if in_turn:
                    self.check_open()
                    _SendTurn.take(self.sock, functools.partial(self._send_all, message, sent))
                else:
                    self._send_all(message, sent)
            except BaseException as error:
                self._explain(error)
                raise

    def _send_all(self, message: _Message, sent: list[int]) -> None:
        """Send a message, or close the wire if an error leaves it half-sent."""
        try:
            if not message.write((self.sock,), sent):
                self._send_rest(message, sent)
        except BaseException as error:
            is_peer_gone = isinstance(error, ConnectionError) and not _is_interrupt(error)
            if message.is_half_sent(sent) and not is_peer_gone:
                self.sock.hang_up()  # The peer must not wait for the rest.
                self.close()
            raise

    def _send_rest(self, message: _Message, sent: list[int]) -> None:
        while not message.write((self.sock,), sent):
            self._wait(_NEVER, write=True)

    def _wait(self, deadline: float, *, write: bool = False) -> bool:
        me = threading.get_ident()
        try:
            self.waiting.add(me)
            self.check_open()  # `close` may just have found nobody to wake.
            return self.sock.wait(deadline, write=write)
        finally:
            self.waiting.discard(me)

    def check_open(self) -> None:
        if self.closed:
            raise OSError(errno.EBADF, "this connection is closed") from None

    def _explain(self, error: BaseException) -> None:
        """Raise a clearer error if one end or the other is closed."""
        if isinstance(error, OSError) and not _is_interrupt(error):
            self.check_open()
            if isinstance(error, ConnectionError):
                cause = self.find_cause() if self.find_cause else None
                raise ProcConnectionDied("the other end of the connection is gone") from cause

    def close(self) -> None:
        self._is_closing = True  # First, or a thread that we wake would blame the other end.
        if self.waiting:  # Closing alone would leave those threads asleep.
            self.sock.hang_up()
        self.sock.close()
        self.buffers.close()
        self.incoming = _Frame(self._smallest)
        self._mapped, self.reserve = _MappedBuffers(), _Reserve()

    def _reduce_in_message(self, pickler: _MessagePickler) -> Any:
        if self.closed or self.has_begun():
            raise ValueError("this connection is closed, or half-way through a message")
        keeper = pickler.packer.sent if pickler.packer.for_many else None
        return _rebuild_wire, (_lend_socket(self.sock, pickler.attach, keeper), self._smallest)


def _rebuild_wire(ticket: Any, smallest: int) -> _Wire:
    """Make a wire from the ticket that `_lend_socket` has given."""
    return _Wire(_claim_socket(ticket, _attached), smallest)


class Connection(_Attachable):
    """One end of a `Pipe`: whole messages of any size, in order.

    Any thread or process may send, and one at a time may receive. It works with `selectors`, and
    can itself be sent to a child. Once the other end is gone and its messages are read,
    ProcConnectionDied is raised. A message that fails to pickle or unpickle leaves the connection
    usable, but an interrupt while `recv` unpickles loses that message.

    Off Linux, two processes that begin to send in the same microseconds can mix their messages. On
    Windows, any overlap raises ProcConnectionDied. There it is a loopback socket that also carries
    the arrays; one inside a message can be received only while its sender lives, and holds a thread
    there until then.
    """

    def __init__(self, wire: Wire, readable: bool = True, writable: bool = True) -> None:
        self._wire, self._readable, self._writable = wire, readable, writable

    def send(self, obj: object) -> None:
        """Send a copy of `obj`. Blocks while the socket is full; an interrupted send closes it."""
        wire = self._for_writing()
        wire.send(_encode_plain(obj) or _encode(obj, _Packer(wire.buffers)), in_turn=True)

    def send_bytes(self, buffer: ReadableBuffer, offset: int = 0, size: int | None = None) -> None:
        """Send a contiguous buffer's bytes as one message: from `offset` on, and `size` or all."""
        wire, data = self._for_writing(), _bytes_from(buffer, offset)
        if size is not None and not 0 <= size <= len(data):
            raise ValueError(f"size must be from 0 to {len(data)}, not {size}")
        wire.send(_Message(_DATA, 0, [data[:size]]), in_turn=True)

    def recv(self, timeout: float | None = None) -> Any:
        """Return the next object. After `timeout` seconds, raise TimeoutError and lose nothing."""
        self._for_reading().await_frame(_deadline(timeout))
        return self._wire.take().decode()

    def recv_bytes(self, timeout: float | None = None) -> bytes:
        """Return the next message's bytes, with the timeout of `recv`."""
        return bytes(self._next_payload(timeout))

    def recv_bytes_into(self, buffer: WriteableBuffer, offset: int = 0) -> int:
        """Copy the next message's bytes into `buffer` at `offset`, and return their number.

        If they do not fit, raise `multiprocessing.BufferTooShort`, with the bytes as its argument.
        """
        room = _bytes_from(buffer, offset)
        if room.readonly:
            raise TypeError("the buffer is read-only")
        data = self._next_payload(None)
        if len(data) > len(room):
            raise _rebuild_import("multiprocessing").BufferTooShort(bytes(data))
        room[: len(data)] = data
        return len(data)

    def poll(self, timeout: float | None = 0.0) -> bool:
        """Wait up to `timeout` seconds; tell whether a message has begun or the peer is gone."""
        self._wire.check_open()
        return self._for_reading().poll(_deadline(timeout))

    def fileno(self) -> int:
        """Return the socket's descriptor. Raises OSError after `close()`, as all methods do."""
        self._wire.check_open()
        return self._wire.sock.fileno()

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._wire.closed

    @property
    def readable(self) -> bool:
        """Whether this end may receive."""
        return self._readable

    @property
    def writable(self) -> bool:
        """Whether this end may send."""
        return self._writable

    def close(self) -> None:
        """Close this end and release its spare memory. Arrays that it delivered stay valid."""
        self._wire.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Connection {'closed' if self.closed else f'fd={self.fileno()}'}>"

    def _for_reading(self) -> _Wire:
        if not self._readable:
            raise OSError("this connection is write-only")
        return self._wire

    def _for_writing(self) -> _Wire:
        if not self._writable:
            raise OSError("this connection is read-only")
        return self._wire

    def _next_payload(self, timeout: float | None) -> memoryview:
        if self._for_reading().await_frame(_deadline(timeout)).file_count:
            raise ValueError("the next message holds more than bytes; read it with recv()")
        return self._wire.take().payload()

    def _reduce_in_message(self, pickler: _MessagePickler) -> Any:
        return Connection, (self._wire, self._readable, self._writable)


def _bytes_from(buffer: Any, offset: int) -> memoryview:
    is_array = hasattr(buffer, "__array_interface__") and buffer.flags.forc
    data = _raw_bytes(buffer) if is_array else pickle.PickleBuffer(buffer).raw()
    if not 0 <= offset <= len(data):
        raise ValueError(f"offset must be from 0 to {len(data)}, not {offset}")
    return data[offset:]


def Pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    """Return the two ends of a new connection. Without `duplex`, only the second may send."""
    first, second = (_Wire(sock, _SMALLEST_DATA) for sock in _socket_pair())
    return Connection(first, writable=bool(duplex)), Connection(second, readable=bool(duplex))


# ==== Locks =======================================================================================
#
# Threads wait in a `_Line`, in order of arrival. For a shared lock, a thread whose turn has come
# then waits in a second line, between processes, which is made of byte locks in a file.
#
# An interrupt must never leave a lock held. Taking one is Python code that undoes itself on an
# exception. Releasing one has no such second chance, so it is a list of C functions that is put
# together while the lock is taken, and that `__exit__` runs without entering Python.


class _Holder(io.IOBase):
    """One thread's hold on one side of a lock. `close()` undoes the thread's last `acquire`.

    The base class is there for its `__exit__`: a C function that ignores its arguments and calls
    `close`.
    """

    closed = True  # Or else the base would call `close` when the holder is dropped.

    def __init__(self, line: _Line, write: bool) -> None:
        self.is_writer, self.number = write, next(line.numbers)
        # The steps that undo each `acquire` so far, above those for a release too many.
        self.undo: list[Iterable[Callable[[], object]]] = [[self._refuse]]
        vars(self)["close"] = _uninterrupted(map(list.pop, itertools.repeat(self.undo)))
        self.waiters = _Waiters()  # Those who wait for it to leave the line.
        wake_waiters = _uninterrupted(map(set.copy, itertools.repeat(self.waiters)))
        self.leave: list[Any] = [functools.partial(line.pop, self, None), wake_waiters]

    def _refuse(self) -> NoReturn:
        self.undo.append([self._refuse])
        side = "write" if self.is_writer else "read"
        raise RuntimeError(f"this thread does not hold the {side} lock")


class _OwnHolder(threading.local):
    """The current thread's holder for one side, and its holder for the other."""

    def __init__(self, line: _Line, write: bool) -> None:
        made = _Holder(line, write=False), _Holder(line, write=True)
        pair = vars(line.pairs).setdefault("holders", made)
        self.holders: tuple[_Holder, _Holder] = pair[write], pair[not write]
        self.exit: Callable[..., None] = pair[write].__exit__


class _Line(dict[_Holder, None]):
    """Those who hold or await one lock, in order of arrival.

    A writer goes when it is first, and a reader when no writer is ahead of it, so nobody starves.
    """

    def __init__(self) -> None:
        self.numbers = itertools.count(1)  # For the holders.
        self.inner_readers: dict[_Holder, None] = {}  # They began inside their own write lock.
        self.pairs = threading.local()  # Each thread's two holders.
        self.sides = _OwnHolder(self, False), _OwnHolder(self, True)

    def await_turn(self, holder: _Holder, deadline: float) -> bool:
        """Wait for the nearest rival each time, so that a release wakes only whom it may admit."""
        while rival := self._nearest_rival(holder):
            if not rival.waiters.wait(lambda: self._nearest_rival(holder) is not rival, deadline):
                return False
        return True

    def _nearest_rival(self, holder: _Holder) -> _Holder | None:
        line = list(self.copy())  # Without the GIL, `list` is one step only for an exact dict.
        for other in reversed(line[: line.index(holder)]):
            if holder.is_writer or other.is_writer:
                return other
        return next(iter(self.inner_readers.copy()), None) if holder.is_writer else None


class _ExitProperty(property):
    """Gives `with` a C function. ExitStack takes `__exit__` from the class, and calls this."""

    def __call__(self, side: _Side, *_: object) -> None:
        side.release()


@_shown_as("LockSide")
class _Side:
    """The read or write side of a lock. Use it in `with`, or call `acquire` and `release`."""

    __slots__ = ("_line", "_own", "_write")
    _is_shared = False

    def __init__(self, line: _Line, write: bool) -> None:
        self._line, self._own, self._write = line, line.sides[write], write

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        """Take the lock, or return False if that would block, or takes over `timeout` seconds."""
        if timeout != -1 and not (blocking and timeout >= 0):
            raise ValueError("timeout must be -1, or else not negative and with blocking=True")
        line = self._line
        holder, other = self._own.holders
        depth = len(holder.undo)
        try:
            if depth > 1:
                holder.undo.append(())
            elif len(other.undo) > 1:
                self._enter_inside(line, holder)
            else:
                holder.undo.append(holder.leave)
                line[holder] = None
                if len(line) > 1 or line.inner_readers or self._is_shared:
                    patience = _NEVER if timeout == -1 else timeout
                    if not self._await(line, holder, _deadline(patience if blocking else 0)):
                        holder.close()
                        return False
        except BaseException:
            if len(holder.undo) > depth:
                holder.close()
            raise
        return True

    def release(self) -> None:
        """Undo one `acquire`. Raises RuntimeError if this thread does not hold the lock."""
        self._own.exit()

    __enter__ = acquire
    __exit__: Any = _ExitProperty(operator.attrgetter("_own.exit"))

    def _enter_inside(self, line: _Line, holder: _Holder) -> None:
        """Enter while this thread holds the other side."""
        if holder.is_writer:
            raise RuntimeError("cannot take the write lock inside the read lock: it would hang")
        leave = _uninterrupted([holder.leave])
        holder.undo.append([functools.partial(line.inner_readers.pop, holder, None), leave])
        line.inner_readers[holder] = None

    def _await(self, line: _Line, holder: _Holder, deadline: float) -> bool:
        return line.await_turn(holder, deadline)

    def __reduce__(self) -> Any:
        raise pickle.PicklingError("a ReadWriteLock is for threads; use a SharedReadWriteLock")

    def __repr__(self) -> str:
        return f"<{'write' if self._write else 'read'} lock, threads in line: {len(self._line)}>"


@_shown_as("SharedLockSide")
class _SharedSide(_Side):
    """A side of one of a segment's locks. Each of these has a region of the segment's file.

    To get in line, we lock the byte of a ticket that is drawn from the clock, and then wait for
    the bytes before it. A writer takes them all, and keeps them. A reader only waits until the
    tickets are free of writers, and then moves to a byte of its own below all tickets, since the
    threads of a process would release each other's ranges. Byte 0 is for reading inside writing.
    """

    __slots__ = ("_segment", "_start")
    _is_shared = True
    _REGION, _FIRST_TICKET = 1 << 43, 1 << 32  # That is 18 years of tickets.
    # By the segment's locks, which a fork makes anew: it starts with none held.
    _lines: weakref.WeakKeyDictionary[_ByteLocks, _SharedLines] = weakref.WeakKeyDictionary()

    def __init__(self, segment: _Segment, index: int, write: bool) -> None:
        self._segment, self._start, self._write = segment, index * self._REGION, write

    @property
    def _line(self) -> Any:  # type: ignore[override]
        lines = self._lines.get(self._segment.locks)
        if lines is None:
            made = _forks.call(_SharedLines(), "_after_fork")
            lines = self._lines.setdefault(self._segment.locks, made)
        if self._start not in lines.by_start:
            lines.by_start.setdefault(self._start, _Line())  # Another thread may have been quicker.
        return lines.by_start[self._start]

    @property
    def _own(self) -> Any:  # type: ignore[override]
        return self._line.sides[self._write]

    def _use_file(self, holder: _Holder) -> list[Any]:
        """Return the steps that undo this `acquire`. Those for the file go in front of them."""
        leave_file = functools.partial(_ByteLocks.users.pop, holder, None)
        steps: list[Any] = [leave_file, _uninterrupted(holder.undo[-1:])]
        holder.undo[-1] = steps
        self._segment.locks.enter(holder, self._segment)
        return steps

    def _enter_inside(self, line: _Line, holder: _Holder) -> None:
        super()._enter_inside(line, holder)
        locks = self._segment.locks
        self._use_file(holder).insert(0, locks.step("free", self._start))
        locks.take("shared", self._start, 1, _NEVER)

    def _await(self, line: _Line, holder: _Holder, deadline: float) -> bool:
        """Wait for the other threads of this process, and then for the other processes."""
        if (len(line) > 1 or line.inner_readers) and not line.await_turn(holder, deadline):
            return False
        undo = self._use_file(holder)
        if holder.is_writer:
            return self._await_as_writer(undo, deadline)
        return self._await_as_reader(undo, self._start + holder.number, deadline)

    def _await_as_writer(self, undo: list[Any], deadline: float) -> bool:
        locks = self._segment.locks
        undo.insert(0, locks.step("free", self._start + 1, self._REGION - 1))
        for ticket in map(self._ticket, itertools.count()):
            if locks.take("exclusive", self._start + ticket, 1, deadline=0):
                break
        return locks.take("exclusive", self._start, ticket, deadline, free=1)

    def _await_as_reader(self, undo: list[Any], own_byte: int, deadline: float) -> bool:
        locks, first_ticket = self._segment.locks, self._start + self._FIRST_TICKET
        undo.insert(0, locks.step("free", own_byte))
        undo.insert(0, _do_nothing)
        for ticket in map(self._ticket, itertools.count()):
            free_ticket = undo[0] = locks.step("free", self._start + ticket)
            if locks.take("shared", self._start + ticket, 1, deadline=0):
                break
        ahead = ticket - self._FIRST_TICKET
        if not locks.take("shared", first_ticket, ahead, deadline, free=ahead):
            return False
        if not locks.take("shared", own_byte, 1, deadline):
            return False
        free_ticket()
        del undo[0]
        return True

    def _ticket(self, attempt: int) -> int:
        """Return a ticket to try. Somebody else may have it, or a later one and all before it."""
        now = (time.monotonic_ns() >> 16) + (1 << attempt) - 1
        return self._FIRST_TICKET + 1 + now % (self._REGION - self._FIRST_TICKET - 1)

    def __reduce__(self) -> Any:
        return _SharedSide, (self._segment, self._start // self._REGION, self._write)


class _SharedLines:
    """This process's lines for the locks of one segment."""

    def __init__(self) -> None:
        self.by_start: dict[int, _Line] = {}

    def _after_fork(self) -> None:
        # A `with` that began before the fork must not release through a descriptor that is closed.
        for line in self.by_start.values():
            for holder in getattr(line.pairs, "holders", ()):
                del holder.undo[1:]
        _ByteLocks.users.clear()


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
#
# A store is one segment: the place of its table of contents, then each array behind a flag, then
# that table. So the segment alone is enough to open it, in a child or through `attach`.


class _Slot:
    """One array of a store, with its lock and the flag that is up while it is being stored."""

    def __init__(self, segment: _Segment, index: int, name: str, layout: tuple[Any, ...]) -> None:
        shape, self.dtype, stored_dtype, offset = layout  # Reads return the first dtype.
        self.index, self.name = index, name
        self.stored = segment.view(shape, stored_dtype, offset + _ALIGNMENT)
        self.torn = segment.view(1, "u1", offset).data
        self.readlock = _SharedSide(segment, index, write=False)
        self.writelock = _SharedSide(segment, index, write=True)

    def accept(self, value: ArrayLike) -> _Array:
        """Return `value` as an array, or raise if it has the wrong shape or kind."""
        import numpy

        array = _unmasked(value, repr(self.name))
        if array.shape != self.stored.shape:
            raise ValueError(f"{self.name!r} has shape {self.stored.shape}, not {array.shape}")
        are_integers = array.dtype.kind in "iu" and self.dtype.kind in "iu"
        if not (are_integers or numpy.can_cast(array.dtype, self.dtype, "same_kind")):
            raise TypeError(f"{self.name!r} has dtype {self.dtype}, and cannot hold {array.dtype}")
        return array

    def convert(self, array: _Array, dtype: Any) -> _Array:
        """Return `array` in `dtype`, or raise if a value would lose more than precision."""
        import numpy

        if array.dtype == dtype or not array.size:
            return array.astype(dtype, copy=False)
        for given, name in zip(array.dtype.names or (), dtype.names or (), strict=False):
            self.convert(array[given], dtype[name].base)
        if dtype.kind in "iu" and array.dtype.kind in "iuf":
            limits = numpy.iinfo(dtype)  # A fraction beyond them is cut off.
            if not limits.min - 1 < array.min().item() <= array.max().item() < limits.max + 1:
                raise self._out_of_range(dtype)
        with numpy.errstate(over="ignore"):
            converted = array.astype(dtype)
        if dtype.kind in "fc" and numpy.isinf(converted).sum() > numpy.isinf(array).sum():
            raise self._out_of_range(dtype)
        if dtype.kind in "SU" and (converted != array.astype(dtype.kind)).any():
            raise ValueError(f"a value of {self.name!r} is too long for {dtype}")
        if dtype.kind in "mM" and not numpy.array_equal(converted, array, equal_nan=True):
            raise ValueError(f"a value of {self.name!r} is too fine for {dtype}")
        return converted

    def _out_of_range(self, dtype: object) -> ValueError:
        return ValueError(f"a value of {self.name!r} is out of the range of {dtype}")

    def prepare(self, value: ArrayLike) -> _Array:
        """Return `value` in the stored type, so that storing it cannot fail."""
        array = self.accept(value)
        if self.dtype != self.stored.dtype:
            self.convert(array, self.dtype)  # It must fit the type that reads return too.
        return self.convert(array, self.stored.dtype)

    def load(self, copy: bool = True) -> _Array:
        if self.torn[0]:
            raise RuntimeError(f"a process died while storing {self.name!r}; write it again")
        return self.stored.astype(self.dtype, copy=copy)

    def plus(self, delta: _Array) -> _Array:
        """Return a new array with the sums."""
        import numpy

        old = self.load(copy=False)
        if old.dtype.kind not in "iu":
            try:
                with numpy.errstate(over="raise"):
                    return numpy.asarray(old + delta)
            except FloatingPointError:
                raise self._out_of_range(old.dtype) from None
        # Integers wrap round in silence, but then they are far from the sum of their floats.
        total: _Array = numpy.add(old, delta.astype(old.dtype), out=numpy.empty_like(old))
        error = numpy.abs(old.astype(float) + delta.astype(float) - total.astype(float))
        if (error >= 2.0 ** (8 * old.itemsize - 1)).any():
            raise self._out_of_range(old.dtype)
        return total


def _store_all(values: dict[_Slot, _Array]) -> None:
    """Store prepared values. It is one C call, so only death can stop it half-way."""
    steps = [functools.partial(slot.torn.__setitem__, 0, True) for slot in values]
    steps += [functools.partial(slot.stored.__setitem__, ..., values[slot]) for slot in values]
    steps += [functools.partial(slot.torn.__setitem__, 0, False) for slot in values]
    _uninterrupted([steps])()


def _holding(slots: Iterable[_Slot], action: Callable[[], T], *, write: bool) -> T:
    """Return `action()` under the locks of all the slots. Their fixed order prevents deadlocks."""
    ordered = sorted(slots, key=operator.attrgetter("index"))
    sides = [slot.writelock if write else slot.readlock for slot in ordered]
    holders = [side._own.holders[0] for side in sides]
    depths = [len(holder.undo) for holder in holders]

    def release() -> None:  # It may be repeated, and so mends an interrupted call of itself.
        for holder, depth in zip(reversed(holders), reversed(depths), strict=True):
            if len(holder.undo) > depth:
                holder.close()

    try:
        all(map(_Side.acquire, sides))
        result = action()
        release()
    except BaseException:
        release()
        raise
    return result


class SharedArrays:
    """Named arrays in shared memory, each under its own lock. Pass it to children as an argument.

    Each call is atomic over the arrays that it names, and calls on different arrays run in
    parallel. A wrong name (KeyError), dtype (TypeError) or shape (ValueError) raises before
    anything changes, and so does a value that would lose its meaning (ValueError): a masked item, a
    string that is too long, a number that does not fit. `store_dtype` sets the stored type, and
    reads convert back; a floating type applies to floating arrays only. An array whose writer died
    while storing it raises RuntimeError until it is written again.
    """

    def __init__(self, arrays: Mapping[str, ArrayLike], store_dtype: DTypeLike | None = None):
        import numpy

        values = {name: _unmasked(value, repr(name)) for name, value in arrays.items()}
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
        for name, slot in self._slots.items():
            slot.stored[...] = slot.prepare(values[name])

    def __getstate__(self) -> Any:
        return self._segment, self._key

    def __setstate__(self, state: Any) -> None:
        segment: _Segment = state[0]
        self._segment, self._key = segment, str(state[1])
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
        slots = list(map(self._slot, names))
        return _holding(set(slots), lambda: {slot.name: slot.load() for slot in slots}, write=False)

    def write(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Replace the given arrays."""
        values = {slot: slot.prepare(arrays[slot.name]) for slot in map(self._slot, arrays)}
        _holding(values, functools.partial(_store_all, values), write=True)

    def add(self, deltas: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Add to the given arrays, and return the sums."""
        return self._change(deltas, _Slot.plus)

    def update(
        self, arrays: Mapping[str, ArrayLike], func: Callable[[Any, Any], ArrayLike]
    ) -> dict[str, NDArray[Any]]:
        """Store and return `func(new, old)` for each array. If `func` fails, all stay as they were.

        `func` runs under the locks of these arrays.
        """

        def combine(slot: _Slot, new: _Array) -> _Array:
            if new.dtype.kind in "iu" and slot.dtype.kind in "iu":  # Mixed signs give floats.
                new = slot.convert(new, slot.dtype)
            return slot.accept(func(new, slot.load())).copy()

        return self._change(arrays, combine)

    def _change(self, arrays: Mapping[str, ArrayLike], combine: Any) -> dict[str, NDArray[Any]]:
        """Store `combine(slot, array)` for each array. It must return a new one."""
        given = {slot: slot.accept(arrays[slot.name]) for slot in map(self._slot, arrays)}

        def change() -> dict[_Slot, _Array]:
            values = {slot: slot.prepare(combine(slot, given[slot])) for slot in given}
            _store_all(values)
            return values

        values = _holding(given, change, write=True)
        return {slot.name: values[slot].astype(slot.dtype, copy=False) for slot in values}

    def _slot(self, name: str) -> _Slot:
        if name not in self._slots:
            raise KeyError(f"this store has no array named {name!r}")
        return self._slots[name]

    def __repr__(self) -> str:
        return f"<SharedArrays of {len(self._slots)} arrays, key={self._key!r}>"


# ==== The plain loop's answer =====================================================================
#
# A child imports the user's modules afresh, and lives on while the parent changes things. This
# section makes up for both, by four rules:
#
# 1. Globals. A task sees the globals that its code names, in the script or the user's own modules,
#    as they were when it was sent. Own modules are those outside the standard library and
#    site-packages, and the package that made the handle. What a worker has changed stays, until the
#    parent changes that same name or key. A value over `_LARGE_VALUE` is compared in full only at
#    its first use and when a map starts; in between, only rebinding or resizing it is noticed.
# 2. Code. Workers run the code that the parent runs. A function is one more value under rule 1.
# 3. Random numbers. A generator that a task's code names gives each task a stream of its own. Any
#    other is an exact copy, and two tasks that draw from the same copy is an error.
# 4. Surroundings. A task runs with its sender's folder, environment, and the like.
#
# An example. `lib.step` reads `cfg["lr"]`, and the parent runs:
#
#     lib.cfg["lr"] = 10
#     pool.submit(lib.step, 1)
#
# a. The pickler sends `lib.step` by name, and notes that it has met it. `_Mentions` turns that into
#    the "place" (lib, "step"): a namespace and a name in it.
# b. The pool's `_Follower` has a `_Variable` for each place: a description of its value, and the
#    places that the value names in turn, here (lib, "cfg"). All of them together are the `_Reach`.
# c. Each description is a `_Notice`, a pickled call of `_adopt_variable`. In "Process",
#    `_Briefing.news` picks those that the worker lacks, and they go ahead of the request.
# d. Before the task runs, `_Mirror.catch_up` makes those calls in the worker. `_Update.apply`
#    compares each description with the last one, at first with the worker's own import, and applies
#    the difference: it sets `cfg["lr"]`, and nothing else.
# e. The next `submit` asks the reach's `_Watch`, finds no change, and sends the request alone.
#
# The script's own globals need none of this, since they travel inside each request. The exception
# is those that an initializer or a factory has used: they stay in the child, and so are followed.

_numbers = itertools.count(1)  # For requests, notices and tokens.


class _Notice:
    """A frame that each child gets once, before a request that needs it.

    It replaces the last notice for the same `subject`, which a later request may need again.
    """

    keeps: object = None  # What the child may ask for when it reads the notice.

    def __init__(self, subject: object, message: _Message) -> None:
        self.subject, self.message, self.serial = subject, message, next(_numbers)


# ---- Surroundings
#
# Each row of `_SURROUNDINGS` reads some settings of one module as a dict, and writes one of them.


def _read_process(_os: object) -> dict[str, Any]:
    locale = _locale.setlocale(_locale.LC_ALL)
    return {"folder": _working_folder(), "umask": _read_umask(), "locale": locale}


def _read_umask(known: list[int] = [0o077]) -> int:  # noqa: B006
    """The only way to read it is to set it. Setting the last known one is mostly no change."""
    mask = os.umask(known[0])
    if mask != known[0]:
        os.umask(mask)
        known[0] = mask
    return mask


def _write_process(_os: object, key: str, _old: object, value: Any) -> None:
    if key == "umask":
        os.umask(value)
    elif key == "locale":
        _locale.setlocale(_locale.LC_ALL, value)
    elif value and (_mirror.has_begun or os.path.isdir(value)):
        os.chdir(value)  # A pool's workers can still start once its first folder is gone.


def _read_environment(_os: object) -> dict[Any, Any]:
    return dict(getattr(os.environ, "_data", os.environ))  # Decoding it would take 40 µs.


def _write_environment(_os: object, key: Any, _old: object, value: Any) -> None:
    name = os.fsdecode(key)
    if name in _mirror.pinned:
        return
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = os.fsdecode(value)


def _warning_filters() -> list[Any]:
    module = sys.modules.get("warnings") or sys.modules["_warnings"]
    # Since 3.14, `catch_warnings` may keep them in a context variable, with no public way there.
    return module._get_filters() if hasattr(module, "_get_filters") else module.filters  # type: ignore[no-any-return]


def _read_filters(_warnings: object) -> dict[str, Any]:
    return {"filters": _filter_texts(*_warning_filters())}


@functools.lru_cache(maxsize=1)
def _filter_texts(*filters: Any) -> tuple[Any, ...]:
    """Describe warning filters so that a child need import nothing in order to have them."""

    def text(pattern: Any) -> Any:
        return (pattern.pattern, pattern.flags) if hasattr(pattern, "pattern") else pattern

    return tuple(
        (action, text(message), (category.__module__, category.__qualname__), text(module), line)
        for action, message, category, module, line in filters
    )


def _write_filters(_warnings: object, _key: str, old: Any, new: Any) -> None:
    """Take the parent's filters. Our own go behind its new ones, and ahead of its older ones."""
    import warnings

    filters = _warning_filters()
    present = dict(zip(_filter_texts(*filters), filters, strict=True))
    own = [text for text in present if text not in old and text not in new]
    older = len(list(itertools.takewhile(bool, map(operator.eq, old[::-1], new[::-1]))))
    texts = [*new[: len(new) - older], *own, *new[len(new) - older :]]
    warnings.resetwarnings()  # This also forgets which warnings have been shown.
    filters += [present.get(text) or _lazy_filter(*text) for text in texts]


def _lazy_filter(action: str, message: Any, category: Any, module: Any, line: int) -> Any:
    home, name = category
    kind = getattr(sys.modules.get(home), name, None) if home == "builtins" else None
    kind = kind or _CategoryByName(name, (Warning,), {"__module__": home, "__qualname__": name})
    patterns = [_LazyPattern(*text) if type(text) is tuple else text for text in (message, module)]
    return action, patterns[0], kind, patterns[1], line


class _CategoryByName(type):
    """The type of a warning's category that stands for the class of the same full name."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _full_name(cls) in map(_full_name, other.__mro__)


class _LazyPattern:
    """A regular expression that imports `re` only if a warning comes."""

    def __init__(self, pattern: str, flags: int) -> None:
        self.pattern, self.flags = pattern, flags

    def match(self, text: str) -> object:
        return _rebuild_import("re").match(self.pattern, text, self.flags)


_DECIMAL_DEFAULTS = dict(
    prec=28,
    rounding="ROUND_HALF_EVEN",
    Emin=-999999,
    Emax=999999,
    capitals=1,
    clamp=0,
    traps={"InvalidOperation", "DivisionByZero", "Overflow"},
)


def _read_decimal(decimal: Any) -> dict[str, Any]:
    context = decimal.getcontext()
    settings = {key: getattr(context, key) for key in _DECIMAL_DEFAULTS}
    settings["traps"] = {kind.__name__ for kind, is_on in context.traps.copy().items() if is_on}
    return settings


def _write_decimal(decimal: Any, key: str, _old: object, value: Any) -> None:
    context = decimal.getcontext()
    if key == "traps":
        value = {kind: kind.__name__ in value for kind in context.traps}
    setattr(context, key, value)


def _write_numpy(numpy: Any, key: str, _old: object, value: str) -> None:
    numpy.seterr(**{key: value})


def _read_torch(torch: Any) -> dict[str, Any]:
    return {"dtype": str(torch.get_default_dtype()), "grad": torch.is_grad_enabled()}


def _write_torch(torch: Any, key: str, _old: object, value: Any) -> None:
    if key == "dtype":
        torch.set_default_dtype(getattr(torch, value.removeprefix("torch.")))
    else:
        torch.set_grad_enabled(value)


_NUMPY_DEFAULTS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
# The module, its settings while it is not imported, `read(module)`, `write(module, key, old, new)`.
_SURROUNDINGS: list[tuple[str, dict[str, Any], Any, Any]] = [
    ("os", {}, _read_environment, _write_environment),
    ("os", {}, _read_process, _write_process),
    ("_warnings", {}, _read_filters, _write_filters),
    ("decimal", _DECIMAL_DEFAULTS, _read_decimal, _write_decimal),
    ("numpy", _NUMPY_DEFAULTS, operator.methodcaller("geterr"), _write_numpy),
    ("torch", {"dtype": "torch.float32", "grad": True}, _read_torch, _write_torch),
]


def _read_surroundings() -> list[dict[Any, Any]]:
    rows = []
    for name, defaults, read, _ in _SURROUNDINGS:
        try:
            rows.append(read(sys.modules[name]) if name in sys.modules else defaults)
        except AttributeError:  # Its import is under way.
            rows.append(defaults)
    return rows


def _quick_probes() -> list[Callable[[], object]]:
    """Return functions whose results change with the surroundings, until the next import.

    Each call of a child asks them all. They take a third of the time that the rows do.
    """
    warnings, decimal, numpy, torch = map(
        sys.modules.get, ("warnings", "decimal", "numpy", "torch")
    )
    probes: list[Any] = [_working_folder, _read_umask]
    probes.append(functools.partial(_locale.setlocale, _locale.LC_ALL))
    probes.append(functools.partial(getattr, os.environ, "_data", os.environ))
    is_simple = hasattr(warnings, "filters") and not hasattr(warnings, "_get_filters")
    probes.append(
        functools.partial(getattr, warnings, "filters") if is_simple else _warning_filters
    )
    if get_context := getattr(decimal, "getcontext", None):
        fields = operator.attrgetter(*_DECIMAL_DEFAULTS)
        probes.append(lambda: fields(get_context()))
    # numpy 2 keeps its error mode in a context variable, which is far quicker to read.
    mode = getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None)
    probes.append(mode.get if mode else getattr(numpy, "geterr", None))
    probes += [getattr(torch, name, None) for name in ("get_default_dtype", "is_grad_enabled")]
    return list(filter(None, probes))


def _frozen_reading(reading: Any) -> object:
    """Return a probe's result in a form that stays as it is. Probes return live lists and dicts."""
    if type(reading) is tuple:
        return tuple(map(_frozen_reading, reading))
    return reading.copy() if hasattr(reading, "copy") else reading


def _change_surroundings(old: list[dict[Any, Any]], new: list[dict[Any, Any]]) -> None:
    """Write the settings that differ between two readings, and leave all others alone."""
    for (name, _, _, write), before, after in zip(_SURROUNDINGS, old, new, strict=True):
        for key in before | after if before != after else ():
            if before.get(key) != after.get(key):
                write(_rebuild_import(name), key, before.get(key), after.get(key))


# ---- Random numbers
#
# For a named generator, the parent draws one seed for each request or map, and the child reseeds
# its counterpart from that and the item's position. For any other, the child compares the state
# before and after a task. If the task has drawn, the child claims that state from the parent, and a
# second claim fails.


def _generator_in(value: Any) -> Any:
    """Return the random generator that `value` is, or is a method of. Else return None."""
    legacy = sys.modules.get("numpy.random.mtrand")
    if value is getattr(legacy, "seed", _MISSING):
        return getattr(legacy, "_rand", None)
    if type(value) in (types.MethodType, types.BuiltinFunctionType):
        value = value.__self__
    names = [(base.__module__, base.__name__) for base in type(value).__mro__]
    has_state = ("random", "SystemRandom") not in names
    return value if has_state and not _GENERATOR_TYPES.isdisjoint(names) else None


def _global_generators() -> list[Any]:
    found = [getattr(sys.modules.get(module), name, None) for module, name in _GLOBAL_GENERATORS]
    return [generator for generator in found if generator is not None]


_RESEEDS = "x.seed()"  # Among the words of some code, this says that it makes such a call.


def _draw_seed(generator: Any) -> bytes:
    seed: bytes = generator.bytes(16) if hasattr(generator, "bytes") else generator.randbytes(16)
    return seed


def _reseed(generator: Any, seed: bytes, position: int) -> None:
    """Give `generator` the stream that belongs to one position under this seed."""
    key = seed + position.to_bytes(8)
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.__init__(int.from_bytes(key))  # This renews `spawn` too.
    elif hasattr(generator, "bytes"):
        generator.seed(list(_integers(key, "I")))
    else:
        generator.seed(int.from_bytes(key))


def _state_of(generator: Any) -> bytes:
    if hasattr(generator, "bit_generator"):
        bits = generator.bit_generator
        return pickle.dumps((bits.state, getattr(bits.seed_seq, "n_children_spawned", 0)))
    is_numpys = hasattr(generator, "bytes")
    return pickle.dumps(generator.get_state(legacy=False) if is_numpys else generator.getstate())


class _Original:
    """In the parent: a generator of which children have exact copies."""

    _recent: dict[
        int, _Original
    ] = {}  # By the generator's id. A generator takes no weak reference.
    _LIMIT = 4096

    def __init__(self, generator: object) -> None:
        self._generator, self._serial = generator, next(_numbers)
        self._spent: dict[int, object] = {}  # Its keys are the states that a task has drawn from.

    @classmethod
    def ticket(cls, generator: object, label: str) -> tuple[int, int, str]:
        """Return the arguments with which a child calls `claim`."""
        original = cls._recent.setdefault(id(generator), cls(generator))
        if len(cls._recent) > 2 * cls._LIMIT:
            for key in list(cls._recent)[: cls._LIMIT]:
                cls._recent.pop(key, None)
        return id(generator), original._serial, label

    @classmethod
    def claim(cls, key: int, serial: int, label: str, state: bytes) -> None:
        """Note that a task has drawn from a copy in this state, or raise if another has too."""
        original, mine = cls._recent.get(key), object()
        if original is None or original._serial != serial:
            return
        if original._spent.setdefault(hash(state), mine) is not mine:
            raise RuntimeError(
                f"two tasks drew the same numbers from their copies of {label}. Give each task a "
                "generator of its own, as from `rng.spawn(n)`; or if they are to draw the same "
                "numbers, draw from `copy.deepcopy(rng)` in the task"
            )


class _Dice:
    """In a child: the generators that came with one pickle."""

    def __init__(self, streams: Any = (), copies: Any = (), may_seed: bool = False) -> None:
        self.streams: list[tuple[Any, bytes]] = list(streams)  # Named generators, with seeds.
        self.may_seed = may_seed  # The code has a word such as "seed" in it.
        self.copies: dict[int, list[Any]] = {}  # Generator, ticket, its first state, its last.
        for generator, ticket in copies:
            self.add_copy(generator, ticket)

    def add_copy(self, generator: object, ticket: object) -> None:
        state = _state_of(generator)
        self.copies[id(generator)] = [generator, ticket, state, state]

    def deal(self, position: int) -> None:
        """Before a task: give it its streams."""
        for generator, seed in self.streams:
            if id(generator) not in _mirror.own_generators:
                _reseed(generator, seed, position)

    def check(self, may_seed: bool) -> None:
        """After a task: raise if it has drawn from a copy that another task has drawn from.

        If it may have seeded the copy first, only ending in the same state too is proof of that.
        """
        for key, entry in list(self.copies.items()):
            generator, ticket, first, last = entry
            entry[3] = _state_of(generator)
            if entry[3] != last:
                _mirror.ask_parent(
                    _Original.claim, *ticket, first + entry[3] if may_seed else first
                )
                del self.copies[key]  # From here on, its numbers are ours alone.


def _fill_dice(streams: list[tuple[Any, bytes]], copies: Any, may_seed: bool) -> None:
    """Tell the message that is being loaded which generators it has brought."""
    named = [(_generator_in(value), seed) for value, seed in streams]
    _loading.message.dice = _Dice([pair for pair in named if pair[0]], copies, may_seed)


def _seeds_for_fork(target: object, args: list[Any]) -> _Dice:
    """Return streams for the generators that a call names. Nothing is pickled for that."""
    functions: dict[int, Any] = {}
    generators: dict[int, Any] = {}
    todo = [target, *args]
    while todo:
        value = todo.pop()
        if generator := _generator_in(value):
            generators[id(generator)] = generator
        elif type(value) is types.MethodType:
            todo.append(value.__func__)
        elif type(value) is types.FunctionType and id(value) not in functions:
            functions[id(value)] = value
            if not _is_library(value.__globals__):
                todo += [path[-1][2] for path in _paths_in(value)]
    given = set(map(id, args))  # An argument is an exact copy.
    return _Dice((each, _draw_seed(each)) for key, each in generators.items() if key not in given)


# ---- What code names
#
# `_OwnModules` says which modules are the user's. `_Mentions` lists the places in those, and in the
# script, that one pickle names directly.


def _paths_in(func: types.FunctionType) -> Iterator[list[tuple[Any, str, Any]]]:
    """For each `a.b.c` in a function, yield its steps (namespace, name, value) through modules.

    The namespace is None for a closure variable and for a module that the function imports.
    """
    facts, variables = _facts_of(func.__code__), func.__globals__
    cells = dict(zip(func.__code__.co_freevars, func.__closure__ or (), strict=True))
    for is_global, name, *attributes in facts.chains:
        path: list[tuple[Any, str, Any]]
        if name in facts.imports:
            level, module, first_attributes = facts.imports[name]
            package = str(variables.get("__package__")).rsplit(".", level - 1)[0] if level else ""
            path = [(None, name, sys.modules.get(f"{package}.{module}".strip(".")))]
            attributes[:0] = first_attributes
        elif is_global:
            path = [(variables, name, variables.get(name, _MISSING))]
        elif name in cells:
            path = [(None, name, next(iter(gc.get_referents(cells[name])), None))]
        else:
            continue
        for attribute in attributes:
            if not issubclass(type(value := path[-1][2]), types.ModuleType):
                break
            namespace = object.__getattribute__(value, "__dict__")  # A lazy module stays so.
            path.append((namespace, attribute, namespace.get(attribute, _MISSING)))
        yield path


def _flags_in(func: types.FunctionType) -> Iterator[str]:
    """Yield the flags and counts that a function both reads and sets, as in `if not ready: ...`.

    It may set a flag through a function that it calls.
    """
    facts, variables = _facts_of(func.__code__), func.__globals__
    for name in facts.reads:
        value = variables.get(name)
        if type(value) in (bool, int) and name in facts.writes:
            yield name
        elif type(value) is types.FunctionType and value.__globals__ is variables:
            callee = value.__code__
            names = () if callee.co_argcount else _facts_of(callee).writes & facts.reads.keys()
            yield from (each for each in names if type(variables.get(each)) is bool)


class _OwnModules:
    """The user's modules that are loaded now, and a way from an object to its name in one."""

    def __init__(self, package: str, *_state_of_imports: object) -> None:
        self._package = package  # It is the user's even if it is installed.
        self.namespaces: list[dict[str, Any]] = []
        self._by_value: dict[int, tuple[dict[str, Any], str]] = {}
        self._by_name: dict[str, list[dict[str, Any]]] = {}
        # A module moves to the end of this when its import is over, so an object's maker is first.
        for module in sys.modules.copy().values():
            if type(module) is types.ModuleType and self._is_users(vars(module)):
                self._add(vars(module))

    def _add(self, variables: dict[str, Any]) -> None:
        self.namespaces.append(variables)
        for name, value in variables.copy().items():
            if not name.startswith("__"):
                self._by_value.setdefault(id(value), (variables, name))
                self._by_name.setdefault(name, []).append(variables)

    def _is_users(self, variables: Any) -> bool:
        name, file = variables.get("__name__"), variables.get("__file__")
        if name == "__main__" or type(file) is not str or "_BYTECODE" in variables:
            return False
        is_ours = str(name).partition(".")[0] == self._package or not _is_library(variables)
        is_listed = getattr(sys.modules.get(name), "__dict__", None) is variables
        return is_ours and is_listed and file.endswith((".py", ".pyc"))

    def has(self, variables: Any) -> bool:
        """Tell whether these are the globals of a module of the user's that a child imports."""
        if not self._is_users(variables):
            return False
        is_loading = getattr(variables.get("__spec__"), "_initializing", False)
        return not is_loading and _importable(variables["__name__"])

    def home_of(self, name: str, value: Any) -> tuple[dict[str, Any], str] | None:
        """Return the place from which the script has imported `value`, if it has."""
        if not self.namespaces or _is_small_atom(value) or _is_definition(value):
            return None
        places = [(variables, name) for variables in self._by_name.get(name, ())]
        if id(value) in self._by_value:
            places.insert(0, self._by_value[id(value)])
        for variables, name in places:
            if variables.get(name, _MISSING) is value and self.has(variables):
                return variables, name
        return None


_cached_own_modules = functools.lru_cache(maxsize=4)(_OwnModules)


def _own_modules(package: str) -> _OwnModules:
    newest = None
    with _Ignoring(RuntimeError):  # Another thread is importing.
        newest = next(reversed(sys.modules.values()))
    return _cached_own_modules(package, len(sys.modules), id(newest))


def _is_small_atom(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) in _ATOMS and len(value) <= 1024)


def _callers_package() -> str:
    """Return the top package of the code that has called into this file."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    name = getattr(frame.f_globals.get("__spec__"), "name", None) or frame.f_globals.get("__name__")
    package = str(name).partition(".")[0]
    return "" if package in sys.stdlib_module_names else package


class _Mentions:
    """What some code names directly.

    A "place" is a namespace and a name in it, or a class and None for all its attributes.
    """

    def __init__(self) -> None:
        self.places: dict[tuple[int, Any], Any] = {}  # Each holder, by its id and the name.
        self.flags: set[tuple[int, str]] = set()  # The places that one function reads and sets.
        self.words: set[str] = set()  # All names in the code.
        # Modules that are passed around, so any word may be theirs.
        self.loose: dict[int, Any] = {}
        self.generators: dict[int, Any] = {}  # Named ones that are in no place.
        # Those that need globals of the script which don't stay.
        self.functions: dict[int, Any] = {}
        self.consulted: list[tuple[Any, str]] = []  # All this holds while these are not rebound.

    def update(self, other: _Mentions) -> None:
        self.places |= other.places
        self.flags |= other.flags
        self.words |= other.words
        self.loose |= other.loose
        self.generators |= other.generators
        self.functions |= other.functions

    def add_place(self, holder: Any, name: str | None) -> None:
        self.places[id(holder), name] = holder

    def add_all(self, follower: _Follower, sent: _Inventory, *, in_request: bool) -> None:
        """Add what a pickler has met since the last call."""
        own = follower.own_modules()
        for holder, name in sent.homes:
            self.add_place(holder, name)
        while sent.met:
            obj, is_by_value = sent.met.pop()
            if is_by_value:
                self._add_function(follower, obj, in_request)
            elif issubclass(type(obj), types.ModuleType):
                self._add_module(own, obj)
            elif generator := _generator_in(obj):
                self.generators[id(generator)] = generator
                self.words.add(getattr(obj, "__name__", ""))
            else:
                self._add_definition(follower, obj)

    def _add_module(self, own: _OwnModules, module: object) -> None:
        if type(module) is types.ModuleType and own.has(vars(module)):
            self.loose[id(vars(module))] = vars(module)
            self.add_place(vars(module), "__name__")  # So that the child notes what it imported.

    def _add_definition(self, follower: _Follower, obj: Any) -> None:
        """Add a function or class that travels by its name."""
        is_own = follower.own_modules().has(variables := _variables_of(obj))
        if isinstance(obj, type) and (is_own or id(obj) in follower.kept.classes):
            self.add_place(obj, None)
        if is_own and (name := obj.__qualname__.partition(".")[0]) in variables:
            self.add_place(variables, name)
        if not isinstance(obj, type):
            self.words.add(obj.__name__)

    def _add_function(self, follower: _Follower, func: Any, in_request: bool) -> None:
        """Add what the code of a function names. A library's code names nothing of the user's."""
        own, variables = follower.own_modules(), func.__globals__
        if not own.has(variables) and _is_library(variables):
            return
        facts = _facts_of(func.__code__)
        self.words |= facts.words | facts.texts
        if facts.reseeds:
            self.words.add(_RESEEDS)
        self.flags.update((id(variables), name) for name in _flags_in(func))
        for text in facts.texts:  # As in `importlib.import_module("settings")`.
            self._add_module(own, sys.modules.get(text) if "import_module" in facts.words else None)
        if "globals" in facts.reads and own.has(variables):
            self.loose[id(variables)] = variables
        for path in _paths_in(func):
            self._add_path(follower, func, path, in_request)

    def _add_path(self, follower: _Follower, func: Any, path: list[Any], in_request: bool) -> None:
        """Add the places along one `a.b.c`, and what stands at its end."""
        own, is_followed = follower.own_modules(), False
        for holder, name, value in path:
            if holder is None:
                continue
            if value is None or value is _MISSING or type(value) is types.ModuleType:
                self.consulted.append((holder, name))
            is_followed = own.has(holder) or (id(holder), name) in follower.kept.globals
            if is_followed:
                if value is not _MISSING or not hasattr(sys.modules["builtins"], name):
                    self.add_place(holder, name)
                if value is _MISSING and "__getattr__" in holder:
                    self.add_place(holder, "__getattr__")
            elif holder is func.__globals__ and value is not _MISSING and not in_request:
                self.functions[id(func)] = func
        self._add_module(own, value)
        if type(value) not in _ATOMS and (generator := _generator_in(value)):
            is_in_request = in_request and not (is_followed or own.home_of(name, value))
            if is_in_request or generator in _global_generators():
                self.generators[id(generator)] = generator

    def add_loose_words(self) -> None:
        """Add the places that the code may reach in the modules that it passes around."""
        reads_any = not self.words.isdisjoint(("getattr", "vars", "globals", "__dict__"))
        for variables in self.loose.values():
            for name, value in variables.copy().items():
                is_plain = type(value) in _ATOMS or type(value) in _CONTAINERS
                if (name in self.words or (reads_any and is_plain)) and not name.startswith("__"):
                    self.add_place(variables, name)


# ---- Describing a value
#
# A description is one of these:
#
#   bytes     the pickle of a number or a short string, or b"" for a name that is not defined
#   _Keyed    a dict, a class or a plain object, with a description for each key
#   _Whole    any other object
#   None      what cannot travel, of which each process keeps its own

_LARGE_VALUE = 1 << 20
_MOST_KEYS, _DEEPEST_KEY = 20_000, 12  # Beyond these, a dict or an object is one whole.
_MOST_MEMBERS = 100_000  # Beyond this, the objects in a whole do not keep their identity.


class _Keyed:
    """Describes a dict, a class or a plain object, key by key."""

    def __init__(self, serial: int, blank: bytes) -> None:
        self.serial = serial  # Its `_Token`'s.
        self.blank = blank  # The pickle of an empty object of its kind.
        self.parts: dict[Any, Any] = {}


class _Whole:
    """Describes an object that is compared as a whole."""

    def __init__(self, serial: int, digest: bytes, data: bytes | None) -> None:
        self.serial = serial  # Its `_Token`'s.
        self.digest = digest
        self.data = data  # Its pickle. Without one, a child that needs the value asks for it.
        self.members: list[int] = []  # The serials of the objects in it, as `_Digest` lists them.
        # For the random generators among those, by serial.
        self.tickets: list[tuple[int, Any]] = []


class _Token:
    """Gives one of the parent's objects a serial number, for as long as a description names it."""

    _by_id: weakref.WeakValueDictionary[int, _Token] = weakref.WeakValueDictionary()
    _by_serial: weakref.WeakValueDictionary[int, _Token] = weakref.WeakValueDictionary()
    look: _Look | None = None  # The last, if it is described as a whole.

    def __init__(self, value: object) -> None:
        self.value, self.serial = value, next(_numbers)
        self._by_serial[self.serial] = self

    @classmethod
    def of(cls, value: object) -> _Token:
        return cls._by_id.get(id(value)) or cls._by_id.setdefault(id(value), cls(value))

    @classmethod
    def fetch(cls, serial: int, digest: bytes, label: str) -> object:
        """Return what to send to a child whose own import differs from a large value."""
        token = cls._by_serial[serial]
        if token.look is None or _Digest(token.value, *token.look.options).digest != digest:
            raise RuntimeError(
                f"{label} was changed in place while a task that uses it was waiting. Wait for "
                "the task first, or assign a new value to the name, or use as_shared()"
            )
        return _Later(functools.partial(_ValuePickler.nested, token.value, token.look.options))


class _Look:
    """What we found when we last pickled a value as a whole."""

    is_large = False  # Until the next map, only its size is watched.

    def __init__(self, whole: _Whole, options: tuple[Any, Any], members: list[_Token]) -> None:
        self.whole = whole
        self.options = options  # The arguments of `_Digest` that go with it.
        self.members = members  # Those of the objects in it.
        self.size: object = None
        self.mentions = _Mentions()


class _HashingFile:
    """Keeps what is written to it, or only a hash once that has grown large."""

    hash: Any = None

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, part: Any) -> None:
        with pickle.PickleBuffer(part).raw() as view:
            if self.hash is None and len(self.data) + len(view) > _LARGE_VALUE:
                self.hash = _rebuild_import("hashlib").sha256(self.data)
            self.hash.update(view) if self.hash else self.data.extend(view)


class _ValuePickler(_MessagePickler):
    """Pickles a followed value, without the globals of its functions.

    Other values may hold the same objects, as an optimizer holds a model's parameters. So it lists
    these "members", and has the child look for its own counterpart of each before it makes one.
    """

    _sends_globals, _marshal_version = False, 2  # Later versions depend on reference counts.

    def begin(self, packer: _Packer, home: object, classes: Mapping[int, type]) -> None:
        """The definitions at `home`, a module's name and a global's, go by value."""
        self.packer, self._own_place = packer, home
        packer.known_classes = (classes,)
        self.members: list[object] = []

    @staticmethod
    def nested(value: object, options: Any, outer: _MessagePickler) -> _Step:
        """Return the step that loads `value` as a part of another message."""

        def make_pickler(file: Any, protocol: int) -> _ValuePickler:
            pickler: _ValuePickler = _ValuePickler(file, protocol)
            pickler.begin(packer, *options)
            return pickler

        packer = _Packer(outer.packer.buffers)
        packer.files, vars(packer)["pickler_class"] = outer.packer.files, make_pickler
        return _Step(pickle.loads, b"".join(packer.pack(value)))

    def _finds(self, obj: Any) -> bool:
        place = obj.__module__, obj.__qualname__.partition(".")[0]
        return place != self._own_place and super()._finds(obj)

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if _MESSAGE_REDUCERS.get((kind.__module__, kind.__name__)) in _CHANNEL_REDUCERS:
            raise TypeError("two processes would mix up their messages on it")
        reduction = super().reducer_override(obj)
        if kind is _Step or _is_definition(obj) or _is_fixed(obj):
            return reduction
        if reduction is NotImplemented:  # Here and not in C, so that `_Digest` sees a failure.
            reducer = copyreg.dispatch_table.get(kind)
            reduction = reducer(obj) if reducer else obj.__reduce_ex__(5)
        return self._as_member(obj, reduction) if type(reduction) is tuple else reduction

    def _as_member(self, obj: Any, reduction: Any) -> Any:
        func, args, state, items, pairs, setter = reduction + (None,) * (6 - len(reduction))
        is_blank = func is copyreg.__newobj__ and len(args) == 1  # type: ignore[attr-defined]
        is_plain = is_blank and _native_base(type(obj)) is object
        is_member = is_plain or _is_array(obj) or _generator_in(obj) is obj
        if not is_member or items or pairs or func is _rebuild_constant:
            return reduction
        self.members.append(obj)
        made = _Step(_rebuild_blank, *args, None) if is_plain else _Step(func, *args)
        shell = len(self.members) - 1, made, is_plain
        return _rebuild_shared, shell, (state, setter), None, None, _fill_shared


def _is_array(value: object) -> bool:
    is_tensor = issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))
    return is_tensor or type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


class _Digest(_ValuePickler):
    """Pickles one value in order to compare it.

    It keeps no copy of a large value, and stands for shared memory by its identity.
    """

    is_whole = True  # All of it can travel.
    has_references = False  # Only a message could carry it.

    def __init__(self, value: object, home: object, classes: Mapping[int, type]) -> None:
        file = _HashingFile()
        super().__init__(file, 5)
        self.begin(_Packer(), home, classes)
        self._value = value
        self._codes: list[bytes] = []
        try:
            self.dump(value)
        except Exception as error:
            if _is_interrupt(error):
                raise
            self.is_whole = False
        self.has_references |= bool(self.packer.spans and self.packer.spans.have_grown)
        self.is_large = file.hash is not None
        self.digest: bytes = file.hash.digest() if file.hash else bytes(file.data)
        if not self.is_whole:
            self.digest = b"".join(self._codes)
        self.data = None if self.is_large or self.has_references else self.digest  # Its pickle.

    def attach(self, file: _File) -> int:
        self.has_references = True
        return hash(_inode(file)[0])

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is _Wire:
            self.has_references = True
            return int, (id(obj),)
        if type(obj) is types.CodeType:
            self._codes.append(marshal.dumps(obj, 2))
        try:
            return super().reducer_override(obj)
        except Exception as error:
            # A function may hold a lock, and its code still has to be compared and followed.
            if _is_interrupt(error) or not _is_definition(self._value):
                raise
            self.is_whole = False
            return int, ()


def _entries_in(value: Any, own: _OwnModules) -> Any:
    """Return the dict that holds the keys of a dict or a plain object. Else return None."""
    kind = type(value)
    if issubclass(kind, dict):
        return value if kind.__module__ in ("builtins", "collections") else None
    if kind is types.SimpleNamespace or _full_name(kind) == "argparse.Namespace":
        return vars(value)
    for base in kind.__mro__[:-1]:
        is_neutral = base.__module__ in ("abc", "typing")
        has_hooks = vars(base).keys() & {"__slots__", *_PICKLING_HOOKS}
        if not is_neutral and (has_hooks or base.__flags__ & _IMMUTABLE_TYPE):
            return None
    is_users = not _is_library(variables := _variables_of(kind)) or own.has(variables)
    return vars(value) if is_users and kind.__dictoffset__ else None


def _followed_body(cls: type) -> dict[str, Any]:
    """Return a class's attributes, less the data of Python's and of a library's metaclass."""
    makers = [meta for meta in type(cls).__mro__[:-2] if _is_library(_variables_of(meta))]
    packages = {meta.__module__.partition(".")[0] for meta in makers}
    body = {}
    for name, value in _class_body(cls).items():
        is_special = name[0] == name[-1] == "_"
        is_makers = str(type(value).__module__).partition(".")[0] in packages
        is_followed = _is_written(name, value) if is_special else not is_makers
        if is_followed:
            body[name] = value
    return body


def _is_written(name: str, value: Any) -> bool:
    """Tell whether a class's special attribute is a method from a source, and was not generated."""
    func = getattr(value, "__func__", value) if _is_definition(value) else value
    if type(func) is not types.FunctionType:
        return _is_definition(func)
    variables = func.__globals__
    module = sys.modules.get(variables.get("__name__", ""))
    is_in_module = getattr(module, "__dict__", None) is variables or _STAND_IN in variables
    is_from_exec = func.__code__.co_filename == "<string>" and "__file__" in variables
    return is_in_module and not is_from_exec and "__annotate" not in name


def _flags_of(cls: type) -> set[str]:
    """Return the attributes that one method of a class both reads and sets."""
    methods = [
        getattr(each, "__func__", each) for base in cls.__mro__ for each in vars(base).values()
    ]
    codes = [method.__code__ for method in methods if type(method) is types.FunctionType]
    return {name for code in codes for name in _facts_of(code).updates}


def _home_of_place(holder: Any, name: str | None) -> tuple[str, str]:
    if name is None:
        return holder.__module__, holder.__qualname__.partition(".")[0]
    return holder.get("__name__"), name


class _Variable:
    """In the parent: one place, as it was when we last looked. A change replaces it."""

    is_overtaken = False  # The child has had newer news of an object in it, by another place.

    def __init__(self, follower: _Follower, holder: Any, name: str | None, thorough: bool) -> None:
        self._follower, self._own, self._thorough = follower, follower.own_modules(), thorough
        self._home = _home_of_place(holder, name)
        self.holder, self.name = holder, name  # The place.
        self.label = ".".join(map(str, self._home))  # Its name in errors.
        self.mentions = _Mentions()  # What its value names.
        self.tokens: list[_Token] = []  # They keep the described objects, and so their ids.
        self.mutables: set[int] = set()  # The serials of the objects that others may hold too.
        self.members: dict[int, int] = {}  # The serials of those to which a task may refer, by id.
        self.large_looks: list[_Look] = []  # The parts that are watched only by their size.
        self.generators: list[_Token] = []  # The random ones that it gives a name to.
        self._described: dict[int, Any] = {}  # The descriptions so far, by their objects' ids.
        self._keys_left = _MOST_KEYS
        self._watches: list[_Watch] = []
        if name is not None:
            self._watch(_Watch.add_name, holder, name)
        self.value = holder if name is None else holder.get(name, _MISSING)
        is_class = name is None
        description = self._describe_class(holder) if is_class else self._describe_named(self.value)
        self.notice = self._make_notice(description)
        for variables, consulted in self.mentions.consulted:
            self._watch(_Watch.add_name, variables, consulted)
        self.watch = _Watch.of_all(self._watches)  # Tells when all this is out of date.
        del self._follower, self._own, self._described, self._watches

    def _watch(self, add: Callable[..., None], *args: Any) -> _Watch:
        """Watch something before it is read. Otherwise another thread's change would be missed."""
        watch = _Watch(budget=4 * _MOST_KEYS)
        add(watch, *args)
        watch.start()
        self._watches.append(watch)
        return watch

    def _make_notice(self, description: object) -> _Notice:
        """Pickle the call of `_adopt_variable` that brings a child in line."""
        packer, holder = _Packer(), self.holder
        packer.known_classes = (self._follower.kept.classes,)
        variables = _variables_of(holder) if self.name is None else holder
        module: object = None
        if is_imported := self._own.has(variables):
            self._watch(_Watch.add_name, variables, "__spec__")
            module = _Step(_rebuild_reloaded, variables["__name__"], _reload_count(variables))
        elif self.name is not None:
            module = _Later(lambda pickler: pickler._shell(variables, _namespace_shell))
        args = module, holder if self.name is None else self.name, description
        stage = _BEFORE_LOAD if is_imported else _AFTER_LOAD
        message = _encode((_adopt_variable, args), packer, _NOTICE, stage)
        notice = _Notice((id(holder), self.name), message)
        notice.keeps = self.tokens
        return notice

    def _describe_named(self, value: Any) -> object:
        """Describe the value of a global or of a class's attribute."""
        if type(value) is types.ModuleType and _is_fixed(value):
            # As a plain reference, since only what the code names in it counts.
            data = _Digest(value, None, {}).digest
            return _Whole(self._token(value).serial, data, data)
        generator = _generator_in(value)
        if generator is None or generator in _global_generators():
            return self._describe(value, 0)
        self.generators.append(token := self._token(value))
        blank = _Digest(value, None, {})  # Each task seeds it anew, so its state is not compared.
        return _Whole(token.serial, b"", blank.digest) if blank.is_whole else None

    def _describe_class(self, cls: type) -> _Keyed:
        self._watch(_Watch.add_holder, _class_dict(cls))
        for base in *cls.__bases__, type(cls):
            self.mentions._add_definition(self._follower, base)
        keyed = _Keyed(self._token(cls).serial, b"")
        return self._describe_parts(keyed, _followed_body(cls), cls, self._describe_named)

    def _token(self, value: object) -> _Token:
        self.tokens.append(token := _Token.of(value))
        if not _is_definition(value):
            self.mutables.add(token.serial)
        return token

    def _describe(self, value: Any, depth: int) -> Any:
        """Return the description of a value. One that is met twice gets the same description."""
        if value is _MISSING or _is_small_atom(value):
            return b"" if value is _MISSING else pickle.dumps(value, 5)
        if id(value) not in self._described:
            entries = _entries_in(value, self._own) if depth < _DEEPEST_KEY else None
            fits = entries is not None and len(entries) <= self._keys_left
            if entries is not None and fits and all(map(_is_key, list(entries))):
                return self._describe_keyed(value, entries, depth)
            self._described[id(value)] = self._describe_whole(value)
        return self._described[id(value)]

    def _describe_keyed(self, value: Any, entries: dict[Any, Any], depth: int) -> _Keyed:
        blank = b""
        if type(value) is not dict:
            factory = getattr(value, "default_factory", None) if value is entries else None
            blank = self._digest(_Step(_rebuild_blank, type(value), factory), self.mentions).digest
        keyed = self._described[id(value)] = _Keyed(self._token(value).serial, blank)
        self._keys_left -= len(entries)
        self._watch(_Watch.add_dict, entries)
        if value is not entries:
            self._watch(_Watch.add_holder, value)
            self.members[id(value)] = keyed.serial
        describe = functools.partial(self._describe, depth=depth + 1)
        return self._describe_parts(keyed, entries.copy(), type(value), describe)

    def _describe_parts(self, keyed: _Keyed, entries: Any, cls: type, describe: Any) -> _Keyed:
        keyed.parts = {key: describe(part) for key, part in entries.items()}
        if None in keyed.parts.values():  # A "ready" flag must not go without what it stands for.
            for key in _flags_of(cls):
                if type(entries.get(key)) in (bool, int):
                    keyed.parts[key] = None
        return keyed

    def _digest(self, value: object, mentions: _Mentions) -> _Digest:
        """Pickle a value, watch the code in it, and add what that names to `mentions`."""
        digest = _Digest(value, self._home, self._follower.kept.classes)
        sent = digest.packer.inventory()
        if not digest.is_large:
            for func in [obj for obj, is_by_value in sent.met if is_by_value]:
                self._watch(_Watch.add_function, func)
            for cls in sent.classes.values():
                self._watch(_Watch.add_class, cls)
        if digest.is_whole or _is_definition(value):
            mentions.add_all(self._follower, sent, in_request=False)
        else:  # The child has its own, whose methods it will run.
            mentions._add_definition(self._follower, type(value))
        return digest

    def _describe_whole(self, value: Any) -> _Whole | None:
        """Describe a value as a whole. A large one is hashed again only if it must be."""
        token = self._token(value)
        look = token.look
        if not (look and look.is_large and look.size == _size_of(value)) or self._thorough:
            look = token.look = self._look_at(token)
        if look is None or look.is_large:
            self._watch(_Watch.add_size, value)
        if look is None:
            return None
        self.mentions.update(look.mentions)
        if look.is_large:
            self.large_looks.append(look)
        else:
            self.mentions.consulted += look.mentions.consulted
            self.members.update((id(each.value), each.serial) for each in look.members)
            self.mutables.update(look.whole.members)
        return look.whole

    def _look_at(self, token: _Token) -> _Look | None:
        """Pickle a value. Return None if it cannot travel, so that each process keeps its own."""
        value, mentions, size = token.value, _Mentions(), _size_of(token.value)
        watch = self._watch(_Watch.add, value)
        digest = self._digest(value, mentions)
        is_large = digest.is_large or watch.is_overrun
        if is_large or not (digest.is_whole or _is_definition(value)):
            self._watches.remove(watch)
        elif watch.has_hooks:  # Those may have changed it.
            watch.start()
        if not (digest.is_whole or _is_definition(value)):
            self.mentions.update(mentions)
            return None
        look = token.look
        if look is None or look.whole.digest != digest.digest:
            look = self._new_look(token, digest)
        look.size, look.mentions, look.is_large = size, mentions, is_large
        return look

    def _new_look(self, token: _Token, digest: _Digest) -> _Look:
        whole = _Whole(token.serial, digest.digest, digest.data)
        if not digest.is_whole:
            whole.data = dumps(_Step(_rebuild_error, _cannot_follow(self.label)))
        is_listed = digest.is_whole and len(digest.members) <= _MOST_MEMBERS
        members = list(map(_Token.of, digest.members if is_listed else ()))
        whole.members = [member.serial for member in members]
        for member in members:
            if _generator_in(member.value):
                ticket = _Original.ticket(member.value, f"the random generator in {self.label}")
                whole.tickets.append((member.serial, ticket))
        return _Look(whole, (self._home, self._follower.kept.classes), members)


def _is_key(key: object) -> bool:
    return type(key) in _ATOMS or (type(key) is tuple and _is_plain(key))


def _cannot_follow(label: str) -> Exception:
    return pickle.PicklingError(
        f"{label} is other code than this child has, and holds something that cannot travel. "
        "Replace it by a plain function, or do that in an initializer"
    )


_reloads: dict[str, tuple[object, int]] = {}  # Each module's spec, and how many came before it.


def _reload_count(variables: dict[str, Any]) -> int:
    """Return a number that grows when a module is reloaded, which gives it a new spec."""
    spec = variables.get("__spec__")
    known, count = _reloads.get(variables["__name__"], (spec, 0))
    _reloads[variables["__name__"]] = spec, count + (known is not spec)
    return count + (known is not spec)


# ---- The parent's side
#
# A `_Follower` puts variables together into reaches, and ends each pickle with its random seeds.

_BEFORE_LOAD, _AFTER_LOAD = 0, 1  # A notice's number: is it applied before or after a _KEEP loads?


class _Reach:
    """All the variables that some code names, directly or through others."""

    def __init__(self, variables: list[_Variable], mentions: _Mentions) -> None:
        # A reference to a function must find the new one, so definitions come first. A view of
        # an array comes last, by when it is in step already.
        variables.sort(key=lambda each: (not _is_at_home(each), _is_view(each.value)))
        self.notices = tuple(variable.notice for variable in variables)
        self.mentions = mentions  # Those of all the variables together.
        self.generators = [token for variable in variables for token in variable.generators]
        self._large_looks = [look for variable in variables for look in variable.large_looks]
        self.is_large = bool(self._large_looks)
        self.members: dict[int, int] = {}  # As in `_Variable`.
        for variable in variables:
            self.members |= variable.members
        # Those that no watch can see into are described again for each request.
        self.blind = [variable for variable in variables if variable.watch.is_blind]
        watches = [each.watch for each in variables if not each.watch.is_blind]
        self.watch = _Watch.of_all(watches, mentions.loose.values())

    @functools.cached_property
    def all_members(self) -> dict[int, int]:
        """With those of the large values, which are up to date only at the start of a map."""
        members = self.members.copy()
        for look in self._large_looks:
            members.update((id(token.value), token.serial) for token in look.members)
        return members


def _is_at_home(variable: _Variable) -> bool:
    value = variable.value
    return _is_code(value) and (value.__module__, value.__qualname__) == variable._home


def _is_view(value: Any) -> bool:
    return _is_array(value) and getattr(value, "base", None) is not None


def _is_code(value: object) -> bool:
    return type(value) in (types.FunctionType, _LRU_CACHE) or issubclass(type(value), type)


class _Follower:
    """Works out, for one handle, what its children must be told before each request.

    Any thread may use it. It runs users' code, so the hub may call only `let_go`.
    """

    def __init__(self, is_for_life: bool) -> None:
        self._is_for_life = is_for_life  # One child keeps an object, which any call may use.
        self._package = _callers_package()
        self.clear()

    def clear(self) -> None:
        self.kept = _Inventory()  # What came with each child's first request, and stays there.
        self._standing = _Mentions()  # What that request named, and for life all later ones too.
        self._standing_reach: _Reach | None = None  # Its reach, while that needs no pickle.
        self._state_names: set[str] = set()  # Where an initializer may have left an object.
        self._variables: dict[tuple[int, Any], _Variable] = {}  # By their holder's id, and name.
        self._reaches: dict[object, _Reach] = {}  # By the mentions that they start from.
        self._streamed: dict[int, object] = {}  # The generators that have their stream for life.

    def own_modules(self) -> _OwnModules:
        return _own_modules(self._package)

    # ---- While a message is pickled

    def enclose(self, obj: object, packer: _Packer, thorough: bool = False) -> _Step:
        """Return what to pickle in place of `obj`. Afterwards, `packer.reach` is set.

        With `thorough`, large values are compared in full.
        """
        packer.home_of, packer.mentions = self.own_modules().home_of, _Mentions()
        return _Step(
            _rebuild_first, obj, _Later(functools.partial(self._conclude, thorough, set()))
        )

    def _reach_so_far(self, packer: _Packer, thorough: bool = False) -> _Reach:
        packer.mentions.add_all(self, packer.inventory(), in_request=True)
        return self._reach(packer.mentions, thorough)

    def share_members(self, pickler: _MessagePickler) -> None:
        """Have an argument that is also in its function's globals arrive as that same object."""
        if not self._is_for_life and pickler._sent.met:
            pickler._members = self._reach_so_far(pickler.packer).members

    def _conclude(self, thorough: bool, added: set[int], pickler: _MessagePickler) -> object:
        """At the end of a pickle: find its reach, and return the steps that must still follow.

        Those are the script's functions that only a followed value holds, which bring their globals
        along, and then the seeds.
        """
        packer = pickler.packer
        reach = self._reach_so_far(packer, thorough)
        functions = reach.mentions.functions
        if missing := [key for key in functions if key not in pickler._shells and key not in added]:
            rest = _Later(functools.partial(self._conclude, False, added | set(missing)))
            return [functions[key] for key in missing], rest
        packer.reach, named = reach, packer.mentions.generators
        streams = [(each, each) for each in named.values() if each not in _global_generators()]
        streams += self._lasting_streams(reach, named)
        copies = [
            (generator, _Original.ticket(generator, label))
            for key, (generator, label) in pickler._sent.generators.items()
            if key not in named
        ]
        words = reach.mentions.words
        may_seed = _RESEEDS in words or (packer.is_first and any(map(_is_seeding, words)))
        packer.has_dice = bool(streams or copies or may_seed)
        seeds = [(ours, _draw_seed(generator)) for ours, generator in streams]
        return _Step(_fill_dice, seeds, copies, may_seed) if packer.has_dice else None

    def _lasting_streams(self, reach: _Reach, named: dict[int, Any]) -> list[tuple[object, Any]]:
        """Return the named generators that the child has already, each after its address there."""
        found: dict[int, tuple[object, Any]] = {}
        for generator in _global_generators():
            if id(generator) in reach.mentions.generators or id(generator) in named:
                found[id(generator)] = generator, generator
        for token in reach.generators:
            found[id(token.value)] = _Step(_rebuild_twin, token.serial), token.value
        pairs = [pair for key, pair in found.items() if key not in self._streamed]
        if self._is_for_life:
            self._streamed |= found
        return [(address, _generator_in(value)) for address, value in pairs]

    def keep(self, packer: _Packer) -> _Reach:
        """After the first request is pickled: follow what it has brought, and return its reach."""
        kept = self.kept = packer.inventory()
        mentions = packer.mentions
        if self._is_for_life:
            self._streamed |= mentions.generators
        for (_, name), variables in kept.globals.items():
            mentions.add_place(variables, name)
        for cls in kept.classes.values():
            mentions.add_place(cls, None)
        self._standing, self._variables, self._reaches = mentions, {}, {}
        reach = self._reach(mentions, False)
        for (_, name), holder in (reach.mentions.places | kept.assigned).items():
            value = holder.get(name) if name else holder
            if value is None or not (_is_definition(value) or type(value) in _ATOMS):
                self._state_names.add(name)
        return reach

    # ---- Without a pickle

    def standing_notices(self) -> tuple[_Notice, ...] | None:
        """Return what a call of a method by its name needs, or None if that takes a pickle."""
        reach = self._standing_reach
        if reach is None or not self.holds(reach):
            reach = self._reach(_Mentions(), False)
            named = {*reach.mentions.generators, *(id(token.value) for token in reach.generators)}
            if reach.mentions.functions or not named <= self._streamed.keys():
                return None
            self._standing_reach = reach
        return reach.notices

    def holds(self, reach: _Reach) -> bool:
        """Tell whether nothing in `reach` has changed."""
        if reach.notices and not reach.watch.is_same():
            return False
        for variable in reach.blind:
            if self._look(variable.holder, variable.name, False).notice is not variable.notice:
                return False
        return True

    def let_go(self) -> bool:
        """Drop the large values that the program has dropped, and tell whether others remain."""
        large = {key: each for key, each in self._variables.copy().items() if each.large_looks}
        for key, variable in large.items():
            if variable.name and variable.holder.get(variable.name) is not variable.value:
                self._variables.pop(key, None)
                self._forget_reaches()
        return bool(large)

    # ---- The walk

    def _forget_reaches(self) -> None:
        reaches, self._reaches, self._standing_reach = self._reaches, {}, None
        for reach in list(reaches.values()):
            reach.watch.is_blind = True  # A cached head may still hold it.

    def _reach(self, direct: _Mentions, thorough: bool) -> _Reach:
        """Return the reach of some mentions: the cached one, if nothing in that has changed."""
        if self._is_for_life:
            standing, before = self._standing, len(self._standing.places)
            standing.places |= direct.places
            standing.flags |= direct.flags
            standing.loose |= direct.loose
            standing.words |= direct.words
            if len(standing.places) > before or direct.loose:
                self._standing_reach = None
            direct = standing
        key = tuple(direct.places), *map(frozenset, (direct.flags, direct.loose, direct.words))
        reach = self._reaches.get(key)
        if reach is None or (thorough and reach.is_large) or not self.holds(reach):
            reach = self._walk(direct, thorough)
            if len(self._reaches) >= 64:
                self._forget_reaches()
            self._reaches[key] = reach
        return reach

    def _walk(self, direct: _Mentions, thorough: bool) -> _Reach:
        """Look at each place that is named, and at those that it names, until there are no more."""
        found: dict[Any, _Variable] = {}
        total = _Mentions()
        total.update(direct)
        total.generators = {}  # Those travel in their request.
        while True:
            if not total.words.isdisjoint(self._state_names):
                total.places |= self._standing.places  # The initializer's objects may name them.
            total.add_loose_words()
            new = {key: holder for key, holder in total.places.items() if key not in found}
            if not new:
                break
            for key, holder in new.items():
                found[key] = self._look(holder, key[1], thorough)
                total.update(found[key].mentions)
        return _Reach([found[key] for key in found if key not in total.flags], total)

    def _look(self, holder: Any, name: str | None, thorough: bool) -> _Variable:
        """Return the variable for a place as it is now. Its notice is new only after a change."""
        old = self._variables.get((id(holder), name))
        is_usable = old is not None and not old.is_overtaken
        if old and is_usable and not (thorough and old.large_looks) and old.watch.is_same():
            return old
        new = _Variable(self, holder, name, thorough)
        if old and is_usable and old.notice.message.parts == new.notice.message.parts:
            new.notice = old.notice
        elif self._overtake_others(new) or old is not None:
            self._forget_reaches()
        self._variables[id(holder), name] = new
        return new

    def _overtake_others(self, new: _Variable) -> bool:
        """Have the variables that hold an object which `new` is about to change be sent again.

        Otherwise, if the parent undid that change, they would look as if the child had them.
        """
        others = list(self._variables.values()) if new.mutables else []
        sharing = [each for each in others if not each.mutables.isdisjoint(new.mutables)]
        changed = [each for each in sharing if not each.watch.is_same()]
        for variable in changed:
            variable.is_overtaken = True
        return bool(changed)


def _is_seeding(word: str) -> bool:
    return "seed" in word.lower() or word in ("setstate", "set_state", "bit_generator")


# ---- The child's side
#
# The `_Mirror` holds a tree of `_Twin`s, each the counterpart of one of the parent's objects.
# An `_Update` walks that tree along one new description. A key whose description is as last time is
# left alone, which is why the child's own changes stay.


class _Twin:
    """A child's object that follows one of the parent's, and the last description of that."""

    is_state = False  # The initializer has changed it.
    is_in_state = False  # It has changed a whole value that holds this one.
    digest = b""  # Ours of a whole value, when it was last in step with the parent's.
    members: Sequence[_Twin] = ()  # The twins of the objects in a whole value.

    def __init__(self, value: Any, serial: int = 0) -> None:
        self.value = value
        self.serial = serial  # That of the parent's object.
        self.whole: _Whole | None = None  # The last description, unless it follows key by key.
        self.last: dict[Any, Any] = {}  # For each key: a twin, or else its description.


class _Mirror:
    """In a child: brings globals and surroundings in line with the parent's notices."""

    ask_parent: Callable[..., Any]  # Calls a function there.
    has_begun = False  # The first request has been loaded.
    keeps_state = False  # What any request changes is state, and not only what the first does.
    pinned: Sequence[str] = ()  # The names in `env_update`.
    first_folder = ""  # The one in which we started.
    member_load: _MemberLoad | None = None

    def __init__(self) -> None:
        self.pending: list[_Frame] = []  # The notices that wait for the next request.
        self.surroundings: list[dict[Any, Any]] | None = None  # The parent's, as last told.
        self.classes: Mapping[int, type] = {}  # Those that came with the first request.
        self.dice = _Dice()  # The copies of generators that stay here.
        self.own_generators: dict[int, object] = {}  # The initializer has seeded them. By id.
        self.reloads: dict[str, int] = {}  # The parent's last `_reload_count` of each module.
        self.roots: dict[int, _Twin] = {}  # For namespaces and classes, by id.
        self.imported: dict[int, dict[str, Any]] = {}  # Each module's first small values, by id.
        # By their serial, and by their object's id. They live as long as a root leads to them.
        self.twins: weakref.WeakValueDictionary[int, _Twin] = weakref.WeakValueDictionary()
        self.twins_by_id: weakref.WeakValueDictionary[int, _Twin] = weakref.WeakValueDictionary()

    def add_twin(self, value: object, serial: int) -> _Twin:
        twin = self.twins[serial] = self.twins_by_id[id(value)] = _Twin(value, serial)
        return twin

    def catch_up(self, *stages: int) -> None:
        """Act on the notices of these stages. After an error, the parent must send all again."""
        # After an error all must be gone, so the later ones are put back only at the end.
        frames = [frame for frame in self.pending if frame.number in stages]
        later = [frame for frame in self.pending if frame.number not in stages]
        self.pending = []
        for frame in frames:
            before = _read_surroundings()
            try:
                func, args = frame.load(frame.payload(), "task")
            finally:
                # In the parent, what an import sets came before whatever the program set.
                if self.surroundings is not None:
                    _change_surroundings(_read_surroundings(), before)
            func(frame, *args)  # `_adopt_variable` or `_adopt_context`.
        self.pending = later

    def follow_surroundings(self, new: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
        """Apply what the parent has changed, and return its earlier surroundings."""
        old = self.surroundings
        if old is None:
            old, self.first_folder = _read_surroundings(), _working_folder()
            # Our locale and our filters stay as they are if `env_update` has set them.
            if any(name.startswith(("LC_", "LANG")) for name in self.pinned):
                old[1]["locale"] = new[1]["locale"]
            if "PYTHONWARNINGS" in self.pinned:
                old[2] = new[2]
        _change_surroundings(old, new)
        self.surroundings = new
        return old

    @contextlib.contextmanager
    def initializing(self, dice: _Dice) -> Iterator[None]:
        """Around a pool's initializer: note what it seeds and what it changes."""
        candidates = [generator for generator, _ in dice.streams] + _global_generators()
        before = {id(generator): _state_of(generator) for generator in candidates}
        yield
        for generator in candidates + _global_generators() if dice.may_seed else ():
            if _state_of(generator) != before.get(id(generator)):
                self.own_generators[id(generator)] = generator
        self.keeps_state = False
        for twin in list(self.twins.values()):
            if twin.digest:
                twin.is_state = _Digest(twin.value, None, self.classes).digest != twin.digest
                for member in twin.members if twin.is_state else ():
                    member.is_in_state = True


_mirror = _Mirror()


def _rebuild_reloaded(name: str, count: int) -> types.ModuleType:
    """Import a module, or reload it if the parent has."""
    if name not in sys.modules and os.path.isdir(_mirror.first_folder):
        os.chdir(_mirror.first_folder)  # The parent may have moved since. `catch_up` comes back.
    module = _rebuild_import(name)
    if count > _mirror.reloads.setdefault(name, count):
        _rebuild_import("importlib").reload(module)
        _mirror.reloads[name] = count
        _mirror.roots.pop(id(vars(module)), None)
        _mirror.imported.pop(id(vars(module)), None)
    return module


def _rebuild_blank(kind: type, default_factory: object) -> object:
    """Make an empty dict or plain object, for a `_Keyed` description to fill."""
    blank = _native(kind, "__new__")(kind)
    if default_factory is not None:
        blank.default_factory = default_factory
    return blank


class _MemberLoad:
    """While a whole value is loaded: finds our counterparts of its members, and updates them."""

    def __init__(self, serials: list[int], is_first: bool) -> None:
        self._serials = serials
        self._is_first = is_first  # The parent has not changed it, as far as we know.
        self.twins: list[_Twin] = []  # Keeps them until the value's own twin does.
        self.untouched: set[int] = set()  # The ids of those that keep their state.

    def counterpart(self, index: int, made: Any, is_blank: bool) -> Any:
        """Return the object that stands for a member: one that we have, or else `made`."""
        if index >= len(self._serials):
            return made
        twin = _mirror.twins.get(self._serials[index])
        twin = twin or _mirror.add_twin(made, self._serials[index])
        self.twins.append(twin)
        if twin.value is made:
            return made
        if self._is_first and (_mirror.keeps_state or twin.is_in_state):  # Our changes stay.
            self.untouched.add(id(twin.value))
        elif is_blank and type(twin.value) is type(made):  # `_fill_shared` fills it again.
            getattr(twin.value, "__dict__", {}).clear()
            twin.last = {}
        elif not _overwrite(twin.value, made):
            twin.value = made
        return twin.value


def _rebuild_shared(index: int, made: object, is_blank: bool) -> object:
    """Return our counterpart of a member, or else `made`. If that is blank, its state follows."""
    load = _mirror.member_load
    return made if load is None else load.counterpart(index, made, is_blank)


def _fill_shared(obj: Any, parts: tuple[Any, Any]) -> None:
    """Give a member its state, as `pickle` would."""
    (state, setter), load = parts, _mirror.member_load
    if state is None or (load is not None and id(obj) in load.untouched):
        return
    if setter is None and hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
    else:
        (setter or _fill_state)(obj, state)


def _adopt_variable(frame: _Frame, module: Any, place: Any, description: Any) -> None:
    """Bring one global of `module`, or all the attributes of a class, in line."""
    is_class = isinstance(place, type)
    holder: Any = place if is_class else vars(module)
    home = _home_of_place(holder, None if is_class else place)
    update = _Update(frame, home, is_trusted=frame.number == _AFTER_LOAD and not _mirror.has_begun)
    root = _mirror.roots.setdefault(id(holder), _Twin(holder))
    if is_class:
        return update.apply_parts(root, description, ".".join(home))
    if _STAND_IN in holder:
        holder[_STAND_IN].owned.add(place)
    elif place not in root.last:
        # Code that we could not see into may have assigned it, and that too is to stay.
        if id(holder) not in _mirror.imported:
            atoms = {name: value for name, value in holder.copy().items() if _is_small_atom(value)}
            _mirror.imported[id(holder)] = atoms
        imported = _mirror.imported[id(holder)].get(place, _MISSING)
        if imported is not _MISSING and description == pickle.dumps(imported, 5):
            root.last[place] = description
    update.apply(root, place, description, ".".join(home))


class _Update:
    """Applies one notice in a child. Errors name the value by its `label`."""

    def __init__(self, frame: _Frame, home: tuple[str, str], is_trusted: bool) -> None:
        self._frame, self._home = frame, home
        self._is_trusted = is_trusted  # The values have just come by value, so they are right.
        self._visited: set[int] = set()

    def apply(self, owner: _Twin, key: Any, new: Any, label: str) -> None:
        """Apply the description of one key of `owner`, if it differs from the last."""
        current = self._entries(owner.value).get(key, _MISSING)
        is_first, last = key not in owner.last, owner.last.get(key)
        value = current  # What the key is to hold.
        if new is None:  # We keep our own, unless that would be other code than the parent runs.
            if _is_code(current) and not isinstance(current, type) and not self._is_trusted:
                raise _cannot_follow(label)
        elif type(new) is bytes:  # A number or a short string, or else the key is deleted.
            is_same = _is_small_atom(current) and pickle.dumps(current, 5) == new
            if new != last and not is_same and not (is_first and self._stays(key, current)):
                value = pickle.loads(new) if new else _MISSING
        else:  # An object. Unless the parent has rebound the key, our own rebinding stays.
            is_same_object = type(last) is _Twin and last.serial == new.serial
            find = self._find_keyed if type(new) is _Keyed else self._find_whole
            twin, is_replaced = find(new, current, is_same_object, is_first and key, label)
            if twin is not None and (is_replaced or not is_same_object):
                value = twin.value
            new = twin
        if value is not current:
            self._assign(owner.value, key, value)
        owner.last[key] = new

    def apply_parts(self, twin: _Twin, new: _Keyed, label: str) -> None:
        """Apply the description of each key of a twin, and delete those that the parent lacks."""
        if new.serial in self._visited:
            return
        self._visited.add(new.serial)
        entries, old_keys = self._entries(twin.value), list(twin.last)
        is_dict = entries is twin.value
        for key in old_keys or list(entries):  # At first, our import's keys count as the last.
            if key not in new.parts:
                self.apply(twin, key, b"", label)
                del twin.last[key]
        for key, part in new.parts.items():
            self.apply(twin, key, part, f"{label}[{key!r}]" if is_dict else f"{label}.{key}")
        if is_dict and old_keys != list(new.parts):  # Their order counts too.
            twin.last = {key: twin.last[key] for key in new.parts}
            for key in new.parts if list(entries) != list(new.parts) else ():
                if key in entries:
                    entries[key] = entries.pop(key)

    @staticmethod
    def _entries(holder: Any) -> Any:
        if issubclass(type(holder), type):
            return _followed_body(holder)
        return holder if isinstance(holder, dict) else vars(holder)

    def _assign(self, holder: Any, key: Any, value: object) -> None:
        if issubclass(type(holder), type):
            hook = _native(type(holder), "__delattr__" if value is _MISSING else "__setattr__")
            hook(holder, key) if value is _MISSING else hook(holder, key, value)
        elif value is _MISSING:
            del self._entries(holder)[key]
        else:
            self._entries(holder)[key] = value

    def _stays(self, key: object, current: object) -> bool:
        """Tell whether our own value of a key stays, when the parent first describes it."""
        if self._is_trusted or current is _MISSING:
            return self._is_trusted
        if key in _mirror.pinned and type(current) is str and current == os.getenv(str(key)):
            return True  # As in a copy of `os.environ`.
        names = _per_process_names(self._home[0])
        return (key, "default") in names if _is_definition(current) else key in names

    @staticmethod
    def _is_taken(value: object) -> bool:
        """Tell whether `value` follows another object, as after the parent has rebound one name."""
        twin = _mirror.twins_by_id.get(id(value))
        return twin is not None and twin.value is value

    def _find_keyed(
        self, new: _Keyed, current: Any, is_same_object: bool, _first_key: object, label: str
    ) -> tuple[_Twin | None, bool]:
        """Return the twin for a description, brought up to date, and whether its object is new.

        A new twin takes over the key's `current` object if that is of the same kind, so that all
        who hold it see the changes. Otherwise it starts from a blank one.
        """
        twin = _mirror.twins.get(new.serial)
        if twin is None:
            blank = self._frame.load(new.blank, "task") if new.blank else {}
            if type(current) is not type(blank):
                if self._is_trusted or (None in new.parts.values() and type(blank) is not dict):
                    return None, False  # It would lack a part, so we make our own when we need it.
            elif self._is_taken(current):  # Only what cannot travel is of use in it.
                self._entries(blank).update(self._entries(current))
            else:
                blank = current
            twin = _mirror.add_twin(blank, new.serial)
        elif is_same_object and type(current) is type(twin.value):
            twin.value = current  # We may have rebound it.
        self.apply_parts(twin, new, label)
        return twin, False

    def _find_whole(
        self, new: _Whole, current: Any, is_same_object: bool, first_key: object, label: str
    ) -> tuple[_Twin | None, bool]:
        """Do the same for a value that is compared as a whole.

        `first_key` is the key if this is its first description, and else false.
        """
        twin = _mirror.twins.get(new.serial)
        if twin is not None and twin.whole is not None and twin.whole.digest == new.digest:
            return twin, False
        if twin is None:
            value, members = self._choose(new, current, first_key, label)
            twin = _mirror.twins.get(new.serial) or _mirror.add_twin(value, new.serial)
        else:  # The parent has changed it in place, or else we know it only as a member.
            self._check_conflict(twin, current if is_same_object else twin.value, label)
            members = self._own_members(new, twin.value) if twin.whole is None else None
            if members is None:
                value, members = self._load(new, label, is_first=twin.whole is None)
                if value is not twin.value and not _overwrite(twin.value, value):
                    twin.value = value
        self._settle(twin, new, members)
        return twin, True

    def _settle(self, twin: _Twin, new: _Whole, members: list[_Twin]) -> None:
        """Note that a twin is in step with this description."""
        twin.whole, twin.digest = new, b""
        twin.members = [member for member in members if member is not twin]
        for serial, ticket in new.tickets:
            if member := _mirror.twins.get(serial):
                _mirror.dice.add_copy(member.value, ticket)
        is_mutable = not (_is_definition(twin.value) or _is_fixed(twin.value))
        if _mirror.keeps_state and new.digest and is_mutable:
            twin.digest = new.digest if new.data is None else self._digest(twin.value).digest

    def _digest(self, value: object) -> _Digest:
        return _Digest(value, self._home, _mirror.classes)

    def _own_members(self, new: _Whole, value: object) -> list[_Twin] | None:
        """If `value` is just like the parent's, return the twins of its members. Else None."""
        has_no_others = new.members in ([], [new.serial])
        if self._is_trusted and has_no_others:  # This spares a large array's hash.
            return []
        ours = self._digest(value)
        if ours.digest != new.digest and not self._is_trusted:
            return None
        pairs = list(zip(new.members, ours.members, strict=False))
        for serial, member in pairs:  # Equal is not enough if another object stands for it.
            twin = _mirror.twins.get(serial)
            is_other = twin.value is not member if twin else self._is_taken(member)
            if is_other and not self._is_trusted:
                return None
        return [_mirror.twins.get(key) or _mirror.add_twin(each, key) for key, each in pairs]

    def _choose(self, new: _Whole, current: Any, first_key: object, label: str) -> tuple[Any, Any]:
        """Return our own value if it will do, or else the parent's; and the twins in that."""
        is_free = current is not _MISSING and not self._is_taken(current)
        if is_free and not new.digest and first_key and _generator_in(current):
            return current, []
        if self._is_trusted or (is_free and not _is_small_atom(current)):
            members = self._own_members(new, current)
            if members is not None:
                return current, members
        if first_key and self._stays(first_key, current):
            return current, []
        value, members = self._load(new, label, is_first=bool(first_key))
        # Closures of one name may be many, so one that differs is not known to be this one.
        is_same = is_free and first_key and not getattr(current, "__closure__", None)
        if is_same and _overwrite(current, value):  # Then our views of it stay views.
            value = current
            if twin := _mirror.twins.get(new.serial):
                members.append(_mirror.add_twin(current, twin.serial))
        return value, members

    def _load(self, new: _Whole, label: str, is_first: bool) -> tuple[Any, list[_Twin]]:
        load = _mirror.member_load = _MemberLoad(new.members, is_first)
        try:
            if new.data is None:
                return _mirror.ask_parent(_Token.fetch, new.serial, new.digest, label), load.twins
            return self._frame.load(new.data, "task"), load.twins
        finally:
            _mirror.member_load = None

    def _check_conflict(self, twin: _Twin, current: object, label: str) -> None:
        """Raise if overwriting a value would lose state that this child has put there."""
        is_watched = _mirror.keeps_state and twin.digest
        if twin.is_state or (is_watched and self._digest(current).digest != twin.digest):
            raise RuntimeError(
                f"{label} was changed in place both by the parent and by this worker or its "
                "initializer, and one change would be lost. Keep the worker's part under another "
                "name, or have the parent assign a new value to it"
            )


def _overwrite(target: Any, source: Any) -> bool:
    """Give `target` the contents of `source`, so that all who hold it see them; or return False."""
    kind = type(target)
    if kind is not type(source):
        return False
    if kind in (list, bytearray):
        target[:] = source
    elif kind in (set, dict):
        target.clear()
        target.update(source)
    elif kind is types.FunctionType:
        return _overwrite_function(target, source)
    elif _is_array(target) and hasattr(target, "requires_grad"):
        target.data, target.grad = source.data, None
        target.requires_grad = source.requires_grad
    elif _full_name(kind) == "numpy.ndarray" and _layout(target) == _layout(source):
        # The memory of a view may be another global's, a file's or another process's.
        if not (target.flags.owndata and target.flags.writeable) or is_shared(source):
            return False
        target[...] = source
    else:
        return False
    return True


def _overwrite_function(target: Any, source: Any) -> bool:
    """Do the same for a function, if both are the same definition."""
    identity = operator.attrgetter("__qualname__", "__code__.co_freevars")
    if identity(target) != identity(source) or target.__globals__ is not source.__globals__:
        return False
    if target.__name__ == "<lambda>" and target.__code__ != source.__code__:
        return False  # Its name does not tell that it is the same function.
    for name in "__code__", "__defaults__", "__kwdefaults__", "__dict__", "__doc__":
        setattr(target, name, getattr(source, name))
    for ours, theirs in zip(target.__closure__ or (), source.__closure__ or (), strict=True):
        for contents in gc.get_referents(theirs):
            ours.cell_contents = target if contents is source else contents
    return True


@functools.cache
def _per_process_names(module: str) -> set[object]:
    """Return the names and keys that a module's import derives from the pid or from `env_update`.

    Only its source can tell: the parent's value differs from ours just as if it had been assigned.
    """
    variables = getattr(sys.modules.get(module), "__dict__", {})
    if _STAND_IN in variables or not hasattr(loader := variables.get("__loader__"), "get_source"):
        return set()
    source = loader.get_source(module) or ""  # type: ignore[union-attr]
    # A text stands in a tuple, to keep it apart from a variable of the same name.
    sources: set[object] = {"getpid", "is_main_proc", *zip(_mirror.pinned)}
    derived = sources.copy()
    own = _own_modules(module.partition(".")[0])
    for other in itertools.takewhile(lambda each: each is not variables, own.namespaces):
        if other["__name__"].rpartition(".")[2] in source:  # It may import from that one.
            derived |= _per_process_names(other["__name__"])
    if not any(str(word) in source for word in (*derived, *_mirror.pinned)):
        return set()
    finder = _Derivation(derived)
    finder.visit(_rebuild_import("ast").parse(source), derived, False)
    return (finder.keys | derived) - sources


class _Derivation:
    """Goes through a module's syntax tree in order, and gathers what depends on some words."""

    def __init__(self, words: set[object]) -> None:
        self._ast = _rebuild_import("ast")
        self.keys: set[object] = set()  # The attributes and keys whose values depend on them.

    def _uses(self, node: Any, words: set[object]) -> bool:
        if node is None or isinstance(node, self._ast.Dict):  # A dict is judged key by key.
            return False
        for part in self._ast.walk(node):
            is_text = isinstance(part, self._ast.Constant)
            if ((part.value,) if is_text else self._word(part)) in words:
                return True
        return False

    def _word(self, node: Any) -> object:
        if isinstance(node, self._ast.Subscript):
            node = node.slice
        if isinstance(node, self._ast.Constant):
            return node.value
        return getattr(node, "id", None) or getattr(node, "attr", _MISSING)

    def visit(self, node: Any, words: set[object], is_chosen: bool) -> None:
        """Add to `words` the variables that depend on them. `is_chosen`: an `if` above it does."""
        ast = self._ast
        if isinstance(node, ast.FunctionDef):
            inner = set(words)
            for statement in node.body:
                self.visit(statement, inner, False)
            if "return" in inner:
                words.add(node.name)
            if self._uses(node.args, words):
                self.keys.add((node.name, "default"))
            return
        pairs = []
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                pairs += [(each, node.value) for each in getattr(target, "elts", [target])]
        elif isinstance(node, ast.Return):
            pairs = [(ast.Name("return"), node.value)]
        elif isinstance(node, ast.Dict):
            pairs = list(zip(node.keys, node.values, strict=True))
        elif isinstance(node, ast.Call) and self._word(node.func) in ("append", "add"):
            pairs = [(getattr(node.func, "value", None), each) for each in node.args]
        elif isinstance(node, ast.keyword):
            pairs = [(ast.Constant(node.arg), node.value)]
        for target, value in pairs:
            if is_chosen or self._uses(value, words):
                (words if isinstance(target, ast.Name) else self.keys).add(self._word(target))
        is_chosen = is_chosen or (isinstance(node, ast.If) and self._uses(node.test, words))
        for child in ast.iter_child_nodes(node):
            self.visit(child, words, is_chosen)


# ==== Process =====================================================================================
#
# The one protocol, the child's loop that serves it, and the parent's core that drives it. The
# parts, in order: replies; calls to the top process; logs; the `_Context` of a request; heads;
# batches; the child's loop; the core, with a walk through one `submit`; our own exit; handles.
#
# A child gets one request at a time, and answers with _VALUE or _ERROR:
#
#   _CALL     Call a function.
#   _KEEP     The same, and keep the result.
#   _METHOD   Call a method of that result.
#   _STREAM   Call a method of `_Producers`, which iterates over what such methods return.
#   _BATCH    Call a function for each of some items.
#
# A request may need frames to go ahead of it, which get no reply:
#
#   _NOTICE   Call a function of ours when the request comes. If that fails, the answer is _REFUSAL:
#             an _ERROR, after which the parent sends all notices again.
#   _HEAD     Keep this pickled function under the frame's number, for requests to name.
#   _FORGET   Let go of that.
#
# Unasked, a child may send _UPCALL, which names a second wire that holds a _CALL for the parent,
# and _EXIT with its status.

_CALL, _KEEP, _METHOD, _STREAM, _BATCH, _HEAD, _FORGET = range(2, 9)
_VALUE, _ERROR, _REFUSAL, _UPCALL, _EXIT = range(9, 14)
_LONE = 4  # A request's flag: its sender makes one call after another, so polling pays.
_TRACKED = 8  # Another: its sender wants to know how far it has come.
_BY_HEAD = 16  # Another: in place of its function it has the number of a _HEAD.
# The phases of a request in the child. A batch is _FINISHED when its journal has all its results.
_LOADING, _RUNNING, _REPLYING, _FINISHED = range(4)

_MAX_DEPTH = 16
_GRACE = 1.0  # How long a child that is cancelled, lost or exiting has before it is killed.
_THREAD_GRACE = 5.0  # How long the threads of a failed or replaced child may hold up the others.
_ALLOWANCE = 30.0  # The least that a timeout leaves for loading a task, and for its reply.


class _EventLoop:
    """Runs coroutines to their end, all on one loop that is made for the first."""

    _runner: Any = None
    context: Any = None  # Their context variables, once there has been one.

    def finish(self, result: Any) -> Any:
        """Return `result`, or if it is a coroutine, what that returns."""
        if type(result) is not types.CoroutineType:
            return result
        if self._runner is None:
            import asyncio

            self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            self.context = _rebuild_import("contextvars").copy_context()
        return self._runner.run(result, context=self.context)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()


class _Producers:
    """The iterators of a worker's open streams, by their numbers.

    `open` and `next` return the next item in a list, or an empty list at the end. For an async
    generator, they and `close` return a coroutine.
    """

    def __init__(self, kept: list[Any], loop: _EventLoop) -> None:
        self._kept, self._loop = kept, loop
        self._sources: dict[int, Any] = {}

    def open(self, number: int, method: Any, args: Sequence[Any]) -> Any:
        source = self._loop.finish(_call_method(self._kept[0], method, args, {}))
        self._sources[number] = source if type(source) is types.AsyncGeneratorType else iter(source)
        return self.next(number)

    def next(self, number: int) -> Any:
        source = self._sources.get(number, ())
        if type(source) is types.AsyncGeneratorType:
            return self._next_async(source)
        return list(itertools.islice(source, 1))

    @staticmethod
    async def _next_async(source: Any) -> list[Any]:
        async for item in source:
            return [item]
        return []

    def close(self, number: int) -> Any:
        source = self._sources.pop(number, None)
        if type(source) is types.AsyncGeneratorType:
            return self._close_async(source)
        if type(source) is types.GeneratorType:
            source.close()
        return None

    @staticmethod
    async def _close_async(source: Any) -> None:
        await source.aclose()

    def close_all(self) -> None:
        """Close the streams, and then the object if it has a `close`."""
        try:
            for number in list(self._sources):
                self._loop.finish(self.close(number))
        finally:
            if self._kept and callable(close := getattr(self._kept.pop(), "close", None)):
                self._loop.finish(close())


class _Here:
    """This process's place in the family, and what it keeps as a child."""

    depth = 0  # How many processes are above it.
    top = _PROCESS_TOKEN  # The top process's token.
    hash_seed = str(int(_PROCESS_TOKEN[:7], 16) + 1)  # All children of one top agree on `hash()`.
    title = ""  # Its name in logs.
    number = 0  # How many children its group had started before it.
    forked = False  # It was started with `fork=True`.
    parent: _Wire | None = None  # The wire on which its requests come.
    scratch: mmap.mmap  # Its progress and its journal.
    ties: tuple[object, ...] = ()  # What must stay open until we exit.
    kept: list[Any] = []  # The object of a _KEEP request, or the call that a fork inherited.
    heads: dict[int, _ReceivedHead] = {}  # By their number.
    channels: list[tuple[int, _Wire]] = []  # Spare wires for upcalls, with their numbers.
    loop = _EventLoop()
    producers = _Producers(kept, loop)
    first_dice: _Dice | None = None  # The random generators that came with the first request.
    spare_memory: mmap.mmap | None = None  # Untouched. We give it up to report a MemoryError.


def _name_of(func: object) -> str:
    if type(func) is functools.partial:
        return _name_of(func.func)
    return func if type(func) is str else getattr(func, "__qualname__", None) or type(func).__name__


def _child_name(name: str | None, func: Any, args: Sequence[Any], kwargs: Any = ()) -> str:
    """Return a child's name. Raises TypeError if `name=` could have been meant for `func`."""
    if name is None:
        return _name_of(func)
    import inspect

    is_ambiguous = False
    with _Ignoring(TypeError, ValueError):  # It has no signature, or its call will fail anyway.
        signature = inspect.signature(func)
        given = {*signature.bind_partial(*args).arguments, *kwargs, *getattr(func, "keywords", ())}
        kind = signature.parameters["name"].kind if "name" in signature.parameters else None
        by_keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        is_ambiguous = kind in by_keyword and "name" not in given
    if is_ambiguous:
        raise TypeError(
            f"name={name!r} names the child, but {_name_of(func)} has a parameter `name` too; "
            "give that its value with functools.partial, or leave `name=` out"
        )
    return name


def _flush_prints() -> None:
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except Exception as error:
            if _is_interrupt(error):
                raise


# ---- Replies


def _traceback_text(error: BaseException) -> str:
    """Format an exception without our own frames, or as far as our limits allow."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    with _Ignoring(Exception):  # The import and the source lines take memory and a descriptor.
        import traceback

        return "".join(traceback.format_exception(type(error), error, frames))
    return _summary_of(error)


def _summary_of(error: BaseException) -> str:
    with _Ignoring(Exception):
        import traceback

        return "".join(traceback.format_exception_only(error)).strip()
    return _full_name(type(error))


def _make_room_to_report(error: BaseException) -> None:
    """Free what we can, since `error` may say that memory or descriptors have run out."""
    if isinstance(error, MemoryError):
        _Here.spare_memory = None
        frames = error.__traceback__
        while frames is not None:
            if frames.tb_frame.f_globals is not globals():
                with _Ignoring(RuntimeError):  # It is another thread's, and still runs.
                    frames.tb_frame.clear()
            frames = frames.tb_next
    if _Here.parent is not None:
        _Here.parent.reserve.release()


def _renew_room() -> None:
    if _Here.parent is not None:
        _Here.parent.reserve.refill()
    if _Here.spare_memory is None:
        # Only if as much again is left for the next request.
        with _Ignoring(OSError, MemoryError), mmap.mmap(-1, 8 << 20):
            _Here.spare_memory = mmap.mmap(-1, 8 << 20)


def _pack_error(packer: _Packer, error: BaseException) -> tuple[str, str, list[bytes]]:
    """Return an exception's texts, and pickles of it and its causes, which may each fail alone."""
    summary = _summary_of(error)
    text = f"in process {os.getpid()}:\n{_traceback_text(error).rstrip()}"
    chain: dict[int, bytes] = {}
    link: BaseException | None = error
    with _Ignoring(Exception):
        while link is not None and id(link) not in chain:
            chain[id(link)], link = b"".join(packer.pack(link)), link.__cause__
    if _Here.parent is not None:
        _renew_room()
    return summary, text, list(chain.values())


def _unpack_error(frame: _Frame, summary: str, text: str, pickles: list[bytes]) -> BaseException:
    """Return the child's exception, caused by its traceback, caused by its own causes."""
    rebuilt = []
    with _Ignoring(Exception):
        for data in pickles:
            rebuilt.append(frame.load(data))
    chain = list(itertools.takewhile(lambda link: isinstance(link, BaseException), rebuilt))
    error, *causes = chain or [RemoteError(summary)]
    for effect, cause in itertools.pairwise([error, _RemoteTraceback(text), *causes]):
        BaseException.__setattr__(effect, "__cause__", cause)
    return error  # type: ignore[no-any-return]


_NOT_LOADED = "The child's result could not be loaded in the parent."


def _add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, which a frozen dataclass would refuse."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def _load_reply(frame: _Frame) -> tuple[Any, BaseException | None]:
    """Return a reply's value and its error."""
    try:
        if frame.kind == _VALUE:
            return frame.decode(), None
        error = _unpack_error(frame, *pickle.loads(frame.payload()))
        if frame.attachments is not None:
            frame.attachments.close()
        return None, error
    except BaseException as failure:
        if _is_interrupt(failure):
            raise
        _add_note(failure, _NOT_LOADED)
        return None, failure


def _open_reply(frame: _Frame) -> Any:
    """Return a reply's value, or raise its error."""
    value, error = _load_reply(frame)
    if error is None:
        return value
    try:
        raise error
    finally:
        del error  # Its traceback holds this frame, and with it the callers' handles.


def _reply_packer(wire: _Wire, frame: _Frame) -> _Packer:
    packer = _Packer(wire.buffers)
    if wire is _Here.parent:
        packer.known_classes = frame.classes, _Identity.in_parent
    return packer


def _answer(wire: _Wire, frame: _Frame, run: Callable[[_Wire, _Frame], _Message]) -> None:
    """Run one request and reply. KeyboardInterrupt passes on, and so does a task's SystemExit."""
    try:
        reply = run(wire, frame)
    except BaseException as error:
        _make_room_to_report(error)
        if _ends_child(error) if wire is _Here.parent else _is_interrupt(error):
            raise
        packer, kind = _reply_packer(wire, frame), _REFUSAL if frame.is_refused else _ERROR
        reply = _encode(_pack_error(packer, error), packer, kind, frame.number)
    _flush_prints()
    wire.send(reply)


def _ends_child(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt | SystemExit)


# ---- Calls to the top process


def _call_top(func: Callable[..., T], args: Sequence[Any], kwargs: Mapping[str, Any]) -> T:
    """Have the parent make this same call, unless we are the top."""
    if _Here.parent is None:
        return func(*args, **kwargs)
    result: T = _open_reply(_upcall(_call_top, (func, args, kwargs)))
    return result


def _ask_parent(func: Callable[..., Any], *args: Any) -> Any:
    """Call a function of ours in the parent, and load its result as a part of a task."""
    reply = _upcall(func, args)
    return reply.decode("task") if reply.kind == _VALUE else _open_reply(reply)


def _upcall(func: Callable[..., Any], args: Sequence[Any]) -> _Frame:
    """Have the parent call `func(*args)`, and return the frame of its reply."""
    if _Here.parent is None or _Here.parent.closed:
        raise ProcConnectionDied("a plain fork of a child cannot call the top process")
    number, wire, far_end = _take_channel()
    try:
        packer = _Packer(wire.buffers)
        packer.home = _Here.top
        message = _encode((func, args), packer, _CALL)
        _flush_prints()
        _Here.parent.send(_encode(far_end, _Packer(), _UPCALL, number))
        del far_end  # A copy left here would hide EOF.
        wire.send(message)
        wire.await_frame()
    except BaseException:
        wire.close()
        raise
    reply = wire.take()
    _Here.channels.append((number, wire))
    return reply


def _take_channel() -> tuple[int, _Wire, _Wire | None]:
    """Return a wire that no other call uses, its number, and its far end if it is new.

    Wires are used again because on Windows each takes two TCP ports, for minutes.
    """
    with _Ignoring(IndexError):
        number, wire = _Here.channels.pop()
        if not (wire.closed or wire.poll(0)):  # An interrupt makes the parent close its end.
            return number, wire, None
    ours, theirs = _socket_pair()
    return next(_numbers), _private(_Wire(ours)), _Wire(theirs)


def _run_upcall(wire: _Wire, frame: _Frame) -> _Message:
    func, args = frame.decode("home")
    return _encode(func(*args), _Packer(wire.buffers), _VALUE)


class _TrackerHook:
    """In a child: an import finder that has `multiprocessing` use the top's resource tracker.

    That process destroys named semaphores and shared memory when the program ends. One of our own
    would destroy them when this child ends, or be killed with it and leave them. Only private
    names can say which to use; `multiprocessing` sets the same in its own children.
    """

    _MODULE = "multiprocessing.resource_tracker"

    @classmethod
    def install(cls) -> None:
        if cls._MODULE in sys.modules:
            cls._adapt(sys.modules[cls._MODULE])
        elif _PASSES_FILES:
            sys.meta_path.insert(0, cls)

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: object = None) -> Any:
        if name != cls._MODULE:
            return None
        spec = _rebuild_import("importlib.machinery").PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), cls._adapt(module))
        return spec

    @classmethod
    def _adapt(cls, module: Any) -> None:
        """Fetch the descriptor on first use, since many libraries import this and never use it."""
        tracker = module._resource_tracker
        if vars(tracker).get("_fd") is None:
            body = {"_fd": functools.cached_property(cls._fetch), "__del__": lambda _: None}
            tracker.__class__ = type("ResourceTracker", (module.ResourceTracker,), body)
            vars(tracker).pop("_fd", None)

    @staticmethod
    def _fetch(_tracker: object) -> int | None:
        with _Ignoring(ProcConnectionDied):  # A plain fork starts its own.
            fd: int = _ask_parent(_TrackerHook._lend).detach()
            return fd
        return None

    @staticmethod
    def _lend() -> _Later:
        file = _File(os.dup, _rebuild_import(_TrackerHook._MODULE).getfd())
        return _Later(lambda pickler: _Step(_attached, pickler.attach(file)))


# ---- Logs
#
# A child's record is taken where `logging` would give it to handlers, and so after the child's
# levels and filters. The top process makes it anew with its own record factory, and handles it.


class _Logs:
    """In a child: sends records to the top process, and follows the levels there."""

    forwarded = False  # In any process: the children that start from now on do so.
    levels: dict[str, int] = {}  # The top's, for the root and the loggers that have one.
    _makers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # Handlers' modules.
    _placeholder: Any = None

    @staticmethod
    def version() -> object:
        """Return an object that differs after any change of a level, or of having handlers."""
        root = sys.modules["logging"].root
        # `logging` has no hook for the first, but it empties this cache.
        return root._cache.setdefault("version", object()), not root.handlers

    @staticmethod
    def loggers() -> list[Any]:
        logging = sys.modules["logging"]
        named = list(logging.root.manager.loggerDict.values())
        return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]

    @classmethod
    def tops_levels(cls) -> dict[str, int]:
        if _Here.parent is not None and cls.levels:
            return cls.levels
        return {each.name: each.level for each in cls.loggers() if each.level or not each.parent}

    @classmethod
    def begin(cls) -> None:
        """Start forwarding, by replacing three methods of `logging.Logger` in this process."""
        logging = _rebuild_import("logging")
        cls.forwarded, _Context._latest = True, None
        for logger in cls.loggers() if _Here.forked else ():
            logger.handlers = []  # They are copies of the parent's.
        if cls._placeholder is None:
            cls._placeholder = logging.NullHandler()
            # These have no hooks, and a handler would miss all that is not propagated to it.
            logger_class, add_handler = logging.Logger, logging.Logger.addHandler
            logger_class.callHandlers = lambda self, record: cls._handle(self, record)
            logger_class.getEffectiveLevel = lambda self: min(cls._thresholds(self))
            logger_class.addHandler = lambda self, hdlr: add_handler(self, cls._note_maker(hdlr))

    @classmethod
    def follow(cls, levels: dict[str, int], has_handlers: bool) -> None:
        """Take the top's levels. If its root has handlers, ours seems to, for `basicConfig`."""
        root = sys.modules["logging"].root
        root.addHandler(cls._placeholder) if has_handlers else root.removeHandler(cls._placeholder)
        earlier, cls.levels = cls.levels, levels
        for name in levels.keys() | earlier.keys():
            if levels.get(name) != earlier.get(name):
                sys.modules["logging"].getLogger(name).setLevel(levels.get(name, 0))

    @classmethod
    def _note_maker(cls, handler: T) -> T:
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame and getattr(frame.f_globals.get("__spec__"), "_initializing", False):
            cls._makers[handler] = frame.f_globals.get("__name__")
        return handler

    @classmethod
    def _thresholds(cls, logger: Any) -> tuple[int, int]:
        """Return the lowest level that our own handlers get, and that the top's do."""
        line = _lineage(logger)
        own = next(filter(None, (each.level for each in line)), 0)
        return own, _tops_threshold([(each.name, each.level) for each in line], cls.levels)

    @classmethod
    def _handle(cls, logger: Any, record: Any) -> None:
        """Give a record to the top's handlers, and then to those that only we have."""
        line, handlers, origins = _lineage(logger), [], []
        for each in line:
            own = [handler for handler in each.handlers if handler is not cls._placeholder]
            origins += [(cls._makers.get(handler), _destination(each, handler)) for handler in own]
            handlers += own
            if not each.propagate:
                break
        doubles, own_threshold = set[int](), cls._thresholds(logger)[0]
        try:
            settings = [(each.name, each.level, each.propagate) for each in line]
            filters = list(map(_name_of, logger.filters))
            args = _pack_record(record), settings, filters, origins
            doubles = _call_top(_handle_record, args, {})
        except Exception as error:
            if _is_interrupt(error):
                raise
            if not isinstance(error, OSError | ProcConnectionDied):
                cls._placeholder.handleError(record)
            elif not handlers:  # We have no way up, and so do as with no handlers at all.
                handlers = list(filter(None, [sys.modules["logging"].lastResort]))
        for index, handler in enumerate(handlers):
            if index not in doubles and record.levelno >= max(handler.level, own_threshold):
                handler.handle(record)


def _lineage(logger: Any) -> list[Any]:
    return [logger, *_lineage(logger.parent)] if logger else []


def _tops_threshold(childs_levels: list[tuple[str, int]], levels: Mapping[str, int]) -> int:
    """Return a logger's effective level: by the top's levels, and where it has none the child's."""
    return next(filter(None, (levels.get(name, level) for name, level in childs_levels)), 0)


def _destination(logger: Any, handler: Any) -> object:
    """Name the file or the standard stream to which a logger's handler writes, or return None."""
    name = getattr(handler, "baseFilename", None) or getattr(vars(handler).get("stream"), "name", 0)
    return (logger.name, name) if type(name) is str else None


def _pack_part(value: Any, depth: int = 2) -> Any:
    """Return a part of a record in a form that always travels. `_unpack_part` undoes it."""
    if type(value) in _ATOMS:
        return value
    digest = _Digest(value, None, {})
    if digest.is_whole and digest.data is not None:
        return [digest.data, _repr_of(value)]
    if depth and type(value) is dict and all(map(_is_key, value)):
        return {key: _pack_part(part, depth - 1) for key, part in value.items()}
    if depth and type(value) is tuple:
        return tuple(_pack_part(part, depth - 1) for part in value)
    return _repr_of(value)


def _repr_of(value: object) -> str:
    with _Ignoring(Exception):
        return repr(value)
    return object.__repr__(value)


def _unpack_part(part: Any) -> Any:
    if type(part) is list:
        with _Ignoring(Exception):
            return pickle.loads(part[0])
        return part[1]
    if type(part) is dict:
        return {key: _unpack_part(value) for key, value in part.items()}
    return tuple(map(_unpack_part, part)) if type(part) is tuple else part


def _pack_record(record: Any) -> tuple[dict[str, Any], str | None, Any]:
    """Return a record's fields, its text and its exception."""
    fields = vars(record) | {"processName": _Here.title}
    error = record.exc_info[1] if type(fields.pop("exc_info")) is tuple else None
    text = None
    with _Ignoring(Exception):  # The top's handlers will report that.
        text = record.getMessage()
    packed = {key: _pack_part(value) for key, value in fields.items()}
    return packed, text, _pack_logged_error(error, set())


def _pack_logged_error(error: Any, seen: set[int]) -> Any:
    """Return an exception with its traceback's places, what led to it, and its group's members."""
    if error is None or id(error) in seen:
        return None
    seen, places, entry = seen | {id(error)}, [], error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        places.append((code.co_filename, code.co_name, entry.tb_lineno or 0))
        entry = entry.tb_next
    link = "__cause__" if error.__suppress_context__ else "__context__"
    earlier = _pack_logged_error(getattr(error, link), seen)
    group = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    members = [_pack_logged_error(member, seen) for member in group]
    return _pack_part(error), _summary_of(error), places, link, earlier, members


def _unpack_logged_error(packed: Any, error: Any = None) -> Any:
    """Return an exception whose traceback shows the child's places. A group has its members."""
    if packed is None:
        return None
    part, summary, places, link, earlier, members = packed
    error, entry = _unpack_part(part) if error is None else error, None
    if not isinstance(error, BaseException):
        error = RemoteError(summary)
    for file, name, line in reversed(places):  # A generator has a frame that need never run.
        code = (lambda: (yield)).__code__.replace(co_filename=file, co_name=name, co_qualname=name)
        entry = types.TracebackType(entry, types.FunctionType(code, {})().gi_frame, -1, line)
    for packed_member, member in zip(members, getattr(error, "exceptions", ()), strict=False):
        _unpack_logged_error(packed_member, member)
    BaseException.__setattr__(error, link, _unpack_logged_error(earlier))
    return BaseException.with_traceback(error, entry)


def _unpack_record(packed: dict[str, Any], text: str | None, packed_error: Any) -> Any:
    """Make a record with the top's own factory, from what `_pack_record` has returned."""
    logging, fields = sys.modules["logging"], _unpack_part(packed)
    message, args = fields.pop("msg"), fields.pop("args")
    is_same = text is None or type(message) is dict
    with _Ignoring(Exception):  # A part may have become its repr, or show its address.
        is_same = is_same or text == (str(message) % args if args else str(message))
    if not is_same and (args or isinstance(message, str)):
        message, args = text, ()
    place = [fields[key] for key in ("name", "levelno", "pathname", "lineno")]
    error = _unpack_logged_error(packed_error)
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    rest = exc_info, fields["funcName"], fields["stack_info"]
    args = (args,) if isinstance(args, dict) and args else args  # A record unwraps a lone dict.
    record = logging.getLogRecordFactory()(*place, message, args, *rest)
    fields["relativeCreated"] = record.relativeCreated + 1000 * (fields["created"] - record.created)
    if not record.levelname.startswith("Level "):  # Or else only the child has a name for it.
        del fields["levelname"]
    vars(record).update(fields)
    return record


def _nearest_loggers(known: dict[str, Any], settings: Any) -> list[Any]:
    """Return our loggers that a child's record reaches. None is made, since it would stay."""
    propagates = {name: propagate for name, _, propagate in settings}
    name = settings[0][0]
    while name not in known and propagates.get(name, True):
        name = name.rpartition(".")[0] or "root"
    return _lineage(known.get(name))


def _handle_record(packed: Any, settings: Any, filters: list[str], origins: Any) -> set[int]:
    """In the top process: handle a child's record. Return which of its handlers we have too.

    `settings` has the name, level and `propagate` of its logger and of those above that. They count
    only where we have none. `filters` names those that it has passed already.
    """
    logging = _rebuild_import("logging")
    record, known = _unpack_record(*packed), {each.name: each for each in _Logs.loggers()}
    line = _nearest_loggers(known, settings)
    levels = {each.name: each.level for each in line if each.level or not each.parent}
    names = sorted({*levels, *(each[0] for each in settings)} - {"root"}, reverse=True)
    childs_levels = {name: level for name, level, _ in settings}
    threshold = _tops_threshold([(n, childs_levels.get(n, 0)) for n in [*names, "root"]], levels)
    is_enabled = record.levelno >= threshold and record.levelno > logging.root.manager.disable
    if is_enabled and record.name in known:
        filterer = logging.Filterer()
        filterer.filters = [each for each in line[0].filters if _name_of(each) not in filters]
        verdict = not line[0].disabled and filterer.filter(record)
        is_enabled, record = verdict, verdict if type(verdict) is type(record) else record
    if is_enabled and line and (line[0].hasHandlers() or not origins):  # Or it would go to stderr.
        line[0].callHandlers(record)
    ours = {_destination(each, handler) for each in line for handler in each.handlers}
    return {
        index
        for index, (maker, destination) in enumerate(origins)
        if (destination in ours if destination else maker in sys.modules)
    }


# ---- What a child must know before a request


_serial_of = operator.attrgetter("serial")


class _Context(_Notice):
    """The state of this process that its pickles count on, and that can change as children run."""

    _latest: _Context | None = None
    _reducers: tuple[dict[Any, Any], dict[str, list[bytes]]] = {}, {}  # Ours, and them pickled.

    @classmethod
    def now(cls) -> _Context:
        """Return the latest, or a new one if anything has changed."""
        latest = cls._latest
        if latest is None or list(map(operator.call, latest._probes)) != latest._readings:
            latest = cls._latest = cls()
        return latest

    def __init__(self) -> None:
        # A reply may name these by their tokens alone. Older contexts keep the redefined ones.
        classes = _Identity.kept_for_children
        if not all(map(_is_scripts_class, list(classes.values()))):
            classes = {id(cls): cls for cls in list(classes.values()) if _is_scripts_class(cls)}
        self.keeps = _Identity.kept_for_children = classes
        self._probes = _quick_probes()
        self._probes += [
            sys.modules.__len__,  # An import may have found a folder that was missing before.
            functools.partial(getattr, sys, "path"),
            copyreg.dispatch_table.__len__,
            _Life.deaths.copy,
            classes.__len__,
        ]
        levels = None
        if _Logs.forwarded:
            self._probes.append(_Logs.version)
        self._readings = [_frozen_reading(probe()) for probe in self._probes]
        if _Logs.forwarded:
            levels = _Logs.tops_levels(), bool(sys.modules["logging"].root.handlers)
        tokens = set(map(_Identity.token_of, list(classes.values())))
        lives = _PROCESS_TOKEN, next(_Life.serials), set(_Life.alive), tokens
        args = _absolute_path(), self._pickled(), lives, levels, _read_surroundings()
        super().__init__("context", _encode((_adopt_context, args), _Packer(), _NOTICE))

    @classmethod
    def _pickled(cls) -> dict[str, list[bytes]]:
        """Return `copyreg`'s reducers. A child loads one only when it meets that class."""
        table = copyreg.dispatch_table.copy()
        if table != cls._reducers[0]:
            pickled: dict[str, list[bytes]] = {}
            for kind, reducer in table.items():
                with _Ignoring(Exception):  # Then the child does without it.
                    if _is_users_reducer(reducer):
                        name, data = _full_name(kind), dumps((kind, reducer))
                        pickled.setdefault(name, []).append(data)
            cls._reducers = table, pickled
        return {**_MessagePickler.lent_reducers, **cls._reducers[1]}


def _adopt_context(
    frame: _Frame, path: list[str], reducers: Any, lives: Any, levels: Any, surroundings: Any
) -> None:
    """In a child: act on a `_Context`."""
    earlier = _mirror.follow_surroundings(surroundings)
    if _Here.loop.context is not None:  # Some are context variables, of which it has its own.
        _Here.loop.context.run(_change_surroundings, earlier, surroundings)
    ours = _absolute_path()
    for index, entry in enumerate(path):
        if entry not in ours:
            sys.path.insert(index, entry)
    for entry, finder in sys.path_importer_cache.copy().items():
        if finder is None:  # The folder was missing when we last looked.
            del sys.path_importer_cache[entry]
    _MessagePickler.lent_reducers.update(reducers)
    process, newest, alive, tokens = lives
    for key, cls in _Identity.in_parent.copy().items():
        if _Identity.token_of(cls) not in tokens and key not in _mirror.classes:
            del _Identity.in_parent[key]
    _StandIn.forget(process, lambda serial: serial < newest and serial not in alive)
    if levels is not None and _Logs.forwarded:
        _Logs.follow(*levels)


# ---- Functions that many tasks share
#
# A function travels in its request, unless it serves a map or is submitted again and again. Then
# each child gets it once, as a "head".


class _Head(_Notice):
    """A function with its globals as they are now. Children keep it until this is dropped."""

    _group: Callable[[], _Group | None] | None = None

    def __init__(self, maker: _RequestMaker, func: object, packer: _Packer, thorough: bool) -> None:
        packer.for_many = True
        parts, self._pickler = packer.pickle(maker.follower.enclose(func, packer, thorough))
        self.number, self.sent = next(_numbers), packer.inventory()
        self.reach: _Reach = maker.note_reach(packer.reach)
        self.has_dice = packer.has_dice
        message = _Message(_HEAD, self.number, parts, packer.files, packer.flags)
        super().__init__(self.number, message)
        self._group = maker.group_ref

    @functools.cached_property
    def memo(self) -> Mapping[int, tuple[Any, ...]]:
        """The objects in the pickle by their id, each with its place in pickle's memo."""
        return self._pickler.memo.copy()

    def lend_to(self, packer: _Packer) -> None:
        """Have `packer` refer to the objects in this pickle, so that they keep their identity."""
        packer.references, packer.shells = self.memo, self._pickler._shells or {}
        packer.members = self.reach.all_members

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        group = self._group and self._group()
        if group and not _exiting() and not group.is_gone():
            _hub.post(group.forget, self.number)


def _watch_function(func: object, sent: _Inventory, budget: int) -> _Watch:
    """Return a watch on all that went into a pickle of `func`."""
    watch = _Watch(budget)
    for (_, name), variables in (sent.globals | sent.absent | sent.assigned).items():
        watch.add_name(variables, name)
        watch.add(variables.get(name))
    for cls in sent.classes.values():
        watch.add_class(cls)
    watch.add(func)
    watch.start()
    return watch


class _RecentHeads:
    """The heads of the functions that one group is given again and again.

    Pickling and loading a function is half of a small task's cost. But a head has to pass through
    the hub, so it pays only for a function that stays as it is.
    """

    def __init__(self) -> None:
        self.heads: dict[int, tuple[_Head, _Watch, object, object]] = {}  # By the function's id.
        self._misses: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def find(self, maker: _RequestMaker, call: Sequence[Any], context: _Context) -> _Head | None:
        """Return the head of a call's function, if it has one that is still right for this call."""
        func, args, kwargs = call
        if (entry := self.heads.get(id(func))) is None:
            return None
        head, watch, conditions, _ = entry
        is_same = conditions == self._conditions(context) and watch.is_same()
        if not (is_same and maker.follower.holds(head.reach)):
            self.heads.pop(id(func), None)
            return None
        self._misses[func] = 0
        if watch.has_data and not _ATOMS.issuperset(map(type, (*args, *kwargs.values()))):
            return None  # An argument may be among the function's globals too, and must stay so.
        return head

    @staticmethod
    def _conditions(context: _Context) -> object:
        return context, len(_StandIn.ever_sent), len(_StandIn.ever_assigned)

    def consider(
        self, maker: _RequestMaker, func: object, sent: _Inventory, context: _Context
    ) -> None:
        """After `func` has been pickled whole: make its head, less often the less that helps."""
        if type(func) not in (types.FunctionType, types.BuiltinFunctionType):
            return
        if id(func) in self.heads:  # It was the arguments that stood in the way.
            return
        misses = self._misses[func] = self._misses.get(func, 0) + 1
        if misses not in (2, 4, 16) and misses % 64:
            return
        watch = _watch_function(func, sent, budget=2000)
        if not (watch.is_blind or watch.has_hooks):
            head = _Head(maker, func, maker.packer(), thorough=False)
            is_covered = head.sent.globals.keys() <= sent.globals.keys()
            if head.message.size < 1 << 18 and is_covered and not head.has_dice:
                self.heads[id(func)] = head, watch, self._conditions(context), func
                _hub.post(maker.expire_caches)


class _ReceivedHead:
    """In a child: a function that many tasks share. It is loaded by the first that needs it."""

    def __init__(self, frame: _Frame) -> None:
        self._frame, self.number = frame, frame.number
        self._data = b""
        self.func: Any = None
        self._unpickler: Any = None  # The one that loaded the function, once that has worked.
        self._objects: dict[int, Any] = {}
        self._globals: dict[tuple[types.ModuleType, str], Any] = {}  # What came with it.
        self._watch: _Watch | None = None
        self._futile_watches = 0  # How many in a row were told of a change at once.
        self.next_position = -1  # In a map: the item after the last one that it served.
        if frame.attachments is not None:
            frame.attachments.is_reusable = True

    @property
    def classes(self) -> Mapping[int, type]:
        return self._frame.classes

    @property
    def dice(self) -> _Dice | None:
        dice: _Dice | None = self._frame.dice
        return dice

    def objects(self) -> dict[int, Any]:
        """Return the objects in the pickle, by their place in pickle's memo."""
        self._objects = self._objects or self._unpickler.memo.copy()
        return self._objects

    def refresh(self) -> None:
        """Make `func` as it was sent. It is loaded again only if it may have changed."""
        if self._watch is not None and self._watch.is_same():
            self._futile_watches = 0
            return
        self._load()
        self._futile_watches += 1
        if self._futile_watches <= 3 or not self._futile_watches % 256:
            self._watch = self._new_watch()

    def resume(self) -> None:
        """Make `func` as earlier items have left it."""
        if self._unpickler is None:
            self._load()
        for (module, name), value in self._globals.items():  # Other tasks bring their own.
            vars(module)[_STAND_IN].admit(vars(module), name, value)

    def _load(self) -> None:
        frame, self._watch, self._unpickler = self._frame, None, None
        self._data = self._data or frame.take_payload()
        frame.arrivals, unpickler = [], pickle.Unpickler(io.BytesIO(self._data))
        self.func = frame.load(unpickler, "task", pickle.Unpickler.load)
        self._unpickler, self._objects = unpickler, {}
        self._globals = {(module, name): value for module, name, value in frame.arrivals}

    def _new_watch(self) -> _Watch:
        watch = _Watch(budget=_NEVER)
        for (module, name), value in self._globals.items():
            watch.add_name(vars(module), name)
            watch.add(value)
        for cls in self.classes.values():
            watch.add_class(cls)
        watch.add(self.func)
        watch.start()
        return watch

    def discard(self) -> None:
        """Take a large head's data out of the script's globals, where it would stay for good."""
        if self._frame.end > 1 << 20 or self._frame.file_count:
            for (module, name), value in self._globals.items():
                if vars(module).get(name) is value and not _is_definition(value):
                    vars(module)[_STAND_IN].admit(vars(module), name, _MISSING)


# ---- Batches in the child
#
# An item or a result that is immutable travels as itself. Any other is copied at once, since its
# owner may change it, and travels as a list:
#
#   [pickle, descriptors]              an item or a result
#   [None, descriptors, exception]     an error, as `_pack_error` makes it

_BATCH_BYTES = 1 << 20


def _size_if_immutable(value: Any) -> int | None:
    """Return about how large a scalar, a string or a tuple of those is. Else return None."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value)
    if kind is tuple and _ATOMS.issuperset(map(type, value)):
        return sum(map(sys.getsizeof, value))
    return 0 if kind in _SCALARS else None


def _load_item(data: bytes) -> Any:
    return _ItemUnpickler(io.BytesIO(data)).load()


class _BatchRun:
    """Runs the items of one batch. Each result goes into the journal before the next item begins.

    So whenever we die, the parent has all the results so far, and knows which item was running.
    """

    def __init__(self, wire: _Wire, frame: _Frame) -> None:
        self._wire, self._frame = wire, frame
        numbers, self._start, self._items, self._until, options = pickle.loads(frame.payload())
        # `_Batch._prepare` has made all these, and `_Map` explains them.
        self._is_spread, self._chunksize, self._is_afresh, self._is_timed = options
        self._heads = [_Here.heads[number] for number in numbers]  # The function, then classes.
        frame.head = self._heads[0]
        self._results: list[Any] = []
        self._buffered_bytes = 0
        self._has_dice = bool(_mirror.dice.copies)  # Random generators need our attention.

    def reply(self) -> _Message:
        """Run as many items as the time and the journal allow, and at least one."""
        began, number = time.monotonic(), self._frame.number
        is_in_journal = self._run()
        _note_progress(number, _FINISHED if is_in_journal else _REPLYING)
        self._frame.head.next_position = self._start + len(self._results)
        self._frame.close()
        files, last = [], self._results[-1]
        if type(last) is list:  # Only the last can have descriptors: the journal takes none.
            files, last[1] = last[1], []
        reply = self._results, time.monotonic() - began, self._buffered_bytes
        return _Message(_VALUE, number, [pickle.dumps(reply, 5)], files, _NEEDS_CODE)

    def _run(self) -> bool:
        """Tell whether the journal has all the results."""
        # This loop is all that a tiny item costs, so it uses local names.
        number, chunksize, until = self._frame.number, self._chunksize, self._until
        is_spread, is_afresh, is_timed = self._is_spread, self._is_afresh, self._is_timed
        keep, note, now = self._results.append, _Here.scratch.write, time.monotonic
        count = memoryview(_Here.scratch)[_PROGRESS.size : _JOURNAL_START].cast("q")
        _Here.scratch.seek(_JOURNAL_START)
        encode, scalars, start, func = marshal.dumps, _SCALARS, self._start, None
        for done, item in enumerate(self._items, 1):
            try:
                if func is None or is_afresh:
                    func, has_dice = self._function(start + done - 1), self._has_dice
                if type(item) is list:
                    item, has_dice = self._load(*item), self._has_dice
                if is_timed:
                    _note_progress(number, _RUNNING)
                if has_dice:
                    result = self._call_with_dice(func, item, start + done - 1)
                else:
                    result = func(*item) if is_spread else func(item)
                if type(result) not in scalars:
                    result = self._copy(result)
            except BaseException as error:
                _make_room_to_report(error)
                if _ends_child(error):
                    raise
                packer = self._packer()
                result = [None, packer.files, _pack_error(packer, error)]
            keep(result)
            try:
                note(encode(result, 2))
            except ValueError:  # The journal is full, or this result has descriptors.
                return False
            count[0] = done
            # The clock comes after the count. That lets the parent take back the later items of a
            # batch that is overdue: see `_Batch.take_back`.
            if now() > until and not (start + done) % chunksize:
                break
        return True

    def _function(self, position: int) -> Any:
        """Return the function for an item, with fresh globals if that starts a `map`'s chunk."""
        if self._is_timed:
            _note_progress(self._frame.number, _LOADING)
        is_new_here = position == self._start and position != self._frame.head.next_position
        is_due = self._is_afresh and (is_new_here or not position % self._chunksize)
        for head in self._heads:
            head.refresh() if is_due else head.resume()
            self._has_dice |= head.dice is not None
        return self._frame.head.func

    def _call_with_dice(self, func: Any, item: Any, position: int) -> Any:
        """Run an item with its own streams, and check afterwards what it has drawn from copies."""
        # Which of the later heads a batch has depends on timing, so the earlier ones count more.
        all_dice = [*(head.dice for head in reversed(self._heads)), self._frame.dice, _mirror.dice]
        self._frame.dice = None  # It was the item's.
        for dice in filter(None, all_dice):
            dice.deal(position)
        result = _Here.loop.finish(func(*item) if self._is_spread else func(item))
        may_seed = any(dice.may_seed for dice in all_dice if dice)
        for dice in filter(None, all_dice):
            dice.check(may_seed)
        return result

    def _load(self, data: bytes, places: list[int]) -> Any:
        """Load an item that is a pickle. `places` are its descriptors among the batch's."""
        if self._is_timed:
            _note_progress(self._frame.number, _LOADING)
        if self._frame.attachments is not None:
            self._frame.attachments.places = places
        item = self._frame.load(data, "task", _load_item)
        self._has_dice |= self._frame.dice is not None
        return item

    def _packer(self) -> _Packer:
        packer = _Packer(self._wire.buffers)
        packer.known_classes = _Identity.in_parent, *(head.classes for head in self._heads)
        return packer

    def _copy(self, result: Any) -> Any:
        """Return a result as it travels, so that the next item cannot change it."""
        result = _Here.loop.finish(result)
        if _size_if_immutable(result) is not None:
            return result
        if self._is_timed:
            _note_progress(self._frame.number, _REPLYING)
        if plain := _pack_plain(result):
            return [plain[0], []]
        packer = self._packer()
        data = b"".join(packer.pack(result))
        self._buffered_bytes += packer.buffered_bytes
        return [data, packer.files]


# ---- The child's loop


def _note_progress(number: int, phase: int) -> None:
    _Here.scratch[: _PROGRESS.size] = _PROGRESS.pack(number, phase, time.monotonic())


def _call_method(obj: Any, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a method of a worker's object, given by its dotted name or as a function."""
    if not isinstance(method, str):
        return method(obj, *args, **kwargs)
    for name in method.split("."):
        obj = getattr(obj, name)
    if not callable(obj):
        advice = f"read it with worker.call(lambda obj: obj.{method})"
        raise TypeError(f"{method!r} is of type {type(obj).__name__}, not a method; {advice}")
    return obj(*args, **kwargs)


def _catch_up(frame: _Frame, *stages: int) -> None:
    """Act on the notices that came ahead of a request."""
    frame.is_refused = True
    _mirror.catch_up(*stages)
    frame.is_refused = False


def _load_first_call(frame: _Frame) -> Any:
    """Load the call that builds the child's object. The globals that it brings stay."""
    _mirror.keeps_state = True
    _catch_up(frame, _BEFORE_LOAD)
    call = frame.decode("task")
    _keep_arrivals(frame)
    _mirror.classes = frame.classes
    _catch_up(frame, _AFTER_LOAD)
    _Here.first_dice = frame.dice
    return call


def _load_call(frame: _Frame) -> Any:
    """Return a request's function and arguments, with its random generators seeded."""
    func, args, kwargs = _load_first_call(frame) if frame.kind == _KEEP else frame.decode("task")
    _mirror.has_begun = True
    if kwargs is None:  # The arguments are numpy's numbers, as `_encode_call` has named them.
        numpy = sys.modules.get("numpy") or _rebuild_import("numpy")
        args, kwargs = [numpy.sctypeDict[name](number) for name, number in args], {}
    if frame.flags & _BY_HEAD:
        head = _Here.heads[func]
        head.refresh()
        func, frame.classes = head.func, head.classes
    if frame.end > _SMALLEST_OTHER:
        frame.close()  # A large payload need not stay while the call runs.
    if frame.dice is not None:
        frame.dice.deal(_Here.number if frame.kind == _KEEP else 0)
    return func, args, kwargs


def _check_dice(dice: _Dice, are_kept: bool) -> None:
    if are_kept:  # Later requests may draw from them.
        _mirror.dice.copies |= dice.copies
    else:
        dice.check(dice.may_seed)
    _mirror.dice.check(dice.may_seed)


def _run_request(wire: _Wire, frame: _Frame) -> _Message:
    """Act on the notices, load the call, make it, and return the reply. Note each phase."""
    kind, number, is_tracked = frame.kind, frame.number, frame.flags & _TRACKED
    if kind == _BATCH:  # First, or the parent would take the last batch's journal for this one's.
        _COUNT.pack_into(_Here.scratch, _PROGRESS.size, 0)
    if is_tracked:
        _note_progress(number, _LOADING)
    if _mirror.pending and kind != _KEEP:
        _catch_up(frame, _BEFORE_LOAD, _AFTER_LOAD)
    if kind == _BATCH:
        return _BatchRun(wire, frame).reply()
    func, args, kwargs = _load_call(frame)
    if is_tracked:
        _note_progress(number, _RUNNING)
    if kind == _METHOD:
        result = _call_method(_Here.kept[0], func, args, kwargs)
    elif kind == _STREAM:
        result = getattr(_Here.producers, func)(*args)
    else:
        result = func(*args, **kwargs)
    if type(result) is types.CoroutineType:
        result = _Here.loop.finish(result)
    if is_tracked:
        _note_progress(number, _REPLYING)
    if kind == _KEEP:
        _Here.kept.append(result)
        result = None
    if frame.dice is not None or _mirror.dice.copies:
        _check_dice(frame.dice or _Dice(), are_kept=kind in (_KEEP, _STREAM))
    plain = _encode_plain(result, _VALUE, number)
    return plain or _encode(result, _reply_packer(wire, frame), _VALUE, number)


def _serve_frame(wire: _Wire) -> bool:
    """Serve the next frame, and tell whether it pays to poll for the one after it."""
    wire.await_frame()
    frame = wire.take()
    if frame.kind == _NOTICE:
        _mirror.pending.append(frame)
        return False
    if frame.kind == _HEAD:
        _Here.heads[frame.number] = _ReceivedHead(frame)
        return False
    if frame.kind == _FORGET:
        _Here.heads.pop(frame.number).discard()
        return False
    # After a long call, the time that polling saves is not worth the CPU that it takes.
    quick_until = frame.flags & _LONE and time.monotonic() + 3 * _SPIN
    _answer(wire, frame, _run_request)
    return bool(quick_until) and time.monotonic() < quick_until


def _serve_frames(wire: _Wire) -> None:
    """Serve frames until the parent closes the wire."""
    _let_signals_in()
    _note_progress(-1, _LOADING)  # We are no longer starting.
    poller = _new_poller()
    poller.register(wire.sock.fileno(), _READABLE)
    with _Ignoring(ProcConnectionDied, OSError):  # We are dismissed, or a task's fork came here.
        while True:
            if not (_serve_frame(wire) and wire.sock.wait(0, spin=True)):
                poller.poll(_LONGEST_WAIT * 1000 if _WINDOWS else None)


def _serve(wire: _Wire, lifeline: _Socket, scratch: _File, role: dict[str, Any]) -> int:
    """Be a child: answer requests until the parent has no more. Return the exit status."""
    _Here.parent, _Here.ties = _private(wire), (lifeline, scratch)
    _Here.scratch = mmap.mmap(scratch.fileno(), _BOOT_START)
    _show_title(role["title"])
    _Here.title = f"{role['title']}-{os.getpid()}"
    _Here.number, _mirror.ask_parent, _Load.twins = role["number"], _ask_parent, _mirror.twins
    _renew_room()
    _TrackerHook.install()
    if role["logs"]:
        _Logs.begin()
    status, me = 0, os.getpid()
    try:
        try:
            # On Windows, a cancel can interrupt us from here on.
            _tie_to_parent(wire.sock, lifeline, scratch, role["timed"])
            _serve_frames(wire)
        finally:
            signal.signal(signal.SIGINT, lambda *_: None)  # One is enough to make us leave.
    except KeyboardInterrupt as error:
        status = -signal.SIGINT
        with _Ignoring(OSError):
            os.write(scratch.fileno(), _traceback_text(error).encode(errors="replace"))
    except SystemExit as error:
        status = error.code & 255 if isinstance(error.code, int) else int(error.code is not None)
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
    if os.getpid() == me:
        _Here.producers.close_all()
        _Here.loop.close()
        _flush_prints()
        with _Ignoring(OSError, EOFError):  # Our threads may delay the exit itself.
            wire.send(_encode(None, _Packer(), _EXIT, status))
        _close_at_exit(wire.sock)
    return status


def _serve_forked(sock: _Socket, call: Any, role: Any, lifeline: _Socket, scratch: _File) -> int:
    """Be the child of `fork=True`, which first drops its copy of the parent's state."""
    _Here.depth, _Here.forked, _Here.kept = _Here.depth + 1, True, [call]
    _Here.heads, _Here.channels, _Here.loop = {}, [], _EventLoop()
    vars(_mirror).clear()
    _mirror.__init__()  # type: ignore[misc]
    _Here.producers, _Exit.has_begun = _Producers(_Here.kept, _Here.loop), False
    status = _serve(_Wire(sock), lifeline, scratch, role)
    if status == 0:
        threading._shutdown()  # type: ignore[attr-defined]
    _end_children(interrupted=status < 0)
    _flush_prints()
    return status


# ---- The parent's core
#
#   a caller's thread           the hub's thread                     the child
#
#   _RequestMaker.request
#     |
#   _Group.submit --- queue --> _Group.advance
#     |                           _Child.run ---------- wire ------> _run_request
#     |                           _Child.transfer <---- wire -------   |
#     |                           _Group.on_reply                      |
#     |                             |        \                         |
#     |                             |         the _Delivery thread     |
#     |                             v        /                         |
#   Future.result <-- waiters --- _Request.end                         |
#     |                                                                |
#     +--- or, on a _Lease: the caller writes and reads the wire ------+
#
# One thread, the hub, owns the state of every group and child. Signal handlers never run in it, so
# that state needs no lock and no proofing against interrupts. Other threads append to a group's
# queue and post jobs. The hub never blocks on a child and never runs users' code: each group's
# `_Delivery` thread does.
#
#   a child     starting > idle <> busy;  any > stopping, with a `reason` > closed
#   a request   queued > running > ended, exactly once, by `_Request.end`
#   a group     _OPEN > _DRAINING or _CANCELLING > _CLOSED
#
# One `pool.submit(f, x).result()`, by the hub. The hub has the wire all along.
#
# 1. Caller: `_RequestMaker.request` pickles the call, and lists the notices that it needs.
# 2. Caller: `_Group.submit` cannot take the short cut below, so it appends the request to the queue
#    and posts `_Group.advance`. `result()` then sleeps on the request's `waiters`.
# 3. Hub: `advance` gives the request to an idle child, or starts one. `_Child.run` puts the notices
#    that this child lacks and then the request into its outbox, and writes what the socket takes.
# 4. Child: `_serve_frame` reads them, `_run_request` makes the call, and `_answer` replies.
# 5. Hub: the wire is readable, so `_Child.transfer` reads the reply and calls `_Group.on_reply`.
# 6. If the reply is plain data, the hub loads it. Any other may run users' code, so the delivery
#    thread does. Whichever has loaded it calls `_Request.end`, which wakes the caller.
# 7. Hub: `_Group._assign` gives the child its next request. If there is none, it lends the wire.
#
# Each hand-over between threads costs as much as a whole call. So here is the one short cut, the
# same call by the lease:
#
# 1. Caller: as above.
# 2. Caller: `_Lease.borrow` finds a child whose wire is lent and that has all the notices. By
#    filling `child.loan.slot` it gets the wire, and it writes the request. The lease is now parked:
#    the wire is the caller's, but the hub may take it back.
# 3. Child: as step 4 above.
# 4. Caller: `result()` calls `_Lease.collect`, which reads the reply, loads it and ends the
#    request. It empties the slot, which frees the wire. The hub has done nothing.
#
# The lease handles only that. If the reply takes over 5 ms, has descriptors or is no reply at all,
# the caller gives the wire back. If nobody calls `result()`, the hub takes it within a few ticks.
# Either way `_Loan.reclaim` goes on from the bytes that have been moved, at the hub's step 3 or 5.
#
# Ctrl-C during a call raises KeyboardInterrupt in the caller alone, since children have a session
# of their own. `_Lease.drive` gives a lease back, and the hub finishes the request. So the child
# runs on and stays usable. A future keeps the outcome, while `Worker.call` drops it: see
# `_SingleGroup._abandon`. But if the exception leaves `async_call` or a `with`, ends the program,
# or comes while `close()` or our exit waits, `_Group.cancel` interrupts the child, and kills it a
# second later.
#
# When a child dies, `process.exit_watch` wakes the hub, or else the hub polls. `_Child._check_exit`
# reads what it had sent, and the group's `on_death` ends its request with ProcDied. A timeout is a
# kill by the child's `_Watchdog`, and then the same.

_TICK = 0.002  # How often the hub looks at wires that it has left to their borrowers.
_LEASE_PATIENCE = 0.005  # How long a borrower waits for its reply, before the hub takes over.


class _Request:
    """One call on its way to a child, and then its outcome."""

    outcome: tuple[Any, BaseException | None] | None = None  # The value and the error.
    child: _Child | None = None  # The one that runs it.
    lease: _Lease | None = None  # The one on which it was sent, until somebody collects it.
    on_end: Callable[[], None] | None = None  # Must not block, and may be called more than once.
    # The child's calls to the parent, while a caller waits in `attend` in order to run them.
    upcalls: list[_Upcall] | None = None
    keeps: object = None  # The classes that its reply may name by their tokens alone.
    raw = False  # Its value is the reply's frame, which its owner loads.
    vital = False  # Its failure ends the group.
    awaited = True  # Somebody will be shown its error.
    is_owed = True  # Our exit waits for it.
    retries = 0  # How many children have died before they began it.
    weight = 1  # How many children it could keep busy.

    def __init__(
        self,
        message: _Message | None = None,
        name: str = "",
        timeout: float | None = None,
        notices: tuple[_Notice, ...] = (),
    ) -> None:
        self.message = message  # Dropped as soon as it cannot be needed again.
        self.name = name  # Its function's, for errors.
        self.timeout = timeout
        self.notices = notices  # What the child must have been told first.
        self.number = message.number if message else 0
        self.waiters = _Waiters()
        self._decided: dict[str, Any] = {}  # Of threads that race, the first `setdefault` wins.

    def begin(self) -> bool:
        """Mark it as running, or return False if it has been cancelled. May be repeated."""
        return self._decided.setdefault("runs", True)  # type: ignore[no-any-return]

    def cancel(self) -> bool:
        """Keep it from running, or return False if it is too late. `end` must follow."""
        return not self._decided.setdefault("runs", False)

    def has_begun(self) -> bool:
        return self._decided.get("runs") is True

    def is_cancelled(self) -> bool:
        return self._decided.get("runs") is False

    def end(self, value: Any = None, error: BaseException | None = None) -> None:
        """Give it its outcome. Repeating this changes nothing, and so mends an interrupted call."""
        self._decided.setdefault("runs", True)
        self.outcome = self._decided.setdefault("outcome", (value, error))
        self.message = None
        if not self.raw:  # Or else its reply has yet to be loaded, and may name classes in these.
            self.keeps, self.notices = None, ()
        if self.waiters:
            self.waiters.ring()
        if (on_end := self.on_end) is not None:
            on_end()

    def wait(self, deadline: float = _NEVER) -> bool:
        return self.outcome is not None or _wait(self.waiters, lambda: self.outcome, deadline)


def _wait(waiters: _Waiters, ready: Callable[[], object], deadline: float = _NEVER) -> bool:
    """Wait for something that the hub has to do."""
    if _hub.ident == _thread.get_ident():
        raise RuntimeError("a finalizer cannot wait for a child in the thread that looks after it")
    _Lease.give_back_ours()
    return waiters.wait(ready, deadline)


class _Hub(_OnDemandThread):
    """An inbox, a poller and alarms. Its jobs are methods of objects that also have `crash`."""

    def __init__(self) -> None:
        super().__init__()
        self.groups: set[_Group] = set()  # Those that have not ended.
        self.alarms: dict[Callable[[], None], float] = {}  # Jobs, and when each is due.
        self.borrowers: dict[int, _Lease] = {}  # By the thread that is using the lease just now.
        # A group's id, from when a caller has read its own reply until any request is made.
        self.last_collected = 0
        self._inbox: deque[tuple[Any, ...]] = deque()  # Posted jobs with their arguments.
        self._watched: dict[int, tuple[int, Callable[[], None]]] = {}  # Events and job, by fd.
        self._poller = _new_poller()
        self._bell: tuple[_Socket, _Socket] | None = None  # A byte on this wakes the poller.
        self._asleep = False

    def _after_fork(self) -> None:
        for group in self.groups:
            group.disown()
        self.__init__()  # type: ignore[misc]

    def post(self, job: Callable[..., None], *args: Any) -> None:
        """Have the hub call `job`. Never blocks, so finalizers may use it."""
        self._inbox.append((job, *args))
        self.wake()

    def ask(self, job: Callable[..., None], *args: Any) -> Any:
        """Have the hub call `job(answer, *args)`, and wait until that request is ended."""
        self.post(job, answer := _Request(), *args)
        answer.wait()
        return _value_of(answer)

    def watch(self, fd: int, events: int, job: Callable[[], None]) -> None:
        """In the hub: call `job` whenever `fd` is ready for `events`, which may be 0."""
        if events == self._watched.get(fd, (0,))[0]:
            return
        if events:
            self._watched[fd] = events, job
            self._poller.register(fd, events)
        else:
            del self._watched[fd]
            self._poller.unregister(fd)

    def _ring(self) -> None:
        if self._asleep and (bell := self._bell) is not None:
            with _Ignoring(OSError):
                bell[1].send(b"!", _SEND_FLAGS)

    def _has_work(self) -> bool:
        return bool(self.groups or self._inbox)

    def _serve(self) -> None:
        while self._has_work():
            self._turn()
        if self._bell is not None:
            self.watch(self._bell[0].fileno(), 0, self._hear_bell)
            self._bell = None  # This closes it, once no thread is in the middle of ringing it.

    def _turn(self) -> None:
        """Do all that is due. What has arrived comes before the alarms, which may be timeouts."""
        for fd, _ in self._poll():
            if fd in self._watched:
                self._run_job(self._watched[fd][1])
        for _ in range(len(self._inbox)):
            self._run_job(*self._inbox.popleft())
        if self.alarms and min(self.alarms.values()) <= (now := time.monotonic()):
            for job in list(self.alarms):
                if self.alarms.get(job, _NEVER) <= now:
                    del self.alarms[job]
                    self._run_job(job)

    def _poll(self) -> list[tuple[int, int]]:
        """Sleep until a descriptor is ready, a job is posted or an alarm is due."""
        deadline = min(self.alarms.values(), default=_NEVER)
        if self._bell is None and not self._open_bell():
            deadline = min(deadline, _deadline(0.01))
        self._asleep = True  # Before the look at the inbox, or a job in between would wait.
        seconds = 0 if self._inbox else _left(deadline)
        ready: list[tuple[int, int]] = self._poller.poll(seconds * 1000)
        self._asleep = False
        return ready

    def _open_bell(self) -> bool:
        with _Ignoring(OSError), _forks.lock:  # We may be out of descriptors.
            first, second = _socket_pair()
            self._bell = _private(first), _private(second)
            self.watch(first.fileno(), _READABLE, self._hear_bell)
        return self._bell is not None

    def _hear_bell(self) -> None:
        with _Ignoring(OSError):
            if self._bell is not None:
                self._bell[0].recv(4096)

    def _run_job(self, job: Any, *args: Any) -> None:
        """Run a job. An error in it ends its own group, and no other."""
        try:
            job(*args)
        except BaseException as error:
            with _Ignoring(Exception):  # The other groups must go on, whatever happens.
                job.__self__.crash(error)
            if args and isinstance(args[0], _Request):
                args[0].end(error=error)


_hub = _Hub()


class _Serving(threading.local):
    """What this thread is doing for the hub, so that a wait which could never end is refused."""

    groups: tuple[object, ...] = ()  # Those that wait for this thread.


_serving = _Serving()


class _Delivery(_OnDemandThread):
    """Runs users' code for one group, in order: unpickling, callbacks and `env_update`."""

    def __init__(self, group: _Group) -> None:
        super().__init__()
        self._group = weakref.ref(group)
        self.jobs: deque[Callable[[], object]] = deque()  # Each stays until it has run.

    def put(self, job: Callable[..., object], *args: Any) -> None:
        """Queue a job. Never blocks, unless no thread can be started and we run it here."""
        self.jobs.append(functools.partial(job, *args))
        try:
            self.wake()
        except RuntimeError as error:
            if _is_interrupt(error):
                raise
            if self._running.acquire(blocking=False):  # No thread is to be had, as during our exit.
                self._run()

    def _has_work(self) -> bool:
        return bool(self.jobs)

    def _serve(self) -> None:
        while self.jobs or self._sleep(0.02):  # Waiting a little spares a thread for each result.
            if self.jobs:
                self._run_next()

    def _run_next(self) -> None:
        group, outer = self._group(), _serving.groups
        _serving.groups = (*outer, group)
        try:
            self.jobs[0]()
        except BaseException as error:
            if group is not None:
                _hub.post(group.crash, error)
        _serving.groups = outer
        self.jobs.popleft()
        if group is not None and not (self.jobs or group.lends or group.state == _CLOSED):
            _hub.post(group.advance)  # Its end may be waiting for us.


class _Upcall:
    """A child's call to the top process, waiting for a thread to serve it."""

    begun = False  # Some thread has started to serve it.

    def __init__(self, frame: _Frame, channels: dict[int, _Wire], blocked: Sequence[object]):
        self._frame = frame  # Its number names the wire on which the call comes.
        self._channels = channels  # The child's wires so far.
        self._blocked = blocked  # The groups that cannot go on until it has returned.

    @classmethod
    def route(cls, child: _Child, frame: _Frame) -> None:
        """In the hub: give an upcall to a thread that waits for this child, or to a new one."""
        group = child.group
        # In a pool, a call from one child does not hold up the others.
        upcall = cls(frame, child.channels, () if group.retries else (group.maker.group_ref(),))
        if frame.file_count:  # Here, no interrupt can lose its descriptor and so hide EOF.
            try:
                upcall.open_channel()
            except OSError:
                return upcall.refuse()
        for request in child.request, group.queue[0] if group.queue else None:
            if request is not None and request.upcalls is not None and request.outcome is None:
                request.upcalls.append(upcall)
                return request.waiters.ring()
        upcall.serve_in_new_thread()

    def open_channel(self) -> _Wire:
        if (number := self._frame.number) not in self._channels:
            if (wire := self._frame.decode()) is None:  # We have closed it, and the child knows.
                raise ProcConnectionDied
            self._channels[number] = _private(wire)
        return self._channels[number]

    def serve(self) -> None:
        """Read the call, make it in this thread, and reply. If that is cut short, refuse it."""
        outer = _serving.groups
        try:
            self.begun, _serving.groups = True, (*outer, *self._blocked)
            wire = self.open_channel()
            wire.await_frame()
            _answer(wire, wire.take(), _run_upcall)
        except BaseException as error:
            self.refuse()
            if _is_interrupt(error) or not isinstance(error, OSError | ProcConnectionDied):
                raise
        finally:
            _serving.groups = outer

    def serve_in_new_thread(self) -> None:
        if self.begun or not _start_thread(self.serve):
            self.refuse()

    def refuse(self) -> None:
        """Have the child's call raise ProcConnectionDied."""
        self._frame.close()
        if wire := self._channels.pop(self._frame.number, None):
            wire.close()


class _Lease:
    """A caller's use of an idle child's wire, for one request.

    Whoever fills the empty `child.loan.slot` has the wire. A lease in that slot is in one of these
    states:

        driven    A thread, its "driver", is inside `drive`, and sends or reads.
        parked    Nobody is: the request is out, and `result()` has not been called yet.
        over      `socks` is empty, so nothing that is done through it has any effect.

    The driver ends it by reading the reply. On anything else it gives the lease back, and the hub
    may also take a parked one. Both ways, the hub goes on from `sent` and `frame`.

    A signal handler that waits for the hub gives back the lease of the code that it interrupted.
    That code may go on later, so all it does must be harmless by then: it uses the wire and frees
    the slot only through `socks`, and ending a request may be repeated.
    """

    __slots__ = ("child", "driver", "frame", "message", "sent", "socks")

    def __init__(self, child: _Child) -> None:
        self.child = child
        self.socks = [child.wire.sock]
        self.message: _Message | None = None  # The request's, until all of it is out.
        self.sent = [0]  # The running total of its bytes that are out.
        self.frame = _Frame(_SMALLEST_OTHER)  # As much of the reply as has been read.
        self.driver: dict[None, int] = {}  # Its thread's id. `setdefault` picks one of many.

    @staticmethod
    def borrow(group: _Group, request: _Request) -> bool:
        """Send a request to an idle child that has all its notices, or return False."""
        for child in group.children:
            loan, knows = child.loan, child.briefing.knows
            if not loan.slot and knows.issuperset(map(_serial_of, request.notices)):
                _Lease(child).drive(_Lease._send, request, knows, group.retries)
                if request.lease is not None:
                    if request.timeout is not None and not loan.is_muted:
                        _hub.post(loan.mute)  # Its ticks start the clock if no reply comes.
                    return True
        return False

    @staticmethod
    def collect(group: _Group, request: _Request, deadline: float, spin: bool) -> None:
        """If the request was sent on a lease, try to read its reply in this thread."""
        if (lease := request.lease) is not None and not group.foreign:
            request.lease = None
            if not lease.child.loan.is_muted and group.state == _OPEN:
                _hub.post(lease.child.loan.mute)
            lease.drive(_Lease._read_reply, request, group, deadline, spin)
            _hub.last_collected = id(group)

    @staticmethod
    def leave_to_hub(group: _Group, request: _Request) -> None:
        """Say that no caller will collect the request's reply."""
        if (lease := request.lease) is not None and not group.foreign:
            request.lease = None
            if lease.child.loan.is_muted:
                lease.give_back()

    def drive(self, step: Callable[..., bool], *args: Any) -> None:
        """Take `step` as the driver, and give the lease back unless that returns True."""
        me, borrowers = _thread.get_ident(), _hub.borrowers
        if me in borrowers:  # We are a signal handler or a finalizer.
            borrowers[me].give_back()
            return self.give_back()
        try:
            borrowers[me] = self
            if self.driver.setdefault(None, me) == me and self.socks:
                if step(self, *args):
                    self.driver.clear()
                else:
                    self.give_back()
            del borrowers[me]
        except BaseException as error:
            borrowers.pop(me, None)
            self.give_back()
            if _is_interrupt(error) or not isinstance(error, OSError):  # The hub sees that too.
                raise

    def _send(self, request: _Request, knows: object, keep_message: bool) -> bool:
        """If the child is still idle, take it, set `request.lease`, and send the request."""
        claim, child = (request, self), self.child
        message = self.message = request.message
        if message is None or child.loan.slot.setdefault(child.wire.sock, claim) is not claim:
            return True
        request.lease, request.child, child.loan.last_number = self, child, request.number
        request.begin()
        # The hub may have told the child something else between the caller's look and the claim.
        if child.briefing.knows is not knows or not message.write(self.socks, self.sent):
            return False
        self.message = None
        if not keep_message:  # It may hold descriptors whose peers wait for EOF.
            request.message = None
        return True

    def _read_reply(self, request: _Request, group: _Group, deadline: float, spin: bool) -> bool:
        """Read the request's reply, end the request, and free the child."""
        frame, sock = self.frame, self.child.wire.sock
        if group.delivery.jobs:  # Earlier outcomes come first.
            return False
        deadline = min(deadline, time.monotonic() + _LEASE_PATIENCE)
        if spin and not sock.wait(deadline, spin=True):
            return False
        while not frame.fill(self.socks):
            if not sock.wait(deadline):
                return False
        # After an interrupt the hub loads the frame again, which descriptors would not survive.
        if frame.kind not in (_VALUE, _ERROR) or frame.file_count:
            return False
        group.settle(request, frame)
        # `for sock in socks: del slot[sock]` in C, so that a lease that is over frees nothing.
        any(map(self.child.loan.slot.pop, self.socks))
        self.socks.clear()
        if group.queue or not group.lends:
            _hub.post(group.advance)
        return True

    def revoke(self) -> bool:
        """End the callers' use of it, and return False if another thread is its driver."""
        me = _thread.get_ident()
        try:
            self.driver.setdefault(None, me)
        finally:  # A driver that an interrupt stopped here would have the wire for good.
            if self.driver == {None: me}:
                del self.socks[:]
        return not self.socks

    def give_back(self) -> None:
        if self.revoke():
            _hub.post(self.child.transfer)

    @staticmethod
    def give_back_ours() -> None:
        if lease := _hub.borrowers.get(_thread.get_ident()):
            lease.give_back()


class _StackQuery:
    """In the hub: asks a child for its stacks, and gives what comes within a second to `takers`."""

    def __init__(self, child: _Child, *, urgent: bool) -> None:
        self._process, self.crash, self.text = child.process, child.crash, ""
        self._deadline, self._urgent_at = _deadline(1.0), _NEVER if urgent else _deadline(0.3)
        self.takers: list[Callable[[str], None]] = []
        self._process.new_stacks()  # A late answer to an earlier query.
        self._process.ask_for_stack(urgently=urgent)
        _hub.alarms[self._look] = _deadline(0.02)

    def _look(self) -> None:
        self.text += (new := self._process.new_stacks())
        # The dump has no end mark; it is whole once it stops growing.
        if (self.text and not new) or not _left(self._deadline):
            return self.finish(self.text)
        if not (self.text or _left(self._urgent_at)):  # Some call holds the GIL or the main thread.
            self._urgent_at = _NEVER
            self._process.ask_for_stack(urgently=True)
        _hub.alarms[self._look] = _deadline(0.02)

    def finish(self, text: str) -> None:
        _hub.alarms.pop(self._look, None)
        while self.takers:
            self.takers.pop()(text)


# Why a child is stopping.
_DISMISSED, _LOST, _CANCELLED, _TIMED_OUT, _ABORTED = range(1, 6)


class _Briefing:
    """Which notices one child has. The hub changes this, and callers only read `knows`."""

    def __init__(self) -> None:
        self._told: dict[object, int] = {}  # The serial of its last notice on each subject.
        self.knows: frozenset[int] = frozenset()  # Those serials.
        self.to_forget: list[int] = []  # The heads that it is to let go of when it is idle.

    def news(self, notices: Iterable[_Notice]) -> list[_Message]:
        """Return the notices that the child lacks, which then count as sent."""
        news = [notice for notice in notices if notice.serial not in self.knows]
        if news:
            self._told.update((notice.subject, notice.serial) for notice in news)
            self.knows = frozenset(self._told.values())
        return [notice.message for notice in news]

    def farewells(self) -> list[_Message]:
        """Return the messages that have the child forget heads."""
        numbers = [number for number in self.to_forget if self._told.pop(number, None)]
        self.to_forget, self.knows = [], frozenset(self._told.values())
        return [_Message(_FORGET, number, [b""]) for number in numbers]

    def start_over(self) -> None:
        """After a _REFUSAL: count only the heads as sent, whose subjects are their numbers."""
        self._told = {key: serial for key, serial in self._told.items() if type(key) is int}
        self.knows = frozenset(self._told.values())


class _Loan:
    """The hub's side of lending one child's wire. `_Lease` is the borrower's."""

    is_open = False  # Callers may take leases.
    is_muted = False  # It is open, and the hub does not poll the wire: callers read their replies.
    last_number = 0  # That of the last request which a borrower sent.
    _number_at_tick = 0

    def __init__(self, child: _Child) -> None:
        self._child, self._sock, self.crash = child, child.wire.sock, child.crash
        # Who has the wire: nobody if this is empty, the hub if it holds None, or else a borrower.
        self.slot: dict[_Socket, tuple[_Request, _Lease] | None] = {self._sock: None}

    def open(self) -> None:
        self.is_open = True
        self.slot.clear()

    def claim(self) -> tuple[_Request, _Lease] | None:
        """Take the wire if nobody has it. Return a borrower's request and lease if one does."""
        return self.slot.setdefault(self._sock, None)

    def mute(self) -> None:
        """Leave replies to the borrowers, and look only at each tick whether they still come."""
        if self.is_open and not (self.is_muted or self._child.closed):
            self.is_muted, self._number_at_tick = True, self.last_number
            self._child.watch_wire()
            _hub.alarms[self.tick] = _deadline(_TICK)

    def tick(self) -> None:
        _hub.alarms[self.tick] = _deadline(_TICK)
        if self._number_at_tick == self.last_number:
            self._child.transfer()
        self._number_at_tick = self.last_number

    def reclaim(self) -> bool:
        """Take the wire back, with a lease's request. If a driver has it, a tick will try again."""
        child = self._child
        while self.is_open and (claim := self.claim()):
            request, lease = claim
            if not lease.revoke():
                self.mute()
                return False
            if self.slot.get(self._sock) is claim:  # Or else it has ended just now.
                self.slot[self._sock], child.wire.incoming = None, lease.frame
                if request.begin() or lease.sent[-1]:  # An interrupted caller may cancel it.
                    child.take_on(request, lease.message, lease.sent)
                if child.wire.has_begun():  # What the borrower has read raises no more event.
                    _hub.post(child.transfer)
        if self.is_open:
            self.is_open = self.is_muted = False
            _hub.alarms.pop(self.tick, None)
            child.write()
        return True


class _Watchdog:
    """In the hub: times one child's request, and asks the child for its stacks."""

    query: _StackQuery | None = None  # The latest.
    last_transfer = 0.0  # When data last moved on the wire.

    def __init__(self, child: _Child) -> None:
        self._child, self.crash = child, child.crash

    def check(self) -> None:
        """Time the request by the child's own notes, since we may have been busy or stopped."""
        child, process, request = self._child, self._child.process, self._child.request
        if request is None or request.timeout is None or child.reason is not None:
            return
        number, phase, since = process.progress()
        if number != request.number:
            phase, since = _LOADING, 0.0
        limit = timeout = _seconds(request.timeout)
        if phase != _RUNNING:
            since = max(since, self.last_transfer)
            process.reap()
            if not process.stopped:
                limit = max(limit, child.group.load_allowance if phase == _LOADING else _ALLOWANCE)
        if (now := time.monotonic()) < since + limit:  # It may begin to run at any moment.
            _hub.alarms[self.check] = min(since + limit, now + max(timeout, 0.01))
        else:
            self._time_out()

    def _time_out(self) -> None:
        """Ask the child where it is stuck, and then kill it."""
        child = self._child
        child.stop(_TIMED_OUT, 2 * _GRACE)
        child.process.resume()
        if not child.process.progress()[0]:  # It has no handler yet.
            return child.kill()
        self.query = _StackQuery(child, urgent=True)
        self.query.takers.append(lambda _: child.kill())

    def fetch_stack(self, answer: _Request) -> None:
        if self._child.closed:
            return answer.end("")
        if self.query is None or not self.query.takers:
            self.query = _StackQuery(self._child, urgent=False)
        self.query.takers.append(answer.end)

    def close(self) -> None:
        _hub.alarms.pop(self.check, None)
        if self.query is not None:
            self.query.finish("")
            self.query = None


class _Child:
    """One process, its wire and its request. Only the hub may use it, apart from `_Lease`."""

    request: _Request | None = None  # What it is doing, unless that was sent on a lease.
    reason: int | None = None  # Why it is stopping. Once it has one, it gets no more requests.
    end_wanted = False  # The user has asked for its end, so that is no failure.
    declared: int | None = None  # The status with which it said it would exit.
    served = 0  # How many replies the hub has read.
    holds_place = True  # It counts toward its pool's size.
    closed = False  # It is dead and reaped.
    _at_eof = False

    def __init__(self, group: _Group, name: str, index: int = 0) -> None:
        if sum(len(each.children) for each in list(_hub.groups)) >= _MOST_CHILDREN:
            raise OSError(errno.EMFILE, f"this system can watch only {_MOST_CHILDREN} children")
        self.group: _Group = weakref.proxy(group)
        self.name, self.index = name, index  # The index is its place in a pool.
        self.process = _Process()
        ours, self._theirs = _private_pair()
        self.wire, self._fd = _private(_Wire(ours)), ours.fileno()
        self.channels: dict[int, _Wire] = {}  # The wires of its upcalls, by their numbers.
        self._outbox: deque[tuple[_Message, list[int]]] = deque()  # Each with its bytes sent.
        self.briefing, self.loan, self.watchdog = _Briefing(), _Loan(self), _Watchdog(self)

    def crash(self, error: BaseException) -> None:
        self.group.crash(error)

    # ---- Starting

    def _role(self) -> dict[str, Any]:
        # The title goes on the command line, which takes only what the locale can spell.
        encoding = sys.getfilesystemencoding()
        title = str(self.name)[:200].replace("\0", " ").encode(encoding, "replace").decode(encoding)
        is_timed, number = self.group.timeout is not None, next(self.group.child_numbers)
        return {"title": title, "timed": is_timed, "logs": _Logs.forwarded, "number": number}

    def spawn(self, launch: _Launch, env: Env) -> None:
        try:
            self.process.spawn(self._theirs, launch, self._role(), env)
        except BaseException:
            self.close()
            raise

    def fork(self, call: Callable[[], Any]) -> None:
        """In the caller's thread, which is the one that the copy is to have."""
        _identify_classes()
        self.process.fork(functools.partial(_serve_forked, self._theirs, call, self._role()))

    def begin(self, first: _Request) -> None:
        """Take charge of the started process, and give it its first request."""
        self._theirs.close()  # A copy left here would hide EOF.
        self.process.watch()
        if self.process.exit_watch is not None:
            _hub.watch(self.process.exit_watch.fileno(), _READABLE, self._check_exit)
        self._expect_exit()
        self.run(first)

    # ---- Frames

    def run(self, request: _Request) -> None:
        if (message := request.message) is None:  # Another thread has ended it just now.
            return _hub.post(self.group.advance)
        self.take_on(request, message, [0])
        self.write()

    def _post(self, messages: list[_Message]) -> None:
        for message in messages:
            self._outbox.append((message, [0]))

    def forget_heads(self) -> None:
        self._post(self.briefing.farewells())
        self.write()

    def lend(self) -> None:
        """Open an idle child's wire to leases."""
        if not (self.wire.has_begun() or self._outbox):
            self.loan.open()

    def take_on(self, request: _Request, message: _Message | None, sent: list[int]) -> None:
        """Make `request` ours. A borrower may have sent some or all of its message."""
        request.child = self
        self.request, self.watchdog.last_transfer = request, time.monotonic()
        if not sent[-1]:
            self._post(self.briefing.news(request.notices))
        if message is not None:
            self._outbox.append((message, sent))
        if request.timeout is not None:
            _hub.alarms[self.watchdog.check] = _deadline(request.timeout)

    def transfer(self) -> None:
        """Move frames as far as the socket allows."""
        if not self.closed and self.loan.reclaim():
            self.watchdog.last_transfer = time.monotonic()
            if self._outbox:
                self.write()
            self._read()
            self.group.on_change(self)

    def write(self) -> None:
        """Send as much of the outbox as the socket takes now."""
        try:
            while self._outbox and self._outbox[0][0].write((self.wire.sock,), self._outbox[0][1]):
                self._outbox.popleft()
        except OSError:
            self._outbox.clear()
            self.stop(_LOST, _GRACE)
        if self.request is not None and not (self._outbox or self.group.retries):
            self.request.message = None  # It may hold descriptors whose peers wait for EOF.
        self.watch_wire()

    def _read(self) -> bool:
        """Act on the next frame, and return False if none is whole."""
        try:
            if self._at_eof or not self.wire.read():
                return False
        except OSError:
            self._at_eof = True
            self.stop(_LOST, _GRACE)
            self.watch_wire()
            self._expect_exit()
            return False
        frame, request = self.wire.take(), self.request
        if frame.kind == _REFUSAL:
            frame.kind = _ERROR
            self.briefing.start_over()
        if frame.kind == _UPCALL:
            _Upcall.route(self, frame)
        elif frame.kind == _EXIT:
            self.declared = frame.number
            self.stop(_LOST, _GRACE)
        elif request is not None and self.reason != _TIMED_OUT:
            self.request, self.served = None, self.served + 1
            _hub.alarms.pop(self.watchdog.check, None)
            self.group.on_reply(self, request, frame)
        return True

    def watch_wire(self) -> None:
        events = _READABLE | _WRITABLE if self._outbox else _READABLE
        _hub.watch(self._fd, 0 if self.loan.is_muted or self._at_eof else events, self.transfer)

    # ---- Ending

    def stop(self, reason: int, grace: float) -> None:
        """Give it no more requests, and kill it after `grace`. Only the first reason counts."""
        if self.reason is None:
            self.reason, _hub.alarms[self.kill] = reason, _deadline(grace)

    def dismiss(self, grace: float = _NEVER) -> None:
        """Tell an idle child that no more requests will come. It ends when its threads have."""
        self.stop(_DISMISSED, min(grace, self.group.exit_grace()))
        self.wire.sock.hang_up(socket.SHUT_WR)
        self.process.resume()

    def step_aside(self) -> None:
        self.holds_place = False
        self.group.advance()

    def cancel(self, kill_time: float) -> None:
        if self.reason is None:
            self.reason = _CANCELLED
            self.process.interrupt()
            self.process.resume()
        self.end_wanted = True
        _hub.alarms[self.kill] = min(_hub.alarms.get(self.kill, _NEVER), kill_time)

    def kill(self) -> None:
        self.process.kill()

    def end_on_request(self, answer: _Request, gently: bool) -> None:
        self.end_wanted = True
        if gently:
            self.process.terminate()
        else:
            self.process.kill()
        answer.end()

    def _expect_exit(self) -> None:
        if self.process.exit_watch is None:
            _hub.alarms[self._check_exit] = _deadline(0.002 if self._at_eof else 0.1)

    def _check_exit(self) -> None:
        """If the process has ended: read what it had sent, tell the group, and let go of it."""
        if not self.process.reap():
            return self._expect_exit()
        if self.process.exit_watch is not None:
            _hub.watch(self.process.exit_watch.fileno(), 0, self._check_exit)
        if not self.loan.reclaim():
            _hub.alarms[self._check_exit] = _deadline(_TICK)
            return
        while self._read():
            pass
        group = self.group
        if self.reason != _DISMISSED or self.end_wanted:
            self.process.sweep()
            group.on_death(self)
        self.close()
        group.children = tuple(child for child in group.children if child is not self)
        group.advance()

    def death(self) -> ProcDied | ProcTimeout:
        """Describe how the child ended."""
        label = f"{self.request.name if self.request else self.name!r} (pid {self.process.pid})"
        stack = self.process.new_stacks()
        if self.reason == _TIMED_OUT:
            stack = (self.watchdog.query.text if self.watchdog.query else "") + stack
            where = f". It was here:\n{stack.rstrip()}" if stack else ""
            message = f"{label} was killed after its timeout of {self.group.timeout} s{where}"
            return ProcTimeout(message, self.process.pid, stack)
        code = self.process.exitcode if self.declared is None else self.declared
        when = "before it returned" if self.request else "while idle"
        if not self.process.progress()[0]:
            when = "while starting" + (f"; can {sys.executable} run?" if (code or 0) > 0 else "")
        elif code == -9 and not self.process.killed:
            when += "; was it out of memory?"
        message = f"{label} {_describe_exit(code)} {when}\n{stack}".rstrip()
        return ProcDied(message, self.process.pid, stack, code)

    def close(self) -> None:
        """Kill and reap the child if it still lives, and release all that it held."""
        if self.closed:
            return
        self.closed, self.request, self.channels = True, None, {}
        self.loan.claim()
        self._outbox.clear()
        self.watchdog.close()
        for job in self.loan.tick, self._check_exit, self.kill, self.step_aside:
            _hub.alarms.pop(job, None)
        _hub.watch(self._fd, 0, self.transfer)
        if self.process.exit_watch is not None:
            _hub.watch(self.process.exit_watch.fileno(), 0, self._check_exit)
        self.process.close()
        self.wire.close()
        self._theirs.close()


_OPEN, _DRAINING, _CANCELLING, _CLOSED = range(4)
_MOST_FILES_WAITING = 32


class _Service:
    """What a handle stands for: a group, or an object in this process."""

    name: str
    state = _OPEN
    accepting = True  # Any thread may clear this, so that it counts at once. `state` follows.
    failure: _Failure | None = None  # Why it takes no more work, if an error is the reason.
    foreign = False  # This process is a forked copy of the owner.

    def check_owner(self) -> None:
        if self.foreign:
            raise RuntimeError(f"{self.name!r} belongs to the process that this is a fork of")

    def check_failure(self) -> None:
        if self.failure is not None:
            raise self.failure.take()

    def check_open(self) -> None:
        if not self.accepting:
            self.check_owner()
            self.check_failure()
            raise self._shut_down()

    def _shut_down(self) -> Exception:
        return RuntimeError(f"{self.name!r} has been shut down, and takes no more work")

    def finish(self, *, cancel: bool = False) -> None:
        raise NotImplementedError

    def conclude(self, *, cancel: bool = False) -> None:
        """Cancel; or else finish, and raise an error that nobody has seen."""
        self.finish(cancel=cancel)
        if self.failure and not (cancel or self.failure.seen or self.foreign):
            self.check_failure()


class _RequestMaker:
    """Copies calls into requests for one group. It runs in the callers' threads."""

    def __init__(self, group: _Group) -> None:
        self._group: _Group = weakref.proxy(group)
        self.group_ref, self._group_id = weakref.ref(group), id(group)
        self._timeout = group.timeout
        self._flags = _TRACKED if group.retries or group.timeout is not None else 0
        self.follower = _Follower(is_for_life=not group.retries)
        self._recent = _RecentHeads()

    def crash(self, error: BaseException) -> None:
        self._group.crash(error)

    def packer(self) -> _Packer:
        """Return a packer that leaves out what the children have kept from their first request."""
        packer, kept = _Packer(self._group.buffers), self.follower.kept
        packer.known_globals, packer.known_classes = kept.globals, (kept.classes,)
        return packer

    def request(self, kind: int, call: Sequence[Any]) -> _Request:
        """Copy a (function, args, kwargs) call into a request, in the cheapest right way."""
        flags = self._flags | _LONE if _hub.last_collected == self._group_id else self._flags
        _hub.last_collected = 0
        (func, args, kwargs), context = call, _Context.now()
        if type(func) is str:
            notices = self.follower.standing_notices()
            if notices is not None and (message := _encode_call(call, kind, flags)):
                return _Request(message, func, self._timeout, (context, *notices))
        elif head := self._recent.find(self, call, context):
            message = _encode_call((head.number, args, kwargs), kind, flags | _BY_HEAD)
            if message is not None:
                notices = context, *head.reach.notices, head
                request = _Request(message, _name_of(func), self._timeout, notices)
                request.keeps = head.sent
                return request
        return self._full_request(kind, call, flags, context)

    def _full_request(self, kind: int, call: Any, flags: int, context: _Context) -> _Request:
        """Pickle the whole call, with its function."""
        (func, args, kwargs), packer, waiting = call, self.packer(), self._group.queue
        packer.flags |= flags
        packer.for_many = bool(waiting)  # It will wait too, so it shares its function's globals.
        arguments = _Later(functools.partial(self._begin_arguments, args))
        request = self._wrap(kind, (func, arguments, kwargs), packer, _name_of(func))
        with _Ignoring(IndexError):
            if request.message and (last := waiting[-1].message):
                request.message.share_with(last)
        if not packer.has_dice:
            self._recent.consider(self, func, packer.inventory(), context)
        return request

    def _begin_arguments(self, args: object, pickler: _MessagePickler) -> object:
        pickler.packer.for_many = False
        if not _is_plain(args):
            self.follower.share_members(pickler)
        return args

    def _wrap(self, kind: int, call: object, packer: _Packer, name: str) -> _Request:
        """Pickle a call, and return its request with the notices that must go ahead of it."""
        packer.flags |= self._flags
        message = _encode(self.follower.enclose(call, packer), packer, kind, next(_numbers))
        reach = self.follower.keep(packer) if packer.is_first else packer.reach
        notices = _Context.now(), *self.note_reach(reach).notices
        request = _Request(message, name, self._timeout, notices)
        request.keeps = packer.sent
        return request

    def plain_request(self, kind: int, call: Any, notices: tuple[_Notice, ...]) -> _Request:
        """Make a request for a call of ours, whose arguments are plain."""
        message = _encode_call(call, kind, self._flags)
        return _Request(message, call[0], self._timeout, notices)

    def keep_request(self, call: Sequence[Any], packer: _Packer) -> _Request:
        """Copy the call that builds each child's object. Later requests leave its globals out."""
        packer.is_first = True
        request = self._wrap(_KEEP, call, packer, self._group.name)
        request.timeout = None
        return request

    def note_reach(self, reach: _Reach) -> _Reach:
        if reach.is_large and self._empty_caches not in _hub.alarms:
            _hub.post(self.expire_caches)
        return reach

    # ---- In the hub

    def expire_caches(self) -> None:
        """See to it that the caches are emptied soon: they keep the user's objects alive."""
        if self.group_ref() in _hub.groups:
            _hub.alarms.setdefault(self._empty_caches, _deadline(_SPARE_SECONDS))

    def _empty_caches(self) -> None:
        self._recent.heads.clear()
        if self.follower.let_go():
            self.expire_caches()

    def close(self) -> None:
        _hub.alarms.pop(self._empty_caches, None)
        self._recent.heads.clear()
        self.follower.clear()


def _encode_call(call: Any, kind: int, flags: int) -> _Message | None:
    """Copy a call whose function is a name or a number, or return None if it is not plain."""
    func, args, kwargs = call
    kinds = list(map(type, args))
    if not kwargs and _SCALARS.issuperset(kinds):  # The commonest needs no checks.
        return _Message(kind, next(_numbers), [pickle.dumps(call, 5)], (), flags)
    if not kwargs and _PlainPickler.numbers.issuperset(kinds):
        # Such as a simulator's action. Naming a class to `pickle` costs an import on both sides.
        plain = _PlainPickler.plain_types
        numbers = [(type(arg).__name__, plain[type(arg)](arg)) for arg in args]
        return _Message(kind, next(_numbers), [pickle.dumps((func, numbers, None), 5)], (), flags)
    return _encode_plain(call, kind, next(_numbers), flags)


class _Group(_Service):
    """A queue of requests and the children that serve it.

    Its two subclasses say how children come: `_SingleGroup` has one for life, and `_PoolGroup`
    replaces them. Callers append to `queue`, clear `accepting` and `lends`, and set `failure`.
    All else is the hub's.
    """

    lends = True  # Callers may borrow wires. Once this is cleared, they report each one they free.
    retries = False  # A request may go to a second child, so it keeps its message.
    load_allowance = _ALLOWANCE  # The least time that a timeout leaves for loading a request.
    _files_waiting = 0  # The descriptors in replies that the delivery thread has yet to load.
    _has_backlog = False  # The hub has left requests in the queue, so it will look there again.

    def __init__(self, name: str, timeout: float | None = None, buffers: int = 4) -> None:
        _refuse_gevent()
        if _Here.depth >= _MAX_DEPTH:
            cause = "does a module start a child when it is imported?"
            raise RecursionError(f"children are nested more than {_MAX_DEPTH} deep; {cause}")
        self.name, self.timeout = name, timeout  # The timeout is for each request.
        self.queue: deque[_Request] = deque()  # The requests that no child has yet.
        self.children: tuple[_Child, ...] = ()  # It is replaced, so any thread may go through it.
        self.child_numbers = itertools.count()
        self.delivery, self.buffers = _Delivery(self), _BufferPool(buffers)
        self.maker = _RequestMaker(self)
        self.ended = _Waiters()  # Those who wait for _CLOSED.

    # ---- In the callers' threads

    def submit(self, request: _Request) -> None:
        """Send a request if a child is idle, or else queue it. Never waits."""
        if not self.accepting:
            self.check_open()
        if _Exit.has_begun:
            request.is_owed = request.is_owed and _Exit.takes_on_work()
        try:
            if self.queue or not self.lends or not _Lease.borrow(self, request):
                self.enqueue(request)
        except BaseException:
            _hub.post(self.advance)
            raise

    def enqueue(self, request: _Request) -> None:
        _Lease.give_back_ours()
        self.queue.append(request)
        if not self._has_backlog or self._wants_children():
            _hub.post(self.advance)

    def check_can_wait(self) -> None:
        if self.foreign or self in _serving.groups:
            self.check_owner()
            raise RuntimeError(f"cannot wait for {self.name!r} while it waits for this very call")

    def wait_for(self, request: _Request, timeout: float | None = None) -> bool:
        if request.outcome is None:
            self.check_can_wait()
        return request.wait(_deadline(timeout))

    def join(self, timeout: float | None = None) -> None:
        """Wait until every child is gone. In a forked copy or a done-callback, return at once."""
        deadline = _deadline(timeout)
        if self.is_gone() or self.delivery.ident == _thread.get_ident():
            return
        self.check_can_wait()
        _wait(self.ended, lambda: self.state == _CLOSED, deadline)

    def open(self) -> None:
        _end_children_at_exit()
        _forks.call(_hub, "_after_fork").groups.add(self)
        _hub.wake()

    def is_gone(self) -> bool:
        """Tell whether the hub has no more to do with this group."""
        return self.foreign or self.state == _CLOSED

    def disown(self) -> None:
        self.foreign, self.accepting, self.lends = True, False, False

    def close(self) -> None:
        """End the group once its queue is done. Never blocks, so finalizers may call it."""
        self.accepting = self.lends = False
        if not self.is_gone():
            _hub.post(self.advance)

    def cancel(self, grace: float = _GRACE) -> None:
        """Drop the queue, interrupt the children, and kill them after `grace`. Does not wait."""
        self.accepting = self.lends = False
        if not self.is_gone():
            _hub.post(self._cancel, _deadline(grace))

    def finish(self, *, cancel: bool = False, grace: float = _GRACE) -> None:
        """Close or cancel the group and wait for its end. An interrupted wait cancels it."""
        try:
            self.cancel(grace) if cancel else self.close()
            self.join()
        except KeyboardInterrupt:
            self.cancel()
            self.join()
            raise

    # ---- In the hub, the delivery thread or a lease's driver: outcomes

    def settle(self, request: _Request, frame: _Frame) -> None:
        if request.raw or request.outcome is not None:
            request.end(frame)
        else:
            self.end_request(request, *_load_reply(frame))

    def end_request(self, request: _Request, value: Any, error: BaseException | None) -> None:
        if error is not None and request.vital:
            self.fail(error, seen=request.awaited)
        request.end(value, error)

    def fail(self, error: BaseException, seen: bool = False) -> None:
        """Take no more work, and fail what is queued."""
        if self.failure is None:
            self.failure = _Failure(self.name, error, seen)
        self.close()

    # ---- In the hub

    def _in_order(self, job: Callable[..., None], *args: Any) -> None:
        """Run a job that holds no users' code, but after those that the delivery thread has."""
        if self.delivery.jobs:
            self.delivery.put(job, *args)
        else:
            job(*args)

    def on_reply(self, child: _Child, request: _Request, frame: _Frame) -> None:
        """End a request with its reply: here if it is plain, or else in the delivery thread."""
        if request.vital and frame.kind == _ERROR:
            child.dismiss(_THREAD_GRACE)  # It must not go on while the error is being loaded.
        is_plain = not frame.flags or (frame.flags == _NEEDS_NUMPY and "numpy" in sys.modules)
        if request.raw and request.upcalls is None and frame.file_count:
            request.raw = False  # Its owner may take long, and descriptors must not pile up.
        if request.raw or (is_plain and frame.kind == _VALUE):
            self._in_order(self.settle, request, frame)
        else:
            self.load_later(frame, self.settle, request, frame)

    def load_later(self, frame: _Frame, job: Callable[..., None], *args: Any) -> None:
        """Give the delivery thread a job that loads `frame`, and so closes its descriptors."""
        self.delivery.put(job, *args)
        if frame.file_count:
            self._files_waiting += frame.file_count
            self.delivery.put(_hub.post, self._files_loaded, frame.file_count)

    def _files_loaded(self, count: int) -> None:
        self._files_waiting -= count
        if self.queue:
            self.advance()

    def forget(self, number: int) -> None:
        for child in self.children:
            child.briefing.to_forget.append(number)
        self.advance()

    def list_owed(self, answer: _Request) -> None:
        """Answer with the unfinished requests that our exit waits for."""
        self.lends = False
        requests = list(self.queue.copy())
        for child in self.children:
            claim = None if child.loan.reclaim() else child.loan.slot.get(child.wire.sock)
            requests += filter(None, [claim[0] if claim else child.request])
        answer.end([each for each in requests if each.is_owed and each.outcome is None])
        self.advance()

    def _cancel(self, kill_time: float) -> None:
        self.state = max(self.state, _CANCELLING)
        for child in self.children:
            child.cancel(kill_time)
        self.advance()

    def advance(self) -> None:
        """Bring the group in line with its state. Any change may be followed by this alone."""
        if not self.accepting:
            self.state = max(self.state, _DRAINING)
        self._has_backlog = False  # Before the look at the queue, or a request could be missed.
        if self.failure is not None or self.state >= _CANCELLING:
            self._drop_queue()
        for child in self.children:
            self._assign(child)
        self._has_backlog = bool(self.queue) and all(child.request for child in self.children)
        self._provide()
        self._check_end()

    def on_change(self, child: _Child) -> None:
        """Do the same after one child's frames."""
        if not self.lends:
            return self.advance()
        had_backlog, self._has_backlog = self._has_backlog, False
        self._assign(child)
        self._has_backlog = had_backlog and bool(self.queue) and child.request is not None
        self._provide()

    def _assign(self, child: _Child) -> None:
        """Give an idle child its next request, or lend it, or dismiss it."""
        is_wanted = self.queue or child.briefing.to_forget or not self.lends
        if child.loan.is_open and not (is_wanted and child.loan.reclaim()):
            return
        if child.request is not None:
            return
        if child.briefing.to_forget and child.reason is None:
            child.forget_heads()
        if child.reason is None and self.queue and self._files_waiting >= _MOST_FILES_WAITING:
            return  # Until the delivery thread has caught up.
        if child.reason is None and (request := self._next_request()):
            child.run(request)
        elif child.reason is not None or self.state != _OPEN:
            child.dismiss()
        elif self.lends:
            child.lend()

    def _next_request(self) -> _Request | None:
        while self.queue and self.failure is None:
            request = self.queue.popleft()
            if request.outcome is None and request.begin():
                return request
            request.end()
        return None

    def _drop_queue(self) -> None:
        """End the queued requests with the reason why they will never run."""
        while self.queue:
            request = self.queue.popleft()
            error: BaseException = self._shut_down()
            if self.failure is not None:
                error = self.failure.take() if request.awaited else self.failure.error
            elif self.state == _CANCELLING:
                request.cancel()
                error = ProcDied(f"{self.name!r} was cancelled before this call began")
            self._in_order(request.end, None, error)

    def _check_end(self) -> None:
        if self.delivery.jobs:  # A callback may yet submit.
            return
        if self.state in (_DRAINING, _CANCELLING) and not (self.children or self._wants_children()):
            self._close()

    def _close(self) -> None:
        try:
            self._drop_queue()
            self._release()
        finally:
            self.state = _CLOSED
            _hub.groups.discard(self)
            self.ended.ring()

    def _release(self) -> None:
        self.buffers.close()
        self.maker.close()

    def crash(self, error: BaseException) -> None:
        """End the group after an error of our own, by as few steps as will do."""
        failure = RuntimeError(f"the thread that looks after {self.name!r} failed: {error!r}")
        failure.__cause__ = error
        self.accepting = self.lends = False
        self.failure = self.failure or _Failure(self.name, failure)
        children, self.children = self.children, ()
        for child in children:
            claim = child.loan.claim()  # A borrower may be reading.
            request = claim[0] if claim else child.request
            child.close()
            if request is not None:
                request.end(error=self.failure.take() if request.awaited else failure)
        self._close()

    # ---- The policy

    def exit_grace(self) -> float:
        return _NEVER if self.failure is None else _THREAD_GRACE

    def _wants_children(self) -> bool:
        """Tell whether a child is to be started for the queue. Any thread may ask."""
        return False

    def _provide(self) -> None:
        """Add requests or children."""

    def on_death(self, child: _Child) -> None:
        """Deal with the request of a child that has ended, other than in good order."""
        raise NotImplementedError


def _value_of(request: _Request) -> Any:
    value, error = request.outcome or (None, None)
    if error is not None:
        raise error
    return value


def _new_launch() -> _Launch:
    """Note what a child is to inherit from this process as it is now."""
    _flush_prints()
    settings = {
        "name": _own_name(),
        "file": str(globals().get("__file__", _BYTECODE.co_filename)),
        "path": _search_path(),
        "argv": list(map(str, sys.argv)),
        "recursion limit": sys.getrecursionlimit(),
        "family": (_Here.depth + 1, _Here.top),
        "hash seed": _Here.hash_seed,
    }
    return _Launch(settings)


class _SingleGroup(_Group):
    """A group with one child for life. The handles that use it differ only in this data."""

    first: _Request  # Its failure ends the group.
    last: _Request | None = None  # Follows the queue at an orderly end.
    child: _Child | None = None  # It stays after its end, for its pid and its exit code.
    ends_by = _NEVER  # When the child is killed if it has been dismissed and has not ended.
    calls_report_death = True  # So a death between calls is no error for `with` to raise.
    idle_message: _Message | None = None  # Is sent whenever the child has been idle for 30 ms.
    on_result: Callable[[_Request, Any], None] | None = None  # Takes values in place of requests.
    on_release: Callable[[], None] | None = None  # The hub calls it at the group's end.

    @classmethod
    def for_one_call(cls, name: str, timeout: float | None = None) -> _SingleGroup:
        """Return a group that makes its first call and ends."""
        group = cls(name, timeout)
        group.accepting = group.lends = False
        # Whoever times one call wants a limit for a stuck import and a stuck exit too.
        group.load_allowance, group.ends_by = 0.0, _deadline(timeout)
        return group

    # ---- In the callers' threads

    @property
    def pid(self) -> int:
        return self.child.process.pid if self.child else 0

    def start(self, first: _Request, env: Env, forked_call: Any = None) -> None:
        """Start the child and give it its first request. After a failure, `cancel` must follow."""
        self.first, first.name, first.vital = first, self.name, True
        first.awaited, first.is_owed = first.raw, False
        launch = _new_launch()
        self.open()
        if forked_call is not None:
            self.child = _Child(self, self.name)
            self.child.fork(forked_call)
        _hub.ask(self._start, launch, env)

    def call(self, *call: Any) -> Any:
        """Call a method of the child's object, and wait for it."""
        self.check_can_wait()
        request = self.maker.request(_METHOD, call)
        request.raw, request.upcalls = True, []
        return self.attend(request, submit=True)

    def attend(self, request: _Request, *, submit: bool) -> Any:
        """Serve a raw request's upcalls until its outcome can be returned or raised.

        The reply is loaded in this thread, which may hold the import lock of its classes' module.
        """
        try:
            if submit:
                self.submit(request)
                _Lease.collect(self, request, _NEVER, spin=True)
            if request.outcome is None or request.upcalls:
                self._serve_upcalls(request)
        except BaseException:
            if not self.foreign:
                _hub.post(self._abandon, request)
            raise
        return _open_reply(_value_of(request))

    def _serve_upcalls(self, request: _Request) -> None:
        while request.outcome is None or request.upcalls:
            _wait(request.waiters, lambda: request.outcome or request.upcalls)
            if request.upcalls:
                request.upcalls[0].serve()
                del request.upcalls[0]

    def wait_ready(self, timeout: float | None) -> None:
        if not self.wait_for(self.first, timeout):
            raise TimeoutError(f"{self.name!r} is not ready after {timeout} s")
        self.check_failure()

    def take_error(self) -> BaseException | None:
        """Return the first call's error, if it has one, and count it as seen."""
        return self.failure.take() if self.failure else (self.first.outcome or (None, None))[1]

    def close_soon(self) -> None:
        """Close the group, and cancel it if an unwanted call holds that up. Never blocks."""
        self.close()
        if not self.is_gone():
            _hub.post(self._start_patience)

    def end_request(self, request: _Request, value: Any, error: BaseException | None) -> None:
        if self.on_result is not None and error is None and self.failure is None:
            self.on_result(request, value)
            value = None
        super().end_request(request, value, error)

    # ---- In the hub

    def _abandon(self, request: _Request) -> None:
        """The caller has stopped waiting, as after Ctrl-C. The call runs on, and nobody reads its
        reply. Our exit will not wait for it, and its calls to the parent run in new threads.
        """
        upcalls, request.upcalls, request.is_owed = request.upcalls, None, False
        for upcall in upcalls or ():
            upcall.serve_in_new_thread()

    def _start_patience(self) -> None:
        if self.state != _CLOSED:
            _hub.alarms.setdefault(self._lose_patience, _deadline(_GRACE / 2))

    def _lose_patience(self) -> None:
        if self.last is not None:  # Once that has begun, `finally` blocks may take their time.
            self.cancel()

    def exit_grace(self) -> float:
        return min(self.ends_by - time.monotonic(), super().exit_grace())

    def _provide(self) -> None:
        if self.idle_message is None:
            return
        if self.accepting and not any(child.request for child in self.children):
            _hub.alarms.setdefault(self._send_idle_message, _deadline(0.03))
        else:
            _hub.alarms.pop(self._send_idle_message, None)

    def _send_idle_message(self) -> None:
        if self.accepting and not self.queue:
            request = _Request(self.idle_message, f"{self.name}, with no input")
            request.vital, request.awaited, request.is_owed = True, False, False
            self.queue.append(request)
        self.advance()

    def _start(self, answer: _Request, launch: _Launch, env: Env) -> None:
        try:
            if self.state != _OPEN:  # Our exit has cancelled it.
                raise self._shut_down()
            if self.child is None:
                self.child = _Child(self, self.name)
                self.child.spawn(launch, env)
        except Exception as error:
            return answer.end(error=error)
        self.children = (self.child,)
        self.child.begin(self.first)
        answer.end()

    def _next_request(self) -> _Request | None:
        request = super()._next_request()
        if request is None and self.state == _DRAINING and self.failure is None:
            request, self.last = self.last, None
        return request

    def on_death(self, child: _Child) -> None:
        """End the child's request with ProcDied or ProcTimeout, and fail the later ones."""
        error, request = child.death(), child.request
        # A vital request reports the death as its own outcome, and a finished group lost nothing.
        is_covered = request.vital if request else not (self.accepting or self.queue)
        if not (is_covered or child.end_wanted):
            later = error
            if isinstance(error, ProcTimeout):
                label = f"{self.name!r} (pid {self.pid})"
                text = f"{label} timed out in an earlier call, and was killed at its timeout"
                later = ProcDied(text, self.pid, error.stack, child.process.exitcode)
            self._in_order(self.fail, later, self.calls_report_death)
        if request is not None:
            request.vital = request.vital and not child.end_wanted
            self._in_order(self.end_request, request, None, error)

    def _release(self) -> None:
        super()._release()
        if self.child is not None:  # It is still open if its start was interrupted.
            self.child.close()
        _hub.alarms.pop(self._lose_patience, None)
        if self.on_release is not None:
            self.on_release()


# ---- Our own exit


def _was_interrupted() -> bool:
    last = getattr(sys, "last_exc" if sys.version_info >= (3, 12) else "last_value", None)
    return isinstance(last, KeyboardInterrupt) and not hasattr(sys, "ps1")


class _Exit:
    """Decides which of the work that comes during our exit is waited for."""

    has_begun = False
    last_work = 0  # A number that changes whenever some is.

    @classmethod
    def takes_on_work(cls) -> bool:
        """A daemon thread could go on for ever, so its work counts only if it runs a callback."""
        is_owed = bool(_serving.groups) or not threading.current_thread().daemon
        if is_owed:
            cls.last_work = next(_numbers)
        return is_owed


def _finish_work_of(group: _Group) -> bool:
    """Wait for one group's owed work and its callbacks, and tell whether there was any."""
    owed = _hub.ask(group.list_owed)
    for request in owed:
        request.wait()
    if group.delivery.jobs:
        group.delivery.put((last := _Request()).end)
        last.wait()
    return bool(owed)


def _finish_work() -> None:
    """Wait for the work that has been accepted, and for what its callbacks add to it."""
    _Exit.has_begun, seen = True, None
    while seen != _Exit.last_work:
        seen = _Exit.last_work
        if any([_finish_work_of(group) for group in list(_hub.groups)]):
            seen = None


def _before_joining_threads() -> None:
    """The first step of our exit, before Python waits for threads and runs `atexit` handlers."""
    try:
        if not _was_interrupted():
            _finish_work()
    except KeyboardInterrupt:
        _end_children(interrupted=True)
        raise
    # A process that `multiprocessing` has forked may run no `atexit` handlers.
    is_theirs = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)()
    if is_theirs and sum(not thread.daemon for thread in threading.enumerate()) <= 1:
        _end_children()


def _end_children(interrupted: bool = False) -> None:
    """Wait for the work that is owed, unless we were interrupted; then end every child."""
    try:
        if not (interrupted or _was_interrupted()):
            _finish_work()
    finally:
        groups, deadline = list(_hub.groups), _deadline(_GRACE + 0.5)
        for group in groups:
            group.cancel()
        for group in groups:
            group.join(deadline - time.monotonic())
        for ref in _Failure.alive.valuerefs():
            if failure := ref():
                failure.report()


@functools.cache
def _end_children_at_exit() -> None:
    atexit.register(_end_children)
    with _Ignoring(RuntimeError):  # Our exit has begun.
        # Only this private hook runs before `atexit`'s handlers. `concurrent.futures` uses it too.
        threading._register_atexit(_before_joining_threads)  # type: ignore[attr-defined]


# ---- Handles


@_shown_as("Handle")
class _Handle:
    """The users' hold on a group. When it is dropped, the group finishes its work and ends."""

    _group: Any = None
    start: Callable[..., None]  # For the handles that do not start at once.

    def __enter__(self) -> Self:
        if self._group is None:
            self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._group is not None:
            self._group.conclude(cancel=kind is not None)

    _is_exiting = staticmethod(sys.is_finalizing)  # By then, the module's names are gone.

    def __del__(self) -> None:
        if self._group is not None and not self._is_exiting():
            self._group.close()

    def __getstate__(self) -> object:
        if self._group is not None:
            raise pickle.PicklingError(f"{self!r} belongs to the process that made it")
        return super().__getstate__()

    def _start_group(self, group: _SingleGroup, first: _Request, *args: Any) -> None:
        try:
            self._group = group  # First, so that no interrupt can leave a child without a handle.
            group.start(first, *args)
        except BaseException:
            self._group = None
            group.cancel(0.0)
            raise

    def _check_unstarted(self) -> None:
        if self._group is not None:
            raise RuntimeError(f"{self._group.name!r} has been started already")

    def _status(self) -> str:
        if self._group is None:
            return "not started"
        if self._group.failure:
            return "failed"
        return "ended" if self._group.state == _CLOSED else "running"


def _started(group: GroupT | None) -> GroupT:
    if group is None:
        raise RuntimeError("this has not been started; call start() first")
    group.check_owner()
    return group


def _forked_call(target: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
    dice = _seeds_for_fork(target, [*args, *kwargs.values()])

    def call() -> Any:
        dice.deal(0)
        return target(*args, **kwargs)

    return call


class ExecingProcess(_Handle, Generic["T"]):
    """Runs `target(*args, **kwargs)` in a fresh interpreter, from `start()` or `with` on.

    `env_update` is in force before the interpreter starts, and None removes a variable.
    `fork=True` forks without exec: it is faster, and nothing is pickled on the way in.
    Leaving `with` waits for the child and raises an error that nobody has seen; on an
    exception it cancels the child. A dropped process runs on, and its error is printed.

    A child has a session of its own: Ctrl-Z does not stop it, and `/dev/tty`, `breakpoint()` and
    `os.setpgrp` do not work in it. It never outlives its parent. But off Linux, one that holds the
    GIL dies only when it lets go; and one that calls `os.exec*` is killed a second later, so it
    escapes if its parent is killed before that. A kill spares what has moved to its own session.
    """

    _group: _SingleGroup | None

    def __init__(
        self,
        target: Callable[..., T],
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
        self._call: Any = target, tuple(args), dict(kwargs or {})
        self.name = _child_name(name, *self._call)
        self._env, self._fork = _check_env(env_update), fork

    def start(self) -> None:
        """Copy the arguments and start the child, without waiting for it. Works once."""
        self._start(_SingleGroup.for_one_call(self.name))

    def _start(self, group: _SingleGroup, attended: bool = False) -> None:
        self._check_unstarted()
        target, args, kwargs = self._call
        if self._fork:
            request = group.maker.request(_METHOD, ("__call__", (), {}))
        else:
            request = group.maker.request(_CALL, self._call)
        if attended:
            request.raw, request.upcalls = True, []
        forked_call = _forked_call(target, args, kwargs) if self._fork else None
        self._start_group(group, request, self._env, forked_call)
        self._call = None

    def result(self, timeout: float | None = None) -> T:
        """Return the target's result or raise its exception, or ProcDied if there is neither.

        After `timeout` seconds, raise TimeoutError and leave the child running.
        """
        group, deadline = _started(self._group), _deadline(timeout)
        if not group.wait_for(group.first, timeout):
            raise TimeoutError(f"{self.name!r} has no result after {timeout} s")
        group.join(min(_GRACE, deadline - time.monotonic()))  # Its threads may keep it for longer.
        if (error := group.take_error()) is not None:
            raise error
        result: T = _value_of(group.first)
        return result

    def join(self, timeout: float | None = None) -> None:
        """Wait until the child has ended, or for `timeout` seconds. Raises no outcome."""
        _started(self._group).join(timeout)

    def is_alive(self) -> bool:
        """Tell whether the child has been started and has not ended."""
        return self._group is not None and _started(self._group).state != _CLOSED

    def terminate(self) -> None:
        """Send SIGTERM to the child, without waiting for its end."""
        self._ask_child("end_on_request", True)

    def kill(self) -> None:
        """Kill the child and what it started, without waiting for its end."""
        self._ask_child("end_on_request", False)

    def cancel(self, grace: float = 1.0) -> None:
        """Raise KeyboardInterrupt in the child, and wait for its end.

        After `grace` seconds, kill it and what it started.
        """
        _check_seconds("grace", grace)
        _started(self._group).finish(cancel=True, grace=grace)

    def stack(self) -> str:
        """Return the live child's Python stacks, or "" if they cannot be had within a second."""
        return self._ask_child("watchdog.fetch_stack") or ""

    def _ask_child(self, method: str, *args: Any) -> Any:
        group = _started(self._group)
        if group.child is None or group.state == _CLOSED:
            return None
        return _hub.ask(operator.attrgetter(method)(group.child), *args)

    @property
    def pid(self) -> int | None:
        """The child's process id, or None before `start()`."""
        return (self._group and self._group.pid) or None

    @property
    def exitcode(self) -> int | None:
        """The exit status: -N after signal N, and None while it runs or if it is unknown."""
        return self._group.child.process.exitcode if self._group and self._group.child else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self._status()}, pid={self.pid}>"


# ==== Calls =======================================================================================
#
# One call in one child, as thin uses of ExecingProcess, and the ways from a child back to the top.

if TYPE_CHECKING:

    @overload
    def async_call(
        func: Callable[[*Ts], Coroutine[Any, Any, T]],
        /,
        *args: *Ts,
        timeout: float | None = None,
        name: str | None = None,
        env_update: Mapping[str, str | None] | None = None,
        fork: bool = False,
    ) -> T: ...

    @overload
    def async_call(
        func: Callable[[*Ts], T],
        /,
        *args: *Ts,
        timeout: float | None = None,
        name: str | None = None,
        env_update: Mapping[str, str | None] | None = None,
        fork: bool = False,
    ) -> T: ...


def async_call(  # type: ignore[misc]
    func: Callable[..., Any],
    /,
    *args: Any,
    timeout: float | None = None,
    name: str | None = None,
    env_update: Mapping[str, str | None] | None = None,
    fork: bool = False,
) -> Any:
    """Return `func(*args)` from a fresh interpreter, or raise its exception. Blocks until it ends.

    If the call runs for `timeout` seconds, or the child takes as long to start and load it, kill
    the child and what it started, and raise ProcTimeout. If the child ends with no result, raise
    ProcDied. The other keywords are those of ExecingProcess.
    """
    _check_seconds("timeout", timeout)
    process = ExecingProcess(func, args, name=name, env_update=env_update, fork=fork)
    group = _SingleGroup.for_one_call(process.name, timeout)
    try:
        process._start(group, attended=True)
        return group.attend(group.first, submit=False)
    finally:
        if group in _hub.groups:
            group.finish(cancel=group.first.outcome is None)


def _task_group(name: str, wire: _Wire) -> _SingleGroup:
    """Return the group for a single call that also has a connection to its caller."""
    group, weak_wire = _SingleGroup.for_one_call(name), weakref.ref(wire)

    def find_cause() -> BaseException | None:
        group.wait_for(group.first, _GRACE)  # EOF can outrun the outcome.
        return group.take_error()

    def cut_off() -> None:  # Something that the child started may hold its end open.
        if ours := weak_wire():
            _cut_off(ours.sock)

    wire.find_cause, group.on_release = find_cause, cut_off
    return group


@_shown_as("Task")
class _Task:
    """What the function of an AsyncTask receives."""

    def __init__(self, name: str, conn: Connection) -> None:
        self.name, self.conn, self.put, self.get = name, conn, conn.send, conn.recv


def _run_task(func: Callable[[_Task], T], name: str, wire: _Wire) -> T:
    _Here.ties += (_private(wire),)
    _close_at_exit(wire.sock)
    return func(_Task(name, Connection(wire)))


class AsyncTask(ExecingProcess["T"]):
    """Starts `func(task)` in a child at once, with a connection between the two.

    The child's `task` has `put`, `get`, `conn` and `name`. Our `conn` stays readable after the
    child has ended. The keywords and the other methods are those of ExecingProcess.

    Leaving `with` waits for the child, which may itself be waiting in `put`. To stop it early, call
    `cancel()`. For a child that only produces items, `stream` does that by itself.
    """

    conn: Connection

    def __init__(
        self,
        func: Callable[[Any], T],
        *,
        name: str | None = None,
        env_update: Mapping[str, str | None] | None = None,
        fork: bool = False,
    ) -> None:
        super().__init__(func, [None], name=name, env_update=env_update, fork=fork)
        ours, theirs = (_Wire(sock, _SMALLEST_DATA) for sock in _private_pair())
        self.conn = Connection(_private(ours))
        with contextlib.closing(theirs), contextlib.ExitStack() as undo:
            undo.enter_context(self.conn)
            self._call = _run_task, (func, self.name, theirs), {}
            self._start(_task_group(self.name, ours))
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


def exec_in_main_proc(func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `func` in the top process, and return its result or raise its exception. Blocks.

    It runs in the thread that is blocked in `async_call` or `Worker.call`, or else in a thread of
    its own. A function from the top process's `__main__` uses the real globals there. In a plain
    `os.fork` of a child, which has no way up, it raises ProcConnectionDied.
    """
    _check_callable("func", func)
    return _call_top(func, args, kwargs)


def forward_logs() -> None:
    """Have the children that start from now on, at any depth, log through the top process.

    Its handlers get each record as they would get their own, before the child goes on: once, with
    its exception and at our levels. `processName` tells the children apart, and a part that cannot
    travel becomes its repr. A handler that only a child has goes on working there. Calling this
    again changes nothing.
    """
    import logging  # noqa: F401

    if is_main_proc():
        _Logs.forwarded, _Context._latest = True, None
    elif not _Logs.forwarded:
        _Logs.begin()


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


def runs_in_main_proc(func: Callable[P, T]) -> Callable[P, T]:
    """Make every call of `func` go through `exec_in_main_proc`. What it uses need not travel.

    The top process never frees `func`, since a child may call it at any time.
    """
    target: Any = _MainFunction(func)

    @functools.wraps(func)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_main_proc():
            return exec_in_main_proc(wrapper, *args, **kwargs)
        result: T = target.func(*args, **kwargs)
        return result

    wrapper.__wrapped__ = target
    return wrapper


def is_fork() -> bool:
    """Tell whether this process was started with `fork=True`."""
    return _Here.forked


def must_not_be_in_fork(func: Callable[P, T]) -> Callable[P, T | None]:
    """Make `func` do nothing under `fork=True`: there it warns once, and returns None."""
    warned = False

    @functools.wraps(func)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T | None:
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
#
# Handles for children that serve many requests. A Worker, a stream and a BackgroundTask each have
# one child, and differ in their first request, their last, and where the results go. A Pool has
# children that are replaced. Futures are views of requests.

# ---- Futures


class _Observers:
    """Those who wait for a future other than through `result()`."""

    announced = False  # The waiters have been told.

    def __init__(self) -> None:
        self.lock = _Lock()
        self.waiters: list[Any] = []  # Those of `concurrent.futures.wait` and `as_completed`.
        self.callbacks: deque[Callable[[Any], object]] = deque()

    def can_tell_at_once(self) -> bool:
        """Tell whether the hub could tell them all, with no users' code and without blocking.

        An interrupt in `concurrent.futures.wait` can leave any of these locks held for good.
        """
        if self.callbacks or not self.lock.acquire(blocking=False):
            return False
        self.lock.release()
        locks = [waiter.event._cond._lock for waiter in self.waiters]
        locks += [waiter.lock for waiter in self.waiters if hasattr(waiter, "lock")]
        return not any(lock.locked() for lock in locks)


@_shown_as("Future")
class _FutureMethods:
    """A future that reads its request's outcome and takes no lock, so no interrupt can harm it.

    `concurrent.futures.wait` and asyncio use a future's private attributes. The properties below
    serve them: under `_condition`, `_state` changes only together with the call of `_waiters`.
    """

    _observers: _Observers | None = None

    def __init__(self, group: _Group, request: _Request) -> None:
        self._group, self._request = group, request
        self._is_lone = bool(request.message and request.message.flags & _LONE)

    def done(self) -> bool:
        return self._request.outcome is not None or self._request.is_cancelled()

    def running(self) -> bool:
        return self._request.has_begun() and self._request.outcome is None

    def cancelled(self) -> bool:
        return self._request.is_cancelled()

    def cancel(self) -> bool:
        request = self._request
        try:
            if not request.cancel():
                return False
            request.on_end = None  # As in the standard library, the callbacks run in this thread.
            request.end()
            self._publish()
        except BaseException:
            if request.is_cancelled():
                self._group.delivery.put(request.end)
                self._group.delivery.put(self._publish)
            raise
        return True

    def exception(self, timeout: float | None = None) -> BaseException | None:
        request = self._request
        deadline = _NEVER if timeout is None else _deadline(timeout)
        if request.lease is not None:
            _Lease.collect(self._group, request, deadline, self._is_lone)
        if request.outcome is None and not request.is_cancelled():
            if timeout is None:
                self._group.check_can_wait()
            if not request.wait(deadline):
                raise TimeoutError
        if request.outcome is None or request.is_cancelled():
            raise _futures().CancelledError
        return request.outcome[1]

    def result(self, timeout: float | None = None) -> Any:
        try:
            if (error := self.exception(timeout)) is not None:
                raise error
            return self._result
        finally:
            del self  # An exception's traceback would hold the future that holds it.
            error = None

    def __await__(self) -> Generator[Any, None, Any]:
        """If the wait is cancelled, a pool aborts the task, and a worker drops a queued call.

        asyncio never begins a wait whose timeout is 0, so that cancels nothing.
        """
        import asyncio

        loop, is_done = asyncio.get_running_loop(), asyncio.Event()

        def tell_loop(_future: object) -> None:
            with _Ignoring(RuntimeError):  # It has been closed.
                loop.call_soon_threadsafe(is_done.set)

        try:
            if not self.done():
                self.add_done_callback(tell_loop)
                yield from is_done.wait().__await__()
        except asyncio.CancelledError:
            if not (self.cancel() or self.done()) and isinstance(self._group, _PoolGroup):
                _hub.post(self._group.abort, _Request(), self._request)
            raise
        return self.result()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if self.done():
            self._run_callback(fn)
        else:
            self._observe().callbacks.append(fn)
            if self.done():  # It may have been published before our callback was there.
                self._group.delivery.put(self._publish)

    def set_result(self, result: object) -> None:
        self._set_outcome(result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        self._set_outcome(None, exception)

    def _set_outcome(self, value: object, error: BaseException | None) -> None:
        if self.done():
            raise _futures().InvalidStateError(repr(self))
        self._request.end(value, error)

    def _observe(self) -> _Observers:
        """Return the observers, and see to it that they are told when the request ends."""
        observers: _Observers = self._observers or vars(self).setdefault("_observers", _Observers())
        request = self._request
        if request.outcome is None and request.on_end is None:
            request.on_end = functools.partial(self._on_end, observers)
            _Lease.leave_to_hub(self._group, request)
            if request.outcome is not None:  # It ended without seeing `on_end`.
                self._group.delivery.put(self._publish)
        return observers

    def _on_end(self, observers: _Observers) -> None:
        """Tell the observers from this thread if that is safe, or else from the delivery thread."""
        me, delivery = _thread.get_ident(), self._group.delivery
        if me == delivery.ident:
            self._publish()
        elif me == _hub.ident and observers.can_tell_at_once():
            self._request.on_end = None
            self._announce(observers)
        else:
            delivery.put(self._publish)

    def _publish(self) -> None:
        self._request.on_end = None  # It holds this future in a cycle.
        if (observers := self._observers) is not None:
            self._announce(observers)
            while callback := next(_popping(observers.callbacks), None):
                self._run_callback(callback)

    def _announce(self, observers: _Observers) -> None:
        with observers.lock:
            if not observers.announced:
                observers.announced = True
                self._tell(observers.waiters)

    def _tell(self, waiters: list[Any]) -> None:
        for waiter in waiters:
            if self.cancelled():
                waiter.add_cancelled(self)
            elif self._exception is None:
                waiter.add_result(self)
            else:
                waiter.add_exception(self)

    def _run_callback(self, callback: Callable[[Any], object]) -> None:
        try:
            callback(self)
        except BaseException as error:
            is_ours = _thread.get_ident() == self._group.delivery.ident  # Nobody else would see it.
            if not is_ours and (_is_interrupt(error) or not isinstance(error, Exception)):
                raise
            logger = sys.modules["logging"].getLogger("concurrent.futures")
            logger.exception("exception calling callback for %r", self)

    @property
    def _condition(self) -> Any:
        # A quick task's reply is here sooner than the hub could wake to pass it on.
        if self._request.lease is not None:
            _Lease.collect(self._group, self._request, deadline=0.0, spin=True)
        observers = self._observe()
        if self.done():
            self._announce(observers)
        return observers.lock

    @property
    def _state(self) -> str:
        if self._observe().announced:
            return "CANCELLED_AND_NOTIFIED" if self.cancelled() else "FINISHED"
        return "RUNNING" if self._request.has_begun() else "PENDING"

    @property
    def _waiters(self) -> Any:
        return self._observe().waiters

    @property
    def _result(self) -> Any:
        return (self._request.outcome or (None, None))[0]

    @property
    def _exception(self) -> Any:
        return (self._request.outcome or (None, None))[1]


def _popping(items: deque[T]) -> Iterator[T]:
    """Take items from the left until there are none, though other threads take some too."""
    while True:
        try:
            yield items.popleft()
        except IndexError:
            return


@functools.cache
def _futures() -> Any:
    """Return `concurrent.futures`, which would add half to a child's start-up if we imported it."""
    import concurrent.futures

    return concurrent.futures


@functools.cache
def _future_class() -> Any:
    return _with_base(_FutureMethods, _futures().Future)


def _with_base(methods: type, base: type) -> type:
    """Return a copy of a class that also has `base`, which is too costly for all to import."""
    bases = [each for each in methods.__bases__ if each is not object]
    return type(methods.__name__, (*bases, base), _class_body(methods) | {"__module__": __name__})


def _submit(group: _Group, kind: int, call: Sequence[Any]) -> Any:
    """Return the future of a call. A call that cannot be pickled costs only that future."""
    group.check_open()
    try:
        request = group.maker.request(kind, call)
    except Exception as error:
        if _is_interrupt(error):
            raise
        request = _Request()
        request.end(error=error)
    future = _future_class()(group, request)
    if request.outcome is None:
        group.submit(request)
    return future


# ---- Worker


class _InProcess(_Service):
    """Does the work of a Worker's group in this process."""

    def __init__(self, name: str, factory: Callable[..., Any], args: Sequence[Any]) -> None:
        self.name, self._lock, self._loop = name, _Lock(), _EventLoop()
        self._kept: list[Any] = []
        self._producers = _Producers(self._kept, self._loop)
        try:
            self._kept.append(self._loop.finish(factory(*args)))
        except Exception as error:
            self.failure, self.accepting = _Failure(name, error), False
            _end_children_at_exit()  # Which also prints it.

    @property
    def pid(self) -> int:
        return os.getpid()

    def wait_ready(self, timeout: float | None) -> None:
        self.check_failure()

    def call(self, *call: Any) -> Any:
        with self._lock:
            self.check_open()
            return self._loop.finish(_call_method(self._kept[0], *call))

    def call_later(self, *call: Any) -> Future[Any]:
        self.check_open()
        request = _Request()
        try:
            request.end(self.call(*call))
        except Exception as error:
            request.end(error=error)
        future: Future[Any] = _future_class()(self, request)
        return future

    def produce(self, step: str, *args: Any) -> Any:
        with self._lock:
            self.check_open()
            return self._loop.finish(getattr(self._producers, step)(*args))

    def close(self) -> None:
        self.accepting, self.state = False, _CLOSED
        with contextlib.closing(self._loop):
            self._producers.close_all()

    def finish(self, *, cancel: bool = False) -> None:
        with self._lock:
            self.close()


@_shown_as("Proxy")
class _Proxy:
    """Turns `proxy.net.reset(x)` into `worker.call("net.reset", x)`."""

    __slots__ = ("target",)

    def __init__(self, worker: Worker[Any], path: str) -> None:
        _set_target(self, (worker, path))

    def __getattribute__(self, name: str) -> Any:
        if name.startswith(("__", "_ipython_", "_repr_")):  # Libraries probe for these.
            return object.__getattribute__(self, name)
        worker, path = _target_of(self)
        return _Proxy(worker, f"{path}.{name}" if path else name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        worker, path = _target_of(self)
        return worker._group.call(path or "__call__", args, kwargs)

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


class Worker(_Handle, Generic["T"]):
    """Builds `factory(*args)` in a child, keeps it there, and runs its methods one at a time.

    The constructor does not wait; `wait_ready()` or the first call raises what the factory raised.
    `timeout` is for each call, from when it starts to run: it kills the child and raises
    ProcTimeout. `in_process=True` is for debugging: the object stays here, and nothing is copied
    or timed. Leaving `with` closes the worker, or cancels it on an exception. A dropped worker
    finishes its calls and ends, and our exit waits for the calls that it has accepted.
    """

    _group: _SingleGroup | _InProcess

    def __init__(
        self,
        factory: Callable[..., T],
        /,
        *args: Any,
        name: str | None = None,
        env_update: Mapping[str, str | None] | None = None,
        timeout: float | None = None,
        in_process: bool = False,
    ) -> None:
        _check_callable("the factory", factory)
        _check_seconds("timeout", timeout)
        env, name = _check_env(env_update), _child_name(name, factory, args)
        if in_process:
            self._group = _InProcess(name, factory, args)
        else:
            group = _SingleGroup(name, timeout)
            last = group.last = group.maker.plain_request(_STREAM, ("close_all", (), {}), ())
            last.name, last.vital, last.awaited = "close", True, False
            first = group.maker.keep_request((factory, args, {}), group.maker.packer())
            self._start_group(group, first, env)

    @property
    def proxy(self) -> Any:
        """Calls methods by attribute: `proxy.net.reset(x)` is `call("net.reset", x)`."""
        return _Proxy(self, "")

    if TYPE_CHECKING:

        @overload
        def call(
            self,
            method: Callable[Concatenate[T, P], Coroutine[Any, Any, R]],
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> R: ...

        @overload
        def call(
            self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
        ) -> R: ...

        @overload
        def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any: ...

    def call(self, method: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a method, given by its dotted name or as a function of the object, and wait for it.

        An exception, or Ctrl-C while waiting, leaves the worker usable.
        """
        return self._group.call(method, args, kwargs)

    if TYPE_CHECKING:

        @overload
        def submit(
            self,
            method: Callable[Concatenate[T, P], Coroutine[Any, Any, R]],
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Future[R]: ...

        @overload
        def submit(
            self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
        ) -> Future[R]: ...

        @overload
        def submit(self, method: str, /, *args: Any, **kwargs: Any) -> Future[Any]: ...

    def submit(self, method: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue what `call` would run, and return its future without waiting."""
        group = self._group
        if isinstance(group, _InProcess):
            return group.call_later(method, args, kwargs)
        if (
            _serving.groups and group.delivery.ident != _thread.get_ident()
        ):  # A callback may submit.
            group.check_can_wait()
        future: Future[Any] = _submit(group, _METHOD, (method, args, kwargs))
        return future

    def stream(
        self, method: str | Callable[..., Any], /, *args: Any, max_pending: int = 2
    ) -> Stream[Any]:
        """Iterate over what a method returns, as `stream` does, and leave the worker alive.

        Each item is a call, so other calls may come in between, and `timeout` is for each item.
        Closing the iterator waits for an item that is being made, and runs the `finally` blocks.
        """
        _check_count("max_pending", operator.index(max_pending))
        self._group.check_open()
        if isinstance(self._group, _InProcess):
            return _InProcessStream(self, method, args)
        return _Stream(self, method, args, max_pending, owns_worker=False)

    def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until the object is built. Raises the factory's error, or TimeoutError."""
        self._group.wait_ready(timeout)

    def close(self, wait: bool = True) -> None:
        """Finish the submitted calls, call the object's `close()` if it has one, and end the child.

        With `wait`, block until then, and raise an unseen error of the factory or of `close()`.
        """
        if wait:
            self._group.conclude()
        else:
            self._group.close()

    def is_alive(self) -> bool:
        """Tell whether the worker has neither failed nor ended."""
        return self._status() == "running"

    @property
    def pid(self) -> int:
        """The id of the process that holds the object."""
        return self._group.pid

    def __repr__(self) -> str:
        return f"<Worker {self._group.name!r} {self._status()}, pid={self.pid}>"


# ---- stream


_MOST_PENDING = 1024  # Each item that a stream asks for ahead costs a request.


@_shown_as("Stream")
class _Stream(Generic["T"]):
    """The iterator that `stream` and `Worker.stream` return. Any thread may read it."""

    _is_open = False  # There may be more items.

    def __init__(
        self, worker: Any, method: Any, args: Sequence[Any], max_pending: int, owns_worker: bool
    ) -> None:
        self._worker, self._owns_worker = worker, owns_worker  # A dropped worker would end.
        self._group: _SingleGroup = worker._group
        self._lock, self._number = _Lock(), next(_numbers)
        self._limit = min(operator.index(max_pending), _MOST_PENDING)
        self._pending: deque[_Request] = deque()  # One for each item that has not been read.
        first = self._group.maker.request(_STREAM, ("open", (self._number, method, args), {}))
        self._notices = first.notices  # All items see the globals as they are now.
        self._closing = self._request("close")  # Made now, since a finalizer cannot pickle.
        self._is_open = True
        self._ask(first)
        self._ask_ahead(self._limit)

    def _request(self, step: str) -> _Request:
        return self._group.maker.plain_request(_STREAM, (step, (self._number,), {}), self._notices)

    def _ask(self, request: _Request) -> None:
        """Submit the request for one more item."""
        request.name, request.raw, request.is_owed = self._group.name, True, False
        try:
            self._pending.append(request)
            self._group.submit(request)
            _Lease.leave_to_hub(self._group, request)
        except BaseException as error:
            if not _is_interrupt(error):  # The worker has ended, which comes after earlier items.
                return request.end(error=error)
            if request.cancel():  # It may not have been queued, so the reader is to skip it.
                request.end()
            raise

    def _ask_ahead(self, count: int) -> None:
        while len(self._pending) < count and self._is_open:
            self._ask(self._request("next"))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        taken = None
        try:
            with self._lock:
                items: list[T] = self._first_items()
                self._ask_ahead(self._limit + 1)
                if self._pending:
                    taken = self._pending[0]  # No call comes between these two lines.
                    del self._pending[0]
        except BaseException:
            if taken is not None:  # An interrupt must not cost the item.
                self._pending.appendleft(taken)
            raise
        return items[0]

    def _first_items(self) -> Any:
        """Return the next item in a list, and leave it pending. At the end, close and raise."""
        request = self._await_first()
        try:
            items: Any = _value_of(request) if request else []
            items = _open_reply(items) if request and request.raw else items
        except BaseException as error:
            if _is_interrupt(error):
                raise
            self._stop()
            self._await_end(quietly=True)
            if isinstance(error, StopIteration):  # It would pass for our own end.
                raise RuntimeError(f"{self._group.name} raised StopIteration") from error
            raise
        if not items:
            self.close()
            raise StopIteration
        return items

    def _await_first(self) -> _Request | None:
        """Wait for the first pending request, or return None if the stream is closed."""
        while self._is_open:
            self._ask_ahead(1)
            with _Ignoring(IndexError):  # Another thread has closed the stream.
                request = self._pending[0]
                self._group.wait_for(request)
                if not request.is_cancelled() or not self._group.accepting:
                    return request if self._is_open else None
                del self._pending[0]
        return None

    def _stop(self) -> None:
        """Drop the items that nobody will read, and have the generator closed. Never blocks."""
        was_open, self._is_open = self._is_open, False
        for request in _popping(self._pending):
            if request.cancel():
                request.end()
        if was_open and self._owns_worker:
            self._group.close_soon()
        elif was_open and not self._group.is_gone():
            self._group.queue.append(self._closing)  # Here, so that no later call can overtake it.
            _hub.post(self._group.advance)

    def _await_end(self, *, quietly: bool = False) -> None:
        """Wait until the generator is closed. Unless `quietly`, raise that step's error."""
        if self._owns_worker:
            return self._group.finish() if quietly else self._group.conclude()
        if self._worker is not None and not self._group.is_gone():
            self._group.wait_for(self._closing)
            self._worker = None
            if not quietly and self._group.accepting:
                _value_of(self._closing)

    def close(self) -> None:
        """Run the generator's `finally` blocks, and wait for that."""
        self._stop()
        self._await_end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop()
        if kind is not None and self._owns_worker:
            self._group.finish(cancel=True)
        elif kind is None or issubclass(kind, Exception):  # After Ctrl-C, nothing is waited for.
            self._await_end(quietly=kind is not None)

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._is_open and not _exiting():
            self._stop()

    def __getstate__(self) -> NoReturn:
        raise pickle.PicklingError(f"{self!r} belongs to the process that made it")

    def __repr__(self) -> str:
        state = "failed" if self._group.failure else "running" if self._is_open else "ended"
        return f"<stream {self._group.name!r} {state}, pid={self._group.pid}>"


@_shown_as("Stream")
class _InProcessStream(_Stream["Any"]):
    """The same for `in_process=True`, where each item is made when it is read."""

    def __init__(self, worker: Any, method: Any, args: Sequence[Any]) -> None:
        self._worker, self._group, self._number = worker, worker._group, next(_numbers)
        self._step: tuple[Any, ...] = "open", self._number, method, args
        self._owns_worker, self._is_open = False, True

    def __next__(self) -> Any:
        step, self._step = self._step, ("next", self._number)
        try:
            items = self._worker._group.produce(*step) if self._is_open else []
        except StopIteration as error:
            raise RuntimeError(f"{self._group.name} raised StopIteration") from error
        if not items:
            self._stop()
            raise StopIteration
        return items[0]

    def _stop(self) -> None:
        was_open, self._is_open = self._is_open, False
        if was_open and self._group.accepting:
            self._worker._group.produce("close", self._number)

    def _await_end(self, *, quietly: bool = False) -> None:
        pass


def stream(
    func: Callable[[*Ts], Iterable[T]],
    /,
    *args: *Ts,
    max_pending: int = 2,
    timeout: float | None = None,
    name: str | None = None,
    env_update: Mapping[str, str | None] | None = None,
) -> Stream[T]:
    """Iterate over `func(*args)` in a child, which stays at most `max_pending` items ahead.

    The child's exception is raised after its earlier items, and `timeout` is for each item. A
    `max_pending` above 1,024 counts as that.
    `close()`, leaving `with` or dropping the iterator runs the generator's `finally` blocks and
    ends the child. An item that is still being made gets KeyboardInterrupt after half a second.
    """
    _check_callable("func", func)
    _check_count("max_pending", max_pending)
    count, name = operator.index(max_pending), _child_name(name, func, args)
    worker = Worker(
        functools.partial, func, *args, name=name, env_update=env_update, timeout=timeout
    )
    return _Stream(worker, "__call__", (), count, owns_worker=True)


# ---- BackgroundTask


def _background_step(init_fn: Any, init_args: Sequence[Any], process_fn: Any) -> Any:
    return functools.partial(process_fn, _Here.loop.finish(init_fn(*init_args)))


def _input_request(group: _SingleGroup, args: Sequence[Any]) -> _Request:
    request = group.maker.request(_METHOD, ("__call__", args, {}))
    request.name, request.vital, request.awaited = group.name, True, False
    return request


def _keep_result(
    results: deque[Any], readers: _Waiters, first_number: int, request: _Request, value: Any
) -> None:
    is_input = request.number != first_number and not request.name.endswith(", with no input")
    if is_input or value is not None:
        results.append(value)
        readers.ring()


class BackgroundTask(_Handle):
    """Computes `state = init_fn(*init_args)` in a child, then `process_fn(state, *args)` per `put`.

    With `max_pending`, `put` waits while that many inputs are unprocessed. A failure ends the task:
    `put`, `stop` and `join` raise it, and so does `get` after the earlier results. Entering `with`
    starts the task; leaving it stops the task, or cancels it on an exception.
    """

    _group: _SingleGroup | None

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
        self._recipe = init_fn, tuple(init_args), process_fn
        self._name = _name_of(process_fn) if name is None else _child_name(name, *self._recipe[:2])
        self._env, self._max_pending = _check_env(env_update), max_pending or _NEVER

    def start(self, exec_empty: bool = False) -> None:
        """Start the child, without waiting for it.

        With `exec_empty`, `process_fn(state)` also runs whenever no input has come for 30 ms, and
        what it returns joins the results unless it is None.
        """
        self._check_unstarted()
        group = _SingleGroup(self._name)
        first = group.maker.keep_request((_background_step, self._recipe, {}), group.maker.packer())
        self._results: deque[Any] = deque()
        self._inputs: deque[_Request] = deque()  # The last ones, as far as `put` may wait for them.
        self._put_lock = _Lock()
        group.calls_report_death = False
        group.on_result = functools.partial(_keep_result, self._results, group.ended, first.number)
        if exec_empty:
            group.idle_message = _input_request(group, ()).message
            group.lends = False  # The hub has to see each input in order to time the pauses.
        self._start_group(group, first, self._env)

    def put(self, *args: Any) -> None:
        """Queue a copy of the arguments. Never waits for results to be read."""
        group = _started(self._group)
        with self._put_lock:
            if group.accepting and len(self._inputs) >= self._max_pending:
                group.wait_for(self._inputs[0])
                self._inputs.popleft()
            group.submit(request := _input_request(group, args))
            _Lease.leave_to_hub(group, request)
            if self._max_pending < _NEVER:
                self._inputs.append(request)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Return the next result. Raises queue.Empty if none comes in time, or the task is over."""
        group, deadline = _started(self._group), _deadline(timeout if block else 0)
        while True:
            is_over = group.state == _CLOSED or not _left(deadline)
            failure = group.failure  # Read first, since the earlier results come before it.
            with _Ignoring(IndexError):  # Another thread may have been quicker.
                return self._results.popleft()
            if is_over and failure is not None:
                raise failure.take()
            if is_over:
                raise queue.Empty
            group.check_can_wait()
            _wait(group.ended, lambda: self._results or group.state == _CLOSED, deadline)

    def get_nowait(self) -> Any:
        """Return the next result if there is one, or raise queue.Empty."""
        return self.get(block=False)

    def stop(self) -> None:
        """Let the queued input finish, and wait for the child's end. Results stay readable."""
        _started(self._group).finish()
        self.join()

    def cancel(self) -> None:
        """Drop the queued input, interrupt the child, and wait for its end."""
        _started(self._group).finish(cancel=True)

    def join(self, timeout: float | None = None) -> None:
        """Wait until the task has ended, or for `timeout` seconds."""
        group = _started(self._group)
        group.join(timeout)
        group.check_failure()

    def __iter__(self) -> Iterator[Any]:
        """Yield results until the task has ended."""
        with _Ignoring(queue.Empty):
            while True:
                yield self.get()
        self.join()  # The failure itself may be a queue.Empty.

    def __repr__(self) -> str:
        return f"<BackgroundTask {self._name!r} {self._status()}>"


# ---- Pool


def _initialize(initializer: Callable[..., object] | None, args: Sequence[Any]) -> None:
    with _mirror.initializing(_Here.first_dice or _Dice()):
        if initializer is not None:
            _Here.loop.finish(initializer(*args))


def _thread_caps(workers: int, given: Env) -> dict[str, str]:
    """Return the variables that hold libraries' threads to a worker's share of the CPUs."""
    share = max(1, _usable_cpus() // workers)
    with _Ignoring(ValueError):  # BLAS would have obeyed it, so ours must not be higher.
        share = min(share, int(given.get("OMP_NUM_THREADS") or "") or share)
    libraries = "OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "NUMBA"
    names = [f"{library}_NUM_THREADS" for library in libraries]
    names += ["VECLIB_MAXIMUM_THREADS", "POLARS_MAX_THREADS"]
    return {name: str(share) for name in names if name not in given}


def _broken_pool_class() -> Any:
    with _Ignoring(RuntimeError):  # This module cannot be imported once our exit has begun.
        return _rebuild_import("concurrent.futures.process").BrokenProcessPool
    return _futures().BrokenExecutor


class _PoolGroup(_Group):
    """A group that starts children as work comes, and replaces those that it loses."""

    retries = True
    _greeting: _Request  # The model of each child's first request, which runs the initializer.
    _launch: _Launch | None = None  # The same for all children.
    _proven = False  # Some child has come through the greeting.
    _breaking = False  # Some child has failed in it, and the error is on its way.
    _lost_in_a_row = 0  # How many children have died in it since one came through.
    _was_warmed = False  # `wait_ready` has been called.
    drops_items = False  # The items of maps that have not begun are cancelled.

    def __init__(self, size: int, timeout: float | None, env_for: Any, tasks_each: float) -> None:
        super().__init__("Pool", timeout, buffers=2 * size + 2)
        self.size = size  # `max_workers`.
        self._env_for = env_for  # `env_update`: a mapping, or a function of a child's index.
        self.tasks_each = tasks_each  # `max_tasks_per_child`, or infinity.
        self._broken_class = _broken_pool_class()
        self._awaiting_env: set[int] = set()  # The indices of children that are about to start.
        self._warm_ups: list[_Request] = []  # They end when all children are ready.
        self.lends = tasks_each == _NEVER  # The hub has to see each task in order to count it.

    def prepare(self, initializer: Callable[..., object] | None, args: Sequence[Any]) -> None:
        packer = _Packer()
        packer.for_many = True
        self._greeting = self.maker.keep_request((_initialize, (initializer, args), {}), packer)

    def enqueue(self, request: _Request) -> None:
        self._launch = self._launch or _new_launch()
        super().enqueue(request)

    def wait_ready(self, timeout: float | None) -> None:
        self.check_open()
        self.check_can_wait()
        self._launch = self._launch or _new_launch()
        _hub.post(self._warm_up, answer := _Request())
        if not answer.wait(_deadline(timeout)):
            raise TimeoutError(f"the pool's workers are not all ready after {timeout} s")
        self.check_open()
        _value_of(answer)

    def _warm_up(self, answer: _Request) -> None:
        self._warm_ups.append(answer)
        self._was_warmed = True
        self._end_warm_ups() if self.state == _CLOSED else self.advance()

    def _check_warm(self) -> None:
        ready = sum(child.served > 0 and child.reason is None for child in self.children)
        if ready >= self.size or not self.accepting:
            self._end_warm_ups()

    def _end_warm_ups(self, error: BaseException | None = None) -> None:
        while self._warm_ups:
            self._warm_ups.pop().end(error=error)

    def abort(self, answer: _Request, request: _Request) -> None:
        """In the hub: end a request that has begun, and answer whether it was in time."""
        child, error = request.child, _futures().CancelledError()
        if child is not None and not child.closed and not child.loan.reclaim():
            _hub.alarms[functools.partial(self.abort, answer, request)] = _deadline(_TICK)
            return
        if child is not None and child.request is request and request.outcome is None:
            child.request = None
            child.stop(_ABORTED, 0.0)
            request.end(error=error)
        elif request in self.queue.copy():  # It was waiting for another try.
            request.end(error=error)
        answer.end(request.outcome is not None and request.outcome[1] is error)
        self.advance()

    # ---- Starting children

    def _places_taken(self) -> set[int]:
        return {child.index for child in self.children if child.holds_place} | self._awaiting_env

    def _has_room(self) -> bool:
        if len(self.children) + len(self._awaiting_env) < self.size:
            return True
        return self.tasks_each != _NEVER and len(self._places_taken()) < self.size

    def _wants_children(self) -> bool:
        has_room = not self.children or self._has_room()
        return bool(self.queue) and has_room and self.state < _CANCELLING

    def _provide(self) -> None:
        """Start at most one child, so that the hub's other work need not wait for many."""
        if self._warm_ups:
            self._check_warm()
        if self._was_warmed and self.state == _DRAINING and not self.queue:
            for child in self.children:  # No task has asked for these, and they may be stuck.
                if not child.served:
                    child.cancel(_deadline(_GRACE))
        if not (self.queue or self._warm_ups) or not self._has_room():
            return
        starting = sum(not child.served for child in self.children) + len(self._awaiting_env)
        waiting = sum(request.weight for request in self._first_in_queue(starting + 1))
        is_needed = waiting > starting or self._warm_ups
        if not is_needed or self._breaking or self.state >= _CANCELLING:
            return
        taken = self._places_taken()
        index = next(index for index in itertools.count() if index not in taken)
        self._awaiting_env.add(index)
        if callable(self._env_for):
            self.delivery.put(self._ask_for_env, index)
        else:
            _hub.post(self._spawn, index, self._env_for)

    def _first_in_queue(self, count: int) -> list[_Request]:
        # By index, since an iterator fails when another thread appends.
        return [self.queue[index] for index in range(min(count, len(self.queue)))]

    def _ask_for_env(self, index: int) -> None:
        try:
            _hub.post(self._spawn, index, _check_env(self._env_for(index)))
        except Exception as error:
            self.fail(error)

    def _spawn(self, index: int, env: Env) -> None:
        """Start a child, and give it the greeting."""
        self._awaiting_env.discard(index)
        is_needed = self.queue or self._warm_ups
        if self._launch is None or self.failure or self.state >= _CANCELLING or not is_needed:
            return self.advance()
        try:
            child = _Child(self, "pool worker", index)
            caps = _thread_caps(self.size, {**self._launch.environ, **env})
            child.spawn(self._launch, {**caps, **env})
        except OSError as error:
            self._end_warm_ups(error)
            if self.children:  # They do the work, and we try again after their next reply.
                return
            self._fail_next(error)
        except Exception as error:
            self._break(error)
        else:
            self.children += (child,)
            first = _Request(self._greeting.message, child.name)
            first.notices, first.vital, first.awaited = self._greeting.notices, True, False
            first.is_owed = False
            child.begin(first)
        self.advance()

    def _fail_next(self, error: BaseException) -> None:
        if request := self._next_request():
            self._in_order(request.end, None, error)

    def _break(self, cause: BaseException) -> None:
        self._breaking = True
        self._in_order(self.fail, cause)

    def fail(self, error: BaseException, seen: bool = False) -> None:
        broken = self._broken_class(f"a worker could not start: {type(error).__name__}: {error}")
        broken.__cause__ = error
        super().fail(broken, seen)

    # ---- Replies and deaths

    def on_reply(self, child: _Child, request: _Request, frame: _Frame) -> None:
        """Note how a greeting went, retire a child that has done its share, and pass it on."""
        if request.vital and frame.kind == _ERROR:
            self._breaking = True
        elif request.vital:
            self._proven, self._lost_in_a_row = True, 0
        elif child.served > self.tasks_each:  # The greeting counts as one.
            child.dismiss()
            _hub.alarms[child.step_aside] = _deadline(_THREAD_GRACE)
        if isinstance(request, _Batch):
            request.on_reply(frame)
        else:
            super().on_reply(child, request, frame)

    def on_death(self, child: _Child) -> None:
        """Decide what a death costs: nothing, the child's request, one item, or the pool."""
        if (request := child.request) is None or (child.end_wanted and request.vital):
            return
        error: BaseException = child.death()
        began = child.process.progress()[0] == request.number
        if request.vital:
            # A kill from outside says nothing about the initializer, unless it never succeeds.
            self._lost_in_a_row += 1
            code = getattr(error, "exitcode", None)
            is_killed = code in (-9, -15) and (self._proven or not began)
            if not (is_killed or code == -signal.SIGINT):
                self._break(error)
            elif self._lost_in_a_row >= 10:
                self._end_warm_ups(error)
                self._fail_next(error)
        elif child.end_wanted:
            self._in_order(request.end, None, _futures().CancelledError())
        elif not began and child.reason != _TIMED_OUT and request.retries <= self.size:
            # It was dead or stopped before it read the task, which has not run at all.
            request.retries, request.child = request.retries + 1, None
            self.queue.appendleft(request)
        elif isinstance(request, _Batch):
            request.on_death(error)
        else:
            self._in_order(request.end, None, error)

    def _release(self) -> None:
        super()._release()
        self._greeting = _Request()  # It may hold descriptors.
        self._end_warm_ups()


# ---- Pool.map and Pool.imap
#
#   the caller's thread          the hub                          a worker
#   _MapInput draws and    -->   _Map cuts a _Batch for each -->  _BatchRun
#   copies the items             worker that is free                 |
#   _MapResults loads and  <--   _Map.finished   <-- the reply, or the journal if none comes
#   yields the results
#
# The function goes to each worker once, as a `_Head`: a pickle that the worker keeps. Batches are
# sized by how long earlier ones took.
# A worker stops when its batch has had twice `_BATCH_SECONDS`. What it leaves undone then, or when
# it dies, goes back to the map.
#
# A worker crashes in item 7 of a batch with the items 5 to 9:
#
# 1. It has written the results of 5 and 6 into the journal in its scratch file, which outlives it.
# 2. The hub sees the death, and `_PoolGroup.on_death` calls `_Batch.on_death`. (A batch that a
#    dead worker had not yet read goes to another, a few times at most, with no item blamed.)
# 3. That reads the journal and hands on those two results, then ProcDied as the outcome of item 7.
#    It gives 8 and 9 back to the map, which puts a new batch at the front of the pool's queue.
# 4. `_PoolGroup._provide` starts a new worker, and whichever is free first gets 8 and 9.
# 5. The reader gets 5 and 6, and then the error, with a note that names item 7. `imap` goes on from
#    there. `map` ends, and cancels the items that have not begun.

_BATCH_SECONDS, _BATCH_ITEMS, _BATCH_FILES = 0.02, 8192, 16
_WINDOW_ITEMS, _WINDOW_BYTES = 1 << 16, 64 << 20  # How far `imap` goes on behind a long item.


class _Outcome:
    """A result or an error that needs no more loading."""

    def __init__(self, value: Any, error: BaseException | None) -> None:
        self.value, self.error = value, error


def _load_outcome(entry: Any, frame: _Frame) -> _Outcome:
    """Load what a worker made of one item. `frame` has its descriptors."""
    if type(entry) is not list:
        return entry if type(entry) is _Outcome else _Outcome(entry, None)
    try:
        if entry[0] is None:
            return _Outcome(None, _unpack_error(frame, *entry[2]))
        return _Outcome(frame.load(entry[0]), None)
    except BaseException as error:
        if _is_interrupt(error):
            raise
        _add_note(error, _NOT_LOADED)
        return _Outcome(None, error)


def _item_size(item: Any) -> int:
    return item[2] if type(item) is list else _size_if_immutable(item) or 0


class _Map:
    """The items of one map that have been drawn, and their results until those are read.

    The caller appends to `drawn` and takes from `finished`. The rest is the hub's.
    """

    def __init__(self, group: _PoolGroup, name: str, is_spread: bool, chunksize: int | None):
        """Without a `chunksize` it is an `imap`: lazy, and with one copy of the globals."""
        self.group, self.name, self.crash = group, name, group.crash
        self.is_lazy, self.chunksize = chunksize is None, chunksize or 1
        self.is_spread = is_spread  # Each item is a tuple of arguments.
        self.is_afresh = False  # Each chunk needs its own copy of the heads.
        self.heads: tuple[_Head, ...] = ()  # The function's, then those of the items' classes.
        self.notices: tuple[_Notice, ...] = ()
        self.drawn: deque[Any] = deque()  # An item that is pickled also has its size and inventory.
        self.has_sizes = False  # Some item is more than a scalar.
        # By their first position: results, their size, and whether they need no loading.
        self.finished: dict[int, tuple[list[Any], int, bool]] = {}
        self.running: set[_Batch] = set()  # The batches that workers have.
        self.waiters = _Waiters()
        self.length = 1  # Of the next batch.
        self.wanted = 0  # The position that the reader needs next.
        # Each total has one writer, so their differences need no lock.
        self.bytes_drawn = self.bytes_cut = self.bytes_finished = self.bytes_read = 0
        self.is_queued = False  # The pool's queue holds a `_Batch` that is yet to get its items.
        self.is_closed = False  # The reader wants no more.
        self.is_owed = True  # Our exit waits for the items that have been drawn.
        self.failure: BaseException | None = None  # Why the remaining items will never run.
        self.unread: _Failure | None = None  # The first item's error, until one is raised.
        self._next_position = 0  # That of `drawn[0]`.
        self._returned: dict[int, list[Any]] = {}  # Items to send again, by their first position.

    def backlog(self) -> int:
        return len(self.drawn) + sum(map(len, self._returned.copy().values()))

    def offer(self) -> None:
        """In the caller's thread: have the pool come for the items that wait."""
        if not self.is_queued and self.failure is None and self.backlog():
            batch = _Batch(self)
            try:
                self.is_queued = True
                self.group.enqueue(batch)
            except BaseException:
                self.is_queued = False  # A second batch in the queue does no harm.
                _hub.post(self.group.advance)
                raise

    def cut(self) -> tuple[int, list[Any]]:
        """Take the next batch's items, and return them with the position of the first."""
        self.is_queued = False  # Before the look at the items, or one in between would wait.
        if self.group.drops_items and self.backlog():
            self.fail(_futures().CancelledError())
        start = min(self._returned, default=self._next_position)
        is_far_ahead = self.bytes_finished - self.bytes_read > _WINDOW_BYTES and start > self.wanted
        if self.is_closed or self.failure is not None or (self.is_lazy and is_far_ahead):
            return start, []
        if self._returned:
            items = self._returned.pop(start)
            count = self._count(start, len(items), items)
            self.give_back(start + count, items[count:])
            items = items[:count]
        else:
            count = self._count(start, len(self.drawn), self.drawn)
            items = list(map(deque.popleft, itertools.repeat(self.drawn, count)))
            self._next_position += count
            self.bytes_cut += sum(map(_item_size, items)) if self.has_sizes else 0
        if self.backlog():  # An `imap` may be endless, so it takes turns with the other work.
            self._requeue(first=not self.is_lazy)
        return start, items

    def _count(self, start: int, available: int, items: Sequence[Any]) -> int:
        """Return how many of the items make the next batch. It ends with a chunk."""
        # Toward the end the batches shrink, to a millisecond, so that the workers end together.
        share = max(self.backlog() // (2 * self.group.size), self.length // 20, 1)
        count = min(self.length, share, available) if self.group.tasks_each == _NEVER else 1
        size, files = 0, set[_File]()
        for index in range(min(count, available) if self.has_sizes else 0):
            item = items[index]
            size += _item_size(item)
            files.update(item[1] if type(item) is list else ())
            if size > _BATCH_BYTES or len(files) >= _BATCH_FILES:
                count = index + 1
                break
        return min(_aligned(start + count, self.chunksize) - start, available)

    def _requeue(self, first: bool) -> None:
        if not self.is_queued:
            self.is_queued = True
            queue = self.group.queue
            queue.appendleft(_Batch(self)) if first else queue.append(_Batch(self))

    def give_back(self, start: int, items: list[Any]) -> None:
        if items:
            self._returned[start] = items
            self._requeue(first=True)

    def learn(self, count: int, seconds: float, size: int = 0) -> None:
        """Size the next batches by what `count` items have taken."""
        fullness = max(seconds / _BATCH_SECONDS, 2 * size / _JOURNAL_BYTES, 1 / 32)
        self.length = max(1, min(_BATCH_ITEMS, int(count / fullness)))

    def deliver(self, start: int, results: list[Any], size: int) -> None:
        """Hand the results from position `start` on to the reader."""
        if not results or self.is_closed:
            return
        is_loaded = {list, _Outcome}.isdisjoint(map(type, results))
        if self.unread is None and not is_loaded:
            self._note_first_error(start, results)
        self.bytes_finished += size
        self.finished[start] = results, size, is_loaded
        self.waiters.ring()

    def _note_first_error(self, start: int, results: list[Any]) -> None:
        """Keep the first error among these results, to be printed if nobody reads the map."""
        for position, entry in enumerate(results, start):
            error = entry.error if type(entry) is _Outcome else None
            if type(entry) is list and entry[0] is None:  # Loading it would run users' code.
                summary, text, _ = entry[2]
                error = RemoteError(summary)
                error.__cause__ = _RemoteTraceback(text)
            if error is not None:
                self.unread = _Failure(f"{self.name}, item {position}", error)
                return

    def fail(self, error: BaseException) -> None:
        if self.failure is None:
            self.failure = error
        self.waiters.ring()

    def close(self) -> None:
        """Let go of the items that have not begun, and of the function."""
        self.heads = self.notices = ()
        self.drawn.clear()
        self._returned.clear()
        self.finished.clear()


class _Batch(_Request):
    """A request for some items of a map. It gets them only when a worker is free for it."""

    def __init__(self, map_: _Map) -> None:
        super().__init__(None, map_.name, map_.group.timeout)
        self._map, self.crash = map_, map_.crash
        self._start = 0  # The position of `_items[0]`.
        self._items: list[Any] = []  # Those that the worker may run.
        self._delivered = 0  # How many of them have had their results handed on.

    @property
    def weight(self) -> int:  # type: ignore[override]
        # More may follow an item that has just been drawn, but a worker is not started on a guess.
        # It is never 0, or with no worker left, nobody would take this out of the queue.
        return 1 if self._items else max(1, -(-self._map.backlog() // self._map.chunksize))

    @property
    def is_owed(self) -> bool:  # type: ignore[override]
        return self._map.is_owed and not self._map.is_closed

    def begin(self) -> bool:
        if not self._items:  # Or else it is on its second try.
            self._start, self._items = self._map.cut()
            if self._items:
                self._prepare()
        return bool(self._items)

    def _prepare(self) -> None:
        """Make the message for the items, and set the alarm for when they are overdue."""
        map_, items = self._map, self._items
        map_.running.add(self)
        places: dict[_File, int] = {}

        def for_the_wire(item: list[Any]) -> list[Any]:
            return [item[0], [places.setdefault(file, len(places)) for file in item[1]]]

        if map_.has_sizes:
            items = [for_the_wire(item) if type(item) is list else item for item in items]
        until = _deadline(2 * _BATCH_SECONDS)
        options = map_.is_spread, map_.chunksize, map_.is_afresh, self.timeout is not None
        payload = [head.number for head in map_.heads], self._start, items, until, options
        self.number, self.notices = next(_numbers), (*map_.notices, *map_.heads)
        parts = [pickle.dumps(payload, 5)]
        self.message = _Message(_BATCH, self.number, parts, list(places), _TRACKED | _NEEDS_CODE)
        if len(items) > map_.chunksize:
            _hub.alarms[self.take_back] = until + _BATCH_SECONDS / 2

    def _journal(self) -> list[Any]:
        if self.child is None or self.child.process.progress()[0] != self.number:
            return []
        return self.child.process.journal()

    def _hand_on(self, results: list[Any], size: int) -> None:
        news = results[self._delivered :]
        self._map.deliver(self._start + self._delivered, news, size)
        self._delivered += len(news)

    def _keep_only(self, count: int) -> None:
        self._map.give_back(self._start + count, self._items[count:])
        self._items = self._items[:count]

    def take_back(self) -> None:
        """The batch is overdue, so give the other workers the items behind the one that runs.

        No item can run twice. The worker counts a result and then looks at the clock, so once the
        time is up it begins no chunk after the one that its count shows.
        """
        results = self._journal()
        self._hand_on(results, 0)
        self._map.learn(len(results), 2 * _BATCH_SECONDS)
        end = _aligned(self._start + len(results) + 1, self._map.chunksize)
        self._keep_only(end - self._start)
        self._map.group.advance()

    def on_reply(self, frame: _Frame) -> None:
        """Hand the results on, and give back the items that the worker had no time for."""
        try:
            payload = pickle.loads(frame.payload())
        except MemoryError as error:
            return self.on_death(error)
        if frame.kind == _ERROR:  # No item has begun. The first bears the blame.
            payload = [[None, [], payload]], _NEVER, 0
        results, seconds, buffered_bytes = payload
        size = frame.end + buffered_bytes
        self._map.learn(len(results), seconds, size)
        self._keep_only(len(results))
        if frame.file_count:  # Unread results must not use up our descriptors, so load it now.
            _hub.alarms.pop(self.take_back, None)
            self._map.group.load_later(frame, self._load_last, results, frame, size)
        else:
            self._conclude(results, size)

    def _load_last(self, results: list[Any], frame: _Frame, size: int) -> None:
        with contextlib.closing(frame):
            results[-1] = _load_outcome(results[-1], frame)
        _hub.post(self._conclude, results, size)

    def on_death(self, error: BaseException) -> None:
        """Keep the results in the journal, blame the next item, and give back the rest."""
        results = self._journal()
        progress = self.child.process.progress() if self.child else (0, _LOADING, 0.0)
        had_finished = progress[:2] == (self.number, _FINISHED)  # Then no item is to blame.
        if not had_finished and len(results) < len(self._items):
            results.append(_Outcome(None, error))
        self._keep_only(len(results))
        self._conclude(results, 0)

    def _conclude(self, results: list[Any], size: int) -> None:
        _hub.alarms.pop(self.take_back, None)
        self._hand_on(results, size)
        self.end()

    def end(self, value: Any = None, error: BaseException | None = None) -> None:
        """An error here is the pool's and not an item's, so it ends the map."""
        if error is not None:
            self._map.is_queued = False
        if error is not None and (self._items or self._map.backlog()):
            self._map.fail(_futures().CancelledError() if self.is_cancelled() else error)
            _hub.post(self._drop_alarm)
        super().end()
        if self._items:
            self._map.running.discard(self)
            self._map.waiters.ring()

    def _drop_alarm(self) -> None:
        _hub.alarms.pop(self.take_back, None)


class _MapInput:
    """Draws the items of one map and copies each at once, in the caller's thread."""

    def __init__(self, map_: _Map, func: object, source: Iterator[Any]) -> None:
        self._map, self._group = map_, map_.group
        self.source: Iterator[Any] | None = source  # None at its end.
        self.count = 0  # How many items have been drawn.
        self.error: BaseException | None = None  # What ended the source early.
        self._known = _Inventory()  # What the heads have brought, so the items leave it out.
        self._known.globals.update(self._group.maker.follower.kept.globals)
        self._told: dict[object, _Notice] = {}  # By subject. The first counts for the whole map.
        self._told_at_last_item = 0
        self._add_notices([_Context.now()])
        self._add_head(func)
        sent = map_.heads[0].sent
        watch = _watch_function(func, sent, budget=2000)
        # Whether an item could hold a list, dict or array that the function holds too.
        self._may_share_data = watch.has_data or watch.is_blind
        sets_state = any(_facts_of(each.__code__).sets_state for each in watch.functions)
        may_change = self._may_share_data or sets_state or bool(sent.classes)
        map_.is_afresh = may_change and not map_.is_lazy

    def _packer(self) -> _Packer:
        packer = self._group.maker.packer()
        packer.known_globals = self._known.globals
        packer.known_classes = (*packer.known_classes, self._known.classes)
        return packer

    def _add_head(self, obj: object) -> None:
        head = _Head(self._group.maker, obj, self._packer(), thorough=True)
        self._known.globals.update(head.sent.globals)
        self._known.classes.update(head.sent.classes)
        self._add_notices(head.reach.notices)
        self._map.heads += (head,)

    def _add_notices(self, notices: Iterable[_Notice]) -> None:
        for notice in notices:
            self._told.setdefault(notice.subject, notice)
        if len(self._told) > len(self._map.notices):
            self._map.notices = tuple(self._told.values())

    def close(self) -> None:
        self.source, self._known, self._told = None, _Inventory(), {}

    def draw(self, count: int, until: float = _NEVER) -> None:
        """Draw up to `count` items, or until that time. Raises only an interrupt."""
        try:
            if self.source is not None:
                self._group.check_open()
                self._map.is_owed = not _Exit.has_begun or _Exit.takes_on_work()
                self._draw(self.source, count - self._draw_numbers(self.source, count), until)
        except BaseException as error:
            self.source, self.error = None, error
            if _is_interrupt(error):  # It may have come between drawing an item and keeping it.
                self.error = RuntimeError("this map was interrupted while it drew its items")
                raise
        finally:
            self._map.offer()

    def _draw_numbers(self, source: Iterator[Any], count: int) -> int:
        """Draw from a `range` in C, since its items need neither a copy nor a clock."""
        if type(source) is not type(iter(range(0))):
            return 0
        numbers = list(itertools.islice(source, count))
        self._map.drawn.extend(numbers)
        self.count += len(numbers)
        return len(numbers)

    def _draw(self, source: Iterator[Any], count: int, until: float) -> None:
        """Draw and copy up to `count` items. The hub may send each as soon as it is there."""
        map_, now, is_timed = self._map, time.monotonic, until != _NEVER
        chunk: list[Any] = []  # The hub is to see whole chunks only.
        keep = map_.drawn.append if map_.chunksize == 1 else chunk.append
        most_bytes = 2 * self._group.size * _BATCH_BYTES if map_.is_lazy else _NEVER
        drawn = 0
        try:
            for item in itertools.islice(source, count):
                is_scalar = type(item) in _SCALARS
                keep(item if is_scalar else self._copy(item))
                drawn += 1
                if chunk and len(chunk) == map_.chunksize:
                    map_.drawn.extend(chunk)
                    chunk.clear()
                if not map_.is_queued:  # Now, since the source may take long over the next item.
                    map_.offer()
                if is_timed and now() > until:
                    return
                if not is_scalar and map_.bytes_drawn - map_.bytes_cut > most_bytes:
                    return
            if drawn < count:
                self.source = None
        finally:
            map_.drawn.extend(chunk)
            self.count += drawn

    def _copy(self, item: Any) -> Any:
        """Return an item as it travels. If it cannot be pickled, loading it raises that."""
        self._map.has_sizes = True
        size = _size_if_immutable(item)
        if size is None:
            try:
                item = self._pickle(item)
            except Exception as error:
                if _is_interrupt(error):
                    raise
                item = self._pickle(_Step(_rebuild_error, error))
            size = item[2]
        self._map.bytes_drawn += size
        return item

    def _pickle(self, item: object) -> list[Any]:
        """Return [pickle, descriptors, size, what must live until it is loaded] for an item."""
        is_apart = not self._may_share_data or type(item) in _PlainPickler.numbers
        if is_apart and (plain := _pack_plain(item)):
            return [plain[0], (), len(plain[0]), None]
        packer = self._packer()
        self._map.heads[0].lend_to(packer)
        if self._may_share_data:
            packer.pickler_class = _ItemPickler
        thorough = len(self._told) != self._told_at_last_item  # Until the items name nothing new.
        self._told_at_last_item = len(self._told)
        data = b"".join(packer.pack(self._group.maker.follower.enclose(item, packer, thorough)))
        self._add_notices(packer.reach.notices)
        classes = packer.sent.classes if packer.sent else {}
        if classes and len(self._map.heads) < 32:  # So that later items can leave them out.
            self._add_head(list(classes.values()))
            self._map.is_afresh = not self._map.is_lazy
        return [data, packer.files, len(data) + packer.buffered_bytes, packer.sent]


@_shown_as("MapResults")
class _MapResults(Generic["T"]):
    """The iterator over a map's results. It goes on after an item's error."""

    _map: Any = None

    def __init__(self, pool: object, map_: _Map, items: _MapInput) -> None:
        self._pool = pool  # A dropped pool would shut down.
        self._map, self._input = map_, items
        self.is_ordered, self.returns_errors = True, False
        self._lock = _Lock()
        self._ready: deque[Any] = deque()  # Results that need no loading. Any thread may take one.
        self._unloaded: deque[Any] = deque()  # Results from `_position` on.
        self._position = self._taken = 0  # The second counts all that has left `_map.finished`.
        self.deadline = _NEVER  # For `map`'s timeout.
        self._frame = _Frame(0)  # To load results that have no descriptors.
        self._frame.flags = _NEEDS_CODE

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self._ready.popleft()  # type: ignore[no-any-return]
        except IndexError:
            pass
        with self._lock:
            outcome = self._next_outcome()
        if (error := outcome.error) is None:
            return outcome.value  # type: ignore[no-any-return]
        if self.returns_errors:
            return error  # type: ignore[return-value]
        try:
            if isinstance(error, StopIteration):  # It would pass for our own end.
                raise RuntimeError(f"{self._map.name} raised StopIteration") from error
            raise error
        finally:
            del error, outcome  # The traceback would hold them in a cycle, and us with them.

    def _next_outcome(self) -> _Outcome:
        """Wait for the next result, and load it."""
        while True:
            with _Ignoring(IndexError):
                return _Outcome(self._ready.popleft(), None)
            if self._unloaded:
                break
            self._take_batch()
        outcome = _load_outcome(self._unloaded[0], self._frame)
        if outcome.error is not None:
            _add_note(outcome.error, f"It came from item {self._position} of the map.")
            if self._map.unread is not None:
                self._map.unread.seen = True
        self._position += 1
        self._unloaded.popleft()
        return outcome

    def _take_batch(self) -> None:
        """Wait for more results, or raise what ends the map: StopIteration, at best."""
        map_, is_waiting = self._map, False
        while True:
            self._check_end()
            if map_.is_lazy:
                self._draw_ahead(is_waiting)
            if (start := self._first_finished()) is not None:
                break
            if is_waiting:
                map_.group.check_can_wait()
                if not _wait(map_.waiters, self._has_news, self.deadline):
                    raise TimeoutError
            is_waiting = True
        results, size, is_loaded = map_.finished[start]
        ready, unloaded = deque(results if is_loaded else ()), deque(() if is_loaded else results)
        count = len(results)
        # No call from here to the end of the block, so no interrupt can split it.
        del map_.finished[start]
        self._ready, self._unloaded, self._position = ready, unloaded, start
        self._taken += count
        map_.bytes_read += size
        map_.wanted = self._taken if self.is_ordered else -1

        map_.offer()

    def _first_finished(self) -> int | None:
        if self.is_ordered:
            return self._taken if self._taken in self._map.finished else None
        return next(iter(self._map.finished.copy()), None)

    def _is_at_end(self) -> bool:
        map_ = self._map
        if map_.is_closed or (self._input.source is None and self._taken >= self._input.count):
            return True
        # In this order, because a batch hands on its results before it stops running.
        return map_.failure is not None and not map_.running and self._first_finished() is None

    def _check_end(self) -> None:
        if self._is_at_end():
            is_short = self._taken < self._input.count or self._input.source is not None
            error = self._map.failure if is_short else self._input.error
            was_closed = self._map.is_closed
            self.close()
            raise StopIteration if error is None or was_closed else error

    def _has_news(self) -> bool:
        is_ready = self._first_finished() is not None or self._is_at_end()
        return is_ready or (self._map.is_lazy and self._room(True) > 0)

    def _room(self, is_waiting: bool) -> int:
        """Return how many items to draw now: enough to keep the workers busy, within the window."""
        map_ = self._map
        backlog, enough = map_.backlog(), 2 * min(map_.group.size, 1024) * map_.length
        is_heavy = map_.bytes_drawn - map_.bytes_cut > map_.group.size * _BATCH_BYTES
        if self._input.source is None or is_heavy or 2 * backlog > enough or map_.failure:
            return 0
        window = _WINDOW_ITEMS if is_waiting else min(2 * enough, _WINDOW_ITEMS)
        return min(enough - backlog, window - (self._input.count - self._taken))

    def _draw_ahead(self, is_waiting: bool) -> None:
        if (count := self._room(is_waiting)) > 0:
            # Not for long, since results that are ready must not wait for a slow source.
            self._input.draw(count, _deadline(_BATCH_SECONDS))
        self._map.offer()

    def close(self) -> None:
        """Cancel the items that have not begun."""
        map_ = self._map
        if not map_.is_closed:
            map_.is_closed, self._pool = True, None
            self._ready, self._unloaded = deque(), deque()
            self._input.close()
            map_.waiters.ring()
            map_.close() if map_.group.is_gone() else _hub.post(map_.close)

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._map is not None and self._map.is_lazy and not _exiting():
            self.close()

    def __repr__(self) -> str:
        return f"<results of {self._map.name!r}, {self._input.count} items drawn>"

    def until_error(self, is_buffered: bool) -> Iterator[T]:
        """Yield as `Executor.map` does. Until its first step, dropping this cancels nothing."""
        try:
            while not is_buffered:
                yield from map(deque.popleft, itertools.repeat(self._ready, len(self._ready)))
                yield next(self)
            for count in itertools.count():
                result = next(self)
                if not count % self._map.chunksize:
                    self._input.draw(self._map.chunksize)
                yield result
        except StopIteration:
            return
        finally:
            self.close()


@_shown_as("Pool")
class _PoolMethods(_Handle):
    """A `concurrent.futures.Executor` whose workers start on demand and are replaced when lost.

    max_workers           By default, as many as the CPUs that this process may use.
    initializer           Is called with `initargs` in each worker. If it fails, the pool breaks
                          with BrokenProcessPool.
    env_update            Variables for the workers, or a function of a worker's index that gives
                          them. Libraries' threads are capped at each worker's share of the CPUs,
                          unless their variables are set.
    task_timeout          Seconds after which a task or an item is killed, with ProcTimeout.
    max_tasks_per_child   How many tasks, items or chunks a worker does before it is replaced.

    A crash (ProcDied), a timeout, an `abort` or a pickling failure costs only that one future.
    Leaving `with` on KeyboardInterrupt cancels all work. Futures can be awaited, and keep their
    errors silently. A slow done-callback holds back this pool's later results, so waiting for those
    in it raises RuntimeError. A future cannot return objects of a module that its caller is still
    importing. An interrupt inside `concurrent.futures.wait` can leave that function's locks held.
    """

    _group: _PoolGroup

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        env_update: Env | Callable[[int], Env | None] | None = None,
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
        group = _PoolGroup(self._max_workers, task_timeout, env_for, max_tasks_per_child or _NEVER)
        group.prepare(initializer, tuple(initargs))
        self._group = group
        group.open()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Copy the arguments, queue `fn(*args, **kwargs)`, and return its future. Never blocks."""
        future: Future[T] = _submit(self._group, _CALL, (fn, args, kwargs))
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Run `fn` for each item, and return an iterator over the results in order.

        All items are drawn and copied now, or with `buffersize`, that many chunks ahead of the
        reader. They run even if nobody reads; then the first error is printed. Each item, or each
        `chunksize` of them, gets its own copy of `fn`'s globals as they are now. The iterator ends
        with the first error, whose note gives the item's position. `timeout` counts from this call,
        and ends the iterator with TimeoutError. Any end cancels the items that have not begun, and
        so does closing or dropping an iterator that is being read.
        """
        _check_count("chunksize", chunksize)
        _check_count("buffersize", buffersize)
        deadline, sources = _deadline(timeout), list(map(iter, iterables))
        self._group.check_open()
        try:
            items, results = self._start_map(fn, sources, chunksize)
        except Exception as error:
            if _is_interrupt(error):
                raise
            # As with `submit`, a function that cannot be pickled fails in its tasks.
            failing = _Step(functools.partial, _rebuild_error, error)
            items, results = self._start_map(failing, sources, chunksize)
        results.deadline = deadline
        items.draw(sys.maxsize if buffersize is None else buffersize * chunksize)
        if items.error is not None:
            raise items.error
        return results.until_error(is_buffered=buffersize is not None)

    def imap(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        ordered: bool = True,
        return_exceptions: bool = False,
    ) -> MapResults[T]:
        """Return an iterator over `fn`'s results for many items, in order or else as they come.

        The items are drawn and copied as the reader goes, in its thread, so memory stays flat.
        `fn` and its globals reach each worker once, so changes to them last from item to item
        there. An exception, a crash, a timeout or a pickling failure costs its own item. It is
        raised in that item's place, or with `return_exceptions` yielded, and the iterator goes on.
        No item runs twice. Closing or dropping the iterator cancels what has not begun.
        """
        _check_callable("fn", fn)
        sources = list(map(iter, iterables))
        self._group.check_open()
        _, results = self._start_map(fn, sources, None)
        results.is_ordered, results.returns_errors = ordered, return_exceptions
        return results

    def _start_map(
        self, func: object, sources: list[Iterator[Any]], chunksize: int | None
    ) -> tuple[_MapInput, _MapResults[Any]]:
        is_spread = len(sources) != 1
        map_ = _Map(self._group, _name_of(func), is_spread, chunksize)
        items = _MapInput(map_, func, zip(*sources, strict=False) if is_spread else sources[0])
        return items, _MapResults(self, map_, items)

    def wait_ready(self, timeout: float | None = None) -> None:
        """Start all the workers, and wait until their initializers have returned.

        Raises BrokenProcessPool if one fails, or TimeoutError, after which they go on starting.
        """
        self._group.wait_ready(timeout)

    def abort(self, future: futures.Future[Any]) -> bool:
        """Cancel a future even if it runs, by killing its worker. Return False if it was done.

        Its `result()` then raises CancelledError.
        """
        if getattr(future, "_group", None) is not _started(self._group) and not future.done():
            raise ValueError("this future does not belong to this pool")
        if future.cancel():
            return True
        return not future.done() and _hub.ask(self._group.abort, vars(future)["_request"])

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work, and end the workers when it is done; with `wait`, block until then.

        `cancel_futures` cancels the futures that have not started.
        """
        self._group.accepting = False
        if cancel_futures and not self._group.foreign:
            self._group.drops_items = True
            queued = [request for request in self._group.queue.copy() if type(request) is _Request]
            for request in [request for request in queued if request.cancel()]:
                request.end()
        if wait:
            self._group.finish()
        else:
            self._group.close()

    def __exit__(self, exc_type: type[BaseException] | None, *_: object, **__: object) -> None:
        self._group.finish(cancel=exc_type is not None and issubclass(exc_type, KeyboardInterrupt))

    def __repr__(self) -> str:
        workers = f"{len(self._group.children)}/{self._max_workers} workers"
        return f"<Pool {self._status()}, {workers}, {len(self._group.queue)} queued>"


if TYPE_CHECKING:

    class Pool(_PoolMethods, futures.Executor):
        pass

else:  # The class is made on first use, since its base is too costly for every child to import.

    def __getattr__(name):
        if name != "Pool":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, _with_base(_PoolMethods, _futures().Executor))

    def __dir__():
        return sorted({*globals(), "Pool"})


# ---- PropagatingThread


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


# ==== Child entry =================================================================================
#
# A child runs this file as its `__main__`: `python taskproc.py --forkExecProc FD [NAME]`. The name
# is only there for `ps`; all that the child needs comes in the file that is its standard input.


def _hide_annotations() -> None:
    """`help()` would list the private fields of the public classes, and our private globals."""
    for cls in _Handle, _PoolMethods, *map(globals().get, __all__):
        getattr(cls, "__dict__", {}).get("__annotations__", {}).clear()
    globals().pop("__annotations__", None)


def _read_settings() -> tuple[_File, dict[str, Any]]:
    """Return what the parent passed, or exit with status 2 if no parent started us."""
    if len(sys.argv) in (3, 4) and sys.argv[1] == "--forkExecProc":
        with _Ignoring(ValueError, OSError, EOFError, TypeError, struct.error):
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
    _Here.hash_seed, _mirror.pinned = settings["hash seed"], settings["pinned"]
    sys.setrecursionlimit(settings["recursion limit"])
    module, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    package, _, leaf = settings["name"].rpartition(".")
    vars(module).update(__file__=settings["file"], __package__=package, __loader__=None)
    _take_name(settings["name"], module)
    _drop_empty_spec(globals())
    if package:
        setattr(_rebuild_import(package), leaf, module)
    getattr(sys.modules.get("linecache"), "cache", {}).clear()  # It holds the stub as "<string>".
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A crash must not take prints with it.
    gc.freeze()  # The collections at exit can skip all that came before the user's code.
    gc.enable()
    status = _serve(_Wire(control), lifeline, scratch, settings)
    # What only this module holds would be finalized last, when `os` and the like are gone.
    for held in _StandIn.shared, _Here.heads, _Identity.in_parent, _Identity.kept_for_children:
        held.clear()
    if status < 0:
        sys.excepthook = lambda *_: None  # Only the parent shows a traceback.
        raise KeyboardInterrupt
    sys.exit(status)


if __name__ == "__main__":
    _main()
_hide_annotations()
