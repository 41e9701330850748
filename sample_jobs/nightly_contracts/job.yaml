# A label, an extraction and a summary of each contract. The contract comes first, so it is computed once for all three.
# The contracts are made up, and `known_kind` is model-labelled.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: contracts.jsonl
id: contract
system: You review contracts.
document: text
tasks:
  kind:
    prompt: What kind of contract is the text above?
    labels: [lease, employment, license]
    expected: known_kind
  terms:
    prompt: From the contract above, extract the city, the length in months and the monthly payment in pounds.
    schema:
      type: object
      properties:
        city: {type: string, maxLength: 30}
        months: {type: integer}
        pounds_a_month: {type: integer}
      required: [city, months, pounds_a_month]
  summary:
    prompt: Summarize the contract above in one sentence.
    max_tokens: 80
