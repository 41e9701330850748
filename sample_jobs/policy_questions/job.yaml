# Four questions about each of four shops' return policies. Each policy is computed once, not four times.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: policies.jsonl
id: shop
system: You answer questions about a shop's return policy. Use only the policy. Answer in one short sentence.
document: policy
tasks:
  deadline:
    prompt: How many days does a customer have to return an item?
    max_tokens: 40
  postage:
    prompt: Who pays for the return postage?
    max_tokens: 40
  excluded:
    prompt: Which items cannot be returned?
    max_tokens: 40
  refund_time:
    prompt: How soon is the refund paid?
    max_tokens: 40
