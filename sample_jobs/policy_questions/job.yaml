# Three questions about each of four shops' return policies. Each policy is computed once, not three times.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: policies.jsonl
id: shop
system: Read the shop's policy, then answer the question about it in one short sentence.
document: policy
tasks:
  deadline:
    prompt: How many days after delivery can I still return an item?
    max_tokens: 40
  postage:
    prompt: According to the policy, who pays for the return postage?
    max_tokens: 40
  refund_time:
    prompt: According to the policy, how soon is the refund paid?
    max_tokens: 40
