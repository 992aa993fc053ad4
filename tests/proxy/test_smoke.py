def test_smoke(make_proxy, origin):
    p = make_proxy("""
    tools:
      Bash: {allow: ["a.test:*", {host: "t.test:*", tunnel: true}]}
    """)
    for u in (origin.url(), origin.url(tls=False), origin.url("b.test"), origin.url("t.test"), "https://a.test:1/"):
        for extra in ((), ("--http1.1",), ("-d", "x=1"), ("-T", "/usr/bin/git")):
            r = p.run("Bash", "curl", "-sS", *extra, u, u)
            print(u, extra, r.returncode, r.stdout[:100], r.stderr)
    print(p.cli("log").stdout[-2500:], p.output.read_text())
