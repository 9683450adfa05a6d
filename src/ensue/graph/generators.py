"""Tells random generators that were given a seed from those that were not.

A seed that a build file or a script has set holds in every task. A generator without one must not: each task is a copy
of one process, and all would draw the same numbers.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Mapping
from typing import Any

RANDOM, NUMPY, TORCH = "random", "numpy.random", "torch"
# The modules that have one global generator, with the functions that get and set its state.
GLOBALS = {
    RANDOM: ("getstate", "setstate"),
    NUMPY: ("get_state", "set_state"),
    TORCH: ("get_rng_state", "set_rng_state"),
}
_TWISTER_WORDS = 624
# A Mersenne twister that has gone further than this from its start is taken to have a seed. Each costs 15 µs to follow.
_MAX_TWISTS, _FEW_TWISTS = 20_000, 200
_LARGEST_USUAL_SEED = 2**32  # PyTorch draws a seed of 53 bits when it is given none.


def state_of(module: str) -> Any:
    """Return the state of a module's global generator, as data that can be compared and pickled."""
    if module == RANDOM:
        return sys.modules[RANDOM]._inst.getstate()
    if module == TORCH:
        return sys.modules[TORCH].default_generator.get_state().tolist()
    return _as_lists(sys.modules[NUMPY].mtrand._rand.get_state(legacy=False))


def set_state(module: str, state: Any) -> None:
    __import__(module)
    if module == TORCH:
        state = sys.modules[TORCH].ByteTensor(state)
    elif module == NUMPY and state["bit_generator"] != type(sys.modules[NUMPY].get_bit_generator()).__name__:
        sys.modules[NUMPY].set_bit_generator(getattr(sys.modules[NUMPY], state["bit_generator"])())
    getattr(sys.modules[module], GLOBALS[module][1])(state)


def reference_to(generator: object) -> tuple[Any, ...] | None:
    """Return how to pickle a global generator, which `from random import shuffle` brings along: by its name."""
    if RANDOM in sys.modules and generator is sys.modules[RANDOM]._inst:
        return getattr, (sys.modules[RANDOM], "_inst")
    mtrand = sys.modules.get(NUMPY + ".mtrand")
    if mtrand and generator is mtrand._rand:
        return getattr, (mtrand, "_rand")
    return None


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(part) for key, part in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


class Generators:
    """Follows how this process's generators are seeded. Tell it of each module that is loaded after it is made."""

    def __init__(self) -> None:
        self.first_states: dict[str, Any] = {}  # By module: the state when it was first seen here.
        self.seeded_unseen: set[str] = set()  # The modules that are known to have been seeded before that.
        self._random_has_seed = False
        self._unseeded_randoms: dict[int, Any] = {}
        self._entropies: list[int] = []  # What NumPy has drawn from the system in place of seeds.
        self._dropped: set[int] = set()  # Those of them that no generator holds any more.
        self._torch_seed = 0
        self._is_collecting = False
        self._frozen: list[Any] = []  # NumPy's generators that the collector no longer lists.
        self._frozen_unseeded: list[Any] = []
        for name in GLOBALS:
            if name in sys.modules:
                self.module_loaded(name)
        if NUMPY in self.first_states and self._numpy_has_seed():
            self.seeded_unseen.add(NUMPY)
        if TORCH in self.first_states and self._torch_seed < _LARGEST_USUAL_SEED:
            self.seeded_unseen.add(TORCH)

    def module_loaded(self, name: str) -> None:
        if name not in GLOBALS or name in self.first_states:
            return
        try:
            self.first_states[name] = state_of(name)
        except AttributeError:  # It is a module of the user's with the same name, or is still being imported.
            return
        if name == RANDOM:
            self._watch_random(sys.modules[name])
        elif name == NUMPY:
            self._watch_numpy(sys.modules[name].bit_generator)
        else:
            self._torch_seed = sys.modules[name].initial_seed()

    def _watch_random(self, random: Any) -> None:
        def noting(method: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(method)
            def call(generator: Any, *args: Any, **options: Any) -> None:
                method(generator, *args, **options)
                given = args[0] if args else options.get("a", options.get("state"))
                if generator is random._inst:
                    self._random_has_seed = given is not None
                elif given is not None:
                    self._unseeded_randoms.pop(id(generator), None)
                elif self._is_collecting:
                    self._unseeded_randoms[id(generator)] = generator

            return call

        for name in ("seed", "setstate"):
            setattr(random.Random, name, noting(getattr(random.Random, name)))
            setattr(random, name, getattr(random._inst, name))

    def _watch_numpy(self, bit_generator: Any) -> None:
        draw = bit_generator.randbits

        def noting(bits: int) -> int:
            entropy: int = draw(bits)
            if self._is_collecting:
                self._entropies.append(entropy)
            return entropy

        bit_generator.randbits = noting

    def seeded_states(self) -> dict[str, Any]:
        """Return the state of each global generator that has a seed, by its module."""
        return {name: state_of(name) for name in self.first_states if self._has_seed(name)}

    def _has_seed(self, name: str) -> bool:
        if name in self.seeded_unseen:
            return True
        if state_of(name) == self.first_states[name]:  # A library may have borrowed it, and put it back.
            return False
        if name == RANDOM:
            return self._random_has_seed
        if name == TORCH:
            return bool(sys.modules[TORCH].initial_seed() != self._torch_seed)
        return self._numpy_has_seed()

    def _numpy_has_seed(self) -> bool:
        numpy = sys.modules[NUMPY]
        bits = numpy.get_bit_generator()
        sequence = _seed_sequence(bits)
        if sequence is not None:
            is_drawn = type(sequence.entropy) is int and sequence.entropy > 2**64
            return not (is_drawn and _follows_from(bits, sequence, _MAX_TWISTS))
        # `numpy.random.seed` drops the sequence, also when it is given None and draws from the system.
        recent = map(numpy.SeedSequence, self._entropies[-3:])
        return not any(_follows_from(bits, one, _FEW_TWISTS) for one in recent)

    def start_collecting(self) -> None:
        """From now on, remember the generators that are made without a seed."""
        self._is_collecting = True

    def stop_collecting(self) -> list[Any]:
        """Return the generators that were made without a seed and still have none. Each comes before its users."""
        self._is_collecting = False
        return [*self._unseeded_randoms.values(), *self._unseeded_in_numpy()]

    def note_dropped(self) -> None:
        """SciPy makes generators as it loads, and drops them. Knowing that saves a search through all objects."""
        self._entropies.append(int("9" * 20))  # Nothing else holds this one.
        *counts, count_if_dropped = map(sys.getrefcount, self._entropies)
        self._entropies.pop()
        self._dropped.update(
            one for one, count in zip(self._entropies, counts, strict=True) if count == count_if_dropped
        )

    def before_freezing(self) -> None:
        """Call this in a process whose forks will go on importing, before `gc.freeze` hides its objects."""
        self._frozen_unseeded = [*self._unseeded_randoms.values(), *self._unseeded_in_numpy()]
        self._frozen = self._numpy_generators() if NUMPY in self.first_states else []
        self._entropies.clear()

    def draw_anew(self) -> None:
        """Call this in such a fork. The generators without a seed get fresh entropy, as in a fresh interpreter."""
        if NUMPY in self.first_states:
            self._is_collecting = False  # The global one is made before anything watches NumPy.
            sys.modules[NUMPY].get_bit_generator().__init__()
            self._is_collecting = True
        if TORCH in self.first_states:
            self._torch_seed = sys.modules[TORCH].default_generator.seed()
        self.first_states = {name: state_of(name) for name in self.first_states}
        self._reseed(self._frozen_unseeded)

    def _numpy_generators(self) -> list[Any]:
        numpy = sys.modules[NUMPY]
        kinds = (numpy.BitGenerator, numpy.Generator, numpy.RandomState)
        return [*self._frozen, *(one for one in gc.get_objects() if issubclass(type(one), kinds))]

    def _unseeded_in_numpy(self) -> list[Any]:
        if self._dropped.issuperset(self._entropies):
            return []
        # Code that has kept such a number in a variable can report it, so it is a seed like any other.
        namespaces = [one for one in gc.get_referrers(*self._entropies) if type(one) is dict]
        kept = {value for one in namespaces for value in one.values() if type(value) is int}
        drawn = [entropy for entropy in self._entropies if entropy not in kept]
        found = self._numpy_generators()
        sources = {}
        for bits in found:
            sequence = _seed_sequence(bits)
            entropy = getattr(sequence, "entropy", None)
            if type(entropy) is int and entropy in drawn and _follows_from(bits, sequence, _MAX_TWISTS):
                sources[id(bits)] = bits
        return [*sources.values(), *(one for one in found if id(getattr(one, "_bit_generator", None)) in sources)]

    def enter_task(self, seeded: Mapping[str, Any], unseeded: list[Any]) -> None:
        """Give a task's process the seeded states, and fresh entropy for all other generators."""
        for name in list(self.first_states):
            if name in seeded:
                set_state(name, seeded[name])
            elif name == TORCH:
                sys.modules[name].default_generator.seed()
            elif name == NUMPY:  # `random` seeds itself anew in a fork.
                sys.modules[name].seed()
            self.first_states[name] = state_of(name)
        self._reseed(unseeded)

    def _reseed(self, unseeded: list[Any]) -> None:
        for generator in unseeded:
            if id(generator) in self._unseeded_randoms:
                generator.seed()
            elif hasattr(generator, "_bit_generator"):
                generator.__init__(generator._bit_generator)  # This drops a normal draw that it had in stock.
            else:
                generator.__init__()

    def drawn_from(self) -> list[str]:
        """Return the modules whose global generator this task has used."""
        return [name for name, first in self.first_states.items() if state_of(name) != first]


def _seed_sequence(bits: Any) -> Any:
    return getattr(bits, "_seed_seq", None)


def _follows_from(bits: Any, sequence: Any, twists: int) -> bool:
    """Tell whether drawing from a new NumPy bit generator leads to this one's state, which code may have replaced."""
    fresh, state = type(bits)(sequence), _as_lists(bits.state["state"])
    if bits.state["bit_generator"] == "MT19937":
        for _ in range(twists):
            if fresh.state["state"]["key"][1:9].tolist() == state["key"][1:9]:
                return True
            fresh.random_raw(_TWISTER_WORDS, output=False)
        return False
    start = _as_lists(fresh.state["state"])
    for constant in ("inc", "key"):  # In PCG and Philox, this part of the state never changes.
        if constant in state:
            return bool(state[constant] == start[constant])
    return bool(state == start)
