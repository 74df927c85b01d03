"""Turns a verl-shaped tree into our config."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from agl_ray.algorithm.empo2 import EMPO2
from agl_ray.algorithm.verl import keys
from agl_ray.algorithm.verl.keys import ACTOR, AGGREGATOR, DERIVED, FIXED, MODEL, OUR_SECTIONS, RENAMED, ROLLOUT
from agl_ray.config.load import config_keys
from agl_ray.types import InputError

_FLAGS = {"true": True, "false": False}  # `${oc.env:...}` gives text
_OUR_KEYS = {key for key, _ in config_keys(EMPO2.schema()) if key.startswith(("critic.", "tips."))}
_MOST_REFILLS = 100  # where verl has no limit
_NEVER_REACHED = -1e9  # a logprob
_KNOWN = [*RENAMED, *DERIVED, *(key for patterns in FIXED.values() for key in patterns if "*" not in key)]


@dataclass(frozen=True)
class Translation:
    """A verl config in our own keys, with what those cannot say and the verl keys that were ignored."""

    tree: dict[str, Any]
    ignored: list[str]
    epochs: int | None  # if they limit the number of steps
    may_resume: bool
    warmup_ratio: float  # of the steps, unless the warm-up is given in steps


def is_verl_shaped(tree: Mapping[str, Any]) -> bool:
    return "actor_rollout_ref" in tree


def translate(tree: Mapping[str, Any], gpus_exist: bool) -> Translation:
    if "first_stage" in tree:
        raise InputError(
            f"first_stage: a verl config cannot have one. Train it first, and give its run as {MODEL}.path."
        )
    everything = _flatten({name: value for name, value in tree.items() if name not in ("variables", *OUR_SECTIONS)})
    own = {key: value for key, value in everything.items() if key in _OUR_KEYS} | _own_keys(tree)
    given = {key: value for key, value in everything.items() if key not in own and value is not None}
    ignored = _check_keys(given)
    clip = given.get(f"{ACTOR}.clip_ratio", 0.2)
    given = {f"{ACTOR}.clip_ratio_low": clip, f"{ACTOR}.clip_ratio_high": clip} | given
    ours = {name: given.get(key, default) for key, (name, default) in RENAMED.items()}
    if not (ours["model.name"] or "model.name" in own):
        raise InputError(f"{MODEL}.path: missing. Name the model.")
    _derive(given, ours, gpus_exist)
    _choose_schedule(given, ours)
    _choose_algorithm(given, ours)
    _set_algorithm_options(given, ours)
    _check_credit(given, ours)
    if (resume := given.get("trainer.resume_mode", "auto")) not in ("auto", "disable"):
        raise InputError(
            f"trainer.resume_mode: {resume!r} cannot be honoured. The same default_local_dir resumes a run."
        )
    native: dict[str, Any] = {name: tree[name] for name in ("agent", "agent_config") if name in tree}
    for key, value in (ours | own).items():
        section, _, name = key.partition(".")
        if value is not None:
            native.setdefault(section, {})[name] = value
    by_epochs = "steps" not in native["train"] or ("trainer.total_epochs" in given and "train.steps" not in own)
    epochs = _count(given, "trainer.total_epochs", 30) if by_epochs else None
    ratio = 0.0 if "warmup_steps" in native["train"] else _warmup_ratio(given)
    return Translation(native, ignored, epochs, may_resume=resume == "auto", warmup_ratio=ratio)


def in_verl_terms(message: str) -> str:
    """Rewrites an error about our keys with verl's names for them."""
    names = {name: key for key, (name, _) in RENAMED.items()}
    lines = (line.partition(":") for line in message.splitlines())
    return "\n".join(
        f"{names[key]} (here {key}):{rest}" if key in names else key + colon + rest for key, colon, rest in lines
    )


def _own_keys(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Our own keys in a verl config. Their values are not flattened, since some are mappings."""
    own: dict[str, Any] = {}
    for section in OUR_SECTIONS:
        values = tree.get(section)
        if section in ("agent", "agent_config") or values is None:
            continue
        if not isinstance(values, Mapping):
            raise InputError(f"{section}: it must be a section with keys, not {values!r}.")
        own |= {f"{section}.{name}": value for name, value in values.items()}
    return own


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = prefix + str(name).lstrip("+")  # Hydra's mark of a new key
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{key}.")
        else:
            flat[key] = _FLAGS.get(str(value).lower(), value)
    return flat


def _check_keys(given: Mapping[str, Any]) -> list[str]:
    """Refuses the keys that cannot be honoured, and returns those that are ignored."""
    ignored, problems = [], []
    for key, value in given.items():
        if key in RENAMED or key in DERIVED:
            continue
        if _is_switched_off(key, given):
            ignored.append(key)
        elif fixed := _fixed(key):
            reason, values = fixed
            if value not in values:
                fix = f"Set it to {' or '.join(map(repr, values))}" if values else "Leave the key out"
                problems.append(f"{key}: {value!r} cannot be honoured: {reason}. {fix}.")
        elif any(fnmatchcase(key, each) for each in keys.MACHINERY):
            ignored.append(key)
        elif meant := get_close_matches(key, _KNOWN, 1, 0.9):
            problems.append(f"{key}: unknown key. Did you mean {meant[0]}? If not, leave it out.")
        elif key.startswith(keys.DECIDING):
            problems.append(
                f"{key}: it may change the result, and agl-ray has nothing for it. Check it, or leave it out."
            )
        else:
            ignored.append(key)
    if problems:
        raise InputError("\n".join(problems))
    return ignored


def _is_switched_off(key: str, given: Mapping[str, Any]) -> bool:
    if key.startswith("critic."):
        return given.get("algorithm.adv_estimator", "gae") != "gae"
    return any(fnmatchcase(key, pattern) and not given.get(switch) for pattern, switch in keys.SWITCHES.items())


def _fixed(key: str) -> tuple[str, tuple[Any, ...]] | None:
    """For a key in `FIXED`, the reason and the values that it may have."""
    for reason, patterns in FIXED.items():
        for pattern, values in patterns.items():
            if fnmatchcase(key, pattern):
                return reason, values
    return None


def _derive(given: Mapping[str, Any], ours: dict[str, Any], gpus_exist: bool) -> None:
    ours["algorithm.aggregation"] = _one_of(given, f"{ACTOR}.loss_agg_mode", keys.AGGREGATIONS)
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
    ours["sampler.max_context"] = _context(given)
    ours["model.precision"] = _precision(given)
    for key in ("train.val_every", "train.save_every"):
        ours[key] = 0 if ours[key] == -1 else ours[key]
    for key, name in (("data.train_files", "data.train"), ("data.val_files", "data.val")):
        files = given.get(key)
        if isinstance(files, list):
            if len(files) > 1:
                raise InputError(f"{key}: only one file can be given. Join them, or pass the tasks to fit.")
            files = files[0] if files else None
        ours[name] = files
    project = given.get("trainer.project_name", "verl_examples")
    experiment = given.get("trainer.experiment_name", "gsm8k")
    ours["run.dir"] = ours["run.dir"] or f"checkpoints/{project}/{experiment}"
    gpus = _count(given, "trainer.n_gpus_per_node", 1) * _count(given, "trainer.nnodes", 1) if gpus_exist else 1
    ours |= {"learner.ranks": gpus, "sampler.replicas": gpus, "sampler.share_gpus": True}


def _context(given: Mapping[str, Any]) -> int | None:
    """The context length: the least of verl's limits on sampling and training, so that no call is cut later."""
    limits = [_count(given, key, 1) for key in ("data.max_train_length", "data.max_total_length") if key in given]
    if f"{ROLLOUT}.max_model_len" in given:
        limits.append(_count(given, f"{ROLLOUT}.max_model_len", 1))
    elif "data.max_prompt_length" in given:
        limits.append(_count(given, "data.max_prompt_length", 512) + _count(given, "data.max_response_length", 512))
    if _one_of(given, f"{AGGREGATOR}.level", {"transition": False, "trajectory": True}):
        prompt = _count(given, f"{AGGREGATOR}.trajectory_max_prompt_length", 2048)
        limits.append(prompt + _count(given, f"{AGGREGATOR}.trajectory_max_response_length", 8192))
    return min(limits, default=None)


def _precision(given: Mapping[str, Any]) -> str:
    named = [key for key in keys.DTYPE_KEYS if given.get(key, "auto") != "auto" and not _is_switched_off(key, given)]
    precisions = [_one_of(given, key, keys.PRECISIONS) for key in named]
    for key, precision in zip(named, precisions, strict=True):
        if precision != precisions[0]:
            raise InputError(
                f"{key}: {given[key]!r} cannot be honoured: sampler and learner compute in one precision, and "
                f"{named[0]} is {given[named[0]]!r}. Set them alike."
            )
    return precisions[0] if precisions else "auto"


def _choose_schedule(given: Mapping[str, Any], ours: dict[str, Any]) -> None:
    """In verl the older name `warmup_style` wins, and a warm-up of 0 steps or fewer leaves it to the ratio."""
    older, newer, steps = (f"{ACTOR}.optim.{key}" for key in ("warmup_style", "lr_scheduler_type", "lr_warmup_steps"))
    ours["train.lr_schedule"] = _one_of(given, older if older in given else newer, keys.SCHEDULES)
    if str(given.get(steps, -1)) not in ("-1", "0"):
        ours["train.warmup_steps"] = _count(given, steps, 1)


def _warmup_ratio(given: Mapping[str, Any]) -> float:
    ratio = given.get(key := f"{ACTOR}.optim.lr_warmup_steps_ratio", 0)
    with suppress(TypeError, ValueError):
        if 0 <= float(ratio) <= 1:
            return float(ratio)
    raise InputError(f"{key}: {ratio!r} is not a number from 0 to 1.")


def _choose_algorithm(given: Mapping[str, Any], ours: dict[str, Any]) -> None:
    ours["algorithm.name"] = name = _one_of(given, "algorithm.adv_estimator", keys.ESTIMATORS)
    ours["algorithm.loss"] = _one_of(given, f"{ACTOR}.policy_loss.loss_mode", keys.LOSSES)
    # Without the final reward on each call, GRPO there compares whole rollouts, by their extrinsic rewards alone.
    by_rollout = name == "grpo" and given.get("algorithm.use_final_reward_as_step_reward") is False
    use_intrinsic = given.get("algorithm.use_intrinsic_reward") is True and not by_rollout
    ours["algorithm.intrinsic_coef"] = 1.0 if use_intrinsic else 0.0
    if str(given.get("trainer.critic_warmup", 0)) != "0":
        ours["critic.warmup_steps"] = _count(given, "trainer.critic_warmup", 1) - 1  # it names the actor's first step
    if given.get("tips.use_tips"):
        if name != "grpo":
            raise InputError("tips.use_tips: EMPO2 builds on GRPO. Set algorithm.adv_estimator to 'grpo'.")
        ours["algorithm.name"] = "empo2"
    if given.get("tips.use_low_prob_masking") is False:
        ours["algorithm.off_policy_floor"] = _NEVER_REACHED
    if given.get("algorithm.adv_estimator") == "rloo":
        ours |= {"algorithm.leave_one_out": True, "algorithm.divide_by_std": False}


def _set_algorithm_options(given: Mapping[str, Any], ours: dict[str, Any]) -> None:
    name = ours["algorithm.name"]
    if given.get("algorithm.filter_groups.enable"):
        key = "algorithm.filter_groups.max_num_gen_batches"
        unlimited = str(given.get(key) or 0) in ("0", "-1")
        ours["algorithm.refill_rounds"] = _MOST_REFILLS if unlimited else _count(given, key, 1) - 1
    if name == "gigpo":
        modes = {"mean_norm": False, "mean_std_norm": True}
        ours["algorithm.divide_by_std"] = _one_of(given, "algorithm.gigpo.mode", modes)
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


def _check_credit(given: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Refuses values that we honour only under another algorithm or aggregation."""
    has_critic = ours["algorithm.name"] == "ppo"
    if has_critic and given.get("algorithm.use_final_reward_as_step_reward"):
        raise InputError(
            "algorithm.use_final_reward_as_step_reward: True cannot be honoured: PPO counts each reward once, on the "
            "call that earned it. Set it to False."
        )
    if not has_critic and ours.get("critic.warmup_steps"):
        raise InputError("trainer.critic_warmup: it cannot be honoured: only 'gae' has a critic. Set it to 0.")
    if given.get(f"{AGGREGATOR}.level") == "transition" and ours["algorithm.aggregation"] != "token_mean":
        raise InputError(
            f"{AGGREGATOR}.level: 'transition' cannot be honoured: a seq-mean loss averages over rollouts, not calls. "
            f"Set it to 'trajectory', or {ACTOR}.loss_agg_mode to 'token-mean'."
        )


def _one_of(given: Mapping[str, Any], key: str, meanings: Mapping[str, Any]) -> Any:
    """Looks the key's value up in `meanings`, whose first entry is verl's default."""
    value = given.get(key, next(iter(meanings)))
    if value not in list(meanings):
        raise InputError(f"{key}: {value!r} cannot be honoured. Use one of {', '.join(meanings)}.")
    return meanings[value]


def _count(given: Mapping[str, Any], key: str, default: int) -> int:
    """The key's value as a whole number of 1 or more. It may be text, which `${oc.env:...}` gives."""
    value = given.get(key, default)
    if not str(value).isdecimal() or int(value) < 1:
        raise InputError(f"{key}: {value!r} is not a whole number of 1 or more.")
    return int(value)
