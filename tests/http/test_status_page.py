"""The status page, in a real browser."""

import json
import re
import shutil
import threading
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from embserve.serving import holding
from tests.helpers.browser import LAPTOP, PHONE, chromium, scrolls_sideways
from tests.helpers.operating import InProcess, command, flip_last_byte, publish
from tests.helpers.server import ADMIN, Server, wait_until
from tests.helpers.tools import ROOT

DEMO = ROOT / "models" / "demo"
KEY = "clé-secret"
MARKUP = '<img src=x onerror="alert(1)"> #&?%'
REQUEST = {"context": {"user": "u17"}, "instances": [{"item": "m3"}, {"item": MARKUP}]}
IDLE = "\N{EN DASH}", "0"  # The rate before a second reading, and with no traffic.

expect.set_options(timeout=30_000)


class Proxy:
    """Shows the browser a server of this process, under a path prefix and with no last slash."""

    URL = "http://127.0.0.1/behind/proxy"

    def __init__(self, page, server):
        self.server = server
        page.route("**/*", self._forward)
        page.goto(self.URL)

    def _forward(self, route):
        asked = route.request
        if not (self.server and asked.url.startswith(self.URL)):
            return route.abort()
        path = asked.url.removeprefix(self.URL) or "/"
        reply = self.server.request(asked.method, path, asked.post_data_buffer, asked.headers)
        return route.fulfill(status=reply.status, headers=dict(reply.headers), body=reply.body)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A page that must raise no error, and do nothing that its policy forbids."""
    problems, opened = [], browser.new_page(viewport=LAPTOP)
    opened.on("pageerror", problems.append)
    opened.on("console", lambda line: problems.append(line.text))
    yield opened
    opened.close()
    assert [own for own in problems if "Failed to load resource" not in str(own)] == []


def copy_demo(model, *versions):
    shutil.copytree(DEMO / "catalog", model / "catalog")
    for version in versions:
        shutil.copytree(DEMO / "1", model / str(version))
    return model


def send(page, text):
    page.fill("#body", text)
    page.click("#send")
    return page.locator("#reply")


def test_with_a_key_the_page_shows_nothing_until_it_is_given(page, tmp_path):
    copy_demo(tmp_path / "private", 1)
    with Server(tmp_path, "--api-key", KEY) as server:
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        shell = page.goto(f"http://{server.address}/")
        assert (shell.status, shell.headers["www-authenticate"]) == (401, "Bearer")
        assert "private" not in shell.text() and "0.1.0" not in shell.text()
        assert "default-src 'none'" in shell.headers["content-security-policy"]
        for path in "/v2/status", "/v2/status/examples?model=private":
            server.get(path).assert_refused(401, "API key")

        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#wrong-key")).to_be_visible()
        page.fill("#key", KEY)
        page.press("#key", "Enter")
        expect(page.locator("#model h2")).to_have_text("private")
        expect(page.locator("#placeholders")).to_be_visible()
        for route in "predict", "recommend":
            page.select_option("#route", route)
            with page.expect_response(f"**/private:{route}") as answered:
                page.click("#send")
            assert answered.value.status == 200
            expect(page.locator("#reply")).to_contain_text('doesn\'t know "USER" in user')
        assert all(url.startswith(f"http://{server.address}/") for url in asked)
        assert "secret" not in str([asked, page.url, page.context.storage_state()])


def test_examples_quote_a_vocabulary_only_to_the_admin_token(tmp_path):
    copy_demo(tmp_path / "m", 1)
    with InProcess(tmp_path) as server:
        for headers, is_quoted in (None, False), (ADMIN, True):
            bodies = server.get("/v2/status/examples?model=m", headers).json()["bodies"]
            assert ['"u1"' in body for body in bodies.values()] == [is_quoted] * 2
        server.get("/v2/status/examples?model=n").assert_refused(404, "no model 'n'")


def test_a_split_and_an_explanation_are_shown_as_text_at_any_width(page, tmp_path):
    model = copy_demo(tmp_path / (MARKUP + "x" * 80), 1, 2)
    command("split", model, "1=70", "2=30", "--by", "user")
    flip_last_byte(model / "2" / "tables.safetensors")
    publish(tmp_path / "other", 1)
    with InProcess(tmp_path) as server:
        Proxy(page, server)
        expect(page.locator("#model h2")).to_have_text(model.name)
        shown = page.locator("#model")
        expect(shown).to_contain_text("Split 1=70 2=30 by user")
        expect(shown).to_contain_text("Version 2 was refused, so version 1 answers its 30%")
        expect(shown).to_contain_text("checksum")
        expect(page.locator("#inputs")).to_contain_text("No requests yet")

        reply = send(page, typed := json.dumps(REQUEST))
        expect(reply.locator(".pill")).to_have_text(["200", "Version 1"])
        expect(reply.locator(".value.bad")).to_have_text(f"{json.dumps(MARKUP)} unknown")
        expect(reply.locator("tr", has_text='"m3"')).to_contain_text("row 3 of item")
        expect(reply).to_contain_text("from the catalog")
        page.focus("#body")
        expect(page.locator("#inputs tr", has_text="item").locator(".bad")).to_have_text("50%")
        expect(page.locator("#body")).to_be_focused()  # A poll has just redrawn the page.
        assert page.locator("img").count() == 0
        for size in LAPTOP, PHONE:
            page.set_viewport_size(size)
            assert not scrolls_sideways(page)

        page.click("#models a:has-text('other')")
        expect(page.locator("#body")).to_have_value(re.compile('"f"'))
        expect(page.locator("#route option")).to_have_text([":predict"])
        expect(reply).to_be_hidden()
        expect(send(page, f'{{"instances": [{{"f": {2**53 + 1}}}]}}')).to_contain_text(
            str(2**53 + 1)
        )
        expect(send(page, "[")).to_contain_text("must be a JSON object")
        page.go_back()
        expect(page.locator("#body")).to_have_value(typed)


def test_the_page_follows_a_load_an_outage_and_a_restart(page, tmp_path, monkeypatch):
    state, rate = page.locator("#state"), page.locator("#model td:nth-child(3)")
    with InProcess(tmp_path) as server:
        proxy = Proxy(page, server)
        expect(page.locator("#model")).to_contain_text("No models yet")
        expect(state).to_have_text("Not ready")

    publish(tmp_path / "m", 1)
    may_load, served = threading.Event(), holding.Served.__init__
    monkeypatch.setattr(holding.Served, "__init__", lambda *a: may_load.wait(30) and served(*a))
    with InProcess(tmp_path, waits=False) as proxy.server:
        page.reload()
        expect(state).to_have_text("Loading")
        may_load.set()
        page.fill("#body", "half typed")
        wait_until(lambda: proxy.server.infer("m", {"f": [0]}) and rate.inner_text() not in IDLE)

    proxy.server = None
    expect(state).to_have_text("No connection")
    with InProcess(tmp_path) as proxy.server:
        expect(state).to_have_text("Ready")
        assert rate.inner_text() in IDLE
        expect(page.locator("#banners")).to_be_empty()
        expect(page.locator("#body")).to_have_value("half typed")


def test_only_the_chosen_model_is_described_in_detail(tmp_path):
    for name, version in ("a", 1), ("b", 7):
        publish(tmp_path / name, version)
    with InProcess(tmp_path) as server:
        for query, versions in ({}, ["1"]), ({"model": "b"}, ["7"]), ({"model": "c"}, []):
            status = server.get(f"/v2/status?{urlencode(query)}").json()
            assert [model["name"] for model in status["models"]] == ["a", "b"]
            assert [own["version"] for own in status["versions"]] == versions
