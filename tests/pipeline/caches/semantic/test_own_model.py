import pytest

from prefixflow.pipeline.caches.semantic.own_model import model_doubts
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.run.checked_job import Workload


def test_an_isolated_verifier_doubts_alike_with_no_engine_in_this_process(make_job, meter):
    job, pairs = make_job({"prompt": ["Hi"]}), [("Paid.", "Settled."), ("Up.", "Down.")]
    apart, own = (model_doubts(Workload(job, Options.of(isolate=mode)), pairs) for mode in ("on", "off"))
    assert apart == pytest.approx(own) and len(set(own)) == 2
    assert meter.engines == 1
