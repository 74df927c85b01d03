# The vault under EMPO2, whose tasks must be dicts. Each of these is {"seed": n}.
agent: ../recipes/vault/agent.py:agent
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: {vault: {seeds: 200}}, val: {vault: {seeds: 32}}}
algorithm: {name: empo2, group_size: 8}
train: {steps: 8, batch_size: 4, lr: 5.0e-5, val_every: 2, save_every: 0}
sampler: {max_tokens: 4}
rollout: {workers: 1, concurrency: 32}
run: {dir: runs/vault-empo2}
