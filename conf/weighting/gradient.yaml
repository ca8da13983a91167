_target_: rdkv.compress.Gradient
