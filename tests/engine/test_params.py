"""Parameters: conversion by the default's type, keys of dicts, and files of values."""

import datetime
import enum
from pathlib import Path

import pytest

from ensue import Mistake, param
from ensue.graph.context import current
from ensue.graph.params import Quoted, is_known, read_file

MODEL = {"lr": 0.1, "layers": [8], "optimizer": {"nesterov": False, "decay": None}, "weights": {0: 1.0}, "extra": {}}


class Mode(enum.Enum):
    FAST = "fast"


@pytest.fixture
def given(monkeypatch):
    monkeypatch.setattr(current, "given", {})
    monkeypatch.setattr(current, "params", {})
    return current.given


@pytest.mark.parametrize(
    "word, value",
    [("3", 3), ("-0.5", -0.5), ("1e-3", 0.001), ("True", True), ("false", False), ("007", "007"), ("nan", "nan")],
)
def test_a_default_of_none_takes_numbers_and_booleans(given, word, value):
    given.update(p=word, q=Quoted(word))
    assert repr((param("p", None), param("q", None))) == repr((value, word))


def test_keys_are_typed_by_their_defaults(given):
    given.update({"model.lr": "1", "model.layers": "4,2", "model.optimizer.nesterov": "yes", "model.weights.0": "2"})
    given.update({"model.optimizer.decay": "0.5", "model.extra.a.b": "1", "model.extra.c": "x", "modelling": "other"})
    expected = {"lr": 1.0, "layers": [4, 2], "optimizer": {"nesterov": True, "decay": 0.5}, "weights": {0: 2.0}}
    assert repr(param("model", MODEL)) == repr(expected | {"extra": {"a": {"b": 1}, "c": "x"}})
    assert MODEL["optimizer"] == {"nesterov": False, "decay": None}


@pytest.mark.parametrize(
    "name, value, said",
    [
        ("model.optimizer.decai", "1", "model.optimizer has no key 'decai'. Did you mean decay?"),
        ("model.lr.start", "1", "model.lr is 0.1 and not a dict"),
        ("model.lr", "fast", "model.lr is 'fast', but must be of type float"),
        ("model.lr", None, "model.lr is None, but must be of type float"),
    ],
)
def test_a_wrong_key_or_value_is_named(given, name, value, said):
    given[name] = value
    with pytest.raises(Mistake) as caught:
        param("model", MODEL)
    assert said in str(caught.value)


def test_a_fraction_does_not_pass_for_text(given):
    given["version"] = 3.10
    with pytest.raises(Mistake, match="put it in quotes"):
        param("version", "3.9")


def test_values_are_kept_as_data(given):
    given.update(rate="0.5", day="2024-02-03", limit="inf")
    defaults = {"rate": 1.0, "day": datetime.date.min, "limit": 1.0, "mode": Mode.FAST, "model": {"to": (Path("a"),)}}
    for name, default in defaults.items():
        param(name, default)
    data = {name: one.data for name, one in current.params.items()}
    assert data == {"rate": 0.5, "day": "2024-02-03", "limit": "inf", "mode": "fast", "model": {"to": ["a"]}}
    assert [is_known(name, data) for name in ("rate", "model.to", "rate.x", "other")] == [True, True, False, False]


@pytest.mark.parametrize(
    "name, text",
    [
        ("p.toml", 'land = "no"\nday = 2024-02-03\n[model]\nlr = 1e-3\nlayers = [1, 2]\n'),
        ("p.JSON", '{"land": "no", "day": "2024-02-03", "model": {"lr": 1e-3, "layers": [1, 2]}}'),
        ("p.yml", "land: no\nday: 2024-02-03\nmodel:\n  lr: 1e-3\n  layers: [1, 2]\n"),
    ],
)
def test_files_of_each_language_give_the_same(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_file(tmp_path / name) == {"land": "no", "day": "2024-02-03", "model.lr": 0.001, "model.layers": [1, 2]}


@pytest.mark.parametrize(
    "name, data, said",
    [
        ("p.toml", b"a = ", "not valid TOML"),
        ("p.json", b'{"a": 1, "a": 2}', "'a' is set twice"),
        ("p.yaml", b"a: 1\n\tb: 2", "on line 2"),
        ("p.yaml", b"- 1", "not a list"),
        ("p.yaml", b"a: &x\n  b: *x", "contains itself"),
        ("p.json", "{}".encode("utf-16"), "save it as UTF-8"),
        ("p.txt", b"", "end it with .toml"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, data, said):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(Mistake, match=said):
        read_file(tmp_path / name)


def test_keys_and_settings_from_the_command_line(project):
    project.write("ensue.toml", '[params]\nsample = "12"\n')
    project.declare("""
        @task
        def echo(*values):
            return values

        echo(param("model", {"lr": 0.1, "depth": 2}), param("sample", None), param("limit", None))
    """)
    assert project.value("echo", "model.lr=0.5", "limit=3") == [{"lr": 0.5, "depth": 2}, "12", 3]
    assert "no parameter 'limit.x'" in project.error("run", "limit.x=1")
