"""gcp-storage-emulator, with a thread for each request: `python gcs_emulator.py HOST PORT BUCKET`.

Its own server answers one request at a time, and Arrow leaves one download open while it asks for another.
"""

import sys
import threading
from functools import partial
from http.server import ThreadingHTTPServer

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import HANDLERS, RequestHandler
from gcp_storage_emulator.storage import Storage

lock = threading.Lock()


def locked(handler, *arguments):
    """The storage is not made for threads. The answer is sent after this."""
    with lock:
        handler(*arguments)


if __name__ == "__main__":
    host, port, bucket = sys.argv[1:]
    for _, handlers in HANDLERS:
        handlers.update({method: partial(locked, handler) for method, handler in handlers.items()})
    storage = Storage(use_memory_fs=True)
    create_bucket(bucket, storage)
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((host, int(port)), partial(RequestHandler, storage)).serve_forever()
