# @package _global_
env:
  name: report
  variant: default  # Of the prompt. Or detailed, concise or educational.
  prompts: null  # A folder of templates that replace the built-in ones.
  rewards:  # Each is from 0 to 1, times this.
    format_cxr: 0.33
    accuracy_cxr: 0.33
    coherence_cxr: 0.34
  accuracy:  # It compares the abnormal findings. With a share here, or a scoring model, it is a mix, as in CURV.
    pathologies: null  # In a mix, 0.4.
    entities: null  # 0.4
    hedging: null  # 0.2
    level: complete  # Of entity F1. At simple or partial, two findings can swap their sides for nothing.
  scorers:
    entities: rules  # Or radgraph.
    pathologies: rules  # Or chexbert.
    gpu: false  # Whether those two get a GPU.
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
