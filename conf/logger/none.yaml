_target_: rdkv.experiment.loggers.NoLogger
