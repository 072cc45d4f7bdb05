"""The entry point of a worker that is started, not forked. It connects to the socket that it is given."""

import socket
import sys

from kernelopt.workers.session import serve

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[1])
    serve(connection)
