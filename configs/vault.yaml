# Three steps and one reward at the end, on a CPU. algorithm.name may be grpo, ppo or gigpo.
agent: ../recipes/vault/agent.py:agent
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../recipes/vault/train.jsonl, val: ../recipes/vault/val.jsonl}
algorithm: {name: grpo, group_size: 8}
critic: {lr: 2.0e-4}
train: {steps: 10, batch_size: 4, lr: 5.0e-5, val_every: 0, save_every: 0}
sampler: {max_tokens: 4}
rollout: {workers: 1, concurrency: 32}
run: {dir: "runs/vault-${algorithm.name}"}
