"""Makes cases by running the original model on its example, and on variations of the example."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch

from embserve.convert.expected_outputs import TOLERANCE, Case
from embserve.convert.export.bags import to_divider, to_lengths
from embserve.convert.export.cut import Cut
from embserve.convert.export.lengths import Call, answers, resized
from embserve.convert.export.ties import unsettled
from embserve.errors import ModelError
from embserve.model.graph import Ref
from embserve.model.manifest import Input, Manifest

# Maps each input's name to a list with one tensor for each row.
Batch = dict[str, list[torch.Tensor]]

# Even a tiny difference of two probabilities carries the rounding error of those probabilities.
_LEAST_SCALE = 2.5e-3
_BATCH_SIZES = (2, 7, 33)
_MIXES_ROWS = "the model mixes the rows of a batch, or uses their number"
_NOT_EXPORTED = "the model does something that its exported graph doesn't"


class Original:
    def __init__(self, cut: Cut, call: Call, masked: Collection[str]) -> None:
        """`masked` names the outputs that the server allows to be -inf."""
        self._cut, self._call, self._masked = cut, call, masked
        self._random = torch.Generator().manual_seed(0)
        self._tolerance = cut.tolerance
        self._least_scale = 1.0 if self._tolerance > TOLERANCE else _LEAST_SCALE
        self._example = self._example_rows()

    def cases(self, manifest: Manifest) -> list[Case]:
        """Returns a case for each batch that the original accepts, and for some rows alone."""
        cases = list(self._cases("the example batch", self._example, manifest, made_up=False))
        if not cases:
            raise ModelError(
                "the model gives a NaN or an infinity for every row of its example: check the "
                "weights, that no mask covers a whole row ahead of a softmax, and that masked "
                "scores are -inf and not +inf"
            )
        for name, batch in self._varied(manifest):
            cases += self._cases(name, batch, manifest, made_up=True)
        return cases

    def _varied(self, manifest: Manifest) -> Iterator[tuple[str, Batch]]:
        for rows in _BATCH_SIZES:
            order = torch.randint(self._cut.rows, (rows,), generator=self._random).tolist()
            batch = pick(self._example, order)
            yield f"a batch of {rows}", batch
            yield f"a random batch of {rows}", self._randomized(batch, manifest)
        batch = self._randomized(pick(batch, range(9)), manifest)
        yield "a batch with short and empty histories", self._shortened(batch, manifest)
        if any(isinstance(size, str) for spec in manifest.inputs for size in spec.shape or ()):
            yield "a batch of short sequences", self._resized(batch, manifest, lambda _: 1)
            yield "a batch of sequences of two", self._resized(batch, manifest, lambda _: 2)
            yield "a batch of long sequences", self._resized(batch, manifest, lambda n: n + 1)

    def _randomized(self, batch: Batch, manifest: Manifest) -> Batch:
        """Randomizes the values, because an example of zeros or equal rows would prove little."""

        def vary(name: str, row: torch.Tensor) -> torch.Tensor:
            noise = torch.rand(row.shape, generator=self._random)
            if count := manifest.id_count(name):
                return torch.randint(count, row.shape, generator=self._random).to(row.dtype)
            if row.is_floating_point() and name not in self._cut.behind_ids:
                return (row + noise).to(row.dtype)
            # The value may be an id, a length or a mask, and 1 is most likely to be valid for all.
            return torch.where(noise < 0.5, row, torch.ones_like(row))

        return {name: [vary(name, row) for row in rows] for name, rows in batch.items()}

    def _shortened(self, batch: Batch, manifest: Manifest) -> Batch:
        """Keeps i ids in row i of each bag and each sequence. Sequences are padded with id 0."""
        shortened = dict(batch)
        for spec in manifest.inputs:
            if spec.kind == "bag":
                fewest, _ = spec.ids_per_row or (0, 0)
                for name in {spec.name, f"{spec.name}.weights"} & batch.keys():
                    shortened[name] = [row[: max(i, fewest)] for i, row in enumerate(batch[name])]
            elif len(spec.shape or ()) == 1 and not batch[spec.name][0].is_floating_point():
                rows = enumerate(batch[spec.name])
                shortened[spec.name] = [row * (torch.arange(len(row)) < i) for i, row in rows]
        return shortened

    def _resized(self, batch: Batch, manifest: Manifest, size: Callable[[int], int]) -> Batch:
        def resize(row: torch.Tensor, spec: Input) -> torch.Tensor:
            for axis, described in enumerate(spec.shape or ()):
                if isinstance(described, str):
                    surplus = 0 if axis else spec.longer_by
                    row = resized(row, axis, size(row.shape[axis] - surplus) + surplus)
            return row

        return batch | {s.name: [resize(row, s) for row in batch[s.name]] for s in manifest.inputs}

    def _cases(self, name: str, batch: Batch, manifest: Manifest, made_up: bool) -> Iterator[Case]:
        inputs, count = self._inputs(batch), len(next(iter(batch.values())))
        if (results := answers(self._call, list(inputs.values()))) is None:
            return
        if any(result.numel() % count for result in self._cut.served(results)):
            raise ModelError(f"in {name}, an output doesn't have one entry for each row")
        results = [result.reshape(count, -1) for result in self._cut.served(results)]
        outputs = dict(zip((output.name for output in manifest.outputs), results, strict=True))
        # The server refuses a row with a NaN, as from a history of only padding, so it is skipped.
        valid = [
            t.isfinite() | (t.eq(-torch.inf) & (n in self._masked)) for n, t in outputs.items()
        ]
        finite = torch.stack([own.all(1) for own in valid]).all(0)
        ties = cache(partial(self._near_ties, inputs))
        rows = finite.nonzero().flatten().tolist()
        if not rows:
            return

        def case(title: str, chosen: list[int], advice: str) -> Case:
            expected = {output: result[chosen] for output, result in outputs.items()}
            request = self._request(pick(batch, chosen), manifest)
            return Case(
                title,
                request,
                expected,
                advice,
                self._tolerance,
                self._least_scale,
                made_up,
                unsettled=lambda: [marks[chosen] for marks in ties()],
            )

        yield case(name, rows, _MIXES_ROWS if self._mixes_rows else _NOT_EXPORTED)
        for row in {rows[0], rows[-1]}:
            yield case(f"row {row} of {name}, alone", [row], _MIXES_ROWS)

    def _near_ties(self, inputs: dict[Ref, Any]) -> list[torch.Tensor]:
        return unsettled(self._cut.program, inputs, self._tolerance)

    @cached_property
    def _mixes_rows(self) -> bool:
        """Whether the original's answer to the example's first row depends on the other rows."""
        batches = self._example, pick(self._example, [0, 0])
        whole, twice = (answers(self._call, list(self._inputs(b).values())) for b in batches)
        pairs = zip(*map(self._cut.served, (whole or [], twice or [])), strict=False)
        margin = 10 * self._tolerance
        for among_others, alone in pairs:
            count = min(alone.numel() // 2, among_others.numel())
            first, second = (own.flatten()[:count].double() for own in (among_others, alone))
            if not torch.allclose(first, second, margin, margin, equal_nan=True):
                return True
        return False

    def _example_rows(self) -> Batch:
        cut = self._cut
        given = {ref: t.detach().cpu() for ref, t in cut.example.items() if torch.is_tensor(t)}
        batch = {ref.name: list(given[ref]) for ref in cut.tensors}
        for jagged in cut.jagged:
            lengths = to_lengths(given[jagged.divider], jagged.form, len(given[jagged.values]))
            for ref, suffix in (jagged.values, ""), (jagged.weights, ".weights"):
                bags = given[ref][: lengths.sum()].split(lengths.tolist()) if ref else ()
                for index, name in enumerate(cut.bag_names[jagged.values] if ref else ()):
                    batch[name + suffix] = list(bags[index * cut.rows :][: cut.rows])
        return batch

    def _inputs(self, batch: Batch) -> dict[Ref, Any]:
        """Returns the original model's flattened arguments for the batch."""
        cut = self._cut
        given = {ref: torch.stack(batch[ref.name]) for ref in cut.tensors}
        for jagged in cut.jagged:
            names = cut.bag_names[jagged.values]
            bags = [bag for name in names for bag in batch[name]]
            given[jagged.values] = torch.cat(bags)
            given[jagged.divider] = to_divider(torch.tensor([len(b) for b in bags]), jagged.form)
            if jagged.weights:
                given[jagged.weights] = torch.cat([w for n in names for w in batch[f"{n}.weights"]])
        return {
            ref: given[ref].to(own) if ref in given else own for ref, own in cut.example.items()
        }

    def _request(self, batch: Batch, manifest: Manifest) -> dict[str, torch.Tensor]:
        request = {}
        for spec in manifest.inputs:
            rows = batch[spec.name]
            request[spec.name] = torch.cat(rows) if spec.kind == "bag" else torch.stack(rows)
            if spec.kind == "bag":
                request[f"{spec.name}.lengths"] = torch.tensor([len(row) for row in rows])
            if spec.weighted:
                request[f"{spec.name}.weights"] = torch.cat(batch[f"{spec.name}.weights"]).float()
        return request


def pick(batch: Batch, rows: Sequence[int]) -> Batch:
    return {name: [own[row] for row in rows] for name, own in batch.items()}
