# A 135M model learns to play along, on a laptop's CPU. docs/config.md lists every key.
agent: ../recipes/hello/agent.py:hello
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../recipes/hello/train.jsonl, val: ../recipes/hello/val.jsonl}
algorithm: {name: grpo, group_size: 4}
train: {steps: 8, batch_size: 16, lr: 1.0e-4, val_every: 4, save_every: 4}
sampler: {max_tokens: 32, val_temperature: 1.0}
rollout: {workers: 2, concurrency: 32}
run: {dir: runs/hello, seed: 0}
