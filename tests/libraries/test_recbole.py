"""Each RecBole model does what the manual's table says. `make libraries-table` updates it."""

import pytest

from tests.libraries import table

pytestmark = pytest.mark.slow

LIBRARY = "RecBole"
LISTED = table.listed(LIBRARY)


def test_the_table_lists_every_model():
    assert set(LISTED) == set(table.builders(LIBRARY))


@pytest.mark.parametrize("name", LISTED)
def test_a_model_imports_and_answers_as_listed(name):
    assert table.found(LIBRARY, name) == LISTED[name]
