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

A task sees the script's globals, your own modules' settings and its sender's surroundings as they
were when it was sent. Caches and other state are each process's own, and so are random numbers.
What a task changes in its copies never comes back.
"""

#     parent                                               child
#     Pool, Worker, ...: check, pickle, queue, wait
#       _Group: a queue of requests
#         _Child: a thread and a _Wire  --- request --->   _serve: receive, run, flush, reply
#                                       <--- reply -----
#           _Process                    --- lifeline -->   dies when the parent's end closes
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
#     Settings                  what a task sees, and how a changed setting reaches a worker
#     Process                   the protocol, the child's loop and the parent's threads. Start
#                               reading here: it opens with a walk through one call
#     Calls, Workers            the public classes; "Pool.map and Pool.imap" walks through a crash
#     Child entry
#
# Private names of Python, numpy and torch are used only where there is no public way. These are
# all, and the tests under "Private names" fail if one changes its meaning:
#
#   _pickle, _socket, _signal, _struct, _queue, _bisect, _locale, _warnings, _collections_abc
#                               the halves of public modules that cost a child no start-up time
#   _thread.RLock, `_is_owned`, `_recursion_count`      a C lock, and whether we hold it
#   threading._register_atexit, _shutdown   finish work before threads are joined; join a fork's
#   Thread._target, _args, _kwargs          `Thread.run` drops the target's result
#   Future._state, _condition, _waiters, _result, _exception    `wait` and `repr` read them
#   Executor._max_workers       Dask reads it
#   sys._getframe               the caller's package, this file's bytecode, a handler's maker
#   sys._xoptions, _base_executable, subprocess._args_from_interpreter_flags
#                               to start the same interpreter in the same way
#   Popen._handle, socket._accept, _winapi      Windows's handles
#   os.environ._data            decoding the environment would double a small call's cost
#   warnings._get_filters       since 3.14 they may be in a context variable
#   __spec__._initializing      whether a module's import is under way
#   Logger._cache               `logging` tells nobody of a new level, but it empties this
#   _abc._get_dump, _abc_init, _abc_register, `_abc_impl`       an ABC's registry, past its hooks
#   Enum._member_map_, _name_, _value_      members of an enum that is not complete yet
#   functools._lru_cache_wrapper            the name of a cached function's type
#   resource_tracker._resource_tracker, `_fd`       all children use the top process's tracker
#   BaseProxy._authkey, SharedMemory._track         their own pickling leaves these out
#   numpy.memmap._mmap          where a view starts; a received one has it, for those who close it
#   torch's storages: _get_shared_fd, _share_filename_cpu_, _shared_incref, _untyped_storage,
#       `_internal`; and _rebuild_tensor_v2, _rebuild_tensor_v3, _rebuild_from_type_v2
#                               a shared tensor stays shared, and a view leaves the rest behind

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import _thread
import atexit
import errno
import faulthandler
import gc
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
from _bisect import bisect_left, bisect_right
from _locale import LC_ALL, setlocale
from _pickle import PickleBuffer, PicklingError, Unpickler, UnpicklingError
from _pickle import loads as unpickle
from _queue import Empty, SimpleQueue
from _signal import (  # type: ignore[import-not-found]
    NSIG,
    SIG_DFL,
    SIGINT,
    SIGTERM,
    default_int_handler,
    getsignal,
    raise_signal,
    signal,
)
from _socket import (
    IPPROTO_TCP,
    MSG_PEEK,
    SHUT_RDWR,
    SHUT_WR,
    SO_KEEPALIVE,
    SO_SNDBUF,
    SOL_SOCKET,
    TCP_NODELAY,
)
from _struct import Struct
from _thread import get_ident
from abc import ABCMeta
from collections import ChainMap, Counter, deque
from contextlib import ExitStack, closing, contextmanager
from copyreg import dispatch_table
from errno import EACCES, EAGAIN, EBADF, EDEADLK, EINVAL, EMFILE, EMSGSIZE, ENOENT, ENOSYS, EPERM
from functools import cache, cached_property, lru_cache, partial, partialmethod, wraps
from gc import get_referents
from io import BytesIO, IOBase, TextIOWrapper
from itertools import (
    accumulate,
    compress,
    filterfalse,
    islice,
    pairwise,
    product,
    repeat,
    starmap,
    takewhile,
    tee,
)
from itertools import count as counter
from operator import attrgetter, is_
from os import (
    O_RDONLY,
    O_RDWR,
    SEEK_END,
    SEEK_SET,
    chdir,
    closerange,
    cpu_count,
    devnull,
    dup,
    dup2,
    fsdecode,
    fstat,
    ftruncate,
    getcwd,
    getpid,
    listdir,
    lseek,
    readlink,
    set_inheritable,
    strerror,
    umask,
    urandom,
    waitstatus_to_exitcode,
)
from os.path import abspath, getsize, isdir, normpath, realpath, samestat
from sys import (
    getfilesystemencoding,
    getrefcount,
    getsizeof,
    hexversion,
    is_finalizing,
    maxsize,
    stdlib_module_names,
)
from sys import modules as _modules
from threading import Thread, current_thread
from time import sleep
from types import (
    AsyncGeneratorType,
    BuiltinFunctionType,
    CellType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    TracebackType,
    WrapperDescriptorType,
)
from weakref import WeakKeyDictionary, WeakValueDictionary, finalize
from weakref import ref as weak_ref

# Every import is start-up time for each child, and `pickle`, `socket`, `signal` and `typing`
# together cost as much as the interpreter. So their C halves stand in for them, and whatever
# only some callers need is imported where it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    import pickle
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
    P = ParamSpec("P")
    Env = Mapping[str, str | None] | None
    Seconds = float | None
    Count = int | None
    Name = str | None
    Returned: TypeAlias = Coroutine[Any, Any, T] | T
    Method = Callable[Concatenate[T, P], Returned[R]]
    Arrays = Mapping[str, ArrayLike]
    NewArrays = dict[str, NDArray[Any]]
    Stream: TypeAlias = "_Stream[T]"
    MapResults: TypeAlias = "_MapResults[T]"
    Wire: TypeAlias = "_Wire"
    _Array = NDArray[Any]
    _Dict = dict[Any, Any]
    _List = list[Any]
    _Set = set[Any]
    _Func = Callable[..., Any]
    _Names = dict[str, Any]
    _Tuple = tuple[Any, ...]
    _Items = Iterable[Any]
    _Queue = deque[Any]
    _Ints = list[int]
    _Texts = list[str]
    _Error = BaseException | None

    class Future(futures.Future[T]):
        def __await__(self) -> Generator[Any, None, T]: ...

else:
    import _pickle as pickle
    import _socket as socket
    import _struct as struct

    class Generic:
        __class_getitem__ = classmethod(types.GenericAlias)


if sys.platform != "win32":
    from _signal import (
        SIG_BLOCK,
        SIG_SETMASK,
        SIGCHLD,
        SIGCONT,
        SIGKILL,
        SIGURG,
        SIGWINCH,
        pthread_sigmask,
        set_wakeup_fd,
    )
    from fcntl import (
        F_DUPFD_CLOEXEC,
        F_GETOWN,
        F_RDLCK,
        F_SETFL,
        F_SETOWN,
        F_UNLCK,
        F_WRLCK,
        LOCK_EX,
        LOCK_NB,
        LOCK_SH,
        LOCK_UN,
        fcntl,
        lockf,
    )
    from os import (
        O_ASYNC,
        O_NONBLOCK,
        PRIO_PROCESS,
        WCONTINUED,
        WIFCONTINUED,
        WIFSTOPPED,
        WNOHANG,
        WUNTRACED,
        getpgid,
        getpriority,
        killpg,
        register_at_fork,
        setpriority,
        setsid,
        sysconf,
        waitpid,
    )


_loaded: _Func = _modules.get  # Returns a module if it has been imported, and else None.
_NOT_YET: Any = None  # The first value of fields that get their objects later.

__version__ = "0.4.0"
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


def _shown_plainly(cls: T) -> T:
    """Give a class that users meet, but do not make, a plain name in errors and in `help()`."""
    kind: Any = cls
    name = kind.__name__ = kind.__qualname__ = kind.__name__[1:].removesuffix("Methods")
    for member in vars(cls).values():
        if type(member) is FunctionType:
            member.__qualname__ = f"{name}.{member.__name__}"
    return cls


class ProcConnectionDied(EOFError):
    """The other end of a connection is gone."""


class ProcDied(ProcConnectionDied):
    """A child ended with no result.

    `exitcode` is -N after signal N, or None if unknown, as when the program ignores SIGCHLD.
    `stack` is its Python stack after a crash.
    """

    def __init__(
        self, message: str, pid: Count = None, stack: str = "", exitcode: Count = None
    ) -> None:
        super().__init__(message)
        self.pid, self.stack, self.exitcode = pid, stack, exitcode


class ProcTimeout(TimeoutError):
    """A child was killed for running too long. `stack` shows where it was.

    A timeout covers the call alone, and never a factory or an initializer. Loading the task and
    sending its result each get the timeout or 30 s, whichever is longer. Children report their
    stacks on SIGURG and SIGWINCH, so a Go extension, which takes SIGURG, leaves `stack` empty.
    """

    def __init__(self, message: str, pid: Count = None, stack: str = ""):
        super().__init__(message)
        self.pid = pid
        self.stack = stack


class RemoteError(Exception):
    """Stands in for a child's exception that cannot be rebuilt here."""


class _RemoteTraceback(Exception):
    """The text of a child's traceback, as the cause of its exception."""


def _is_interrupt(error: BaseException) -> bool:
    """Tell whether a signal handler raised `error`, which then belongs to our caller.

    Its type does not tell: an alarm's TimeoutError is an OSError, like a broken socket's. But a
    handler leaves its frame in the traceback.
    """
    entry = error.__traceback__
    while entry:
        if _is_handlers_frame(entry.tb_frame):
            return True
        entry = entry.tb_next
    return current_thread() is threading.main_thread() and isinstance(error, KeyboardInterrupt)


def _is_handlers_frame(frame: FrameType) -> bool:
    """Tell whether somebody else's function is a handler, or got a signal's number and a frame.

    Neither is enough alone: a handler may delete its arguments, or put another in its place.
    """
    if frame.f_globals is globals():
        return False
    code = frame.f_code
    values = list(map(frame.f_locals.get, code.co_varnames[: code.co_argcount]))
    if code.co_flags & 4:  # It has `*args`, as a decorator's code does, which many functions share.
        rest = frame.f_locals.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        values += rest if type(rest) is tuple else ()
    elif code in [getattr(getsignal(number), "__code__", None) for number in range(1, NSIG)]:
        return True
    return {int, FrameType} <= set(map(type, values))


class _Ignoring:
    """Like `contextlib.suppress`, but it lets interrupts through."""

    def __init__(self, *kinds: type[BaseException]):
        self._kinds = kinds

    __enter__ = int  # The quickest way to do nothing.

    def __exit__(self, kind: object, error: _Error, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not _is_interrupt(error)


_ignoring_errors = _Ignoring(Exception)
_ignoring_os_errors = _Ignoring(OSError)


def _attempt(func: _Func, *args: Any) -> Any:
    """Return the outcome of a call: its value and None, or None and its error."""
    try:
        return func(*args), None
    except BaseException as error:
        if _is_interrupt(error):
            raise
        return None, error


def _unwrap(outcome: Any) -> Any:
    """Return an outcome's value, or raise its error."""
    if outcome[1] is None:
        return outcome[0]
    try:
        raise outcome[1]
    finally:
        del outcome  # The traceback would hold it in a cycle, and with it the callers' handles.


class _Failure:
    """An error that waits for its owner, and is printed if the owner never asks."""

    # By id. A WeakSet cannot be listed while another thread adds to it.
    alive: Any = WeakValueDictionary()

    def __init__(self, name: str, error: BaseException, seen: bool = False):
        self.name, self.error, self.seen = name, error, seen  # `seen`: its owner has been shown it.
        self._pid = getpid()
        self._traceback = error.__traceback__
        self.alive[id(self)] = self

    def take(self) -> BaseException:
        """Return the error to raise. It lets go of the frames of earlier raises."""
        self.seen = True
        return BaseException.with_traceback(self.error, self._traceback)

    def report(self, _exiting: _Func = is_finalizing) -> None:
        """Print the error, unless it has been seen, or we are a forked copy of its process."""
        if not (self.seen or _exiting()) and self._pid == getpid() and sys.stderr:
            print(f"{self.name!r} failed, and nobody asked for the error:", file=sys.stderr)
            sys.__excepthook__(type(self.error), self.take(), self.error.__traceback__)

    __del__ = report


def _check_callable(role: str, func: object) -> None:
    if not callable(func):
        raise TypeError(f"{role} must be callable, not {type(func).__name__}")


def _check_count(role: str, count: Count) -> None:
    if count is None:
        return
    if not hasattr(count, "__index__"):
        raise TypeError(f"{role} must be an integer, not {type(count).__name__}")
    if count < 1:
        raise ValueError(f"{role} must be at least 1, not {count}")


def _check_seconds(role: str, seconds: Seconds) -> None:
    if seconds is not None and not seconds >= 0:
        raise ValueError(f"{role} must be a number of seconds that is not negative, not {seconds}")


def _check_env(update: Env) -> _Dict:
    """Return a copy of `env_update`, or raise if no environment could hold it."""
    if update is not None and not hasattr(update, "items"):
        raise TypeError(f"env_update must be a mapping, not {type(update).__name__}")
    for name, value in (copy := dict(update or {})).items():
        if not isinstance(name, str) or not isinstance(value, str | None):
            raise TypeError(f"env_update takes strings or None, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + (value or ""):
            raise ValueError(f"env_update cannot set {name!r} to {value!r}")
    return copy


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
#   _uninterrupted   call some functions in order
#   _attempt_all     the same until one returns something false
#   _closer          take a descriptor out of a list and close it
#
# One more habit follows. No loop stands directly in a `with` or `try` that has to clean up, because
# in 3.13 and 3.14 an interrupt at the end of a round can skip the clean-up.
# The loop gets its own function.

_WINDOWS = sys.platform == "win32"
_MIB = 1_048_576
_NEVER = float("inf")
_now = partial(time.monotonic)  # Libraries that fake the clock do not find it in here.
# Ctrl-C does not end a wait on Windows. And without the GIL, a result that its reader has dropped
# is freed only when the thread that made it wakes.
_LONGEST_WAIT = 0.2 if _WINDOWS else 2.0 if "free-threading" in sys.version else 86400.0
# Objects' ids are above this. Where it can be, it is above a time in milliseconds too.
_LOWEST_ID = 2 ** (40 if _WINDOWS else 41)
_FILES_PER_BATCH = 253  # The most that one SCM_RIGHTS message takes.
_LARGEST_TRANSFER = 1_000_000_000  # macOS refuses a single call of 2 GiB.
_SENT_WHOLE = 32768 if sys.platform == "linux" else 4096  # An empty socket takes this at once.
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)  # The host may have SIGPIPE at its default.

# What Linux offers beyond POSIX. Each use has a fallback, which the tests force by emptying this.
_linux = {"eventfd", "inflight", "memfd", "mremap", "ofd", "pidfd", "setsig", "socket lock"}
if sys.platform != "linux":
    _linux.clear()


# ---- Steps that no interrupt can split


def _call_into(results: _List, func: _Func, *args: Any) -> None:
    """Do `results.append(func(*args))`, so that no interrupt can lose the result."""
    results.extend(starmap(func, [args]))


def _transfer(totals: _Ints, move: _Func, *args: Any) -> None:
    """Do `totals.append(totals[-1] + move(*args))`, so that no interrupt can lose the count."""
    totals.extend(map(totals[-1].__add__, starmap(move, [args])))


def _uninterrupted(step_lists: _Items) -> _Func:
    """Return a C function that does this:

        for step in next(step_lists):
            step()

    If the steps are C functions too, no interrupt can come before or between them.
    """
    calls = map(map, repeat(operator.call), step_lists)
    discard: _Queue = deque(maxlen=0)
    return partial(next, map(discard.extend, calls))


def _attempt_all(*steps: _Func) -> Any:
    """Return the outcome of `all(step() for step in steps)`, as one C call."""
    return _attempt(all, map(operator.call, steps))


_do_nothing: _Func = int  # As a C function, and so as such a step.


def _closer(fds: _Ints) -> _Func:
    """Return a C function that does `if fds: os.close(fds.pop())`, once, and never raises."""
    popped = map(list.pop, filter(None, [fds]))
    first, last = tee(popped)
    return partial(any, map(closerange, first, map((1).__add__, last)))


# ---- Threads and waiting


def _deadline(timeout: Seconds) -> float:
    """Turn a timeout into a time of `_now`. None is never, and NaN raises ValueError."""
    if timeout is None:
        return _NEVER
    if not timeout <= _NEVER:
        raise ValueError(f"a timeout must be a number of seconds, not {timeout}")
    return _now() + _seconds(timeout)


def _seconds(number: float) -> float:
    """Return a plain, finite float. numpy's would spread its type, and a huge int overflow."""
    return float(min(max(number, 0), 1e9))


def _left(deadline: float) -> float:
    """Return how long the next wait may last. It can end early, so callers loop."""
    return max(0.0, min(deadline - _now(), _LONGEST_WAIT))


def _start_thread(target: _Func, *args: Any, name: str = "taskproc") -> bool:
    """Start a daemon thread, or return False at the system's limit or during our exit."""
    with _Ignoring(RuntimeError):
        Thread(target=target, args=args, name=name, daemon=True).start()
        return True
    return False


def _start_thread_if(claim: _Func, target: _Func, name: str) -> None:
    """Do `if claim(): _start_thread(target)`. Never blocks, and may raise RuntimeError."""
    # `Thread.start` is Python code that an interrupt can break. So a bare thread, which gets no
    # interrupts, calls it for us. Claiming and starting that are one C call.
    arguments = lambda: _start_thread(target, name=name) or target(), ()
    any(starmap(_thread.start_new_thread, compress([arguments], iter(claim, None))))


def _popping(items: _Queue) -> _Items:
    """Take items from the left until there are none, though other threads take some too."""
    while items:
        try:
            yield items.popleft()
        except IndexError:
            return


def _refuse_gevent() -> None:
    """Its threads are greenlets, so one that blocks in `poll` would stop all the others."""
    if (monkey := _loaded("gevent.monkey")) and monkey.is_module_patched("threading"):
        raise RuntimeError("children need real threads here, and gevent has patched `threading`")


class _Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that KeyboardInterrupt never leaves held."""

    _is_owned: _Func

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

    def wait(self, ready: _Func, deadline: float = _NEVER) -> bool:
        """Sleep until `ready()` is true after a `ring`, or return False at the deadline."""
        bell: Any = SimpleQueue()
        ring = partial(bell.put, None)
        try:
            self.add(ring)  # Before the first look, or a change in between would be missed.
            return self._sleep(bell, ready, deadline)
        finally:
            self.discard(ring)

    def _sleep(self, bell: Any, ready: _Func, deadline: float) -> bool:
        """The loop of `wait`. It stands apart so that no interrupt can skip the clean-up there."""
        while not ready():
            if not (seconds := _left(deadline)):
                return False
            with _Ignoring(Empty):
                bell.get(timeout=seconds)
        return True

    def ring(self) -> None:
        """Have all who wait look again.

        Never blocks, so finalizers and signal handlers may call it.
        """
        for ring in self.copy():  # Without the GIL, `list` is one step only for an exact set.
            ring()


# Held from a private object's creation to its registration. Otherwise A opens a lifeline, B forks,
# A registers it, and B's copy keeps the child alive.
_fork_lock = _Lock()
_fork_followers: Any = WeakValueDictionary()  # By the method to call, and their id.


def _on_fork(obj: T, method: str = "_after_fork") -> T:
    """While `obj` lives, call `_before_fork` in the parent, or any other method in the copy."""
    _hook_forks()
    _fork_followers[method, id(obj)] = obj
    return obj


def _tell_of_fork(*methods: str) -> None:
    """Call the objects that have asked for each of these methods, one method after the other."""
    for method, ref in product(methods, _fork_followers.valuerefs()):
        if ref.key[0] == method and (obj := ref()) is not None:
            getattr(obj, method)()


def _begin_fork() -> None:
    _fork_lock.acquire()
    _tell_of_fork("_before_fork")


def _end_fork(*methods: str) -> None:
    """Run in both processes after a fork."""
    with _Ignoring(RuntimeError):  # Not held if the hook came in during this fork.
        _fork_lock.release()
    _tell_of_fork(*methods)


@cache
def _hook_forks() -> None:
    """Register on first use, since importing this file is to change nothing."""
    if sys.platform != "win32":
        register_at_fork(
            before=_begin_fork,
            after_in_parent=_end_fork,
            after_in_child=partial(_end_fork, "_after_fork", "close"),
        )


# ---- Descriptors


def _private(file: T) -> T:
    """Have forked copies of this process close `file`."""
    return _on_fork(file, "close")


def _private_pair() -> _Tuple:
    """Return our end of a new socket pair, which forked copies close, and a child's end."""
    with _fork_lock:
        ours, theirs = _socket_pair()
        return _private(ours), theirs


def _above_streams(fd: int) -> int:
    """Move `fd` off 0, 1 and 2, which are free in a daemon; prints would land in it there."""
    if sys.platform != "win32" and fd <= 2:
        try:
            return fcntl(fd, F_DUPFD_CLOEXEC, 3)
        finally:
            os.close(fd)
    return fd


class _File(IOBase):
    """Owns the descriptor that `opener(*args)` returns, until `close()` or until it is dropped.

    The base class's finalizer calls `close`. Both are C code, so no interrupt can cause a leak.
    """

    def __init__(self, opener: Any = None, *args: Any):
        self.fds: _Ints = []  # The descriptor, or nothing. Popping it hands it over.
        vars(self)["close"] = _closer(self.fds)
        if opener:
            _call_into(self.fds, opener, *args)
            self.fds[0] = _above_streams(self.fds[0])

    def __bool__(self) -> bool:
        """Tell whether it is open. A weak table can give us one that another thread is dropping."""
        return bool(self.fds)

    def fileno(self) -> int:
        return self.fds[0] if self.fds else -1

    def detach(self) -> int:
        return self.fds.pop()


class _Socket(socket.socket):
    """A non-blocking stream socket that closes quietly when dropped."""

    # How long `wait` polls before it sleeps, since a wake-up costs as much as a whole small call.
    # After a long wait it is 0, or it would only take the CPU from those who have work. On Windows
    # it always is, since the clock there is too coarse.
    _spin = 0.0

    def __init__(self, fd: Any):
        super().__init__(fileno=_above_streams(fd))
        self.setblocking(False)  # Also undoes socket.setdefaulttimeout().

    def __del__(self) -> None:
        try:  # Finalizers run at shutdown too, when the module's names are gone.
            self.close()
        except OSError:
            pass

    def hang_up(self, how: int = SHUT_RDWR) -> None:
        """End the stream for every holder of either end, and wake whoever waits on it."""
        with _ignoring_os_errors:
            self.shutdown(how)

    def wait(self, deadline: float, *, write: bool = False) -> bool:
        """Wait until a read or write would not block, or return False at the deadline."""
        if (fd := self.fileno()) < 0:
            return True
        poller = _new_poller()
        poller.register(fd, _WRITABLE if write else _READABLE)
        began = _now()
        sleep_at = began + self._spin
        try:
            while not operator.call(
                poller.poll, 0 if _now() < sleep_at else _left(deadline) * 1000
            ):
                if _now() >= deadline:
                    return False
                _yield_cpu()
        except SystemError as error:
            # Without the GIL, `poll` may return with a handler's error set. `call` notices that.
            raise error.__cause__ or error from None
        self._spin = 0.0001 if _now() < began + 0.00015 and not _WINDOWS else 0
        return True


class _Bell:
    """Ends one thread's poll. Dropping it closes it, so nobody rings a descriptor that is gone."""

    near: Any  # The end that is polled.

    def __init__(self) -> None:
        if sys.platform == "linux" and "eventfd" in _linux and hasattr(os, "eventfd"):
            self.near = _private(_File(os.eventfd, 0))
            self._ring: _Func = partial(os.eventfd_write, self.near, 1)
            self.hear: _Func = partial(os.eventfd_read, self.near)
        else:
            self.near, far = map(_private, _socket_pair())
            self._ring = partial(far.send, b"!", _SEND_FLAGS)
            self.hear = partial(self.near.recv, 4096)

    def ring(self) -> None:
        """Make `near` readable until `hear()`. Any thread may call this, and it never blocks."""
        with _Ignoring(OSError, ValueError):  # It is full of rings, or we are a forked copy.
            self._ring()


# Many processes may send on one socket. Two settings that have no effect on it are seen by them
# all: its owner is the process whose turn it is, and this option is on while a message is half
# sent. So the others wait while the owner lives, and know what it has left if it does not.
_HALF_SENT = SOL_SOCKET, SO_KEEPALIVE


def _await_turn(sock: _Socket, undo: _List) -> None:
    """Wait until we own the socket. `undo` has one step, and gets those that give it up.

    On Linux, a record lock lets only one claim it, and spares the others polling. It is not enough
    by itself: a process loses it when any of its threads closes a copy of the socket. Windows has
    neither the lock nor the owner.
    """
    if sys.platform != "win32":
        while True:
            if "socket lock" in _linux:
                undo[1:] = [partial(lockf, sock, LOCK_UN)]
                _keep_trying(partial(lockf, sock, LOCK_EX), _NEVER)
            if (owner := fcntl(sock, F_GETOWN)) != getpid() and _is_alive(owner):
                undo[0] = _do_nothing
                _uninterrupted([undo])()
                sock.send(b"", _SEND_FLAGS)  # This raises if the owner has hung up for good.
                sleep(0.001)
            else:
                undo[0] = partial(fcntl, sock, F_SETOWN, 0)
                if owner == getpid():
                    return
                # We may have lost the lock since we looked. So take it and look once more.
                fcntl(sock, F_SETOWN, getpid())


def _is_alive(pid: int) -> bool:
    """Tell whether a process runs. One that is dead and not yet reaped does not."""
    if sys.platform != "win32" and pid:
        with _Ignoring(ProcessLookupError):
            getpgid(pid)  # Off Linux, this fails for a zombie too.
            return "(zombie)" not in _read_words(f"/proc/{pid}/status")
    return False


def _keep_trying(take_lock: _Func, deadline: float) -> bool:
    """Take a file lock, or return False at the deadline. The kernel has no timed wait for them."""
    while True:
        try:
            take_lock()
            return True
        except OSError as error:  # EDEADLK is a false alarm: the kernel overlooks threads.
            if error.errno not in (EAGAIN, EACCES, EDEADLK):
                raise
        if not _left(deadline):
            return False
        sleep(0.001)


def _send_files(sock: _Socket, files: Any, sent: _Ints) -> None:
    """Send one byte that carries `files`, and append the new total to `sent`."""
    if sys.platform != "win32":
        rights = [
            (
                SOL_SOCKET,
                socket.SCM_RIGHTS,
                struct.pack(f"{len(files)}i", *map(_File.fileno, files)),
            )
        ]
        try:
            _transfer(sent, sock.sendmsg, [b"f"], rights, _SEND_FLAGS)
        except OSError as error:
            # Too many are in flight (Linux), or the socket is nearly full (macOS).
            if error.errno not in (errno.ETOOMANYREFS, EMSGSIZE):
                raise
            sleep(0.001)  # No event tells when that ends.
            raise BlockingIOError from None


class _ReceivedFiles:
    """Owns the descriptors that came with one message. At our limit, the kernel leaves some out."""

    _batches: Any = ()  # For an instance whose __init__ was interrupted.
    _loose = _NOT_YET  # The descriptors that have no owner yet.

    def __init__(self) -> None:
        self._batches = []  # Results of `recvmsg`.

    def receive(self, sock: _Socket, count: int) -> None:
        """Go on receiving `count` descriptors. Raises BlockingIOError until all have come."""
        if sys.platform != "win32":
            space = socket.CMSG_SPACE(4 * _FILES_PER_BATCH)
            flags = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
            while len(self._batches) * _FILES_PER_BATCH < count:
                try:
                    _call_into(self._batches, sock.recvmsg, 1, space, flags)
                except OSError as error:
                    # At our limit, macOS fails once and then gives the byte alone.
                    if error.errno != EMSGSIZE:
                        raise
            if not self._batches[-1][0]:
                raise ConnectionResetError

    def take(self) -> _List:
        """Hand the descriptors over. Works once."""
        fds = [
            fd
            for batch in self._batches
            for *_, data in batch[1]
            for fd in memoryview(data).cast("i")
        ]
        files = [_File() for _ in fds]
        slots = [file.fds for file in files]
        self._loose = self._loose or iter(fds)
        # `for slot, fd in zip(slots, loose): slot.append(fd)` in C, so that each has one owner.
        any(map(list.append, slots, self._loose))
        for file in files:
            if file:
                file.fds[0] = _above_streams(file.fds[0])
                set_inheritable(file.fds[0], False)
        return files

    def __del__(self, _exiting: _Func = is_finalizing) -> None:
        if self._batches and not _exiting():
            self.take()


class _Reserve:
    """One descriptor that connections keep between them, to receive an array at the limit."""

    _shared: Any = WeakValueDictionary()
    _file = _NOT_YET

    @classmethod
    def get(cls) -> _Reserve:
        """Return the one that all wires share. It goes with the last of them."""
        reserve = cls._shared.setdefault(None, cls())
        reserve.refill()
        return reserve  # type: ignore[no-any-return]

    def release(self) -> None:
        """Free the descriptor, for whatever needs one next."""
        if file := vars(self).pop("_file", None):
            file.close()  # Without the GIL, dropping it would wait for the thread that made it.

    def refill(self) -> None:
        """Take a descriptor again, if one is to be had."""
        if not self._file:
            with _ignoring_os_errors:
                self._file = _File(os.open, devnull, O_RDONLY)


_READABLE = getattr(select, "POLLIN", 1)
_WRITABLE = getattr(select, "POLLOUT", 4)


class _Selector(dict[int, int]):
    """Stands in for `select.poll` on Windows. Elsewhere, `select` fails above descriptor 1023."""

    register = dict.__setitem__

    def poll(self, milliseconds: float) -> _List:
        reads, writes = ([fd for fd in self if self[fd] & kind] for kind in (_READABLE, _WRITABLE))
        ready = select.select(reads, writes, [], milliseconds / 1000)
        return [(fd, 0) for fds in ready for fd in fds]


_new_poller: _Func = getattr(select, "poll", _Selector)
_yield_cpu = getattr(os, "sched_yield", _do_nothing)


# ---- Memory and files


def _libc(name: str, *args: Any, results: Any = None) -> int:
    """Call the C library. Some Python builds lack calls that it has, and `mmap` holds a file.

    The result is also appended to `results`, before any interrupt can come.
    """
    import ctypes

    results = [] if results is None else results
    _call_into(
        results,
        _libc_function(name),
        *[ctypes.c_size_t(arg) if isinstance(arg, int) else arg for arg in args],
    )
    # It is -1, as a pointer or as an int.
    if sys.platform != "win32" and results[-1] in (ctypes.c_size_t(-1).value, 0xFFFFFFFF):
        results.pop()
        raise OSError(ctypes.get_errno(), strerror(ctypes.get_errno()))
    return results[-1]  # type: ignore[no-any-return]


@cache
def _libc_function(name: str) -> Any:
    """Return a function of the C library, or raise OSError if that lacks it."""
    import ctypes

    if not (function := getattr(ctypes.CDLL(None, use_errno=True), name, None)):
        raise OSError(ENOSYS, f"the C library has no {name}")
    function.restype = ctypes.c_size_t  # On 32-bit systems, a signed address can be negative.
    return function


def _same_memory(first: int, second: int, size: int) -> bool:
    """Compare the bytes at two addresses, with no copy and without the GIL."""
    import ctypes

    return not _libc_function("memcmp")(*map(ctypes.c_size_t, (first, second, size))) & 0xFFFFFFFF


def _anonymous_file(size: int, label: str = "taskproc") -> _File:
    """Return a file of zeros that has no name, so the kernel frees it with its last user."""
    file = _File()
    if "memfd" in _linux:
        with _ignoring_os_errors:  # A sandbox may refuse the call. Its flag closes it on exec.
            file = _File(getattr(os, "memfd_create", None), label.encode(), 1)
            if not file:  # As an opener, Python code could lose the descriptor to an interrupt.
                _libc("memfd_create", label.encode(), 1, results=file.fds)
                file = _File(file.fds.pop)
    if not file:
        import tempfile

        with tempfile.TemporaryFile(buffering=0) as temporary:
            file = _File(dup, temporary.fileno())
        if sys.platform == "linux":  # A full disk fails here, not later with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
    ftruncate(file.fileno(), size)
    return file


def _reopen_anonymous_file(pid: int, fd: int, label: str) -> _File:
    """Open another process's anonymous file, after checking that it is the one with this label."""
    if sys.platform != "linux" or "memfd" not in _linux:
        raise NotImplementedError("attaching by key needs Linux's /proc and memfd_create")
    pinned = _File(os.open, f"/proc/{pid}/fd/{fd}", os.O_PATH)  # This alone opens nothing.
    path = f"/proc/self/fd/{pinned.fileno()}"
    if readlink(path) != f"/memfd:{label} (deleted)":
        raise FileNotFoundError(label)
    return _File(os.open, path, O_RDWR)


def _reopen_mapped_file(path: str, mapping: mmap.mmap, start: int, write: bool) -> Any:
    """Open the file that `mapping` shows from `start` on, or return None if `path` is another.

    A mapping does not name its file. But it keeps it open, and shows its size and its bytes.
    """
    try:
        file = _File(os.open, path, O_RDWR if write else O_RDONLY)
    except FileNotFoundError:
        return None
    status = fstat(file.fileno())
    for offset in 0, max(0, len(mapping) - 4096):
        shown = mapping[offset : offset + 4096]
        if not write and _pread(file.fileno(), len(shown), start + offset) != shown:
            return None  # Other processes may be changing a writable one, so that proves nothing.
    for fd in set(map(int, listdir("/dev/fd"))) - {file.fileno()}:
        with _ignoring_os_errors:
            if samestat(fstat(fd), status) and status.st_size == mapping.size():
                return file


def _write_at(file: _File, data: ReadableBuffer, offset: int) -> None:
    """Write all of `data` at an offset, however little each system call takes."""
    view = memoryview(data)
    while view:
        count = _pwrite(file.fileno(), view[:_LARGEST_TRANSFER], offset)
        view = view[count:]
        offset += count


def _usable_cpus() -> int:
    """Return how many CPUs this process may use, by its affinity and its container's quota."""
    override = str(sys._xoptions.get("cpu_count") or os.environ.get("PYTHON_CPU_COUNT"))
    if override.isdecimal() and int(override):
        return int(override)
    if sys.platform != "linux":
        return cpu_count() or 1
    count = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders():
        # Version 2 has one file, and version 1 has two.
        words = [
            word
            for name in ("max", "cfs_quota_us", "cfs_period_us")
            for word in _read_words(f"{folder}/cpu.{name}")
        ]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            count = min(count, -(-int(words[0]) // int(words[1])))
    return count


def _cgroup_folders() -> _Set:
    """Return the folders of our CPU control group and of those above it. Each may set a quota."""
    roots = {"": "/sys/fs/cgroup", "cpu": "/sys/fs/cgroup/cpu"}
    folders = set(roots.values())  # A container sees its own group there.
    for line in _read_words("/proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        for name in roots.keys() & controllers.split(","):
            folders.update(accumulate([roots[name], *path.split("/")], os.path.join))
    return folders


def _read_words(path: str) -> _Texts:
    """Return the words in one of the system's small files, or none if it cannot be read."""
    with _ignoring_os_errors, open(path, "rb") as file:
        return fsdecode(file.read()).split()
    return []


_last_umask: _Ints = []


def _read_umask() -> int:
    """Setting it is the only quick way to read it. So we set the last known one: no change."""
    if not _last_umask:
        words = [*_read_words("/proc/self/status"), "Umask:", "077"]
        _last_umask.append(int(words[words.index("Umask:") + 1], 8))
    if (mask := umask(_last_umask[0])) != _last_umask[0]:
        umask(mask)
        _last_umask[0] = mask
    return mask


_reread_time_zone = getattr(time, "tzset", _do_nothing)


class _Mapping:
    """Maps a file until it is dropped, and holds no descriptor. `numpy.asarray` gives its bytes."""

    addresses: _Set = set()  # Of all mappings.
    _mapped: Any = ()  # Its address, or nothing once it is unmapped.

    def __init__(self, file: _File, size: int, mode: str = "shared", start: int = 0):
        """`mode` is one of these:

        shared    Writes reach the file.
        warm      The same, with all its pages mapped at once.
        private   Copy-on-write.
        standby   The same, but only for `replace`. It is read-only until then, because `mlockall`
                  would have a writable one copy the pages at once.
        """
        flags = 2 if mode in ("private", "standby") else 1  # MAP_PRIVATE or MAP_SHARED.
        if mode == "warm":  # One call is cheaper than a fault for each page.
            flags |= getattr(mmap, "MAP_POPULATE", 0)
        self.size = size
        self._unmap = _libc_function("munmap")
        self._word = _modules["ctypes"].c_size_t  # At shutdown, __del__ can look up no names.
        self._mapped = []
        self.address = _libc(
            "mmap",
            0,
            size,
            1 if mode == "standby" else 3,
            flags,
            file.fileno(),
            start,
            results=self._mapped,
        )
        self.addresses.add(self.address)
        self.__array_interface__ = dict(
            version=3, typestr="|u1", shape=(size,), data=(self.address, False)
        )

    def head(self) -> memoryview:
        """Return a view of the first 8 bytes that even a finalizer may use.

        The collector runs the finalizers of a cycle in any order. But it cannot look through an
        array, so it never takes this mapping for a part of one.
        """
        import numpy

        return numpy.asarray(self)[:8].data

    def replace(self, standby: _Mapping) -> None:
        """Show `standby`'s pages at our address, in one step that other threads cannot see."""
        # The first 3 means read and write, and the second a move to a fixed address.
        _libc("mprotect", standby.address, self.size, 3)
        self.addresses.discard(standby._mapped.pop())
        _libc("mremap", standby.address, self.size, self.size, 3, self.address)

    def __del__(self) -> None:
        if self._mapped:
            self.addresses.discard(address := self._mapped.pop())
            self._unmap(self._word(address), self._word(self.size))


class _ByteLocks:
    """This process's locks on byte ranges of one file. The kernel frees them when it dies."""

    users: _Dict = {}  # The segments whose locks are in use, which must stay open.
    # F_OFD_SETLK, whose name some builds lack. The next number is F_OFD_SETLKW, which waits.
    _SET = 37

    def __init__(self, file: _File):
        self._file = file
        self._mutex = _Lock()
        self._own = _NOT_YET  # The file opened anew, where Linux's own locks are used.
        self._twins: _List = []  # Other descriptors of the file, which wait to be closed.

    def enter(self, user: object, segment: object) -> None:
        """Come before a user's other calls. It leaves with `users.pop(user)`."""
        with self._mutex:
            if not self._own and "ofd" in _linux:
                self._own = self._reopen()
            self.users[user] = segment

    def _reopen(self) -> Any:
        """Open the file anew, since passed and forked descriptors would share their locks."""
        if sys.platform == "linux":
            try:
                path = f"/proc/self/fd/{self._file.fileno()}"
                with _fork_lock:
                    own = _private(_File(os.open, path, O_RDWR))
                fcntl(own, self._SET, struct.pack("hhqq8x", F_UNLCK, 0, 0, 1))
                return own
            except OSError as error:  # There may be no /proc, or no such locks in the kernel.
                if error.errno not in (ENOENT, EACCES, EPERM, EINVAL):
                    raise

    def discard(self, twin: _File) -> None:
        """Close another descriptor of the file once that is safe: it ends all portable locks."""
        with self._mutex:
            self._twins.append(twin)
            if self._own or all(user.locks is not self for user in self.users.copy().values()):
                self._twins.clear()

    def step(self, mode: str, start: int, length: int = 1, wait: bool = False) -> _Func:
        """Return a C function that makes bytes "shared", "exclusive" or "free"."""
        if sys.platform == "linux" and self._own:
            kinds = {"shared": F_RDLCK, "exclusive": F_WRLCK, "free": F_UNLCK}
            return partial(
                fcntl,
                self._own.fds[0],
                self._SET + wait,
                struct.pack("hhqq8x", kinds[mode], 0, start, length),
            )
        if sys.platform != "win32":
            kinds = {"shared": LOCK_SH, "exclusive": LOCK_EX, "free": LOCK_UN}
            return partial(
                lockf,
                self._file.fds[0],
                kinds[mode] | (0 if wait or mode == "free" else LOCK_NB),
                length,
                start,
            )
        raise NotImplementedError("Windows has no shared segments to lock")

    def take(self, mode: str, start: int, length: int, deadline: float, free: int = 0) -> bool:
        """Lock bytes, or return False at the deadline. The first `free` are let go at once."""
        steps = [self.step(mode, start, length, deadline == _NEVER)]
        if free:
            steps.append(self.step("free", start, free))
        return _keep_trying(_uninterrupted(repeat(steps)), deadline)


# ---- Processes

# Each child has a scratch file, which we can still read after its death. It holds, in this order:
#
#   progress   the number of its request, the phase of that, and when the phase began
#   count      how many results the journal has
#   stop       the parent's order: a batch with this number ends after its chunk, and one with a
#              lower number after its item
#   journal    the results of a batch of items so far, each in `marshal`'s format
#   boot       the child's settings, and then this file's bytecode
#   stacks     what `faulthandler` adds
_PROGRESS = Struct("qqd")
_COUNT = Struct("q")
_JOURNAL_START = _PROGRESS.size + 2 * _COUNT.size
_BOOT_START = 0x40000
_JOURNAL_BYTES = _BOOT_START - _JOURNAL_START


class _Launch:
    """What a child inherits, as it is now in this thread. Another thread starts it, maybe later."""

    def __init__(self, settings: _Names):
        import subprocess

        self.settings = settings
        self.environ = dict(os.environ)
        self.flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self.flags += [f"-X{k}" if v is True else f"-X{k}={v}" for k, v in sys._xoptions.items()]
        self.folder = _working_folder()
        if sys.platform == "linux":  # There, each thread has its own.
            self._cpus = os.sched_getaffinity(0)
            self._nice = getpriority(PRIO_PROCESS, 0)

    def schedule(self, pid: int) -> None:
        """Give a child the caller's CPUs and priority, in place of those of the starting thread."""
        if sys.platform == "linux":
            with _ignoring_os_errors:
                os.sched_setaffinity(pid, self._cpus)
                setpriority(PRIO_PROCESS, pid, self._nice)


def _working_folder() -> str:
    """Return the working folder, or "" if it has been deleted."""
    try:
        return getcwd()
    except FileNotFoundError:
        return ""


class _BaseProcess:
    """A child as the system sees it. Any thread may signal it, and its own thread does the rest."""

    # The working folder must not shadow the imports of this file. The scratch file is mapped and
    # not read, because on Windows our own reads move the position that we share with the child.
    # There, `mmap` also takes descriptor 0 to mean no file at all. The collector would only slow
    # down the start, so it is off until `_main`. The `%d` is the size of the bytecode.
    _STUB = (
        "import gc,marshal,sys;gc.disable();sys.flags.safe_path or sys.path.pop(0);import mmap,os;"
        "code=marshal.loads(memoryview(mmap.mmap(fd:=os.dup(0),0))[-%d:]);"
        "os.close(fd);del fd;exec(globals().pop('code'))"
    )

    # ended, killed, stopped: Reaped; sent SIGKILL by us; stopped by a signal.
    ended = killed = stopped = is_closed = False
    ask_for_stack: _Func
    _stack_start = _BOOT_START  # Where in the scratch file the unread stacks begin.
    # exit_watch: Readable once the child has ended. Without one, poll `reap`.
    exitcode = exit_watch = _NOT_YET

    def __init__(self) -> None:
        self._pids: _Ints = []  # Its pid, once it is started.
        # Guards reaping, signalling and closing. Otherwise A sees "alive", B reaps, the pid is
        # reused, and A signals a stranger.
        self._lock = _Lock()
        self.scratch = _anonymous_file(_BOOT_START)
        self._lifeline, self._far_end = _private_pair()

    @property
    def pid(self) -> int:
        return sum(self._pids)

    def _exec(self, launch: _Launch, settings: Any, env: _Dict, fd: int, **options: Any) -> Any:
        """Write the boot data into the scratch file, and start Python with that as its stdin."""
        import subprocess

        python = sys.executable
        if getattr(sys, "frozen", False) or not python:
            raise RuntimeError(f"children need a Python interpreter, and {python!r} is not one")
        settings = launch.settings | settings | {"linux": _linux, "pinned": list(env)}
        code = marshal.dumps(_BYTECODE)
        boot = marshal.dumps(settings) + code
        _write_at(self.scratch, boot, _BOOT_START)
        self._stack_start += len(boot)
        entry = [
            "-c",
            self._STUB % len(code),
            settings["file"],
            "--forkExecProc",
            str(fd),
            settings["title"],
        ]
        options["env"] = {
            key: value
            for key, value in {
                "PYTHONHASHSEED": settings["hash seed"],
                **launch.environ,
                **env,
            }.items()
            if value is not None
        }
        if launch.folder != _working_folder() and isdir(launch.folder):
            options["cwd"] = launch.folder

        # Popen waits for EOF on a pipe of its own, which a fork in between would keep open.
        with _fork_lock:
            popen = subprocess.Popen([python, *launch.flags, *entry], stdin=self.scratch, **options)  # type: ignore[call-overload]
        self._pids.append(popen.pid)
        launch.schedule(popen.pid)
        return popen

    def progress(self) -> _Tuple:
        """Return the child's progress and its count of results. The number is 0 while it starts."""
        read = partial(_pread, self.scratch.fileno(), _JOURNAL_START, 0)
        while (data := read()) != read():  # The child may be writing just now.
            pass
        return struct.unpack_from("qqdq", data)  # `_PROGRESS`, and then `_COUNT`.

    def journal(self, number: int) -> _Tuple:
        """Return the results that the child has noted for a batch, its phase, and its time."""
        latest, phase, since, count = self.progress()
        if latest != number:
            return [], None, since
        data = _pread(self.scratch.fileno(), _JOURNAL_BYTES, _JOURNAL_START)
        # A list's header makes one list of them, and `marshal` ignores whatever follows it.
        return marshal.loads(b"[" + count.to_bytes(4, "little") + data), phase, since

    def stop_batch(self, number: int) -> None:
        _write_at(self.scratch, _COUNT.pack(number), _JOURNAL_START - _COUNT.size)

    def new_stacks(self) -> str:
        """Return what the child wrote since the last call."""
        with self._lock:
            data = b"" if self.is_closed else _pread(self.scratch.fileno(), _MIB, self._stack_start)
            self._stack_start += len(data)
        return data.decode(errors="replace")

    def stack(self, is_urgent: bool = False) -> str:
        """Ask for the child's stacks, and return what comes within a second."""
        self.new_stacks()  # A late answer to an earlier question.
        self.ask_for_stack(is_urgent)
        text = ""
        for count in range(50):
            sleep(0.02)
            text += (new := self.new_stacks())
            if (text or self.ended) and not new:  # The dump has no end mark.
                break
            if count == 15 and not text:  # Some call holds the GIL or the main thread.
                self.ask_for_stack(True)
        return text

    def close(self) -> None:
        """Close its descriptors. Closing the lifeline kills it, if it still runs."""
        with self._lock:
            self.is_closed = True
        for file in filter(None, [self._lifeline, self._far_end, self.scratch, self.exit_watch]):
            file.close()


def _show_title(title: str) -> None:
    """Give this process the name that `ps` and `top` show."""
    if sys.platform == "linux":
        with _ignoring_os_errors, open("/proc/self/comm", "wb", buffering=0) as comm:
            # The kernel keeps 15 bytes. Half a letter would break those who read /proc as text.
            comm.write(title.encode()[:15].decode(errors="ignore").encode())


def _describe_exit(code: Count) -> str:
    """Put an exit code into words, to follow the child's name in an error."""
    from signal import Signals

    if code is None or code >= 0:
        return "ended" if code is None else f"exited with status {code}"
    return f"was killed by {Signals(-code).name if -code in list(Signals) else f'signal {-code}'}"


def _follow_lifeline(lifeline: _Socket, scratch: _File) -> None:
    """In a child's thread: do what the parent cannot do by signal, and die when it is gone."""
    while lifeline.wait(_NEVER):
        order = _attempt(lifeline.recv, 1)[0]
        if order == b"s":
            faulthandler.dump_traceback(scratch)
        elif order == b"i":
            raise_signal(SIGINT)
        else:
            if sys.platform != "win32":
                killpg(0, SIGKILL)
            os._exit(1)


def _tie_to_parent(control: _Socket, lifeline: _Socket, scratch: _File, timed: bool) -> None:
    """In a new child: report stacks, die with the parent, and undo inherited signal settings."""
    lseek(scratch.fileno(), 0, SEEK_END)
    nothing = _File(os.open, devnull, O_RDONLY)
    dup2(nothing.fileno(), 0)
    faulthandler.enable(scratch)
    signal(SIGINT, default_int_handler)
    if sys.platform != "win32":
        for sock in control, _private(lifeline):
            set_inheritable(sock.fileno(), False)
        for number in SIGTERM, SIGCHLD:
            signal(number, SIG_DFL)
        # Both signals are ignored until now, so they are never fatal. SIGWINCH asks for the stacks
        # under the GIL. SIGURG works without it, but walking a running thread can then crash the
        # child, so it shows other threads only where it is sent just before a timeout's kill.
        signal(SIGWINCH, lambda *_: faulthandler.dump_traceback(scratch))
        faulthandler.register(SIGURG, scratch, all_threads=timed)
    if "setsig" not in _linux:
        _start_thread(_follow_lifeline, lifeline, scratch)


def _let_signals_in() -> None:
    """In a new child: unblock the signals, now that their handlers are set."""
    if sys.platform != "win32":
        pthread_sigmask(SIG_SETMASK, [])


if sys.platform != "win32":
    _pread = os.pread
    _pwrite = os.pwrite

    def _require_posix(feature: str) -> None:
        """Raise NotImplementedError on Windows."""

    def _socket_pair() -> _Tuple:
        with ExitStack() as undo:
            return tuple(
                _Socket(end.detach())
                for end in [undo.enter_context(closing(end)) for end in socket.socketpair()]
            )

    def _lend_file(fd: int, attach: _Func) -> int:
        """Attach a copy of a descriptor, which may be a socket's, and return its index."""
        copy = _File(dup, fd)
        if "inflight" not in _linux:
            # macOS flushes a socket whose only reference is in a message. So a thread keeps a copy
            # until the receipt, which travels along, has been closed everywhere.
            ours, receipt = _socket_pair()
            attach(_File(receipt.detach))
            _start_thread(lambda _kept: ours.wait(_NEVER), _private(_File(dup, fd)))
        return attach(copy)  # type: ignore[no-any-return]

    def _lend_socket(sock: _Socket, attach: _Func, keeper: object) -> Any:
        """Return a ticket with which a message's receiver gets a copy of `sock`.

        A message for many receivers has a `keeper`, which lives as long as they may come.
        """
        return _lend_file(sock.fileno(), attach)

    def _claim_socket(ticket: Any, attached: _Func) -> _Socket:
        return _Socket(attached(ticket))

    _inherit_socket = _Socket

    def _close_at_exit(sock: _Socket) -> None:
        """See to it that the peer can read all that we have sent, after we have ended."""

    def _cut_off(sock: _Socket) -> None:
        """End a stream whose peer has died, though other processes may hold the peer's end."""
        if sys.platform == "linux":  # Other systems would discard the data that has come.
            sock.hang_up()

    def _physical_memory() -> int:
        return sysconf("SC_PAGE_SIZE") * sysconf("SC_PHYS_PAGES")

    def _can_spare(file: _File) -> bool:
        """Tell whether descriptors are plenty: the upper half of them is left to the program."""
        return not 0 <= sysconf("SC_OPEN_MAX") <= 2 * file.fileno()

    class _Process(_BaseProcess):
        """A child that leads its own session, so that one signal reaches all that it started."""

        def spawn(self, control: _Socket, launch: _Launch, settings: Any, env: _Dict) -> None:
            settings["sockets"] = fds = control.fileno(), self._far_end.fileno()
            with self._holding_sigint():
                popen = self._exec(
                    launch, settings, env, fds[0], pass_fds=fds, start_new_session=True
                )
            popen.returncode = 0  # Popen is not to reap it.
            # If we die before this, the child reads EOF in place of its first request.
            self._arm_lifeline(self.pid)

        def fork(self, main: _Func) -> None:
            """Fork, and end the copy with the status that `main(lifeline, scratch)` returns."""
            import warnings

            with self._holding_sigint():
                try:
                    with warnings.catch_warnings(action="ignore"):  # It warns about our threads.
                        _call_into(self._pids, os.fork)
                finally:
                    if self._pids == [0]:
                        self._run_forked(main)

        def _run_forked(self, main: _Func) -> NoReturn:
            """In the copy: tie it to the parent, run `main`, and never return to the caller."""
            status = 1
            try:
                setsid()
                self._arm_lifeline(getpid())  # gVisor refuses a group that is yet to be made.
                if self._far_end.wait(0):  # The parent died before that.
                    os._exit(1)
                set_wakeup_fd(-1)
                if (status := main(self._far_end, self.scratch)) < 0:
                    signal(-status, SIG_DFL)
                    _let_signals_in()
                    raise_signal(-status)
            finally:
                os._exit(status)

        @contextmanager
        def _holding_sigint(self) -> Iterator[None]:
            # The child inherits the mask, so an early cancel() waits until it can be handled.
            mask = pthread_sigmask(SIG_BLOCK, [])
            try:
                pthread_sigmask(SIG_BLOCK, [SIGINT])
                yield
            finally:
                pthread_sigmask(SIG_SETMASK, mask)

        def _arm_lifeline(self, group: int) -> None:
            """Have the kernel kill the child's group when the parent's end closes."""
            if sys.platform == "linux" and "setsig" in _linux:
                with _Ignoring(ProcessLookupError):  # It may have died already.
                    fcntl(self._far_end, F_SETOWN, -group)
                from fcntl import F_SETSIG

                fcntl(self._far_end, F_SETSIG, SIGKILL)
                fcntl(self._far_end, F_SETFL, O_ASYNC | O_NONBLOCK)

        def watch(self) -> None:
            """Finish the start, in the thread that will own the process."""
            self._far_end.close()
            if "pidfd" in _linux:
                pidfd_open = getattr(os, "pidfd_open", partial(_libc, "syscall", 434))
                with _fork_lock, _ignoring_os_errors:
                    self.exit_watch = _private(_File(pidfd_open, self.pid, 0))

        def reap(self, *, block: bool = False) -> bool:
            """Tell whether the child has ended, and bring `stopped` up to date."""
            options = 0 if block else WNOHANG | WUNTRACED | WCONTINUED
            with self._lock:
                while self.pid and not self.ended:
                    try:
                        pid, status = waitpid(self.pid, options)
                    except ChildProcessError:  # SIGCHLD is ignored, or the program reaps for us.
                        self.ended = True
                        break
                    if not pid:
                        return False
                    self.stopped = WIFSTOPPED(status)
                    if not (self.stopped or WIFCONTINUED(status)):
                        self.ended = True
                        self.exitcode = waitstatus_to_exitcode(status)
            return True

        def sweep(self) -> None:
            """Right after `reap`, kill what the child started; those keep its pid from reuse."""
            with _Ignoring(ProcessLookupError, PermissionError):
                if self.pid:  # Group 0 would be our own.
                    killpg(self.pid, SIGKILL)

        def _send(self, number: int) -> None:
            """Send a signal, unless the child has been reaped. SIGKILL goes to its whole group."""
            with self._lock, _Ignoring(ProcessLookupError, PermissionError):
                if self.pid and not self.ended:
                    os.kill(self.pid, number)
                    if number == SIGKILL:
                        self.sweep()

        def ask_for_stack(self, is_urgent: bool) -> None:
            self._send(SIGURG if is_urgent else SIGWINCH)

        def resume(self) -> None:
            self._send(SIGCONT)

        def interrupt(self) -> None:
            self._send(SIGINT)

        def terminate(self) -> None:
            self._send(SIGTERM)

        def kill(self) -> None:
            self.killed = True
            self._send(SIGKILL)

        def close(self) -> None:
            self.kill()
            self.reap(block=True)
            super().close()
            if self.pid and _reap_orphans(self.pid, WNOHANG):
                _start_thread(_reap_orphans, self.pid, 0)

    def _reap_orphans(group: int, options: int) -> bool:
        """Reap what a child has left to us, if we are a container's first process.

        Tell whether some of that is still running.
        """
        with _Ignoring(ChildProcessError):
            while waitpid(-group, options)[0]:
                pass
            return True
        return False

else:
    import _winapi

    def _require_posix(feature: str) -> None:
        raise NotImplementedError(f"{feature} needs POSIX: Windows cannot fork or pass descriptors")

    def _pread(fd: int, size: int, offset: int) -> bytes:
        lseek(fd, offset, SEEK_SET)
        data = os.read(fd, size)
        lseek(fd, 0, SEEK_END)  # Where the child adds its stacks.
        return data

    def _pwrite(fd: int, data: ReadableBuffer, offset: int) -> int:
        lseek(fd, offset, SEEK_SET)
        count = os.write(fd, data)
        lseek(fd, 0, SEEK_END)
        return count

    def _tcp(source: Any = None) -> Any:
        """Return a socket: new, or from a handle, or from the result of `share`."""
        sock = _Socket(source)
        sock.setblocking(not isinstance(source, bytes))  # The mode is common to all who share it.
        sock.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
        return sock

    def _listener() -> Any:
        listener = _tcp()
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        return listener

    def _socket_pair() -> _Tuple:
        """Connect over loopback, since only sockets work with `selectors`."""
        listener = _listener()
        first = _tcp()
        first.connect(listener.getsockname())
        while (second := _tcp(listener._accept()[0])).getpeername() != first.getsockname():
            pass  # It was a stranger.
        return _Socket(first.detach()), _Socket(second.detach())

    _lenders: _Dict = {}  # Listeners, by the address of the socket that each lends.

    def _lend_file(fd: int, attach: object) -> int:
        raise TypeError("Windows cannot pass descriptors; use our own Pipe")

    def _lend_socket(sock: _Socket, attach: object = None, keeper: object = None) -> Any:
        """Sharing a socket takes the receiver's pid, so a thread waits to be told it."""
        copy, secret, listener = _tcp(sock.share(getpid())), urandom(16), _listener()
        if not keeper:
            _lenders[sock.getsockname()] = listener
        else:
            finalize(keeper, listener.close)
        ticket = listener.getsockname(), secret
        _start_thread(_lend, listener, copy, secret, keeper is not None)
        return ticket

    def _lend(listener: Any, sock: _Socket, secret: bytes, to_many: bool) -> None:
        """In a thread: hand `sock` to whoever knows the secret, once or until it is closed."""
        with closing(listener), closing(sock), _ignoring_os_errors:
            while not _hand_over(_tcp(listener._accept()[0]), sock, secret) or to_many:
                pass
            _lenders.pop(sock.getsockname(), None)

    def _hand_over(caller: Any, sock: _Socket, secret: bytes) -> bool:
        """Serve a caller, and return False if it was a stranger."""
        claim = b""
        with closing(caller), _ignoring_os_errors:
            if (claim := caller.recv(20))[:16] == secret:
                caller.sendall(sock.share(int.from_bytes(claim[16:])))
                caller.shutdown(SHUT_WR)
                caller.recv(1)  # Our copy must live until the receiver has its own.
        return claim[:16] == secret

    def _claim_socket(ticket: Any, attached: object = None) -> _Socket:
        with closing(_tcp()) as lender:
            lender.connect(ticket[0])
            lender.sendall(ticket[1] + getpid().to_bytes(4))
            return _tcp(b"".join(iter(lambda: lender.recv(4096), b"")))  # type: ignore[no-any-return]

    _inherit_socket = _claim_socket

    def _close_at_exit(sock: _Socket) -> None:
        atexit.register(_close_gently, sock)

    def _close_gently(sock: _Socket) -> None:
        """A socket that is left open at exit, or closed with unread data, resets its peer."""
        with closing(sock), _ignoring_os_errors:
            while sock.recv(65536):
                pass

    def _cut_off(sock: _Socket) -> None:
        with _ignoring_os_errors:  # The other end may never have been claimed.
            _end_loan(sock.getpeername())

    def _end_loan(name: object) -> None:
        """Close the listener for a socket that nobody has claimed, which ends its thread."""
        if listener := _lenders.pop(name, None):
            listener.close()

    def _physical_memory() -> int:
        return maxsize  # Windows itself refuses what it cannot back.

    def _can_spare(file: _File) -> bool:
        return False

    def _kernel32(name: str, *args: Any) -> int:
        """Call a function of Windows's that returns 0 on failure, and raise OSError for that."""
        import ctypes

        function = getattr(ctypes.WinDLL("kernel32", use_last_error=True), name)
        function.restype = ctypes.c_ssize_t
        result = function(*(ctypes.c_ssize_t(a) if isinstance(a, int) else a for a in args))
        if not result & 0xFFFFFFFF:
            raise ctypes.WinError(ctypes.get_last_error())
        return result  # type: ignore[no-any-return]

    class _Process(_BaseProcess):
        """A child in a job object, which ends with all that is in it when our handle closes."""

        _KILLED = 0x10000  # Our own exit status for a kill, reported as SIGTERM.
        _job = 0
        _lent: Any = ()

        def spawn(self, control: _Socket, launch: _Launch, settings: Any, env: _Dict) -> None:
            import subprocess

            self._lent = [control.getsockname(), self._far_end.getsockname()]
            settings["sockets"] = _lend_socket(control), _lend_socket(self._far_end)
            self._job = _kernel32("CreateJobObjectW", 0, 0)
            size = 144 if maxsize >> 32 else 112  # Of JOBOBJECT_EXTENDED_LIMIT_INFORMATION.
            # That structure's class is 9, and its flag 0x2000 is KILL_ON_JOB_CLOSE.
            _kernel32(
                "SetInformationJobObject",
                self._job,
                9,
                struct.pack("16xI", 0x2000).ljust(size, b"\0"),
                size,
            )
            # A virtual environment's python.exe is only a launcher, with a pid of its own.
            python = getattr(sys, "_base_executable", sys.executable)
            env = {name.upper(): value for name, value in env.items()}
            if python != sys.executable:
                env["__PYVENV_LAUNCHER__"] = sys.executable
            # It has a group of its own, since Ctrl-C is for the parent.
            self._popen = self._exec(
                launch,
                settings,
                env,
                control.fileno(),
                executable=python,
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
            _kernel32("AssignProcessToJobObject", self._job, int(self._popen._handle))

        def watch(self) -> None:
            self._far_end.close()

        def reap(self) -> bool:
            self.ended = (code := self._popen.poll()) is not None
            self.exitcode = -15 if code == self._KILLED else code
            return self.ended

        def _order(self, order: bytes) -> None:
            """Send one letter to the child's `_follow_lifeline`, since Windows has no signals."""
            with _ignoring_os_errors:
                self._lifeline.send(order)

        def ask_for_stack(self, is_urgent: bool) -> None:
            self._order(b"s")

        def resume(self) -> None:
            """Nothing stops a process here."""

        def interrupt(self) -> None:
            self._order(b"i")

        def kill(self) -> None:
            with self._lock:
                self.killed = True
                if self.pid and not self.is_closed:
                    _kernel32("TerminateJobObject", self._job, self._KILLED)

        terminate = sweep = kill

        def close(self) -> None:
            self.kill()
            super().close()
            if self._job:
                _winapi.CloseHandle(vars(self).pop("_job"))
            for name in self._lent:
                _end_loan(name)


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
#    `_REDUCERS` by package and name, which needs no import and also serves subclasses with no
#    `__reduce__` of their own.
#
# A type that needs a file descriptor or shared memory can travel only between live processes. Its
# reducer belongs in the next section: copy `_reduce_socket` and `_rebuild_socket`, and enter it
# into `_MESSAGE_REDUCERS`, which serves no subclasses. Windows passes no descriptors. Our own
# classes derive from `_Attachable` instead.

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = frozenset({tuple, list, set, frozenset, dict})
_SCALARS = _ATOMS - {str, bytes}
_IMMUTABLE_TYPE = 0x100  # A flag of classes that are written in C.
_MISSING: Any = object()
_STAND_IN = "__taskproc_stand_in__"
# These are no module's settings.
_MACHINERY = "__builtins__", "__loader__", "__spec__", "__path__", _STAND_IN
_MOCK_ADVICE = (
    "a mock cannot travel. Patch with a plain function or object, or in the pool's initializer, or "
    "use Worker(in_process=True)"
)
_PROCESS_TOKEN = urandom(8).hex()


class _Load:
    """One message that is being loaded, as the rebuild functions see it.

    In `mode` "task", globals and classes carry over between loads; in "home", ours are used.
    """

    mode = "plain"
    number = 0  # That of its request.
    # head: The function that came ahead of it, whose objects it may refer to.
    # dice: The random generators that it has brought.
    # arrivals: The globals that it has brought, by module and name, if somebody asks for them.
    head = dice = arrivals = _NOT_YET
    classes: _Dict = {}  # Those that the sender keeps until it has our reply, by id.
    unfinished: _Tuple = ()  # The classes that are being filled.


class _Loading(threading.local):
    """The message that this thread is loading."""

    message: Any = _Load()


_loading = _Loading()


class _Step:
    """A call that is made when the pickle loads. `trail` names the variables that led to it."""

    trail = _NOT_YET

    def __init__(self, func: _Func, *args: Any):
        self.call = func, args


class _Output:
    """Passes writes on to a file, and remembers its error, which is no fault of the object's."""

    error = _NOT_YET

    def __init__(self, file: SupportsWrite[bytes]):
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

    _trail: _Tuple = ()  # The variables that led to the present object.
    # _last: The latest object, which an error blames. With _MISSING, errors pass as they are.
    # _reducers: These two are made on first use, which plain data never comes to.
    # _shells: By id: an object, and the step that makes its shell.
    # _home: The token of a receiver that needs no copy of its own globals.
    _last = _output = _reducers = _shells = _home = _NOT_YET
    # _probing: It only finds out whether something can travel.
    # _for_child: Only there do the stand-ins for our modules go into sys.modules.
    _probing = _for_child = False
    _protocol = 5

    # What the receiver has already:
    _known_globals: _Dict = {}  # By their dict's id, and name.
    _known_classes: Any = ()  # By id.
    _references: _Dict = {}  # By id: (the receiver's key for it, object).
    _by_value: Any = ()  # The ids of objects whose names lead to other ones there.
    _settings = _NOT_YET  # Those that a task's function reads, while its arguments are pickled.

    def __init__(
        self, file: SupportsWrite[bytes], protocol: Count = None, *args: Any, **kwargs: Any
    ) -> None:
        self._protocol = 5 if protocol is None or protocol < 0 else protocol
        self._output = _Output(file)
        super().__init__(self._output, self._protocol, *args, **kwargs)

    def dump(self, obj: Any) -> None:
        """Write `obj` to the file."""
        try:
            pickle.Pickler.dump(self, obj)
        except (PicklingError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            is_files_error = self._output and error is self._output.error
            if is_files_error or self._last is _MISSING or _is_interrupt(error):
                raise
            if isinstance(error, RecursionError):
                raise PicklingError("cannot pickle an object nested this deeply") from None
            path = ", reached through ".join(
                [f"a {_full_name(type(self._last))} object", *self._trail[::-1]]
            )
            raise PicklingError(f"cannot pickle {path}: {error}") from error

    def reducer_override(self, obj: Any) -> Any:
        """Choose how `obj` travels; `pickle` calls this for all but the simplest types."""
        kind = type(obj)
        if not self._reducers:
            self._prepare()
        if obj is _helper or (kind is BuiltinFunctionType and obj.__module__):
            return NotImplemented
        if kind is FunctionType and obj in _HELPERS:
            return _helper, (obj.__name__,)
        if id(obj) in self._references:
            return _rebuild_reference, self._references[id(obj)][:1]
        if kind is _Step:
            self._trail = self._trail if obj.trail is None else obj.trail
            return obj.call
        self._last = obj
        if kind not in self._reducers:
            self._reducers[kind] = self._choose(kind)
        if reducer := self._reducers[kind]:
            return reducer(self, obj)
        return self._settings.reduce_argument(obj) if self._settings else NotImplemented

    def _prepare(self) -> None:
        """Make the tables, when the first object comes that is not plain data."""
        self._reducers = _EXACT_REDUCERS.copy()
        self._shells = {}
        _own_name()

    @cached_property
    def _sent(self) -> _Inventory:
        return _Inventory()

    def _choose(self, kind: type) -> Any:
        """Return the reducer for a type that this pickler meets for the first time."""
        if _is_users_reducer(getattr(self, "dispatch_table", dispatch_table).get(kind)):
            return None
        if hasattr(kind, "flush") and kind in map(type, _streams().values()):
            return _reduce_stream
        return _reducer_for(kind)

    def _shell(self, obj: object, make: _Func) -> _Step:
        """Return the one step that makes `obj`'s shell, however often it is asked for."""
        if not (entry := self._shells.get(id(obj))):
            entry = self._shells[id(obj)] = obj, make(self, obj)
        return entry[1]  # type: ignore[no-any-return]

    def _step(self, label: str, func: _Func, *args: Any) -> _Step:
        """Return a step whose errors name `label`, behind the variables that led here."""
        step = _Step(func, *args)
        step.trail = (*self._trail, label)
        return step

    def _filled(self, call: Any, steps: _List, attrs: Any = None, last: Any = None) -> Any:
        """Return the reduction that makes a shell, takes the steps, and sets the attributes."""
        if steps:
            steps.append(last := last or _Step(_rebuild_same, None))
            last.trail = self._trail
        return (*call, (steps, attrs), None, None, _fill_shell)

    def _sends_reference(self, array: _Array) -> bool:
        return False

    def _finds(self, obj: Any) -> bool:
        """Tell whether a function travels by its name, and if so, note that."""
        if is_found := id(obj) not in self._by_value and _findable(obj):
            path = obj.__qualname__.split(".")
            self._meet((obj.__module__, path[0]), path[-1])
        return is_found

    def _meet(self, *things: object) -> None:
        """Note where the search for settings starts. `_Reach._add` lists the kinds of things."""
        for each in things:
            self._sent.met[each if type(each) in (str, tuple) else id(each)] = each

    def _imported(self, name: str, value: Any) -> Any:
        """Return what to pickle for a variable's value, which the receiver may get by import."""
        return value

    def _reduce_values(self, array: _Array) -> Any:
        """Reduce a plain array with its bytes inside the pickle. A `_Packer` has other ways."""
        _check_fits_memory(array.nbytes)
        data = _raw_bytes(array)
        # Not of the view: the collector can crash on one that is exported, if both are in a cycle.
        return _rebuild_array, (
            PickleBuffer(data.obj) if self._protocol >= 5 else bytes(data),
            *_layout(array),
        )

    def _portable(self, value: object) -> object:
        """Return `value`, or its repr if it cannot travel."""
        if self._probing:  # It will travel one way or the other.
            return None
        probe = Pickler(BytesIO())
        probe._probing = True
        with _ignoring_errors:
            probe.dump(value)
            return value
        return repr(value)


class _Inventory:
    """The classes and globals that one pickle has sent by value."""

    def __init__(self) -> None:
        self.classes: _Dict = {}  # By id.
        self.globals: _Dict = {}  # By their dict's id, and name.
        self.absent: _Dict = {}  # Names that were not defined.
        self.origins: _Dict = {}  # By their dict's id.
        self.met: _Dict = {}  # What leads to settings, by keys that are equal for equal code.
        self.generators: _Dict = {}  # Random ones by id, with a description.
        self.others: _List = []  # What else must live until the receiver has loaded it.


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _top_package(name: object) -> str:
    """Return "a" for "a.b.c". Programs put all sorts of things into `__name__` and `__module__`."""
    return str(name).partition(".")[0]


def _outer_name(name: str) -> str:
    """Return "a.b" for "a.b.c", and "" for "a"."""
    return name.rpartition(".")[0]


def _is_users_reducer(reducer: object) -> object:
    """Tell whether a reducer in `copyreg`'s table is to be used in place of ours."""
    # Importing Dask has tblib register itself for every exception, and it drops their fields.
    return reducer and not str(getattr(reducer, "__module__", "")).startswith("tblib")


def dumps(obj: Any, protocol: Count = None, **options: Any) -> bytes:
    """Pickle `obj` with `Pickler` and pickle's options. Shared arrays are stored as values."""
    file = BytesIO()
    Pickler(file, protocol, **options).dump(obj)
    return file.getvalue()


def loads(data: ReadableBuffer, **options: Any) -> Any:
    """Unpickle `data`, with pickle's options. That can run any code: load only what you trust."""
    try:
        return unpickle(data, **options)
    except EOFError as error:
        raise UnpicklingError("the pickle data was truncated") from error


def _helper(name: str) -> Any:
    """Find a rebuild function. Naming each to `pickle` would cost an import on both sides."""
    return globals()[name]


def _rebuild_same(value: T) -> T:
    """Return `value`. It lets a reducer stand in for its object with any other, or with a step."""
    return value


def _rebuild_first(value: T, *_others: object) -> T:
    """Return `value`, once the steps that were pickled behind it have been taken."""
    return value


def _rebuild_reference(key: int) -> Any:
    """Return an object that came with the function of a map, and that an item holds too."""
    return _loading.message.head.objects[key]


def _rebuild_error(error: BaseException, *_args: object) -> NoReturn:
    """Raise in the place of a map's item or function that could not be pickled."""
    raise error


def _fill_shell(obj: object, state: _Tuple) -> None:
    """Set a shell's plain attributes. Loading `state` has already taken the steps in it."""
    _fill_attributes(obj, state[1] or {})


def _is_plain(value: Any) -> bool:
    """Tell whether `value` loads without running anybody's code."""
    if (kind := type(value)) in _CONTAINERS:
        return _ATOMS.issuperset(
            map(type, itertools.chain(value, value.values() if kind is dict else ()))
        )
    return kind in _ATOMS


def _native(kind: Any, name: str) -> Any:
    """Return the built-in method that `kind` inherits, past any override written in Python."""
    while not isinstance(vars(kind).get(name), BuiltinFunctionType | WrapperDescriptorType):
        kind = kind.__base__
    return vars(kind)[name]


def _native_base(kind: type) -> Any:
    """Return the class written in C that lays out the instances of `kind`."""
    return getattr(_native(kind, "__new__"), "__self__", None)


def _class_dict(cls: type) -> Any:
    """Return the dict behind the read-only `vars(cls)`."""
    return get_referents(vars(cls))[0]


def _holder_in(value: Any, name: object) -> Any:
    """Return what holds `value.name`: a module's globals, or a class. For all else, return None."""
    if _is_a(value, ModuleType):
        return object.__getattribute__(value, "__dict__")  # A lazy module stays so.
    if _is_a(value, type):
        return next((base for base in value.__mro__ if name in vars(base)), value)


def _is_a(obj: object, kinds: Any) -> bool:
    """Like `isinstance`, which may run the object's own code for `__class__`."""
    return issubclass(type(obj), kinds)


def _is_kind(kind: type, module: str, name: str) -> bool:
    """Tell whether `kind` derives from a library's class, without importing that."""
    return issubclass(kind, getattr(_loaded(module), name, ()))


# ---- What the child can import


def _drop_empty_spec(variables: _Names) -> None:
    """Since 3.15, a traceback warns of a module whose `__spec__` is None, unless it is missing.

    The import system needs the attribute in a package.
    """
    if sys.version_info >= (3, 15) and not (
        variables["__name__"] == "__main__" or "__path__" in variables
    ):
        variables.pop("__spec__", None)


def _take_name(name: str, module: Any = None) -> None:
    """Make this file's functions and classes known as module `name`."""
    for value in list(globals().values()):
        if isinstance(value, type | FunctionType) and value.__module__ == __name__:
            value.__module__ = name
    globals()["__name__"] = name
    if not module:
        module = ModuleType(name)
        vars(module).update(globals())
    _modules[name] = module


@cache
def _own_name() -> str:
    """Return the name under which pickles find this file, even if it was loaded by path."""
    package = _outer_name(__name__)
    if (package and not _importable(package)) or getattr(
        _loaded(__name__), "_BYTECODE", None
    ) is not _BYTECODE:
        name = __name__.replace(".", "_")
        while name in _modules:
            name += "_"
        _take_name(name)
    return __name__


def _importable(name: str) -> bool:
    """Tell whether a fresh interpreter on our path would import this module as we have it."""
    if not (module := _loaded(name)) or name == "__main__":
        return False
    attrs = getattr(module, "__dict__", {})
    if _top_package(name) in stdlib_module_names or attrs.get("_BYTECODE") is _BYTECODE:
        return True
    return _STAND_IN not in attrs and _finders_have(
        name, attrs.get("__file__"), _working_folder(), *sys.path
    )


def _search_path() -> _Texts:
    return [str(entry) for entry in sys.path if isinstance(entry, str)]


def _absolute_path() -> _Texts:
    """Return the search path as a process that starts now would understand it."""
    return [normpath(os.path.join(_working_folder(), entry)) for entry in _search_path()]


def _start_up_finders() -> _List:
    """Return the import finders that a fresh interpreter has, without those added since."""
    # A module moves to the end of sys.modules when its import is over, so `site` stands behind
    # all that it has imported, such as the finders of editable installs.
    names = list(_modules)
    early = set(names[: names.index("site" if "site" in names else "__main__")]) - {"__main__"}
    return [finder for finder in sys.meta_path if getattr(finder, "__module__", None) in early]


def _is_library(variables: _Names) -> Any:
    """Tell whether these are the globals of an installed module, as against the user's own."""
    folders = str(variables.get("__file__")).split(os.sep)
    is_standard = _top_package(variables.get("__name__")) in stdlib_module_names
    return is_standard or variables is globals() or {"site-packages", "dist-packages"} & {*folders}


@lru_cache(maxsize=1024)
def _finders_have(name: str, file: Name, *_search_path: str) -> bool:
    """Tell whether the import finders lead from `name` to this file. The path keys the cache."""
    if (package := _outer_name(name)) and not _importable(package):
        return False
    if package and not file:
        return True  # Extensions make submodules that no finder knows.
    path = getattr(_modules[package], "__path__", []) if package else None
    for finder in sys.meta_path if package else _start_up_finders():  # A package brings its own.
        # The path's own finder remembers what a relative entry meant in an earlier folder.
        is_path_finder = getattr(finder, "__name__", "") == "PathFinder"
        with _ignoring_errors:
            if spec := finder.find_spec(
                name, _absolute_path() if is_path_finder and not package else path
            ):
                if not (file and spec.origin and spec.has_location):
                    return True
                return realpath(spec.origin) == realpath(file)
    # A package may put a module of another name among its own.
    return bool(package) and _modules[name].__name__ != name


def _findable(obj: Any) -> bool:
    """Tell whether the child gets `obj` by importing its module and looking up its name."""
    module = getattr(obj, "__module__", None)
    if module == "__main__" or not isinstance(module, str):
        return False
    found: Any = _loaded(module)
    for part in (getattr(obj, "__qualname__", None) or obj.__name__).split("."):
        found = getattr(found, part, None)
    return found is obj and _importable(module)


def _globals_of(module: Any) -> Any:
    """Return the globals of the module with this name, or an empty dict if it is not imported."""
    return getattr(_loaded(module), "__dict__", {})


def _variables_of(obj: Any) -> _Names:
    """Return the globals of the module in which `obj` says it was made."""
    return _globals_of(obj.__module__)  # type: ignore[no-any-return]


def _names_of(obj: object, variables: _Names) -> _Texts:
    return [name for name, value in variables.copy().items() if value is obj]


def _rebuild_import(name: str) -> ModuleType:
    """Return a module by its full name, after importing it."""
    __import__(name)
    return _modules[name]


# ---- Modules and globals


_next_number = counter(1).__next__  # For namespaces, requests, notices and variables.


_origins: Any = WeakValueDictionary()  # By their dict's id.
_anchors: Any = WeakKeyDictionary()  # These keep them alive.


class _Origin:
    """The life of a dict of globals, whose id alone could later be another's.

    A dict takes no weak reference. So this lasts as long as any "anchor": a module or function
    that holds the dict. Children keep their stand-in for as long.
    """

    deaths = [0]  # How many have ended. In a list, so that a finalizer can count.

    def __init__(self, variables: _Dict):
        self.serial = _next_number()
        for value in list(variables.values()):
            for member in list(vars(value).values()) if _is_a(value, type) else [value]:
                if type(member) is FunctionType and member.__globals__ is variables:
                    _anchors.setdefault(member, self)

    def __del__(self) -> None:
        self.deaths[0] += 1


_stand_ins: _Dict = {}  # Those that tasks share, by their keys.
_ever_sent: _Set = set()  # The names of the globals that we have ever sent.


class _StandIn:
    """Marks a module as a stand-in for another process's globals, and guards the child's own.

    Its key is that process's token, the module's name, the serial number of its _Origin, and
    whether `sys.modules` lists it there. One that no task brought is a snapshot, which grows stale.
    """

    def __init__(self, key: _Tuple):
        self.key = key
        self.is_snapshot = _loading.message.mode != "task"
        self.arrived: _Names = {}  # Each global's value as it last came.
        self.last_request: _Dict = {}  # The last that brought each name's current value.
        self.owned: _Set = set()  # The child's value of these stays.

    def admit(self, variables: _Names, name: str, value: Any) -> None:
        """Set or delete a global as the sender has it, unless the child's own value stays."""
        if name in variables and variables[name] is not self.arrived.get(name, _MISSING):
            self.owned.add(name)  # It was rebound here.
        if name not in self.owned:
            variables[name] = self.arrived[name] = value
            if value is _MISSING:
                del variables[name], self.arrived[name]


def _forget_stand_ins(process: str, newest: int, alive: _Set) -> None:
    """Let go of the stand-ins for globals that `process` has dropped."""
    for key in _stand_ins.copy():
        owner, name, serial, _ = key
        is_gone = owner == process and serial < newest and serial not in alive
        if is_gone and _stand_ins.pop(key) is _loaded(name) and name != "__main__":
            del _modules[name]


def _namespace_shell(pickler: Pickler, variables: _Names) -> _Step:
    """Return the step that gives the receiver the module of these globals, or a stand-in."""
    if variables is globals():
        return _Step(_rebuild_import, _own_name())
    name = str(variables.get("__name__"))
    for known in {getattr(variables.get("__spec__"), "name", name), name} - {"__main__"}:
        if _globals_of(known) is variables and _importable(known):
            return _Step(_rebuild_import, known)
    if _STAND_IN in variables:
        key = variables[_STAND_IN].key
    else:
        listed = _globals_of(name) is variables
        origin = _origins.get(id(variables)) or _Origin(variables)
        origin = pickler._sent.origins[id(variables)] = _origins.setdefault(id(variables), origin)
        if listed:
            _anchors[_modules[name]] = origin
        key = _PROCESS_TOKEN, name, origin.serial, listed
    basics: _Names = {"__name__": name, "__package__": variables.get("__package__")}
    if "__file__" in variables:
        basics["__file__"] = variables["__file__"]
    if "__path__" in variables:
        basics["__path__"] = list(variables["__path__"])
    package = _loaded(_outer_name(name))  # Relative imports start from it.
    return _Step(
        _rebuild_namespace,
        key,
        basics,
        pickler._shell(vars(package), _namespace_shell) if package else None,
    )


def _anchored_namespace(pickler: Pickler, variables: _Names, anchor: object) -> _Step:
    """Return the step for these globals, and have children keep them while `anchor` lives."""
    shell = pickler._shell(variables, _namespace_shell)
    if origin := pickler._sent.origins.get(id(variables)):
        _anchors[anchor] = origin
    return shell


def _rebuild_namespace(key: Any, basics: _Names, _package: object) -> ModuleType:
    """Make the stand-in module for the sender's globals, or find the one that we have."""
    process, name, _, listed = key
    mode = _loading.message.mode
    if mode == "home" and process == _PROCESS_TOKEN and listed and name in _modules:
        return _modules[name]
    if mode == "task" and key in _stand_ins:
        return _stand_ins[key]  # type: ignore[no-any-return]
    module = ModuleType(name)
    vars(module).update(basics, __builtins__=_modules["builtins"], **{_STAND_IN: _StandIn(key)})
    _drop_empty_spec(vars(module))
    if mode == "task":
        _stand_ins[key] = module
        if listed and (name == "__main__" or name not in _modules):
            _modules[name] = module  # For get_type_hints(), plain pickle and relative imports.
    return module


def _global_steps(pickler: Pickler, variables: Any, names: _Items, owner: str) -> _List:
    """Return the steps that bring the named globals along, if the receiver needs them."""
    shell = pickler._shell(variables, _namespace_shell)
    func, (key, *_) = shell.call
    if func is _rebuild_import:
        # An import hook, such as pytest's, adds names that no source could. The child lacks it.
        added = {
            name: variables[name] for name in variables.keys() & names if not name.isidentifier()
        }
        return [_Step(_fill_missing_globals, shell, added)] if added else []
    process, _, _, listed = key
    if listed and process == pickler._home:
        return []
    stale = _STAND_IN in variables and variables[_STAND_IN].is_snapshot
    fill = _fill_stale_globals if stale else _fill_globals
    plain = {}
    early: _List = []
    late: _List = []
    for name in names:
        if (id(variables), name) in pickler._known_globals:
            continue
        if name not in variables:
            pickler._sent.absent[id(variables), name] = variables
            if pickler._for_child and name in _ever_sent and not stale:
                plain[name] = _Step(_helper, "_MISSING")  # It may have been deleted since.
            continue
        _ever_sent.add(name)
        pickler._sent.globals[id(variables), name] = variables
        if _is_plain(value := pickler._imported(name, variables[name])):
            plain[name] = value
            continue
        # Loading an instance may run code that needs the others.
        (early if _is_definition(variables[name]) else late).append(
            pickler._step(f"the global {name!r} of {owner}", fill, shell, {name: value})
        )
    return [_Step(fill, shell, plain), *early, *late] if plain else early + late


def _fill_globals(module: ModuleType, values: _Names) -> None:
    """Put globals that have come by value into their stand-in module."""
    # Our real globals have no stand-in, and stay as they are.
    if stand_in := vars(module).get(_STAND_IN):
        message = _loading.message
        for name, value in values.items():
            stand_in.admit(vars(module), name, value)
            stand_in.last_request[name] = message.number
            if message.arrivals is not None:
                message.arrivals[module, name] = value


def _fill_stale_globals(module: ModuleType, values: _Names) -> None:
    """Fill in a snapshot's globals, except those whose current values came in this message."""
    if stand_in := vars(module).get(_STAND_IN):
        message = _loading.message
        current = message.number, message.head and message.head.frame.number
        for name, value in values.items():
            if stand_in.last_request.get(name, -1) not in current:
                stand_in.admit(vars(module), name, value)


def _fill_missing_globals(module: ModuleType, values: _Names) -> None:
    """Give an imported module the globals that only the sender's import hook has made."""
    for name, value in values.items():
        vars(module).setdefault(name, value)


def _is_definition(value: object) -> bool:
    return _is_a(value, (type, ModuleType, FunctionType, staticmethod, classmethod, property))


def _reduce_module(pickler: Pickler, module: ModuleType) -> Any:
    """Reduce a module to an import, or else to a stand-in with all its globals."""
    if _importable(module.__name__) and _modules[module.__name__] is module:
        pickler._meet(module)
        return _rebuild_import, (module.__name__,)
    variables = vars(module)
    names = [name for name in list(variables) if name not in _MACHINERY]
    return pickler._filled(
        (_rebuild_same, (_anchored_namespace(pickler, variables, module),)),
        _global_steps(pickler, variables, names, module.__name__),
    )


def _submodules(values: _Items, attributes: _Set) -> _Items:
    """Yield the loaded submodules that code with these attribute names could reach."""
    for value in values:
        if _is_a(value, ModuleType) and "__path__" in vars(value):
            found = [
                _modules[name]
                for name in (
                    f"{vars(value)['__name__']}.{attribute}" for attribute in sorted(attributes)
                )
                if name in _modules
            ]
            # An alias of an outer package would lead round in a circle.
            found = [module for module in found if module.__name__ > vars(value)["__name__"]]
            yield from found
            yield from _submodules(found, attributes)


def _words(text: str) -> _Texts:
    import re

    return re.findall(r"\w+", text)


def _annotation_names(annotations: Any, variables: _Names) -> _Items:
    """Yield the globals that string annotations name, as far as they hold types or modules."""
    if isinstance(annotations, dict):
        annotations = tuple(annotations.values())
    elif isinstance(annotations, FunctionType):  # They are lazy.
        annotations = annotations.__code__.co_consts
    for annotation in annotations if isinstance(annotations, tuple) else ():
        text = getattr(annotation, "__forward_arg__", annotation)
        if isinstance(text, str):
            for name in _words(text):
                value = variables.get(name)
                if type(value).__module__ in ("typing", "types") or isinstance(
                    value, type | ModuleType
                ):
                    yield name
        else:
            yield from _annotation_names(getattr(annotation, "__args__", None), variables)


# ---- Functions


# What code does to a place. See rule 3 in "Settings".
_FILLS, _STORES, _COUNTS, _ASSIGNS, _SEEDS = "fills stores counts assigns seeds".split()
_MUTATORS = (
    "add append appendleft clear difference_update discard extend extendleft insert "
    "intersection_update move_to_end pop popitem popleft remove reverse rotate setdefault sort "
    "subtract symmetric_difference_update update"
).split()
_ARRANGERS = (
    "heapify heappop heappush heappushpop heapreplace insort insort_left insort_right".split()
)
_SEEDERS = {"seed", "setstate", "set_state", "manual_seed"}
_COMPUTED = {"vars", "globals", "__dict__"}  # Code with such a word may read any attribute.
# Python calls these only for code that assigns. It may call any other special method.
_SETTERS = "__setattr__", "__delattr__", "__setitem__", "__delitem__", "__set__"
# The chains for the result of `+=` and its kin, for a new list, set or dict, and for all that we do
# not follow.
_SUM = "sum", None
_NEW = "constant", None
_OTHER = "other", None
# The beginnings of the names of the instructions that put no result on the stack.
_QUIET = tuple(
    "POP JUMP STORE DELETE PRECALL KW NOP NOT_ EXTENDED LIST_ DICT_ SET_ MAP_ END".split()
)


class _Scan:
    """What a code object and the code inside it do with names.

    It runs the instructions in order, on a stack of "chains". The chain for `lib.cfg["lr"]` is
    ("global", "lib", "cfg", "lr"), and None stands for any key. One may also begin with "local",
    with the level of an import, or with "constant".
    """

    def __init__(self, code: CodeType, aliases: _Dict):
        import dis

        self.globals: _Dict = {}  # The names of those that it reads, in order.
        # Its globals, attributes, imports and short texts. `[].append` names nobody's method.
        self.words = set(code.co_names).difference(_MUTATORS)
        self.changes: _Dict = {}  # Pairs of a chain and what it does to that.
        # How often each chain is used, other than to make a longer one.
        self.reads: Any = Counter()
        self.sets_global = False  # Other than by `+=` and its kin.
        self._aliases = {name: aliases[name] for name in aliases.keys() & code.co_freevars}
        stack: _List = []
        at_targets: _Dict = {}
        for step in dis.get_instructions(code):
            stack = ([_OTHER] * 64 + at_targets.pop(step.offset, stack))[-64:]
            size = 64 + dis.stack_effect(step.opcode, step.arg, jump=False)
            result = self._run(step, stack, *stack[-3:])
            stack = (stack + [_OTHER] * size)[: size - len(result)] + result
            if "JUMP" in step.opname:
                # In 3.11, `a or b` keeps `a` only if it jumps.
                at_targets[step.argval] = stack + [_OTHER] * ("OR_POP" in step.opname)
        self.reads = +self.reads
        for constant in code.co_consts:
            if type(constant) is CodeType:
                for name, found in vars(_Scan(constant, self._aliases)).items():
                    vars(self)[name] |= found
            for text in constant if type(constant) in (tuple, frozenset) else [constant]:
                if type(text) is str and len(text) < 80:
                    self.words.add(text)
        del self._aliases

    def _use(self, chain: _Tuple) -> _List:
        """Count a read of a chain, and return it as a result for the stack."""
        self.reads[chain] += 1
        return [chain]

    def _extend(self, chain: _Tuple, origin: object, key: object, *_: object) -> _Tuple:
        """Return the chain for an attribute or an item, whose key is the rest of the arguments."""
        self.reads[chain] -= 1
        return chain if key == "__class__" else (*chain, key if origin == "constant" else None)

    def _run(self, step: Any, stack: _List, third: Any, second: Any, top: Any) -> _List:
        """Note what an instruction does, and return what it leaves on top of the stack."""
        kind = step.opname
        name = step.argval
        copies = 1 + ("NULL" in step.argrepr or kind == "LOAD_METHOD")  # A callee takes two places.
        match kind, step.argrepr:
            case "LOAD_GLOBAL" | "LOAD_NAME" | "LOAD_FROM_DICT_OR_GLOBALS", _:
                self.globals[name] = None
                return self._use(("global", name)) * copies
            case "LOAD_CONST" | "LOAD_SMALL_INT" | "LOAD_COMMON_CONSTANT", _:
                return [("constant", name)]
            case "LOAD_ATTR" | "LOAD_METHOD", _:
                if top is not _NEW:
                    self.words.add(name)
                if name in _MUTATORS or (name in _SEEDERS and copies > 1):
                    self.changes[top, _FILLS if name in _MUTATORS else _SEEDS] = None
                return self._use(self._extend(top, "constant", name)) * copies
            case ("BINARY_SUBSCR", _) | ("BINARY_OP", "[]"):
                return self._use(self._extend(second, *top))
            case "BINARY_OP", symbol if "=" in symbol:
                return [_SUM]
            case "COPY", _:
                return self._use(stack[-name])
            case "SWAP", _:
                return [top, *stack[1 - name : -1], stack[-name]]
            case "IMPORT_NAME", _:  # The top is the names to import from it.
                # An import counts as a read, since another branch may bind its name again.
                return [(second[1], name)] if top[1] else self._use((0, _top_package(name)))
            case "IMPORT_FROM", _:
                return self._use((*top, name))
            case "DELETE_GLOBAL", _:
                self.globals[name] = None
            case "STORE_GLOBAL", _:
                self.sets_global |= top is not _SUM
                self._assign(("global", name), top)
            case "STORE_ATTR" | "DELETE_ATTR", _:
                self._assign(self._extend(top, "constant", name), second)
            case "STORE_SUBSCR" | "DELETE_SUBSCR", _:
                self.changes[second, _STORES] = None
                self._assign(self._extend(second, *top), third)
            case "STORE_SLICE", _:
                self.changes[third, _STORES] = None
            case "BUILD_LIST" | "BUILD_SET" | "BUILD_MAP", _:
                return [_NEW]
            case "CALL", _ if second == ("global", "set"):
                return [_NEW]
            case "PRECALL" | "CALL", _:
                self._note_call(*stack[-name - 2 :], _OTHER, _OTHER)
            case _ if "FAST" in kind or "DEREF" in kind:
                return self._run_on_locals(
                    kind, name if type(name) is tuple else [name], top, second
                )
        return [] if kind.startswith(_QUIET) else [_OTHER]

    def _run_on_locals(self, kind: str, names: Any, *tops: Any) -> _List:
        """One instruction may store or load two variables, or store one and load another."""
        self._aliases.update(zip(names, tops[: kind.count("STORE")]))
        if kind == "STORE_DEREF":
            self._assign(("local", names[0]), tops[0])
        loaded = names[len(names) - kind.count("LOAD") :]
        return [self._use(self._aliases.get(name, ("local", name)))[0] for name in loaded]

    def _assign(self, chain: _Tuple, value: _Tuple) -> None:
        """Note an assignment. One to an unknown key fills a container, and sets no slot."""
        self.words.update(_SETTERS)
        if value is _SUM or chain[-1] is not None:
            self.changes[chain, _COUNTS if value is _SUM else _ASSIGNS] = None

    def _note_call(self, below: Any, callee: Any, first: Any, second: Any, *_: object) -> None:
        """Note the calls that fill their first argument, and those that read any attribute."""
        name = (below if callee is _OTHER else callee)[-1]  # Their order depends on the version.
        if name in _ARRANGERS:
            self.changes[first, _FILLS] = None
        elif name in ("getattr", "setattr") and second[0] != "constant":
            self.words.add("vars")


_scan = lru_cache(maxsize=16384)(partial(_Scan, aliases={}))


def _locals_of(func: Any) -> _Dict:
    """Return what a function starts with: its defaults and its closure's values, by name."""
    code = func.__code__
    found = dict(
        zip(reversed(code.co_varnames[: code.co_argcount]), reversed(func.__defaults__ or ()))
    )
    for name, cell in zip(code.co_freevars, func.__closure__ or ()):
        found[name] = get_referents(cell, [None])[0]
    return found | (func.__kwdefaults__ or {})


def _reduce_code(pickler: Pickler, code: CodeType) -> Any:
    """Reduce a code object to `marshal`'s bytes, which only the same Python version can load."""
    # A notebook's cells are in no file; their lines exist only in this cache.
    entry = getattr(_loaded("linecache"), "cache", {}).get(code.co_filename, ())
    return _rebuild_code, (
        hexversion >> 16,
        marshal.dumps(code),
        entry if len(entry) == 4 and entry[1] is None else None,
    )


def _rebuild_code(version: int, data: bytes, source: Any) -> CodeType:
    """Make a code object, and let tracebacks find its lines if they are in no file."""
    if version != hexversion >> 16:
        raise UnpicklingError(f"this code needs Python {version >> 8}.{version & 255}")
    code = _load_code(data)
    if source:
        import linecache

        linecache.cache.setdefault(code.co_filename, source)
    return code  # type: ignore[no-any-return]


# Tasks with the same code share one object, which keeps what the interpreter has optimised.
_load_code = lru_cache(maxsize=256)(marshal.loads)


def _cell_shell(pickler: Pickler, cell: CellType) -> _Step:
    return _Step(_rebuild_cell)


def _cell_steps(pickler: Pickler, cell: CellType, label: str, name: str = "") -> _List:
    """Return the step that fills a cell, or none if it is empty."""
    shell = pickler._shell(cell, _cell_shell)
    return [
        pickler._step(label, _fill_cell, shell, pickler._imported(name, contents))
        for contents in get_referents(cell)
    ]


def _reduce_cell(pickler: Pickler, cell: CellType) -> Any:
    """Reduce a cell that is met by itself. It stays one object with that of its closures."""
    return pickler._filled(
        (_rebuild_same, (pickler._shell(cell, _cell_shell),)), _cell_steps(pickler, cell, "a cell")
    )


def _rebuild_cell(*contents: object) -> CellType:
    """Make a closure's cell, which is empty unless its contents are given."""
    return CellType(*contents)


def _fill_cell(cell: CellType, contents: object) -> None:
    """Give a cell its contents, which may refer to the function that holds it."""
    cell.cell_contents = contents


def _function_shell(pickler: Pickler, func: FunctionType) -> _Step:
    """Return the step that makes a function with empty cells, so that it may refer to itself."""
    code = func.__code__
    cells = [pickler._shell(cell, _cell_shell) for cell in func.__closure__ or ()]
    if "__classdict__" in code.co_freevars:  # Lazy annotations see the class body through it.
        cells[code.co_freevars.index("__classdict__")] = _Step(_rebuild_cell, {})
    return _Step(
        _rebuild_function,
        code,
        _anchored_namespace(pickler, func.__globals__, func),
        func.__name__,
        func.__qualname__,
        tuple(cells),
    )


def _reduce_function(pickler: Pickler, func: FunctionType) -> Any:
    """Reduce a function to its name, or else to a shell and the steps that fill it."""
    if id(func) not in pickler._shells and pickler._finds(func):
        return NotImplemented
    pickler._sent.met[id(func.__code__), func.__code__, id(func.__globals__)] = func
    if not pickler._trail:  # It is the task's function or an argument, and so is live.
        pickler._meet(func.__name__)
    shell = pickler._shell(func, _function_shell)
    owner = f"{func.__qualname__}()"
    attrs: _Names = {"__module__": func.__module__, "__doc__": func.__doc__}
    lazy = getattr(func, "__annotate__", None)  # Evaluating it could fail; it goes as code.
    if annotations := lazy or func.__annotations__:
        attrs["__annotate__" if lazy else "__annotations__"] = annotations
    steps = _function_global_steps(pickler, func, annotations)
    steps += _closure_steps(pickler, func, owner)
    for name in "__defaults__", "__kwdefaults__", "__dict__", "__type_params__":
        if value := getattr(func, name, None):
            steps.append(
                pickler._step(f"the {name} of {owner}", _fill_attributes, shell, {name: value})
            )
    return pickler._filled((_rebuild_same, (shell,)), steps, attrs)


def _function_global_steps(pickler: Pickler, func: Any, annotations: object) -> _List:
    """Return the steps that bring the globals and the submodules that a function uses."""
    variables = func.__globals__
    scan = _scan(func.__code__)
    used = [*scan.globals, *_annotation_names(annotations, variables)]
    if pickler._for_child:
        used += _own_global(func, variables)
    steps = _global_steps(pickler, variables, used, f"{func.__qualname__}()") if used else []
    return steps + [
        pickler._imported("", each)
        for each in _submodules([*map(variables.get, used), *_locals_of(func).values()], scan.words)
    ]


def _own_global(obj: Any, variables: _Names) -> _Texts:
    """Return `obj`'s name if it is a global: under it, plain pickle finds `obj` in a child."""
    return [obj.__name__] * (variables.get(obj.__name__) is obj)


def _closure_steps(pickler: Pickler, func: FunctionType, owner: str) -> _List:
    """Return the steps that fill a function's cells."""
    steps = []
    *_, cell_shells = pickler._shell(func, _function_shell).call[1]
    for index, cell in enumerate(func.__closure__ or ()):
        if (name := func.__code__.co_freevars[index]) == "__classdict__":
            names = _scan(func.__code__).words  # The rest of the class body stays behind.
            steps.append(
                _Step(
                    _fill_cell,
                    cell_shells[index],
                    {key: value for key, value in cell.cell_contents.items() if key in names},
                )
            )
        else:
            steps += _cell_steps(pickler, cell, f"the closure variable {name!r} of {owner}", name)
    return steps


def _rebuild_function(code: CodeType, module: Any, name: str, path: str, cells: Any) -> Any:
    """Make the shell of a function: its code, its globals' module and its empty cells."""
    func = FunctionType(code, vars(module), name, None, cells)
    func.__qualname__ = path
    return func


def _fill_attributes(obj: object, attrs: _Names) -> None:
    """Set some attributes of an object that has been made already."""
    for name, value in attrs.items():
        setattr(obj, name, value)


def _reduce_method(pickler: Pickler, method: Any) -> Any:
    """Reduce a bound method, without taking along the object behind a library's global one."""
    obj = method.__self__
    name = getattr(method, "__name__", "")
    owner = obj if isinstance(obj, type) else type(obj)
    # A copy of `random.randint` would take the generator along, and repeat its numbers.
    is_global = _variables_of(owner).get(name) is method and _importable(owner.__module__)
    if is_global and id(method) not in pickler._by_value:
        pickler._meet(method)
        return _rebuild_constant, (owner.__module__, name)
    if type(method) is BuiltinFunctionType:
        return NotImplemented
    pickler._meet(name)
    if _findable(owner):
        found = getattr(owner, name, None)
        if getattr(found, "__func__", found) is method.__func__:
            return _rebuild_method, (owner, name, obj)
    return MethodType, (method.__func__, obj)


def _rebuild_method(owner: type, name: str, obj: object) -> MethodType:
    """Make a bound method whose function is found in an importable class."""
    found = getattr(owner, name)
    return MethodType(getattr(found, "__func__", found), obj)


def _reduce_lru_cache(pickler: Pickler, wrapper: Any) -> Any:
    """Reduce a cached function to its name, or else to the function alone, without its cache."""
    if pickler._finds(wrapper):
        return NotImplemented
    return _rebuild_lru_cache, (wrapper.__wrapped__, wrapper.cache_parameters()), vars(wrapper)


def _rebuild_lru_cache(func: Any, parameters: _Names) -> Any:
    """Make a `functools.lru_cache` wrapper, whose cache is empty."""
    return lru_cache(**parameters)(func)


# ---- Classes


_identities: _Dict = {}  # By their object's id, since a metaclass may redefine hashing.
_by_token: Any = WeakValueDictionary()  # Those objects.


class _Identity:
    """Lets a class or type variable that travels by value be the same object when it returns."""

    def __init__(self, obj: object, token: str, *, foreign: bool):
        self.token = token  # Names it in all processes.
        self.complete = not foreign  # It has all its attributes.
        self.follows_sender = foreign  # Each task that brings it sets those again.
        self._ref = weak_ref(obj, partial(_identities.pop, id(obj)))
        _by_token[token] = obj


def _token_of(obj: object) -> Any:
    """Return an object's token. Of threads that race to give it one, the first wins."""
    return (
        _identities.get(id(obj))
        or _identities.setdefault(id(obj), _Identity(obj, urandom(16).hex(), foreign=False))
    ).token


def _is_complete(cls: type) -> Any:
    return _identities[id(cls)].complete


def _accepts_changes(cls: type) -> Any:
    """Tell whether the pickle that is being loaded may set this class's attributes."""
    return not _is_complete(cls) or (
        _identities[id(cls)].follows_sender and _loading.message.mode == "task"
    )


def _rebuild_once(token: str, make: _Func, *args: Any) -> Any:
    """Return the class or type variable that has this token. Only the first time is it made."""
    if (obj := _by_token.get(token)) is None:
        made = make(*args)
        obj = _by_token.setdefault(token, made)  # Another thread may have been quicker.
        _identities.setdefault(id(obj), _Identity(obj, token, foreign=True))
    return obj


def _identify_classes(base: Any = object) -> None:
    """Give every class that is written in Python its token, so that a fork knows it too."""
    for cls in type.__subclasses__(base):
        if cls.__base__ is base:  # So each is met once.
            _identify_classes(cls)
            if not cls.__flags__ & _IMMUTABLE_TYPE:
                _token_of(cls)


def _rebuild_known(token: str) -> Any:
    """Return a class that the sender knows we have, by its token alone."""
    return _by_token[token]


_type_names = {kind: name for name, kind in vars(types).items() if type(kind) is type}


def _reduce_class(pickler: Pickler, cls: type) -> Any:
    """Reduce a class to its name, its token, or else a shell and the steps that fill it."""
    if cls.__flags__ & _IMMUTABLE_TYPE:
        # `pickle` would look for these among the built-in names.
        name = type(cls) is type and _type_names.get(cls)
        return (_rebuild_constant, ("types", name)) if name else NotImplemented
    pickler._meet(cls)
    for known in pickler._known_classes:
        if id(cls) in known:
            return _rebuild_known, (_token_of(cls),)
    if _findable(cls):
        return NotImplemented
    if _importable(cls.__module__) and (names := _names_of(cls, _variables_of(cls))):
        return _rebuild_constant, (cls.__module__, names[0])  # A factory made it, under that name.
    body = _class_body(cls)
    blank = dict.fromkeys(body) | {"__qualname__": cls.__qualname__, "__module__": cls.__module__}
    if "__slots__" in body:
        blank["__slots__"] = body["__slots__"]
    shell = (
        _rebuild_once,
        (_token_of(cls), _rebuild_class, type(cls), cls.__name__, cls.__bases__, blank),
    )
    steps = _class_steps(pickler, cls, body)
    if pickler._for_child:
        if variables := _variables_of(cls):
            steps += _global_steps(
                pickler,
                variables,
                [
                    *_annotation_names(
                        body.get("__annotations__") or body.get("__annotate_func__"), variables
                    ),
                    *_own_global(cls, variables),
                ],
                cls.__qualname__,
            )
        pickler._sent.classes[id(cls)] = cls
        steps += _Step(_fill_lent_class, cls), *_subclass_hook_steps(pickler, cls)
    return pickler._filled(shell, steps, last=_Step(_fill_class_last, cls, _registrations(cls)))


def _fill_lent_class(cls: type) -> None:
    """Note that the parent keeps this class, so that our reply may name it by its token."""
    if (message := _loading.message).mode == "task":
        message.classes = {**message.classes, id(cls): cls}
        message.unfinished = tuple(other for other in message.unfinished if other is not cls)


def _subclass_hook_steps(pickler: Pickler, cls: type) -> _List:
    """Return the steps that enter a class where its importable bases' `__init_subclass__` has.

    The class's keywords are lost, so we look for it in the containers that those hooks name, and
    copy its entries. Only if there are none, and the hook takes no keywords, does it run again.
    """
    hooks = {}
    for base in cls.__mro__[1:-1]:
        hook = getattr(vars(base).get("__init_subclass__"), "__func__", None)
        if type(hook) is FunctionType and _findable(base):
            hooks[base] = hook
    if entries := [entry for base, hook in hooks.items() for entry in _entries_of(cls, base, hook)]:
        return [_Step(_fill_registries, cls, entries)]
    for base, hook in hooks.items():
        takes_keywords = hook.__code__.co_argcount + hook.__code__.co_kwonlyargcount > 1
        if not (takes_keywords or _is_library(hook.__globals__)):
            return [_Step(_fill_by_hook, cls, base)]
    return []


def _entries_of(cls: type, base: type, hook: FunctionType) -> _Items:
    """Yield (owner, container's name, key) for the places where `hook` may have put `cls`."""
    for owner, name in product([base, _loaded(base.__module__)], _scan(hook.__code__).words):
        container = getattr(owner, "__dict__", {}).get(name)
        if isinstance(container, dict | WeakValueDictionary):
            yield from [(owner, name, key) for key, each in list(container.items()) if each is cls]
        elif isinstance(container, list | set) and any(item is cls for item in container):
            yield owner, name, None


def _is_new_in_task(cls: type) -> bool:
    return _loading.message.mode == "task" and not _is_complete(cls)


def _fill_registries(cls: type, entries: _List) -> None:
    """Enter a new class into its bases' registries, where the sender has it too."""
    for owner, name, key in entries if _is_new_in_task(cls) else ():
        container = vars(owner).get(name)
        if isinstance(container, set):
            container.add(cls)
        elif isinstance(container, list) and cls not in container:
            container.append(cls)
        elif isinstance(container, dict | WeakValueDictionary):
            container[key] = cls


def _fill_by_hook(cls: type, base: type) -> None:
    """Run a base's `__init_subclass__` for a new class, for what it does outside the class."""
    if _is_new_in_task(cls):
        body = _class_body(cls)
        with _Ignoring(KeyError, TypeError):  # It wanted keywords after all, through `**options`.
            vars(base)["__init_subclass__"].__func__(cls)
        _fill_class(cls, body)  # What the hook does to the class had been done already.


def _registrations(cls: type) -> _List:
    """Return the (ABC, subclass) pairs of `register` calls on `cls`, or for it on standard ABCs."""
    pairs = [
        (cls, subclass)
        for ref in (_abc._get_dump(cls)[0] if isinstance(cls, ABCMeta) else ())
        if (subclass := ref()) is not None
    ]
    if type(cls).__hash__ is type.__hash__:  # Otherwise ABCs cannot even look it up.
        for name in "Sequence", "Mapping", "Set", "Number":
            module = _loaded("numbers" if name == "Number" else "_collections_abc")
            base = getattr(module, name, None)
            if base and issubclass(cls, base) and base not in cls.__mro__:
                pairs += [
                    (kind, cls)
                    for kind in vars(module).values()
                    if base in getattr(kind, "__mro__", ()) and issubclass(cls, kind)
                ]
    return pairs


def _class_body(cls: type) -> _Names:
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
    return {
        k: v
        for k, v in body.items()
        if type(v) is not MemberDescriptorType or v.__objclass__ is not cls
    }


def _class_steps(pickler: Pickler, cls: type, body: _Names) -> _List:
    """Return the steps that fill a class, in the order that lets its instances load soonest."""
    plain, shells, special = {}, {}, {}
    hooks: _Dict = {}
    methods: _Dict = {}
    descriptors: _List = []
    data: _List = []
    for name, value in body.items():
        func = value.__func__ if type(value) is staticmethod else value
        if type(func) is FunctionType and not _findable(func):
            # A method's globals may hold an instance, whose loading calls other methods.
            shell = pickler._shell(func, _function_shell)
            shells[name] = shell if func is value else _Step(staticmethod, shell)
            is_hook = name in ("__new__", "__setstate__", "__hash__", "__eq__")
            (hooks if is_hook else methods)[name] = value
        elif name == "__parameters__" or _is_plain(value):  # `cls[T]` needs the former.
            plain[name] = value
        elif name.startswith("__"):
            special[name] = value
        else:
            label = f"the attribute {name!r} of {cls.__qualname__}"
            (descriptors if _is_definition(value) else data).append(
                pickler._step(label, _fill_class, cls, {name: value})
            )
    label = f"the class {cls.__qualname__}"
    steps = [_Step(_fill_class_early, cls, plain, shells)]
    steps += [pickler._step(label, _fill_class, cls, special)] if special else []
    if descriptors:  # Their globals may hold instances too, so the hooks are filled before them.
        steps += [*hooks.values(), *descriptors]
    return [*steps, pickler._step(label, _fill_class, cls, hooks | methods), *data]


class _ClassCatcher:
    """Takes a class out of `type.__new__` just before `__init_subclass__` would run again."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.caught = owner
        raise RuntimeError


def _cannot_rebuild(name: str, reason: object) -> Exception:
    """Return the error for a class that C code has built, and that Python code cannot."""

    return PicklingError(
        f"the class {name} cannot be sent by value ({reason}); "
        "move it to a module that the child can import"
    )


def _rebuild_class(meta: type, name: str, bases: _Tuple, blank: _Names) -> Any:
    """Make the shell of a class, with None for each attribute, and without running its hooks."""
    catcher = _ClassCatcher()
    _, error = _attempt(_native(meta, "__new__"), meta, name, bases, blank | {"<catcher>": catcher})
    if (cls := vars(catcher).pop("caught", None)) is None:
        raise _cannot_rebuild(name, error) from error
    del error  # Its traceback would keep the class alive.
    for extra in {"<catcher>", "__hash__"} & vars(cls).keys() - blank.keys():
        _native(meta, "__delattr__")(cls, extra)
    _native(meta, "__init__")(cls, name, bases, blank)
    if issubclass(meta, ABCMeta):
        _abc._abc_init(cls)
    return cls


def _fill_class_early(cls: type, plain: _Names, shells: _Names) -> None:
    """Give a class its plain attributes and its methods' shells, before any instance is loaded."""
    _fill_class(cls, plain)
    if (message := _loading.message).mode == "task":
        message.unfinished += (cls,)
    if not _is_complete(cls):
        _fill_class(cls, {name: shell for name, shell in shells.items() if not vars(cls)[name]})


def _fill_class(cls: type, attrs: _Names) -> None:
    """Set attributes of a class past its metaclass, unless the class is our own."""
    if _accepts_changes(cls):
        assign = _native(type(cls), "__setattr__")
        for name, value in attrs.items():
            in_metaclass = vars(_holder_in(type(cls), name)).get(name)
            if hasattr(type(in_metaclass), "__set__") and name != "__abstractmethods__":
                # Assigning would call the metaclass's descriptor. The second line clears caches.
                _class_dict(cls)[name] = value
                assign(cls, "__qualname__", cls.__qualname__)
            else:
                assign(cls, name, value)


def _fill_class_last(cls: type, registrations: _List) -> None:
    """Register a class with its ABCs, and mark it as complete."""
    if _accepts_changes(cls):
        for base, subclass in registrations:
            _abc._abc_register(base, subclass)
        _identities[id(cls)].complete = True


def _reduce_member(pickler: Pickler, member: Any) -> Any:
    """Reduce a member of an enum that travels by value, and so may not be complete yet."""
    base = _native_base(type(member))
    if hasattr(base, "__getnewargs__"):
        args = base.__getnewargs__(member)
    else:
        args = () if base is object else base.__reduce__(member)[1]
    return (
        _rebuild_member,
        (type(member), member._name_, member._value_, args),
        vars(member),
        None,
        None,
        _fill_member,
    )


def _rebuild_member(cls: Any, name: Name, value: Any, args: _Tuple) -> Any:
    """Make an enum's member, or find it if the enum is complete."""
    if _is_complete(cls):
        return cls._member_map_[name] if name in cls._member_map_ else cls(value)
    member = _native(cls, "__new__")(cls, *args)
    vars(member).update(_name_=name, _value_=value)
    return member


def _fill_member(member: Any, attrs: _Names) -> None:
    """Give an enum's member its attributes."""
    if _accepts_changes(type(member)):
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
    options = {
        flag: value
        for flag in ("bound", "covariant", "contravariant", "infer_variance")
        if (value := _lazy(obj, f"__{flag}__", None))
    }
    if options.get("bound") is type(None):  # How a ParamSpec says that it has none.
        del options["bound"]
    if hasattr(obj, "has_default") and obj.has_default():
        options["default"] = _lazy(obj, "__default__", object)
    return _rebuild_once, (
        _token_of(obj),
        _rebuild_typing_name,
        partial(obj.__class__, obj.__name__, *args, **options),
        obj.__module__,
    )


def _rebuild_typing_name(make: _Func, module: str) -> Any:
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
    box: _List = []
    shell = _Step(_rebuild_alias, alias.__module__, alias.__name__, params, box)
    for index, param in enumerate(alias.__type_params__):
        pickler._shells[id(param)] = (
            param,
            _Step(tuple.__getitem__, _Step(getattr, shell, "__type_params__"), index),
        )
    return pickler._filled(
        (_rebuild_same, (shell,)), [_Step(list.append, box, _lazy(alias, "__value__", object))]
    )


def _rebuild_alias(module: str, name: str, params: _Texts, box: _List) -> Any:
    """Make a `type` alias. Its value is lazy, and is put into `box` later."""
    variables = {"__name__": module, "__box__": box}
    exec(f"type {name}{'[' + ', '.join(params) + ']' if params else ''} = __box__[0]", variables)
    return variables[name]


def _reduce_forward_ref(pickler: Pickler, ref: Any) -> Any:
    return partial(
        ref.__class__, module=ref.__forward_module__, is_class=ref.__forward_is_class__
    ), (ref.__forward_arg__,)


# ---- Exceptions, arrays and other objects that `pickle` gets wrong


def _reduce_exception(pickler: Pickler, error: Any) -> Any:
    """Reduce an exception without its `__init__`. A part that cannot travel becomes its repr."""
    portable = pickler._portable
    fields: _List = [(BaseException, "args", tuple(map(portable, error.args)))]
    for base in type(error).__mro__[:-1]:
        built_in = base.__module__ == "builtins"
        for name, field in vars(base).items():
            is_field = type(field) is MemberDescriptorType or name == "characters_written"
            # AttributeError.obj may be any huge object, and a group's fields go to `__new__`.
            if is_field and not (built_in and name in ("obj", "message", "exceptions")):
                with _Ignoring(AttributeError):
                    if (value := field.__get__(error)) is not None or not built_in:
                        fields.append((base, name, portable(value)))
    if isinstance(error.__getstate__, MethodType):
        state = error.__getstate__()
    else:
        state = {name: portable(value) for name, value in vars(error).items()}
    return (
        _rebuild_exception,
        (
            type(error),
            (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else (),
        ),
        (fields, state),
        None,
        None,
        _fill_exception,
    )


def _rebuild_exception(kind: type, args: _Tuple) -> Any:
    """Make an empty exception, without running its `__init__`."""
    return _native(kind, "__new__")(kind, *args)


def _fill_exception(error: Any, parts: _Tuple) -> None:
    """Give an exception its built-in fields and its attributes."""
    fields, state = parts
    for base, name, value in fields:
        vars(base)[name].__set__(error, value)
    if isinstance(error.__setstate__, MethodType):
        error.__setstate__(state)
    else:
        vars(error).update(state or {})


def _reduce_array(pickler: Pickler, array: _Array) -> Any:
    """Reduce an array. How its values travel is up to the pickler."""
    import numpy

    if type(array) not in (numpy.ndarray, numpy.memmap):
        hook = type(array).__setstate__
        # A masked array's own pickling is right, but would copy a shared one.
        is_masked = getattr(hook, "__qualname__", "") == "MaskedArray.__setstate__"
        if not (
            hook is numpy.ndarray.__setstate__ or (is_masked and pickler._sends_reference(array))
        ):
            return NotImplemented
        return (
            numpy.ndarray.view,
            (numpy.asarray(array), type(array)),
            object.__getstate__(array),
            None,
            None,
            _fill_state,
        )
    if array.dtype.hasobject or not array.itemsize:
        _check_fits_memory(array.nbytes)
        return numpy.asarray(array).__reduce__()
    return pickler._reduce_values(array)


def _check_fits_memory(size: int) -> None:
    """The kernel would grant the memory, and kill some process once we had touched enough of it."""
    if size > 64_000_000 and size > _physical_memory():
        raise MemoryError(f"cannot hold {size:,} bytes of arrays: this machine has less memory")


def _layout(array: _Array) -> _Tuple:
    """Return an array's shape, its dtype, and the order in which its bytes travel."""
    # A text is quicker to pickle. It names the width, which a C type's letter would leave open.
    return (
        array.shape,
        array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype,
        "F" if array.flags.fnc else "C",
    )


def _raw_bytes(array: _Array) -> memoryview:
    """Return an array's bytes in the order of `_layout`. Only a strided array is copied."""
    import numpy

    return (
        numpy.frombuffer(array.ravel(_layout(array)[2]), "u1").data
        if array.nbytes
        else memoryview(b"")
    )


def _rebuild_array(data: Any, shape: Any, dtype: Any, order: Any) -> _Array:
    """Make a writable, aligned array from bytes that came inside the pickle."""
    import numpy

    array = numpy.ndarray(shape, dtype, data if memoryview(data) else None, order=order)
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
    if isinstance(obj, property):
        base: Any = property
        args: _Tuple = (obj.fget, obj.fset, obj.fdel, obj.__doc__)
    elif isinstance(obj, cached_property):
        base = cached_property
        args = (obj.func,)
        state = {name: value for name, value in state.items() if name != "lock"}
    elif isinstance(obj, partialmethod):
        base = partialmethod
        args = (obj.func,)
    else:
        base = _native_base(type(obj))
        args = (obj.__func__,)
    return _rebuild_descriptor, (type(obj), base, *args), state


def _rebuild_descriptor(kind: type, base: Any, *args: Any) -> Any:
    """Make a property, a class method or the like, without running a subclass's `__init__`."""
    obj = base.__new__(kind, *args)
    base.__init__(obj, *args)
    return obj


def _reduce_weak_dict(pickler: Pickler, mapping: Any) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _reduce_weak_ref(pickler: Pickler, ref: Any) -> Any:
    """A dead reference arrives dead. A live one takes its target along."""
    target = ref()
    return (weak_ref, (set(),)) if target is None else (type(ref), (target,))


def _refusal(reason: str) -> _Func:
    """Return a reducer that fails with this advice."""

    def refuse(pickler: Pickler, obj: object) -> NoReturn:
        raise TypeError(reason)

    return refuse


def _reduce_memoryview(pickler: Pickler, view: memoryview) -> Any:
    """Reduce a view to a copy of what it shows, which is writable if the view is."""
    data = view.tobytes() if view.readonly else bytearray(view)
    _rebuild_memoryview(data, view.format, view.shape)  # An exotic format fails in the sender.
    return _rebuild_memoryview, (data, view.format, view.shape)


def _rebuild_memoryview(data: Any, code: Any, shape: Any) -> Any:
    """Make a view, in the sender's format and shape, of a copy of its bytes."""
    return memoryview(data).cast(code, shape) if data else memoryview(data).cast(code)


def _streams() -> _Dict:
    """Return the standard streams by name.

    They are looked up each time, since programs swap them.
    """
    return {
        name: getattr(sys, name, None)
        for name in "stdin stdout stderr __stdin__ __stdout__ __stderr__".split()
    }


def _reduce_stream(pickler: Pickler, stream: object) -> Any:
    """A standard stream stands for the receiver's own of that name."""
    names = _names_of(stream, _streams())
    return (_rebuild_constant, ("sys", names[0])) if names else NotImplemented


# A "marker" is a bare object, which is there to be compared by identity. It takes no weak
# reference, so now and then we drop those that nobody else holds.
_markers: _Dict = {}  # By token.
_marker_tokens: _Dict = {}  # By id.
_marker_limit = 256


def _add_marker(token: str, marker: object) -> object:
    """Return the marker that has this token, which is `marker` unless there is one."""
    marker = _markers.setdefault(token, marker)
    _marker_tokens[id(marker)] = token
    if len(_markers) > _marker_limit:
        _drop_unused_markers()
    return marker


def _drop_unused_markers() -> None:
    """Forget the markers that only our table holds, as their reference counts show."""
    global _marker_limit

    def holders(markers: _Dict, token: str) -> int:
        return getrefcount(markers.get(token))

    only_ours = holders({"": object()}, "")
    for token in list(_markers):
        if holders(_markers, token) <= only_ours:
            _marker_tokens.pop(id(_markers.pop(token, None)), None)
    _marker_limit = 256 + len(_markers) * 5 // 4


def _reduce_marker(pickler: Pickler, marker: Any) -> Any:
    """Reduce a bare object to a token, or to its name in the library that has it."""
    if (named := type(marker) is not object) and _findable(marker):
        return NotImplemented
    token = _marker_tokens.setdefault(id(marker), urandom(16).hex())
    _add_marker(token, marker)
    for module, names in _marker_homes(len(_modules)).get(marker, {}).items():
        if _importable(module):
            return _rebuild_marker, (token, _rebuild_library_marker, (object, module, names))
    return _rebuild_marker, (token, type(marker), (marker.__name__,) if named else ())


@lru_cache(maxsize=1)
def _marker_homes(_module_count: int) -> _Dict:
    """Return the modules in which each `object()` is a global, with its names there."""
    homes: _Dict = {}
    for module_name, module in _modules.copy().items():
        if type(module) is ModuleType:  # Looking into a lazy one would load it.
            for name, value in vars(module).copy().items():
                if type(value) is object:
                    homes.setdefault(value, {}).setdefault(module_name, []).append(name)
    return homes


_SINGLETON_MODULES = "dataclasses", "os"


def _reduce_singleton(pickler: Pickler, obj: object) -> Any:
    """Reduce a library's global of which there is one, such as `os.environ` or a sentinel."""
    kind = type(obj)
    is_blank = object.__getstate__(obj) is None and obj.__getstate__() is None
    if (is_blank or kind.__module__ in _SINGLETON_MODULES) and (
        names := _names_of(obj, _variables_of(kind))
    ):
        return _rebuild_library_marker, (kind, kind.__module__, names)
    return NotImplemented


def _rebuild_library_marker(kind: type, module: str, names: _Texts) -> object:
    """Return the library's object of these names, or a new one if the sender has rebound them."""
    with _Ignoring(ImportError):
        variables = vars(_rebuild_import(module))
        for found in map(variables.get, names):
            if type(found) is kind and set(_names_of(found, variables)) <= set(names):
                return found
    return object.__new__(kind)


def _rebuild_marker(token: str, kind: Any, args: _Tuple) -> object:
    """Return the one object that stands here for the marker with this token."""
    return _add_marker(token, kind(*args))


def _rebuild_constant(module: str, name: str) -> Any:
    """Return a global of an importable module."""
    return getattr(_rebuild_import(module), name)


_EXACT_REDUCERS: _Dict = {
    type: _reduce_class,
    FunctionType: _reduce_function,
    MethodType: _reduce_method,
    BuiltinFunctionType: _reduce_method,
    object: _reduce_marker,
    CodeType: _reduce_code,
    CellType: _reduce_cell,
    MappingProxyType: lambda _, proxy: (MappingProxyType, (dict(proxy),)),
    memoryview: _reduce_memoryview,
    Struct: lambda _, layout: (Struct, (layout.format,)),
    weak_ref: _reduce_weak_ref,
    weakref.WeakMethod: _reduce_weak_ref,
    # Send what a proxy stands for. Nothing else may keep that alive in the receiver.
    **dict.fromkeys(
        weakref.ProxyTypes, lambda _, proxy: (_rebuild_same, (proxy.__repr__.__self__,))
    ),
    GeneratorType: _refusal("to get a generator's items from a child, use stream()"),
}


# These also serve subclasses with no pickling of their own. Names spare us importing the types.
_REDUCERS: _Dict = {
    "builtins.BaseException": _reduce_exception,
    "builtins.module": _reduce_module,
    "builtins.lazy_import": lambda _, lazy: (_rebuild_same, (lazy.resolve(),)),
    "builtins.sentinel": _reduce_marker,
    "builtins.property": _reduce_property_like,
    "builtins.classmethod": _reduce_property_like,
    "builtins.staticmethod": _reduce_property_like,
    "builtins.dict_keys": lambda _, view: (dict.keys, (dict.fromkeys(view),)),
    "builtins.dict_values": lambda _, view: (dict.values, (dict(enumerate(view)),)),
    "builtins.dict_items": lambda _, view: (dict.items, (dict(view),)),
    "functools.cached_property": _reduce_property_like,
    "functools.partialmethod": _reduce_property_like,
    "functools._lru_cache_wrapper": _reduce_lru_cache,
    "weakref.WeakKeyDictionary": _reduce_weak_dict,
    "weakref.WeakValueDictionary": _reduce_weak_dict,
    "typing.NewType": _reduce_typing_name,
    "typing.ParamSpec": _reduce_typing_name,
    "typing.TypeVar": _reduce_typing_name,
    "typing.TypeVarTuple": _reduce_typing_name,
    "typing.TypeAliasType": _reduce_alias,
    "typing.ForwardRef": _reduce_forward_ref,
    "annotationlib.ForwardRef": _reduce_forward_ref,
    "numpy.ndarray": _reduce_array,
    "numpy.MaskedArray": _reduce_array,
    "multiprocessing.Connection": _refusal("it holds a descriptor"),
    "multiprocessing.PipeConnection": _refusal("it holds a descriptor"),
    "multiprocessing.Queue": _refusal("use a Pipe, or a Manager's Queue"),
    "multiprocessing.SimpleQueue": _refusal("use a Pipe, or a Manager's Queue"),
    "multiprocessing.SemLock": _refusal("use SharedReadWriteLock or a Manager"),
    "multiprocessing.Condition": _refusal("use a Pipe, or a Manager's objects"),
    "multiprocessing.SynchronizedBase": _refusal("use shared_zeros"),
    "multiprocessing.BufferWrapper": _refusal("use shared_zeros"),
    "unittest.NonCallableMock": _refusal(_MOCK_ADVICE),
}


def _short_name(kind: type) -> str:
    """Return a class's top package and its name. Libraries move their classes between modules."""
    return f"{_top_package(kind.__module__)}.{kind.__name__}"


def _reducer_for(kind: type) -> Any:
    """Find the reducer for a type that `_EXACT_REDUCERS` lacks. None leaves it to `pickle`."""
    if issubclass(kind, type):
        return _reduce_class
    if _is_kind(kind, "enum", "Enum"):
        return None if _findable(kind) else _reduce_member
    for base in kind.__mro__[:-1]:
        if reducer := _REDUCERS.get(_short_name(base)):
            return reducer
        if base.__module__ != "builtins" and vars(base).keys() & {"__reduce__", "__reduce_ex__"}:
            return None
    if kind.__name__.startswith("_") and (
        kind.__module__ in _SINGLETON_MODULES or (kind.__bases__ == (object,) and _findable(kind))
    ):
        return _reduce_singleton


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
# those.

_ALIGNMENT = 64
# The socket is faster while a message fits its buffer, and for tiny arrays in any message.
_SOCKET_BYTES = 196608  # 192 KiB.
_TINY_ARRAY = 16384
_MOST_MAPPINGS = 16384  # Linux allows a process 65,530 by default.


def _aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return -(-size // unit) * unit


def _inode(file: _File) -> _Tuple:
    """Return a file's identity, which is the same for all its descriptors, and its size."""
    status = fstat(file.fileno())
    return (status.st_dev, status.st_ino), status.st_size


@_shown_plainly
class _Attachable:
    """An object that travels only in a message between processes, not through plain `dumps`."""

    _reduce_in_message: _Func  # Is its reducer, and takes the `_Packer`.

    def __reduce__(self) -> Any:
        raise PicklingError(f"{self!r} can be sent to a process, but not stored or copied")


_segments: Any = WeakValueDictionary()  # By their file's identity.


class _Segment(_Attachable):
    """Memory that processes share by reference. It is its arrays' base, and goes with the last."""

    def __init__(self, file: _File):
        identity, self.size = _inode(file)
        self.file = file
        self.mapping = _Mapping(file, self.size)
        self.__array_interface__ = self.mapping.__array_interface__
        self.lines: _Dict = {}  # This process's threads at each of its locks. See "Locks".
        self._after_fork()
        _segments[identity] = _on_fork(self)

    def _after_fork(self) -> None:
        """Start with no locks held, since those of the parent are not ours."""
        self.locks = _ByteLocks(self.file)

    def view(self, shape: Any, dtype: Any, offset: int = 0, **layout: Any) -> _Array:
        """Return an array over a part of the segment, which keeps all of it alive."""
        import numpy

        return numpy.ndarray(shape, dtype, numpy.asarray(self), offset, **layout)

    def _reduce_in_message(self, pickler: _Packer) -> Any:
        return _rebuild_segment, (pickler.attach(self.file),)

    def __repr__(self) -> str:
        return "a shared lock or store"


def _new_segment(size: int, label: str = "taskproc") -> _Segment:
    """Return a segment of zeros. Its label shows in /proc, where `attach` checks it."""
    _require_posix("shared memory")
    _check_fits_memory(size)
    try:
        return _Segment(_anonymous_file(max(size, 1), label))
    except OSError as error:
        raise _out_of_descriptors() if error.errno == EMFILE else error from None


def _adopt_segment(file: _File) -> _Segment:
    """Return this process's one segment for `file`, and take the descriptor over."""
    file = _File(file.fds.pop)
    with _fork_lock:
        if not (segment := _segments.get(_inode(file)[0])):
            return _Segment(file)
        segment.locks.discard(file)
        return segment  # type: ignore[no-any-return]


def _segment_at(address: int) -> Any:
    """Return the segment that is mapped at this address, or None."""
    for ref in _segments.valuerefs():  # A list, which other threads do not change.
        if (segment := ref()) and 0 <= address - segment.mapping.address < segment.size:
            return segment


def _rebuild_segment(index: int) -> _Segment:
    """Return this process's segment for one of the message's descriptors."""
    return _loading.message.attachments.open_once(index, _adopt_segment)  # type: ignore[no-any-return]


def _rebuild_view(segment: _Segment, shape: Any, dtype: Any, place: Any, writable: bool) -> _Array:
    """Make a shared array: a view of `segment` with the sender's offset and strides."""
    array = segment.view(shape, dtype, place[0], strides=place[1])
    array.flags.writeable = writable
    return array


def _out_of_descriptors() -> OSError:
    return OSError(
        EMFILE,
        "this process is at its limit of file descriptors: each shared array and connection "
        "holds one; drop some, or raise `ulimit -n`",
    )


def _segment_of(array: _Array) -> Any:
    """Return the segment that holds the items of a plain `ndarray`, if one does."""
    ndarray = type(array)
    owner: Any = array
    while type(owner) is ndarray and not owner.flags.owndata:
        owner = owner.base
    if type(owner) in (ndarray, bytes, bytearray, _ReceivedBuffer, _Mapping):
        return None
    # A memoryview, a tensor, a DLPack capsule or a ctypes pointer may show anybody's memory.
    return owner if type(owner) is _Segment else _segment_at(_address(array))


def _address(array: _Array) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def shared_zeros(
    shape: int | Sequence[int], dtype: DTypeLike = float, order: Literal["C", "F"] = "C"
) -> NDArray[Any]:
    """Return an array of zeros that is sent by reference: all processes see the same memory.

    It holds one descriptor until its last view is gone. Raises TypeError for object and
    variable-width dtypes, MemoryError above the machine's memory, OSError at the descriptor limit.
    `dumps` stores its values, and a subclass with pickling of its own sends whatever that sends.
    """
    import numpy

    if (dtype := numpy.dtype(dtype)).hasobject or not dtype.itemsize:
        raise TypeError(f"dtype {dtype} cannot be shared: its items are not of one fixed width")
    # Checks the shape, and allocates nothing.
    return _new_segment(numpy.broadcast_to(False, shape).size * dtype.itemsize).view(
        shape, dtype, order=order
    )


def _has_masked_items(value: Any, masks: Any) -> bool:
    """Tell whether `value`, or an array in its nested lists, has an item that is masked."""
    if type(value) in (list, tuple):
        return any(_has_masked_items(item, masks) for item in value if type(item) not in _ATOMS)
    return isinstance(value, masks.MaskedArray) and b"\1" in value.mask.tobytes()


def _unmasked(value: Any, label: str) -> _Array:
    """Return `value` as a plain array, or raise if that would turn masked items into data."""
    import numpy

    if (masks := _loaded("numpy.ma")) and _has_masked_items(value, masks):
        raise ValueError(
            f"{label} has masked items, and shared memory has no mask; use its "
            "`.filled(value)`, or share its `.data` and `.mask` apart"
        )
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
    return hasattr(array, "__array_interface__") and bool(
        _segment_of(_rebuild_import("numpy").asarray(array))
    )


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

    # Not globals, which are gone when finalizers run at exit.
    IN_USE = 0
    DROPPED = 1
    flags: memoryview


class _SendBuffer(_Flagged):
    """The sender's side of a buffer."""

    _pid = 0
    _mapping = _NOT_YET
    _fresh = True

    def __init__(self, file: _File, capacity: int):
        self.file = file
        self.capacity = capacity
        self.flags = _Mapping(file, _DATA_START).head()
        self._pid = getpid()

    def fill(self, arrays: _List) -> None:
        """Copy each array to its offset."""
        import numpy

        for offset, array in arrays:
            if self._fresh and array.flags.forc:  # This spares a fault and zeroing for each page.
                _write_at(self.file, _raw_bytes(array), offset)
                continue
            self._mapping = self._mapping or _Mapping(self.file, self.capacity, "warm")
            numpy.ndarray(
                array.shape,
                array.dtype,
                numpy.asarray(self._mapping),
                offset,
                order=_layout(array)[2],
            )[...] = array
        self._fresh = False

    def drop(self, _getpid: Any = getpid, _truncate: Any = ftruncate) -> None:
        """Give the memory back. Without the GIL, a finalizer waits for the thread that made us."""
        if self._pid == _getpid():
            self.flags[self.DROPPED] = True
            # The receiver's mapping would keep the pages alive.
            if self.file.fds and not self.flags[self.IN_USE]:
                _truncate(self.file.fileno(), len(self.flags))

    __del__ = drop


class _BufferPool:
    """Buffers, snapshots and the like that one sender may want again soon.

    Whoever pops a buffer from `kept` has it alone.
    """

    def __init__(self, limit: int = 4):
        self._limit = limit  # How many it keeps.
        self._uses = counter()
        self.kept: _Dict = {}  # Each with the number and the time of its last use, oldest first.

    def keep(self, key: object, obj: object) -> None:
        """Hold `obj` for a while from now. A buffer is its own key."""
        self.kept.pop(key, None)
        self.kept[key] = obj, next(self._uses), _now()
        self.trim()
        _trimmer.watch(self)

    def trim(self) -> None:
        """Let go of what has not been used lately, or by the recent messages."""
        entries = list(self.kept.copy().items())
        for key, (obj, number, when) in entries:
            is_old = number < entries[-1][1][1] - 2 * self._limit or when < _now() - _SPARE_SECONDS
            if (is_old or len(self.kept) > self._limit) and self.kept.pop(key, None) and key is obj:
                obj.drop()

    def close(self) -> None:
        """Let go of everything, and have the trimmer's thread see whether it can end."""
        self.kept.clear()
        _trimmer.waiters.ring()

    def load(self, arrays: _List, size: int) -> Any:
        """Copy the arrays into a buffer, or return None if descriptors or mappings run low."""
        with _ignoring_os_errors:
            if buffer := self._reuse(size) or self._create(size):
                buffer.flags[buffer.IN_USE] = True
                buffer.fill(arrays)
                self.keep(buffer, buffer)
                return buffer.file

    def _reuse(self, size: int) -> Any:
        """Take a buffer that its receiver has let go of, and that wastes at most half its size."""
        for buffer in reversed(self.kept.copy()):
            # The second look is for a thread that has used it in between.
            if (
                type(buffer) is _SendBuffer
                and size <= buffer.capacity <= 2 * size
                and not buffer.flags[buffer.IN_USE]
                and self.kept.pop(buffer, None)
                and not buffer.flags[buffer.IN_USE]
            ):
                return buffer

    def _create(self, size: int) -> Any:
        """Return a new buffer, or False if descriptors or mappings run low."""
        _private(self)
        capacity = _aligned(size, 1 << (size.bit_length() - 4))  # Suits similar sizes too.
        file = _anonymous_file(capacity)
        return _can_spare(file) and _may_map() and _SendBuffer(file, capacity)


def _may_map() -> bool:
    """Tell whether mappings are plenty. If not, arrays are copied into ordinary memory."""
    return len(_Mapping.addresses) < _MOST_MAPPINGS


class _Trimmer:
    """Lets go of buffers that have been unused for a while. Its thread runs while there are any."""

    def __init__(self) -> None:
        self._pools: _Set = set()  # Weak references.
        self._running = _thread.allocate_lock()
        self.waiters = _Waiters()

    _after_fork = __init__

    def watch(self, pool: _BufferPool) -> None:
        """Trim this pool now and then, until it is empty or gone."""
        self._pools.add(weak_ref(pool))
        self._start()

    def _start(self) -> None:
        """Start the thread, unless it runs or has nothing to do."""
        if self._pools and not self._running.locked():
            _on_fork(self)
            with _Ignoring(RuntimeError):  # With no thread to be had, buffers stay until `close`.
                _start_thread_if(
                    partial(self._running.acquire, False), self._run, "trimmer for taskproc"
                )

    def _trim(self) -> bool:
        """Tell whether nothing is left."""
        for ref in list(self._pools):
            self._pools.discard(ref)  # First, so that a `watch` in between is not undone.
            if pool := ref():
                pool.trim()
                if pool.kept:
                    self._pools.add(ref)
        return not self._pools

    def _run(self) -> None:
        while not self.waiters.wait(self._trim, _deadline(_SPARE_SECONDS / 4)):
            pass
        self._running.release()
        self._start()  # Whoever has added a pool just now saw the lock held.


_trimmer = _Trimmer()


class _MappedBuffer(_Flagged):
    """The receiver's side of a buffer. It is mapped once, and holds no descriptor."""

    def __init__(self, file: _File, size: int):
        self.mapping = _Mapping(file, size)
        self.flags = self.mapping.head()
        # Never touched, so on Linux it shows the file as it is at the time of a fork.
        self.standby: Any = _Mapping(file, size, "standby")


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
        with _ignoring_os_errors:
            if mapped and mapped.standby:
                return numpy.asarray(_ReceivedBuffer(mapped, self, identity))
            if "mremap" in _linux and _may_map():
                return numpy.asarray(_ReceivedBuffer(_MappedBuffer(file, size), self, identity))
        try:
            return _read_whole(file, size)
        finally:
            _write_at(file, b"\0", _Flagged.IN_USE)


def _read_whole(file: _File, size: int) -> _Array:
    """Copy a file into an array of bytes, where we cannot afford to map it."""
    import numpy

    copy = numpy.empty(size, "u1")
    for start in range(0, size, _MIB):
        copy.data[start : start + _MIB] = _pread(file.fileno(), _MIB, start)
    return copy


class _ReceivedBuffer:
    """The base of the arrays that arrived in one buffer."""

    _home = _NOT_YET  # For an instance whose __init__ was interrupted.

    def __init__(self, mapped: _MappedBuffer, home: _MappedBuffers, identity: object):
        self._mapped = mapped
        self._identity = identity
        self._home = weak_ref(home)
        self.__array_interface__ = mapped.mapping.__array_interface__
        _on_fork(self, "_before_fork")

    def _before_fork(self) -> None:
        # After a fork, both processes would write to the same pages, so switch to a copy-on-write
        # mapping first. The in-use flag is in those pages too: the sender never sees it cleared,
        # and so never uses this buffer again.
        if standby := self._mapped.standby:
            self._mapped.standby = None
            self._mapped.mapping.replace(standby)

    def __del__(self) -> None:
        if self._home:
            mapped = self._mapped
            home = self._home()
            if home is not None and mapped.standby and not mapped.flags[mapped.DROPPED]:
                home[self._identity] = mapped
            mapped.flags[mapped.IN_USE] = False


def _rebuild_buffered(index: int, offset: int, shape: Any, dtype: Any, order: Any) -> _Array:
    """Make an ordinary array whose values came in the message's recycled buffer."""
    import numpy

    attachments = _loading.message.attachments
    memory = attachments.open_once(index, attachments.mapped.receive)
    array = numpy.ndarray(shape, dtype, memory, offset, order=order)
    # Whoever keeps a small array is not to keep a large buffer with it.
    return array.copy(order) if array.nbytes < min(memory.nbytes // 8, _MIB) else array


class _Snapshot(_File):
    """A copy of an array's bytes that never changes. Messages and a `_BufferPool` keep it."""

    _latest: Any = WeakValueDictionary()
    _mapping: _Mapping

    @classmethod
    def of(cls, array: _Array) -> Any:
        """Return the last one if it still matches, or a new one, or None if files run low."""
        import numpy

        data = numpy.asarray(_raw_bytes(array))
        last = cls._latest.get(id(array))
        if (
            last
            and last._mapping.size == data.size
            and _same_memory(last._mapping.address, _address(data), data.size)
        ):
            return last
        with _ignoring_os_errors:
            file = _anonymous_file(data.size)
            snapshot = cls(file.fds.pop)
            if _can_spare(snapshot) and _may_map():
                _write_at(snapshot, data.data, 0)
                snapshot._mapping = _Mapping(snapshot, data.size)
                cls._latest[id(array)] = snapshot
                return snapshot


def _rebuild_snapshot(index: int, *layout: Any) -> _Array:
    """Make an ordinary array as a copy-on-write mapping of a snapshot."""
    import numpy

    file = _loading.message.attachments.file(index)
    size = _inode(file)[1]
    return _rebuild_array(
        numpy.asarray(_Mapping(file, size, "private")) if _may_map() else _read_whole(file, size),
        *layout,
    )


# ---- Memory-mapped files, tensors, and the standard library's shared things

# The file of each mapping, for as long as a message holds it: the rows of one table share it.
_mapped_files: Any = WeakValueDictionary()  # By a weak reference to the mapping.
_file_roots: Any = WeakValueDictionary()


def _reduce_file_view(pickler: _Packer, array: _Array) -> Any:
    """Reduce a view of a `numpy.memmap` to a reference. Return None if it has to be copied."""
    import numpy

    root: Any = array
    while isinstance(root.base, numpy.ndarray):
        root = root.base
    mapping = root.base
    # In mode "c", the sender may have made changes that the file does not have.
    if type(mapping) is not mmap.mmap or not getattr(root, "filename", None) or root.mode == "c":
        return None
    start = root.offset - root.offset % mmap.ALLOCATIONGRANULARITY
    writable = root.mode != "r"
    index = None  # On Windows the name is enough, since a mapped file cannot be replaced.
    if not _WINDOWS:
        key = weak_ref(mapping)
        file = _mapped_files.get(key) or _reopen_mapped_file(
            root.filename, mapping, start, writable
        )
        if not file:
            return None
        _mapped_files[key] = file
        index = pickler.attach(file)
    span = root.filename, start, len(mapping), writable
    view = (
        type(array),
        *_layout(array)[:2],
        _address(array) - _address(root) + root.offset - start,
        array.strides,
        getattr(array, "offset", 0),
    )
    return _rebuild_file_view, (index, span, view, array.flags.writeable or not writable)


def _rebuild_file_view(index: Count, span: Any, view: Any, writable: bool) -> _Array:
    """Make a view of a mapped file: shared if the sender could write to it, else copy-on-write."""
    import numpy

    name, start, size, is_shared = span
    kind, shape, dtype, offset, strides, own_offset = view
    file = None if index is None else _loading.message.attachments.file(index)
    memory = None
    mode = "r+" if is_shared else "c"
    if file and not is_shared:
        low, high = _byte_range(shape, strides, numpy.dtype(dtype).itemsize)
        skipped = offset + low - (offset + low) % mmap.ALLOCATIONGRANULARITY
        # Each view has a mapping of its own, which holds no descriptor. The kernel refuses one
        # that is larger than the machine's memory, and then a read-only one has to do.
        if _may_map():
            with _ignoring_os_errors:
                memory = numpy.asarray(
                    _Mapping(file, offset + high - skipped, "private", start + skipped)
                )
                offset -= skipped
        if memory is None:
            mode = "r"
            writable = False
    if memory is None:
        memory = _map_file(file, name, mode, start, size)
    array = numpy.ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    if kind is numpy.memmap:
        vars(array).update(filename=name, offset=own_offset, mode=mode, _mmap=memory.base)
    array.flags.writeable = writable
    return array  # type: ignore[no-any-return]


def _byte_range(shape: Any, strides: Any, itemsize: int) -> _Tuple:
    """Return where a view that is not empty begins and ends, counted from its first item."""
    reaches = [(count - 1) * stride for count, stride in zip(shape, strides)]
    low = sum(reach for reach in reaches if reach < 0)
    return low, sum(reaches) - low + itemsize


def _map_file(file: Any, name: str, mode: Any, start: int, size: int) -> Any:
    """Return a `numpy.memmap` of bytes. It holds a descriptor, so all views share it."""
    import numpy

    key = (_inode(file)[0], mode, start, size) if file else object()
    if (root := _file_roots.get(key)) is None:
        source = file.fileno() if file else name
        access = "r+b" if mode == "r+" else "rb"
        with open(source, access, buffering=0, closefd=not file) as opened:
            root = _file_roots[key] = numpy.memmap(opened, "u1", mode, start, size)
        vars(root)["filename"] = name  # numpy's types call the attribute final.
    return root


# PyTorch pickles a tensor as a storage and a layout. We leave all of that to it, and only choose
# the storage: a shared one travels as a reference, and of a private one, the part that is shown
# travels as an array.


class _Span:
    """A part of a private storage, in which some tensors of one message lie."""

    storage = _NOT_YET  # The part itself, once it has been cut out.

    def __init__(self, start: int, end: int, tensor: object, is_alone: bool):
        self.start, self.end = start, end
        self._tensor = tensor  # While one lives, no other storage gets the same address.
        self.is_alone = is_alone  # No other tensor has been found in it.


class _TensorSpans:
    """Finds the parts of private storages that one message needs. Overlapping views share one."""

    # have_grown: Some span has, after it was used. So the message is made again.
    # are_final: That is the second time, and all spans are known.
    have_grown = are_final = False

    def __init__(self) -> None:
        self._spans: _Dict = {}  # By their storage's address.

    def part_for(self, tensor: Any) -> _Tuple:
        """Return a storage that holds `tensor`'s values, and their offset and strides there."""
        storage = tensor.untyped_storage()
        width = tensor.element_size()
        offset = tensor.storage_offset()
        strides = tensor.stride()
        if (
            storage.nbytes() < _SOCKET_BYTES
            or _sharing_of(storage)
            or _segment_at(storage.data_ptr())
        ):
            return storage, offset, strides
        if not tensor.numel():
            return type(storage)(), 0, strides
        start = offset * width
        end = start + _byte_range(tensor.shape, strides, 1)[1] * width
        span = self._span_of(tensor, start - start % 16, end)  # No item is wider than that.
        # If it has gaps, as a column has, only its values travel.
        if span.storage is None and span.is_alone and 2 * tensor.numel() * width < end - start:
            values = _modules["torch"].empty(0, dtype=tensor.dtype)
            values = values.set_(storage, offset, tensor.shape, strides).clone()
            return values.untyped_storage(), 0, values.stride()
        if span.storage is None:
            is_all = span.end - span.start == storage.nbytes()
            span.storage = storage if is_all else storage[span.start : span.end]
        return span.storage, (start - span.start) // width, strides

    def _span_of(self, tensor: Any, start: int, end: int) -> _Span:
        """Return the span that holds these bytes, after merging all that they touch."""
        spans = self._spans.setdefault(tensor.untyped_storage().data_ptr(), [])
        first = bisect_right(spans, start, key=attrgetter("end"))
        last = bisect_left(spans, end, key=attrgetter("start"))
        touched = spans[first:last]
        is_inside = len(touched) == 1 and touched[0].start <= start and end <= touched[0].end
        if is_inside and (self.are_final or touched[0].storage is not None):
            return touched[0]  # type: ignore[no-any-return]
        if touched:
            self.have_grown = True
            start = min(start, touched[0].start)
            end = max(end, touched[-1].end)
        spans[first:last] = [_Span(start, end, tensor, is_alone=not touched)]
        return spans[first]  # type: ignore[no-any-return]


def _sharing_of(storage: Any) -> Any:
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


def _reduce_tensor(pickler: _Packer, tensor: Any) -> Any:
    """Reduce a tensor as PyTorch does, but with a storage of our choice and with its `.grad`."""
    reduction = tensor.__reduce_ex__(5)
    if len(reduction) != 2:  # A subclass has its own way.
        return reduction
    func, args = reduction
    if tensor.device.type == "cpu":
        args = _with_our_storage(pickler, tensor, func, args)
    grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    return func, args, None if grad is None else {"grad": grad}, None, None, _fill_attributes


def _with_our_storage(pickler: _Packer, tensor: Any, func: Any, args: Any) -> Any:
    """Return the arguments for one of PyTorch's rebuild functions, with a storage of our choice."""
    name = getattr(func, "__name__", "")
    if name == "_rebuild_from_type_v2":  # It wraps another.
        return *args[:2], _with_our_storage(pickler, tensor, args[0], args[2]), *args[3:]
    if name not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return args
    storage, offset, strides = pickler.spans.part_for(tensor)
    return (
        _Step(_rebuild_typed_storage, storage, getattr(args[0], "dtype", _modules["torch"].uint8)),
        offset,
        args[2],
        strides,
        *args[4:],
    )


def _rebuild_typed_storage(untyped: Any, dtype: Any) -> Any:
    """Make the kind of storage that PyTorch's own rebuild functions expect."""
    # Without `_internal`, PyTorch warns that the class is deprecated, though its pickles need it.
    return _modules["torch"].TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _reduce_storage(pickler: _Packer, storage: Any) -> Any:
    """Reduce the memory of PyTorch's tensors. All else about them is left to its own pickling."""
    import numpy

    if storage.device.type != "cpu":
        return _rebuild_device_storage, (storage.cpu(), storage.device)
    if sharing := _sharing_of(storage):
        return _reduce_shared_storage(pickler, storage, sharing)
    memory = (
        numpy.asarray(
            SimpleNamespace(
                __array_interface__=dict(
                    typestr="|u1", shape=(storage.nbytes(),), data=(storage.data_ptr(), False)
                ),
                storage=storage,
            )
        )
        if storage.nbytes()
        else numpy.empty(0, "u1")
    )
    return _rebuild_storage, (memory,)


def _rebuild_storage(memory: _Array) -> Any:
    """Make a private storage of PyTorch's from an array of bytes."""
    storage = _rebuild_import("torch").from_numpy(memory).untyped_storage()
    # A storage over an array cannot be resized, so where a copy costs little, make one.
    return storage.clone() if memory.size < _SOCKET_BYTES and not is_shared(memory) else storage


def _rebuild_device_storage(storage: Any, device: Any) -> Any:
    """Make a storage on a GPU or another device, from its copy on the CPU."""
    return type(storage)(storage.nbytes(), device=device).copy_(storage)


_storage_files: Any = WeakValueDictionary()


def _reduce_shared_storage(pickler: _Packer, storage: Any, sharing: str) -> Any:
    """Reduce it as `torch.multiprocessing` does, whose cache gives each process one copy of it."""
    torch_mp = _rebuild_import("torch.multiprocessing.reductions")
    kind = type(storage)
    if sharing == "file":
        return _rebuild_file_storage, (kind, abspath(storage.filename), storage.nbytes())
    if sharing == "descriptor":
        key = torch_mp.fd_id(fd := storage._get_shared_fd())
        file = _storage_files[key] = _storage_files.get(key) or _File(dup, fd)
        reduction = _rebuild_shared_storage, (kind, pickler.attach(file), storage.nbytes())
    else:
        _, key, _ = address = storage._share_filename_cpu_()
        # The name goes with its last user, so a message counts as one. But a request may be loaded
        # any number of times, so there the sender holds the storage in its place.
        is_held = bool(pickler.follower or pickler.for_many)
        pickler._sent.others.append(storage) if is_held else storage._shared_incref()
        reduction = _rebuild_named_storage, (kind, address, is_held)  # type: ignore[assignment]
    torch_mp.shared_cache[key] = torch_mp.StorageWeakRef(storage)
    return reduction


def _rebuild_shared_storage(kind: Any, index: int, size: int) -> Any:
    """Make a storage of PyTorch's "file_descriptor" strategy."""
    return _rebuild_import("torch.multiprocessing.reductions").rebuild_storage_fd(
        kind, _File(dup, _loading.message.attachments.file(index).fileno()), size
    )


def _rebuild_named_storage(kind: Any, address: Any, is_held: bool) -> Any:
    """Make a storage of its "file_system" strategy."""
    storage = _rebuild_import("torch.multiprocessing.reductions").rebuild_storage_filename(
        kind, *address
    )
    if is_held:  # That has counted the message off.
        storage._shared_incref()
    return storage


def _rebuild_file_storage(kind: Any, path: str, size: int) -> Any:
    """Make a storage of `torch.from_file(shared=True)`, which would create a file that is gone."""
    if getsize(path) < size:
        raise OSError(f"the file {path!r} of a shared tensor has been replaced")
    return kind.from_file(path, True, size)


def _reduce_pipe_end(pickler: _Packer, conn: Any) -> Any:
    fd = _Step(_attached, _lend_file(conn.fileno(), pickler.attach))
    return type(conn), (fd, conn.readable, conn.writable)


def _reduce_socket(pickler: _Packer, sock: Any) -> Any:
    return _rebuild_socket, (
        type(sock),
        _lend_file(sock.fileno(), pickler.attach),
        sock.gettimeout(),
    )


def _rebuild_socket(kind: type, index: int, timeout: Seconds) -> Any:
    """Make a socket from one of the message's descriptors."""
    sock = kind(fileno=_attached(index))
    sock.settimeout(timeout)
    return sock


def _reduce_manager_proxy(pickler: _Packer, proxy: Any) -> Any:
    """A proxy leaves its key out, since `multiprocessing`'s own children inherit it."""
    func, (*args, options) = proxy.__reduce__()
    pickler._sent.others.append(proxy)  # The manager frees its object with the last proxy.
    options = {**options, "authkey": bytes(proxy._authkey)}
    return _rebuild_manager_proxy, (
        bytes(_modules["multiprocessing"].current_process().authkey),
        func,
        *args,
        options,
    )


def _rebuild_manager_proxy(key: bytes, func: _Func, *args: Any) -> Any:
    """Make a proxy of a `multiprocessing` manager, which needs the sender's key."""
    if _loading.message.mode == "task":  # Proxies that are stored in the manager will need it.
        _modules["multiprocessing"].current_process().authkey = key
    return func(*args)


def _reduce_shared_memory(pickler: _Packer, block: Any) -> Any:
    return _rebuild_shared_memory, (type(block), block.name, getattr(block, "_track", True))


def _rebuild_shared_memory(kind: Any, name: str, is_tracked: bool) -> Any:
    """Attach to a block, without telling the resource tracker to destroy it: its maker decides."""
    init = kind.__init__
    block = kind.__new__(kind)
    deaf = SimpleNamespace(register=lambda *_: None)  # `track=False` came only with 3.13.
    quiet_init = FunctionType(
        init.__code__, {**init.__globals__, "resource_tracker": deaf}, None, init.__defaults__
    )
    quiet_init.__kwdefaults__ = init.__kwdefaults__
    quiet_init(block, name)
    block._track = is_tracked
    return block


_MESSAGE_REDUCERS: _Dict = {
    "multiprocessing.Connection": _reduce_pipe_end,
    "multiprocessing.SharedMemory": _reduce_shared_memory,
    "socket.socket": _reduce_socket,
    "torch.TypedStorage": lambda _, storage: (
        _rebuild_typed_storage,
        (storage._untyped_storage, storage.dtype),
    ),
    "torch.UntypedStorage": _reduce_storage,
}


# ---- Packing a message

# What loading a message takes, beyond pickle's own types.
_NEEDS_NUMPY = 1
_NEEDS_CODE = 2


class _Attachments:
    """The descriptors that come with one message. A pickle names them by their index."""

    is_reusable = False  # The message may be loaded again, so it keeps its descriptors.
    places: Any = range(maxsize)  # Where in `files` each index of this pickle is.

    def __init__(self, mapped: _MappedBuffers, reserve: _Reserve):
        self.mapped, self._reserve, self._received = mapped, reserve, _ReceivedFiles()
        self.files: _List = []
        self._opened: _Dict = {}  # The buffers and segments so far, by their place.

    def receive(self, sock: _Socket, count: int) -> None:
        """Go on receiving the descriptors, with the spare one freed to make room for them."""
        self._reserve.release()
        self._received.receive(sock, count)

    def open(self, count: int) -> None:
        """Take the descriptors over, or raise OSError if some were left out at our limit."""
        self.files = self.files or self._received.take()
        if len(self.files) < count:
            raise _out_of_descriptors()

    def file(self, index: int) -> _File:
        """Return a descriptor that stays the message's."""
        return self.files[self.places[index]]  # type: ignore[no-any-return]

    def open_once(self, index: int, opener: _Func) -> Any:
        """Return the buffer or segment that `opener(file)` gives, however many arrays lie in it."""
        if (place := self.places[index]) not in self._opened:
            self._opened[place] = opener(self.files[place])
        return self._opened[place]

    def close(self) -> None:
        """Close whatever nobody took."""
        self.files, self._opened, self._received = [], {}, _ReceivedFiles()
        self._reserve.refill()


def _attached(index: int) -> Any:
    """Take a descriptor out of the message that is being loaded. It is the caller's to close."""
    attachments = _loading.message.attachments
    file = attachments.file(index)
    return dup(file.fileno()) if attachments.is_reusable else file.detach()


class _Parts(list["Any"]):
    """A file that keeps what `pickle` writes: 64 KiB at a time, and large strings on their own."""

    write = list.append


class _NotPlain(Exception):
    """The object needs a `_Packer`."""


class _ShortFile:
    """Takes a pickle that comes in one short piece. Giving up at once bounds what is done twice."""

    def write(self, data: bytes) -> None:
        if type(data) is not bytes or len(data) > 32768:
            raise _NotPlain
        self.data = data


class _PlainPickler(pickle.Pickler):
    """The short cut for the commonest messages: a little plain data, small arrays and numbers.

    Such a message loads without running anybody's code.
    """

    flags = 0
    numbers = {"bool_", "bool", "float32", "float64", "int32", "int64"}  # Those of numpy.

    def reducer_override(self, obj: Any) -> Any:
        """Reduce numpy's numbers and small arrays to calls of their types. Give up on all else."""
        kind = type(obj)
        self.flags = _NEEDS_NUMPY
        if kind is type and obj.__module__ == "numpy":
            return NotImplemented
        if kind.__module__ == "numpy" and kind.__name__ in self.numbers:
            return kind, (obj.item(),)
        if (
            _full_name(kind) == "numpy.ndarray"
            and obj.base is None
            and 0 < obj.nbytes < _TINY_ARRAY
            and obj.dtype.isbuiltin == 1
            and obj.dtype.kind in "biufc"
            and obj.flags.c_contiguous
        ):
            return kind, (obj.shape, obj.dtype.str, bytearray(obj.data))
        raise _NotPlain


class _Packer(Pickler):
    """Makes the pickles of one message, and gathers the descriptors that go with them."""

    _for_child = True
    flags = buffered_bytes = 0  # What loading it needs, and how much of it is in buffers.
    # for_many: Many tasks may load this, so large arrays go in snapshots and not buffers.
    # imports_all: All that the script has imported by name is the child's own.
    # is_first: It builds each child's object, so its globals stay there.
    # has_dice: It brings random generators or their seeds.
    for_many = imports_all = is_first = has_dice = False
    head_shells: Any = ()  # Those of a map's function, which its items use too.
    # These are explained in "Settings":
    # follower: Only a request has one.
    # settings: Those that its code reads, once the pickle is done.
    follower = settings = _NOT_YET
    known_settings: _Dict = {}  # Those that a map has taken already, by what they start from.
    words: Any = ()  # The names in the method that it calls by name.
    # The reducers that the parent has registered with `copyreg`, pickled, by their class's name.
    lent_reducers: _Dict = {}

    def __init__(self, buffers: Any = None):
        self.buffers: Any = not _WINDOWS and buffers  # Windows passes no descriptors.
        self.files: _List = []
        self.spans = _TensorSpans()
        self._parts = _Parts()
        pickle.Pickler.__init__(self, self._parts, 5)  # Ours would double a small message's cost.

    def pack(self, obj: object) -> _List:
        """Return a pickle of `obj`, in parts. Nothing that happens to `obj` later changes it."""
        count = len(self.files)
        for_many = self.for_many
        self._parts.clear()
        self.clear_memo()
        self._reducers = None
        self._buffered: _List = []  # Arrays with their offsets in the buffer.
        self._array_bytes = 0  # Of all ordinary arrays so far.
        try:
            self.dump(obj)
        except PicklingError:
            if self.imports_all or not self.follower:
                raise
            # A library's object that the script imported is the child's own if it cannot travel.
            self.imports_all = True
            self._sent = _Inventory()
        else:
            if self.spans.have_grown and not self.spans.are_final:
                self.spans.are_final = True
            elif not self._buffered or self._fill_buffer():
                # The parts between frames may be views of the object's own memory.
                return [
                    part if type(part) is bytes else bytes(PickleBuffer(part).raw())
                    for part in self._parts
                ]
        del self.files[count:]
        self.for_many = for_many
        return self.pack(obj)

    def _fill_buffer(self) -> object:
        """Copy the large arrays. If no buffer is to be had, do without from now on."""
        if file := self.buffers.load(self._buffered, self._buffer_end):
            self.files[self._index] = file
            self.buffered_bytes += self._buffer_end
        else:
            self.buffers = None
        return file

    def _prepare(self) -> None:
        super()._prepare()
        self._shells.update(self.head_shells)
        self.flags |= _NEEDS_CODE

    def attach(self, file: _File) -> int:
        """Have a descriptor travel with the message, and return its index there."""
        if file not in self.files:
            self.files.append(file)
        return self.files.index(file)

    def _choose(self, kind: type) -> Any:
        """Put the reducers that need a live receiver ahead of those of `Pickler`."""
        if issubclass(kind, _Attachable):
            return lambda pickler, obj: obj._reduce_in_message(pickler)

        for data in self.lent_reducers.pop(_full_name(kind), ()):
            with _ignoring_errors:
                dispatch_table.setdefault(*loads(data))
        if _is_kind(kind, "multiprocessing.managers", "BaseProxy"):
            return _reduce_manager_proxy
        if _is_kind(kind, "torch", "Tensor") and kind not in dispatch_table:
            return _reduce_tensor
        return _MESSAGE_REDUCERS.get(_short_name(kind)) or super()._choose(kind)

    def _sends_reference(self, array: _Array) -> bool:
        return is_shared(array)

    def _imported(self, name: str, value: Any) -> Any:
        return self.follower.imported(self, name, value) if self.follower else value

    def _reduce_values(self, array: _Array) -> Any:
        """Choose an array's way: as a reference, in a buffer, as a snapshot, or in the pickle."""
        import numpy

        if array.base is not None and array.size and (reference := _reduce_file_view(self, array)):
            return reference
        array = numpy.asarray(array)
        if segment := _segment_of(array):
            return _rebuild_view, (
                segment,
                *_layout(array)[:2],
                (_address(array) - segment.mapping.address, array.strides)
                if array.size
                else (0, None),
                array.flags.writeable,
            )
        self._array_bytes += array.nbytes
        _check_fits_memory(self._array_bytes)
        if self.for_many:
            if array.nbytes >= _SOCKET_BYTES and not _WINDOWS and (snapshot := _Snapshot.of(array)):
                if self.buffers:
                    self.buffers.keep(id(array), snapshot)
                return _rebuild_snapshot, (self.attach(snapshot), *_layout(array))
        elif self.buffers and self._array_bytes >= _SOCKET_BYTES and array.nbytes >= _TINY_ARRAY:
            return self._reduce_buffered(array)
        return super()._reduce_values(array)

    def _reduce_buffered(self, array: _Array) -> Any:
        """Give an array its place in the message's buffer. `_fill_buffer` copies it there later."""
        if not self._buffered:  # The buffer is chosen at the end, when its size is known.
            self._index = self.attach(_File())
            self._buffer_end = _DATA_START
        offset = self._buffer_end
        self._buffer_end += _aligned(array.nbytes)
        self._buffered.append((offset, array))
        return _rebuild_buffered, (self._index, offset, *_layout(array))


class _ItemPickler(_Packer):
    """Also looks up lists, dicts and the like, which `pickle` shows to no reducer. It is slower."""

    def persistent_id(self, obj: object) -> object:
        entry = self._references.get(id(obj))
        return entry and entry[0]


class _ItemUnpickler(Unpickler):
    """Loads what an `_ItemPickler` has made."""

    persistent_load = staticmethod(_rebuild_reference)


class _Later(_Attachable):
    """Stands for `make(pickler)`, which is called when all that comes before it is pickled."""

    def __init__(self, make: _Func):
        self._make = make

    def _reduce_in_message(self, pickler: _Packer) -> Any:
        pickler._last = _MISSING  # We are no object of the user's, and `make` names its culprits.
        return _rebuild_same, (self._make(pickler),)


# ==== Connection ==================================================================================
#
# A frame is a header, a payload, and then one byte for each batch of descriptors. A `_Message` is
# one on its way out, and a `_Frame` one on its way in. A `_Wire` moves them over a socket, and
# `Connection` is its public face.
#
# `_transfer` appends each socket call's running total to a list, so an interrupt loses nothing.

_HEADER = Struct("<BBIqQ")  # Kind, flags, number of descriptors, request number, end.
_DATA, _NOTICE = 0, 1  # The kinds of a user's message and of a `_Notice`. Others are in "Process".
# Shorter frames are padded, so that one read gets them with no reading ahead. Users' frames have
# less padding than others, since they may pile up in the socket.
_SMALLEST_DATA = 192
_SMALLEST_OTHER = 512
_JOINED = 65536  # Up to this size, a frame's parts are sent as one piece.


class _Message:
    """A frame to send. It can be sent more than once."""

    def __init__(self, kind: int, number: int, parts: _List, files: Any = (), flags: int = 0):
        end = _HEADER.size + sum(map(len, parts))
        self.parts = [_HEADER.pack(kind, flags, len(files), number, end), *parts]
        self.size = max(end, _SMALLEST_OTHER if kind else _SMALLEST_DATA)
        self.files = files
        self.number = number
        if end > _JOINED:
            self._ends = list(accumulate(map(len, self.parts)))

    def write(self, sock: _Socket, sent: _Ints) -> bool:
        """Send what the socket takes, going on from `sent[-1]`. Return whether all is out."""
        try:
            while (done := sent[-1]) < self.size:
                _transfer(sent, sock.send, self.rest(done), _SEND_FLAGS)
            while (done := (sent[-1] - self.size) * _FILES_PER_BATCH) < len(self.files):
                _send_files(sock, self.files[done : done + _FILES_PER_BATCH], sent)
        except BlockingIOError:
            return False
        return True

    def rest(self, done: int) -> ReadableBuffer:
        """Return the next bytes to send, once `done` of them are out."""
        if self.size <= _JOINED:
            return b"".join(self.parts).ljust(self.size)[done:]
        index = bisect_right(self._ends, done)
        return memoryview(self.parts[index])[done - self._ends[index] :][:_LARGEST_TRANSFER]

    def share_with(self, other: _Message) -> None:
        """Use `other`'s parts in place of ours where they are equal, so that ours are freed."""
        for index, part in enumerate(other.parts[: len(self.parts)]):
            if part == self.parts[index]:
                self.parts[index] = part


def _pack_plain(obj: object) -> Any:
    """Return a pickle of `obj` and its flags, or None if it is not plain."""
    if type(obj) in _SCALARS:
        return pickle.dumps(obj, 5), 0
    try:
        (pickler := _PlainPickler(file := _ShortFile(), 5)).dump(obj)
    except (_NotPlain, RecursionError, PicklingError):
        return None
    return file.data, pickler.flags


def _encode_plain(obj: object, kind: int = _DATA, number: int = 0, flags: int = 0) -> Any:
    """Copy `obj` into a message, or return None if it is not plain."""
    packed = _pack_plain(obj)
    return packed and _Message(kind, number, [packed[0]], (), flags | packed[1])


def _encode(obj: object, packer: _Packer, kind: int = _DATA, number: int = 0) -> _Message:
    """Copy `obj` into a message."""
    parts = packer.follower.pack(packer, obj) if packer.follower else packer.pack(obj)
    if packer.buffered_bytes:
        # Padding fills the socket, so that a fast sender cannot put all memory in flight.
        parts.append(bytes(min(packer.buffered_bytes >> 12, 49152)))
    return _Message(kind, number, parts, packer.files, packer.flags)


class _Frame(_Load):
    """A frame as far as it has arrived. Its header is readable without unpickling."""

    kind = flags = file_count = end = 0  # From the header, once that is in.
    # whole: For a frame that is longer than the smallest.
    attachments = whole = _NOT_YET

    def __init__(self, start: Any):
        """`start` is a buffer of the smallest frame's size, or else holds a whole frame."""
        self._start = start
        self.received = [0]

    def read_header(self) -> Self:
        self.kind, self.flags, self.file_count, self.number, self.end = _HEADER.unpack_from(
            self._start
        )
        return self

    def fill(self, sock: _Socket) -> bool:
        """Read what has come of the header and the payload, and tell whether they are whole."""
        try:
            self._fill(sock, self._start, len(self._start))
            if self.received[-1] < self.read_header().end:
                self.whole = self.whole or self._make_room()
                self._fill(sock, self.whole, self.end)
        except BlockingIOError:
            return False
        return True

    def _make_room(self) -> bytearray:
        """Return the buffer for a long frame, with its start in it."""
        try:
            whole = bytearray(self.end)
        except MemoryError:  # The frame passes through a small buffer, and then fails to load.
            return bytearray(min(self.end - 1, 250_000))
        whole[: len(self._start)] = self._start
        return whole

    def _fill(self, sock: _Socket, buffer: bytearray, end: int) -> None:
        """Read until `end` bytes are in. Raises BlockingIOError if they have not all come."""
        while (done := self.received[-1]) < end:
            room = memoryview(buffer)[done if len(buffer) == end else 0 :]
            _transfer(
                self.received, sock.recv_into, room, min(len(room), end - done, _LARGEST_TRANSFER)
            )
            if self.received[-1] == done:
                raise ConnectionResetError

    def payload(self) -> memoryview:
        """Return the bytes behind the header, or raise MemoryError if they had to be dropped."""
        data = self.whole or self._start
        if len(data) < self.end:
            raise MemoryError(f"a message of {self.end:,} bytes does not fit in memory")
        return memoryview(data)[_HEADER.size : self.end]

    def load(self, data: Any, mode: str = "plain", loads: Any = unpickle) -> Any:
        """Unpickle the payload, or a pickle inside it that its sender's packer has made."""
        if not self.flags & _NEEDS_CODE:
            return loads(data)
        outer = _loading.message
        self.mode = mode
        try:
            _loading.message = self
            if self.attachments:
                self.attachments.open(self.file_count)
            return loads(data)
        except TypeError as error:
            if not self.unfinished or _is_interrupt(error):
                raise
            raise _cannot_rebuild(self.unfinished[-1].__qualname__, error) from error
        finally:
            _loading.message = outer

    def decode(self, mode: str = "plain") -> Any:
        """Return the payload's object. If the frame has descriptors, this works only once."""
        try:
            return self.load(self.payload(), mode)
        finally:
            if self.attachments:
                self.attachments.close()


class _Wire(_Attachable):
    """Frames over one socket. Any thread may send, and one at a time may read."""

    find_cause: Any = types.NoneType  # Returns the error that has ended the peer, or None.
    # By the socket's inode, since its turn does not keep apart two threads with copies of it.
    _send_locks: Any = WeakValueDictionary()

    def __init__(self, sock: _Socket, smallest: int = _SMALLEST_OTHER):
        self.sock, self._smallest, self._is_closing = sock, smallest, False
        self.incoming = _Frame(bytearray(smallest))
        self.buffers, self._mapped, self.reserve = _BufferPool(), _MappedBuffers(), _Reserve.get()
        self._after_fork()
        _on_fork(self)

    def _after_fork(self) -> None:
        """Make the locks anew, since the threads that held them are not in a forked copy."""
        self._send_lock = _Lock()
        if "socket lock" in _linux and not self.closed:  # Elsewhere, a socket's inode may be 0.
            self._send_lock = self._send_locks.setdefault(
                (getpid(), fstat(self.sock.fileno()).st_ino), self._send_lock
            )
        self.waiting: _Set = set()  # The threads that are blocked on the socket.
        self._mapped.clear()

    @property
    def closed(self) -> bool:
        return self._is_closing or self.sock.fileno() < 0

    def has_begun(self) -> bool:
        """Tell whether some of the next frame has been read."""
        return self.incoming.received[-1] > 0

    def read(self) -> Any:
        """Read what has come of one frame. Once it is whole, return it; it stays until `take`."""
        if not (frame := self.incoming).fill(self.sock):
            return None
        if not frame.file_count:
            return frame
        frame.attachments = frame.attachments or _Attachments(self._mapped, self.reserve)
        with _Ignoring(BlockingIOError):
            frame.attachments.receive(self.sock, frame.file_count)
            return frame

    def take(self) -> _Frame:
        """Hand over the frame that `read` has returned, and begin the next."""
        frame = self.incoming
        self.incoming = _Frame(bytearray(self._smallest))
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
        return frame  # type: ignore[no-any-return]

    def poll(self, deadline: float) -> bool:
        return self.has_begun() or self._wait(deadline)

    def send(self, message: _Message, *, in_turn: bool = False) -> None:
        """Block until the message is out. An interrupt half-way closes the wire.

        `in_turn` is for a wire on which other processes may send too.
        """
        if self._send_lock._is_owned():
            raise RuntimeError("a signal handler or finalizer cannot send in the middle of a send")
        with self._send_lock:
            try:
                (self._send_in_turn if in_turn else self._send_all)(message)
            except BaseException as error:
                self._explain(error)
                raise

    def _send_in_turn(self, message: _Message) -> None:
        """Send while we own the socket.

        Raises ProcConnectionDied after another's half a message.
        """
        undo = [_do_nothing]
        give_up_turn = _uninterrupted([undo])
        try:
            _await_turn(self.sock, undo)
            if self.sock.getsockopt(*_HALF_SENT):
                self.sock.hang_up(SHUT_WR)
                raise ProcConnectionDied("another process's message on this end was left half-way")
            # Linux takes a message whole or not at all, up to 32 KiB and a part of the buffer.
            is_whole = (
                "socket lock" in _linux
                and not message.files
                and 3 * message.size <= min(self.sock.getsockopt(SOL_SOCKET, SO_SNDBUF), 98304)
            )
            self._send_all(message, is_flagged=not is_whole)
        finally:
            try:
                give_up_turn()
            except ValueError as error:  # The socket has been closed.
                if _is_interrupt(error):
                    raise

    def _send_all(self, message: _Message, is_flagged: bool = False) -> None:
        """Send a message, or close the wire if an error leaves it half-sent."""
        sent = [0]
        try:
            self._send_rest(message, sent, is_flagged)
        except BaseException as error:
            is_peer_gone = isinstance(error, ConnectionError) and not _is_interrupt(error)
            if (
                0 < sent[-1] < message.size + -(-len(message.files) // _FILES_PER_BATCH)
                and not is_peer_gone
            ):
                self.sock.hang_up()  # The peer must not wait for the rest.
                self.close()
            raise
        finally:
            try:
                if is_flagged:
                    self.sock.setsockopt(*_HALF_SENT, 0)
            except OSError as error:  # One end or the other has been closed.
                if _is_interrupt(error):
                    raise

    def _send_rest(self, message: _Message, sent: _Ints, is_flagged: bool) -> None:
        """Block until all is out. With `is_flagged`, other senders can see that it is under way."""
        while True:
            if is_flagged:
                self.sock.setsockopt(*_HALF_SENT, 1)
            if message.write(self.sock, sent):
                return
            if is_flagged and not sent[-1]:  # If we are killed while we wait, that harms nobody.
                self.sock.setsockopt(*_HALF_SENT, 0)
            self._wait(_NEVER, write=True)

    def _wait(self, deadline: float, *, write: bool = False) -> bool:
        """Wait for the socket, in a way that `close` can end."""
        me = get_ident()
        try:
            self.waiting.add(me)
            self.check_open()  # `close` may just have found nobody to wake.
            return self.sock.wait(deadline, write=write)
        finally:
            self.waiting.discard(me)

    def check_open(self) -> None:
        if self.closed:
            raise OSError(EBADF, "this connection is closed") from None

    def _explain(self, error: BaseException) -> None:
        """Raise a clearer error if one end or the other is closed."""
        if isinstance(error, OSError | ValueError) and not _is_interrupt(error):
            self.check_open()
            # The latter is what macOS says to `setsockopt`.
            if isinstance(error, ConnectionError) or error.args[:1] == (EINVAL,):
                raise ProcConnectionDied(
                    "the other end of the connection is gone"
                ) from self.find_cause()

    def close(self) -> None:
        """Close our end and free its buffers. Threads that wait on it raise OSError."""
        self._is_closing = True  # First, or a thread that we wake would blame the other end.
        if self.waiting:  # Closing alone would leave those threads asleep.
            self.sock.hang_up()
        self.sock.close()
        self.buffers.close()
        self.take()  # Drop what has come of a frame.
        self._mapped = _MappedBuffers()
        self.reserve = _Reserve()

    def _reduce_in_message(self, pickler: _Packer) -> Any:
        """Give the receiver a copy of the socket. Ours stays open."""
        if self.closed or self.has_begun():
            raise ValueError("this connection is closed, or half-way through a message")
        return _rebuild_wire, (
            _lend_socket(self.sock, pickler.attach, pickler._sent if pickler.for_many else None),
            self._smallest,
        )


def _rebuild_wire(ticket: Any, smallest: int) -> _Wire:
    """Make a wire from the ticket that `_lend_socket` has given."""
    return _Wire(_claim_socket(ticket, _attached), smallest)


class Connection(_Attachable):
    """One end of a `Pipe`: whole messages of any size, in order.

    Any thread or process may send, and one at a time may receive. It works with `selectors`, and
    can itself be sent to a child. Once the other end is gone and its messages are read,
    ProcConnectionDied is raised. A message that fails to pickle or unpickle leaves the connection
    usable, but an interrupt while `recv` unpickles loses that message.

    `readable` and `writable` say what this end may do. A sender that is killed in the middle of a
    message ends the connection for all. Off Linux, two processes that begin to send in the same
    microseconds can mix their messages. On Windows, any overlap raises ProcConnectionDied. There it
    is a loopback socket that also carries the arrays; one inside a message can be received only
    while its sender lives, and holds a thread there until then.
    """

    def __init__(self, wire: Wire, readable: bool = True, writable: bool = True):
        self._wire = wire
        self.readable = readable  # Whether this end may receive.
        self.writable = writable  # Whether this end may send.

    def send(self, obj: object) -> None:
        """Send a copy of `obj`. Blocks while the socket is full; an interrupted send closes it."""
        wire = self._for_writing()
        wire.send(_encode_plain(obj) or _encode(obj, _Packer(wire.buffers)), in_turn=True)

    def send_bytes(self, buffer: ReadableBuffer, offset: int = 0, size: Count = None) -> None:
        """Send a contiguous buffer's bytes as one message: from `offset` on, and `size` or all."""
        wire = self._for_writing()
        data = _bytes_from(buffer, offset)
        if size is not None and not 0 <= size <= len(data):
            raise ValueError(f"size must be from 0 to {len(data)}, not {size}")
        wire.send(_Message(_DATA, 0, [data[:size]]), in_turn=True)

    def recv(self, timeout: Seconds = None) -> Any:
        """Return the next object. After `timeout` seconds, raise TimeoutError and lose nothing."""
        self._for_reading().await_frame(_deadline(timeout))
        return self._wire.take().decode()

    def recv_bytes(self, timeout: Seconds = None) -> bytes:
        """Return the next message's bytes, with the timeout of `recv`."""
        return bytes(self._next_payload(timeout))

    def recv_bytes_into(self, buffer: WriteableBuffer, offset: int = 0) -> int:
        """Copy the next message's bytes into `buffer` at `offset`, and return their number.

        If they do not fit, raise `multiprocessing.BufferTooShort`, with the bytes as its argument.
        """
        if (room := _bytes_from(buffer, offset)).readonly:
            raise TypeError("the buffer is read-only")
        data = self._next_payload(None)
        if len(data) > len(room):
            raise _rebuild_import("multiprocessing").BufferTooShort(bytes(data))
        room[: len(data)] = data
        return len(data)

    def poll(self, timeout: Seconds = 0.0) -> bool:
        """Wait up to `timeout` seconds; tell whether a message has begun or the peer is gone."""
        return self._for_reading().poll(_deadline(timeout))

    def fileno(self) -> int:
        """Return the socket's descriptor. Raises OSError after `close()`, as all methods do."""
        self._wire.check_open()
        return self._wire.sock.fileno()

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._wire.closed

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
        if not self.readable:
            raise OSError("this connection is write-only")
        return self._wire

    def _for_writing(self) -> _Wire:
        if not self.writable:
            raise OSError("this connection is read-only")
        return self._wire

    def _next_payload(self, timeout: Seconds) -> memoryview:
        """Take the next message's bytes. One that has descriptors raises, and stays for `recv`."""
        if self._for_reading().await_frame(_deadline(timeout)).file_count:
            raise ValueError("the next message holds more than bytes; read it with recv()")
        return self._wire.take().payload()

    def _reduce_in_message(self, pickler: _Packer) -> Any:
        return Connection, (self._wire, self.readable, self.writable)


def _bytes_from(buffer: Any, offset: int) -> memoryview:
    """Return the bytes of a contiguous buffer from `offset` on, with no copy."""
    is_array = hasattr(buffer, "__array_interface__") and buffer.flags.forc
    data = _raw_bytes(buffer) if is_array else PickleBuffer(buffer).raw()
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


class _Holder(IOBase):
    """One thread's hold on one side of a lock. `close()` undoes the thread's last `acquire`.

    The base class is there for its `__exit__`: a C function that ignores its arguments and calls
    `close`.
    """

    closed = True  # Or else the base would call `close` when the holder is dropped.

    def __init__(self, line: _Line, write: bool):
        self.is_writer = write
        self.number = next(line.numbers)
        # The steps that undo each `acquire` so far, above those for a release too many.
        self.undo: _List = [[self._refuse]]
        vars(self)["close"] = _uninterrupted(map(list.pop, repeat(self.undo)))
        self.waiters = _Waiters()  # Those who wait for it to leave the line.
        self.leave: _List = [
            partial(line.pop, self, None),
            _uninterrupted(map(set.copy, repeat(self.waiters))),
        ]

    def _refuse(self) -> NoReturn:
        """Is the step for a release too many. It puts itself back for the next."""
        self.undo.append([self._refuse])
        side = "write" if self.is_writer else "read"
        raise RuntimeError(f"this thread does not hold the {side} lock")


class _OwnHolder(threading.local):
    """The current thread's holder for one side, and its holder for the other."""

    def __init__(self, line: _Line, write: bool):
        pair = vars(line.pairs).setdefault(
            "holders", (_Holder(line, write=False), _Holder(line, write=True))
        )
        self.holders = pair[write], pair[not write]
        self.exit = pair[write].__exit__


class _Line(dict[_Holder, None]):
    """Those who hold or await one lock, in order of arrival.

    A writer goes when it is first, and a reader when no writer is ahead of it, so nobody starves.
    """

    def __init__(self) -> None:
        self.numbers = counter(1)  # For the holders.
        self.inner_readers: _Dict = {}  # They began inside their own write lock.
        self.pairs = threading.local()  # Each thread's two holders.
        self.sides = _OwnHolder(self, False), _OwnHolder(self, True)

    def await_turn(self, holder: _Holder, deadline: float) -> bool:
        """Wait for the nearest rival each time, so that a release wakes only whom it may admit."""
        while rival := self._nearest_rival(holder):
            if not rival.waiters.wait(lambda: self._nearest_rival(holder) is not rival, deadline):
                return False
        return True

    def _nearest_rival(self, holder: _Holder) -> Any:
        """Return the last one ahead of `holder` that cannot hold the lock with it, or None."""
        line = list(self.copy())  # Without the GIL, `list` is one step only for an exact dict.
        for other in reversed(line[: line.index(holder)]):
            if holder.is_writer or other.is_writer:
                return other
        return next(iter(self.inner_readers.copy()), None) if holder.is_writer else None

    def _after_fork(self) -> None:
        """For a shared lock only: a forked copy starts with nobody in line."""
        # A `with` that began before the fork must not release through a descriptor that is closed.
        for holder in getattr(self.pairs, "holders", ()):
            del holder.undo[1:]
        self.clear()
        self.inner_readers.clear()
        _ByteLocks.users.clear()


class _ExitProperty(property):
    """Gives `with` a C function. ExitStack takes `__exit__` from the class, and calls this."""

    def __call__(self, side: _LockSide, *_: object) -> None:
        side.release()


@_shown_plainly
class _LockSide:
    """The read or write side of a lock. Use it in `with`, or call `acquire` and `release`."""

    _is_shared = False

    def __init__(self, line: _Line, write: bool):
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
                if (len(line) > 1 or line.inner_readers or self._is_shared) and not self._await(
                    line, holder, _deadline((None if timeout == -1 else timeout) if blocking else 0)
                ):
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
    __exit__: Any = _ExitProperty(attrgetter("_own.exit"))

    def _enter_inside(self, line: _Line, holder: _Holder) -> None:
        """Enter while this thread holds the other side."""
        if holder.is_writer:
            raise RuntimeError("cannot take the write lock inside the read lock: it would hang")
        holder.undo.append(
            [partial(line.inner_readers.pop, holder, None), _uninterrupted([holder.leave])]
        )
        line.inner_readers[holder] = None

    def _await(self, line: _Line, holder: _Holder, deadline: float) -> bool:
        return line.await_turn(holder, deadline)

    def __reduce__(self) -> Any:
        raise PicklingError("a ReadWriteLock is for threads; use a SharedReadWriteLock")

    def __repr__(self) -> str:
        return f"<{'write' if self._write else 'read'} lock, threads in line: {len(self._line)}>"


_REGION = 2**43  # The bytes of one lock, which hold 18 years of tickets.
_FIRST_TICKET = 2**32  # The readers' own bytes come before it.


@_shown_plainly
class _SharedLockSide(_LockSide):
    """A side of one of a segment's locks. Each of these has a region of the segment's file.

    To get in line, we lock the byte of a ticket that is drawn from the clock, and then wait for
    the bytes before it. A writer takes them all, and keeps them. A reader only waits until the
    tickets are free of writers, and then moves to a byte of its own below all tickets, since the
    threads of a process would release each other's ranges. Byte 0 is for reading inside writing.
    """

    _is_shared = True

    def __init__(self, segment: _Segment, index: int, write: bool):
        self._segment, self._start, self._write = segment, index * _REGION, write

    @property
    def _line(self) -> Any:  # type: ignore[override]
        """This process's line for the lock, which all copies of this side have in common."""
        lines = self._segment.lines
        if self._start not in lines:
            lines.setdefault(self._start, _on_fork(_Line()))  # Another thread may be quicker.
        return lines[self._start]

    @property
    def _own(self) -> Any:  # type: ignore[override]
        return self._line.sides[self._write]

    def _use_file(self, holder: _Holder) -> _List:
        """Return the steps that undo this `acquire`. Those for the file go in front of them."""
        steps: _List = [
            partial(_ByteLocks.users.pop, holder, None),
            _uninterrupted(holder.undo[-1:]),
        ]
        holder.undo[-1] = steps
        self._segment.locks.enter(holder, self._segment)
        return steps

    def _enter_inside(self, line: _Line, holder: _Holder) -> None:
        """Take byte 0 too, which keeps other writers out once our write lock is released."""
        super()._enter_inside(line, holder)
        locks = self._segment.locks
        self._use_file(holder).insert(0, locks.step("free", self._start))
        locks.take("shared", self._start, 1, _NEVER)

    def _await(self, line: _Line, holder: _Holder, deadline: float) -> bool:
        """Wait for the other threads of this process, and then for the other processes."""
        if not line.await_turn(holder, deadline):
            return False
        undo = self._use_file(holder)
        locks = self._segment.locks
        if not holder.is_writer:
            return self._await_as_reader(locks, undo, self._start + holder.number, deadline)
        undo.insert(0, locks.step("free", self._start + 1, _REGION - 1))
        for ticket in map(self._ticket, counter()):
            if locks.take("exclusive", self._start + ticket, 1, deadline=0):
                break
        return locks.take("exclusive", self._start, ticket, deadline, free=1)

    def _await_as_reader(self, locks: Any, undo: _List, own_byte: int, deadline: float) -> bool:
        """Take a ticket, wait for the writers ahead of it, and swap it for a byte of our own."""
        undo[:0] = _do_nothing, locks.step("free", own_byte)  # The first is for the ticket.
        for ticket in map(self._ticket, counter()):
            undo[0] = locks.step("free", self._start + ticket)
            if locks.take("shared", self._start + ticket, 1, deadline=0):
                break
        ahead = ticket - _FIRST_TICKET
        if is_held := locks.take(
            "shared", self._start + _FIRST_TICKET, ahead, deadline, free=ahead
        ) and locks.take("shared", own_byte, 1, deadline):
            undo[0]()
            del undo[0]
        return is_held  # type: ignore[no-any-return]

    def _ticket(self, attempt: int) -> int:
        """Return a ticket to try. Somebody else may have it, or a later one and all before it."""
        return (
            _FIRST_TICKET
            + 1
            + ((time.monotonic_ns() >> 16) + (1 << attempt) - 1) % (_REGION - _FIRST_TICKET - 1)
        )

    def __reduce__(self) -> Any:
        return _SharedLockSide, (self._segment, self._start // _REGION, self._write)


class ReadWriteLock:
    """Many reading threads or one writing thread, served in order of arrival.

    `readlock` and `writelock` each have `acquire(blocking=True, timeout=-1)` and `release()`,
    and work in `with`. Both re-enter, but writing inside reading raises RuntimeError.
    """

    def __init__(self) -> None:
        line = _Line()
        self.readlock = _LockSide(line, write=False)
        self.writelock = _LockSide(line, write=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, threads in line: {len(self.readlock._line)}>"


class SharedReadWriteLock(ReadWriteLock):
    """A ReadWriteLock across processes too. Pass it as an argument; a holder's death frees it."""

    def __init__(self) -> None:
        segment = _new_segment(1)
        self.readlock = _SharedLockSide(segment, 0, write=False)
        self.writelock = _SharedLockSide(segment, 0, write=True)


# ==== Shared store ================================================================================
#
# A store is one segment: the place of its table of contents, then each array behind a flag, then
# that table. So the segment alone is enough to open it, in a child or through `attach`.


class _Slot:
    """One array of a store, with its lock and the flag that is up while it is being stored."""

    def __init__(self, segment: _Segment, index: int, name: str, layout: _Tuple):
        shape, self.dtype, stored_dtype, offset = layout  # Reads return the first dtype.
        self.name = name
        self.stored = segment.view(shape, stored_dtype, offset + _ALIGNMENT)
        self.torn = segment.view(1, "u1", offset).data
        self.sides = [_SharedLockSide(segment, index, write) for write in (False, True)]

    def accept(self, value: ArrayLike) -> _Array:
        """Return `value` as an array, or raise if it has the wrong shape or kind."""
        import numpy

        if (array := _unmasked(value, repr(self.name))).shape != self.stored.shape:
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
        for given, name in zip(array.dtype.names or (), dtype.names or ()):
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
        """Return the values in the type that reads have. The caller holds the lock."""
        if self.torn[0]:
            raise RuntimeError(f"a process died while storing {self.name!r}; write it again")
        return self.stored.astype(self.dtype, copy=copy)

    def plus(self, delta: _Array) -> _Array:
        """Return a new array with the sums."""
        import numpy

        if (old := self.load(copy=False)).dtype.kind not in "iu":
            try:
                with numpy.errstate(over="raise"):
                    return numpy.asarray(old + delta)
            except FloatingPointError:
                raise self._out_of_range(old.dtype) from None
        # Integers wrap round in silence, but then they are far from the sum of their floats.
        total = numpy.add(old, delta.astype(old.dtype), out=numpy.empty_like(old))
        if (
            numpy.abs(old.astype(float) + delta.astype(float) - total.astype(float))
            >= 2.0 ** (8 * old.itemsize - 1)
        ).any():
            raise self._out_of_range(old.dtype)
        return total  # type: ignore[no-any-return]


def _store_all(values: _Dict) -> None:
    """Store prepared values. It is one C call, so only death can stop it half-way."""
    steps = [partial(slot.torn.__setitem__, 0, True) for slot in values]
    steps += [partial(slot.stored.__setitem__, ..., values[slot]) for slot in values]
    steps += [partial(slot.torn.__setitem__, 0, False) for slot in values]
    _uninterrupted([steps])()


def _holding(slots: _Items, action: Callable[[], T], *, write: bool) -> T:
    """Return `action()` under the locks of all the slots. Their fixed order prevents deadlocks."""
    sides = sorted((slot.sides[write] for slot in slots), key=attrgetter("_start"))
    holders = [side._own.holders[0] for side in sides]
    depths = [len(holder.undo) for holder in holders]

    def release() -> None:  # It may be repeated, and so mends an interrupted call of itself.
        for holder, depth in zip(reversed(holders), reversed(depths)):
            if len(holder.undo) > depth:
                holder.close()

    try:
        all(map(_LockSide.acquire, sides))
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

    def __init__(self, arrays: Arrays, store_dtype: DTypeLike | None = None):
        import numpy

        values = {name: _unmasked(value, repr(name)) for name, value in arrays.items()}
        layouts = {}
        end = _ALIGNMENT
        for name, value in values.items():
            stored = value.dtype if store_dtype is None else numpy.dtype(store_dtype)
            if stored.kind == "f" and value.dtype.kind != "f":  # A step counter must stay exact.
                stored = value.dtype
            if stored.hasobject or not stored.itemsize:
                raise TypeError(f"{name!r} cannot be shared, because of dtype {stored}")
            layouts[name] = value.shape, value.dtype, stored, end
            end += _ALIGNMENT + _aligned(value.size * stored.itemsize)
        token = urandom(8).hex()
        contents = dumps(layouts)
        segment = _new_segment(end + len(contents), f"taskproc-{token}")
        _write_at(segment.file, end.to_bytes(8), 0)
        _write_at(segment.file, contents, end)
        self.__setstate__((segment, f"{getpid()}-{segment.file.fileno()}-{token}"))
        for name, slot in self._slots.items():
            slot.stored[...] = slot.prepare(values[name])

    def __getstate__(self) -> Any:
        return self._segment, self._key

    def __setstate__(self, state: Any) -> None:
        self._segment, self._key = state
        memory = self._segment.view(self._segment.size, "u1").data
        layouts = loads(memory[int.from_bytes(memory[:8]) :])
        self._slots = {
            name: _Slot(self._segment, index, name, layouts[name])
            for index, name in enumerate(layouts)
        }

    @property
    def key(self) -> str:
        """A short string with which `attach` finds this store while its creator has it."""
        return self._key  # type: ignore[no-any-return]

    @classmethod
    def attach(cls, key: str) -> Self:
        """Open a store of the same user's from any process. A stale key raises LookupError."""
        try:
            pid, fd, token = str(key).split("-")
            file = _reopen_anonymous_file(int(pid), int(fd), f"taskproc-{token}")
        except (ValueError, OSError) as error:
            if getattr(error, "errno", None) == EMFILE:
                raise _out_of_descriptors() from None
            raise LookupError(f"no store has the key {key!r}; is its creator alive?") from None
        store = cls.__new__(cls)
        store.__setstate__((_adopt_segment(file), key))
        return store

    def read(self, names: Iterable[str] | None = None) -> NewArrays:
        """Return private copies of the named arrays, or of all."""
        names = self._slots if names is None else [names] if isinstance(names, str) else names
        slots = list(map(self._slot, names))
        return _holding(set(slots), lambda: {slot.name: slot.load() for slot in slots}, write=False)

    def write(self, arrays: Arrays) -> None:
        """Replace the given arrays."""
        values = {slot: slot.prepare(arrays[slot.name]) for slot in map(self._slot, arrays)}
        _holding(values, partial(_store_all, values), write=True)

    def add(self, deltas: Arrays) -> NewArrays:
        """Add to the given arrays, and return the sums."""
        return self._change(deltas, _Slot.plus)

    def update(self, arrays: Arrays, func: Callable[[Any, Any], ArrayLike]) -> NewArrays:
        """Store and return `func(new, old)` for each array. If `func` fails, all stay as they were.

        `func` runs under the locks of these arrays.
        """

        def combine(slot: _Slot, new: _Array) -> _Array:
            if new.dtype.kind in "iu" and slot.dtype.kind in "iu":  # Mixed signs give floats.
                new = slot.convert(new, slot.dtype)
            return slot.accept(func(new, slot.load())).copy()

        return self._change(arrays, combine)

    def _change(self, arrays: Arrays, combine: Any) -> NewArrays:
        """Store `combine(slot, array)` for each array. It must return a new one."""
        given = {slot: slot.accept(arrays[slot.name]) for slot in map(self._slot, arrays)}

        def change() -> _Dict:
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


# ==== Settings ====================================================================================
#
# A child imports the user's modules afresh, as under `spawn`, and lives on while the parent changes
# things. First, do no harm: only what is plainly a setting is carried over.
#
# 1. A script's globals travel with each task. Those that an initializer or a factory used, or that
#    a task assigns, stay in the worker, and then follow as settings do.
# 2. A setting is a global or a public class attribute, in the user's own modules, that the task's
#    code reads. Only what differs from the child's import, or from what it was last told, is
#    written. Looking runs none of the user's code.
# 3. State belongs to each process: what the task's code fills, the flags and slots that it assigns,
#    and what an import derives from its process.
# 4. A random generator that a task's code names gives each task a stream of its own. Any other is
#    an exact copy, and two tasks that draw from the same copy is an error.
# 5. A task runs with its sender's surroundings: the folder, the environment and the like.
#
# An example. `lib.step` reads `cfg["lr"]` and appends to `LOG`, and the parent runs:
#
#     lib.cfg["lr"] = 10
#     pool.submit(lib.step, 1)
#
# a. Scan. The pickler sends `lib.step` by name. From there, `_Reach` finds the "places" that the
#    code reads: (lib, "step"), (lib, "cfg") and (lib, "LOG"). It puts a "mark" on LOG as filled.
# b. Describe. The pool's `_Follower` has a `_Variable` for each place, with its value described as
#    a tree of `_Node`s. Those that the worker lacks go ahead of the request, with the marks.
# c. Apply. In the worker, an `_Update` describes its own import, and compares the two trees. It
#    sets `cfg["lr"]`, leaves LOG alone, and keeps the tree for the next comparison. If an array or
#    a library's object had differed, it would have asked the parent for a `_Parcel` with a copy.
# d. The next `submit` takes a `_Glance` at the places, sees no change, and sends the request alone.

_BEFORE_LOAD, _AFTER_LOAD = 0, 1  # A notice's number: is it applied before or after a _KEEP loads?


class _Briefing:
    """What one child has been told. Its thread changes this, and callers only read `knows`."""

    def __init__(self) -> None:
        self.subjects: _Dict = {}  # The serial of its last notice on each subject.
        self.start_over()

    def start_over(self) -> None:
        """After a notice has failed, only the heads count as sent."""
        self.subjects.pop("context", None)
        self.reaches: _Set = set()  # The serials of the `_Settings` that it is in step with.
        self.versions: _Dict = {}  # Of each variable, and of each object in those.
        self.knows: Any = frozenset()  # The serials of all notices that it needs no more.

    def news(self, notices: _Items) -> _List:
        """Return the messages for the notices that the child lacks, which then count as sent."""
        messages = [message for notice in notices for message in notice.brief(self)]
        self.knows = frozenset([*self.subjects.values(), *self.reaches])
        return messages


class _Notice:
    """A frame that goes ahead of a request, unless it is the child's last on its subject."""

    def __init__(self, subject: object, message: _Message):
        self.subject = subject
        self.message = message
        self.serial: object = _next_number()

    def brief(self, briefing: _Briefing) -> _List:
        """Return the messages that a child lacks of this, and note that it has been told."""
        if briefing.subjects.get(self.subject) == self.serial:
            return []
        briefing.subjects[self.subject] = self.serial
        return [self.message]


# In a child: what it keeps in order to follow its parent. "Process" gives it the first three.
# _call_parent: Calls a function there.
# _ask_again: Has the parent send all notices again with the next request.
# _parent_pid: Its process id.
# _surroundings: The parent's, as last told.
_call_parent = _ask_again = _parent_pid = _surroundings = _NOT_YET
_has_begun = False  # The first request has been loaded.
_pinned: Any = ()  # The names in `env_update`.
_first_folder = ""  # The one in which we started.
_pending: _List = []  # The notices that wait for the next request.
_reloads_told: _Dict = {}  # How often the parent had loaded each module.
_followed_places: _Dict = {}  # A node for each, by its holder's id and then by its name.
_unsound: _Set = set()  # The functions that assign more than lazy settings.
_own_generators: _Dict = {}  # We have seeded them. By id.
# A "twin" is a node that pairs one of our objects with one of the parent's. They are here by the
# parent's id and by ours, for as long as a place leads to them.
_twins: Any = WeakValueDictionary()
_paired: Any = WeakValueDictionary()


def _catch_up(*stages: int) -> None:
    """Act on the notices of these stages. After an error, the parent must send all again."""
    global _pending
    # After an error all must be gone, so the later ones are put back only at the end.
    frames = _pending
    _pending = []
    try:
        for frame in frames:
            if frame.number in stages:
                frame.decode("task")  # That calls `_adopt_settings` or `_adopt_context`.
    except BaseException:
        _ask_again()
        raise
    _pending = [frame for frame in frames if frame.number not in stages]


# ---- Surroundings
#
# Each row of `_SURROUNDINGS` reads some settings of one module, and writes one of them. Every call
# of a child reads all rows, so a row may return a live dict or list, which is copied on a change.


def _write_environment(_os: object, key: Any, _old: object, value: Any) -> None:
    """Set a variable, or with None remove it, unless `env_update` has named it."""
    if (name := fsdecode(key)) in _pinned:
        return
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = fsdecode(value)


def _write_process(_os: object, key: str, _old: object, value: Any) -> None:
    """Set the umask, the locale, the time zone or the working folder."""
    if key == "umask":
        umask(value)
    elif key == "locale":
        setlocale(LC_ALL, value)
    elif key == "zone":
        _reread_time_zone()
    elif value and (_has_begun or isdir(value)):
        chdir(value)  # A pool's workers can still start once its first folder is gone.


def _warning_filters(warnings: Any) -> Any:
    # Since 3.14, `catch_warnings` may keep them in a context variable, with no public way there.
    return warnings._get_filters() if "_get_filters" in vars(warnings) else warnings.filters


def _filter_text(action: str, message: Any, category: Any, module: Any, line: int) -> Any:
    """Describe a warning filter so that a child need import nothing in order to have it."""

    def text(pattern: Any) -> Any:
        return (pattern.pattern, pattern.flags) if hasattr(pattern, "pattern") else pattern

    return action, text(message), _category_names(category), text(module), line


def _category_names(category: Any) -> Any:
    """A filter's category may be all that `issubclass` takes: a class, a tuple or a union."""
    if type(category) is _CategoryByName:
        return category.names
    if isinstance(category, type):
        return (_full_name(category),)
    return sum(map(_category_names, getattr(category, "__args__", category)), ())


def _write_filters(warnings: Any, _key: str, old: Any, new: Any) -> None:
    """Take the parent's filters. Our own go behind its new ones, and ahead of its older ones."""
    filters = _warning_filters(warnings)
    present = {_filter_text(*each): each for each in filters}
    older = list(takewhile(bool, map(operator.eq, reversed(old), reversed(new))))
    newer = len(new) - len(older)
    warnings.resetwarnings()  # This also forgets which warnings have been shown.
    for text in *new[:newer], *[text for text in present if text not in old + new], *new[newer:]:
        action, message, names, module, line = text
        message, module = (
            _LazyPattern(*each) if type(each) is tuple else each for each in (message, module)
        )
        filters.append(
            present.get(text)
            or (
                action,
                message,
                _CategoryByName("Category", (Warning,), {"names": names}),
                module,
                line,
            )
        )


class _CategoryByName(type):
    """The type of a warning's category that stands for the classes with some full names."""

    names: Any

    def __subclasscheck__(cls, other: type) -> bool:
        return any(_full_name(base) in cls.names for base in other.__mro__)


class _LazyPattern:
    """A regular expression that imports `re` only if a warning comes."""

    def __init__(self, pattern: str, flags: int):
        self.pattern = pattern
        self.flags = flags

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
_NUMPY_DEFAULTS = dict(divide="warn", over="warn", under="ignore", invalid="warn")


def _read_decimal(decimal: Any) -> Any:
    """Return the thread's context as plain data, which a child can load without the module."""
    context = decimal.getcontext()
    settings = {key: getattr(context, key) for key in _DECIMAL_DEFAULTS}
    settings["traps"] = {kind.__name__ for kind, is_on in context.traps.copy().items() if is_on}
    return settings


def _write_decimal(decimal: Any, key: str, _old: object, value: Any) -> None:
    context = decimal.getcontext()
    if key == "traps":
        value = {kind: kind.__name__ in value for kind in context.traps}
    setattr(context, key, value)


def _read_numpy(numpy: Any) -> Any:
    """Return the error modes, with the handler if some mode uses it."""
    modes = numpy.geterr()
    if "call" in modes.values() or "log" in modes.values():
        modes["call"] = numpy.geterrcall()
    return modes


# The module, its settings while it is not imported, `read(module)`, `write(module, key, old, new)`.
_SURROUNDINGS: _List = [
    # Decoding the environment would take 40 µs, so this reads its raw bytes.
    ("os", {}, lambda os: getattr(os.environ, "_data", os.environ), _write_environment),
    (
        "os",
        {},
        lambda _: dict(
            folder=_working_folder(),
            umask=_read_umask(),
            locale=setlocale(LC_ALL),
            zone=(time.tzname, id(time.tzname)),  # Each `tzset` makes a new tuple.
        ),
        _write_process,
    ),
    ("warnings", _rebuild_import("_warnings").filters, _warning_filters, _write_filters),
    ("decimal", _DECIMAL_DEFAULTS, _read_decimal, _write_decimal),
    (
        "numpy",
        _NUMPY_DEFAULTS,
        _read_numpy,
        lambda numpy, key, _, new: (
            numpy.seterrcall(new) if key == "call" else numpy.seterr(**{key: new})
        ),
    ),
    (
        "torch",
        dict(dtype="torch.float32", grad=True),
        lambda torch: dict(dtype=str(torch.get_default_dtype()), grad=torch.is_grad_enabled()),
        lambda torch, key, _, new: (
            torch.set_grad_enabled(new)
            if key == "grad"
            else torch.set_default_dtype(getattr(torch, new.removeprefix("torch.")))
        ),
    ),
]


def _read_surroundings() -> _List:
    """Return a reading for each row of `_SURROUNDINGS`. This imports nothing."""
    readings = []
    for name, defaults, read, _ in _SURROUNDINGS:
        try:
            readings.append(read(_modules[name]) if name in _modules else defaults)
        except AttributeError:  # Its import is under way.
            readings.append(defaults)
    return readings


def _as_dicts(readings: _List) -> _List:
    """Return copies of readings, which any child can load without an import."""
    return [
        *map(dict, readings[:2]),
        {"filters": tuple(starmap(_filter_text, readings[2]))},
        *readings[3:],
    ]


def _change_surroundings(old: _List, new: _List) -> None:
    """Write the settings that differ between two lists of dicts, and leave all others alone."""
    for (name, _, _, write), before, after in zip(_SURROUNDINGS, old, new):
        for key in before | after:
            if before.get(key) != after.get(key):
                write(_rebuild_import(name), key, before.get(key), after.get(key))


def _follow_surroundings(new: _List) -> Any:
    """Apply what the parent has changed, and return its earlier surroundings."""
    global _first_folder, _surroundings
    if not (old := _surroundings):
        old = _as_dicts(_read_surroundings())
        _first_folder = _working_folder()
        # Our locale and our filters stay as they are if `env_update` has set them.
        if any(name.startswith(("LC_", "LANG")) for name in _pinned):
            old[1]["locale"] = new[1]["locale"]
        if "PYTHONWARNINGS" in _pinned:
            old[2] = new[2]
    _change_surroundings(old, new)
    _surroundings = new
    return old


# ---- Random numbers
#
# For a named generator, the parent draws one seed for each request or map, and the child reseeds
# its counterpart from that and the item's position. For any other, the child compares the state
# before and after a task. If the task has drawn, the child claims that state from the parent, and a
# second claim fails.


def _seed_legacy(generator: Any, key: int) -> None:
    """Seed a `RandomState` with all the bits of a key, whatever its bit generator."""
    try:
        generator.seed(list(memoryview(key.to_bytes(24)).cast("I")))
    except TypeError:  # That works only for a Mersenne Twister.
        name = generator.get_state(legacy=False)["bit_generator"]
        generator.set_state(_rebuild_constant("numpy.random", name)(key).state)


# For each kind, by its package and name: draw two numbers, seed with an integer, get the state.
_GENERATOR_KINDS: _Dict = {
    "random.SystemRandom": None,
    "random.Random": (
        lambda rng: [rng.random(), rng.random()],  # A subclass may have only this method.
        lambda rng, key: rng.seed(key),
        lambda rng: (rng.getstate(), [each for each in vars(rng).values() if _is_plain(each)]),
    ),
    "numpy.RandomState": (
        lambda rng: rng.random(2),
        _seed_legacy,
        lambda rng: rng.get_state(legacy=False),
    ),
    "numpy.Generator": (
        lambda rng: rng.random(2),
        lambda rng, key: rng.bit_generator.__init__(key),  # This renews `spawn` too.
        lambda rng: _state_of(rng.bit_generator),
    ),
    "numpy.BitGenerator": (
        lambda bits: bits.random_raw(2),
        lambda bits, key: bits.__init__(key),
        lambda bits: (bits.state, getattr(bits.seed_seq, "n_children_spawned", 0)),
    ),
    "numpy.SeedSequence": (
        lambda sequence: sequence.spawn(1)[0].generate_state(2, "u8"),
        lambda sequence, key: sequence.__init__(sequence.entropy, spawn_key=[key]),
        lambda sequence: sequence.state,
    ),
    "torch.Generator": (
        lambda rng: _modules["torch"].randint(maxsize, [2], generator=rng, device=rng.device),
        lambda rng, key: rng.manual_seed(key % maxsize),
        lambda rng: bytes(rng.get_state().numpy()),
    ),
}


def _generator_kind(kind: type) -> Any:
    """Return the row of `_GENERATOR_KINDS` for a class, or None if it is no generator."""
    for name in map(_short_name, kind.__mro__[:-1]):
        if name in _GENERATOR_KINDS:
            return _GENERATOR_KINDS[name]


def _global_generators() -> _Dict:
    """Return, by id, those that have been imported, each with the name of its module."""
    found = {}
    for name in "random", "numpy.random":
        if method := getattr(_loaded(name), "triangular", None):  # Nobody patches this one.
            found[id(method.__self__)] = method.__self__, name
    return found


def _generator_in(value: Any) -> Any:
    """Return the random generator that `value` is, or is a method of. Else return None."""
    legacy = _globals_of("numpy.random")
    for name in "seed", "sample", "ranf":  # These are no methods, but use the global generator.
        if legacy.get(name, legacy) is value:
            value = legacy["rand"]
    if type(value) in (MethodType, BuiltinFunctionType):
        value = value.__self__
    return value if _generator_kind(type(value)) else None


def _state_of(generator: Any) -> bytes:
    return pickle.dumps(_generator_kind(type(generator))[2](generator))


def _draw_seed(generator: Any) -> int:
    return int.from_bytes(struct.pack("dd", *_generator_kind(type(generator))[0](generator)))


def _reduce_generator(pickler: Pickler, generator: Any) -> Any:
    """Note a generator for `_Follower`, and leave it to `pickle` unless it is a global one."""
    if home := _global_generators().get(id(generator)):  # Copies would repeat its numbers.
        pickler._meet(generator)
        return getattr, (_Step(_rebuild_constant, home[1], "random"), "__self__")
    where = pickler._trail[-1] if pickler._trail else "the arguments"
    noted = pickler._sent.generators
    if pickler._trail:  # Whether the code names it is worked out for this very object.
        pickler._sent.met[id(generator)] = None
    noted.setdefault(id(generator), (generator, f"the {_full_name(type(generator))} in {where}"))
    for part in get_referents(generator):  # Its bit generator is no copy in its own right.
        if _generator_kind(type(part)):
            noted[id(part)] = part, ""
    return NotImplemented


_REDUCERS.update(dict.fromkeys(filter(_GENERATOR_KINDS.get, _GENERATOR_KINDS), _reduce_generator))
# Recent generators of which children have exact copies, by id, since they take no weak reference.
# Each has a serial, and the states from which a task has drawn.
_copied: _Dict = {}


def _ticket(generator: object, label: str) -> Any:
    """Return the arguments with which a child calls `_claim`."""
    _, serial, _ = _copied.setdefault(id(generator), (generator, _next_number(), {}))
    if len(_copied) > 8192:
        for key in list(_copied)[:4096]:
            _copied.pop(key, None)
    return id(generator), serial, label


def _claim(key: int, serial: int, label: str, state: bytes) -> None:
    """Note that a task has drawn from a copy in this state, or raise if another has too."""
    _, known, spent = _copied.get(key, (None, None, {}))
    if known == serial and spent.setdefault(hash(state), mine := object()) is not mine:
        raise RuntimeError(
            f"two tasks drew the same numbers from their copies of {label}. Give each task a "
            "generator of its own, as from `rng.spawn(n)`; or if they are to draw the same "
            "numbers, draw from `copy.deepcopy(rng)` in the task"
        )


class _Dice:
    """In a child: the generators that came with one pickle."""

    def __init__(self, streams: Any = (), copies: Any = (), may_seed: bool = False):
        self.streams = streams  # The named ones, each with a seed, and whether the code seeds it.
        self.may_seed = may_seed  # The code calls a seeding method of who knows what.
        self.copies: _Dict = {}  # By id: a generator, its ticket, its first state and its last.
        for generator, ticket in copies:
            self.add_copy(generator, ticket)

    def add_copy(self, generator: object, ticket: object) -> None:
        """Note the state in which an exact copy has come, to see later whether a task has drawn."""
        state = _state_of(generator)
        self.copies[id(generator)] = [generator, ticket, state, state]

    def deal(self, position: int) -> None:
        """Before a task: give it its streams."""
        for value, seed, is_seeded in self.streams:
            generator = _generator_in(value)
            if generator is not None and id(generator) not in _own_generators:
                _generator_kind(type(generator))[1](generator, seed + position)
                _kept_dice.copies.pop(id(generator), None)
                if is_seeded:
                    _own_generators[id(generator)] = generator

    def check(self, may_seed: bool) -> None:
        """After a task: raise if it has drawn from a copy that another task has drawn from."""
        for key, entry in self.copies.copy().items():
            generator, ticket, first, last = entry
            entry[3] = _state_of(generator)
            if entry[3] != last:
                if not may_seed:  # Or else the same numbers may be just what it wants.
                    _call_parent(_claim, *ticket, first)
                self.copies.pop(key, None)  # From here on, its numbers are ours alone.

    def call_noting_seeds(self, func: _Func) -> None:
        """Call an initializer or a factory, and note the global generators that a library seeds."""
        before = {key: _state_of(each) for key, (each, _) in _global_generators().items()}
        modules = len(_modules)
        named = [id(stream[0]) for stream in self.streams]
        func()
        if self.may_seed or len(_modules) == modules:  # What an import seeds does not count.
            for key, (generator, _) in _global_generators().items():
                if key not in named and _state_of(generator) != before.get(key):
                    _own_generators[key] = generator


_kept_dice = _Dice()  # In a child: the copies of generators that stay here.


def _fill_dice(*args: Any) -> None:
    """Tell the message that is being loaded which generators it has brought."""
    _loading.message.dice = _Dice(*args)


# ---- Describing a value
#
# A number, a string or a tuple of those describes itself, and `...` stands for a name or key that
# is missing. All else is a `_Node`. Both sides describe in the same way, and neither calls a method
# of the user's.

# Above a MiB, data is "large": it is compared in full only now and then.
_MOST_NODES, _DEEPEST = 50_000, 80  # Beyond these, only the types of objects are compared.
_LRU_CACHE: Any = type(cache(int))
_REFERENCES = Connection, SharedArrays, SharedReadWriteLock, _SharedLockSide
_STANDARD_CONTAINERS = {*_CONTAINERS, deque}
_PLAIN = set(
    (
        "object tuple list set frozenset dict deque defaultdict OrderedDict Counter ChainMap "
        "UserDict UserList SimpleNamespace Namespace"
    ).split()
)
_CODE_TYPES = (
    FunctionType,
    MethodType,
    _LRU_CACHE,
    property,
    classmethod,
    staticmethod,
    partial,
    partialmethod,
    cached_property,
)
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_PICKLING_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
_GAP = (_MISSING,)
_ALWAYS_MISSING = repeat(_MISSING)


def _marshalled(data: Any) -> bytes:
    """Return bytes that are equal for equal data. Later formats show which parts are one object."""
    return marshal.dumps(data, 2)


def _hash(data: Any) -> Any:
    return _rebuild_import("hashlib").sha256(data).digest()


def _measure(value: Any, step: int = 1) -> Any:
    """Return what tells of a change in an array or the like. It reads every `step`th item.

    For a reference, such as a shared array, that is a text which says where it points.
    """
    kind = type(value)
    with _ignoring_errors:  # It may be a sparse tensor, say.
        if _generator_kind(kind):
            return _state_of(value)
        if issubclass(kind, _REFERENCES):
            return f"{_PROCESS_TOKEN} {id(value)}"
        if hasattr(kind, "shape"):
            return _measure_array(value, step, f"{value.shape} {value.dtype}")
        return len(value), _hash(
            value[::step].encode("utf-8", "replace") if kind is str else value[::step]
        )


def _measure_array(array: Any, step: int, layout: str) -> object:
    """Measure an array or a tensor: by where it points if it is shared, and else by its data."""
    import numpy

    if not isinstance(array, numpy.ndarray):
        if array.is_cpu and array.is_shared():
            return f"{_PROCESS_TOKEN} {array.data_ptr()} {layout}"
        values = array.detach().flatten()[::step].cpu().contiguous()
        # As bytes, since numpy lacks some of torch's types.
        return layout, array.requires_grad, _hash(values.view(_modules["torch"].uint8).numpy())
    if type(array) is numpy.memmap and array.filename and array.mode != "c":
        start = _address(array) - _address(numpy.frombuffer(array._mmap, "u1"))  # type: ignore[attr-defined]
        return repr((array.filename, array.offset, start, array.mode, layout, array.flat[:8]))
    if _segment_of(array := numpy.asarray(array)):
        return f"{_PROCESS_TOKEN} {_address(array)} {array.strides} {layout}"
    values = array.flat[::step] if step > 1 else array
    _check_fits_memory(values.nbytes)
    if array.dtype.hasobject:
        return layout, [each for each in values.flat if type(each) in _ATOMS]
    return layout, values.tobytes() if values.nbytes < 65536 else _hash(_raw_bytes(values))


@lru_cache(maxsize=4096)
def _code_digest(code: CodeType) -> Any:
    """A change of the file's name or of the lines' numbers makes no other code."""
    # `marshal` refuses a slice. But a set's text differs between processes.
    forms: _Dict = {CodeType: _code_digest, frozenset: _marshalled}
    constants = [forms.get(type(each), ascii)(each) for each in code.co_consts]
    return _hash(_marshalled((code.co_code, code.co_names, code.co_varnames, constants)))


class _Glance:
    """Tells in microseconds whether some small values are still as they were.

    Whoever is about to read an object notes it here first, so that no other thread's change is
    missed. Later, all that those objects hold is compared by identity, in C.
    """

    def __init__(self) -> None:
        self._names: _List = [({}, "", _MISSING)]  # Each a dict, a name in it, and its value.
        self._holders: _Dict = {}  # By id: an object and its referents.
        self._views: _Dict = {}  # By id: a dict's keys.
        self.measures: _List = []  # Each a function, its argument, and what it has returned.

    def note_name(self, variables: Any, name: str) -> Any:
        """Return a name's value in a dict, or _MISSING, and watch for its rebinding."""
        value = variables.get(name, _MISSING)
        self._names.append((variables, name, value))
        return value

    def note_contents(self, obj: Any) -> _List:
        """Return all that an object holds directly, and watch for any change in that."""
        if _is_a(obj, dict):  # Its referents may leave out its keys.
            self._views.setdefault(id(obj), list(dict.keys(obj)))
        # The gap shows a move from the end of one container to the start of the next.
        return self._holders.setdefault(id(obj), (obj, get_referents(obj, _GAP)))[1]  # type: ignore[no-any-return]

    def add(self, other: _Glance) -> None:
        """Watch all that another glance does, too."""
        self._names += other._names
        self._holders |= other._holders
        self._views |= other._views
        self.measures += other.measures

    def finish(self) -> Self:
        """Lay out what has been noted as flat lists, for `is_same`. Nothing is noted after this."""
        self._dicts, self._keys, self._expected = map(list, zip(*self._names))
        self._objects: _List = []
        for obj, referents in self._holders.values():
            self._objects += obj, _GAP
            self._expected += referents
        for keys in self._views.values():
            self._expected += keys
        return self

    def is_same(self) -> bool:
        """Tell whether all is as it was noted. This runs none of the user's code."""
        now = [
            *map(dict.get, self._dicts, self._keys, _ALWAYS_MISSING),
            *get_referents(*self._objects),
        ]
        for key in self._views:
            now += dict.keys(self._holders[key][0])
        for measure, obj, earlier in self.measures:
            if measure(obj) != earlier:
                return False
        return len(now) == len(self._expected) and all(map(is_, now, self._expected))


class _Traits:
    """What we need to know of a class in order to look at its instances."""

    def __init__(self, own: _OwnModules, kind: type):
        members: Any = dict(ChainMap(*map(_class_dict, kind.__mro__[:-1])))
        self.members = members
        if "assert_called_with" in members:
            raise PicklingError(f"it is or holds a mock, and {_MOCK_ADVICE}")
        users = list(filter(own.has_class, kind.__mro__))
        # The first base that is a library's and has state. For most classes, it is `object`.
        self.library: Any = next(
            base for base in kind.__mro__ if base not in users and vars(base).keys() & _CONSTRUCTORS
        )
        self.base = _native_base(kind)
        self.is_plain = {self.library.__name__, self.base.__name__} <= _PLAIN and kind in (
            self.library,
            *users,
        )
        self.is_array = _is_kind(kind, "numpy", "ndarray") or _is_kind(kind, "torch", "Tensor")
        is_bytes = (
            self.base.__name__ in ("str", "bytes", "bytearray", "array") and kind is self.base
        )
        self.is_measured = (
            self.is_array or is_bytes or issubclass(kind, _REFERENCES) or _generator_kind(kind)
        )
        self.is_code = issubclass(kind, _CODE_TYPES)
        self.has_hooks = FunctionType in map(type, map(members.get, _PICKLING_HOOKS))
        self.slots = [each for each in members.values() if type(each) is MemberDescriptorType]
        self.settable = set()  # The attributes behind properties' setters.
        for each in members.values():
            if users and type(each) is property and type(each.fset) is FunctionType:
                self.settable |= {
                    chain[2] for chain, _ in _scan(each.fset.__code__).changes if chain[2:]
                }
        is_foreign = not (self.is_code or self.is_plain)
        self.flags = dict(  # For their nodes, which explain them.
            base=self.base if self.base in _STANDARD_CONTAINERS else object,
            owners=list(map(_full_name, users)),
            is_foreign=is_foreign,
            is_frozen=self.is_code or (self.is_plain and bool(members.get("__hash__"))),
            is_deep=is_foreign and type(members.get("__setattr__")) is FunctionType,
            is_connection=is_foreign and "close" in members and "gi_code" not in members,
        )

    def is_private(self, name: Any) -> bool:
        """What a descriptor has stored under its own name, such as a cache, is private too."""
        kind = type(self.members.get(name))
        is_stored = (
            hasattr(kind, "__get__") and not hasattr(kind, "__set__") and kind is not FunctionType
        )
        return (name[:1] == "_" != name[-2:-1] or is_stored) and name not in self.settable

    def text_of(self, obj: Any) -> str:
        """Return what stands for a simple value, such as a path or a C function, or else ""."""
        library = self.library
        if _is_kind(type(obj), "enum", "Enum") or _is_kind(library, "logging", "Logger"):
            return f"{type(obj).__name__} {obj.name}"
        if self.is_plain or self.is_measured or self.is_code or "__next__" in self.members:
            return ""
        is_native = library.__flags__ & _IMMUTABLE_TYPE
        if is_native and self.members.keys() >= {"__call__", "__name__"}:
            return f"{library} {obj.__name__}"
        is_known = is_native or _top_package(library.__module__) in stdlib_module_names
        is_value = library.__hash__ not in (None, object.__hash__) or not get_referents(obj)
        text = library.__repr__(obj) if is_known and is_value else ""
        # An address says nothing, and nor does an integer's subclass that holds an id or a hash.
        is_id = " at 0x" in text or (library is int and int.__abs__(obj) > _LOWEST_ID)
        return "" if is_id else text


class _Node:
    """Describes one object. A "leaf" has no parts, and is compared by its digest."""

    value: Any = _MISSING  # The object. The parent drops it.
    # serial: Its id in the parent.
    # parts: The descriptions of what it holds, by key, attribute or index.
    # cls: The description of its class, unless only a pickle can make another.
    # home: A module and a name in it that lead to it.
    # facts: For a library's object: what went into its digest. It is not sent.
    # ticket: For a random generator that is an exact copy.
    serial = parts = cls = home = facts = ticket = _NOT_YET
    # is_whole: It is to be a leaf, once its parts have gone into its digest.
    # is_frozen: It is never written into.
    # is_new: The parent has put it there since its first look.
    # is_foreign: It is a library's object.
    # is_deep: Its class defines `__setattr__`, so all that it holds counts.
    # is_connection: It is a library's, and can be closed.
    # is_reference: It is a shared array or the like.
    is_whole = is_frozen = is_new = is_foreign = is_deep = is_connection = is_reference = False
    base: Any = object  # How it holds them: as a dict, in attributes, or else in a row.
    private: Any = ()  # The keys that only go along with a change of the others.
    digest = b""  # Is the same for equal values in all processes.
    owners: Any = ()  # The names of its classes.
    arrays: Any = frozenset()  # The ids of the arrays in a leaf.
    text = ""  # What a leaf begins with.
    written: Any = ()  # For a twin: the keys that we have written.
    skipped: Any = {}  # And those that we have left as ours, with what the parent had there.

    def __init__(self, value: object, label: str):
        self.value = value
        self.label = label  # Only objects with the same label are paired.

    def seal(self) -> None:
        """Make a leaf's digest: of its arrays, and of its public attributes and plain data."""
        facts: _Dict = {}  # By the keys that lead to each.
        seen = set()
        todo: _List = [(self, (), 1)]  # With 0 a part does not count, and with 2 all in it does.
        for part, path, counts in todo:
            if not _is_node(part):
                facts[path] = part if counts else None
            elif part.arrays and not part.parts:
                self.arrays |= part.arrays
                facts[part.digest] = True
            elif (part, counts) not in seen:
                seen.add((part, counts))
                facts[path] = (part.label, not part.parts and part.digest) if counts else None
                if counts == 1:
                    counts = 2 if part.is_deep else part is self or not part.is_foreign
                for key, each in (part.parts or {}).items():
                    todo.append(
                        (each, (*path, key), counts * (counts == 2 or key not in part.private))
                    )
        known = {fact for fact in facts.items() if fact[1] is not None or not self.is_foreign}
        self.digest = _hash(_marshalled(known))
        self.text = ascii([*facts.values()][:30])
        self.facts = self.is_foreign and set(map(hash, known))


def _is_node(part: object) -> bool:
    """Tell a node from a description that is the value itself."""
    return type(part) is _Node


class _Look:
    """One look at a value. It notes all that it reads in a glance, and keeps that alive."""

    is_heavy = False  # It has met what must not be kept alive: large data, or a connection.
    is_exact = True  # The glance would notice any change.
    earlier: Any = {}  # The `large` of the last look at the same place.

    def __init__(self, own: _OwnModules, is_brief: bool = False):
        self._own = own
        self.glance = _Glance()
        self.is_brief = is_brief  # It is only for the glance and the leads, and needs no digests.
        self._traits: _Func = cache(partial(_Traits, own))
        self.met: _Dict = {}  # These are all by id.
        self.leads: _Dict = {}  # The functions, classes and modules, by their code too.
        self.generators: _Dict = {}  # The random ones that have a name or are global.
        self.large: _Dict = {}  # A sample and a full digest.
        self._size = self._bytes = 0  # About what `marshal` would give so far, and arrays' bytes.

    def describe(self, value: object) -> _List:
        """Return the description of a variable's value, and then the other nodes in that."""
        todo = [self.add(value, is_named=True)]
        nodes: _Dict = {}
        for node in todo:
            if _is_node(node) and node not in nodes:
                nodes[node] = None
                if node.is_whole:
                    node.seal()
                else:
                    todo += node.cls, *(node.parts or {}).values()
        for node in nodes:
            if node.is_whole:
                node.parts = node.cls = None
            node.home = self._own.name_of(node.value)
        return [todo[0], list(nodes)]

    def add(self, value: Any, depth: int = 0, is_named: bool = False) -> Any:
        """Return the description of a value, in which the leaves have yet to be sealed."""
        kind = type(value)
        self._size += 5
        if kind in _SCALARS or value is _MISSING:
            return ... if value is _MISSING else value
        if kind in (str, bytes, tuple) and len(value) <= _MIB and _is_plain(value):
            self._size += len(value)
            return value
        if id(value) in self.met:
            return self.met[id(value)]
        node = self.met[id(value)] = _Node(value, _full_name(kind))
        generator = _generator_in(value)
        if generator and (is_named or id(generator) in _global_generators()):
            self.generators[id(value)] = value  # Each task seeds it, so its state is no news.
            node.label += getattr(value, "__name__", "")
        elif name := self._name_of(value):
            node.label = name
            node.is_frozen = True
        elif depth > _DEEPEST:
            self.is_exact = False
        elif kind.__module__ != __name__ or issubclass(kind, _REFERENCES):
            self._fill(node, value, self._traits(kind), depth + 1)
        return node

    def _name_of(self, obj: Any) -> Any:
        """Return what stands for a module, a class, a library's function or a simple value."""
        lead = obj if _is_a(obj, (type, ModuleType, FunctionType)) else type(obj)
        # `%autoreload` gives a function other code in place, which may read other things.
        self.leads[id(lead), type(lead) is FunctionType and lead.__code__] = lead
        if _is_a(obj, ModuleType):
            return f"module {_holder_in(obj, '').get('__name__')}"
        if _is_a(obj, type):  # A script may have many classes of one name.
            return f"{_full_name(obj)} {_importable(obj.__module__) or _token_of(obj)}"
        if _is_a(obj, (FunctionType, _LRU_CACHE)):
            return (
                (self.is_brief or not self._own.has_class(obj))
                and _findable(obj)
                and _full_name(obj)
            )
        return self._traits(lead).text_of(obj)

    def _fill(self, node: _Node, value: Any, traits: _Traits, depth: int) -> None:
        """Give a node its parts or its digest. A large value is read again only if it must be."""
        vars(node).update(traits.flags)
        size = self._size
        sample = self._sample_of(node, value, traits)
        if (earlier := self.earlier.get(id(value))) and earlier[0] == sample:
            node.digest = earlier[1].digest
        elif traits.is_measured:
            self.glance.measures.append((_measure, value, measure := _measure(value)))
            node.digest = _hash(_marshalled(measure))
            node.is_reference = type(measure) is str
        elif (
            sample
            and sample[0] > 4096
            and not self.is_brief
            and (digest := _digest_of_large(value))
        ):
            node.digest = digest
        else:
            self._fill_parts(node, value, traits, depth)
            if sample := self._size - size > _MIB and sample:
                node.is_whole = True
                self._size = size
        if sample:
            self.large[id(value)] = sample, node
        self.is_heavy = self.is_heavy or sample or node.is_connection

    def _sample_of(self, node: _Node, value: Any, traits: _Traits) -> Any:
        """Return what a container or large data is compared by between its full comparisons."""
        if node.base is not object:  # Its first items tell it from its successor.
            return node.base.__len__(value), *map(
                id,
                islice(dict.values(value) if node.base is dict else node.base.__iter__(value), 32),
            )
        if traits.is_array:
            node.arrays = {id(value)}
            count = _rebuild_import("math").prod(value.shape)
        else:
            count = len(value) if type(value) in (str, bytes, bytearray) else 0
        self._bytes += count and count * getattr(value, "itemsize", 1)
        sample = count and self._bytes > _MIB and _measure(value, count // 256 | 1)
        return type(sample) is tuple and sample  # A reference needs none.

    def _fill_parts(self, node: _Node, value: Any, traits: _Traits, depth: int) -> None:
        """Describe an object's attributes and items, and note whether a child can write into it."""
        kind = type(value)
        parts = self.attributes_of(value)
        node.private = set(filter(traits.is_private, parts))
        node.is_whole = node.is_foreign
        if node.base is not object:
            items = _items_of(value, node.base)
            parts.pop("default_factory", None)
            if node.base is deque:  # One with another bound could not take its items.
                node.label += str(value.maxlen)
            # Only keys and members that are simple can be found again in another process.
            node.is_whole |= bool(parts) or not all(
                map(
                    _is_key,
                    list(node.base.__iter__(value)) if node.base in (dict, set, frozenset) else (),
                )
            )
            parts |= items
        elif node.is_foreign and traits.base is not object:  # It is written in C.
            # It may hold arrays. But what running code or a thread holds is no part of a value.
            is_running = "gi_code" in traits.members or traits.base in (FrameType, threading.local)
            parts["_held"] = is_running or self.glance.note_contents(value)
            # The collector sees no arrays in C memory, like a fitted tree's. A Cython class shows
            # them as its state, where other extensions would serialise all that they have.
            if "cython" in type(hook := traits.members.get("__getstate__")).__name__:
                parts["_held"] = _attempt(hook, value)[0]
            node.private.add("_held")
            self.is_exact = False
        if kind is FunctionType:
            node.label = f"{_full_name(value)} {self.is_brief or _code_digest(value.__code__)}"
        # Can a child make one like it, and set its parts?
        is_simple = node.base is object and not (traits.has_hooks or node.is_frozen)
        if is_simple or kind in (list, set, dict) or node.base is tuple:
            node.cls = self.add(kind)
        self.is_exact &= not traits.has_hooks
        if node.is_foreign and len(self.met) > _MOST_NODES:
            parts = {}
        node.parts = {
            key: self.add(each, depth, kind is FunctionType) for key, each in parts.items()
        }
        if node.base in (set, frozenset):  # Their order differs between processes.
            node.parts = dict(enumerate(sorted(map(_text_of, node.parts.values()), key=ascii)))

    def attributes_of(self, obj: Any) -> _Dict:
        """Note and return an object's attributes, past all hooks. A function's have its closure."""
        traits = self._traits(type(obj))
        note = self.glance.note_contents
        parts = {}
        with _Ignoring(KeyError, TypeError):
            if type(traits.members["__dict__"]) is not property:
                variables = traits.members["__dict__"].__get__(obj)  # This may make it.
                note(variables)
                parts = dict.copy(variables)
        if type(obj) is _LRU_CACHE:  # Its cache is each process's own.
            self.is_exact = False
        else:
            note(obj)
        for slot in traits.slots:
            with _Ignoring(AttributeError):
                parts[slot.__name__] = slot.__get__(obj)
        parts.pop("fset", None)  # Only code that assigns would call it.
        parts = {
            key: parts[key]
            for key in parts
            if type(key) is str
            and (key[:2] != "__" or key in ("__func__", "__self__", "__wrapped__"))
        }
        if type(obj) is FunctionType:
            for holder in *(obj.__closure__ or ()), obj.__kwdefaults__:
                note(holder)
            parts |= {f"<{name}>": each for name, each in _locals_of(obj).items()}
            if not (self.is_brief or self._own.is_users(obj.__globals__)):  # The rest is its state.
                return {key: each for key, each in parts.items() if callable(each)}
        return parts


def _is_key(key: object) -> bool:
    return type(key) is not frozenset and _is_plain(key)


def _items_of(container: Any, base: Any) -> Any:
    """Return what a container holds: by key if those are simple, and else by index."""
    if base is not dict:
        return dict(enumerate(list(base.__iter__(container))))
    items = list(dict.items(container))  # In one step, since other threads may change it.
    return dict(
        items if all(_is_key(key) for key, _ in items) else enumerate(itertools.chain(*items))
    )


def _text_of(part: Any) -> Any:
    return part.text or part.label if _is_node(part) else part


def _digest_of_large(container: Any) -> Any:
    """Return the digest of a large container of built-in data. This is only a short cut."""
    with _Ignoring(ValueError):
        if (
            set(map(type, get_referents(container))) <= _ATOMS | _CONTAINERS
            and len(data := _marshalled(container)) > _MIB
        ):
            return _hash(data)


# ---- What code names


class _OwnModules:
    """Tells which modules are the user's, and finds an object's name in one, until an import."""

    def __init__(self, package: str, *_state_of_imports: object):
        self._package = package  # It is the user's even if it is installed.
        self.namespaces: _Dict = {}  # The globals of those that a child imports, by id.
        self._places: _Dict = {}  # The first place of each value, by its id.
        # A module moves to the end of this when its import is over, so an object's maker is first.
        for name, module in _modules.copy().items():
            variables = vars(module) if type(module) is ModuleType else {}
            is_source = str(variables.get("__file__")).endswith((".py", ".pyc"))
            is_loading = getattr(variables.get("__spec__"), "_initializing", False)
            is_whole = is_source and not is_loading and variables.get("__name__") == name
            if is_whole and self.is_users(variables) and _importable(name):
                self.namespaces[id(variables)] = variables
                for key, value in variables.copy().items():
                    self._places.setdefault(id(value), (variables, key))

    def is_users(self, variables: Any) -> bool:
        """Tell whether these are the globals of the user's code: a module's or a script's."""
        is_ours = _top_package(variables.get("__name__")) == self._package
        return "_BYTECODE" not in variables and (is_ours or not _is_library(variables))

    def has_class(self, cls: Any) -> bool:
        return self.is_users(_variables_of(cls))

    def name_of(self, value: object, name: str = "") -> Any:
        """Return a module and a name in it that hold `value`. `name` may have been bound lately."""
        places = [self._places.get(id(value), ({}, ""))]
        if name:
            places += zip(self.namespaces.values(), repeat(name))
        for variables, key in places:
            if key in variables and variables.get(key) is value and key not in _MACHINERY:
                return variables["__name__"], key


_cached_own_modules = lru_cache(maxsize=4)(_OwnModules)


def _own_modules(package: str) -> _OwnModules:
    """Return the user's modules as they are now. They are listed again only after an import."""
    newest = None
    with _Ignoring(RuntimeError):  # Another thread is importing.
        newest = next(reversed(_modules.values()))
    return _cached_own_modules(
        package, len(_modules), newest if type(newest) is ModuleType else id(newest)
    )


def _callers_package() -> str:
    """Return the top package of the code that has called into this file."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    package = _top_package(
        getattr(frame.f_globals.get("__spec__"), "name", None) or frame.f_globals.get("__name__")
    )
    return "" if package in stdlib_module_names else package


def _entries_in(holder: Any) -> Any:
    return holder if type(holder) is dict else _class_dict(holder)


def _resolve(func: Any, chain: Any) -> _Tuple:
    """Follow a chain through modules and classes. Return its places, its value, and the rest."""
    origin, name, *steps = chain
    places = []
    value = None
    if origin == "global":
        places.append((func.__globals__, name))
        value = func.__globals__.get(name, _MISSING)
    elif origin == "local":
        value = _locals_of(func).get(name)
    elif type(origin) is int:  # It is an import, and this is its level.
        package = str(func.__globals__.get("__package__")).rsplit(".", origin - 1)[0]
        value = _loaded(f"{package}.{name}".strip(".") if origin else name)
    while steps and type(steps[0]) is str and (holder := _holder_in(value, steps[0])) is not None:
        places.append((holder, steps[0]))
        value = _entries_in(holder).get(steps.pop(0), _MISSING)
    return places, value, steps


def _dice_for_fork(*call: Any) -> Any:
    """Return the arguments of a `_Dice` for a call that is not pickled."""
    own = _own_modules("")
    named: _Dict = {}
    look = _Look(own, is_brief=True)
    look.add(call)
    done: _Set = set()
    while leads := [look.leads[key] for key in look.leads.keys() - done]:
        done.update(look.leads)
        for obj in leads:
            if _is_a(obj, ModuleType) or not own.has_class(obj):
                continue
            values = list(vars(obj).values())
            if type(obj) is FunctionType:
                values = [_resolve(obj, chain)[1] for chain in _scan(obj.__code__).reads]
            named |= {id(each): each for each in map(_generator_in, values) if each}
            look.add(values)
    copies = [
        (node.value, _ticket(node.value, "a generator"))
        for key, node in look.met.items()
        if key not in named and _generator_kind(type(node.value))
    ]
    return [(each, _draw_seed(each), False) for each in named.values()], copies


# ---- The parent's side

_UNREAD = "unread"  # The mark of a place that the code assigns, and never reads.
_BORROWED = "borrowed"  # That of a script's global which stays in a worker since a task assigns it.


class _Variable:
    """One place, as it was when we last looked. A change replaces it."""

    def __init__(self, look: _Look, address: Any, holder: Any, name: str, old: Any):
        self.place = holder, name
        self.label = f"{address[1]}.{name}"
        look.glance.note_name(_entries_in(holder), "__spec__")  # A reload makes a new one.
        value = look.glance.note_name(_entries_in(holder), name)
        try:
            root, nodes = look.describe(value)
        except PicklingError as error:
            raise PicklingError(f"a task cannot read {self.label}: {error}") from None
        self.glance = not look.is_heavy and look.glance.finish()
        self.is_restless = bool(old) or look.is_heavy  # So it has a check of its own.
        self.large = look.large
        self.generators = look.generators
        if _is_a(value, ModuleType):  # Only what the code names in it counts.
            look.leads.clear()
        self.leads: _Dict = (old.leads if look.earlier else {}) | look.leads
        self.has_arrays = any(node.arrays for node in nodes)
        # These are by serial.
        self.objects: _Dict = {}
        self.versions: _Dict = {}  # Two names may lead to one object.
        self.first_versions: _Dict = old.first_versions if old else self.versions
        self.facts: _Dict = {}  # Those of each library's object, or else a digest in a set.
        self.changed: _Dict = {}  # The digests of the leaves that differ from the first look's.
        self.members: _Dict = {}  # The attributes of each instance that an argument may be.
        for node in nodes:
            node.serial = id(node.value)
        for node in nodes:
            self._take_in(node)
        self.entry = address, name, pickle.dumps(root, 5)
        self.serial: int = old.serial if old and old.entry == self.entry else _next_number()
        self.root = id(value) if nodes else 0
        # While this stays, the code that it leads to and the marks on it stay too.
        self.shape = self.root, self.leads.keys(), self.generators.keys()

    def _take_in(self, node: _Node) -> None:
        """Keep what is not to be sent of a node, and note its version."""
        serial = node.serial
        value = self.objects[serial] = vars(node).pop("value")
        self.facts[serial] = vars(node).pop("facts", None) or {node.digest}
        held = [(key, getattr(each, "serial", each)) for key, each in (node.parts or {}).items()]
        self.versions[serial] = node.digest or hash(_marshalled(held))
        node.is_new = serial not in self.first_versions
        if node.digest and node.digest != self.first_versions.get(serial):
            self.changed[serial] = node.digest
        if node.digest and _generator_kind(type(value)):
            node.ticket = _ticket(value, f"the random generator in {self.label}")
        if node.cls and node.base is object:
            self.members[serial] = set(node.parts)


def _rebuild_twin(serial: int, kind: Any = object) -> Any:
    """Return our counterpart of the parent's object, or a blank one if we have none."""
    twin = _twins.get(serial)
    return (
        twin.value
        if twin and kind in (object, type(twin.value))
        else _native(kind, "__new__")(kind)
    )


def _fill_twin(obj: object, state: object) -> None:
    """Give a blank object its state. A twin has had that through the settings already."""
    if id(obj) not in _paired:
        _fill_state(obj, state)


class _Reach:
    """All the places that some code reads, directly or through others, and its marks on them.

    A method is "live" once live code names it, and all other code is from the start. A method that
    is not still reads its settings, but what it changes only cancels its own reads.
    """

    def __init__(self, follower: _Follower, sent: _List, standing: _List, looking: _Func):
        self._follower, self._own, self._looking = follower, follower.own_modules(), looking
        self.variables: _Dict = {}  # By their holder's id, and name.
        self.words: _Set = set()  # All names in the code.
        # Each is an owner, some keys from there on, a change, and the id of the code that makes it.
        self.marks: _Set = set()
        self.changed: _Set = set()  # The attributes and keys that live code changes, in anything.
        # By id: each that it names, whether live code does, and the way to its twin.
        self.generators: _Dict = {}
        self.seeded: _Set = set()  # Those that it seeds. 0 stands for any that we cannot see.
        self.assigned: _Dict = {}  # The places that live code changes, with their holders.
        self._travelling = set(map(id, sent))  # These bring the script's globals themselves.
        self._live: _Set = set()  # The names in live code.
        self._dormant: _Dict = {}  # The other methods, by the name that wakes them.
        self._seen: _Set = set()  # The ids of the functions, classes and modules so far.
        self._holders: _List = []  # The classes, and the modules that are passed around.
        self._walk(sent + standing)
        if not follower.first_assigned.isdisjoint(self.variables):
            self._walk(list(follower.standing.values()))  # What the initializer made may use them.
        for place, holder in self.assigned.copy().items():
            if place not in self.variables and self._read(holder, place[1]):
                self.marks.add((*place, _UNREAD, 0))
        self._plan_checks()
        del self._follower, self._own, self._looking, self._dormant, self._todo

    def _walk(self, starts: _List) -> None:
        """Add all that these lead to. A holder's entry counts once any of the code has its name."""
        self._todo = starts
        while self._todo:
            while self._todo:
                self._add(self._todo.pop())
            for holder in self._holders:
                entries = _entries_in(holder)
                # A name that was there before has to be deleted in the child too.
                for name in {*entries, *self._follower.variables.get(id(holder), ())}:
                    is_data = name[0] != "_" and not _is_definition(entries.get(name))
                    if name in self.words or (is_data and _COMPUTED & self._live):
                        self._read(holder, name)

    def _add(self, obj: Any) -> None:
        """Add a word, a (module, name) pair, a function, a class, a module or a generator."""
        if (kind := type(obj)) is str:
            self.words.add(obj)
            self._live.add(obj)
            self._todo += self._dormant.pop(obj, ())
        elif kind is tuple:
            self._read(_globals_of(obj[0]), obj[1])
        elif id(obj) in self._seen:
            pass
        elif kind is FunctionType:
            if self._own.is_users(obj.__globals__):
                self._add_function(obj, _scan(obj.__code__))
        elif issubclass(kind, type):
            self._add_class(obj)
        elif id(variables := _holder_in(obj, "")) in self._own.namespaces:
            self._seen.add(id(obj))
            self._holders.append(variables)
        else:
            self._name_generator(obj, [], is_live=True)

    def _add_class(self, cls: type) -> None:
        """Add the methods and the bases of a class of the user's, and search it for attributes."""
        self._seen.add(id(cls))
        if not self._own.has_class(cls):
            return
        self._todo += *cls.__bases__, type(cls)
        stays = (
            id(cls) not in self._travelling
            or id(cls) in self._follower.kept.classes
            or _findable(cls)
        )
        if stays:
            self._holders.append(cls)
        libraries = [
            base
            for base in cls.__mro__
            if not (base.__flags__ & _IMMUTABLE_TYPE or self._own.has_class(base))
        ]
        for name, value in _class_dict(cls).copy().items():
            if _is_a(value, _CODE_TYPES) and "__annotate" not in name:
                if stays and not self._read(cls, name) and type(value) is FunctionType:
                    self._todo.append(value)
                if any(name in vars(base) for base in libraries) and name not in _SETTERS:
                    self._todo.append(name)  # The library may call it.

    def _add_function(self, func: Any, scan: _Scan) -> None:
        """Add a function's reads, and if it is live its changes. If not, it waits to be woken."""
        *_, owner, name = f"<module>.{func.__code__.co_qualname}".split(".")
        gate = owner if name in _CONSTRUCTORS else name
        is_live = (
            owner[0] == "<" or gate in self._live or (gate[-2:] == "__" and name not in _SETTERS)
        )
        self.words |= scan.words
        if is_live:
            self._seen.add(id(func))
            self._todo += scan.words - self._live
            for chain, how in scan.changes:
                self._add_change(func, chain, how)
        elif func in self._dormant.setdefault(gate, []):
            return
        else:
            self._dormant[gate].append(func)
        if not scan.words.isdisjoint(("import_module", "__import__", "modules")):
            self._todo += map(_loaded, scan.words & _modules.keys())
        if "globals" in scan.globals:
            self._todo.append(_loaded(func.__module__))
        changed = () if is_live else {chain for chain, _ in scan.changes}
        for chain in scan.reads:
            if chain not in changed and chain[:-1] not in changed:
                self._add_read(func, chain, is_live)

    def _add_read(self, func: Any, chain: Any, is_live: bool) -> None:
        """Look at each place along a chain, and go on from the module or generator at its end."""
        places, value, rest = _resolve(func, chain)
        for holder, name in places:
            self._read(holder, name, id(func) not in self._travelling)
            if value is _MISSING and "__getattr__" in _entries_in(holder):
                self._read(holder, "__getattr__")
        if _is_a(value, ModuleType):
            self._todo.append(value)
        elif type(value) not in _ATOMS:
            self._name_generator(value, rest, is_live)

    def _name_generator(self, value: Any, rest: _List, is_live: bool, way: object = None) -> None:
        """If `value` is a generator, note that the code names it, and whether it seeds it."""
        if (generator := _generator_in(value)) is not None:
            entry = self.generators.setdefault(id(generator), [generator, False, None])
            entry[1:] = entry[1] or is_live, entry[2] or way
            if is_live and _SEEDERS.intersection(rest if value is generator else [value.__name__]):
                self.seeded.add(id(generator))

    def _add_change(self, func: Any, chain: Any, how: Any) -> None:
        """Put a mark on what live code changes. Marks on `self` belong to the method's class."""
        code = func.__code__
        follower = self._follower
        places, value, rest = _resolve(func, chain)
        if how == _SEEDS:
            if _generator_in(value) is None and _holder_in(value, "") is None:
                self.seeded.add(0)
            return
        is_slot = not rest and how in (_ASSIGNS, _COUNTS)  # It changes a name, and no object.
        mark = how, id(code)
        holder, name = places[-1] if places else (func, f"<{chain[1]}>")
        stays = id(func) not in self._travelling
        is_on_self = rest and chain[:2] == ("local", *code.co_varnames[:1])
        if is_on_self and code.co_name in _CONSTRUCTORS:
            return
        self.changed.update(rest)
        if is_on_self:
            self.marks.add((f"{func.__module__}.{_outer_name(code.co_qualname)}", *rest, *mark))
            return
        # A script's global that a task assigns stays in the worker. It may be a flag, so what the
        # same function fills must stay too.
        is_kept = follower.is_lasting and (is_slot or _scan(code).sets_global)
        if places and follower.follows(holder, name, stays or is_kept):
            self.assigned[id(holder), name] = holder
            if not is_slot:  # To write into an object, the code has to get it first.
                self._read(holder, name)
            if not (stays := (id(holder), name) not in follower.borrowed):
                self.marks.add((id(holder), name, _BORROWED, 0))
        # An object that the script has imported is the child's own, but the script's name is not.
        if stays or (not is_slot and self._own.name_of(value, name)):
            self.marks.add(((id(holder), name) if is_slot else (id(value), *rest)) + mark)

    def _read(self, holder: Any, name: Any, stays: bool = False) -> bool:
        """Look at a place if it is followed, and tell whether it is."""
        if (id(holder), name) not in self.variables:
            if not self._follower.follows(holder, name, stays):
                return False
            variable = self.variables[id(holder), name] = self._looking(holder, name)
            self._todo += variable.leads.values()
            for serial, value in variable.generators.items():
                self._name_generator(value, [], name in self._live, _Step(_rebuild_twin, serial))
        return True

    def _plan_checks(self) -> None:
        """Gather the variables that have never changed under one glance."""
        self.serial = _next_number()
        self.glance = _Glance()
        sized = [_modules, *map(_entries_in, self._holders)]  # A new name may be read too.
        self.glance.measures.append((_lengths, sized, _lengths(sized)))
        self.restless: _Set = set()
        self.members: _Dict = {}
        filled = {mark[0] for mark in self.marks if mark[1] == _FILLS}
        for each in self.variables.values():
            self.members |= each.members
            if each.root in filled and _is_a(each.objects.get(each.root), (list, set, deque)):
                # The child has its own.
                self.glance.note_name(_entries_in(each.place[0]), each.place[1])
            elif not each.is_restless:
                self.glance.add(each.glance)
            else:
                self.restless.add(each)
        self.glance.finish()


def _lengths(dicts: _List) -> _List:
    return list(map(len, dicts))


_serial_of = attrgetter("serial")


class _Settings(_Notice):
    """The variables of one request, with all that its child may ask for."""

    _sent: Any = WeakValueDictionary()  # By id.
    is_lenient = False  # A worker that starts late gets a large value as it is then.
    _captured: Any = set(), None  # The serials and digests of the leaves in a parcel, and that.

    def __init__(self, follower: _Follower, reach: _Reach, newer: _List, objects: _Dict):
        self._follower = follower
        self.reach = reach
        self._newer = newer  # Its restless variables, as they are now.
        self._objects = objects  # Those in the heavy ones, by serial.
        self.serial = reach.serial, *map(_serial_of, newer)
        # What has changed is pickled now, since it may change again while the task waits.
        if changed := newer and frozenset(pair for each in newer for pair in each.changed.items()):
            parcel = follower.cache.kept.get(changed, [None])[0] or self._pack(dict(changed))
            follower.cache.keep(changed, parcel)
            self._captured = changed, parcel

    def reduce_argument(self, obj: object) -> Any:
        """Have an argument that is a part of a setting too be that same object in the child.

        If the code changes it, the child's may differ from ours. Then it is left to be copied.
        """
        for each in *self._newer, self.reach:
            if id(obj) in each.members and self.reach.changed.isdisjoint(each.members[id(obj)]):
                state = object.__getstate__(obj)
                return _rebuild_twin, (id(obj), type(obj)), state, None, None, _fill_twin
        return NotImplemented

    def _pack(self, serials: _Items) -> _Parcel:
        return _Parcel(self._follower, self._find(serials))

    def _variables(self) -> _List:
        """Return all its variables, with the restless ones as they were at its call."""
        return [
            each for each in self.reach.variables.values() if each not in self.reach.restless
        ] + self._newer

    def _find(self, serials: _Items) -> _Dict:
        """Return the parent's objects that have these serials."""
        return {
            key: objects[key]
            for objects in [self._objects, *(each.objects for each in self._variables())]
            for key in objects.keys() & serials
        }

    def brief(self, briefing: _Briefing) -> _List:
        """Return a message for each stage, with the variables that are news to the child."""
        if self.serial in briefing.reaches:
            return []
        told = briefing.versions
        marks = frozenset(self.reach.marks)
        news: _Dict = {}
        if len(told) > 100_000:  # Most are of objects that are gone.
            told.clear()
        has_arrays = False
        for each in self._variables():
            # Under other marks, the child may have left a part of it out.
            versions = each.versions | dict.fromkeys([each.label, (each.label, marks)], each.serial)
            if not versions.items() <= told.items():
                news |= versions
                has_arrays |= each.has_arrays  # Others may share them, as an optimizer does.
        entries = [
            each.entry
            for each in self._variables()
            if each.label in news or (has_arrays and each.has_arrays)
        ]
        if news or len(briefing.reaches) > 64:
            briefing.reaches.clear()
        if not self.is_lenient:
            briefing.reaches.add(self.serial)
            told |= news
        self._sent[id(self)] = self
        messages = []
        for stage in _BEFORE_LOAD, _AFTER_LOAD:
            if staged := [entry for entry in entries if entry[0][0] == stage]:
                messages.append(
                    _encode(
                        _Step(_adopt_settings, id(self), self._follower.package, marks, staged),
                        _Packer(),
                        _NOTICE,
                        stage,
                    )
                )
        return messages

    @classmethod
    def fetch(cls, key: int, digests: _Dict) -> Any:
        """Return a parcel with the objects that a child wants. `digests` is by their serials."""
        if (self := cls._sent[key])._captured[0] >= digests.items():
            return self._captured[1]
        parcel = self._pack(digests)
        # The check comes after the pickling, to cover a change during that too.
        for variable in () if self.is_lenient else self._variables():
            if any(map(digests.get, variable.facts)):
                self._check_unchanged(variable, digests)
        return parcel

    def _check_unchanged(self, variable: _Variable, digests: _Dict) -> None:
        """Raise if a fetched object is no longer as it was described, at the task's call."""
        (value,) = self._find([variable.root]).values()
        for node in _Look(self._follower.own_modules()).describe(value)[1]:
            # A library's object may have filled its caches, and we draw seeds from generators.
            is_same = variable.facts.get(id(node.value), set()) <= (node.facts or {node.digest})
            if digests.get(id(node.value)) and not (is_same or _generator_in(node.value)):
                self._follower.forget_variables()
                raise RuntimeError(
                    f"{variable.label} was changed in place while a task that uses it was waiting. "
                    "Wait for the task first, or assign a new value to the name, or use as_shared()"
                )


class _ParcelPickler(_Packer):
    """Pickles the objects that a child has found to differ from its own."""

    def _reduce_values(self, array: _Array) -> Any:
        """A view of another array in the parcel stays one."""
        base: Any = array.base
        if id(base) in self._by_value and type(base) is type(array) and base.flags.forc:
            return type(array), (
                array.shape,
                array.dtype,
                base,
                _address(array) - _address(base),
                array.strides,
            )
        return super()._reduce_values(array)

    def _choose(self, kind: type) -> Any:
        """Refuse sockets and pipes, and refer to a library's own instances by their names."""
        reducer = super()._choose(kind)
        variables = _variables_of(kind)
        if reducer in (_reduce_pipe_end, _reduce_socket):
            return _refusal("two processes would mix up their messages on it")
        # A copy is to refer to a library's sentinels, since code compares those by identity.
        names = {id(value): name for name, value in variables.copy().items() if type(value) is kind}
        if reducer or not (
            names and _is_library(variables) and names.keys().isdisjoint(self._by_value)
        ):
            return reducer
        return lambda _, obj: (
            (_rebuild_constant, (kind.__module__, names[id(obj)]))
            if id(obj) in names
            else NotImplemented
        )


class _Stuck(Exception):
    """A value cannot travel. Its arguments: why, and whether it holds a lock or a connection."""


class _Parcel(_Attachable):
    """One pickle of some objects, so that they keep what they share.

    It arrives as a dict by serial, with a `_Stuck` for each that cannot travel.
    """

    def __init__(self, follower: _Follower, objects: _Dict):
        pack = partial(self._pack, follower, objects)
        if pack(objects):
            pack({key: pack(obj) or obj for key, obj in objects.items()})

    def _pack(self, follower: _Follower, by_value: _Dict, obj: object) -> Any:
        """Make `obj` the contents and return None, or else return a `_Stuck` with the reason."""
        packer = follower.packer(None, _ParcelPickler)
        packer.follower = None
        packer.for_many = True
        packer._by_value = by_value
        parts, error = _attempt(packer.pack, obj)
        if parts:
            self._contents = b"".join(parts), packer.files, packer._sent
            return None
        look = _Look(follower.own_modules())
        look.add(obj)
        return _Stuck(
            str(error),
            any(
                node.is_connection or hasattr(type(node.value), "acquire")
                for node in look.met.values()
            ),
        )

    def _reduce_in_message(self, pickler: _Packer) -> Any:
        """Reduce it to its pickle, with the places of its descriptors in this message."""
        data, files, _ = self._contents
        return _rebuild_parcel, (data, list(map(pickler.attach, files)))


def _rebuild_parcel(data: bytes, places: _Ints) -> Any:
    """If it fails to load, all in it is missing."""
    if places:
        _loading.message.attachments.places = places
    return _attempt(unpickle, data)[0] or {}


_reloads: _Dict = {}  # Each module's specs so far, by id.


class _Follower:
    """Works out, for one handle, what its children must be told before each request.

    Any thread may use it. What it caches is never changed, but only replaced.
    """

    _is_first = False  # It is at work on the first request.

    is_lasting = True  # Its children serve more than one request.

    def __init__(self, is_for_life: bool):
        self._is_for_life = is_for_life  # One child keeps an object, which any call may use.
        self.cache = _BufferPool(64)  # Keeps heads and large parcels for a while.
        self.package = _callers_package()
        self.clear()

    def clear(self) -> None:
        """Let go of all the user's objects, when the handle's children have ended."""
        self.cache.close()
        self.kept = _Inventory()  # The script's globals and classes that stay in the children.
        self.borrowed: _Set = set()  # Those globals that did not come with the first request.
        self.standing: _Dict = {}  # What that request has met, and for life what later ones name.
        self.first_assigned: _Set = set()  # The places that its code changes.

        self.forget_variables()

    def forget_variables(self) -> None:
        """Have the next request look at everything afresh."""
        self.variables: _Dict = {}  # By their holder's id, and then by name.
        self._reaches: _Dict = {}  # By what they start from.

    def own_modules(self) -> _OwnModules:
        return _own_modules(self.package)

    def packer(self, buffers: Any, kind: Any = _Packer) -> Any:
        """Return a packer that leaves out what stays in the children."""
        packer = kind(buffers)
        packer._known_globals = self.kept.globals
        packer._known_classes = (self.kept.classes,)
        packer.follower = self
        return packer

    def follows(self, holder: Any, name: Any, stays: bool) -> bool:
        """Tell whether a place is followed. With `stays`, a script's global is from now on."""
        own = self.own_modules()
        place = (id(holder), name)
        if type(name) is not str or name in _MACHINERY:
            return False
        if type(holder) is not dict:
            kind = type(vars(holder).get(name))
            is_data = name[0] != "_" and (not hasattr(kind, "__get__") or own.has_class(kind))
            is_found = id(_variables_of(holder)) in own.namespaces and _findable(holder)
            is_scripts = own.has_class(holder) and not _importable(holder.__module__)
            return (is_found or is_scripts) and (is_data or issubclass(kind, _CODE_TYPES))
        if id(holder) in own.namespaces or place in self.kept.globals:
            return True
        module = str(holder.get("__name__"))
        # We must not hold on to a namespace that the program may drop.
        is_held = _globals_of(module) is holder or id(holder) in self.kept.origins
        if stays and is_held and own.is_users(holder) and not _importable(module):
            self.kept.globals[place] = holder
            self._reaches = {}
            if not self._is_first:
                self.borrowed.add(place)
        return place in self.kept.globals

    def _address_of(self, holder: Any) -> Any:
        """Return a holder's stage, its name, a child's way to its own, and its marks' owners."""
        variables = holder if type(holder) is dict else _variables_of(holder)
        name = "" if holder is variables else holder.__qualname__
        stage = _AFTER_LOAD
        if id(variables) in self.own_modules().namespaces:
            stage = _BEFORE_LOAD
            # A reload gives a module a new spec, so their number tells the child of it.
            specs = _reloads.setdefault(variables["__name__"], {})
            specs[id(variables.get("__spec__"))] = variables.get("__spec__")
            step: Any = _Step(_rebuild_reloaded, variables["__name__"], len(specs), name)
        elif name:
            step = _Step(_rebuild_known, _token_of(holder))
        else:
            step = _Later(lambda pickler: pickler._shell(holder, _namespace_shell))
        owners = id(holder), *map(_full_name, getattr(holder, "__mro__", ()))
        return (
            stage,
            owners[1] if name else holder["__name__"],
            b"".join(_Packer().pack(step)),
            owners,
        )

    def _look(self, objects: _Dict, thorough: bool, holder: Any, name: str) -> Any:
        """Return the variable for a place as it is now. A heavy one's objects go into `objects`."""
        known = self.variables.setdefault(id(holder), {})
        if (old := known.get(name)) and old.glance and old.glance.is_same():
            return old
        look = _Look(self.own_modules())
        look.earlier = old.large if old and not thorough else {}
        variable = _Variable(look, self._address_of(holder), holder, name, old)
        if look.is_heavy:
            objects |= variable.objects
            variable.objects = {}
        known[name] = variable
        return variable

    def settings_of(self, reach: _Reach, thorough: bool = False) -> Any:
        """Return a reach's variables as they are now, or None if it must be worked out again."""
        if not reach.glance.is_same():
            return None
        newer = []
        objects: _Dict = {}
        for old in reach.restless:
            newer.append(self._look(objects, thorough, *old.place))
            if newer[-1].shape != old.shape:
                return None
        return _Settings(self, reach, newer, objects)

    def settings_for(self, met: _Dict, thorough: bool = False) -> _Settings:
        """Return the variables that some code reads. `thorough` compares large values in full."""
        key = frozenset(met)
        objects: _Dict = {}
        if (reach := self._reaches.get(key)) and (settings := self.settings_of(reach, thorough)):
            return settings  # type: ignore[no-any-return]
        sent = list(met.values())
        standing: _List = []
        if self._is_first:
            sent, standing = standing, sent
        elif self._is_for_life:  # Its object may keep what any call has given it.
            lasting = {
                key: each
                for key, each in met.items()
                if type(each) is tuple or (isinstance(each, type) and _findable(each))
            }
            if lasting.keys() - self.standing.keys():
                self.standing = self.standing | lasting
                self._reaches = {}
            standing = list(self.standing.values())
        reach = _Reach(self, sent, standing, partial(self._look, objects, thorough))
        if len(self._reaches) > 256:
            self._reaches = {}
        self._reaches[key] = reach
        return _Settings(self, reach, list(reach.restless), objects)

    # ---- While a request is pickled

    def pack(self, packer: _Packer, obj: object, thorough: bool = False) -> _List:
        """Pickle a call or a part of one, and then its seeds. This sets `packer.settings`."""
        return packer.pack(_Step(_rebuild_first, obj, _Later(partial(self._conclude, thorough))))

    def imported(self, pickler: _Packer, name: str, value: Any) -> Any:
        """Return what to pickle for a variable of the script's: its value, or its module's."""
        own = self.own_modules()
        kind = type(value)
        if (
            kind is ModuleType
            and _globals_of(value.__name__) is vars(value)
            and _importable(value.__name__)
        ):
            pickler._sent.met[name, id(value)] = None  # Only what the code names in it counts.
            return _Step(_rebuild_import, value.__name__)
        is_small = kind in _SCALARS or (kind in _ATOMS and len(value) <= 1024)
        if is_small or _is_definition(value) or not (home := own.name_of(value, name)):
            return value
        traits = _Traits(own, kind)
        if not (
            traits.is_plain
            or pickler.imports_all
            or (traits.is_measured and not _generator_kind(kind))
        ):
            return value
        pickler._meet(home)
        return _Step(_rebuild_constant, *home)

    def _conclude(self, thorough: bool, packer: _Packer) -> object:
        """At the end of a pickle: find its settings, and return the step that brings its seeds."""
        packer._meet(*packer.words)
        sent = packer._sent
        if packer.is_first:
            packer.settings = self._keep(sent)
        else:
            packer.settings = packer.known_settings.get(frozenset(sent.met)) or self.settings_for(
                sent.met, thorough
            )
        reach = packer.settings.reach
        streams = []
        for key, (generator, is_live, way) in reach.generators.items():
            is_sent = key in sent.generators or key in _global_generators()
            # Unless it spawns, a seed sequence is a constant.
            is_constant = type(generator).__name__ == "SeedSequence" and "spawn" not in reach.words
            if (is_sent or way) and (is_live or not packer.is_first) and not is_constant:
                streams.append(
                    (
                        generator if is_sent else way,
                        _draw_seed(generator),
                        (packer.is_first or (self._is_for_life and key not in sent.generators))
                        and key in reach.seeded,
                    )
                )
        copies = [
            (each, _ticket(each, label))
            for key, (each, label) in sent.generators.items()
            if label and key not in reach.generators
        ]
        packer.has_dice = bool(streams or copies or 0 in reach.seeded)
        return packer.has_dice and _Step(_fill_dice, streams, copies, 0 in reach.seeded)

    def _keep(self, sent: _Inventory) -> _Settings:
        """Follow, from now on, the script's globals and classes that the first request brings."""
        self.kept = sent
        self._is_first = True
        settings = self.settings_for(sent.met)
        self._is_first, settings.is_lenient, self._reaches = False, True, {}
        self.standing = {
            key: each
            for key, each in sent.met.items()
            if self._is_for_life or type(each) is not str
        }
        self.first_assigned = set(settings.reach.assigned)
        return settings


# ---- The child's side


def _rebuild_reloaded(module_name: str, count: int, name: str) -> Any:
    """Return a module, or a class in it. Import it, or reload it if the parent has."""
    if module_name not in _modules and isdir(_first_folder):
        chdir(_first_folder)  # The parent may have moved since. Our caller comes back.
    module = _rebuild_import(module_name)
    if count > _reloads_told.setdefault(module_name, count):
        _rebuild_import("importlib").reload(module)
        _reloads_told[module_name] = count
        _followed_places.pop(id(vars(module)), None)
    return attrgetter(name)(module) if name else module


def _adopt_settings(key: int, package: str, marks: Any, entries: _List) -> None:
    """Bring some places in line with the parent's descriptions."""
    before = _as_dicts(_read_surroundings())
    holders = {}
    for address in dict.fromkeys(entry[0] for entry in entries):
        try:
            holders[address] = unpickle(address[2])
        except Exception:  # It may need what only the task will set up, or may never be needed.
            _ask_again()
    # In the parent, what an import sets came before whatever the program set.
    _change_surroundings(_as_dicts(_read_surroundings()), before)
    update = _Update(_own_modules(package), marks)
    for address, name, data in entries:
        if address in holders:
            update.add_place(holders[address], address, name, unpickle(data))
    update.run(key)


def _value_in(part: Any) -> Any:
    return part.value if _is_node(part) else _MISSING if part is ... else part


def _label_of(part: Any) -> Any:
    return getattr(part, "label", None)


def _is_same(first: Any, second: Any) -> bool:
    """Tell whether two descriptions stand for one object. 1 is not 1.0, but NaN is NaN."""
    if _is_node(first) or _is_node(second):
        return _value_in(first) is _value_in(second) is not _MISSING
    return _marshalled(first) == _marshalled(second)


class _Update:
    """Compares descriptions with those that we had, and writes what differs: all, or nothing.

    It goes through them in dry runs until it has fetched all that it needs, and then in earnest.
    """

    _is_dry = False

    def __init__(self, own: _OwnModules, marks: Any):
        self._own = own
        self._marks: _Dict = {}  # The changes at each path, and none at its beginnings.
        for *path, how, function in marks:
            for end in range(len(path)):
                self._marks.setdefault(tuple(path[: end + 1]), set())
            self._marks[tuple(path)].add((how, function))
        self._places: _List = []
        self._fetched: _Dict = {}  # The parent's objects, by serial.

        self._replaced_arrays: _Set = set()  # Whatever holds one of these is replaced too.

    def _describe(self, value: object) -> Any:
        return _paired.get(id(value)) or _Look(self._own).describe(value)[0]

    def add_place(self, holder: Any, address: Any, name: str, new: Any) -> None:
        """Our record of a place is a node with that one part."""
        holder = holder if isinstance(holder, type) else vars(holder)
        places = _followed_places.setdefault(id(holder), {})
        entries = _entries_in(holder)
        if name not in places:
            owner = places[name] = _Node(holder, "")
            owner.base = type(holder)
            owner.parts = {name: new}
            if address[0] == _AFTER_LOAD and not _has_begun and name in entries:
                owner.serial = 0
                self._adopt(entries[name], new)  # It has just come by value.
            elif new is not ...:  # What the parent never had, an initializer may have made.
                owner.parts[name] = self._describe(entries.get(name, _MISSING))
        if _STAND_IN in entries:
            entries[_STAND_IN].owned.add(name)
        self._places.append(
            (places[name], name, new, list(zip(address[3])), f"{address[1]}.{name}")
        )

    def run(self, key: int) -> None:
        """Write all that differs, or raise PicklingError and write nothing.

        `key` is for `fetch`.
        """
        try:
            self._pass(is_dry=True)  # This finds the arrays and the functions that others need.
            while wanted := self._pass(is_dry=True):
                self._fetched |= dict.fromkeys(wanted, _Stuck("its copy failed to load", False))
                self._fetched |= _call_parent(_Settings.fetch, key, wanted)
            self._pass(is_dry=False)
        except _Stuck as stuck:
            raise PicklingError(
                f"{self._label} is not as this child has it, and cannot travel ({stuck.args[0]}). "
                "Make that change in an initializer"
            ) from None

    def _pass(self, is_dry: bool) -> _Dict:
        """Go through all places, and return the digests of the parent's objects that we want."""
        self._is_dry = is_dry
        self._changes = 0  # How many settings have changed.
        self._done: _Dict = {}  # The twins so far, by serial.
        self._taken: _Set = set()  # Their objects' ids.
        self._wanted: _Dict = {}  # Digests, by serial.

        for owner, name, new, paths, self._label in self._places:  # noqa: B020
            changes = self._follow(owner, name, new, paths)
            if not is_dry:
                self._store(owner, changes)
                owner.serial = 0
        return self._wanted

    # ---- Rule 3: what is ours

    def _follow(self, owner: _Node, key: Any, new: Any, paths: Any, is_copy: bool = False) -> Any:
        """Compare one key. Return it in a dict with its new description, or else an empty dict.

        With `is_copy`, the key is that of a new object, for which `owner` is only the model.
        """
        old = owner.parts.get(key, ...)
        version = getattr(new, "serial", new)
        paths = [
            (*path, step) for path in paths for step in (key, None) if (*path, step) in self._marks
        ]
        paths += self._marks.keys() & [(version,)] if _is_node(new) else []
        marks = [mark for path in paths for mark in self._marks[path]]
        hows = dict(marks).keys()
        functions = {function for _, function in marks}
        is_alike = (
            _is_node(new) and _label_of(old) == new.label and not (is_copy or new.is_reference)
        )
        is_filled = is_alike and bool(
            hows & {_FILLS, _STORES}
            if new.base is not object or "data" in (new.parts or ())
            else _STORES in hows and not new.parts
        )
        # What the parent has filled stays behind, so the slots that it has assigned along with that
        # would be half of a lazy object.
        if is_filled and (old.digest, len(old.parts or ())) != (new.digest, len(new.parts or ())):
            _unsound.update(functions)
        # `+=` on a shared array is a write for all to see.
        is_counter = _COUNTS in hows and not (is_copy or getattr(new, "is_reference", False))
        is_ours = is_filled or is_counter or self._is_flag(owner, key, new, hows, functions)
        if is_ours and not is_copy and (_has_begun or not is_filled or new.base is not dict):
            owner.skipped = owner.skipped | {key: version}
        elif key in owner.skipped and not is_copy and self._has_changed(owner, key, old):
            is_ours = _is_same(owner.skipped[key], version)  # It stays until the parent rebinds it.
            is_filled = is_ours and is_alike
            old = old if is_ours else _Node(_MISSING, "")
        # In a filled dict, the keys that the import had still follow.
        if (
            is_ours
            and not (is_filled and new.base is dict and new.parts and old.parts)
            and not (is_copy and old is ...)
        ):
            return {}
        if owner.serial is None and _is_per_process(self._own, key, old, new):
            if not _is_node(new) and not (self._is_dry or is_copy):
                owner.parts[key] = new  # The parent's next change counts.
            return {}
        changes = self._changes
        try:
            part = self._compare(old, new, paths, is_filled)
        except _Stuck as stuck:
            self._done.pop(new.serial, None)
            is_blank = not is_copy and (old is None or (old is ... and owner.base is not dict))
            if stuck.args[1] and is_blank and not new.is_frozen:
                return {}  # A lock or a connection in place of None is the parent's own.
            raise
        is_same = _is_same(old, part)
        if _BORROWED in hows:  # We may have rebound it, so a change inside the object counts too.
            is_same &= self._changes == changes and (part is old or not _is_node(part))
        self._changes = changes if hows - {_FILLS, _STORES} else self._changes + (not is_same)
        return {} if is_same else {key: part}

    def _is_flag(self, owner: _Node, key: Any, new: Any, hows: Any, functions: _Set) -> bool:
        """Tell whether the code assigns this key, which is blank, and holds no lazy setting."""
        old = owner.parts.get(key, ...)
        if key in owner.written or _ASSIGNS not in hows:
            return _UNREAD in hows and not owner.written
        if (
            old is not None
            or type(new) is bool
            or len(hows) > 1
            # A private cache of an object that has changed. The child makes its own from that.
            or (key in owner.private and self._changes)
            or (_is_node(new) and new.is_foreign and not new.arrays)
        ):
            _unsound.update(functions)
        is_blank = type(old) is bool or old in (None, ..., 0, -1, "")
        return _UNREAD in hows or (is_blank and not _unsound.isdisjoint(functions))

    def _has_changed(self, owner: _Node, key: Any, old: Any) -> bool:
        """Tell whether we have rebound a key, or resized its container, since it was described."""
        value = dict.get(
            _entries_in(owner.value)
            if owner.base is dict or not owner.label
            else _Look(self._own).attributes_of(owner.value),
            key,
            _MISSING,
        )
        is_resized = (
            getattr(old, "base", object) is not object
            and old.parts is not None
            and len(old.value) != len(old.parts)
        )
        return is_resized or not (value is _value_in(old) or (_is_plain(value) and value == old))

    # ---- Rule 2: what differs

    def _compare(self, old: Any, new: Any, paths: Any, is_filled: bool = False) -> Any:
        """Compare one value, and return its description: its twin, unless it describes itself."""
        if not _is_node(new):
            return new
        if new.serial in self._done:
            return self._done[new.serial]
        twin = self._find_twin(old, new)
        model = twin or (old if _label_of(old) == new.label else None)
        self._done[new.serial] = twin or new
        self._taken.add(id((twin or new).value))
        if new.parts is None or (twin and twin.parts is None):
            is_same = (
                twin and twin.digest == new.digest and self._replaced_arrays.isdisjoint(new.arrays)
            )
            return self._pair(twin, new) if is_same else self._replace(old, model, new)
        # The parts of a new object that has come whole must be paired with those of that copy.
        if not (twin or new.cls) or (new.is_new and new.serial in self._fetched):
            return self._replace(old, None, new)
        cls: Any = (
            new.cls and (not twin or new.base is tuple) and self._compare(None, new.cls, []).value
        )
        if not (twin or self._is_dry):
            new.value = _native(cls, "__new__")(cls)
        paths = [*paths, *self._marks.keys() & zip(new.owners)]
        model = model if model and model.parts is not None else _NO_MODEL
        changes = self._compare_parts(model, new, paths, is_filled, not twin)
        if new.base is tuple and (changes or not twin):  # It is made anew, of our own objects.
            self._done[new.serial] = new
            if not self._is_dry:
                new.parts = {key: changes.get(key, model.parts.get(key)) for key in new.parts}
                new.value = tuple.__new__(cls, map(_value_in, new.parts.values()))
            return self._pair(new, new)
        if changes and new.is_frozen:
            return self._replace(old, None, new)
        if not self._is_dry:
            order = [] if is_filled else list(new.parts)
            new.parts = new.parts if twin else {}
            self._store(twin or new, changes, order)
        return self._pair(twin or new, new)

    def _find_twin(self, old: Any, new: _Node) -> Any:
        """Return the node of our object that stands for the parent's, or may from now on."""
        known = _twins.get(new.serial)
        at_home = old
        if _label_of(known) == new.label and not new.is_frozen:
            return known
        with _ignoring_errors:  # Of two that are alike, the one with the same name is right.
            if (
                new.home
                and not new.is_new
                and (value := _rebuild_constant(*new.home)) is not _value_in(old)
            ):
                at_home = self._describe(value)
        for node in at_home, known, old:
            if _label_of(node) == new.label:
                is_taken = id(node.value) in self._taken or id(node.value) in _paired
                if new.is_frozen or not (is_taken or new.is_new):
                    return node

    def _compare_parts(
        self, model: _Node, new: _Node, paths: Any, is_filled: bool, is_copy: bool
    ) -> Any:
        """Compare the parts of an object, and return the descriptions of those to be set."""
        keys = new.parts if is_copy else new.parts | model.parts
        if is_filled:
            keys = new.parts.keys() & model.parts.keys()
        private = {*new.private, *model.private}
        before = self._changes
        changes = {key: model.parts.get(key, ...) for key in keys if is_copy}
        for key in sorted(keys, key=private.__contains__):
            if key in private and not (changes or self._changes > before):
                break  # The private attributes go along only with a change.
            part = new.parts.get(key, ...)
            if _is_node(part) or paths or not _is_same(model.parts.get(key, ...), part):
                changes |= self._follow(model, key, part, paths, is_copy)
        if new.base is object and not new.is_frozen and self._changes > before:
            for key, part in new.parts.items():  # Our own connection would make it half an object.
                old = model.parts.get(key)
                if (
                    _is_node(part)
                    and _is_node(old)
                    and part.is_connection
                    and old.serial != part.serial
                ):
                    changes[key] = self._replace(None, None, part)
        return changes

    def _replace(self, old: Any, model: Any, new: _Node) -> Any:
        """Use a pickled copy of the parent's object."""
        self._done[new.serial] = new
        self._replaced_arrays |= new.arrays
        if new.serial not in self._fetched:
            self._wanted[new.serial] = new.digest

            return new
        value = self._fetched[new.serial]
        if type(value) is _Stuck:
            model = old if new.is_connection and getattr(old, "is_connection", False) else model
            if not model or not new.is_foreign:
                raise value
            self._done[new.serial] = model  # We keep our own of a library's object.
            return self._pair(model, new)
        if not self._is_dry:
            # What the parent has changed in place is so changed here, for all who hold it.
            if model and model.serial == new.serial and _overwrite(model.value, value):
                value = model.value
            _twins.pop(new.serial, None)

            self._adopt(value, new)
        return new

    # ---- Writing

    def _pair(self, twin: _Node, new: _Node) -> _Node:
        """Note that our object is in step with the parent's."""
        if not self._is_dry:
            if new.ticket and (twin is new or not twin.ticket):
                _kept_dice.add_copy(twin.value, new.ticket)
                finalize(twin, _kept_dice.copies.pop, id(twin.value), None)
            twin.serial, twin.digest, twin.ticket = new.serial, new.digest, new.ticket
            _twins[new.serial] = _paired[id(twin.value)] = twin
        return twin

    def _adopt(self, value: Any, new: Any) -> None:
        """Make twins of the nodes that describe what has come in a pickle."""
        pairs = [(value, new)]
        look = _Look(self._own)
        for value, node in pairs:
            if not _is_node(node) or node.value is not _MISSING:
                continue
            node.value = value
            if node.parts:
                parts = (
                    look.attributes_of(value)
                    if node.base is object
                    else _items_of(value, node.base)
                )
                if parts.keys() >= node.parts.keys():
                    pairs += [(parts[key], part) for key, part in node.parts.items()]
                else:  # Its own way of pickling has changed it.
                    node.parts = None
            if node.serial not in _twins:
                self._pair(node, node)

    def _store(self, twin: _Node, changes: _Dict, order: Any = ()) -> None:
        """Set some parts of our object, past any hooks of its class. A dict's order counts too."""
        target = twin.value
        twin.parts = {key: part for key, part in (twin.parts | changes).items() if part is not ...}
        twin.written = {*twin.written, *changes}
        if twin.base in (list, set, deque):
            if changes:
                _refill(target, [_value_in(twin.parts[index]) for index in sorted(twin.parts)])
            return
        suffix = "item__" if twin.base is dict else "attr__"
        for key, part in changes.items():
            if part is not ...:
                _native(type(target), "__set" + suffix)(target, key, _value_in(part))
            else:
                with _Ignoring(KeyError, AttributeError):
                    _native(type(target), "__del" + suffix)(target, key)
        if twin.base is dict and order and order != list(twin.parts):
            twin.parts = {key: twin.parts[key] for key in order if key in twin.parts}
            for key in filter(target.__contains__, order):
                target[key] = target.pop(key)


_NO_MODEL = _Node(None, "")
_NO_MODEL.parts = {}
_NO_MODEL.serial = 0


def _refill(container: Any, items: Any) -> None:
    """Give a standard container other items, in place."""
    container.clear()
    (container.extend if hasattr(container, "extend") else container.update)(items)


def _overwrite(target: Any, source: Any) -> bool:
    """Give `target` the contents of `source`, so that all who hold it see them; or return False."""
    if (kind := type(target)) in (list, set, dict, bytearray):
        _refill(target, source)
        return True
    is_alike = _full_name(kind) == "numpy.ndarray" and _layout(target) == _layout(source)
    if is_alike and target.flags.writeable and not is_shared(target):
        target[...] = source
        return True
    return False


def _is_per_process(own: _OwnModules, key: object, old: Any, new: Any) -> Any:
    """Tell whether our import has derived a value from its process, as the parent's has."""
    if type(old) is type(new) is int and min(abs(old), abs(new)) > _LOWEST_ID:  # An id or a hash.
        return True
    ours, theirs = (ascii(_text_of(each))[:999] for each in (old, new))
    if ours != theirs:
        search = _rebuild_constant("re", "search")
        if search(rf"(?<!\d){getpid()}(?!\d)", ours) and search(
            rf"(?<!\d){_parent_pid}(?!\d)", theirs
        ):
            return True
        if "tempfile" in _modules and len(ours) == len(theirs) and _is_our_temporary(ours, theirs):
            return True
    # Other code is no derived value, but its defaults may be.
    may_differ = ours == theirs if getattr(new, "parts", None) else ours != theirs or _is_node(new)
    return may_differ and _pinned and _pinned_words(own) & {key, repr(key)}


def _is_our_temporary(*texts: str) -> Any:
    """Tell whether two texts name temporary files or folders, of which we have made the first."""
    import re
    import tempfile

    root = tempfile.gettempdir()
    pattern = re.sub(r"\W+", r"\\W+", root) + r"\W+([\w.-]+)"  # However its slashes are spelled.
    ours, theirs = (re.findall(pattern, text) for text in texts)
    if not (ours and theirs) or ours[0] == theirs[0]:
        return False
    with _ignoring_os_errors:
        return os.stat(f"{root}/{ours[0]}").st_ctime > _STARTED - 0.02  # Files' clock is coarse.
    return ours[0].startswith("tmp")


_STARTED = time.time()


@lru_cache(maxsize=1)
def _pinned_words(own: _OwnModules) -> _Set:
    """Return the names, and the `repr` of the keys, whose assignments name a pinned variable.

    Only the source can tell: the parent's value differs from ours just as if it had been assigned.
    """
    import ast
    import re

    words = set(map(repr, _pinned))

    def words_in(node: Any) -> _Texts:
        return re.findall(r"'\w+'|\w+", ast.unparse(node))

    def visit(node: Any, is_chosen: bool) -> None:
        """`is_chosen`: a condition above this node names one of the words."""
        pairs: Any = ()
        match node:
            case ast.Assign(value=ast.Dict() | ast.Call(args=[], keywords=[_, *_])) if (
                not is_chosen
            ):
                pass  # It is judged key by key.
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                pairs = [(each, value) for each in getattr(target, "elts", [target])]
            case ast.Dict(keys, values):
                pairs = zip(keys, values)
            case ast.keyword(str(name)) | ast.FunctionDef(name):
                pairs = [(ast.Name(name), node)]
            case ast.If(test):
                is_chosen |= not words.isdisjoint(words_in(test))
        for target, value in pairs:
            if target and (is_chosen or not words.isdisjoint(words_in(value))):
                words.add(words_in(target)[-1])
        for child in ast.iter_child_nodes(node):
            visit(child, is_chosen)

    for variables in own.namespaces.values():
        with _ignoring_errors:
            source = variables["__loader__"].get_source(variables["__name__"])
            if any(word.strip("'") in source for word in words):
                visit(ast.parse(source), False)
    return words


# ==== Process =====================================================================================
#
# Each handle has a `_Group`: a queue of requests, and the children that serve it. For each child
# process the parent has a `_Child`, with one thread that runs plain blocking code. The two talk
# over a socket, the "wire". Other threads wake that thread by ringing its "bell". The process notes
# its progress in a "scratch" file, which outlives it. An "upcall" is its call to the parent.
#
#     a caller (interruptible)        the child's thread                 the child process
#
#     _RequestMaker.request           _Child.spawn
#     _Group.submit --- queue ------> _Child._take_request --- wire ---> _run_request
#           |           bell -------> _Child.turn <----------- wire ---- _answer
#           |                             |        <------- scratch ---- phase, journal, stacks
#     Future.result <-- waiters ----- _Request.end, callbacks
#     _serve_upcall <---------------- _Child._pass_on <------ wire ---- exec_in_main_proc
#
# One `pool.submit(f, x).result()`:
#
# 1. Caller: `_RequestMaker.request` pickles the call, and lists its "notices": the settings and the
#    like that a process must have been told first.
# 2. Caller: `_Group.submit` appends it to the queue. `dispatch` rings a free child, or adds one,
#    whose thread starts the process and sends it its first request, with the initializer.
#    `result()` then sleeps on the request's `waiters`.
# 3. Thread: `_take_request` pops it, and posts it behind the notices that the process lacks.
# 4. Thread: `await_reply` calls `turn`, which writes, polls, reaps and reads, again and again.
# 5. Process: `_serve_frame` reads them, `_run_request` makes the call, and `_answer` replies.
# 6. Thread: `_Request.run_on` marks the child as free and loads the reply. `_Request.end` wakes the
#    caller and runs the callbacks.
#
# Each hand-over between threads costs as much as a whole call. So there is one short cut, the loan:
#
# 7. Thread: with nothing in the queue, `_lend` offers the socket to callers. It stops polling it
#    until it is rung, or none has borrowed it for 10 ms. If a request is out then, it goes on at 4.
# 8. Caller, in place of 2 and 3: `borrow` takes the offer and sends a small request.
# 9. Caller, in place of 4 and 6: `result()`, `done()` or `wait()` calls `collect`. That peeks at
#    the reply, ends the request, and only then consumes the bytes and renews the offer. On anything
#    unusual it rings. After an interrupt at any point, the thread finds a frame's start.
#
# A lost wire, a timeout, an abort and a cancel all become "note a reason and a kill time, then wait
# for the death". The group's `on_death` decides what that costs. Ctrl-C reaches the caller alone,
# since children have a session of their own, and the call runs on. But if the KeyboardInterrupt
# leaves `async_call` or a `with`, or ends the program, `_Group.cancel` has the children
# interrupted, and killed a second later.
#
# The parts of this section, in order: replies; calls to the top process; logs; the `_Context` of a
# request; making requests; batches; the child's loop; the parent's core; our own exit; handles.
#
# A child gets one request at a time, and answers with _VALUE or _ERROR:
#
#   _CALL     Call a function.
#   _KEEP     The same, and keep the result.
#   _METHOD   Call a method of that result.
#   _STREAM   Call a method of `_Producers`, which iterates over what such methods return.
#   _BATCH    Call a function for each of some items. If all goes well, the answer is _DONE.
#
# A request may need frames to go ahead of it, which get no reply:
#
#   _NOTICE   Load this when the request comes, which calls a function of ours.
#   _HEAD     Keep this pickled function under the frame's number, for requests to name.
#   _FORGET   Let go of that.
#
# Unasked, a child may send _UPCALL, which names a second wire that holds a _CALL for the parent,
# _AGAIN if a notice has failed, and _EXIT with its status.

_CALL, _KEEP, _METHOD, _STREAM, _BATCH, _HEAD, _FORGET = range(2, 9)
_VALUE, _ERROR, _DONE, _AGAIN, _UPCALL, _EXIT = range(9, 15)
_BY_HEAD = 4  # A request's flag: in place of its function it has the number of a _HEAD.
# The phases of a request in the child. A batch is _FINISHED when its journal has all its results.
_LOADING, _RUNNING, _REPLYING, _FINISHED = range(4)

_CALL_IT: Any = "__call__", (), {}  # A _METHOD request that calls the kept object itself.
_MAX_DEPTH = 16
_GRACE = 1.0  # How long a child that is cancelled, lost or exiting has before it is killed.
_THREAD_GRACE = 5.0  # How long the threads of a failed or replaced child may hold up the others.
_ALLOWANCE = 30.0  # The least that a timeout leaves for loading a task, and for its reply.


class _EventLoop:
    """Runs coroutines to their end, all on one loop that is made for the first."""

    # context: Their context variables, once there has been one.
    # inherited: In a fork: the parent's. Its finalizer would empty the epoll set that we share.
    _runner = context = inherited = _NOT_YET

    def finish(self, result: Any) -> Any:
        """Return `result`, or if it is a coroutine, what that returns."""
        if type(result) is not CoroutineType:
            return result
        if not self._runner:
            import asyncio

            self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            self.context = _rebuild_import("contextvars").copy_context()
        return self._runner.run(result, context=self.context)

    def close(self) -> None:
        if self._runner:
            self._runner.close()


async def _awaited(awaitable: Any) -> None:
    await awaitable


class _Producers:
    """The iterators of a worker's open streams, by their numbers.

    `open` and `next` return the next item in a list, or an empty list at the end. For an async
    generator, they and `close` return a coroutine.
    """

    def __init__(self, kept: _List, loop: _EventLoop):
        self._kept = kept
        self._loop = loop
        self._sources: _Dict = {}
        self._dice: _Dict = {}  # Those that came with each `open`.

    def dice_for(self, args: Any, dice: Any) -> Any:
        """Return the dice of a step's stream. Its generators are seeded only at the start."""
        if dice:
            self._dice[args[0]] = dice
        elif dice := args and self._dice.get(args[0]):
            dice.streams = ()
        return dice

    def open(self, number: int, method: Any, args: Any) -> Any:
        source = self._loop.finish(_call_method(self._kept[0], method, args, {}))
        self._sources[number] = source if type(source) is AsyncGeneratorType else iter(source)
        return self.next(number)

    def next(self, number: int) -> Any:
        source = self._sources.get(number, ())
        if type(source) is AsyncGeneratorType:
            return self._next_async(source)
        return list(islice(source, 1))

    async def _next_async(self, source: Any) -> _List:
        async for item in source:
            return [item]
        return []

    def close(self, number: int) -> Any:
        source = self._sources.pop(number, None)
        self._dice.pop(number, None)
        if type(source) is AsyncGeneratorType:
            return _awaited(source.aclose())
        if type(source) is GeneratorType:
            source.close()

    def close_all(self) -> None:
        """Close the streams, and then the object if it has a `close`."""
        try:
            for number in list(self._sources):
                self._loop.finish(self.close(number))
        finally:
            if self._kept and callable(close := getattr(self._kept.pop(), "close", None)):
                self._loop.finish(close())


# This process's place in the family, and what it keeps as a child.
# _depth: How many processes are above it.
# _child_number: How many children its group had started before it.
_depth = _child_number = 0
_top_token = _PROCESS_TOKEN  # That of the top process.
_log_title = ""  # Its name in logs.
# _is_forked: It was started with `fork=True`.
# _is_timed: Its requests have a timeout, so it notes each of their phases.
_is_forked = _is_timed = False
# _parent: The wire on which its requests come.
# _scratch: The mapping of its progress and its journal.
# _spare_memory: Untouched. We give it up to report a MemoryError.
_parent = _scratch = _spare_memory = _NOT_YET
_ties: _List = []  # What must stay open until we exit.
_kept: _List = []  # The object of a _KEEP request, or the call that a fork inherited.
_heads: _Dict = {}  # By their number.
_upcall_wires: _Dict = {}  # Spare ones by their numbers, or None until one is needed.
_event_loop = _EventLoop()
_producers = _Producers(_kept, _event_loop)
_first_classes: _Dict = {}  # Those that came with the first request, by id.


def _name_of(func: object) -> str:
    """Return what to call a function in errors and titles. A method's name stands for itself."""
    if type(func) is partial:
        return _name_of(func.func)
    return func if type(func) is str else getattr(func, "__qualname__", None) or type(func).__name__


def _child_name(name: Name, func: Any, args: Any, kwargs: Any = ()) -> str:
    """Return a child's name. Raises TypeError if `name=` could have been meant for `func`."""
    if name is None:
        return _name_of(func)
    # It may have no signature, or its call may fail anyway.
    if _attempt(_lacks_name, func, args, kwargs)[0]:
        raise TypeError(
            f"name={name!r} names the child, but {_name_of(func)} has a parameter `name` too; "
            "give that its value with functools.partial, or leave `name=` out"
        )
    return name


def _lacks_name(func: Any, args: Any, kwargs: Any) -> bool:
    """Tell whether `func` has a parameter `name` that the call leaves unfilled. It may raise."""
    signature = _rebuild_import("inspect").signature(func)
    is_given = "name" in (
        *signature.bind_partial(*args).arguments,
        *kwargs,
        *getattr(func, "keywords", ()),
    )
    return not is_given and signature.parameters["name"].kind.name in (
        "POSITIONAL_OR_KEYWORD",
        "KEYWORD_ONLY",
    )


def _flush_prints() -> None:
    """Write out what has been printed, so that it comes before what the other side prints next."""
    with _ignoring_errors:  # The streams may be closed, or be None.
        sys.stdout.flush()
        sys.stderr.flush()


# ---- Replies


def _traceback_text(error: BaseException) -> str:
    """Format an exception without our own frames, or as far as our limits allow."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    with _ignoring_errors:  # The import and the source lines take memory and a descriptor.
        import traceback

        return "".join(traceback.format_exception(type(error), error, frames))
    return _summary_of(error)


def _summary_of(error: BaseException) -> str:
    """Return the last line of an exception's traceback, or at least its type's name."""
    with _ignoring_errors:
        import traceback

        return "".join(traceback.format_exception_only(error)).strip()
    return _full_name(type(error))


def _make_room_to_report(error: BaseException) -> None:
    """Free what we can, since `error` may say that memory or descriptors have run out."""
    global _spare_memory
    frames = None
    if isinstance(error, MemoryError):
        _spare_memory = None
        frames = error.__traceback__
    while frames:
        with _Ignoring(RuntimeError):  # It still runs.
            frames.tb_frame.clear()
        frames = frames.tb_next
    if _parent:
        _parent.reserve.release()


def _renew_room() -> None:
    """Set aside again what `_make_room_to_report` has freed."""
    global _spare_memory
    _parent.reserve.refill()
    if not _spare_memory:
        # Only if as much again is left for the next request. Freeing that much also has glibc keep
        # its heap from task to task, which spares a fault for each page of a small array.
        with _Ignoring(OSError, MemoryError):
            _spare_memory, _ = mmap.mmap(-1, 8_000_000), bytes(8_000_000)


def _pack_error(packer: _Packer, error: BaseException) -> _Tuple:
    """Return an exception's texts, and pickles of it and its causes, which may each fail alone."""
    text = _traceback_text(error).rstrip()
    # Python drops a MemoryError if it has no room for the frame object of a function's caller.
    # That caller then gets one of these, and since it is ours, the text shows no frames.
    if text.startswith(("SystemError: error return", "SystemError: <function")):
        error = MemoryError()
    chain: _Dict = {}
    link: _Error = error
    with _ignoring_errors:
        while link is not None and id(link) not in chain:
            chain[id(link)] = b"".join(packer.pack(link))
            link = link.__cause__
    if _parent:
        _renew_room()
    return _summary_of(error), f"in process {getpid()}:\n{text}", list(chain.values())


def _unpack_error(frame: _Frame, summary: str, text: str, pickles: _List) -> BaseException:
    """Return the child's exception, caused by its traceback, caused by its own causes."""
    rebuilt = []
    with _ignoring_errors:
        for data in pickles:
            rebuilt.append(frame.load(data))
    rebuilt = list(takewhile(lambda link: isinstance(link, BaseException), rebuilt))
    error, *causes = rebuilt or [RemoteError(summary)]
    for effect, cause in pairwise([error, _RemoteTraceback(text), *causes]):
        BaseException.__setattr__(effect, "__cause__", cause)
    return error  # type: ignore[no-any-return]


def _add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, which a frozen dataclass would refuse."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def _load_result(load: _Func, *args: Any) -> Any:
    """Return the outcome of loading a child's result."""
    outcome = _attempt(load, *args)
    if outcome[1] is not None:
        _add_note(outcome[1], "The child's result could not be loaded in the parent.")
    return outcome


def _load_reply(frame: _Frame) -> Any:
    """Return a reply's value and its error."""
    if frame.kind == _VALUE:
        return _load_result(frame.decode)
    error, failure = _load_result(lambda: _unpack_error(frame, *unpickle(frame.payload())))
    if frame.attachments:
        frame.attachments.close()
    return None, error if failure is None else failure


def _reply_packer(wire: _Wire, frame: _Frame) -> _Packer:
    """Return a packer that names by their tokens the classes which the request's sender keeps."""
    packer = _Packer(wire.buffers)
    if wire is _parent:
        packer._known_classes = frame.classes, _first_classes
    return packer


def _answer(wire: _Wire, frame: _Frame, run: _Func) -> None:
    """Run one request and reply. KeyboardInterrupt passes on, and so does a task's SystemExit."""
    try:
        reply = run(wire, frame)
    except BaseException as error:
        _make_room_to_report(error)
        if (
            isinstance(error, KeyboardInterrupt | SystemExit)
            if wire is _parent
            else _is_interrupt(error)
        ):
            raise
        packer = _reply_packer(wire, frame)
        reply = _encode(_pack_error(packer, error), packer, _ERROR, frame.number)
    _flush_prints()
    wire.send(reply)


# ---- Calls to the top process


def _call_top(func: _Func, args: Any, kwargs: _Names) -> Any:
    """Have the parent make this same call, unless we are the top."""
    if not _parent:
        return func(*args, **kwargs)
    return _unwrap(_load_reply(_upcall(_call_top, (func, args, kwargs))))


def _ask_parent(func: _Func, *args: Any) -> Any:
    """Call a function of ours in the parent, and load its result as a part of a task."""
    reply = _upcall(func, args)
    return reply.decode("task") if reply.kind == _VALUE else _unwrap(_load_reply(reply))


def _upcall(func: _Func, args: Any) -> _Frame:
    """Have the parent call `func(*args)`, and return the frame of its reply."""
    if _parent.closed:
        raise ProcConnectionDied("a plain fork of a child cannot call the top process")
    # A few wires are used again, because on Windows each takes two TCP ports for minutes.
    number, wire = _attempt(_upcall_wires.popitem)[0] or (0, None)
    kept = far_end = None
    # A signal handler or a finalizer may call in the middle of this thread's own call. The thread
    # that serves that one is waiting for it to go on, so it cannot serve this one too.
    is_nested = _serving.is_calling_up
    try:
        if not wire or wire.closed or wire.poll(0):  # An interrupt makes the parent close its end.
            wire, far_end = map(_private, map(_Wire, _socket_pair()))
        packer = _Packer(wire.buffers)
        packer._home = _top_token
        message = _encode((func, args), packer, _CALL)
        _flush_prints()
        _serving.is_calling_up = True
        _parent.send(_encode((far_end, is_nested), _Packer(), _UPCALL, number))
        del far_end  # A copy left here would hide EOF.
        wire.send(message)
        wire.await_frame()
        reply = wire.take()
        kept = number and wire
        return reply
    finally:
        _serving.is_calling_up = is_nested
        if wire and not kept:
            wire.close()
        if number:
            _upcall_wires[number] = kept


def _run_upcall(wire: _Wire, frame: _Frame) -> _Message:
    """In the parent: make a child's call, against our real globals, and return the reply."""
    func, args = frame.decode("home")
    return _encode(func(*args), _Packer(wire.buffers), _VALUE)


_TRACKER = "multiprocessing.resource_tracker"


class _TrackerHook:
    """In a child: an import finder that has `multiprocessing` use the top's resource tracker.

    That process destroys named semaphores and shared memory when the program ends. One of our own
    would destroy them when this child ends, or be killed with it and leave them. Only private
    names can say which to use; `multiprocessing` sets the same in its own children.
    """

    def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
        """Find the tracker's module as usual, and adapt it as soon as it has run."""
        if name == _TRACKER:
            spec = _rebuild_import("importlib.machinery").PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), _adapt_tracker(module))  # type: ignore[func-returns-value]
            return spec


def _adapt_tracker(module: Any) -> None:
    """Fetch the descriptor on first use, since many libraries import this and never use it."""
    if vars(tracker := module._resource_tracker).get("_fd") is None:
        tracker.__class__ = type(
            "ResourceTracker",
            (module.ResourceTracker,),
            {"_fd": cached_property(_fetch_tracker), "__del__": _do_nothing},
        )
        vars(tracker).pop("_fd", None)


def _fetch_tracker(_tracker: object) -> Any:
    """Return the descriptor of the parent's tracker, which asks its own parent in turn."""
    with _Ignoring(ProcConnectionDied):  # A plain fork starts its own.
        return _ask_parent(_lend_tracker)


def _lend_tracker() -> _Later:
    """In the parent: return what arrives as a copy of its tracker's descriptor."""
    return _Later(
        lambda pickler: _Step(
            _attached, pickler.attach(_File(dup, _rebuild_import(_TRACKER).getfd()))
        )
    )


# ---- Logs
#
# A child's record is taken where `logging` would give it to handlers, and so after the child's
# levels and filters. The top process makes it anew with its own record factory, and handles it.


_logs_are_forwarded = False  # In any process: the children that start from now on do so.
_log_levels: _Dict = {}  # The top's, for the root and the loggers that have one.
_handler_makers: Any = WeakKeyDictionary()  # Handlers' modules.
# _log_placeholder: A handler that stands for the top's. It comes with our patches.
# _log_lock: Records go up one at a time, since each that is under way takes descriptors.
_log_placeholder = _log_lock = _NOT_YET


def _all_loggers() -> _List:
    """Return the loggers that exist, with the root first. This makes none."""
    logging = _modules["logging"]
    return [
        logging.root,
        *(
            logger
            for logger in list(logging.root.manager.loggerDict.values())
            if isinstance(logger, logging.Logger)
        ),
    ]


def _tops_levels() -> _Dict:
    """Return the top process's levels by logger, for the root and those that have one."""
    if _parent and _log_levels:
        return _log_levels
    return {each.name: each.level for each in _all_loggers() if each.level or not each.parent}


def _begin_forwarding() -> None:
    """Start forwarding, by replacing three methods of `logging.Logger` in this process."""
    global _log_lock, _log_placeholder, _logs_are_forwarded
    logging = _rebuild_import("logging")
    _logs_are_forwarded = True
    for logger in _all_loggers() if _is_forked else ():
        logger.handlers = []  # They are copies of the parent's.
    if not _log_placeholder:
        _log_placeholder = logging.NullHandler()
        _log_lock = logging.Handler()  # A fork renews a handler's lock.
        # These have no hooks, and a handler would miss all that is not propagated to it.
        logger_class = logging.Logger
        add_handler = logger_class.addHandler
        logger_class.callHandlers = _forward_record
        logger_class.getEffectiveLevel = lambda self: min(_thresholds(self))
        logger_class.addHandler = lambda self, hdlr: add_handler(self, _note_maker(hdlr))


def _follow_levels(levels: _Dict, has_handlers: bool) -> None:
    """Take the top's levels. If its root has handlers, ours seems to, for `basicConfig`."""
    global _log_levels
    root = _modules["logging"].root
    (root.addHandler if has_handlers else root.removeHandler)(_log_placeholder)
    earlier = _log_levels
    _log_levels = levels
    for name in levels.keys() | earlier.keys():
        if levels.get(name) != earlier.get(name):
            _modules["logging"].getLogger(name).setLevel(levels.get(name, 0))


def _note_maker(handler: T) -> T:
    """Note the module whose import adds a handler. If the top has that module, it has one too."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame and getattr(frame.f_globals.get("__spec__"), "_initializing", False):
        _handler_makers[handler] = frame.f_globals.get("__name__")
    return handler


def _thresholds(logger: Any) -> _Tuple:
    """Return the lowest level that our own handlers get, and that the top's do."""
    line = _lineage(logger)
    return next(filter(None, (each.level for each in line)), 0), _tops_threshold(
        [(each.name, each.level) for each in line], _log_levels
    )


def _forward_record(logger: Any, record: Any) -> None:
    """Give a record to the top's handlers, and then to those that only we have."""
    line, handlers, origins = _lineage(logger), [], []
    for each in line:
        own = [handler for handler in each.handlers if handler is not _log_placeholder]
        origins += [(_handler_makers.get(handler), _destination(each, handler)) for handler in own]
        handlers += own
        if not each.propagate:
            break
    doubles: _Set = set()
    try:
        # Its holder may be waiting for us, so then we go ahead.
        _log_lock.lock.acquire(timeout=0 if _serving.is_calling_up else 5)
        doubles = _call_top(
            _handle_record,
            (
                _pack_record(record),
                [(each.name, each.level, each.propagate) for each in line],
                list(map(_name_of, logger.filters)),
                origins,
            ),
            {},
        )
    except Exception as error:
        if _is_interrupt(error):
            raise
        if not isinstance(error, OSError | ProcConnectionDied):
            _log_placeholder.handleError(record)
        elif not handlers:  # We have no way up, and so do as with no handlers at all.
            handlers = list(filter(None, [_modules["logging"].lastResort]))
    finally:
        _attempt(_log_lock.lock.release)
    for index, handler in enumerate(handlers):
        if index not in doubles and record.levelno >= max(handler.level, _thresholds(logger)[0]):
            handler.handle(record)


def _lineage(logger: Any) -> _List:
    return [logger, *_lineage(logger.parent)] if logger else []


def _tops_threshold(childs_levels: _List, levels: _Dict) -> int:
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
    with _ignoring_errors:
        pickler = Pickler(file := BytesIO())
        pickler._home = _top_token
        pickler.dump(value)
        return [file.getvalue(), _repr_of(value)]
    if depth and type(value) is dict and all(map(_is_plain, value)):
        return {key: _pack_part(part, depth - 1) for key, part in value.items()}
    if depth and type(value) is tuple:
        return tuple(_pack_part(part, depth - 1) for part in value)
    return _repr_of(value)


def _repr_of(value: object) -> str:
    """Return a `repr` that cannot fail."""
    with _ignoring_errors:
        return repr(value)
    return object.__repr__(value)


def _unpack_part(part: Any) -> Any:
    """Undo `_pack_part`. What fails to load becomes its repr."""
    if type(part) is list:
        with _ignoring_errors:
            return unpickle(part[0])
        return part[1]
    if type(part) is dict:
        return {key: _unpack_part(value) for key, value in part.items()}
    return tuple(map(_unpack_part, part)) if type(part) is tuple else part


def _pack_record(record: Any) -> _Tuple:
    """Return a record's fields, its text and its exception."""
    fields = vars(record) | {"processName": _log_title}
    error = record.exc_info[1] if type(fields.pop("exc_info")) is tuple else None
    text = None
    with _ignoring_errors:  # The top's handlers will report that.
        text = record.getMessage()
    return (
        {key: _pack_part(value) for key, value in fields.items()},
        text,
        _pack_logged_error(error, {}),
    )


def _pack_logged_error(error: Any, done: _Dict) -> Any:
    """Return an exception with its traceback's places, what led to it, and its group's members."""
    if error is None or id(error) in done:
        return done.get(id(error))
    import traceback

    done[id(error)] = []
    places = [
        (frame.f_code.co_filename, frame.f_code.co_name, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    link = "__cause__" if error.__suppress_context__ else "__context__"
    earlier = _pack_logged_error(getattr(error, link), done)
    done[id(error)] += (
        _pack_part(error),
        _summary_of(error),
        places,
        link,
        earlier,
        [
            _pack_logged_error(member, done)
            for member in (error.exceptions if isinstance(error, BaseExceptionGroup) else ())
        ],
    )
    return done[id(error)]


def _unpack_logged_error(packed: Any, done: _Dict, error: Any = None) -> Any:
    """Return an exception whose traceback shows the child's places. A group has its members."""
    if packed is None or (error is None and id(packed) in done):
        return done.get(id(packed))
    part, summary, places, link, earlier, members = packed
    error = _unpack_part(part) if error is None else error
    entry = None
    if not isinstance(error, BaseException):
        error = RemoteError(summary)
    done[id(packed)] = error
    for file, name, line in reversed(places):  # A generator has a frame that need never run.
        code = (lambda: (yield)).__code__.replace(co_filename=file, co_name=name, co_qualname=name)
        entry = TracebackType(entry, FunctionType(code, {})().gi_frame, -1, line)
    for packed_member, member in zip(members, getattr(error, "exceptions", ())):
        _unpack_logged_error(packed_member, done, member)
    BaseException.__setattr__(error, link, _unpack_logged_error(earlier, done))
    return BaseException.with_traceback(error, entry)


def _unpack_record(packed: _Names, text: Name, packed_error: Any) -> Any:
    """Make a record with the top's own factory, from what `_pack_record` has returned."""
    logging = _modules["logging"]
    fields = _unpack_part(packed)
    message = fields.pop("msg")
    args = fields.pop("args")
    is_same = text is None or type(message) is dict
    with _ignoring_errors:  # A part may have become its repr, or show its address.
        is_same = is_same or text == (str(message) % args if args else str(message))
    if not is_same and (args or isinstance(message, str)):
        message = text
        args = ()
    place = [fields[key] for key in ("name", "levelno", "pathname", "lineno")]
    error = _unpack_logged_error(packed_error, {})
    args = (args,) if args and type(args) is not tuple else args  # A record unwraps a lone mapping.
    record = logging.getLogRecordFactory()(
        *place,
        message,
        args,
        None if error is None else (type(error), error, error.__traceback__),
        fields["funcName"],
        fields["stack_info"],
    )
    fields["relativeCreated"] = record.relativeCreated + 1000 * (fields["created"] - record.created)
    if not record.levelname.startswith("Level "):  # Or else only the child has a name for it.
        del fields["levelname"]
    vars(record).update(fields)
    return record


def _nearest_loggers(known: _Names, settings: Any) -> _List:
    """Return our loggers that a child's record reaches. None is made, since it would stay."""
    propagates = {name: propagate for name, _, propagate in settings}
    name = settings[0][0]
    while name not in known and propagates.get(name, True):
        name = _outer_name(name) or "root"
    return _lineage(known.get(name))


def _handle_record(packed: Any, settings: Any, filters: _Texts, origins: Any) -> _Set:
    """In the top process: handle a child's record. Return which of its handlers we have too.

    `settings` has the name, level and `propagate` of its logger and of those above that. They count
    only where we have none. `filters` names those that it has passed already.
    """
    logging = _rebuild_import("logging")
    record = _unpack_record(*packed)
    known = {each.name: each for each in _all_loggers()}
    line = _nearest_loggers(known, settings)
    # Each side may have loggers above it that the other lacks. Sorting puts the nearest first.
    levels = {each.name: 0 for each in line} | {name: level for name, level, _ in settings}
    root = "root", levels.pop("root")
    threshold = _tops_threshold([*sorted(levels.items(), reverse=True), root], _tops_levels())
    is_enabled = record.levelno >= threshold and record.levelno > logging.root.manager.disable
    if is_enabled and record.name in known:
        filterer = logging.Filterer()
        filterer.filters = [each for each in line[0].filters if _name_of(each) not in filters]
        is_enabled = not line[0].disabled and filterer.filter(record)
        if type(is_enabled) is type(record):  # Since 3.12, a filter may return another record.
            record = is_enabled
    if is_enabled and line and (line[0].hasHandlers() or not origins):  # Or it would go to stderr.
        line[0].callHandlers(record)
    ours = {_destination(each, handler) for each in line for handler in each.handlers}
    return {
        index
        for index, (maker, destination) in enumerate(origins)
        if (destination in ours if destination else maker in _modules)
    }


# ---- What a child must know before a request


class _Context(_Notice):
    """The state of this process that its pickles count on, and that can change as children run."""

    _latest = _NOT_YET

    @classmethod
    def now(cls) -> _Context:
        """Return the latest, or a new one if anything has changed."""
        if not (latest := cls._latest) or cls._read() != latest._readings:
            latest = cls._latest = cls()
        return latest  # type: ignore[no-any-return]

    @staticmethod
    def _read() -> _List:
        """Return what a context is compared by. Each call does this, so it copies nothing."""
        # After an import, a folder that was missing before may be there.
        versions = [
            len(_modules),
            len(dispatch_table),
            _Origin.deaths[0],
            # `logging` has no hook for a change of levels, but it empties this cache.
            _logs_are_forwarded
            and (
                (root := _modules["logging"].root)._cache.setdefault("version", object()),
                not root.handlers,
            ),
        ]
        return [versions, sys.path, *_read_surroundings()]

    def __init__(self) -> None:
        # What we compare later is the very copy that we send, whatever other threads do meanwhile.
        self._readings = [each.copy() for each in self._read()]

        step = _Step(
            _adopt_context,
            _absolute_path(),
            _pickled_reducers(),
            (_PROCESS_TOKEN, _next_number(), {each.serial for each in _origins.copy().values()}),
            _logs_are_forwarded and (_tops_levels(), bool(_modules["logging"].root.handlers)),
            _as_dicts(self._readings[2:]),
        )
        super().__init__("context", _encode(step, _Packer(), _NOTICE))


def _pickled_reducers() -> _Dict:
    """Return `copyreg`'s reducers. A child loads one only when it meets that class."""
    pickled: _Dict = {}
    for kind, reducer in dispatch_table.copy().items():
        with _ignoring_errors:  # Then the child does without it.
            if _is_users_reducer(reducer):
                pickled.setdefault(_full_name(kind), []).append(dumps((kind, reducer)))
    return _Packer.lent_reducers | pickled


def _adopt_context(path: _Texts, reducers: Any, lives: Any, levels: Any, surroundings: Any) -> None:
    """In a child: act on a `_Context`."""
    earlier = _follow_surroundings(surroundings)
    if _event_loop.context is not None:  # Some are context variables, of which it has its own.
        _event_loop.context.run(_change_surroundings, earlier, surroundings)
    ours = _absolute_path()
    for index, entry in enumerate(path):
        if entry not in ours:
            sys.path.insert(index, entry)
    for entry, finder in sys.path_importer_cache.copy().items():
        if finder is None:  # The folder was missing when we last looked.
            del sys.path_importer_cache[entry]
    _Packer.lent_reducers.update(reducers)
    _forget_stand_ins(*lives)
    if levels and _logs_are_forwarded:
        _follow_levels(*levels)


# ---- Making requests
#
# A function travels in its request, unless it serves a map or is submitted again and again. Then
# each child gets it once, as a "head".

_SMALL_HEAD = 250_000  # Above this size, we do not look whether a function has changed.


def _look_at_pickle(own: _OwnModules, func: object, places: Any, classes: Any) -> _Look:
    """Look at a function, and at the script's globals and classes that have travelled with it."""
    look = _Look(own, is_brief=True)
    values = [func]
    for variables, name in places:
        values.append(look.glance.note_name(variables, name))
    for cls in classes.values():
        look.glance.note_contents(_class_dict(cls))
        values += _class_body(cls).values()
    for value in values:
        look.add(value)
    look.glance.finish()
    return look


def _forget_head(children: _Dict, number: int) -> None:
    """Have each child let go of a head when it is next idle.

    This is a finalizer, and never blocks.
    """
    for child in children.copy().values():
        child.to_forget.append(number)
        child.ring()


class _Head(_Notice):
    """A function with its globals as they are now. Children keep it until this is dropped."""

    look = _NOT_YET  # Unless it is large, or may change unseen.

    def __init__(self, maker: _RequestMaker, func: object, packer: _Packer, thorough: bool):
        packer.for_many = True
        number = _next_number()
        super().__init__(
            number,
            _Message(_HEAD, number, maker.pack(packer, func, thorough), packer.files, packer.flags),
        )
        self.packer = packer  # Its memo keeps the function alive, and so its id unique.
        self.sent = packer._sent
        self.conditions = _Context.now(), len(_ever_sent)
        finalize(self, _forget_head, maker.children, number)
        if self.message.size < _SMALL_HEAD and not packer.files:
            look = _look_at_pickle(
                maker.own_modules(),
                func,
                [
                    (variables, name)
                    for (_, name), variables in (self.sent.globals | self.sent.absent).items()
                ],
                self.sent.classes,
            )
            self.look = look if look.is_exact else None
        # It holds something mutable, other than a function or a class. An argument may be that too.
        self.has_data = not (self.look and all(node.is_frozen for node in self.look.met.values()))

    @cached_property
    def memo(self) -> Any:
        """The objects in the pickle by their id, each with its place in pickle's memo."""
        return self.packer.memo.copy()


class _RequestMaker(_Follower):
    """Copies calls into requests for one group, in the callers' threads."""

    def __init__(self, group: _Group, buffers: _BufferPool):
        super().__init__(is_for_life=not group.retries)
        self.buffers = buffers
        self.children = group.children  # The group itself would make a cycle.
        self._queue = group.queue
        self._misses: Any = WeakKeyDictionary()  # How often each function had no head.

    def request(self, kind: int, call: Any) -> _Request:
        """Copy a (function, args, kwargs) call into a request, in the cheapest right way."""
        func, args, kwargs = call
        context = _Context.now()
        method = args[1] if kind == _STREAM else func
        words = {word: word for word in method.split(".")} if type(method) is str else {}
        if type(func) is str:
            if not (settings := self.settings_for(words)).reach.generators and (
                request := self.plain_request(kind, call, (context, settings))
            ):
                return request  # type: ignore[no-any-return]
        elif head := self.cache.kept.get(id(func), [None])[0]:
            is_fresh = head.conditions == (context, len(_ever_sent)) and head.look.glance.is_same()
            settings = is_fresh and self.settings_of(head.packer.settings.reach)
            # An argument that is among the function's globals too must stay so.
            is_apart = not head.has_data or _ATOMS.issuperset(map(type, (*args, *kwargs.values())))
            notices = context, settings, head
            if not settings:
                self.cache.kept.pop(id(func), None)
            elif is_apart and (
                request := self.plain_request(kind, (head.subject, args, kwargs), notices, _BY_HEAD)
            ):
                request.name = _name_of(func)
                self._misses[func] = 0
                return request  # type: ignore[no-any-return]
        packer = self.packer(self.buffers)
        packer.words = words
        return self._full_request(kind, packer, *call)

    def plain_request(self, kind: int, call: Any, notices: Any = (), flags: int = 0) -> Any:
        """Copy a call whose function is a name or a number, or return None if it is not plain."""
        message = _encode_plain(call, kind, _next_number(), flags)
        return message and _Request(message, call[0], notices)

    def _full_request(
        self, kind: int, packer: _Packer, func: Any, args: Any, kwargs: Any
    ) -> _Request:
        """Pickle the whole call, with its function."""
        # Behind others it will wait too, so it shares its function's globals with them.
        packer.for_many = bool(self._queue)
        arguments = _Later(partial(self._begin_arguments, args))
        request = self._wrap(kind, (func, arguments, kwargs), packer)
        with _Ignoring(IndexError):
            if last := self._queue[-1].message:
                request.message.share_with(last)
        # Pickling and loading a function is half of a small task's cost. A head pays only for one
        # that stays as it is, so we try only now and then.
        if (
            type(func) in (FunctionType, BuiltinFunctionType)
            and not packer.has_dice
            and id(func) not in self.cache.kept
            and request.message.size < _SMALL_HEAD
        ):
            misses = self._misses[func] = self._misses.get(func, 0) + 1
            if (
                misses % 64 in (2, 16)
                and (head := _Head(self, func, self.packer(None), False)).look
            ):
                self.cache.keep(id(func), head)
        return request

    def _begin_arguments(self, args: object, pickler: _Packer) -> object:
        """Come before a function's arguments, which are for one task and may be settings too."""
        pickler.for_many = False
        if not (self._is_for_life or _is_plain(args)):
            pickler._settings = self.settings_for(pickler._sent.met)
        return args

    def _wrap(self, kind: int, call: Any, packer: _Packer) -> _Request:
        """Pickle a call, and return its request with the notices that must go ahead of it."""
        message = _encode(call, packer, kind, _next_number())
        request = _Request(message, _name_of(call[0]), (_Context.now(), packer.settings))
        request.keeps = packer._sent
        return request

    def first_request(self, *call: Any) -> _Request:
        """Copy the call that builds each child's object. Later requests leave its globals out."""
        packer = self.packer(self.buffers if self._is_for_life else None)
        packer.is_first = True
        packer.for_many = not self._is_for_life
        return self._wrap(_KEEP, (*call, {}), packer)


class _ReceivedHead:
    """In a child: a function that many tasks share. It is loaded by the first that needs it."""

    # _unpickler: The one that loaded the function, once that has worked.
    func = _unpickler = _glance = _NOT_YET
    next_position = -1  # In a map: the item after the last one that it served.
    _data = b""
    _futile_glances = 0  # How many in a row have seen a change at once.

    def __init__(self, frame: _Frame):
        self.frame = frame
        self._globals: _Dict = {}  # What came with it, by module and name.
        if frame.attachments:
            frame.attachments.is_reusable = True

    @cached_property
    def objects(self) -> Any:
        """The objects in the pickle, by their place in pickle's memo."""
        return self._unpickler.memo.copy()

    def refresh(self) -> None:
        """Make `func` as it was sent. It is loaded again only if it may have changed."""
        if self._glance and self._glance.is_same():
            self._futile_glances = 0
            return
        self._load()
        self._futile_glances += 1
        # A glance costs more than a load, so for a function that always changes we stop trying.
        if self._futile_glances <= 3 and not self.frame.file_count:
            look = _look_at_pickle(
                _own_modules(""),
                self.func,
                [(vars(module), name) for module, name in self._globals],
                self.frame.classes,
            )
            self._glance = look.glance if look.is_exact else None

    def resume(self) -> None:
        """Make `func` as earlier items have left it."""
        if not self._unpickler:
            self._load()
        for (module, name), value in self._globals.items():  # Other tasks bring their own.
            vars(module)[_STAND_IN].admit(vars(module), name, value)

    def _load(self) -> None:
        """Unpickle the function, which also sets its globals.

        After an error it counts as not loaded.
        """
        frame, self._glance, self._unpickler = self.frame, None, None
        self._data = self._data or bytes(frame.payload())
        frame.whole = None  # It would be a second copy.
        frame.arrivals = {}
        unpickler = Unpickler(BytesIO(self._data))
        self.func = frame.load(unpickler, "task", Unpickler.load)
        self._unpickler = unpickler
        self._globals = frame.arrivals
        vars(self).pop("objects", None)

    def discard(self) -> None:
        """Take a large head's data out of the script's globals, where it would stay for good."""
        if self.frame.end > _MIB or self.frame.file_count:
            for (module, name), value in self._globals.items():
                if vars(module).get(name) is value and not _is_definition(value):
                    vars(module)[_STAND_IN].admit(vars(module), name, _MISSING)


# ---- Batches in the child
#
# An item or a result that is immutable travels as itself. Any other is copied at once, since its
# owner may change it, and travels as a list that begins with its pickle.


def _size_if_immutable(value: Any) -> Count:
    """Return about how large a scalar, a string or a tuple of those is. Else return None."""
    if (kind := type(value)) is str or kind is bytes:
        return len(value)
    if kind is tuple and _ATOMS.issuperset(map(type, value)):
        return sum(map(getsizeof, value))
    return 0 if kind in _SCALARS else None


class _BatchRun:
    """Runs the items of one batch. Each result goes into the journal before the next item begins.

    So whatever happens, the parent has all the results so far. The batch's own outcome belongs to
    the item after those: an error, a death, or a result that the journal cannot take.
    """

    def __init__(self, frame: _Frame):
        self._frame = frame
        # `_Batch.begin` has made all these, and `_Map` explains them.
        (
            numbers,
            self._start,
            self._items,
            self._is_spread,
            self._chunksize,
            self._is_afresh,
        ) = unpickle(frame.payload())
        self._heads = [_heads[number] for number in numbers]  # The function, then classes.
        frame.head = self._heads[0]

    def run(self) -> _Message:
        """Run items until the parent says stop, and at least one chunk. Return the reply."""
        number = self._frame.number
        func = None
        shared = memoryview(_scratch)[_PROGRESS.size : _JOURNAL_START].cast("q")
        _scratch.seek(_JOURNAL_START)
        for position, item in enumerate(self._items, self._start):
            if func is None or self._is_afresh or type(item) is list:
                func, item, dice = self._prepare(item, position)
            if _is_timed:
                _note_progress(number, _RUNNING)
            if dice:
                result = _call_with_dice(dice, position, func, item if self._is_spread else [item])
            else:
                result = func(*item) if self._is_spread else func(item)
            if type(result) not in _SCALARS and type(result := self._copy(result)) is _Message:
                break
            try:
                _scratch.write(marshal.dumps(result, 2))
            except ValueError:  # The journal is full.
                data = result[0] if type(result) is list else pickle.dumps(result, 5)
                result = _Message(_VALUE, number, [data], (), _NEEDS_CODE)
                break
            # The count comes before the look at the stop. `_Batch.run_on` relies on that.
            shared[0] += 1
            if shared[1] >= number and (shared[1] > number or not (position + 1) % self._chunksize):
                break
        self._frame.head.next_position = position + 1
        is_done = type(result) is not _Message
        _note_progress(number, _FINISHED if is_done else _REPLYING)
        if self._frame.attachments:
            self._frame.attachments.close()
        return _Message(_DONE, number, []) if is_done else result

    def _prepare(self, item: Any, position: int) -> Any:
        """Return the function, with fresh globals if a chunk begins; the item; and their dice."""
        frame = self._frame
        if _is_timed:
            _note_progress(frame.number, _LOADING)
        is_first = position == self._start
        is_due = self._is_afresh and (
            not position % self._chunksize or (is_first and position != frame.head.next_position)
        )
        for head in self._heads if is_due or is_first else ():
            (head.refresh if is_due else head.resume)()
        if type(item) is list:
            if frame.attachments:
                frame.attachments.places = item[1]
            item = frame.load(_ItemUnpickler(BytesIO(item[0])), "task", _ItemUnpickler.load)
        # Which of the later heads a batch has depends on timing, so the earlier ones count more.
        dice = [head.frame.dice for head in reversed(self._heads) if head.frame.dice]
        if frame.dice or _kept_dice.copies:
            dice.append(vars(frame).pop("dice", None) or _Dice())
        return frame.head.func, item, dice

    def _copy(self, result: Any) -> Any:
        """Return a result as it travels, so that the next item cannot change it."""
        result = _event_loop.finish(result)
        if (size := _size_if_immutable(result)) is not None and size < _JOURNAL_BYTES:
            return result
        _note_progress(self._frame.number, _REPLYING)
        if plain := _pack_plain(result):
            return [plain[0]]
        packer = _Packer(_parent.buffers)
        packer._known_classes = _first_classes, *(head.frame.classes for head in self._heads)
        message = _encode(result, packer, _VALUE, self._frame.number)
        return (
            message
            if packer.files or message.size > _JOURNAL_BYTES
            else [b"".join(message.parts[1:])]
        )


# ---- The child's loop


def _note_progress(number: int, phase: int) -> None:
    _scratch[: _PROGRESS.size] = _PROGRESS.pack(number, phase, _now())


def _call_method(obj: Any, method: Any, args: Any, kwargs: Any) -> Any:
    """Call a method of a worker's object, given by its dotted name or as a function."""
    if not isinstance(method, str):
        return method(obj, *args, **kwargs)
    obj = attrgetter(method)(obj)
    if not callable(obj):
        raise TypeError(
            f"{method!r} is of type {type(obj).__name__}, not a method; "
            f"read it with worker.call(lambda obj: obj.{method})"
        )
    return obj(*args, **kwargs)


def _call_with_dice(all_dice: _List, position: int, func: _Func, args: Any) -> Any:
    """Run a task with its own streams, and check afterwards what it has drawn from copies."""
    for dice in all_dice:
        dice.deal(position)
    result = _event_loop.finish(func(*args))
    for dice in *all_dice, _kept_dice:
        dice.check(any(each.may_seed for each in all_dice))
    return result


def _build(frame: _Frame) -> Any:
    """Make the call that builds the child's object. The globals that it brings stay."""
    global _first_classes, _has_begun
    _catch_up(_BEFORE_LOAD)
    func, args, _ = frame.decode("task")
    # The globals and classes that have arrived so far are our own from now on.
    for module in _stand_ins.values():
        stand_in = vars(module)[_STAND_IN]
        stand_in.owned.update(stand_in.arrived)
    for identity in _identities.copy().values():
        identity.follows_sender = False
    _first_classes = frame.classes
    dice = frame.dice or _Dice()
    _catch_up(_AFTER_LOAD)
    _has_begun = True
    frame.whole = None  # A large payload need not stay.
    dice.deal(_child_number)
    dice.call_noting_seeds(lambda: _kept.append(_event_loop.finish(func(*args))))
    _kept_dice.copies |= dice.copies  # Later requests may draw from them.
    _kept_dice.check(dice.may_seed)


def _run_call(frame: _Frame, func: Any, args: Any, kwargs: Any) -> Any:
    """Make a call that has been loaded. Its timeout counts from here."""
    if _is_timed:
        _note_progress(frame.number, _RUNNING)
    if frame.kind == _METHOD:
        return _call_method(_kept[0], func, args, kwargs)
    return getattr(_producers, func)(*args) if frame.kind == _STREAM else func(*args, **kwargs)


def _run_request(wire: _Wire, frame: _Frame) -> _Message:
    """Act on the notices, load the call, make it, and return the reply. Note each phase."""
    if frame.kind == _BATCH:  # First, or the parent would take the last journal for this one's.
        _COUNT.pack_into(_scratch, _PROGRESS.size, 0)
    _note_progress(frame.number, _LOADING)
    if frame.kind == _KEEP:
        result = _build(frame)
    else:
        if _pending:
            _catch_up(_BEFORE_LOAD, _AFTER_LOAD)
        if frame.kind == _BATCH:
            return _BatchRun(frame).run()
        result = _load_and_call(frame)
    if _is_timed:
        _note_progress(frame.number, _REPLYING)
    return _encode_plain(result, _VALUE, frame.number) or _encode(
        result, _reply_packer(wire, frame), _VALUE, frame.number
    )


def _load_and_call(frame: _Frame) -> Any:
    """Return the result of a request that is neither a _KEEP nor a _BATCH."""
    global _has_begun
    func, args, kwargs = frame.decode("task")
    if frame.flags & _BY_HEAD:
        head = _heads[func]
        head.refresh()
        func = head.func
        frame.classes = head.frame.classes
    _has_begun = True
    frame.whole = None  # A large payload need not stay while the call runs.
    dice = _producers.dice_for(args, frame.dice) if frame.kind == _STREAM else frame.dice
    if dice or _kept_dice.copies:
        return _call_with_dice([dice or _Dice()], 0, _run_call, (frame, func, args, kwargs))
    return _event_loop.finish(_run_call(frame, func, args, kwargs))


def _serve_frame(wire: _Wire) -> None:
    """Wait for the next frame, and act on it. Its memory goes when this returns."""
    wire.await_frame()
    if (frame := wire.take()).kind == _NOTICE:
        _pending.append(frame)
    elif frame.kind == _HEAD:
        _heads[frame.number] = _ReceivedHead(frame)
    elif frame.kind == _FORGET:
        _heads.pop(frame.number).discard()
    else:
        _answer(wire, frame, _run_request)


def _serve_frames(wire: _Wire) -> None:
    """Serve frames until the parent closes the wire."""
    _let_signals_in()
    _note_progress(-1, _LOADING)  # We are no longer starting.
    with _Ignoring(ProcConnectionDied, OSError):  # We are dismissed, or a task's fork came here.
        while wire.sock.wait(_NEVER):  # This is quicker than a read that would block.
            _serve_frame(wire)


def _serve(wire: _Wire, lifeline: _Socket, scratch: _File, role: _Names) -> int:
    """Be a child: answer requests until the parent has no more. Return the exit status."""
    global _ask_again, _call_parent, _child_number, _is_timed, _log_title
    global _parent, _parent_pid, _scratch, _upcall_wires
    _parent = _private(wire)
    _ties[:] = lifeline, scratch
    _scratch = mmap.mmap(scratch.fileno(), _BOOT_START)
    _show_title(role["title"])
    _log_title = f"{role['title']}-{getpid()}"
    _child_number = role["number"]
    _is_timed = role["timed"]
    _upcall_wires = dict.fromkeys(range(1, 5))
    _call_parent = _ask_parent
    _parent_pid = role["parent"]
    _ask_again = partial(wire.send, _Message(_AGAIN, 0, []))
    _renew_room()
    if _TRACKER in _modules:
        _adapt_tracker(_modules[_TRACKER])
    elif not _WINDOWS:
        sys.meta_path.insert(0, _TrackerHook())
    if role["logs"]:
        _begin_forwarding()
    status = 0
    me = getpid()
    try:
        try:
            # On Windows, a cancel can interrupt us from here on.
            _tie_to_parent(wire.sock, lifeline, scratch, _is_timed)
            _serve_frames(wire)
        finally:
            signal(SIGINT, lambda *_: None)  # One is enough to make us leave.
    except KeyboardInterrupt as error:
        status = -SIGINT
        with _ignoring_os_errors:
            os.write(scratch.fileno(), _traceback_text(error).encode(errors="replace"))
    except SystemExit as error:
        status = error.code & 255 if isinstance(error.code, int) else int(error.code is not None)
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
    if getpid() == me:
        # Not before the exception is gone, since its frames may hold views and locks of the object.
        _producers.close_all()
        _event_loop.close()
        _flush_prints()
        with _Ignoring(OSError, EOFError):  # Our threads may delay the exit itself.
            wire.send(_Message(_EXIT, status, []))
        _close_at_exit(wire.sock)
    return status


def _serve_forked(sock: _Socket, call: Any, role: Any, lifeline: _Socket, scratch: _File) -> int:
    """Be the child of `fork=True`, which first drops its copy of the parent's state."""
    global _depth, _event_loop, _first_classes, _has_begun, _heads, _is_exiting, _is_forked
    global _kept, _own_generators, _pending, _pinned, _producers, _surroundings
    _depth += 1
    _is_forked = True
    _is_exiting = _has_begun = _serving.is_calling_up = False
    _serving.own = _surroundings = None
    _kept, _pending, _pinned, _heads, _first_classes, _own_generators = [call], [], (), {}, {}, {}
    inherited, _event_loop = _event_loop, _EventLoop()
    _event_loop.inherited = inherited
    _producers = _Producers(_kept, _event_loop)
    _kept_dice.copies.clear()
    status = _serve(_Wire(sock), lifeline, scratch, role)
    if status == 0:
        threading._shutdown()  # type: ignore[attr-defined]
    _end_children(interrupted=status < 0)
    _flush_prints()
    return status


# ---- The parent's core

_TICK = 0.005  # How long a borrower waits for its reply.
# Why a child is stopping.
_DISMISSED, _LOST, _CANCELLED, _TIMED_OUT, _ABORTED = range(1, 6)
_owed: _Set = set()  # Our exit waits for these. Each leaves after its callbacks.
_groups: _Set = set()  # Those that have not ended.


class _Serving(threading.local):
    """What this thread is doing, so that it never waits for something that waits for it."""

    own: object = None  # It is the thread of one of this group's children.
    blocked: _Tuple = ()  # It runs upcalls for which these groups wait.
    is_calling_up = False  # In a child: it is in the middle of an upcall.


_serving = _Serving()


class _Request:
    """One call on its way to a child, and then its outcome.

    It has no lock, so no interrupt can harm it. Of threads that race to decide whether it runs, or
    how it has ended, the first `setdefault` wins.
    """

    # runs: It has begun, or else it has been cancelled.
    # outcome: Its value and its error.
    # lender: The child to which its caller has sent it, until it is collected.
    # upcalls: While its caller waits: the wires on which the child's calls come.
    # keeps: The classes that its reply may name by their tokens alone.
    runs = outcome = lender = upcalls = keeps = _NOT_YET
    # is_raw: Its value is the reply's frame, which its owner loads.
    # is_vital: Its failure ends the group. Nobody waits for its own error, unless it is raw.
    # is_aborted: The child that runs it is to be killed.
    # is_dropped: Nobody can ask for its error, so that is printed.
    is_raw = is_vital = is_aborted = is_dropped = False
    retries = 0  # How many children have died before they began it.

    def __init__(self, message: Any = None, name: str = "", notices: Any = ()):
        self.message = message  # Dropped as soon as it cannot be needed again.
        self.name = name  # Its function's, for errors.
        self.notices = notices  # What the child must have been told first.
        self.number = message and message.number
        self.waiters = _Waiters()
        self.callbacks: _Queue = deque()  # Each is a function and its arguments.

    def weight(self) -> int:
        """Return how many children it could keep busy."""
        return not self.outcome

    def begin(self) -> Any:
        """Mark it as running and return its message, unless it has been cancelled or has ended."""
        return vars(self).setdefault("runs", True) and self.message

    def cancel(self) -> bool:
        """End it unless it has begun, and tell whether it is cancelled."""
        if not vars(self).setdefault("runs", False):
            self.end()
        return not self.runs

    def end(self, value: Any = None, error: _Error = None) -> None:
        """Give it its outcome, and run its callbacks. Repeating this mends an interrupted call."""
        vars(self).setdefault("runs", True)
        vars(self).setdefault("outcome", (value, error))
        self.message = None
        # A raw reply has yet to be loaded, and may name the classes in these.
        if not self.is_raw:
            self.keeps = self.notices = ()
        if self.callbacks:
            self.waiters.ring()  # Whoever waits for the outcome need not wait for these.
            for func, *args in _popping(self.callbacks):
                func(*args)
        _owed.discard(self)
        self.waiters.ring()

    def wait(self, deadline: float = _NEVER) -> Any:
        """Wait for its outcome, and tell whether that has come before the deadline."""
        return self.waiters.wait(lambda: self.outcome, deadline)

    def load(self) -> Any:
        """Return its outcome, with a raw reply loaded."""
        value, _ = self.outcome
        return _load_reply(value) if type(value) is _Frame else self.outcome

    def collect(self, patience: float) -> None:
        """If it was sent on a loan, try to read its reply in this thread. Else ring its child."""
        child = self.lender
        self.lender = None
        if child and not child.collect(self, _now() + patience):
            child.ring()

    def run_on(self, child: _Child) -> None:
        """In the child's thread, once it has been sent: wait for the reply, and end with it."""
        child.await_reply()
        frame = child.take_reply()
        group = child.group
        # A stream's child is not to wait while we load an item and wake its reader.
        if self.is_raw and child.send_next():
            child.turn(0)
        if not frame:
            group.on_death(child, self)
        # A raw reply's owner may take long, and descriptors must not pile up.
        elif self.outcome or (self.is_raw and (self.upcalls is not None or not frame.file_count)):
            group.settle(self, frame, None)
        else:
            group.settle(self, *_load_reply(frame))


class _Child:
    """One process and its thread. Other threads set a flag and `ring`, or use its `loan`."""

    # process: These three come with `open`.
    # request: What it is doing. It is deleted when it is done, for `borrow` to set.
    # _answered: The request before that, while the thread ends it.
    # _declared: The status with which it said that it would exit.
    process = wire = _bell = request = _answered = _reply = _declared = _NOT_YET
    # reason: Why it is stopping. Once it has one, it gets no more requests.
    # served: How many replies the thread has read.
    # _last_borrowed: The number of the last request that a caller has sent.
    reason = served = _last_borrowed = 0
    kill_time = _NEVER
    # is_wanted_dead: The user has asked for its end, so that is no failure.
    # is_dead: It has been reaped, and all that it had sent has been read.
    # is_lent: Its thread leaves the socket to callers.
    is_wanted_dead = is_dead = is_lent = _is_at_eof = False
    _stack = ""  # Where it was at its timeout.
    _last_transfer = 0.0  # When data last moved on the wire.

    def __init__(self, group: _Group, place: object):
        self.group: Any = group
        self.place = place  # Its key in `group.children`.
        self.briefing = _Briefing()
        self.to_forget: _Queue = deque()  # The heads that it is to let go of when it is idle.
        self._outbox: _Queue = deque()  # Messages, which `turn` writes as the socket takes them.
        self._sent = [0]  # The running total of the first one's bytes.
        self._channels: _Dict = {}  # The wires of its upcalls, by their numbers.
        # On offer, this is {what it knows: True}. With a caller's request out, it is {that request:
        # what it knows}. Whoever pops the entry has the socket.
        self._loan: _Dict = {}

    def ring(self) -> None:
        """Have its thread look at the flags and the queue. Never blocks."""
        if bell := self._bell:
            bell.ring()

    def is_free(self) -> bool:
        """One that is starting counts too, since it will come for a request."""
        return not (self.reason or (self.request and self.served))

    # ---- Starting and ending

    def live(self) -> None:
        """Be its thread. If that fails, so do the group and all who wait for it."""
        group = _serving.own = self.group
        try:
            group.serve(self)
        except BaseException as error:
            failure = RuntimeError(f"the thread that looks after {group.name!r} failed: {error!r}")
            failure.__cause__ = error
            _Group.fail(group, failure, seen=any(requests := [self._answered, self.request]))
            for request in filter(None, requests):
                request.end(error=failure)
        finally:
            self.close()
            del group.children[self.place]
            self.group = None  # It would hold the group's results in a cycle.
            group.dispatch()

    def open(self) -> _Dict:
        """Make its descriptors, and return what it must know of its role."""
        self.process = _Process()
        self._bell = _Bell()
        ours, self._theirs = _private_pair()
        self.wire = _private(_Wire(ours))
        # The title goes on the command line, which takes only what the locale can spell.
        encoding = getfilesystemencoding()
        return dict(
            title=str(self.group.title)[:200]
            .replace("\0", " ")
            .encode(encoding, "replace")
            .decode(encoding),
            timed=self.group.timeout is not None,
            logs=_logs_are_forwarded,
            parent=getpid(),
            number=next(self.group.child_numbers),
        )

    def spawn(self, launch: _Launch, env: _Dict) -> None:
        """In its own thread: start a fresh interpreter."""
        role = self.open()
        self.process.spawn(self._theirs, launch, role, env)

    def fork(self, call: _Func) -> None:
        """In the caller's thread, which is the one that the copy is to have."""
        _require_posix("fork=True")
        _identify_classes()
        role = self.open()
        self.process.fork(partial(_serve_forked, self._theirs, call, role))

    def serve(self, first: _Request) -> None:
        """Run `first` in the started process, and then requests for as long as there are any."""
        self._theirs.close()  # A copy left here would hide EOF.
        self.process.watch()
        self.run(first)
        while self.served <= self.group.tasks_each and self._take_request():
            self.request.run_on(self)

    def run(self, request: _Request) -> None:
        """Send a request that is in no queue, and wait for its end."""
        if self._send(request):
            request.run_on(self)

    def stop(self, reason: int, grace: float) -> None:
        """Give it no more requests, and kill it after `grace`. Only the first reason counts."""
        if not self.reason:
            self.reason = reason
            self.kill_time = min(self.kill_time, _deadline(grace))

    def cancel(self, kill_time: float) -> None:
        """Interrupt it, unless it is stopping already, and kill it at `kill_time`."""
        if not self.reason:
            self.reason = _CANCELLED
            self.process.interrupt()
            self.process.resume()
        self.is_wanted_dead = True
        self.kill_time = min(self.kill_time, kill_time)

    def dismiss(self, deadline: float = _NEVER) -> None:
        """Tell it that no more requests will come, and wait. It ends when its threads have."""
        self._answered = None  # Those threads may wait for EOF on a socket in its last result.
        self.stop(_DISMISSED, _THREAD_GRACE if self.group.failure else self.group.ends_by - _now())
        self.wire.sock.hang_up(SHUT_WR)
        self.process.resume()
        self.group.dispatch()  # It may have been rung for a request.
        while not self.is_dead and _left(deadline):
            self.turn(deadline)

    def death(self, request: Any) -> Any:
        """Describe how it has ended."""
        process = self.process
        label = f"{request.name if request else self.group.title!r} (pid {process.pid})"
        stack = self._stack + process.new_stacks()
        if self.reason == _TIMED_OUT:
            where = f". It was here:\n{stack.rstrip()}" if stack else ""
            message = f"{label} was killed after its timeout of {self.group.timeout} s{where}"
            return ProcTimeout(message, process.pid, stack)
        code = process.exitcode if self._declared is None else self._declared
        when = "before it returned" if request else "while idle"
        if not process.progress()[0]:
            when = "while starting" + (f"; can {sys.executable} run?" if (code or 0) > 0 else "")
        elif code == -9 and not process.killed:
            when += "; was it out of memory?"
        message = f"{label} {_describe_exit(code)} {when}\n{stack}".rstrip()
        return ProcDied(message, process.pid, stack, code)

    def close(self) -> None:
        """Kill and reap it if it still lives, and release all that it held."""
        # The wire is only dropped: a borrower that is in the middle of a call still holds it.
        self.wire = self._bell = self._theirs = self.request = self._answered = _NOT_YET
        self._outbox.clear()
        self._channels.clear()
        if (process := self.process) and not process.is_closed:
            process.close()

    # ---- Requests

    def _take_request(self) -> object:
        """Wait until it has been sent a request, or return False if it is to have no more."""
        group = self.group
        self._answered = None
        pause_ends = _deadline(group.pause)
        may_lend = group.lends and not self._channels  # Nobody would hear its threads' upcalls.
        while not (self.request or self.reason):
            is_open = group.accepting  # Before the look at the queue, or its last would be missed.
            if self.send_next() or not is_open:
                break
            if may_lend and not (self._outbox or self.wire.has_begun()):
                may_lend = False
                self._lend()
            elif _left(pause_ends):
                self.turn(pause_ends)
            else:
                group.on_pause()
        if group.queue:  # A caller may have taken us for free, and so rung no other.
            group.dispatch()
        return self.request

    def send_next(self) -> bool:
        """Put the queue's next request into the outbox, or return False if there is none for it."""
        for number in _popping(self.to_forget):
            if self.briefing.subjects.pop(number, None):
                self._outbox.append(_Message(_FORGET, number, []))
        is_ending = self.reason or self.is_wanted_dead or self.group.is_doomed()
        return not is_ending and any(map(self._send, _popping(self.group.queue)))

    def _send(self, request: _Request) -> bool:
        """Put a request into the outbox behind its notices, or return False if it has ended."""
        self.request = request
        notices = request.notices
        if not (message := request.begin()):
            del self.request
            request.end()
            return False
        self._outbox += *self.briefing.news(notices or request.notices), message
        if not self.group.retries:
            request.message = None  # It may hold descriptors whose peers wait for EOF.
        return True

    def await_reply(self, deadline: float = _NEVER) -> bool:
        """Wait until it has replied or died, or return False at the deadline."""
        self._last_transfer = _now()
        is_building = self.group.maker.is_lasting and not self.served  # That has no timeout.
        next_check = _NEVER if is_building else _deadline(self.group.timeout)
        while not (self._reply or self.is_dead):
            if self.request.is_aborted:
                self.stop(_ABORTED, 0)
            if not _left(deadline):
                return False
            self.turn(min(deadline, next_check))  # First, since a reply beats a timeout.
            if next_check < _NEVER and not self._reply:
                next_check = self._check_timeout(_seconds(self.group.timeout))
        return True

    def take_reply(self) -> Any:
        """Return the reply, if there is one.

        The child is free before its request ends, or one call after another would make a pool grow.
        """
        frame = self._reply
        self._reply = None
        self._answered = vars(self).pop("request")
        self.served += frame is not None
        return frame

    def _check_timeout(self, timeout: float) -> float:
        """Kill it if it is overdue, or return when to look again.

        This goes by the child's own notes, since we may have been busy or stopped.
        """
        process = self.process
        limit = timeout
        number, phase, since, _ = process.progress()
        if number != self.request.number:
            phase = _LOADING
            since = 0
        if phase != _RUNNING:
            since = max(since, self._last_transfer)
            process.reap()
            if not process.stopped:
                limit = max(limit, self.group.load_allowance if phase == _LOADING else _ALLOWANCE)
        if _now() < since + limit:  # It may begin to run at any moment.
            return min(since + limit, _deadline(max(timeout, 0.01)))
        if not (self.reason or process.ended):
            self.stop(_TIMED_OUT, 0)
            process.stop_batch(maxsize)  # While we wait for the stack, no other item is to begin.
            process.resume()
            self._stack = process.stack(is_urgent=True) if number else ""  # Or it has no handler.
        return _NEVER

    # ---- The one place where its thread sleeps

    def turn(self, deadline: float) -> None:
        """Act on the flags and write; sleep until something happens; then reap and read."""
        group, process, sock = self.group, self.process, self.wire.sock
        if not self.reason:
            deadline = min(deadline, group.patience)
            if not _left(group.patience):
                group.cancel(5 * _GRACE)  # A stream's `finally` blocks have yet to run.
        if group.kill_time < _NEVER:
            self.cancel(group.kill_time)
        try:
            while self._outbox and self._outbox[0].write(sock, self._sent):
                self._outbox.popleft()
                self._sent = [0]
        except OSError:
            self._outbox.clear()
            self.stop(_LOST, _GRACE)
        if not process.killed:
            deadline = min(deadline, self.kill_time)
            if not _left(self.kill_time):
                process.kill()
        if not process.exit_watch:
            deadline = min(deadline, _deadline(0.002 if self._is_at_eof else 0.1))
        ready = self._poll(
            deadline, 0 if self._is_at_eof else _READABLE | _WRITABLE if self._outbox else _READABLE
        )
        if ready.pop(sock.fileno(), None) is not None:
            self._last_transfer = _now()
        is_dead = bool(ready or not process.exit_watch) and process.reap()
        while self._read() and is_dead:
            pass
        if is_dead:
            self.is_dead = True
            self.stop(_LOST, 0)
            if self.reason != _DISMISSED or self.is_wanted_dead:
                process.sweep()

    def _poll(self, deadline: float, events: int) -> _Dict:
        """Wait for the bell, the death, or these events of the socket. Return what has come."""
        poller = _new_poller()
        bell = self._bell
        poller.register(bell.near.fileno(), _READABLE)
        if self.process.exit_watch:
            poller.register(self.process.exit_watch, _READABLE)
        if events:
            poller.register(self.wire.sock.fileno(), events)
        ready = dict(poller.poll(_left(deadline) * 1000))
        if bell.near.fileno() in ready:
            bell.hear()
        return ready

    def _read(self) -> bool:
        """Act on the next frame, and return False if none is whole."""
        try:
            if self._is_at_eof or not self.wire.read():
                return False
        except OSError:
            self._is_at_eof = True
            self.stop(_LOST, _GRACE)
            return False
        if (frame := self.wire.take()).kind == _AGAIN:
            self.briefing.start_over()
        elif frame.kind == _UPCALL:
            # After an error its wire is closed, and the child's call fails.
            with _Ignoring(OSError, KeyError):
                self._pass_on(frame.number, *frame.decode())
        elif frame.kind == _EXIT:
            self._declared = frame.number
            self.stop(_LOST, _GRACE)
        elif self.reason != _TIMED_OUT:
            self._reply = frame
        return True

    def _pass_on(self, number: int, wire: _Wire, is_nested: bool) -> None:
        """Give an upcall to a thread that waits for this child, or else to a new one."""
        group = self.group
        wire = wire or self._channels[number]
        self._channels[number] = number and _private(wire)
        for request in (self.request, *islice(() if group.retries else group.queue.copy(), 1)):
            if (upcalls := request and request.upcalls) is not None and not (
                request.outcome or is_nested
            ):
                upcalls.append(wire)
                request.waiters.ring()
                if request.upcalls is None:  # Its caller has given up just now.
                    wire.close()
                return
        # In a pool, a call from one child does not hold up the others.
        if not _start_thread(_serve_upcall, wire, None if group.retries else group):
            wire.close()

    # ---- The loan

    def _lend(self) -> None:
        """Leave the socket to callers, until we are rung or they do not use it for two ticks."""
        self.is_lent = self._loan[self.briefing.knows] = True
        seen = None
        while seen != (seen := self._last_borrowed) and not self._poll(_deadline(2 * _TICK), 0):
            pass
        while _attempt(self._loan.popitem)[1]:
            sleep(0)  # A borrower is in the middle of its step.
        self.is_lent = False

    def borrow(self, request: _Request) -> bool:
        """In a caller's thread: send a small request, if the child is on offer and knows enough."""
        knows = self.briefing.knows
        wire = self.wire
        if not (
            wire and knows in self._loan and knows.issuperset(map(_serial_of, request.notices))
        ):
            return False
        is_sent, error = _attempt_all(
            partial(self._loan.pop, knows, False),
            partial(vars(self).setdefault, "request", request),
            partial(self._loan.setdefault, request, knows),
            partial(wire.sock.send, request.message.rest(0), _SEND_FLAGS),
        )
        if error:
            wire.sock.hang_up()  # Its thread takes that for the child's loss.
        elif not is_sent:
            return False
        request.lender = self
        self._last_borrowed = request.number
        request.begin()
        return True

    def collect(self, request: _Request, deadline: float) -> object:
        """In a caller's thread: end a request with its reply, if that is simple and in time."""
        wire = self.wire
        if not (wire and request in self._loan and wire.sock.wait(deadline)):
            return False
        data = _attempt(wire.sock.recv, _SENT_WHOLE, MSG_PEEK)[0]
        # This second look shows that those were the reply's first bytes.
        if not (data and len(data) >= _SMALLEST_OTHER and (knows := self._loan.get(request))):
            return False
        frame = _Frame(data).read_header()
        # Loading it here must import nothing. So its flags are 0, or _NEEDS_NUMPY, which is 1.
        is_simple = frame.flags <= ("numpy" in _modules)
        if (
            frame.kind != _VALUE
            or frame.end > len(data)
            or frame.file_count
            or not (is_simple or request.is_raw)
        ):
            return False
        request.end(unpickle(frame.payload()) if is_simple else frame)
        is_done, error = _attempt_all(
            partial(self._loan.pop, request, False),
            partial(wire.sock.recv, max(frame.end, _SMALLEST_OTHER)),
            partial(vars(self).pop, "request"),
            partial(self._loan.setdefault, knows, True),
        )
        if error:  # The child has died, and its thread waits for the loan.
            self._loan[request] = knows
        return is_done


def _serve_upcall(wire: _Wire, blocked: object) -> None:
    """Read a child's call, make it in this thread, and reply. If that is cut short, refuse it."""
    outer = _serving.blocked
    try:
        _serving.blocked = *outer, blocked
        wire.await_frame()
        _answer(wire, wire.take(), _run_upcall)
    except BaseException as error:
        wire.close()  # The child's call raises ProcConnectionDied.
        if _is_interrupt(error) or not isinstance(error, OSError | ProcConnectionDied):
            raise
    finally:
        _serving.blocked = outer


class _Service:
    """What a handle stands for: a group, or an object in this process."""

    name: str
    accepting = True  # It takes new work. Any thread may clear this.
    # is_over: Its children are gone.
    # is_foreign: This process is a forked copy of the owner.
    is_over = is_foreign = False
    failure = _NOT_YET  # Why it takes no more work, if an error is the reason.
    finish: _Func  # Closes it, or with `cancel=True` cancels it, and waits for its end.

    def check_owner(self) -> None:
        """Raise RuntimeError in a forked copy, which has neither our threads nor our sockets."""
        if self.is_foreign:
            raise RuntimeError(f"{self.name!r} belongs to the process that this is a fork of")

    def check_failure(self) -> None:
        if self.failure:
            raise self.failure.take()

    def check_open(self) -> None:
        """Raise the reason why it takes no work, if it takes none."""
        if not self.accepting:
            self.check_owner()
            self.check_failure()
            raise self._shut_down()

    def _shut_down(self) -> Exception:
        return RuntimeError(f"{self.name!r} has been shut down, and takes no more work")

    def conclude(self, *, cancel: bool = False) -> None:
        """Cancel; or else finish, and raise an error that nobody has seen."""
        self.finish(cancel=cancel)
        if self.failure and not (cancel or self.failure.seen or self.is_foreign):
            self.check_failure()


class _Group(_Service):
    """A queue of requests and the children that serve it.

    Its two subclasses say how children come: `_SingleGroup` has one for life, and `_PoolGroup`
    replaces them. Any thread may change one thing, and then calls `dispatch`.
    """

    serve: _Func  # Is the life of one child, in its thread.
    on_death: _Func  # Deals with the request of a child that has ended without a reply.
    lends = True  # Idle children lend their sockets.
    retries = False  # A request may go to a second child, so it keeps its message.
    # tasks_each: How many requests a child gets after its first.
    # kill_time: Once it is cancelled: when its children are killed.
    # ends_by: When a dismissed child is killed if it has not ended.
    # patience: When it is cancelled if its last request has not begun.
    tasks_each = kill_time = ends_by = patience = _NEVER
    load_allowance = _ALLOWANCE  # The least time that a timeout leaves for loading a request.
    # last: Follows the queue at an orderly end.
    # pause: How long a child is idle before it calls `on_pause`.
    last = pause = _NOT_YET
    on_pause: _Func

    def __init__(self, name: str, timeout: Seconds = None, buffers: int = 4):
        _refuse_gevent()
        if _depth >= _MAX_DEPTH:
            raise RecursionError(
                f"children are nested more than {_MAX_DEPTH} deep; "
                "does a module start a child when it is imported?"
            )
        self.name = self.title = name  # The latter is its children's.
        self.timeout = timeout  # For each request.
        self.queue: _Queue = deque()  # The requests that no child has yet.
        self.children: _Dict = {}  # Each from before its thread starts to its end.
        self.child_numbers = counter()
        self.maker = _RequestMaker(self, _BufferPool(buffers))
        self.waiters = _Waiters()  # Those who wait for its end.
        self._settling = _Lock()  # Only children's threads take it, so callbacks run one by one.

    # ---- In any thread

    def open(self) -> None:
        """Make it known to our exit and to forks. From here on it lives until `_end`."""
        _end_children_at_exit()
        _groups.add(_on_fork(self))

    def _after_fork(self) -> None:
        """In a forked copy: disown the children and the work, which are the parent's."""
        self.is_foreign = True
        self.accepting = False
        self.children.clear()
        _groups.clear()
        _owed.clear()

    def submit(self, request: _Request) -> None:
        """Send a request if a socket is on offer, or else queue it. Never waits."""
        self.check_open()
        try:
            if _exit_takes_on_work():
                _owed.add(request)
            must_queue = self.queue or request.message.files or request.message.size > _SENT_WHOLE
            # This is no loop, since an interrupt at the end of a round could skip the clean-up.
            if must_queue or not any(map(_Child.borrow, self.each_child(), repeat(request))):
                self.queue.append(request)
                self.dispatch()
        except BaseException:
            request.cancel()  # Nobody will get its future.
            raise

    def dispatch(self) -> None:
        """Ring children, add one, or end the group, as its state asks. Never blocks."""
        # In this order. Or else work that has just been accepted is missed, or a request that a
        # child has just taken counts twice.
        is_open = self.accepting
        children = self.each_child()
        free = list(filter(_Child.is_free, children))
        wanted = [child for child in free if child.served][: len(self.queue)]
        for child in children:
            if child.is_lent or child in wanted or not is_open:
                child.ring()
        if not (self._grow(len(free)) or children or self.children or is_open or self.is_foreign):
            self._end()

    def each_child(self) -> _Items:
        """Return a copy, since the children's threads add and remove them."""
        return self.children.copy().values()

    def _grow(self, free: int) -> bool:
        """Add a child if there is work for one, and tell whether there is."""
        return False

    def _add(self, child: _Child) -> None:
        """Give a child its place and its thread, unless another has taken that place just now."""
        # `self.children.setdefault(child.place, child) is child` as a C function.
        holders = map(self.children.setdefault, [child.place], [child])
        try:
            _start_thread_if(
                map(is_, holders, [child]).__next__, child.live, f"taskproc: {self.title}"
            )
        except RuntimeError as error:
            if not _is_interrupt(error):
                del self.children[child.place]
            raise

    def _drop_queue(self) -> None:
        """End the queued requests with the reason why they will never run."""
        for request in _popping(self.queue):
            error: BaseException = self._shut_down()
            if self.failure:
                error = self.failure.error if request.is_vital else self.failure.take()
            elif self.kill_time < _NEVER:
                request.__dict__.setdefault("runs", False)
                error = ProcDied(f"{self.name!r} was cancelled before this call began")
            request.end(error=error)

    def _end(self) -> None:
        """Once the last child is gone: free all, and wake those who wait. It can be repeated."""
        try:
            self._drop_queue()
            self.maker.clear()
            self.maker.buffers.close()
        finally:
            self.is_over = True
            self.waiters.ring()
            _groups.discard(self)

    def is_doomed(self) -> object:
        """Tell whether its queue will never run."""
        return self.failure or self.kill_time < _NEVER

    def check_can_wait(self) -> None:
        """Raise RuntimeError if this thread would wait for something that waits for this thread."""
        if self.is_foreign or self is _serving.own or self in _serving.blocked:
            self.check_owner()
            raise RuntimeError(f"cannot wait for {self.name!r} while it waits for this very call")

    def wait_for(self, request: _Request, timeout: Seconds = None) -> bool:
        """Wait for a request's outcome, and tell whether that has come in time."""
        if not request.outcome:
            self.check_can_wait()
        return request.wait(_deadline(timeout))  # type: ignore[no-any-return]

    def join(self, timeout: Seconds = None) -> None:
        """Wait until every child is gone. In a forked copy or a done-callback, return at once."""
        deadline = _deadline(timeout)
        if not (self.is_over or self.is_foreign or self is _serving.own):
            self.check_can_wait()
            self.waiters.wait(lambda: self.is_over, deadline)

    def close(self) -> None:
        """End the group once its queue is done. Never blocks, so finalizers may call it."""
        self.accepting = False
        self.dispatch()

    def cancel(self, grace: float = _GRACE) -> None:
        """Drop the queue, interrupt the children, and kill them after `grace`. Does not wait."""
        self.kill_time = min(self.kill_time, _deadline(grace))
        self.close()

    def finish(self, *, cancel: object = False, grace: float = _GRACE) -> None:
        """Close or cancel the group and wait for its end. An interrupted wait cancels it."""
        try:
            self.cancel(grace) if cancel else self.close()
            self.join()
        except KeyboardInterrupt:
            self.cancel()
            self.join()
            raise

    # ---- In a child's thread

    def settle(self, request: _Request, value: Any, error: _Error) -> None:
        """End a request.

        If it is vital and has failed, the group fails first, for its callbacks to see.
        """
        with self._settling:
            if error is not None and request.is_vital:
                self.fail(error, seen=request.is_raw)
            elif error is not None and request.is_dropped and not self.is_doomed():
                _Failure(self.name, error)  # It prints itself as it goes.
            request.end(value, error)

    def fail(self, error: BaseException, seen: bool = False) -> None:
        """Take no more work, and fail what is queued."""
        self.failure = self.failure or _Failure(self.name, error, seen)
        self.close()
        self._drop_queue()


def _new_launch() -> _Launch:
    """Note what a child is to inherit from this process as it is now."""
    _flush_prints()
    return _Launch(
        {
            "name": _own_name(),
            "file": str(globals().get("__file__", _BYTECODE.co_filename)),
            "path": _search_path(),
            "argv": list(map(str, sys.argv)),
            "recursion limit": sys.getrecursionlimit(),
            "family": (_depth + 1, _top_token),
            "hash seed": str(int(_top_token[:7], 16) + 1),  # All of one family agree on `hash()`.
        }
    )


class _SingleGroup(_Group):
    """A group with one child for life. The handles that use it differ only in its data."""

    first: _Request  # Its failure ends the group.
    child = _NOT_YET  # It stays after its end, for its pid and its exit code.
    calls_report_death = True  # So a death between calls is no error for `with` to raise.
    on_end: _Func = _do_nothing

    @classmethod
    def for_one_call(cls, name: str, timeout: Seconds = None) -> _SingleGroup:
        """Return a group that makes its first call and ends."""
        group = cls(name, timeout)
        group.accepting = group.maker.is_lasting = False
        # Whoever times one call wants a limit for a stuck import and a stuck exit too.
        group.load_allowance = 0
        group.ends_by = _deadline(timeout)
        return group

    # ---- In the callers' threads

    @property
    def pid(self) -> Any:
        return self.child and self.child.process and self.child.process.pid

    def start(self, first: _Request, env: _Dict, forked_call: Any = None) -> None:
        """Start the child and give it its first request. After a failure, `cancel` must follow."""
        self.first, first.name, first.is_vital = first, self.name, True
        self._spawning = (_new_launch(), env)
        self._started = _Request()
        self.child = _Child(self, 0)
        self.open()
        if forked_call:
            self.child.fork(forked_call)
        self._add(self.child)
        self._started.wait()
        _unwrap(self._started.outcome)

    def call(self, *call: Any) -> Any:
        """Call a method of the child's object, and wait for it."""
        self.check_can_wait()
        request = self.maker.request(_METHOD, call)
        request.is_raw = True
        request.upcalls = deque()
        return self.attend(request)

    def attend(self, request: _Request) -> Any:
        """Submit a raw request, and serve its upcalls until its outcome can be returned or raised.

        The reply is loaded in this thread, which may hold the import lock of its classes' module.
        """
        upcalls = request.upcalls
        try:
            if request is not self.first:
                self.submit(request)
                request.collect(_TICK)
            if upcalls or not request.outcome:
                self._serve_upcalls(request, upcalls)
        except BaseException:  # After Ctrl-C the call runs on, and nobody waits for it.
            request.upcalls = None
            _owed.discard(request)
            for wire in _popping(upcalls):
                wire.close()
            raise
        return _unwrap(request.load())

    def _serve_upcalls(self, request: _Request, upcalls: Any) -> None:
        """Make the child's calls in this thread, until the request has its outcome."""
        while not request.outcome or upcalls:
            request.waiters.wait(lambda: request.outcome or upcalls)
            if upcalls:
                _serve_upcall(upcalls[0], self)
                del upcalls[0]

    def wait_ready(self, timeout: Seconds) -> None:
        """Wait for the first request. Raises its error, or TimeoutError."""
        if not self.wait_for(self.first, timeout):
            raise TimeoutError(f"{self.name!r} is not ready after {timeout} s")
        self.check_failure()

    def take_error(self) -> Any:
        """Return the first call's error, if it has one, and count it as seen."""
        return self.failure.take() if self.failure else self.first.outcome and self.first.outcome[1]

    def owes_last(self) -> bool:
        """Tell whether our exit is to wait for the last request.

        A worker that has been closed or dropped gets to clean up, unless it is in a call that
        nobody waits for and that may never end.
        """
        return not (self.accepting or self.is_doomed() or self.last.outcome) and (
            self.child.request in (None, self.last) or self.patience < _NEVER
        )

    def _end(self) -> None:
        if self.child:  # It is still open if its start was interrupted.
            self.child.close()
        self.on_end()
        super()._end()

    # ---- In the child's thread

    def serve(self, child: _Child) -> None:
        """Start the child unless it is a fork; run the first request, the queue, and the last."""
        if not child.process:
            self._started.end(*_attempt(child.spawn, *self._spawning))
        self._started.end()
        if not self._started.outcome[1]:
            child.serve(self.first)
            if self.last and not (child.reason or self.is_doomed()):
                self.patience = _NEVER
                child.run(self.last)
            child.dismiss()
            if child.reason != _DISMISSED:
                self.on_death(child, None)
        self.accepting = False

    def on_death(self, child: _Child, request: Any) -> None:
        """End the child's request with ProcDied or ProcTimeout, and fail the later ones."""
        later = error = child.death(request)
        if request:
            request.is_vital &= not child.is_wanted_dead
        # A vital request reports the death as its own outcome, and a finished group lost nothing.
        is_covered = request.is_vital if request else not (self.accepting or self.queue)
        if not (is_covered or child.is_wanted_dead or self.failure):
            if isinstance(error, ProcTimeout):
                later = ProcDied(
                    f"{self.name!r} (pid {self.pid}) timed out in an earlier call, "
                    "and was killed at its timeout",
                    self.pid,
                    error.stack,
                    child.process.exitcode,
                )
            self.failure = _Failure(self.name, later, self.calls_report_death)
            self.accepting = False
        if request:
            self.settle(request, None, error)


# ---- Our own exit


# We are waiting for the work that has been accepted, and for what its callbacks add to it.
_is_exiting = False


def _exit_takes_on_work() -> object:
    """A daemon thread could go on for ever, so its work counts only if it runs a callback."""
    return not _is_exiting or _serving.own or _serving.blocked or not current_thread().daemon


def _finish_work() -> None:
    """Wait until nothing is owed, unless the program is ending with Ctrl-C."""
    global _is_exiting
    _is_exiting = True
    # An interactive session goes on after Ctrl-C, so there its last error says nothing.
    while hasattr(sys, "ps1") or not isinstance(
        getattr(sys, "last_value", None), KeyboardInterrupt
    ):
        owed = _owed.copy()
        for group in _groups.copy():
            group.dispatch()  # An interrupt may have come just before that.
            if group.last and group.owes_last():
                owed.add(group.last)
        if not owed:
            return
        for each in owed:
            each.waiters.wait(lambda: each.outcome and each not in _owed, _deadline(0.1))  # noqa: B023


def _before_joining_threads() -> None:
    """The first step of our exit, before Python waits for threads and runs `atexit` handlers."""
    try:
        _finish_work()
    except KeyboardInterrupt:
        _end_children(interrupted=True)
        raise
    # A process that `multiprocessing` has forked may run no `atexit` handlers.
    is_theirs = getattr(_loaded("multiprocessing"), "parent_process", _do_nothing)()
    if is_theirs and sum(not thread.daemon for thread in threading.enumerate()) <= 1:
        _end_children()


def _end_children(interrupted: bool = False) -> None:
    """Wait for the work that is owed, unless we were interrupted; then end every child."""
    try:
        if not interrupted:
            _finish_work()
    finally:
        _owed.clear()
        groups = _groups.copy()
        deadline = _deadline(_GRACE + 0.5)
        for group in groups:
            group.cancel()
        for group in groups:
            group.join(deadline - _now())
        for failure in filter(None, map(operator.call, _Failure.alive.valuerefs())):
            failure.report()


@cache
def _end_children_at_exit() -> object:
    """Register the steps of our exit, on first use. The cache keeps the result alive."""
    atexit.register(handler := partial(_end_children))
    with _Ignoring(RuntimeError):  # Our exit has begun.
        threading._register_atexit(_before_joining_threads)  # type: ignore[attr-defined]
    # Other handlers may start children. `atexit` drops them all after the last, even a late one
    # that it has never called.
    return weak_ref(handler, lambda _: _groups and _end_children())  # type: ignore[func-returns-value]


# ---- Handles


@_shown_plainly
class _Handle:
    """The users' hold on a group. When it is dropped, the group finishes its work and ends."""

    _group = _NOT_YET
    start: _Func  # For the handles that do not start at once.

    def __enter__(self) -> Self:
        if not self._group:
            self.start()
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if self._group:
            self._group.conclude(cancel=kind is not None)

    # `_exiting` is a default, because at our exit the module's names may be gone.
    def __del__(self, _exiting: Any = is_finalizing) -> None:
        if self._group and not _exiting():
            self._group.close()

    def __getstate__(self) -> object:
        if self._group:
            raise PicklingError(f"{self!r} belongs to the process that made it")
        return super().__getstate__()

    def _start_group(self, group: _SingleGroup, first: _Request, *args: Any) -> None:
        """Start the child of a handle. If that fails, the handle stays as it was."""
        try:
            self._group = group  # First, so that no interrupt can leave a child without a handle.
            group.start(first, *args)
        except BaseException:
            self._group = None
            group.cancel(0.0)
            raise

    @property
    def _started(self) -> Any:
        """Its group, for a method that needs a child. Raises RuntimeError if there is none."""
        if not self._group:
            raise RuntimeError("this has not been started; call start() first")
        self._group.check_owner()
        return self._group

    def _check_unstarted(self) -> None:
        if self._group:
            raise RuntimeError(f"{self._group.name!r} has been started already")

    def _status(self) -> str:
        """Return a word or two for `repr`."""
        if not self._group:
            return "not started"
        if self._group.failure:
            return "failed"
        return "ended" if self._group.is_over else "running"


def _call_forked(dice: Any, target: _Func, args: Any, kwargs: Any) -> Any:
    return _call_with_dice([_Dice(*dice)], 0, partial(target, **kwargs), args)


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

    def __init__(
        self,
        target: Callable[..., T],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: Name = None,
        env_update: Env = None,
        fork: bool = False,
    ) -> None:
        _check_callable("the target", target)
        if fork and env_update:
            raise ValueError("env_update needs a fresh interpreter, so it cannot go with fork=True")
        self._call: Any = target, tuple(args), dict(kwargs or {})
        self.name = _child_name(name, *self._call)
        self._env = _check_env(env_update)
        self._fork = fork

    def start(self) -> None:
        """Copy the arguments and start the child, without waiting for it. Works once."""
        self._start(_SingleGroup.for_one_call(self.name))

    def _start(self, group: _SingleGroup, attended: bool = False) -> None:
        """With `attended`, the caller will load the reply and serve the upcalls itself."""
        self._check_unstarted()
        request = group.maker.request(*((_METHOD, _CALL_IT) if self._fork else (_CALL, self._call)))
        if attended:
            request.is_raw = True
            request.upcalls = deque()
        # A fork inherits its call, and keeps that as its object.
        self._start_group(
            group,
            request,
            self._env,
            self._fork and partial(_call_forked, _dice_for_fork(*self._call), *self._call),
        )
        self._call = None

    def result(self, timeout: Seconds = None) -> T:
        """Return the target's result or raise its exception, or ProcDied if there is neither.

        After `timeout` seconds, raise TimeoutError and leave the child running.
        """
        group = self._started
        deadline = _deadline(timeout)
        if not group.wait_for(group.first, timeout):
            raise TimeoutError(f"{self.name!r} has no result after {timeout} s")
        group.join(min(_GRACE, deadline - _now()))  # Its threads may keep it for longer.
        return _unwrap((group.first.outcome[0], group.take_error()))  # type: ignore[no-any-return]

    def join(self, timeout: Seconds = None) -> None:
        """Wait until the child has ended, or for `timeout` seconds. Raises no outcome."""
        self._started.join(timeout)

    def is_alive(self) -> bool:
        """Tell whether the child has been started and has not ended."""
        return self._group is not None and not self._started.is_over

    def terminate(self) -> None:
        """Send SIGTERM to the child, without waiting for its end."""
        self._doomed().terminate()

    def kill(self) -> None:
        """Kill the child and what it started, without waiting for its end."""
        self._doomed().kill()

    def cancel(self, grace: float = 1.0) -> None:
        """Raise KeyboardInterrupt in the child, and wait for its end.

        After `grace` seconds, kill it and what it started.
        """
        _check_seconds("grace", grace)
        self._started.finish(cancel=True, grace=grace)

    def stack(self) -> str:
        """Return the live child's Python stacks, or "" if they cannot be had within a second."""
        return self._started.child.process.stack()  # type: ignore[no-any-return]

    def _doomed(self) -> Any:
        """Return the process, after noting that its death is no failure."""
        child = self._started.child
        child.is_wanted_dead = True
        return child.process

    @property
    def pid(self) -> Count:
        """The child's process id, or None before `start()`."""
        return (self._group and self._group.pid) or None

    @property
    def exitcode(self) -> Count:
        """The exit status: -N after signal N, and None while it runs or if it is unknown."""
        return self._group.child.process.exitcode if self.pid else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self._status()}, pid={self.pid}>"


# ==== Calls =======================================================================================
#
# One call in one child, as thin uses of ExecingProcess, and the ways from a child back to the top.


def async_call(
    func: Callable[[*Ts], Returned[T]],
    /,
    *args: *Ts,
    timeout: Seconds = None,
    name: Name = None,
    env_update: Env = None,
    fork: bool = False,
) -> T:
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
        return group.attend(group.first)  # type: ignore[no-any-return]
    finally:
        if group in _groups:
            group.finish(cancel=not group.first.outcome)


def _task_group(name: str, wire: _Wire) -> _SingleGroup:
    """Return the group for a single call that also has a connection to its caller."""
    group = _SingleGroup.for_one_call(name)
    weak_wire = weak_ref(wire)

    def find_cause() -> _Error:
        group.wait_for(group.first, _GRACE)  # EOF can outrun the outcome.
        return group.take_error()  # type: ignore[no-any-return]

    def cut_off() -> None:  # Something that the child started may hold its end open.
        if ours := weak_wire():
            _cut_off(ours.sock)

    wire.find_cause = find_cause
    group.on_end = cut_off
    return group


@_shown_plainly
class _Task:
    """What the function of an AsyncTask receives."""

    def __init__(self, name: str, conn: Connection):
        self.name, self.conn, self.put, self.get = name, conn, conn.send, conn.recv


def _run_task(func: _Func, name: str, wire: _Wire) -> Any:
    """In the child of an AsyncTask.

    Its wire stays open until the exit, so EOF comes after the result.
    """
    _ties.append(_private(wire))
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
        name: Name = None,
        env_update: Env = None,
        fork: bool = False,
    ) -> None:
        super().__init__(func, [None], name=name, env_update=env_update, fork=fork)
        ours, theirs = (_Wire(sock, _SMALLEST_DATA) for sock in _private_pair())
        self.conn = Connection(_private(ours))
        with closing(theirs), ExitStack() as undo:
            undo.enter_context(self.conn)
            self._call = _run_task, (func, self.name, theirs), {}
            self._start(_task_group(self.name, ours))
            undo.pop_all()

    def put(self, obj: object) -> None:
        """Send a copy of `obj` to the child, as `conn.send` does."""
        self.conn.send(obj)

    def get(self, timeout: Seconds = None) -> Any:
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
    return _depth == 0


def exec_in_main_proc(func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `func` in the top process, and return its result or raise its exception. Blocks.

    It runs in the thread that is blocked in `async_call` or `Worker.call`, or else in a thread of
    its own. A function from the top process's `__main__` uses the real globals there. In a plain
    `os.fork` of a child, which has no way up, it raises ProcConnectionDied.

    A signal handler or a finalizer may call in the middle of another call. That one always gets a
    thread of its own, or raises RuntimeError if the other is being sent just then.
    """
    _check_callable("func", func)
    return _call_top(func, args, kwargs)  # type: ignore[no-any-return]


def forward_logs() -> None:
    """Have the children that start from now on, at any depth, log through the top process.

    Its handlers get each record as they would get their own, before the child goes on: once, with
    its exception and at our levels. `processName` tells the children apart, and a part that cannot
    travel becomes its repr. A handler that only a child has goes on working there. Calling this
    again changes nothing.
    """
    global _logs_are_forwarded
    import logging  # noqa: F401

    if is_main_proc():
        _logs_are_forwarded = True
    elif not _logs_are_forwarded:
        _begin_forwarding()


class _MainFunction(_Attachable):
    """A function that stays in the top process, with its globals; only a token for it travels."""

    known: _Dict = {}  # A child may call them at any time.

    def __init__(self, func: Any, token: Name = None):
        if token is None and is_main_proc():
            token = urandom(16).hex()
            self.known[token] = func
        self.func = func or self.known.get(token)
        self._token = token
        if self.func:
            self.__wrapped__ = self.func

    def _reduce_in_message(self, pickler: _Packer) -> Any:
        return (_MainFunction, (None, self._token)) if self._token else self.__reduce__()

    def __reduce__(self) -> Any:
        return _MainFunction, (self.func, None if self.func else self._token)


def runs_in_main_proc(func: Callable[P, T]) -> Callable[P, T]:
    """Make every call of `func` go through `exec_in_main_proc`. What it uses need not travel.

    The top process never frees `func`, since a child may call it at any time.
    """
    target: Any = _MainFunction(func)

    @wraps(func)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_main_proc():
            return exec_in_main_proc(wrapper, *args, **kwargs)
        return target.func(*args, **kwargs)  # type: ignore[no-any-return]

    wrapper.__wrapped__ = target
    return wrapper


def is_fork() -> bool:
    """Tell whether this process was started with `fork=True`."""
    return _is_forked


def must_not_be_in_fork(func: Callable[P, T]) -> Callable[P, T | None]:
    """Make `func` do nothing under `fork=True`: there it warns once, and returns None."""
    warned = False

    @wraps(func)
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


class _Observer:
    """Is a future's `_condition` and its `_waiters`, as `concurrent.futures.wait` uses them.

    That function needs the state to stand still from `acquire` to `release`. A real lock could be
    left held by Ctrl-C, so we show each thread the state as it was at its own `acquire`.
    """

    def __init__(self, future: Any):
        self._future = future

    def acquire(self) -> None:
        """Fix the state that this thread sees, until `release`."""
        self._future._request.collect(0.0001)  # That is quicker than waking its thread.
        self.release()
        self._future._seen[get_ident()] = self._future._state

    def release(self, *_: object) -> None:
        self._future._seen.pop(get_ident(), None)

    __enter__ = acquire
    __exit__ = release

    def append(self, waiter: object) -> None:
        """Have a waiter told of the future's end, ahead of the callbacks."""
        if self._future._state in ("PENDING", "RUNNING"):
            self._future._request.callbacks.appendleft((_tell_waiter, waiter, self._future))
            if self._future._request.outcome:  # It may have ended without seeing that.
                self.remove(waiter, _tell_waiter)

    def remove(self, waiter: object, then: Any = None) -> None:
        """Withdraw a waiter. Whoever takes its entry out tells it, so it is told at most once."""
        with _Ignoring(ValueError, IndexError):  # It has been told.
            self._future._request.callbacks.remove((_tell_waiter, waiter, self._future))
            if then:
                then(waiter, self._future)


def _tell_waiter(waiter: Any, future: Any) -> None:
    """Do for a waiter of `concurrent.futures.wait` what the standard future does at its end."""
    if future.cancelled():
        waiter.add_cancelled(future)
    elif future._exception is None:
        waiter.add_result(future)
    else:
        waiter.add_exception(future)


def _run_callback(callback: _Func, future: object) -> None:
    """Run a done-callback, and log its exception as the standard future does."""
    try:
        callback(future)
    except BaseException as error:
        if not _serving.own and (_is_interrupt(error) or not isinstance(error, Exception)):
            raise  # In a child's thread, nobody would see it.
        _modules["logging"].getLogger("concurrent.futures").exception(
            "exception calling callback for %r", future
        )


@_shown_plainly
class _FutureMethods:
    """A future that reads its request's outcome and takes no lock, so no interrupt can harm it."""

    def __init__(self, group: Any, request: _Request):
        self._group = group
        self._request = request
        self._seen: _Dict = {}  # See `_Observer`.

    def done(self) -> bool:
        self._request.collect(0)
        return self._request.outcome is not None or self.cancelled()

    def running(self) -> bool:
        return self._request.runs is True and not self.done()

    def cancelled(self) -> bool:
        return self._request.runs is False

    def cancel(self) -> bool:
        return self._request.cancel()

    def exception(self, timeout: Seconds = None) -> Any:
        """Wait for the outcome, and return its error or None.

        Raises CancelledError or TimeoutError.
        """
        request = self._request
        deadline = _deadline(timeout)
        request.collect(min(_TICK, deadline - _now()))
        if not (request.outcome or self.cancelled()):
            if timeout is None:
                self._group.check_can_wait()
            if not request.wait(deadline):
                raise TimeoutError
        if self.cancelled():
            raise _futures().CancelledError
        return request.outcome[1]

    def result(self, timeout: Seconds = None) -> Any:
        """Wait for the outcome, and return or raise it. A timeout only ends the wait."""
        try:
            self.exception(timeout)
            return _unwrap(self._request.outcome)
        finally:
            del self  # An exception's traceback would hold the future that holds it.

    def __await__(self) -> Generator[Any, None, Any]:
        """If the wait is cancelled, a pool aborts the task, and a worker drops a queued call.

        asyncio never begins a wait whose timeout is 0, so that cancels nothing.
        """
        import asyncio

        loop = asyncio.get_running_loop()
        is_done = asyncio.Event()
        try:
            # The loop may have been closed by then.
            self.add_done_callback(lambda _: _attempt(loop.call_soon_threadsafe, is_done.set))
            yield from is_done.wait().__await__()
        except asyncio.CancelledError:
            if not (self.cancel() or self.done()) and self._group.retries:
                self._group.abort(self._request)
            raise
        return self.result()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(future)` at its end, in a thread of ours, or at once if it is done."""
        if self.done():
            return _run_callback(fn, self)
        self._request.callbacks.append((_run_callback, fn, self))
        if self._request.outcome:  # It may have ended without seeing that.
            self._request.end()

    def set_result(self, result: object, _error: _Error = None) -> None:
        """End it from outside. A reply that comes later is dropped."""
        if self.done():
            raise _futures().InvalidStateError(repr(self))
        self._request.end(result, _error)

    def set_exception(self, exception: _Error) -> None:
        self.set_result(None, exception)

    # `concurrent.futures.wait`, `as_completed` and `repr` use these.
    _condition = _waiters = property(_Observer)
    _result = property(lambda self: self._request.outcome[0])
    _exception = property(lambda self: self._request.outcome[1])

    @property
    def _state(self) -> Any:
        """The standard future's name for its state."""
        request = self._request
        names = {None: "PENDING", False: "CANCELLED_AND_NOTIFIED", True: "RUNNING"}
        state = "FINISHED" if request.outcome and request.runs else names[request.runs]
        return self._seen.get(get_ident(), state)


# It would add half to a child's start-up if we imported it at the top.
_futures: _Func = cache(partial(_rebuild_import, "concurrent.futures"))


@cache
def _future_class() -> Any:
    return _with_base(_FutureMethods, _futures().Future)


def _with_base(methods: type, base: type) -> type:
    """Return a copy of a class that also has `base`, which is too costly for all to import."""
    return type(
        methods.__name__,
        (*[each for each in methods.__bases__ if each is not object], base),
        _class_body(methods) | {"__module__": __name__},
    )


def _submit(group: _Group, kind: int, call: Any) -> Any:
    """Return the future of a call. A call that cannot be pickled costs only that future."""
    group.check_open()
    request, error = _attempt(group.maker.request, kind, call)
    future = _future_class()(group, request or _Request())
    group.submit(request) if request else future.set_exception(error)
    return future


# ---- Worker


class _InProcess(_Service):
    """Does the work of a Worker's group in this process."""

    def __init__(self, name: str, factory: _Func, args: Any):
        self.name, self._lock, self._loop = name, _Lock(), _EventLoop()
        self._kept: _List = []
        self._producers = _Producers(self._kept, self._loop)
        try:
            self._kept.append(self._loop.finish(factory(*args)))
        except Exception as error:
            self.failure = _Failure(name, error)
            self.accepting = False
            _end_children_at_exit()  # Which also prints it.

    pid = property(lambda _: getpid())

    def wait_ready(self, timeout: Seconds) -> None:
        self.check_failure()

    def call(self, *call: Any) -> Any:
        with self._lock:
            self.check_open()
            return self._loop.finish(_call_method(self._kept[0], *call))

    def produce(self, step: str, *args: Any) -> Any:
        """Take one step of a stream, as a _STREAM request would."""
        return self.call(lambda _: getattr(self._producers, step)(*args), (), {})

    def close(self) -> None:
        """Close the streams and the object. This takes no lock, since finalizers call it."""
        self.accepting = False
        self.is_over = True
        with closing(self._loop):
            self._producers.close_all()

    def finish(self, *, cancel: bool = False) -> None:
        with self._lock:
            self.close()


@_shown_plainly
class _Proxy:
    """Turns `proxy.net.reset(x)` into `worker.call("net.reset", x)`."""

    __slots__ = ("target",)

    def __init__(self, worker: Worker[Any], path: str):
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
        raise TypeError(
            f"a proxy only calls methods; "
            f"read the value with worker.call(lambda obj: obj.{_target_of(self)[1]})"
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a proxy only calls methods; use worker.call(setattr, {name!r}, ...)")

    def __getstate__(self) -> object:
        return _target_of(self)[0].__getstate__()

    def __repr__(self) -> str:
        return f"<proxy {_target_of(self)[1]!r} of {_target_of(self)[0]!r}>"


# The slot is reached past the proxy's own attribute hooks.
_target_of = vars(_Proxy)["target"].__get__
_set_target = vars(_Proxy)["target"].__set__


class Worker(_Handle, Generic["T"]):
    """Builds `factory(*args)` in a child, keeps it there, and runs its methods one at a time.

    The constructor does not wait; `wait_ready()` or the first call raises what the factory raised.
    `timeout` is for each call, from when it starts to run: it kills the child and raises
    ProcTimeout. `in_process=True` is for debugging: the object stays here, and nothing is copied
    or timed. Leaving `with` closes the worker, or cancels it on an exception. A dropped worker
    finishes its calls and ends, and our exit waits for the calls that it has accepted. A signal
    handler that has interrupted a call should use `close(wait=False)`, since that call may need the
    handler's thread.
    """

    def __init__(
        self,
        factory: Callable[..., T],
        /,
        *args: Any,
        name: Name = None,
        env_update: Env = None,
        timeout: Seconds = None,
        in_process: bool = False,
    ) -> None:
        _check_callable("the factory", factory)
        _check_seconds("timeout", timeout)
        env = _check_env(env_update)
        name = _child_name(name, factory, args)
        if in_process:
            self._group = _InProcess(name, factory, args)
        else:
            group = _SingleGroup(name, timeout)
            last = group.last = group.maker.plain_request(_STREAM, ("close_all", (), {}))
            last.name, last.is_vital = "close", True
            self._start_group(group, group.maker.first_request(factory, args), env)

    @property
    def proxy(self) -> Any:
        """Calls methods by attribute: `proxy.net.reset(x)` is `call("net.reset", x)`."""
        return _Proxy(self, "")

    if TYPE_CHECKING:

        @overload
        def call(self, method: Method[T, P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...

        @overload
        def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any: ...

    def call(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method, given by its dotted name or as a function of the object, and wait for it.

        An exception, or Ctrl-C while waiting, leaves the worker usable.
        """
        return self._group.call(method, args, kwargs)

    if TYPE_CHECKING:

        @overload
        def submit(
            self, method: Method[T, P, R], /, *args: P.args, **kwargs: P.kwargs
        ) -> Future[R]: ...

        @overload
        def submit(self, method: str, /, *args: Any, **kwargs: Any) -> Future[Any]: ...

    def submit(self, method: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue what `call` would run, and return its future without waiting."""
        group = self._group
        if isinstance(group, _InProcess):
            group.check_open()
            (request := _Request()).end(*_attempt(group.call, method, args, kwargs))
            return _future_class()(group, request)  # type: ignore[no-any-return]
        if group in _serving.blocked:
            group.check_can_wait()
        return _submit(group, _METHOD, (method, args, kwargs))  # type: ignore[no-any-return]

    def stream(self, method: Any, /, *args: Any, max_pending: int = 2) -> Stream[Any]:
        """Iterate over what a method returns, as `stream` does, and leave the worker alive.

        Each item is a call, so other calls may come in between, and `timeout` is for each item.
        Closing the iterator waits for an item that is being made, and runs the `finally` blocks.
        """
        _check_count("max_pending", operator.index(max_pending))
        self._group.check_open()
        return (_InProcessStream if isinstance(self._group, _InProcess) else _Stream)(
            self, (method, args), max_pending, owns_worker=False
        )

    def wait_ready(self, timeout: Seconds = None) -> None:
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
        return self._group.pid  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<Worker {self._group.name!r} {self._status()}, pid={self.pid}>"


# ---- stream


class _Results(Generic["T"]):
    """An iterator that any thread may read, and that loses nothing to an interrupt."""

    _name: str  # That of the function which makes the results.
    _ending = _NOT_YET  # The error with which they end.
    _refill: _Func  # Puts results into `_ready`, or raises. The last step has no call in it.

    def __init__(self) -> None:
        self._ready: _Queue = deque()
        self._lock = _Lock()
        self._taker = map(deque.popleft, repeat(self._ready))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while True:
            try:
                for result in self._taker:  # After a call, an interrupt could come and lose it.
                    return result  # type: ignore[no-any-return]
            except IndexError:
                pass
            with self._lock:
                if not self._ready:
                    self._refill()

    def _as_error(self, error: BaseException) -> BaseException:
        """Return an item's error as it is to be raised. StopIteration would pass for our end."""
        if not isinstance(error, StopIteration):
            return error
        wrapped = RuntimeError(f"{self._name} raised StopIteration")
        wrapped.__cause__ = error
        return wrapped

    def _raise_ending(self) -> NoReturn:
        """The error waits until now, so that an interrupt cannot make the results look complete."""
        error = self._ending
        self._ending = None
        raise StopIteration if error is None else error

    def __getstate__(self) -> NoReturn:
        raise PicklingError(f"{self!r} belongs to the process that made it")


@_shown_plainly
class _Stream(_Results["T"]):
    """The iterator that `stream` and `Worker.stream` return. Any thread may read it."""

    _is_open = False  # There may be more items.

    def __init__(self, worker: Any, call: Any, max_pending: int, owns_worker: bool):
        super().__init__()
        # A dropped worker would end.
        self._worker = worker
        self._owns_worker = owns_worker
        self._group, self._name, self._number = worker._group, worker._group.name, _next_number()
        self._limit = min(max_pending, 1024)  # Each item that it asks for ahead costs a request.
        self._pending: _Queue = deque()  # One for each item that has not been read.
        self._open(call)

    def _open(self, call: Any) -> None:
        """Ask for the first items, without waiting for them."""
        first = self._group.maker.request(_STREAM, ("open", (self._number, *call), {}))
        self._notices = first.notices  # All items see the globals as they are now.
        self._closing = self._request("close")  # Made now, since a finalizer cannot pickle.
        self._is_open = True
        self._ask(first)
        self._ask_ahead(self._limit)

    def _request(self, step: str) -> Any:
        return self._group.maker.plain_request(_STREAM, (step, (self._number,), {}), self._notices)

    def _ask(self, request: _Request) -> None:
        """Queue the request for one item. The reader's thread will load its reply."""
        request.name = self._name
        request.is_raw = True
        self._pending += [request]  # With no call in between, no interrupt can part these two.
        self._group.queue += [request]

    def _ask_ahead(self, count: int) -> None:
        """See to it that `count` items have been asked for and not yet read."""
        while len(self._pending) < count and self._is_open and self._group.accepting:
            self._ask(self._request("next"))
        self._group.dispatch()

    def _next_items(self) -> Any:
        """Wait for the first pending request, and return its item in a list. At the end, none."""
        self._ask_ahead(1)
        if request := next(iter(self._pending.copy()), None):
            self._group.wait_for(request)
        if not self._is_open:  # Another thread has closed it.
            return []
        items = _unwrap(request.load()) if request else self._group.check_open()
        self._ask_ahead(self._limit + 1 if items else 0)
        return items

    def _refill(self) -> None:
        """Make the next item ready, or end the stream.

        After an interrupt this is simply repeated.
        """
        if self._is_open:
            items, error = _attempt(self._next_items)
            self._ending = error if error is None else self._as_error(error)
            if items:
                self._ready += items
                if self._pending:
                    del self._pending[0]
                return
        self._stop()
        self._await_end(quietly=self._ending is not None)
        self._raise_ending()

    def _stop(self) -> None:
        """Drop the items that nobody will read, and have the generator closed. Never blocks."""
        group = self._group
        if self._is_open and self._owns_worker:
            # An item that is being made is interrupted. A close that has begun takes its time.
            group.patience = _deadline(_GRACE / 2)
            group.accepting = False
        elif self._is_open and not group.is_foreign:
            _owed.add(self._closing)
            group.queue += [self._closing]  # Here, so that no later call can overtake it.
        self._is_open = False
        self._ready.clear()
        for request in _popping(self._pending):
            request.cancel()
        group.dispatch()

    def _await_end(self, *, quietly: bool = False) -> None:
        """Wait until the generator is closed. Unless `quietly`, raise that step's error."""
        group = self._group
        if self._owns_worker:
            (group.finish if quietly else group.conclude)()
        elif self._worker and not (group.is_over or group.is_foreign):
            group.wait_for(self._closing)
            self._worker = None
            if not quietly and group.accepting:
                _unwrap(self._closing.outcome)

    def close(self) -> None:
        """Run the generator's `finally` blocks, and wait for that."""
        self._stop()
        self._await_end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        self._stop()
        # After Ctrl-C, a worker that lives on is not waited for.
        if self._owns_worker or kind is None or issubclass(kind, Exception):
            self._await_end(quietly=kind is not None)

    def __del__(self, _exiting: _Func = is_finalizing) -> None:
        if self._is_open and not _exiting():
            self._closing.is_dropped = True
            self._stop()

    def __repr__(self) -> str:
        state = "failed" if self._group.failure else "running" if self._is_open else "ended"
        return f"<stream {self._name!r} {state}, pid={self._group.pid}>"


@_shown_plainly
class _InProcessStream(_Stream["Any"]):
    """The same for `in_process=True`, where each item is made when it is read."""

    def _open(self, call: Any) -> None:
        self._step = ("open", self._number, *call)
        self._closing = _Request()  # It is never sent.
        self._is_open = True

    def _next_items(self) -> Any:
        step = self._step
        self._step = ("next", self._number)
        return self._group.produce(*step)

    def _stop(self) -> None:
        was_open, self._is_open, self._worker = self._is_open, False, None
        if was_open and self._group.accepting:
            self._group.produce("close", self._number)


def stream(
    func: Callable[[*Ts], Iterable[T]],
    /,
    *args: *Ts,
    max_pending: int = 2,
    timeout: Seconds = None,
    name: Name = None,
    env_update: Env = None,
) -> Stream[T]:
    """Iterate over `func(*args)` in a child, which stays at most `max_pending` items ahead.

    The child's exception is raised after its earlier items, and `timeout` is for each item. A
    `max_pending` above 1,024 counts as that.
    `close()`, leaving `with` or dropping the iterator runs the generator's `finally` blocks and
    ends the child. An item that is still being made gets KeyboardInterrupt after half a second, and
    so does a generator that has run ahead to its own end. Its child is killed five seconds later,
    or sooner at our exit.
    """
    _check_callable("func", func)
    _check_count("max_pending", max_pending)
    name = _child_name(name, func, args)
    return _Stream(
        Worker(partial, func, *args, name=name, env_update=env_update, timeout=timeout),
        ("__call__", ()),
        operator.index(max_pending),
        owns_worker=True,
    )


# ---- BackgroundTask


def _background_step(init_fn: Any, init_args: Any, process_fn: Any) -> Any:
    return partial(process_fn, _event_loop.finish(init_fn(*init_args)))


def _input_request(
    request: _Request, results: Any, waiters: _Waiters, keeps_none: bool
) -> _Request:
    """Have a request's value join the results, and its failure end the task."""

    def keep() -> None:
        value, error = request.outcome
        if request.runs and error is None and (keeps_none or value is not None):
            results.append(value)
            waiters.ring()

    request.is_vital = True
    request.callbacks.append([keep])
    return request


class BackgroundTask(_Handle):
    """Computes `state = init_fn(*init_args)` in a child, then `process_fn(state, *args)` per `put`.

    With `max_pending`, `put` waits while that many inputs are unprocessed. A failure ends the task:
    `put`, `stop` and `join` raise it, and so does `get` after the earlier results. Entering `with`
    starts the task; leaving it stops the task, or cancels it on an exception.
    """

    def __init__(
        self,
        init_fn: Callable[..., Any],
        init_args: Iterable[Any],
        process_fn: Callable[..., Any],
        *,
        name: Name = None,
        env_update: Env = None,
        max_pending: Count = None,
    ) -> None:
        _check_callable("init_fn", init_fn)
        _check_callable("process_fn", process_fn)
        _check_count("max_pending", max_pending)
        self._recipe = init_fn, tuple(init_args), process_fn
        self._name = _name_of(process_fn) if name is None else _child_name(name, *self._recipe[:2])
        self._env = _check_env(env_update)
        self._max_pending = max_pending or _NEVER

    def start(self, exec_empty: bool = False) -> None:
        """Start the child, without waiting for it.

        With `exec_empty`, `process_fn(state)` also runs whenever no input has come for 30 ms, and
        what it returns joins the results unless it is None.
        """
        self._check_unstarted()
        group = _SingleGroup(self._name)
        first = group.maker.first_request(_background_step, self._recipe)
        self._results: _Queue = deque()
        self._inputs: _Queue = deque()  # The last ones, as far as `put` may wait for them.
        self._put_lock = _Lock()
        group.calls_report_death = group.lends = False
        if exec_empty:
            message = group.maker.plain_request(_METHOD, _CALL_IT).message
            name = f"{self._name}, with no input"
            queue = group.queue
            outlet = (self._results, group.waiters)
            group.pause = 0.03
            group.on_pause = lambda: queue.append(
                _input_request(_Request(message, name), *outlet, False)
            )
        self._start_group(group, first, self._env)

    def put(self, *args: Any) -> None:
        """Queue a copy of the arguments. Never waits for results to be read."""
        group = self._started
        with self._put_lock:
            if group.accepting and len(self._inputs) >= self._max_pending:
                group.wait_for(self._inputs[0])
                self._inputs.popleft()
            request = group.maker.request(_METHOD, ("__call__", args, {}))
            request.name = self._name
            group.submit(_input_request(request, self._results, group.waiters, True))
            if self._max_pending < _NEVER:
                self._inputs.append(request)

    def get(self, block: bool = True, timeout: Seconds = None) -> Any:
        """Return the next result. Raises queue.Empty if none comes in time, or the task is over."""
        group = self._started
        deadline = _deadline(timeout if block else 0)
        while True:
            is_over = group.is_over or not _left(deadline)
            failure = group.failure  # Read first, since the earlier results come before it.
            with _Ignoring(IndexError):  # Another thread may have been quicker.
                return self._results.popleft()
            if is_over and failure:
                raise failure.take()
            if is_over:
                raise Empty
            group.check_can_wait()
            group.waiters.wait(lambda: self._results or group.is_over, deadline)

    def get_nowait(self) -> Any:
        """Return the next result if there is one, or raise queue.Empty."""
        return self.get(block=False)

    def stop(self) -> None:
        """Let the queued input finish, and wait for the child's end. Results stay readable."""
        self._started.finish()
        self.join()

    def cancel(self) -> None:
        """Drop the queued input, interrupt the child, and wait for its end."""
        self._started.finish(cancel=True)

    def join(self, timeout: Seconds = None) -> None:
        """Wait until the task has ended, or for `timeout` seconds."""
        self._started.join(timeout)
        self._group.check_failure()

    def __iter__(self) -> Iterator[Any]:
        """Yield results until the task has ended."""
        with _Ignoring(Empty):
            while True:
                yield self.get()
        self.join()  # The failure itself may be a queue.Empty.

    def __repr__(self) -> str:
        return f"<BackgroundTask {self._name!r} {self._status()}>"


# ---- Pool


def _initialize(initializer: Any, args: Any) -> None:
    _event_loop.finish(initializer(*args))  # What it returns is not kept, and so never closed.


_THREAD_VARIABLES = (
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS BLIS_NUM_THREADS NUMEXPR_NUM_THREADS "
    "NUMBA_NUM_THREADS VECLIB_MAXIMUM_THREADS POLARS_MAX_THREADS"
).split()


def _thread_caps(workers: int, given: _Dict) -> _Dict:
    """Return the variables that hold libraries' threads to a worker's share of the CPUs."""
    share = max(1, _usable_cpus() // workers)
    with _Ignoring(ValueError):  # BLAS would have obeyed it, so ours must not be higher.
        share = min(share, int(given.get("OMP_NUM_THREADS") or "") or share)
    return {name: str(share) for name in _THREAD_VARIABLES if name not in given}


class _PoolGroup(_Group):
    """A group that starts children as work comes, and replaces those that it loses."""

    retries = True
    # greeting: The model of each child's first request, which runs the initializer.
    # _launch: The same for all children.
    greeting = _launch = _NOT_YET
    # drops_items: The items of maps that have not begun are cancelled.
    # _is_proven: Some child has come through the greeting.
    # _was_warmed: `wait_ready` has been called.
    drops_items = _is_proven = _was_warmed = False
    _lost_in_a_row = 0  # How many children have died in it since one came through.

    def __init__(self, size: int, timeout: Seconds, env_for: Any, tasks_each: float):
        super().__init__("Pool", timeout, buffers=2 * size + 2)
        self.size, self.title, self.tasks_each = size, "pool worker", tasks_each
        self.lends = tasks_each == _NEVER  # A child's thread has to see each task to count it.
        self._env_for = env_for  # `env_update`: a mapping, or a function of a child's index.
        self._broken_class = _futures().BrokenExecutor
        with _Ignoring(RuntimeError):  # This module cannot be imported once our exit has begun.
            self._broken_class = _rebuild_constant(
                "concurrent.futures.process", "BrokenProcessPool"
            )
        self._warm_ups: _Queue = deque()  # They end when all children are ready.

    # ---- In any thread

    def wait_ready(self, timeout: Seconds) -> None:
        """Have `_grow` start all children, and wait until each has come through its greeting."""
        self.check_open()
        self.check_can_wait()
        self._was_warmed = True
        self._warm_ups.append(answer := _Request())
        self.dispatch()
        if not answer.wait(_deadline(timeout)):
            raise TimeoutError(f"the pool's workers are not all ready after {timeout} s")
        self.check_open()
        _unwrap(answer.outcome)

    def _end_warm_ups(self, error: _Error = None) -> None:
        for answer in _popping(self._warm_ups):
            answer.end(error=error)

    def abort(self, request: _Request) -> bool:
        """End a request that has begun, and tell whether that was in time."""
        # The outcome comes before the kill, or the death could win. The callbacks come after it.
        vars(request).setdefault("outcome", (None, error := _futures().CancelledError()))
        request.is_aborted = True
        for child in self.each_child():
            child.ring()
        request.end()
        return request.outcome[1] is error

    def _grow(self, free: int) -> bool:
        """Add a child if a place is open, and the queue has more work than `free` can take."""
        children = self.children.copy()
        if self._warm_ups and (
            len([child for child in children.values() if child.served and not child.reason])
            >= self.size
            or not self.accepting
        ):
            self._end_warm_ups()
        if self._was_warmed and not (self.accepting or self.queue):
            for child in children.values():  # No task has asked for these, and they may be stuck.
                if not child.served:
                    child.is_wanted_dead = True
                    child.kill_time = min(child.kill_time, _deadline(_GRACE))
                    child.ring()
        place = next(filterfalse(children.__contains__, range(self.size)), None)
        if place is None or self.is_doomed() or self.is_over or self.is_foreign:
            return False
        if not self._warm_ups and sum(request.weight() for request in self.queue.copy()) <= free:
            return False
        self._launch = self._launch or _new_launch()
        if error := _attempt(self._add, _Child(self, place))[1]:  # No thread is to be had.
            self._refuse(error, 0 if children else None)
        return error is None

    def _refuse(self, error: BaseException, count: Count) -> None:
        """A child could not be started, which costs `count` requests."""
        self._end_warm_ups(error)
        for request in islice(filter(_Request.weight, _popping(self.queue)), count):
            request.end(error=error)

    def _end(self) -> None:
        self.greeting = None  # It may hold descriptors.
        super()._end()

    # ---- In a child's thread

    def serve(self, child: _Child) -> None:
        """Start a child, greet it, and serve the queue.

        One that has done its share gives up its place.
        """
        self.dispatch()  # There may be work for more.
        if not ((greeting := self.greeting) and self._spawn(child)):
            return
        first = _Request(greeting.message, self.title, greeting.notices)
        first.is_vital = True
        child.serve(first)
        if child.served > self.tasks_each:  # Its threads must not hold up its successor for long.
            child.dismiss(_deadline(_THREAD_GRACE))
            self.children[child] = child
            del self.children[child.place]
            child.place = child
            self.dispatch()
        child.dismiss()

    def _spawn(self, child: _Child) -> bool:
        """Start a child's process.

        An OSError costs a request only if no other child could take it.
        """
        given = self._env_for
        env, error = _attempt(lambda: _check_env(given(child.place) if callable(given) else given))
        if error is None:
            caps = _thread_caps(self.size, self._launch.environ | env)
            _, error = _attempt(child.spawn, self._launch, caps | env)
            if isinstance(error, OSError):
                child.reason = _LOST
                child.close()
                has_others = not all(each.reason for each in self.each_child())
                self._refuse(error.with_traceback(None), not has_others)
                sleep(0.1 * has_others)  # We try again after that.
                return False
        if error is not None:
            self.fail(error)
        return error is None

    def settle(self, request: _Request, value: Any, error: _Error) -> None:
        """A greeting that has succeeded proves the initializer."""
        super().settle(request, value, error)
        if request.is_vital and error is None:
            self._is_proven = True
            self._lost_in_a_row = 0
            self.dispatch()

    def fail(self, error: BaseException, seen: bool = False) -> None:
        """Break the pool, with `error` as the cause."""
        broken = self._broken_class(f"a worker could not start: {type(error).__name__}: {error}")
        broken.__cause__ = error
        super().fail(broken, seen)

    def on_death(self, child: _Child, request: _Request) -> None:
        """Decide what a death costs: nothing, the child's request, or the pool."""
        error = child.death(request)
        has_begun = child.process.progress()[0] == request.number
        if child.is_wanted_dead:
            request.end(error=_futures().CancelledError())
        elif request.is_vital:
            # A kill from outside says nothing about the initializer, unless it never succeeds.
            self._lost_in_a_row += 1
            code = getattr(error, "exitcode", None)
            if not (code == -SIGINT or (code in (-9, -15) and (self._is_proven or not has_begun))):
                self.fail(error)
            elif self._lost_in_a_row >= 10:
                self._refuse(error, 1)
        elif not has_begun and child.reason != _TIMED_OUT and request.retries <= self.size:
            request.retries += 1  # The child was dead before it read the task, which has not run.
            self.queue.appendleft(request)
        else:
            self.settle(request, None, error)


# ---- Pool.map and Pool.imap
#
#   the caller's thread          a child's thread                 a worker
#   _MapInput draws and    -->   _Map cuts a _Batch when    -->   _BatchRun
#   copies the items             the child is free                   |
#   _MapResults loads and  <--   _Map.finished   <--   the journal, and then the batch's outcome
#   yields the results
#
# The function goes to each worker once, as a `_Head`. One empty batch waits in the pool's queue.
# Its taker cuts as many items as earlier ones did in `_BATCH_SECONDS`, and queues the next. What a
# worker leaves undone, because it is told to stop, meets an error or dies, goes back to the map.
#
# A worker crashes in item 7 of a batch with the items 5 to 9:
#
# 1. It has written the results of 5 and 6 into the journal in its scratch file, which outlives it.
# 2. Its thread sees the death, and `_PoolGroup.on_death` ends the batch with ProcDied. (A batch
#    that a dead worker had not yet read goes to another, a few times at most.)
# 3. `_Batch.end` hands on those two results, and then its own outcome as that of item 7. It gives
#    8 and 9 back to the map, which puts a new batch at the front of the pool's queue.
# 4. `dispatch` starts a new worker, and whichever is free first gets 8 and 9.
# 5. The reader gets 5 and 6, and then the error, with a note that names item 7. `imap` goes on from
#    there. `map` ends, and cancels the items that have not begun.

_BATCH_SECONDS, _BATCH_ITEMS, _BATCH_BYTES, _BATCH_FILES = 0.02, 8192, _MIB, 16
_WINDOW_ITEMS, _WINDOW_BYTES = 65536, 67_108_864  # How far `imap` goes on behind a long item.


def _item_size(item: Any) -> Any:
    return item[2] if type(item) is list else _size_if_immutable(item)


class _Map:
    """The items of one map that have been drawn, and their results until those are read.

    The caller appends to `drawn` and takes from `finished`. The children's threads do the rest,
    under `lock`.
    """

    heads: Any = ()  # The function's, then those of the items' classes.
    notices: Any = ()  # All that a child needs for the items so far.
    # is_afresh: Each chunk needs its own copy of the heads.
    # is_closed: The reader wants no more.
    is_afresh = is_closed = False
    length = 1  # Of the next batch.
    # wanted: The position that the reader needs next.
    # bytes_drawn, bytes_cut, bytes_finished, bytes_read: Each total has one writer at a time, so
    #     their differences need no lock.
    # _next_position: That of `drawn[0]`.
    wanted = bytes_drawn = bytes_cut = bytes_finished = bytes_read = _next_position = 0
    # queued: The `_Batch` in the pool's queue, which is yet to get its items.
    # failure: Why the remaining items will never run.
    # unread: The first item's error, until one is raised.
    queued = failure = unread = _NOT_YET
    is_owed: object = True  # Our exit waits for the items that have been drawn.

    def __init__(self, group: _PoolGroup, name: str, is_spread: bool, chunksize: Count):
        """Without a `chunksize` it is an `imap`: lazy, and with one copy of the globals."""
        self.group = group
        self.name = name
        self.is_lazy = chunksize is None
        self.chunksize = chunksize or 1
        self.is_spread = is_spread  # Each item is a tuple of arguments.
        self.drawn: _Queue = deque()  # An item that is pickled also has its size and inventory.
        self.returned: _Dict = {}  # Items to send again, by their first position.
        self.finished: _Dict = {}  # By their first position: results, and their size.
        self.running: _Set = set()  # The batches that have items.
        self.waiters = _Waiters()
        self.lock = _Lock()

    def backlog(self) -> int:
        return len(self.drawn) + sum(map(len, self.returned.copy().values()))

    def offer(self, is_urgent: bool = False) -> None:
        """Have the pool come for the items that wait. A second batch in the queue does no harm."""
        if not (self.queued or self.failure or self.is_closed) and self.backlog():
            batch = _Batch(self)
            try:
                self.queued = batch
                if self.is_owed:
                    _owed.add(batch)
                (deque.appendleft if is_urgent else deque.append)(self.group.queue, batch)
            except BaseException:
                self.queued = None
                _owed.discard(batch)
                raise
        self.group.dispatch()

    def cut(self) -> _Tuple:
        """Take the next batch's items, and return them with the position of the first."""
        self.queued = None  # Before the look at the items, or one in between would wait.
        if self.group.drops_items and self.backlog():
            self.fail(_futures().CancelledError())
        start = min(self.returned, default=self._next_position)
        is_far_ahead = self.bytes_finished - self.bytes_read > _WINDOW_BYTES and start > self.wanted
        if self.is_closed or self.failure or (self.is_lazy and is_far_ahead):
            return start, []
        returned = self.returned.pop(start, None)
        source = returned or self.drawn
        items = list(map(deque.popleft, repeat(source, self._count(start, source))))
        if returned is None:
            self._next_position += len(items)
            self.bytes_cut += sum(map(_item_size, items)) if self.bytes_drawn else 0
        elif returned:
            self.returned[start + len(items)] = returned
        self.offer(is_urgent=not self.is_lazy)  # An `imap` may be endless, so it takes turns.
        return start, items

    def _count(self, start: int, items: Any) -> int:
        """Return how many of the items make the next batch. It ends with a chunk."""
        # Toward the end the batches shrink, to a millisecond, so that the workers end together.
        available = len(items)
        count = min(
            self.length if self.group.lends else 1,
            max(self.backlog() // (2 * self.group.size), self.length // 20, 1),
            available,
        )
        size = 0
        files: _Set = set()
        for index in range(count if self.bytes_drawn else 0):  # Scalars count as nothing.
            size += _item_size(item := items[index])
            files.update(item[1] if type(item) is list else ())
            if size > _BATCH_BYTES or len(files) >= _BATCH_FILES:
                count = index or 1  # A large item goes alone, so it fails to load alone.
                break
        return min(_aligned(start + count, self.chunksize) - start, available)

    def fail(self, error: BaseException) -> None:
        """Note why the remaining items will never run.

        The reader gets the earlier results first.
        """
        self.failure = self.failure or error
        self.waiters.ring()


class _Batch(_Request):
    """A request for some items of a map. It gets them only when a worker is free for it."""

    is_raw = True
    _items: Any = ()  # Those that the worker may run, from `_start` on.
    _journal = _NOT_YET  # The results that its worker has noted, once that is over.
    _start = _handed_on = 0  # The latter counts their results that the reader has been given.

    def __init__(self, map_: _Map):
        super().__init__(None, map_.name)
        self._map = map_

    def weight(self) -> int:
        """Return how many children the map's waiting chunks could keep busy."""
        # More may follow an item that has just been drawn, but a worker is not started on a guess.
        return 1 if self._items else max(1, -(-self._map.backlog() // self._map.chunksize))

    def begin(self) -> Any:
        """Cut the items and return their message, or something false if there are none to run."""
        map_ = self._map

        with map_.lock:
            map_.running.add(self)
            if not self._items:  # Or else it is on its second try.
                self._start, self._items = map_.cut()
        heads = map_.heads
        items = self._items
        places: _Dict = {}
        self.notices = (*map_.notices, *heads)
        self.number = _next_number()
        if map_.bytes_drawn:  # A pickled item names its descriptors by their places in the batch.
            items = [
                [each[0], [places.setdefault(file, len(places)) for file in each[1]]]
                if type(each) is list
                else each
                for each in items
            ]
        data = pickle.dumps(
            (
                [head.subject for head in heads],
                self._start,
                items,
                map_.is_spread,
                map_.chunksize,
                map_.is_afresh,
            ),
            5,
        )
        self.message = _Message(_BATCH, self.number, [data], list(places), _NEEDS_CODE)
        return items and not map_.is_closed and self.message

    def run_on(self, child: _Child) -> None:
        """Wait for the batch's end, read its journal, and work out the length of the next."""
        map_, process, began = self._map, child.process, _now()
        if len(self._items) > map_.chunksize and not child.await_reply(began + 2 * _BATCH_SECONDS):
            # It is overdue, so give the other workers the items behind the one that runs. None can
            # run twice. We set the stop and then read the count, and the worker does the reverse.
            # So it begins no chunk after the one that the count shows.
            process.stop_batch(self.number)
            results = process.journal(self.number)[0]
            self._hand_on(
                results, _aligned(self._start + len(results) + 1, map_.chunksize) - self._start
            )
        child.await_reply()
        frame = child.take_reply()
        self._journal, self._phase, ended = process.journal(self.number)
        # A message's padding tells how much of it is in buffers.
        self._size = len(_marshalled(self._journal)) + (
            frame.end << 12 * bool(frame.file_count) if frame else 0
        )
        # The next is to fill its time or half of the journal, and be at most 32 times as long.
        used = max((ended - began) / _BATCH_SECONDS, 2 * self._size / _JOURNAL_BYTES, 1 / 32)
        map_.length = max(1, min(_BATCH_ITEMS, int(len(self._journal) / used)))
        if not frame:
            child.group.on_death(child, self)
        else:  # Unread results must not use up our descriptors.
            self.end(*_load_reply(frame) if frame.file_count else (frame, None))

    def _hand_on(self, results: _List, count: int, size: int = 0) -> None:
        """Give the reader the results that are new, and the map all but `count` of our items."""
        map_ = self._map
        news = results[self._handed_on :]
        with map_.lock:
            if news and not map_.is_closed:
                map_.bytes_finished += size
                map_.finished[self._start + self._handed_on] = (
                    news,
                    size,
                    {list, _Request}.isdisjoint(map(type, news)),
                )
            if self._items[count:]:
                map_.returned[self._start + count] = deque(self._items[count:])
                map_.offer(is_urgent=True)
        self._handed_on = len(results)
        self._items = self._items[:count]
        map_.waiters.ring()

    def end(self, value: Any = None, error: _Error = None) -> None:
        """Hand on the journal, and then our own outcome unless the worker had finished."""
        map_, results, self._journal = self._map, self._journal, None
        if results is not None:
            if self._phase != _FINISHED and len(results) < len(self._items):
                self._note_error(self._start + len(results), value, error)
                results.append(last := _Request())
                last.end(value, error)
            self._hand_on(results, len(results), self._size)
        elif error is not None:  # It is the pool's, and not an item's.
            map_.queued = None
            if self._items or map_.backlog():
                map_.fail(_futures().CancelledError() if self.runs is False else error)
        map_.running.discard(self)
        map_.waiters.ring()
        super().end()

    def _note_error(self, position: int, frame: Any, error: _Error) -> None:
        """Keep the map's first error, to be printed if nobody reads it."""
        if type(frame) is _Frame and frame.kind == _ERROR:  # Loading it would run users' code.
            summary, text, _ = unpickle(frame.payload())
            error = RemoteError(summary)
            error.__cause__ = _RemoteTraceback(text)
        # Our exit cancels a daemon thread's items, and that is no failure.
        if not (
            error is None
            or isinstance(error, _futures().CancelledError)
            or self._map.unread
            or self._map.is_closed
        ):
            self._map.unread = _Failure(f"{self.name}, item {position}", error)


class _MapInput(_Map):
    """Draws the items of one map and copies each at once, in the caller's thread."""

    count = 0  # How many items have been drawn.
    error: _Error = None  # What ended the source early.

    def __init__(self, group: _PoolGroup, func: object, sources: _List, chunksize: Any):
        super().__init__(group, _name_of(func), len(sources) != 1, chunksize)
        self._maker = group.maker
        # The user's own iterator may be falsy. Ours is so only at its end, when it is None.
        self.source: Any = zip(*sources) if self.is_spread else itertools.chain(*sources)
        self._known = _Inventory()  # What the heads have brought, so the items leave it out.
        self._known.globals |= self._maker.kept.globals
        self._settings: _Dict = {}  # The first look at each counts for the whole map.
        self.notices = (_Context.now(),)
        self._add_head(func)
        head = self.heads[0]
        may_change = (
            head.has_data
            or head.sent.classes
            or any(
                type(each) is FunctionType and _scan(each.__code__).changes
                for each in head.sent.met.values()
            )
        )
        self.is_afresh = bool(may_change) and not self.is_lazy

    def _packer(self, kind: type = _Packer) -> Any:
        """Return a packer that leaves out what the heads bring."""
        packer = self._maker.packer(self._maker.buffers, kind)
        packer._known_globals = self._known.globals
        packer.known_settings = self._settings
        packer._known_classes = *packer._known_classes, self._known.classes
        return packer

    def _add_head(self, obj: object) -> None:
        """Pickle the function, or some items' classes, once for the whole map."""
        head = _Head(self._maker, obj, self._packer(), thorough=True)
        self._known.globals |= head.sent.globals
        self._known.classes |= head.sent.classes
        self._add_settings(head.packer)
        self.heads += (head,)

    def _add_settings(self, packer: Any) -> None:
        """Send a pickle's settings ahead of the batches. The earliest go last, and so prevail."""
        if (
            packer.settings.reach.variables
            and (key := frozenset(packer._sent.met)) not in self._settings
        ):
            self._settings[key] = packer.settings
            self.notices = self.notices[:1] + tuple(reversed(self._settings.values()))

    def close(self) -> None:
        """Let go of the items that have not begun, and of the function."""
        self.is_closed = True
        self.source = None
        # New ones, since a child's thread may be in the middle of cutting a batch.
        self.heads = self.notices = ()
        self.drawn = deque()
        self.returned, self.finished, self._settings = {}, {}, {}
        self._known = _Inventory()
        _owed.difference_update(self.running.copy(), [self.queued])
        self.waiters.ring()

    def draw(self, count: int, until: float = _NEVER) -> None:
        """Draw up to `count` items, or until that time. Raises only an interrupt."""
        try:
            if self.source and count:
                self.group.check_open()
                self.is_owed = _exit_takes_on_work()
                self._draw(count, until)
        except BaseException as error:
            self.source = None
            self.error = error
            if _is_interrupt(error):  # It may have come between drawing an item and keeping it.
                self.error = RuntimeError("this map was interrupted while it drew its items")
                raise
        finally:
            self.offer()

    def _draw(self, count: int, until: float) -> None:
        """Draw and copy up to `count` items. A child's thread may send each once it is there."""
        drawn = 0
        chunk: _List = []  # That thread is to see whole chunks only.
        keep = self.drawn.append if self.chunksize == 1 else chunk.append
        try:
            for item in islice(self.source, count):
                if type(item) not in _SCALARS:
                    item = self._copy(item)
                    waiting = self.bytes_drawn - self.bytes_cut
                    if self.is_lazy and waiting > 2 * self.group.size * _BATCH_BYTES:
                        until = 0  # This is the last for now.
                keep(item)
                drawn += 1
                if chunk and len(chunk) == self.chunksize:
                    self.drawn += chunk
                    chunk.clear()
                if not self.queued:  # Now, since the source may take long over the next item.
                    self.offer()
                if until < _NEVER and _now() > until:
                    return
            if drawn < count:
                self.source = None
        finally:
            self.drawn += chunk
            self.count += drawn

    def _copy(self, item: Any) -> Any:
        """Return an item as it travels. If it cannot be pickled, loading it raises that."""
        if _size_if_immutable(item) is None:
            item, error = _attempt(self._pickle, item)
            item = item or self._pickle(_Step(_rebuild_error, error))
        self.bytes_drawn += _item_size(item)
        return item

    def _pickle(self, item: object) -> _List:
        """Return [pickle, descriptors, size, what must live until it is loaded] for an item."""
        head = self.heads[0]
        if (not head.has_data or type(item).__name__ in _PlainPickler.numbers) and (
            plain := _pack_plain(item)
        ):
            return [plain[0], (), len(plain[0]), None]
        packer = self._packer(_ItemPickler if head.has_data else _Packer)
        # It refers to the head's objects, so that they keep their identity.
        packer._references = head.memo
        packer.head_shells = head.packer._shells
        packer._settings = head.packer.settings
        data = b"".join(self._maker.pack(packer, item, thorough=True))
        self._add_settings(packer)
        if (classes := packer._sent.classes) and len(self.heads) < 32:
            self._add_head(list(classes.values()))  # So that later items can leave them out.
            self.is_afresh = not self.is_lazy
        return [data, packer.files, len(data) + packer.buffered_bytes, packer._sent]


@_shown_plainly
class _MapResults(_Results["T"]):
    """The iterator over a map's results. It goes on after an item's error."""

    _map = _NOT_YET
    _is_ordered = True
    _returns_errors = False
    _deadline = _NEVER  # For `map`'s timeout.
    _position = _taken = 0  # That of `_unloaded[0]`, and how many results have left `finished`.

    def __init__(self, pool: Any, *args: Any):
        super().__init__()
        self._pool = pool  # A dropped pool would shut down.
        self._unloaded: _Queue = deque()
        self._map = _MapInput(pool._group, *args)
        self._name = self._map.name

    def _refill(self) -> None:
        """Wait for more results, and load the next if it needs that."""
        if not (unloaded := self._unloaded):
            self._take_batch()
            return
        entry = unloaded[0]
        value, error = entry.load() if type(entry) is _Request else (entry, None)
        if type(entry) is list:
            value, error = _load_result(unpickle, entry[0])
        if error is not None:
            _add_note(error, f"It came from item {self._position} of the map.")
            if self._map.unread:
                self._map.unread.seen = True
            value = error if self._returns_errors else self._as_error(error)
        # From here on there is no call, so no interrupt can lose the result.
        self._position += 1
        del unloaded[0]
        if error is None or self._returns_errors:
            self._ready += [value]
            return
        try:
            raise value
        finally:
            del entry, value, error  # The traceback would hold them in a cycle, and us with them.

    def _take_batch(self) -> None:
        """Wait for more results, or raise what ends the map: StopIteration, at best."""
        map_ = self._map
        for is_waiting in counter():
            if self._is_at_end():
                if not map_.is_closed:
                    self._ending = (
                        map_.failure if self._taken < map_.count or map_.source else map_.error
                    )
                self.close()
                self._raise_ending()
            # Not for long, since results that are ready must not wait for a slow source.
            map_.draw(self._room(is_waiting), _deadline(_BATCH_SECONDS))
            if starts := self._next_starts():
                break
            if is_waiting:
                map_.group.check_can_wait()
                if not map_.waiters.wait(
                    lambda: self._next_starts() or self._is_at_end() or self._room(True),
                    self._deadline,
                ):
                    raise TimeoutError
        # Another thread may have closed the map.
        results, size, is_loaded = map_.finished.get(starts[0], ((), 0, True))
        target = self._ready if is_loaded else self._unloaded
        count = len(results)
        # No call until the last line, so no interrupt can split these steps.
        if count:
            del map_.finished[starts[0]]
        target += results
        self._position = starts[0]
        self._taken += count
        map_.bytes_read += size
        map_.wanted = self._taken if self._is_ordered else -1
        map_.offer()

    def _next_starts(self) -> _List:
        """Return the first positions of the finished results that may come next."""
        return list(
            self._map.finished.keys() & [self._taken]
            if self._is_ordered
            else self._map.finished.copy()
        )

    def _is_at_end(self) -> Any:
        """Tell whether no more results can come."""
        if (map_ := self._map).is_closed or (not map_.source and self._taken >= map_.count):
            return True
        # In this order, because a batch hands on its results before it stops running.
        return map_.failure and not (map_.running or self._next_starts())

    def _room(self, is_waiting: int) -> Any:
        """Return how many items to draw now: enough to keep the workers busy, within the window."""
        map_ = self._map
        enough = 2 * min(map_.group.size, 1024) * map_.length
        if (
            not (map_.is_lazy and map_.source)
            or map_.bytes_drawn - map_.bytes_cut > map_.group.size * _BATCH_BYTES
            or 2 * map_.backlog() > enough
            or map_.failure
        ):
            return 0
        window = _WINDOW_ITEMS if is_waiting else min(2 * enough, _WINDOW_ITEMS)
        return max(0, min(enough - map_.backlog(), window - map_.count + self._taken))

    def close(self) -> None:
        """Cancel the items that have not begun."""
        self._map.close()
        self._pool = None
        self._ready.clear()
        self._unloaded = deque()

    def __del__(self, _exiting: _Func = is_finalizing) -> None:
        if self._map and self._map.is_lazy and not _exiting():
            self.close()

    def __repr__(self) -> str:
        return f"<results of {self._name!r}, {self._map.count} items drawn>"

    def _until_error(self, is_buffered: bool) -> Iterator[T]:
        """Yield as `Executor.map` does. Until its first step, dropping this cancels nothing."""
        try:
            while not is_buffered:
                yield from islice(self._taker, len(self._ready))
                yield next(self)
            for count in counter():
                result = next(self)
                if not count % self._map.chunksize:
                    self._map.draw(self._map.chunksize)
                yield result
        except StopIteration:
            return
        finally:
            self.close()


@_shown_plainly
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
        max_workers: Count = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        env_update: Env | Callable[[int], Env] = None,
        task_timeout: Seconds = None,
        max_tasks_per_child: Count = None,
    ) -> None:
        _check_count("max_workers", max_workers)
        _check_count("max_tasks_per_child", max_tasks_per_child)
        _check_seconds("task_timeout", task_timeout)
        if initializer is not None:
            _check_callable("the initializer", initializer)
        env_for = env_update if callable(env_update) else _check_env(env_update)
        self._max_workers = int(max_workers or _usable_cpus())  # Dask reads this attribute.
        group = _PoolGroup(self._max_workers, task_timeout, env_for, max_tasks_per_child or _NEVER)
        group.greeting = group.maker.first_request(
            _initialize, (initializer or int, tuple(initargs) if initializer else ())
        )
        self._group = group
        group.open()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Copy the arguments, queue `fn(*args, **kwargs)`, and return its future. Never blocks."""
        return _submit(self._group, _CALL, (fn, args, kwargs))  # type: ignore[no-any-return]

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: Seconds = None,
        chunksize: int = 1,
        buffersize: Count = None,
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
        deadline = _deadline(timeout)
        sources = list(map(iter, iterables))
        self._group.check_open()
        results, error = _attempt(_MapResults, self, fn, sources, chunksize)
        # As with `submit`, a function that cannot be pickled fails in its tasks.
        if error is not None:
            results = _MapResults(self, _Step(partial, _rebuild_error, error), sources, chunksize)
        results._deadline = deadline
        results._map.draw(maxsize if buffersize is None else buffersize * chunksize)
        _unwrap((None, results._map.error))
        return results._until_error(is_buffered=buffersize is not None)  # type: ignore[no-any-return]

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
        No item runs twice. Closing or dropping the iterator cancels what has not begun. After an
        interrupt while it draws items, it ends with RuntimeError, since one may have been lost.
        """
        _check_callable("fn", fn)
        sources = list(map(iter, iterables))
        self._group.check_open()
        results: Any = _MapResults(self, fn, sources, None)
        results._is_ordered = ordered
        results._returns_errors = return_exceptions
        return results  # type: ignore[no-any-return]

    def wait_ready(self, timeout: Seconds = None) -> None:
        """Start all the workers, and wait until their initializers have returned.

        Raises BrokenProcessPool if one fails, or TimeoutError, after which they go on starting.
        """
        self._group.wait_ready(timeout)

    def abort(self, future: futures.Future[Any]) -> bool:
        """Cancel a future even if it runs, by killing its worker. Return False if it was done.

        Its `result()` then raises CancelledError.
        """
        if getattr(future, "_group", None) is not self._started and not future.done():
            raise ValueError("this future does not belong to this pool")
        return future.cancel() or (
            not future.done() and self._group.abort(vars(future)["_request"])
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work, and end the workers when it is done; with `wait`, block until then.

        `cancel_futures` cancels the futures that have not started.
        """
        self._group.accepting = False
        if cancel_futures and not self._group.is_foreign:
            self._group.drops_items = True
            for request in self._group.queue.copy():
                if type(request) is _Request:
                    request.cancel()
        self._group.close()
        if wait:
            self._group.finish()

    def __exit__(self, exc_type: Any, *_: object, **__: object) -> None:
        self._group.finish(cancel=exc_type and issubclass(exc_type, KeyboardInterrupt))

    def __repr__(self) -> str:
        return (
            f"<Pool {self._status()}, {len(self._group.children)}/{self._max_workers} workers, "
            f"{len(self._group.queue)} queued>"
        )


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


class PropagatingThread(Thread):
    """A thread whose `join` returns the target's result or raises its exception.

    It takes the arguments of `threading.Thread`. An exception that nobody asks for is printed.
    """

    _result = _failure = _NOT_YET

    def start(self) -> None:
        """Start the thread."""
        vars(self).setdefault("run", partial(self._keep_outcome, self.run))
        super().start()

    def run(self) -> Any:
        """Return the target's result. A subclass may override this."""
        target, args, kwargs = map(vars(self).pop, ("_target", "_args", "_kwargs"))
        return None if target is None else target(*args, **kwargs)

    def _keep_outcome(self, run: _Func) -> None:
        """Is the thread's body. It wraps `run`, so that a subclass's is covered too."""
        try:
            del self.run  # It would hold the thread in a cycle.
            self._result = run()
        except BaseException as error:
            self._failure = _Failure(self.name, error)
            _end_children_at_exit()  # Which also prints it.

    def join(self, timeout: Seconds = None) -> Any:
        """Wait for the thread, and return or raise its outcome. At the timeout, return None."""
        super().join(timeout)
        if self._failure:
            raise self._failure.take()
        return self._result


# ==== Child entry =================================================================================
#
# A child runs this file as its `__main__`: `python taskproc.py --forkExecProc FD [NAME]`. The
# arguments are only there for `ps`; all that the child needs comes in its scratch file, as stdin.


def _hide_annotations() -> None:
    """`help()` would list the private fields of the public classes, and our private globals."""
    for cls in _Handle, _PoolMethods, *map(globals().get, __all__):
        getattr(cls, "__dict__", {}).get("__annotations__", {}).clear()
    globals().pop("__annotations__", None)


def _main() -> None:
    """Become the parent's copy of this module, in a process that looks like the parent."""
    global _depth, _pinned, _top_token
    scratch, _ = _attempt(_File, dup, 0)
    settings, _ = _attempt(
        lambda: marshal.loads(memoryview(mmap.mmap(scratch.fileno(), 0))[_BOOT_START:])
    )
    if not settings:  # No parent has started us.
        print(
            f"{sys.argv[0]} is a library that runs Python callables in child processes. "
            "Import it; only its children run it.",
            file=sys.stderr,
        )
        sys.exit(2)
    _linux.intersection_update(settings["linux"])
    control, lifeline = map(_inherit_socket, settings["sockets"])
    sys.path[:] = settings["path"]
    sys.argv = settings["argv"]
    _depth, _top_token = settings["family"]
    _pinned = settings["pinned"]
    sys.setrecursionlimit(settings["recursion limit"])
    module = _modules["__main__"]
    _modules["__main__"] = ModuleType("__main__")
    package, _, leaf = settings["name"].rpartition(".")
    vars(module).update(__file__=settings["file"], __package__=package, __loader__=None)
    _take_name(settings["name"], module)
    _drop_empty_spec(globals())
    if package:
        setattr(_rebuild_import(package), leaf, module)
    getattr(_loaded("linecache"), "cache", {}).clear()  # It holds the stub as "<string>".
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A crash must not take prints with it.
    gc.freeze()  # The collections at exit can skip all that came before the user's code.
    gc.enable()
    status = _serve(_Wire(control), lifeline, scratch, settings)
    # What only this module holds would be finalized last, when `os` and the like are gone.
    for held in _stand_ins, _heads, _first_classes:
        held.clear()
    if status < 0:
        sys.excepthook = lambda *_: None  # Only the parent shows a traceback.
        raise KeyboardInterrupt
    sys.exit(status)


if __name__ == "__main__":
    _main()
_hide_annotations()
