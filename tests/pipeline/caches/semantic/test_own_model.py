import pytest

from prefixflow.pipeline.caches.semantic.own_model import model_doubts
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.run.checked_job import check_job, models_of


def test_an_isolated_verifier_doubts_alike_with_no_engine_in_this_process(make_job, meter):
    job, pairs = make_job({"prompt": ["Hi"]}), [("Paid.", "Settled."), ("Up.", "Down.")]

    def doubts(isolate):
        checked = check_job(job, Options.of(isolate=isolate))
        [builder] = checked.builders(models_of(backends := checked.backends()))
        return model_doubts(builder, backends["output"].answer_alone, pairs)

    apart, own = doubts("on"), doubts("off")
    assert apart == pytest.approx(own) and len(set(own)) == 2
    assert meter.engines == 1
