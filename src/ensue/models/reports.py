"""What the verbs return, and `--json` prints. They are plain dicts, so that users' tasks can index and store them."""

from __future__ import annotations

from typing import Literal, NotRequired, TypedDict

# Why a layer stays in float: --keep-float, the search, no integer kernel, values beyond any grid, a float input.
FloatReason = Literal["asked", "search", "op", "range", "input"]


class QuantizationSummary(TypedDict):
    scale: list[float]
    zero_point: list[int]
    axis: int


class TensorSummary(TypedDict):
    index: int
    name: str
    dtype: str
    shape: list[int] | None
    shape_signature: list[int] | None  # A free axis is -1.
    quantization: QuantizationSummary | None
    bytes: int


class LayerSummary(TypedDict):
    name: str
    op: str
    inputs: list[int | None]
    outputs: list[int]
    weight_bytes: int


class GraphSummary(TypedDict):
    inputs: list[TensorSummary]
    outputs: list[TensorSummary]
    layers: list[LayerSummary]
    tensors: list[TensorSummary]


class SignatureSummary(TypedDict):
    name: str
    subgraph: int
    inputs: dict[str, str]
    outputs: dict[str, str]


class ModelSummary(GraphSummary):
    """The result of `inspect` and `cut`."""

    bytes: int
    weight_bytes: int
    description: str
    signatures: list[SignatureSummary]
    subgraphs: list[GraphSummary]
    content: NotRequired[bytes]


class OutputSummary(TypedDict):
    name: str
    shape: list[int]
    dtype: str
    first: list[list[float | str]]


class RunReport(TypedDict):
    """The result of `run` with `report=True`."""

    samples: int
    outputs: list[OutputSummary]
    warnings: list[str]


class FloatLayer(TypedDict):
    name: str
    index: int | None
    op: str
    reason: FloatReason


class BoundReport(TypedDict):
    """What the held-out samples say about the error on unseen ones."""

    max_error: float
    met: bool
    upper: float | None
    confidence: float
    samples: int
    more_samples: int | None  # How many more would show that the bound is met, if the measured error is within it.


class QuantizeReport(TypedDict):
    """The result of `quantize`. A figure without a finite value is None."""

    recipe: str
    bytes: int
    float_bytes: int
    seconds: NotRequired[float]
    float_seconds: NotRequired[float]
    int8_layers: int  # The quantized layers, whatever the recipe's types are.
    float_layers: list[FloatLayer]
    clip: float
    metric: str
    error: float | None
    held_out: bool
    bound: BoundReport | None
    warnings: list[str]
    content: NotRequired[bytes]


class ErrorFigures(TypedDict):
    mse: float
    step: float | None
    rmse_over_step: float | None
    snr_db: float | None
    saturation: float | None


class LayerError(ErrorFigures):
    name: str
    op: str
    index: int
    quantized_name: str
    files: list[str]
    rank: int
    note: str | None


class Comparison(TypedDict):
    """The result of `compare`."""

    mode: str
    samples: int
    kernels: str
    layers: list[LayerError]
    unmatched: list[str]
    warnings: list[str]
