"""Compares a whole `:recommend` request with the usual two-service stack, each on the same core.

Run it with `python -m loadtest.recommend`.
"""

import json
import sys
import tempfile
from bisect import bisect_left
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import torch

from loadtest.harness import wrk
from loadtest.harness.timing import describe_cpu, interleaved, print_header, print_row
from loadtest.peers import searchers
from loadtest.peers.export import to_onnx
from loadtest.peers.launch import VARIABLES
from loadtest.retrieval import LEAST_RECALL, command
from loadtest.workloads.shop import HISTORY, RETRIEVE, TOP_K, Shop, Visit

ROUTE = "/v1/models/home:recommend"
ROUNDS, SECONDS, VISITS, CHECKED = 5, 3, 20_000, 200
LISTS = 1024, 2048


def for_embserve(visit: Visit) -> wrk.Request:
    history = [f"m{item}" for item in visit.history]
    body = {
        "context": {"user": f"u{visit.user}", "history": history},
        "filter": {"in_stock": True, "year": {"$gte": visit.least_year}},
        "exclude": history,
        "top_k": TOP_K,
        "fields": ["title"],
    }
    return {}, json.dumps(body).encode()


def for_the_stack(visit: Visit) -> wrk.Request:
    body = {"user": f"u{visit.user}", "history": [f"m{item}" for item in visit.history]}
    return {}, json.dumps(
        body | {"in_stock": True, "least_year": visit.least_year, "top_k": TOP_K}
    ).encode()


def write_stack(
    shop: Shop, folder: Path, lists: int, visits: list[Visit], truth: list[np.ndarray]
) -> int:
    """Returns the fewest lists that Faiss must probe for a recall of 0.95, which it then uses."""
    folder.mkdir()
    index = searchers.faiss_index(shop.vectors, lists)
    asked = [(shop.tower(**own.tensors).numpy(), shop.allowed(own)) for own in visits]

    def reaches(probes: int) -> bool:
        found = (
            searchers.with_faiss(index, own, RETRIEVE, probes).search(query) for query, own in asked
        )
        return (
            np.mean([np.isin(*pair).mean() for pair in zip(truth, found, strict=True)])
            >= LEAST_RECALL
        )

    probes = 1 + bisect_left(range(1, lists // 2), True, key=reaches)
    faiss.write_index(index, str(folder / "ivf"))
    np.savez(folder / "catalog.npz", users=shop.users, **shop.columns)
    (folder / "settings.json").write_text(
        json.dumps({"probes": probes, "retrieve": RETRIEVE, "history": HISTORY})
    )
    context, items = visits[0].tensors, shop.item_tensors(np.arange(RETRIEVE))
    to_onnx(shop.tower, folder / "user.onnx", context, fixed=context)
    to_onnx(shop.ranker, folder / "ranker.onnx", context | items, fixed=context)
    return probes


def agreement(
    shop: Shop, ask: Callable[[Visit], dict], visits: list[Visit], truth: list[np.ndarray]
) -> float:
    """Checks every score and filter. Returns the share of the exact top ten that came back."""
    shares = []
    for visit, retrieved in zip(visits, truth, strict=True):
        reply = ask(visit)["items"]
        items = np.array([int(own["item"][1:]) for own in reply])
        expected = shop.ranker(**visit.tensors, **shop.item_tensors(items)).numpy()
        is_right = np.allclose([own["score"] for own in reply], expected, atol=1e-5)
        if not (is_right and len(items) == TOP_K and shop.allowed(visit)[items].all()):
            sys.exit(f"a wrong answer: {reply}")
        best = shop.ranker(**visit.tensors, **shop.item_tensors(retrieved)).topk(TOP_K).indices
        shares.append(np.isin(retrieved[best], items).mean())
    return float(np.mean(shares))


def compare(scratch: Path, stack: ExitStack) -> None:
    shop, home = Shop(), scratch / "home"
    command("catalog", home, shop.save(scratch), "--key", "item")
    sources = "--query", scratch / "user", "--items", "column:vector", "--rank", scratch / "ranker"
    command("compose", *sources, "--out", home, "--retrieve", RETRIEVE)
    visits = list(shop.visits(VISITS))
    checked = visits[:CHECKED]
    truth = [
        searchers.true_best(
            shop.vectors, shop.tower(**own.tensors).numpy(), shop.allowed(own), RETRIEVE
        )[0]
        for own in checked
    ]
    ours = stack.enter_context(wrk.running(["-m", "embserve", "serve", home, "--port"], ROUTE))
    servers = {"embserve": (ours, for_embserve)}
    for lists in LISTS:
        probes = write_stack(shop, folder := scratch / f"stack-{lists}", lists, checked, truth)
        arguments = [sys.executable, "-m", "loadtest.peers.two_services", folder, ROUTE]
        server = stack.enter_context(wrk.launched(arguments, ROUTE, VARIABLES))
        servers[f"Two services, {probes} of {lists:,} lists"] = server, for_the_stack

    shares, loads = {}, {}
    for number, (name, (server, encode)) in enumerate(servers.items()):
        shares[name] = agreement(
            shop, lambda own, s=server, e=encode: s.ask(e(own)), checked, truth
        )
        file = server.write_requests(map(encode, visits), scratch / f"requests-{number}")
        loads[name] = partial(server.load, file, seconds=SECONDS)
    rates = interleaved({name: lambda own=own: own(16)[0] for name, own in loads.items()}, ROUNDS)
    medians = interleaved({name: lambda own=own: own(1)[1] for name, own in loads.items()}, ROUNDS)
    print_header(
        ["", "Requests/s", "A lone request's median, µs", "Of the exact top ten", "embserve's lead"]
    )
    for name, rate in rates.items():
        print_row(
            [name, rate, medians[name], f"{shares[name]:.1%}", f"{rates['embserve'] / rate:.2f}x"]
        )
    traced = ours.ask(({}, for_embserve(visits[-1])[1][:-1] + b', "trace": true}'))["trace"]
    print(
        "\nOne request's stages, in µs:",
        {own["stage"]: round(own["us"]) for own in traced["stages"]},
    )


def main() -> None:
    print(f"{describe_cpu()}, Faiss {faiss.__version__}")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack, torch.no_grad():
        compare(Path(scratch), stack)


if __name__ == "__main__":
    main()
