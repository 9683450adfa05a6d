"""The stored form of records and specs: tuples of builtins. Spellings that must never change are kept here.

Fields that the first release lacked are stored in such a way that its data still opens.
"""

from __future__ import annotations

import os
from functools import lru_cache
from itertools import compress
from typing import Any

from ensue.fingerprint import states
from ensue.reasons import Reason, Why
from ensue.records import Entry, Observed, Origin, Outcome, Record, States, Unfinished, Value
from ensue.spec import Command, Function, Options, Output, TaskSpec, Traits, VariableArgument

# An entry's later fields travel as one observation. No variable has this name, so the first release, which may share
# the cache, finds that the observation does not hold and has a miss.
_MORE = "v="
_LISTS = {"u": "unread", "p": "probed", "l": "logs", "s": "state", "t": "temporary", "z": "unsought_places"}
_TEXTS = {"e": "environment", "r": "stderr", "o": "on_kept_state", "c": "commit"}
_TABLES = {"k": "secrets", "a": "amended", "w": "left_outside"}
_FIRST_LATER_FIELD = Entry._fields.index("environment")
_TAG_OF = {field: tag for tag, field in (_LISTS | _TEXTS | _TABLES).items()}
_LATER_TAGS = [_TAG_OF[field] for field in Entry._fields[_FIRST_LATER_FIELD:]]

_LATER_RECORD_FIELDS = Record._fields[Record._fields.index("secret") :]
_RELEASED_DUE = {"its last run failed": Why.FAILED, "its last run was interrupted": Why.INTERRUPTED}
_RELEASED_SECRET_NOTE = "its result contains a secret"
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}

_RESUME_KEY, _PRESENT = "\0", "\0\0"  # In the row of an unfinished task. Its observations have a NUL before their keys.


def stored_observations(entry: Entry) -> Observed:
    """Return an entry's observations, with its later fields among them."""
    words: list[str] = []
    later: tuple[Any, ...] = entry[_FIRST_LATER_FIELD:]
    for tag, value in compress(zip(_LATER_TAGS, later, strict=True), later):  # Most are empty.
        if tag in _TEXTS:
            words.append(tag + value)
        elif tag in _LISTS:
            words += [tag + item for item in value]
        else:
            for name, state in value.items():
                words += [tag + name, state]
    return {**entry.observed, _MORE: "\0".join(words)} if words else entry.observed


def with_later_fields(entry: Entry) -> Entry:
    """Undo `stored_observations` for an entry that has just been decoded."""
    return entry._replace(**_later_fields(entry.observed.pop(_MORE, "")))


@lru_cache(maxsize=64)
def _later_fields(text: str) -> dict[str, Any]:
    """Entries with the same text share the result, so nobody may change an entry's dicts."""
    fields: dict[str, Any] = {}
    words = iter(text.split("\0"))
    for word in words:
        tag, item = word[:1], word[1:]
        if tag in _TEXTS:
            fields[_TEXTS[tag]] = item
        elif tag in _LISTS:
            fields.setdefault(_LISTS[tag], []).append(item)
        elif tag in _TABLES:
            fields.setdefault(_TABLES[tag], {})[item] = next(words, states.UNKNOWN)
    fields.update({name: tuple(fields[name]) for name in _LISTS.values() if name in fields})
    return fields


def encode_entry(entry: Entry) -> tuple[Any, ...]:
    value = entry.value and tuple(entry.value)
    observed = stored_observations(entry)
    return (observed, entry.sets, entry.outputs, value, tuple(entry.origin), *entry[5:_FIRST_LATER_FIELD])


def decode_entry(flat: tuple[Any, ...]) -> Entry:
    observed, sets, outputs, value, origin, *rest = flat
    later = _later_fields(observed.pop(_MORE, ""))
    return Entry(observed, sets, outputs, value and Value(*value), Origin(*origin), *rest, **later)


def encode_record(record: Record) -> tuple[Any, ...]:
    due = (record.due.kind.name, *record.due[1:]) if record.due else ""
    later = {name: value for name, value in zip(_LATER_RECORD_FIELDS, record[9:], strict=True) if value}
    entry = encode_entry(record.entry)
    return (record.key, record.manifest, entry, record.outcome.value, record.reasons, due, *record[6:9], later)


def decode_record(flat: tuple[Any, ...]) -> Record:
    key, manifest, entry, outcome, reasons, due, parent, note, files, *later = flat
    fields = key, manifest, decode_entry(entry), _OUTCOMES[outcome], reasons, _decode_due(due), parent, note, files
    return Record(*fields, **later[0]) if later else _from_first_release(Record(*fields))


def _decode_due(due: str | tuple[Any, ...]) -> Reason | None:
    if not due:
        return None
    if isinstance(due, tuple):
        return Reason(Why.__members__.get(due[0], Why.CUT_SHORT), *due[1:])
    return Reason(_RELEASED_DUE[due]) if due in _RELEASED_DUE else Reason(Why.RECORDED, due)


def _from_first_release(record: Record) -> Record:
    """It kept a file's permissions apart from its state, and left out those that the umask gave."""
    umask = os.umask(0o022)
    os.umask(umask)
    outputs: States = {}
    for path, state in record.entry.outputs.items():
        if states.is_file(state):
            mode = record.entry.modes.get(path, states.usual_mode(state) & ~umask)
            state = states.of_file(states.digest_in(state), mode)
        outputs[path] = state
    precious = frozenset(outputs if record.outcome is Outcome.ACCEPTED else ())
    entry = record.entry._replace(outputs=outputs)
    return record._replace(entry=entry, secret=record.note == _RELEASED_SECRET_NOTE, precious=precious)


def encode_unfinished(unfinished: Unfinished) -> dict[str, str]:
    """Return a row that can be merged with the task's earlier rows."""
    row = dict(unfinished.outputs)
    row.update({"\0" + key: state for key, state in unfinished.observed.items()})
    if unfinished.key:
        row[_RESUME_KEY] = unfinished.key
    if unfinished.present is not None:
        row[_PRESENT] = "\0".join(unfinished.present)
    return row


def decode_unfinished(row: dict[str, str]) -> Unfinished:
    outputs = {path: state for path, state in row.items() if path[0] != "\0"}
    observed = {key[1:]: state for key, state in row.items() if key[0] == "\0" and key not in (_RESUME_KEY, _PRESENT)}
    present = tuple(row[_PRESENT].split("\0")) if _PRESENT in row else None
    return Unfinished(outputs, row.get(_RESUME_KEY, ""), observed, present)


def unfinished_frame(task: str, unfinished: Unfinished, run: str) -> dict[str, Any]:
    """Return the frame that a worker appends to history."""
    return {"left": {task: encode_unfinished(unfinished)}, "by": run}


def _without_defaults(record: Options | Traits) -> dict[str, Any]:
    defaults = record._field_defaults
    return {name: value for name, value in zip(record._fields, record, strict=True) if value != defaults[name]}


_PLAIN_OPTIONS, _PLAIN_TRAITS = Options(), Traits()


def options_from(settings: dict[str, Any]) -> tuple[Options, Traits]:
    """Sort the settings of a handle, or of a stored spec. Those that only serve to declare it are dropped."""
    if not settings:
        return _PLAIN_OPTIONS, _PLAIN_TRAITS
    options = {name: value for name, value in settings.items() if name in Options._field_defaults}
    traits = {name: value for name, value in settings.items() if name in Traits._field_defaults}
    return Options(**options) if options else _PLAIN_OPTIONS, Traits(**traits) if traits else _PLAIN_TRAITS


def encode_spec(spec: TaskSpec) -> tuple[Any, ...]:
    """Specs are stored in plans, and in the cached results of tasks that return handles."""
    settings: dict[str, Any] = {}
    if spec.options != _PLAIN_OPTIONS:
        settings |= _without_defaults(spec.options)
    if spec.traits != _PLAIN_TRAITS:
        settings |= _without_defaults(spec.traits)
    head = spec.name, spec.ident, isinstance(spec.action, Command), spec.action[0], spec.tree, spec.fixed, spec.inputs
    outputs, variables = [tuple(one) for one in spec.outputs], [tuple(one) for one in spec.variables]
    return (*head, outputs, variables, spec.needs, spec.blobs, spec.refs, settings, spec.where)


def decode_spec(flat: tuple[Any, ...]) -> TaskSpec:
    name, ident, is_command, action, tree, fixed, inputs, outputs, variables, needs, blobs, refs, settings, where = flat
    options, traits = options_from(settings)
    return TaskSpec(
        name,
        ident,
        Command(action) if is_command else Function(action),
        tree,
        fixed,
        inputs,
        [Output(*one) for one in outputs],
        [VariableArgument(*one) for one in variables],
        needs,
        blobs,
        refs,
        options,
        traits,
        where,
    )
