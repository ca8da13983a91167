#!/bin/sh
# The GPU runs in results/, on Llama-3.1-8B's shape with random weights: about ten minutes on one H100.
# They are written under $RESULTS, or runs/. With names, only those: scripts/run_h100.sh latency kernel
set -euf
results=${RESULTS:-runs}
wanted=" $* "
chosen() { case "$wanted" in "  " | *" $1 "*) ;; *) return 1 ;; esac; }
run() {
    name=$1
    shift
    if chosen "$name"; then python run.py "$@" model=llama31_8b model.random_weights=true out="$results/$name"; fi
}
run latency bench=latency bench.lengths=[4096,8192,32768,131072] bench.batches=[1,max]
run latency_512k bench=latency bench.lengths=524288 bench.engines=[rdkv] methods=[rdkv]
run latency_plus bench=latency bench.lengths=131072 bench.engines=[rdkv] methods=[rdkv,rdkv_plus]
run latency_hidden bench=latency bench.lengths=[32768,131072] bench.engines=[rdkv] methods=[rdkv_plus_hidden] budget=0.0625
run latency_generation bench=latency bench.lengths=32768 bench.engines=[rdkv] bench.batches=[1,16] bench.new_tokens=2000 \
    "methods=[rdkv_plus,{label:bounded,method:rdkv_plus,new_budget_tokens:512}]"
run ratequant_table10 experiment=ratequant_table10
if chosen kernel; then python scripts/bench_kernel.py --out "$results/kernel/summary.csv"; fi
