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
