# From a folder of PDF and Word files to a spreadsheet that gives each value's page. The contracts are made up.
#   prefixflow run sample_jobs/contract_folder/job.yaml --export xlsx --flat
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: contracts
id: path
document: text
long_documents: retrieve
tasks:
  terms:
    prompt: Extract the supplier, the start date and the monthly fee.
    sources: true
    schema:
      type: object
      properties:
        supplier: {type: string, maxLength: 60}
        start_date: {type: string, maxLength: 30}
        monthly_fee: {type: integer}
      required: [supplier, start_date, monthly_fee]
  subject:
    prompt: In a few words, what does the supplier provide?
    max_tokens: 30
