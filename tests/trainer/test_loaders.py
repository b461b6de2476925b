"""Each kind of loader is put back at its place in the epoch, and loads no more than it must."""

import pytest

KILLS = [(1, "on_before_backward", 3), (0, "on_validation_batch_end", 6), (1, "on_train_batch_start", 7)]
KILLS += [(0, "on_before_backward", 10)]
SCRIPT = """
class Counted(Points):
    def __getitem__(self, index):
        record("loaded", value=index)
        return self.x[index], self.x[index, :3].argmax(), index
class Shard:
    '''Knows its place, and takes a loaded one up only when it is drawn from.'''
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
class Model(Toy):
    def train_dataloader(self):
        return make_loader()
    def training_step(self, batch, batch_idx):
        return self.loss(batch["a"] if isinstance(batch, dict) else batch)
"""
TORCHDATA = """
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler as Sampler
"""
LOADERS = {
    "workers": "make_loader = lambda: DataLoader(Counted(), BATCH_SIZE, shuffle=True, num_workers=2)",
    "combined": "make_loader = lambda: {k: DataLoader(Counted(), BATCH_SIZE, shuffle=True) for k in 'ab'}",
    "a state of one's own": "make_loader = Shard",
    "torchdata": TORCHDATA
    + "make_loader = lambda: StatefulDataLoader(Counted(), BATCH_SIZE, sampler=Sampler(Counted()))",
    "torchdata, streamed": TORCHDATA + "make_loader = lambda: StatefulDataLoader(Stream(), BATCH_SIZE, num_workers=1)",
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_to_its_place_without_loading_what_it_skips(job, unbroken, name):
    run = job(f"{SCRIPT}{LOADERS[name]}\nfit(Model)", kills=KILLS).run()
    assert (run.results(), run.attempts, run.batches_redone) == (unbroken(run), 5, 0)
    assert ("not exactly: any random numbers in loader workers" in run.said) == (name == "workers")
    assert "replayed" not in run.said
    if name in ("combined", "torchdata"):  # in the last attempt: batches 10 to 18, of 8 samples
        last = [event for event in run.events("loaded") if event["pid"] == run.pid(0)]
        assert len(last) == 9 * 8 * (2 if name == "combined" else 1)


def test_litdata_gets_each_ranks_state(job, unbroken):
    script = """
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
    """
    run = job(script, kills=KILLS, env={"LITDATA_DISABLE_VERSION_CHECK": "1"}).run()
    assert (run.results(), run.attempts, "not exactly" in run.said) == (unbroken(run), 5, False)


def test_a_slow_replay_shows_a_bar_and_passes_every_deadline(job, unbroken):
    script = """
        class Slow(Stream):
            def __iter__(self):
                for index, sample in enumerate(super().__iter__()):
                    time.sleep(2.5 * (index == 10 and (FOLDER / "happened-on_before_backward-4").exists()))
                    yield sample
        class Model(Toy):
            def train_dataloader(self):
                return DataLoader(Slow(), BATCH_SIZE)
        fit(Model, max_epochs=1)
    """
    run = job(script, kills=[(1, "on_before_backward", 4)], timeouts={"first_step": 2, "train_step": 2}).run()
    assert (run.results(), run.verdicts) == (unbroken(run), [("killed", [1])])
    assert "replaying the epoch" in run.output
