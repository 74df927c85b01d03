# Grade-school maths on one GPU of 40 GB or more. This config has never been run on a GPU: see docs/clusters.md.
agent: ../recipes/gsm8k/agent.py:solve
# Apache-2.0, small enough to train whole on one GPU, and right often enough, but not always, for groups to differ.
# Its attention is plain and its template keeps earlier turns as they were, so prefix trees apply in full.
model: {name: Qwen/Qwen2.5-1.5B-Instruct}
data: {train: "openai/gsm8k:main@train", val: "openai/gsm8k:main@test"}
algorithm: {name: grpo, group_size: 8}
train: {steps: 100, batch_size: 64, lr: 1.0e-6, val_every: 20, save_every: 20}
sampler: {max_tokens: 512, max_context: 1024, val_temperature: 0.0, replicas: 1}
learner: {ranks: 1}
rollout: {workers: 4, concurrency: 128}
run: {dir: runs/gsm8k, seed: 0}
