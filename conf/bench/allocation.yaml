_target_: rdkv.bench.allocation.AllocationReport
path: null # any text file; null is WikiText-2
length: 2048
samples: 4
maps: false # also write the weight and width of each token and channel of four heads
