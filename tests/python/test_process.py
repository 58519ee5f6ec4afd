"""Threads, fork, signals and memory. Each has a process of its own, to show that it survives."""

import gc
import json
import pathlib
import subprocess
import sys
import textwrap
import weakref

import numpy as np
import pytest

import pliant

PRELUDE = """
import os, signal, sys, threading, time, warnings
import numpy as np, pliant
os.environ["PLIANT_THREADS"] = "2"
warnings.simplefilter("ignore")
square = pliant.jit(lambda x: x @ x)
big = np.ones((600, 600), "f4")
"""


def run(source):
    command = [sys.executable, "-X", "faulthandler", "-c", PRELUDE + textwrap.dedent(source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_threads_share_variants_and_keep_their_own_results():
    run("""
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)

        @pliant.jit
        def add(total, x, k):
            total += x.sum() * (k if k % 2 else -k)
            return max(len(x), 2)

        def work(k):
            total = np.zeros(1)
            for n in range(2000):
                assert add(total, np.ones(n % 5), k) == max(n % 5, 2)
            assert (square(big * k) == 600 * k * k).all()
            return total[0]

        with ThreadPoolExecutor(12) as pool:
            totals = list(pool.map(work, range(12)))
        assert totals == [4000 * (k if k % 2 else -k) for k in range(12)]
        assert (add.stats.compiles, square.stats.compiles) == (2, 1)
        assert "max" not in globals()
    """)


def test_other_threads_run_during_a_call():
    run("""
        square(big)
        sys.setswitchinterval(1000)  # so only a call that releases the GIL lets the other in
        turn, ran = threading.Lock(), []
        turn.acquire()
        threading.Thread(target=lambda: ran.append(turn.acquire())).start()
        turn.release()
        for _ in range(500):
            if not ran:
                square(big)
        assert ran
    """)


def test_a_child_runs_and_compiles_whatever_other_threads_were_doing():
    run("""
        tracing, done = threading.Event(), threading.Event()
        parent = os.getpid()

        @pliant.jit
        def slow(x):
            tracing.set()
            assert os.getpid() != parent or done.wait()
            return x + 1

        def keep_busy():
            while not done.is_set():
                square(big)

        square(big)
        threads = [threading.Thread(target=keep_busy), threading.Thread(target=slow, args=[big])]
        for thread in threads:
            thread.start()
        tracing.wait()
        if (child := os.fork()) == 0:
            os._exit(int((square(big) != 600).any() or (slow(big) != 2).any()))
        status = os.waitpid(child, 0)[1]
        done.set()
        assert status == 0 and (square(big) == 600).all()
    """)


def test_forks_amid_tracing_and_an_exit_amid_calls():
    run("""
        def trace_for_ever():
            while True:
                try:
                    pliant.jit(lambda x: [x[i:].shape for i in range(50)][50])(big)
                except IndexError:
                    square(big)

        square(big)
        threading.Thread(target=trace_for_ever, daemon=True).start()
        for _ in range(10):
            time.sleep(0.013)
            if (child := os.fork()) == 0:
                os._exit(int(pliant.jit(lambda x: x[1:].shape[0])(big) != 599))
            assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.fixture
def blank(tmp_path):
    config = {"model_type": "gpt2", "vocab_size": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


def test_a_signal_that_ends_the_process_waits_for_training_to_save(blank):
    run(f"""
        for number in signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, signal.SIG_DFL)
            model, folder = pliant.lm.load({blank!r}, from_scratch=True), {blank!r} + f"/{{number}}"
            if (child := os.fork()) == 0:
                send = lambda _: os.kill(os.getpid(), number)
                model.train([[1, 2]], steps=3, folder=folder, on_step=send)
                os._exit(0)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -number
            rest = []
            model.train([[1, 2]], folder=folder, resume=True, on_step=rest.append)
            assert [step.step for step in rest] == [2, 3]
            assert signal.getsignal(number) == signal.SIG_DFL
    """)


def test_a_child_is_refused_a_model_that_another_thread_was_using(blank):
    run(f"""
        model = pliant.lm.load({blank!r}, from_scratch=True)
        inside, done = threading.Event(), threading.Event()

        def in_child(function):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                try:
                    function()
                except RuntimeError as error:
                    os._exit(3 if "was in use when this process was forked" in str(error) else 1)
                os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        def pause(_):  # a callback may use the model, so no call seems to be in progress
            outcomes.append(in_child(lambda: model.info))
            inside.set()
            done.wait()

        outcomes = []
        thread = threading.Thread(target=model.train, args=[[[1, 2]]], kwargs=dict(on_step=pause))
        thread.start()
        inside.wait()
        outcomes.append(in_child(lambda: model.info))
        done.set()
        thread.join()
        outcomes.append(in_child(lambda: model.info))
        assert outcomes == [0, 3, 0], outcomes
    """)


def test_a_child_writes_to_a_store_that_another_thread_was_reading():
    run("""
        store = pliant.Store({"w": big})
        multiply = pliant.jit(lambda x: x @ store["w"])

        def multiply_for_ever():
            while True:
                multiply(big)

        multiply(big)
        threading.Thread(target=multiply_for_ever, daemon=True).start()
        for _ in range(5):
            time.sleep(0.003)
            if (child := os.fork()) == 0:
                signal.alarm(30)
                store["w"] = 2 * big
                os._exit(int((multiply(big) != 1200).any()))
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_ctrl_c_at_any_moment_leaves_whole_updates_and_a_working_function():
    run("""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        # Python loses an interrupt that lands in a finalizer, and the timer then sends another.
        sys.unraisablehook = lambda u: u.exc_type is KeyboardInterrupt or sys.__unraisablehook__(u)

        def bump(x):
            x[...] = x @ pliant.eye(len(x)) + 1

        x = np.zeros((200, 200), "f4")
        for delay in np.geomspace(1e-4, 0.4, 16):
            f = pliant.jit(bump)
            try:
                signal.setitimer(signal.ITIMER_REAL, delay, 1)
                while True:
                    f(x)
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
            before = x[0, 0]
            f(x)
            assert (x == before + 1).all()
    """)


def test_a_million_calls_leak_nothing():
    run("""
        import gc

        def resident():
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        @pliant.jit
        def f(tree, cache, n, scale=1.0):
            cache[n] = tree["x"][0]
            return {"y": [tree["x"] * scale], "n": n + 1000, "cache": cache}

        x, cache = np.ones(3, "f4"), np.zeros(8, "f4")[::2]

        def call(count):
            for i in range(count):
                f({"x": x}, cache, i % 4, scale=i * 0.5)
                if i % 200 == 0:
                    try:
                        f({"x": x}, cache, 4)
                    except ValueError:
                        pass

        call(20_000)
        before = resident(), sys.getallocatedblocks(), sys.getrefcount(x), sys.getrefcount(None)
        call(1_000_000)
        after = resident(), sys.getallocatedblocks(), sys.getrefcount(x), sys.getrefcount(None)
        assert after[0] - before[0] < 200_000 and after[2] == before[2], (before, after)
        assert after[1] - before[1] < 500 and abs(after[3] - before[3]) < 500, (before, after)
    """)


def test_a_function_holds_no_argument_and_is_itself_collected():
    weight, x = np.ones(3), np.ones(3)
    f = pliant.jit(lambda x, weight=weight: x * weight)
    f(x)
    references = [weakref.ref(x), weakref.ref(f), weakref.ref(weight)]
    del x
    assert references[0]() is None
    del f, weight
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_importing_it_imports_no_framework():
    run("assert not {'torch', 'jax'} & set(sys.modules)")


EXAMPLES = sorted(pathlib.Path(__file__).parents[2].glob("examples/*.py"))


def test_examples_are_short():
    assert max(len(path.read_text().splitlines()) for path in EXAMPLES) < 80


# Those that take a model or need JAX have tests of their own.
PLAIN = [x for x in EXAMPLES if not any(word in x.read_text() for word in ("[MODEL", "import jax"))]


@pytest.mark.parametrize("path", PLAIN, ids=lambda p: p.stem)
def test_an_example_passes_its_own_checks(path):
    result = subprocess.run([sys.executable, path], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
