# Few-shot labelling. The labels and the 24 examples are computed once, and each ticket adds only its own tokens.
# The tickets are made up, and `known_topic` is model-labelled.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: tickets.jsonl
id: ticket
keep: [text]
system: You sort a shop's support tickets by topic.
tasks:
  topic:
    prompt: "{{ text }}"
    labels: [payment problem, delivery problem, login problem, app problem, return request, thank you note]
    examples: examples.jsonl
    examples_per_label: 4
    expected: known_topic
