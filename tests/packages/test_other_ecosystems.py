"""Cargo, Go, Maven, RubyGems, conda and apt are pinned to their mirrors and traced, through the proxy."""

import hashlib
import json
import os
import subprocess

import pytest

from tests.packages.clients import said
from tests.packages.site import refused
from tests.support.artifacts import tarball


@pytest.mark.parametrize(
    ("ecosystem", "path", "name", "version"),
    [
        ("go", "git.example/!org/mod/@v/v1.2.3.zip", "git.example/Org/mod", "v1.2.3"),
        ("maven", "org/example/lib/1.0/lib-1.0.jar", "org.example:lib", "1.0"),
        ("rubygems", "gems/rake-13.0.6.gem", "rake", "13.0.6"),
        ("conda", "main/linux-64/zlib-1.3-h0_0.conda", "zlib", "1.3"),
        ("apt", "pool/main/g/g++_12.2~1_amd64.deb", "g++", "12.2~1"),
    ],
)
def test_a_download_comes_from_the_mirror_and_is_traced_by_name_and_version(site, ecosystem, path, name, version):
    content = hashlib.shake_128(path.encode()).digest(600_000)
    site.mirror.pages[f"/{ecosystem}/{path}"] = (302, {"Location": f"{site.mirror.at('blobs.test')}/{ecosystem}"}, b"")
    site.mirror.pages[f"/{ecosystem}"] = content
    url = f"https://{ecosystem}.public.test/{path}"
    assert site.get(url, headers={"Authorization": "Basic cHVibGlj"}).content == content
    package = site.record_of(url)["package"]
    assert [package[key] for key in ("ecosystem", "name", "version", "inspected")] == [ecosystem, name, version, False]
    assert package["digest"] == f"sha256:{hashlib.sha256(content).hexdigest()}"
    assert site.get(url, "HEAD").headers["Content-Length"] == "600000"
    refused(site.get(f"{site.mirror.at('other.test')}/{path}"), "off_mirror")
    assert not [asked for asked in site.mirror.asked if asked.host == "other.test" or "authorization" in asked.headers]


def test_a_relayed_download_that_breaks_off_does_not_look_complete(site):
    site.mirror.pages["/rubygems/gems/cut-1.0.gem"] = (200, {"Content-Length": 999, "Connection": "close"}, b"part")
    with pytest.raises(OSError):
        site.get("https://rubygems.public.test/gems/cut-1.0.gem")
    assert site.record_of("https://rubygems.public.test/gems/cut-1.0.gem")["package"]["digest"] is None


def publish_crate(mirror, name, template):
    manifest = f'[package]\nname = "{name}"\nversion = "1.0.0"\n'
    crate = tarball({"Cargo.toml": manifest, "src/lib.rs": ""}, f"{name}-1.0.0")
    checksum, prefix = hashlib.sha256(crate).hexdigest(), f"{name[:2]}/{name[2:4]}"
    release = {"name": name, "vers": "1.0.0", "deps": [], "cksum": checksum, "features": {}, "yanked": False}
    mirror.pages["/cargo/config.json"] = json.dumps({"dl": mirror.origin + template}).encode()
    mirror.pages[f"/cargo/{prefix}/{name}"] = json.dumps(release).encode() + b"\n"
    for path in (f"/dl/{name}/1.0.0/download", f"/dl/{prefix}/{name}-1.0.0.crate", f"/dl/{checksum}"):
        mirror.pages[path] = crate
    return crate


@pytest.mark.parametrize("template", ["/dl", "/dl/{lowerprefix}/{crate}-{version}.crate", "/dl/{sha256-checksum}"])
def test_a_crate_is_found_wherever_the_mirrors_configuration_puts_it(site, template):
    crate = publish_crate(site.mirror, "placed", template)
    config = site.get("https://cargo.public.test/config.json")
    assert "mirror.test" not in config.text
    assert site.get(config.json()["dl"].format(crate="placed", version="1.0.0")).content == crate


@pytest.mark.slow
def test_cargo_fetches_through_the_mirror(site, tmp_path):
    publish_crate(site.mirror, "tiny", "/dl")
    (tmp_path / "src").mkdir()
    (tmp_path / "src/lib.rs").touch()
    (tmp_path / "Cargo.toml").write_text(
        '[package]\nname = "app"\nversion = "1.0.0"\n[dependencies]\ntiny = {version = "1", registry = "public"}\n'
    )
    environment = {"RUSTUP_HOME": os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))}
    environment |= {"RUSTUP_AUTO_INSTALL": "0", "CARGO_HOME": str(tmp_path / "home")}
    environment |= {"CARGO_REGISTRIES_PUBLIC_INDEX": "sparse+https://cargo.public.test/"}
    done = site.run(["cargo", "fetch"], tmp_path, environment)
    assert done.returncode == 0, said(done)
    assert site.passed() == {"tiny"} and "mirror.test" not in (tmp_path / "Cargo.lock").read_text()


@pytest.mark.slow
def test_apt_downloads_through_the_mirror(site, tmp_path):
    control = (
        "Package: tiny\nVersion: 1.0+b1\nArchitecture: all\nMaintainer: Tests <tests@example.test>\nDescription: x\n"
    )
    (tmp_path / "tiny/DEBIAN").mkdir(parents=True)
    (tmp_path / "tiny/DEBIAN").chmod(0o755)
    (tmp_path / "tiny/DEBIAN/control").write_text(control)
    subprocess.run(["dpkg-deb", "--build", tmp_path / "tiny", tmp_path / "built"], check=True, capture_output=True)
    deb, path = (tmp_path / "built").read_bytes(), "pool/main/t/tiny_1.0+b1_all.deb"
    index = f"{control}Filename: {path}\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n".encode()
    listed = f"{hashlib.sha256(index).hexdigest()} {len(index)} main/binary-amd64/Packages"
    release = f"Suite: stable\nDate: Mon, 01 Jan 2024 00:00:00 UTC\nComponents: main\nSHA256:\n {listed}\n"
    site.mirror.pages |= {
        f"/apt/{path}": deb,
        "/apt/dists/stable/Release": release.encode(),
        "/apt/dists/stable/main/binary-amd64/Packages": index,
    }
    # An apt of its own, which reads none of this machine's sources or settings.
    for folder in ("etc/apt/apt.conf.d", "var/lib/apt/lists/partial", "var/cache/apt/archives/partial"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "status").touch()
    (tmp_path / "etc/apt/sources.list").write_text("deb [trusted=yes arch=amd64] http://apt.public.test/ stable main\n")
    (tmp_path / "apt.conf").write_text(
        f'Dir "{tmp_path}"; Dir::State::status "{tmp_path}/status"; APT::Architecture "amd64"; APT::Sandbox::User "";'
    )
    environment = {"PATH": os.environ["PATH"], "APT_CONFIG": str(tmp_path / "apt.conf")}
    done = site.run(["sh", "-c", "apt-get update && apt-get install --yes --download-only tiny"], tmp_path, environment)
    assert done.returncode == 0, said(done)
    assert (tmp_path / "var/cache/apt/archives/tiny_1.0+b1_all.deb").read_bytes() == deb
    assert site.passed() == {"tiny"} and site.blocked() == set()
