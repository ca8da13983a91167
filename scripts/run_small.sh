#!/bin/sh
# The CPU runs in results/, which take about twelve hours on one CPU core. Each resumes if stopped.
# They are written under $RESULTS, or runs/. With names, only those: scripts/run_small.sh ruler niah
set -eu
results=${RESULTS:-runs}
wanted=" $* "
run() {
    name=$1
    shift
    case "$wanted" in "  " | *" $name "*) python run.py "$@" model="$model" model.dtype="$dtype" out="$results/$name" ;; esac
}
model=smollm2_135m
dtype=float32
baselines=full,rdkv,snapkv,adakv,think,snap_zip,streaming_llm,hqekv
longbench="bench.samples=4 bench.lengths=2048 bench.new_tokens={gov_report:96,qmsum:96,multi_news:96}"
set -f
run ratequant_table5 experiment=ratequant_table5
run ratequant_figure4 experiment=ratequant_figure4
run rdkv_figure1 experiment=rdkv_figure1
run rdkv_figure7 experiment=rdkv_figure7 bench.length=1024
run ruler bench=ruler "methods=[$baselines]" budget=0.05 bench.lengths=2048 bench.samples=20 bench.new_tokens=64
run rdkv_table1 experiment=rdkv_table1 "methods=[full,snapkv,adakv,think,snap_zip,rdkv]" budget_tokens=128 $longbench accounting=stored
run rdkv_table4 experiment=rdkv_table4 budget_tokens=128 $longbench
run niah bench=niah "methods=[full,rdkv,snapkv,adakv]" budget=0.05 bench.samples=2
run fidelity bench=fidelity "methods=[$baselines]" "budgets=[0.025,0.05,0.1,0.2]" bench.samples=8
run latency_cpu bench=latency "methods=[full,rdkv,rdkv_plus]" # on an idle machine

dtype=bfloat16
run ratequant_table3 experiment=ratequant_table3 bench.samples=3 bench.stride=null "bits=[2.5,3,4]"
run ratequant_table17 experiment=ratequant_table17 bench.samples=4 bench.stride=null
ruler="bench=ruler bench.lengths=4096 bench.samples=10 bench.new_tokens=64"
run plus_ablation_135m experiment=rdkv_plus_ablation bench.samples=16
run plus_kl_8k_135m experiment=rdkv_plus_fidelity bench.lengths=8192 bench.samples=4
for size in 135m 360m; do
    model=smollm2_$size
    run plus_kl_$size experiment=rdkv_plus_fidelity
    run plus_ruler_$size $ruler "methods=[full,rdkv,rdkv_plus]"
    run plus_hidden_$size $ruler experiment=rdkv_plus_hidden
    [ $size = 135m ] && fewer= || fewer=bench.samples=3
    run plus_longbench_$size bench=longbench $longbench "methods=[full,rdkv,rdkv_plus]" "budgets=[0.025,0.1]" $fewer
done

model=smollm2_360m
ruler="bench.lengths=4096 bench.samples=4 bench.new_tokens=64"
run stream_hidden_360m experiment=rdkv_stream_hidden $ruler
run stream_seen_360m experiment=rdkv_stream_seen $ruler
run stream_generation_360m experiment=rdkv_stream_generation bench.samples=3
dtype=float32
run stream_turns_360m experiment=rdkv_stream_turns bench.samples=4
run stream_turns_unflattened_360m bench=turns bench.samples=4 \
    "methods=[{method:rdkv_stream,budget:0.1,weighting.turn_probes:16},{method:rdkv_plus,budget:0.25,weighting.turn_power:1}]"

model=smollm3_3b
dtype=bfloat16
run plus_turning_3b experiment=rdkv_plus_turning bench.samples=5
