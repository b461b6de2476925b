from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_demo_recovers_twice_and_ends_with_equal_weights(job):
    run = job(use="stock", cold=True, arguments=[str(EXAMPLES / "demo.py")]).run()
    assert run.status == 0
    assert "died of SIGKILL in train_step at step 50" in run.said
    assert "hung in train_step at step 130" in run.said
    assert "equal, bit for bit" in run.output
