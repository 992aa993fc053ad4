"""The cache and policy changes, through the proxy."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.packages.site import refused
from tests.support.artifacts import npm_package, wheel
from tests.support.proxy import wait_for


def heavy(name, size=300_000):
    return wheel(name, files={"noise": hashlib.shake_128(name.encode()).digest(size)})


def hold(site, package):
    """Makes the mirror wait over a file until the event is set."""
    release = threading.Event()
    site.mirror.pages[site.mirror.path_of(package)] = lambda asked: release.wait(200) and package.data
    return release


def fetches(site, package):
    return len(site.mirror.requests_for(site.mirror.path_of(package)))


def test_many_clients_share_one_fetch_and_other_packages_do_not_wait_for_it(site):
    package = site.mirror.publish(heavy("popular"))
    release = hold(site, package)
    with ThreadPoolExecutor(12) as pool:
        answers = [pool.submit(site.download, package) for _ in range(12)]
        wait_for(lambda: len(site.records_of(site.mirror.url_of(package))) == 12)
        assert site.download(site.mirror.publish(wheel("meanwhile"))).ok
        release.set()
    assert {answer.result().content for answer in answers} == {package.data}
    assert fetches(site, package) == 1


def test_a_fetch_outlives_a_client_that_gives_up(site):
    package = site.mirror.publish(heavy("slow"))
    release = hold(site, package)
    with pytest.raises(requests.ReadTimeout):
        site.download(package, timeout=(60, 1))
    wait_for(lambda: fetches(site, package))
    release.set()
    wait_for(lambda: list(site.state.rglob(hashlib.sha256(package.data).hexdigest())))
    assert site.download(package).content == package.data
    assert fetches(site, package) == 1


def test_an_unchanged_index_is_not_sent_again(site):
    site.mirror.publish(npm_package("tagged"))
    document = site.mirror.pages["/npm/tagged"]
    site.mirror.pages["/npm/tagged"] = lambda asked: (
        (304, {}, b"") if asked.headers.get("if-none-match") == '"1"' else (200, {"ETag": '"1"'}, document)
    )
    first, second = (site.get(f"{site.mirror.origin}/npm/tagged").json() for _ in range(2))
    assert first == second and site.mirror.requests_for("/npm/tagged")[1].headers["if-none-match"] == '"1"'


def test_damage_to_the_cache_costs_only_another_fetch(site):
    package = site.mirror.publish(heavy("damaged"))
    for shelf in ("blobs", "scans", "pages"):
        assert site.download(package).content == package.data
        for file in site.state.rglob(f"{shelf}/*"):
            file.write_bytes(file.read_bytes()[:9])
    assert site.download(package).content == package.data
    assert fetches(site, package) == 3


def test_the_cache_keeps_to_its_size_and_what_was_used_last(site):
    with site.changed(cache_size="1MB"):
        kept, dropped, *others = (site.mirror.publish(heavy(f"evicted-{n}")) for n in range(5))
        huge = site.mirror.publish(heavy("larger-than-the-cache", 1_500_000))
        for package in (kept, dropped, *(each for other in others for each in (kept, other)), huge, kept):
            assert site.download(package).content == package.data
        files = [file for file in (site.state / "packages/cache").rglob("*") if file.is_file()]
        assert sum(file.stat().st_size for file in files) <= 1_000_000
        assert site.download(dropped).ok
        assert (fetches(site, kept), fetches(site, dropped)) == (1, 2)


def test_a_policy_change_applies_to_what_is_cached_and_to_what_is_on_its_way(site):
    cached, arriving = site.mirror.publish(heavy("cached"), 10), site.mirror.publish(heavy("arriving"), 10)
    assert site.download(cached).ok
    release = hold(site, arriving)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(site.download, arriving)
        wait_for(lambda: fetches(site, arriving))
        with site.changed(min_age="20d"):
            release.set()
            refused(answer.result(), "package_too_new")
            refused(site.download(cached), "package_too_new")
    assert site.download(cached).ok and fetches(site, cached) == 1


def test_leaving_audit_mode_applies_to_what_is_on_its_way(site):
    package = site.mirror.publish(npm_package("overtaken", manifest={"scripts": {"install": "make"}}))
    release = hold(site, package)
    with ThreadPoolExecutor(1) as pool:
        with site.changed(mode="audit"):
            answer = pool.submit(site.download, package)
            wait_for(lambda: fetches(site, package))
        release.set()
        refused(answer.result(), "unsigned_script")


def test_a_first_digest_that_a_power_cut_left_empty_is_taken_again(site):
    package = site.mirror.publish(wheel("cut-short"))
    assert site.download(package).ok
    [entry] = [file for file in site.state.glob("packages/seen/*/*") if package.filename in file.read_text()]
    entry.write_bytes(b"")
    assert site.download(package).ok and hashlib.sha256(package.data).hexdigest() in entry.read_text()


def test_what_is_past_a_limit_is_refused(site):
    large = site.mirror.publish(heavy("too-large"))
    crowded = site.mirror.publish(wheel("crowded", files={f"f{n}": "" for n in range(20)}))
    site.mirror.publish(npm_package("wordy", manifest={"description": "x" * 20_000}))
    with site.changed(limits={"artifact_size": "100kB", "entries": 10, "metadata_size": "10kB"}):
        assert "100,000 bytes" in refused(site.download(large), "package_malformed")
        assert "10 entries" in refused(site.download(crowded), "package_malformed")
        assert "metadata_size" in site.get(f"{site.mirror.origin}/npm/wordy").text
    assert site.download(crowded).ok


def test_audit_mode_serves_everything_and_records_what_it_would_block(site):
    site.mirror.publish(npm_package("audited", "1.0.0"))
    package = site.mirror.publish(npm_package("audited", "2.0.0", {"scripts": {"install": "make"}}), 0)
    with site.changed(mode="audit"):
        latest = site.get(f"{site.mirror.origin}/npm/audited/latest").json()
        assert (latest["version"], latest["scripts"]) == ("2.0.0", {"install": "make"})
        assert site.download(package).content == package.data
    record = site.record_of(site.mirror.url_of(package))
    assert (record["verdict"], record["violation_type"]) == ("would_block", "package_too_new")


def test_clients_get_new_caches_when_a_verdict_could_change_and_only_then(site):
    def caches():
        return {site.variables()[name] for name in ("npm_config_cache", "PIP_CACHE_DIR", "UV_CACHE_DIR")}

    first = caches()
    with site.changed(deny=["unrelated.test"]):
        assert caches() == first
    for change in ({"min_age": "4d"}, {"mode": "audit"}):
        with site.changed(**change):
            assert not caches() & first
    site.sign(npm_package("anything"))
    signed = caches()
    site.revoke(npm_package("anything"))
    assert not signed & first and not caches() & (signed | first)
