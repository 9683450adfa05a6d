"""The tasks' plain functions, without the engine."""

from dataclasses import fields

from ensue.models import tasks
from ensue.models.options import STATIC_RECIPES, Preprocessing, QuantizeOptions

inspect = tasks.inspect.__wrapped__


def run(model, data, to=None, kernels=None, report=False, **preprocessing):
    return tasks.run.__wrapped__(model, data, Preprocessing(**preprocessing), to, kernels, report)


def cut(model, name, inputs=(), outputs=()):
    return tasks.cut.__wrapped__(model, model.with_name(name), inputs, outputs)


def quantize(model, data, name=None, report=False, **given):
    """Write `int8.tflite` or `int8.onnx` beside the model, unless there is a name."""
    prepared = Preprocessing(**{one.name: given.pop(one.name) for one in fields(Preprocessing) if one.name in given})
    options = QuantizeOptions(**given)
    calibration = {}
    if options.recipe in STATIC_RECIPES:
        calibration = tasks.calibrate.__wrapped__(model, data, prepared, options.max_error is not None)
    made = tasks.apply_recipe.__wrapped__(model, data, prepared, calibration, options)
    file = model.with_name(name or ("int8.onnx" if model.suffix == ".onnx" else "int8.tflite"))
    file.write_bytes(made["content"])
    return made if report else file


def compare(model, quantized, data, mode="whole-model", dump=None, **preprocessing):
    return tasks.compare.__wrapped__(model, quantized, data, Preprocessing(**preprocessing), dump, mode, None)


def types(model):
    """Map each layer's name to its output's type."""
    found = inspect(model)
    return {layer["name"]: found["tensors"][layer["outputs"][0]]["dtype"] for layer in found["layers"]}
