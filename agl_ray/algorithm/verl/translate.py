"""Turns a verl-shaped tree into our config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from agl_ray.algorithm.verl.keys import (
    ACTOR,
    AGGREGATIONS,
    DECIDING,
    DERIVED,
    ESTIMATORS,
    FIXED,
    LOSSES,
    MACHINERY,
    MODEL,
    OUR_SECTIONS,
    RENAMED,
    ROLLOUT,
)
from agl_ray.config.load import config_keys
from agl_ray.types import InputError

_FLAGS = {"true": True, "false": False}  # `${oc.env:...}` gives text
_OUR_KEYS = {key for key, _ in config_keys() if key.startswith(("critic.", "tips."))}
_MOST_REFILLS = 100  # where verl has no limit
_NEVER_REACHED = -1e9  # a logprob
_SWITCHES = {  # a key counts only if its switch is on
    f"{ACTOR}.kl_loss_type": f"{ACTOR}.use_kl_loss",
    "algorithm.kl_penalty": "algorithm.use_kl_in_reward",
    "algorithm.kl_ctrl.type": "algorithm.use_kl_in_reward",
}


@dataclass(frozen=True)
class Translation:
    tree: dict[str, Any]
    ignored: list[str]
    epochs: int | None  # if they decide the number of steps
    may_resume: bool


def is_verl_shaped(tree: Mapping[str, Any]) -> bool:
    return "actor_rollout_ref" in tree


def translate(tree: Mapping[str, Any], gpus_exist: bool) -> Translation:
    everything = _flatten({name: value for name, value in tree.items() if name not in ("variables", "agent_config")})
    own = {key: value for key, value in everything.items() if key.partition(".")[0] in OUR_SECTIONS or key in _OUR_KEYS}
    given = {key: value for key, value in everything.items() if key not in own and value is not None}
    ignored = _check_keys(given)
    clip = given.get(f"{ACTOR}.clip_ratio", 0.2)
    given = {f"{ACTOR}.clip_ratio_low": clip, f"{ACTOR}.clip_ratio_high": clip} | given
    ours = {name: given.get(key, default) for key, (name, default) in RENAMED.items()}
    if not (ours["model.name"] or "model.name" in own):
        raise InputError(f"{MODEL}.path: missing. Name the model.")
    _derive(given, ours, gpus_exist)
    _choose_algorithm(given, ours)
    if (resume := given.get("trainer.resume_mode", "auto")) not in ("auto", "disable"):
        raise InputError(
            f"trainer.resume_mode: {resume!r} cannot be honoured. The same default_local_dir resumes a run."
        )
    native: dict[str, Any] = {"agent_config": tree["agent_config"]} if "agent_config" in tree else {}
    for key, value in (ours | own).items():
        section, dot, name = key.partition(".")
        if value is not None and dot:
            native.setdefault(section, {})[name] = value
        elif value is not None and section != "agent":
            raise InputError(f"{section}: it must be a section with keys, not {value!r}.")
        elif value is not None:
            native[section] = value
    by_epochs = "steps" not in native["train"]
    return Translation(
        native, ignored, _count(given, "trainer.total_epochs", 30) if by_epochs else None, resume == "auto"
    )


def in_verl_terms(message: str) -> str:
    """An error about our keys, with verl's names for them."""
    names = {name: key for key, (name, _) in RENAMED.items()}
    lines = (line.partition(":") for line in message.splitlines())
    return "\n".join(
        f"{names[key]} (here {key}):{rest}" if key in names else key + colon + rest for key, colon, rest in lines
    )


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = prefix + str(name).lstrip("+")  # Hydra's mark of a new key
        flat |= (
            _flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: _FLAGS.get(str(value).lower(), value)}
        )
    return flat


def _check_keys(given: Mapping[str, Any]) -> list[str]:
    """Returns those that are ignored."""
    ignored, problems = [], []
    deciding = (*DECIDING, "critic.") if given.get("algorithm.adv_estimator", "gae") == "gae" else DECIDING
    for key, value in given.items():
        unused = key in _SWITCHES and not given.get(_SWITCHES[key])
        machinery = any(fnmatchcase(key, each) for each in MACHINERY)
        if key in FIXED and not unused:
            if value not in FIXED[key]:
                problems.append(f"{key}: {value!r} cannot be honoured. Set it to {' or '.join(map(repr, FIXED[key]))}.")
        elif key in RENAMED or key in DERIVED:
            continue
        elif key.startswith(deciding) and not unused and not machinery:
            problems.append(
                f"{key}: it may change the result, and agl-ray has nothing for it. Check it, or leave it out."
            )
        elif not unused and not machinery and (meant := get_close_matches(key, [*RENAMED, *DERIVED, *FIXED], 1, 0.9)):
            problems.append(f"{key}: unknown key. Did you mean {meant[0]}?")
        else:
            ignored.append(key)
    if problems:
        raise InputError("\n".join(problems))
    return ignored


def _derive(given: Mapping[str, Any], ours: dict[str, Any], gpus_exist: bool) -> None:
    ours["algorithm.aggregation"] = _one_of(given, f"{ACTOR}.loss_agg_mode", AGGREGATIONS)
    if not given.get(f"{ACTOR}.use_kl_loss"):
        ours["algorithm.kl_coef"] = 0.0
    if given.get(f"{ROLLOUT}.val_kwargs.do_sample") is False:
        ours["sampler.val_temperature"] = 0.0
    betas = given.get(f"{ACTOR}.optim.betas", [0.9, 0.999])
    if not isinstance(betas, list) or len(betas) != 2 or betas[0] != 0.9:
        raise InputError(f"{ACTOR}.optim.betas: {betas!r} cannot be honoured. The first of the two must be 0.9.")
    ours["train.adam_beta2"] = betas[1]
    batch = _count(given, "data.train_batch_size", 1024)
    ours["train.mini_batches"] = math.ceil(batch / _count(given, f"{ACTOR}.ppo_mini_batch_size", 256))
    if "data.max_prompt_length" in given:
        reply = _count(given, "data.max_response_length", 512)
        ours["sampler.max_context"] = _count(given, "data.max_prompt_length", 512) + reply
    for key in given.keys() & {"data.max_train_length", "data.max_total_length"}:
        limit = _count(given, key, 1)
        ours["sampler.max_context"] = min(limit, ours.get("sampler.max_context", limit))
    for key in ("train.val_every", "train.save_every"):
        ours[key] = 0 if ours[key] == -1 else ours[key]
    for key, name in (("data.train_files", "data.train"), ("data.val_files", "data.val")):
        files = given.get(key)
        if isinstance(files, list) and len(files) > 1:
            raise InputError(f"{key}: only one file can be given. Join them, or pass the tasks to fit.")
        ours[name] = (files[0] if files else None) if isinstance(files, list) else files
    if ours["data.train"] is None:
        ours["data.val"] = None
    project = given.get("trainer.project_name", "verl_examples")
    experiment = given.get("trainer.experiment_name", "gsm8k")
    ours["run.dir"] = ours["run.dir"] or f"checkpoints/{project}/{experiment}"
    gpus = _count(given, "trainer.n_gpus_per_node", 1) * _count(given, "trainer.nnodes", 1) if gpus_exist else 1
    ours |= {"learner.ranks": gpus, "sampler.replicas": gpus, "sampler.share_gpus": True, "rollout.timeout_s": 1200}


def _choose_algorithm(given: Mapping[str, Any], ours: dict[str, Any]) -> None:
    ours["algorithm.name"] = name = _one_of(given, "algorithm.adv_estimator", ESTIMATORS)
    ours["algorithm.loss"] = _one_of(given, f"{ACTOR}.policy_loss.loss_mode", LOSSES)
    ours["algorithm.intrinsic_coef"] = float(given.get("algorithm.use_intrinsic_reward") is True)
    if given.get("tips.use_tips"):
        if name != "grpo":
            raise InputError("tips.use_tips: EMPO2 builds on GRPO. Set algorithm.adv_estimator to 'grpo'.")
        ours["algorithm.name"] = "empo2"
    if given.get("tips.use_low_prob_masking") is False:
        ours["algorithm.off_policy_floor"] = _NEVER_REACHED
    if given.get("algorithm.adv_estimator") == "rloo":
        ours |= {"algorithm.leave_one_out": True, "algorithm.divide_by_std": False}
    if given.get("algorithm.filter_groups.enable"):
        key = "algorithm.filter_groups.max_num_gen_batches"
        unlimited = str(given.get(key) or 0) in ("0", "-1")
        ours["algorithm.refill_rounds"] = _MOST_REFILLS if unlimited else _count(given, key, 1) - 1
    if name == "gigpo":
        ours["algorithm.divide_by_std"] = _one_of(
            given, "algorithm.gigpo.mode", {"mean_norm": False, "mean_std_norm": True}
        )
        if given.get("algorithm.gigpo.enable_similarity"):
            ours["algorithm.step_similarity"] = given.get("algorithm.gigpo.similarity_thresh", 0.95)
    if name == "ppo":
        ours["critic.kind"] = "separate"
        if given.get("critic.model.path", ours["model.name"]) != ours["model.name"]:
            raise InputError(f"critic.model.path: the critic starts from the policy's model. Set it as {MODEL}.path.")
    if ours["algorithm.kl_in_reward"]:
        if ours["algorithm.kl_coef"]:
            raise InputError(f"algorithm.use_kl_in_reward: KL counts once. Turn this or {ACTOR}.use_kl_loss off.")
        ours["algorithm.kl_coef"] = given.get("algorithm.kl_ctrl.kl_coef", 0.001)


def _one_of(given: Mapping[str, Any], key: str, meanings: Mapping[str, Any]) -> Any:
    """The first is verl's default."""
    if (value := given.get(key, next(iter(meanings)))) not in list(meanings):
        raise InputError(f"{key}: {value!r} cannot be honoured. Use one of {', '.join(meanings)}.")
    return meanings[value]


def _count(given: Mapping[str, Any], key: str, default: int) -> int:
    """`${oc.env:...}` gives text."""
    value = given.get(key, default)
    if not str(value).isdecimal() or int(value) < 1:
        raise InputError(f"{key}: {value!r} is not a whole number of 1 or more.")
    return int(value)
