_target_: rdkv.compress.QuaRot
