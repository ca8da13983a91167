_target_: rdkv.compress.Tiered
