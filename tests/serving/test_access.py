import pytest

from embserve import EmbserveError
from tests.helpers.operating import InProcess, publish, value_of
from tests.helpers.server import ADMIN, body

KEY = {"Authorization": "bearer caller-secret"}
CHANGES = [
    "/v2/repository/models/m/load",
    "/v2/models/m/tables/t/rows",
    "/v2/models/m/versions/1/tables/t/rows",
    "/v2/repository/models/m/unload",
]
UPDATE = {"ids": [0], "rows": [[5, 5]]}


@pytest.fixture
def repository(tmp_path):
    return publish(tmp_path / "models" / "m", 1).parents[1]


def test_without_an_admin_token_nothing_can_be_changed(repository):
    with InProcess(repository, admin_token=None) as server:
        for path in CHANGES:
            for headers in ADMIN, {"Authorization": "Bearer "}, None:
                server.request("POST", path, UPDATE, headers).assert_refused(403, "--admin-token")
        assert value_of(server, "m") == 1
    with pytest.raises(EmbserveError, match="blank"):
        InProcess(repository, admin_token=" \n")


def test_every_route_but_health_needs_the_key_and_changes_need_the_token(repository):
    wrong = [None, {"Authorization": "Bearer caller-secre"}, {"Authorization": "caller-secret"}]
    with InProcess(repository, api_key="caller-secret\n") as server:
        documented = server.request("GET", "/openapi.json", None, KEY).json()["paths"]
        routes = [(method.upper(), path) for path in documented for method in documented[path]]
        assert len(routes) > 15
        for method, template in [*routes, ("GET", "/docs"), ("GET", "/nowhere")]:
            path = template.format(name="m", table="t", request_id="0")
            for headers in wrong:
                reply = server.request(method, path, None, headers)
                if path.startswith("/v2/health/"):
                    assert reply.status == 200
                else:
                    reply.assert_refused(401, "API key")
                    assert reply.headers["www-authenticate"] == "Bearer"
        for headers in KEY, ADMIN:
            assert server.post("m", body({"f": [0]}), headers).status == 200
        for path in CHANGES:
            server.request("POST", path, UPDATE, KEY).assert_refused(403, "admin token")
            assert server.request("POST", path, UPDATE, ADMIN).status == 200


def test_a_name_or_a_link_does_not_reach_outside(repository, tmp_path):
    outside = publish(tmp_path / "outside", 1).parent
    (outside / "secret").write_text("hidden text")
    with InProcess(repository) as server:
        for name in "..%2Foutside", "%2E%2E", str(outside).replace("/", "%2F"), "m%2F..", "m%00":
            for action in "load", "unload":
                server.control(name, action).assert_refused(404)
        (repository / "m" / "1" / "updates").symlink_to(outside)
        server.put_rows("m", [0], [[5, 5]]).assert_refused(500, "leads out")
        (repository / "m" / "pinned").symlink_to(outside / "secret")
        server.control("m", "load").assert_refused(400, "leads out")
        assert "hidden" not in str(server.index("m"))
    assert sorted(path.name for path in outside.iterdir()) == ["1", "secret"]


def test_the_demo_is_changed_only_in_a_copy():
    for _ in range(2):
        with InProcess(None, demo=True) as server:
            assert server.put_rows("demo", [0], [[0] * 8], "user").json()["update"] == 1
            assert server.control("demo", "unload").status == 200
