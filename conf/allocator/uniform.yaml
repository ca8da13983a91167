_target_: rdkv.compress.Uniform
