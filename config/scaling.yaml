# The defaults that follow the model and the data. A key that the command line or the experiment sets stays as it is.

# With B billion parameters in the language model:
#   rate  = lr x B^-0.75, times lora_factor for an adapter, and at most max_lr
#   batch = the power of two nearest to batch x B^0.5, halved until an epoch has steps_per_epoch steps, but at least
#           min_batch, and at most the hardware's data.train_batch_size
# The rate rises over the first warmup_share of the steps, up to max_warmup. SFT then decays it by a cosine.
scaling:
  sft: {lr: 4e-5, min_batch: 4, max_warmup: 100}  # PPO's critic has this rate too.
  train: {lr: 6e-6, min_batch: 8, max_warmup: 20}
  lr_exponent: -0.75
  lora_factor: 10
  max_lr: 3e-4
  batch: 24
  batch_exponent: 0.5
  steps_per_epoch: 32
  warmup_share: 0.1

# The task's and the hardware's limits on tokens grow until the data's prompts and the oracle's replies fit.
# A model behind an API is sent no max_tokens.
token_caps:
  follow: true  # false keeps every limit as it is written, as the published experiments do.
  headroom: 1.5  # A reply may be this many times as long as the oracle's longest.
  reasoning: 4096  # So many more tokens for a model whose chat template has it reason first.
  max_cut_share: 0.1  # An evaluation gives no score if a limit cut the policy short in more of its episodes.
