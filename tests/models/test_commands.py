"""`ensue model` and `ensue.models`, through the engine."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from models import toy_onnx
from models.toy import CNN_LAYERS, Toy, cnn, normal, saved, tflite
from models.verbs import types
from PIL import Image

from ensue.cli import model_state

REPOSITORY = Path(__file__).parents[2]
MANUAL = (REPOSITORY / "docs/models.md").read_text()


def example(language, number=0):
    return re.findall(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)[number]


@pytest.fixture
def folder(project):
    cnn(project / "float.tflite")
    saved(project / "samples.npz", x=normal(40, 8, 8, 3))
    return project


def test_the_manuals_commands_leave_their_outputs_and_nothing_else(folder):
    lines = example("sh").splitlines()
    said = [folder.ensue(*shlex.split(line)[1:]) for line in lines]

    named = {word for line in lines for word in line.split() if re.fullmatch(r"\w+\.[a-z]+", word)}
    assert {path.name for path in folder.root.iterdir()} == named
    assert all(name in said[0].stdout and name in said[2].stdout for name in CNN_LAYERS)
    assert [bool(re.search("executed +calibrate", one.stderr)) for one in (said[1], said[3])] == [True, False]
    assert types(folder / "mixed.tflite")["logits"] == "float32"
    assert np.load(folder / "features.npz")["left"].shape == (40, 8, 8, 16)
    assert 'class="bar"' in folder.read("layers.html")


def test_asking_again_loads_nothing_heavy_and_new_samples_count(folder):
    def ask(**variables):
        return folder.ensue("model", "run", "float.tflite", "--data", "samples.npz", "--json", **variables)

    first, again = ask(), ask(PYTHONPROFILEIMPORTTIME="1")
    assert again.stdout == first.stdout and "numpy" not in again.stderr

    saved(folder / "samples.npz", x=normal(3, 8, 8, 3))
    assert json.loads(ask().stdout)["outputs"][0]["shape"] == [3, 10]


@pytest.mark.slow
def test_mistakes_exit_with_2_and_a_bound_out_of_reach_with_1(folder):
    words = "model", "quantize", "float.tflite", "--data", "samples.npz", "-o"
    folder.write("int8.tflite", "from before")
    assert "both read and written" in folder.error(*words, "./float.tflite")
    assert "Did you mean logits" in folder.error(*words, "int8.tflite", "--keep-float", "logitz")
    failure = folder.error(*words, "int8.tflite", "--max-error", "0", status=1)
    assert "cannot be quantized" in failure and "int8.best.tflite" in failure
    assert "int8" in types(folder / "int8.best.tflite").values()
    assert "not a folder" in folder.error(*words, "samples.npz/int8.tflite")
    assert "not a folder" in folder.error("model", "compare", *words[2:5], "float.tflite", "--dump", "samples.npz")
    assert "gone.tflite is not there" in folder.error("model", "inspect", "gone.tflite")
    assert folder.read("int8.tflite") == "from before"


def test_a_crash_in_native_code_fails_only_the_task(project):
    toy = Toy()

    def grid(scale):
        return tflite.QuantizationParametersT(scale=[scale], zeroPoint=[0])

    # The built-in kernel aborts on an output scale this much finer than its inputs'.
    x, y = (
        toy.input("x", [1, 2], "int8", quantization=grid(1.0)),
        toy.tensor("y", [1, 2], "int8", quantization=grid(1e-9)),
    )
    toy.apply("ADD", [x, x], [y], tflite.AddOptionsT())
    toy.save(project / "m.tflite", y)
    saved(project / "x.npy", normal(2, 2))
    assert "SIGABRT" in project.error("model", "run", "m.tflite", "--data", "x.npy", "--kernels", "builtin", status=1)


def test_the_manuals_pipeline_is_cached_and_calibrates_once(folder):
    folder.write("ensuefile.py", example("python", 1))
    assert {"calibrate", "quantize", "layers", "gate"} <= {*folder.build().ran}
    assert folder.value("gate") >= 0.9
    assert folder.build().rested

    folder.replace("ensuefile.py", "max_error=0.01", "max_error=0.02")
    ran = folder.build().ran
    assert "apply_recipe" in ran and "calibrate" not in ran


@pytest.mark.slow
def test_the_digits_example_gates_on_accuracy(project):
    shutil.copy(REPOSITORY / "examples/digits/ensuefile.py", project.root)
    assert project.value("gate", "rounds=1")["int8"] > 0.9

    spoiled = project.build("gate", "layers", "rounds=1", "clip=40", "-k", status=1)

    assert spoiled.failed == ["gate"] and "accuracy fell" in spoiled.stderr
    assert {"quantize", "layers"} <= {*spoiled.ran} and "calibrate" not in spoiled.ran


def test_the_manuals_onnx_commands_read_photos_and_use_a_metric_of_the_users(project):
    toy_onnx.cnn(project / "net.onnx")
    (project / "photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (40, 8, 10, 3), "uint8")):
        Image.fromarray(pixels).save(project / f"photos/{number}.png")
    project.write("metrics.py", example("python"))
    lines = [shlex.split(line)[1:] for line in example("sh", 1).splitlines()]

    said = [project.ensue(*words) for words in lines]

    assert "Latency on one thread" in said[1].stdout and "95% confidence" in said[1].stdout
    assert "The mean of worst_gap" in said[2].stdout
    project.replace("metrics.py", ".max()", ".max() + 9")
    assert "cannot be quantized" in project.error(*lines[2], status=1)
    (project / "photos/7.png").unlink()
    assert "on 39 samples" in project.ensue(*lines[-1]).stdout


def test_external_weights_count_as_inputs(project):
    def answer(folder):
        said = project.ensue("model", "run", f"{folder}/m.onnx", "--random", "1", "--json")
        return json.loads(said.stdout)["outputs"][0]["first"], said.stderr

    for folder in "ab":
        (project / folder).mkdir()
        toy_onnx.cnn(project / folder / "m.onnx", save_as_external_data=True, location="weights")
    weights = np.fromfile(project / "a/weights", "float32")
    (2 * weights).tofile(project / "b/weights")

    (first, _), (second, reasons) = answer("a"), answer("b")
    assert first != second and "never succeeded" in reasons and "a/m.onnx" not in reasons
    (2 * weights).tofile(project / "a/weights")
    assert answer("a")[0] == second


def test_the_history_of_verbs_stays_bounded_and_rescued_files_stay(tmp_path):
    def use(subject, name="history", size=1):
        with model_state.state_folder(tmp_path, subject) as folder:
            (folder / ".ensue" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / ".ensue" / name).write_bytes(b"x" * size)
        return folder / ".ensue" / name

    rescued, beside_it = use("first", "rescued/run/mine"), use("first")
    trashed = use("first", "trash/task/run/uncached")
    with model_state.state_folder(tmp_path, "running") as running:
        os.utime(beside_it.parents[1], (1, 1))
        os.utime(running, (1, 1))
        histories = [use(number) for number in range(3 * model_state.MOST_FOLDERS)]
        assert running.exists()

    assert sum(path.exists() for path in histories) == model_state.MOST_FOLDERS
    assert rescued.exists() and trashed.exists() and not beside_it.exists()
    assert not use("large", size=model_state.LARGEST_FOLDER + 1).exists()


@pytest.mark.slow
def test_another_model_replaces_an_output_without_a_rescue_or_a_word_of_the_first(project):
    saved(project / "x.npy", normal(4, 3, 8, 8))
    for name, opset in (("first.onnx", 17), ("second.onnx", 13)):
        toy_onnx.cnn(project / name, opset)
        said = project.ensue("model", "quantize", name, "--data", "x.npy", "-o", "q.onnx").stderr
    assert "first.onnx" not in said and "rescued" not in said

    project.write("q.onnx", "mine")
    assert "rescued" in project.ensue("model", "cut", "first.onnx", "-o", "q.onnx").stderr
