_target_: rdkv.compress.MinMax
