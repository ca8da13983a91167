_target_: rdkv.compress.preset
name: kivi_symmetric
