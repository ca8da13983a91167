_target_: rdkv.compress.Calibrated
