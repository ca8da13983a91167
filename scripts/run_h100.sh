#!/bin/sh
# The GPU runs in results/, on models' shapes with random weights: about ten minutes on one H100.
# They are written under $RESULTS, or runs/. With names, only those: scripts/run_h100.sh latency kernel
set -euf
results=${RESULTS:-runs}
wanted=" $* "
chosen() { case "$wanted" in "  " | *" $1 "*) ;; *) return 1 ;; esac; }
run() {
    name=$1
    shift
    if chosen "$name"; then python run.py "$@" model="$model" model.random_weights=true out="$results/$name"; fi
}
model=llama31_8b
ours="bench=latency bench.engines=[rdkv]"
run latency_chunks $ours bench.lengths=131072 methods=[rdkv_stream] prefill_chunk_size=8192
run latency bench=latency bench.lengths=[4096,32768,131072] bench.batches=[1,max]
run latency_128k $ours bench.lengths=131072 methods=[rdkv] # latency_0.2.0 is the same under that release
run latency_plus $ours bench.lengths=[4096,131072] methods=[rdkv,rdkv_plus,rdkv_stream]
run latency_hidden $ours bench.lengths=32768 methods=[rdkv_plus_hidden] budget=0.0625
run latency_generation $ours bench.lengths=200 bench.batches=64 bench.new_tokens=1024 budget=1 \
    "methods=[full,{method:rdkv_plus,new_budget_tokens:256}]"
run latency_1m $ours bench.lengths=1048576 methods=[rdkv_stream] budget_tokens=8192 prefill_chunk_size=8192 \
    +model.config.max_position_embeddings=2097152
run ratequant_table10 experiment=ratequant_table10
if chosen kernel; then python scripts/bench_kernel.py --out "$results/kernel/summary.csv"; fi
if chosen samples; then
    python scripts/bench_samples.py --out "$results/samples/summary.csv" model=$model model.random_weights=true
fi
for model in qwen35_9b gemma4_e4b smollm3_3b; do
    run latency_$model bench=latency bench.lengths=32768 method=rdkv_plus
done
model=gpt_oss_20b # stock transformers holds all of its attention's logits, so the prompt must come in chunks
run latency_$model bench=latency bench.lengths=32768 method=rdkv_plus prefill_chunk_size=1024
