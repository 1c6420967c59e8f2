"""A call happens wholly or not at all. tests/cpp/whole_call_test.cpp fails each step in C++."""

import copy
import itertools
import multiprocessing
import pickle
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CPU, MIXED, save

import pumice

SPLIT = {**MIXED, "operator_blocklist": ["aten.sin"]}
everywhere = pytest.mark.parametrize("options", [MIXED, SPLIT, CPU], ids=["gpu", "split", "cpu"])


class Counting(torch.nn.Module):
    """Counts its calls before an op that may be on the CPU, after it, and in an input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("early", torch.zeros(()))
        self.register_buffer("late", torch.zeros(()))

    def forward(self, x, log):
        self.early.add_(1)
        y = torch.sin(x * self.early)
        for _ in range(4):
            y = torch.tanh(y @ y)
        self.late.add_(1 + (y.sum() > 1e30))
        log.add_(1)
        return self.early.clone(), self.late.clone(), y


@pytest.fixture(scope="module")
def counting():
    side = torch.export.Dim("side", max=1024)
    return save(Counting(), (torch.ones(4, 4), torch.zeros(1)), None, ({0: side, 1: side}, None))


def square(side, dtype=np.float32):
    return np.ones((side, side), dtype)


def calls_made(model, log):
    """Makes one more, which must find the two counters and the input in step."""
    early, late, _ = model(square(4), log)
    assert early == late == log[0]
    return int(early) - 1


def new_log():
    return np.zeros(1, np.float32)


@pytest.fixture
def alarm():
    def after(seconds, handler):
        signal.signal(signal.SIGALRM, lambda *_: handler())
        signal.setitimer(signal.ITIMER_REAL, seconds)

    yield after
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


@everywhere
@pytest.mark.parametrize("method", ["__call__", "on_device"])
def test_an_interrupt_at_any_line_of_python(method, options, counting):
    model, log = pumice.load(counting, **options), new_log()
    package = str(Path(pumice.__file__).parent)
    for position in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, lines=lines, position=position):
            is_ours = frame.f_code.co_filename.startswith(package)
            if is_ours and event == "line" and next(lines) == position:
                raise KeyboardInterrupt
            return trace

        before = int(log[0])
        sys.settrace(trace)
        try:
            getattr(model, method)(square(4), log)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert calls_made(model, log) == before, position
    assert position > 20
    assert calls_made(model, log) == before + 1


@everywhere
def test_a_signal_during_the_last_of_the_work(options, counting):
    model, log = pumice.load(counting, **options), new_log()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main, is_in_call = threading.get_ident(), threading.Event()

    def interrupt():
        # It can run once the call lets go of the interpreter, which is before its commit.
        is_in_call.wait()
        signal.pthread_kill(main, signal.SIGINT)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        interrupted = 0
        while interrupted < 5:
            before, has_returned, x = calls_made(model, log) + 1, False, square(256)
            is_in_call.clear()
            thread = threading.Thread(target=interrupt)
            thread.start()
            with pytest.raises(KeyboardInterrupt):
                is_in_call.set()
                model(x, log)
                has_returned = True  # A busy machine may not have run the thread yet.
                time.sleep(60)
            thread.join()
            assert calls_made(model, log) == before + has_returned
            interrupted += not has_returned
    finally:
        sys.setswitchinterval(interval)


@everywhere
def test_a_warning_that_is_made_an_error(options, counting):
    model, log = pumice.load(counting, **options), new_log()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="is converted"):
            model(square(4, np.float64), log)
    assert calls_made(model, log) == 0


@everywhere
def test_a_signals_handler_saves_the_model_as_it_was_before_the_call(options, counting, alarm):
    model, log = pumice.load(counting, **options), new_log()
    saved = []

    def checkpoint(*_):
        saved.append(pickle.dumps(model))
        for change in (model.reset, lambda: model(square(4), log)):
            with pytest.raises(pumice.Error, match="from within its own call"):
                change()

    # At the last moment before the commit, when the GPU has done all of its work.
    alarm(0, checkpoint)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pumice._arrays, "note_written", lambda _: signal.raise_signal(signal.SIGALRM))
        for _ in range(3):
            model(square(4), log)
    assert calls_made(model, log) == len(saved) == 3
    for count, stored in enumerate(saved):
        assert calls_made(pickle.loads(stored), np.float32([count])) == count


class Spinning(torch.nn.Module):
    def __init__(self, has_state):
        super().__init__()
        self.has_state = has_state
        self.register_buffer("count", torch.zeros(()))

    def forward(self, limit):
        count = self.count.add_(1) if self.has_state else self.count + 1
        start = (torch.tensor(0), count.clone())
        return torch.while_loop(lambda i, y: i < limit, lambda i, y: (i + 1, y + 0), start)[1]


@pytest.mark.parametrize("options", [MIXED, CPU], ids=["gpu", "cpu"])
def test_a_handler_that_interrupts_a_long_call_can_copy_the_model(options, alarm):
    model, copies = pumice.load(save(Spinning(True), (torch.tensor(1),)), **options), []
    assert model(np.int64(1)) == 1

    def stop():
        copies.append(copy.deepcopy(model))
        raise TimeoutError

    alarm(0.3, stop)
    with pytest.raises(TimeoutError):
        model(np.int64(2**60))
    assert model(np.int64(1)) == copies[0](np.int64(1)) == 2


def call_in_child(model, has_state):
    warnings.simplefilter("ignore")
    if has_state:
        with pytest.raises(pumice.Error, match="forked while another thread was in a call"):
            model(np.int64(1))
        model.reset()
    assert model(np.int64(1)) == 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("options", [MIXED, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("has_state", [False, True])
def test_a_fork_while_another_thread_is_in_a_call(has_state, options):
    model = pumice.load(save(Spinning(has_state), (torch.tensor(1),)), **options)
    child = multiprocessing.get_context("fork").Process(
        target=call_in_child, args=(model, has_state)
    )
    main = threading.get_ident()
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def fork():
        time.sleep(0.3)
        child.start()
        child.join(60)
        child.kill()
        signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=fork).start()
    with pytest.raises(KeyboardInterrupt):
        model(np.int64(2**60))
    assert child.exitcode == 0


@pytest.mark.parametrize("options", [MIXED, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("step", [1, 2])
def test_what_others_write_to_an_input_during_a_call_stays(step, options, monkeypatch):
    def write_first(log):
        log[0] = log[0] + 1
        return log.sum()

    model = pumice.load(save(write_first, (torch.zeros(4, 600),)), **options)
    log = np.zeros((4, 600 * step), np.float32)[:, ::step]
    monkeypatch.setattr(pumice._arrays, "note_written", lambda _: log[1:].fill(7))
    model(log)
    assert log.min(1).tolist() == log.max(1).tolist() == [1, 7, 7, 7]
