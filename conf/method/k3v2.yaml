_target_: rdkv.compress.preset
name: k3v2
