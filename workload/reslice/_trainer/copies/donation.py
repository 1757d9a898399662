"""How `run.jit` runs a step that is donated the committed state, so that a failed collective leaves that state whole.

At best the step is split: a gradient program that is donated none of the state, and then an update that is donated it
and has no collective. Otherwise the whole step runs undonated if the devices have room, and as it is if they have not.
"""

import copy
import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding
from jax.stages import Compiled

from reslice._trainer.checkpoints.problems import first_problem
from reslice._trainer.copies.cut import Cut, can_cut, cut_of
from reslice._trainer.copies.live_state import LiveState
from reslice._trainer.world import JitContext, World

Argument = int | str
"""A position, or the name of a keyword."""
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_LEAST_SAVING = 1 << 20
"""A copy of fewer bytes costs less than a second program does."""
_NO_SAVING = "that would save no memory"
_COLLECTIVE = re.compile(r" (all-gather|all-reduce|all-to-all|collective-\w+|reduce-scatter)(-start)?\(")


def donated_arguments(function: Callable[..., Any], options: dict[str, Any]) -> frozenset[Argument]:
    """Given only positions or only names, JAX infers the others from the signature."""
    given = [options.get("donate_argnums"), options.get("donate_argnames")]
    found = {each for one in given if one is not None for each in ([one] if isinstance(one, int | str) else one)}
    if found and None in given:
        with suppress(TypeError, ValueError):
            for position, parameter in enumerate(inspect.signature(function).parameters.values()):
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and found & {position, parameter.name}:
                    found |= {position, parameter.name}
    return frozenset(found)


def _leaves(arguments: Arguments, chosen: frozenset[Argument]) -> list[Any]:
    return jax.tree.leaves([value for argument, value in _by_argument(arguments).items() if argument in chosen])


def _by_argument(arguments: Arguments) -> dict[Argument, Any]:
    """In the order of JAX's leaves."""
    return dict([*enumerate(arguments[0]), *sorted(arguments[1].items())])


def _distinct(state: list[Any], taken: list[int]) -> list[Any]:
    """Copies an array that is in the state twice, as after `target = params`. Donating one would destroy the other."""
    places = Counter(map(id, state))
    return [copy.copy(state[leaf]) if places[id(state[leaf])] > 1 else state[leaf] for leaf in taken]


class SparingJit:
    """Any other argument is still donated, such as a batch or a cache for decoding."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        world: World,
        context: JitContext,
        live: Callable[[], LiveState | None],
    ) -> None:
        self.__wrapped__, self._live = function, live
        self._jitted = world.jit(function, options, context)
        self._donated, self._held = donated_arguments(function, options), frozenset[Argument]()
        self._make = functools.partial(_Programs, self._jitted, options, world, context)
        self._chosen: dict[object, _Programs | None] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        live, arguments = self._live(), (args, kwargs)
        if not live or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            return self._jitted(*args, **kwargs)  # Inside another trace, nothing is donated.
        passed = _by_argument(arguments)
        self._held |= {each for each in (self._donated - self._held) & passed.keys() if live.holds(passed[each])}
        if state := _leaves(arguments, held := self._held.intersection(passed)):
            if (kind := (held, *(getattr(leaf, "shape", ()) for leaf in state))) not in self._chosen:
                self._chosen[kind] = self._choose(held, live, arguments)
            if programs := self._chosen[kind]:
                return programs.run(live, arguments, state)
            live.wait_for_snapshot()
        return self._jitted(*args, **kwargs)

    def _choose(self, held: frozenset[Argument], live: LiveState, arguments: Arguments) -> "_Programs | None":
        """All ranks must call this together. The job's size has no say in the split, since that may round otherwise."""
        if not (why := live.why_not_split):
            programs = self._make(held, arguments, splits=True)
            if not (why := programs.why_not_split(arguments, may_communicate=not live.is_replicated)):
                live.note_split()
                return programs
        if live.is_on:
            programs = self._make(held, arguments, splits=False)
            if not (problem := live.why_no_room(lambda: programs.compile_gradient(arguments), programs.changing_share)):
                but = f"split, but {getattr(self.__wrapped__, '__name__', 'a function')} is " * live.is_split
                live.describe(f"{but}not split, because {why}; the devices hold a copy of the state")
                return programs
            live.turn_off(problem)
        live.describe(f"not split, because {why}; the state is donated")
        return None


class _Programs:
    """A leaf that the step passes through comes back as the same array, so a snapshot knows that it is unchanged."""

    def __init__(
        self,
        step: Any,
        options: dict[str, Any],
        world: World,
        context: JitContext,
        held: frozenset[Argument],
        arguments: Arguments,
        *,
        splits: bool,
    ) -> None:
        self._step, self._options, self._world, self._context = step, options, world, context
        self._held, self._donated, self._splits = held, donated_arguments(step.__wrapped__, options), splits
        self._shardings = [self._on_mesh(getattr(leaf, "sharding", None)) for leaf in _leaves(arguments, held)]
        self._cuts: dict[AbstractMesh, Cut] = {}
        with context.compiling():
            traced = step.trace(*arguments[0], **arguments[1])
        self._cut = self._cut_of(traced, arguments) if can_cut(traced, context.mesh) else None
        if self._cut and not (splits or self._cut.passed):
            self._cut = None
        self.changing_share = self._cut.changing_share if self._cut else 1.0
        others = self._donated - held
        options = options | {
            "donate_argnums": tuple(sorted(argument for argument in others if isinstance(argument, int))),
            "donate_argnames": tuple(sorted(argument for argument in others if isinstance(argument, str))),
        }
        if self._cut:
            options.pop("out_shardings", None)
        self._gradient = world.jit(self._gradient_function() if self._cut else step.__wrapped__, options, context)
        self._update, self._donates, self._has_asked_for_room = self._jit_update(donates=True), True, False

    def _on_mesh(self, sharding: Any) -> NamedSharding | None:
        return sharding if isinstance(sharding, NamedSharding) and sharding.mesh == self._context.mesh else None

    def _cut_of(self, traced: Any, arguments: Arguments) -> Cut:
        donated = [position for position, info in enumerate(jax.tree.leaves(traced.args_info)) if info.donated]
        passed = _by_argument(arguments)
        owners = [each for each in passed if each in self._donated for _ in jax.tree.leaves(passed[each])]
        positions = [position for position, owner in zip(donated, owners, strict=True) if owner in self._held]
        return cut_of(traced, positions, self._shardings, splits=self._splits)

    def _gradient_function(self) -> Callable[..., Any]:
        @functools.wraps(self._step.__wrapped__, updated=())  # JAX finds the arguments' names through it.
        def gradient(*args: Any, **kwargs: Any) -> Any:
            cut = self._cut_of(self._step.trace(*args, **kwargs), (args, kwargs))
            self._cuts[jax.sharding.get_abstract_mesh()] = cut
            inputs = [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, jax.core.Tracer)]
            return cut, *cut.gradient(inputs)  # A static argument is no tracer.

        return gradient

    def _jit_update(self, *, donates: bool) -> Any:
        def update(cut: Cut, taken: list[Any], crossing: list[Any]) -> Any:
            mesh = jax.sharding.get_abstract_mesh()  # It is another when the next size is compiled ahead.
            if mesh != cut.mesh and mesh not in self._cuts:
                raise LookupError("the step is compiled at each resize, as one with static arguments is")
            return (cut if cut.mesh == mesh else self._cuts[mesh]).update(taken, crossing)

        update.__name__ = f"the update of {getattr(self._step.__wrapped__, '__name__', 'a step')}"
        options = {"keep_unused": True, "compiler_options": self._options.get("compiler_options")}
        return self._world.jit(update, options | {"donate_argnums": (1,) * donates}, self._context)

    def _compile(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Compiled:
        with self._context.compiling():
            return self._world.compiled(jitted, args, kwargs)

    def compile_gradient(self, arguments: Arguments) -> Compiled:
        return self._compile(self._gradient, *arguments)

    def why_not_split(self, arguments: Arguments, *, may_communicate: bool) -> str | None:
        """All ranks must call this together."""
        if not self._cut:
            return "it has mutable arrays, or layouts, memories or a mesh of its own"
        if self._cut.saved_bytes < _LEAST_SAVING:
            return _NO_SAVING
        cut, crossing, _ = self.compile_gradient(arguments).out_info
        state = _leaves(arguments, self._held)
        update = self._compile(self._update, (cut, [state[leaf] for leaf in cut.taken], crossing), {})
        problem = None
        if not may_communicate and _COLLECTIVE.search(update.as_text() or ""):
            problem = "its update has a collective"
        elif needs := update.memory_analysis():
            # Undonated, the update's outputs are the copy. Split, it is all that is not donated to the update.
            kept = needs.argument_size_in_bytes + needs.output_size_in_bytes - 2 * needs.alias_size_in_bytes
            problem = _NO_SAVING if max(kept, needs.temp_size_in_bytes) >= needs.output_size_in_bytes else None
        return self._world.agree("split", problem, first_problem)

    def run(self, live: LiveState, arguments: Arguments, state: list[Any]) -> Any:
        live.before_step()
        result = self._gradient(*arguments[0], **arguments[1])
        if not self._cut:
            return result
        cut, crossing, outputs = result
        if cut.updated:
            given = cut, _distinct(state, cut.taken), crossing
            if live.needs_copy and not self._has_asked_for_room:
                sparing, self._has_asked_for_room = self._jit_update(donates=False), True
                if not live.why_no_room(lambda: self._compile(sparing, given, {}), self.changing_share):
                    self._update, self._donates = sparing, False
                    live.describe("split, but with a copy of the state, because the script has work before run.commit")
            with live.updating((crossing, outputs)) if self._donates and live.holds(given[1]) else nullcontext():
                outputs |= self._update(*given)
        return cut.result(state, outputs)
