# @package _global_
env:
  name: comparative
  # A folder of templates that replace those in envs/comparative/prompts. Their variables: single.jinja (classes),
  # comparison.jinja (classes, target, letters).
  prompts: null
  rewards:
    # correctness
    right: 2.0
    wrong: -1.5
    unreadable: -1.5  # Above `wrong`, a refusal can beat a guess.
    # structure
    thinking_tags: 0.1
    answer_tags: 0.1
    comparing: 0.2  # For any of terms.comparing in the thinking.
    naming_an_image: 0.1  # As in "image B".
    # reasoning
    feature: 0.1  # For each of terms.features.
    features_at_most: 0.5
    weighing: 0.2  # For naming two classes or more.
    explaining: 0.1  # For any of terms.explaining.
    # What is paid for words, and not for tags, has two conditions.
    words_need_a_right_answer: true
    max_keyword_share: 0.5  # Thinking of which more is terms and class names is a list, and earns nothing.
  terms:  # Whole words, in any case.
    comparing: [rather than, compared, whereas, unlike, in contrast, more, less, both]
    features: [shape, margin, border, texture, size, density, contrast, smooth, irregular, oval, round, spiculated,
      lobulated, shadowing, enhancement, calcification, hypoechoic, hyperechoic, homogeneous, heterogeneous, opacity]
    explaining: [because, therefore, since, suggests, indicates, consistent with]

roles:
  reader:
    kind: policy
    max_tokens: 256

best_by: balanced_accuracy
