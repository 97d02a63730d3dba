"""A model trained on real ratings, served and judged."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from models.movielens import data, recipe
from tests.helpers.server import Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    ratings = list(data.from_rdatasets())
    seen, held_out = recipe.split(ratings)
    folder = tmp_path_factory.mktemp("models") / "movielens"
    expected = recipe.train_and_import(seen, held_out, folder)
    with Server(folder) as server:
        yield server, ratings, held_out, expected


def predictor(server):
    return lambda body: server.predict("movielens", body).json()["predictions"]


def test_the_server_gives_pytorchs_probabilities_from_raw_values(trained):
    server, _, held_out, expected = trained
    served = recipe.served_probabilities(predictor(server), held_out)
    assert (served - expected).abs().max() < 1e-5
    labels = [rating.liked for rating in held_out]
    auc = roc_auc_score(labels, served)
    assert auc == pytest.approx(roc_auc_score(labels, expected), abs=1e-5)
    assert 0.76 < auc < 0.81
    assert server.metric("embserve_unknown_ids_total", table="movie") > 100


@pytest.mark.parametrize("user", [15, 10**12])
def test_a_top_ten_comes_from_one_request_even_for_an_unseen_user(trained, user):
    server, ratings, _, _ = trained
    before = server.metric("embserve_requests_total")
    films, scores = zip(*recipe.top_ten(predictor(server), user, ratings), strict=True)
    assert server.metric("embserve_requests_total") == before + 1
    assert len(set(films)) == 10 and list(scores) == sorted(scores, reverse=True)
    now = max(rating.timestamp for rating in ratings)
    alone = [data.Rating(user, film, 0, now) for film in films]
    assert recipe.served_probabilities(predictor(server), alone).tolist() == pytest.approx(
        scores, abs=1e-5
    )


def test_delayed_feedback_gives_scikit_learns_quality(trained):
    server, _, held_out, _ = trained
    # Some rows come twice, so that scores tie.
    parts = [held_out[start : start + 50] for start in [*range(0, 10_000, 50), *range(0, 2000, 50)]]
    rng = np.random.default_rng(0)
    labels = [
        np.array([int(r.liked) for r in part]) if index < 200 else rng.integers(2, size=50)
        for index, part in enumerate(parts)
    ]
    weights = rng.uniform(0.5, 2, (len(parts), 50))
    replies = [server.predict("movielens", recipe.request_for(part)) for part in parts]
    for index in rng.permutation(len(parts)):
        given = {
            "request_id": replies[index].id,
            "labels": labels[index].tolist(),
            "weights": weights[index].tolist(),
        }
        assert server.post("movielens", given, route="feedback").json() == {"counted": True}
    quality = server.get("/v2/models/movielens/quality").json()

    scores = np.concatenate([reply.json()["predictions"] for reply in replies])
    labels, weights = np.concatenate(labels), weights.ravel()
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
    assert data.Encoder(ratings)(ratings)[1]["genres"].lengths.tolist() == [1, 2]
