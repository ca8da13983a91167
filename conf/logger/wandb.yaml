_target_: rdkv.experiment.loggers.Wandb
project: rdkv
entity: null
mode: null # online, offline or disabled; null follows WANDB_MODE
