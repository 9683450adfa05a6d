import collections
import copy
import datetime as dt
import decimal
import fractions
import functools
import itertools
import operator
import os
import random
import re
import subprocess
import sys
import threading
import uuid
import zoneinfo
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from values.stored_values import Bag, Box, Colour, Node, Order, Point, Tag, double, round_trip, stored

from ensue.errors import Mistake, Unstorable
from ensue.values import digest_of, pack, unpack

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
texts = st.text(st.characters(exclude_categories=()), max_size=5) | st.sampled_from(["\0", "long" * 100])
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), texts, st.binary(), st.complex_numbers(), st.uuids()
)
moments = st.one_of(st.datetimes(timezones=st.none() | st.timezones()), st.dates(), st.times(), st.timedeltas())
keys = st.recursive(
    st.integers() | texts | st.floats(allow_nan=False),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner),
    max_leaves=4,
)
runs = st.one_of(
    st.lists(items, min_size=15, max_size=20)
    for items in (
        st.integers(),
        st.floats(),
        texts,
        st.tuples(scalars),
        st.fixed_dictionaries({"a": texts, "b": scalars}),
    )
)
data = st.recursive(
    st.one_of(scalars, moments, st.decimals(), st.sets(keys), runs),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=8,
)


def spelt(value):
    """An oracle for type and content that shares no code with the digest."""
    if isinstance(value, set | frozenset):
        return f"{type(value)}{sorted(map(spelt, value))}"
    if isinstance(value, list | tuple | dict):
        return f"{type(value)}({', '.join(map(spelt, value.items() if isinstance(value, dict) else value))})"
    return repr(value)


@quick
@given(data)
def test_plain_data_comes_back_exactly(value):
    assert spelt(round_trip(value)) == spelt(value)
    assert spelt(round_trip(Box(value), plain=False).content) == spelt(value)


@quick
@given(data, data)
def test_different_values_have_different_digests(one, other):
    assert digest_of(one) != digest_of(other) or spelt(one) == spelt(other)


@quick
@given(data)
def test_sharing_does_not_count(value):
    twin = unpack(stored(value))
    assert stored([value, value]) == stored([value, twin])
    assert digest_of([Box(value)] * 2) == digest_of([Box(value), Box(twin)])
    assert digest_of(Box([value, Point(value, 1)])) == digest_of(Box([value, Point(twin, 1)]))


@quick
@given(st.lists(keys, unique=True, max_size=40), st.sampled_from([set, frozenset, Bag]))
def test_sets_count_and_arrive_in_one_order(members, kind):
    one, other = kind(members), kind(members[::-1])
    assert digest_of(one) == digest_of(other)
    assert repr([*unpack(stored([one]))[0]]) == repr([*unpack(stored([other]))[0]])
    assert repr([*unpack(stored(Box(one))).content]) == repr([*unpack(stored(Box(other))).content])


def test_lookalikes_differ():
    noon = dt.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    values = [1, 1.0, True, "1", b"1", bytearray(b"1"), 1 + 0j, decimal.Decimal(1), decimal.Decimal("1.0"), None, 0.0]
    values += [-0.0, [1], (1,), {1}, frozenset({1}), [[1]], [], (), {}, set(), "", b"", {"a": 1, "b": 2}]
    values += [
        {"b": 2, "a": 1},
        collections.OrderedDict(a=1, b=2),
        ["a", "b", 1, 2],
        Point(1, 2),
        (1, 2),
        Box(1),
        Tag(1),
    ]
    values += [Path("1"), PurePosixPath("1"), PureWindowsPath("1"), Colour.RED, Colour.BLUE, "red", np.int64(1)]
    values += [np.float64(1), np.array(1), np.array([1]), np.zeros((2, 3)), np.zeros((3, 2)), np.zeros((2, 3), "i8")]
    values += [noon, noon.replace(fold=1), noon.astimezone(dt.UTC), noon.replace(tzinfo=None), noon.date()]
    values += [[1] * 20, [True] * 20, [1.0] * 20, [1] * 19 + [True], [(1,)] * 20, [[1]] * 20, [{1: 1}] * 20]
    values += [[{True: 1}] * 20, ["a\0b"] + [""] * 20, ["a", "b\0"] + [""] * 19, "x" * 300, b"x" * 300, 2**63, -(2**63)]
    values += [[{"a": 1, "b": 2}] * 20, [{"a": 1, "b": 2}] * 19 + [{"b": 1, "a": 2}], range(1, 2), ("range", 1, 2, 1)]
    assert len({*map(digest_of, values)}) == len(values)


def test_a_shared_part_of_plain_data_arrives_as_copies():
    """Else `[a, a]` and `[a, copy]`, which have one digest, would give a task that edits them different results."""
    for part in [0], [0] * 1000, np.zeros(1000):
        first, second = unpack(stored([part, part]))
        first[0] = 1
        assert second[0] == 0


def test_equal_parts_beside_objects_arrive_as_copies_too():
    for part in [0], np.zeros(1000):
        for value in [part, part, Colour.RED], Box([part, part]), Point(part, part):
            first, second, *_ = getattr(back := round_trip(value, plain=False), "content", back)
            first[0] = 1
            assert second[0] == 0
    first, second = round_trip([Box([0])] * 2, plain=False)
    assert first == second and first.content is not second.content


def node_with(**attributes):
    node = Node()
    vars(node).update(attributes)
    return node


@pytest.mark.parametrize(
    "make, parts",
    [
        (lambda one, other: node_with(a=one, b=other), lambda node: (node.a, node.b)),
        (lambda one, other: node_with(a=(one,), b=Tag(other)), lambda node: (node.a[0], node.b.text)),
        (lambda one, other: [one, node_with(a=other)], lambda pair: (pair[0], pair[1].a)),
        (lambda one, other: [node_with(a=one), node_with(a=other)], lambda pair: (pair[0].a, pair[1].a)),
    ],
)
@pytest.mark.parametrize("part", [[0], {}, np.zeros(3), Box(1), Node()], ids=lambda part: type(part).__name__)
def test_sharing_that_an_object_may_rely_on_is_kept_and_counts(make, parts, part):
    shared, apart = make(part, part), make(part, copy.deepcopy(part))
    assert digest_of(shared) != digest_of(apart)
    assert operator.is_(*parts(round_trip(shared, plain=False)))
    assert operator.is_not(*parts(round_trip(apart, plain=False)))


def test_values_with_one_digest_arrive_with_the_same_sharing():
    """Each value has the same content, and random parts of it are one object."""
    wrappers = [lambda a, b: [a, b], Point, lambda a, b: Box((a, b)), lambda a, b: node_with(a=a, b=b)]

    def build(shape, earlier):
        if not shape:
            made = [0]
        else:
            made = shape[0](build(shape[1:], earlier), build(shape[1:], earlier))
        earlier.setdefault(len(shape), []).append(made)
        return chance.choice(earlier[len(shape)])

    def leaves(value, depth):
        if not depth:
            return [value]
        parts = (value.a, value.b) if isinstance(value, Node) else getattr(value, "content", value)
        return [leaf for part in parts for leaf in leaves(part, depth - 1)]

    chance = random.Random(0)
    for shape in itertools.product(wrappers, repeat=3):
        arrivals = {}
        for _ in range(20):
            packed = pack(build(shape, {}))
            ids = [*map(id, found := leaves(unpack(b"".join(packed.chunks)), 3))]
            sharing = [ids.index(id(leaf)) for leaf in found]
            assert arrivals.setdefault(packed.digest, sharing) == sharing


def test_records_that_point_to_one_object_still_do():
    vertex = Box("a")
    vertices, edges = round_trip(([vertex], [Point(vertex, vertex)]), plain=False)
    assert vertices[0] is edges[0].x is edges[0].y


def test_sharing_of_what_cannot_change_never_counts():
    for part in "long" * 100, (1, 2), Tag((1,)), Colour.RED, fractions.Fraction(1, 3), Path("a"), np.dtype("f4"):
        assert digest_of(node_with(a=part, b=part)) == digest_of(node_with(a=part, b=unpack(stored(part))))


OBJECTS = [
    Box(Tag(Point(1, Colour.RED))),
    Order(number=1, tags={"a", "b"}),
    collections.defaultdict(list, a=[1]),
    collections.Counter("hello"),
    collections.deque([1, 2], maxlen=3),
    fractions.Fraction(1, 3),
    re.compile("a+", re.I),
    {Tag("a"), Tag("b"), Colour.RED},
    [double, len, Box, type(None), os.path, ..., NotImplemented, np.add, str.upper, list[int], int | None],
]


@pytest.mark.parametrize("value", OBJECTS, ids=lambda value: type(value).__name__)
def test_objects_are_pickled(value):
    back = round_trip(value, plain=False)
    assert (type(back), back) == (type(value), value)


def test_other_builtins_are_plain():
    value = [Path("a/b"), PureWindowsPath("c:/x"), uuid.uuid4(), range(3), slice(1, None), bytearray(b"x"), 7**9000]
    assert round_trip(value) == value


def test_local_functions_and_classes_count_by_their_content():
    def make(factor):
        class Scale:
            def apply(self, x):
                return factor * x

        return Scale(), lambda x: factor * double(x)

    assert digest_of(make(2)) == digest_of(make(2)) != digest_of(make(3))
    assert digest_of(functools.cache(make(2)[1])) != digest_of(functools.cache(make(3)[1]))
    scale, function = round_trip(make(3), plain=False)
    assert (scale.apply(2), function(2)) == (6, 12)


PROGRAM = """
import dataclasses, enum, sys
from ensue.values import digest_of, load, pack

@dataclasses.dataclass
class Local:
    words: set

Size = enum.Enum("Size", "S M")
value = [{"a", "b", "c", None, 1.5, ("d",)}, Local({"x", "y", "z"}), Size.M, lambda x: x in {"p", "q", "r"}]
if sys.argv[1] == "write":
    open("value", "wb").writelines(pack(value).chunks)
print(digest_of(value), digest_of(load("value")))
"""


def python(program, *arguments, seed="0", cwd=None):
    environment = {**os.environ, "PYTHONHASHSEED": seed}
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, env=environment, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_digest_is_the_same_in_another_process(tmp_path):
    printed = python(PROGRAM, "write", seed="1", cwd=tmp_path) + python(PROGRAM, "read", seed="2", cwd=tmp_path)
    assert len(printed.split()) == 4
    assert len(set(printed.split())) == 1


def test_plain_data_imports_nothing_slow():
    program = """
import sys
before = set(sys.modules)
from ensue.values import pack, unpack
unpack(b"".join(pack({"a": [1.5, "x" * 999, {2}]}).chunks))
print(*set(sys.modules) - before)
"""
    assert not {"numpy", "pandas", "pickle", "json", "re", "typing", "dataclasses"} & set(python(program).split())


def test_paths_and_references_are_found_at_any_depth():
    packed = pack({"a": Path("x"), "b": Box([Point(Path("y/z"), functools.partial(double, Colour.RED))])})
    assert packed.paths == ("x", "y/z")
    ours = {f"values.stored_values:{name}" for name in ("Box", "Point", "double", "Colour")}
    assert ours <= set(packed.refs)
    assert not any(ref.startswith("builtins:") for ref in packed.refs)
    assert pack(Colour).refs == ("values.stored_values:Colour",)
    assert pack(os).refs == ("os:",)


def test_a_leaf_stands_for_its_object():
    asked = []

    def leaf(item):
        asked.append(item)
        return "same" if isinstance(item, Path) or item is double else None

    assert digest_of([Box(Path("a")), 1, "x" * 999], leaf) == digest_of([Box(double), 1, "x" * 999], leaf)
    assert Box in asked
    assert not any(type(item) in (int, str, list, dict, tuple) for item in asked)
    assert digest_of(Path("a"), leaf) != digest_of("same")


def test_what_has_no_digest_is_named_with_its_place():
    with open(__file__) as file:
        for bad, name in (
            (threading.Lock(), "_thread.lock"),
            (file, "_io.TextIOWrapper"),
            ((x for x in ""), "generator"),
        ):
            with pytest.raises(Unstorable, match=re.escape(f"the {name} at value['k'][1].content[0] cannot")):
                pack({"j": 1, "k": [0, Box([bad])]})


def test_an_objects_own_refusal_passes_through():
    class Handle:
        def __reduce__(self):
            raise Mistake("not here")

    for function in digest_of, pack:
        with pytest.raises(Mistake, match="^not here$"):
            function([Box(Handle())])


def test_cycles_come_back():
    root = Node()
    Node(Node(root))
    root.peers = {root, Node(root)}
    loop = [1]
    loop.append({"loop": loop})
    assert round_trip(loop, plain=False)[1]["loop"][0] == 1
    back = unpack(stored(root))
    assert back.children[0].children[0].parent.parent is back
    assert back.peers == {back, back.children[1]}
    peers = unpack(stored(root.peers))
    assert len(peers) == 2
    assert any(getattr(node, "peers", None) is peers for node in peers)


def test_cycles_count_by_where_they_lead():
    inner, outer = [[]], [[]]
    inner[0] += [1, inner[0]]
    outer[0] += [1, outer]
    assert digest_of(inner) == digest_of(copy.deepcopy(inner)) != digest_of(outer)


def test_dense_sharing_and_cycles_take_linear_time():
    doubled = [1]
    for _ in range(200):
        doubled = [doubled, doubled]
    back = round_trip(doubled, plain=False)
    assert back[0] is back[1]
    nodes = [Node() for _ in range(40)]
    for node in nodes:
        node.children = [*nodes]
    assert len(round_trip(nodes, plain=False)) == 40


def nested(depth, wrap=lambda value: [value]):
    return functools.reduce(lambda value, _: wrap(value), range(depth), None)


def test_nesting_has_a_limit():
    assert len(round_trip(nested(10_000))) == 1
    assert type(round_trip(nested(100, Box), plain=False)) is Box
    half = nested(6_000)
    for value in nested(10_001), nested(20_000, Box), [half, functools.reduce(lambda v, _: [v], range(6_000), half)]:
        with pytest.raises(Unstorable, match="nested more than 10,000 levels"):
            pack(value)


def test_fitted_models_have_a_stable_digest():
    from sklearn import ensemble, linear_model, neighbors, pipeline, preprocessing

    x = np.random.default_rng(0).random((40, 3))
    y = np.where(x[:, 0] > 0.5, "yes", "no").astype(object)
    models = [ensemble.RandomForestClassifier(3, random_state=0), neighbors.KNeighborsClassifier()]
    models += [ensemble.HistGradientBoostingClassifier(max_iter=2, random_state=0)]
    models += [pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())]
    for model in models:
        one, other, different = (copy.deepcopy(model).fit(data, y) for data in (x, x, x[::-1]))
        assert digest_of(one) == digest_of(other) != digest_of(different)
        assert (round_trip(one, plain=False).predict(x) == one.predict(x)).all()


def test_torch_tensors_have_a_stable_digest():
    torch = pytest.importorskip("torch")

    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).to(torch.bfloat16)

    for part in lambda m: m, lambda m: m.state_dict(), lambda m: [m[0].weight.T, torch.empty(0)]:
        assert digest_of(part(model(0))) == digest_of(part(model(0))) != digest_of(part(model(1)))
        round_trip(part(model(0)), plain=False)
    assert torch.equal(round_trip(model(0), plain=False)[0].weight, model(0)[0].weight)
