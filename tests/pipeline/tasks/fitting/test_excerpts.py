import bm25s
import pytest

from prefixflow.pipeline import plan_job
from tests.pipeline.tasks.fitting.texts import report, text_of

GAP = "\n\n[...]\n\n"
OPENING, ENDING = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
FACTS = {5: "A zebra.", 20: "A zebra and a llama and an otter.", 35: "A zebra and a llama."}


@pytest.fixture
def excerpt(make_job, show):
    """What the model sees of a document."""

    def retrieve(text, question, **keys):
        job = make_job({"text": [text]}, document="text", long_documents="retrieve", tasks={"a": question}, **keys)
        return show(job)["text"].removeprefix(OPENING).removesuffix(f"\n\n{question}{ENDING}")

    return retrieve


@pytest.mark.parametrize("keep", ["both", "head", "tail"])
def test_truncation_cuts_only_the_document_and_alike_for_every_task(make_job, run, model, tokenizer, keep):
    text, tasks = report(40), {"a": "Why?", "b": "When does the lease end? " * 6}
    keys = {"document": "text", "system": "Be kind.", "long_documents": "truncate", "truncate_keep": keep}
    ledger = run(make_job({"text": [text]}, tasks=tasks, **keys)).ledger

    frame = f"<|im_start|>system\nBe kind.<|im_end|>\n{OPENING}"
    [kept] = {r.text.removeprefix(frame).removesuffix(f"\n\n{tasks[r.task]}{ENDING}") for r in model.asked}
    head, tail = (part.strip("\n") for part in kept.split("[...]"))
    assert text.startswith(head)
    assert text.endswith(tail)
    assert (bool(head), bool(tail)) == (keep != "tail", keep != "head")
    assert 495 <= max(len(request.ids) for request in model.asked) <= 508
    dropped = len(tokenizer.encode(text[len(head) : len(text) - len(tail)]))
    assert ledger["truncated_tokens"].to_list() == pytest.approx([dropped] * 2, abs=4)


def test_the_best_chunks_go_at_the_two_ends(excerpt):
    chunks = excerpt(report(40, FACTS), "zebra llama otter", chunk_tokens=60).split(GAP)
    assert len(chunks) > 4
    assert all(FACTS[number] in chunks[place] for number, place in ((20, -1), (35, 0), (5, -2)))


def test_a_sentence_in_devanagari_is_found_whole(excerpt):
    fact = "किले में नौ कुएँ हैं।"
    text = " ".join(["नदी पुराने पुल के नीचे बहती है।"] * 20 + [fact] + ["कल काले कौए कई थे।"] * 20)
    assert fact in excerpt(text, "किले में कितने कुएँ हैं?", chunk_tokens=150)


def test_document_order_keeps_the_chunks_as_they_stood(excerpt):
    text = report(40, FACTS)
    kept = excerpt(text, "zebra llama otter", chunk_tokens=60, retrieve_order="document")
    places = [text.index(chunk) for chunk in kept.split(GAP)]
    assert places == sorted(places)
    assert all(fact in kept for fact in FACTS.values())


@pytest.mark.parametrize(
    ("filler", "fact", "question"),
    [
        (text_of("chinese", 300), "保险箱的密码是四八一七。", "密码是什么"),
        ("きょうはとてもさむいです。" * 25, "パスワードはさくらです。", "パスワードをおしえて"),
    ],
    ids=["chinese", "japanese"],
)
def test_text_without_spaces_is_searched(excerpt, filler, fact, question):
    assert fact in excerpt(f"{filler}。{fact}{filler}", question).split(GAP)[-1]


@pytest.mark.parametrize("question", ["Zebra?", "Why?", "?"])
def test_a_question_that_matches_nothing_gets_the_start(excerpt, question):
    assert excerpt(report(40), question, retrieve_order="document").startswith(report(3))


def test_an_embedder_finds_what_shares_no_word_with_the_question(excerpt):
    fact = "The physician prescribed antibiotics for her infection."
    text, question = report(30, {21: fact}), "Which medicine did a doctor give?"
    assert fact not in excerpt(text, question)
    assert fact in excerpt(text, question, embedder="sentence-transformers/all-MiniLM-L6-v2").split(GAP)[-1]


@pytest.mark.parametrize("name", ["", "zoo/animals.md"], ids=["folder", "file"])
def test_a_long_context_is_indexed_once_and_searched_for_each_row(make_job, run, model, monkeypatch, tmp_path, name):
    facts = {"zebra": "The zebra is Tom.", "otter": "The otter is Ann."}
    folder = tmp_path / "knowledge"
    (folder / "zoo").mkdir(parents=True)
    (folder / "filler.txt").write_text(report(20, seed=1))
    (folder / "zoo/animals.md").write_text(report(60, {30: facts["zebra"], 50: facts["otter"]}))
    index, indexed = bm25s.BM25.index, []
    monkeypatch.setattr(bm25s.BM25, "index", lambda *call, **keys: indexed.append(1) or index(*call, **keys))
    rows = {"question": ["zebra", "Please tell me, who is that otter?"]}

    run(make_job(rows, context=folder / name, long_documents="retrieve", tasks={"a": "{{ question }}"}))

    found = {request.row: [word for word, fact in facts.items() if fact in request.text] for request in model.asked}
    assert (found, len(indexed)) == ({0: ["zebra"], 1: ["otter"]}, 1)


def test_a_long_context_and_a_long_document_are_both_searched(make_job, tmp_path):
    (tmp_path / "facts.txt").write_text(report(40, {30: "The zebra is Tom."}))
    keys = {"document": "text", "context": tmp_path / "facts.txt", "long_documents": "retrieve"}
    job = make_job({"text": [report(40, {30: "The zebra is old."})]}, tasks={"a": "Zebra?"}, **keys)
    [prompt] = plan_job(job, show=0).prompts
    system, user = prompt["text"].split(OPENING)
    assert ("is Tom" in system, "is old" in user, prompt["error"]) == (True, True, None)
