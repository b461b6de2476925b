"""A new kind of state, or a new launcher, is one class and one line."""

from tests import extension_scripts as scripts
from tests.harness.job import fault


def test_a_new_kind_of_state_is_resumed(job, unbroken):
    run = job(scripts.with_a_new_state, faults=[fault("kill", 1, 8)]).run()
    assert (run.attempts, run.results()) == (2, unbroken(run))


def test_a_new_launcher_hears_of_a_failure(job):
    run = job(scripts.with_a_new_launcher, use="callback", faults=[fault("kill", 1, 8)], env={"BATCH_JOB_ID": "7"})
    assert [event["at"] for event in run.run().events("resubmitted")] == [8]
