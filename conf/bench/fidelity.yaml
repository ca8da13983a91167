defaults: [wikitext, _self_]
_target_: rdkv.bench.likelihood.Fidelity
scored: 64
