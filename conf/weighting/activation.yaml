_target_: rdkv.compress.Activation
