"""`ensue model` and `ensue.models`, through the engine."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from models.toy import CNN_LAYERS, Toy, cnn, normal, saved, tflite, types

REPOSITORY = Path(__file__).parents[2]
MANUAL = (REPOSITORY / "docs/models.md").read_text()


def example(language):
    return re.search(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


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
    assert ["calibrate" in one.stderr for one in (said[1], said[3])] == [True, False]
    assert types(folder / "mixed.tflite")["logits"] == "float32"
    assert np.load(folder / "features.npz")["left"].shape == (40, 8, 8, 16)
    assert "<svg" in folder.read("layers.html")


def test_asking_again_loads_nothing_heavy_and_new_samples_count(folder):
    def ask(**variables):
        return folder.ensue("model", "run", "float.tflite", "--data", "samples.npz", "--json", **variables)

    first, again = ask(), ask(PYTHONPROFILEIMPORTTIME="1")
    assert again.stdout == first.stdout and "numpy" not in again.stderr

    saved(folder / "samples.npz", x=normal(3, 8, 8, 3))
    assert json.loads(ask().stdout)["outputs"][0]["shape"] == [3, 10]


def test_mistakes_exit_with_2_and_a_bound_out_of_reach_with_1(folder):
    words = "model", "quantize", "float.tflite", "--data", "samples.npz", "-o"
    folder.write("int8.tflite", "from before")
    assert "both read and written" in folder.error(*words, "./float.tflite")
    assert "Did you mean logits" in folder.error(*words, "int8.tflite", "--keep-float", "logitz")
    assert "cannot be quantized" in folder.error(*words, "int8.tflite", "--max-error", "0", status=1)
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
    folder.write("ensuefile.py", example("python"))
    assert {"calibrate", "quantize", "layers", "gate"} <= {*folder.build().ran}
    assert folder.value("gate") >= 0.9
    assert folder.build().rested

    folder.replace("ensuefile.py", "max_error=0.01", "max_error=0.02")
    assert folder.build().ran == ["quantize"]


def test_the_digits_example_gates_on_accuracy(project):
    shutil.copy(REPOSITORY / "examples/digits/ensuefile.py", project.root)
    assert project.value("gate", "rounds=1")["int8"] > 0.9

    spoiled = project.build("gate", "layers", "rounds=1", "clip=40", "-k", status=1)

    assert spoiled.failed == ["gate"] and "accuracy fell" in spoiled.stderr
    assert {"quantize", "layers"} <= {*spoiled.ran} and "calibrate" not in spoiled.ran
