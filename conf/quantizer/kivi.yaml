_target_: rdkv.compress.Kivi
