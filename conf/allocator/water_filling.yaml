_target_: rdkv.compress.WaterFilling
