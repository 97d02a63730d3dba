"""The native reader against Python's `json`."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from embserve import RequestError, _native
from tests.helpers.models import bare_tables, engine_of

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)
ENGINE = engine_of(bare_tables({"t": torch.ones(1, 1)}, {"f": ("t", "sum", {"weighted": True})}))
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
    ).encode()
    with _native.ContextGuard(STORES, ENGINE.stats, b"") as guard:
        call, queue = ENGINE.decode(guard, text, len(text)), ENGINE.new_queue()
        queue.push(call, 0)
        ENGINE.run(queue.take(False))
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
