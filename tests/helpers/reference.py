"""A slow and plain lookup in float64, to check the kernels against."""

import torch


def reference_lookup(tables, poolings, ids, offsets, weights=None):
    """Returns the expected result of a lookup. `tables` has one matrix for each feature."""
    batch = (len(offsets) - 1) // len(tables)
    ids, offsets = ids.cpu().long(), offsets.cpu().long()
    weights = torch.ones(len(ids)) if weights is None else weights.cpu()
    results = []
    for index, (table, pooling) in enumerate(zip(tables, poolings, strict=True)):
        bounds = offsets[index * batch : (index + 1) * batch + 1]
        own = slice(int(bounds[0]), int(bounds[-1]))
        rows = table.cpu()[ids[own]].double() * weights[own, None].double()
        if pooling == "none":
            results.append(rows)
            continue
        lengths = bounds.diff()
        sums = torch.zeros(batch, table.shape[1], dtype=torch.float64)
        sums.index_add_(0, torch.arange(batch).repeat_interleave(lengths), rows)
        results.append(sums / lengths.clamp(min=1)[:, None] if pooling == "mean" else sums)
    return torch.cat(results, dim=0 if poolings[0] == "none" else 1)


def random_bags(rng, row_counts, batch, longest):
    """Returns random ids in feature-major order, and their offsets. Some bags are empty."""
    lengths = [[rng.randint(0, longest) for _ in range(batch)] for _ in row_counts]
    ids = [
        rng.randrange(rows)
        for rows, own in zip(row_counts, lengths, strict=True)
        for _ in range(sum(own))
    ]
    offsets = torch.tensor([0, *(length for own in lengths for length in own)]).cumsum(0)
    return torch.tensor(ids, dtype=torch.int64), offsets


def assert_close(found, expected, tolerance=1e-5):
    """Scales the tolerance by the largest expected magnitude, if that magnitude is over 1."""
    expected = torch.as_tensor(expected, dtype=torch.float64).cpu()
    scale = max(1.0, float(expected.abs().max())) if expected.numel() else 1.0
    found = torch.as_tensor(found).cpu().double()
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale)
