"""Translate the keys of the trainers that MedRL's users come from. docs/coming-from.md shows the same table."""

_ACTOR, _ROLLOUT, _MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))

KEYS = {
    "DoctorAgent-RL": {
        "env.use_env_llm": "roles.patient.kind=served",
        "env.env_llm.model.path": "roles.patient.model=Qwen/Qwen2.5-7B-Instruct",
        "env.env_llm.generation.response_length": "roles.patient.max_tokens=256",
        "env.env_llm.generation.temperature": "roles.patient.temperature=0",
        "env.env_llm.vllm_config.tensor_parallel_size": "roles.patient.tensor_parallel_size=4",
        "env.env_llm.vllm_config.gpu_memory_utilization": "roles.patient.gpu_memory_utilization=0.25",
        "algorithm.reward_norm_type": "algorithm.adv_estimator=brpo",
    },
    "MedSeRL": {
        "pretrain": "model=Qwen/Qwen3-4B",
        "prompt_data": "data.train_files=data/medec/train.parquet",
        "rollout_batch_size": "data.train_batch_size=64",
        "actor_learning_rate": f"{_ACTOR}.optim.lr=5e-7",
        "vcf_min_jaccard": "env.vcf.min_jaccard=0.85",
        "vcf_max_jaccard": "env.vcf.max_jaccard=0.99",
        "vcf_max_word_edits": "env.vcf.max_word_edits=6",
        "vcf_max_retries": "env.attempts=3",
    },
    "RadVLM": {
        "custom_reward_function.path": "env.custom_rewards.mine.function=mine.py:compute_score",
        "reward.custom_reward_function.path": "env.custom_rewards.mine.function=mine.py:compute_score",
    },
    "Comparative-R1 (EasyR1)": {
        "worker.actor.model.model_path": "model=Qwen/Qwen3-VL-2B-Instruct",
        "worker.actor.model.freeze_vision_tower": f"{_ACTOR}.freeze_vision_tower=true",
        "worker.actor.loss_type": "algo=gspo",
        "worker.actor.loss_avg_mode": f"{_ACTOR}.loss_agg_mode=seq-mean-token-mean",
        "worker.actor.clip_ratio_low": f"{_ACTOR}.clip_ratio_low=3e-4",
        "worker.actor.clip_ratio_high": f"{_ACTOR}.clip_ratio_high=4e-4",
        "worker.actor.global_batch_size": f"{_ACTOR}.ppo_mini_batch_size=16",
        "worker.actor.optim.lr": f"{_ACTOR}.optim.lr=1e-6",
        "worker.rollout.n": f"{_ROLLOUT}.n=4",
        "worker.rollout.temperature": f"{_ROLLOUT}.temperature=0.7",
        "worker.reward.reward_function": "env.custom_rewards.mine.function=mine.py:reward",
        "data.rollout_batch_size": "data.train_batch_size=32",
        "data.format_prompt": "env.prompts=my_prompts",
        "data.max_pixels": "data.mm_processor_kwargs.max_pixels=602112",
        "algorithm.disable_kl": f"{_ACTOR}.use_kl_loss=false",
        "trainer.val_freq": "trainer.test_freq=5",
    },
    "CURV (ms-swift)": {
        "dataset": "data.train_files=data/reports/train.parquet",
        "num_generations": f"{_ROLLOUT}.n=8",
        "max_completion_length": "data.max_response_length=1536",
        "temperature": f"{_ROLLOUT}.temperature=1.0",
        "learning_rate": f"{_ACTOR}.optim.lr=1e-6",
        "num_train_epochs": "trainer.total_epochs=1",
        "train_type": f"{_MODEL}.lora_rank=8",
        "lora_rank": f"{_MODEL}.lora_rank=8",
        "freeze_vit": f"{_ACTOR}.freeze_vision_tower=true",
        "reward_funcs": "env.rewards.coherence_cxr=0.34",
        "reward_weights": "env.rewards.coherence_cxr=0.34",
        "external_plugins": "env.custom_rewards.mine.function=mine.py:MyReward",
        "output_dir": "run_dir=runs/mine",
    },
}
"""For each trainer, its keys, each with an example of the override of `medrl train` that takes its place."""
_SECTIONS = {"env.env_llm.": "DoctorAgent-RL", "worker.": "Comparative-R1 (EasyR1)"}
PAGE = "docs/coming-from.md"


def translation(key: str, sft: bool = False) -> str | None:
    """Return a message that says what takes the place of another trainer's key or flag, or None if it is no such."""
    name = key.removeprefix("--").lower()
    for trainer, keys in KEYS.items():
        if ours := keys.get(name):
            if sft and ours.startswith((_MODEL, f"{_ACTOR}.optim", f"{_ACTOR}.freeze")):
                ours = ours.removeprefix("actor_rollout_ref.").removeprefix("actor.")
            return f"{key} belongs to {trainer}. Here, write for example {ours}. See {PAGE}."
    owner = next((trainer for section, trainer in _SECTIONS.items() if name.startswith(section)), None)
    return owner and f"{key} belongs to {owner}. {PAGE} lists what takes the place of its keys."
