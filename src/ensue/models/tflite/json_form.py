"""The JSON form of a model, as flatc reads and writes it.

That is neither JSON nor JSON5: it has comments and trailing commas, and keys and enumerators may go without quotes.
LiteRT ships no schema for flatc to use, so fields are found on the generated classes.
"""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from ensue.errors import suggestion
from ensue.models.tflite.schema import CODES, members, tflite

# An unclosed string or comment takes the rest of the text; trying again at each later quote would be quadratic.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_LOOSE = re.compile(rf"({_STRING})|(//[^\n]*|/\*.*?(?:\*/|\Z))|(?<![\w.])([A-Za-z_]\w*)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])", re.DOTALL)
_BYTE_ESCAPE = re.compile(r"\\(\\|x(?=[0-9A-Fa-f]{2}))")
_WORDS = {"true": "true", "false": "false", "null": "null", "nan": "NaN", "inf": "Infinity", "infinity": "Infinity"}

_TABLE_LISTS = {
    "buffers": "Buffer",
    "dimMetadata": "DimensionMetadata",
    "externalBufferGroups": "ExternalBufferGroup",
    "externalBuffers": "ExternalBuffer",
    "metadata": "Metadata",
    "operatorCodes": "OperatorCode",
    "operators": "Operator",
    "signatureDefs": "SignatureDef",
    "subgraphs": "SubGraph",
    "tensors": "Tensor",
    "variantTensors": "VariantSubType",
}
_TABLES = {"quantization": "QuantizationParameters", "sparsity": "SparsityParameters"}
_UNIONS = {
    "arrayIndices": tflite.SparseIndexVector,
    "arraySegments": tflite.SparseIndexVector,
    "builtinOptions": tflite.BuiltinOptions,
    "builtinOptions2": tflite.BuiltinOptions2,
    "details": tflite.QuantizationDetails,
}
# Outside BuiltinOperator, only DENSE has two values in the schema, so the other enumerations share one table.
_ENUMERATORS = {
    name: value
    for kind in vars(tflite).values()
    if isinstance(kind, type) and not hasattr(kind, "Init") and not hasattr(kind, "Pack")
    if kind is not tflite.BuiltinOperator
    for name, value in members(kind).items()
}
_OWN_ENUMERATORS = {
    ("OperatorCode", "builtinCode"): CODES,
    ("OperatorCode", "deprecatedBuiltinCode"): CODES,
    ("DimensionMetadata", "format"): members(tflite.DimensionType),
    ("LSHProjectionOptions", "type"): members(tflite.LSHProjectionType),
}


def parse(source: str) -> Any:
    """Return the ModelT that `source` describes, or raise ValueError."""
    strict = _TRAILING_COMMA.sub(lambda found: found[1] or " ", _LOOSE.sub(_strict, source))
    try:
        return _table("Model", json.loads(strict, strict=False), "model")
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: {error.msg}") from None
    except RecursionError:
        raise ValueError("it is nested far more deeply than any model") from None


def _strict(found: re.Match[str]) -> str:
    string, comment, word = found.groups()
    if string:
        return _BYTE_ESCAPE.sub(lambda escape: r"\u00" if escape[1] == "x" else escape[0], string)
    if comment:
        return " " + "\n" * comment.count("\n")
    return _WORDS.get(word.lower(), f'"{word}"')


def _table(kind: str, fields: object, where: str) -> Any:
    if not isinstance(fields, dict):
        raise ValueError(f"{where} must be an object in braces")
    table = getattr(tflite, kind + "T")()
    spelling = {field.lower(): field for field in vars(table)}
    # A union's type may follow its value, so objects come last.
    for key, value in sorted(fields.items(), key=lambda item: isinstance(item[1], dict)):
        field = spelling.get(key.replace("_", "").lower())
        if field is None:
            known = [re.sub("(?=[A-Z])", "_", name).lower() for name in spelling.values()]
            raise ValueError(f"{where} has no field '{key}'.{suggestion(key, known)}")
        if value is not None:
            setattr(table, field, _field(kind, table, field, value, f"{where}.{key}"))
    return table


def _field(kind: str, table: Any, field: str, value: Any, where: str) -> Any:
    if field in _TABLES:
        return _table(_TABLES[field], value, where)
    if field in _UNIONS:
        kinds = {code: name for name, code in members(_UNIONS[field]).items() if code}
        chosen = kinds.get(getattr(table, field + "Type"))
        if chosen is None:
            raise ValueError(f"{where} needs {where}_type beside it")
        return _table(chosen, value, where)
    enumerators = _OWN_ENUMERATORS.get((kind, field), _ENUMERATORS)
    if getattr(table, field) is not None:
        return _number(value, enumerators, where)
    if isinstance(value, str):
        return value.encode()
    if not isinstance(value, list):
        raise ValueError(f"{where} must be a list or a string")
    item = "TensorMap" if kind == "SignatureDef" else _TABLE_LISTS.get(field)
    if item:
        return [_table(item, entry, f"{where}[{index}]") for index, entry in enumerate(value)]
    if kind == "Buffer":
        try:
            return np.frombuffer(bytes(value), np.uint8)
        except (TypeError, ValueError):
            raise ValueError(f"{where} must hold bytes, from 0 to 255") from None
    return [_number(entry, enumerators, where) for entry in value]


def _number(value: object, enumerators: dict[str, int], where: str) -> float:
    if isinstance(value, int | float):
        return value
    if not isinstance(value, str):
        raise ValueError(f"{where} must hold numbers")
    if value in enumerators:
        return enumerators[value]
    try:
        return int(value, 0)
    except ValueError:
        raise ValueError(f"{where} cannot be '{value}'.{suggestion(value, enumerators)}") from None
