_target_: rdkv.compress.preset
name: snap_zip
