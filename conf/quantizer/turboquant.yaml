_target_: rdkv.compress.TurboQuant
