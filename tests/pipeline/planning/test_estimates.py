from prefixflow.pipeline import Job, plan_job


def test_a_follow_up_of_a_stored_answer_is_estimated_with_its_document(tiny_model, run):
    keys = {"model": tiny_model, "document": "text", "layout": "document_first", "max_tokens": 2}
    keys["input"] = {"text": [f"{letter} says that the rent is due. " * 8 for letter in "ABC"]}
    run(Job(tasks={"kind": "Kind?"}, **keys), cache="all")
    job = Job(tasks={"kind": "Kind?", "why": "Why {{ kind }}?"}, **keys)
    plan, computed = plan_job(job), run(job, cache="all").summary["computed_tokens"]
    assert plan.computed_tokens == 0
    assert 0.75 * computed < plan.estimated_later_tokens < 1.25 * computed
