_target_: rdkv.compress.Greedy
