"""Every private name of Lightning that we use, by the feature that needs it. A test keeps the list complete."""

from lightning.pytorch import Trainer

from lightning_resilience._compat import torch_needs
from lightning_resilience._compat.needs import Needs

_PL = Trainer.__module__.partition(".trainer")[0]
_CONNECTORS = f"{_PL}.trainer.connectors"
_RESULT = f"{_CONNECTORS}.logger_connector.result"

CORE = Needs(
    {
        f"{_PL}:Trainer": "_run _run_stage _teardown _accelerator_connector _data_connector _checkpoint_connector "
        "_signal_connector _logger_connector",
        f"{_PL}:LightningModule": "_trainer _current_fx_name",
        f"{_PL}.trainer.call": "_call_setup_hook _call_configure_model _call_callback_hooks "
        "_call_lightning_module_hook _call_teardown_hook",
        f"{_CONNECTORS}.data_connector:_DataConnector": "prepare_data",
        f"{_CONNECTORS}.checkpoint_connector:_CheckpointConnector": "_restore_modules_and_callbacks _loaded_checkpoint "
        "restore_training_state restore_model resume_start resume_end",
        f"{_CONNECTORS}.signal_connector:_SignalConnector": "_original_handlers register_signal_handlers",
        f"{_CONNECTORS}.logger_connector:_LoggerConnector": "_callback_metrics _progress_bar_metrics _current_fx "
        "_first_loop_iter log_metrics",
        _RESULT: "_Metadata _Sync _ResultMetric",
        f"{_RESULT}:_ResultCollection": "_get_cache update_metrics valid_items",
        f"{_RESULT}:_ResultMetric": "_forward_cache",
        f"{_RESULT}:_Sync": "_should",
        f"{_PL}.plugins:Precision": "_after_closure",
        f"{_PL}.loops.fit_loop": "_SUPPORTED_MODES sized_len",
        f"{_PL}.loops:_FitLoop": "_load_combined_loader_states _combined_loader _should_reload_train_dl _data_fetcher "
        "_should_accumulate _last_train_dl_reload_epoch on_iteration_done setup_data on_advance_start on_advance_end "
        "is_resuming",
        f"{_PL}.loops:_TrainingEpochLoop": "_broadcast_sigterm_tensor _should_check_val_fx _on_before_fetch "
        "_on_after_fetch _batches_that_stepped _results on_run_start advance",
        f"{_PL}.loops:_EvaluationLoop": "_store_dataloader_outputs _combined_loader _evaluation_step _max_batches "
        "_is_sequential _last_val_dl_reload_epoch _results",
        f"{_PL}.loops.fetchers": "_DataLoaderIterDataFetcher",
        f"{_PL}.loops.fetchers:_DataFetcher": "_start_profiler _stop_profiler",
        f"{_PL}.utilities.combined_loader:CombinedLoader": "_iterator _mode",
        f"{_PL}.utilities.combined_loader:_Sequential": "_idx _use_next_iterator",
        f"{_PL}.strategies:DDPStrategy": "_configure_launcher _launcher _process_group_backend _timeout _start_method "
        "_ddp_comm_state _ddp_kwargs",
        f"{_PL}.strategies:FSDPStrategy": "_setup_model",
        f"{_PL}.strategies.fsdp": "_get_full_state_dict_context",
        f"{_PL}.strategies.launchers": "_MultiProcessingLauncher _SubprocessScriptLauncher",
    }
)
#: By the name of the logger's class.
LOGGERS = {
    kind: Needs({f"{_PL}.loggers:{kind}": names, **others}, f"a resumed run's {kind} starts a new log")
    for kind, names, others in (
        (
            "CSVLogger",
            "_experiment _root_dir _save_dir _name _version",
            {f"{_PL}.loggers.csv_logs:ExperimentWriter": "_fs _check_log_dir_exists _rewrite_with_new_header"},
        ),
        ("TensorBoardLogger", "_experiment _root_dir _name _version _default_hp_metric", {}),
        ("WandbLogger", "_experiment _project _id _wandb_init", {}),
        ("MLFlowLogger", "_tracking_uri _run_id _initialized", {}),
    )
}


def check_private_names(*, speaks: bool) -> None:
    for needs in (CORE, *torch_needs.AT_START):
        needs.check(speaks=speaks)


def can_continue(logger: object, *, speaks: bool) -> bool:
    kinds = {kind.__name__ for kind in type(logger).__mro__}
    return all(LOGGERS[kind].check(speaks=speaks) for kind in kinds & LOGGERS.keys())


# Looked up now, so that the ranks which the agent forks need not do it again in each attempt.
all(needs.are_met for needs in (CORE, *torch_needs.AT_START))
