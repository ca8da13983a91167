_target_: rdkv.compress.ZipCache
