# @package _global_
env:
  name: selfplay
  mix:  # Weights. Keep notes with and without errors even, or always giving one verdict wins.
    error: 0.4  # The injector is asked for an error.
    harmless: 0.4  # The injector is asked for an edit that keeps the meaning.
    real: 0.2  # The assessor reads a labelled note as it is.
  attempts: 3  # The injector's, to pass the filter.
  vcf:  # The filter. Where a key is null, the preset decides.
    preset: published  # Or lenient.
    min_jaccard: null  # The least similarity of the two notes' sets of words. 0.85 in both presets.
    # The most: 0.99, or 1 if lenient. Changed signs and swapped values are exempt. In a note of over 199 distinct
    # words, 0.99 rejects any other one-word edit.
    max_jaccard: null
    max_word_edits: null  # Words put in, taken out or replaced: 6, or 12 if lenient.
    max_chars: null  # Of the note. 20,000 in both presets.
    reserved_words: null  # An edit may not bring these in. By default: correct, incorrect, assessor, referee, verdict.
    filters: []  # Your own, each FILE.py:function or package.module:function. It returns a reason to reject, or None.
  # A folder of templates that replace those in envs/selfplay/prompts. Their variables: request.jinja (note,
  # wants_error). injector.jinja, assessor.jinja and referee.jinja have none.
  prompts: null
  rewards:
    win: 1.0  # The loser gets its negative.
    format: 0.1  # Outside the sum, for a usable reply with its reasoning and answer in their tags.
    rejected: -1.5  # For each attempt that the filter rejects. It must be below a loss.
    sentence: 0.0  # For naming the wrong sentence.
    correction: 0.0  # Times the ROUGE-1 of its correction. That pays a correction's opposite, and can fail the audit.

roles:
  injector:
    kind: policy
    max_tokens: 256
  assessor:
    # With served or api, only the injector is trained. There are then no real games, `reward` is the injector's, and an
    # assessor that is cut short or silent fails the episode.
    kind: policy
    model: null  # If served. In training it is the policy's base model, and otherwise default_models.text.
    max_tokens: 256
  referee:
    kind: scripted  # It knows only the built-in sample. For real notes, set it to served or api. null is nobody.
    model: null
    max_tokens: 256
    temperature: 0.0

# Against a frozen assessor, validation plays the injector.
best_by: ${if_policy:${roles.assessor.kind},balanced_accuracy,reward}
