"""The stock Triton and KServe clients."""

import asyncio

import kserve
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.helpers.reference import assert_close
from tests.helpers.tools import ROOT

MODELS = ["dlrm", "ebc", "ebc_weighted", "custom_pt2"]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def triton_inputs(arrays, binary):
    return [
        triton.InferInput(
            name, list(array.shape), np_to_triton_dtype(array.dtype)
        ).set_data_from_numpy(array, binary_data=index % 2 == 0 if binary == "mixed" else binary)
        for index, (name, array) in enumerate(arrays.items())
    ]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("binary", [False, True, "mixed"])
def test_triton_client_gets_every_case(client, cases, model, binary):
    for inputs, expected in cases(model):
        result = client.infer(model, triton_inputs(inputs, binary))
        for name, values in expected.items():
            assert_close(result.as_numpy(name).copy(), values)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("binary", [False, True])
def test_kserve_client_gets_every_case(server, cases, model, binary):
    async def check():
        client, url = (
            kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")),
            f"http://{server.address}",
        )
        assert await client.is_server_live(url)
        assert await client.is_server_ready(url)
        assert await client.is_model_ready(url, model)
        for inputs, expected in cases(model):
            tensors = [
                kserve.InferInput(n, list(a.shape), np_to_triton_dtype(a.dtype))
                for n, a in inputs.items()
            ]
            for tensor, array in zip(tensors, inputs.values(), strict=True):
                tensor.set_data_from_numpy(array, binary_data=binary)
            reply = await client.infer(url, kserve.InferRequest(model, tensors), model_name=model)
            for name, values in expected.items():
                assert_close(reply.get_output_by_name(name).as_numpy().copy(), values)
        await client.close()

    asyncio.run(check())


def test_health_metadata_config_and_index(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("dlrm", "1")
    assert not client.is_model_ready("dlrm", "2")
    assert not client.is_model_ready("absent")
    assert {"binary_tensor_data", "statistics"} <= set(client.get_server_metadata()["extensions"])
    metadata, config = client.get_model_metadata("dlrm"), client.get_model_config("dlrm")
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"][0] == {"name": "dense", "datatype": "FP32", "shape": [-1, 5]}
    assert [(out["name"], out["shape"]) for out in metadata["outputs"]] == [
        ("probability", [-1, 1]),
        ("logit", [-1, 1]),
    ]
    assert config["max_batch_size"] == 0
    assert [entry["name"] for entry in config["input"]] == [
        entry["name"] for entry in metadata["inputs"]
    ]
    assert {
        "name": "dlrm",
        "version": "1",
        "state": "READY",
        "reason": "",
    } in client.get_model_repository_index()


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression_versions_ids_and_chosen_outputs(client, cases, algorithm):
    inputs, expected = cases("dlrm")[1]
    result = client.infer(
        "dlrm",
        triton_inputs(inputs, True),
        model_version="1",
        outputs=[triton.InferRequestedOutput("logit", binary_data=False)],
        request_id='né"\n',
        timeout=30_000_000,
        priority=1,
        request_compression_algorithm=algorithm,
        response_compression_algorithm=algorithm,
    )
    assert result.get_response()["id"] == 'né"\n'
    assert result.as_numpy("probability") is None
    assert_close(result.as_numpy("logit"), expected["logit"])


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("binary", [False, True])
def test_any_float_and_integer_type(client, dtype, binary):
    arrays = {"f": np.array([[1, 2]], np.uint8), "f.weights": np.array([[0.5, 100]], dtype)}
    assert client.infer("weighted", triton_inputs(arrays, binary)).as_numpy("f").tolist() == [
        [3010, 3010]
    ]


def test_errors_reach_the_caller_whole(client):
    with pytest.raises(InferenceServerException, match="feature 'f', row 0: id 4 is out of range"):
        client.infer("sum", triton_inputs({"f": np.array([4])}, True))
    with pytest.raises(InferenceServerException, match="is BYTES: send it as INT64"):
        client.infer("sum", triton_inputs({"f": np.array(["a"], object)}, True))
    with pytest.raises(InferenceServerException, match="did you mean 'dlrm'"):
        client.get_model_metadata("dlmr")


def test_statistics_count_rows_and_batches(client):
    (before,) = client.get_inference_statistics("mean")["model_stats"]
    client.infer("mean", triton_inputs({"f": np.array([1, 2, 3])}, True))
    (after,) = (s for s in client.get_inference_statistics()["model_stats"] if s["name"] == "mean")
    assert after["inference_count"] - before["inference_count"] == 3
    assert after["execution_count"] - before["execution_count"] == 1
    for stage in "success", "queue", "compute_input", "compute_infer", "compute_output":
        assert (
            after["inference_stats"][stage]["count"]
            == before["inference_stats"][stage]["count"] + 1
        )
        assert after["inference_stats"][stage]["ns"] > before["inference_stats"][stage]["ns"]


def test_the_documented_example_runs(server, capsys):
    example = (
        (ROOT / "docs" / "http-api.md").read_text().partition("```python")[2].partition("```")[0]
    )
    exec(example.replace("127.0.0.1:8000", server.address), {})
    assert capsys.readouterr().out.count("[0.") == 3
