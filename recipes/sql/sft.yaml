agent: agent.py:solve
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {hr: data/hr-examples.jsonl, shop: data/shop-examples.jsonl}
  val: {hr: data/hr-val.jsonl, shop: data/shop-val.jsonl}
algorithm: {name: sft}
train: {steps: 6, batch_size: 8, lr: 1.0e-4}  # one pass over the 48 examples
sampler: {max_tokens: 40, val_temperature: 0}
rollout:
  concurrency: 48
  reward_weights: {correct: 0.9, runs: 0.1}
run: {dir: runs/sql-sft}
