_target_: rdkv.bench.niah.Niah
lengths: [1024, 2048, 4096]
depths: [0, 25, 50, 75, 100] # percentages of the haystack
samples: 1 # for each length and depth
needle: The code of the harbour safe is {number}. # {number} is drawn for each sample
question: What is the code of the harbour safe?
answer_prefix: The code of the harbour safe is
answer: "{number}"
reserve: null # at least this many of a length's tokens are not haystack
new_tokens: 16
one_line: false # stop at a newline
chat_template: true
