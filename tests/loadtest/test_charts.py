import math

from loadtest import charts

LOOKUP = """\
| Shape | Batch | embserve, µs | `peer` | Absent | Lead | Eager, µs |
| --- | --- | --- | --- | --- | --- | --- |
| single | 1 | 15.1 | 1,092 |  | 6.17x | 3 |
| onehot | 256 | 564 |  |  | 1.19x | 4 |"""


def test_contenders_are_the_plain_columns_from_embserves_on():
    table = charts.Table.parse(LOOKUP)
    assert table.cases == ["single, batch 1", "onehot, batch 256"]
    assert list(table.contenders) == ["embserve, µs", "peer"]
    assert table.contenders["peer"][0] == 1092
    assert math.isnan(table.contenders["peer"][1])


def test_a_page_gets_the_charts_that_it_asks_for(tmp_path):
    servers = (
        "|  | embserve | Triton |\n| --- | --- | --- |\n| Batch 1, requests/s | 9,000 | 4,321 |"
    )
    page = tmp_path / "page.md"
    page.write_text(f"![a](charts/a.svg)\n\nText.\n\n{LOOKUP}\n\n![b](charts/b.svg)\n\n{servers}\n")
    first, second = (file.read_text() for file in charts.draw_all(page))
    assert "onehot, batch 256" in first
    assert "4,321" in second
