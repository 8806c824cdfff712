"""The process that a `CompilerPool` starts, as `python -m ... SOCKET PROCESSES`.

It imports torch and Triton once, and forks a worker for each kernel. It has no threads and never touches
CUDA, so forking is safe. When its client exits, however that happens, the socket closes and it ends too.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from .variant import Variant

_IDLE_SECONDS = 120  # then it gives its memory back, and the client starts another if it needs one
_BACKGROUND_NICENESS = 5  # so that data loaders come first


def _work(variant: Variant, is_urgent: bool) -> None:
    os.nice(0 if is_urgent else _BACKGROUND_NICENESS)
    variant.compile()


def serve(client: Connection, processes: int) -> None:
    """Receives (variant, is_urgent) pairs. Sends each variant's digest back once its worker has ended."""
    queue: dict[Variant, bool] = {}
    running: dict[int, tuple[BaseProcess, Variant]] = {}
    while ready := wait([client, *running], None if running else _IDLE_SECONDS):
        for sentinel in running.keys() & ready:
            worker, variant = running.pop(sentinel)
            worker.join()
            client.send(variant.digest)
        while client.poll():
            queue.update([client.recv()])
        while queue and len(running) < processes:
            variant = max(queue, key=queue.__getitem__)  # the earliest urgent one, or else the earliest
            is_urgent = queue.pop(variant)
            variant.warm_up()
            worker = multiprocessing.get_context("fork").Process(target=_work, args=(variant, is_urgent))
            worker.start()
            running[worker.sentinel] = worker, variant


def main() -> None:
    client, processes = Connection(int(sys.argv[1])), int(sys.argv[2])
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            tempfile.tempdir = os.environ["TMPDIR"] = folder  # killed workers cannot remove their own files
            with contextlib.suppress(EOFError, ConnectionError):
                serve(client, processes)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # this process leads the group of its workers and their ptxas


if __name__ == "__main__":
    main()
