agent: agent.py:solve
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hugging Face name, or a folder
data:
  train: train.jsonl  # one task a line
  val: val.jsonl
algorithm:
  name: grpo
  group_size: 4  # tries at each task
train:
  steps: 8
  batch_size: 16  # tasks in a step
  lr: 1.0e-4  # for a small model and few steps; leave it out for a rate that suits the model's size
  val_every: 4
  save_every: 4
sampler:
  max_tokens: 32  # in a reply
run:
  dir: runs/starter  # the same folder again resumes the run
