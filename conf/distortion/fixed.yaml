_target_: rdkv.compress.Fixed
