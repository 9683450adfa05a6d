"""What a model format must provide. Samples, pairing, metrics, ranking and the search use this alone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ensue.errors import Mistake
from ensue.models.grid import Array
from ensue.models.model import Layer, Model
from ensue.models.reports import SignatureSummary

M = TypeVar("M", bound=Model)


class Refused(Mistake):
    """The runtime cannot load or run a model, or the quantizer cannot make it."""


class Range(NamedTuple):
    """The real values that a tensor's grid must hold."""

    low: float
    high: float


class ModelFile(NamedTuple):
    """What a file holds besides its main graph, for `inspect`."""

    graphs: Sequence[Model]  # The main one is first.
    weight_bytes: int
    description: str
    signatures: list[SignatureSummary]


class Runtime(ABC):
    """A loaded model. Every run starts from a clean state."""

    model: Model

    @abstractmethod
    def run(self, feeds: Sequence[Array], subject: str) -> None:
        """Run on values in the inputs' own types. `subject` names the samples if that fails."""

    @abstractmethod
    def stored(self, index: int) -> Array:
        """Return an input, an output or a kept tensor of the last run, in its own type."""

    def to_stored(self, feeds: Sequence[Array]) -> list[Array]:
        """Return values in dequantized units in the inputs' own types."""
        converted = []
        for index, feed in zip(self.model.inputs, feeds, strict=True):
            grid = self.model.grids[index]
            converted.append(grid.stored(feed) if grid else feed.astype(self.model.tensors[index].dtype, copy=False))
        return converted

    def run_real(self, feeds: Sequence[Array], subject: str) -> None:
        self.run(self.to_stored(feeds), subject)

    def real(self, index: int) -> Array:
        """Return a tensor of the last run, in dequantized units."""
        grid = self.model.grids[index]
        return grid.real(self.stored(index)) if grid else self.stored(index)


class Quantizer(ABC):
    """Makes quantized forms of one float model by one recipe. The search builds many."""

    @abstractmethod
    def supports(self, layer: Layer) -> bool:
        """Say whether the recipe has a quantized form for the layer."""

    def follows_input(self, layer: Layer) -> bool:
        """Say whether the layer can be quantized only if the layer that makes its first input is."""
        return False

    @abstractmethod
    def build(self, layers: Sequence[Layer], ranges: Mapping[int, Range]) -> Model:
        """Return the model with these layers quantized. `ranges` is empty for a recipe without calibration."""


class Format(ABC, Generic[M]):
    """The operations on one kind of model file."""

    kernels: tuple[str, ...]  # The first is the default.

    @abstractmethod
    def load(self, path: Path) -> M:
        """Return the main graph of a file, ready for the runtime."""

    @abstractmethod
    def describe(self, path: Path) -> ModelFile:
        """Return all the graphs of a file, as it states them."""

    def size_on_disk(self, path: Path) -> int:
        """Return the size of a model, with the files that hold its weights."""
        return path.stat().st_size

    @abstractmethod
    def serialize(self, model: M, source: Path | None = None) -> bytes:
        """Return the model as one file. Files that are attached to `source`, such as labels, are attached again."""

    @abstractmethod
    def start(self, model: M, kernels: str, keep: Sequence[int] = (), one_thread: bool = False) -> Runtime:
        """Load a model. `keep` names the tensors that will be read besides the outputs.

        Keeping tensors can stop the runtime from fusing layers, so figures about outputs come from a run without.
        """

    @abstractmethod
    def extract(self, model: M, layers: Sequence[Layer], inputs: list[int], outputs: list[int]) -> M:
        """Return these layers as a model of their own. The work is in proportion to them, not to the whole model."""

    @abstractmethod
    def normalize(self, model: M) -> M:
        """Return the float model in the form that the quantizer starts from. Its tensors keep their names."""

    @abstractmethod
    def quantizer(self, model: M, recipe: str, io: str) -> Quantizer:
        """Return a quantizer for a normalized model."""

    def kernels_for(self, model: M, asked: str | None) -> str:
        if asked is None:
            return self.kernels[0]
        if asked not in self.kernels:
            raise Mistake(f"The runtime of {model.title} has no {asked} kernels. Choose {' or '.join(self.kernels)}.")
        return asked
