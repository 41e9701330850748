import json
import socket
import threading
from types import SimpleNamespace

import pytest
from pyarrow.fs import FileInfo, FileType

from prefixflow.pipeline import JobError, RunError
from prefixflow.pipeline.store import lease
from prefixflow.pipeline.store.place import RemotePlace
from prefixflow.pipeline.urls import Url


@pytest.fixture
def place(bucket):
    return lambda key="run": RemotePlace(Url.parse(bucket.url(key)))


def write(place, files):
    for name, text in files.items():
        (place.path / name).parent.mkdir(parents=True, exist_ok=True)
        (place.path / name).write_text(text)


def test_markers_leave_first_and_arrive_last_and_a_failed_upload_is_made_up(place, bucket, monkeypatch):
    with (first := place()).opened():
        write(first, dict.fromkeys(["run.json", "summary.json", "work/0/plan.json", "work/0/old", "work/same"], "1"))
        first.sync()
    steps, upload, delete, faults = [], Url.upload, Url.delete, [OSError("connection reset")]

    def flaky_upload(url, source):
        if url.name == "plan.json" and faults:
            raise faults.pop()
        steps.append(f"+{url.name}")
        upload(url, source)

    with (second := place()).opened():
        for name in ("work/0/plan.json", "work/0/old"):
            (second.path / name).unlink()
        write(second, dict.fromkeys(["summary.json", "work/1/plan.json", "work/1/new", "work/.x.partial"], "22"))
        monkeypatch.setattr(Url, "upload", flaky_upload)
        monkeypatch.setattr(Url, "delete", lambda url: (steps.append(f"-{url.name}"), delete(url)))
        with pytest.raises(OSError):
            second.sync()
        second.sync()
        steps = [step for step in steps if step != "+.lock"]
        assert steps == ["-summary.json", "-plan.json", "+new", "-old", "-plan.json", "+plan.json", "+summary.json"]
    kept = [".lock", "run.json", "summary.json", "work/1/new", "work/1/plan.json", "work/same"]
    assert sorted(bucket.files()) == [f"run/{name}" for name in kept]
    assert not first.path.exists() and not second.path.exists()


def test_a_second_live_run_is_refused_here_and_on_another_machine(place, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENT_BEATS", 1000)
    here = socket.gethostname()
    with (first := place()).opened():
        for host in (here, "elsewhere"):
            is_second = lambda: threading.current_thread().name != "lease"  # noqa: E731
            monkeypatch.setattr(socket, "gethostname", lambda host=host, second=is_second: host if second() else here)
            with pytest.raises(JobError, match="another run is writing to s3://"), place().opened():
                pass
        first.sync()


def test_a_live_run_in_another_container_of_the_same_name_keeps_its_lease(place, monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENT_BEATS", 1000)
    with (first := place()).opened():
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        with pytest.raises(JobError, match="another run is writing"), place().opened():
            pass
        first.sync()


@pytest.mark.parametrize("is_here", [True, False])
def test_a_dead_process_loses_its_lease_and_its_copy(place, bucket, monkeypatch, tmp_path, is_here):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 1000 if is_here else 0.02)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    if is_here:
        (tmp_path / "prefixflow-run-old").mkdir()
        (tmp_path / "prefixflow-run-old/held").touch()
    bucket.put("run/.lease-prefixflow-run-old", json.dumps({"host": socket.gethostname()}))
    with place().opened():
        assert "run/.lease-prefixflow-run-old" not in bucket.files()
    assert not list(tmp_path.iterdir())


def test_folders_without_markers_are_seen_on_gcs(monkeypatch):
    def listing(selector):
        if isinstance(selector, str):
            return FileInfo(selector, FileType.Directory)
        return [FileInfo("team/out/2026/01/photo.jpg", FileType.File)] if selector.recursive else []

    store = SimpleNamespace(type_name="gcs", get_file_info=listing)
    monkeypatch.setattr(Url, "_resolve", lambda url: (store, url.location))
    assert Url.parse("gs://team/out").names() == ["2026/"]
    with pytest.raises(JobError, match="is not a run folder"), RemotePlace(Url.parse("gs://team/out")).opened():
        pass


def test_a_run_that_lost_its_lease_writes_nothing_more(place, bucket):
    with (held := place()).opened():
        [key] = bucket.files()
        bucket.client.delete_object(Bucket=bucket.name, Key=key)
        write(held, {"run.json": "{}"})
        with pytest.raises(RunError, match="another run took over"):
            held.sync()
    assert not bucket.files()


@pytest.mark.parametrize("key", ["", "photos", "photos/run.json"])
def test_what_is_not_a_run_is_refused_untouched(place, bucket, monkeypatch, key):
    bucket.put("photos/run.json", "theirs")
    monkeypatch.delattr(Url, "download")
    with pytest.raises(JobError, match="is not a run folder"), place(key).opened():
        pass
    assert bucket.files() == {"photos/run.json": b"theirs"}


def test_a_missing_bucket_is_named(bucket):
    missing = RemotePlace(Url.parse(bucket.url("run", "absent")))
    with pytest.raises(JobError, match=r"cannot write to s3://absent/run: .*NO_SUCH_BUCKET"), missing.opened():
        pass
