agent: agent.py:solve
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    hr: {path: data/hr-train.jsonl, weight: 1}
    shop: {path: data/shop-train.jsonl, weight: 1}
  val: {hr: data/hr-val.jsonl, shop: data/shop-val.jsonl}
algorithm: {name: grpo, group_size: 8}
train: {steps: 16, batch_size: 12, lr: 3.0e-5, warmup_steps: 2, lr_schedule: cosine, val_every: 4, patience: 3}
sampler: {max_tokens: 40, val_temperature: 0}
rollout:
  concurrency: 48
  reward_weights: {correct: 0.9, runs: 0.1}
run: {dir: runs/sql-rl}
