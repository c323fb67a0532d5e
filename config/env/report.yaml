# @package _global_
env:
  name: report
  variant: default  # Of the prompt. Or detailed, concise or educational.
  # A folder of templates that replace those in envs/report/prompts. Their variables: system.jinja and user.jinja
  # (variant, indication, views), and for SFT assistant.jinja (findings, thinking, impression).
  prompts: null
  rewards:  # Each is from 0 to 1, times this.
    format_cxr: 0.33
    accuracy_cxr: 0.33
    coherence_cxr: 0.34
  accuracy:  # It compares the abnormal findings. With a share here, or a scoring model, it is a mix, as in CURV.
    pathologies: null  # The share of F1 over CheXbert's 14 pathologies. In a mix, 0.4.
    entities: null  # The share of entity F1, averaged over the two sections. In a mix, 0.4.
    hedging: null  # The share of agreement on observations, as absent (0), uncertain (0.5) or present (1). In a mix, 0.2.
    level: complete  # Of entity F1. At simple or partial, two findings can swap their sides for nothing.
  scorers:
    entities: rules  # Or radgraph, after `pip install ".[radgraph]"`. It reads a text in pieces of 400 tokens.
    pathologies: rules  # Or chexbert, which reads a text's first 512 word pieces.
    gpu: false  # Whether those two get a GPU. Otherwise they use up to eight cores.
    placement: null  # Their own GPU, as in training by default; or one that is shared with the policy.
    replicas: 1  # In training.
    gpu_memory_utilization: null  # A limit to their share. Without one, 0.05 of a shared GPU is set aside.
    batch_size: 32
    radgraph:
      weights: StanfordAIMI/RRG_scorers  # Or a folder with MODEL_TYPE.tar.gz, or with that unpacked in MODEL_TYPE/.
      model_type: radgraph-xl  # Or radgraph.
    chexbert:
      weights: StanfordAIMI/RRG_scorers  # Or chexbert.pth, or its folder.
      bert: google-bert/bert-base-uncased  # For its config and tokenizer. Or a folder.

roles:
  reader:
    kind: policy
    max_tokens: ${data.max_response_length}
