"""Forks a child for each job on standard input, which dies so many seconds into publishing. Forks spare the imports."""

import json
import os
import signal
import sys
import time

from prefixflow.pipeline import Job, run_job
from prefixflow.pipeline.publishing.publisher import Publisher


def publish_and_die(self, *arguments):
    started = time.perf_counter()
    signal.setitimer(signal.ITIMER_REAL, order["after"])  # Unhandled, it ends the process as SIGKILL does.
    publish(self, *arguments)
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(time.perf_counter() - started, end="", flush=True)


publish, Publisher.publish = Publisher.publish, publish_and_die
for line in sys.stdin:
    order = json.loads(line)
    if not os.fork():
        run_job(Job(**order["job"]), **order["options"])
        os._exit(0)
    os.wait()
    print(flush=True)
