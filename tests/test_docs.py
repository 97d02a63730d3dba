import re

from tests.helpers.tools import ROOT


def test_the_python_examples_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)
    names = {}
    for block in blocks:
        if "embserve.save" not in block:  # It needs the reader's own module.
            exec(block, names)
    assert names["pooled"].shape == (2, 96)
    assert names["model"].quality.compute()["count"] == 4
