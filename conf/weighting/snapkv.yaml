_target_: rdkv.compress.SnapKV
