"""A model trained on real ratings, served and judged."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from models.movielens import data, recipe
from tests.helpers.server import Server


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model, held_out = recipe.train(data.to_examples(data.from_rdatasets()))
    folder = tmp_path_factory.mktemp("models") / "movielens"
    recipe.import_model(model, folder)
    return folder, held_out, model(held_out.dense, held_out.sparse).sigmoid()[:, 0]


def test_the_server_gives_pytorchs_probabilities(trained):
    folder, held_out, expected = trained
    served = recipe.served_probabilities(folder, held_out)
    assert (served - expected).abs().max() < 1e-5
    auc = roc_auc_score(held_out.labels, served)
    assert auc == pytest.approx(roc_auc_score(held_out.labels, expected), abs=1e-5)
    assert 0.76 < auc < 0.81


def test_delayed_feedback_gives_scikit_learns_quality(trained):
    folder, held_out, _ = trained
    # Some rows come twice, so that scores tie.
    parts = [held_out[start : start + 50] for start in [*range(0, 10_000, 50), *range(0, 2000, 50)]]
    rng = np.random.default_rng(0)
    labels = [
        part.labels.numpy() if index < 200 else rng.integers(2, size=50)
        for index, part in enumerate(parts)
    ]
    weights = rng.uniform(0.5, 2, (len(parts), 50))
    with Server(folder) as server:
        replies = [server.post("movielens", recipe.request_for(part)) for part in parts]
        for index in rng.permutation(len(parts)):
            given = {
                "request_id": replies[index].id,
                "labels": labels[index].tolist(),
                "weights": weights[index].tolist(),
            }
            assert server.post("movielens", given, route="feedback").json() == {"counted": True}
        quality = server.get("/v2/models/movielens/quality").json()

    scores = np.concatenate([reply.outputs["probability"][:, 0] for reply in replies])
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
    assert [rating.year for rating in data.from_grouplens(tmp_path)] == [None, 1999]
    examples = data.to_examples(data.from_grouplens(tmp_path))
    assert examples.labels.tolist() == [0, 1]
    assert examples.sparse["genres"].lengths.tolist() == [1, 2]
