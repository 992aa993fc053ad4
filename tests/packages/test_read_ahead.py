"""The gate asks the mirror ahead of npm, but never for what npm may not have, and npm never gets an older page."""

import itertools
import threading
from contextlib import ExitStack

import pytest

from tests.packages.clients import project, said
from tests.packages.site import open_site, refused
from tests.support.artifacts import npm_package
from tests.support.proxy import wait_for

INSTALLING = {"User-Agent": "npm/11.0.0 node/v22.0.0", "npm-command": "install", "Accept": "application/json"}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def site(make_proxy):
    with open_site(make_proxy("tools: {}", start=False)) as site:
        yield site


@pytest.fixture
def name():
    prefix = f"p{next(_numbers)}"
    return lambda word: f"{prefix}-{word}"


def publish(site, name, *needs, version="1.0.0", **manifest):
    site.mirror.publish(npm_package(name, version, {"dependencies": dict.fromkeys(needs, "^1.0.0"), **manifest}))


def url(site, name):
    return f"{site.mirror.origin}/npm/{name.replace('/', '%2F')}"


def asked(site, name):
    return len(site.mirror.requests_for(f"/npm/{name}"))


def read_ahead(site, name):
    return site.record_of(url(site, name))["package"].get("read_ahead", [])


@pytest.mark.parametrize("settings", [{}, {"min_age": "0s"}])
def test_a_dependency_is_fetched_once_before_npm_asks_and_the_record_names_it(site, name, settings):
    child = f"@scope/{name('child')}"
    publish(site, name("parent"), child)
    publish(site, child, name("grandchild"))
    with site.changed(**settings), site.proxy.session("Bash") as http:
        http.get(url(site, name("parent")), headers=INSTALLING)
        wait_for(lambda: asked(site, child))
        assert not asked(site, name("grandchild"))
        assert http.get(url(site, child), headers=INSTALLING).content == site.mirror.pages[f"/npm/{child}"]
    assert asked(site, child) == 1
    assert (read_ahead(site, name("parent")), read_ahead(site, child)) == ([child], [name("grandchild")])


@pytest.mark.parametrize("asks_again", [False, True], ids=["a later npm", "a second request"])
def test_a_release_that_was_published_meanwhile_is_seen(site, name, asks_again):
    publish(site, name("parent"), name("child"))
    publish(site, name("child"))
    with site.proxy.session("Bash") as http:
        http.get(url(site, name("parent")), headers=INSTALLING)
        wait_for(lambda: asked(site, name("child")))
        if asks_again:
            http.get(url(site, name("child")), headers=INSTALLING)
        else:
            http.close()
        publish(site, name("child"), version="1.0.1")
        assert "1.0.1" in http.get(url(site, name("child")), headers=INSTALLING).json()["versions"]


def test_the_release_that_a_range_names_is_followed_and_an_optional_peer_is_not(site, name):
    optional = {"peerDependencies": {name("peer"): "*"}, "peerDependenciesMeta": {name("peer"): {"optional": True}}}
    publish(site, name("parent"), name("child"), **optional)
    publish(site, name("child"), name("of-one"))
    publish(site, name("child"), name("of-two"), version="2.0.0")
    publish(site, name("peer"), name("of-the-peer"))
    with site.proxy.session("Bash") as http:
        for each in ("parent", "child", "peer"):
            assert http.get(url(site, name(each)), headers=INSTALLING).status_code == 200
    assert (read_ahead(site, name("child")), read_ahead(site, name("peer"))) == ([name("of-one")], [])


@pytest.mark.parametrize("host", ["mirror", "replaced"])
def test_the_mirror_hears_of_no_denied_package_and_of_no_path_that_a_publisher_made_up(site, name, host):
    root = f"{site.mirror.origin}/npm/" if host == "mirror" else "https://registry.public.test/"
    publish(site, name("parent"), name("denied"), "../secret", "-/whoami", "a/1.0.0", "a?b", "a" * 215, name("fine"))
    site.mirror.asked.clear()
    with site.changed(deny=[root + name("denied")]), site.proxy.session("Bash") as http:
        http.get(root + name("parent"), headers=INSTALLING)
        wait_for(lambda: asked(site, name("fine")))
        refused(http.get(root + name("denied"), headers=INSTALLING), "denied")
    assert site.record_of(root + name("parent"))["package"]["read_ahead"] == [name("fine")]
    assert {each.path for each in site.mirror.asked if name("") in each.path or "/npm/p" not in each.path} == {
        f"/npm/{name('parent')}",
        f"/npm/{name('fine')}",
    }


def test_the_trace_names_a_page_before_the_mirror_is_asked_for_it(site, name):
    publish(site, name("parent"), name("child"))
    then = []
    site.mirror.pages[f"/npm/{name('child')}"] = lambda _: (
        then.extend(site.records_of(url(site, name("parent")))) or b""
    )
    site.get(url(site, name("parent")), headers=INSTALLING)
    assert wait_for(lambda: then)[0]["package"]["read_ahead"] == [name("child")]


@pytest.mark.parametrize("change", ["revoked", "denied"])
def test_what_waits_to_be_read_is_dropped_when_the_call_is_revoked_or_the_policy_changes(site, name, change):
    children, go_on = [name(f"child{number}") for number in range(20)], threading.Event()
    publish(site, name("parent"), *children)
    publish(site, name("later"), name("last"))
    for child in children:
        site.mirror.pages[f"/npm/{child}"] = lambda _: go_on.wait(60) and b"{}"
    with site.proxy.session("Bash", name("call")) as http, ExitStack() as stack:
        http.get(url(site, name("parent")), headers=INSTALLING)
        wait_for(lambda: sum(asked(site, child) for child in children) == 1)
        if change == "revoked":
            assert site.proxy.cli("revoke", "--call", name("call")).returncode == 0
        else:
            stack.enter_context(site.changed(deny=[url(site, child) for child in children]))
        wait_for(lambda: http.get(url(site, children[0] if change == "denied" else "none")).status_code == 403)
        go_on.set()
        site.get(url(site, name("later")), headers=INSTALLING)
        wait_for(lambda: asked(site, name("last")))
    assert sum(asked(site, child) for child in children) == 1


def test_a_page_that_failed_ahead_is_asked_for_again(site, name):
    publish(site, name("parent"), name("child"))
    publish(site, name("child"))
    answers = iter([(500, {}, b""), page := site.mirror.pages[f"/npm/{name('child')}"]])
    site.mirror.pages[f"/npm/{name('child')}"] = lambda _: next(answers)
    with site.proxy.session("Bash") as http:
        http.get(url(site, name("parent")), headers=INSTALLING)
        wait_for(lambda: asked(site, name("child")))
        assert http.get(url(site, name("child")), headers=INSTALLING).content == page


@pytest.mark.parametrize("why", ["npm view", "another client", "two mirrors", "a site's check", "switched off"])
def test_nothing_is_read_ahead_where_npm_may_not_ask_this_mirror_next(site, name, why):
    publish(site, name("parent"), name("child"))
    headers = {"npm view": INSTALLING | {"npm-command": "view"}, "another client": {"User-Agent": "pnpm/10.0.0"}}
    policy = site._policy()
    if why == "two mirrors":
        policy["packages"]["mirrors"]["npm"] = [f"{site.mirror.origin}/{folder}/" for folder in ("npm", "private")]
    elif why == "switched off":
        policy["packages"]["mirrors"]["npm"]["read_ahead"] = False
    elif why == "a site's check":
        (site.proxy.policy.parent / "check.py").write_text("def check(request):\n    pass\n")
        policy["checks"] = ["check.py"]
    with site.changed():
        site.proxy.set_policy(policy)
        assert site.get(url(site, name("parent")), headers=headers.get(why, INSTALLING)).status_code == 200
        assert (read_ahead(site, name("parent")), asked(site, name("child"))) == ([], 0)


def test_a_mirror_that_says_it_is_busy_is_asked_only_what_clients_ask(site, name):
    root, pages = f"{site.mirror.origin}/busy/", site.mirror.pages
    for parent in ("first", "second"):
        publish(site, name(parent), name(f"{parent}-child"), name(f"{parent}-sibling"))
        pages[f"/busy/{name(parent)}"] = pages[f"/npm/{name(parent)}"]
    pages[f"/busy/{name('first-child')}"] = (429, {}, b"")
    with site.changed(npm=root), site.proxy.session("Bash") as http:
        http.get(root + name("first"), headers=INSTALLING)
        assert http.get(root + name("first-child"), headers=INSTALLING).status_code == 429
        assert http.get(root + name("second"), headers=INSTALLING).status_code == 200
    assert "read_ahead" not in site.record_of(root + name("second"))["package"]


@pytest.mark.slow
def test_npm_itself_installs_with_one_request_to_the_mirror_for_each_page(site, name, tmp_path):
    children = [name(f"child{number}") for number in range(3)]
    publish(site, name("parent"), *children)
    for child in children:
        publish(site, child)
    work = project("npm", tmp_path, f"{site.mirror.origin}/npm/").require({name("parent"): "1.0.0"})
    work.environment["npm_config_maxsockets"] = "1"
    done = work.install(site.run)
    assert [work.installed(child) for child in children] == ["1.0.0"] * 3, said(done)
    assert read_ahead(site, name("parent")) == children
    assert [asked(site, child) for child in children] == [1] * 3
