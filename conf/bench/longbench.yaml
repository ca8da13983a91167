_target_: rdkv.bench.longbench.LongBench
tasks: null # the 16 English and code tasks; the 5 Chinese ones need the extra `chinese`
lengths: null # a longer prompt is cut in the middle; null is what the model's window leaves
samples: null # for each task; null is all
path: null # a folder of <task>.jsonl, instead of data_dir or the Hub
new_tokens: null # one limit, or one for each task; null is the official one
chat_template: null # null is the official rule
