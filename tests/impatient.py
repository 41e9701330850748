"""A run that waits only a second for a server's reply. A fork server imports it once for many runs that are killed."""

from prefixflow.pipeline import run_job
from prefixflow.pipeline.backends.server import clients


def run_impatiently(job, folder):
    clients.REPLY_SECONDS = 1
    run_job(job, folder, cache="prefix")
