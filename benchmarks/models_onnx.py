"""Set quantizing and comparing ONNX models beside ONNX Runtime's own tools. Prints Markdown tables.

    python benchmarks/models_onnx.py FOLDER [errors] [ranks] [times]

`benchmarks/models_fetch.py` fills FOLDER. Without a table's name, all are made. Only `times` needs a quiet machine,
and 8 GB of memory for the debugger.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader, qdq_loss_debug, quantize_static

MODELS = {"MiniLM": "minilm", "ResNet-18": "resnet18"}
GIVEN = 200
SPLITS = 3
# The search's bounds, as shares of the stock quantizer's error.
BOUNDS = (1 / 2, 1 / 8)
SPOILED_LAYERS = 12
ROUNDS = 3


class Reader(CalibrationDataReader):
    def __init__(self, samples):
        rows = zip(*samples.values(), strict=True)
        self.feeds = ({name: values[None] for name, values in zip(samples, row, strict=True)} for row in rows)

    def get_next(self):
        return next(self.feeds, None)


def take(samples, rows):
    return {name: values[rows] for name, values in samples.items()}


def answers(model, samples):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    session = onnxruntime.InferenceSession(model, options)
    return np.concatenate([session.run(None, feed)[0] for feed in Reader(samples)])


def stock(model, samples, to):
    """The quantizer writes beside the model that it is given, so it gets one in memory."""
    quantize_static(onnx.load(model), to, Reader(samples))
    return to


def in_process(verb, *arguments):
    """Call a verb's task without the engine."""
    from ensue.models import tasks

    return getattr(tasks, verb).__wrapped__(*arguments)


def quantized(model, samples, to, max_error=None):
    from ensue.models.options import Preprocessing, QuantizeOptions

    calibration = in_process("calibrate", model, samples, Preprocessing(), max_error is not None)
    report = in_process(
        "apply_recipe", model, samples, Preprocessing(), calibration, QuantizeOptions(max_error=max_error)
    )
    to.write_bytes(report["content"])
    return report


def compared(model, rough, samples, mode):
    from ensue.models.options import Preprocessing

    return in_process("compare", model, rough, samples, Preprocessing(), None, mode, None)["layers"]


def errors(model, samples, scratch):
    """Split | Stock error | `--max-error` | Bound | Error unseen | Over stock | Layers left in float | MB"""
    for split in range(SPLITS):
        order = np.random.default_rng(split).permutation(len(next(iter(samples.values()))))
        given, unseen = take(samples, order[:GIVEN]), take(samples, order[GIVEN:])
        exact = answers(model, unseen)

        def error(rough, exact=exact, unseen=unseen):
            return np.mean((answers(rough, unseen) - exact) ** 2) / exact.var(axis=0).mean()

        baseline = error(stock(model, given, scratch / "stock.onnx"))
        for share in BOUNDS:
            target = float(f"{share * baseline:.2g}")
            report = quantized(model, given, scratch / "q.onnx", target)
            measured = error(scratch / "q.onnx")
            left = sum(layer["reason"] != "op" for layer in report["float_layers"])
            bound = f"{report['bound']['upper']:.3f}" if report["bound"]["met"] else "not met"
            layers = f"{left} of {left + report['int8_layers']}"
            figures = f"{bound} | {measured:.3f} | {measured / baseline:.2f} | {layers} | {report['bytes'] / 2**20:.0f}"
            yield f"{split + 1} | {baseline:.3f} | {target} | {figures}"


def ranks(model, samples, scratch):
    """Scale spoiled | Layers | First in `int-per-layer` | First in `float-per-layer`"""
    quantized(model, take(samples, np.s_[:100]), scratch / "q.onnx")
    proto = onnx.load(scratch / "q.onnx")
    initializers = {initializer.name: initializer for initializer in proto.graph.initializer}
    producers = {node.output[0]: node for node in proto.graph.node}
    layers = []
    for node in proto.graph.node:
        op = producers.get(node.input[0]) if node.op_type == "QuantizeLinear" else None
        if op is not None and op.op_type in ("Conv", "Gemm", "MatMul"):
            weights = producers[op.input[1]]
            if weights.input[0] in initializers:
                layers.append({"name": node.output[0], "output": node.input[1], "weights": weights.input[1]})
    layers = [layers[place] for place in np.linspace(0, len(layers) - 1, SPOILED_LAYERS, dtype=int)]
    for which, factor in (("output", 16), ("output", 0.125), ("weights", 2)):
        hits = {"int-per-layer": 0, "float-per-layer": 0}
        for layer in layers:
            scale = initializers[layer[which]]
            sound = numpy_helper.to_array(scale)
            scale.CopyFrom(numpy_helper.from_array(sound * np.float32(factor), scale.name))
            onnx.save(proto, scratch / "spoiled.onnx")
            scale.CopyFrom(numpy_helper.from_array(sound, scale.name))
            for mode in hits:
                found = compared(model, scratch / "spoiled.onnx", take(samples, np.s_[100:108]), mode)
                hits[mode] += min(found, key=lambda one: one["rank"])["quantized_name"] == layer["name"]
        yield f"{which} × {factor} | {len(layers)} | {' | '.join(map(str, hits.values()))}"


def debugger(model, rough, data):
    """The steps of ONNX Runtime's own example, for activations alone."""
    samples = dict(np.load(data))
    activations = []
    with tempfile.TemporaryDirectory() as scratch:
        for one in (rough, model):
            augmented = Path(scratch, one.name)
            qdq_loss_debug.modify_model_output_intermediate_tensors(one, augmented)
            activations.append(qdq_loss_debug.collect_activations(str(augmented), Reader(samples)))
    matching = qdq_loss_debug.create_activation_matching(*activations)
    return qdq_loss_debug.compute_activation_error({name: one for name, one in matching.items() if "float" in one})


def measure_here(tool, model, rough, data):
    """Time one tool in this fresh process, without its imports."""
    if tool == "compare":
        import ensue.models.comparison
        import ensue.models.onnx.format
        import ensue.models.tasks  # noqa: F401
    started, cpu_started = time.perf_counter(), time.process_time()
    found = compared(model, rough, data, "whole-model") if tool == "compare" else debugger(model, rough, data)
    figures = {
        "seconds": time.perf_counter() - started,
        "cpu": time.process_time() - cpu_started,
        "tensors": len(found),
    }
    # The figure of getrusage would start at the size of the parent process.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps({**figures, "megabytes": int(peak.split()[1]) / 1024}))


def measured(*words):
    done = subprocess.run([sys.executable, __file__, "--measure", *words], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def times(model, samples, scratch):
    """Samples | Tensors | Debugger, s | `compare`, s | Ratio | CPU ratio | Debugger, MB | `compare`, MB | 10 ×, MB"""
    count = len(next(iter(samples.values()))) // 20
    rough = stock(model, take(samples, np.s_[:count]), scratch / "q.onnx")
    onnx.save(onnx.load(model), scratch / "float.onnx")
    files = scratch / "float.onnx", rough, scratch / "samples.npz"
    np.savez(files[-1], **take(samples, np.s_[:count]))
    runs = {"debugger": [], "compare": []}
    for _ in range(ROUNDS):
        for tool, results in runs.items():
            results.append(measured(tool, *files))
    peer, own = ({key: min(one[key] for one in results) for key in results[0]} for results in runs.values())
    np.savez(files[-1], **take(samples, np.s_[: 10 * count]))
    memory = f"{peer['megabytes']:.0f} | {own['megabytes']:.0f} | {measured('compare', *files)['megabytes']:.0f}"
    seconds = f"{peer['seconds']:.2f} | {own['seconds']:.2f}"
    ratios = f"{own['seconds'] / peer['seconds']:.2f} | {own['cpu'] / peer['cpu']:.2f}"
    yield f"{count} | {peer['tensors']}, {own['tensors']} | {seconds} | {ratios} | {memory}"


def generated(path, op, depth, weight_shape, sample_shape, **attributes):
    """Write a chain of layers with random weights, and return random samples for it."""
    random = np.random.default_rng(0)
    nodes, weights = [], []
    for number in range(depth):
        values = random.normal(size=weight_shape) * np.sqrt(2 / np.prod(weight_shape[1:]))
        weights.append(numpy_helper.from_array(np.float32(values), f"w{number}"))
        nodes.append(helper.make_node(op, [f"x{number}", f"w{number}"], [f"y{number}"], **attributes))
        nodes.append(helper.make_node("Relu", [f"y{number}"], [f"x{number + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, *sample_shape])] for n in (0, depth)]
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return {"x0": random.standard_normal((4000, *sample_shape), np.float32)}


def subjects(table, folder, scratch):
    """Yield each model's title, file and samples. Small models are timed too, since overheads weigh most there."""
    for title, name in MODELS.items():
        yield title, folder / f"{name}.onnx", dict(np.load(folder / f"{name}.npz"))
    if table is times:
        file = scratch / "chain.onnx"
        yield "10 small convolutions", file, generated(file, "Conv", 10, (16, 16, 3, 3), (16, 32, 32), pads=[1] * 4)
        yield "30 small dense layers", file, generated(file, "MatMul", 30, (128, 128), (128,))


def main(folder, wanted):
    for table in (errors, ranks, times):
        if wanted and table.__name__ not in wanted:
            continue
        print(f"\n| Model | {table.__doc__} |\n" + "|---" * (table.__doc__.count("|") + 2) + "|")
        with tempfile.TemporaryDirectory() as scratch:
            for title, model, samples in subjects(table, folder, Path(scratch)):
                for row in table(model, samples, Path(scratch)):
                    print(f"| {title} | {row} |", flush=True)


if __name__ == "__main__":
    np.seterr(over="ignore")  # The debugger squares an attention mask.
    logging.disable(logging.WARNING)
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--measure":
        measure_here(sys.argv[2], *map(Path, sys.argv[3:]))
    else:
        main(Path(sys.argv[1]).resolve(), sys.argv[2:])
