# @package _global_
env:
  name: grounding
  boxes: auto  # The model's own convention. Or radvlm, qwen2_5_vl, qwen3_vl or medgemma.
  pixels: null  # For qwen2_5_vl: [least, most] that the model's processor leaves an image with. By default its own.
  iou_threshold: 0.0  # A weaker match earns nothing. At 0.5, a model that starts badly seldom earns anything.
  sft_decimals: null  # At 1, SFT teaches boxes rounded to tenths of the image. Rewards and metrics use the true boxes.
  prompts: null  # A folder of templates that replace the built-in ones.

roles:
  reader:
    kind: policy
    max_tokens: 256
