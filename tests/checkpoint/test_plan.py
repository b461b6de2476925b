import pytest

from lightning_resilience.checkpoint.plan import Offer, choose


@pytest.mark.parametrize(
    ("offers", "oldest_left", "plan"),
    [
        ({0: (27, [(27, 9)]), 1: (24, [(24, 8)])}, 24, (27, 9, [0])),
        ({0: (19, [(18, 6), (19, 6)]), 2: (18, [(18, 6)])}, 18, (18, 6, [0, 2])),
        ({0: (19, [(18, 6), (19, 6)]), 1: (19, [(18, 6), (19, 6)])}, None, (19, 6, [0, 1])),
        ({0: (19, [(18, 6), (19, 6)])}, 15, (18, 6, [0])),
        ({0: (24, [])}, 24, None),
    ],
)
def test_which_snapshot_is_saved(offers, oldest_left, plan):
    assert choose({rank: Offer(*offer) for rank, offer in offers.items()}, oldest_left) == plan
