_target_: rdkv.compress.OutputError
