_target_: rdkv.compress.AttentionMass
