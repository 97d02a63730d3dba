import random

import pytest
import torch

import embserve

ROWS = 997


def test_hexadecimal_text_gets_the_row_that_python_gives_it(tmp_path):
    table = torch.nn.Embedding.from_pretrained(torch.arange(float(ROWS))[:, None])
    spec = {"features": [{"name": "input", "modulus": ROWS, "parse": "HEX"}]}
    model = embserve.load(embserve.save(table, tmp_path, torch.arange(3), spec=spec))
    chance = random.Random(0)
    forms = "{:x}", "{:08X}", "{:#x}", "{:040x}"
    texts = ["", *(form.format(chance.getrandbits(n)) for n in range(1, 200) for form in forms)]
    rows = model.infer({"input": texts})["output_0"].flatten().tolist()
    assert rows == [int(text or "0", 16) % ROWS for text in texts]
    for wrong in "0x", "-1f", "12 ", "fg":
        with pytest.raises(embserve.RequestError, match="takes hexadecimal numbers"):
            model.infer({"input": [wrong]})
    with pytest.raises(embserve.ModelError, match="parse needs one of: modulus"):
        embserve.save(
            table, tmp_path, torch.arange(3), spec={"features": [{"name": "input", "parse": "hex"}]}
        )
