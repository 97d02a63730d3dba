import copy
import io
import pickle

import pytest
import torch

from embserve import EmbeddingTables
from embserve.tables import cuda
from embserve.tables.rows import ROW_TYPES
from tests.helpers.models import T

IDS, OFFSETS = torch.tensor([1, 2, 3]), torch.tensor([0, 2, 3])
POOLED = [[50, 50], [40, 40]]


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_the_op_passes_opcheck(pooling, device):
    tables = EmbeddingTables.from_tensors([T, T], ["fp16", "int4"], pooling).to(device)
    call = [part.to(device) for part in (IDS, OFFSETS, torch.rand(3))]
    arguments = list(tables.buffers()), [2, 2], "fp16,int4", [0, 1], f"{pooling},{pooling}", *call
    report = torch.library.opcheck(torch.ops.embserve.lookup.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_compiles_and_exports_with_any_batch(device):
    tables = EmbeddingTables.from_tensors([T]).to(device)
    call = IDS.to(device), OFFSETS.to(device)
    free = {0: torch.export.Dim.AUTO}
    exported = torch.export.export(tables, call, dynamic_shapes=(free, free)).module()
    compiled = torch.compile(tables, fullgraph=True, backend="aot_eager")
    other = torch.tensor([0, 0, 1, 3], device=device), torch.tensor([0, 1, 2, 2, 4], device=device)
    for module in exported, compiled:
        assert module(*call).tolist() == POOLED
        assert module(*other)[:, 0].tolist() == [10, 10, 0, 60]


def test_survives_casts_copies_and_saving(device):
    tables = EmbeddingTables.from_tensors([T], "fp16").to(device)
    saved = io.BytesIO()
    torch.save(tables, saved)
    saved.seek(0)
    others = [EmbeddingTables.from_tensors([T * 0], "fp16").to(device) for _ in range(2)]
    others[0].load_state_dict(tables.state_dict())
    others[1].load_state_dict(copy.deepcopy(tables.state_dict()), assign=True)
    others += [copy.deepcopy(tables), torch.load(saved, weights_only=False), tables.half().double()]
    for other in others:
        assert other(IDS.to(device), OFFSETS.to(device)).tolist() == POOLED


@pytest.mark.gpu
def test_moves_to_the_gpu_and_back_inside_another_module():
    outer = torch.nn.ModuleDict({"tables": EmbeddingTables.from_tensors([T], "bf16")}).to("cuda")
    assert outer["tables"](IDS.cuda(), OFFSETS.cuda()).tolist() == POOLED
    with pytest.raises(ValueError, match="must be on cuda:0"):
        outer["tables"](IDS, OFFSETS)
    assert outer.cpu()["tables"](IDS, OFFSETS).tolist() == POOLED


def test_holds_a_copy_and_takes_strided_arguments():
    weight = T.clone()
    tables = EmbeddingTables.from_tensors([weight.t().contiguous().t()])
    weight.zero_()
    assert tables(torch.tensor([1, 9, 2, 9, 3, 9])[::2], OFFSETS).tolist() == POOLED


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([T], "int3"), "dtype 'int3' is not one of"),
        (([T], None, "max"), "pooling 'max'"),
        (([T], ["fp32", "fp32"]), "one name, or 1"),
        (([T[0]],), "float matrix"),
        (([T.long()],), "float matrix"),
        (([],), "must be features"),
        (([T], None, "sum", [1]), "one of the 1 tables"),
        (([T, T], None, ["sum", "none"]), "all features must be unpooled"),
    ],
)
def test_refuses_bad_tables(arguments, message):
    with pytest.raises(ValueError, match=message):
        EmbeddingTables.from_tensors(*arguments)


def test_refuses_bad_calls():
    tables = EmbeddingTables.from_tensors([T, T])
    with pytest.raises(TypeError, match="int32 or int64"):
        tables(IDS.float(), OFFSETS)
    with pytest.raises(ValueError, match="2 features x rows"):
        tables(IDS, OFFSETS[:2])
    with pytest.raises(ValueError, match="one for each id"):
        tables(IDS, OFFSETS, torch.ones(2))


@pytest.mark.parametrize("dtype", ["int8", "int4", "int2"])
@pytest.mark.parametrize("width", [1, 3, 17, 64])
def test_quantization_error_is_half_a_step(dtype, width):
    noise = torch.rand(width)
    spike = torch.cat([noise[:-1], torch.tensor([1e6])])
    rows = torch.stack(
        [torch.full((width,), 0.3), noise * 1e-9, spike, noise * 1e-42, noise - 1e30]
    )
    weight = torch.cat([rows, torch.randn(200, width)])
    found = EmbeddingTables.from_tensors([weight], dtype).dequantize(0)
    step = (weight.amax(1) - weight.amin(1)) / (2 ** int(dtype[3:]) - 1)
    bound = step / 2 + weight.abs().amax(1) * 1e-6 + 1e-35
    assert ((found - weight).abs().amax(1) <= bound).all()


@pytest.mark.parametrize("dtype", ROW_TYPES)
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_is_refused(dtype, value):
    weight = torch.randn(5, 9)
    weight[3, 4] = value
    with pytest.raises(ValueError, match="table 1: row 3 holds a NaN or an infinity"):
        EmbeddingTables.from_tensors([T, weight], dtype)


@pytest.mark.parametrize(("dtype", "row"), [("fp16", [0, 1e6]), ("int8", [-3e38, 3e38])])
def test_a_row_that_would_overflow_is_refused(dtype, row):
    with pytest.raises(ValueError, match=f"row 0 holds values too large for {dtype}"):
        EmbeddingTables.from_tensors([torch.tensor([row])], dtype)


def test_moving_to_a_missing_gpu_leaves_the_tables_usable():
    if cuda.why_unusable() is None:
        pytest.skip("needs a machine with no GPU")
    tables = EmbeddingTables.from_tensors([T])
    with pytest.raises((RuntimeError, AssertionError), match=r"CUDA|NVIDIA"):
        tables.to("cuda")
    assert tables(IDS, OFFSETS).tolist() == POOLED


def test_any_layout_of_ids_gives_an_ordinary_tensor_that_outlives_the_tables():
    class Tagged(torch.Tensor):
        pass

    tables = EmbeddingTables.from_tensors([torch.arange(8.0).view(4, 2)])
    ids, offsets = torch.tensor([1, 2, 3]), torch.tensor([0, 2, 3], dtype=torch.int32)
    strided, shifted = torch.tensor([1, 0, 2, 0, 3])[::2], torch.tensor([0, 1, 2, 3])[1:]
    results = [tables(own, offsets) for own in (ids, strided, shifted, ids.as_subclass(Tagged))]
    assert tables(torch.tensor([1]).expand(3), offsets).tolist() == [[4, 6], [2, 3]]
    del tables
    for result in results:
        assert result.dtype == torch.float32 and result.is_contiguous()
        assert pickle.loads(pickle.dumps(result.add_(1))).tolist() == [[7, 9], [7, 8]]
