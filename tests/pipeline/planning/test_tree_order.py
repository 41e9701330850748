import random

import numpy as np
import pyarrow.parquet as pq
import pytest
from more_itertools import chunked

from prefixflow.engine.tree import fenced
from prefixflow.pipeline.planning import columns, front_coding, sorter
from prefixflow.pipeline.planning.columns import RequestColumns
from prefixflow.pipeline.planning.front_coding import read_requests, with_shared, write_requests
from prefixflow.pipeline.planning.shards import cut_shards
from prefixflow.pipeline.records import Request
from tests.pipeline.oracle import tree_size


def planned(prompts):
    return [
        Request(order=i, row=i, task="a", decoding="{}", max_tokens=1, seed=-i, prompt=np.array(p, ">i4").tobytes())
        for i, p in enumerate(prompts)
    ]


def random_prompts(count):
    """Ids that agree in some of their bytes, with repeats and with prompts that begin others."""
    draw = random.Random(0)
    return [draw.choices([1, 2, 256, 257, 70_000], k=draw.randint(1, 6)) for _ in range(count)]


@pytest.mark.parametrize("files", [0, 1, 3, 4, 29])
@pytest.mark.parametrize("tenants", [[None], [None, "a", "b"]])
def test_sorts_more_files_than_it_merges_at_once(tmp_path, monkeypatch, files, tenants):
    """Each batch has a start of its own, and some fields are the same only within a batch."""
    monkeypatch.setattr(sorter, "_FAN_IN", 3)
    monkeypatch.setattr(sorter, "_BUFFER_BYTES", 8 * sorter._REQUEST_BYTES)
    monkeypatch.setattr(columns, "_PART_REQUESTS", 2)
    draw, tree = random.Random(files), sorter.Sorter(tmp_path)
    requests = planned([9, 9, 9 + at // 21 % 2, *prompt] for at, prompt in enumerate(random_prompts(files * 7)))
    for request in requests:
        request.task, request.tenant, request.fixed_tokens = f"task {request.order // 14}", draw.choice(tenants), 1
    for batch in chunked(requests, 7):
        tree.add(RequestColumns.of(batch))
    parts = list(tree.sorted())
    expected = sorted(requests, key=lambda request: fenced(request.prompt, request.fence))
    assert [request for part in parts for request in part.requests()] == expected
    assert not list(tmp_path.iterdir())
    for part in parts:
        assert part.shared()[1:].tolist() == [shared for _, shared in with_shared(part.requests())][1:]


def test_front_coding_stores_each_tree_token_once(tmp_path, monkeypatch):
    monkeypatch.setattr(front_coding, "_GROUP_REQUESTS", 16)
    prompts, path = sorted(random_prompts(100)), tmp_path / "requests.parquet"
    with path.open("wb") as file:
        write_requests(file, planned(prompts))
    assert list(read_requests(path)) == planned(prompts)
    assert sum(map(len, pq.read_table(path)["tokens"].to_pylist())) == 4 * tree_size(prompts)


@pytest.mark.parametrize(("rows", "sizes"), [(1, [1] * 10), (4, [4, 4, 2]), (5, [5, 5]), (11, [10])])
def test_shards_have_the_rows_asked_for(rows, sizes):
    requests = planned(sorted(random_prompts(10)))
    shards = list(cut_shards(with_shared(requests), rows, 1))
    assert list(map(len, shards)) == sizes
    assert [request for shard in shards for request, _ in shard] == requests


def test_shards_sized_by_work_end_between_documents():
    prompts = [[document] * 20 + [question] * 10 for document in range(12) for question in range(4)]
    shards = list(cut_shards(with_shared(planned(prompts)), None, 170))
    assert [request for shard in shards for request, _ in shard] == planned(prompts)
    assert {len(shard) for shard in shards} == {8}


def test_request_larger_than_a_shard_gets_its_own():
    shards = cut_shards(with_shared(planned([[token] * 50 for token in range(5)])), None, 10)
    assert list(map(len, shards)) == [1] * 5
