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
    labels: [property lease, employment contract, license agreement]
    expected: known_kind
  terms:
    prompt: In which city is it, how many months does it run, and how many pounds are paid a month?
    schema:
      type: object
      properties:
        months: {type: integer}
        pounds_a_month: {type: integer}
        town: {type: string, maxLength: 30}
      required: [months, pounds_a_month, town]
  summary:
    prompt: Summarize the contract above in one short sentence.
    max_tokens: 80
