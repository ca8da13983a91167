_target_: rdkv.compress.Reread
