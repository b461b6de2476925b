"""Checks at start-up that this Lightning has the private attributes that we use."""

from operator import attrgetter

import lightning.pytorch as pl

#: By their owner's path from the Trainer.
_NEEDED = {
    "": "_run_stage _teardown _accelerator_connector",
    "_data_connector": "prepare_data",
    "_checkpoint_connector": "_restore_modules_and_callbacks _loaded_checkpoint restore_training_state restore_model",
    "_signal_connector": "_original_handlers register_signal_handlers",
    "_logger_connector": "_callback_metrics _progress_bar_metrics _current_fx _first_loop_iter log_metrics",
    "precision_plugin": "_after_closure",
    "lightning_module": "_trainer _current_fx_name",
    "fit_loop": "_load_combined_loader_states _combined_loader _should_reload_train_dl _data_fetcher "
    "_should_accumulate _last_train_dl_reload_epoch on_iteration_done setup_data on_advance_start on_advance_end",
    "fit_loop.epoch_loop": "_broadcast_sigterm_tensor _should_check_val_fx _on_before_fetch _on_after_fetch "
    "_batches_that_stepped _results on_run_start advance",
    "fit_loop.epoch_loop.val_loop": "_store_dataloader_outputs _combined_loader _evaluation_step _max_batches "
    "_is_sequential _last_val_dl_reload_epoch _results",
}


def check_private_attributes(trainer: pl.Trainer) -> None:
    missing = []
    for path, names in _NEEDED.items():
        try:
            # `dir` and not `hasattr`, which would run properties that are not ready.
            present = dir(attrgetter(path)(trainer) if path else trainer)
        except AttributeError:
            present = []
        missing += [".".join(filter(None, ["Trainer", path, name])) for name in names.split() if name not in present]
    if missing:
        raise RuntimeError(
            f"lightning-resilience does not work with Lightning {pl.__version__}, which has no {missing[0]}. "
            "Install a Lightning version that it declares (`pip check` tells), or set LIGHTNING_RESILIENCE=0."
        )
