"""echo.py [HOST]: sends standard input to HOST over TCP and prints what comes back, or is that host."""

import socket
import sys

PORT = 7000

if len(sys.argv) == 1:
    peer, _ = socket.create_server(("", PORT), family=socket.AF_INET6, dualstack_ipv6=True).accept()
    peer.sendall(peer.makefile("rb").read())
else:
    peer = socket.create_connection((sys.argv[1], PORT))
    peer.sendall(sys.stdin.buffer.read())
    peer.shutdown(socket.SHUT_WR)
    sys.stdout.buffer.write(peer.makefile("rb").read())
