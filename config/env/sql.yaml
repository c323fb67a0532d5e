# @package _global_
env:
  name: sql
  max_queries: 3  # The queries that the policy may try before its answer. One more is taken for the answer.
  # The SQLite file, or its folder, if it has moved since the data was built. `medrl predict` reads it too.
  database: null
  # A folder of templates that replace those in envs/sql/prompts. Their variables: question.jinja (question, schema,
  # rules, max_queries, can_abstain), result.jinja (error, columns, rows, count, queries_left).
  prompts: null
  abstain:  # See docs/abstaining.md.
    allowed: true  # Whether the policy may reply <answer>abstain</answer>. Unanswerable questions need it.
    wrong_cost: 1.0  # A right answer earns 1, abstaining on an answerable question 0, and a wrong answer minus this.
    below_log_prob: null  # In eval and predict, withholds a less likely answer. A number, or the folder of this model's evaluation with split=val.
  limits:  # Of each query. One that exceeds them gives an error. A large database needs more steps and seconds.
    steps: 30000000  # Of SQLite's virtual machine: about a second, and the same on a busy machine as on an idle one.
    seconds: 10.0  # Of processor time, for what takes long in one step. Ten times as many may pass on the clock.
    megabytes: 256  # For SQLite, which sorts in memory, and again for the result.
    rows: 100000  # Of the result.

roles:
  analyst:
    kind: policy
    max_tokens: 512
