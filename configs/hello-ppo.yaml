# Hello with PPO and a separate critic. A value head is cheaper, but explains little before the policy has learned.
agent: ../recipes/hello/agent.py:hello
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../recipes/hello/train.jsonl, val: ../recipes/hello/val.jsonl}
algorithm: {name: ppo, group_size: 1}
critic: {kind: separate, lr: 1.0e-4, warmup_steps: 2}
train: {steps: 8, batch_size: 64, lr: 3.0e-5, mini_batches: 4, val_every: 4, save_every: 4}
sampler: {max_tokens: 32}
run: {dir: runs/hello-ppo}
