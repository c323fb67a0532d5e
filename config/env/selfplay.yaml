# @package _global_
env:
  name: selfplay
  mix:  # Weights. Keep notes with and without errors even, or always giving one verdict wins.
    error: 0.4  # The injector is asked for an error.
    harmless: 0.4  # The injector is asked for an edit that keeps the meaning.
    real: 0.2  # The assessor reads a labelled note as it is.
  attempts: 3  # The injector's, to pass the filter.
  vcf:  # The filter. docs/selfplay.md has the numbers that null stands for.
    preset: published  # Or lenient.
    min_jaccard: null
    max_jaccard: null
    max_word_edits: null
    max_chars: null
    reserved_words: null  # An edit may not bring these in.
    filters: []  # Your own, each FILE.py:function or package.module:function.
  prompts: null  # A folder of templates that replace the built-in ones.
  rewards:
    win: 1.0  # The loser gets its negative.
    format: 0.1  # Outside the sum, for a usable reply with its reasoning and answer in their tags.
    rejected: -1.5  # For each attempt that the filter rejects. It must be below a loss.
    sentence: 0.0  # For naming the wrong sentence.
    correction: 0.0  # Times the ROUGE-1 of its correction.

roles:
  injector:
    kind: policy
    max_tokens: 256
  assessor:
    kind: policy
    model: null  # If served. In training it is the policy's base model, and otherwise default_models.text.
    max_tokens: 256
  referee:
    kind: scripted  # It knows only the built-in sample. For real notes, set it to served or api.
    model: null
    max_tokens: 256
    temperature: 0.0

# Against a frozen assessor, validation plays the injector.
best_by: ${if_policy:${roles.assessor.kind},balanced_accuracy,reward}
