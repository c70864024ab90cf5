"""The embedded Prefect server's process. Run by path, with a listening socket's descriptor.

It ends when its standard input closes, so it does not outlive a client that was killed.
"""

import os
import socket
import sys
import threading
import time

import uvicorn

_GRACE_SECONDS = 3


def main() -> None:
    config = uvicorn.Config(
        "prefect.server.api.server:create_app", factory=True, log_level="error", lifespan="on"
    )
    server = uvicorn.Server(config)

    def follow_client() -> None:
        os.read(0, 1)
        while not server.started:  # Cut short, a migration would leave a broken database.
            time.sleep(0.1)
        server.should_exit = True
        time.sleep(_GRACE_SECONDS)
        os._exit(0)

    threading.Thread(target=follow_client, daemon=True).start()
    server.run([socket.socket(fileno=int(sys.argv[1]))])
    os._exit(0)  # Tearing the interpreter down takes a second more.


if __name__ == "__main__":
    main()
