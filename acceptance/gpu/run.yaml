# A small decoder whose heads are of a size that the fused attention kernels take.
vars: {vocabulary: 1024, length: 256}
model:
  type: oarlock.text:Decoder
  vocabulary: ${vars.vocabulary}
  length: ${vars.length}
  width: 256
  depth: 4
  heads: 4
  kv_heads: 2
  tied: true
  dropout: 0.1
task: oarlock.text:NextToken
data:
  train: {type: "documents.py:Documents", vocabulary: "${vars.vocabulary}", length: "${vars.length}"}
batch: {size: 16}
steps: 6
clip: 1.0
precision: bf16
compile: true
log: {every: 100, origin: false}
checkpoint: {minutes: null}
