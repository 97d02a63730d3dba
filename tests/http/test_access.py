import errno
import re
import shutil
import socket

import numpy as np
import pytest

from embserve import EmbserveError, _native
from embserve.protocol.roles import ROLES
from tests.helpers.operating import InProcess, command, publish, value_of
from tests.helpers.server import ADMIN, body
from tests.helpers.tools import ROOT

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
            path = template.format(name="m", table="t", request_id="0", version="1", key="k")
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


def test_an_operation_with_no_role_is_denied_and_every_role_has_a_use(repository, monkeypatch):
    source = "".join(
        path.read_text() for path in (ROOT / "app" / "embserve" / "http").rglob("*.py")
    )
    assert [operation for operation in ROLES if operation not in source] == []
    monkeypatch.delitem(ROLES, "model_config")
    with InProcess(repository) as server:
        server.request("GET", "/v2/models/m/config", None, ADMIN).assert_refused(403, "no role")


def start(*flags, **variables):
    """Runs `embserve serve`, and returns the message with which it refuses to start."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(EmbserveError) as refusal:
        patch.setattr("embserve.telemetry.log.start", lambda *_: None)
        for name, value in variables.items():
            patch.setenv(name, value)
        command("serve", *flags)
    return str(refusal.value)


@pytest.mark.parametrize("name", ["EMBSERVE_API_KEY", "embserve_api_key", "EMBSERVE_TLS_CERT"])
def test_an_empty_secret_stops_the_server(name):
    assert f"{name} is set but empty" in start("--demo", **{name: ""})


def test_only_the_demo_is_served_beyond_loopback_with_no_key(repository, monkeypatch):
    def unavailable(*_, **__):
        raise OSError(errno.EADDRNOTAVAIL, "")

    monkeypatch.setattr(socket, "create_server", unavailable)  # So that nothing ever listens.
    for host in "0.0.0.0", "::", "":
        for flags in [], ["--demo"], ["--admin-token", "secret"]:
            assert "--allow-anonymous" in start(repository, "--host", host, *flags)
    for flags in (
        [repository, "--host", "localhost"],
        [repository, "--host", "0.0.0.0", "--allow-anonymous"],
        [repository, "--host", "0.0.0.0", "--api-key", "secret"],
        ["--demo", "--host", "0.0.0.0"],
    ):
        assert "can't listen" in start(*flags)


def revealed(server, model, headers=None):
    """Whether the metadata, the OpenAPI page and the list of traces give anything away."""
    pages = [
        server.request("GET", path, None, headers)
        for path in (f"/v2/models/{model}", "/openapi.json", "/v2/traces")
    ]
    assert [page.status for page in pages[:2]] == [200, 200]
    return [b'"u1"' in pages[0].body, b'"u1"' in pages[1].body, pages[2].status == 200]


def test_vocabulary_entries_and_the_list_of_traces_need_the_admin_token(tmp_path):
    # This model has the demo's name, but is not the built-in demo.
    shutil.copytree(ROOT / "models" / "demo" / "1", tmp_path / "demo" / "1")
    with InProcess(tmp_path, api_key="caller-secret") as server:
        assert revealed(server, "demo", KEY) == [False] * 3
        assert revealed(server, "demo", ADMIN) == [True] * 3
    with InProcess(tmp_path, admin_token=None, demo=True) as server:
        assert revealed(server, "demo") == [False] * 3
        inputs = server.get("/v2/models/demo").json()["inputs"]
        assert {"name": "user", "parameters": {"vocabulary": True}}.items() <= inputs[1].items()
        assert server.get(f"/v2/traces/{server.infer('demo', {}).id}").status == 200
    for token, expected in (None, True), ("secret", False):
        with InProcess(None, admin_token=token, demo=True) as server:
            assert revealed(server, "demo") == [expected] * 3


def test_request_ids_have_no_pattern():
    ids = np.array([list(bytes.fromhex(_native.new_request_id().decode())) for _ in range(4000)])
    bits = np.unpackbits(ids.astype(np.uint8), axis=1)
    for sample in bits, bits[1:] ^ bits[:-1]:
        assert abs(sample.mean(axis=0) - 0.5).max() < 0.06  # 0.06 is over 7 standard deviations.


def test_the_schema_declares_every_route_error_and_token(repository):
    with InProcess(repository) as server:
        schema = server.get("/openapi.json").json()
        assert server.get("/docs").status == server.get("/redoc").status == 200
    assert set(schema["components"]["securitySchemes"]) == {"api_key", "admin_token"}
    assert "/v1/models/{name}/versions/{version}:predict" in schema["paths"]
    for path, methods in schema["paths"].items():
        (operation,) = methods.values()
        assert {"401", "404", "422", "500", "503", "504"} <= set(operation["responses"]), path
        assert "Error" in str(operation["responses"]["504"]["content"])
        declared = {
            each["name"] for each in operation.get("parameters", ()) if each["in"] == "path"
        }
        assert declared == set(re.findall(r"{(\w+)}", path))
        is_private = path.endswith(("load", "/rows", "/items", "/traces"))
        assert (operation["security"] == [{"admin_token": []}]) == is_private
        assert (operation["security"] == []) == ("/health/" in path)
