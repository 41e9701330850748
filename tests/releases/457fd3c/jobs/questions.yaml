model: ../model
input: tickets.jsonl
id: id
tenant: team
document: text
max_tokens: 5
tasks:
  topic:
    prompt: What is it about?
    labels: {billing: money, delivery: parcels}
  reply: This is about {{ topic }}. Answer it.
  checks:
    for_each: [Who, When]
    prompt: "{{ item }} is it?"
  draft:
    prompt: Write a reply.
    temperature: 0.9
