"""What a verl config and a Tinker config mean here. Whole runs of them are in test_ways_in.py."""

import json
import re

import chz
import pytest
from omegaconf import OmegaConf

import agl_ray as agl
from agl_ray.algorithm.tinker import AGLDatasetBuilder, Config, Tinker
from agl_ray.algorithm.tinker.config import to_native
from agl_ray.algorithm.tinker.env import choose_tasks
from agl_ray.contrib import EnvAgentLightningTrainer, EnvAgentModeDaemon
from agl_ray.types.training import Group
from tests.unit.test_maths import outcome

VERL = {
    "algorithm": {"adv_estimator": "grpo", "use_kl_in_reward": False},
    "data": {"train_batch_size": 32, "max_prompt_length": 4096, "max_response_length": 2048},
    "actor_rollout_ref": {
        "model": {"path": "owner/model", "use_remove_padding": True, "enable_gradient_checkpointing": True},
        "rollout": {"n": 4, "name": "vllm", "tensor_model_parallel_size": 1, "multi_turn": {"format": "hermes"}},
        "actor": {
            "ppo_mini_batch_size": 8,
            "ppo_micro_batch_size_per_gpu": 4,
            "optim": {"lr": 1e-5},
            "kl_loss_coef": 0.1,
            "clip_ratio_high": 0.3,
            "fsdp_config": {"param_offload": True},
        },
        "ref": {"log_prob_micro_batch_size_per_gpu": 8},
    },
    "trainer": {
        "n_gpus_per_node": 1,
        "logger": ["console"],
        "project_name": "p",
        "experiment_name": "e",
        "test_freq": -1,
    },
}


def test_a_verl_config_becomes_ours_and_lists_what_it_ignores():
    algorithm = agl.VERL(OmegaConf.create(VERL), EnvAgentLightningTrainer, EnvAgentModeDaemon)
    config, (note,) = algorithm.config, algorithm.notes
    assert (config.train.batch_size, config.train.mini_batches, config.train.lr, config.train.val_every) == (
        32,
        4,
        1e-5,
        0,
    )
    assert (config.algorithm.clip_low, config.algorithm.clip_high, config.algorithm.kl_coef) == (0.2, 0.3, 0)
    assert (config.algorithm.aggregation, config.sampler.max_context, config.run.dir) == (
        "token_mean",
        6144,
        "checkpoints/p/e",
    )
    assert note.count("fsdp_config.param_offload") == 1 and "optim.lr" not in note
    assert agl.VERL(VERL, overrides=["actor_rollout_ref.actor.use_kl_loss=true"]).config.algorithm.kl_coef == 0.1


@pytest.mark.parametrize(
    "override",
    [
        "algorithm.adv_estimator=remax",
        "algorithm.use_kl_in_reward=true",
        "tips.use_tip=true",
        "actor_rollout_ref.rollout.top_p=0.9",
        "actor_rollout_ref.rollout.n=1",
        "actor_rollout_ref.actor.optim.lrr=1",
        "actor_rollout_ref.actor.optim.lr=fast",
        "actor_rollout_ref.actor.optim.lr_scheduler_type=steps",
        "actor_rollout_ref.actor.loss_agg_mode=mean",
        "actor_rollout_ref.model.path=null",
        "data.train_batch_size=0",
        "reward_model.enable=true",
        "trainer.total_epoch=1",
        "actor_rollout.rollout.n=8",
    ],
)
def test_a_verl_key_that_cannot_be_honoured_is_named(override):
    with pytest.raises(agl.InputError, match="^" + re.escape(override.partition("=")[0])):
        agl.VERL(VERL, overrides=[override])


def test_a_verl_config_chooses_the_algorithm():
    def config(*overrides):
        return agl.VERL(VERL, overrides=overrides).config

    ppo = config("algorithm.adv_estimator=gae", "critic.optim.lr=1e-4", "trainer.critic_warmup=3", "algorithm.lam=0.9")
    assert (ppo.algorithm.name, ppo.algorithm.lam, ppo.critic.kind, ppo.critic.lr, ppo.critic.warmup_steps) == (
        "ppo", 0.9, "separate", 1e-4, 2
    )  # fmt: skip
    gigpo = config("algorithm.adv_estimator=gigpo", "algorithm.gigpo.enable_similarity=true").algorithm
    assert (gigpo.name, gigpo.divide_by_std, gigpo.step_similarity) == ("gigpo", False, 0.95)
    empo2 = config(
        "tips.use_tips=true", "tips.count=3", "algorithm.use_intrinsic_reward=true", "data.max_train_length=99"
    )
    assert (empo2.algorithm.name, empo2.algorithm.intrinsic_coef, empo2.tips.count, empo2.sampler.max_context) == (
        "empo2", 1, 3, 99
    )  # fmt: skip
    with pytest.raises(agl.InputError, match=r"^critic\.ppo_epochs"):
        config("algorithm.adv_estimator=gae", "critic.ppo_epochs=4")


@pytest.mark.parametrize("argument", ["trainer_cls", "daemon_cls"])
def test_another_trainer_or_daemon_is_told_what_replaces_it(argument):
    with pytest.raises(agl.InputError, match=f"{argument}: .*agl\\."):
        agl.VERL(VERL, **{argument: object})


def test_a_verl_file_with_variables_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("SIZE", "8")
    (tmp_path / "tasks.jsonl").touch()
    extra = {"variables": {"SIZE": "${oc.env:SIZE}", "TRIAL": "${oc.env:TRIAL_NOT_SET,0}"}, "rollout": {"workers": 5}}
    data = {"data": {"train_batch_size": "${variables.SIZE}", "train_files": ["tasks.jsonl"]}}
    (tmp_path / "c.yaml").write_text(
        json.dumps(VERL | extra | data | {"trainer": {"experiment_name": "t${variables.TRIAL}"}})
    )
    algorithm = agl.VERL(tmp_path / "c.yaml")
    config = algorithm.config
    assert (config.train.batch_size, config.rollout.workers, config.data.train) == (8, 5, str(tmp_path / "tasks.jsonl"))
    assert config.run.dir.endswith("/t0") and "variables" not in algorithm.notes[0]


def tinker_config(**changes):
    builder = AGLDatasetBuilder(batch_size=4, n_epochs=3, train_dataset=list(range(20)))
    config = Config(
        learning_rate=1e-4, dataset_builder=builder, model_name="a/b", renderer_name="qwen3", log_path="log"
    )
    return chz.replace(config, **changes)


def test_tinkers_tasks_are_split_and_incomplete_batches_are_no_step(tmp_path):
    config = tinker_config()
    train, val = choose_tasks(config.dataset_builder, None, None)
    assert (len(train), sorted(train + val), to_native(config, len(train), 2).train.steps) == (14, list(range(20)), 9)
    (tmp_path / "tasks.jsonl").write_text("1\n2\n3\n4\n")
    from_file = chz.replace(config.dataset_builder, train_file=str(tmp_path / "tasks.jsonl"))
    assert list(map(list, choose_tasks(from_file, ["from fit"] * 9, ["v"]))) == [[1, 2, 3, 4], ["v"]]


def test_tinkers_advantage_is_the_summed_reward_less_the_mean():
    group = Group("g", [outcome("a", 1.0, summed=5.0), outcome("b", 1.0, summed=1.0), outcome("failed", None)])
    (update,) = Tinker(tinker_config()).assign_credit([group])
    assert {name: (credit.advantage, credit.weight) for name, credit in update.items()} == {"a": (2, 1), "b": (-2, 1)}


@pytest.mark.parametrize("change", [{"top_p": 0.5}, {"loss_fn": "cispo"}, {"kl_discount_factor": 0.9}])
def test_a_tinker_setting_that_cannot_be_honoured_is_named(change):
    with pytest.raises(agl.InputError, match=f"^{next(iter(change))}"):
        Tinker(tinker_config(**change))


@pytest.mark.slow
def test_a_model_that_cannot_fit_is_refused_without_its_weights(tiny, tmp_path):
    folder = tmp_path / "huge"
    folder.mkdir()
    for file in tiny().iterdir():
        if file.suffix != ".safetensors":
            (folder / file.name).write_bytes(file.read_bytes())
    huge = json.loads((folder / "config.json").read_text()) | {"intermediate_size": 2**31}
    (folder / "config.json").write_text(json.dumps(huge))
    config = tinker_config(model_name=str(folder), log_path=str(tmp_path / "log"), llm_proxy_port=0)
    with pytest.raises(agl.InputError, match=r"824\.6 billion parameters.*Choose a smaller model"):
        agl.Trainer(algorithm=Tinker(config)).fit(lambda task, llm: 0)


def test_a_flag_that_comes_as_text_is_read_and_an_adapter_without_effect_is_refused():
    assert agl.VERL(VERL, overrides=["actor_rollout_ref.actor.use_kl_loss='false'"]).config.algorithm.kl_coef == 0
    with pytest.raises(agl.InputError, match="adapter: this TraceToMessages would have no effect"):
        agl.Trainer(algorithm=agl.VERL(VERL), adapter=agl.TraceToMessages()).fit(lambda task, llm: 0, [1])
