"""The temporary Prefect server's own process, run as a script with its folder as the argument.

It prints its port and serves until its standard input closes, so it cannot outlive the process that
started it, however that one ends.
"""

import os
import shutil
import socket
import sys
import threading


def exit_with_parent(folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def serve(folder: str) -> None:
    threading.Thread(target=exit_with_parent, args=(folder,), daemon=True).start()
    # The system picks the port, so two runs that start together cannot race for one.
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)

    # Imported late because they take seconds, and the parent is waiting for the port.
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", lifespan="on")
    uvicorn.Server(config).run(sockets=[listener])


if __name__ == "__main__":
    serve(sys.argv[1])
