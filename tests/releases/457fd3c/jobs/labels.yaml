format_version: 1
model: ../model
input: tickets.jsonl
id: id
keep: [text]
system: >-
  You sort the messages of a small shop. A message about a bill, a charge, a refund or the rent is billing. A message
  about a parcel, a courier, an address or an order that has not arrived is delivery. Read the whole message before you
  choose, and when it has both kinds of trouble, take the one that it names first.
tasks:
  topic:
    prompt: "{{ text }}"
    labels: [billing, delivery]
    scores: true
    examples: examples.jsonl
    expected: kind
