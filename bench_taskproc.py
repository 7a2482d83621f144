"""taskproc beside its peers and the machine's floor: `python bench_taskproc.py [ROW ...]`.

A row yields its contenders, each a function that takes one sample. They take turns, and the table
shows each one's median and the spread between its quartiles. A name selects the rows it begins.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib
import multiprocessing.managers
import os
import pickle
import platform
import py_compile
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import taskproc

MIB = 1 << 20
WORKERS = 2
SPAWN = multiprocessing.get_context("spawn")
ROWS = {}


def row(name, rounds, unit="us", **arguments):
    def register(make):
        ROWS[name] = functools.partial(make, **arguments), rounds, unit
        return make

    return register


@functools.cache
def peer(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        print(f"  {name} is not installed, and is skipped", file=sys.stderr)
        return None


def timed(action, repeat=1, per=1, prepare=tuple):
    """Return a sampler of seconds for each operation; `prepare` makes arguments off the clock."""

    def sample():
        total = 0.0
        for args in (prepare() for _ in range(repeat)):
            start = time.perf_counter()
            action(*args)
            total += time.perf_counter() - start
        return total / repeat / per

    return sample


# ==== Starting ====================================================================================

COLD_SCRIPT = """
import time
{setup}
if __name__ == "__main__":
    times = []
    for _ in range(4):
        start = time.perf_counter()
        {call}
        times.append(time.perf_counter() - start)
    print(sorted(times[1:])[1])
"""
COLD_CALLS = {
    "taskproc": ("import taskproc", "taskproc.async_call(abs, 1)"),
    "floor": ("import subprocess, sys", "subprocess.run([sys.executable, '-c', 'pass'])"),
    "spawn": (
        "import multiprocessing as mp",
        "p = mp.get_context('spawn').Process(target=abs, args=[1]); p.start(); p.join()",
    ),
    "loky": ("import loky", "with loky.ProcessPoolExecutor(1) as e: e.submit(abs, 1).result()"),
}


def script_sampler(folder, name, source):
    path = Path(folder, f"run_{name.replace('.', '_')}.py")
    path.write_text(source)
    return lambda: float(subprocess.check_output([sys.executable, "-B", path]))


@row("cold call, no bytecode", 7, "ms", cached=False)
@row("cold call", 7, "ms", cached=True)
def cold_call(stack, cached):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    copy = shutil.copy(taskproc.__file__, folder)
    if cached:
        py_compile.compile(copy)
    for name, (setup, call) in COLD_CALLS.items():
        if name != "loky" or peer(name):
            yield name, script_sampler(folder, name, COLD_SCRIPT.format(setup=setup, call=call))


MEMORY_SCRIPT = """
import os, re, subprocess, sys
if __name__ == "__main__":
    {start}
    status = open(f"/proc/{{pid}}/status").read()
    print(1024 * int(re.search(r"VmRSS:\\s+(\\d+)", status)[1]))
"""
IDLE_WORKERS = {
    "taskproc": "import taskproc; e = taskproc.Pool(1); pid = e.submit(os.getpid).result()",
    "floor": "e = subprocess.Popen([sys.executable, '-uc', 'print(); open(0).read()'],"
    " stdin=-1, stdout=-1); e.stdout.readline(); pid = e.pid",
    "spawn": "import concurrent.futures as cf, multiprocessing as mp;"
    " e = cf.ProcessPoolExecutor(1, mp.get_context('spawn')); pid = e.submit(os.getpid).result()",
    "loky": "import loky; e = loky.ProcessPoolExecutor(1); pid = e.submit(os.getpid).result()",
}


@row("idle worker", 3, "MiB")
def idle_worker(stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    shutil.copy(taskproc.__file__, folder)
    for name, start in IDLE_WORKERS.items():
        if name != "loky" or peer(name):
            yield name, script_sampler(folder, name, MEMORY_SCRIPT.format(start=start))


# ==== Calls =======================================================================================


class Echo:
    def echo(self, value):
        return value


class Manager(multiprocessing.managers.BaseManager):
    pass


Manager.register("Echo", Echo)


def bounce(sock):
    while data := sock.recv(64):
        sock.send(data)


@row("method call", 15)
def method_call(stack):
    worker = stack.enter_context(taskproc.Worker(Echo))
    yield "taskproc", timed(lambda: worker.proxy.echo(1), 2000)
    ours, theirs = socket.socketpair()
    (process := SPAWN.Process(target=bounce, args=[theirs])).start()
    for cleanup in process.join, ours.close, theirs.close:
        stack.callback(cleanup)
    yield "floor", timed(lambda: (ours.send(b"1"), ours.recv(64)), 2000)
    proxy = stack.enter_context(Manager(ctx=SPAWN)).Echo()
    yield "manager", timed(lambda: proxy.echo(1), 2000)


def executors(stack):
    """Yield each pool's name, a function that makes one call, and its `map`."""
    pools = {
        "taskproc": taskproc.Pool(WORKERS),
        "ProcessPoolExecutor": concurrent.futures.ProcessPoolExecutor(WORKERS, SPAWN),
    }
    if loky := peer("loky"):
        pools["loky"] = loky.ProcessPoolExecutor(WORKERS)
    for name, pool in pools.items():
        stack.enter_context(pool)
        yield name, lambda *call, pool=pool: pool.submit(*call).result(), pool.map
    plain = stack.enter_context(SPAWN.Pool(WORKERS))
    yield (
        "mp.Pool",
        lambda f, *args: plain.apply(f, args),
        functools.partial(plain.map, chunksize=1),
    )
    if pebble := peer("pebble"):
        stones = stack.enter_context(pebble.ProcessPool(WORKERS, context=SPAWN))
        yield (
            "Pebble",
            lambda f, *args: stones.schedule(f, args).result(),
            lambda f, items: stones.map(f, items).result(),
        )


@row("submit and wait", 11)
def submit_and_wait(stack):
    for name, call, _ in executors(stack):
        yield name, timed(functools.partial(call, abs, 1), 500)


@row("map, per item of 10,000", 3, count=10_000)
@row("map, per item of 1,000", 11, count=1000)
def map_items(stack, count):
    for name, _, map_ in executors(stack):
        yield name, timed(lambda map_=map_: list(map_(abs, range(count))), per=count)


# ==== Arrays ======================================================================================


def fresh(size):
    """Return new contents in a new array, so that no cache can answer."""
    return np.full(size // 8, time.perf_counter_ns())


def read_all(array):
    return int(array.max())


def write_all(array):
    array += 1


def read_dict(arrays):
    return sum(map(read_all, arrays.values()))


def array_callers(stack, mmap_mode="r"):
    pool = stack.enter_context(taskproc.Pool(WORKERS))
    yield "taskproc", lambda *call: pool.submit(*call).result()
    if loky := peer("loky"):
        executor = stack.enter_context(loky.ProcessPoolExecutor(WORKERS))
        yield "loky", lambda *call: executor.submit(*call).result()
    if joblib := peer("joblib"):
        parallel = stack.enter_context(
            joblib.Parallel(WORKERS, max_nbytes="512K", mmap_mode=mmap_mode)
        )
        yield "joblib", lambda func, *args: parallel([joblib.delayed(func)(*args)])


def copy_floor(size, task, repeat):
    warm = fresh(size)
    return timed(lambda a: (np.copyto(warm, a), task(warm)), repeat, prepare=lambda: [fresh(size)])


@row("argument written, 16 MiB", 9, "ms", size=16 * MIB, task=write_all)
@row("argument, 256 MiB", 3, "ms", size=256 * MIB, task=read_all)
@row("argument, 16 MiB", 9, "ms", size=16 * MIB, task=read_all)
@row("argument, 1 MiB", 9, "ms", size=MIB, task=read_all)
def array_argument(stack, size, task):
    repeat = max(1, min(20, 64 * MIB // size))
    for name, call in array_callers(stack, "r" if task is read_all else "c"):
        yield name, timed(functools.partial(call, task), repeat, prepare=lambda: [fresh(size)])
    yield "floor", copy_floor(size, task, repeat)


@row("result, 16 MiB", 9, "ms")
def array_result(stack):
    for name, call in array_callers(stack):
        yield name, timed(functools.partial(call, fresh, 16 * MIB), 4)


@row("dict of 100 arrays", 9, "ms")
def mixed_arrays(stack):
    def prepare():
        return [{index: fresh(64 << index % 16) for index in range(100)}]  # 64 B to 2 MiB.

    for name, call in array_callers(stack):
        yield name, timed(functools.partial(call, read_dict), 2, prepare=prepare)


@row("first transfer, 16 MiB", 5, "ms")
def first_transfer(stack):
    def sample(wanted):
        with contextlib.ExitStack() as pools:
            call = next(call for name, call in array_callers(pools) if name == wanted)
            for _ in range(4):  # The workers start and import numpy off the clock.
                call(read_all, fresh(8))
            return timed(functools.partial(call, read_all, fresh(16 * MIB)))()

    for name in "taskproc", *filter(peer, ["loky", "joblib"]):
        yield name, functools.partial(sample, name)


@row("shared argument, 1 GiB", 11)
def shared_argument(stack):
    pool = stack.enter_context(taskproc.Pool(1))
    for name, size in ("taskproc", 1024 * MIB), ("itself at 1 MiB", MIB):
        array = taskproc.shared_zeros(size, "u1")
        yield name, timed(lambda array=array: pool.submit(len, array).result(), 200)


def acknowledge(conn):
    with contextlib.suppress(EOFError):
        while True:
            conn.send(len(conn.recv()))


@row("send, 256 MiB", 3, "ms", size=256 * MIB)
@row("send, 16 MiB", 9, "ms", size=16 * MIB)
@row("send, 1 MiB", 9, "ms", size=MIB)
def send_array(stack, size):
    task = stack.enter_context(taskproc.AsyncTask(lambda task: acknowledge(task.conn)))
    ours, theirs = SPAWN.Pipe()
    (process := SPAWN.Process(target=acknowledge, args=[theirs])).start()
    for cleanup in process.join, ours.close, theirs.close, task.conn.close:
        stack.callback(cleanup)
    repeat = max(1, min(20, 64 * MIB // size))
    for name, conn in ("taskproc", task.conn), ("mp.Pipe", ours):
        send = functools.partial(lambda conn, array: (conn.send(array), conn.recv()), conn)
        yield name, timed(send, repeat, prepare=lambda: [fresh(size)])
    yield "floor", copy_floor(size, len, repeat)


# ==== Pickling and locks ==========================================================================


def make_closure(scale=2.0):
    return lambda x: np.sqrt(x) * scale + MIB


@dataclasses.dataclass
class Particle:
    position: float = 0.0
    speed: float = 1.0

    def step(self, seconds):
        self.position += self.speed * seconds


def round_trip(module, obj):
    return lambda: pickle.loads(module.dumps(obj, 5))


@row("pickle plain data", 21)
def pickle_plain(stack):
    data = [{"id": n, "name": str(n), "values": [n / 2, n / 3]} for n in range(2000)]
    yield "taskproc", timed(lambda: taskproc.dumps(data), 20)
    yield "floor", timed(lambda: pickle.dumps(data, 5), 20)


@row("pickle a class", 21, obj=Particle)
@row("pickle a closure", 21, obj=make_closure())
def pickle_code(stack, obj):
    for module in filter(None, [taskproc, peer("cloudpickle")]):
        yield module.__name__, timed(round_trip(module, obj), 100)


def take_turns(read, write):
    def both():
        for _ in range(100):
            with read():
                pass
            with write():
                pass

    return timed(both, 10, per=200)


@row("thread lock", 21)
def thread_lock(stack):
    lock = taskproc.ReadWriteLock()
    yield "taskproc", take_turns(lambda: lock.readlock, lambda: lock.writelock)
    if rwlock := peer("readerwriterlock.rwlock"):
        fastest = rwlock.RWLockRead()
        read, write = fastest.gen_rlock(), fastest.gen_wlock()
        yield "readerwriterlock", take_turns(lambda: read, lambda: write)
    if fasteners := peer("fasteners"):
        theirs = fasteners.ReaderWriterLock()
        yield "fasteners", take_turns(theirs.read_lock, theirs.write_lock)


@row("process lock", 21)
def process_lock(stack):
    lock = taskproc.SharedReadWriteLock()
    yield "taskproc", take_turns(lambda: lock.readlock, lambda: lock.writelock)
    if fasteners := peer("fasteners"):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        theirs = fasteners.InterProcessReaderWriterLock(Path(folder, "lock"))
        yield "fasteners", take_turns(theirs.read_lock, theirs.write_lock)


@row("store add, 64 MiB", 15, "ms")
def store_add(stack):
    model, deltas = ({str(n): np.ones(MIB, "f4") for n in range(16)} for _ in range(2))
    store = taskproc.SharedArrays(model)
    yield "taskproc", timed(lambda: store.add(deltas), 3)
    yield "floor", timed(lambda: {n: np.add(a, deltas[n], a).copy() for n, a in model.items()}, 3)


# ==== Running =====================================================================================

SCALES = {"us": 1e6, "ms": 1e3, "MiB": 1 / MIB}


def measure(make, rounds):
    with contextlib.ExitStack() as stack:
        contenders = dict(make(stack))
        samples = {name: [] for name in contenders}
        for _ in range(2 + rounds):
            for name, sample in contenders.items():
                samples[name].append(sample())
    return {name: values[2:] for name, values in samples.items()}  # Two rounds warm up.


def table_line(name, samples, unit):
    medians = {who: statistics.median(values) for who, values in samples.items()}

    def cell(who):
        low, _, high = statistics.quantiles(samples[who], method="inclusive")
        value = float(f"{medians[who] * SCALES[unit]:.3g}")
        return f"{value:g} {unit} ±{(high - low) / 2 / medians[who]:.0%}"

    peers = sorted(medians.keys() - {"taskproc", "floor"}, key=medians.get)
    others = ", ".join(f"{who} {cell(who)}" for who in peers)
    lead = f"{medians[peers[0]] / medians['taskproc']:.2f}x" if peers else ""
    floor = (
        f"{medians['taskproc'] / medians['floor']:.2f}x of {cell('floor')}"
        if "floor" in medians
        else ""
    )
    return f"| {name} | {cell('taskproc')} | {others} | {lead} | {floor} |"


def main(wanted):
    names = [name for name in ROWS if not wanted or name.startswith(tuple(wanted))]
    if not names:
        sys.exit(f"no such row; choose from: {'; '.join(ROWS)}")
    print(
        f"Python {platform.python_version()}, numpy {np.__version__}, {platform.platform()}", end=""
    )
    print(f", {os.cpu_count()} CPUs, pools of {WORKERS} workers\n", flush=True)
    lines = [
        "| Work | taskproc | Peers | Lead over the best | Against the floor |",
        "|---" * 5 + "|",
    ]
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr)
        make, rounds, unit = ROWS[name]
        lines.append(table_line(name, measure(make, rounds), unit))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
