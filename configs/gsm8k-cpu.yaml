# Two iterations of SFT with a 135M model, on a CPU. recipes/gsm8k/README.md has other ways to run it.
agent: ../recipes/gsm8k/agent.py:solve
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "openai/gsm8k:main@train", val: "openai/gsm8k:main@test[:100]"}
algorithm: {name: sft, group_size: 4, keep_fraction: 0.5}
train: {steps: 2, batch_size: 48, mini_batches: 4, lr: 5.0e-5, val_every: 0}
sampler: {max_tokens: 64, temperature: 0.7, val_temperature: 0.7}
run: {dir: runs/gsm8k-cpu, seed: 0}
