_target_: rdkv.compress.KiviSymmetric
