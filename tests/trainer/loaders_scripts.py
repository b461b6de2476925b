"""The training scripts of `test_loaders.py`."""

import time

import numpy as np
import torch
from torch.utils.data import DataLoader

from tests.harness.toy import BATCH_SIZE, BATCHES, FOLDER, RANK, Points, Stream, Toy, fit, record


class Counted(Points):
    def __getitem__(self, index):
        record("loaded", value=index)
        return self.x[index], self.x[index, :3].argmax(), index


class Shard:
    """Knows its place, and takes a loaded one up only when it is drawn from."""

    place = start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < BATCHES:
            samples = [Counted()[(self.place * BATCH_SIZE + i) * 2 + RANK] for i in range(BATCH_SIZE)]
            self.place += 1
            yield torch.utils.data.default_collate(samples)
        self.place = 0

    def state_dict(self):
        return {"place": np.int64(self.place)}

    def load_state_dict(self, state):
        self.start = self.place = int(state["place"])


def with_workers():
    return DataLoader(Counted(), BATCH_SIZE, shuffle=True, num_workers=2)


def combined():
    return {name: DataLoader(Counted(), BATCH_SIZE, shuffle=True) for name in "ab"}


def torchdata():
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler

    return StatefulDataLoader(Counted(), BATCH_SIZE, sampler=sampler.StatefulDistributedSampler(Counted()))


def torchdata_streamed():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Stream(), BATCH_SIZE, num_workers=1)


def loads_with(make_loader):
    class Model(Toy):
        def train_dataloader(self):
            return make_loader()

        def training_step(self, batch, batch_idx):
            return self.loss(batch["a"] if isinstance(batch, dict) else batch)

    fit(Model)


def streams_with_litdata():
    import litdata
    from litdata.streaming import Cache

    class Model(Toy):
        def prepare_data(self):
            if not (FOLDER / "data").exists():
                (FOLDER / "data").mkdir()
                cache = Cache(str(FOLDER / "data"), chunk_size=8)
                cache._writer._rank, cache._writer._distributed_env = 0, type(cache._distributed_env)(1, 0, 1)
                for index, point in enumerate(Points().x):
                    cache[index] = point, int(point[:3].argmax()), index
                cache.done()
                cache._writer._merge_no_wait()

        def train_dataloader(self):
            data = litdata.StreamingDataset(str(FOLDER / "data"), shuffle=True)
            return litdata.StreamingDataLoader(data, batch_size=8)

    fit(Model)


def replays_slowly():
    class Slow(Stream):
        def __iter__(self):
            for index, sample in enumerate(super().__iter__()):
                time.sleep(2.5 * (index == 10 and (FOLDER / "happened-on_before_backward-4").exists()))
                yield sample

    class Model(Toy):
        def train_dataloader(self):
            return DataLoader(Slow(), BATCH_SIZE)

    fit(Model, max_epochs=1)
