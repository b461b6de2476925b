import pytest

from lightning_resilience.checkpoint.schedule import Schedule


@pytest.mark.parametrize("cost", [0.001, 1, 60, 600])
def test_periodic_saves_keep_to_the_budget_and_come_sooner_after_failures(cost):
    calm, troubled = (Schedule(0, cost, failures=failures).interval(0) for failures in (0, 50))
    assert cost / troubled <= 0.01 and troubled <= calm
    assert Schedule(0, 0.2, failures=3).interval(0) == Schedule(0, 0.2).interval(0) / 2


def test_a_slow_save_begins_early_enough_before_the_end():
    schedule, saves = Schedule(0, 1, duration=40, given_interval=1e9, end=1000), []
    for now in range(0, 1100, 10):
        if schedule.is_due(now, step_seconds=10):
            saves.append(now)
            schedule.last_save = now
    assert saves == [600, 900, 950]
