"""taskproc beside its peers and the machine's floor: `python bench_taskproc.py [ROW ...]`.

A name selects the rows that begin with it. With TASKPROC_BESIDE set to the path of another
version's taskproc.py, that takes its turns as one more peer. The method:

- The work is this script's own functions and classes, so taskproc sends them by value.
- Peers run at their defaults or better. Every result is checked, off the clock.
- Each row runs in an interpreter of its own, so that its imports and its heap burden no other.
- A row yields its contenders, each a function that takes one sample. In every round they take
  turns, in a shuffled order. The first rounds only warm up, so pools start off the clock.
- A lead is the median over the rounds of the peer's cost divided by taskproc's, ± half the range
  between its quartiles. A floor is the least that the job can cost here, and is no competitor.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import itertools
import multiprocessing.managers
import multiprocessing.shared_memory
import os
import pickle
import platform
import py_compile
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import taskproc

MIB = 1 << 20
WORKERS = 2
WARM_UP_ROUNDS = 2
FLOOR = "floor: "
SPAWN = multiprocessing.get_context("spawn")
PACKAGES = [
    "numpy",
    "cloudpickle",
    "fasteners",
    "gymnasium",
    "joblib",
    "loky",
    "mpire",
    "pebble",
    "readerwriterlock",
    "torch",
]
ROWS = {}


# ==== Sampling ====================================================================================


def row(name, rounds, unit="us", **arguments):
    """Register a generator of (contender, sampler). It gets an ExitStack and `arguments`."""

    def register(contenders):
        ROWS[name] = partial(contenders, **arguments), rounds, unit
        return contenders

    return register


def available(name):
    """Return False for a contender whose package is not installed."""
    return name not in PACKAGES or importlib.util.find_spec(name) is not None


def echo(value):
    return value


def check(result, expected):
    if result != expected:
        raise AssertionError(f"got {result!r:.200}, expected {expected!r:.200}")


def clock(action, *args):
    start = time.perf_counter()
    result = action(*args)
    return time.perf_counter() - start, result


def timed(action, expected, repeat=1, per=1, view=echo):
    """Return a sampler of the seconds for one of the `per` operations in `action()`.

    `view(result)` must equal `expected`.
    """

    def sample():
        total = 0.0
        for _ in range(repeat):
            seconds, result = clock(action)
            check(view(result), expected)
            total += seconds
        return total / repeat / per

    return sample


def timed_on_new_data(action, make, repeat=1):
    """Return a sampler of the seconds for `action(make(number))`, which must return the number.

    Each call has a higher number, so that no cache can answer. `make` runs off the clock.
    """
    numbers = itertools.count(1)

    def sample():
        total = 0.0
        for number in itertools.islice(numbers, repeat):
            seconds, result = clock(action, make(number))
            check(result, number)
            total += seconds
        return total / repeat

    return sample


# ==== Contenders ==================================================================================


def open_pool(name):
    """Return a pool. Those of multiprocessing spawn, so that they inherit nothing of the others."""
    match name:
        case "taskproc":
            return taskproc.Pool(WORKERS)
        case "ProcessPoolExecutor":
            return concurrent.futures.ProcessPoolExecutor(WORKERS, SPAWN)
        case "mp.Pool":
            return SPAWN.Pool(WORKERS)
    package = importlib.import_module(name)
    match name:
        case "loky":
            return package.ProcessPoolExecutor(WORKERS)
        case "pebble":
            return package.ProcessPool(WORKERS, context=SPAWN)
        case "joblib":
            return package.Parallel(WORKERS)
        case "mpire":
            return package.WorkerPool(WORKERS, start_method="spawn", keep_alive=True)


def pools(stack, *peers):
    """Yield the name and the open pool of taskproc and of each installed peer."""
    for name in filter(available, ["taskproc", *peers]):
        yield name, stack.enter_context(open_pool(name))


def submitter(name, pool):
    """Return the pool's `submit(func, argument)`, which gives a future."""
    if name == "pebble":
        return lambda func, argument: pool.schedule(func, [argument])
    return pool.submit


def caller(name, pool):
    """Return a function of `(func, argument)` that makes one call in the pool and waits for it."""
    if name == "mp.Pool":
        return lambda func, argument: pool.apply(func, [argument])
    if name == "joblib":
        map_ = mapper(name, pool)
        return lambda func, argument: map_(func, [argument])[0]
    submit = submitter(name, pool)
    return lambda func, argument: submit(func, argument).result()


def mapper(name, pool):
    """Return the pool's `map(func, items)`, which batches as it does by default."""
    if name == "joblib":
        from joblib import delayed

        return lambda func, items: pool(delayed(func)(item) for item in items)
    return pool.map


def serve_on(stack, ends, target):
    """Spawn `target` on one of two connected ends, and return the other. Closing that ends it."""
    ours, theirs = ends
    process = SPAWN.Process(target=target, args=[theirs])
    with theirs:
        process.start()
    stack.callback(process.join)
    return stack.enter_context(ours)


def answer(conn, func):
    """The loop that people write by hand."""
    with contextlib.suppress(EOFError):
        while True:
            conn.send(func(conn.recv()))


# ==== Starting ====================================================================================

# Spawning imports the main script again, so these rows have small scripts of their own.

SCRIPT = """
import os, sys, time
{imports}

def work():
    return {expression}

def send_work(conn):
    conn.send(work())

def call_by(method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe(False)
    process = context.Process(target=send_work, args=[theirs])
    process.start()
    result = ours.recv()
    process.join()
    return result

{sample}

if __name__ == "__main__":
    {setup}
    for _ in sys.stdin:
        print(sample(), flush=True)
"""
COLD_SAMPLE = """
def sample():
    start = time.perf_counter()
    {call}
    seconds = time.perf_counter() - start
    if result != work():
        raise AssertionError(result)
    return seconds
"""
MEMORY_SAMPLE = """
def sample():
    with {start} as pool, open("/proc/%d/statm" % {pid}) as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
"""


def script_sampler(stack, imports, expression, sample, setup="pass"):
    """Start SCRIPT beside a compiled copy of taskproc, and return a sampler that asks it."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    py_compile.compile(shutil.copy(taskproc.__file__, folder))
    path = Path(folder, "script.py")
    path.write_text(
        SCRIPT.format(imports=imports, expression=expression, sample=sample, setup=setup)
    )
    script = subprocess.Popen(
        [sys.executable, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    stack.enter_context(script)

    def ask():
        print(file=script.stdin, flush=True)
        return float(script.stdout.readline())

    return ask


@row("cold call that needs numpy", 9, "ms", module="numpy", expression="int(numpy.ones(3).sum())")
@row("cold call", 15, "ms", module="math", expression="math.isqrt(9)")
def cold_call(stack, module, expression):
    """Start a child, get one result and see the child end. The forkserver is already running."""

    def sampler(package, call, setup="pass"):
        sample = COLD_SAMPLE.format(call=call)
        return script_sampler(stack, f"import {module}, {package}", expression, sample, setup)

    yield "taskproc", sampler("taskproc", "result = taskproc.async_call(work)")
    for method in "spawn", "fork":
        yield method, sampler("multiprocessing", f"result = call_by({method!r})")
    preload = f"multiprocessing.set_forkserver_preload(['__main__', {module!r}])"
    name = "forkserver with numpy preloaded" if module == "numpy" else "forkserver"
    yield name, sampler("multiprocessing", "result = call_by('forkserver')", preload)
    if available("loky"):
        call = "with loky.ProcessPoolExecutor(1) as pool: result = pool.submit(work).result()"
        yield "loky", sampler("loky", call)
    code = f"import {module}; print({expression})"
    call = f"result = int(subprocess.check_output([sys.executable, '-c', {code!r}]))"
    yield FLOOR + "python -c", sampler("subprocess", call)


@row("idle worker's memory", 3, "MiB")
def idle_worker(stack):
    """The resident memory of a worker that has run one function. Helper processes are left out."""

    def sampler(packages, start, pid="pool.submit(work).result()"):
        sample = MEMORY_SAMPLE.format(start=start, pid=pid)
        return script_sampler(stack, f"import {packages}", "os.getpid()", sample)

    yield "taskproc", sampler("taskproc", "taskproc.Pool(1)")
    start = "concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))"
    yield "spawn", sampler("concurrent.futures, multiprocessing", start)
    if available("loky"):
        yield "loky", sampler("loky", "loky.ProcessPoolExecutor(1)")
    code = "import os; print(os.getpid(), flush=True); open(0).read()"
    start = f"subprocess.Popen([sys.executable, '-c', {code!r}], stdin=-1, stdout=-1)"
    yield FLOOR + "python -c", sampler("subprocess", start, "int(pool.stdout.readline())")


# ==== Workers =====================================================================================

SIMULATIONS = 8
STEPS = 200


class Echo:
    def echo(self, value):
        return value


class Manager(multiprocessing.managers.BaseManager):
    pass


Manager.register("Echo", Echo)


def bounce(sock):
    while data := sock.recv(64):
        sock.send(data)


@row("proxy.echo(1)", 21)
def method_call(stack):
    worker = stack.enter_context(taskproc.Worker(Echo))
    yield "taskproc", timed(lambda: worker.proxy.echo(1), 1, 1000)
    proxy = stack.enter_context(Manager(ctx=SPAWN)).Echo()
    yield "manager", timed(lambda: proxy.echo(1), 1, 1000)
    sock = serve_on(stack, socket.socketpair(), bounce)
    yield FLOOR + "a socket", timed(lambda: (sock.send(b"1"), sock.recv(64)), (1, b"1"), 1000)


class Simulation:
    def __init__(self):
        self.state = np.zeros(4, "f4")

    def step(self, action):
        self.state[action % 4] = action
        return self.state.copy(), action / 2, {"action": action}


def serve_simulation(conn):
    answer(conn, Simulation().step)


def step_workers(workers, actions):
    pairs = zip(workers, actions, strict=True)
    futures = [worker.submit("step", action) for worker, action in pairs]
    return [future.result() for future in futures]


def step_pipes(conns, actions):
    for conn, action in zip(conns, actions, strict=True):
        conn.send(action)
    return [conn.recv() for conn in conns]


def step_here(simulations, actions):
    return list(map(Simulation.step, simulations, actions))


def simulate(step, simulations):
    """Step them all STEPS times, and return the last results."""
    for first in range(STEPS):
        results = step(simulations, range(first, first + SIMULATIONS))
    return [(state.tolist(), reward, info) for state, reward, info in results]


@row("step 8 Workers", 13)
def step_simulations(stack):
    """Send a step to each, then read each result: a small array, a float and a dict."""
    expected = simulate(step_here, [Simulation() for _ in range(SIMULATIONS)])
    workers = [stack.enter_context(taskproc.Worker(Simulation)) for _ in range(SIMULATIONS)]
    yield "taskproc", timed(partial(simulate, step_workers, workers), expected, per=STEPS)
    conns = [serve_on(stack, SPAWN.Pipe(), serve_simulation) for _ in range(SIMULATIONS)]
    yield "mp.Pipe loops", timed(partial(simulate, step_pipes, conns), expected, per=STEPS)


def make_cartpole():
    import gymnasium

    return gymnasium.make("CartPole-v1")


def make_resetting_cartpole():
    import gymnasium

    return gymnasium.wrappers.Autoreset(make_cartpole())


class WorkerVectorEnv:
    """The job of a vector environment, on Workers: it resets by itself and batches the results."""

    def __init__(self, workers):
        self.workers = workers

    def reset(self, seed):
        pairs = enumerate(self.workers, seed)
        futures = [worker.submit("reset", seed=own_seed) for own_seed, worker in pairs]
        return np.array([future.result()[0] for future in futures]), {}

    def step(self, actions):
        *columns, infos = zip(*step_workers(self.workers, actions), strict=True)
        return *map(np.array, columns), infos


def play(envs, all_actions):
    """Return the last observations, and each environment's total reward."""
    envs.reset(seed=0)
    totals = np.zeros(SIMULATIONS)
    for actions in all_actions:
        observations, rewards, *_ = envs.step(actions)
        totals += rewards
    return observations.tolist(), totals.tolist()


@row("step 8 CartPoles", 13)
def step_cartpoles(stack):
    if not available("gymnasium"):
        return
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    actions = np.random.default_rng(0).integers(2, size=(STEPS, SIMULATIONS))
    factories = [make_cartpole] * SIMULATIONS
    expected = play(SyncVectorEnv(factories), actions)
    workers = [stack.enter_context(taskproc.Worker(make_resetting_cartpole)) for _ in factories]
    yield "taskproc", timed(partial(play, WorkerVectorEnv(workers), actions), expected, per=STEPS)
    envs = stack.enter_context(contextlib.closing(AsyncVectorEnv(factories, context="spawn")))
    yield "AsyncVectorEnv", timed(partial(play, envs, actions), expected, per=STEPS)


# ==== Pools =======================================================================================

SETTINGS = {"scale": 1, "name": "trial", "layers": [64, 64]}
TABLE = None  # The large global, which `map_large_global` sets.


def square(number):
    return number * number


def compute(seconds):
    """Use this much CPU time, so that whatever else takes the CPU shows in the figure."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def slow_square(number):
    compute(0.001)
    return number * number


def look_up(index):
    compute(0.002)
    return int(TABLE[index])


@row("submit(abs, 1).result()", 11, func=abs)
@row("submit(f, 1).result()", 11, func=square)
def submit_one(stack, func):
    """`f` travels by value for taskproc and loky, and `abs` by name for all."""
    for name, pool in pools(stack, "ProcessPoolExecutor", "loky", "mp.Pool", "pebble"):
        yield name, timed(partial(caller(name, pool), func, 1), 1, 200)


MODEL_SOURCE = """
SCALE, LIMITS = 2, {"low": 0, "high": 10}
def clip(x): return max(LIMITS["low"], min(x, LIMITS["high"]))
def scale(x): return x * SCALE
def shift(x): return x - 1
def score(x): return clip(shift(scale(x)))
"""


@row("submit(module.f, 1).result()", 11)
def submit_modules_function(stack):
    """`f` reaches three helpers and two settings. Only taskproc checks them for changes."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    Path(folder, "bench_model.py").write_text(MODEL_SOURCE)
    sys.path.insert(0, folder)
    return submit_one(stack, importlib.import_module("bench_model").score)


def wait_for_two(submit):
    futures = [submit(square, 2), submit(square, 3)]
    concurrent.futures.wait(futures)
    return [future.result() for future in futures]


@row("submit two, then wait", 11)
def submit_two(stack):
    for name, pool in pools(stack, "ProcessPoolExecutor", "loky", "pebble"):
        yield name, timed(partial(wait_for_two, submitter(name, pool)), [4, 9], 150)


def timed_map(map_, func, count):
    """Return a sampler of the seconds for each item. `func` must square it."""
    squares = [number * number for number in range(count)]
    return timed(lambda: list(map_(func, range(count))), squares, per=count)


def scaled_square(number):
    return number * number * SETTINGS["scale"]


@row("map, per tiny item that reads a global dict", 7, func=scaled_square)
@row("map, per tiny item of 50,000", 7, func=square)
def map_tiny_items(stack, func):
    """Only taskproc gives each item its own copy of the globals."""
    for name, pool in pools(stack, "mp.Pool", "joblib"):
        yield name, timed_map(mapper(name, pool), func, 50_000)


def map_over_table(map_):
    return set(map_(look_up, np.linspace(0, len(TABLE) - 1, 200, dtype=int).tolist()))


def map_in_forks(func, items):
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        return pool.map(func, items)


@row("map, 200 items of 2 ms that read a 64 MiB global", 7, "ms")
def map_large_global(stack):
    """Every map reads the same table. mp.Pool forks on the clock, which is how it gets it."""
    global TABLE
    TABLE = filled(64 * MIB, 7)
    maps = {name: mapper(name, pool) for name, pool in pools(stack, "joblib")}
    maps["mp.Pool with fork"] = map_in_forks
    for name, map_ in maps.items():
        yield name, timed(partial(map_over_table, map_), {7})


@row("imap, per 1 ms item of 1,000", 3, func=slow_square, count=1000)
@row("imap, per tiny item of 50,000", 7, func=square, count=50_000)
def imap_items(stack, func, count):
    """The peers use `map`, which is faster than their lazy forms but takes all items at once."""
    for name, pool in pools(stack, "joblib", "mp.Pool", "mpire"):
        map_ = pool.imap if name == "taskproc" else mapper(name, pool)
        yield name, timed_map(map_, func, count)


def nap(seconds):
    time.sleep(seconds)
    return seconds


def read_in_order(pool, items):
    return list(pool.imap(nap, items))


@row("imap, one item of 1 s and then 100 of 10 ms", 3, "ms")
def imap_behind_long_item(stack):
    items = [1] + [0.01] * 100
    for name, pool in pools(stack, "mp.Pool"):
        yield name, timed(partial(read_in_order, pool, items), items)


# ==== Arrays ======================================================================================

# Whoever receives an array reads all of it on the clock, since mapped pages cost only when touched.


def filled(size, number):
    return np.full(size // 8, number, "i8")


def read_all(array):
    return int(array.max())


def read_dict(arrays):
    return min(map(read_all, arrays.values()))


def array_callers(stack):
    for name, pool in pools(stack, "loky", "mp.Pool", "joblib"):
        yield name, caller(name, pool)


def copy_floor(size, repeat):
    warm = filled(size, 0)

    def copy_and_read(array):
        np.copyto(warm, array)
        return read_all(warm)

    return timed_on_new_data(copy_and_read, partial(filled, size), repeat)


@row("argument, 16 MiB", 9, "ms", size=16 * MIB, repeat=3)
@row("argument, 1 MiB", 11, "ms", size=MIB, repeat=20)
def array_argument(stack, size, repeat):
    for name, call in array_callers(stack):
        yield name, timed_on_new_data(partial(call, read_all), partial(filled, size), repeat)
    yield FLOOR + "a copy", copy_floor(size, repeat)


@row("argument, 16 MiB, a pool's first", 3, "ms")
def first_argument(stack):
    """No memory is there to be recycled yet."""

    def sample(name):
        with open_pool(name) as pool:
            action = partial(caller(name, pool), read_all)
            timed_on_new_data(action, partial(filled, 8), 4)()  # Workers start and import numpy.
            return timed_on_new_data(action, partial(filled, 16 * MIB))()

    for name in filter(available, ["taskproc", "loky", "joblib"]):
        yield name, partial(sample, name)


@row("argument, dict of 100 arrays up to 2 MiB", 9, "ms")
def dict_argument(stack):
    def make(number):
        return {index: filled(64 << index % 16, number) for index in range(100)}

    for name, call in array_callers(stack):
        yield name, timed_on_new_data(partial(call, read_dict), make, 2)


@row("result, 16 MiB", 9, "ms")
def array_result(stack):
    def fetch(call, number):
        return read_all(call(partial(filled, 16 * MIB), number))

    for name, call in array_callers(stack):
        yield name, timed_on_new_data(partial(fetch, call), echo, 2)


@row("tensor, 16 MiB there and back", 9, "ms")
def tensor_round_trip(stack):
    """The child returns its argument, which torch.multiprocessing does without a second copy."""
    if not available("torch"):
        return
    import torch.multiprocessing

    torch.set_num_threads(1)  # Idle OpenMP threads would spin on the cores that the children need.

    def make(number):
        return torch.full([16 * MIB // 4], number, dtype=torch.float32)

    def there_and_back(call, tensor):
        return read_all(call(echo, tensor))

    ours = stack.enter_context(taskproc.Pool(1))
    theirs = stack.enter_context(torch.multiprocessing.get_context("spawn").Pool(1))
    calls = {
        "taskproc": caller("taskproc", ours),
        "torch.multiprocessing": caller("mp.Pool", theirs),
    }
    for name, call in calls.items():
        yield name, timed_on_new_data(partial(there_and_back, call), make, 4)


def attach(name):
    return multiprocessing.shared_memory.SharedMemory(name)


attach_once = functools.cache(attach)


def read_block(name):
    with contextlib.closing(attach(name)) as block:
        return read_all(np.frombuffer(block.buf, "i8"))


def read_kept_block(name):
    return read_all(np.frombuffer(attach_once(name).buf, "i8"))


def refill(array, number):
    array[:] = number
    return array


def refill_block(block, number):
    refill(np.frombuffer(block.buf, "i8"), number)
    return block.name


@row("shared array, 16 MiB", 15, "ms")
def shared_array(stack):
    """The parent writes the array off the clock, and a task reads it."""
    block = multiprocessing.shared_memory.SharedMemory(create=True, size=16 * MIB)
    stack.callback(block.unlink)
    stack.callback(block.close)
    ours, theirs = (caller(name, pool) for name, pool in pools(stack, "ProcessPoolExecutor"))
    make = partial(refill, taskproc.shared_zeros(16 * MIB // 8, "i8"))
    yield "taskproc", timed_on_new_data(partial(ours, read_all), make, 10)
    make = partial(refill_block, block)
    readers = {"shared_memory": read_block, "shared_memory kept attached": read_kept_block}
    for name, read in readers.items():
        yield name, timed_on_new_data(partial(theirs, read), make, 10)


def serve_reads(conn):
    answer(conn, read_all)


@row("send on a connection, 1 MiB", 15, "ms")
def send_array(stack):
    def send_and_wait(conn, array):
        conn.send(array)
        return conn.recv()

    task = stack.enter_context(taskproc.AsyncTask(lambda task: serve_reads(task.conn)))
    stack.callback(task.conn.close)
    conns = {"taskproc": task.conn, "mp.Pipe": serve_on(stack, SPAWN.Pipe(), serve_reads)}
    for name, conn in conns.items():
        yield name, timed_on_new_data(partial(send_and_wait, conn), partial(filled, MIB), 20)
    yield FLOOR + "a copy", copy_floor(MIB, 20)


def batches(count):
    for number in range(count):
        yield filled(4 * MIB, number)


def put_batches(queue, count):
    for batch in batches(count):
        queue.put(batch)
    queue.put(None)


def read_stream(count):
    with taskproc.stream(batches, count) as stream:
        return list(map(read_all, stream))


def read_queue(count):
    context = multiprocessing.get_context("fork")
    queue = context.Queue(2)
    process = context.Process(target=put_batches, args=[queue, count])
    process.start()
    numbers = []
    while (batch := queue.get()) is not None:
        numbers.append(read_all(batch))
    process.join()
    return numbers


@row("stream, 100 batches of 4 MiB", 5, "ms")
def stream_batches(stack):
    """The producer starts on the clock. The peer forks, and so need not import numpy."""
    yield "taskproc", timed(partial(read_stream, 100), list(range(100)))
    yield "mp.Queue(2)", timed(partial(read_queue, 100), list(range(100)))


class Loader:
    def epoch(self, count):
        return batches(count)


@row("worker.stream, 100 batches of 4 MiB", 7, "ms")
def warm_stream(stack):
    worker = stack.enter_context(taskproc.Worker(Loader))
    expected = list(range(100))
    yield "taskproc", timed(lambda: list(map(read_all, worker.stream("epoch", 100))), expected)
    yield "mp.Queue(2)", timed(partial(read_queue, 100), expected)


@row("worker.stream, a later epoch's first batch", 21, "ms")
def first_batch(stack):
    def sample():
        start = time.perf_counter()
        with worker.stream("epoch", 3) as epoch:
            batch, seconds = next(epoch), time.perf_counter() - start
        check(read_all(batch), 0)
        return seconds

    worker = stack.enter_context(taskproc.Worker(Loader))
    yield "taskproc", sample
    yield FLOOR + "making it", timed(lambda: next(batches(1)), 0, view=read_all)


# ==== Pickling ====================================================================================


def make_closure(scale):
    return lambda x: np.sqrt(x) * scale + MIB


@dataclasses.dataclass
class Particle:
    position: float = 0.0
    speed: float = 1.0

    def after(self, seconds):
        return self.position + self.speed * seconds


def round_trip(module, obj):
    return pickle.loads(module.dumps(obj, 5))


@row("pickle a class", 21, obj=Particle, use=lambda cls: cls().after(2))
@row("pickle a closure", 21, obj=make_closure(2.0), use=lambda func: func(9))
def pickle_code(stack, obj, use):
    """Dump and load in one process, where both libraries know the class again."""
    for name in filter(available, ["taskproc", "cloudpickle"]):
        action = partial(round_trip, importlib.import_module(name), obj)
        yield name, timed(action, use(obj), 100, view=use)


@row("pickle plain data", 21)
def pickle_plain(stack):
    data = [{"id": n, "name": str(n), "values": [n / 2, n / 3]} for n in range(2000)]
    for name, module in ("taskproc", taskproc), (FLOOR + "pickle", pickle):
        yield name, timed(partial(module.dumps, data, 5), data, 10, view=pickle.loads)


# ==== Locks and the shared store ==================================================================


def timed_lock(read, write):
    """Return a sampler of the seconds for one `with`, reads and writes in turn, with no rival."""

    def take_turns():
        for _ in range(100):
            with read():
                pass
            with write():
                pass

    return timed(take_turns, None, 10, per=200)


@row("thread lock", 21)
def thread_lock(stack):
    lock = taskproc.ReadWriteLock()
    yield "taskproc", timed_lock(lambda: lock.readlock, lambda: lock.writelock)
    if available("readerwriterlock"):
        from readerwriterlock.rwlock import RWLockRead

        fastest = RWLockRead()
        read, write = fastest.gen_rlock(), fastest.gen_wlock()
        yield "readerwriterlock", timed_lock(lambda: read, lambda: write)
    if available("fasteners"):
        from fasteners import ReaderWriterLock

        theirs = ReaderWriterLock()
        yield "fasteners", timed_lock(theirs.read_lock, theirs.write_lock)


@row("process lock", 21)
def process_lock(stack):
    lock = taskproc.SharedReadWriteLock()
    yield "taskproc", timed_lock(lambda: lock.readlock, lambda: lock.writelock)
    if available("fasteners"):
        from fasteners import InterProcessReaderWriterLock

        folder = stack.enter_context(tempfile.TemporaryDirectory())
        theirs = InterProcessReaderWriterLock(Path(folder, "lock"))
        yield "fasteners", timed_lock(theirs.read_lock, theirs.write_lock)


def add_here(model, deltas):
    return {name: np.add(array, deltas[name], array).copy() for name, array in model.items()}


def timed_add(add, deltas):
    """Return a sampler of `add(deltas)`, which must return the sums. The deltas are all ones."""
    calls = itertools.count(1)

    def error(sums):
        expected = next(calls)
        return max(abs(array[-1] - expected) for array in sums.values())

    return timed(partial(add, deltas), 0, 3, view=error)


@row("store add, 64 MiB", 11, "ms")
def store_add(stack):
    model = {f"layer{n}": np.zeros(MIB, "f4") for n in range(16)}
    deltas = {name: np.ones_like(array) for name, array in model.items()}
    yield "taskproc", timed_add(taskproc.SharedArrays(model).add, deltas)
    yield FLOOR + "add and copy", timed_add(partial(add_here, model), deltas)


# ==== Running =====================================================================================

SCALES = {"us": 1e6, "ms": 1e3, "MiB": 1 / MIB}
HEADER = """\
| Work | taskproc | Lead over each peer (losses in bold) | Cost against the floor |
|---|---|---|---|"""


def other_version(stack, path, row_name):
    """Return the name and the sampler of another taskproc.py, which runs in its own process."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    shutil.copy(path, Path(folder, "taskproc.py"))
    command = [sys.executable, shutil.copy(__file__, folder), "--serve", row_name]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    server = stack.enter_context(subprocess.Popen(command, **pipes))

    def sample():
        print(file=server.stdin, flush=True)
        return float(server.stdout.readline())

    return server.stdout.readline().strip(), sample


def serve_samples(row_name):
    """Be that process: print a sample for each line of input."""
    with contextlib.ExitStack() as stack:
        sample = next(each for name, each in ROWS[row_name][0](stack) if name == "taskproc")
        print("taskproc", taskproc.__version__, flush=True)
        for _ in sys.stdin:
            print(sample(), flush=True)


def measure(row_name, contenders, rounds):
    """Return each contender's samples, one for each round."""
    shuffler = random.Random(0)
    with contextlib.ExitStack() as stack:
        samplers = dict(contenders(stack))
        if samplers and (path := os.environ.get("TASKPROC_BESIDE")):
            samplers.update([other_version(stack, path, row_name)])
        samples = {name: [] for name in samplers}
        for _ in range(WARM_UP_ROUNDS + rounds):
            for name in shuffler.sample(list(samplers), len(samplers)):
                samples[name].append(samplers[name]())
    return {name: values[WARM_UP_ROUNDS:] for name, values in samples.items()}


def rounded(value):
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def lead_text(name, leads):
    low, lead, high = statistics.quantiles(leads, method="inclusive")
    text = f"{name} {rounded(lead)}x"
    if lead < 1:
        text = f"**{text}**"
    return f"{text} ±{(high - low) / 2 / lead:.0%}"


def table_line(name, samples, unit):
    ours = np.array(samples["taskproc"])
    leads = {}
    floor = ""
    for other, theirs in samples.items():
        if other.startswith(FLOOR):
            floor = f"{rounded(np.median(ours / theirs))}x {other.removeprefix(FLOOR)}"
        elif other != "taskproc":
            leads[other] = theirs / ours
    best_first = sorted(leads, key=lambda peer: np.median(leads[peer]))
    peers = ", ".join(lead_text(peer, leads[peer]) for peer in best_first)
    return f"| {name} | {rounded(np.median(ours) * SCALES[unit])} {unit} | {peers} | {floor} |"


def run_row(name):
    contenders, rounds, unit = ROWS[name]
    samples = measure(name, contenders, rounds)
    if samples:
        print(table_line(name, samples, unit))
    else:
        print(f"| {name} | skipped: its package is not installed | | |")


def processor():
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def version(package):
    return importlib.metadata.version(package) if available(package) else "(not installed)"


def conditions():
    packages = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    return (
        f"taskproc {taskproc.__version__}, Python {platform.python_version()}, {packages};"
        f" {platform.system()} {platform.release()}, {os.cpu_count()} CPUs ({processor()}),"
        f" pools of {WORKERS} workers."
    )


def main(wanted):
    for start in wanted:
        if not any(name.startswith(start) for name in ROWS):
            sys.exit("\n  ".join([f"no row begins with {start!r}; the rows are:", *ROWS]))
    names = [name for name in ROWS if not wanted or name.startswith(tuple(wanted))]
    lines = []
    failed = []
    for number, name in enumerate(names, 1):
        command = [sys.executable, __file__, "--in-this-process", name]
        seconds, run = clock(partial(subprocess.run, command, stdout=subprocess.PIPE, text=True))
        print(f"[{number}/{len(names)}] {name}: {seconds:.0f} s", file=sys.stderr)
        if run.returncode == 0:
            lines.append(run.stdout.strip())
        else:
            failed.append(name)
    print(HEADER, *lines, "", conditions(), sep="\n")
    if failed:
        sys.exit(f"these rows failed: {'; '.join(failed)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in-this-process"]:
        run_row(sys.argv[2])
    elif sys.argv[1:2] == ["--serve"]:
        serve_samples(sys.argv[2])
    else:
        main(sys.argv[1:])
