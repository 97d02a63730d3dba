"""Two towers and a ranker trained on real ratings, served and judged."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from models.movielens import client, data, evaluation, recipe
from models.movielens.deploying import deploy
from models.movielens.features import Features
from models.movielens.offline import MostPopular, Offline
from models.movielens.training import Examples, train
from tests.helpers.server import ADMIN_TOKEN, Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, one_thread):
    ratings = list(data.from_rdatasets())
    films = sorted({rating.film for rating in ratings})
    past, held_out = data.split(ratings)
    folder = tmp_path_factory.mktemp("models") / "movielens"
    features = Features(past)
    ranker = train(features, past)
    deploy(features, ranker, films, folder)
    with Server(folder, "--admin-token", ADMIN_TOKEN) as server:
        yield SimpleNamespace(
            folder=folder,
            server=server,
            client=client.Client(server.address, "movielens", ADMIN_TOKEN),
            offline=Offline(features, ranker, films),
            past=past,
            held_out=held_out,
            seen=data.films_seen(past),
        )


def test_the_server_agrees_with_pytorch_and_beats_the_most_popular_films(trained):
    report = evaluation.evaluate(trained.client, trained.offline, trained.past, trained.held_out)
    assert report.disagreements == []
    assert report.compared == 671 and report.identical > 660
    popular, towers, offline, served = report.quality.values()
    assert served == pytest.approx(offline, abs=2e-3)
    assert 1.5 * popular.recall < served.recall < 0.2
    assert served.ndcg > towers.ndcg > 1.5 * popular.ndcg
    assert 0.74 < report.auc["Served"] < 0.80
    assert trained.server.metric("embserve_unknown_ids_total") > 100


def test_int8_keeps_the_rankers_auc(trained, capsys):
    auc = evaluation.served_auc(trained.client, trained.past, trained.held_out)
    recipe.show_int8(trained.folder, trained.past, trained.held_out, auc)
    assert "With 2 of the ranker's layers in int8" in capsys.readouterr().out


def test_a_server_that_reads_another_history_fails_the_recipe(trained):
    def reversed_history(ask):
        return lambda user, seen, *more: ask(user, seen[::-1], *more)

    wrong = SimpleNamespace(
        recommend=reversed_history(trained.client.recommend),
        predict=reversed_history(trained.client.predict),
    )
    report = evaluation.evaluate(wrong, trained.offline, trained.past, trained.held_out[:100])
    with pytest.raises(SystemExit, match=r"disagrees with PyTorch:\n.*probabilities(.|\n)*user"):
        recipe.show_report(report)


@pytest.mark.parametrize("user", [15, 10**12])
def test_a_top_ten_comes_from_one_request_even_for_an_unseen_user(trained, user):
    seen = trained.seen.get(user, [])
    before = trained.server.metric("embserve_requests_total")
    served = {item["item"]: item["score"] for item in trained.client.recommend(user, seen)}
    assert trained.server.metric("embserve_requests_total") == before + 1
    assert len(served) == 10 and served.keys().isdisjoint(seen)
    retrieved = trained.offline.retrieve(user, seen, 200)
    assert evaluation.agrees(served, retrieved, trained.offline.rank(user, seen, [*retrieved]))


def test_the_sample_requests_filter_films_and_find_a_new_one(trained, capsys):
    recipe.show_requests(trained.client, 15, trained.seen[15], 10**6)
    _, _, comedies, added = capsys.readouterr().out.strip().split("\n\n")
    years = [int(line[-5:-1]) for line in comedies.splitlines()[1:]]
    assert len(years) == 5 and max(years) < 1980
    assert added.endswith("A Film Added Live (2030)")
    assert trained.client.recommend(15, [], filter={"year": 2030}) == []


def test_delayed_feedback_gives_scikit_learns_quality(trained):
    server = trained.server
    own = list(data.by_user(trained.held_out).values())
    rng = np.random.default_rng(0)
    # Some rows come twice, so that scores tie.
    parts = own + own[:100]
    labels = [np.array([int(rating.liked) for rating in part]) for part in own]
    labels += [rng.integers(2, size=len(part)) for part in own[:100]]
    weights = [rng.uniform(0.5, 2, len(part)) for part in parts]

    def ask(part):
        context = client.context(part[0].user, trained.seen[part[0].user])
        instances = [{"film": rating.film.id} for rating in part]
        body = {"context": context, "instances": instances, "outputs": ["like"]}
        return server.predict("movielens", body)

    replies = [ask(part) for part in parts]
    for index in rng.permutation(len(parts)):
        given = {
            "request_id": replies[index].id,
            "labels": labels[index].tolist(),
            "weights": weights[index].tolist(),
        }
        assert server.post("movielens", given, route="feedback").json() == {"counted": True}
    quality = server.get("/v2/models/movielens/quality").json()

    scores = np.concatenate([reply.json()["predictions"] for reply in replies])
    labels, weights = np.concatenate(labels), np.concatenate(weights)
    rate = np.average(labels, weights=weights)
    entropy = log_loss(labels, np.full(len(labels), rate), sample_weight=weights)
    for span in quality["total"], quality["window"]:
        assert span["auc"] == pytest.approx(
            roc_auc_score(labels, scores, sample_weight=weights), abs=1e-3
        )
        assert span["normalized_entropy"] == pytest.approx(
            log_loss(labels, scores, sample_weight=weights) / entropy, abs=1e-6
        )
        assert span["calibration"] == pytest.approx(
            np.average(scores, weights=weights) / rate, abs=1e-6
        )
        assert span["click_rate"] == pytest.approx(rate, abs=1e-6)


def test_training_sees_only_each_users_earlier_ratings():
    films = [data.Film(number, "", None, ("Drama",)) for number in range(1, 16)]
    ratings = [data.Rating(user, film, 4, -film.id) for film in films for user in (1, 2, 3)]
    past, held_out = data.split(ratings)
    assert data.films_seen(held_out) == {user: [3, 2, 1] for user in (1, 2, 3)}
    assert [*MostPopular(past).recommend(range(6, 16))] == [5, 4]
    features = Features(past)
    assert [*features.films] == [*range(4, 16)]
    examples = Examples(features, past)
    histories, rated = examples.users["history"], examples.films["film"]
    assert torch.equal((histories > 0).sum(dim=1), 12 - rated)
    assert ((histories == 0) | (histories > rated[:, None])).all()


def test_recall_and_ndcg_count_the_first_ten_films():
    ndcg = (1 + 1 / 2) / (1 + 1 / math.log2(3) + 1 / 2)
    assert evaluation.quality_of(range(20), {0, 2, 10}) == pytest.approx((2 / 3, ndcg))


@pytest.mark.parametrize(
    ("served", "agrees"),
    [
        ([0, 1, 2, 3, 4, 5, 6, 7, 8, 9], True),
        ([1, 0, 2, 3, 4, 5, 6, 7, 8, 9], True),
        ([11, 0, 1, 2, 3, 4, 5, 6, 7, 8], True),
        ([0, 2, 1, 3, 4, 5, 6, 7, 8, 9], False),
        ([0, 1, 2, 3, 4, 5, 6, 7, 8, 10], False),
        ([12, 0, 1, 2, 3, 4, 5, 6, 7, 8], False),
        ([0, 1, 2, 3, 4, 5, 6, 7, 8], False),
    ],
)
def test_only_ties_may_change_a_top_ten(served, agrees):
    # Films 10 and 11 tie for the last retrieved place, and the ranker ties films 0 and 1.
    retrieved = {film: -film for film in range(13)} | {11: -10}
    ranked = {12: 2, 11: 1, 0: -1} | {film: -film for film in range(1, 11)}
    scores = {film: ranked[film] for film in served}
    assert evaluation.agrees(scores, retrieved, ranked, count=11) == agrees


def test_reads_grouplens_own_files(tmp_path):
    (tmp_path / "movies.csv").write_text(
        '\ufeffmovieId,title,genres\r\n5,"Film, The (1999)",Drama|War\r\n'
        "9,Été,(no genres listed)\r\n",
        newline="",
    )
    (tmp_path / "ratings.csv").write_text(
        "userId,movieId,rating,timestamp\n3,9,3.5,1000\n3,5,4.0,2000\n\n"
    )
    ratings = list(data.from_grouplens(tmp_path))
    assert [(r.film.title, r.film.year, r.liked) for r in ratings] == [
        ("Été", None, False),
        ("Film, The", 1999, True),
    ]
    genres = Features(ratings).of_films([rating.film for rating in ratings])["genres"]
    assert (genres > 0).sum(dim=1).tolist() == [1, 2]
