"""Who is let in. Every request goes to the test's own server on the loopback, whatever its headers say."""

import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st
from server_support import TOKEN, body, serving

from kernelvet.errors import UsageError
from kernelvet.server import guard

ROUTES = ["POST /evaluate", "POST /evaluate/batch", "GET /status/a", "GET /results/a", "DELETE /tasks/a", "GET /health"]
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("local") / "tasks") as made:
        yield made


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("locked") / "tasks", token=TOKEN) as made:
        yield made


def statuses(site, headers, routes=(*ROUTES, "OPTIONS /evaluate", "GET /docs")):
    """What the routes answer, when none has run a task or invited a page to."""
    before = len(site.crew.calls)
    content = body("a", force_refresh=True) | {"batch_id": "b", "tasks": [body("a", force_refresh=True)]}
    replies = [site.client.request(*route.split(), json=content, headers=headers) for route in routes]
    assert len(site.crew.calls) == before
    assert not any(name.startswith("access-control") for reply in replies for name in reply.headers)
    return {reply.status_code for reply in replies}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:8888"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-origin"},
    ],
    ids=str,
)
def test_a_web_page_is_refused_even_with_the_token(local, locked, headers):
    assert statuses(local, headers) == statuses(locked, headers | BEARER) == {403}


@pytest.mark.parametrize(
    "host",
    ["page.example", "localhost.page.example:80", "127.0.0.1.page.example", "0.0.0.0", "[::]:1", "", "a@localhost"],
)
def test_a_name_that_was_pointed_here_is_refused(local, locked, host):
    assert statuses(local, {"Host": host}) <= {400, 403} and statuses(locked, {"Host": host}) <= {400, 401}


@pytest.mark.parametrize("host", ["localhost", "LocalHost:10907", "127.0.0.2:1", "[::1]:10907"])
def test_the_loopback_is_served_under_any_of_its_names(local, host):
    assert local.client.get("/health", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "kind",
    ["", "text/plain", "text/plain; application/json", "application/x-www-form-urlencoded", "multipart/form-data"],
)
def test_what_a_form_can_post_is_refused(local, kind):
    assert statuses(local, {"Content-Type": kind}, ROUTES[:2]) == {415}


@pytest.mark.parametrize(
    "authorization",
    [
        *("", "Bearer", TOKEN, f"Bearer {TOKEN}0", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", f"Other {TOKEN}"),
        *(b"Bearer \xff", b"Basic \xff", b"Basic " + base64.b64encode(f"{TOKEN}:".encode())),
    ],
)
def test_every_route_needs_the_token(locked, authorization):
    assert statuses(locked, {"Authorization": authorization}) == {401}


def test_the_token_is_taken_as_a_header_or_as_the_urls_password(locked):
    assert locked.client.post("/evaluate", json=body(1), headers=BEARER | {"Host": "node.example"}).json()[
        "correctness"
    ]
    url = locked.client.base_url.copy_with(username="anyone", password=TOKEN, path="/evaluate")
    assert locked.client.post(url, json=body(2)).json()["correctness"]
    assert locked.client.get("/health").headers["WWW-Authenticate"] == "Bearer"


def test_no_page_is_served(local):
    assert statuses(local, {}, ["GET /", "GET /docs", "GET /redoc", "GET /openapi.json"]) == {404}


@given(st.ip_addresses().map(str) | st.sampled_from(["0.0.0.0", "::", "127.0.0.1", "127.8.8.8", "::1"]))
def test_only_the_loopback_may_be_chosen_without_a_token(host):
    """Nothing is bound."""
    assert str(guard.address(host, TOKEN)) == host
    if host.startswith("127.") or host == "::1":
        assert str(guard.address(host, None)) == host
    elif not host.startswith(("::ffff:7f", "::ffff:127.")):  # Pythons differ on whether these are the loopback.
        with pytest.raises(UsageError, match="KERNELVET_TOKEN"):
            guard.address(host, None)


@pytest.mark.parametrize(("host", "token"), [("node.example", TOKEN), ("", TOKEN), ("::1", ""), ("::1", "short")])
def test_a_name_or_a_weak_token_is_refused(host, token):
    with pytest.raises(UsageError, match=r"IP address|16 to"):
        guard.address(host, token)
