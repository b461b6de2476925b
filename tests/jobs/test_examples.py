from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(job, name, *arguments, use="strategy"):
    return job(use=use, arguments=[str(EXAMPLES / name), *arguments]).run()


def test_the_digits_survive_a_kill_and_a_hang_with_equal_weights(job):
    stock = example(job, "digits.py", "--out", "out", "--stock", use="stock")
    run = example(job, "digits.py", "--out", "out", "--faults")
    assert (stock.status, run.status, run.verdicts) == (0, 0, [("killed", [1]), ("hang", [0])])
    torch.testing.assert_close(*(torch.load(found.folder / "out/weights.pt") for found in (stock, run)), rtol=0, atol=0)


def test_a_flaky_download_ends_a_stock_job_and_not_ours(job):
    stock = example(job, "flaky_download.py", "--stock", use="stock")
    assert stock.status != 0 and "Temporary failure in name resolution" in stock.output
    run = example(job, "flaky_download.py")
    assert (run.status, run.incidents) == (0, [])
    assert "name resolution" in run.said and "accuracy on the downloaded bundle" in run.output


def test_uneven_shards_finish_with_the_shortest_or_the_longest(job):
    for policy, steps in (("stop", 26), ("join", 30)):
        run = example(job, "uneven_shards.py", "--uneven-batches", policy)
        assert f"finished at step {steps}" in run.output and "rank 0: 15; rank 1: 13" in run.said


def test_a_pipelines_slow_first_step_passes_and_a_stage_that_hangs_later_is_named(job):
    clean, run = example(job, "pipeline.py"), example(job, "pipeline.py", "--hang")
    ends = [sorted(line for line in found.output.splitlines() if "ends with" in line) for found in (clean, run)]
    assert (clean.verdicts, run.verdicts, len(ends[0])) == ([], [("hang", [1])], 2)
    assert ends[0] == ends[1] and "resuming at step 20." in run.said
