import os

from lightning_resilience._util.processes import ProcessId
from lightning_resilience.comm.node import Node
from lightning_resilience.comm.scratch import make_scratch


def test_scratch_folders_of_dead_jobs_are_swept_and_live_ones_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_RESILIENCE_SCRATCH", str(tmp_path))
    own = ProcessId.of(os.getpid())
    live, dead = make_scratch("live", [own]), make_scratch("dead", [own._replace(started=-99)])
    make_scratch("new", [own])
    assert (live.exists(), dead.exists()) == (True, False)


def test_a_key_that_is_written_once_may_be_removed_at_any_moment(tmp_path, monkeypatch):
    node = Node(tmp_path, {})
    assert (node.write_once("key", b"first"), node.write_once("key", b"second")) == (b"first", b"first")
    monkeypatch.setattr(os, "link", lambda _, path: None)
    assert node.write_once("other", b"third") == b"third"
