"""A recovery runs what an earlier epoch traced, and never keeps a result of a program that has changed since."""

import contextlib
import dataclasses
import threading
import time
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

from reslice._errors import StaleProgram
from reslice._mesh import build_mesh, place
from reslice._runtimes.base import JitContext
from reslice._runtimes.multicontroller.compile.background import Background
from reslice._runtimes.multicontroller.compile.jit import Compiler, ElasticJit
from reslice._runtimes.multicontroller.compile.reach import Reach
from reslice._runtimes.multicontroller.compile.traces import trace_state

RATE = 1


@dataclasses.dataclass(slots=True)
class Config:
    rate: float


def scaled(by):
    return lambda x: x * by


@pytest.mark.parametrize(
    "make",
    [
        scaled,
        lambda n: scaled(np.arange(5.0) * n),
        lambda n: scaled(jnp.arange(5.0) * n),
        lambda n: scaled({"layers": [Config(n)]}),
        lambda n: scaled(types.SimpleNamespace(rate=n)),
        lambda n: scaled(optax.adam(optax.linear_schedule(n, 0, 10))),
        lambda n: scaled(jax.jit(scaled(n))),
        lambda n: partial(jnp.multiply, n),
        lambda n: lambda x, by=n: x * by,
        lambda n: (lambda x: x + 1) if n == 1 else (lambda x: x - 1),
    ],
)
def test_the_digest_sees_what_a_function_can_reach(make):
    assert Reach(make(1)).digest == Reach(make(1)).digest != Reach(make(2)).digest


def test_the_digest_sees_globals_and_gives_up_on_too_much(monkeypatch):
    before = Reach(function := lambda x: [x * RATE for _ in x]).digest
    monkeypatch.setitem(globals(), "RATE", 2)
    assert Reach(function).digest != before
    assert Reach(scaled(list(range(10**6)))).digest is None

    class Proxy:
        __class__ = property(lambda _: 1 / 0)

    assert Reach(scaled(Proxy())).digest is None


def note(path):
    with path.open("a") as file:
        print(threading.current_thread().name, file=file)


def traced_by_the_loop(path):
    names = path.read_text().split() if path.exists() else []
    path.unlink(missing_ok=True)
    return threading.current_thread().name in names


@pytest.fixture
def epoch(executables):
    @contextlib.contextmanager
    def enter(slices, **options):
        mesh, background = build_mesh([[device] for device in jax.devices()[:slices]], {"data": 1}), Background()
        compiler = Compiler(executables, background, (1, 2), **options)
        context = JitContext(mesh, [], contextlib.nullcontext, is_resuming=lambda: True)
        with jax.set_mesh(mesh):
            yield types.SimpleNamespace(
                jit=lambda function: ElasticJit(function, {}, context, compiler),
                trace=lambda init: trace_state(init, mesh, executables, background, recall=True, keep=True),
                ones=place(np.ones(2, "f"), jax.NamedSharding(mesh, jax.P())),
                confirm=background.confirm,
            )
        background.confirm()
        background.start()
        background.close(finish=True)

    return enter


def test_a_prepared_size_runs_before_it_is_traced_even_with_an_optimizer_in_its_state(epoch, tmp_path, monkeypatch):
    traces = tmp_path / "traces"

    def step(state):
        note(traces)
        return state.apply_gradients(grads=state.params), {"loss": state.params["w"].sum()}

    for size in (2, 1):
        with epoch(size) as now:
            state = TrainState.create(apply_fn=None, params={"w": now.ones}, tx=optax.sgd(0.25))
            new, metrics = now.jit(partial(step))(state)
            assert (new.params["w"].tolist(), float(metrics["loss"]), new.tx is state.tx) == ([0.75, 0.75], 2, True)
            assert traced_by_the_loop(traces) == (size == 2)
        monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("it was compiled again"))


def test_a_change_that_the_digest_sees_is_traced_and_one_that_it_cannot_see_fails_the_check(epoch, tmp_path):
    factor = tmp_path / "factor"

    def run(by, **options):
        with epoch(2, **options) as now:
            return float(now.jit(lambda x: x * by * int(factor.read_text()))(now.ones)[0])

    factor.write_text("1")
    assert (run(2), run(3)) == (2, 3)
    factor.write_text("5")
    with pytest.raises(StaleProgram, match="traces to something else"):
        run(3)
    assert run(3, recalls=False) == 15


def test_a_change_that_is_taken_back_before_the_check_is_not_kept(epoch, tmp_path):
    factor = tmp_path / "factor"

    def times(now, value):
        factor.write_text(value)
        return float(now.jit(lambda x: x * int(factor.read_text()))(now.ones)[0])

    with epoch(2) as now:
        assert times(now, "2") == 2
    with epoch(2) as now:
        assert (times(now, "2"), now.confirm(), times(now, "2")) == (2, None, 2)
    with pytest.raises(StaleProgram, match="again before"), epoch(2) as now:
        times(now, "7")
        with contextlib.suppress(StaleProgram):
            times(now, "2")


def test_a_function_whose_trace_changes_something_is_always_traced(epoch):
    for _ in range(2):
        shapes = []

        def step(x, shapes=shapes):
            shapes.append(x.shape)
            return x

        with epoch(2) as now:
            now.jit(step)(now.ones)
            assert shapes == [(2,)]


def test_a_program_that_depends_on_the_loops_thread_is_always_traced_and_never_taken_for_stale(epoch):
    rules = threading.local()
    for _ in range(2):
        with epoch(2) as now:
            rules.factor = 3
            assert now.jit(lambda x: x * getattr(rules, "factor", 1))(now.ones).tolist() == [3, 3]


def test_init_is_traced_in_the_background_unless_it_has_an_effect_or_makes_what_cannot_be_named(epoch, tmp_path):
    traces, width, optimizer = tmp_path / "traces", tmp_path / "width", optax.adam(0.1)
    width.write_text("3")

    def init(make_optimizer, draws=False):
        note(traces)
        if draws:
            np.random.random()
        params = {"w": jnp.zeros(int(width.read_text()))}
        return TrainState.create(apply_fn=None, params=params, tx=make_optimizer()), jax.random.key(0), time.time()

    for function, always in [
        (partial(init, lambda: optimizer), False),
        (partial(init, lambda: optimizer, draws=True), True),
        (partial(init, lambda: optax.adam(0.1)), True),
    ]:
        for first in (True, False):
            with epoch(2) as now:
                assert len(now.trace(function).paths) == 7
                assert traced_by_the_loop(traces) == (first or always)
    width.write_text("4")
    with pytest.raises(StaleProgram, match=r"run\.restore"), epoch(2) as now:
        now.trace(partial(init, lambda: optimizer))
