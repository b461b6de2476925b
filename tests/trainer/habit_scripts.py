"""Scripts as people write them, for `test_habits.py` and the soak."""

import collections
import dataclasses
import itertools
import os
import random
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler

from tests.harness.toy import BATCH_SIZE, BATCHES, FOLDER, RANK, At, Points, Stream, Toy, digest, fit, pl, record

BACKWARD_PASSES = 0


class Meter:
    def __init__(self):
        self.total, self.recent = 0.0, collections.deque(maxlen=4)

    def add(self, value):
        self.total += value
        self.recent.append(value)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng, self.calls = np.random.default_rng(RANK), 0

    def forward(self, x):
        self.calls += self.training
        return x + self.rng.normal() / (10 + self.calls) if self.training else x


class Drawing(Sampler):
    def __init__(self):
        self.rng, self.order = random.Random(RANK), list(range(BATCHES * BATCH_SIZE))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order)


class Steady(Points):
    def __getitem__(self, index):
        return self.x[index], self.x[index, :3].argmax(), index


class Augmented(Steady):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(RANK)
        x, *rest = super().__getitem__(index)
        return x + self.rng.normal() / 10, *rest


class Counting(Stream):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        samples = list(super().__iter__())
        yield from random.Random(self.epoch).sample(samples, len(samples))


class History(pl.Callback):
    def __init__(self):
        self.losses, self.seen = [], 0

    def on_before_backward(self, trainer, model, loss):
        self.seen += RANK + 1

    def on_validation_end(self, trainer, model):
        self.losses.append(trainer.callback_metrics["val_loss"].item())

    def on_train_end(self, trainer, model):
        record("done", "history", [self.losses, self.seen])

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Untidy(Toy):
    """Keeps its state wherever it happens to."""

    def __init__(self, width=16, lr=0.01):
        super().__init__(width)
        self.noise, self.meter, self.outputs, self.means, self.by_class = Noisy(), Meter(), [], [], {}
        self.is_open, self.file, self.stage = False, None, 0
        self.register_buffer("centre", None)

    def on_fit_start(self):
        super().on_fit_start()
        nn.init.eye_(self.net[0].weight)
        self.anchor = self.net[4].weight.detach().clone()

    def on_train_epoch_start(self):
        self.stage += 1
        self.net[3].p = 0.1 * (self.stage % 4) + 0.01 * (self.means[-1] if self.stage > 1 else 0)

    def training_step(self, batch, batch_idx):
        if not self.is_open:
            self.is_open, self.file = True, (FOLDER / f"log-{RANK}").open("a")
        if self.centre is None:
            self.centre = torch.full((8,), 0.25)
        loss = self.loss([self.noise(batch[0] - self.centre), *batch[1:]])
        self.outputs.append(loss.detach())
        self.meter.add(loss.item())
        self.by_class.setdefault(int(batch[1][0]), []).append(batch_idx)
        self.hparams.decay = self.hparams.get("decay", 1.0) * 0.99
        print(loss.item(), file=self.file)
        pull = (self.net[4].weight - self.anchor).square().sum()
        return loss * self.hparams.decay / max(self.meter.recent) + pull

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.means.append(torch.stack(self.outputs).mean().item())
        self.outputs.clear()

    def on_train_end(self):
        record("done", "attributes", [self.means, self.meter.total, sorted(self.by_class.items())])


LOADERS = {
    "sampler": lambda: DataLoader(Augmented(), BATCH_SIZE, sampler=Drawing()),
    "sampler and workers": lambda: DataLoader(Steady(), BATCH_SIZE, sampler=Drawing(), num_workers=1),
    "stream": lambda: DataLoader(Counting(), BATCH_SIZE),
}


def untidy(loader="sampler", callbacks=(), **arguments):
    seen = 0

    class Data(Untidy):
        def on_after_backward(self):
            global BACKWARD_PASSES
            nonlocal seen
            BACKWARD_PASSES, seen = BACKWARD_PASSES + 1, seen + BATCH_SIZE

        def train_dataloader(self):
            return LOADERS[loader]()

    fit(Data, callbacks=[History(), *callbacks], use_distributed_sampler=False, **arguments)
    record("done", "variables", [BACKWARD_PASSES, seen])


def clears_its_optimizer(model):
    model.trainer.optimizers[0].state.clear()


def zeroes_its_moments(model):
    for state in model.trainer.optimizers[0].state.values():
        state["exp_avg"].data.zero_()


def makes_its_optimizer_anew(model):
    model.trainer.strategy.setup_optimizers(model.trainer)


def switches_its_optimizer(model):
    if model.current_epoch == 1:
        model.trainer.optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)]
        model.trainer.lr_scheduler_configs[0].scheduler.optimizer = model.trainer.optimizers[0]


def adds_a_group(model):
    if model.current_epoch == 1:
        model.trainer.optimizers[0].add_param_group({"params": model.net[0].parameters(), "initial_lr": 0.01})


def at_each_epochs_start(habit):
    class Model(Toy):
        on_train_epoch_start = habit

        def configure_optimizers(self):
            if self.trainer.global_step == 0:
                nn.init.zeros_(self.net[4].bias)
            optimizer = torch.optim.AdamW(self.net[1 * (habit is adds_a_group) :].parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        def on_before_zero_grad(self, optimizer):
            self.zero_grad()

    fit(Model)


def has_a_bank(**arguments):
    class Model(Toy):
        def __init__(self, width=16, lr=0.01):
            super().__init__()
            self.register_buffer("bank", torch.zeros(2**21), persistent=False)

        def training_step(self, batch, batch_idx):
            if self.global_step > 4:  # after the first probes
                self.bank[self.global_step] = batch[0].mean()
            return self.loss(batch) * (1 + self.bank[:20].sum().item())

    fit(Model, ddp={"broadcast_buffers": False}, callback=arguments)


def keeps_its_best_by_a_local_metric():
    class Model(Toy):
        def on_validation_epoch_end(self):
            self.log("own", -1.0 * self.current_epoch - RANK / 10)

    best = pl.callbacks.ModelCheckpoint(FOLDER / "best", "{own:.1f}", monitor="own", mode="max")
    fit(Model, callbacks=[best], enable_checkpointing=True)
    record("done", "best", [os.path.basename(best.best_model_path), os.listdir(FOLDER / "best")])


def anneals_over_its_epochs():
    class Model(Toy):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]

    fit(Model, max_epochs=int(os.environ.get("EPOCHS", 3)))


def counts_where_nothing_sees_it(**arguments):
    class Model(Toy):
        def training_step(self, batch, batch_idx):
            os.environ["CALLS"] = os.environ.get("CALLS", "") + "x"
            return self.loss(batch) * (1 + 1 / len(os.environ["CALLS"]))

    fit(Model, **arguments)


def draws_from_an_iterator():
    weights = (1 / count for count in itertools.count(1))

    class Model(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * next(weights)

    fit(Model)


def loads_with(make_loader, **arguments):
    class Model(Toy):
        def train_dataloader(self):
            return make_loader()

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch["x"].float(), batch["y"], batch["y"]] if isinstance(batch, dict) else batch

        def on_train_epoch_start(self):
            getattr(self.trainer.train_dataloader.dataset, "set_epoch", int)(self.current_epoch)

    fit(Model, use_distributed_sampler=False, **arguments)


def shuffled_by_the_clock():
    class Shuffled(Stream):
        def __iter__(self):
            return iter(random.Random(time.time_ns()).sample(list(super().__iter__()), BATCHES * BATCH_SIZE))

    return DataLoader(Shuffled(), BATCH_SIZE)


def with_a_restore_that(how):
    class Loader(DataLoader):
        def state_dict(self):
            return {"shard": 1}

        def load_state_dict(self, state):
            if how == "fails":
                raise IndexError("no such shard")

    return Loader(Counting(), BATCH_SIZE)


def rows():
    return ({"x": x.tolist(), "y": int(y)} for x, y, _ in Stream())


def web_data_set(seeded=True):
    import webdataset

    shards, samples = [str(FOLDER / f"shard-{RANK}-{n}.tar") for n in range(3)], list(rows())
    for number, shard in enumerate(shards):
        with webdataset.TarWriter(shard) as writer:
            for index, row in enumerate(samples[number::3]):
                writer.write({"__key__": f"{number}-{index}", "json": row})
    shuffle = webdataset.detshuffle if seeded else webdataset.shuffle
    stages = shuffle(3, 3), webdataset.tarfile_to_samples(), shuffle(20, 20), webdataset.decode()
    to_sample = webdataset.map(lambda row: {"x": torch.tensor(row["json"]["x"]), "y": row["json"]["y"]})
    return DataLoader(webdataset.DataPipeline(webdataset.SimpleShardList(shards), *stages, to_sample), BATCH_SIZE)


def hugging_face_stream(stateful=False):
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = datasets.Dataset.from_list(list(rows())).to_iterable_dataset(num_shards=3)
    data = data.shuffle(seed=0, buffer_size=20).with_format("torch")
    return (StatefulDataLoader if stateful else DataLoader)(data, BATCH_SIZE)


def asks_to_stop(hook, rank, step):
    fit(callbacks=[At(hook, lambda trainer: setattr(trainer, "should_stop", True), rank, step)])


def has_a_time_limit():
    def tick(trainer):
        """Each step takes a minute."""
        timer = next(callback for callback in trainer.callbacks if isinstance(callback, pl.callbacks.Timer))
        timer._start_time[pl.trainer.states.RunningStage.TRAINING] -= 60

    fit(max_time={"minutes": 13, "seconds": 40}, callbacks=[At("on_before_backward", tick)])


def has_typed_batches_and_no_trainer():
    @dataclasses.dataclass(slots=True)
    class Batch:
        x: torch.Tensor
        y: torch.Tensor

        def __iter__(self):
            return iter((self.x, self.y, self.y))

    class Model(Toy):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return Batch(*batch[:2]) if self.training else batch

    model = fit(Model, max_epochs=1).lightning_module
    del model._trainer
    fit(lambda: model, max_epochs=1, name="again")
    record("done", "buffers", digest(model.buffers()))


def closes_its_output():
    sys.stdout.close()
    fit()
