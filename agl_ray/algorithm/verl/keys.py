"""What each key of a verl config means here. docs/from-agent-lightning.md shows these tables."""

from typing import Any

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))
AGGREGATOR = "agentlightning.trace_aggregator"

# verl's key -> (our key, verl's default)
RENAMED: dict[str, tuple[str, Any]] = {
    "algorithm.norm_adv_by_std_in_grpo": ("algorithm.divide_by_std", True),
    "algorithm.gamma": ("algorithm.gamma", None),
    "algorithm.lam": ("algorithm.lam", 1.0),
    "algorithm.use_kl_in_reward": ("algorithm.kl_in_reward", False),
    "algorithm.gigpo.step_advantage_w": ("algorithm.step_weight", 1.0),
    "critic.optim.lr": ("critic.lr", 1e-5),
    "critic.cliprange_value": ("critic.clip", 0.5),
    "tips.low_prob_threshold": ("algorithm.off_policy_floor", -5.0),
    "data.train_batch_size": ("train.batch_size", 1024),
    "data.max_response_length": ("sampler.max_tokens", 512),
    "data.shuffle": ("train.shuffle", True),
    "data.seed": ("run.seed", 0),
    f"{MODEL}.path": ("model.name", None),
    f"{MODEL}.lora_rank": ("model.lora_rank", 0),
    f"{MODEL}.lora_alpha": ("model.lora_alpha", 16),
    f"{ACTOR}.optim.lr": ("train.lr", 1e-6),
    f"{ACTOR}.optim.min_lr_ratio": ("train.min_lr_ratio", 0.0),
    f"{ACTOR}.optim.weight_decay": ("train.weight_decay", 0.01),
    f"{ACTOR}.grad_clip": ("train.max_grad_norm", 1.0),
    f"{ACTOR}.ppo_epochs": ("train.epochs", 1),
    f"{ACTOR}.clip_ratio_low": ("algorithm.clip_low", 0.2),
    f"{ACTOR}.clip_ratio_high": ("algorithm.clip_high", 0.2),
    f"{ACTOR}.clip_ratio_c": ("algorithm.dual_clip", 3.0),
    f"{ACTOR}.entropy_coeff": ("algorithm.entropy_coef", 0.0),
    f"{ACTOR}.kl_loss_coef": ("algorithm.kl_coef", 0.001),
    f"{ACTOR}.loss_agg_mode": ("algorithm.aggregation", "token-mean"),
    f"{ROLLOUT}.n": ("algorithm.group_size", 1),
    f"{ROLLOUT}.temperature": ("sampler.temperature", 1.0),
    f"{ROLLOUT}.val_kwargs.temperature": ("sampler.val_temperature", 0.0),
    f"{ROLLOUT}.val_kwargs.n": ("train.val_samples", 1),
    f"{ROLLOUT}.gpu_memory_utilization": ("sampler.gpu_memory", 0.5),
    "trainer.test_freq": ("train.val_every", 0),
    "trainer.save_freq": ("train.save_every", 0),
    "trainer.total_training_steps": ("train.steps", None),
    "trainer.default_local_dir": ("run.dir", None),
    "trainer.max_actor_ckpt_to_keep": ("train.keep_checkpoints", 10**6),
    "agentlightning.rollout_timeout_seconds": ("rollout.timeout_s", 1200),
    "agentlightning.reward_fillna_value": ("rollout.failure_reward", None),
}

# verl has a precision for each part, and we have one for all.
DTYPE_KEYS = (
    f"{ROLLOUT}.dtype",
    f"{ACTOR}.fsdp_config.dtype",
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype",
    "actor_rollout_ref.ref.fsdp_config.dtype",
    "actor_rollout_ref.ref.fsdp_config.mixed_precision.param_dtype",
    "critic.model.fsdp_config.dtype",
    "critic.model.fsdp_config.mixed_precision.param_dtype",
)

# verl's key -> our key that is computed from it, alone or with others
DERIVED: dict[str, str] = {
    "algorithm.adv_estimator": "algorithm.name",
    "algorithm.kl_ctrl.kl_coef": "algorithm.kl_coef",
    "algorithm.use_intrinsic_reward": "algorithm.intrinsic_coef",
    "algorithm.use_final_reward_as_step_reward": "algorithm.intrinsic_coef",
    "algorithm.filter_groups.enable": "algorithm.refill_rounds",
    "algorithm.filter_groups.max_num_gen_batches": "algorithm.refill_rounds",
    "algorithm.gigpo.mode": "algorithm.divide_by_std",
    "algorithm.gigpo.enable_similarity": "algorithm.step_similarity",
    "algorithm.gigpo.similarity_thresh": "algorithm.step_similarity",
    "critic.model.path": "critic.kind",
    "trainer.critic_warmup": "critic.warmup_steps",
    "tips.use_tips": "algorithm.name",
    "tips.use_low_prob_masking": "algorithm.off_policy_floor",
    "data.max_train_length": "sampler.max_context",
    "data.max_total_length": "sampler.max_context",
    f"{ACTOR}.policy_loss.loss_mode": "algorithm.loss",
    "data.train_files": "data.train",
    "data.val_files": "data.val",
    "data.max_prompt_length": "sampler.max_context",
    f"{ROLLOUT}.max_model_len": "sampler.max_context",
    f"{AGGREGATOR}.level": "sampler.max_context",
    f"{AGGREGATOR}.trajectory_max_prompt_length": "sampler.max_context",
    f"{AGGREGATOR}.trajectory_max_response_length": "sampler.max_context",
    f"{ACTOR}.use_kl_loss": "algorithm.kl_coef",
    f"{ACTOR}.clip_ratio": "algorithm.clip_low",
    f"{ACTOR}.ppo_mini_batch_size": "train.mini_batches",
    f"{ACTOR}.optim.betas": "train.adam_beta2",
    f"{ACTOR}.optim.lr_warmup_steps": "train.warmup_steps",
    f"{ACTOR}.optim.lr_warmup_steps_ratio": "train.warmup_steps",
    f"{ACTOR}.optim.lr_scheduler_type": "train.lr_schedule",
    f"{ACTOR}.optim.warmup_style": "train.lr_schedule",
    f"{ROLLOUT}.val_kwargs.do_sample": "sampler.val_temperature",
    "trainer.total_epochs": "train.steps",
    "trainer.project_name": "run.dir",
    "trainer.experiment_name": "run.dir",
    "trainer.resume_mode": "run.dir",
    "trainer.n_gpus_per_node": "learner.ranks",
    "trainer.nnodes": "learner.ranks",
    **dict.fromkeys(DTYPE_KEYS, "model.precision"),
}

AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "rollout_mean",
    "seq-mean-token-sum": "rollout_sum",
    "seq-mean-token-sum-norm": "fixed_length",
}
ESTIMATORS = {"gae": "ppo", "grpo": "grpo", "rloo": "grpo", "gigpo": "gigpo"}
LOSSES = {"vanilla": "clip", "gspo": "gspo", "cispo": "cispo"}
SCHEDULES = {name: name for name in ("constant", "cosine", "linear")}
PRECISIONS = {"auto": "auto", "bfloat16": "bf16", "bf16": "bf16", "float32": "fp32", "fp32": "fp32"}

_FP32 = ("fp32", "float32")
_TOOL_FORMATS = ("hermes", "llama3_json", "qwen3_coder", "qwen3_xml")
_WHOLE_STATE = (["model", "optimizer", "extra"], ["model", "optimizer", "extra", "hf_model"])

# Keys that cannot be chosen: reason -> key pattern -> the values that ask for what we do anyway.
# With no value, the key must be null or left out.
FIXED: dict[str, dict[str, tuple[Any, ...]]] = {
    "the KL term is k1 in a reward and k3 in a loss, with a constant weight": {
        "algorithm.kl_penalty": ("kl", "k1"),
        "algorithm.kl_ctrl.type": ("fixed",),
        f"{ACTOR}.kl_loss_type": ("low_var_kl", "k3"),
    },
    "each rollout counts once, and the learner computes the old logprobs itself": {
        "algorithm.use_pf_ppo": (False,),
        "algorithm.enable_rollout_level_advantage": (True,),
        "algorithm.rollout_correction.rollout_is": (),
        "algorithm.rollout_correction.rollout_rs": (),
        "algorithm.rollout_correction.bypass_mode": (False,),
        "algorithm.rollout_correction.use_policy_gradient": (False,),
    },
    "groups are filtered by their reward": {
        "algorithm.filter_groups.metric": ("seq_reward", "seq_final_reward", "score"),
    },
    "the agent writes its prompts as it runs, so long tasks must be taken out of the data beforehand": {
        "data.filter_overlong_prompts": (False,),
        "data.truncation": ("error",),
    },
    "LoRA adapts every linear layer but the head": {f"{MODEL}.target_modules": ("all-linear",)},
    "a model's own code is never run": {f"{MODEL}.trust_remote_code": (False,)},
    "the reference is the starting model": {"actor_rollout_ref.ref.model.path": ()},
    "there is no teacher model": {"distillation.enabled": (False,)},
    "the learner chooses its own experts": {f"{ROLLOUT}.enable_rollout_routing_replay": (False,)},
    "master weights, gradients and buffers are fp32": {
        f"{ACTOR}.fsdp_config.model_dtype": _FP32,
        "critic.model.fsdp_config.model_dtype": _FP32,
        "*.mixed_precision.reduce_dtype": _FP32,
        "*.mixed_precision.buffer_dtype": _FP32,
    },
    "a step trains on all its rollouts, and keeps those of a group together": {
        f"{ACTOR}.shuffle": (False,),
        "agentlightning.max_ppo_update_times": (),
    },
    "sampling overlaps training only by train.max_staleness": {"agentlightning.async_rollout.enabled": (False,)},
    "the policy's rate falls by half a cosine at most, and the critic's is constant": {
        f"{ACTOR}.optim.num_cycles": (0.5,),
        "critic.optim.lr_warmup_steps": (-1, 0),
        "critic.optim.lr_warmup_steps_ratio": (0,),
        "critic.optim.warmup_style": ("constant",),
        "critic.optim.lr_scheduler_type": ("constant",),
    },
    "replies are sampled from the whole distribution, up to their end token": {
        f"{ROLLOUT}.do_sample": (True,),
        f"{ROLLOUT}.ignore_eos": (False,),
        f"{ROLLOUT}.top_p": (1,),
        f"{ROLLOUT}.top_k": (-1, 0),
        f"{ROLLOUT}.val_kwargs.top_p": (1,),
        f"{ROLLOUT}.val_kwargs.top_k": (-1, 0),
    },
    "the sampler has the learner's weights, unquantised": {
        f"{ROLLOUT}.load_format": ("auto", "safetensors", "hf", "dtensor", "dummy", "dummy_dtensor", "dummy_hf"),
        f"{ROLLOUT}.engine_kwargs.*.kv_cache_dtype": ("auto",),
    },
    "prompts and tool calls follow the chat template in the model's folder, so put yours in a copy of that": {
        f"{MODEL}.custom_chat_template": (),
        f"{ROLLOUT}.engine_kwargs.*.chat_template": (),
        f"{ROLLOUT}.multi_turn.use_inference_chat_template": (False,),
        f"{ROLLOUT}.multi_turn.format": _TOOL_FORMATS,
        f"{ROLLOUT}.engine_kwargs.*.tool_call_parser": _TOOL_FORMATS,
        f"{ROLLOUT}.engine_kwargs.*.enable_auto_tool_choice": (True,),
        f"{ROLLOUT}.engine_kwargs.*.reasoning_parser": ("qwen3", "deepseek_r1"),
    },
    "turns, tools and their limits are the agent's, so set them in its code": {
        f"{ROLLOUT}.multi_turn.max_*_turns": (),
        f"{ROLLOUT}.multi_turn.*_config_path": (),
        f"{ROLLOUT}.multi_turn.max_parallel_calls": (1,),
        f"{ROLLOUT}.multi_turn.max_tool_response_length": (256,),
        f"{ROLLOUT}.multi_turn.tool_response_truncate_side": ("middle",),
        f"{ROLLOUT}.agent.default_agent_loop": ("single_turn_agent",),
        f"{ROLLOUT}.agent.agent_loop_config_path": (),
    },
    "the run serves the model itself": {
        f"{ROLLOUT}.agent.custom_async_server.path": ("pkg://agentlightning.verl.async_server",),
    },
    "rewards come from the agent alone, so compute and shape them there": {
        "*reward_model.enable": (False,),
        "*custom_reward_function.path": (),
        "*reward_manager": ("naive",),
        "*reward_manager.name": ("naive",),
        "*reward_manager.source": ("register",),
        "*overlong_buffer*.enable": (False,),
    },
    "`agl eval` is what validates without training": {"trainer.val_only": (False,)},
    "a run resumes with all that its default_local_dir holds": {
        "trainer.resume_from_path": (),
        "*.checkpoint.load_contents": _WHOLE_STATE,
    },
    "other files are not merged in, so copy their keys into this one": {
        "defaults": (["ppo_trainer", "_self_"], ["ppo_trainer"]),
    },
}

# Keys of these patterns count only if their switch is on.
SWITCHES = {
    f"{ACTOR}.kl_loss_type": f"{ACTOR}.use_kl_loss",
    "algorithm.kl_penalty": "algorithm.use_kl_in_reward",
    "algorithm.kl_ctrl.*": "algorithm.use_kl_in_reward",
    "algorithm.filter_groups.*": "algorithm.filter_groups.enable",
    "agentlightning.async_rollout.*": "agentlightning.async_rollout.enabled",
    "distillation.*": "distillation.enabled",
    "reward_model.model.*": "reward_model.enable",
    "reward_model.rollout.*": "reward_model.enable",
    "reward.reward_model.*": "reward.reward_model.enable",
}

# A key under these is an error unless it is listed above, or matches one of `MACHINERY`.
DECIDING = (
    "actor_rollout_ref.", "agentlightning.", "algorithm.", "critic.", "custom_reward_function.", "data.",
    "distillation.", "reward.", "reward_manager.", "reward_model.", "tips.", "trainer.",
)  # fmt: skip

# These change speed, memory or logs, and not the result. No pattern may cover a section that also holds other keys.
MACHINERY = (
    # Batches, sharding and kernels.
    "*micro_batch_size*", "*max_token_len*", "*use_dynamic_bsz", "*.strategy", "*parallel_size", "*_offload",
    "*.offload_policy", "*.wrap_policy.*", "*.fsdp_size", "*.reshard_after_forward", "*.forward_prefetch",
    "*.forward_only", "*.use_orig_params", "*.fsdp_config.seed", "*.full_determinism", "*.megatron.sequence_parallel",
    "*.megatron.use_distributed_optimizer", "*.megatron.use_mbridge", "*.use_torch_compile", "*.entropy_checkpointing",
    "*.entropy_from_logits_with_chunking", "*.use_remove_padding", "*.use_fused_kernels", "*.use_liger", "*.use_shm",
    "*.enable_gradient_checkpointing", "*._target_", f"{MODEL}.override_config.attn_implementation",
    "actor_rollout_ref.hybrid_engine", "actor_rollout_ref.nccl_timeout", "trainer.balance_batch", "trainer.device",
    "trainer.use_legacy_worker_impl", "trainer.ray_wait_register_center_timeout",
    "actor_rollout_ref.ref.fsdp_config.model_dtype",  # the reference is never updated, so it has no master weights
    # The sampler.
    f"{ROLLOUT}.name", f"{ROLLOUT}.mode", f"{ROLLOUT}.free_cache_engine", f"{ROLLOUT}.layered_summon",
    f"{ROLLOUT}.calculate_log_probs", f"{ROLLOUT}.multi_turn.enable", f"{ROLLOUT}.multi_turn.tokenization_sanity_*",
    f"{ROLLOUT}.agent.custom_async_server.name", "*.enforce_eager", "*.enable_chunked_prefill",
    "*.enable_prefix_caching", "*.enable_sleep_mode", "*.max_num_seqs", "*.max_num_batched_tokens", "*.swap_space",
    "*.attention_backend", "*.compilation_config.*", "*.disable_cascade_attn", "*.disable_custom_all_reduce",
    "*.disable_mm_preprocessor_cache", "*.disable_log_*", "agentlightning.port", "agentlightning.agl_*",
    # Tasks go to the agent whole, whatever their columns are called.
    "data.val_batch_size", "data.*_key", "data.return_*", "data.validation_shuffle", "*_workers",
    # Details of what `FIXED` keeps switched off.
    "algorithm.kl_ctrl.horizon", "algorithm.kl_ctrl.target_kl", "algorithm.rollout_correction.rollout_is_*",
    "algorithm.rollout_correction.rollout_rs_*", "algorithm.rollout_correction.loss_type",
    "*overlong_buffer*.len", "*overlong_buffer*.penalty_factor", "*overlong_buffer*.log",
    "*.reward_kwargs.max_resp_len", "*custom_reward_function.name", "*reward_manager.module.name",
    "*.launch_reward_fn_async", "*.sandbox_fusion.max_concurrent", "*.sandbox_fusion.memory_limit_mb",
    "reward_model.enable_resource_pool", "reward_model.n_gpus_per_node", "reward_model.nnodes",
    # Logs and saved files.
    "*.profiler.*", "trainer.*profile*", "trainer.*nsight*", f"{ROLLOUT}.trace.*", "trainer.logger",
    "trainer.log_val_generations", "trainer.*_data_dir", "trainer.val_before_train", "*.checkpoint.save_contents",
    "*.checkpoint.async_save", "trainer.max_critic_ckpt_to_keep", "trainer.default_hdfs_dir",
    "trainer.del_local_ckpt_after_load", "trainer.esi_redundant_time", f"{AGGREGATOR}.debug", f"{AGGREGATOR}.*_log_dir",
)  # fmt: skip

# verl has no sections of these names, so a verl config may set our own keys under them.
OUR_SECTIONS = (
    "agent", "agent_config", "command", "model", "models", "train", "sampler", "learner", "rollout", "swarm", "store",
    "run",
)  # fmt: skip
