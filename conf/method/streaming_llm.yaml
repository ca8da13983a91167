_target_: rdkv.compress.preset
name: streaming_llm
