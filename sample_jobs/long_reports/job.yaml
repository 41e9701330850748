# Several questions about documents that do not fit the window. All tasks read the same chunks, each computed once.
# The reports are made up. The window is set small so that short ones show the idea; leave `max_context` out for real ones.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: reports.jsonl
id: report
system: Answer the question about the text.
document: text
max_context: 384
long_documents: map_reduce
chunk_tokens: 160
max_tokens: 40
tasks:
  staff: How many people are employed?
  project: What was the largest project of the year?
  worry: What remains the greatest worry?
  auditor: Which firm audited the accounts?   # Neither report says, so `auditor_found` is false.
  summary:
    prompt: Summarize the report in one sentence.
    max_tokens: 48
