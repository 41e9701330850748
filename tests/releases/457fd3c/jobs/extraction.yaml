model: ../model
input: later.jsonl
document: text
long_documents: map_reduce
cache_ttl: 36500d
normalize: [case, spacing]
tasks:
  facts:
    prompt: Fill in the form.
    max_tokens: 40
    schema:
      type: object
      properties:
        is_late: {type: boolean}
        days: {type: integer, minimum: 0, maximum: 9}
      required: [is_late, days]
  topics:
    when: kind == 'delivery'
    prompt: Which of these does it name?
    labels: [bill, parcel]
    multiple: true
