# A 135M model learns a task of two turns with two tools, on a CPU.
agent: ../recipes/shop/agent.py:assist
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../recipes/shop/train.jsonl, val: ../recipes/shop/val.jsonl}
algorithm: {name: grpo, group_size: 8}
train: {steps: 12, batch_size: 6, lr: 5.0e-5, val_every: 4, save_every: 0}
sampler: {max_tokens: 48}
rollout: {workers: 1, concurrency: 48}
run: {dir: runs/shop}
