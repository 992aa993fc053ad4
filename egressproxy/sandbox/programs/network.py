"""Makes a cell's network, hands its listeners to the launcher, then becomes bubblewrap.

Usage: network.py CHANNEL_FD NFT PROXY_ADDRESS PROXY_PORT BWRAP [ARGUMENT...]

The network namespace belongs to a user namespace that bubblewrap then leaves for a nested one, so nothing in the cell
can change a route or a rule. Removing them would gain nothing either: there is no interface to leave by.
"""

import fcntl
import os
import signal
import socket
import struct
import sys

LOOPBACK = "127.0.0.1"
# getaddrinfo with AI_ADDRCONFIG finds nothing on a machine whose only address is 127.0.0.1.
OWN_ADDRESS = "198.18.0.1"
RULES = """
table ip egressproxy {{
  chain output {{
    type nat hook output priority -100;
    meta l4proto {{ tcp, udp }} th dport 53 redirect to :53
    ip daddr 127.0.0.0/8 accept
    ip daddr {own} accept
    {exempt}
    meta l4proto tcp redirect to :{port}
  }}
}}
"""

SIOCSIFFLAGS, SIOCSIFADDR, SIOCSIFNETMASK = 0x8914, 0x8916, 0x891C
IFF_UP = 1
RTM_NEWROUTE, REQUEST_ACK_CREATE = 24, 0x405
RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_HOST, RTN_LOCAL = 254, 4, 254, 2
RTA_OIF, RTA_PREFSRC = 4, 7


def enter_namespaces() -> None:
    uid, gid = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
    # Only user 0 keeps its capabilities across exec, and nft needs them. Bubblewrap maps the real ids back.
    for name, text in (("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def route_everything_to_loopback() -> None:
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        for request, address in ((SIOCSIFADDR, OWN_ADDRESS), (SIOCSIFNETMASK, "255.255.255.255")):
            fcntl.ioctl(sock, request, struct.pack("16sH2x4s16x", b"lo:0", socket.AF_INET, socket.inet_aton(address)))
    # ip route add local default dev lo src 127.0.0.1
    route = struct.pack("8BI", socket.AF_INET, 0, 0, 0, RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_HOST, RTN_LOCAL, 0)
    route += struct.pack("HHI", 8, RTA_OIF, socket.if_nametoindex("lo"))
    route += struct.pack("HH4s", 8, RTA_PREFSRC, socket.inet_aton(LOOPBACK))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(struct.pack("IHHII", 16 + len(route), RTM_NEWROUTE, REQUEST_ACK_CREATE, 1, 0) + route)
        (error,) = struct.unpack_from("i", netlink.recv(4096), 16)
    if error:
        raise OSError(-error, os.strerror(-error))


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=1024)


def load_rules(nft: str, rules: str) -> None:
    _, status = os.waitpid(os.posix_spawn(nft, [nft, rules], {}), 0)
    if status:
        raise OSError("nft refused the rules")


def main() -> None:
    channel, nft, proxy_address, proxy_port, *bwrap = sys.argv[1:]
    # A terminal signals the whole process group. The command decides what that means, not its scaffolding.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    step = "namespaces"
    try:
        enter_namespaces()
        route_everything_to_loopback()
        step = "listeners"
        proxy, captured = listen(proxy_address, int(proxy_port)), listen(LOOPBACK, 0)
        dns_tcp, dns_udp = listen(LOOPBACK, 53), socket.socket(type=socket.SOCK_DGRAM)
        dns_udp.bind((LOOPBACK, 53))
        step = "nftables"
        exempt = "" if ":" in proxy_address else f"ip daddr {proxy_address} tcp dport {proxy_port} accept"
        load_rules(nft, RULES.format(own=OWN_ADDRESS, exempt=exempt, port=captured.getsockname()[1]))
        step = "bubblewrap"
        launcher = socket.socket(fileno=int(channel))
        socket.send_fds(launcher, [b"listeners"], [sock.fileno() for sock in (proxy, captured, dns_udp, dns_tcp)])
        os.execv(bwrap[0], bwrap)
    except OSError as error:
        sys.exit(f"{step}: {error.strerror or error}")


if __name__ == "__main__":
    main()
