import random
import threading

import pytest
import torch
from torch.nn.functional import embedding_bag

from embserve import EmbeddingTables
from embserve.tables.rows import ROW_TYPES
from tests.helpers.models import T
from tests.helpers.reference import assert_close, random_bags, reference_lookup

WIDTHS = [1, 2, 3, 4, 7, 8, 12, 16, 17, 24, 32, 33, 64, 96, 128, 130, 256, 300]


def tensors(device, *lists):
    return [torch.tensor(values, dtype=torch.int64, device=device) for values in lists]


def check(tables, features, poolings, device, *call):
    seen = [tables.dequantize(table) for table in features]
    found = tables(*(None if part is None else part.to(device) for part in call))
    assert found.dtype == torch.float32
    assert_close(found, reference_lookup(seen, poolings, *call))


@pytest.mark.parametrize("seed", range(40))
def test_mixed_features_match_float64(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    weights = [
        torch.randn(rng.randint(1, 60), rng.choice(WIDTHS)) for _ in range(rng.randint(1, 7))
    ]
    features = [rng.randrange(len(weights)) for _ in range(rng.randint(1, 9))]
    poolings = [rng.choice(["sum", "mean"]) for _ in features]
    dtypes = [rng.choice(ROW_TYPES) for _ in weights] if seed % 2 else ROW_TYPES[seed // 2 % 6]
    tables = EmbeddingTables.from_tensors(weights, dtypes, poolings, features).to(device)
    batch, longest = rng.choice([1, 2, 9, 70]), rng.choice([1, 5, 50])
    ids, offsets = random_bags(rng, [len(weights[table]) for table in features], batch, longest)
    ids, offsets = (part.to(rng.choice([torch.int32, torch.int64])) for part in (ids, offsets))
    check(
        tables, features, poolings, device, ids, offsets, rng.choice([None, torch.randn(len(ids))])
    )


@pytest.mark.parametrize("dtype", ROW_TYPES)
@pytest.mark.parametrize("width", [3, 16, 64, 300])
def test_unpooled_gives_a_row_for_each_id(dtype, width, device):
    weights = [torch.randn(9, width), torch.randn(40, width)]
    tables = EmbeddingTables.from_tensors(weights, dtype, "none").to(device)
    ids, offsets = random_bags(random.Random(width), [9, 40], batch=6, longest=40)
    check(tables, [0, 1], ["none"] * 2, device, ids, offsets, torch.randn(len(ids)))


@pytest.mark.parametrize("dtype", ROW_TYPES)
def test_long_bags_among_short_ones(dtype, device):
    weights = [torch.randn(100, width) for width in (5, 64, 520)]
    tables = EmbeddingTables.from_tensors(weights, dtype, "mean").to(device)
    offsets = torch.tensor([0] + [1, 0, 3001, 2, 17, 1, 500, 1] * 3).cumsum(0)
    check(tables, [0, 1, 2], ["mean"] * 3, device, torch.randint(100, (int(offsets[-1]),)), offsets)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_matches_embedding_bag(mode, device):
    weight = torch.randn(500, 48)
    ids, offsets = random_bags(random.Random(1), [500], batch=300, longest=12)
    factors = torch.randn(len(ids)) if mode == "sum" else None
    expected = embedding_bag(
        ids, weight, offsets, mode=mode, per_sample_weights=factors, include_last_offset=True
    )
    tables = EmbeddingTables.from_tensors([weight.to(device)], pooling=mode)
    call = [part.to(device) for part in (ids, offsets, factors) if part is not None]
    assert_close(tables(*call), expected)


@pytest.mark.parametrize("width", [1024, 1028, 2048])
def test_wide_rows_in_a_large_batch(width, device):
    weights = [torch.randn(50, width) for _ in range(3)]
    tables = EmbeddingTables.from_tensors(weights, ["fp32", "fp16", "int4"]).to(device)
    check(tables, [0, 1, 2], ["sum"] * 3, device, *random_bags(random.Random(0), [50] * 3, 4096, 2))


def test_threads_give_the_same_bits():
    tables = EmbeddingTables.from_tensors([torch.randn(1000, 64) for _ in range(5)])
    call = random_bags(random.Random(0), [1000] * 5, batch=700, longest=30)
    results, before = [], torch.get_num_threads()
    try:
        for threads in 1, 3, 8:
            torch.set_num_threads(threads)
            results.append(tables(*call))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


def test_empty_bags_and_batches(device):
    tables = EmbeddingTables.from_tensors([T], pooling="mean").to(device)
    assert tables(*tensors(device, [1, 3], [0, 0, 2, 2]))[:, 0].tolist() == [0, 30, 0]
    assert tables(*tensors(device, [], [0, 0])).tolist() == [[0, 0]]
    assert tables(*tensors(device, [], [0])).shape == (0, 2)


@pytest.mark.parametrize("bad", [4, -1, -2, 2**32 + 1, 2**63 - 1, -(2**63)])
def test_a_bad_id_raises_and_poisons_nothing(bad, device):
    tables = EmbeddingTables.from_tensors([T, T]).to(device)
    with pytest.raises(IndexError, match=rf"feature 1, row 1: id {bad} .* 0 to 3"):
        tables(*tensors(device, [0, 0, 1, 2, bad], [0, 1, 2, 3, 5]))
    assert tables(*tensors(device, [1, 3], [0, 1, 2])).tolist() == [[20, 20, 40, 40]]


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [([], [0, 2, 0]), ([1], [0, 2, 1]), ([1, 2, 3], [0, 1]), ([1], [1, 1]), ([1], [0, -5, 1]),
     ([1], [0, 2**62, 1]), ([1], [0, -(2**63), 1]), ([1], [0])],
)  # fmt: skip
@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_bad_offsets_raise(ids, offsets, pooling, device):
    with pytest.raises(ValueError, match="offsets"):
        EmbeddingTables.from_tensors([T], pooling=pooling).to(device)(
            *tensors(device, ids, offsets)
        )


def test_each_shared_table_keeps_its_own_bounds(device):
    tables = EmbeddingTables.from_tensors([T, torch.ones(100, 1)], feature_tables=[1, 0, 1]).to(
        device
    )
    last = [99, 3, 99]
    assert tables(*tensors(device, last, [0, 1, 2, 3])).tolist() == [[1, 40, 40, 1]]
    for feature in range(3):
        one_more = [id_ + (index == feature) for index, id_ in enumerate(last)]
        with pytest.raises(IndexError, match=f"feature {feature}"):
            tables(*tensors(device, one_more, [0, 1, 2, 3]))


def test_status_tells_of_its_own_call(device):
    tables = EmbeddingTables.from_tensors([T]).to(device)
    status = torch.full((1,), 7, dtype=torch.int32, device=device)
    assert tables(*tensors(device, [9], [0, 1]), status=status).isnan().all()
    assert status.item() == 1
    tables(*tensors(device, [1], [0, 5]), status=status)
    assert status.item() == 2
    assert tables(*tensors(device, [1], [0, 1]), status=status).tolist() == [[20, 20]]
    assert status.item() == 0


def test_concurrent_calls_keep_their_faults_apart(device):
    tables = EmbeddingTables.from_tensors([T]).to(device)
    outcomes = [[] for _ in range(8)]

    def call(index):
        arguments = tensors(device, [4 if index % 2 else 1] * 500, list(range(501)))
        for _ in range(100):
            try:
                outcomes[index].append(float(tables(*arguments).mean()))
            except IndexError:
                outcomes[index].append("refused")

    threads = [threading.Thread(target=call, args=(index,)) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [[20.0] * 100, ["refused"] * 100] * 4


@pytest.mark.gpu
def test_replays_in_a_cuda_graph_with_a_status_of_its_own():
    tables = EmbeddingTables.from_tensors([T]).cuda()
    ids, offsets = tensors("cuda", [0, 1, 2, 99], [0, 1, 3])  # The last id is spare room.
    status = torch.zeros(1, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pooled, unwatched = tables(ids, offsets, status=status), tables(ids, offsets)
    for first, fault, expected in (3, 0, 40.0), (4, 1, torch.nan), (1, 0, 20.0):
        ids[0] = first
        graph.replay()
        assert status.item() == fault
        for result in pooled, unwatched:
            torch.testing.assert_close(
                result[:, 0].cpu(), torch.tensor([expected, 50]), equal_nan=True
            )


@pytest.mark.gpu
def test_runs_on_the_current_stream():
    tables = EmbeddingTables.from_tensors([T]).cuda()
    ids, offsets = tensors("cuda", [0], [0, 1])
    status = torch.zeros(1, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # Any other stream would get to the ids first.
        ids.fill_(2)
        assert tables(ids, offsets, status=status).tolist() == [[30, 30]]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_reaches_a_row_past_four_gibibytes_on_the_gpu(dtype):
    from embserve.tables.memory import build_tables
    from embserve.tables.rows import Table

    (marked,) = build_tables([torch.arange(256.0)[None]], [dtype])
    rows = 2**32 // marked.data.numel() + 1000
    data = torch.zeros(rows, marked.data.numel(), dtype=torch.uint8, device="cuda")
    data[-1] = marked.data[0]
    tables = EmbeddingTables([Table(data, 256, dtype)], [0], ["sum"])
    ids, offsets = (part.int() for part in tensors("cuda", [rows - 1], [0, 1]))
    assert_close(tables(ids, offsets), torch.arange(256.0)[None])
