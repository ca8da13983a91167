_target_: rdkv.compress.Constant
