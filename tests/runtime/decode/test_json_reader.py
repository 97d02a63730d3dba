"""Compares the native JSON reader with Python's `json`."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from embserve import RequestError, _native
from embserve.model.preprocessing import Modulus
from tests.helpers.models import bare_tables, engine_of

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)
ENGINE = engine_of(bare_tables({"t": torch.ones(1, 1)}, {"f": ("t", "sum", {"weighted": True})}))
PRIME = 65_521
REMAINDERS = engine_of(
    bare_tables(
        {"t": torch.arange(float(PRIME))[:, None]},
        {"f": ("t", "sum", {"raw": Modulus(size=PRIME)})},
    )
)
STORES = _native.Stores(0, 1, 1, 0, 1, False)

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=4)
    ),
    max_leaves=12,
)
NUMBERS = st.from_regex(
    r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,24})?([eE][+-]?[0-9]{1,3})?", fullmatch=True
)


def answer(id_="0", weight="1", more=""):
    text = (
        f'{{{more}"inputs":[{{"name":"f","datatype":"INT64","shape":[1],"data":[{id_}]}},'
        f'{{"name":"f.weights","datatype":"FP32","shape":[1],"data":[{weight}]}}]}}'
    )
    return reply_to(text, ENGINE)


def reply_to(text, engine):
    body = text.encode()
    with _native.ContextGuard(STORES, engine.stats, b"") as guard:
        call, queue = engine.decoder.decode(guard, body, len(body)), engine.executor.new_queue()
        queue.push(call, 0)
        engine.executor.run(queue.take())
        return json.loads(call.reply()[0])


@seeded
@given(st.text(), VALUES, st.booleans(), st.sampled_from([None, 1]))
def test_strings_come_back_and_any_value_is_skipped(id_, value, ascii_only, indent):
    more = json.dumps({"other": value, "id": id_}, ensure_ascii=ascii_only, indent=indent)
    assert answer(more=more[1:-1] + ",")["id"] == id_


@seeded
@given(
    st.lists(
        st.sampled_from(
            [*'[]{}",:-+.eE019\\u \n\tax/\x01', "null", "true", "NaN", "Infinity", '"a"', "d83d"]
        ),
        max_size=7,
    )
)
def test_accepts_exactly_what_python_does(tokens):
    more = f'"other":[{"".join(tokens)}],'
    try:
        json.loads(f'{{{more}"inputs":0}}')
    except ValueError:
        with pytest.raises(RequestError, match="not valid JSON"):
            answer(more=more)
    else:
        assert answer(more=more)["outputs"]


@seeded
@given(NUMBERS | st.floats(width=32, allow_nan=False).map(json.dumps))
def test_floats_read_as_python_reads_them(token):
    with np.errstate(over="ignore"):
        expected = np.float32(float(token))
    if math.isinf(expected):
        with pytest.raises(RequestError, match="not finite"):
            answer(weight=token)
    else:
        assert np.float32(answer(weight=token)["outputs"][0]["data"][0]) == expected


@seeded
@given(st.integers(-(2**65), 2**65).filter(bool) | st.integers(2**63 - 2, 2**63 + 2))
def test_integers_are_exact(value):
    with pytest.raises(
        RequestError, match=f"id {value} " if -(2**63) <= value < 2**63 else "fits in INT64"
    ):
        answer(id_=str(value))


SPELLINGS = st.one_of(
    st.integers(0, 19).flatmap(lambda digits: st.integers(0, 10**digits)).map(str),
    st.integers(2**31 - 2, 2**31 + 1).map(str),
    st.sampled_from(["0", "-7", "7.0", "12345678e1", "07", "012345678", "", "1 2", "9é"]),
)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(["", " ", "\n "]), SPELLINGS), min_size=1, max_size=12),
    st.sampled_from([32, 64]),
)
def test_a_run_of_ids_reads_as_python_reads_it(spaced, bits):
    data = f"[0,{','.join(space + token for space, token in spaced)}]"
    tensor = f'"datatype":"INT{bits}","shape":[{len(spaced) + 1}],"data":{data}'
    text = f'{{"inputs":[{{"name":"f",{tensor}}}],"id":"{"x" * 20}"}}'
    try:
        ids = [int(value) for value in json.loads(data)]
    except ValueError:
        ids = None
    if ids is None or max(ids) >= 2 ** (bits - 1):
        with pytest.raises(RequestError, match=r"not valid JSON|fits in INT"):
            reply_to(text, REMAINDERS)
    else:
        (output,) = reply_to(text, REMAINDERS)["outputs"]
        assert output["data"] == [id_ % PRIME for id_ in ids]
