"""echo.py PORT LENGTH: takes that many bytes over one TCP connection, and sends them back."""

# `socket` itself takes many seconds to import under emulation.
import _socket
import sys

port, length = map(int, sys.argv[1:])
listener = _socket.socket(_socket.AF_INET6)
listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
listener.bind(("", port))
listener.listen()
peer = _socket.socket(fileno=listener._accept()[0])
peer.sendall(peer.recv(length, _socket.MSG_WAITALL))
peer.close()
