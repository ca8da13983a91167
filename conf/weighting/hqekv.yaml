_target_: rdkv.compress.HqeKV
