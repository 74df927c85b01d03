"""An argument or a verl key that would change the result is honoured or refused."""

import asyncio
import re

import pytest

import agl_ray as agl
from agl_ray.algorithm.tinker import Tinker
from agl_ray.algorithm.verl import interface
from agl_ray.algorithm.verl.keys import ACTOR, AGGREGATOR, MODEL, ROLLOUT
from agl_ray.swarm import AgentJetJob
from agl_ray.training.spec import RunSpec
from agl_ray.types.training import Group
from tests.compat.test_translations import VERL, tinker_config
from tests.unit.test_maths import outcome

PPO = "algorithm.adv_estimator=gae"
PARAM_DTYPE = f"{ACTOR}.fsdp_config.mixed_precision.param_dtype"
INTRINSIC = "algorithm.use_intrinsic_reward=true"
FINAL_REWARD = "algorithm.use_final_reward_as_step_reward"
FILTER = "algorithm.filter_groups.enable=true"


def verl(*overrides):
    return agl.VERL(VERL, overrides=overrides)


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ([], "model.precision", "auto"),
        ([], "sampler.max_tokens", 2048),
        ([], "sampler.val_temperature", 0),
        (["data.max_response_length=null"], "sampler.max_tokens", 512),
        ([f"{ROLLOUT}.dtype=float32"], "model.precision", "fp32"),
        ([f"{PARAM_DTYPE}=fp32", f"{ROLLOUT}.dtype=auto"], "model.precision", "fp32"),
        ([f"{PARAM_DTYPE}=bf16", f"{ROLLOUT}.dtype=bfloat16"], "model.precision", "bf16"),
        (["critic.model.fsdp_config.dtype=float32"], "model.precision", "auto"),
        (["critic.model.fsdp_config.dtype=float32", PPO], "model.precision", "fp32"),
        ([f"{ROLLOUT}.max_model_len=3000"], "sampler.max_context", 3000),
        ([f"{ROLLOUT}.max_model_len=32768"], "sampler.max_context", 32768),
        ([f"{ROLLOUT}.max_model_len=32768", "data.max_train_length=9000"], "sampler.max_context", 9000),
        ([f"{ROLLOUT}.max_model_len=32768", f"{AGGREGATOR}.level=trajectory"], "sampler.max_context", 10240),
        ([f"{AGGREGATOR}.trajectory_max_response_length=9"], "sampler.max_context", 6144),
        ([INTRINSIC, f"{FINAL_REWARD}=true"], "algorithm.intrinsic_coef", 1),
        ([INTRINSIC, f"{FINAL_REWARD}=false"], "algorithm.intrinsic_coef", 0),
        ([INTRINSIC, f"{FINAL_REWARD}=false", PPO], "algorithm.intrinsic_coef", 1),
        ([FILTER, "algorithm.filter_groups.metric=seq_reward"], "algorithm.refill_rounds", 100),
        ([f"{ACTOR}.optim.lr_scheduler_type=cosine"], "train.lr_schedule", "cosine"),
        (
            [f"{ACTOR}.optim.warmup_style=cosine", f"{ACTOR}.optim.lr_scheduler_type=constant"],
            "train.lr_schedule",
            "cosine",
        ),
        ([f"{ACTOR}.optim.lr_warmup_steps=7", f"{ACTOR}.optim.lr_warmup_steps_ratio=0.5"], "train.warmup_steps", 7),
        ([f"{ACTOR}.optim.min_lr_ratio=0.1"], "train.min_lr_ratio", 0.1),
        ([f"{ROLLOUT}.val_kwargs.n=4"], "train.val_samples", 4),
        (["trainer.critic_warmup=1", PPO], "critic.warmup_steps", 0),
        (["trainer.critic_warmup=5", PPO], "critic.warmup_steps", 4),
        (["agentlightning.rollout_timeout_seconds=90"], "rollout.timeout_s", 90),
        (["agentlightning.reward_fillna_value=-1"], "rollout.failure_reward", -1),
        (["data.val_files=absent.jsonl"], "data.val", "absent.jsonl"),
        (["command.env={MODE: 'true'}"], "command.env", {"MODE": "true"}),
        (["rollout.runtime_env={env_vars: {A: b}}"], "rollout.runtime_env", {"env_vars": {"A": "b"}}),
    ],
)
def test_a_verl_key_is_honoured(overrides, key, expected):
    section, name = key.split(".")
    assert verl(*overrides).config.model_dump()[section][name] == expected


def test_a_verl_config_may_declare_further_models():
    assert agl.VERL(VERL | {"models": {"gpt-4.1": "frozen"}}).config.models == {"gpt-4.1": "frozen"}


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.filter_overlong_prompts=true"],
        [f"{FINAL_REWARD}=true", PPO],
        ["trainer.critic_warmup=5"],
        ["trainer.remove_previous_ckpt_in_save=true"],
        [f"{ROLLOUT}.dtype=float16"],
        [f"{PARAM_DTYPE}=fp32", f"{ROLLOUT}.dtype=bfloat16"],
        [f"{ACTOR}.fsdp_config.mixed_precision.reduce_dtype=bf16"],
        [f"{ACTOR}.fsdp_config.model_dtype=bf16"],
        [f"{ACTOR}.megatron.dist_checkpointing_path=other"],
        [f"{ACTOR}.checkpoint.load_contents=[model]"],
        [f"{MODEL}.enable_thinking=false"],
        [f"{ROLLOUT}.max_model_len=long"],
        [f"{ROLLOUT}.load_format=bitsandbytes"],
        [f"{ROLLOUT}.enable_rollout_routing_replay=true"],
        [f"{ROLLOUT}.multi_turn.max_assistant_turns=3"],
        [f"{ROLLOUT}.multi_turn.tool_config_path=tools.yaml"],
        [f"{ROLLOUT}.agent.default_agent_loop=tool_agent"],
        [f"{ROLLOUT}.engine_kwargs.vllm.chat_template=mine.jinja"],
        [f"{ROLLOUT}.engine_kwargs.vllm.tool_call_parser=pythonic"],
        [f"{ROLLOUT}.engine_kwargs.vllm.quantization=fp8"],
        ["actor_rollout_ref.ref.sync_every=10"],
        ["algorithm.filter_groups.metric=acc", FILTER],
        ["algorithm.rollout_correction.bypass_mode=true"],
        ["algorithm.rollout_correction.rollout_token_veto_threshold=1e-4"],
        ["reward_model.overlong_buffer.enable=true"],
        ["reward.reward_kwargs.overlong_buffer_cfg.enable=true"],
        ["reward_model.reward_manager=dapo"],
        ["reward_manager.name=dapo"],
        ["reward_manager=dapo"],
        ["distillation.enabled=true"],
        ["agentlightning.max_ppo_update_times=2"],
        ["agentlightning.async_rollout.enabled=true"],
        [f"{AGGREGATOR}.level=transition", f"{ACTOR}.loss_agg_mode=seq-mean-token-mean"],
        ["defaults=[my_base, _self_]"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_a_verl_key_is_refused(overrides):
    with pytest.raises(agl.InputError, match=f"^{re.escape(overrides[0].partition('=')[0])}: [^\n]*$"):
        verl(*overrides)


def test_verl_keys_that_ask_for_what_we_do_anyway_change_nothing():
    same = [
        "data.filter_overlong_prompts=false",
        "reward_model.reward_manager=naive",
        "reward_model.overlong_buffer={enable: false, len: 512}",
        "reward_model.model.path=unused",
        "algorithm.filter_groups={enable: false, metric: acc}",
        f"{ROLLOUT}.multi_turn={{format: llama3_json, max_assistant_turns: null}}",
        f"{ROLLOUT}.engine_kwargs.vllm={{enable_auto_tool_choice: true, tool_call_parser: hermes}}",
        f"{ROLLOUT}={{enable_chunked_prefill: false, enforce_eager: false, free_cache_engine: true}}",
        f"{ACTOR}={{entropy_checkpointing: true, entropy_from_logits_with_chunking: true, kl_loss_type: low_var_kl}}",
        "actor_rollout_ref.ref={entropy_checkpointing: true, fsdp_config: {param_offload: true}}",
        "data={val_batch_size: 80, truncation: error, return_raw_chat: true}",
        f"{ACTOR}.fsdp_config={{model_dtype: fp32, optimizer_offload: true, forward_prefetch: true}}",
        "agentlightning={port: 9999, trace_aggregator: {level: transition}}",
        "trainer={val_before_train: false, critic_warmup: 0, nnodes: 1}",
        "my_program.retries=3",
    ]
    assert verl(*same).config == verl().config


@pytest.fixture
def handed_on(monkeypatch):
    """What VERL gives to the training that all algorithms share: its config, and the two data sets."""
    monkeypatch.setattr(interface, "read_max_context", lambda *_: 10**6)

    def hand_on(algorithm, val=None):
        spec = algorithm.prepare_run(RunSpec(algorithm.config, list(range(64)), val))
        return spec.config, spec.tasks, spec.val_tasks

    return hand_on


def test_verls_validation_file_serves_when_fit_has_only_training_tasks(tmp_path, handed_on):
    (tmp_path / "val.jsonl").write_text('{"q": 1}\n')
    algorithm = verl(f"data.val_files={tmp_path / 'val.jsonl'}")
    assert list(handed_on(algorithm)[2]) == [{"data_id": "val-0", "q": 1}]
    assert list(handed_on(algorithm, ["from fit"])[2]) == ["from fit"]


def test_verls_warm_up_ratio_is_of_the_steps_that_its_epochs_make(handed_on):
    algorithm = verl("trainer.total_epochs=10", f"{ACTOR}.optim.lr_warmup_steps_ratio=0.25")
    assert handed_on(algorithm)[0].train.warmup_steps == 5


def test_verl_ends_at_the_first_limit_unless_the_steps_are_set_anew(handed_on):
    def steps(algorithm):
        return handed_on(algorithm)[0].train.steps

    epochs = "trainer.total_epochs=3"
    assert steps(verl(epochs)) == 6
    assert steps(verl(epochs, "trainer.total_training_steps=4")) == 4
    assert steps(verl(epochs, "trainer.total_training_steps=400")) == 6
    assert steps(verl("trainer.total_training_steps=400")) == 400
    assert steps(verl(epochs, "train.steps=400")) == 400
    assert steps(verl(epochs).with_steps(400)) == 400


def test_fit_under_dev_is_a_dry_run():
    prompt = agl.PromptTemplate(template="Say {task}", engine="f-string")
    trainer = agl.Trainer(dev=True, strategy="shm", initial_resources={"prompt": prompt})
    trainer.fit(lambda task, prompt_template: 1.0, ["a"], val_dataset=["v"])
    rollouts = asyncio.run(trainer.store.query_rollouts())
    assert [(each.input, each.status) for each in rollouts] == [("a", "succeeded"), ("v", "succeeded")]


@pytest.mark.parametrize(
    "arguments",
    [
        {"dev": True, "algorithm": verl},
        {"n_runners": 4, "strategy": agl.SharedMemoryExecutionStrategy(2)},
        {"tracer": agl.OtelTracer, "runner": agl.LitAgentRunner(agl.OtelTracer())},
        {"max_rollouts": 3, "runner": agl.LitAgentRunner(agl.OtelTracer())},
        {"max_tasks": 3, "max_rollouts": 4},
        {"triplet_exporter": {"agent_match": "a"}, "adapter": {"agent_match": "b"}},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_trainer_refuses_an_argument_that_another_would_override(arguments):
    with pytest.raises(agl.InputError, match=f"^{next(iter(arguments))}: "):
        agl.Trainer(**arguments)


def test_fit_refuses_what_it_would_not_use():
    resources = {"main_llm": agl.LLM(endpoint="http://model.invalid/v1", model="other")}
    with pytest.raises(agl.InputError, match=r"^train_dataset: .*has none"):
        agl.Trainer().fit(None, ["a"])
    with pytest.raises(agl.InputError, match=r"^initial_resources: .*has none"):
        agl.Trainer(initial_resources=resources).fit(None)
    with pytest.raises(agl.InputError, match=r"^initial_resources: VERL publishes"):
        agl.Trainer(algorithm=verl(), initial_resources=resources).fit(None, ["a"])


@pytest.mark.parametrize(("remove", "expected"), [(False, "abcd"), (True, "ab")])
def test_tinker_removes_groups_of_equal_rewards_if_told_to(remove, expected):
    mixed = Group("mixed", [outcome("a", 1.0, summed=1.0), outcome("b", 0.0, summed=0.0)])
    equal = Group("equal", [outcome("c", 1.0, summed=1.0), outcome("d", 1.0, summed=1.0)])
    (update,) = Tinker(tinker_config(remove_constant_reward_groups=remove)).assign_credit([mixed, equal])
    assert list(update) == list(expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"renderer_name": "llama3_no_sysprompt"},
        {"renderer_name": "qwen3_disable_thinking"},
        {"train_temperature": 0.7, "base_url": "http://tinker.invalid"},
        {"adapter_agent_match": "critic"},
    ],
)
def test_tinker_refuses_before_anything_starts(changes, monkeypatch):
    with pytest.raises(agl.InputError, match=f"^{next(iter(changes))}: "):
        algorithm = Tinker(tinker_config(**changes))
        algorithm.prepare_run(RunSpec(algorithm.config, overrides={"algorithm.agent_match": "writer"}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ajet: {rollout: {temperature: 0.9}}", r"^ajet\.rollout\.temperature: .*sampler\.temperature to `agl serve`"),
        ("ajet: {trainer_common: {use_kl_loss: true}}", r"algorithm\.kl_coef"),
        ("ajet: {rollout: {top_p: 0.9}}", r"^ajet\.rollout\.top_p: .*Set it to 1"),
        ("ajet: {rollout: {multi_turn: {max_steps: 5}}}", r"^ajet\.rollout\.multi_turn\.max_steps: "),
        ("ajet: {lora: {target_modules: [q_proj]}}", r"^lora_target_modules: "),
        ("ajet: {backbone: debug}", r"^backbone: "),
        ("{ajet: {}, actor_rollout_ref: {actor: {clip_ratio: 0.1}}}", r"actor_rollout_ref in "),
    ],
)
def test_a_job_refuses_a_key_that_decides_the_result(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(agl.InputError, match=message):
        AgentJetJob(tmp_path / "job.yaml")


def test_a_job_takes_what_the_server_does_anyway_and_names_its_machinery(tmp_path, caplog):
    (tmp_path / "job.yaml").write_text(
        "ajet: {rollout: {temperature: 1.0, top_k: -1, max_num_seqs: 8}, lora: {lora_rank: 8, target_modules: q_proj}}"
    )
    job = AgentJetJob(tmp_path / "job.yaml", lora_target_modules="all-linear")
    assert job.values() == {"lora_rank": 8}
    assert caplog.messages == [f"These keys of {tmp_path / 'job.yaml'} have no effect here: rollout.max_num_seqs."]
    with pytest.raises(agl.InputError, match=r"^lora_target_modules: "):
        job.lora_target_modules = "q_proj"
